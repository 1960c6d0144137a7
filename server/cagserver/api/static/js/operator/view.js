// The operator's view: asks for the admin key unless an admin has signed in, then keeps the
// dashboard current while it is seen.

import { admin } from "../session/admin.js";
import { keyForm, signInControls } from "../session/gate.js";
import { session } from "../session/session.js";
import { fill, h, patch } from "../ui/dom.js";
import { Poller } from "../ui/polling.js";
import { Dashboard } from "./dashboard.js";

export class OperatorView {
  #dashboard = null;

  #poller = new Poller({
    read: (signal) => admin.call("status", { signal }),
    show: (status) => this.#dashboard.show(status),
    fail: (error, explanation) => {
      if (error.status === 401 && admin.key) return this.#use(null);
      if (error.status === 401) session.refresh();
      return this.#dashboard.showLost(error, explanation);
    },
    seconds: () => (this.#dashboard?.working ? 0.4 : 2),
  });
  #form = keyForm({
    title: "Enter the admin key",
    help: [
      "It is ",
      h("code", {}, "CAG_ADMIN_KEY"),
      ", or else in the file ",
      h("code", {}, "admin.key"),
      " in the server's state folder. Only this tab keeps it.",
    ],
    label: "Admin key",
    submit: async (key) => {
      await admin.call("status", { key });
      this.#use(key);
    },
  });
  element = h("div.view", { tabindex: -1 });

  constructor() {
    const signIn = this.#form.appendChild(h("div.gate"));
    let wasAdmin = false;
    session.addEventListener("change", () => {
      const maySignIn = session.offersSignIn && session.needsKey;
      patch(signIn, maySignIn && signInControls("Sign in instead", "quiet"));
      const isAdmin = Boolean(session.person?.admin);
      if (isAdmin !== wasAdmin && !admin.key) this.#use(null);
      wasAdmin = isAdmin;
    });
  }

  enter() {
    if (admin.isOpen) {
      const isNew = !this.#dashboard;
      const lock = admin.key && (() => this.#use(null));
      this.#dashboard ??= new Dashboard(() => this.#poller.now(), lock);
      fill(this.element, this.#dashboard.element).focus();
      this.#dashboard.wantQuestions();
      isNew ? this.#poller.restart() : this.#poller.start();
    } else {
      fill(this.element, h("div.view.centred", {}, this.#form));
      this.#form.querySelector("input").focus();
    }
  }

  leave() {
    this.#poller.stop();
  }

  #use(key) {
    this.leave();
    this.#dashboard = null;
    admin.use(key);
    if (this.element.isConnected) this.enter();
  }
}
