// An answer's sources, and the marks in its text that lead to them.

import { charactersOf } from "../markdown/passage.js";
import { h } from "../ui/dom.js";

export const nameOf = (source) => source.title || source.path;

/** A document can name its own address, so only the web's are followed. */
export const urlOf = ({ url }) => (/^https?:\/\//i.test(url) ? url : null);

export function sourceName(source, place) {
  return h(
    "span.source-name",
    {},
    h("span.number", { "data-number": place + 1 }),
    h("bdi", {}, nameOf(source)),
    h("bdi.place", {}, placeOf(source)),
  );
}

export function placeOf({ title, heading, page }) {
  const section = heading?.split(" > ").at(-1);
  return [section !== title && section, page && `page ${page}`].filter(Boolean).join(", ");
}

/** Where a count of the server's, which is of code points, ends in a string. */
export function offsetOf(text, points) {
  let offset = 0;
  for (let point = 0; point < points && offset < text.length; point++) {
    offset += text.codePointAt(offset) > 0xffff ? 2 : 1;
  }
  return offset;
}

/** Puts a button after each cited claim in `prose`, the rendered `text`. It calls
 * `open(source, range)`, with the range of the source's text that backs the claim. */
export function markCitations(prose, text, { sources, citations = [] }, open) {
  const characters = citations.length ? charactersOf(prose, text) : [];
  const claims = new Map();
  for (const { end, source, quote } of citations.toSorted((a, b) => a.end - b.end)) {
    const claim = claims.get(`${end} ${source}`) ?? { end, source, quotes: [] };
    claims.set(`${end} ${source}`, claim);
    claim.quotes.push(quote);
  }
  // From the last, as a split moves what follows it into another node.
  for (const { end, source, quotes } of [...claims.values()].reverse()) {
    const until = offsetOf(text, end);
    const last = characters.findLast(({ at }) => at <= until);
    if (!last) continue;
    const cited = sources[source];
    const label = `Source ${source + 1}: ${nameOf(cited)}`;
    // The number is drawn by CSS, so that "$180" is never copied as "$1801".
    const opener = h("button.number", {
      type: "button",
      title: label,
      "aria-label": label,
      "data-number": source + 1,
      onclick: () => open(cited, rangeOf(cited.text, quotes)),
    });
    const mark = h("span.citation", {}, opener);
    const whole = last.node.parentElement.closest("a, .code");
    if (whole) whole.after(mark);
    else last.node.splitText(last.offset).before(mark);
  }
}

function rangeOf(text, quotes) {
  const starts = quotes.map((quote) => text.indexOf(quote));
  const ends = quotes.map((quote, place) => starts[place] + quote.length);
  return starts.includes(-1) ? undefined : [Math.min(...starts), Math.max(...ends)];
}
