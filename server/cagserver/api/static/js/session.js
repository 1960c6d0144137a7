// Who is using the page, and what the server has loaded for them.

import { call } from "./api.js";
import { thisDevice, thisTab } from "./storage.js";

const RETRY_MS = 3000;

class Session extends EventTarget {
  key = thisTab.get("key") ?? thisDevice.get("key");
  /** The last good reply of /v1/documents under this key. */
  library = null;
  /** Why the last call for it failed. */
  trouble = null;
  #calls = 0;
  #retry;

  get needsKey() {
    return this.trouble?.status === 401;
  }

  async refresh() {
    clearTimeout(this.#retry);
    const mine = ++this.#calls;
    const reply = await call("v1/documents", { key: this.key }).catch((error) => error);
    if (mine !== this.#calls) return;
    this.trouble = reply instanceof Error ? reply : null;
    if (!this.trouble) this.library = reply;
    else if (this.needsKey) this.library = null;
    else this.#retry = setTimeout(() => this.refresh(), RETRY_MS);
    this.dispatchEvent(new Event("change"));
  }

  /** Throws, and keeps nothing, if the server refuses the key. */
  async signIn(key, remember) {
    await call("v1/models", { key }).catch((error) => {
      if (error.status !== 503) throw error;
    });
    await this.#use(key, remember);
  }

  async signOut() {
    this.dispatchEvent(new Event("signout"));
    await this.#use(null, false);
  }

  async #use(key, remember) {
    this.key = key;
    this.library = null;
    thisTab.set("key", remember ? null : key);
    thisDevice.set("key", remember ? key : null);
    await this.refresh();
  }
}

export const session = new Session();
