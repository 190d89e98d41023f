// The attempts of one request: a one-line summary for the table, and details for the drawer.

import { h } from "../dom.js";
import {
  formatBytes,
  formatDateTime,
  formatDuration,
  formatInteger,
  formatUsd,
  humanizeCode,
} from "../format.js";
import { renderIcon } from "../icons.js";
import { renderBadge, renderDescriptionList } from "../widgets.js";

const CLIENT_DISCONNECTED = "client_disconnected";
// Each key is also a CSS class.
const PHASE_LABELS = {
  queued: "Queued",
  prefill: "Before the first token",
  generation: "Generating",
};

/** Return a badge for a record's `outcome`, with the HTTP `status` if the request failed. */
export function renderOutcomeBadge({ outcome, status }) {
  if (outcome === "served") return renderBadge("success", "served");
  return outcome === CLIENT_DISCONNECTED
    ? renderBadge("", "client disconnected")
    : renderBadge("error", `${status} ${humanizeCode(outcome)}`);
}

/** Return one line that shows the target of each attempt, and the reason for each failure. */
export function renderEscalationPath({ attempts }) {
  if (!attempts.length) return h("span.muted", "No tier was tried");
  const renderStep = (attempt, index) => [
    index > 0 && renderIcon("arrow"),
    h(
      "span.escalation-step",
      { class: getAttemptVariant(attempt) },
      renderIcon(isAccepted(attempt) ? "check" : "cross"),
      formatTarget(attempt),
      !isAccepted(attempt) && h("em", humanizeCode(getResultCode(attempt))),
    ),
  ];
  return h(".escalation-path", attempts.map(renderStep));
}

/** Return the summary of `record`, each attempt with its timing waterfall, and the ids. */
export function renderRequestDetails(record) {
  const phaseDurations = record.attempts.map(computePhaseDurations);
  const computeStartMs = (attemptIndex) =>
    phaseDurations
      .slice(0, attemptIndex)
      .flatMap(Object.values)
      .reduce((sum, durationMs) => sum + durationMs, 0);
  const totalMs = Math.max(record.latency_ms, computeStartMs(phaseDurations.length), 1);
  const attemptItems = record.attempts.map((attempt, index) =>
    renderAttempt(attempt, renderWaterfall(phaseDurations[index], computeStartMs(index), totalMs)),
  );
  const legendEntries = Object.entries(PHASE_LABELS).map(([phase, label]) =>
    h("span", h("i", { class: phase }), label),
  );
  return [
    h(".flex-row", record.route && h("strong.mono", record.route), renderOutcomeBadge(record)),
    renderDescriptionList({
      Started: formatDateTime(record.started_at),
      Duration: formatDuration(record.latency_ms),
      Client: record.client_id,
      "Work class": record.work_class,
      API: `${record.dialect}, ${record.stream ? "streamed" : "plain"}`,
      "Received / sent": `${formatBytes(record.request_bytes)} / ${formatBytes(record.response_bytes)}`,
    }),
    attemptItems.length
      ? [h("ol.attempt-list", attemptItems), h(".legend", legendEntries)]
      : h("p.muted", "No tier was tried."),
    h(
      ".request-ids",
      renderDescriptionList({
        Id: record.gateway_request_id,
        "Caller's id": record.request_id,
        Session: record.session_id,
      }),
    ),
  ];
}

/** Return the name of the check that `attempt` failed, else its outcome. */
export function getResultCode(attempt) {
  return attempt.failed_check ?? attempt.outcome;
}

function isAccepted(attempt) {
  return attempt.outcome === "served" && !attempt.failed_check;
}

function getAttemptVariant(attempt) {
  if (isAccepted(attempt)) return "success";
  if (attempt.outcome === CLIENT_DISCONNECTED) return "";
  return attempt.failed_check ? "warning" : "error";
}

/** Return "tier/member" if the member has an id of its own, else the tier id, else the alias. */
export function formatTarget({ alias, tier_id: tierId, member_id: memberId }) {
  return memberId && memberId !== tierId ? `${tierId}/${memberId}` : (tierId ?? alias);
}

/** Return the milliseconds that `attempt` spent in each phase of `PHASE_LABELS`. */
function computePhaseDurations(attempt) {
  const upstreamMs = attempt.upstream_duration_ms ?? 0;
  const prefillMs = Math.min(attempt.time_to_first_content_ms ?? upstreamMs, upstreamMs);
  return {
    queued: attempt.admission_wait_ms,
    prefill: prefillMs,
    generation: upstreamMs - prefillMs,
  };
}

function renderWaterfall(durationsByPhase, startMs, totalMs) {
  const renderSegment = (phase, durationMs) =>
    h("i", { class: phase, style: { width: `${(durationMs / totalMs) * 100}%` } });
  return h(
    ".waterfall",
    renderSegment("", startMs),
    Object.entries(durationsByPhase).map(([phase, durationMs]) => renderSegment(phase, durationMs)),
  );
}

function renderAttempt(attempt, waterfall) {
  const variant = getAttemptVariant(attempt);
  const outcomeLabel = attempt.failed_check
    ? `failed the ${attempt.failed_check} check`
    : humanizeCode(attempt.outcome);
  const {
    prompt_tokens: promptTokens,
    cache_read_input_tokens: cachedTokens,
    completion_tokens: completionTokens,
  } = attempt;
  const clampedLimit =
    attempt.output_limit_applied < attempt.output_limit_requested && attempt.output_limit_applied;
  return h(
    "li",
    { class: variant },
    h(
      ".flex-row",
      h("strong.mono", attempt.alias),
      h("span.muted", `on ${formatTarget(attempt)}`),
      renderBadge(variant, outcomeLabel),
    ),
    waterfall,
    renderDescriptionList({
      Verdict: attempt.verdict,
      "Error source": attempt.blame,
      Queued: attempt.admission_wait_ms && formatDuration(attempt.admission_wait_ms),
      "At the engine": attempt.upstream_duration_ms && formatDuration(attempt.upstream_duration_ms),
      "First token":
        attempt.time_to_first_content_ms && formatDuration(attempt.time_to_first_content_ms),
      "Tokens/s": attempt.tokens_per_second && formatInteger(attempt.tokens_per_second),
      "Prompt tokens": promptTokens != null && formatInteger(promptTokens),
      "Cached tokens": cachedTokens && formatInteger(cachedTokens),
      "Output tokens": completionTokens != null && formatInteger(completionTokens),
      Finish: attempt.finish_reason,
      "Output limit":
        clampedLimit &&
        `${formatInteger(attempt.output_limit_requested)} lowered to ${formatInteger(clampedLimit)}`,
      "Left out": attempt.dropped.join(", "),
      Cost: attempt.cost_usd && formatUsd(attempt.cost_usd),
    }),
  );
}
