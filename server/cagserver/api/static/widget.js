// <script src="https://…/widget.js" data-key="…" async></script> puts a chat bubble on a site.
// This file draws only the bubble. The chat is loaded when a visitor opens it.

(() => {
  const { src, dataset } = document.currentScript;
  const options = { ...dataset, questions: dataset.questions?.split("|") };
  if (!options.key) return console.error("The chat widget needs a public key in data-key.");
  if (!CSS.supports("color", "light-dark(red, red)")) return; // a browser from before 2024

  const DEFAULT_COLOUR = "#0d7064";
  const BRAND_MS = 3000;

  const STYLE = `
    /* From within, !important outranks any rule of the site's. */
    :host { all: initial !important; display: contents !important; }
    :host::before, :host::after { content: none !important; }
    .widget {
      inset: auto 16px 16px auto; margin: 0; padding: 0; border: 0; overflow: visible;
      background: none; direction: ltr; font: 14px/1.4 system-ui, sans-serif;
    }
    .widget::backdrop { display: none; }
    .widget[data-position="left"] { inset: auto auto 16px 16px; }
    .bubble {
      display: grid; place-items: center; width: 56px; height: 56px; padding: 0; border: 0;
      border-radius: 50%; background: var(--brand); color: var(--on-brand); cursor: pointer;
      box-shadow: 0 0 0 1px #8886, 0 4px 16px #0004; outline: 1px solid transparent;
    }
    .bubble:focus-visible {
      outline: 2px solid #000; outline-offset: 2px; box-shadow: 0 0 0 6px #fff;
    }
    .bubble[aria-busy="true"] { opacity: 0.6; cursor: progress; }
    .bubble svg { width: 28px; height: 28px; fill: currentColor; }
    .trouble:not(:empty) {
      position: absolute; inset: auto 0 68px auto; width: 220px; margin: 0; padding: 10px 14px;
      border-radius: 12px; background: #1e2022; color: #fff; box-shadow: 0 0 0 1px #8886;
    }
    .trouble:empty { margin: 0; }
    [data-position="left"] > .trouble:not(:empty) { inset: auto auto 68px 0; }
    @media print { .widget { display: none; } }`;

  /** WCAG's ratio, from 1 to 21. The colour's parts run from 0 to 255. */
  function contrastWithWhite(colour) {
    const linear = (part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = colour.map((part) => linear(part / 255));
    return 1.05 / (0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05);
  }

  function paint(element) {
    const isValid = CSS.supports("color", `color-mix(in srgb, ${options.color}, red)`);
    if (options.color && !isValid) console.warn("The chat widget's data-color is no CSS colour.");
    // A mix is computed as three numbers, in whatever notation the colour was given.
    const given = isValid ? options.color : DEFAULT_COLOUR;
    element.style.color = `color-mix(in srgb, ${given}, ${given})`;
    const parts = getComputedStyle(element).color.replace("color(srgb ", "").split(" ");
    element.style.color = "";
    const byte = (part) => Math.round(255 * Math.min(1, Math.max(0, parseFloat(part) || 0)));
    const brand = [0, 1, 2].map((at) => byte(parts[at]));
    element.style.setProperty("--brand", `rgb(${brand})`);
    element.style.setProperty("--on-brand", contrastWithWhite(brand) >= 4.5 ? "white" : "black");
  }

  function create(parent, tag, attributes) {
    const namespace = /svg|path/.test(tag) ? "2000/svg" : "1999/xhtml";
    const element = document.createElementNS(`http://www.w3.org/${namespace}`, tag);
    for (const name in attributes) element.setAttribute(name, attributes[name]);
    return parent.appendChild(element);
  }

  /** The tenant's settings fill in what the tag leaves out. */
  async function addBrand() {
    if (options.name && options.color && options.questions) return;
    const headers = { Authorization: `Bearer ${options.key}` };
    const signal = AbortSignal.timeout(BRAND_MS);
    const brand = await (await fetch(new URL("brand", src), { headers, signal })).json();
    options.name ??= brand.name;
    options.color ??= brand.color;
    options.questions ??= brand.questions;
  }

  function start() {
    if (document.querySelector("cag-widget")) return;
    const shadow = create(document.body, "cag-widget").attachShadow({ mode: "open" });
    // Unlike a <style> or a <link>, this needs nothing of the site's content security policy.
    const sheet = new CSSStyleSheet();
    sheet.replaceSync(STYLE);
    shadow.adoptedStyleSheets = [sheet];
    // A popover is above the whole page, whatever its z-index, transforms and clipping.
    const frame = create(shadow, "div", {
      class: "widget branded",
      popover: "manual",
      lang: "en",
      "data-position": options.position ?? "",
      "data-theme": options.theme ?? "",
    });
    const bubble = create(frame, "button", {
      class: "bubble",
      "aria-haspopup": "dialog",
      "aria-expanded": false,
    });
    create(create(bubble, "svg", { viewBox: "0 0 24 24", "aria-hidden": true }), "path", {
      d: "M6 3.5h12a4 4 0 0 1 4 4v6a4 4 0 0 1-4 4h-6l-5 4v-4H6a4 4 0 0 1-4-4v-6a4 4 0 0 1 4-4z",
    });
    const trouble = create(frame, "p", { class: "trouble", role: "alert" });
    frame.showPopover();
    const dress = () => {
      bubble.title = bubble.ariaLabel = options.name ? `Chat with ${options.name}` : "Chat";
      paint(frame);
    };
    dress();
    if (!options.color) frame.style.opacity = 0; // or it would change colour on every page
    // Without the server, the bubble still appears, and says so when it is pressed.
    const branded = addBrand()
      .then(dress, () => {})
      .then(() => (frame.style.opacity = ""));

    let toggle;
    let failures = 0;
    bubble.addEventListener("blur", () => (trouble.textContent = ""));
    bubble.addEventListener("click", async () => {
      if (bubble.ariaBusy) return;
      bubble.ariaBusy = true;
      trouble.textContent = "";
      try {
        // A browser remembers that an address has failed to load.
        const address = new URL(`static/js/widget/panel.js${failures ? `?${failures}` : ""}`, src);
        await branded;
        toggle ??= await (await import(address)).mountPanel(frame, bubble, options);
        toggle();
      } catch (error) {
        failures++;
        trouble.textContent = "The chat cannot be reached right now. Please try again later.";
        console.error("The chat widget could not load its files from its server.", error);
      }
      bubble.ariaBusy = null;
    });
  }

  if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", start);
  else start();
})();
