// How long the server keeps what people ask, from a reply of /v1/privacy.

import { counted, inDays } from "../ui/format.js";

/** The cache holds questions too, so the longer of the two times counts. */
export const hoursKept = ({ record_days: days, cache_seconds: seconds }) =>
  Math.max(24 * days, seconds / 3600);

export function keptFor(privacy) {
  if (!privacy) return "Questions may be kept.";
  const hours = hoursKept(privacy);
  if (!hours) return "Questions and answers are not kept.";
  const time = hours < 24 ? counted(Math.ceil(hours), "hour") : inDays(hours / 24);
  return `Questions and answers are kept for up to ${time}.`;
}
