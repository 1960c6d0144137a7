// Dialogs that ask before a loss, and that Back closes.

import { h } from "./dom.js";
import { button, openDialog } from "./widgets.js";

export function confirmed(title, effect, verb, look = "danger") {
  const choices = [
    button("Cancel", () => dialog.close()),
    button(verb, () => dialog.close("yes"), { look }),
  ];
  const content = [h("h2", {}, title), h("p", {}, effect), h("div.tools", {}, choices)];
  const dialog = openDialog("confirm", title, content);
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes")),
  );
}

/** Gives the dialog an entry in the history. Returns what closes it, by leaving that entry. */
export function closesOnBack(dialog) {
  const listening = new AbortController();
  let isInHistory = true;
  const leave = () => {
    if (isInHistory) history.back();
    isInHistory = false;
  };
  const close = () => {
    isInHistory = false;
    dialog.close();
  };
  history.pushState(null, "");
  addEventListener("popstate", close, { signal: listening.signal });
  dialog.addEventListener("cancel", (event) => {
    event.preventDefault();
    leave();
  });
  dialog.addEventListener("close", () => {
    listening.abort();
    leave();
  });
  return leave;
}
