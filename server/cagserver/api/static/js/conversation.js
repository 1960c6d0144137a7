// The turns of a chat and the asking of them. It touches no element.

import { streamChat } from "./api.js";
import { session } from "./session.js";
import { thisTab } from "./storage.js";

/** A turn's `state` goes from running to done, stopped or failed. */
const newTurn = (question) => ({ question, text: "", reasoning: "", state: "running" });

export class Conversation {
  turns = [];
  tenant = null;
  #running = null;
  #onChange;

  /** `onChange(turn)` follows every change to one turn; `onChange()` a change to the list. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  get busy() {
    return this.turns.at(-1)?.state === "running";
  }

  /** Takes up the chat that this tab had, unless it was another tenant's. */
  resume(tenant) {
    const kept = thisTab.get("chat");
    this.tenant = tenant;
    this.#replace(kept?.tenant === tenant ? kept.turns : []);
  }

  clear() {
    this.#replace([]);
  }

  stop() {
    this.#running?.abort();
  }

  ask(question) {
    return this.#answer(this.turns, question, false);
  }

  /** Answers the last question again; `afresh` passes by the caches. */
  repeat(afresh) {
    return this.#answer(this.turns.slice(0, -1), this.turns.at(-1).question, afresh);
  }

  #replace(turns) {
    this.stop();
    this.turns = turns;
    this.#keep();
    this.#onChange();
  }

  #keep() {
    const turns = this.turns.map((turn) =>
      turn.state === "running" ? { ...turn, state: "stopped" } : turn,
    );
    thisTab.set("chat", turns.length ? { tenant: this.tenant, turns } : null);
  }

  async #answer(earlier, question, afresh) {
    const turn = newTurn(question);
    this.#replace([...earlier, turn]);
    const { signal } = (this.#running = new AbortController());
    const began = performance.now();
    const elapsed = () => (performance.now() - began) / 1000;
    try {
      const options = { key: session.key, afresh, signal };
      for await (const chunk of streamChat(messagesOf(earlier, question), options)) {
        absorb(turn, chunk);
        if (turn.text || turn.reasoning) turn.firstSeconds ??= elapsed();
        this.#onChange(turn);
      }
      turn.state = "done";
    } catch (error) {
      turn.state = signal.aborted ? "stopped" : "failed";
      if (!signal.aborted) turn.error = { message: error.message, code: error.code };
    }
    turn.seconds = elapsed();
    this.#keep();
    this.#onChange(turn);
    const outdated = turn.cag && turn.cag.corpus !== session.library?.corpus;
    if (outdated || turn.error?.code === "invalid_api_key") session.refresh();
  }
}

function messagesOf(earlier, question) {
  const answered = earlier.filter((turn) => turn.text && turn.state !== "failed");
  const history = answered.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.text },
  ]);
  return [...history, { role: "user", content: question }];
}

function absorb(turn, { choices: [choice], cag, usage }) {
  turn.text += choice?.delta.content ?? "";
  turn.reasoning += choice?.delta.reasoning_content ?? "";
  turn.finish ??= choice?.finish_reason;
  turn.cag ??= cag;
  turn.usage ??= usage;
}
