// The learning curves. A chart appears when the run first reports its metric.

import { formatNumber, byId, orDash, make } from "./page.js";

const HEIGHT = 140;
const FIRST = ["return", "success, % of ten", "updates per step", "critic loss", "actor loss", "value", "temperature", "entropy"];
const plots = new Map();
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const thousands = (value) => (Math.abs(value) >= 1e4 ? `${formatNumber(value / 1000)}k` : formatNumber(value));

function create(title, lines, data) {
  const box = byId("charts").appendChild(make("div"));
  box.dataset.chart = title;
  box.style.order = FIRST.includes(title) ? FIRST.indexOf(title) : FIRST.length;
  const axis = {
    stroke: () => colour("faint"),
    grid: { stroke: () => colour("line"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map(thousands),
  };
  const series = lines.map((label, index) => ({
    label,
    stroke: () => colour(index ? "faint" : "blue"),
    width: index ? 0.7 : 2,
    value: (plot, value, line) => orDash(value ?? plot.data[line].at(-1), formatNumber),
  }));
  const plot = new uPlot({
    title,
    width: box.clientWidth,
    height: HEIGHT,
    scales: { x: { time: false } },
    cursor: { drag: { x: false } },
    axes: [{ ...axis, size: 24 }, { ...axis, size: 52, space: 25 }],
    series: [{ label: "step", value: (plot, value) => (value ?? plot.data[0].at(-1))?.toLocaleString("en") }, ...series],
  }, data, box);
  new ResizeObserver(() => plot.setSize({ width: box.clientWidth, height: HEIGHT })).observe(box);
  return plot;
}

export function showCharts(charts) {
  for (const [title, plot] of plots) plot.root.parentNode.hidden = !(title in charts);
  for (const [title, { steps, ...lines }] of Object.entries(charts)) {
    const data = [steps, ...Object.values(lines)];
    if (!plots.has(title)) plots.set(title, create(title, Object.keys(lines), data));
    plots.get(title).setData(data);
    plots.get(title).root.dataset.points = steps.length;
  }
}
