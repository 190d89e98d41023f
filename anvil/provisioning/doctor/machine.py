"""The checks of `anvil doctor` that need no network."""

import errno
import os
import re
import shutil
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from attrs import frozen

from anvil.config.addresses import parse_host_and_port
from anvil.config.capabilities import get_program_profile
from anvil.config.sections.root import Config
from anvil.config.sections.serves import RecipeConfig
from anvil.models.cache import get_cache_directory
from anvil.models.catalog import get_hub_cache_directory
from anvil.provisioning import hardware
from anvil.provisioning.hardware import DetectedGpu, SystemCommandError

LOW_DISK_GIB = 5
MIN_DRIVER_VERSION = 570  # For CUDA 12.8, which llama.cpp's images are built on.
MOUNTS_PATH = Path("/proc/mounts")
SHARED_POOL_WARNING = "its slots share one pool, so two requests that each fit can fail together"
SHARED_POOL_REMEDY = "Give llama-server -np N, and no -kvu."

FindingLevel = Literal["ok", "warn", "fail"]


@frozen
class DoctorFinding:
    level: FindingLevel
    subject: str
    message: str
    remedy: str | None = None


def check_machine(config: Config | None) -> Iterator[DoctorFinding]:
    """Yield the findings of all local checks. If `config` is None, skip those that need it."""
    yield from check_gpus(config)
    yield check_docker()
    directories = {"model cache": get_cache_directory()}
    if config:
        directories["state_dir"] = config.server.state_dir
    yield from (check_directory(subject, path) for subject, path in directories.items())
    used_paths = [*directories.values(), get_hub_cache_directory()]
    if config and config.serves:
        yield from check_recipes(config.serves.recipes, config.path.parent)
        used_paths += [
            file
            for recipe in config.serves.recipes
            for file in list_weight_files(recipe, config.path.parent)
        ]
    if MOUNTS_PATH.exists():
        yield from check_mounts(used_paths, MOUNTS_PATH.read_text(errors="replace"))


def check_gpus(config: Config | None) -> Iterator[DoctorFinding]:
    try:
        machine = hardware.detect_hardware()
    except SystemCommandError as error:
        yield DoctorFinding("fail", "gpu", str(error), "Reinstall the NVIDIA driver, then reboot.")
        return
    yield DoctorFinding("ok", "memory", f"{machine.ram_mib / 1024:.0f} GiB of RAM")
    if not machine.gpus:
        remedy = "Models will run on the CPU. If there is an NVIDIA GPU, install its driver."
        yield DoctorFinding("warn", "gpu", "nvidia-smi reports no GPU", remedy)
    yield from map(_check_driver, machine.gpus)
    detected_uuids = {gpu.uuid for gpu in machine.gpus}
    for gpu in config.serves.gpus if config and config.serves else ():
        # nvidia-smi's query lists physical GPUs, and not their MIG instances.
        if gpu.uuid and gpu.uuid.startswith("GPU-") and gpu.uuid not in detected_uuids:
            remedy = "Put its UUID from `nvidia-smi -L` in [[serves.gpus]]."
            yield DoctorFinding("fail", gpu.id, f"{gpu.uuid} is not in this machine", remedy)


def _check_driver(gpu: DetectedGpu) -> DoctorFinding:
    message = f"{gpu.name}, {gpu.memory_mib} MiB, driver {gpu.driver}, {gpu.uuid}"
    major_version = gpu.driver.partition(".")[0]
    if major_version.isdecimal() and int(major_version) < MIN_DRIVER_VERSION:
        return DoctorFinding(
            "warn", gpu.id, message, f"Update the driver to {MIN_DRIVER_VERSION} or later."
        )
    return DoctorFinding("ok", gpu.id, message)


