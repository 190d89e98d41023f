// The active quality profile as a heat map. A cell's colour shows the verdict, and its fill pattern
// shows the verdict's source.

import { h } from "../dom.js";
import { formatCount, formatDateTime, formatInteger, formatPercent } from "../format.js";
import { renderIcon } from "../icons.js";
import { buildHrefWithParams } from "../router.js";
import {
  renderBadge,
  renderDescriptionList,
  renderDrawer,
  renderEmptyState,
  renderHeading,
  renderLoadingIndicator,
  renderNotice,
  renderTable,
} from "../widgets.js";

const STYLE_BY_VERDICT = {
  allow: { variant: "success", label: "Allow" },
  "allow-with-verify": { variant: "warning", label: "Verify" },
  deny: { variant: "error", label: "Deny" },
};
const DESCRIPTION_BY_SOURCE = {
  measured: "Measured on the model that is served now.",
  seeded: "A default for this position in the ladder. Nothing was measured.",
  stale: "Measured on another model or other settings. Measure it again.",
  operator: "Set in the config, whatever was measured.",
};
const EXAMPLE_CONFIG = '[quality]\nladder = ["llm.fast", "llm.heavy"]';

export const TITLE = "Quality";

/** Return the paths to poll, by name. */
export const getEndpoints = () => ({ profile: "v1/quality/profile" });

/**
 * Return the heat map, the table of presets, and a drawer for the cell in `params.cell`.
 * `profile` is undefined while loading, and null if the quality router is not configured.
 */
export function renderView({ profile }, params) {
  const heading = renderHeading(
    "h1",
    TITLE,
    "The verdict of each rung for each work class, and its source.",
  );
  if (profile === undefined) return [heading, renderLoadingIndicator()];
  if (profile === null) {
    const description =
      "With a ladder, a preset such as anvil/review tries the cheapest allowed model first and escalates when a reply fails its checks.";
    return [heading, renderEmptyState("quality", "Presets are off", description, EXAMPLE_CONFIG)];
  }
  const cells = profile.rungs.flatMap((rung) =>
    profile.work_classes.map((workClass) => buildCell(profile, rung, workClass)),
  );
  const selectedCell = cells.find((cell) => cell.id === params.cell);
  return [
    heading,
    h("div", cells.filter((cell) => cell.live?.drift).map(renderDriftNotice)),
    h(".card", h(".scrollable", renderHeatmap(profile)), renderSourceLegend()),
    !cells.some((cell) => cell.measurement) &&
      h(
        "p.muted.footnote",
        "Nothing is measured yet. Run ",
        h("code", "anvil eval"),
        ", then ",
        h("code", "anvil promote"),
        ".",
      ),
    renderHeading("h2", "Presets", [
      "Privacy, price, context or health may rule out a rung too; ",
      h("code", "anvil route"),
      " says why.",
    ]),
    renderTable(
      "Presets",
      { Preset: "", "Work class": "", Ladder: "wide" },
      profile.presets.map((preset) => buildPresetRow(profile, preset)),
    ),
    selectedCell &&
      renderDrawer(
        "cell",
        `${selectedCell.alias} for ${selectedCell.workClass}`,
        renderCellDetails(selectedCell),
      ),
  ];
}

function buildCell(profile, rung, workClass) {
  const verdictEntry = rung.verdicts[workClass];
  return {
    ...verdictEntry,
    ...STYLE_BY_VERDICT[verdictEntry.verdict],
    id: `${rung.alias}:${workClass}`,
    alias: rung.alias,
    workClass,
    isUnmeteredCloud: rung.tier === "cloud" && !profile.metered.includes(workClass),
  };
}

function renderDriftNotice({ id, alias, workClass, live: liveStats }) {
  const link = h(
    "a",
    { href: buildHrefWithParams({ cell: id }) },
    `${alias} is drifting on ${workClass}.`,
  );
  return renderNotice(
    "warning",
    h("strong", link),
    ` Only ${formatPercent(liveStats.recent_rate)} of its latest replies passed their checks.`,
  );
}

