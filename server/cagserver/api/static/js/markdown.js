// Model output as Markdown. A document can steer the model, so its output is never trusted.

import { Marked } from "../vendor/marked.esm.js";
import { h } from "./dom.js";
import { copyButton } from "./widgets.js";

const SAFE_LINK = /^(?:https?:\/\/|mailto:)/i;

const marked = new Marked({
  breaks: true,
  // HTML stays visible text. `false` defers to marked, for the <br> that table cells need.
  tokenizer: {
    html: () => undefined,
    tag: (source) => (/^<br ?\/?>/i.test(source) ? false : undefined),
  },
  renderer: {
    // An image becomes a link, since fetching it would tell its host what the answer holds.
    image(token) {
      const text = `Image: ${token.text || token.href}`;
      return this.link({ ...token, text, tokens: [{ type: "text", text }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const ALLOWED = {
  ALLOWED_TAGS:
    "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(
      " ",
    ),
  ALLOWED_ATTR: ["align", "class", "href", "start"],
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

/** Returns the nodes of the rendered text. */
export function renderMarkdown(text) {
  let fragment;
  try {
    fragment = DOMPurify.sanitize(marked.parse(text), ALLOWED);
  } catch {
    // Thousands of nested quotes or lists overflow the parser's stack.
    return [h("p.verbatim", {}, text)];
  }
  fragment.querySelectorAll("a").forEach(secureLink);
  fragment.querySelectorAll("pre").forEach(frameCode);
  fragment.querySelectorAll("table").forEach(frameTable);
  return [...fragment.childNodes];
}

function secureLink(link) {
  const address = link.getAttribute("href") ?? "";
  if (!SAFE_LINK.test(address)) return link.replaceWith(...link.childNodes);
  Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
}

function frameCode(pre) {
  const language = pre.firstElementChild?.className.replace("language-", "");
  const copy = copyButton("Copy code", () => pre.textContent.replace(/\n$/, ""));
  const frame = h("div.code", {}, h("div.code-head", {}, h("span", {}, language || "text"), copy));
  pre.tabIndex = 0;
  pre.replaceWith(frame);
  frame.append(pre);
}

function frameTable(table) {
  const frame = h("div.table-frame", { tabindex: 0 });
  table.replaceWith(frame);
  frame.append(table);
}
