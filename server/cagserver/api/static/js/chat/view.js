// The page's chat view: the chat box, with a welcome, the saved chats, and sources that open their
// documents.

import { openDocument } from "../documents/reader.js";
import { correctButton } from "../feedback/correction.js";
import { SavedChats } from "../saved/chats.js";
import { ChatList } from "../saved/list.js";
import { brand } from "../session/brand.js";
import { session } from "../session/session.js";
import { button } from "../ui/controls.js";
import { confirmed } from "../ui/dialogs.js";
import { fill, h, patch } from "../ui/dom.js";
import { counted, inDays } from "../ui/format.js";
import { ChatBox } from "./box.js";
import { editButton } from "./editing.js";
import { hoursKept, keptFor } from "./privacy.js";
import { provenance } from "./served.js";
import { sourceCards } from "./sources.js";
import { sampleQuestions } from "./suggestions.js";

const DOCUMENTS_OFFERED = 6;

export class ChatView {
  #saved = new SavedChats();
  #box = new ChatBox({
    storedAs: "chat",
    placeholder: "Ask about the documents",
    mayRegenerate: true,
    key: () => session.key,
    mayRate: () => session.library?.record_days > 0,
    listSources: sourceCards,
    openSource: (source, range) => openDocument(source.path, source, range),
    provenance,
    editButton,
    moreTools: correctButton,
    save: (chat, turns) => this.#saved.save(chat, turns),
    corpus: () => session.library?.corpus,
    onAnswered({ cag, error }) {
      const outdated = cag && cag.corpus !== session.library?.corpus;
      if (outdated || error?.code === "invalid_api_key") session.refresh();
    },
    onListed: () => this.#list.show(),
  });
  #list = new ChatList(this.#saved, {
    currentId: () => this.#box.chat.id,
    open: (id) => this.#open(id),
    delete: (id) => this.#delete(id),
  });
  element = h("div.view.chat-view", {}, this.#box.element, this.#list.element);

  constructor() {
    for (const source of [session, brand]) {
      source.addEventListener("change", () => session.library && this.#show(session.library));
    }
  }

  enter() {
    this.#box.enter();
  }

  startOver() {
    this.#box.startOver();
  }

  openList() {
    this.#list.openDrawer();
  }

  /** Asks first if leaving would delete more than the chat that is in view. */
  async mayBeForgotten() {
    if (!this.#saved.isInBrowser) return true;
    const chats = await this.#saved.find().catch(() => []);
    if (chats.every(({ id }) => id === this.#box.chat.id)) return true;
    const effect = `This deletes the ${counted(chats.length, "chat")} saved in this browser.`;
    return confirmed("Leave nothing behind?", effect, "Delete and leave");
  }

  async #open(id) {
    const shown = this.#box.chat;
    if (id === shown.id && (shown.isUnsaved || this.#box.busy)) return this.#box.enter();
    const chat = await this.#saved.read(id);
    if (chat.tenant === this.#box.chat.tenant) this.#box.open(chat);
  }

  async #delete(id) {
    const { tenant } = this.#box.chat;
    await this.#saved.delete(id);
    this.#box.discard((chat) => chat.tenant === tenant && (!id || chat.id === id));
  }

  async #show(library) {
    this.#saved.follow(library);
    this.#box.resume(library.tenant);
    this.#box.markChanges();
    patch(this.#box.welcome, welcome(library, this.#box));
    const privacy = await session.call("v1/privacy").catch(() => null);
    if (library === session.library) fill(this.#box.footnote, footnote(library, privacy));
  }
}

function footnote({ model, chat_days: days }, privacy) {
  const areChatsKeptLonger = session.person && privacy && 24 * days > hoursKept(privacy);
  return [
    "Answers ",
    h("span", {}, `by ${model.split("/").at(-1)} `),
    `can be wrong. Check the sources. ${keptFor(privacy)}`,
    areChatsKeptLonger && ` Saved chats stay for ${inDays(days)}.`,
  ];
}

function welcome({ documents, mode }, box) {
  const paths = documents.filter((file) => file.status === "loaded").map((file) => file.path);
  const failed = documents.filter((file) => file.status === "failed").length;
  const questions = brand.questions.length ? brand.questions : sampleQuestions(paths);
  const link = (text) => h("a", { href: "#documents" }, text);
  const offer = (path) => button(path, () => openDocument(path), { symbol: "file" });
  return [
    brand.logo(),
    h("h1", {}, "Ask your documents"),
    h(
      "p",
      {},
      `Answers come from the ${mode === "full" ? "whole text" : "best passages"} of `,
      link(counted(paths.length, "document")),
      ".",
      failed > 0 && [" ", link(counted(failed, "file")), " could not be loaded."],
    ),
    questions.length
      ? box.suggest(questions)
      : h("div.offered", {}, paths.slice(0, DOCUMENTS_OFFERED).map(offer)),
  ];
}
