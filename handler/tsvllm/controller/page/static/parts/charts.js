// Line and bar charts. The plot is an SVG that stretches, and its labels are HTML, which does not.
// A series is { name, colour, values }, with one value for each label; null is a gap.

import { h } from "../dom.js";
import { NONE } from "../format.js";

const HEIGHT = 100;

const swatch = ({ name, colour }) => h("span.swatch", h(`i.${colour}`), name);
export const legend = (series) => h("div.legend", series.map(swatch));

export function lineChart({ labels, series, format, leastTop }) {
  const top = roundUp(Math.max(leastTop, ...series.flatMap(({ values }) => values)));
  const paths = series.map(({ colour, values }) => {
    const runs = runsWithoutGaps(
      values.map((value, x) => (value === null ? null : [x + 0.5, y(value, top)])),
    );
    // A run's first point comes twice, so that a run of one point shows as a dot.
    const line = (run) => `M${run[0]} L${run.join(" ")}`;
    const area = (run) => `${line(run)} V${HEIGHT} H${run[0][0]} Z`;
    const dot = (run) => (run.length === 1 ? line(run) : "");
    const path = (kind, shape) => h(`path.${kind}.${colour}`, { d: runs.map(shape).join("") });
    return [path("area", area), path("line", line), path("dots", dot)];
  });
  return frame({ labels, series, format, top, paths });
}

// The series are stacked.
export function barChart({ labels, series, format, leastTop }) {
  const height = (x, count) =>
    series.slice(0, count).reduce((total, { values }) => total + values[x], 0);
  const top = roundUp(Math.max(leastTop, ...labels.map((_, x) => height(x, series.length))));
  const paths = series.map(({ colour }, index) => {
    const bar = (_, x) =>
      `M${x + 0.15},${y(height(x, index), top)} h0.7 V${y(height(x, index + 1), top)} h-0.7 Z`;
    return h(`path.bars.${colour}`, { d: labels.map(bar).join("") });
  });
  return frame({ labels, series, format, top, paths });
}

const y = (value, top) => HEIGHT * (1 - value / top);

// The next number whose half is round too.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= value);
}

function runsWithoutGaps(points) {
  const runs = [[]];
  for (const point of points) {
    if (point) runs.at(-1).push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

const tick = (text) => h("span", text);
const axis = (name, texts) => h(`div.${name}-axis`, texts.map(tick));

function frame({ labels, series, format, top, paths }) {
  const figure = (value) => (value === null ? NONE : format(value));
  const tip = (label, x) => {
    const lines = series.map((each) => [swatch(each), h("b", figure(each.values[x]))]);
    return h(
      x < labels.length / 2 ? "div" : "div.leftward",
      h("div.tip", h("strong", label), lines),
    );
  };
  const ends = [labels[0], labels[Math.floor(labels.length / 2)], labels.at(-1)];
  const summary = series
    .map(({ name, values }) => `${name}: at most ${format(Math.max(...values))}`)
    .join(". ");
  return h(
    "div.chart",
    { role: "img", "aria-label": summary },
    axis("y", [top, top / 2, 0].map(format)),
    h(
      "div.plot",
      h("svg", { viewBox: `0 0 ${labels.length} ${HEIGHT}`, preserveAspectRatio: "none" }, paths),
      h("div.tips", labels.map(tip)),
    ),
    axis("x", ends),
  );
}
