// The overview's routes section: each tier with its aliases and its members.

import { h } from "../dom.js";
import { formatContextSize, formatDuration, formatUsd, humanizeCode } from "../format.js";
import { renderIcon } from "../icons.js";
import { buildHref } from "../router.js";
import {
  getStateVariant,
  matchesQuery,
  renderBadge,
  renderEmptyState,
  renderHeading,
  renderMeter,
  renderNotice,
  renderSearchInput,
  renderSlotGauge,
} from "../widgets.js";

const STATE_SORT_ORDER = ["down", "degraded", "drained", "up"];
const VALKEY_OUTAGE_MESSAGE = " Work that has a shared limit is refused until it is back.";

/** Return the section for the tiers that match `query`, with the least healthy first. */
export function renderRoutes({ tiers, cluster }, query) {
  const matchingTiers = tiers
    .filter((tier) => matchesQuery(query, [tier.id, tier.model, tier.state, ...tier.aliases]))
    .sort((a, b) => STATE_SORT_ORDER.indexOf(a.state) - STATE_SORT_ORDER.indexOf(b.state));
  return h(
    "section",
    { "aria-label": "Routes" },
    renderHeading("h2", "Routes", null, renderSearchInput("Filter routes", query)),
    cluster?.reachable === false &&
      renderNotice("error", h("strong", "Valkey cannot be reached."), VALKEY_OUTAGE_MESSAGE),
    matchingTiers.length ? renderRouteList(matchingTiers) : renderRoutesEmptyState(tiers),
  );
}

function renderRoutesEmptyState(tiers) {
  return tiers.length
    ? renderEmptyState(
        "overview",
        "No route matches",
        "The filter searches aliases, tiers, models and states.",
      )
    : renderEmptyState(
        "overview",
        "No tiers yet",
        "Find the engines on this machine:",
        "anvil init",
      );
}

function renderRouteList(tiers) {
  const headerRow = h(
    ".route.column-headers",
    ["Aliases", "", "Tier", "", "Members"].map((text) => h("span", text)),
  );
  return h(".card", headerRow, tiers.map(renderRoute));
}

function renderRoute(tier) {
  const renderAliasLink = (alias) =>
    h("a.alias", { href: buildHref("requests", { q: alias }) }, alias);
  return h(
    "article.route",
    { key: tier.id, "aria-label": `Tier ${tier.id}` },
    h(
      ".aliases",
      tier.aliases.length ? tier.aliases.map(renderAliasLink) : h("span.muted", "No alias"),
    ),
    renderIcon("arrow"),
    renderTierSummary(tier),
    renderIcon("arrow"),
    h("ul.members", tier.members.map(renderMember)),
  );
}

function renderTierSummary(tier) {
  const contextLabel = tier.context_limit && `${formatContextSize(tier.context_limit)} context`;
  return h(
    ".tier",
    h(
      ".flex-row",
      h("h3", tier.id),
      renderBadge(getStateVariant(tier.state), tier.state),
      tier.privacy === "cloud" && renderBadge("info", "cloud"),
      tier.role !== "llm" && renderBadge("", tier.role),
      tier.queued_requests > 0 && renderBadge("warning", `${tier.queued_requests} queued`),
    ),
    h("p.muted", [tier.model, contextLabel].filter(Boolean).join(" · ")),
    tier.drain_reason && h("p.status-message.warning", `Drained: ${tier.drain_reason}`),
    tier.replicated && tier.max_concurrency && renderTierLimit(tier),
    tier.budget && renderBudget(tier.budget),
  );
}

/** Return the tier's gauge, or false if its limit is redundant: not below its members' total. */
function renderTierLimit(tier) {
  const totalMemberLimit = tier.members.reduce(
    (sum, member) => sum + (member.max_concurrency ?? Infinity),
    0,
  );
  return tier.max_concurrency < totalMemberLimit && renderConcurrency(tier);
}

function renderBudget({ spent_usd: spentUsd, max_usd_per_day: limitUsd }) {
  const meter = renderMeter(
    limitUsd ? spentUsd / limitUsd : 1,
    spentUsd < limitUsd ? "info" : "error",
  );
  return h("span.utilization", meter, `${formatUsd(spentUsd)} of ${formatUsd(limitUsd)} today`);
}

function renderConcurrency(tierOrMember) {
  const activeCount = tierOrMember.active_requests + tierOrMember.active_elsewhere;
  return renderSlotGauge(activeCount, tierOrMember.max_concurrency);
}

function renderMember(member) {
  const variant = getStateVariant(member.state);
  const probeLabel =
    member.ready && member.latency_ms != null && `probe ${formatDuration(member.latency_ms)}`;
  return h(
    "li",
    { key: member.id },
    h(
      ".flex-row",
      h("span.status-dot", { class: variant, role: "img", "aria-label": member.state }),
      h("span.member-name", member.id),
      h("span.muted.probe-latency", probeLabel),
      renderConcurrency(member),
    ),
    member.drain_reason && h("p.status-message.warning", `Drained: ${member.drain_reason}`),
    !member.ready && h("p.status-message.error", member.message || humanizeCode(member.reason)),
  );
}
