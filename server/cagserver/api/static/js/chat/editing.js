// Rewording a question where it stands.

import { button, iconButton, isSendKey } from "../ui/controls.js";
import { h } from "../ui/dom.js";

/** The button beside a question, which is shown in `asked`. `reword(text)` asks it anew. */
export function editButton(question, asked, reword) {
  const opener = iconButton("edit", "Edit this question", () => {
    const input = h("textarea", { dir: "auto", rows: 3, "aria-label": "Edited question" });
    const close = () => {
      form.replaceWith(asked);
      opener.focus();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      const text = input.value.trim().toWellFormed();
      if (!text) return;
      close();
      reword(text);
    };
    input.onkeydown = (event) => {
      if (isSendKey(event)) onsubmit(event);
      else if (event.key === "Escape" && !event.isComposing) close();
    };
    const form = h(
      "form.editing",
      { onsubmit },
      input,
      h(
        "div.tools",
        {},
        h("p.small", {}, "This chat stays as it is, and a copy goes on from here."),
        button("Cancel", close),
        h("button.button.primary", {}, "Ask"),
      ),
    );
    asked.replaceWith(form);
    input.value = question;
    input.focus();
  });
  return opener;
}
