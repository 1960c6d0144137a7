// The history of changes to the documents, for an editor or for the operator.

import { card, placeholder, tenantTag, trouble } from "../ui/cards.js";
import { withCommands } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { counted, listed, moment, number } from "../ui/format.js";
import { pagedTable } from "../ui/table.js";

const MOST_READ = 100;
const FAILURES_SHOWN = 5;
const CAUSES = {
  start: "At the start",
  watcher: "Noticed automatically",
  reload: "By a reload",
  sync: "By a sync or an upload",
  settings: "By new settings",
  ocr: "By OCR",
  retry: "By a retry",
};

/** `read(limit)` calls the server. */
export function changesCard(read, { namesTenants = false } = {}) {
  const body = h("div");
  const causeOf = ({ cause, tenant }) => [namesTenants && tenantTag(tenant), ` ${CAUSES[cause]}`];
  const table = pagedTable({
    pageSize: 5,
    empty: "Nothing has been loaded yet.",
    columns: [
      { title: "Change", look: "lead", cell: linesOf },
      { title: "Cause", look: "small", cell: causeOf },
      { title: "Time", look: "small", cell: ({ at }) => moment(at) },
    ],
  });
  let wanted;

  /** Reads the history only if `stamp` is not the last one. */
  async function follow(stamp) {
    if (stamp === wanted) return;
    wanted = stamp;
    const changes = await read(MOST_READ).catch((error) => error);
    if (stamp !== wanted) return;
    if (changes instanceof Error) {
      wanted = undefined;
      fill(body, trouble(changes));
    } else {
      table.show(changes);
      if (!table.element.parentNode) fill(body, table.element);
    }
  }

  function clear() {
    wanted = undefined;
    fill(body, placeholder());
  }

  clear();
  const period = h("span.small", {}, "Since the server started");
  return { element: card("Changes", period, body), follow, clear };
}

export const whenAndHow = ({ at, cause }) => `${moment(at)} (${CAUSES[cause].toLowerCase()})`;

/** Of an entry in the history, which counts more files than it names, or of a reload's report. */
export function linesOf(change) {
  const countOf = (kind) => change.counts?.[kind] ?? change[kind].length;
  const files = (verb, kind) =>
    countOf(kind) > 0 && h("p", {}, `${verb} ${listed(change[kind], countOf(kind))}.`);
  const failures = change.newly_failed.slice(0, FAILURES_SHOWN);
  const more = countOf("newly_failed") - failures.length;
  const lines = [
    change.error && h("p.failure", {}, withCommands(change.error)),
    ...failures.map(({ path, reason }) => h("p.failure", {}, `Not loaded: ${path} (${reason}).`)),
    more > 0 && h("p.failure", {}, `And ${number(more)} more not loaded.`),
    change.cause === "start"
      ? countOf("added") > 0 && h("p", {}, `Loaded ${counted(countOf("added"), "document")}.`)
      : files("Added", "added"),
    files("Changed", "changed"),
    files("Removed", "removed"),
  ].filter(Boolean);
  return lines.length || !change.cause ? lines : [h("p", {}, "The documents load again.")];
}
