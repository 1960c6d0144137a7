// Leaving nothing for the next person: storage is emptied and the page is loaded again. So a view
// needs no code for it, as long as it keeps its state in memory, `thisTab` or `thisDevice`.

import { thisDevice, thisTab } from "./storage.js";

/** Changes with each sign-out. A tab that was asleep or closed at the time finds out by it too. */
const era = thisDevice.get("era");

/** `kept` is what the tab has afterwards. */
export function forgetThisTab(kept = {}) {
  thisTab.reset({ ...kept, era });
  thisTab.seal();
  thisDevice.seal();
  document.body.hidden = true;
  location.reload();
}

/** `kept` is what the device has afterwards, beside its theme. */
export function forgetEveryTab(kept) {
  thisDevice.reset({ ...kept, theme: thisDevice.get("theme"), era: Math.random() });
  forgetThisTab();
}

if (thisTab.get("era") !== era) thisTab.reset({ era });
for (const type of ["storage", "pageshow"]) {
  addEventListener(type, () => thisDevice.get("era") === era || forgetThisTab());
}
