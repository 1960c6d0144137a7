// Recent answers in order, each as high as it took long. The scale is logarithmic, since a hit
// takes a thousandth of a miss. Positions are percentages, so the chart fits any width.

import { SERVED } from "../chat/served.js";
import { h, svg } from "../ui/dom.js";
import { counted, duration, moment, number } from "../ui/format.js";

/** Each way of serving has a shape as well as a colour. */
const SHAPES = {
  miss: "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
  exact: "M0-5L5 0L0 5L-5 0z",
  semantic: "M0-5L5 4H-5z",
  coalesced: "M-3.5-3.5h7v7h-7z",
  bypass: "M0 5L5-4H-5z",
};
const FLOOR_POWER = -3;

/** `answers` counts all since the start. The server keeps only the latest, of all its tenants. */
export function chart(requests, answers) {
  if (!answers) return h("p.empty", {}, "No question has been answered since the server started.");
  if (!requests.length) return h("p.empty", {}, "The latest answers were all for other tenants.");
  const powerOf = ({ seconds }) => Math.max(FLOOR_POWER, Math.log10(seconds));
  const top = Math.max(0, Math.ceil(Math.max(...requests.map(powerOf))));
  const y = (power) => `${(100 * (top - power)) / (top - FLOOR_POWER)}%`;
  const powers = Array.from({ length: top - FLOOR_POWER + 1 }, (_, step) => FLOOR_POWER + step);
  const grid = powers.map((power) => [
    svg("line", { x1: 0, x2: "100%", y1: y(power), y2: y(power) }),
    svg("text", { x: -10, y: y(power) }, tick(power)),
  ]);
  const points = requests.map((request, place) => {
    const { cache, seconds, tenant, at } = request;
    const x = `${(100 * (place + 0.5)) / requests.length}%`;
    const title = svg(
      "title",
      {},
      `${SERVED[cache].label}, ${duration(seconds)}\n${tenant}, ${moment(at)}`,
    );
    return svg("svg", { class: `point ${cache}`, x, y: y(powerOf(request)) }, title, shape(cache));
  });
  const label = `How long the last ${counted(requests.length, "answer")} took`;
  return [
    h("div.chart", {}, svg("svg", { role: "img", "aria-label": label }, grid, points)),
    h(
      "p.axis",
      {},
      [requests[0], requests.at(-1)].map(({ at }) => h("span", {}, moment(at))),
    ),
    h(
      "ul.legend",
      {},
      Object.keys(SERVED).map((cache) => series(cache, requests)),
    ),
  ];
}

function tick(power) {
  if (power === FLOOR_POWER) return `≤${duration(10 ** power)}`;
  return power < 0 ? duration(10 ** power) : `${number(10 ** power)} s`;
}

const shape = (cache) => svg("path", { d: SHAPES[cache] });

function series(cache, requests) {
  const times = requests
    .filter((request) => request.cache === cache)
    .map((request) => request.seconds);
  if (!times.length) return null;
  times.sort((a, b) => a - b);
  const median = (times[(times.length - 1) >> 1] + times[times.length >> 1]) / 2;
  const key = svg(
    "svg",
    { class: `point ${cache}`, viewBox: "-6 -6 12 12", "aria-hidden": "true" },
    shape(cache),
  );
  const summary = ` ${number(times.length)}, median ${duration(median)}`;
  return h("li", { title: `X-Cag-Cache: ${cache}` }, key, h("b", {}, SERVED[cache].label), summary);
}
