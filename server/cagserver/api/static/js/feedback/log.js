// Recorded questions with their answers and ratings, a page at a time.

import { send } from "../api.js";
import { admin } from "../session/admin.js";
import { card, placeholder, tenantTag, trouble } from "../ui/cards.js";
import { badge, button, searchBox } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { moment } from "../ui/format.js";

const PAGE = 20;
const TONES = { supported: "good", unsupported: "bad", declined: "warn" };
const FILTERS = {
  "": "All",
  "rating=down": "Rated down",
  "rating=up": "Rated up",
  "verdict=declined": "Declined",
  "verdict=unsupported": "Unsupported",
  "verdict=supported": "Supported",
};

/** `read(paging)` gives a page. `extra(entry)` joins an entry's last line. */
export function entryList(read, empty, extra) {
  const entries = h("ol.entries", { tabindex: -1 });
  const foot = h("div");
  let loads = 0;

  async function load(before) {
    const mine = ++loads;
    if (before) entries.focus({ preventScroll: true }); // its button is about to go
    fill(foot, placeholder());
    const page = await read({ limit: PAGE, before }).catch((error) => error);
    if (mine !== loads) return;
    if (!before) fill(entries);
    if (page instanceof Error) return fill(foot, trouble(page));
    entries.append(...page.entries.map((entry) => entryView(entry, extra(entry))));
    const older = button("Show older", () => load(page.next));
    fill(
      foot,
      page.next && h("div.table-foot", {}, older),
      !entries.hasChildNodes() && h("p.empty", {}, empty),
    );
  }

  function clear() {
    loads++;
    fill(entries);
  }

  return { element: h("div", {}, entries, foot), load: () => load(), clear };
}

/** The operator's. `scope()` names a tenant. */
export function logCard(scope, purgeButton) {
  const search = searchBox("Search the log", () => search.value || list.load());
  const choices = Object.entries(FILTERS).map(([value, label]) => h("option", { value }, label));
  const filter = h("select", { "aria-label": "Show", onchange: () => list.load() }, choices);
  const outcome = h("div");
  const query = (more) => ({
    search: search.value,
    tenant: scope(),
    ...Object.fromEntries(new URLSearchParams(filter.value)),
    ...more,
  });
  const list = entryList(
    (paging) => admin.call("log", { query: query(paging) }),
    "No recorded question matches.",
    (entry) => [tenantTag(entry.tenant), purgeButton(entry)],
  );

  async function download() {
    fill(outcome);
    try {
      const response = await admin.call("log.csv", { query: query() }, send);
      const href = URL.createObjectURL(await response.blob());
      h("a", { href, download: "log.csv" }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      fill(outcome, trouble(error));
    }
  }

  const onsubmit = (event) => {
    event.preventDefault();
    list.load();
  };
  const tools = h(
    "form.tools",
    { onsubmit },
    search,
    h("button.button.plain", {}, "Search"),
    filter,
    button("Export CSV", download),
  );
  return { element: card("Log", tools, outcome, list.element), load: list.load };
}

/** A long text scrolls, which a keyboard can only do with what takes the focus. */
function verbatim(tag, text) {
  const isLong = text.length > 600 || text.split("\n").length > 10;
  return h(`${tag}.verbatim`, { dir: "auto", tabindex: isLong && 0 }, text);
}

function entryView(entry, extra) {
  const { answer, comment, rating, verdict } = entry;
  const facts = [
    moment(entry.at),
    entry.public && "public key",
    entry.follow_up && "follows other questions",
    ...entry.sources,
  ];
  return h(
    "li",
    {},
    verbatim("h3", entry.question),
    answer === null
      ? h("p.small", {}, "The answer is erased, as the documents have changed.")
      : verbatim("p", answer),
    comment && verbatim("blockquote", comment),
    h(
      "div.tools.small",
      {},
      badge(TONES[verdict] ?? "neutral", verdict),
      rating && badge(rating === "up" ? "good" : "bad", `rated ${rating}`),
      h("span", {}, facts.filter(Boolean).join(" · ")),
      extra,
    ),
  );
}
