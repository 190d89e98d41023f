"""The catalog of this machine's models, stored in catalog.json. All I/O here blocks."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from hashlib import sha256
from pathlib import Path
from typing import Any

from attrs import field, frozen
from cattrs import BaseValidationError
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override
from cattrs.preconf.json import JsonConverter, make_converter

from anvil import __version__
from anvil.models import gguf
from anvil.models.cache import ProgressCallback, get_cache_directory, ignore_progress
from anvil.models.cards import ModelCard, list_model_files, read_model_card
from anvil.models.gguf import InvalidModelError
from anvil.storage.atomic_files import write_file_atomically

FORMAT_VERSION = 1
# Excludes hidden files, vision projectors and quantizers' importance matrices.
GGUF_MODEL_PATTERN = re.compile(r"(?!\.|.*mmproj|imatrix|.*imatrix\.gguf).*\.gguf", re.IGNORECASE)


@frozen
class SkippedModel:
    path: Path
    reason: str


@frozen(kw_only=True)
class ModelCatalog:
    version: int = FORMAT_VERSION
    directories: list[Path] = field(factory=list)  # Given by the user; part of every scan.
    cards: list[ModelCard] = field(factory=list)
    skipped: list[SkippedModel] = field(factory=list)
    file_digests: dict[str, str] = field(factory=dict)  # By card path, as of its last read.

    def find_model_card(self, query: str) -> ModelCard:
        """Return the card that matches `query`, a model's name or `OWNER/REPO[:QUANT]`.

        Raise `InvalidModelError` unless exactly one card matches.
        """
        name, _, quantization = query.lower().partition(":")
        exact_matches = [card for card in self.cards if card.name.lower() == name]
        name_matches = exact_matches or [
            card for card in self.cards if card.name.lower().startswith(f"{name}/")
        ]
        # The lookarounds prevent F16 from matching BF16.
        quantization_pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quantization)}(?!\w)")
        matches = [
            card
            for card in name_matches
            if not quantization or quantization_pattern.search(card.path.name.lower())
        ]
        if len(matches) > 1:
            paths = ", ".join(str(card.path) for card in matches)
            raise InvalidModelError(f"matches several models: {paths}; give one of these paths")
        if not matches:
            close_matches = get_close_matches(query, [card.name for card in self.cards], n=1)
            hint = (
                f"did you mean {close_matches[0]}?"
                if close_matches
                else "`anvil models sync` lists the models"
            )
            raise InvalidModelError(f"is not a file, a directory or a downloaded model; {hint}")
        return matches[0]


def get_catalog_path() -> Path:
    return get_cache_directory() / "catalog.json"


def get_hub_cache_directory() -> Path:
    """Return the Hugging Face cache directory, resolved as Hugging Face's tools resolve it."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    configured_directory = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(
        configured_directory or Path(os.environ.get("HF_HOME") or default_directory) / "hub"
    ).expanduser()


def _make_catalog_converter() -> JsonConverter:
    """Return a converter that maps `ModelCatalog` fields to their keys in catalog.json."""
    converter = make_converter()
    overrides: dict[str, Any] = {
        "directories": override(rename="folders"),
        "file_digests": override(rename="stamps"),
    }
    converter.register_structure_hook(
        ModelCatalog, make_dict_structure_fn(ModelCatalog, converter, **overrides)
    )
    converter.register_unstructure_hook(
        ModelCatalog, make_dict_unstructure_fn(ModelCatalog, converter, **overrides)
    )
    return converter


def load_catalog() -> ModelCatalog:
    """Return the saved catalog, or an empty one if it is unreadable: a scan can rebuild it."""
    with suppress(OSError, ValueError, TypeError, BaseValidationError):
        catalog = _make_catalog_converter().loads(get_catalog_path().read_text(), ModelCatalog)
        if catalog.version == FORMAT_VERSION:
            return catalog
    return ModelCatalog()


def save_catalog(catalog: ModelCatalog) -> None:
    text = json.dumps(_make_catalog_converter().unstructure(catalog), indent=1)
    write_file_atomically(get_catalog_path(), text, mode=0o644)


