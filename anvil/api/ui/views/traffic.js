// The overview's traffic section: totals and charts for the selected time window.

import { renderBars, renderChart, renderLine } from "../chart.js";
import { h } from "../dom.js";
import {
  formatCompact,
  formatDuration,
  formatInteger,
  formatPercent,
  formatTime,
  formatUsd,
} from "../format.js";
import { buildHref } from "../router.js";

/** Return the totals and the two charts of `timeline`, and a footnote if it is truncated. */
export function renderTraffic(timeline, status) {
  const timestamps = timeline.intervals.map((_, index) => timeline.start + index * timeline.step_s);
  return [
    renderStats(timeline.totals, status.tiers),
    h(
      ".charts",
      renderThroughputChart(timeline, timestamps, status.uptime_seconds),
      renderFirstTokenChart(timeline, timestamps),
    ),
    timeline.since &&
      h(
        "p.muted.footnote",
        `Requests from before ${formatTime(timeline.since)} are no longer kept.`,
      ),
  ];
}

function renderStats({ requests, tokens, latency_ms: latencyMs, cost_usd: costUsd }, tiers) {
  const sumOverTiers = (getCount) => tiers.reduce((total, tier) => total + getCount(tier), 0);
  const activeCount = sumOverTiers((tier) => tier.active_requests + tier.active_elsewhere);
  const queuedCount = sumOverTiers((tier) => tier.queued_requests);
  const failuresLink = h(
    "a",
    { href: buildHref("requests", { show: "failed" }) },
    `${formatInteger(requests.failed)} not served`,
  );
  const cacheHitRatio = tokens.prompt ? tokens.cached / tokens.prompt : null;
  return h(
    "dl.card.stats",
    renderStat(
      "In flight",
      formatInteger(activeCount),
      queuedCount ? `${formatInteger(queuedCount)} queued` : "none queued",
    ),
    renderStat(
      "Requests",
      formatInteger(requests.total),
      requests.failed ? failuresLink : "none failed",
    ),
    renderStat(
      "Median duration",
      formatDuration(latencyMs.p50),
      `p95 ${formatDuration(latencyMs.p95)}`,
    ),
    renderStat(
      "Output tokens",
      formatCompact(tokens.completion),
      `${formatCompact(tokens.prompt)} in prompts`,
    ),
    renderStat(
      "Prompt cache hits",
      formatPercent(cacheHitRatio),
      `${formatCompact(tokens.cached)} tokens reused`,
    ),
    renderStat("Cloud spend", formatUsd(costUsd), "in this period"),
  );
}

function renderStat(label, value, caption) {
  return h("div", h("dt", label), h("dd.stat-value", value), h("dd.muted", caption));
}

function renderThroughputChart(
  { intervals, totals, step_s: stepSeconds, since, end },
  timestamps,
  uptimeSeconds,
) {
  const values = intervals.map(({ tokens }, index) =>
    timestamps[index] < since ? null : tokens.completion / stepSeconds,
  );
  const observedSeconds = Math.max(1, Math.min(uptimeSeconds, end - (since ?? timestamps[0])));
  const summaryValue = totals.tokens.completion / observedSeconds;
  return renderChart({
    title: "Throughput",
    timestamps,
    seriesList: [{ name: "Output tokens/s", renderMarks: renderBars, values, summaryValue }],
    formatValue: formatCompact,
    emptyMessage: "No tokens in this period",
  });
}

function renderFirstTokenChart({ intervals, totals }, timestamps) {
  const buildSeries = (percentile, name) => ({
    name,
    renderMarks: renderLine,
    values: intervals.map((interval) => interval.first_token_ms[percentile]),
    summaryValue: totals.first_token_ms[percentile],
  });
  return renderChart({
    title: "Time to first token",
    timestamps,
    seriesList: [buildSeries("p50", "Median"), buildSeries("p95", "p95")],
    formatValue: formatDuration,
    emptyMessage: "No streamed replies in this period",
  });
}
