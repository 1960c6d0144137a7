// What stands in for a view until the server is ready and knows who is asking.

import { button, icon, notice, withCommands } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { session } from "./session.js";

function heading(emblem, title, help) {
  return [h("div.emblem", {}, emblem), h("h1", {}, title), h("p", {}, help)];
}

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
    heading(icon("key"), title, help),
    h("label.field", {}, label, input),
    mayRemember && h("label.choice", {}, remember, "Remember on this device"),
    refusal,
    h("button.button.primary", {}, "Continue"),
  );
  return form;
}

function waiting({ status, message }) {
  const cause = message.replace(" Try again shortly.", "");
  const title = status ? "Questions cannot be answered" : "No answer from the server";
  const look = cause === message ? [icon("alert"), title] : [h("span.spinner"), "Not ready yet"];
  return h(
    "div.gate",
    { role: "status" },
    heading(...look, withCommands(cause)),
    h("p.small", {}, "This page keeps trying, and goes on by itself."),
  );
}

/** The button that leaves for the provider, below what went wrong the last time. */
export function signInControls(label, look) {
  const refusal = h("div", { role: "alert" }, session.failure && notice("bad", session.failure));

  /** A second attempt would replace the cookie that the first one needs. */
  async function signIn({ detail }) {
    if (detail > 1 || opener.ariaBusy) return;
    opener.ariaBusy = true;
    await session.signIn().catch(({ message }) => {
      const advice = h("b", {}, "You cannot sign in right now. ");
      fill(refusal, notice("bad", advice, message));
    });
    opener.ariaBusy = null;
  }

  const opener = button(label, signIn, { look });
  return [refusal, opener];
}

function signInCard(useKey) {
  return h(
    "div.gate",
    {},
    heading(
      icon("key"),
      session.hasEnded ? "Your sign-in has ended" : "Sign in to ask",
      "Use your work account. It selects the documents that you can ask about.",
    ),
    signInControls("Sign in", "primary"),
    button("Use an API key", useKey, { look: "quiet" }),
  );
}

function tenantCard({ name, tenants }) {
  const help = tenants.length
    ? "You can change this later, at the top of the page."
    : `${name} may operate this server, but is in no group that has access to its documents.`;
  return h(
    "div.gate",
    {},
    heading(
      icon("file"),
      tenants.length ? "Choose the documents" : "No documents for this account",
      help,
    ),
    tenants.map((tenant) => button(tenant, () => session.choose(tenant))),
  );
}

export function gateView() {
  const element = h("div.view.centred", {}, h("span.spinner"));
  const form = keyForm({
    title: "Enter your API key",
    help: "Your key selects the documents that you can ask about. Whoever runs this server has one for you.",
    label: "API key",
    mayRemember: true,
    submit: (key, remember) => session.useKey(key, remember),
  });
  const back = button("Sign in instead", () => show(false), { look: "quiet" });
  const enter = () => element.querySelector("input, button")?.focus();
  let prefersKey = false;
  let shown;

  function card() {
    if (session.needsKey)
      return session.offersSignIn && !prefersKey ? signInCard(() => show(true)) : form;
    if (session.trouble) return waiting(session.trouble);
    return session.needsTenant ? tenantCard(session.person) : h("span.spinner");
  }

  /** Only when something has changed, or focus and typed text would be lost. */
  function show(withKey) {
    prefersKey = withKey;
    const { needsKey, offersSignIn, failure, hasEnded, trouble, person } = session;
    const state = JSON.stringify(
      needsKey ? [offersSignIn, failure, hasEnded, withKey] : [trouble?.message, person],
    );
    if (state === shown) return;
    shown = state;
    offersSignIn ? form.append(back) : back.remove();
    fill(element, card());
    enter();
  }

  session.addEventListener("change", () => show(prefersKey));
  return { element, enter };
}
