// The transcript and the box to type in, which the page and the widget share.

import { button, icon, isSendKey, notice } from "../ui/controls.js";
import { announce, fill, h, patch } from "../ui/dom.js";
import { Conversation } from "./conversation.js";
import { turnView, VERDICTS } from "./turn.js";

const FOLLOWS_WITHIN_PX = 48;
const DOUBLE_CLICK_MS = 500;
const onTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/**
 * `options` say how the page and the widget differ. Those in brackets may be left out.
 *
 *   storedAs, placeholder, key(), mayRate(), [mayRegenerate]
 *   listSources(sources, open), openSource(source, range, below), [provenance(turn)]
 *   [refuse(question)]   why it cannot be sent, if so
 *   [recall(turns)]      which earlier turns to send
 *   [explain(error)]     a failure in other words than the server's
 *   [moreTools(turn)]    further buttons under a finished answer
 *   [editButton(question, element, reword)]
 *   [save(chat, turns)]  without it, only this chat and the one before are kept, in the tab
 *   [corpus()]           the version of the documents now
 *   [onAnswered(turn)], [onListed()]
 */
export class ChatBox {
  #options;
  #conversation;
  #views = new Map();
  #paintIsDue = false;
  #clickedAt = -Infinity;

  welcome = h("div.welcome");
  footnote = h("p.footnote");
  #back = button("Previous chat", () => this.open(this.#conversation.previous), {
    look: "quiet.previous",
  });
  #transcript = h("div.transcript");
  #outdated = h("p.change", {}, "The documents have changed since the last answer");
  #scroller = h("div.scroller", {}, this.#back, this.welcome, this.#transcript, this.#outdated);
  #unsaved = h("div.refusal", { role: "status" });
  #refusal = h("div.refusal", { role: "alert" });
  #send = h("button.button.primary.square", {
    type: "button",
    onclick: (event) => this.#onClick(event),
  });
  #input = h("textarea", {
    rows: 1,
    dir: "auto",
    "aria-label": "Question",
    oninput: () => this.#onInput(),
    onkeydown: (event) => this.#onKey(event),
  });
  element = h(
    "div.view.chat",
    {},
    this.#scroller,
    h(
      "div.dock",
      {},
      this.#unsaved,
      this.#refusal,
      h("div.composer", {}, this.#input, this.#send),
      this.footnote,
    ),
  );

  #actions = {
    repeat: () => this.#begin(() => this.#conversation.repeat(false)),
    regenerate: () => this.#begin(() => this.#conversation.repeat(true)),
    askAlone: () => this.#begin(() => this.#conversation.askAlone()),
    rate: (...rated) => this.#conversation.rate(...rated),
    goOn: () => this.#begin(() => this.#conversation.goOn()),
    withdraw: () => this.#handBack(this.#conversation.withdraw()),
    reword: (turn, question) =>
      this.#begin(async () => {
        if (!(await this.#conversation.reword(turn, question))) this.#handBack(question);
      }),
  };

  constructor(options) {
    this.#options = options;
    this.#input.placeholder = options.placeholder;
    const on = {
      turn: (turn) => this.#repaint(turn),
      list: () => this.#relist(),
      save: () => this.#showSaving(),
    };
    this.#conversation = new Conversation(on, options);
    this.#keepEndInView();
  }

  get chat() {
    return this.#conversation.chat;
  }

  get busy() {
    return this.#conversation.busy;
  }

  /** Takes up what this tab had, unless it was another tenant's. */
  resume(tenant) {
    if (tenant !== this.chat.tenant) this.#type(this.#conversation.resume(tenant));
  }

  enter() {
    this.#fitInput();
    this.#scrollToEnd();
    this.#focus();
  }

  startOver() {
    this.open();
  }

  open(chat) {
    this.#conversation.open(chat);
    this.#focus();
  }

  discard(isDeleted) {
    this.#conversation.discard(isDeleted);
  }

  /** Wherever an answer rests on other documents than the one before, or than there are now. */
  markChanges() {
    let corpus;
    for (const [{ cag }, view] of this.#views) {
      view.change.hidden = !(corpus && cag && cag.corpus !== corpus);
      corpus = cag?.corpus ?? corpus;
    }
    const now = this.#options.corpus?.();
    const isOutdated = corpus && now && now !== corpus && !this.busy;
    this.#following(() => (this.#outdated.hidden = !isOutdated));
  }

  /** Returns buttons that ask these questions. */
  suggest(questions) {
    const offer = (question) => {
      const onclick = () => this.#ask(question);
      return h("button.suggestion", { type: "button", onclick }, question, icon("onward"));
    };
    return h("div.suggestions", {}, questions.map(offer));
  }

  #handBack(question) {
    this.#type([question, this.#input.value].join("\n").trim());
    this.#input.focus();
  }

  /** On a touch screen, focus would raise the keyboard over the answer. */
  #focus() {
    if (!onTouchScreen()) this.#input.focus();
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
    const verdict = VERDICTS[turn.cag?.verdict];
    const done = verdict ? `${verdict}. ${turn.text}` : turn.text;
    const outcomes = { done, stopped: "Stopped.", failed: turn.error?.message };
    announce(turn.setback ?? outcomes[turn.state]);
  }

  #onKey(event) {
    if (event.key === "Escape" && !event.isComposing && this.busy) {
      event.preventDefault();
      this.#conversation.stop();
    } else if (isSendKey(event)) {
      event.preventDefault();
      if (!this.busy) this.#submit();
    }
  }

  /** Send turns into Stop, which the second half of a double click or tap must not press. */
  #onClick({ detail, timeStamp }) {
    if (detail > 1) return;
    if (!this.busy) {
      this.#clickedAt = timeStamp;
      this.#submit();
    } else if (timeStamp - this.#clickedAt > DOUBLE_CLICK_MS) this.#conversation.stop();
  }

  #submit() {
    const question = this.#input.value.trim().toWellFormed();
    const refusal = this.#options.refuse?.(question);
    fill(this.#refusal, refusal && notice("warn", refusal));
    if (!question || refusal) return this.#input.focus();
    this.#type("");
    this.#ask(question);
  }

  #type(text) {
    this.#input.value = text;
    this.#onInput();
  }

  #onInput() {
    fill(this.#refusal);
    this.#conversation.keepDraft(this.#input.value);
    this.#fitInput();
  }

  #fitInput() {
    this.#input.style.height = "auto";
    if (this.#input.value) this.#input.style.height = `${this.#input.scrollHeight}px`;
  }

  #relist() {
    const { turns } = this.#conversation;
    const viewOf = (turn) => this.#views.get(turn) ?? turnView(turn, this.#actions, this.#options);
    this.#views = new Map(turns.map((turn) => [turn, viewOf(turn)]));
    const elements = [...this.#views.values()].map((view) => view.element);
    fill(this.#transcript, h("h1.unseen", {}, "Chat"), elements);
    announce("");
    this.welcome.hidden = turns.length > 0;
    this.#transcript.hidden = turns.length === 0;
    this.#showSaving();
    this.#showButton();
    this.markChanges();
    this.#scrollToEnd();
    this.#options.onListed?.();
  }

  #showSaving() {
    const { chat, previous, turns } = this.#conversation;
    const retry = button("Save again", () => this.#conversation.save());
    const unsaved = notice("warn", h("p", {}, `This chat is not saved. ${chat.trouble}`), retry);
    this.#following(() => patch(this.#unsaved, chat.trouble && turns.length > 0 && unsaved));
    this.#back.hidden = !previous;
  }

  /** Chunks can outrun the screen, so a running answer is painted once a frame. */
  #repaint(turn) {
    if (turn.state !== "running") {
      this.#paint(turn);
      this.#showButton();
      this.markChanges();
    } else if (!this.#paintIsDue) {
      this.#paintIsDue = true;
      requestAnimationFrame(() => {
        this.#paintIsDue = false;
        this.#paint(this.#conversation.turns.at(-1));
      });
    }
  }

  #paint(turn) {
    this.#following(() => this.#views.get(turn)?.paint());
  }

  /** Whoever is at the end of the transcript stays there. */
  #following(change) {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    change();
    const wasAtEnd = scrollHeight - scrollTop - clientHeight < FOLLOWS_WITHIN_PX;
    if (wasAtEnd && this.#conversation.turns.length) this.#scrollToEnd();
  }

  /** A phone's keyboard, or a long question, takes its room from the transcript. */
  #keepEndInView() {
    let height = 0;
    new ResizeObserver(() => {
      const lost = height - this.#scroller.clientHeight;
      height -= lost;
      if (lost > 0 && this.#conversation.turns.length) this.#scroller.scrollTop += lost;
    }).observe(this.#scroller);
  }

  #scrollToEnd() {
    this.#scroller.scrollTop = this.#conversation.turns.length ? this.#scroller.scrollHeight : 0;
  }

  #showButton() {
    const [symbol, label] = this.busy ? ["stop", "Stop"] : ["send", "Send"];
    Object.assign(fill(this.#send, icon(symbol)), { title: label, ariaLabel: label });
  }
}
