// Each web site, repository or drive that documents come from, and its last sync.

import { card, tenantTag } from "../ui/cards.js";
import { badge, withCommands } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { moment } from "../ui/format.js";
import { pagedTable } from "../ui/table.js";

export function syncsCard() {
  const table = pagedTable({
    pageSize: 10,
    columns: [
      { title: "Source", look: "lead", cell: nameOf },
      { title: "State", cell: stateOf },
      {
        title: "Last sync",
        look: "figure",
        cell: ({ synced_at: at }) => (at ? moment(at) : "never"),
      },
    ],
  });
  const element = card("Sources", null, table.element);
  return {
    element,
    show(syncs) {
      element.hidden = syncs.length === 0;
      table.show(syncs.toSorted((a, b) => Boolean(b.error) - Boolean(a.error)));
    },
  };
}

function nameOf(sync) {
  const { source, tenant, error, delay } = sync;
  const failure = error && `Since ${moment(sync.failing_since)}: ${error} ${effectOf(sync)}`;
  const name = [h("bdi", {}, source), " ", tenant && tenantTag(tenant)];
  return [name, (failure || delay) && h("p.reason", {}, withCommands(failure || delay))];
}

function effectOf({ synced_at: at, is_partly_synced: isPartly }) {
  if (!at) return "Its documents are not served.";
  return isPartly ? "The other files are up to date." : "The copy from the last sync answers.";
}

function stateOf({ synced_at: at, error, delay, is_partly_synced: isPartly }) {
  if (error) return isPartly ? badge("warn", "Partly synced") : badge("bad", "Failing");
  return at && !delay ? badge("good", "Synced") : badge("neutral", "Syncing");
}