def scan_models(
    previous: ModelCatalog,
    directories: Iterable[Path] = (),
    on_progress: ProgressCallback = ignore_progress,
) -> ModelCatalog:
    """Return a new catalog, reading only the models whose files have changed since `previous`."""
    explicit_directories = list(
        dict.fromkeys([*previous.directories, *(directory.absolute() for directory in directories)])
    )
    catalog = ModelCatalog(directories=explicit_directories)
    default_directories = [
        directory
        for directory in (get_hub_cache_directory(), _get_download_directory())
        if directory.exists()
    ]
    models = dict(_iter_models([*default_directories, *explicit_directories], catalog.skipped))
    previous_cards = {model_card.path: model_card for model_card in previous.cards}
    for index, (path, name) in enumerate(models.items()):
        on_progress("Reading models", index, len(models))
        files_digest = compute_files_digest(path)
        is_unchanged = (
            path in previous_cards and previous.file_digests.get(str(path)) == files_digest
        )
        is_unchanged = is_unchanged and name in (None, previous_cards[path].name)
        try:
            catalog.cards.append(
                previous_cards[path] if is_unchanged else read_model_card(path, name)
            )
            catalog.file_digests[str(path)] = files_digest
        except InvalidModelError as error:
            catalog.skipped.append(SkippedModel(path, str(error)))
    catalog.cards.sort(key=lambda model_card: model_card.name.lower())
    return catalog


def compute_files_digest(path: Path) -> str:
    """Return a digest that changes with any file of the model at `path`, or anvil's version.

    The version is included because the code that reads the files may have changed.
    """
    try:
        file_stats = [
            (file.name, file.stat().st_size, file.stat().st_mtime)
            for file in list_model_files(path)
        ]
    except OSError as error:
        return str(error)
    return sha256(repr((__version__, file_stats)).encode()).hexdigest()[:16]


def _get_download_directory() -> Path:
    """Return the directory of anvil's downloads, which has OWNER/REPO subdirectories."""
    return get_cache_directory() / "models"


def _iter_models(
    roots: Sequence[Path], skipped: list[SkippedModel]
) -> Iterator[tuple[Path, str | None]]:
    """Yield each model's path and its repository-based name, or None if it has no repository.

    A model that several symbolic links point to is yielded once. Unreadable directories are
    appended to `skipped`.
    """
    visited_paths: set[str] = set()

    def mark_visited(path: Path) -> bool:
        """Record the real path of `path`, and return whether this is its first visit."""
        real_path = os.path.realpath(path)
        is_first_visit = real_path not in visited_paths
        visited_paths.add(real_path)
        return is_first_visit

    def on_walk_error(error: OSError) -> None:
        skipped.append(SkippedModel(Path(error.filename), f"cannot be read: {error.strerror}"))

    for root in filter(mark_visited, roots):
        for directory_path, directories, files in os.walk(
            root, onerror=on_walk_error, followlinks=True
        ):
            directory = Path(directory_path)
            directories[:] = [
                name
                for name in _filter_subdirectories(directory, directories)
                if mark_visited(directory / name)
            ]
            for path in filter(mark_visited, _list_gguf_models(directory, files)):
                yield path, _get_hub_name(path, gguf.get_model_name(path))
            has_weights = any(name.endswith(".safetensors") for name in files)
            if has_weights and "config.json" in files and not _is_superseded_snapshot(directory):
                yield directory, _get_hub_name(directory)


def _filter_subdirectories(directory: Path, names: Iterable[str]) -> list[str]:
    if directory.name.startswith("models--"):
        return [name for name in names if name == "snapshots"]
    return sorted(name for name in names if not name.startswith((".", "datasets--", "spaces--")))


def _list_gguf_models(directory: Path, files: Iterable[str]) -> list[Path]:
    names = filter(GGUF_MODEL_PATTERN.fullmatch, files)
    return sorted({gguf.list_shards(directory / name)[0] for name in names})


def _is_superseded_snapshot(directory: Path) -> bool:
    """Return whether `directory` is an old snapshot, and the current one also has weights."""
    with suppress(OSError, ValueError):
        current_revision = (directory.parent.parent / "refs" / "main").read_text().strip()
        current_snapshot = directory.with_name(current_revision)
        return current_snapshot != directory and any(current_snapshot.glob("*.safetensors"))
    return False


def _get_hub_name(path: Path, *suffixes: str) -> str | None:
    download_directory = _get_download_directory()
    for directory in path.parents:
        if directory.name.startswith("models--"):
            return "/".join([*directory.name.split("--")[1:], *suffixes])
        if directory.parent.parent == download_directory:
            return "/".join([*directory.parts[-2:], *suffixes])
    return None
