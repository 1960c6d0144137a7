// The parts of the views that are made of cards.

import { button, notice } from "./controls.js";
import { fill, h } from "./dom.js";

export function sheetHead(title, state, subtitle, ...tools) {
  const heading = h("div.title", {}, h("h1", {}, title), state);
  return h("div.sheet-head", {}, h("div", {}, heading, subtitle), h("div.tools", {}, tools));
}

export function meter(share) {
  return h("span.meter", { "--share": Math.min(1, share || 0), "aria-hidden": "true" });
}

export function card(title, aside, ...content) {
  const head = h("div.card-head", {}, h("h2", {}, title), aside);
  return h("section.card", { "aria-label": title }, head, content);
}

export const placeholder = () => h("p.empty", { "aria-busy": "true" }, "Loading…");

export const trouble = (error) => h("div.card-body", {}, notice("bad", error.message));

export const tenantTag = (tenant) => tenant !== "default" && h("span.tag", {}, tenant);

export const refreshButton = (load) => button("Refresh", load, { look: "quiet", symbol: "redo" });

/** A card that `render()` fills, on `load()` and on Refresh. A failure never looks like nothing. */
export function reportCard(title, render) {
  const body = h("div", { tabindex: -1 }, placeholder());
  let loads = 0;

  async function load() {
    const mine = ++loads;
    const content = await render().catch(trouble);
    if (mine !== loads) return;
    if (body.contains(document.activeElement)) body.focus({ preventScroll: true });
    fill(body, content);
  }

  function clear() {
    loads++;
    fill(body, placeholder());
  }

  return { element: card(title, refreshButton(load), body), load, clear };
}
