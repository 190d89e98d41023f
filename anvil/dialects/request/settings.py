"""The fields of an engine request that the gateway sets: model, stream, limits and thinking."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from anvil.dialects.codec import ANY_DECODER, NULL, JsonFields, decode_client_json
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.request.conversation import Conversation, ToolDefinition

OUTPUT_LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens")
TEMPLATE_OPTIONS_FIELD = "chat_template_kwargs"
_RESERVED_FIELDS = {"model", "stream", "stream_options", *OUTPUT_LIMIT_FIELDS}
_REASONING_OPTIONS = {"reasoning", "reasoning_effort"}
OPENAI_MODEL_PATTERN = re.compile(r"gpt-(?!oss)|chatgpt-|o\d")
# Few models support these effort levels.
_EFFORT_FALLBACKS = frozendict(minimal="low", xhigh="high", max="high")


def apply_extra_body(fields: JsonFields, target: EngineTarget) -> None:
    """Apply the tier's `extra_body_defaults` and `extra_body` to `fields`, then set `model`."""
    if target.extra_body_defaults:
        has_limit = any(name in fields for name in OUTPUT_LIMIT_FIELDS)
        for name, value in target.extra_body_defaults.items():
            if not (has_limit and name in OUTPUT_LIMIT_FIELDS):
                fields.setdefault(name, value)
    if target.extra_body:
        fields.update(target.extra_body)
    joined_names = "".join(fields)
    if joined_names != joined_names.casefold():  # Ollama reads "MODEL" as "model".
        for name in fields.keys() - _RESERVED_FIELDS:
            if name.casefold() in _RESERVED_FIELDS:
                del fields[name]
    fields["model"] = target.model


def apply_stream_options(fields: JsonFields, target: EngineTarget, stream: bool) -> None:
    if stream or "stream" in fields:
        fields["stream"] = stream
    if not stream:
        fields.pop("stream_options", None)
    elif target.dialect == "openai":
        options = coerce_to_dict(fields.get("stream_options"))
        fields["stream_options"] = options | {"include_usage": True}


def get_limit_field(target: EngineTarget) -> str:
    """Return the name of the output limit field for `target`.

    OpenAI's models reject `max_tokens`, and many other engines ignore `max_completion_tokens`.
    """
    if target.local or target.dialect != "openai":
        return "max_tokens"
    new_field = "max_completion_tokens"
    if new_field in target.extra_body_defaults or OPENAI_MODEL_PATTERN.match(target.model):
        return new_field
    return "max_tokens"


def apply_output_limit(fields: JsonFields, target: EngineTarget) -> None:
    """Cap every output limit field at `target.output_limit`, and add the one the engine reads.

    A cloud API gets only that field, since some reject a request with two.
    """
    max_limit, limit_field = target.output_limit, target.capabilities.output_limit_field
    if max_limit is None:
        if limit_field == "max_tokens" and "max_completion_tokens" in fields:
            fields.setdefault("max_tokens", fields["max_completion_tokens"])
        return
    requested_limits = []
    for name in OUTPUT_LIMIT_FIELDS:
        if name in fields:
            value = decode_if_raw(fields[name] if target.local else fields.pop(name))
            if type(value) is not int or not 0 <= value <= max_limit:
                value = max_limit
            requested_limits.append(value or 1)  # Some engines treat 0 as unlimited.
            if target.local:
                fields[name] = requested_limits[-1]
    if not (requested_limits and target.local and limit_field == "either") or "n_predict" in fields:
        fields.setdefault(get_limit_field(target), min(requested_limits, default=max_limit))


def select_sampling_fields(
    conversation: Conversation,
    target: EngineTarget,
    supported_fields: set[str],
    dropped_features: list[str],
) -> JsonFields:
    """Return the sampling fields to send, and add the others to `dropped_features`.

    Local engines ignore options that they lack. Cloud APIs reject all but `supported_fields`.
    """
    requested = {name: value for name, value in conversation.sampling.items() if value != NULL}
    if target.local:
        return requested
    dropped_features += [name for name in requested if name not in supported_fields]
    return {name: value for name, value in requested.items() if name in supported_fields}


def select_tools(conversation: Conversation, target: EngineTarget) -> list[ToolDefinition]:
    forced_tool = conversation.forced_tool
    if forced_tool and target.capabilities.ignores_named_tool_choice:
        return [tool for tool in conversation.tools if tool.name == forced_tool]
    return conversation.tools


def should_omit_tools(conversation: Conversation, target: EngineTarget) -> bool:
    """Return whether `tool_choice` "none" can only be enforced by sending no tools."""
    return conversation.tool_choice == "none" and (
        target.capabilities.ignores_chat_tool_choice_none
        if target.dialect == "openai"
        else target.capabilities.ignores_messages_tool_choice_none
    )


def resolve_thinking(conversation: Conversation, target: EngineTarget) -> bool | None:
    """Return whether the model should think, or None for the engine's default."""
    if conversation.thinking is not None:
        return conversation.thinking
    if conversation.prefill and target.local:  # Thinking cannot follow a prefill.
        return False
    if target.thinking is None and conversation.is_thinking_adaptive:
        return True
    return target.thinking


def resolve_reasoning_effort(conversation: Conversation) -> str | None:
    return _EFFORT_FALLBACKS.get(conversation.reasoning_effort or "", conversation.reasoning_effort)


def apply_thinking(
    fields: JsonFields, conversation: Conversation, target: EngineTarget, thinking: bool
) -> None:
    """Set the `thinking` option in `fields`, in the form that the local engine reads.

    Most engines read a chat template option. Ollama reads `reasoning_effort`, and thinks by
    default.
    """
    if target.capabilities.thinking_switch == "enable_thinking":
        set_template_option(fields, target, "enable_thinking", thinking)
        if target.capabilities.reads_thinking_option:
            options = coerce_to_dict(fields.get(TEMPLATE_OPTIONS_FIELD))
            fields[TEMPLATE_OPTIONS_FIELD] = {"thinking": options["enable_thinking"]} | options
    elif target.dialect == "openai" and _REASONING_OPTIONS.isdisjoint(target.extra_body):
        fields.pop("reasoning", None)
        default_effort = fields.pop("reasoning_effort", None)
        effort = resolve_reasoning_effort(conversation) or default_effort
        if not thinking:
            fields["reasoning_effort"] = "none"
        elif target.capabilities.accepts_effort and effort not in (None, "none"):
            fields["reasoning_effort"] = effort


def set_template_option(fields: JsonFields, target: EngineTarget, name: str, value: Any) -> None:
    """Set `name` in `chat_template_kwargs`, unless the tier's `extra_body` sets it."""
    if name not in coerce_to_dict(target.extra_body.get(TEMPLATE_OPTIONS_FIELD)):
        options = coerce_to_dict(fields.get(TEMPLATE_OPTIONS_FIELD))
        fields[TEMPLATE_OPTIONS_FIELD] = options | {name: value}


def decode_if_raw(value: Any) -> Any:
    return decode_client_json(ANY_DECODER, value) if isinstance(value, Raw) else value


def coerce_to_dict(value: Any) -> JsonFields:
    if value is None:
        return {}
    value = decode_if_raw(value)
    return dict(value) if isinstance(value, Mapping) else {}
