// What the browser remembers. Names hold the server's path, as one host may proxy several servers.

import { ROOT } from "../api.js";

export const PREFIX = `cag:1:${ROOT.pathname}:`;

function storageIn(storage) {
  let isSealed = false;
  /** Storage may be blocked or full. The page works on, and forgets at the next load. */
  const attempt = (use) => {
    try {
      return use(window[storage]);
    } catch {
      return null;
    }
  };
  return {
    get: (name) => attempt((items) => JSON.parse(items.getItem(PREFIX + name))),
    /** Returns whether it is kept. */
    set: (name, value) =>
      !isSealed &&
      attempt((items) => {
        if (value == null) items.removeItem(PREFIX + name);
        else items.setItem(PREFIX + name, JSON.stringify(value));
        return true;
      }),
    names: () =>
      (attempt(Object.keys) ?? [])
        .filter((name) => name.startsWith(PREFIX))
        .map((name) => name.slice(PREFIX.length)),
    /** Leaves only these values. */
    reset(values) {
      for (const name of this.names()) if (!(name in values)) this.set(name, null);
      for (const name in values) this.set(name, values[name]);
    },
    /** From now on, this load of the page writes nothing. */
    seal() {
      isSealed = true;
    },
  };
}

export const thisTab = storageIn("sessionStorage");
export const thisDevice = storageIn("localStorage");
