// One question with its answer, its verdict and its sources.

import { renderMarkdown } from "../markdown/blocks.js";
import { badge, button, copyButton, icon, iconButton, notice } from "../ui/controls.js";
import { fill, h, patch } from "../ui/dom.js";
import { markCitations } from "./citations.js";
import { isTooLong } from "./conversation.js";
import { ratingView } from "./rating.js";

export const VERDICTS = {
  declined: "Not in the documents",
  unsupported: "Not backed by the documents",
};

/** `actions` and `options` are the chat box's. CSS shows what is `latest` on the last turn only. */
export function turnView(turn, actions, options) {
  const thoughts = h("p.verbatim", { dir: "auto" });
  const summary = h("summary");
  const reasoning = h("details.reasoning", {}, summary, thoughts);
  const prose = h("div.prose", { dir: "auto" });
  const answer = h("div.answer", {}, prose);
  const foot = h("div.turn-foot");
  const change = h("p.change", { hidden: true }, "The documents changed here");
  const asked = questionView(turn, actions, options);
  const element = h("article.turn", {}, change, asked, reasoning, answer, foot);
  const open = (source, range) => options.openSource(source, range, answer);

  let shown;
  function paint() {
    const running = turn.state === "running";
    if (shown === turn.state && !running) return;
    reasoning.hidden = !turn.reasoning;
    summary.textContent = running && !turn.text ? "Thinking…" : "Reasoning";
    thoughts.textContent = turn.reasoning.trim();
    patch(prose, renderMarkdown(turn.text));
    if (shown === turn.state) return;
    shown = element.dataset.state = turn.state;
    if (running) fill(foot, h("span.pulse", { role: "img", "aria-label": "Answering" }));
    else if (turn.state === "failed") fill(foot, failure(turn, actions));
    else fill(foot, ending(turn, actions, options, open));
    if (turn.state !== "done") return;
    markCitations(prose, turn.text, turn.cag, open);
    const verdict = VERDICTS[turn.cag.verdict];
    if (!verdict) return;
    element.dataset.verdict = turn.cag.verdict;
    answer.prepend(h("p.verdict", {}, icon("alert"), verdict));
  }
  paint();
  return { element, paint, change };
}

function questionView(turn, actions, { editButton }) {
  const words = turn.continues ? "Continue" : turn.question;
  const element = h("div.asking", {}, h("p.question.verbatim", { dir: "auto" }, words));
  const reword = (question) => actions.reword(turn, question);
  if (editButton && !turn.continues) element.prepend(editButton(words, element, reword));
  return element;
}

function failure(turn, actions) {
  const remedies = isTooLong(turn)
    ? [
        turn.hasHistory && button("Ask in a new chat", actions.askAlone, { symbol: "plus" }),
        button("Edit the question", actions.withdraw),
      ]
    : button("Try again", actions.repeat, { symbol: "redo" });
  return [
    notice("bad", turn.text && "This answer is incomplete. ", turn.error.message),
    h("div.tools.latest", {}, remedies),
  ];
}

function ending(turn, actions, options, open) {
  const isDone = turn.state === "done";
  const rating = isDone && turn.id && options.mayRate() && ratingView(turn, actions.rate);
  const again = options.mayRegenerate
    ? iconButton("redo", "Regenerate", actions.regenerate)
    : !isDone && iconButton("redo", "Try again", actions.repeat);
  if (again) again.classList.add("latest");
  const copy = turn.text && copyButton("Copy answer", () => turn.text);
  const more = isDone && options.moreTools?.(turn);
  const tools = h("div.tools", {}, more, rating?.thumbs, copy, again);
  const setback = turn.setback && h("div.latest", {}, notice("warn", turn.setback));
  const goOn = turn.text.trim() && h("div.latest", {}, button("Continue", actions.goOn));
  if (!isDone) return [setback, goOn, h("div.receipt", {}, badge("neutral", "Stopped"), tools)];
  return [
    setback,
    turn.finish === "length" && [
      notice("warn", "The answer reached the length limit and was cut off."),
      goOn,
    ],
    turn.finish === "stop" &&
      !turn.text.trim() &&
      notice("warn", "The model gave an empty answer."),
    turn.cag.sources.length > 0 && [
      h("p.sources-title", {}, "Sources"),
      options.listSources(turn.cag.sources, open),
    ],
    h("div.receipt", {}, options.provenance?.(turn), tools),
    rating?.element,
  ];
}
