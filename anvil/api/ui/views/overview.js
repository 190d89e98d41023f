// The default view: gateway status, traffic statistics and routes.

import { h } from "../dom.js";
import { formatCount, formatDuration } from "../format.js";
import { renderHeading, renderLoadingIndicator, renderSegmentedControl } from "../widgets.js";
import { renderRoutes } from "./routes.js";
import { renderTraffic } from "./traffic.js";

const TIME_WINDOW_LABELS = { "5m": "5 min", "1h": "1 hour", "24h": "24 hours" };

export const TITLE = "Overview";

/** Return the paths to poll, by name. The timeline covers the time window in `params.window`. */
export const getEndpoints = (params) => ({
  status: "v1/router/status",
  timeline: `v1/stats/timeline?window=${getTimeWindow(params)}`,
});

/** Return the traffic section, and the routes that match `params.q`. */
export function renderView({ status, timeline }, params) {
  if (!status) return renderLoadingIndicator();
  return [
    renderHeading(
      "h1",
      TITLE,
      formatStatusSummary(status),
      renderSegmentedControl("Period", "window", TIME_WINDOW_LABELS, getTimeWindow(params)),
    ),
    h("section.traffic", { "aria-label": "Traffic" }, timeline && renderTraffic(timeline, status)),
    renderRoutes(status, params.q),
  ];
}

function getTimeWindow(params) {
  return Object.hasOwn(TIME_WINDOW_LABELS, params.window) ? params.window : "5m";
}

function formatStatusSummary({
  tier_counts: tierCounts,
  package_version: version,
  uptime_seconds: uptimeSeconds,
}) {
  const tierSummary = `${tierCounts.enabled} of ${formatCount(tierCounts.configured, "tier")} serving`;
  const uptime = formatDuration(Math.round(uptimeSeconds) * 1000);
  return `${tierSummary} · up ${uptime} · anvil ${version}`;
}
