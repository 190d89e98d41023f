"""Placement of models on GPUs and in RAM, and the choice of their context sizes. No I/O."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import count

from attrs import evolve, frozen

from anvil.models.cards import ModelCard
from anvil.provisioning.hardware import MIB, DetectedGpu, MachineHardware
from anvil.provisioning.runtimes import RUNTIMES

EngineName = str  # A key of RUNTIMES.

GPU_MEMORY_FRACTION = 0.9  # The rest is for the driver and a desktop.
RAM_FRACTION = 0.6
MIN_CONTEXT = 4096
AGENT_CONTEXT = 32768  # The minimum for a harness, and the most that a CPU prefills in time.
FALLBACK_CONTEXT = 8192  # For a model whose KV cache size per token is unknown.
MAX_SLOTS = 4


class PlacementError(Exception):
    """A model cannot be placed on this machine. The message gives the cause and a remedy."""


@frozen(kw_only=True)
class Placement:
    id: str
    model_card: ModelCard
    engine: EngineName
    gpus: tuple[DetectedGpu, ...]
    context: int  # For each request.
    slot_count: int
    memory_mib: int  # Weights, KV cache and working memory, summed over `gpus`.
    is_partially_offloaded: bool = False  # Some layers stay in RAM.


def plan_placements(
    model_cards: Sequence[ModelCard], machine: MachineHardware, engine: EngineName | None = None
) -> list[Placement]:
    """Return the placements of `model_cards`, with the largest model on the largest GPU first.

    If there are several, the first has the id `heavy` and the last has the id `fast`.
    """
    largest_card, *other_cards = sorted(model_cards, key=lambda model_card: -model_card.size_bytes)
    placements = [place_model(largest_card, machine, engine)]
    spare_gpus = _list_unused_gpus(machine, placements[0].gpus)
    for model_card in other_cards:
        placements.append(
            _place_on_spare_gpu(model_card, spare_gpus, engine)
            or place_model(model_card, machine, engine)
        )
        spare_gpus = [gpu for gpu in spare_gpus if gpu not in placements[-1].gpus] or spare_gpus
    if (
        not other_cards
        and spare_gpus
        and spare_gpus[0].memory_mib < GPU_MEMORY_FRACTION * placements[0].gpus[0].memory_mib
    ):
        placements.extend(filter(None, [_place_on_spare_gpu(largest_card, spare_gpus, engine)]))
    if len(placements) == 1:
        return placements
    ids = ["heavy"]
    for placement in placements[1:-1]:
        ids.append(make_identifier(placement.model_card.name, {*ids, "fast"}))
    return [
        evolve(placement, id=placement_id)
        for placement, placement_id in zip(placements, [*ids, "fast"], strict=True)
    ]


def place_model(
    model_card: ModelCard, machine: MachineHardware, engine: EngineName | None = None
) -> Placement:
    """Place the model on the largest GPU, else across all GPUs, else partly or fully in RAM.

    Raise `PlacementError` if it does not fit, or `engine` cannot run it.
    """
    engine = _select_engine(model_card, engine)
    if not RUNTIMES[engine].splits_layers and not machine.gpus:
        raise PlacementError(f"{engine} needs an NVIDIA GPU; a GGUF model runs without one")
    for gpus, ram_mib in _iter_memory_configurations(machine, engine):
        if placement := _fit_model(model_card, engine, gpus, ram_mib):
            return placement
    raise PlacementError(
        f"{model_card.name} ({model_card.size_bytes / 2**30:.1f} GiB) does not fit this machine "
        f"with a context of {MIN_CONTEXT}; choose a smaller model or quantization"
    )


def choose_models(
    model_cards: Sequence[ModelCard], machine: MachineHardware, engine: EngineName | None
) -> list[ModelCard]:
    """Return, for each of the two largest GPUs, the largest chat model that is suitable.

    A suitable model fits with a context of `AGENT_CONTEXT`, or its trained context if that is less.
    Models with tool support are preferred.
    """
    ranked_cards = sorted(
        model_cards,
        key=lambda model_card: (not model_card.get_fact("tools"), -model_card.size_bytes),
    )
    largest_gpus = _list_unused_gpus(machine, ())[:2]
    selected_cards: list[ModelCard] = []
    for target_machine in [evolve(machine, gpus=(gpu,)) for gpu in largest_gpus] or [machine]:
        suitable_cards = (
            model_card
            for model_card in ranked_cards
            if model_card not in selected_cards and _is_suitable(model_card, target_machine, engine)
        )
        selected_cards.extend(filter(None, [next(suitable_cards, None)]))
    return selected_cards


def make_identifier(name: str, used_ids: Collection[str] = ()) -> str:
    """Derive from `name` an id that is not in `used_ids`, and is valid in an alias or host name."""
    basename = name.rpartition("/")[2].lower().removesuffix(".gguf").removesuffix(":latest")
    stem = re.sub(r"[^a-z0-9]+", "-", basename)[:48].strip("-")
    stem = stem if stem[:1].isalpha() else f"model-{stem}".strip("-")
    candidates = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in used_ids)


def _is_suitable(
    model_card: ModelCard, machine: MachineHardware, engine: EngineName | None
) -> bool:
    with suppress(PlacementError):
        placement = place_model(model_card, machine, engine)
        required_context = min(AGENT_CONTEXT, model_card.get_fact("context") or FALLBACK_CONTEXT)
        return (
            bool(model_card.get_fact("chat"))
            and not placement.is_partially_offloaded
            and placement.context >= required_context
        )
    return False


def _select_engine(model_card: ModelCard, engine: EngineName | None) -> EngineName:
    default_engine = next(
        name for name, runtime in RUNTIMES.items() if runtime.model_format == model_card.format
    )
    if engine and RUNTIMES[engine].model_format != model_card.format:
        raise PlacementError(
            f"{model_card.name} is in {model_card.format} format, which is for {default_engine}"
        )
    return engine or default_engine


def _list_unused_gpus(
    machine: MachineHardware, used_gpus: Collection[DetectedGpu]
) -> list[DetectedGpu]:
    return sorted(
        (gpu for gpu in machine.gpus if gpu not in used_gpus), key=lambda gpu: -gpu.memory_mib
    )


def _place_on_spare_gpu(
    model_card: ModelCard, spare_gpus: Sequence[DetectedGpu], engine: EngineName | None
) -> Placement | None:
    placements = (
        _fit_model(model_card, _select_engine(model_card, engine), (gpu,), 0) for gpu in spare_gpus
    )
    return next(filter(None, placements), None)


def _iter_memory_configurations(
    machine: MachineHardware, engine: EngineName
) -> Iterator[tuple[tuple[DetectedGpu, ...], int]]:
    gpus = tuple(_list_unused_gpus(machine, ()))
    if gpus:
        yield gpus[:1], 0
    if RUNTIMES[engine].splits_layers:
        yield gpus, 0
        yield gpus, machine.ram_mib
    elif len(gpus) in (2, 4, 8) and gpus[0].memory_mib == gpus[-1].memory_mib:
        yield gpus, 0  # Tensor parallelism gives each GPU an equal share.


def _fit_model(
    model_card: ModelCard, engine: EngineName, gpus: tuple[DetectedGpu, ...], ram_mib: int
) -> Placement | None:
    """Return the placement with the largest context that fits `gpus` and `ram_mib`, or None."""
    available_mib = (
        GPU_MEMORY_FRACTION * sum(gpu.memory_mib for gpu in gpus) + RAM_FRACTION * ram_mib
    )
    fixed_mib = model_card.size_bytes / MIB + RUNTIMES[engine].working_mib * max(len(gpus), 1)
    if available_mib < fixed_mib:
        return None
    mib_per_token = (model_card.get_fact("kv_bytes_per_token") or 0) / MIB
    token_capacity = (
        int((available_mib - fixed_mib) / mib_per_token) if mib_per_token else FALLBACK_CONTEXT
    )
    if ram_mib:
        token_capacity = min(token_capacity, AGENT_CONTEXT)
    trained_context = model_card.get_fact("context") or FALLBACK_CONTEXT
    context = min(trained_context, token_capacity // 1024 * 1024)
    if context < min(trained_context, MIN_CONTEXT):
        return None
    slot_count = 1 if ram_mib else min(MAX_SLOTS, token_capacity // context)
    return Placement(
        id="local",
        model_card=model_card,
        engine=engine,
        gpus=gpus,
        context=context,
        slot_count=slot_count,
        memory_mib=round(fixed_mib + mib_per_token * context * slot_count),
        is_partially_offloaded=bool(gpus and ram_mib),
    )
