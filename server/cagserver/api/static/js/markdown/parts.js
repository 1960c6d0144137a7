// Cuts a document into parts that can each be rendered alone. It may have millions of characters.

import { FENCE } from "./blocks.js";

const PART = 15_000;
const TABLE_RULE = /^[ |:-]*-[ |:-]*\n$/;

/** Returns `{start, end, lead}`. `lead` opens the table or the code that a part begins within. */
export function partsOf(text) {
  const parts = [{ start: 0, lead: "" }];
  let [fence, lead, above] = [null, "", ""];
  for (const { 0: line, index } of text.matchAll(/[^\n]{1,15000}\n?|\n/gu)) {
    const size = index - parts.at(-1).start;
    if (!fence && !line.includes("|")) lead = "";
    // Between two blocks, unless this one goes on and on.
    if (size >= (!fence && !above.trim() ? PART : 2 * PART)) parts.push({ start: index, lead });
    const [, , marks, label] = FENCE.exec(line.trimEnd()) ?? [];
    if (fence) {
      if (marks?.startsWith(fence) && !label) [fence, lead] = [null, ""];
    } else if (marks) [fence, lead] = [marks, line];
    else if (!lead && above.includes("|") && TABLE_RULE.test(line)) lead = above + line;
    above = line;
  }
  return parts.map((part, place) => ({ ...part, end: parts[place + 1]?.start ?? text.length }));
}
