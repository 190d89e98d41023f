"""`anvil models sync`."""

from collections.abc import Iterable, Set
from pathlib import Path

import click
from attrs import asdict, evolve

from anvil.cli.options import config_option, json_option
from anvil.cli.output import echo_json
from anvil.cli.progress import show_progress_bars
from anvil.models import catalog
from anvil.models.cards import ModelCard
from anvil.models.catalog import ModelCatalog

COLUMN_TITLES = (
    "MODEL",
    "ARCHITECTURE",
    "QUANT",
    "GiB",
    "CONTEXT",
    "KiB/TOKEN",
    "TOOLS",
    "THINKS",
    "",
)


@click.command()
@click.argument(
    "directories",
    metavar="[FOLDERS]...",
    nargs=-1,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option(
    "--forget",
    "should_reset_directories",
    is_flag=True,
    help="Omit the directories that earlier runs named.",
)
@config_option
@json_option
def sync(
    directories: tuple[Path, ...],
    should_reset_directories: bool,
    config_path: Path | None,
    as_json: bool,
) -> None:
    """Catalog the models in the Hugging Face cache, anvil's cache, and FOLDERS.

    Later runs scan FOLDERS again. --json prints every fact, with its source.
    """
    previous_catalog = catalog.load_catalog()
    base_catalog = previous_catalog
    if should_reset_directories:
        base_catalog = evolve(previous_catalog, directories=[])
    updated_catalog = update_catalog(base_catalog, directories)
    model_cards = updated_catalog.cards
    if as_json:
        skipped_models = list(map(asdict, updated_catalog.skipped))
        echo_json({"models": list(map(asdict, model_cards)), "skipped": skipped_models})
        return
    if model_cards:
        # The first scan marks no model as new.
        _print_table(
            model_cards, (previous_catalog.file_digests or updated_catalog.file_digests).keys()
        )
    for skipped in updated_catalog.skipped:
        click.echo(f"skipped: {str(skipped.path)!r} {skipped.reason}", err=True)
    click.echo(f"Models: {len(model_cards)}. Their cards are in {catalog.get_catalog_path()}.")


def update_catalog(
    previous_catalog: ModelCatalog, directories: Iterable[Path] = ()
) -> ModelCatalog:
    """Scan for models, and save and return the new catalog."""
    with show_progress_bars() as on_progress:
        updated_catalog = catalog.scan_models(previous_catalog, directories, on_progress)
    catalog.save_catalog(updated_catalog)
    return updated_catalog


def _print_table(model_cards: Iterable[ModelCard], known_paths: Set[str]) -> None:
    rows = [
        COLUMN_TITLES,
        *(
            (*_format_cells(model_card), "new" * (str(model_card.path) not in known_paths))
            for model_card in model_cards
        ),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def _format_cells(model_card: ModelCard) -> Iterable[str]:
    kv_bytes_per_token = model_card.get_fact("kv_bytes_per_token")
    values = (
        model_card.name if model_card.name.isprintable() else repr(model_card.name),
        *map(model_card.get_fact, ("architecture", "quantization")),
        f"{model_card.size_bytes / 2**30:.1f}",
        model_card.get_fact("context"),
        kv_bytes_per_token and f"{kv_bytes_per_token / 1024:.1f}",
        *map(model_card.get_fact, ("tools", "thinking")),
    )
    labels = {"None": "?", "True": "yes", "False": "no"}
    return (labels.get(text, text) for text in map(str, values))
