// A table that lays out only the first rows of a long list.

import { button } from "./controls.js";
import { fill, h, patch } from "./dom.js";
import { number } from "./format.js";

/**
 * A column is `{title, cell(row), look}`. On a phone, a row's cells stack under their titles.
 * `empty` is a text, or gives one.
 */
export function pagedTable({ columns, pageSize, empty }) {
  let rows = [];
  let limit = pageSize;
  const tagOf = (tag, { look }) => (look ? `${tag}.${look}` : tag);
  const titles = columns.map((column) => h(tagOf("th", column), { scope: "col" }, column.title));
  const body = h("tbody");
  const table = h("table.rows", {}, h("thead", {}, h("tr", {}, titles)), body);
  const nothing = h("p.empty");
  const tally = h("span");
  const more = button("Show more", () => {
    limit *= 2;
    show(rows);
    if (foot.hidden) element.focus({ preventScroll: true });
  });
  const foot = h("div.table-foot", {}, tally, more);
  const element = h("div.paged", { tabindex: -1 }, table, nothing, foot);

  function show(all) {
    rows = all;
    const cellOf = (column, row) =>
      h(tagOf("td", column), { "data-title": column.title }, column.cell(row));
    const rowOf = (row) =>
      h(
        "tr",
        {},
        columns.map((column) => cellOf(column, row)),
      );
    patch(body, rows.slice(0, limit).map(rowOf));
    table.hidden = rows.length === 0;
    fill(nothing, typeof empty === "function" ? empty() : empty).hidden = rows.length > 0;
    foot.hidden = rows.length <= limit;
    tally.textContent = `${number(limit)} of ${number(rows.length)}`;
  }
  return { element, show };
}
