// Line and stacked bar charts. Lines differ in their dashes, as well as in colour.
import { html, store, useLayoutEffect, useRef } from "../lib.js";
import { day, figure, metric, minute, moment, number, zone as zoneName } from "../format.js";
import { Empty } from "./widgets.js";

const DASHES = [[], [6, 4], [2, 3], [10, 3, 2, 3]];
// A canvas can't follow the style sheet, so charts are drawn anew when the theme changes.
export const theme = store({ changes: 0 });
export const themeChanged = () => theme.set({ changes: theme.get().changes + 1 });
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", themeChanged);

function colourOf(element, name) {
  element.style.color = `var(--${name})`;
  const colour = getComputedStyle(element).color;
  element.style.color = "";
  return colour;
}

const faint = (colour, alpha) => colour.replace(/^rgb\((.*)\)$/, `rgba($1, ${alpha})`);

function hatched(colour, slant) {
  const side = Math.round(6 * devicePixelRatio);
  const pen = Object.assign(document.createElement("canvas"), { width: side, height: side }).getContext("2d");
  pen.fillStyle = colour;
  pen.fillRect(0, 0, side, side);
  pen.strokeStyle = "rgba(255, 255, 255, 0.55)";
  pen.moveTo(0, slant > 0 ? side : 0);
  pen.lineTo(side, slant > 0 ? 0 : side);
  pen.stroke();
  return pen.createPattern(pen.canvas, "repeat");
}

const timeLabels = (zone) => (_, ticks, __, ___, stepS) =>
  ticks.map((tick) => {
    const time = minute(tick * 1000, zone);
    return stepS >= 86_400 || time === "00:00" ? day(tick * 1000, zone).replace(/ \d{4}$/, "") : time;
  });

/** The time under the pointer. With the pointer elsewhere, the zone of the axis. */
function timeLegend(latest, at) {
  const { zone, times } = latest.current;
  return at == null ? (zone ?? zoneName((times.at(-1) ?? 0) * 1000)) : [moment(at * 1000, zone), zone].filter(Boolean).join(" ");
}

/** Shades a period, such as that of an incident. */
function shading(latest, colour) {
  return ({ ctx, bbox, valToPos }) => {
    const [from, until] = latest.current.shaded ?? [];
    if (from == null) return;
    const right = bbox.left + bbox.width;
    const left = Math.min(Math.max(valToPos(from, "x", true), bbox.left), right);
    ctx.save();
    ctx.fillStyle = colour;
    ctx.fillRect(left, bbox.top, Math.max(Math.min(until ? valToPos(until, "x", true) : right, right) - left, 0), bbox.height);
    ctx.restore();
  };
}

function options(element, latest) {
  const { series, format, tick = format, steps, height = 170, stacked, band, top, fromZero = true, xLabel, zone } = latest.current;
  const paint = (name) => colourOf(element, name);
  const axis = { stroke: paint("muted"), font: `11px ${getComputedStyle(element).fontFamily}`, ticks: { show: false } };
  const lines = series.map((each, n) => {
    const colour = paint(each.colour ?? `series-${(n % 4) + 1}`);
    // With the pointer elsewhere, the legend gives the last reading.
    const value = (_, __, ___, at) => {
      const { values } = latest.current.series[n];
      return format(at == null ? (stacked || band ? null : values.findLast((one) => one != null)) : values[at]);
    };
    const drawn = stacked
      ? { fill: each.hatch ? hatched(colour, each.hatch) : colour, width: 0, paths: uPlot.paths.bars({ size: [0.8, 36] }) }
      : { width: each.width ?? (n ? 1.25 : 1.75), dash: each.dash ?? DASHES[n % 4] };
    return { label: each.name, stroke: colour, value, points: stacked ? { show: false } : { size: 3, space: 24, fill: colour }, ...drawn };
  });
  return {
    width: element.clientWidth,
    height,
    ...(zone && { tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), zone) }),
    padding: [10, 18, 0, 0],
    cursor: { y: false, drag: { x: false }, ...(stacked && { points: { show: false } }) },
    legend: {
      markers: {
        width: stacked ? 0 : 2,
        dash: (_, n) => (["solid", "dashed", "dotted", "dashed"][DASHES.findIndex((dash) => `${dash}` === `${lines[n - 1].dash}`)] ?? "solid"),
        fill: (_, n) => {
          const { hatch } = stacked ? series[series.length - n] : {};
          const colour = stacked ? lines[series.length - n].stroke : "none";
          return hatch ? `repeating-linear-gradient(${-45 * hatch}deg, ${colour} 0 3px, ${faint(colour, 0.45)} 3px 4px)` : colour;
        },
      },
    },
    scales: {
      x: { time: !xLabel, range: (plot, low, high) => (stacked ? [low - stacked / 2, high + stacked / 2] : [low, high]) },
      y: { range: (_, low, high) => (top ? [0, top] : uPlot.rangeNum(fromZero ? Math.min(low, 0) : Math.min(low, high * 0.9), high || 1, 0.1, true)) },
    },
    axes: [
      { ...axis, size: 26, space: 64, grid: { show: false }, values: xLabel ? (_, ticks) => ticks.map(xLabel) : timeLabels(zone), ...(xLabel && { incrs: [1, 2, 3, 6, 12] }) },
      { ...axis, size: 62, space: 28, ...(steps && { incrs: steps }), grid: { stroke: paint("line"), width: 1 }, values: (_, ticks) => ticks.map((each) => tick(each)) },
    ],
    series: [{ label: xLabel ? "Hour" : "Time", value: (_, at) => (xLabel ? (at == null ? "" : xLabel(at)) : timeLegend(latest, at)) }, ...(stacked ? lines.toReversed() : lines)],
    bands: band ? [{ series: band, fill: faint(paint("series-1"), 0.14) }] : [],
    hooks: { drawClear: [shading(latest, faint(paint("warning"), 0.1))] },
  };
}

