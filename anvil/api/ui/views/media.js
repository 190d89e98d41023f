// Recent media jobs. Their parameters and artifacts are private to their owners, and are not shown.

import { h } from "../dom.js";
import {
  formatBytes,
  formatCount,
  formatDateTime,
  formatDuration,
  MISSING_VALUE,
} from "../format.js";
import {
  renderBadge,
  renderEmptyState,
  renderHeading,
  renderLoadingIndicator,
  renderTable,
} from "../widgets.js";

const VARIANT_BY_TERMINAL_STATE = { completed: "success", failed: "error", canceled: "" };
const JOB_COLUMNS = {
  Created: "",
  Workflow: "",
  Owner: "",
  Service: "",
  State: "wide",
  Output: "numeric",
  "Ran for": "numeric",
};

export const TITLE = "Media";

/** Return the paths to poll, by name. */
export const getEndpoints = () => ({ jobs: "v1/media/jobs" });

/** Return the table of jobs. `jobs` is undefined while loading, and null after a 404. */
export function renderView({ jobs }) {
  const heading = renderHeading("h1", TITLE, "The latest jobs, asked for over MCP or A2A.");
  if (jobs === undefined) return [heading, renderLoadingIndicator()];
  if (jobs?.data.length)
    return [heading, renderTable("Jobs", JOB_COLUMNS, jobs.data.map(buildJobRow))];
  const description = [
    "Name a ComfyUI workflow under ",
    h("code", "[media]"),
    ", and agents can run it through this MCP server:",
  ];
  const mcpUrl = new URL("mcp", location.href).href;
  return [heading, renderEmptyState("media", "No media jobs yet", description, mcpUrl)];
}

function buildJobRow(job) {
  const hasDuration = job.state in VARIANT_BY_TERMINAL_STATE && job.started_at;
  return {
    key: job.job_id,
    cells: [
      h("span", { title: job.job_id }, formatDateTime(job.created_at)),
      [h("span.mono", job.workflow_id), " ", h("span.muted", job.version)],
      job.owner,
      [job.service, " ", h("span.muted", `on ${job.resource_owner}`)],
      [
        renderBadge(VARIANT_BY_TERMINAL_STATE[job.state] ?? "info", job.state),
        job.error && h("p.status-message.error", job.error.message),
      ],
      job.artifact_count
        ? `${formatCount(job.artifact_count, "file")}, ${formatBytes(job.artifact_bytes)}`
        : MISSING_VALUE,
      formatDuration(hasDuration ? Date.parse(job.updated_at) - Date.parse(job.started_at) : null),
    ],
  };
}
