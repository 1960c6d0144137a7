// Saving, finding, opening and deleting chats, one thing after the other. Tells of each "change".

import { storeFor } from "./stores.js";

const newId = () =>
  [...crypto.getRandomValues(new Uint32Array(4))].map((part) => part.toString(36)).join("");

export class SavedChats extends EventTarget {
  #stores = new Map();
  #tenant;
  #queue = Promise.resolve();
  #channel = new BroadcastChannel("cag-chats");

  constructor() {
    super();
    this.#channel.onmessage = () => this.dispatchEvent(new Event("change"));
  }

  get place() {
    return this.#stores.get(this.#tenant)?.place;
  }

  get isInBrowser() {
    return this.#stores.get(this.#tenant)?.isInBrowser;
  }

  /** Goes to the store for this reply of /v1/documents. */
  follow(library) {
    const { place } = this;
    const hasMoved = library.tenant !== this.#tenant;
    this.#tenant = library.tenant;
    this.#stores.set(library.tenant, storeFor(library));
    if (hasMoved || place !== this.place) this.dispatchEvent(new Event("move"));
  }

  find(search = "") {
    return this.#inTurn((store) => store.find(search));
  }

  read(id) {
    const tenant = this.#tenant;
    return this.#inTurn(async (store) => {
      const { revision, turns } = await store.read(id);
      return { tenant, id, revision, turns };
    });
  }

  /** Gives `chat` its `id` and next `revision`. If another tab has changed it meanwhile, it takes
   * a new id, so that both versions stay. */
  save(chat, turns) {
    chat.id ??= newId();
    const revision = (chat.revision = (chat.revision ?? 0) + 1);
    return this.#change(async (store) => {
      if (!turns.length) await store.delete(chat.id);
      else if (!(await store.write(chat.id, revision, turns)))
        await store.write((chat.id = newId()), revision, turns);
    }, chat.tenant);
  }

  /** One chat, or with no id all. */
  delete(id) {
    return this.#change((store) => store.delete(id));
  }

  async #change(work, tenant) {
    await this.#inTurn(work, tenant);
    this.#channel.postMessage(null);
    this.dispatchEvent(new Event("change"));
  }

  #inTurn(work, tenant = this.#tenant) {
    const done = this.#queue.then(() => work(this.#stores.get(tenant)));
    this.#queue = done.catch(() => {});
    return done;
  }
}
