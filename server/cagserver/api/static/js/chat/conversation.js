// The turns of a chat and the asking of them. It touches no element.

import { call, streamChat } from "../api.js";
import { thisTab } from "../session/storage.js";

/** At the usual 0, the model would write the same words again. */
const REGENERATING = { afresh: true, temperature: 0.7 };
/** It follows the question, which retrieval and the checks of an answer go by. */
const GO_ON = "Your answer was cut off. Continue from where it stopped, and repeat nothing.";

/** A turn's `state` goes from running to done, stopped or failed. */
const newTurn = (asked) => ({ ...asked, text: "", reasoning: "", state: "running" });
const again = ({ question, continues }) => newTurn({ question, continues });

export const isTooLong = ({ error }) =>
  ["context_length_exceeded", "request_too_large"].includes(error?.code);

export class Conversation {
  /** `isUnsaved` until `options.save` has taken its last change, and `trouble` if that failed. */
  chat = { tenant: null, turns: [] };
  /** The last chat that was left and is saved nowhere. */
  previous = null;
  #running = null;
  #on;
  #options;

  /** `on.turn(turn)` follows a change to one turn, `on.list()` one to the list, and `on.save()`
   * the end of a save. */
  constructor(on, options) {
    this.#on = on;
    this.#options = options;
  }

  get turns() {
    return this.chat.turns;
  }

  get busy() {
    return this.turns.at(-1)?.state === "running";
  }

  /** Returns the unsent question, which goes along to another tenant. */
  resume(tenant) {
    const kept = thisTab.get(this.#options.storedAs);
    const { previous, ...chat } = kept?.tenant === tenant ? kept : {};
    this.#show({ tenant, turns: [], ...chat }, previous?.turns && previous);
    if (chat.isUnsaved) this.save();
    return thisTab.get(this.#draftName)?.text ?? "";
  }

  keepDraft(text) {
    thisTab.set(this.#draftName, text ? { text } : null);
  }

  /** Leaves this chat for another, or for an empty one. */
  open(chat) {
    const mayBeLost = this.turns.length && (!this.#options.save || this.chat.trouble);
    const previous = mayBeLost ? this.chat : chat !== this.previous && this.previous;
    this.#show(chat ?? { tenant: this.chat.tenant, turns: [] }, previous);
  }

  /** Drops those of the two chats that pass the test. Emptied, they cannot be saved again. */
  discard(isDeleted) {
    if (this.previous && isDeleted(this.previous)) this.previous = null;
    if (isDeleted(this.chat)) {
      this.#change(this.chat, []);
      this.open();
    }
    this.#keepInTab();
    this.#on.save();
  }

  stop() {
    this.#running?.abort();
  }

  /** Takes the last turn back, and returns its question. */
  withdraw() {
    const { question } = this.turns.at(-1);
    this.#change(this.chat, this.turns.slice(0, -1));
    return question;
  }

  ask(question) {
    return this.#answer(this.turns, newTurn({ question }));
  }

  goOn() {
    return this.#answer(this.turns, again({ ...this.turns.at(-1), continues: true }));
  }

  repeat(afresh) {
    return this.#replaceLast(again(this.turns.at(-1)), afresh && REGENERATING);
  }

  /** What followed an earlier question stays, as the new wording is asked in a copy of the chat.
   * Resolves to false if the old wording is back. */
  async reword(old, question) {
    if (old === this.turns.at(-1)) return this.#replaceLast(newTurn({ question }));
    const earlier = structuredClone(this.turns.slice(0, this.turns.indexOf(old)));
    this.open();
    await this.#answer(earlier, newTurn({ question }));
    return true;
  }

  /** Moves the last question to a new chat, unless it is too long even there. */
  async askAlone() {
    const { chat, previous } = this;
    const turn = newTurn({ question: this.withdraw() });
    this.open();
    await this.#answer([], turn);
    if (!isTooLong(turn) || this.turns.at(-1) !== turn) return;
    this.withdraw();
    this.#show(chat, previous);
    this.#change(chat, [...chat.turns, turn]);
  }

  /** Throws if the server has not taken it. */
  async rate(turn, rating, comment) {
    const { chat } = this;
    const body = { id: turn.id, rating, comment: comment?.toWellFormed() };
    await call("v1/feedback", { key: this.#options.key(), body }).catch(async (error) => {
      const isUnknown = error.status === 404;
      throw new Error(isUnknown ? "This answer is not kept." : await this.#explain(error));
    });
    turn.rating = rating;
    this.save(chat);
  }

  async save(chat = this.chat) {
    const turns = chat.turns.map(settled).filter((turn) => !isTooLong(turn));
    const saving = this.#options.save?.(chat, turns);
    chat.isUnsaved = Boolean(saving);
    this.#keepInTab();
    if (!saving) return;
    const { revision } = chat;
    const failure = await saving.catch((error) => error);
    if (revision !== chat.revision) return;
    Object.assign(chat, { isUnsaved: Boolean(failure), trouble: failure?.message });
    if (chat === this.previous && !failure) this.previous = null;
    const isLeft = chat !== this.chat && chat.tenant === this.chat.tenant;
    if (failure && isLeft && chat.turns.length) this.previous = chat;
    this.#keepInTab();
    this.#on.save();
  }

  get #draftName() {
    return `${this.#options.storedAs}-draft`;
  }

  #explain(error) {
    return this.#options.explain?.(error) ?? error.message;
  }

  #show(chat, previous) {
    this.stop();
    Object.assign(this, { chat, previous: previous || null });
    this.#keepInTab();
    this.#on.list();
  }

  #change(chat, turns) {
    chat.turns = turns;
    this.save(chat);
    if (chat === this.chat) this.#on.list();
  }

  #keepInTab() {
    const kept = (chat) => chat && { ...chat, turns: chat.turns.map(settled) };
    const whole = { ...kept(this.chat), previous: kept(this.previous) };
    thisTab.set(this.#options.storedAs, this.turns.length || this.previous ? whole : null);
  }

  /** Until the new answer is whole, the old one is kept. Resolves to whether it has gone. */
  async #replaceLast(turn, how) {
    const { chat } = this;
    const [earlier, old] = [chat.turns.slice(0, -1), settled(chat.turns.at(-1))];
    if (old.text && old.state !== "failed") turn.replaces = old;
    await this.#answer(earlier, turn, how);
    if (!turn.replaces || chat.turns.at(-1) !== turn) return true;
    const cause = turn.error?.message ?? `The new one was ${turn.finish ? "empty" : "stopped"}.`;
    this.#change(chat, [...earlier, { ...old, setback: `This is the earlier answer. ${cause}` }]);
    return false;
  }

