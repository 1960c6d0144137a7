// One question with its answer, its sources and how it was served.

import { fill, h, patch } from "./dom.js";
import { counted, duration, number } from "./format.js";
import { renderMarkdown } from "./markdown.js";
import { openDocument, placeOf } from "./reader.js";
import { isGenerated, MODES, SERVED } from "./served.js";
import { badge, button, copyButton, icon, iconButton, notice } from "./widgets.js";

/** `actions` has `regenerate`, `retry` and `askAnew`. CSS shows them on the last turn only. */
export function turnView(turn, actions) {
  const thoughts = h("p.verbatim", { dir: "auto" });
  const summary = h("summary");
  const reasoning = h("details.reasoning", {}, summary, thoughts);
  const prose = h("div.prose", { dir: "auto" });
  const foot = h("div.turn-foot");
  const question = h("p.question.verbatim", { dir: "auto" }, turn.question);
  const element = h("article.turn", {}, question, reasoning, prose, foot);

  let shown;
  function paint() {
    const running = turn.state === "running";
    reasoning.hidden = !turn.reasoning;
    summary.textContent = running && !turn.text ? "Thinking…" : "Reasoning";
    thoughts.textContent = turn.reasoning.trim();
    patch(prose, renderMarkdown(turn.text));
    if (shown === turn.state) return;
    shown = element.dataset.state = turn.state;
    fill(
      foot,
      running ? h("span.pulse", { role: "img", "aria-label": "Answering" }) : ending(turn, actions),
    );
  }
  paint();
  return { element, paint };
}

function ending(turn, actions) {
  if (turn.state === "failed") {
    const tooLong = turn.error.code === "context_length_exceeded";
    const remedy = tooLong
      ? button("Ask in a new chat", actions.askAnew, { look: "plain.latest", symbol: "plus" })
      : button("Try again", actions.retry, { look: "plain.latest", symbol: "redo" });
    return [notice("bad", turn.text && "This answer is incomplete. ", turn.error.message), remedy];
  }
  const regenerate = iconButton("redo", "Regenerate", actions.regenerate);
  regenerate.classList.add("latest");
  const tools = h(
    "div.tools",
    {},
    turn.text && copyButton("Copy answer", () => turn.text),
    regenerate,
  );
  if (turn.state === "stopped") return h("div.receipt", {}, badge("neutral", "Stopped"), tools);
  return [
    turn.finish === "length" &&
      notice("warn", "The answer reached the length limit and was cut off."),
    turn.finish === "stop" &&
      !turn.text.trim() &&
      notice("warn", "The model gave an empty answer."),
    turn.cag.sources.length > 0 && [
      h("p.sources-title", {}, "Sources"),
      h("ul.sources", {}, turn.cag.sources.map(sourceCard)),
    ],
    h("div.receipt", {}, provenance(turn), tools),
  ];
}

function sourceCard(source) {
  const name = h(
    "span.source-name",
    {},
    icon("file"),
    h("bdi", {}, source.path),
    h("bdi.place", {}, placeOf(source)),
  );
  const attributes = {
    type: "button",
    title: source.path,
    onclick: () => openDocument(source.path, source),
  };
  return h(
    "li",
    {},
    h(
      "button.source",
      attributes,
      name,
      h("span.excerpt", { dir: "auto" }, excerptOf(source.text)),
    ),
  );
}

/** The start of a passage, without the marks of headings and tables. */
function excerptOf(text) {
  const lines = text
    .slice(0, 400)
    .split("\n")
    .filter((line) => !/^[-|: ]*$/.test(line));
  const cellsOf = (row) =>
    row
      .split("|")
      .map((cell) => cell.trim())
      .filter(Boolean);
  return lines
    .map((line) =>
      line.startsWith("|") ? `${cellsOf(line).join(", ")};` : line.replace(/^#+ /, ""),
    )
    .join(" ");
}

function provenance({ cag, usage, seconds, firstSeconds }) {
  const { label, meaning } = SERVED[cag.cache];
  const warm = usage.prompt_tokens_details.cached_tokens;
  const work = isGenerated(cag.cache) && [
    ["First word after", duration(firstSeconds ?? seconds)],
    ["Prompt", `${counted(usage.prompt_tokens, "token")}, ${number(warm)} of them read in advance`],
  ];
  const facts = [
    ...(work || []),
    ["Answer", counted(usage.completion_tokens, "token")],
    ["Drawn from", MODES[cag.mode]],
    ["Corpus version", cag.corpus],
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
