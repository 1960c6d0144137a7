// What became of each file, with filters by status and by name.

import { card, meter } from "../ui/cards.js";
import { badge, icon, searchBox } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { number } from "../ui/format.js";
import { finderIn } from "../ui/matching.js";
import { pagedTable } from "../ui/table.js";
import { openDocument } from "./reader.js";

/** In the order of the list: what needs attention comes first. */
const FATES = {
  failed: { label: "Failed", tone: "bad" },
  left_out: { label: "Left out", tone: "bad" },
  changing: { label: "Being written", tone: "warn" },
  doubtful: { label: "Needs a look", tone: "warn" },
  pending: { label: "Waiting for OCR", tone: "neutral" },
  ocr: { label: "Read by OCR", tone: "good" },
  loaded: { label: "Loaded", tone: "good" },
  ignored: { label: "Ignored", tone: "neutral" },
};
const RANKS = Object.keys(FATES);
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

export class FileList {
  #library = null;
  #files = [];
  #find;
  #largest = 0;
  #filter = "all";
  #uploader;

  #filters = h("div.filters", { role: "group", "aria-label": "Status" });
  #search = searchBox("Filter by name", () => this.#list());
  #note = h("p.small.card-note");
  #table = pagedTable({
    pageSize: 100,
    empty: () => (this.#files.length ? "No file matches." : "No files are listed."),
    columns: [
      { title: "File", look: "lead", cell: (file) => this.#nameOf(file) },
      { title: "Status", cell: ({ fate }) => badge(FATES[fate].tone, FATES[fate].label) },
      {
        title: "Tokens",
        look: "figure",
        cell: ({ tokens }) => tokens > 0 && [number(tokens), meter(tokens / this.#largest)],
      },
    ],
  });
  element = card(
    "Files",
    h("div.tools", {}, this.#filters, this.#search),
    this.#note,
    this.#table.element,
  );

  constructor(uploader) {
    this.#uploader = uploader;
  }

  show(library) {
    const before = this.#library;
    this.#library = library;
    if (library.documents === before?.documents && library.role === before.role) return;
    if (library.tenant !== before?.tenant) this.#search.value = "";
    this.#files = library.documents.toSorted(
      (a, b) => RANKS.indexOf(a.fate) - RANKS.indexOf(b.fate) || byName(a.path, b.path),
    );
    this.#find = finderIn(this.#files, (file) => file.path);
    this.#largest = this.#files.reduce((most, file) => Math.max(most, file.tokens), 0);
    const notes = {
      admin: "The operator sees the list. A file's text opens only for the tenant's own people.",
      editor: "Drag files here to add them. Only uploads can be replaced or deleted here.",
    };
    fill(this.#note, notes[library.role]);
    this.#offerFilters();
    this.#list();
  }

  #passes(filter, file) {
    if (filter === "uploads") return file.path.startsWith(this.#library.uploads);
    return filter === "all" || file.fate === filter;
  }

  #offerFilters() {
    const choices = Object.entries({
      all: { label: "All" },
      ...FATES,
      uploads: { label: "Uploads" },
    })
      .map(([value, { label }]) => {
        const count = this.#files.filter((file) => this.#passes(value, file)).length;
        return { value, label, count };
      })
      .filter(({ value, count }) => value === "all" || (count && count < this.#files.length));
    if (!choices.some(({ value }) => value === this.#filter)) this.#filter = "all";
    const choice = ({ value, label, count }) => {
      const onclick = () => {
        this.#filter = value;
        this.#list();
      };
      return h(
        "button",
        { type: "button", value, onclick },
        `${label} `,
        h("span", {}, number(count)),
      );
    };
    const hadFocus = this.#filters.contains(document.activeElement);
    fill(this.#filters, choices.length > 1 && choices.map(choice));
    if (hadFocus) (this.#filters.querySelector(`[value=${this.#filter}]`) ?? this.#search).focus();
  }

  #list() {
    for (const filter of this.#filters.children) filter.ariaPressed = filter.value === this.#filter;
    const found = this.#find(this.#search.value);
    this.#table.show(found.filter((file) => this.#passes(this.#filter, file)));
  }

  #nameOf({ path, tokens, reason }) {
    const name = [icon("file"), h("bdi", {}, path)];
    const opener = { type: "button", onclick: () => openDocument(path) };
    const opens = tokens > 0 && this.#library.role !== "admin";
    const about = [
      opens ? h("button.file", opener, name) : h("span.file", {}, name),
      reason && h("p.reason", {}, reason),
    ];
    return h("div.spread", {}, h("div", {}, about), this.#uploader.toolsFor(path));
  }
}
