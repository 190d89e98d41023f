"""The table of engine capabilities. Other modules read these values, never an engine's name.

To support another engine, add a row to `ENGINE_PROFILES`. To add a capability, add a field to
`EngineCapabilities`: a tier's `capabilities` table and its fingerprint derive from that class.
"""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Literal

from attrs import field, fields_dict, frozen

# Field metadata for a capability that cannot change a reply, and so is not in the fingerprint.
_OPERATIONAL = frozendict(is_operational=True)


@frozen(kw_only=True)
class EngineCapabilities:
    """How an engine and its chat template handle a request. The defaults are for unknown engines.

    The field names are the keys of a tier's `capabilities` table, and are hashed in fingerprints.
    """

    # A prompt that exceeds the context is truncated, and the reply is still 200.
    truncates_prompt: bool = False
    # A model is loaded by its first request, and its context is reported only while it is loaded.
    loads_on_demand: bool = field(default=False, metadata=_OPERATIONAL)
    # What /tokenize accepts: a Chat request, or the text that /apply-template returns.
    tokenizer_input: Literal["none", "messages", "text"] = field(
        default="none", metadata=_OPERATIONAL
    )
    # Which of max_tokens and max_completion_tokens limits the output.
    output_limit_field: Literal["unknown", "max_tokens", "either"] = "unknown"

    ignores_named_tool_choice: bool = False
    ignores_chat_tool_choice_none: bool = False
    ignores_messages_tool_choice_none: bool = False
    ignores_messages_output_format: bool = False
    # Without parallel_tool_calls, a Chat reply has at most one call.
    defaults_to_single_tool_call: bool = False
    # The text of a Messages turn is placed before its tool results, separating them from the calls.
    reorders_tool_results: bool = False
    # Schemas are compiled to a grammar, which fails on some patterns and on large bounds.
    requires_simple_schemas: bool = False
    # A Messages request may declare tools that the provider runs, such as web search.
    accepts_hosted_tools: bool = True

    # The field of an assistant message from which the template reads earlier reasoning.
    reasoning_field: Literal["unknown", "reasoning_content", "reasoning"] = "unknown"
    # The signatures of thinking blocks are genuine. vLLM generates random ones.
    signs_reasoning: bool = True
    # The option that enables thinking: a template option, or the request's reasoning_effort.
    thinking_switch: Literal["enable_thinking", "reasoning_effort"] = "enable_thinking"
    # The template may read `thinking` instead of `enable_thinking`, as DeepSeek's and Kimi's do.
    reads_thinking_option: bool = False
    # Where an effort is sent: in chat_template_kwargs, or at the top level of the request.
    effort_location: Literal["template", "request"] = "template"
    # The model accepts an effort other than "none" as its `thinking_switch`.
    accepts_effort: bool = True

    # A final assistant message is continued only if continue_final_message is set.
    requires_prefill_flags: bool = False
    # The reply repeats the final assistant message that it continues.
    echoes_prefill: bool = False


GENERIC_CAPABILITIES = EngineCapabilities()


@frozen(kw_only=True)
class EngineProfile:
    """How an engine is recognized, its capabilities, and the facts that no tier can override."""

    capabilities: EngineCapabilities = GENERIC_CAPABILITIES
    default_port: int | None = None
    program: str | None = None  # The file name of its executable.
    # Substrings that identify it in a recipe's command, which may run a wrapper or a container.
    command_markers: tuple[str, ...] = ()
    has_props_endpoint: bool = False
    accepts_any_model_name: bool = False
    requires_model_file: bool = False  # Its model option is a path, never a repository's name.
    binds_all_interfaces: bool = False  # Unless --host is given.
    # Its default number of slots, if by default they share one KV cache pool.
    shared_pool_slots: int | None = None
    # Its Server header, if it closes the connection after a stream despite sending keep-alive.
    closing_server_header: bytes | None = None


GENERIC_PROFILE = EngineProfile()

