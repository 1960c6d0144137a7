// Each tenant's warmth and its place in the KV plan.

import { h } from "../dom.js";
import { counted, number, percent } from "../format.js";
import { isGenerated } from "../served.js";
import { pagedTable } from "../table.js";
import { badge, card, meter } from "../widgets.js";

export const answersOf = (tenant) =>
  Object.values(tenant.requests).reduce((sum, count) => sum + count, 0);

export const hitsOf = (tenant) =>
  Object.entries(tenant.requests).reduce(
    (sum, [cache, count]) => sum + (isGenerated(cache) ? 0 : count),
    0,
  );

/** Tenants that cannot answer come first, then those with a warning. */
const urgencyOf = (tenant) => (tenant.corpus ? Number(tenant.warnings.length > 0) : 2);

function warmthOf({ corpus, warm, warm_share: share }) {
  if (!corpus) return badge("bad", "Not serving");
  if (warm === null) return badge("neutral", "Retrieval");
  return warm
    ? badge("good", "Warm")
    : badge("warn", share ? `Cold, ${percent(share)} kept` : "Cold");
}

function nameOf({ name, reason, warnings }) {
  return [h("b", {}, name), h("p.reason", {}, warnings[0] ?? reason)];
}

function filesOf({ files }) {
  return [
    number(files.loaded ?? 0),
    files.failed && h("span.failures", {}, `${number(files.failed)} failed`),
  ];
}

export function tenantsCard() {
  let capacity;
  const heldBy = ({ mode, tokens }) =>
    mode === "full" ? [number(tokens), meter(tokens / capacity)] : "–";
  const cachedOf = (tenant) =>
    answersOf(tenant) ? percent(hitsOf(tenant) / answersOf(tenant)) : "–";
  const table = pagedTable({
    pageSize: 10,
    empty: "There are no tenants.",
    columns: [
      { title: "Tenant", look: "lead", cell: nameOf },
      { title: "State", cell: warmthOf },
      { title: "KV tokens", look: "figure", cell: heldBy },
      { title: "Files", look: "figure", cell: filesOf },
      { title: "Answers", look: "figure", cell: (tenant) => number(answersOf(tenant)) },
      { title: "From cache", look: "figure", cell: cachedOf },
      {
        title: "Running + queued",
        look: "figure",
        cell: ({ running, waiting }) => `${running} + ${waiting}`,
      },
    ],
  });
  const tally = h("span.small");
  return {
    element: card("Tenants", tally, table.element),
    show(tenants, engine) {
      capacity = engine?.kv_capacity;
      tally.textContent = counted(tenants.length, "tenant");
      table.show(tenants.toSorted((a, b) => urgencyOf(b) - urgencyOf(a)));
    },
  };
}
