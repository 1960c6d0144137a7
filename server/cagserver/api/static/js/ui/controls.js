// Icons, buttons, notices and badges.

import { announce, fill, h, svg } from "./dom.js";

const RING = "M12 3a9 9 0 1 0 0 18a9 9 0 0 0 0-18z";
const THUMB =
  "M7 11H4v9h3zM7 11l4-7a2.5 2.5 0 0 1 2.5 3L13 10h5a2 2 0 0 1 2 2.4l-1.2 6a2 2 0 0 1-2 1.6H7";
const ICONS = {
  alert: `${RING}M12 8v4.5M12 16v.01`,
  chats: "M4 7h16M4 12h16M4 17h10",
  check: "M5 12.5l4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M11 9h7a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2v-7a2 2 0 0 1 2-2zM5 15a1 1 0 0 1-1-1V6a2 2 0 0 1 2-2h8a1 1 0 0 1 1 1",
  down: THUMB,
  edit: "M4 20l1-4L16.5 4.5a2.1 2.1 0 0 1 3 3L8 19zM14.5 6.5l3 3",
  file: "M13 3H7a2 2 0 0 0-2 2v14a2 2 0 0 0 2 2h10a2 2 0 0 0 2-2V9zM13 3v6h6M9 13.5h6M9 17h4",
  key: "M8 11a4.5 4.5 0 1 0 0 9a4.5 4.5 0 0 0 0-9zM11.3 12.2L19.5 4M16.5 7l3 3",
  leave: "M10 4H6a2 2 0 0 0-2 2v12a2 2 0 0 0 2 2h4M15 8l4 4l-4 4M19 12H9",
  onward: "M5 12h14M14 7l5 5l-5 5",
  outward: "M14 5h5v5M19 5l-8 8M10 6H7a2 2 0 0 0-2 2v9a2 2 0 0 0 2 2h9a2 2 0 0 0 2-2v-3",
  plus: "M12 5v14M5 12h14",
  redo: "M19.5 13A7.5 7.5 0 1 1 17.3 7.2L20 10M20 4.5V10h-5.5",
  send: "M12 19V5M6 11l6-6l6 6",
  stop: "M8 8h8v8H8z",
  theme: `${RING}M12 3v18M12 9l4.5-4.5M12 14.5l7.3-7.3M12 20l8.8-8.8`,
  trash: "M4 7h16M9.5 7V4h5v3M6.5 7l1 13h9l1-13",
  up: THUMB,
  upload: "M12 15V4M7.5 8.5L12 4l4.5 4.5M5 15v3a2 2 0 0 0 2 2h10a2 2 0 0 0 2-2v-3",
};

export function icon(name) {
  const look = { class: `icon icon-${name}`, viewBox: "0 0 24 24", "aria-hidden": "true" };
  return svg("svg", look, svg("path", { d: ICONS[name] }));
}

export function button(label, onclick, { look = "plain", symbol } = {}) {
  const content = [symbol && icon(symbol), h("span", {}, label)];
  return h(`button.button.${look}`, { type: "button", onclick }, content);
}

export function iconButton(symbol, label, onclick) {
  const attributes = { type: "button", title: label, "aria-label": label, onclick };
  return h("button.button.quiet.square", attributes, icon(symbol));
}

/** Safari ends a composition before its Enter arrives, and marks that key only by code 229. */
export const isSendKey = (event) =>
  event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229;

/** The caller has checked the address's scheme. */
export function outwardLink(selector, href, ...content) {
  return h(selector, { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}

export function copyButton(label, text) {
  const element = iconButton("copy", label, async () => {
    const copied = await copy(text());
    announce(copied ? "Copied." : "The browser did not allow copying.");
    fill(element, icon(copied ? "check" : "alert"));
    setTimeout(() => fill(element, icon("copy")), 1500);
  });
  return element;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page on plain HTTP under any name but localhost has no `navigator.clipboard`.
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    return copied;
  }
}

/** `tone` is good, neutral, warn or bad. */
export function notice(tone, ...content) {
  return h(
    `div.notice.${tone}`,
    {},
    icon(tone === "good" ? "check" : "alert"),
    h("div", {}, content.map(withCommands)),
  );
}

/** The server's messages put a command in backticks. Any others may be part of a file's name. */
export function withCommands(content) {
  if (typeof content !== "string") return content;
  return content.split(/`(cag [^`]+)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));
}

export function badge(tone, label) {
  return h(`span.badge.${tone}`, {}, label);
}

export function searchBox(label, oninput) {
  return h("input.search", { type: "search", placeholder: label, "aria-label": label, oninput });
}
