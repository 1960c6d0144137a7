// A document, formatted or as the exact text that the model reads, opened at a source's passage.

import { offsetOf, placeOf } from "../chat/citations.js";
import { partsOf } from "../markdown/parts.js";
import { renderPassage } from "../markdown/passage.js";
import { session } from "../session/session.js";
import { button, icon, iconButton, notice } from "../ui/controls.js";
import { closesOnBack, openDialog } from "../ui/dialogs.js";
import { fill, h } from "../ui/dom.js";

/** These are not Markdown: in them, `# Note` is no heading. */
const PLAIN = /\.(te?xt|ya?ml|toml|xml|adoc|asciidoc|org|tex|wiki|srt|vtt|ics|(nd)?jsonl?)$/i;

/** `range` narrows the mark to a part of the source's text. */
export async function openDocument(path, source, range) {
  const body = h("div.reader-body", { tabindex: 0 }, h("span.spinner"));
  const place = source && placeOf({ ...source, title: null });
  const title = h("div", {}, h("h2", {}, h("bdi", {}, path)), h("p", {}, h("bdi", {}, place)));
  const close = iconButton("close", "Close", () => leave());
  const head = h("div.reader-head", {}, icon("file"), title, close);
  const leave = closesOnBack(openDialog("reader", path, head, body));
  body.focus();

  const quote = source && h("blockquote.verbatim", { dir: "auto" }, source.text);
  const url = `v1/documents/${path.split("/").map(encodeURIComponent).join("/")}`;
  const reply = await session.call(url).catch((error) => error);
  if (reply instanceof Error) {
    const cause = reply.status === 404 ? "This document is no longer loaded." : reply.message;
    return fill(body, notice("bad", cause, quote));
  }
  const passage = source && locate(reply.text, source, range);
  const changed = "The document has changed since this answer, which rested on:";
  const view = new DocumentView(reply.text, passage ?? [0, 0], body, PLAIN.test(path));
  fill(body, source && !passage && notice("warn", changed, quote), view.elements);
  close.before(view.switch);
  view.scrollToMark();
}

/** The passage's range in `text`, or null. */
function locate(text, source, [from, to] = [0, source.text.length]) {
  let start = offsetOf(text, source.start);
  if (!text.startsWith(source.text, start)) start = text.indexOf(source.text);
  return start < 0 ? null : [start + from, start + to];
}

/** The parts around a range, which is marked, with buttons that lay out more of them. */
class DocumentView {
  #text;
  #range;
  #scroller;
  #parts;
  #first;
  #last;
  #isExact;

  #page = h("div.document");
  #earlier = button("Show earlier text", () => this.#extend(--this.#first, "prepend"));
  #later = button("Show more", () => this.#extend(++this.#last, "append"));
  elements = [this.#earlier, this.#page, this.#later];
  switch = button("Exact text", () => this.#switch());

  constructor(text, [start, end], scroller, isExact) {
    this.#text = text;
    this.#range = [start, end];
    this.#scroller = scroller;
    this.#isExact = isExact;
    this.#parts = partsOf(text);
    const placeAt = (offset) => this.#parts.findLastIndex((part) => part.start <= offset);
    this.#first = Math.max(0, placeAt(start) - 1);
    this.#last = Math.min(this.#parts.length - 1, placeAt(end) + 1);
    this.#layOut();
  }

  scrollToMark() {
    const marks = [...this.#page.querySelectorAll("mark")];
    const [top, bottom] = [marks[0], marks.at(-1)].map((mark) => mark?.getBoundingClientRect());
    const fits = top && bottom.bottom - top.top < this.#scroller.clientHeight / 2;
    marks[0]?.scrollIntoView({ block: fits ? "center" : "start" });
  }

  /** Stays at the mark if that is in view, and else about where the person had got to. */
  #switch() {
    const scroller = this.#scroller;
    const share = scroller.scrollTop / scroller.scrollHeight;
    const mark = this.#page.querySelector("mark")?.getBoundingClientRect();
    this.#isExact = !this.#isExact;
    this.#layOut();
    scroller.scrollTop = share * scroller.scrollHeight;
    if (mark?.bottom > 0 && mark.top < innerHeight) this.scrollToMark();
  }

  #layOut() {
    this.switch.ariaPressed = this.#isExact;
    const shown = this.#parts.slice(this.#first, this.#last + 1);
    fill(this.#page, shown.map(this.#render));
    this.#showButtons();
  }

  #extend(place, where) {
    this.#page[where](this.#render(this.#parts[place]));
    this.#scroller.focus({ preventScroll: true });
    this.#showButtons();
  }

  #showButtons() {
    this.#earlier.hidden = this.#first === 0;
    this.#later.hidden = this.#last === this.#parts.length - 1;
  }

  #render = ({ start, end, lead }) => {
    const own = this.#text.slice(start, end);
    const [from, to] = this.#range.map((at) => Math.min(Math.max(at, start), end) - start);
    if (this.#isExact) {
      const mark = to > from && h("mark", {}, own.slice(from, to));
      return h("div.exact-text", {}, own.slice(0, from), mark, own.slice(to));
    }
    return renderPassage(lead + own, lead.length + from, lead.length + to);
  };
}
