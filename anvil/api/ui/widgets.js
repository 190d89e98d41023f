// Components that several views share. A `variant` is the CSS class that sets a status colour:
// "success", "warning", "error", "info", or "" for neutral.

import { h } from "./dom.js";
import { renderIcon } from "./icons.js";
import { updateParams } from "./router.js";

const MAX_SLOT_SEGMENTS = 16;
const VARIANT_BY_STATE = { up: "success", degraded: "warning", drained: "warning", down: "error" };

/** Return the variant for the `state` of a tier or a member. */
export const getStateVariant = (state) => VARIANT_BY_STATE[state];

/** Return an inline label in the colour of `variant`. */
export const renderBadge = (variant, ...content) => h("span.badge", { class: variant }, content);

/** Return a full-width message with an alert icon, in the colour of `variant`. */
export const renderNotice = (variant, ...content) =>
  h(".notice", { class: variant }, renderIcon("alert"), h("p", content));

/** Return the placeholder that is shown until a view's data arrives. */
export const renderLoadingIndicator = () => h("p.loading", { role: "status" }, "Loading…");

/** Return a heading with a subtitle, and `controls` beside it. `tag` is "h1" or "h2". */
export function renderHeading(tag, title, subtitle, ...controls) {
  const titleBlock = h("div", h(tag, title), h("p.muted", subtitle));
  return h(".heading", titleBlock, h(".controls", controls));
}

/** Return a card for a view with nothing to list. `codeExample` is optional. */
export function renderEmptyState(iconName, title, description, codeExample) {
  return h(
    ".card.empty-state",
    h("span.large-icon", renderIcon(iconName)),
    h("h2", title),
    h("p.muted", description),
    codeExample && h("pre", codeExample),
  );
}

/**
 * Return a table. `columns` maps each column title to its CSS classes. Each of `rows` has `cells`
 * and the props of its `tr`. A narrow screen shows each row as a card, labelled with the titles.
 */
export function renderTable(label, columns, rows) {
  const columnEntries = Object.entries(columns);
  const renderCell = (content, index) => {
    const [title, className] = columnEntries[index];
    return h("td", { "data-label": title, class: className }, h("div", content));
  };
  return h(
    ".card.scrollable",
    h(
      "table.data-table",
      { "aria-label": label },
      h(
        "thead",
        h(
          "tr",
          columnEntries.map(([title, className]) => h("th", { class: className }, title)),
        ),
      ),
      h(
        "tbody",
        rows.map(({ cells, ...props }) => h("tr", props, cells.map(renderCell))),
      ),
    ),
  );
}

/** Return a description list of `valuesByLabel`, omitting the entries whose value is falsy. */
export function renderDescriptionList(valuesByLabel) {
  const entries = Object.entries(valuesByLabel).filter(([, value]) => value);
  return h(
    "dl.description-list",
    entries.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );
}

/** Return a group of buttons. Each sets the route parameter `paramName` to a key of `options`. */
export function renderSegmentedControl(label, paramName, options, selectedValue) {
  const renderButton = ([value, text]) =>
    h(
      "button",
      {
        "aria-pressed": String(value === selectedValue),
        onclick: () => updateParams({ [paramName]: value }),
      },
      text,
    );
  return h(
    ".segmented-control",
    { role: "group", "aria-label": label },
    Object.entries(options).map(renderButton),
  );
}

/** Return a search input that shows `query` and writes to the route parameter `q`. */
export function renderSearchInput(label, query) {
  return h("input.search-input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    value: query,
    oninput: (event) => updateParams({ q: event.target.value }),
  });
}

/** Return true if `query` is blank, or is a case-insensitive substring of one of `texts`. */
export function matchesQuery(query, texts) {
  const normalizedQuery = query?.trim().toLowerCase();
  return !normalizedQuery || texts.some((text) => text?.toLowerCase().includes(normalizedQuery));
}

/** Return a horizontal bar that is filled to `ratio`, clamped to 1. */
export function renderMeter(ratio, variant = "info") {
  const width = `${Math.min(ratio, 1) * 100}%`;
  return h("span.meter", { class: variant }, h("i", { style: { width } }));
}

/** Return a gauge of `usedCount` out of `limit` slots, or only the count if `limit` is null. */
export function renderSlotGauge(usedCount, limit) {
  if (limit == null) return h("span.utilization", `${usedCount} active`);
  const variant = usedCount >= limit ? "warning" : "info";
  const renderSlot = (_, index) => h("i", { class: index < usedCount && "used" });
  const gauge =
    limit > MAX_SLOT_SEGMENTS
      ? renderMeter(usedCount / limit, variant)
      : h("span.slots", { class: variant }, Array.from({ length: limit }, renderSlot));
  return h(
    "span.utilization",
    { title: `${usedCount} of ${limit} slots in use` },
    gauge,
    `${usedCount}/${limit}`,
  );
}

/**
 * Return a modal side panel. Render it while the route has the parameter `paramName`, which
 * closing the panel removes.
 */
export function renderDrawer(paramName, title, ...content) {
  const closeDialog = (event) => event.target.closest("dialog").close();
  return h(
    "dialog.drawer",
    {
      "aria-label": title,
      afterMount: (dialog) => dialog.showModal(),
      onclose: () => updateParams({ [paramName]: null }),
      onclick: (event) => event.target === event.currentTarget && closeDialog(event),
    },
    h(
      "div",
      h(
        "header",
        h("h2", title),
        h(
          "button.borderless",
          { "aria-label": "Close", onclick: closeDialog },
          renderIcon("cross"),
        ),
      ),
      content,
    ),
  );
}
