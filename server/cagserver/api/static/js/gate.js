// What stands in for a view until the server is ready and the key is right.

import { fill, h } from "./dom.js";
import { session } from "./session.js";
import { icon, notice } from "./widgets.js";

/** `submit(key, remember)` throws when the key is refused. */
export function keyForm({ title, help, label, mayRemember, submit }) {
  // The input has no name, so that not even a native submission could put the key in a URL.
  const input = h("input", { type: "password", required: true, autocomplete: "off" });
  const remember = h("input", { type: "checkbox" });
  const refusal = h("div", { role: "alert" });

  async function onsubmit(event) {
    event.preventDefault();
    const key = input.value.trim();
    try {
      if (!/^[ -~]+$/.test(key))
        throw new Error("A key has only ASCII characters. Paste it again.");
      await submit(key, remember.checked);
      form.reset();
      fill(refusal);
    } catch (error) {
      fill(
        refusal,
        notice("bad", error.status === 401 ? "That key was not accepted." : error.message),
      );
      input.select();
    }
  }

  const form = h(
    "form.gate",
    { onsubmit },
    h("div.emblem", {}, icon("key")),
    h("h1", {}, title),
    h("p", {}, help),
    h("label.field", {}, label, input),
    mayRemember && h("label.choice", {}, remember, "Remember on this device"),
    refusal,
    h("button.button.primary", {}, "Continue"),
  );
  return form;
}

function waiting({ status, message }) {
  const busy = status === 503;
  return h(
    "div.gate",
    { role: "status" },
    h("div.emblem", {}, busy ? h("span.spinner") : icon("alert")),
    h("h1", {}, busy ? "Not ready yet" : "No answer from the server"),
    h("p", {}, message.replace(" Try again shortly.", "")),
    h("p.small", {}, "This page keeps trying, and goes on by itself."),
  );
}

export function gateView() {
  const element = h("div.view.centred");
  const form = keyForm({
    title: "Enter your API key",
    help: "Your key selects the documents that you can ask about. Whoever runs this server has one for you.",
    label: "API key",
    mayRemember: true,
    submit: (key, remember) => session.signIn(key, remember),
  });
  const enter = () => form.querySelector("input").focus();

  let shown;
  session.addEventListener("change", () => {
    const state = session.needsKey ? form : session.trouble?.message;
    if (state === shown) return;
    shown = state;
    fill(element, session.needsKey ? form : session.trouble && waiting(session.trouble));
    enter();
  });
  return { element, enter };
}
