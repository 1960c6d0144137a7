// Puts the views on the page and shows the one that the address names.

import { ChatView } from "./chat.js";
import { DocumentsView } from "./documents.js";
import { fill } from "./dom.js";
import { gateView } from "./gate.js";
import { OperatorView } from "./operator/view.js";
import { session } from "./session.js";
import { thisDevice } from "./storage.js";
import { button, iconButton } from "./widgets.js";

const views = {
  chat: new ChatView(),
  documents: new DocumentsView(),
  operator: new OperatorView(),
};
const gate = gateView();
const root = document.documentElement;
const signOut = iconButton("leave", "Forget my key", () => session.signOut());
const newChat = button(
  "New chat",
  () => {
    location.hash = "chat";
    views.chat.startOver();
  },
  { look: "plain.new-chat", symbol: "plus" },
);
let current;

/** Choosing what the system prefers goes back to following the system. */
function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = theme === system ? "" : theme;
  thisDevice.set("theme", root.dataset.theme);
}

/** The operator needs no tenant, and a chat stays readable while the server is away. */
function viewFor(name) {
  const usable = {
    operator: true,
    chat: session.library,
    documents: session.library && !session.trouble,
  };
  return usable[name] ? views[name] : gate;
}

function showBar(name) {
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · cagserver`;
  }
  const tenant = session.library?.tenant ?? "default";
  fill(document.getElementById("tenant"), tenant).hidden = tenant === "default";
  signOut.hidden = !session.key;
  newChat.hidden = !session.library;
}

function show() {
  const name = Object.keys(views).find((each) => location.hash === `#${each}`) ?? "chat";
  const view = viewFor(name);
  const trouble = view === views.chat && session.trouble?.message;
  fill(document.getElementById("trouble"), trouble).hidden = !trouble;
  showBar(name);
  if (view === current) return;
  current?.leave?.();
  current = view;
  fill(document.querySelector("main"), view.element);
  view.enter();
}

root.dataset.theme = thisDevice.get("theme") ?? "";
fill(
  document.getElementById("tools"),
  newChat,
  iconButton("theme", "Switch light and dark", switchTheme),
  signOut,
);
session.addEventListener("change", show);
addEventListener("hashchange", show);
document.addEventListener(
  "visibilitychange",
  () => document.hidden || session.needsKey || session.refresh(),
);
show();
session.refresh();
