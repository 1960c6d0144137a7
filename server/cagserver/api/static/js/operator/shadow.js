// The shadow report: what the cache for similar questions would have served.

import { tenantTag } from "../ui/cards.js";
import { h } from "../ui/dom.js";
import { counted, duration, listed, moment, number, sumOf } from "../ui/format.js";

export const PAIRS_SHOWN = 50;
const MODES = {
  shadow: "A question that could reuse a similar one's answer is only listed here.",
  on: "Similar questions already share answers, so nothing new is listed here.",
  off: "Similar questions are not looked for, so nothing new is listed here.",
};

export function shadowReport(summaries) {
  const pairs = summaries
    .flatMap(({ tenant, latest }) => latest.map((hit) => ({ ...hit, tenant })))
    .sort((a, b) => b.at - a.at)
    .slice(0, PAIRS_SHOWN);
  return h("div.card-body", {}, modesOf(summaries), totalOf(summaries, pairs), pairs.map(pair));
}

function modesOf(summaries) {
  return Object.entries(MODES).map(([mode, meaning]) => {
    const names = summaries.filter((each) => each.mode === mode).map((each) => each.tenant);
    const whose = names.length < summaries.length && ` for ${listed(names)}`;
    return names.length > 0 && h("p", {}, "The mode is ", h("b", {}, mode), whose, `. ${meaning}`);
  });
}

function totalOf(summaries, pairs) {
  const sum = (field) => sumOf(summaries, (summary) => summary[field]);
  const period = Math.max(...summaries.map((each) => each.period_seconds));
  if (!period) return h("p", {}, "Caching is off, so nothing is counted.");
  const total = sum("would_be_hits");
  const isLooking = summaries.some((each) => each.mode === "shadow");
  if (!total && !isLooking) return null;
  const answers = `${sum("is_capped") ? "at least " : ""}${counted(total, "answer")}`;
  const saving = `, and saved ${counted(sum("tokens"), "token")} and ${duration(sum("seconds"))}`;
  const mayTurnOn = pairs.length > 0 && isLooking;
  return h(
    "p",
    {},
    `In the last ${duration(period)} it would have served ${answers}${total ? saving : ""}. `,
    total > 0 &&
      `${number(pairs.length)} of ${number(total)} shown: the latest, from the present documents. `,
    mayTurnOn && ["If these pairs agree, set ", h("code", {}, 'semantic = "on"'), "."],
  );
}

function pair(hit) {
  const side = (title, question, answer) =>
    h(
      "div",
      {},
      h("p.small", {}, title),
      h("h3", { dir: "auto" }, question),
      h("p.verbatim", { dir: "auto" }, answer),
    );
  return h(
    "div.pair",
    {},
    side([`Asked at ${moment(hit.at)} `, tenantTag(hit.tenant)], hit.question, hit.fresh_answer),
    side("Would have been served", hit.matched_question, hit.cached_answer),
  );
}
