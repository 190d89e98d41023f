// A chat with any alias or preset, through the same endpoint that harnesses use.

import { Conversation } from "../conversation.js";
import { h, requestRender } from "../dom.js";
import { formatCount, formatDuration } from "../format.js";
import { renderIcon } from "../icons.js";
import { buildHref } from "../router.js";
import {
  renderBadge,
  renderEmptyState,
  renderHeading,
  renderLoadingIndicator,
  renderNotice,
} from "../widgets.js";
import { formatTarget } from "./attempts.js";

const conversation = new Conversation(requestRender);
const formState = { model: null, prompt: "", systemPrompt: "", temperature: "", maxTokens: "" };

export const TITLE = "Playground";

/** Return the paths to poll, by name. */
export const getEndpoints = () => ({ models: "v1/models" });

/** Return the chat and its settings. Select a default model if the selected one is not listed. */
export function renderView({ models }) {
  if (!models) return renderLoadingIndicator();
  const newChatButton = h(
    "button",
    { disabled: !conversation.turns.length, onclick: () => conversation.clearTurns() },
    "New chat",
  );
  const heading = renderHeading("h1", TITLE, "Talk to any alias or preset.", newChatButton);
  if (!models.data.length) {
    return [
      heading,
      renderEmptyState(
        "playground",
        "No model to talk to",
        "No alias or preset is open to this token.",
      ),
    ];
  }
  if (!models.data.some((model) => model.id === formState.model)) {
    formState.model = (models.data.find((model) => model.available) ?? models.data[0]).id;
  }
  return [
    heading,
    h(
      "form.playground",
      { onsubmit: submitPrompt },
      h(".card.chat", renderTranscript(), renderComposer()),
      renderSettings(models.data),
    ),
  ];
}

function submitPrompt(event) {
  event.preventDefault();
  if (conversation.isStreaming || !formState.prompt.trim()) return;
  conversation.sendPrompt(formState.prompt, formState);
  formState.prompt = event.target.elements.prompt.value = "";
}

/** Return a control bound to `formState[name]`, so that its value persists across views. */
function renderFormControl(tag, name, props, ...children) {
  const storeValue = (event) => (formState[name] = event.target.value);
  return h(tag, { ...props, name, oninput: storeValue, value: formState[name] }, children);
}

function renderSettings(models) {
  const renderOption = ({ id, available: isAvailable }) =>
    h("option", { key: id, label: !isAvailable && `${id} (unavailable)` }, id);
  const renderOptionGroup = (label, groupModels) =>
    groupModels.length > 0 && h("optgroup", { label }, groupModels.map(renderOption));
  const numberInputProps = { type: "number", placeholder: "Default" };
  return h(
    ".card.settings",
    h(
      "label",
      "Model",
      renderFormControl("select", "model", {}, [
        renderOptionGroup(
          "Aliases",
          models.filter((model) => !model.preset),
        ),
        renderOptionGroup(
          "Presets",
          models.filter((model) => model.preset),
        ),
      ]),
    ),
    h(
      "label.half-width",
      "Temperature",
      renderFormControl("input", "temperature", {
        ...numberInputProps,
        min: 0,
        max: 2,
        step: "any",
      }),
    ),
    h(
      "label.half-width",
      "Max tokens",
      renderFormControl("input", "maxTokens", { ...numberInputProps, min: 1 }),
    ),
    h(
      "label",
      "System prompt",
      renderFormControl("textarea", "systemPrompt", { rows: 4, placeholder: "None" }),
    ),
  );
}

function renderComposer() {
  const submitOnEnter = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  };
  return h(
    ".composer",
    renderFormControl("textarea", "prompt", {
      rows: 2,
      "aria-label": "Message",
      placeholder: "Message",
      onkeydown: submitOnEnter,
    }),
    conversation.isStreaming
      ? h(
          "button",
          { key: "stop", type: "button", onclick: () => conversation.abortRequest() },
          "Stop",
        )
      : h("button.primary", "Send"),
  );
}

function renderTranscript() {
  const emptyState = h(
    ".empty-state",
    h("span.large-icon", renderIcon("playground")),
    h("h2", "Try a model"),
    h(
      "p.muted",
      "An alias always uses its own tier. A preset may escalate to a later rung, and each reply shows the tier that served it.",
    ),
  );
  return h(
    ".transcript",
    {
      role: "log",
      tabindex: 0,
      "aria-label": "Conversation",
      "aria-busy": String(conversation.isStreaming),
    },
    conversation.turns.length ? h(".turns", conversation.turns.map(renderTurn)) : emptyState,
  );
}

function renderTurn(turn) {
  return [
    h("p.user-message", turn.prompt),
    h(
      ".assistant-message",
      turn.reasoning && h("details", h("summary", "Reasoning"), h("p.muted", turn.reasoning)),
      h(
        ".message-content",
        { class: turn.isStreaming && "streaming" },
        renderMessageText(turn.text),
      ),
      turn.errorMessage && renderNotice("error", turn.errorMessage),
      !turn.isStreaming && renderResponseMetadata(turn),
    ),
  ];
}

/** Return `text` with its fenced and inline code marked up. Each split puts code at odd indexes. */
function renderMessageText(text) {
  const renderInlineSegment = (segment, index) => (index % 2 ? h("code", segment) : segment);
  const renderBlock = (segment, index) =>
    index % 2
      ? h("pre", segment)
      : h(
          "p",
          segment
            .trim()
            .split(/`([^`\n]+)`/)
            .map(renderInlineSegment),
        );
  return text.split(/^```[^\n`]*$\n?/m).map(renderBlock);
}

function renderResponseMetadata(turn) {
  const details = [
    turn.tier_id ? `${turn.model} on ${formatTarget(turn)}` : turn.model,
    turn.workClass && `as ${turn.workClass}`,
    turn.firstTokenMs && `first token ${formatDuration(turn.firstTokenMs)}`,
    turn.completionTokens &&
      turn.durationMs &&
      `${formatCount(turn.completionTokens, "token")} in ${formatDuration(turn.durationMs)}`,
  ];
  return h(
    ".flex-row.response-metadata",
    turn.isAborted && renderBadge("", "stopped"),
    turn.finishReason === "length" && renderBadge("warning", "cut at the token limit"),
    turn.attemptCount > 1 && renderBadge("warning", formatCount(turn.attemptCount, "attempt")),
    h("span.muted", details.filter(Boolean).join(" · ")),
    turn.requestId && h("a", { href: buildHref("requests", { id: turn.requestId }) }, "Details"),
  );
}
