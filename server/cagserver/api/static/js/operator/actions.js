// Reload and purge, and what came of them.

import { fill, h } from "../dom.js";
import { counted, duration, number } from "../format.js";
import { session } from "../session.js";
import { button, notice, openDialog } from "../widgets.js";

const NAMES_SHOWN = 5;
const whose = (tenant) => (tenant ? `tenant ${tenant}` : "every tenant");

export class Actions {
  reloading = false;
  outcome = h("div.outcome", { role: "status" });
  #admin;
  #scope;
  #onChange;

  constructor(admin, scope, onChange) {
    this.#admin = admin;
    this.#scope = scope;
    this.#onChange = onChange;
  }

  async reload(fresh) {
    if (this.reloading) return;
    this.reloading = true;
    fill(this.outcome);
    const reloaded = this.#admin("reload", { tenant: this.#scope(), fresh });
    this.#onChange();
    // A reload that failed in part is a 409 that still holds the whole report.
    const reply = await reloaded.catch((error) => (error.body?.tenants ? error.body : error));
    this.reloading = false;
    this.#report(reply instanceof Error ? notice("bad", reply.message) : reloadNotice(reply));
    if (!session.needsKey) session.refresh();
  }

  async prefillAgain() {
    const effect = `This reloads ${whose(this.#scope())} and reuses no KV state. A large corpus can take minutes.`;
    if (await confirmed("Prefill again?", effect, "Prefill", "primary")) await this.reload(true);
  }

  async purge(tenant, question) {
    const effect = question
      ? `This erases the cached answers of ${whose(tenant)} to “${question}”.`
      : `This erases the cached answers and the recorded questions of ${whose(tenant)}. The documents stay.`;
    if (!(await confirmed("Purge cached answers?", effect, "Purge", "danger"))) return;
    try {
      const { answers } = await this.#admin("purge", { tenant, question });
      this.#report(notice("good", `Purged ${counted(answers, "cached answer")}.`));
    } catch (error) {
      this.#report(notice("bad", error.message));
    }
  }

  #report(content) {
    fill(this.outcome, content).scrollIntoView({ block: "nearest" });
    this.#onChange();
  }
}

function confirmed(title, effect, verb, look) {
  const choices = [
    button("Cancel", () => dialog.close()),
    button(verb, () => dialog.close("yes"), { look }),
  ];
  const dialog = openDialog(
    "confirm",
    title,
    h("h2", {}, title),
    h("p", {}, effect),
    h("div.tools", {}, choices),
  );
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes")),
  );
}

function reloadNotice({ tenants, seconds, settings_error: settingsError }) {
  const lines = tenants.flatMap((tenant) => {
    const news = newsOf(tenant);
    return news ? h("li", {}, tenants.length > 1 && h("b", {}, `${tenant.name}: `), news) : [];
  });
  if (settingsError) lines.unshift(h("li", {}, settingsError));
  if (settingsError || tenants.some((tenant) => tenant.error)) {
    return notice("bad", "The reload met errors.", h("ul", {}, lines));
  }
  const tone = tenants.some((tenant) => tenant.failed.length) ? "warn" : "good";
  return notice(
    tone,
    `Reloaded in ${duration(seconds)}.`,
    lines.length ? h("ul", {}, lines) : " Nothing changed.",
  );
}

function newsOf({ error, added, changed, removed, failed, prefilled_tokens: prefilled }) {
  const listed = (verb, paths) => {
    const rest =
      paths.length > NAMES_SHOWN ? ` and ${number(paths.length - NAMES_SHOWN)} more` : "";
    return paths.length > 0 && `${verb} ${paths.slice(0, NAMES_SHOWN).join(", ")}${rest}.`;
  };
  const news = [
    error,
    listed("Added", added),
    listed("Changed", changed),
    listed("Removed", removed),
    listed(
      "Could not read",
      failed.map((file) => file.path),
    ),
    prefilled > 0 && `Prefilled ${counted(prefilled, "token")}.`,
  ];
  return news.filter(Boolean).join(" ");
}
