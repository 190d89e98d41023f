// The state of the multiplexer's recipes, and the model that each tier's engine serves.

import { h } from "../dom.js";
import { formatBytes, formatContextSize, formatDuration, MISSING_VALUE } from "../format.js";
import {
  getStateVariant,
  renderBadge,
  renderEmptyState,
  renderHeading,
  renderLoadingIndicator,
  renderNotice,
  renderTable,
} from "../widgets.js";

// The badge's variant and label.
const BADGE_BY_RECIPE_STATE = {
  ready: ["success", "loaded"],
  starting: ["info", "loading"],
  stopping: ["warning", "unloading"],
  unloaded: ["", "unloaded"],
  unreachable: ["error", "unknown"],
};
const RECIPE_COLUMNS = {
  Recipe: "",
  State: "",
  GPU: "",
  Memory: "numeric",
  "In flight": "numeric",
  Waiting: "numeric",
  Loads: "numeric",
  "Load time": "numeric",
};
const TIER_COLUMNS = {
  Model: "wide",
  Tier: "",
  State: "",
  Engine: "",
  Context: "numeric",
  Fingerprint: "",
};
const EXAMPLE_CONFIG = `[[serves.recipes]]
id = "coder"
command = ["llama-server", "-m", "coder.gguf", "--port", "{port}"]`;

export const TITLE = "Models";

/** Return the paths to poll, by name. */
export const getEndpoints = () => ({ status: "v1/router/status", serves: "v1/serves" });

/** Return the table of recipes and the table of tiers. */
export function renderView({ status, serves }) {
  if (!status) return renderLoadingIndicator();
  const recipes = serves?.data ?? [];
  return [
    renderHeading("h1", TITLE, "What the engines serve now."),
    recipes.some((recipe) => recipe.state === "unreachable") &&
      renderNotice(
        "error",
        h("strong", "The multiplexer cannot be reached."),
        " Its recipes cannot load until it runs.",
      ),
    recipes.length > 0 && [
      renderHeading("h2", "Loaded on demand"),
      renderTable("Recipes", RECIPE_COLUMNS, recipes.map(buildRecipeRow)),
      renderHeading("h2", "Models by tier"),
    ],
    status.tiers.length > 0 && renderTable("Tiers", TIER_COLUMNS, status.tiers.map(buildTierRow)),
    !recipes.length &&
      renderEmptyState(
        "models",
        "Nothing loads on demand",
        "Given recipes, anvil starts a model when a request needs it, and swaps those that share a GPU.",
        EXAMPLE_CONFIG,
      ),
  ];
}

function buildRecipeRow(recipe) {
  const hasFailed = recipe.failed && recipe.state === "unloaded";
  return {
    key: recipe.id,
    cells: [
      h("strong", recipe.id),
      hasFailed
        ? h(
            ".flex-row",
            renderBadge("error", "failed"),
            h("code", `anvil models logs ${recipe.id}`),
          )
        : renderBadge(...BADGE_BY_RECIPE_STATE[recipe.state]),
      recipe.gpus.join(", ") || MISSING_VALUE,
      formatBytes(recipe.vram_mib && recipe.vram_mib * 2 ** 20),
      recipe.in_flight,
      recipe.waiting,
      recipe.loads,
      formatDuration(recipe.load_s && recipe.load_s * 1000),
    ],
  };
}

function buildTierRow(tier) {
  const tags = [tier.quantization, ...(tier.modalities ?? [])].filter(
    (tag) => tag && tag !== "text",
  );
  const shortDigest = tier.fingerprint.split(":").at(-1).slice(0, 12);
  return {
    key: tier.id,
    cells: [
      h(
        ".flex-row",
        h("strong", tier.model ?? MISSING_VALUE),
        tags.map((tag) => renderBadge("", tag)),
      ),
      tier.id,
      renderBadge(getStateVariant(tier.state), tier.state),
      [tier.engine, tier.engine_version].filter(Boolean).join(" ") || MISSING_VALUE,
      formatContextSize(tier.context_limit),
      [
        h("span.mono", { title: tier.fingerprint }, shortDigest),
        " ",
        h("span.muted", tier.fingerprint_source),
      ],
    ],
  };
}
