// Emphasis, code and links within a line. Markdown's own rules turn 20*30*40 into 203040, so these
// are narrower: marks count only around whole words, and `_`, `\` and `&` mean nothing.

import { outwardLink } from "../ui/controls.js";
import { h } from "../ui/dom.js";

const { raw } = String;
// In these scripts a word may end without a space.
const UNSPACED = raw`[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{scx=Hang}\p{scx=Thai}]`;
const WORD = raw`(?!${UNSPACED})[\p{L}\p{N}]`;
const ADDRESS = raw`(?:[^\s<>()\x60\u3000-\u303f\uff00-\uffef]|\([^\s()]*\))+`;

const SPANS = new RegExp(
  [
    raw`(?<!${WORD}|\x60)(?<ticks>\x60+)(?!\x60)(?<code>.+?)(?<!\x60)\k<ticks>(?!\x60)`,
    raw`(?<image>!)?\[(?<label>[^[\]\n]+)\]\((?<href>(?:https?://|mailto:)${ADDRESS})\)`,
    raw`(?<!${WORD})(?<url>(?:https?://|www\.)${ADDRESS})(?<![.,:;!?*~'"\]])`,
    raw`(?<![\w.+\-\\/]|${WORD})(?<mail>\w[\w.+\-]*@[\w\-]+(?:\.[\w\-]+)+)`,
    // Not 2**10, (a+b)**2, src/**/x or 3~~5.
    raw`(?<!${WORD}|[*~/\\)\]])(?<marks>\*{2,3}|~~)(?![\s*~])(?<marked>(?:(?!\k<marks>).)+)` +
      raw`(?<![\s/])\k<marks>(?!${WORD}|[*~])`,
    // Not 20*30*40, *123#, *.md or 5* hotels.
    raw`(?<![^\s("“])\*(?<stressed>["“]?\p{L}[^*\n]*)(?<![\s\d/\\_\-])\*(?=[.,:;!?)"”]*(?:\s|$))`,
  ].join("|"),
  "gu",
);

/** Returns strings and elements. A link holds no other link. */
export function renderInline(text, inLink = false) {
  const parts = [];
  let done = 0;
  for (const match of text.matchAll(SPANS)) {
    parts.push(text.slice(done, match.index), span(match.groups, inLink) || match[0]);
    done = match.index + match[0].length;
  }
  return [...parts, text.slice(done)];
}

function span({ code, image, label, href, url, mail, marks, marked, stressed }, inLink) {
  if (code) return h("code", {}, code);
  if (marked) {
    if (!/[\p{L}\p{N}]/u.test(marked)) return null;
    const tag = marks === "~~" ? "del" : "strong";
    return h(tag, {}, renderInline(marked, inLink));
  }
  if (stressed) {
    // Around one word the stars stay, as *draft* may be a pattern to search for.
    const star = !stressed.includes(" ") && "*";
    return h("em", {}, star, renderInline(stressed, inLink), star);
  }
  if (inLink) return null;
  if (mail) return outwardLink("a", `mailto:${mail}`, mail);
  if (url) return outwardLink("a", url.replace(/^www/, "https://www"), url);
  // An image becomes a link, since fetching it would tell its host what the answer holds.
  return outwardLink(image ? "a.labelled.image" : "a.labelled", href, renderInline(label, true));
}
