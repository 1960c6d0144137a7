// What the documents lack, for an editor or for the operator.

import { reportCard, tenantTag, trouble } from "../ui/cards.js";
import { button, iconButton } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { counted, moment, number } from "../ui/format.js";
import { pagedTable } from "../ui/table.js";

const REASONS = { declined: "declined", unsupported: "unsupported", rated_down: "rated down" };

/** `read()` and `dismiss(gap)` call the server. Only an editor has `answer(gap)`. */
export function gapsCard({ read, dismiss, answer }) {
  const report = reportCard("Gaps", async () => list((await read()).gaps));

  function list(gaps) {
    const outcome = h("div", { role: "alert" });
    const actions = (gap) => [
      answer && button("Answer", () => answer(gap)),
      iconButton("close", "Dismiss until it is asked again", () =>
        dismiss(gap).then(report.load, (error) => fill(outcome, trouble(error))),
      ),
    ];
    const table = pagedTable({
      pageSize: 10,
      empty: "No gaps. Questions that are declined, unsupported or rated down are listed here.",
      columns: [
        { title: "Question", look: "lead", cell: (gap) => questionCell(gap, !answer) },
        { title: "Asked", look: "figure", cell: (gap) => number(gap.count) },
        { title: "Actions", cell: (gap) => h("div.tools.unbroken", {}, actions(gap)) },
      ],
    });
    table.show(gaps);
    return [outcome, table.element];
  }

  return report;
}

function questionCell(gap, namesTenant) {
  const reasons = Object.entries(REASONS)
    .filter(([field]) => gap[field])
    .map(([field, words]) => `${number(gap[field])} ${words}`);
  const others = gap.wordings.slice(1);
  const wording = ({ question, count }) =>
    h("li", {}, h("bdi", {}, question), count > 1 && ` (${number(count)})`);
  return [
    h("bdi.wording", {}, gap.question),
    h(
      "p.reason",
      {},
      namesTenant && tenantTag(gap.tenant),
      ` ${reasons.join(", ")} · last asked ${moment(gap.last_asked)}`,
    ),
    others.length > 0 &&
      h(
        "details.reason",
        {},
        h("summary", {}, counted(gap.ids.length - 1, "other wording")),
        h("ul", {}, others.map(wording)),
      ),
  ];
}
