// The widget's chat, which `widget.js` loads when the bubble is first pressed.

import { call } from "../api.js";
import { ChatBox } from "../chat/box.js";
import { nameOf, sourceName, urlOf } from "../chat/citations.js";
import { keptFor } from "../chat/privacy.js";
import { renderPassage } from "../markdown/passage.js";
import { iconButton, outwardLink } from "../ui/controls.js";
import { announceIn, fill, h } from "../ui/dom.js";
import { explain, recall, refuse } from "./public.js";

const STYLES = ["base", "controls", "chat", "widget"];
const PHONE = matchMedia("(width < 30rem), (height < 30rem)");

/** Returns what opens and closes the panel. `options` are the script tag's data attributes. */
export async function mountPanel(frame, bubble, options) {
  const shadow = frame.getRootNode();
  const [privacy, ...sheets] = await Promise.all([
    // If this fails, so will the first question, which then says why.
    call("v1/privacy", { key: options.key }).catch(() => null),
    ...STYLES.map((name) => loadStyle(name, shadow.host)),
  ]);
  shadow.adoptedStyleSheets = [...sheets, ...shadow.adoptedStyleSheets];
  const announcer = h("p.unseen", { role: "status" });
  announceIn(announcer);
  const box = chatBox(options, privacy);

  const head = h(
    "div.panel-head",
    {},
    h("h2", { dir: "auto" }, options.name || "Chat"),
    iconButton("plus", "New chat", () => box.startOver()),
    iconButton("close", "Close", () => panel.close()),
  );
  const onclose = () => {
    bubble.ariaExpanded = panel.open;
    if (!panel.open) bubble.focus();
  };
  const attributes = { "aria-label": bubble.title, onclose };
  const panel = h("dialog.panel", attributes, head, box.element, announcer);
  frame.append(panel);

  frame.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.defaultPrevented && !event.isComposing) panel.close();
  });
  // The site cannot see that the keys go to a text box, and would take them for its shortcuts.
  for (const type of ["keydown", "keypress", "keyup"]) {
    frame.addEventListener(type, (event) => event.stopPropagation());
  }

  return () => {
    if (panel.open) return panel.close();
    if (PHONE.matches) panel.showModal();
    else panel.show();
    bubble.ariaExpanded = true;
    box.enter();
  };
}

/** The page's style sheet, freed of the site's root element, whose font size sets a `rem`. */
async function loadStyle(name, host) {
  const response = await fetch(new URL(`../../css/${name}.css`, import.meta.url));
  if (!response.ok) throw new Error(`HTTP ${response.status} for ${response.url}`);
  const rem = parseFloat(getComputedStyle(host).fontSize);
  const css = (await response.text())
    .replaceAll(":root", ".widget")
    .replace(/([\d.]+)rem/g, (_, size) => `${size * rem}px`);
  return new CSSStyleSheet().replace(css);
}

function chatBox({ key, greeting, notice, feedback, questions = [] }, privacy) {
  const box = new ChatBox({
    storedAs: "widget",
    placeholder: "Ask a question",
    key: () => key,
    mayRate: () => privacy?.record_days !== 0 && feedback !== "off",
    explain: (error) => explain(error, key),
    listSources,
    openSource: showPassage,
    recall,
    refuse,
  });
  box.resume(key);
  const suggested = questions.map((question) => question.trim());
  fill(
    box.welcome,
    h("h1", { dir: "auto" }, greeting || "How can we help?"),
    box.suggest(suggested.filter(Boolean)),
  );
  fill(box.footnote, "AI answers can be wrong. ", notice ?? keptFor(privacy));
  return box;
}

/** A public key opens no document, so a source that is not on the web shows its passage. */
function listSources(sources, open) {
  const item = (source, place) => {
    const name = sourceName(source, place);
    if (urlOf(source)) return h("li", {}, outwardLink("a.source", source.url, name));
    return h("li", {}, h("button.source", { type: "button", onclick: () => open(source) }, name));
  };
  return h("ul.sources", {}, sources.map(item));
}

function showPassage(source, [start, end] = [0, 0], below) {
  const opener = below.getRootNode().activeElement;
  const close = iconButton("close", "Close the passage", () => {
    passage.remove();
    opener?.focus();
  });
  const name = urlOf(source) ? outwardLink("a", source.url, nameOf(source)) : nameOf(source);
  const quote = h("blockquote", { tabindex: 0 }, renderPassage(source.text, start, end));
  const mark = quote.querySelector("mark");
  const passage = h("figure.passage", {}, h("figcaption", {}, h("bdi", {}, name), close), quote);
  below.querySelector(".passage")?.remove();
  below.append(passage);
  quote.focus({ preventScroll: true });
  if (mark) quote.scrollTop = mark.offsetTop - quote.clientHeight / 4;
  passage.scrollIntoView({ block: "nearest" });
}
