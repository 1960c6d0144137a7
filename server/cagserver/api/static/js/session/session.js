// Who is using the page, and what the server has loaded for them.

import { call, callAs, ROOT } from "../api.js";
import { forgetEveryTab, forgetThisTab } from "./forgetting.js";
import { thisDevice, thisTab } from "./storage.js";

const RETRY_SECONDS = 3;

const post = (route, query) => call(`auth/${route}`, { query: { page: ROOT, ...query }, body: {} });

class Session extends EventTarget {
  key = thisTab.get("key") ?? thisDevice.get("key");
  offersSignIn = false;
  /** Who has signed in: `{id, name, tenants, admin}`. Their cookie is out of the page's reach. */
  person = null;
  /** Which of the person's tenants this tab is in. */
  tenant = null;
  /** Why the last sign-in failed. */
  failure = null;
  /** Whether the sign-in ran out while this page was open. */
  hasEnded = false;
  /** The last good reply of /v1/documents for this key or tenant. */
  library = null;
  /** Why the last call for it failed. */
  trouble = null;
  #user = thisTab.get("user");
  #calls = 0;
  #isLoading = false;
  #retry;

  get needsKey() {
    return this.trouble?.status === 401;
  }

  get needsTenant() {
    return Boolean(this.person && !this.tenant);
  }

  /** As whoever is using the page. */
  call(route, options) {
    return call(route, { key: this.key, ...options });
  }

  async refresh() {
    clearTimeout(this.#retry);
    const mine = ++this.#calls;
    this.#isLoading = true;
    const reply = await this.#load(mine).catch((error) => error);
    if (mine !== this.#calls) return;
    this.#isLoading = false;
    this.trouble = reply instanceof Error ? reply : null;
    if (!this.trouble) this.library = reply;
    else if (this.needsKey) this.library = null;
    else this.#retry = setTimeout(() => this.refresh(), 1000 * (reply.retryAfter || RETRY_SECONDS));
    this.dispatchEvent(new Event("change"));
  }

  /** Throws, and keeps nothing, if the server refuses the key. */
  async useKey(key, remember) {
    await call("v1/models", { key }).catch((error) => {
      if (error.status !== 503) throw error;
    });
    this.#keep(key, remember);
    await this.refresh();
  }

  /** Leaves for the provider's page, or throws. */
  async signIn() {
    // The provider would otherwise let the next person at this machine in as the last one.
    const afresh = Boolean(this.failure || thisDevice.get("signed-out"));
    const { url } = await post("sign-in", { afresh });
    this.#keep(null, false);
    thisTab.set("view", location.hash);
    location.assign(url);
  }

  /** The provider sends people back to the page's root. */
  returnToView() {
    const view = thisTab.get("view");
    thisTab.set("view", null);
    if (view && !location.hash) history.replaceState(null, "", view);
  }

  async choose(tenant) {
    thisTab.set("tenant", tenant);
    thisDevice.set("tenant", tenant);
    this.library = null;
    await this.refresh();
  }

  /** Throws if the server could not end the session. */
  async signOut() {
    if (this.person) await post("sign-out");
    forgetEveryTab({ "signed-out": this.person ? true : thisDevice.get("signed-out") });
  }

  async #load(mine) {
    if (this.key) {
      this.#become(null);
      const library = await this.call("v1/documents").catch((error) => error);
      if (library.status !== 401) return library;
    }
    const { offered, person, failure } = await call("auth/session");
    if (mine !== this.#calls) return null;
    this.offersSignIn = offered;
    this.failure = person ? null : (failure ?? this.failure);
    this.hasEnded = !person && (this.hasEnded || Boolean(this.person));
    if (person) this.#keep(null, false);
    this.#become(person);
    return this.needsTenant ? null : this.call("v1/documents");
  }

  #become(person) {
    this.#noteUser(person?.id ?? this.key);
    if (person && !this.person) this.#noteSignIn(person.id);
    const own = person?.tenants ?? [];
    const chosen = [thisTab.get("tenant"), thisDevice.get("tenant"), own.length === 1 && own[0]];
    this.person = person;
    this.tenant = chosen.find((name) => own.includes(name)) ?? null;
    thisTab.set("tenant", this.tenant);
    callAs(this.tenant, () => this.#isLoading || this.refresh());
  }

  /** A tab's work outlasts its key or session, but is shown to nobody else. */
  #noteUser(user) {
    if (!user) return;
    if (this.#user && user !== this.#user) forgetThisTab({ key: thisTab.get("key") });
    thisTab.set("user", (this.#user = user));
  }

  /** The cookie serves every tab, so whoever had it before must leave them all. */
  #noteSignIn(id) {
    if (id !== (thisDevice.get("person") ?? id)) forgetEveryTab({ person: id });
    thisDevice.set("person", id);
    thisDevice.set("signed-out", null);
  }

  #keep(key, remember) {
    if (key !== this.key) this.library = null;
    this.key = key;
    thisTab.set("key", remember ? null : key);
    thisDevice.set("key", remember ? key : null);
  }
}

export const session = new Session();
