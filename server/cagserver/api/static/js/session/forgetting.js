// Leaving nothing for the next person: storage is emptied and the page is loaded again. So a view
// needs no code for it, as long as it keeps its state in memory, `thisTab` or `thisDevice`.

import { database } from "../saved/database.js";
import { thisDevice, thisTab } from "./storage.js";

/** Changes with each sign-out. A tab that was asleep or closed at the time finds out by it too. */
const era = thisDevice.get("era");

export const isForgotten = () => thisDevice.get("era") !== era;

/** `kept` is what the tab has afterwards. */
export async function forgetThisTab(kept = {}, erasing = null) {
  thisTab.reset({ ...kept, era });
  thisTab.seal();
  thisDevice.seal();
  document.body.hidden = true;
  await erasing;
  location.reload();
}

/** `kept` is what the device has afterwards, beside its theme. */
export function forgetEveryTab(kept) {
  thisDevice.reset({ ...kept, theme: thisDevice.get("theme"), era: Math.random() });
  // It fails where the browser allows no database, which then holds nothing.
  const erasing = database.clear().catch(() => {});
  forgetThisTab({}, erasing);
}

if (thisTab.get("era") !== era) thisTab.reset({ era });
for (const type of ["storage", "pageshow"]) {
  addEventListener(type, () => isForgotten() && forgetThisTab());
}
