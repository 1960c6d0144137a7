// What a public key may send, as in `auth/public.py`, and its refusals in words for a visitor.

import { call } from "../api.js";
import { counted } from "../ui/format.js";

const MOST_QUESTION_CHARACTERS = 2000;
const MOST_EARLIER_TURNS = 10;
const MOST_EARLIER_CHARACTERS = 6000;
const PROBE_MS = 5000;

export function refuse(question) {
  const excess = [...question].length - MOST_QUESTION_CHARACTERS;
  if (excess <= 0) return null;
  return `That question is too long. Shorten it by ${counted(excess, "character")}.`;
}

/** The latest turns that fit. A follow-up needs the very last, so that one is cut to fit. */
export function recall(turns) {
  const kept = [];
  let room = MOST_EARLIER_CHARACTERS;
  for (const { question, text } of turns.slice(-MOST_EARLIER_TURNS).reverse()) {
    room -= [...question].length;
    const answer = [...text];
    if (answer.length > room && kept.length) break;
    kept.unshift({ question, text: answer.slice(0, room).join("") });
    room -= answer.length;
  }
  return kept;
}

export async function explain({ status, body, message, retryAfter }, key) {
  if (status === 429) return `The chat has had too many questions. Try again ${when(retryAfter)}.`;
  if (status === 401) return "The chat is not set up properly: its key is not accepted.";
  const failedMidway = body && !status;
  if (status >= 500 || failedMidway) return "The chat cannot answer right now. Try again soon.";
  return status ? message : whyUnanswered(key);
}

function when(seconds) {
  const words = new Intl.RelativeTimeFormat("en");
  if (seconds > 5400) return words.format(Math.ceil(seconds / 3600), "hour");
  if (seconds > 90) return words.format(Math.ceil(seconds / 60), "minute");
  return seconds ? words.format(seconds, "second") : "later";
}

/** A browser hides a refused origin behind the same error as a dead server. But any site may read
 * the widget's file, and only the key's own sites may read a reply to the key, even a refusal. */
async function whyUnanswered(key) {
  const signal = AbortSignal.timeout(PROBE_MS);
  const file = await fetch(import.meta.url, { cache: "no-cache", signal }).catch(() => null);
  const reply = file?.ok && (await call("v1/models", { key, signal }).catch((error) => error));
  if (!reply || signal.aborted) return "The chat cannot be reached right now. Try again later.";
  if (reply.status !== 0) return "The connection was lost. Try again.";
  return `The chat is not set up for this site. Its key's origins must include ${location.origin}.`;
}
