// The turns of a chat and the asking of them. It touches no element.

import { call, streamChat } from "./api.js";
import { thisTab } from "./storage.js";

/** At the usual 0, the model would write the same words again. */
const REGENERATING = { afresh: true, temperature: 0.7 };

/** A turn's `state` goes from running to done, stopped or failed. */
const newTurn = (question) => ({ question, text: "", reasoning: "", state: "running" });

export const isTooLong = ({ error }) =>
  ["context_length_exceeded", "request_too_large"].includes(error?.code);

export class Conversation {
  turns = [];
  /** The chat before this one. */
  previous = [];
  tenant = null;
  #running = null;
  #onChange;
  #options;

  /** `onChange(turn)` follows every change to one turn; `onChange()` a change to the list. */
  constructor(onChange, options) {
    this.#onChange = onChange;
    this.#options = options;
  }

  get busy() {
    return this.turns.at(-1)?.state === "running";
  }

  /** Returns the unsent question. */
  resume(tenant) {
    const [kept, draft] = [this.#options.storedAs, this.#draftName]
      .map((name) => thisTab.get(name))
      .map((each) => (each?.tenant === tenant ? each : {}));
    this.tenant = tenant;
    this.#replace(kept.turns ?? [], kept.previous ?? []);
    return draft.text ?? "";
  }

  keepDraft(text) {
    thisTab.set(this.#draftName, text ? { tenant: this.tenant, text } : null);
  }

  startOver() {
    if (this.turns.length) this.#replace([], this.turns);
  }

  goBack() {
    this.#replace(this.previous, this.turns);
  }

  stop() {
    this.#running?.abort();
  }

  /** Takes the last turn back, and returns its question. */
  withdraw() {
    const { question } = this.turns.at(-1);
    this.#replace(this.turns.slice(0, -1));
    return question;
  }

  ask(question) {
    return this.#answer(this.turns, newTurn(question));
  }

  /** Answers the last question again. Until a new answer is whole, the old one is kept. */
  async repeat(afresh) {
    const [earlier, old] = [this.turns.slice(0, -1), this.turns.at(-1)];
    const turn = newTurn(old.question);
    if (old.text && old.state !== "failed") turn.replaces = old;
    await this.#answer(earlier, turn, afresh && REGENERATING);
    if (!turn.replaces || this.turns.at(-1) !== turn) return;
    const cause = turn.error?.message ?? `The new one was ${turn.finish ? "empty" : "stopped"}.`;
    this.#replace([...earlier, { ...old, setback: `This is the earlier answer. ${cause}` }]);
  }

  /** Moves the last question to a new chat, unless it is too long even there. */
  async askAlone() {
    const [earlier, previous] = [this.turns.slice(0, -1), this.previous];
    const turn = newTurn(this.turns.at(-1).question);
    this.previous = earlier;
    await this.#answer([], turn);
    if (isTooLong(turn) && this.turns.at(-1) === turn) this.#replace([...earlier, turn], previous);
  }

  /** Throws if the server has not taken it. */
  async rate(turn, rating, comment) {
    const body = { id: turn.id, rating, comment: comment?.toWellFormed() };
    await call("v1/feedback", { key: this.#options.key(), body }).catch(async (error) => {
      const isUnknown = error.status === 404;
      throw new Error(isUnknown ? "This answer is not kept." : await this.#explain(error));
    });
    turn.rating = rating;
    this.#keep();
  }

  get #draftName() {
    return `${this.#options.storedAs}-draft`;
  }

  #explain(error) {
    return this.#options.explain?.(error) ?? error.message;
  }

  #replace(turns, previous = this.previous) {
    this.stop();
    this.turns = turns.map(settled);
    this.previous = previous.map(settled);
    this.#keep();
    this.#onChange();
  }

  #keep() {
    const { tenant, previous } = this;
    const turns = this.turns.map(settled);
    const isEmpty = !turns.length && !previous.length;
    thisTab.set(this.#options.storedAs, isEmpty ? null : { tenant, turns, previous });
  }

  async #answer(earlier, turn, how) {
    this.stop();
    this.turns = [...earlier, turn];
    this.#keep();
    this.#onChange();
    const { signal } = (this.#running = new AbortController());
    const began = performance.now();
    const elapsed = () => (performance.now() - began) / 1000;
    const answered = earlier.filter((each) => each.text && each.state !== "failed");
    const history = this.#options.recall?.(answered) ?? answered;
    turn.hasHistory = history.length > 0;
    try {
      const options = { ...how, key: this.#options.key(), signal };
      for await (const chunk of streamChat(messagesOf(history, turn.question), options)) {
        absorb(turn, chunk);
        if (turn.text || turn.reasoning) turn.firstSeconds ??= elapsed();
        this.#onChange(turn);
      }
      turn.state = "done";
      if (turn.text.trim()) delete turn.replaces;
    } catch (error) {
      if (!signal.aborted) turn.error = { message: await this.#explain(error), code: error.code };
      turn.state = turn.error ? "failed" : "stopped";
    }
    turn.seconds = elapsed();
    this.#keep();
    this.#onChange(turn);
    this.#options.onAnswered?.(turn);
  }
}

/** What is left of a turn if nobody waits for its end. */
function settled(turn) {
  return turn.replaces ?? (turn.state === "running" ? { ...turn, state: "stopped" } : turn);
}

function messagesOf(history, question) {
  const earlier = history.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.text },
  ]);
  return [...earlier, { role: "user", content: question }];
}

function absorb(turn, { id, choices: [choice], cag, usage }) {
  turn.text += choice?.delta.content ?? "";
  turn.reasoning += choice?.delta.reasoning_content ?? "";
  turn.id ??= id;
  turn.finish ??= choice?.finish_reason;
  turn.cag ??= cag;
  turn.usage ??= usage;
}
