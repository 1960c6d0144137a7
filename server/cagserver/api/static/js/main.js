// Puts the views on the page and shows the one that the address names.

import { ChatView } from "./chat/view.js";
import { DocumentsView } from "./documents/view.js";
import { GapsView } from "./feedback/view.js";
import { OperatorView } from "./operator/view.js";
import { brand } from "./session/brand.js";
import { gateView } from "./session/gate.js";
import { session } from "./session/session.js";
import { thisDevice } from "./session/storage.js";
import { button, iconButton } from "./ui/controls.js";
import { fill, h, patch } from "./ui/dom.js";

const views = {
  chat: new ChatView(),
  documents: new DocumentsView(),
  gaps: new GapsView(),
  operator: new OperatorView(),
};
const gate = gateView();
const root = document.documentElement;
const main = document.querySelector("main");
const forgetKey = iconButton("leave", "Forget my key", leave);
const signOut = iconButton("leave", "Sign out", leave);
const tenants = h("select", { "aria-label": "Tenant", onchange: switchTenant });
const newChat = button(
  "New chat",
  () => {
    location.hash = "chat";
    views.chat.startOver();
  },
  { look: "plain.new-chat", symbol: "plus" },
);
const chats = iconButton("chats", "Saved chats", () => views.chat.openList());
let current;

async function leave() {
  if (!(await views.chat.mayBeForgotten())) return;
  await session
    .signOut()
    .catch((error) => showTrouble(`You are still signed in. ${error.message}`));
}

/** Until the other tenant is shown, this one's chat must not be sent to it, nor a file. */
function switchTenant() {
  main.inert = true;
  session.addEventListener("change", () => (main.inert = false), { once: true });
  session.choose(tenants.value);
}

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
    documents: views.documents.isUsable,
    gaps: session.library?.role === "editor",
  };
  if (name === "gaps" && !usable.gaps) return viewFor("chat");
  return usable[name] ? views[name] : gate;
}

function showBar(name) {
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · ${brand.name}`;
  }
  patch(document.getElementById("name"), brand.logo(), h("span.brand-name", {}, brand.name));
  const tenant = session.library?.tenant ?? "default";
  const own = session.person?.tenants ?? [];
  patch(
    tenants,
    own.map((each) => h("option", {}, each)),
  );
  tenants.value = session.tenant;
  tenants.hidden = own.length < 2 || session.needsTenant;
  fill(document.getElementById("tenant"), tenant).hidden = tenant === "default" || !tenants.hidden;
  forgetKey.hidden = !session.key;
  signOut.hidden = !session.person;
  signOut.title = `Sign out ${session.person?.name ?? ""}`;
  document.querySelector("[href='#gaps']").hidden = session.library?.role !== "editor";
  newChat.hidden = !session.library;
}

function showTrouble(message) {
  fill(document.getElementById("trouble"), message).hidden = !message;
}

function show() {
  const name = Object.keys(views).find((each) => location.hash === `#${each}`) ?? "chat";
  const view = viewFor(name);
  showTrouble(view === views.chat && session.trouble?.message);
  showBar(name);
  chats.hidden = view !== views.chat;
  if (view === current) return;
  current?.leave?.();
  current = view;
  fill(main, view.element);
  view.enter();
}

root.dataset.theme = thisDevice.get("theme") ?? "";
fill(
  document.getElementById("tools"),
  newChat,
  iconButton("theme", "Switch light and dark", switchTheme),
  forgetKey,
  signOut,
);
chats.classList.add("opens-drawer");
document.getElementById("name").before(chats);
document.getElementById("tenant").after(tenants);
brand.addEventListener("change", show);
session.addEventListener("change", show);
addEventListener("hashchange", show);
document.addEventListener(
  "visibilitychange",
  () => document.hidden || (session.needsKey && !session.offersSignIn) || session.refresh(),
);
session.returnToView();
show();
session.refresh();
