// The list of saved chats. It stands beside the chat, or on a narrow screen in a drawer.

import { button, iconButton, notice, searchBox } from "../ui/controls.js";
import { closesOnBack, confirmed, openDialog } from "../ui/dialogs.js";
import { announce, fill, h, patch } from "../ui/dom.js";
import { counted } from "../ui/format.js";

const PAGE = 50;
const PERIODS = [
  ["Today", 0],
  ["Yesterday", 1],
  ["Last 7 days", 6],
  ["Last 30 days", 29],
];

export class ChatList {
  #saved;
  #actions;
  #chats = null;
  #shown = PAGE;
  #isLoading = false;
  #isOutdated = false;
  #closeDrawer;

  #search = searchBox("Search chats", () => {
    this.#shown = PAGE;
    this.#load();
  });
  #failure = h("div", { role: "alert" });
  #rows = h("div.chat-rows");
  #more = button("Show more chats", () => this.#showMore(), { look: "quiet" });
  #place = h("p.small");
  #deleteAll = button("Delete all chats", () => this.#delete(), { look: "quiet", symbol: "trash" });
  #content = h(
    "div.chat-list",
    {},
    this.#search,
    this.#failure,
    h("div.chat-scroller", {}, this.#rows, this.#more),
    h("div.chat-list-foot", {}, this.#place, this.#deleteAll),
  );
  element = h("section.sidebar", { "aria-label": "Saved chats" }, this.#content);

  /** `actions` are `currentId()`, and `open(id)` and `delete(id)`, which may throw. */
  constructor(saved, actions) {
    this.#saved = saved;
    this.#actions = actions;
    this.#search.maxLength = 200;
    saved.addEventListener("change", () => this.#load());
    saved.addEventListener("move", () => {
      this.#chats = null;
      this.#search.value = "";
      this.show();
      this.#load();
    });
    // Chats from another device.
    document.addEventListener("visibilitychange", () => {
      if (!document.hidden && saved.place) this.#load();
    });
  }

  openDrawer() {
    const close = iconButton("close", "Close", () => this.#closeDrawer());
    const head = h("div.drawer-head", {}, h("h2", {}, "Saved chats"), close);
    const drawer = openDialog("drawer", "Saved chats", head, this.#content);
    this.#closeDrawer = closesOnBack(drawer);
    drawer.addEventListener("close", () => this.element.append(this.#content));
  }

  show() {
    const chats = this.#chats ?? [];
    const isSearching = Boolean(this.#search.value.trim());
    const periods = Map.groupBy(chats.slice(0, this.#shown), periodOf);
    const focused = this.#focusedRow();
    patch(
      this.#rows,
      [...periods].map(([period, some]) => [h("h2", {}, period), some.map(this.#row)]),
      !this.#chats && !this.#failure.hasChildNodes() && h("span.spinner"),
      this.#chats?.length === 0 &&
        h("p.empty", {}, isSearching ? "No chat has these words." : "Your chats will appear here."),
    );
    if (focused && !focused.isConnected) this.#focusOn(focused.dataset.id);
    this.#more.hidden = chats.length <= this.#shown;
    this.#deleteAll.hidden = isSearching || chats.length === 0;
    fill(this.#place, this.#saved.place);
  }

  #row = ({ id, title }) => {
    const onclick = () =>
      this.#attempt("It cannot be opened.", async () => {
        await this.#actions.open(id);
        this.#closeDrawer?.();
      });
    const isOpen = id === this.#actions.currentId();
    return h(
      "div.chat-row",
      { "data-id": id },
      h("button", { type: "button", title, "aria-current": isOpen && "true", onclick }, title),
      iconButton("trash", `Delete “${title}”`, () => this.#delete(id, title)),
    );
  };

  #focusedRow() {
    return document.activeElement?.closest(".chat-row");
  }

  #focusOn(id) {
    (this.#rows.querySelector(`[data-id="${id}"] button`) ?? this.#search).focus();
  }

  #showMore() {
    const next = this.#chats[this.#shown].id;
    this.#shown += PAGE;
    this.show();
    this.#focusOn(next);
  }

  /** One reading at a time, however fast someone types. */
  async #load() {
    this.#isOutdated = true;
    if (this.#isLoading) return;
    this.#isLoading = true;
    while (this.#isOutdated) {
      this.#isOutdated = false;
      await this.#attempt("Your chats cannot be listed.", async () => {
        const chats = await this.#saved.find(this.#search.value);
        if (!this.#isOutdated) this.#chats = chats;
      });
    }
    this.#isLoading = false;
    this.show();
    if (this.#chats && document.activeElement === this.#search && this.#search.value)
      announce(`${counted(this.#chats.length, "chat")} found.`);
  }

  async #delete(id, title) {
    const [question, detail] = id
      ? ["Delete this chat?", title]
      : ["Delete all chats?", `${counted(this.#chats.length, "chat")} will be gone for good.`];
    if (!(await confirmed(question, detail, "Delete"))) return;
    await this.#attempt("Nothing was deleted.", () => this.#actions.delete(id));
  }

  async #attempt(otherwise, work) {
    try {
      await work();
      fill(this.#failure);
    } catch (error) {
      const retry = button("Refresh the list", () => this.#load());
      fill(this.#failure, notice("bad", h("p", {}, `${otherwise} ${error.message}`), retry));
    }
  }
}

function periodOf({ saved_at: seconds }) {
  const midnight = (date) => date.setHours(0, 0, 0, 0);
  const days = Math.round((midnight(new Date()) - midnight(new Date(seconds * 1000))) / 86_400_000);
  return PERIODS.find(([, most]) => days <= most)?.[0] ?? "Older";
}
