// The chat view: the welcome, the transcript and the box to type in.

import { Conversation } from "./conversation.js";
import { announce, fill, h, patch } from "./dom.js";
import { counted } from "./format.js";
import { openDocument } from "./reader.js";
import { session } from "./session.js";
import { suggestedQuestions } from "./suggestions.js";
import { turnView } from "./turn.js";
import { button, icon } from "./widgets.js";

const DOCUMENTS_OFFERED = 6;
const FOLLOWS_WITHIN_PX = 48;
const onTouchScreen = () => matchMedia("(pointer: coarse)").matches;

export class ChatView {
  #conversation = new Conversation((turn) => (turn ? this.#repaint(turn) : this.#relist()));
  #views = new Map();
  #paintIsDue = false;

  #welcome = h("div.welcome");
  #transcript = h("div.transcript");
  #scroller = h("div.scroller", {}, this.#welcome, this.#transcript);
  #send = h("button.button.primary.square");
  #input = h("textarea", {
    rows: 1,
    dir: "auto",
    placeholder: "Ask about the documents",
    "aria-label": "Question",
    oninput: () => this.#fitInput(),
    onkeydown: (event) => this.#onKey(event),
  });
  #form = h(
    "form.composer",
    { onsubmit: (event) => this.#onSubmit(event) },
    this.#input,
    this.#send,
  );
  #footnote = h("p.footnote");
  element = h("div.view.chat", {}, this.#scroller, h("div.dock", {}, this.#form, this.#footnote));

  #actions = {
    regenerate: () => this.#begin(() => this.#conversation.repeat(true)),
    retry: () => this.#begin(() => this.#conversation.repeat(false)),
    askAnew: () => {
      const { question } = this.#conversation.turns.at(-1);
      this.#conversation.clear();
      this.#ask(question);
    },
  };

  constructor() {
    session.addEventListener("signout", () => {
      this.#input.value = "";
      this.#conversation.clear();
    });
    session.addEventListener("change", () => session.library && this.#showLibrary(session.library));
  }

  enter() {
    this.#scrollToEnd();
    this.#focus();
  }

  startOver() {
    this.#conversation.clear();
    this.#focus();
  }

  /** On a touch screen, focus would raise the keyboard over the answer. */
  #focus() {
    if (!onTouchScreen()) this.#input.focus();
  }

  #showLibrary(library) {
    if (library.tenant !== this.#conversation.tenant) this.#conversation.resume(library.tenant);
    patch(
      this.#welcome,
      welcome(library, (question) => this.#ask(question)),
    );
    const model = h("span", {}, `by ${library.model.split("/").at(-1)} `);
    fill(this.#footnote, "Answers ", model, "can be wrong. Check the sources.");
  }

  #ask(question) {
    this.#begin(() => this.#conversation.ask(question));
  }

  async #begin(answering) {
    this.#focus();
    const answered = answering();
    announce("Answering.");
    await answered;
    const turn = this.#conversation.turns.at(-1);
    if (!turn || turn.state === "running") return;
    announce({ done: turn.text, stopped: "Stopped.", failed: turn.error?.message }[turn.state]);
  }

  #onKey(event) {
    if (event.key === "Escape") this.#conversation.stop();
    // Safari ends a composition before its Enter arrives, and marks that key only by code 229.
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || composing) return;
    event.preventDefault();
    if (!this.#conversation.busy) this.#form.requestSubmit();
  }

  #onSubmit(event) {
    event.preventDefault();
    if (this.#conversation.busy) return this.#conversation.stop();
    const question = this.#input.value.trim();
    if (!question) return this.#input.focus();
    this.#input.value = "";
    this.#fitInput();
    this.#ask(question.toWellFormed());
  }

  #fitInput() {
    this.#input.style.height = "auto";
    this.#input.style.height = `${this.#input.scrollHeight}px`;
  }

  #relist() {
    const { turns } = this.#conversation;
    const viewOf = (turn) => this.#views.get(turn) ?? turnView(turn, this.#actions);
    this.#views = new Map(turns.map((turn) => [turn, viewOf(turn)]));
    const elements = [...this.#views.values()].map((view) => view.element);
    fill(this.#transcript, h("h1.unseen", {}, "Chat"), elements);
    announce("");
    this.#welcome.hidden = turns.length > 0;
    this.#transcript.hidden = turns.length === 0;
    this.#showButton();
    this.#scrollToEnd();
  }

  /** Chunks can outrun the screen, so a running answer is painted once a frame. */
  #repaint(turn) {
    if (turn.state !== "running") {
      this.#paint(turn);
      this.#showButton();
    } else if (!this.#paintIsDue) {
      this.#paintIsDue = true;
      requestAnimationFrame(() => {
        this.#paintIsDue = false;
        this.#paint(this.#conversation.turns.at(-1));
      });
    }
  }

  #paint(turn) {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    this.#views.get(turn)?.paint();
    if (scrollHeight - scrollTop - clientHeight < FOLLOWS_WITHIN_PX) this.#scrollToEnd();
  }

  #scrollToEnd() {
    this.#scroller.scrollTop = this.#conversation.turns.length ? this.#scroller.scrollHeight : 0;
  }

  #showButton() {
    const [symbol, label] = this.#conversation.busy ? ["stop", "Stop"] : ["send", "Send"];
    Object.assign(fill(this.#send, icon(symbol)), { title: label, ariaLabel: label });
  }
}

function welcome({ documents, mode }, ask) {
  const paths = documents.filter((file) => file.status === "loaded").map((file) => file.path);
  const failed = documents.filter((file) => file.status === "failed").length;
  const questions = suggestedQuestions(paths);
  const link = (text) => h("a", { href: "#documents" }, text);
  const suggest = (question) =>
    h(
      "button.suggestion",
      { type: "button", onclick: () => ask(question) },
      question,
      icon("onward"),
    );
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
      ? h("div.suggestions", {}, questions.map(suggest))
      : h("div.shelf", {}, paths.slice(0, DOCUMENTS_OFFERED).map(offer)),
  ];
}
