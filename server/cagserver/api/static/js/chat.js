// The page's chat view: the chat box, with a welcome and sources that open their documents.

import { ChatBox } from "./chatbox.js";
import { fill, h, patch } from "./dom.js";
import { correctButton } from "./feedback/correction.js";
import { counted } from "./format.js";
import { openDocument } from "./reader.js";
import { provenance } from "./served.js";
import { session } from "./session.js";
import { sourceCards } from "./sources.js";
import { suggestedQuestions } from "./suggestions.js";
import { button } from "./widgets.js";

const DOCUMENTS_OFFERED = 6;

export class ChatView {
  #box = new ChatBox({
    storedAs: "chat",
    placeholder: "Ask about the documents",
    mayRegenerate: true,
    key: () => session.key,
    mayRate: () => session.library?.record_days > 0,
    listSources: sourceCards,
    openSource: (source, range) => openDocument(source.path, source, range),
    provenance,
    moreTools: correctButton,
    onAnswered({ cag, error }) {
      const outdated = cag && cag.corpus !== session.library?.corpus;
      if (outdated || error?.code === "invalid_api_key") session.refresh();
    },
  });
  element = this.#box.element;

  constructor() {
    session.addEventListener("change", () => session.library && this.#showLibrary(session.library));
  }

  enter() {
    this.#box.enter();
  }

  startOver() {
    this.#box.startOver();
  }

  #showLibrary(library) {
    const { tenant, model, record_days: days } = library;
    this.#box.resume(tenant);
    patch(this.#box.welcome, welcome(library, this.#box));
    fill(
      this.#box.footnote,
      "Answers ",
      h("span", {}, `by ${model.split("/").at(-1)} `),
      "can be wrong. Check the sources.",
      days > 0 && ` Questions and answers are kept for up to ${counted(Math.ceil(days), "day")}.`,
    );
  }
}

function welcome({ documents, mode }, box) {
  const paths = documents.filter((file) => file.status === "loaded").map((file) => file.path);
  const failed = documents.filter((file) => file.status === "failed").length;
  const questions = suggestedQuestions(paths);
  const link = (text) => h("a", { href: "#documents" }, text);
  const offer = (path) => button(path, () => openDocument(path), { symbol: "file" });
  return [
    h("img", { src: "static/icon.svg", alt: "", width: 48, height: 48 }),
    h("h1", {}, "Ask your documents"),
    h(
      "p",
      {},
      mode === "full" ? "The model has already read " : "Answers come from the best passages of ",
      link(counted(paths.length, "document")),
      ".",
      failed > 0 && [" ", link(counted(failed, "file")), " could not be read."],
    ),
    questions.length
      ? box.suggest(questions)
      : h("div.shelf", {}, paths.slice(0, DOCUMENTS_OFFERED).map(offer)),
  ];
}
