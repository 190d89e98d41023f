// Time-series charts. The SVG plot scales to any size. The labels are HTML, so they do not scale.

import { h, requestRender } from "./dom.js";
import { formatShortTime, formatTime } from "./format.js";

const PLOT_HEIGHT = 100; // In viewBox units. One interval is 1 unit wide.
const CURSOR_STEP_BY_KEY = { ArrowLeft: -1, ArrowRight: 1 };
const cursorIndexByTitle = new Map(); // The index of the selected interval in each chart.

/**
 * Return a chart with a legend and axes. Each item of `seriesList` has:
 * - `name`;
 * - `renderMarks`: `renderBars` or `renderLine`;
 * - `values`: one for each of `timestamps`, null where there is no data;
 * - `summaryValue`: shown in the legend while no interval is selected.
 */
export function renderChart({ title, timestamps, seriesList, formatValue, emptyMessage }) {
  const maxValue = Math.max(0, ...seriesList.flatMap((series) => series.values));
  const axisMax = computeAxisMax(maxValue);
  const cursorIndex = cursorIndexByTitle.get(title);
  const hasCursor = cursorIndex != null;
  const formatLegendValue = (series) =>
    formatValue(hasCursor ? series.values[cursorIndex] : series.summaryValue);
  const legendEntries = seriesList.map((series, index) =>
    h(
      "span",
      h("i", { class: `series-${index}` }),
      series.name,
      h("strong", formatLegendValue(series)),
    ),
  );
  const plot = h(
    "svg",
    {
      viewBox: `0 0 ${timestamps.length} ${PLOT_HEIGHT}`,
      preserveAspectRatio: "none",
      "aria-hidden": "true",
    },
    hasCursor && h("rect.cursor", { x: cursorIndex, width: 1, height: PLOT_HEIGHT }),
    h("path.gridlines", {
      d: [0, PLOT_HEIGHT / 2, PLOT_HEIGHT].map((y) => `M0 ${y}H${timestamps.length}`).join(""),
    }),
    seriesList.map((series, index) =>
      h(
        "g",
        { class: `series-${index}` },
        series.renderMarks(series.values.map((value) => computeYCoordinate(value, axisMax))),
      ),
    ),
  );
  return h(
    "figure.card.chart",
    h(
      "figcaption",
      h("h2", title),
      h(
        ".legend",
        { "aria-live": hasCursor && "polite" },
        hasCursor && formatTime(timestamps[cursorIndex]),
        legendEntries,
      ),
    ),
    h(
      ".y-axis",
      maxValue > 0 && [axisMax, axisMax / 2, 0].map((value) => h("span", formatValue(value))),
    ),
    h(
      ".plot",
      buildCursorProps(title, timestamps.length),
      plot,
      maxValue === 0 && h("p.muted", emptyMessage),
    ),
    h(".x-axis", renderTimeLabels(timestamps)),
  );
}

/** Return an SVG path with one bar for each of `yCoordinates` that is not null. */
export function renderBars(yCoordinates) {
  const formatBar = (y, x) =>
    y == null ? "" : `M${x + 0.14} ${PLOT_HEIGHT}V${y}h.72V${PLOT_HEIGHT}z`;
  return h("path.bars", { d: yCoordinates.map(formatBar).join("") });
}

/** Return SVG paths for a line with a gap at each null. A point with no neighbour is a dot. */
export function renderLine(yCoordinates) {
  const formatPoint = (y, x) =>
    y == null ? "" : `${yCoordinates[x - 1] == null ? "M" : "L"}${x + 0.5} ${y}`;
  const isIsolated = (y, x) =>
    y != null && yCoordinates[x - 1] == null && yCoordinates[x + 1] == null;
  return [
    h("path.line", { d: yCoordinates.map(formatPoint).join("") }),
    h("path.line.isolated-points", {
      d: yCoordinates.map((y, x) => (isIsolated(y, x) ? `${formatPoint(y, x)}h0` : "")).join(""),
    }),
  ];
}

function computeYCoordinate(value, axisMax) {
  return value == null ? null : PLOT_HEIGHT * (1 - value / axisMax);
}

function computeAxisMax(maxValue) {
  const magnitude = 10 ** Math.floor(Math.log10(maxValue || 1));
  return magnitude * [1, 1.5, 2, 3, 4, 6, 8, 10].find((factor) => factor * magnitude >= maxValue);
}

function renderTimeLabels(timestamps) {
  const formatLabel = timestamps[1] - timestamps[0] < 60 ? formatTime : formatShortTime;
  const midpoint = timestamps[timestamps.length >> 1];
  return [formatLabel(timestamps[0]), formatLabel(midpoint), "now"].map((text) => h("span", text));
}

/** Return the props that let the pointer or the arrow keys select one interval. */
function buildCursorProps(title, intervalCount) {
  const setCursor = (index) => {
    cursorIndexByTitle.set(
      title,
      index == null ? null : Math.max(0, Math.min(intervalCount - 1, index)),
    );
    requestRender();
  };
  return {
    tabindex: 0,
    role: "group",
    "aria-label": `${title}. The arrow keys select an interval.`,
    onpointermove: (event) => {
      const { left, width } = event.currentTarget.getBoundingClientRect();
      setCursor(Math.floor(((event.clientX - left) / width) * intervalCount));
    },
    onkeydown: (event) => {
      if (event.key in CURSOR_STEP_BY_KEY) {
        setCursor((cursorIndexByTitle.get(title) ?? intervalCount) + CURSOR_STEP_BY_KEY[event.key]);
      }
    },
    onpointerleave: () => setCursor(null),
    onblur: () => setCursor(null),
  };
}
