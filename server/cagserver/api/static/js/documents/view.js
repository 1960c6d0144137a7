// The documents view. It follows the server, and also works while no document is served.

import { admin } from "../session/admin.js";
import { session } from "../session/session.js";
import { sheetHead } from "../ui/cards.js";
import { badge, notice } from "../ui/controls.js";
import { fill, h, patch } from "../ui/dom.js";
import { counted } from "../ui/format.js";
import { Poller } from "../ui/polling.js";
import { changesCard } from "./changes.js";
import { FileList } from "./files.js";
import { syncsCard } from "./syncs.js";
import { Uploader } from "./uploader.js";
import { windowCard } from "./window.js";

const isOutside = () => session.needsKey || session.needsTenant;
const hasOwnTenant = () => !isOutside() && Boolean(session.library || session.trouble);

export class DocumentsView {
  /** The last reply, with the last list of files. */
  #library = null;
  #subject;

  #poller = new Poller({
    read: (signal) => this.#call("library", { known: this.#library?.revision }, signal),
    show: (reply) => this.#show(reply),
    fail: (error, explanation) => this.#showLost(error, explanation),
    seconds: () => this.#library?.poll_seconds ?? 2,
  });
  #state = h("span");
  #subtitle = h("p");
  #tenants = h("select", {
    "aria-label": "Documents of",
    hidden: true,
    onchange: () => {
      admin.tenant = this.#tenants.value;
      this.#follow();
    },
  });
  #notices = h("div.notices", { role: "status" });
  #window = h("div");
  #uploader = new Uploader(() => this.#poller.now());
  #files = new FileList(this.#uploader);
  #syncs = syncsCard();
  #changes = changesCard((limit) => this.#call("changes", { limit }));
  #cards = h(
    "div.cards",
    { hidden: true },
    this.#uploader.element,
    this.#window,
    this.#files.element,
    this.#syncs.element,
    this.#changes.element,
  );
  element = h(
    "div.view.sheet",
    { tabindex: -1 },
    sheetHead("Documents", this.#state, this.#subtitle, this.#tenants, this.#uploader.button),
    this.#notices,
    this.#cards,
  );

  constructor() {
    this.#uploader.takeDropsOn(this.element);
    let own;
    session.addEventListener("change", () => {
      // Whoever has gone to another tenant wants its files, not those that they last looked at.
      if (session.library?.tenant !== own) admin.tenant = null;
      own = session.library?.tenant;
      if (this.element.isConnected) this.#follow();
    });
  }

  get isUsable() {
    return isOutside() ? admin.isOpen : hasOwnTenant();
  }

  enter() {
    this.element.focus();
    this.#tenants.hidden = true;
    if (admin.isOpen) this.#offerTenants();
    this.#follow();
  }

  leave() {
    this.#poller.stop();
    if (this.#isOwn && this.#library?.corpus !== session.library?.corpus) session.refresh();
  }

  get #isOwn() {
    const isOthers = admin.isOpen && admin.tenant && admin.tenant !== session.library?.tenant;
    return hasOwnTenant() && !isOthers;
  }

  async #call(route, query, signal) {
    if (this.#isOwn) return session.call(`v1/${route}`, { query, signal });
    admin.tenant ??= (await admin.call("status", { signal })).tenants[0].name;
    return admin.call(route, { query: { ...query, tenant: admin.tenant }, signal });
  }

  async #offerTenants() {
    const { tenants } = await admin.call("status").catch(() => ({ tenants: [] }));
    fill(
      this.#tenants,
      tenants.map(({ name }) => h("option", {}, name)),
    );
    this.#tenants.value = admin.tenant ?? this.#library?.tenant;
    this.#tenants.hidden = tenants.length < 2;
  }

  /** Starts afresh if it is now about another tenant. */
  #follow() {
    const subject = JSON.stringify(this.#isOwn ? [session.key, session.tenant] : admin.tenant);
    if (subject === this.#subject) return this.#poller.start();
    this.#subject = subject;
    this.#library = null;
    this.#cards.hidden = true;
    this.#uploader.reset();
    this.#changes.clear();
    fill(this.#subtitle);
    fill(this.#notices);
    patch(this.#state, badge("neutral", "Loading"));
    return this.#poller.restart();
  }

  #show(reply) {
    const library = { ...reply, documents: reply.documents ?? this.#library.documents };
    const about = [library.model, library.corpus && `version ${library.corpus}`];
    this.#library = library;
    this.#cards.hidden = false;
    this.#tenants.value = library.tenant;
    patch(this.#state, stateOf(library));
    patch(this.#subtitle, new Text(about.filter(Boolean).join(" · ")));
    patch(this.#notices, troubleOf(library));
    patch(this.#window, library.corpus && windowCard(library));
    this.#uploader.show(library);
    this.#files.show(library);
    this.#syncs.show(library.syncs);
    this.#changes.element.hidden = library.role === "reader";
    if (library.role !== "reader") this.#changes.follow(library.changed_at);
  }

  #showLost(error, explanation) {
    patch(this.#state, badge("bad", this.#library ? "Out of date" : "Not available"));
    patch(this.#notices, explanation);
    if (error.status === 401 && !this.#isOwn) admin.use(null);
    if (error.status === 404) admin.tenant = null;
    if (error.status === 401) session.refresh();
  }
}

function stateOf({ corpus, trouble, syncs, is_loading: isLoading, is_watched: isWatched }) {
  if (isLoading || !(corpus || trouble)) return badge("neutral", "Loading changes");
  if (!corpus) return badge("bad", "Not serving");
  if (trouble || syncs.some((sync) => sync.error)) return badge("warn", "Needs attention");
  return isWatched ? badge("good", "Follows changes") : badge("neutral", "As of the last reload");
}

function troubleOf({ corpus, trouble, setback, grace_seconds: grace }) {
  if (!trouble) return null;
  if (!corpus) return notice("bad", h("b", {}, "No question can be answered. "), trouble);
  const effects = {
    too_large: "Files marked “Left out” are in no answer, not even with their earlier text.",
    not_loaded: "Until then, new files wait, and a file that changes is left out.",
    not_warm: "For now, it answers from the best passages.",
    folder_gone:
      `Its files still answer as they were last read, for up to ${inMinutes(grace)}, ` +
      "in case it returns. Then no question is answered.",
  };
  return notice("warn", `${trouble} ${effects[setback]}`);
}

/** In steps, or a screen reader would say it all again at each poll. */
const inMinutes = (seconds) => counted(Math.max(1, Math.ceil(seconds / 60)), "minute");
