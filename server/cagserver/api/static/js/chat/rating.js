// Thumbs for an answer. A thumb counts at once, and a comment may follow it.

import { iconButton, notice } from "../ui/controls.js";
import { announce, fill, h } from "../ui/dom.js";

const LABELS = { up: "Good answer", down: "Bad answer" };

/** `rate(turn, rating, comment)` sets `turn.rating`, or throws. */
export function ratingView(turn, rate) {
  const buttons = Object.fromEntries(
    Object.entries(LABELS).map(([rating, label]) => [
      rating,
      iconButton(rating, label, () => submit(rating)),
    ]),
  );
  const comment = h("input", {
    dir: "auto",
    maxlength: 2000,
    placeholder: "Add a comment",
    "aria-label": "Comment",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    submit(turn.rating, true);
  };
  const send = h("button.button.plain", {}, "Send comment");
  const form = h("form", { onsubmit, hidden: true }, comment, send);
  const outcome = h("div");
  const element = h("div.rating", { hidden: true }, outcome, form);

  // One after the other, so that the server is left with the last.
  let sending = Promise.resolve();
  function submit(rating, isFinal) {
    sending = sending.then(async () => {
      try {
        await rate(turn, rating, comment.value.trim() || undefined);
        form.hidden = Boolean(isFinal);
        if (isFinal) buttons[rating].focus();
        fill(outcome, h("p.small", {}, "Thank you for your feedback."));
      } catch (error) {
        fill(outcome, notice("bad", `Your feedback was not saved. ${error.message}`));
      }
      showRating();
      announce(outcome.textContent);
      element.hidden = false;
      element.scrollIntoView({ block: "nearest" });
    });
  }

  function showRating() {
    for (const rating in buttons) buttons[rating].ariaPressed = rating === turn.rating;
  }

  showRating();
  return { thumbs: Object.values(buttons), element };
}
