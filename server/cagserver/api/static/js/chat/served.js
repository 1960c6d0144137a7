// The ways in which an answer is served, in words for people who have never heard of a cache.

import { badge } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { counted, duration, number } from "../ui/format.js";

export const SERVED = {
  miss: { label: "Fresh answer", meaning: "The model wrote this answer when it was asked." },
  exact: {
    label: "From cache",
    meaning: "The same question was answered before, from the same documents.",
  },
  semantic: {
    label: "Similar question",
    meaning: "A question with the same meaning was answered before, from the same documents.",
  },
  coalesced: { label: "Shared answer", meaning: "The same question was already being answered." },
  bypass: {
    label: "Not cached",
    meaning: "The model wrote this answer when it was asked, and the cache does not keep it.",
  },
};

export const MODES = { full: "All documents", retrieval: "Best passages" };

export const isGenerated = (cache) => cache === "miss" || cache === "bypass";

/** The line under an answer. */
export function provenance({ cag, usage, seconds, firstSeconds }) {
  const { label, meaning } = SERVED[cag.cache];
  const warm = usage.prompt_tokens_details.cached_tokens;
  const work = isGenerated(cag.cache) && [
    ["First word after", duration(firstSeconds ?? seconds)],
    ["Prompt", `${counted(usage.prompt_tokens, "token")}, ${number(warm)} of them read in advance`],
  ];
  const facts = [
    ...(work || []),
    ["Whole answer after", duration(seconds)],
    ["Answer", counted(usage.completion_tokens, "token")],
    ["Drawn from", MODES[cag.mode]],
    ["Documents' version", cag.corpus],
  ];
  return h(
    "details.provenance",
    {},
    h(
      "summary",
      {},
      badge(cag.cache, label),
      h("span", {}, duration(seconds)),
      h("span", {}, MODES[cag.mode]),
    ),
    h("p", {}, meaning),
    h(
      "dl",
      {},
      facts.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
    ),
  );
}