function plotted({ times, series, stacked }) {
  if (!stacked) return [times, ...series.map((each) => each.values)];
  let below = times.map(() => 0);
  // The tallest is drawn first, and each lower sum over it.
  return [times, ...series.map(({ values }) => (below = below.map((sum, n) => sum + (values[n] ?? 0)))).reverse()];
}

function Plot(props) {
  const [element, plot, latest] = [useRef(), useRef(), useRef()];
  const { changes } = theme.use();
  latest.current = props;
  useLayoutEffect(() => {
    const own = (plot.current = new uPlot(options(element.current, latest), plotted(props), element.current));
    const observer = new ResizeObserver(([{ contentRect }]) =>
      requestAnimationFrame(() => own.setSize({ width: contentRect.width, height: own.height })),
    );
    observer.observe(element.current);
    return () => {
      observer.disconnect();
      own.destroy();
    };
  }, [changes, props.stacked, JSON.stringify(props.series.map((each) => each.name))]);
  useLayoutEffect(() => plot.current.setData(plotted(props)));
  return html`<div ref=${element} class="plot ${props.stacked ? "stacked" : ""}" />`;
}

/**
 * `times` are seconds, and `series` are {name, values}. `stacked` is the seconds that a bar stands for.
 * `band` names two series, counted from 1, to fill between.
 */
export function Chart({ title, empty = "No readings in this period.", ...props }) {
  const series = props.series.filter((each) => each.values.some((value) => value != null));
  return html`<figure class="chart">
    ${title && html`<figcaption>${title}</figcaption>`}
    ${series.length ? html`<${Plot} ...${props} series=${series} />` : html`<${Empty}>${empty}<//>`}
  </figure>`;
}

/** How to label values in this unit. */
export const inUnit = (unit) => ({
  format: (value) => figure(value, unit),
  tick: (value) => (unit === "MiB" || unit === "%" ? figure(value, unit) : number(value, 1)),
  steps: unit === "MiB" && [0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500].map((gib) => gib * 1024),
  top: unit === "%" ? 100 : null,
  fromZero: !["°C", "MHz"].includes(unit),
});

const TRACE_TITLES = { "%": "Activity", MiB: "Memory", "°C": "Temperature, °C", W: "Power, W", MHz: "SM clock, MHz", "": "GPUs held" };

/** A chart for each unit of a metric history. */
export function Traces({ trace }) {
  // What is younger than the period gets the whole width.
  const first = trace.times_ms.findIndex((_, n) => Object.values(trace.series).some((values) => values[n] != null));
  const start = Math.max(Math.min(first, trace.times_ms.length - 6), 0);
  const times = trace.times_ms.slice(start).map((ms) => ms / 1000);
  const all = Object.entries(trace.series).map(([key, values]) => ({ ...metric(key), values: values.slice(start) }));
  const series = all.filter(({ values }) => values.some((value) => value != null));
  if (!series.length) return html`<${Empty}>No history in this period. It is written every few minutes.<//>`;
  return html`<div class="charts">
    ${[...new Set(series.map((each) => each.unit))].map(
      (unit) =>
        html`<${Chart} key=${unit} title=${TRACE_TITLES[unit] ?? unit} times=${times} height=${140} ...${inUnit(unit)}
          series=${series.filter((each) => each.unit === unit)} />`,
    )}
  </div>`;
}

export const PERIODS = [["1", "1 h"], [null, "6 h"], ["24", "24 h"], ["168", "7 days"], ["720", "30 days"]];
