// Modal dialogs, also those that ask before a loss, and those that Back closes.

import { button } from "./controls.js";
import { h } from "./dom.js";

/** Opens a modal dialog, which leaves the page again when it closes. */
export function openDialog(look, label, ...content) {
  const attributes = { "aria-label": label, closedby: "any", onclose: () => dialog.remove() };
  const dialog = h(`dialog.${look}`, attributes, content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function confirmed(title, effect, verb, look = "danger") {
  const choices = [
    button("Cancel", () => dialog.close()),
    button(verb, () => dialog.close("yes"), { look }),
  ];
  const content = [h("h2", {}, title), h("p", {}, effect), h("div.tools", {}, choices)];
  const dialog = openDialog("prompt.confirm", title, content);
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