function renderHeatmap(profile) {
  const renderRow = (rung) =>
    h(
      "tr",
      h(
        "th",
        { scope: "row" },
        h("span.mono", rung.alias),
        h("small", `${rung.provider} · ${rung.tier}`),
      ),
      profile.work_classes.map((workClass) =>
        h(
          "td",
          { "data-label": workClass },
          renderHeatmapCell(buildCell(profile, rung, workClass)),
        ),
      ),
    );
  return h(
    "table.heatmap",
    { "aria-label": "Profile" },
    h(
      "thead",
      h(
        "tr",
        h("th", "Rung"),
        profile.work_classes.map((workClass) => h("th", workClass)),
      ),
    ),
    h("tbody", profile.rungs.map(renderRow)),
  );
}

function renderHeatmapCell({
  id,
  variant,
  label,
  source,
  score,
  live: liveStats,
  isUnmeteredCloud,
}) {
  return h(
    "a.heatmap-cell",
    {
      href: buildHrefWithParams({ cell: id }),
      class: `${isUnmeteredCloud ? "" : variant} ${source}`,
    },
    h(".flex-row", h("strong", label), score != null && h("b", formatPercent(score))),
    h("small", isUnmeteredCloud ? `${source} · not metered` : source),
    liveStats &&
      h(
        "small.live-rate",
        liveStats.drift && renderIcon("alert"),
        liveStats.drift
          ? `drift: ${formatPercent(liveStats.recent_rate)} pass`
          : `${formatPercent(liveStats.rate)} pass live`,
      ),
  );
}

function renderSourceLegend() {
  const renderEntry = ([source, description]) =>
    h(
      "div",
      h("dt", h("span.heatmap-cell", { class: source }), source),
      h("dd.muted", description),
    );
  return h("dl.source-legend", Object.entries(DESCRIPTION_BY_SOURCE).map(renderEntry));
}

function buildPresetRow(profile, { name, work_class: workClass, ladder }) {
  const renderStep = (alias, index) => {
    const cell = buildCell(
      profile,
      profile.rungs.find((rung) => rung.alias === alias),
      workClass,
    );
    const label = cell.isUnmeteredCloud ? "not metered" : cell.label.toLowerCase();
    const className = cell.isUnmeteredCloud || cell.verdict === "deny" ? "skipped" : cell.variant;
    return [
      index > 0 && renderIcon("arrow"),
      h("span.escalation-step", { class: className }, alias, h("em", label)),
    ];
  };
  return {
    cells: [
      h("span.mono", `anvil/${name}`),
      workClass,
      h(".escalation-path", ladder.map(renderStep)),
    ],
  };
}

function renderCellDetails({
  variant,
  verdict,
  source,
  isUnmeteredCloud,
  measurement,
  live: liveStats,
}) {
  return [
    h(".flex-row", renderBadge(variant, verdict), renderBadge("", source)),
    h(
      "p",
      DESCRIPTION_BY_SOURCE[source],
      isUnmeteredCloud &&
        " This class is not in quality.metered, so it never reaches a cloud tier.",
    ),
    measurement && [h("h3", "Measurement"), renderMeasurement(measurement)],
    h("h3", "Live traffic"),
    liveStats
      ? renderLiveStats(liveStats)
      : h("p.muted", "No reply has been checked since the gateway started."),
  ];
}

function renderMeasurement(measurement) {
  return renderDescriptionList({
    Score: formatPercent(measurement.score),
    Interval: measurement.interval?.map(formatPercent).join(" to "),
    Samples: formatInteger(measurement.samples),
    "Well-formed": measurement.validity != null && formatPercent(measurement.validity),
    "Measured verdict": measurement.verdict,
    Measured: formatDateTime(measurement.measured_at),
    Run: measurement.evidence,
  });
}

function renderLiveStats({
  checked: checkedCount,
  passed: passedCount,
  rate: passRate,
  recent_rate: recentPassRate,
  drift: isDrifting,
  failures: failureCounts,
}) {
  const failureEntries = Object.entries(failureCounts).map(([checkName, count]) => [
    `Failed: ${checkName}`,
    formatCount(count, "time"),
  ]);
  return renderDescriptionList({
    Passed: `${formatInteger(passedCount)} of ${formatInteger(checkedCount)} (${formatPercent(passRate)})`,
    "Recent pass rate": [
      formatPercent(recentPassRate),
      " ",
      isDrifting && renderBadge("warning", "drift"),
    ],
    ...Object.fromEntries(failureEntries),
  });
}
