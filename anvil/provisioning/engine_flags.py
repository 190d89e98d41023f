"""Construction of an engine's command line for a placement."""

import math
import re
import shutil
from pathlib import Path

from anvil.provisioning.runtimes import RUNTIMES
from anvil.provisioning.sizing import EngineName, Placement

ALL_LAYERS = 999


def find_program(engine: EngineName) -> list[str] | None:
    """Return the program and subcommand of `engine`, or None if it is not on the PATH.

    The path is absolute, because a service's PATH differs from a shell's.
    """
    name, *subcommand = RUNTIMES[engine].program
    program_path = shutil.which(name)
    return [str(Path(program_path).absolute()), *subcommand] if program_path else None


def build_arguments(placement: Placement, model_path: str, host: str, port: str) -> list[str]:
    """Return the arguments after the program. `model_path` is in the engine's filesystem."""
    is_fully_offloaded = placement.gpus and not placement.is_partially_offloaded
    values = {
        "model": model_path,
        "id": placement.id,
        "context": placement.context,
        "slots": placement.slot_count,
        "total_context": placement.context * placement.slot_count,
        "gpu_count": len(placement.gpus),
        "gpu_layers": ALL_LAYERS if is_fully_offloaded else None,
        "memory_fraction": _compute_memory_fraction(placement) if placement.gpus else None,
        "tool_parser": _get_tool_parser_flags(placement),
        "reasoning_parser": _get_reasoning_parser_flags(placement),
    }
    engine_arguments = [
        argument.format_map(values)
        for template in RUNTIMES[placement.engine].argument_templates
        if all(values[name] is not None for name in re.findall(r"\{(\w+)}", template))
        for argument in template.split()
    ]
    return [*engine_arguments, "--host", host, "--port", port]


def has_tool_support(placement: Placement) -> bool:
    """Return whether the engine will return the model's tool calls parsed, and not as text."""
    if RUNTIMES[placement.engine].tool_parsers is None:
        return bool(placement.model_card.get_fact("tools"))
    return bool(_get_tool_parser_flags(placement))


def _compute_memory_fraction(placement: Placement) -> float:
    """Return the planned fraction of each GPU's memory.

    vLLM and SGLang allocate all the memory that they are allowed, so the plan is their limit.
    """
    excluded_mib = RUNTIMES[placement.engine].memory_fraction_excluded_mib
    per_gpu_mib = placement.memory_mib / len(placement.gpus) - excluded_mib
    return math.ceil(100 * per_gpu_mib / placement.gpus[0].memory_mib) / 100


def _get_tool_parser_flags(placement: Placement) -> str | None:
    parsers = RUNTIMES[placement.engine].tool_parsers or {}
    return parsers.get(placement.model_card.get_fact("tool_format"))


def _get_reasoning_parser_flags(placement: Placement) -> str | None:
    architecture = placement.model_card.get_fact("architecture") or ""
    for family, parser in RUNTIMES[placement.engine].reasoning_parsers.items():
        if placement.model_card.get_fact("thinking") and architecture.startswith(family):
            return parser
    return None
