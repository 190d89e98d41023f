// Queries anvil's /v1/route for each turn. On `defer` or any error, OpenClaw's model is unchanged.

const ROUTE_TIMEOUT_MS = 2000;

// The hook receives neither the tool definitions nor the image data, but the selected rung must
// support both, so the request contains placeholders.
const PLACEHOLDER_TOOL = {
  type: "function",
  function: { name: "read", parameters: { type: "object" } },
};
const PLACEHOLDER_IMAGE = { type: "image_url", image_url: { url: "data:image/png;base64," } };

/**
 * Return true if the attempt uses the default model in `config`, or no default is configured.
 *
 * The hook runs for every attempt, and only this one may be overridden. Overriding a fallback would
 * send it to the gateway that has just failed, and a user's session model takes precedence.
 */
function isDefaultModelAttempt(config, { modelProviderId, modelId }) {
  const { model, models } = config.agents?.defaults ?? {};
  const primaryModel = model?.primary ?? model;
  const qualifiedId = `${modelProviderId}/${modelId}`;
  const modelNames = [qualifiedId, modelId, models?.[qualifiedId]?.alias].map((name) =>
    name?.toLowerCase(),
  );
  return (
    typeof primaryModel !== "string" ||
    modelNames.includes(primaryModel.split("@")[0].toLowerCase())
  );
}

/** Return the /v1/route decision for a turn. Throw on a network error, timeout or error status. */
async function fetchRouteDecision(provider, { prompt, attachments = [] }) {
  const images = attachments.filter(({ kind }) => kind === "image").map(() => PLACEHOLDER_IMAGE);
  const apiKey = typeof provider.apiKey === "string" ? provider.apiKey : process.env.ANVIL_KEY;
  const response = await fetch(`${provider.baseUrl.replace(/\/+$/, "")}/route`, {
    method: "POST",
    headers: { "content-type": "application/json", authorization: `Bearer ${apiKey}` },
    body: JSON.stringify({
      model: "anvil/auto",
      messages: [{ role: "user", content: [{ type: "text", text: prompt }, ...images] }],
      tools: [PLACEHOLDER_TOOL],
    }),
    redirect: "error",
    signal: AbortSignal.timeout(ROUTE_TIMEOUT_MS),
  });
  if (!response.ok) throw new Error(`/v1/route returned HTTP ${response.status}`);
  return response.json();
}

export default {
  id: "anvil-router",
  name: "anvil router",
  /** Register the hook, which returns a provider and model override, or undefined for none. */
  register(api) {
    api.on("before_model_resolve", async (turn, attempt) => {
      try {
        if (attempt.modelProviderId === "anvil") return;
        if (!isDefaultModelAttempt(api.config, attempt)) return;
        const provider = api.config.models.providers.anvil;
        const { tier, work_class: workClass } = await fetchRouteDecision(provider, turn);
        if (tier !== "local" && tier !== "cloud") return;
        const isPresetListed = provider.models.some(({ id }) => id === workClass);
        return { providerOverride: "anvil", modelOverride: isPresetListed ? workClass : "auto" };
      } catch (error) {
        api.logger.warn(`anvil routing failed, so the model is unchanged: ${error.message}`);
      }
    });
  },
};
