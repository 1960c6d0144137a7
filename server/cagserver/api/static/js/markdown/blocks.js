// Model output as Markdown. A document can steer the model, so none of it is ever parsed as HTML.
// What could belong to a fact stays as it was typed, where a library would take it for markup.

import { copyButton } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { renderInline } from "./inline.js";

const MOST_NESTING = 8;
const NARROWEST_WRAP = 60;
export const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
// Not "# of seats" or "# 4".
const HEADING = /^(#{2,6}(?= +\S)|#(?= +[^\s\p{Ll}\p{N}])) +/u;
// Not "***", which may hide a password.
const RULE = /^ *-{3,} *$/;
// Not "> 5 days" or ">= 5".
const QUOTE = /^ *>(?: (?! *[\p{N}\p{Sc}=])|$)/u;
// Not "1979." or "* * * * *".
const ITEM = /^( *)([-*+](?! +[-*+](?: |$))|\d{1,9}[.)]) +(?=\S)/;
const COLUMN = /^(:?)-+(:?)$/;

/** Returns the nodes of the rendered text. They hold no character that the text does not. */
export function renderMarkdown(text) {
  const untabbed = text.replace(/^\t+/gm, (tabs) => "    ".repeat(tabs.length));
  return blocks(untabbed.split(/\r\n?|\n/), 0);
}

/** Each kind returns the element that begins at `start`, if any, and the line after a long one. */
function blocks(lines, depth) {
  const kinds = depth < MOST_NESTING ? [code, heading, rule, quote, table, list] : [];
  const elements = [];
  let paragraph;
  for (let start = 0; start < lines.length;) {
    const [element, end] =
      kinds.reduce((found, kind) => found || kind(lines, start, depth + 1), null) || [];
    if (element || isBlank(lines[start])) paragraph = null;
    else if (paragraph)
      paragraph.append(breakBefore(lines, start), ...renderInline(lines[start].trimEnd()));
    else elements.push((paragraph = h("p", {}, renderInline(lines[start].trim()))));
    if (element) elements.push(element);
    start = end ?? start + 1;
  }
  return elements;
}

/** In a document, CSS undoes a break that only wraps a sentence at its author's margin. */
function breakBefore(lines, start) {
  const isWrap = lines[start - 1].length >= NARROWEST_WRAP && /^\p{Ll}/u.test(lines[start]);
  return isWrap ? h("span.wrap", {}, "\n") : "\n";
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));

/** The first line from `start` on that fails the test. */
function endOf(lines, start, test) {
  while (start < lines.length && test(lines[start])) start++;
  return start;
}

function code(lines, start) {
  const [, indent, fence, label] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const closing = new RegExp(`^ *${fence}+\\s*$`);
  const end = endOf(lines, start + 1, (line) => !closing.test(line));
  const inner = lines.slice(start + 1, end).map((line) => dedent(line, indent.length));
  const text = inner.join("\n");
  const copy = copyButton("Copy code", () => text);
  const head = h("div.code-head", {}, h("span", {}, label.trim()), copy);
  return [h("div.code", {}, head, h("pre", { tabindex: 0 }, h("code", {}, text))), end + 1];
}

function heading(lines, start) {
  const [marks, level] = HEADING.exec(lines[start]) ?? [];
  return marks && [h(`h${level.length}`, {}, renderInline(lines[start].slice(marks.length)))];
}

function rule(lines, start) {
  return RULE.test(lines[start]) && [h("hr")];
}

function quote(lines, start, depth) {
  if (lines[start].trim() === ">") return null;
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start && [h("blockquote", {}, blocks(inner, depth)), end];
}

/** A row keeps the cells that have no heading. */
function table(lines, start) {
  const isRow = (line) => line?.includes("|");
  if (!isRow(lines[start]) || !isRow(lines[start + 1])) return null;
  const columns = cellsOf(lines[start + 1]).map((cell) => COLUMN.exec(cell));
  if (!columns.length || columns.includes(null)) return null;
  const aligns = columns.map(([, left, right]) => right && (left ? "center" : "right"));
  const row = (tag, line) => {
    const cell = (text, column) => h(tag, { align: aligns[column] || null }, renderInline(text));
    return h("tr", {}, cellsOf(line).map(cell));
  };
  const end = endOf(lines, start + 2, isRow);
  const body = lines.slice(start + 2, end).map((line) => row("td", line));
  const element = h("table", {}, h("thead", {}, row("th", lines[start])), h("tbody", {}, body));
  return [h("div.table-frame", { tabindex: 0 }, element), end];
}

function cellsOf(line) {
  const closed = line.trim().replace(/^\|/, "").replace(/\|?$/, "|");
  return closed.match(/(?:`[^`]*`|\\\|(?!$)|[^|])*\|/g).map((cell) =>
    cell
      .slice(0, -1)
      .trim()
      .replaceAll("\\|", "|")
      .replace(/(`[^`]*`)|<br ?\/?>/gi, (_, quoted) => quoted ?? "\n"),
  );
}

/** Markers stay as typed, since the browser would count for itself. Only several dashes or stars
 * become bullets: a lone dash may be a minus, and a lone star a footnote. */
function list(lines, start, depth) {
  const items = [];
  let sort;
  for (let match; (match = ITEM.exec(lines[start] ?? ""));) {
    const [opening, indent, marker] = match;
    if ((sort ??= marker.at(-1)) !== marker.at(-1)) break;
    const end = endOf(lines, start + 1, (line) => isBlank(line) || indentOf(line) > indent.length);
    const below = lines.slice(start + 1, end).map((line) => dedent(line, opening.length));
    items.push({ marker, inner: [lines[start].slice(opening.length), ...below] });
    start = end;
  }
  if (!sort) return null;
  const hasBullets = items.length > 1 && "-*".includes(sort);
  const item = ({ marker, inner }) =>
    h("li", {}, !hasBullets && h("span.marker", {}, `${marker} `), blocks(inner, depth));
  return [h(".)".includes(sort) ? "ol" : "ul", {}, items.map(item)), start];
}
