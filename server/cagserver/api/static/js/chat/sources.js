// The page's cards for the sources of an answer.

import { renderInline } from "../markdown/inline.js";
import { icon, outwardLink } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { nameOf, sourceName, urlOf } from "./citations.js";

/** Each opens its passage, and has a link beside it if it is on the web. */
export function sourceCards(sources, open) {
  const card = (source, place) => {
    const excerpt = h("span.excerpt", { dir: "auto" }, plainly(excerptOf(source.text)));
    const attributes = { type: "button", title: source.path, onclick: () => open(source) };
    const opener = h("button.source", attributes, sourceName(source, place), excerpt);
    return h("li", {}, opener, originalLink(source));
  };
  return h("ul.sources", {}, sources.map(card));
}

function originalLink(source) {
  if (!urlOf(source)) return null;
  const link = outwardLink("a.button.quiet.square", source.url, icon("outward"));
  link.ariaLabel = `Open ${nameOf(source)} in a new tab`;
  return link;
}

const plainly = (markdown) => h("span", {}, renderInline(markdown)).textContent;

/** The start of a passage, without the marks of headings and tables. */
function excerptOf(text) {
  const lines = text
    .slice(0, 400)
    .split("\n")
    .filter((line) => !/^[-|: ]*$/.test(line));
  const cellsOf = (row) =>
    row
      .split("|")
      .map((cell) => cell.trim())
      .filter(Boolean);
  return lines
    .map((line) =>
      line.startsWith("|") ? `${cellsOf(line).join(", ")};` : line.replace(/^#+ /, ""),
    )
    .join(" ");
}
