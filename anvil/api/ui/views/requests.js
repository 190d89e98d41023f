// The most recently finished requests, with filters and a details drawer.

import { h } from "../dom.js";
import {
  formatCompact,
  formatDuration,
  formatInteger,
  formatTime,
  MISSING_VALUE,
} from "../format.js";
import { buildHref, buildHrefWithParams } from "../router.js";
import {
  matchesQuery,
  renderDrawer,
  renderEmptyState,
  renderHeading,
  renderLoadingIndicator,
  renderSearchInput,
  renderSegmentedControl,
  renderTable,
} from "../widgets.js";
import {
  getResultCode,
  renderEscalationPath,
  renderOutcomeBadge,
  renderRequestDetails,
} from "./attempts.js";

const MAX_SEARCHED_RECORDS = 500;
const MAX_VISIBLE_RECORDS = 100;
const FILTER_PREDICATES = {
  all: () => true,
  escalated: (record) => record.attempts.length > 1,
  failed: (record) => record.outcome !== "served",
};
const FILTER_LABELS = { all: "All", escalated: "Escalated", failed: "Not served" };
const REQUEST_COLUMNS = {
  Started: "",
  Model: "",
  Client: "hidden-on-mobile",
  Attempts: "wide",
  Result: "",
  "First token": "numeric hidden-on-mobile",
  "Tokens/s": "numeric hidden-on-mobile",
  "In / out": "numeric hidden-on-mobile",
  Duration: "numeric",
};

export const TITLE = "Requests";

/** Return the paths to poll, by name. A search or a filter fetches more records than are shown. */
export function getEndpoints(params) {
  const isFiltered = params.q || getFilterName(params) !== "all";
  return {
    decisions: `v1/decisions?limit=${isFiltered ? MAX_SEARCHED_RECORDS : MAX_VISIBLE_RECORDS}`,
    ...(params.id && { selectedRequest: `v1/requests/${encodeURIComponent(params.id)}` }),
  };
}

/** Return the requests that match `params.q` and `params.show`, and a drawer for `params.id`. */
export function renderView({ decisions, selectedRequest }, params) {
  return [
    renderHeading(
      "h1",
      TITLE,
      "Which tier served each request, and why. Prompts and replies are not recorded here.",
      renderSearchInput("Model, client, tier or id", params.q),
      renderSegmentedControl("Show", "show", FILTER_LABELS, getFilterName(params)),
    ),
    h("div", decisions ? renderRequestList(decisions.records, params) : renderLoadingIndicator()),
    params.id && renderDrawer("id", "Request", renderSelectedRequest(selectedRequest)),
  ];
}

function getFilterName(params) {
  return Object.hasOwn(FILTER_PREDICATES, params.show) ? params.show : "all";
}

function renderSelectedRequest(selectedRequest) {
  if (selectedRequest === undefined) return renderLoadingIndicator();
  if (selectedRequest) return renderRequestDetails(selectedRequest.record);
  return h("p.muted", "No request with that id has ended here, or its record is no longer kept.");
}

function renderRequestList(records, params) {
  const matchingRecords = records
    .filter(FILTER_PREDICATES[getFilterName(params)])
    .filter((record) => matchesQuery(params.q, getSearchableValues(record)));
  if (matchingRecords.length) {
    const visibleRecords = matchingRecords.slice(-MAX_VISIBLE_RECORDS).reverse();
    const footnote = `${formatInteger(visibleRecords.length)} of the last ${formatInteger(records.length)}, in the order that they ended.`;
    return [
      renderTable(TITLE, REQUEST_COLUMNS, visibleRecords.map(buildRequestRow)),
      h("p.muted.footnote", footnote),
    ];
  }
  if (params.q) {
    const lookupLink = h(
      "a",
      { href: buildHrefWithParams({ id: params.q.trim() }) },
      "Look it up as a request id",
    );
    return renderEmptyState("requests", "No recent request matches", [
      lookupLink,
      " to search further back.",
    ]);
  }
  if (records.length) {
    const description = `This filter matches none of the last ${formatInteger(records.length)}.`;
    return renderEmptyState("check", "No matching requests", description);
  }
  const playgroundLink = h("a", { href: buildHref("playground") }, "playground");
  const description = [
    "Send one from the ",
    playgroundLink,
    ", or start a harness on this gateway:",
  ];
  return renderEmptyState("requests", "No requests yet", description, "anvil launch claude");
}

function getSearchableValues(record) {
  return [
    ...[record.route, record.client_id, record.outcome, record.work_class],
    ...[record.gateway_request_id, record.request_id, record.session_id],
    ...record.attempts.flatMap((attempt) => [
      attempt.alias,
      attempt.tier_id,
      attempt.member_id,
      getResultCode(attempt),
    ]),
  ];
}

function buildRequestRow(record) {
  const lastAttempt = record.attempts.at(-1);
  const { prompt_tokens: promptTokens, completion_tokens: completionTokens } = lastAttempt ?? {};
  return {
    key: record.gateway_request_id,
    class: "clickable-row",
    cells: [
      h(
        "a.stretched-link",
        { href: buildHrefWithParams({ id: record.gateway_request_id }) },
        formatTime(record.started_at),
      ),
      record.route ? h("span.mono", record.route) : MISSING_VALUE,
      record.client_id,
      renderEscalationPath(record),
      renderOutcomeBadge(record),
      formatDuration(record.stream ? lastAttempt?.time_to_first_content_ms : null),
      formatInteger(lastAttempt?.tokens_per_second),
      promptTokens == null
        ? MISSING_VALUE
        : `${formatCompact(promptTokens)} / ${formatCompact(completionTokens)}`,
      formatDuration(record.latency_ms),
    ],
  };
}
