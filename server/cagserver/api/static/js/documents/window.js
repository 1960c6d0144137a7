// How the instructions and the documents fill the model's window.

import { MODES } from "../chat/served.js";
import { card } from "../ui/cards.js";
import { badge } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { counted, number, percent, sumOf } from "../ui/format.js";

const SEGMENTS = 24;
const tokensOf = (files) => sumOf(files, (file) => file.tokens);

export function windowCard(library) {
  const { documents, tokens, window: size, mode } = library;
  const loaded = documents.filter((file) => file.tokens).sort((a, b) => b.tokens - a.tokens);
  const instructions = Math.max(0, tokens - tokensOf(loaded));
  const key = (look, name, amount) =>
    h(`li.swatch.${look}`, {}, `${name} `, h("b", {}, number(amount)));
  const share = tokens > size ? `${Number((tokens / size).toFixed(1))}×` : percent(tokens / size);
  const missing = documents.filter((file) => !file.tokens && file.fate !== "ignored").length;
  const whole = missing ? badge("warn", "Not all documents") : badge("good", MODES.full);
  return card(
    "The model's window",
    mode === "full" ? whole : badge("miss", MODES[mode]),
    h(
      "div.card-body",
      {},
      h(
        "p.headline",
        {},
        h("b", {}, share),
        ` ${tokens > size ? "" : "of "}the window of ${number(size)} tokens`,
      ),
      picture(loaded, instructions, library),
      h(
        "ul.legend",
        {},
        key("instructions", "Instructions", instructions),
        key("text", counted(loaded.length, "document"), tokensOf(loaded)),
        tokens > size
          ? key("beyond", "Beyond the window", tokens - size)
          : key("free", "Free for the chat", size - tokens),
      ),
      h("p.small", {}, whatTheModelReads(library, missing)),
    ),
  );
}

function picture(loaded, instructions, { tokens, window: size }) {
  const segment = (look, name, amount) =>
    amount > 0 &&
    h(`span.${look}`, { "--tokens": amount, title: `${name}: ${counted(amount, "token")}` });
  // Only a document that is wide enough to be seen gets a segment of its own.
  const visible = Math.max(size, tokens) / 100;
  const large = loaded.slice(0, SEGMENTS).filter((file) => file.tokens > visible);
  const small = loaded.slice(large.length);
  return h(
    "div.window",
    { role: "img", "aria-label": `${number(tokens)} tokens in a window of ${number(size)}` },
    segment("instructions", "Instructions", instructions),
    large.map((file) => segment("text", file.path, file.tokens)),
    segment("text", counted(small.length, "smaller document"), tokensOf(small)),
    segment("free", "Free", size - tokens),
    tokens > size && h("span.beyond", { "--share": size / tokens }),
  );
}

function whatTheModelReads({ mode, reason, trouble }, missing) {
  const but = missing ? ` It lacks ${counted(missing, "file")}, listed below.` : "";
  if (mode !== "full") {
    return `The loaded documents are searched, and the model reads the best passages for each question: ${reason}.${but}`;
  }
  return missing || trouble
    ? `The model has the loaded documents before it for every question.${but}`
    : "Everything fits, so the model has every document before it for every question.";
}
