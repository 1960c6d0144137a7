// Finding a range of a text in its rendered form.

import { h } from "../ui/dom.js";
import { renderMarkdown } from "./blocks.js";

/** A part of a document, formatted, with a range of it marked: one mark in each text node. */
export function renderPassage(text, from, to) {
  const prose = h("div.prose.passage-text", { dir: "auto" }, renderMarkdown(text));
  const characters = to > from ? charactersOf(prose, text) : [];
  const within = characters.filter(({ at }) => at > from && at <= to);
  for (const [node, own] of Map.groupBy(within, (each) => each.node)) {
    const range = new Range();
    range.setStart(node, own[0].index);
    range.setEnd(node, own.at(-1).offset);
    range.surroundContents(h("mark"));
  }
  return prose;
}

/** Each shown character's `index` in its node, and its end there and `at` in `text`. Rendering
 * only leaves some out. */
export function charactersOf(prose, text) {
  const characters = [];
  const walker = document.createTreeWalker(prose, NodeFilter.SHOW_TEXT);
  let at = 0;
  let link;
  for (let node; (node = walker.nextNode());) {
    const href = link && !link.contains(node) && link.getAttribute("href");
    if (href) at = text.indexOf(href, at) + href.length;
    link = node.parentElement.closest("a.labelled");
    for (const { 0: character, index } of node.data.matchAll(/\S/gu)) {
      at = text.indexOf(character, at) + character.length;
      characters.push({ node, index, offset: index + character.length, at });
    }
  }
  return characters;
}
