// The four charts. Pointing at one reads all of them at that moment.

import { age, clock, count, h, percent, rate, seconds } from "./dom.js";

const WIDTH = 300;
const HEIGHT = 100;
const GAP_SECS = 10;
const BORNE_OUT = 0.8;

// The first line of each is filled, and is the headline unless the chart has its own.
const CHARTS = [
  {
    title: "Requests", unit: "a second", format: rate, least: 1,
    lines: [["requests", "Ended", "blue"], ["errors", "Failed", "red"]],
    note: () => "Over 10 s. Failed is 5xx, 429 or a broken stream.",
  },
  {
    title: "Time to first token", unit: "median", format: seconds, least: 0.05,
    lines: [["ttft_p50", "p50", "blue"], ["ttft_p90", "p90", "violet"], ["ttft_p99", "p99", "warm"]],
    note: () => "Streams of the last 30 s, estimated from buckets.",
  },
  {
    title: "Load and queue", unit: "running", format: count, least: 4,
    lines: [["running", "Running", "blue"], ["queued", "Waiting", "warm"], ["held", "Held", "violet"]],
    note: () => "Booked on workers, and waiting in the router. Held is the part that waits to spare the caches.",
  },
  {
    title: "Cache hits", format: percent, least: 1,
    // A prediction that the engines contradict, or never confirm, must not pass for a fact.
    headline({ agreement, predicted, reported }) {
      if (agreement == null) return [predicted, predicted ? "predicted, not confirmed" : "predicted"];
      return agreement < BORNE_OUT ? [reported, `reported; ${percent(predicted)} predicted`] : [predicted, "predicted"];
    },
    lines: [["predicted", "Predicted", "warm"], ["best", "Best", "grey"], ["reported", "Reported", "teal"]],
    note: ({ agreement }) => "Shares of all prompt tokens routed in 30 s. " + (agreement == null
      ? "No predicted hit has been checked against a reply."
      : `Replies that report a figure bear out ${percent(agreement)} of their prediction.`),
  },
];

export const spanOf = (points) =>
  Math.max(1, Math.ceil((points.at(-1).at - points[0].at - 30) / 60)) * 60;

/** `pointer` is a position from 0 to 1 along the time axis, or null for now. */
export function charts(points, pointer) {
  if (!points.length) return [];
  const span = spanOf(points);
  const start = points.at(-1).at - span;
  const shown = points.filter((point) => point.at >= start);
  const read = (pointer != null && shown.find((p) => p.at >= start + pointer * span)) || shown.at(-1);
  const x = (point) => (((point.at - start) / span) * WIDTH).toFixed(1);

  return CHARTS.map(({ title, unit, format, least, lines, note, headline }) => {
    const top = roundedUp(Math.max(least, ...shown.flatMap((p) => lines.map(([key]) => p[key] ?? 0))));
    const y = (value) => (HEIGHT - (value / top) * HEIGHT).toFixed(1);
    const trace = (run, key) => run.map((point) => `${x(point)},${y(point[key])}`).join(" ");
    const [first, , colour] = lines[0];
    const [value, meaning] = headline?.(read) ?? [read[first], unit];
    const area = runs(shown, first).map((run) =>
      `M${x(run[0])},${HEIGHT} ${trace(run, first)} V${HEIGHT}Z`);
    return h("figure.card.chart",
      h("figcaption", h("h2", title),
        h("p", h("strong", format(value)), h("span.muted", ` ${meaning}`))),
      h("div.plot",
        h("div.scale", [top, top / 2, 0].map((value) => h("span", format(value)))),
        h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": `${title}, the last ${age(span)}` },
          h("path.grid", { d: [0, HEIGHT / 2, HEIGHT].map((at) => `M0,${at}H${WIDTH}`).join("") }),
          h(`path.area.${colour}`, { d: area.join("") }),
          lines.map(([key, , tone]) =>
            h(`path.line.${tone}`, { d: runs(shown, key).map((run) => `M${trace(run, key)}h0`).join("") })),
          pointer != null && h("line.cursor", { x1: x(read), x2: x(read), y2: HEIGHT })),
        h("div.axis", h("span", `${age(span)} ago`), h("span", pointer == null ? "now" : clock(read.at)))),
      h("ul.legend", lines.map(([key, name, tone]) =>
        h("li", h(`i.${tone}`), `${name} `, h("b", format(read[key]))))),
      h("p.note", note(read)));
  });
}

/** The stretches of points that have a value for `key`. */
function runs(points, key) {
  const found = [];
  points.forEach((point, at) => {
    if (point[key] == null) return;
    const before = points[at - 1];
    if (before?.[key] == null || point.at - before.at > GAP_SECS) found.push([]);
    found.at(-1).push(point);
  });
  return found;
}

function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}
