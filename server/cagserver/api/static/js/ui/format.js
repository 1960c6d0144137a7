// Numbers in words. The page is in English, like the server's messages that it shows.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const number = (value) => WHOLE.format(value);

export const sumOf = (items, amountOf) => items.reduce((sum, item) => sum + amountOf(item), 0);

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const inDays = (days) => counted(Math.ceil(days), "day");

/** Never rounds a part up to all, or down to none. */
export function percent(share) {
  if (share > 0 && share < 0.01) return "<1%";
  return `${number(share < 1 ? Math.min(99, share * 100) : share * 100)}%`;
}

export function duration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 0.9995) return `${number(seconds * 1000)} ms`;
  if (seconds < 100) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 6000) return `${number(seconds / 60)} min`;
  if (seconds < 172800) return `${number(seconds / 3600)} h`;
  return `${number(seconds / 86400)} days`;
}

export const megabytes = (bytes) => `${Number((bytes / 2 ** 20).toPrecision(3))} MB`;

/** The first few names, of `count` in all. */
export function listed(names, count = names.length) {
  const shown = names.slice(0, 5);
  const rest = count > shown.length ? ` and ${number(count - shown.length)} more` : "";
  return shown.join(", ") + rest;
}

export function moment(epochSeconds) {
  const date = new Date(epochSeconds * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString() : date.toLocaleString();
}
