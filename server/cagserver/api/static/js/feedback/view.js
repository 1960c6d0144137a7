// The editor's view: the gaps, and what people have said of the answers.

import { session } from "../session/session.js";
import { card, refreshButton, sheetHead } from "../ui/cards.js";
import { button, notice } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { inDays } from "../ui/format.js";
import { openCorrection } from "./correction.js";
import { gapsCard } from "./gaps.js";
import { entryList } from "./log.js";

export class GapsView {
  #subtitle = h("p");
  #outcome = h("div.outcome", { role: "status" });
  #gaps = gapsCard({
    read: () => session.call("v1/gaps?limit=1000"),
    dismiss: ({ ids }) => session.call("v1/gaps/dismiss", { body: { ids } }),
    // Its other wordings may ask something else. They are asked again, and close if they do not.
    answer: ({ question, ids }) => this.#correct({ question, closes: ids.slice(0, 1) }),
  });
  #ratings = entryList(
    (query) => session.call("v1/feedback", { query }),
    "No answer has been rated yet.",
    ({ question, answer }) => button("Correct", () => this.#correct({ question, answer })),
  );
  element = h(
    "div.view.sheet",
    { tabindex: -1 },
    sheetHead("What the documents lack", null, this.#subtitle),
    this.#outcome,
    this.#gaps.element,
    card("Ratings", refreshButton(this.#ratings.load), this.#ratings.element),
  );
  #tenant = null;

  constructor() {
    // Someone in several tenants may choose another while this is shown.
    session.addEventListener("change", () => {
      if (this.#tenant && session.library?.tenant !== this.#tenant) {
        this.leave();
        if (session.library?.role === "editor") this.enter();
      }
    });
  }

  enter() {
    const { tenant, record_days: days } = session.library;
    this.#tenant = tenant;
    fill(
      this.#subtitle,
      days
        ? `From the last ${inDays(days)}. A gap closes by itself once the documents answer it.`
        : "Questions are not recorded. The operator can set record_days.",
    );
    this.element.focus();
    this.#gaps.load();
    this.#ratings.load();
  }

  leave() {
    this.#tenant = null;
    fill(this.#outcome);
    this.#gaps.clear();
    this.#ratings.clear();
  }

  async #correct(draft) {
    const saved = await openCorrection(draft);
    if (!saved || !this.#tenant) return;
    fill(this.#outcome, notice("good", "Saved as ", h("bdi", {}, saved.path), ", and live."));
    this.#outcome.scrollIntoView({ block: "nearest" });
    this.#gaps.load();
  }
}
