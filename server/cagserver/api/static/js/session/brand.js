// The company's name, colour and suggested questions. Tells of each "change".

import { h } from "../ui/dom.js";
import { session } from "./session.js";
import { thisTab } from "./storage.js";

class Brand extends EventTarget {
  /** As at the last load, so that the page does not change its look while it starts. */
  #known = thisTab.get("brand") ?? {};
  #askedFor = null;

  constructor() {
    super();
    this.#paint();
    session.addEventListener("change", () => this.#load());
  }

  get name() {
    return this.#known.name ?? "cagserver";
  }

  get questions() {
    const isThisTenants = this.#known.tenant === session.library?.tenant;
    return (isThisTenants && this.#known.questions) || [];
  }

  logo() {
    const { name, color } = this.#known;
    const src = document.querySelector("link[rel=icon]").href;
    if (!name && !color) return h("img.logo", { src, alt: "" });
    const [{ segment: initial }] = new Intl.Segmenter().segment(this.name);
    return h("span.logo", { "data-initial": initial, "aria-hidden": "true" });
  }

  async #load() {
    const tenant = session.library?.tenant;
    if (tenant === this.#askedFor) return;
    this.#askedFor = tenant;
    const known = await session.call("brand").catch(() => null);
    if (tenant !== this.#askedFor) return;
    if (!known) return void (this.#askedFor = null);
    thisTab.set("brand", (this.#known = { ...known, tenant }));
    this.#paint();
    this.dispatchEvent(new Event("change"));
  }

  #paint() {
    const root = document.documentElement;
    root.style.setProperty("--brand", this.#known.color ?? "");
    root.classList.toggle("branded", Boolean(this.#known.color));
  }
}

export const brand = new Brand();
