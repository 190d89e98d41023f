"""Options and GPU placement for local models, shared by `anvil init` and `anvil deploy`."""

from collections.abc import Sequence
from pathlib import Path

import click

from anvil.cli.commands.sync import update_catalog
from anvil.cli.output import convert_to_click_error
from anvil.models import catalog
from anvil.models.cards import ModelCard, read_model_card
from anvil.models.gguf import InvalidModelError
from anvil.provisioning import engine_flags, hardware, sizing
from anvil.provisioning.runtimes import RUNTIMES
from anvil.provisioning.sizing import EngineName, Placement, PlacementError

model_option = click.option(
    "--model",
    "models",
    multiple=True,
    metavar="MODEL",
    help="A GGUF file, a safetensors directory, or a name from `anvil models sync`. Repeatable. "
    "Default: the largest on this machine that fits.",
)
runtime_option = click.option(
    "--runtime",
    type=click.Choice(list(RUNTIMES), case_sensitive=False),
    help="The engine to run. Default: llama.cpp for GGUF, vllm for safetensors.",
)
force_option = click.option(
    "--force", "should_overwrite", is_flag=True, help="Replace files that already exist."
)


def resolve_placements(models: Sequence[str], runtime: EngineName | None) -> list[Placement]:
    """Place `models` on this machine, or the largest cataloged models that fit if it is empty."""
    with convert_to_click_error(PlacementError, hardware.SystemCommandError):
        machine = hardware.detect_hardware()
        cards_by_path = {card.path: card for card in map(_resolve_model_card, models)}
        model_cards = list(cards_by_path.values()) or sizing.choose_models(
            update_catalog(catalog.load_catalog()).cards, machine, runtime
        )
        if not model_cards:
            raise PlacementError(
                "No chat model on this machine fits in memory with a usable context. "
                "Name one with --model, or let `anvil up --model OWNER/REPO` download one."
            )
        return sizing.plan_placements(model_cards, machine, runtime)


def format_placement(placement: Placement) -> str:
    devices = [
        *(f"{gpu.id} ({gpu.name})" for gpu in placement.gpus),
        *["RAM"] * placement.is_partially_offloaded,
    ]
    tools_note = "" if engine_flags.has_tool_support(placement) else ", without tools"
    return (
        f"{placement.id}: {placement.model_card.name} under {placement.engine} "
        f"on {' and '.join(devices) or 'the CPU'}, context {placement.context}, "
        f"{placement.slot_count} at a time{tools_note}"
    )


def _resolve_model_card(model: str) -> ModelCard:
    path = Path(model).expanduser()
    try:
        if path.exists():
            return read_model_card(path)
        return update_catalog(catalog.load_catalog()).find_model_card(model)
    except InvalidModelError as error:
        raise click.ClickException(f"{model} {error}") from None
