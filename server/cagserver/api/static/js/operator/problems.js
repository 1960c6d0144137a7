// All that is wrong, the worst first, and the requests that were refused.

import { card, tenantTag } from "../ui/cards.js";
import { notice } from "../ui/controls.js";
import { h, patch } from "../ui/dom.js";
import { counted, moment, number } from "../ui/format.js";
import { pagedTable } from "../ui/table.js";

const SHOWN_AT_ONCE = 5;
const TONES = { error: "bad", warning: "warn", note: "neutral" };
export const HUNG_UP = 499;
const MEANINGS = {
  400: "The request was not valid, or too long",
  401: "No valid key. Opening this page without one counts too",
  403: "Not allowed for this key, account or site",
  404: "No such document or route",
  409: "An upload did not fit",
  413: "Too large",
  422: "An upload could not be read",
  429: "Over a rate limit, or the queue was full",
  [HUNG_UP]: "The caller left, or pressed Stop",
  500: "The server failed. Its log has the cause",
  503: "The server, its engine or the documents were not ready",
};

/** Notes, and what is beyond the first few, are folded away. */
export function problemList() {
  const [first, rest, summary] = [h("div.notices"), h("div.notices"), h("summary.small")];
  const folded = h("details", {}, summary, rest);
  const element = h("section.warnings", { "aria-label": "Problems", hidden: true }, first, folded);
  const line = ({ severity, tenant, text }) =>
    notice(TONES[severity], tenant && tenant !== "default" && h("b", {}, `${tenant}: `), text);
  let hidden = [];
  const showRest = () => patch(rest, folded.open && hidden.map(line));
  folded.addEventListener("toggle", showRest);
  return {
    element,
    show(problems) {
      const shown = problems.slice(0, SHOWN_AT_ONCE).filter(({ severity }) => severity !== "note");
      hidden = problems.slice(shown.length);
      patch(first, shown.map(line));
      patch(summary, new Text(tally(hidden)));
      showRest();
      folded.hidden = hidden.length === 0;
      element.hidden = problems.length === 0;
    },
  };
}

function tally(problems) {
  const nouns = { error: "more error", warning: "more warning", note: "note" };
  return Object.entries(nouns)
    .map(([severity, noun]) => [problems.filter((each) => each.severity === severity).length, noun])
    .flatMap(([count, noun]) => (count ? counted(count, noun) : []))
    .join(", ");
}

export function refusalsCard() {
  const why = ({ status, tenant }) => [
    `${MEANINGS[status] ?? "Refused"} (${status}) `,
    tenant && tenantTag(tenant),
  ];
  const table = pagedTable({
    pageSize: 5,
    columns: [
      { title: "Why", look: "lead", cell: why },
      { title: "Requests", look: "figure", cell: ({ count }) => number(count) },
      { title: "Last", look: "figure", cell: (each) => moment(each.last_at) },
    ],
  });
  const period = h("span.small", {}, "Since the server started");
  const element = card("Not answered", period, table.element);
  return {
    element,
    show(refusals) {
      element.hidden = refusals.length === 0;
      table.show(refusals.toSorted((a, b) => (b.status >= 500) - (a.status >= 500)));
    },
  };
}
