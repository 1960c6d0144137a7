// An editor writes the right answer, which is saved as an uploaded document.

import { session } from "../session/session.js";
import { button, notice } from "../ui/controls.js";
import { openDialog } from "../ui/dialogs.js";
import { announce, fill, h } from "../ui/dom.js";

/** `closes` has ids of a gap's wordings. Resolves to the upload, or to null if the editor gives up. */
export function openCorrection({ question, answer, closes }) {
  const asked = h("textarea", { rows: 2, dir: "auto", required: true }, question);
  const said = h("textarea", { rows: 8, dir: "auto", required: true, autofocus: true }, answer);
  const outcome = h("div", { role: "alert" });
  const save = h("button.button.primary", {}, "Save");
  let saving = null;

  async function onsubmit(event) {
    event.preventDefault();
    save.disabled = true;
    fill(outcome, h("p.small", {}, "Saving, and loading it into the model…"));
    const body = { question: asked.value, answer: said.value, closes };
    saving = session.call("v1/corrections", { body }).catch((error) => {
      fill(outcome, notice("bad", error.message));
      return null;
    });
    if (await saving) {
      announce("Saved.");
      dialog.close();
      session.refresh();
    }
    save.disabled = false;
  }

  const form = h(
    "form",
    { onsubmit },
    h("h2", {}, "Write the answer"),
    h(
      "p.small",
      {},
      "Both fields become a document that anyone who asks may be shown, so take out what is ",
      "personal. If another document says otherwise, change that one too.",
    ),
    h("label.field", {}, h("span", {}, "Question"), asked),
    h("label.field", {}, h("span", {}, "Answer"), said),
    outcome,
    h(
      "div.tools",
      {},
      button("Cancel", () => dialog.close()),
      save,
    ),
  );
  const dialog = openDialog("prompt.correction", "Write the answer", form);
  dialog.setAttribute("closedby", "closerequest"); // a stray click must not discard the text
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(saving)));
}

/** For an editor's own chat. */
export function correctButton({ question, text }) {
  const open = () => openCorrection({ question, answer: text });
  return session.library?.role === "editor" && button("Correct", open, { look: "quiet" });
}
