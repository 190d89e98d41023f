"""Selection of the GGUF files in a repository that `OWNER/REPO[:QUANT]` refers to."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from anvil.models.cache import InstallError

# The default order: the usual trade-off between size and quality, then the most similar types.
PREFERRED_QUANTIZATIONS = ("Q4_K_M", "Q4_K_XL", "MXFP4", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")

_SHARD_PATTERN = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTIZATION_PATTERN = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?F(?:16|32)|MXFP4(?:_MOE)?)(?![A-Z0-9])"
)


def select_model_files(
    repository: str, paths: Iterable[str], quantization: str | None
) -> list[str]:
    """Return the `paths` of one model, starting with the one to pass to llama.cpp.

    `quantization` may also be a file name. Raise `InstallError` unless it selects exactly one
    model, with all of its shards.
    """
    models: dict[str, list[str]] = {}
    for path in sorted(filter(_is_model_file, paths)):
        models.setdefault(_SHARD_PATTERN.sub("", path), []).append(path)
    if not models:
        raise InstallError(
            f"{repository} has no GGUF model. Name a GGUF repository: they often end in -GGUF."
        )
    matches = (
        _find_matching_models(models, quantization.upper())
        if quantization
        else _find_default_models(models)
    )
    if len(matches) != 1:
        options = sorted(matches or {_parse_quantization(model) or model for model in models})
        reason = f"has no {quantization}" if quantization and not matches else "has several models"
        raise InstallError(
            f"{repository} {reason}. Write {repository}:NAME with one of: {', '.join(options)}."
        )
    if matches[0] in (files := models[matches[0]]):  # Published both unsplit and in shards.
        return matches
    if (shard_match := _SHARD_PATTERN.search(files[0])) and int(shard_match[1]) != len(files):
        raise InstallError(f"{repository} is missing some shards of {matches[0]}.")
    return files


def _is_model_file(path: str) -> bool:
    name = PurePosixPath(path).name.lower()
    is_calibration_file = "imatrix" in name and not _parse_quantization(name)
    return name.endswith(".gguf") and "mmproj" not in name and not is_calibration_file


def _parse_quantization(model: str) -> str | None:
    matches: list[str] = _QUANTIZATION_PATTERN.findall(model.upper())
    return matches[-1] if matches else None


def _find_matching_models(models: Iterable[str], requested_name: str) -> list[str]:
    exact_matches = [
        model for model in models if requested_name in (model.upper(), _parse_quantization(model))
    ]
    return exact_matches or [
        model for model in models if _parse_quantization(model) == f"UD-{requested_name}"
    ]


def _find_default_models(models: dict[str, list[str]]) -> list[str]:
    if len(models) == 1:
        return list(models)
    for quantization in PREFERRED_QUANTIZATIONS:
        if matches := _find_matching_models(models, quantization):
            return matches
    return []
