"""Installation of the embedded engine, conda-forge's llama.cpp, into the cache. It blocks."""

import asyncio
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from attrs import frozen

from anvil.models.cache import (
    InstallError,
    ProgressCallback,
    get_cache_directory,
    ignore_progress,
    lock_directory,
    require_engine_extra,
)

with require_engine_extra():
    import rattler
    from rattler import exceptions
    from rattler.install import InstallerReporter

_PROGRESS_LABEL = "Installing llama.cpp"
_CPU_BUILD_SPEC = "llama.cpp * cpu*"


@frozen
class InstalledEngine:
    server_path: Path  # llama-server, which needs no environment variables.
    version: str
    build: str

    @property
    def is_gpu_build(self) -> bool:
        return not self.build.startswith("cpu")


def install_engine(
    on_progress: ProgressCallback = ignore_progress,
    *,
    should_use_gpu: bool = True,
    cache_directory: Path | None = None,
    channel: str = "conda-forge",
) -> InstalledEngine:
    """Install the best build for this machine, unless it is cached, and return it.

    Only the first call uses the network. Raise `InstallError` on failure.
    """
    detected_packages = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    virtual_packages = [package.into_generic() for package in detected_packages]
    cuda_version = next(
        (
            str(package.version)
            for package in virtual_packages
            if package.name.normalized == "__cuda"
        ),
        None,
    )
    variant, specs = get_package_specs(sys.platform, cuda_version, should_use_gpu=should_use_gpu)
    engines_directory = (cache_directory or get_cache_directory()) / "engines"
    prefix = engines_directory / f"llama.cpp-{variant}"
    completion_marker = prefix / ".complete"
    if not completion_marker.exists():
        with lock_directory(engines_directory, on_progress):
            if not completion_marker.exists():
                _install_packages(channel, specs, virtual_packages, prefix, on_progress)
                completion_marker.touch()
    [package_record] = prefix.glob("conda-meta/llama.cpp-*.json")
    _, version, build = package_record.stem.rsplit("-", 2)
    return InstalledEngine(prefix / "bin" / "llama-server", version, build)


def get_package_specs(
    platform: str, cuda_version: str | None, *, should_use_gpu: bool
) -> tuple[str, list[str]]:
    """Return the name of the build variant for this machine, and its package specs, best first."""
    if platform == "darwin":
        return "macos", ["llama.cpp"]
    if should_use_gpu and cuda_version:
        # The driver may be too old for every CUDA build. A new CUDA version is a new variant.
        return f"cuda-{cuda_version}", ["llama.cpp * cuda*", _CPU_BUILD_SPEC]
    return "cpu", [_CPU_BUILD_SPEC]


def _install_packages(
    channel: str,
    specs: list[str],
    virtual_packages: list[rattler.GenericVirtualPackage],
    prefix: Path,
    on_progress: ProgressCallback,
) -> None:
    # A prefix cannot be built elsewhere and renamed, because its files embed its path. So delete
    # the files of an interrupted install first. The package cache is preserved.
    shutil.rmtree(prefix, ignore_errors=True)
    on_progress(_PROGRESS_LABEL, 0, None)
    try:
        gateway = rattler.Gateway(cache_dir=prefix.parent / "index")
        records = asyncio.run(resolve_first_spec(channel, specs, virtual_packages, gateway))
        reporter = _InstallProgressReporter(records, on_progress)  # type: ignore[abstract]
        package_cache = prefix.parent / "packages"
        asyncio.run(rattler.install(records, prefix, cache_dir=package_cache, reporter=reporter))
    except (exceptions.GatewayError, exceptions.InstallerError) as error:
        raise InstallError(
            f"Cannot install llama.cpp from {channel}: {error}. Check the network and try again."
        ) from error


async def resolve_first_spec(
    channel: str,
    specs: Iterable[str],
    virtual_packages: list[rattler.GenericVirtualPackage],
    gateway: rattler.Gateway,
) -> list[rattler.RepoDataRecord]:
    """Return the packages for the first solvable of `specs`. Raise `InstallError` if none is."""
    for spec in specs:
        try:
            return await rattler.solve(
                [channel], [spec], gateway, virtual_packages=virtual_packages
            )
        except exceptions.SolverError:
            continue
    raise InstallError(
        f"{channel} has no llama.cpp for this machine. Start an engine yourself and give its URL."
    )


class _InstallProgressReporter(InstallerReporter):
    """Reports the downloaded bytes summed over all packages. rattler calls it from its threads."""

    def __init__(
        self, records: list[rattler.RepoDataRecord], on_progress: ProgressCallback
    ) -> None:
        self._package_names = [record.name.normalized for record in records]
        self._downloaded_bytes = [0] * len(records)
        self._total_bytes = sum(record.size or 0 for record in records)
        self._on_progress = on_progress

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return self._package_names.index(package_name)

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._downloaded_bytes[download_idx] = progress
        self._on_progress(_PROGRESS_LABEL, sum(self._downloaded_bytes), self._total_bytes)

    def on_transaction_complete(self) -> None:
        self._on_progress(_PROGRESS_LABEL, self._total_bytes, self._total_bytes)
