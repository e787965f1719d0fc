// The tuning curves of one or two runs. They are drawn in pixels, so the text keeps its size.

import { hint, make } from "./dom.js";
import { basis, numberOf } from "./words.js";

const HEIGHT = 200;
const MARGIN = { left: 52, right: 16, top: 8, bottom: 38 };
const TICKS = [0, 0.25, 0.5, 0.75, 1];

// Each run is `{entry, report, points}`. The second one is drawn in grey.
export function curveView(runs, width) {
  const lines = runs
    .map((run, at) => ({ ...run, style: `${basis(run.report)}${at ? " other" : ""}` }))
    .filter((line) => line.points?.length);
  if (!lines.length) return runs[0].points && hint("The curve begins once every task has a result.");
  const slowest = Math.max(...lines.map(({ points }) => points[0].latency_us));
  const fastest = Math.min(...lines.map(({ points }) => points.at(-1).latency_us));
  const lastTrial = Math.max(...lines.map(({ points }) => points.at(-1).trial));
  const room = (slowest - fastest) / 10 || slowest / 20 || 1;
  const high = slowest + room;
  const low = Math.max(fastest - room, 0);
  const right = width - MARGIN.right;
  const bottom = HEIGHT - MARGIN.bottom;
  const x = (trial) => MARGIN.left + (right - MARGIN.left) * trial / lastTrial;
  const y = (us) => MARGIN.top + (bottom - MARGIN.top) * (high - us) / (high - low);

  const grid = TICKS.map((part) => low + part * (high - low)).map((us) => [
    make("line", { x1: MARGIN.left, x2: right, y1: y(us), y2: y(us) }),
    make("text", { x: MARGIN.left - 6, y: y(us) + 4, "text-anchor": "end" }, us < 1000 ? us.toPrecision(4) : us.toFixed(0)),
  ]);
  const trials = [...new Set(TICKS.map((part) => Math.round(part * lastTrial)))].map((trial) =>
    make("text", { x: x(trial), y: bottom + 16, "text-anchor": "middle" }, trial));
  const paths = lines.map(({ points, style }) => {
    const steps = points.map((point) => `H${x(point.trial)}V${y(point.latency_us)}`).join("");
    return make("path", { class: style, d: `M${x(points[0].trial)} ${y(points[0].latency_us)}${steps}` });
  });
  const bases = [...new Set(lines.map(({ report }) => basis(report)))].join(" and ");
  const caption = `${bases} µs for the model, by trial`;
  const key = ({ entry, style }) => [
    make("svg", { class: "key" }, make("path", { class: style, d: "M0 5H28" })), `${numberOf(entry)}\u2003`,
  ];
  return [
    make("svg", { class: "chart", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": caption },
      grid,
      trials,
      make("text", { x: width / 2, y: HEIGHT - 4, "text-anchor": "middle" }, caption),
      paths),
    runs.length > 1 && hint(lines.map(key)),
  ];
}
