// Asks the server again and again while a view is seen, and notices when it stops answering.

import { ApiError } from "../api.js";
import { notice } from "./controls.js";
import { moment } from "./format.js";

const PATIENCE_SECONDS = 8;

export class Poller {
  #options;
  #timer;
  #polls = 0;
  #isOn = false;
  #heardAt = null;

  /** `read(signal)` calls the server. `seconds()` is the pause before the next call. */
  constructor({ read, show, fail, seconds }) {
    this.#options = { read, show, fail, seconds };
    document.addEventListener("visibilitychange", () => this.now());
  }

  start() {
    this.#isOn = true;
    return this.now();
  }

  stop() {
    this.#isOn = false;
    this.#polls++;
  }

  /** For another subject, of which nothing has been heard yet. */
  restart() {
    this.#heardAt = null;
    return this.start();
  }

  async now() {
    clearTimeout(this.#timer);
    if (!this.#isOn || document.hidden) return;
    const { read, show, fail, seconds } = this.#options;
    const mine = ++this.#polls;
    const signal = AbortSignal.timeout(PATIENCE_SECONDS * 1000);
    const reply = await read(signal).catch((error) => (signal.aborted ? frozen() : error));
    if (mine !== this.#polls) return;
    if (reply instanceof Error) fail(reply, this.#notice(reply));
    else {
      this.#heardAt = Date.now() / 1000;
      show(reply);
    }
    this.#timer = setTimeout(() => this.now(), 1000 * Math.max(seconds(), reply.retryAfter || 0));
  }

  #notice({ message }) {
    const age = this.#heardAt && ` What follows is its last report, from ${moment(this.#heardAt)}.`;
    return notice("bad", message, age);
  }
}

function frozen() {
  const message = `The server has not answered for ${PATIENCE_SECONDS} seconds. It may be frozen.`;
  return Object.assign(new ApiError(message), { isFrozen: true });
}