def check_docker() -> DoctorFinding:
    """Check Docker and Compose. The level is never `fail`: only `anvil deploy` needs them."""
    remedy = "Install Docker's Compose plugin."
    try:
        compose_version = hardware.run_system_command(["docker", "compose", "version", "--short"])
        if compose_version is None:
            return DoctorFinding("ok", "docker", "not installed; only `anvil deploy` needs it")
        remedy = "Start Docker, and put this user in the docker group."
        runtimes = (
            hardware.run_system_command(["docker", "info", "--format", "{{json .Runtimes}}"]) or ""
        )
    except SystemCommandError as error:
        return DoctorFinding("warn", "docker", str(error), remedy)
    if shutil.which("nvidia-smi") and "nvidia" not in runtimes:
        remedy = "Install the NVIDIA Container Toolkit; run `nvidia-ctk runtime configure`."
        return DoctorFinding("warn", "docker", "has no NVIDIA runtime", remedy)
    return DoctorFinding("ok", "docker", f"Compose {compose_version.strip()}")


def check_directory(subject: str, path: Path) -> DoctorFinding:
    """Check that `path`, which may not exist yet, is writable and has free space."""
    existing_ancestor = next(
        candidate for candidate in (path, *path.parents) if os.access(candidate, os.F_OK)
    )
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        remedy = "Run as the user that the service runs as, or choose another directory."
        return DoctorFinding("fail", subject, f"{path} cannot be written by this user", remedy)
    free_gib = shutil.disk_usage(existing_ancestor).free / 2**30
    message = f"{free_gib:.1f} GiB free at {path}"
    if free_gib < LOW_DISK_GIB:
        return DoctorFinding(
            "warn", subject, message, "Free some space, or choose another directory."
        )
    return DoctorFinding("ok", subject, message)


def check_mounts(paths: Iterable[Path], mounts: str) -> Iterator[DoctorFinding]:
    """Yield a warning for each of `paths` on a Windows drive, which WSL2 reads slowly.

    `mounts` is the content of /proc/mounts.
    """
    rows = (line.split() for line in mounts.splitlines())
    mount_types = {Path(row[1].replace(r"\040", " ")): " ".join(row[2:4]) for row in rows}
    for path in dict.fromkeys(Path(os.path.realpath(candidate)) for candidate in paths):
        mount_points = (ancestor for ancestor in (path, *path.parents) if ancestor in mount_types)
        mount_type = next((mount_types[mount_point] for mount_point in mount_points), "")
        if "drvfs" in mount_type:
            remedy = "Move it into the Linux filesystem, such as under your home directory."
            yield DoctorFinding(
                "warn", "wsl2", f"{path} is on a Windows drive, which is slow", remedy
            )


def is_address_in_use(listen: str) -> bool:
    """Return whether the HOST:PORT `listen` is in use. Raise `OSError` for other bind errors."""
    host, port = parse_host_and_port(listen) or ("", 0)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return True
    return False


def check_recipes(
    recipes: Iterable[RecipeConfig], config_directory: Path
) -> Iterator[DoctorFinding]:
    for recipe in recipes:
        subject, program = f"recipe {recipe.id}", recipe.command[0]
        program_path = shutil.which(
            config_directory / program if "/" in program else program, path=recipe.env.get("PATH")
        )
        if program_path is None:
            remedy = "Install it, or give its absolute path in the recipe's command."
            yield DoctorFinding(
                "fail", subject, f"{program} was not found, or is not executable", remedy
            )
        for file in list_weight_files(recipe, config_directory):
            if not os.access(file, os.R_OK):
                remedy = "Correct the path in the recipe's command."
                yield DoctorFinding("fail", subject, f"{file} cannot be read", remedy)
        if get_program_profile(program).shared_pool_slots and _has_shared_kv_pool(recipe):
            yield DoctorFinding("warn", subject, SHARED_POOL_WARNING, SHARED_POOL_REMEDY)


def list_weight_files(recipe: RecipeConfig, config_directory: Path) -> list[Path]:
    """Return the GGUF files in the recipe's command. A container's are omitted.

    Paths in a container's command are not paths on the host.
    """
    is_host_process = get_program_profile(recipe.command[0]).requires_model_file
    return [config_directory / recipe.weights] if is_host_process and recipe.weights else []


def _has_shared_kv_pool(recipe: RecipeConfig) -> bool:
    slots = recipe.get_option("-np", "--parallel") or recipe.env.get("LLAMA_ARG_N_PARALLEL")
    if slots == "1" or recipe.max_concurrency == 1:
        return False
    slots_match = re.fullmatch(r"\d+", slots or "")
    return not slots_match or not {"-kvu", "--kv-unified"}.isdisjoint(recipe.command)
