"""Resolution of `FILE.gguf` or `OWNER/REPO[:QUANT]` to a local file. All I/O here blocks."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from anvil.models.cache import (
    InstallError,
    ProgressCallback,
    get_cache_directory,
    ignore_progress,
    lock_directory,
)
from anvil.models.downloads import quantizations

# These require the [engine] extra, which is not needed for a model that is already on disk.
lazy from anvil.models.downloads.convert import CHECKPOINT_FILES, ModelCheckpoint, convert_smollm2
lazy from anvil.models.downloads.hub import find_repository

STARTER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_STARTER_MODELS = {name.lower(): name for name in (STARTER_MODEL, SMALL_STARTER_MODEL)}
_HUB_MODEL_PATTERN = re.compile(
    r"(?:(?:https://)?(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w(?:[\w.-]*\w)?)/?(?::(.+))?", re.ASCII
)


def resolve_model(
    model: str,
    on_progress: ProgressCallback = ignore_progress,
    *,
    cache_directory: Path | None = None,
    endpoint: str | None = None,
) -> Path:
    """Return the absolute path of `model`, for llama-server's `-m` option.

    Only the first use of a model needs the network. Raise `InstallError` on failure.
    """
    model = model.strip()
    # Unlike Path's methods, os.path's do not raise for an unknown user or an overlong name.
    path, hub_match = Path(os.path.expanduser(model)), _HUB_MODEL_PATTERN.fullmatch(model)  # noqa: PTH111
    if os.path.isfile(path) or not hub_match or hub_match[1].lower().endswith(".gguf"):  # noqa: PTH113
        return _validate_local_gguf(path)
    name, quantization = hub_match.groups()
    if re.search(r"\.\.|--|\.git$|[^/]{97}", name):
        raise InstallError(f"{name} is not a valid repository name.")
    if starter := _STARTER_MODELS.get(name.lower()):
        if quantization and quantization.upper() != "Q8_0":
            raise InstallError(f"{starter} is available only as Q8_0.")
        return download_and_convert(
            starter, "Q8_0", _convert_starter, on_progress, cache_directory, endpoint
        )
    return _download_gguf(
        name, quantization, on_progress, _get_model_directory(name, cache_directory), endpoint
    )


def download_and_convert(
    name: str,
    quantization: str,
    convert: Callable[[ModelCheckpoint, Path, ProgressCallback], None],
    on_progress: ProgressCallback = ignore_progress,
    cache_directory: Path | None = None,
    endpoint: str | None = None,
) -> Path:
    """Download the safetensors of repository `name`, convert them, and return the GGUF file.

    The downloaded files are deleted after the conversion.
    """
    directory, model = _get_model_directory(name, cache_directory), name.partition("/")[2]
    output_path = directory / f"{model}-{quantization}.gguf"
    if output_path.exists():
        return output_path
    with lock_directory(directory, on_progress):
        if not output_path.exists():
            repository = find_repository(name, endpoint)
            if missing_files := set(CHECKPOINT_FILES) - set(repository.files):
                raise InstallError(f"{name} has no {min(missing_files)}.")
            files = {
                path: repository.find_cached_file(path)
                or repository.download_file(path, directory, on_progress)
                for path in CHECKPOINT_FILES
            }
            convert(ModelCheckpoint(model, files), output_path, on_progress)
            shutil.rmtree(directory / repository.commit, ignore_errors=True)
    return output_path


def _convert_starter(
    checkpoint: ModelCheckpoint, output_path: Path, on_progress: ProgressCallback
) -> None:
    """Defer the import of `convert_smollm2` until a conversion is needed."""
    convert_smollm2(checkpoint, output_path, on_progress)


def _download_gguf(
    name: str,
    quantization: str | None,
    on_progress: ProgressCallback,
    directory: Path,
    endpoint: str | None,
) -> Path:
    # The link caches the selected file, so that later starts make no network request.
    selection_link = directory / f"chosen-{quote((quantization or 'default').upper(), safe='')}"
    if selection_link.exists():
        return selection_link.readlink()
    repository = find_repository(name, endpoint)
    paths = quantizations.select_model_files(name, repository.files, quantization)
    with lock_directory(directory, on_progress):
        local_paths = list(filter(None, map(repository.find_cached_file, paths)))
        if len(local_paths) < len(paths):  # llama.cpp needs all shards in one directory.
            local_paths = [repository.download_file(path, directory, on_progress) for path in paths]
        selection_link.unlink(missing_ok=True)
        selection_link.symlink_to(local_paths[0])
    return local_paths[0]


def _get_model_directory(name: str, cache_directory: Path | None) -> Path:
    return (cache_directory or get_cache_directory()).absolute() / "models" / name


def _validate_local_gguf(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise InstallError(
            f"Cannot read {path}: {error.strerror}. A model is FILE.gguf or OWNER/REPO[:QUANT]."
        ) from error
    if magic != b"GGUF":
        lfs_hint = " It is a Git LFS pointer: run `git lfs pull`." if magic == b"vers" else ""
        raise InstallError(f"{path} is not a GGUF file.{lfs_hint}")
    return path.absolute()
