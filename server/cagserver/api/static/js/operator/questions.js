// The cards about questions: gaps, the most asked, the shadow report and the log.

import { gapsCard } from "../feedback/gaps.js";
import { logCard } from "../feedback/log.js";
import { admin } from "../session/admin.js";
import { meter, reportCard, tenantTag } from "../ui/cards.js";
import { button, iconButton, searchBox } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { number } from "../ui/format.js";
import { finderIn } from "../ui/matching.js";
import { pagedTable } from "../ui/table.js";
import { PAIRS_SHOWN, shadowReport } from "./shadow.js";

const MOST_READ = 1000;

/** `scope()` names a tenant, and `purge(tenant, question)` erases a question. */
export function questionCards(scope, purge) {
  const read = (route, limit) => admin.call(route, { query: { limit, tenant: scope() } });
  const purgeButton = ({ tenant, question }) =>
    iconButton("trash", "Purge this question", () => purge(tenant, question));
  const cards = {
    gaps: gapsCard({
      read: () => read("gaps", MOST_READ),
      dismiss: ({ tenant, ids }) => admin.call("gaps/dismiss", { body: { tenant, ids } }),
    }),
    top: reportCard("Most asked", async () =>
      mostAsked(await read("top", MOST_READ), purgeButton, (question) => purge(scope(), question)),
    ),
    shadow: reportCard("Shadow report", () => read("shadow", PAIRS_SHOWN).then(shadowReport)),
    log: logCard(scope, purgeButton),
  };
  return {
    elements: Object.values(cards).map((each) => each.element),
    load: () => Object.values(cards).forEach((each) => each.load()),
    loadFromCache: () => [cards.top, cards.shadow].forEach((each) => each.load()),
  };
}

function mostAsked(asked, purgeButton, purgeTyped) {
  const find = finderIn(asked, (each) => each.question);
  const wording = ({ question, tenant }) => [
    h("bdi.wording", { title: question }, question),
    tenantTag(tenant),
  ];
  const table = pagedTable({
    pageSize: 10,
    empty: asked.length ? "None of these matches." : "The cache has counted no question yet.",
    columns: [
      { title: "Question", look: "lead", cell: wording },
      {
        title: "Asked",
        look: "figure",
        cell: ({ count }) => [number(count), meter(count / asked[0].count)],
      },
      { title: "Purge", cell: purgeButton },
    ],
  });
  const typed = h("span");
  const search = searchBox("Find or type a question", () => {
    const question = search.value.trim();
    table.show(find(question));
    fill(typed, question && button("Purge as typed", () => purgeTyped(question)));
  });
  table.show(asked);
  return h("div.asked", {}, h("div.tools.card-note", {}, search, typed), table.element);
}
