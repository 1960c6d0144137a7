// A document's text as the model reads it, opened at a source's passage.

import { call } from "./api.js";
import { offsetOf, placeOf } from "./citations.js";
import { fill, h } from "./dom.js";
import { session } from "./session.js";
import { button, icon, iconButton, notice, openDialog } from "./widgets.js";

/** How much text is laid out at a time. A document may have millions of characters. */
const STRETCH = 30_000;

/** `range` narrows the mark to a part of the source's text. */
export async function openDocument(path, source, range) {
  const body = h("div.reader-body", { tabindex: 0 }, h("span.spinner"));
  const place = (source && placeOf({ ...source, title: null })) || "As the model reads it";
  const title = h("div", {}, h("h2", {}, h("bdi", {}, path)), h("p", {}, h("bdi", {}, place)));
  const close = iconButton("close", "Close", () => leave());
  const dialog = openDialog(
    "reader",
    path,
    h("div.reader-head", {}, icon("file"), title, close),
    body,
  );
  const leave = closesOnBack(dialog);
  body.focus();

  const quote = source && h("blockquote.verbatim", { dir: "auto" }, source.text);
  try {
    const url = `v1/documents/${path.split("/").map(encodeURIComponent).join("/")}`;
    const { text } = await call(url, { key: session.key });
    const passage = source && locate(text, source, range);
    const changed = notice(
      "warn",
      "The document has changed since this answer, which rested on:",
      quote,
    );
    fill(body, source && !passage && changed, stretchOf(text, passage ?? [0, 0]));
    const mark = body.querySelector("mark");
    mark?.scrollIntoView({ block: mark.offsetHeight < body.clientHeight ? "center" : "start" });
  } catch (error) {
    fill(
      body,
      notice(
        "bad",
        error.status === 404 ? "This document is no longer loaded." : error.message,
        quote,
      ),
    );
  }
}

/** Gives the dialog an entry in the history. Returns what closes it, by leaving that entry. */
function closesOnBack(dialog) {
  const listening = new AbortController();
  let isInHistory = true;
  const leave = () => {
    if (isInHistory) history.back();
    isInHistory = false;
  };
  const close = () => {
    isInHistory = false;
    dialog.close();
  };
  history.pushState(null, "");
  addEventListener("popstate", close, { signal: listening.signal });
  dialog.addEventListener("cancel", (event) => {
    event.preventDefault();
    leave();
  });
  dialog.addEventListener("close", () => {
    listening.abort();
    leave();
  });
  return leave;
}

/** The passage's range in `text`, or null. */
function locate(text, source, [from, to] = [0, source.text.length]) {
  let start = offsetOf(text, source.start);
  if (!text.startsWith(source.text, start)) start = text.indexOf(source.text);
  return start < 0 ? null : [start + from, start + to];
}

/** The text around a range, which is marked, with buttons that lay out more of it. */
function stretchOf(text, [start, end]) {
  let from = boundary(text, start - STRETCH);
  let to = boundary(text, end + STRETCH);
  const mark = end > start && h("mark", {}, styled(text.slice(start, end)));
  const page = h(
    "div.document.verbatim",
    {},
    styled(text.slice(from, start)),
    mark,
    styled(text.slice(end, to)),
  );
  const earlier = button("Show earlier text", () => {
    const until = from;
    from = boundary(text, from - STRETCH);
    page.prepend(...styled(text.slice(from, until)));
    earlier.hidden = from === 0;
  });
  const later = button("Show more", () => {
    const since = to;
    to = boundary(text, to + STRETCH);
    page.append(...styled(text.slice(since, to)));
    later.hidden = to === text.length;
  });
  earlier.hidden = from === 0;
  later.hidden = to === text.length;
  return [earlier, page, later];
}

/** A place near `offset` to cut at: a line's start if one is close, and never inside a character. */
function boundary(text, offset) {
  if (offset <= 0) return 0;
  if (offset >= text.length) return text.length;
  const toLineStart = text.slice(offset, offset + 1000).indexOf("\n") + 1;
  return offset + (toLineStart || Number(text.codePointAt(offset - 1) > 0xffff));
}

/** Sets headings and table rows apart by type alone. Every character stays as it is. */
function styled(text) {
  return text.split(/^(#{1,6} .*|\|.*)$/m).map((part, place) => {
    if (place % 2 === 0) return part;
    return h(part.startsWith("#") ? "strong" : "code", {}, part);
  });
}
