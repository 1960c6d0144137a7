// Each tenant: whether it answers, and how much of the model's memory its documents hold.

import { isGenerated } from "../chat/served.js";
import { admin } from "../session/admin.js";
import { card, meter } from "../ui/cards.js";
import { badge } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { counted, number, percent, sumOf } from "../ui/format.js";
import { pagedTable } from "../ui/table.js";
import { HUNG_UP } from "./problems.js";

export const answersOf = ({ requests }) => sumOf(Object.values(requests), (count) => count);

export const hitsOf = ({ requests }) =>
  sumOf(Object.entries(requests), ([cache, count]) => (isGenerated(cache) ? 0 : count));

function stateOf({ corpus, is_down: isDown, warm, warm_share: share }, engine) {
  if (isDown) return badge("bad", "Down");
  if (!corpus) return badge("neutral", "Loading");
  if (engine.fault) return badge("bad", "Engine down");
  if (warm === null) return badge("neutral", "By search");
  if (warm) return badge("good", "In memory");
  return badge("warn", share ? `Slow, ${percent(share)} in memory` : "Slow, not in memory");
}

function filesOf({ name, files }) {
  const link = { href: "#documents", onclick: () => (admin.tenant = name) };
  return [
    h("a", { ...link, title: `The files of ${name}` }, `${number(files.loaded ?? 0)} loaded`),
    files.failed && h("p.failure", {}, `${number(files.failed)} not loaded`),
  ];
}

function answersCell(tenant, refusals) {
  const own = refusals.filter((each) => each.tenant === tenant.name && each.status !== HUNG_UP);
  const refused = sumOf(own, (each) => each.count);
  return [
    number(answersOf(tenant)),
    refused > 0 && h("p.failure", {}, `${number(refused)} refused`),
  ];
}

export function tenantsCard() {
  let status;
  const worstOf = ({ name }) =>
    status.problems.find(({ tenant, severity }) => tenant === name && severity !== "note");
  const nameOf = (tenant) => [
    h("b", {}, tenant.name),
    h("p.reason", {}, worstOf(tenant)?.text ?? (tenant.mode === "retrieval" && tenant.reason)),
  ];
  const heldBy = ({ mode, tokens }) => {
    if (mode !== "full") return "–";
    const share = tokens / status.engine.kv_capacity;
    return h("span", { title: counted(tokens, "token") }, percent(share), meter(share));
  };
  const cachedOf = (tenant) =>
    answersOf(tenant) ? percent(hitsOf(tenant) / answersOf(tenant)) : "–";
  const table = pagedTable({
    pageSize: 10,
    empty: "There are no tenants.",
    columns: [
      { title: "Tenant", look: "lead", cell: nameOf },
      { title: "State", cell: (tenant) => stateOf(tenant, status.engine) },
      { title: "Memory used", look: "figure", cell: heldBy },
      { title: "Files", look: "figure", cell: filesOf },
      { title: "Answers", look: "figure", cell: (tenant) => answersCell(tenant, status.refusals) },
      { title: "From cache", look: "figure", cell: cachedOf },
      {
        title: "Busy + waiting",
        look: "figure",
        cell: ({ running, waiting }) => `${running} + ${waiting}`,
      },
    ],
  });
  const tally = h("span.small");
  return {
    element: card("Tenants", tally, table.element),
    /** Those that are down come first, then those with a warning. */
    show(tenants, latest) {
      status = latest;
      const ranked = tenants.map((each) => [
        each,
        each.is_down ? 2 : Number(Boolean(worstOf(each))),
      ]);
      tally.textContent = counted(tenants.length, "tenant");
      table.show(ranked.sort((a, b) => b[1] - a[1]).map(([tenant]) => tenant));
    },
  };
}