  async #answer(earlier, turn, how) {
    const { chat } = this;
    this.stop();
    this.#change(chat, [...earlier, turn]);
    const { signal } = (this.#running = new AbortController());
    const began = performance.now();
    const elapsed = () => (performance.now() - began) / 1000;
    const answered = earlier.filter((each) => each.text && each.state !== "failed");
    const history = this.#options.recall?.(answered) ?? answered;
    turn.hasHistory = history.length > 0;
    try {
      const options = { ...how, key: this.#options.key(), signal };
      for await (const chunk of streamChat(messagesOf(history, turn), options)) {
        absorb(turn, chunk);
        if (turn.text || turn.reasoning) turn.firstSeconds ??= elapsed();
        this.#on.turn(turn);
      }
      turn.state = "done";
      if (turn.text.trim()) delete turn.replaces;
    } catch (error) {
      if (!signal.aborted) turn.error = { message: await this.#explain(error), code: error.code };
      turn.state = turn.error ? "failed" : "stopped";
    }
    turn.seconds = elapsed();
    this.save(chat);
    this.#on.turn(turn);
    this.#options.onAnswered?.(turn);
  }
}

/** What is left of a turn if nobody waits for its end. */
function settled(turn) {
  return turn.replaces ?? (turn.state === "running" ? { ...turn, state: "stopped" } : turn);
}

function messagesOf(history, last) {
  const asking = ({ question, continues }) => ({
    role: "user",
    content: continues ? `${question}\n\n${GO_ON}` : question,
  });
  const told = (turn) => [asking(turn), { role: "assistant", content: turn.text }];
  return [...history.flatMap(told), asking(last)];
}

function absorb(turn, { id, choices: [choice], cag, usage }) {
  turn.text += choice?.delta.content ?? "";
  turn.reasoning += choice?.delta.reasoning_content ?? "";
  turn.id ??= id;
  turn.finish ??= choice?.finish_reason;
  turn.cag ??= cag;
  turn.usage ??= usage;
}