# Keyed by `owned_by` in the engine's /v1/models, except for Ollama, which the probe detects.
ENGINE_PROFILES = frozendict(
    llamacpp=EngineProfile(
        default_port=8080,
        program="llama-server",
        command_markers=("llama-server", "llama.cpp"),
        has_props_endpoint=True,
        accepts_any_model_name=True,
        requires_model_file=True,
        shared_pool_slots=4,
        closing_server_header=b"llama.cpp",
        capabilities=EngineCapabilities(
            tokenizer_input="text",
            output_limit_field="either",
            ignores_named_tool_choice=True,
            ignores_messages_tool_choice_none=True,
            ignores_messages_output_format=True,
            defaults_to_single_tool_call=True,
            reorders_tool_results=True,
            requires_simple_schemas=True,
            accepts_hosted_tools=False,
            reasoning_field="reasoning_content",
            signs_reasoning=False,
            echoes_prefill=True,
        ),
    ),
    vllm=EngineProfile(
        default_port=8000,
        program="vllm",
        command_markers=("vllm",),
        binds_all_interfaces=True,
        capabilities=EngineCapabilities(
            tokenizer_input="messages",
            output_limit_field="either",
            accepts_hosted_tools=False,
            reasoning_field="reasoning",
            signs_reasoning=False,
            reads_thinking_option=True,
            effort_location="request",  # It runs some models without a template.
            requires_prefill_flags=True,
        ),
    ),
    sglang=EngineProfile(
        default_port=30000,
        program="sglang",
        command_markers=("sglang",),
        capabilities=EngineCapabilities(
            tokenizer_input="messages",
            output_limit_field="either",
            accepts_hosted_tools=False,
            reasoning_field="reasoning_content",
            signs_reasoning=False,
            reads_thinking_option=True,
            effort_location="request",  # It runs some models without a template.
            requires_prefill_flags=True,
        ),
    ),
    ollama=EngineProfile(
        default_port=11434,
        capabilities=EngineCapabilities(
            truncates_prompt=True,
            loads_on_demand=True,
            output_limit_field="max_tokens",
            ignores_named_tool_choice=True,
            ignores_chat_tool_choice_none=True,
            ignores_messages_tool_choice_none=True,
            ignores_messages_output_format=True,
            accepts_hosted_tools=False,  # It would search the web.
            reasoning_field="reasoning",
            signs_reasoning=False,
            thinking_switch="reasoning_effort",
            accepts_effort=False,  # It rejects one unless it reports thinking support.
        ),
    ),
    organization_owner=EngineProfile(default_port=1234),  # LM Studio.
)


def is_known_engine(engine: str | None) -> bool:
    return engine in ENGINE_PROFILES


def get_engine_profile(engine: str | None) -> EngineProfile:
    """Return the row for `engine`, or `GENERIC_PROFILE` if there is none."""
    return ENGINE_PROFILES.get(engine or "", GENERIC_PROFILE)


def get_program_profile(program_path: str) -> EngineProfile:
    """Return the row whose executable is at `program_path`, or `GENERIC_PROFILE`."""
    program = PurePath(program_path).name
    matches = (profile for profile in ENGINE_PROFILES.values() if profile.program == program)
    return next(matches, GENERIC_PROFILE)


def identify_engine(reported_name: str | None, label: str | None) -> str | None:
    """Return a tier's engine: `reported_name` if its capabilities are known, else its `label`."""
    if label and get_engine_profile(reported_name).capabilities is GENERIC_CAPABILITIES:
        return label.lower().replace(".", "").replace("-", "") or reported_name
    return reported_name


def identify_command_engine(command: Sequence[str]) -> str | None:
    """Return the name of the engine that a recipe's `command` starts, or None if it is unknown."""
    command_line = " ".join(command)
    for name, profile in ENGINE_PROFILES.items():
        if any(marker in command_line for marker in profile.command_markers):
            return name
    return None


def select_fingerprint_overrides(overrides: Mapping[str, object]) -> dict[str, object]:
    """Return the entries of a tier's `capabilities` table that can change a reply."""
    fields = fields_dict(EngineCapabilities)
    return {
        name: value
        for name, value in overrides.items()
        if not fields[name].metadata.get("is_operational")
    }
