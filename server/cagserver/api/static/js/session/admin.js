// The operator's access: the admin key, or a sign-in as an admin. Two views share it.

import { call } from "../api.js";
import { session } from "./session.js";
import { thisTab } from "./storage.js";

export const admin = {
  key: thisTab.get("admin-key"),
  /** Whose files the Documents view shows. Null for one's own. */
  tenant: null,

  get isOpen() {
    return Boolean(this.key || session.person?.admin);
  },

  use(key) {
    this.key = key;
    this.tenant = null;
    thisTab.set("admin-key", key);
  },

  /** `how` is `call`, or `send` for a reply that is no JSON. */
  call(route, options, how = call) {
    return how(`admin/${route}`, { key: this.key, ...options });
  },
};
