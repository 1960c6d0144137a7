// What the operator sees, for all tenants or for the chosen one.

import { changesCard } from "../documents/changes.js";
import { syncsCard } from "../documents/syncs.js";
import { admin } from "../session/admin.js";
import { card, meter, sheetHead } from "../ui/cards.js";
import { badge, button, iconButton, notice } from "../ui/controls.js";
import { fill, h, patch } from "../ui/dom.js";
import { counted, duration, listed, number, percent, sumOf } from "../ui/format.js";
import { Actions } from "./actions.js";
import { chart } from "./chart.js";
import { problemList, refusalsCard } from "./problems.js";
import { questionCards } from "./questions.js";
import { answersOf, hitsOf, tenantsCard } from "./tenants.js";

export class Dashboard {
  #status = null;
  #questionsAreDue = true;
  #poll;
  #actions;
  #questions;

  #state = h("span", { role: "status" }, badge("neutral", "Loading"));
  #subtitle = h("p");
  #scope = h("select", { "aria-label": "Tenant", hidden: true, onchange: () => this.#rescope() });
  #progress = h("div");
  #problems = problemList();
  #figures = h("dl.figures");
  #chart = h("div.card-body");
  #refusals = refusalsCard();
  #tenants = tenantsCard();
  #syncs = syncsCard();
  #changes = changesCard(
    (limit) => admin.call("changes", { query: { limit, tenant: this.#scope.value } }),
    { namesTenants: true },
  );
  #unrecorded = h("div");
  #cards = h("div.cards", { hidden: true });
  #reports = h("div.cards");

  /** `poll()` asks for the server's status now, and `lock()` leaves. */
  constructor(poll, lock) {
    const scope = () => this.#scope.value || null;
    const actions = (this.#actions = new Actions(scope, () => {
      this.wantQuestions();
      poll();
    }));
    this.#poll = poll;
    this.#questions = questionCards(scope, (tenant, question) => actions.purge(tenant, question));
    const head = sheetHead(
      "Operator",
      this.#state,
      this.#subtitle,
      this.#scope,
      button("Reload", () => actions.reload(false), { look: "primary", symbol: "redo" }),
      button("Rebuild memory", () => actions.rebuildMemory()),
      button("Purge", () => actions.purge(scope()), { symbol: "trash" }),
      lock && iconButton("leave", "Forget the admin key", lock),
    );
    fill(this.#reports, this.#changes.element, this.#unrecorded, this.#questions.elements);
    fill(
      this.#cards,
      this.#problems.element,
      this.#figures,
      shortcuts([this.#changes.element, ...this.#questions.elements]),
      this.#tenants.element,
      this.#syncs.element,
      card("Recent answers", null, this.#chart),
      this.#refusals.element,
      this.#reports,
    );
    this.element = h("div.sheet", {}, head, this.#progress, actions.outcome, this.#cards);
  }

  get working() {
    return this.#actions.reloading || Boolean(this.#status?.step);
  }

  /** The reports cost the store real work, so they are read on demand and not at every poll. */
  wantQuestions() {
    this.#questionsAreDue = true;
  }

  showLost(error, explanation) {
    patch(this.#state, badge("bad", error.isFrozen ? "Not answering" : "Unreachable"));
    patch(this.#progress, explanation);
    this.#cards.classList.add("outdated");
    this.wantQuestions();
  }

  show(status) {
    const storeHasTurned = Boolean(status.store?.fault) !== Boolean(this.#status?.store?.fault);
    this.#status = status;
    this.#offerTenants(status.tenants);
    const inScope = ({ tenant }) => !this.#scope.value || tenant === this.#scope.value;
    const concerns = (each) => inScope(each) || !each.tenant || each.severity === "error";
    const tenants = status.tenants.filter(({ name }) => inScope({ tenant: name }));
    const step = status.step ?? (this.#actions.reloading && { label: "Reloading" });

    this.#cards.hidden = false;
    this.#cards.classList.remove("outdated");
    patch(this.#state, stateOf(status));
    fill(this.#subtitle, about(status));
    patch(this.#progress, step && progress(step));
    this.#problems.show(status.problems.filter(concerns));
    patch(this.#figures, figures(tenants, status.engine));
    this.#tenants.show(tenants, status);
    this.#syncs.show(tenants.flatMap(syncsOf));
    patch(this.#chart, chart(status.recent.filter(inScope), tenants.some(answersOf)));
    this.#refusals.show(status.refusals.filter(inScope));
    this.#reports.hidden = !status.engine;
    if (status.engine) this.#showReports(tenants, storeHasTurned);
  }

  #showReports(tenants, storeHasTurned) {
    const changedAt = Math.max(...tenants.map((tenant) => tenant.changed_at));
    this.#changes.follow(`${this.#scope.value} ${changedAt}`);
    patch(this.#unrecorded, unrecordedNotice(tenants));
    if (this.#questionsAreDue) this.#questions.load();
    else if (storeHasTurned) this.#questions.loadFromCache();
    this.#questionsAreDue = false;
  }

  #offerTenants(tenants) {
    const options = tenants.map(({ name }) => h("option", { value: name }, name));
    const chosen = tenants.find(({ name }) => name === this.#scope.value)?.name ?? "";
    patch(this.#scope, h("option", { value: "" }, "All tenants"), options);
    if (this.#scope.value !== chosen) this.#scope.value = chosen;
    this.#scope.hidden = tenants.length < 2;
  }

  #rescope() {
    this.wantQuestions();
    this.#poll();
  }
}

function stateOf({ ready, engine, tenants, problems }) {
  const down = tenants.filter((tenant) => tenant.is_down).length;
  const warnings = problems.filter(({ severity }) => severity === "warning").length;
  if (!engine) return badge("neutral", "Starting");
  if (engine.fault) return badge("bad", "Engine down");
  if (down) return badge("bad", tenants.length > 1 ? `${counted(down, "tenant")} down` : "Down");
  if (!ready) return badge("bad", "Not ready");
  return warnings
    ? badge("warn", `Ready, ${counted(warnings, "warning")}`)
    : badge("good", "Ready");
}

/** The page is long, and a link's `#` would name another view. */
function shortcuts(cards) {
  const shortcut = (target) => {
    target.tabIndex = -1;
    const jump = () => {
      target.scrollIntoView();
      target.focus();
    };
    return button(target.ariaLabel, jump, { look: "quiet" });
  };
  return h(
    "div.tools.small",
    { role: "group", "aria-label": "Go to" },
    "Go to",
    cards.map(shortcut),
  );
}

function about({ engine, store, version, uptime_seconds: uptime }) {
  const parts = engine ? [engine.model, `${engine.name} engine`, `${store.name} cache`] : [];
  return [...parts, `version ${version}`, `up ${duration(Math.ceil(uptime))}`].join(" · ");
}

function syncsOf({ name, syncs }) {
  const shown = syncs.filter(({ source, error }) => error || source !== "uploads");
  return shown.map((sync) => ({ ...sync, tenant: name }));
}

function unrecordedNotice(tenants) {
  const names = tenants.filter((tenant) => !tenant.record_days).map((tenant) => tenant.name);
  const whose = names.length < tenants.length ? ` for ${listed(names)}` : "";
  const text = `Questions are not recorded${whose}, so Gaps and the Log cannot show them.`;
  return names.length > 0 && notice("neutral", `${text} The setting is record_days.`);
}

function progress({ label, done, total }) {
  const bar = h("progress", { "aria-label": label, ...(total > 0 && { value: done, max: total }) });
  const amount = total > 0 && h("span", {}, `${number(done)} of ${number(total)}`);
  return h("div.card.step", {}, h("p", {}, label, amount), bar);
}

function figures(tenants, engine) {
  const sum = (amountOf) => sumOf(tenants, amountOf);
  const figure = (name, value, ...detail) =>
    h("div.card", {}, h("dt", {}, name), h("dd", {}, h("b", {}, value), detail));
  const [answers, hits] = [sum(answersOf), sum(hitsOf)];
  const resident = sum((tenant) => tenant.warm !== null);
  const held = sum((tenant) => (tenant.mode === "full" ? tenant.tokens : 0));
  return [
    resident
      ? figure(
          "Read in advance",
          engine.fault ? "–" : `${sum((tenant) => tenant.warm === true)} of ${resident}`,
          engine.fault
            ? "the engine is down"
            : "sets of documents are in memory, for quick answers",
        )
      : figure("Read in advance", "–", "no documents are kept in memory"),
    figure(
      "From cache",
      answers ? percent(hits / answers) : "–",
      `${number(hits)} of ${counted(answers, "answer")}`,
    ),
    figure(
      "Time saved",
      duration(sum((tenant) => tenant.counts.saved_seconds)),
      `${counted(
        sum((tenant) => tenant.counts.saved_tokens),
        "token",
      )} not generated`,
    ),
    engine
      ? figure(
          "The model's memory",
          [percent(held / engine.kv_capacity), meter(held / engine.kv_capacity)],
          `${number(held)} of ${counted(engine.kv_capacity, "token")} are for documents`,
        )
      : figure("The model's memory", "–", "the engine is starting"),
  ];
}
