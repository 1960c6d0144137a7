// Reload and purge, and what came of them.

import { linesOf, whenAndHow } from "../documents/changes.js";
import { admin } from "../session/admin.js";
import { session } from "../session/session.js";
import { notice } from "../ui/controls.js";
import { confirmed } from "../ui/dialogs.js";
import { fill, h } from "../ui/dom.js";
import { counted, duration, moment, sumOf } from "../ui/format.js";

const TENANTS_SHOWN = 8;
const whose = (tenant) => (tenant ? `tenant ${tenant}` : "every tenant");

export class Actions {
  reloading = false;
  outcome = h("div.outcome", { role: "status", tabindex: -1 });
  #scope;
  #onChange;

  constructor(scope, onChange) {
    this.#scope = scope;
    this.#onChange = onChange;
  }

  async reload(fresh) {
    if (this.reloading) return;
    this.reloading = true;
    fill(this.outcome);
    const reloaded = admin.call("reload", { body: { tenant: this.#scope(), fresh } });
    this.#onChange();
    // A reload that failed in part is a 409 that still holds the whole report.
    const reply = await reloaded.catch((error) => (error.body?.tenants ? error.body : error));
    this.reloading = false;
    this.#report(reply instanceof Error ? notice("bad", reply.message) : reloadNotice(reply));
    if (!session.needsKey) session.refresh();
  }

  async rebuildMemory() {
    const effect =
      `The model reads the documents of ${whose(this.#scope())} again from the beginning, and ` +
      "reuses nothing that it remembers. Use it if answers have turned to nonsense. It can take minutes.";
    if (await confirmed("Rebuild the model's memory?", effect, "Rebuild", "primary")) {
      await this.reload(true);
    }
  }

  async purge(tenant, question) {
    const effect = question
      ? `This erases “${question}” for ${whose(tenant)}: its cached answers, its ratings and its entries in the log.`
      : `This erases the cached answers and the recorded questions of ${whose(tenant)}. The documents stay.`;
    if (!(await confirmed("Purge cached answers?", effect, "Purge"))) return;
    try {
      const { answers } = await admin.call("purge", { body: { tenant, question } });
      this.#report(notice("good", `Purged ${counted(answers, "cached answer")}.`));
    } catch (error) {
      this.#report(notice("bad", error.message));
    }
    if (question) this.outcome.focus(); // the question's own button is about to go
  }

  #report(content) {
    fill(this.outcome, content).scrollIntoView({ block: "nearest" });
    this.#onChange();
  }
}

function reloadNotice({ tenants, seconds, settings_error: settingsError }) {
  const hasError = (tenant) => Boolean(tenant.error) || tenant.sync_errors.length > 0;
  const named = (name, lines) => h("div", {}, tenants.length > 1 && h("b", {}, name), lines);
  const news = tenants
    .toSorted((a, b) => hasError(b) - hasError(a))
    .map((tenant) => [tenant.name, newsOf(tenant)])
    .filter(([, lines]) => lines.length);
  const failed = sumOf(tenants, (each) => each.failed.length - each.newly_failed.length);
  const isBad = settingsError || tenants.some(hasError);
  const lines = [
    settingsError && h("p.failure", {}, settingsError),
    news.slice(0, TENANTS_SHOWN).map(([name, own]) => named(name, own)),
    news.length > TENANTS_SHOWN &&
      h("p", {}, `And ${counted(news.length - TENANTS_SHOWN, "more tenant")}.`),
    !isBad && !news.length && nothingNew(tenants, named),
    failed > 0 &&
      h("p.small", {}, `${counted(failed, "file")} that failed earlier still cannot be loaded.`),
    h("p.small", {}, `At ${moment(Date.now() / 1000)}`),
  ];
  if (isBad) return notice("bad", h("b", {}, "The reload met errors."), lines);
  const tone = tenants.some((tenant) => tenant.failed.length) ? "warn" : "good";
  return notice(tone, h("b", {}, `Reloaded in ${duration(seconds)}.`), lines);
}

function newsOf(tenant) {
  const { prefilled_tokens: tokens, sync_errors: errors } = tenant;
  return [
    ...errors.map((error) => h("p.failure", {}, error)),
    ...linesOf(tenant),
    ...(tokens > 0 ? [h("p", {}, `The model read ${counted(tokens, "token")} into memory.`)] : []),
  ];
}

/** The server has usually noticed a change before anybody presses Reload. */
function nothingNew(tenants, named) {
  const [last] = tenants
    .map((tenant) => tenant.earlier_change)
    .filter((change) => change && change.cause !== "start")
    .sort((a, b) => b.at - a.at);
  if (!last) return h("p", {}, "Nothing has changed since the server started.");
  const when = `Already up to date. The last change was loaded at ${whenAndHow(last)}:`;
  return [h("p", {}, when), named(last.tenant, linesOf(last))];
}
