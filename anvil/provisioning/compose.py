"""Generation of a Docker Compose deployment: the gateway, and a container per placement."""

import json
import secrets
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import yaml
from attrs import frozen

from anvil import __version__
from anvil.config.editor import create_config
from anvil.models.cards import list_model_files
from anvil.models.catalog import compute_files_digest
from anvil.provisioning import config_generation, engine_flags
from anvil.provisioning.runtimes import RUNTIMES
from anvil.provisioning.sizing import Placement, PlacementError
from anvil.storage.atomic_files import write_file_atomically

COPIER_IMAGE = "busybox:1.37.0"
GATEWAY_PORT = 26845
ENGINE_PORT = 8000
TOKEN_VARIABLES = ("ANVIL_TOKEN", "ANVIL_ADMIN_TOKEN")
COMPOSE_FILE, CONFIG_FILE, TOKEN_FILE = "compose.yaml", "config/anvil.toml", ".env"

# The directory is renamed only when it is complete, so an interrupted copy restarts.
COPY_ONCE_SCRIPT = (
    '[ -d "$1" ] || { rm -rf "$1.part" && cp -r /source "$1.part" && mv "$1.part" "$1"; }'
)

YamlMapping = dict[str, Any]


class DeploymentError(Exception):
    """The deployment cannot be written. The message gives the cause and a remedy."""


@frozen(kw_only=True)
class Deployment:
    placements: Sequence[Placement]
    source: str  # A checkout or git URL with the gateway's Dockerfile.
    host: str = "127.0.0.1"
    port: int = GATEWAY_PORT


def find_installed_source() -> str | None:
    """Return the checkout or git URL that anvil was installed from, or None."""
    origin = json.loads(distribution("anvil").read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        return f"{origin['url'].removesuffix('.git')}.git#{origin['vcs_info']['commit_id']}"
    return unquote(urlsplit(origin["url"]).path) if "dir_info" in origin else None


def write_deployment(
    deployment: Deployment, output_directory: Path, *, should_overwrite: bool = False
) -> None:
    """Write the Compose file, the gateway's config and the tokens to `output_directory`.

    Existing tokens are preserved, because clients use them. Raise `PlacementError` if placements
    share a device, and `DeploymentError` if a file cannot be written or would be replaced without
    `should_overwrite`.
    """
    _require_exclusive_devices(deployment.placements)
    existing_files = [
        name for name in (COMPOSE_FILE, CONFIG_FILE) if (output_directory / name).exists()
    ]
    if existing_files and not should_overwrite:
        raise DeploymentError(
            f"{output_directory / existing_files[0]} already exists; pass --force to replace it"
        )
    text = yaml.safe_dump(
        _escape_interpolation(_build_project(deployment)), sort_keys=False, width=100
    )
    try:
        _add_tokens(output_directory / TOKEN_FILE)
        config_path = output_directory / CONFIG_FILE
        create_config(config_path, _generate_gateway_config(deployment), overwrite=True)
        config_path.parent.chmod(0o755)  # The container's user is not the operator.
        write_file_atomically(output_directory / COMPOSE_FILE, text, mode=0o644)
    except OSError as error:
        raise DeploymentError(f"{output_directory} cannot be written: {error.strerror}") from None


def _require_exclusive_devices(placements: Sequence[Placement]) -> None:
    devices = [
        device_id
        for placement in placements
        for device_id in [gpu.id for gpu in placement.gpus] or ["the CPU"]
    ]
    if shared_device := next((device for device in devices if devices.count(device) > 1), None):
        raise PlacementError(
            f"Compose runs every model at once, and these would share {shared_device}. "
            "Name fewer models, or use `anvil init`, which swaps models on demand."
        )


def _add_tokens(path: Path) -> None:
    lines = path.read_text("utf-8-sig").splitlines() if path.exists() else []
    defined_names = {line.partition("=")[0].removeprefix("export ").strip() for line in lines}
    if new_lines := [
        f"{name}={secrets.token_hex(32)}" for name in TOKEN_VARIABLES if name not in defined_names
    ]:
        write_file_atomically(path, "\n".join([*lines, *new_lines, ""]))
    path.chmod(0o600)


def _generate_gateway_config(deployment: Deployment) -> str:
    server = {
        "listen": f"0.0.0.0:{GATEWAY_PORT}",
        "state_dir": "/var/lib/anvil",
        "auth_env": TOKEN_VARIABLES[0],
        "admin_auth_env": TOKEN_VARIABLES[1],
    }
    tiers = [
        config_generation.build_placement_tier(
            placement, f"http://{_get_service_name(placement)}:{ENGINE_PORT}/v1"
        )
        | {"max_concurrency": placement.slot_count}
        for placement in deployment.placements
    ]
    return config_generation.render_config(server, tiers)


def _build_project(deployment: Deployment) -> YamlMapping:
    services = {"gateway": _build_gateway_service(deployment)}
    for placement in deployment.placements:
        copier_name = f"copy-{placement.id}"
        weights_path = f"/weights/{compute_files_digest(placement.model_card.path)}"
        if sum(other.model_card == placement.model_card for other in deployment.placements) > 1:
            copier_name = "copy-weights"
        services[_get_service_name(placement)] = _build_engine_service(
            placement, copier_name, weights_path
        )
        services[copier_name] = _build_copier_service(placement, weights_path)
    return {"name": "anvil", "services": services, "volumes": {"state": {}, "weights": {}}}


def _get_service_name(placement: Placement) -> str:
    return f"engine-{placement.id}"


def _build_gateway_service(deployment: Deployment) -> YamlMapping:
    port_binding = {"host_ip": deployment.host, "published": str(deployment.port)}
    return {
        "image": f"anvil-gateway:{__version__}",
        "build": {"context": deployment.source},
        "pull_policy": "build",  # An image with this name in a registry would not be anvil's.
        "restart": "unless-stopped",
        "stop_grace_period": "75s",  # Above server.shutdown_timeout_s, so that responses finish.
        "env_file": [TOKEN_FILE],
        "ports": [{**port_binding, "target": GATEWAY_PORT}],
        # Mount the directory, because anvil replaces the config file when it edits it.
        "volumes": ["./config:/etc/anvil:ro", "state:/var/lib/anvil"],
    }


def _build_engine_service(placement: Placement, copier_name: str, weights_path: str) -> YamlMapping:
    model_card, runtime = placement.model_card, RUNTIMES[placement.engine]
    model_path = (
        f"{weights_path}/{model_card.path.name}" if model_card.format == "gguf" else weights_path
    )
    service: YamlMapping = {
        "image": runtime.gpu_image if placement.gpus else runtime.cpu_image,
        "command": engine_flags.build_arguments(placement, model_path, "0.0.0.0", str(ENGINE_PORT)),
        "restart": "unless-stopped",
        "depends_on": {copier_name: {"condition": "service_completed_successfully"}},
        "volumes": ["weights:/weights:ro"],
        **runtime.compose_options,
    }
    if placement.gpus:
        uuids = [gpu.uuid for gpu in placement.gpus]
        device = {"driver": "nvidia", "device_ids": uuids, "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [device]}}}
    return service


def _build_copier_service(placement: Placement, weights_path: str) -> YamlMapping:
    """Return the service that copies the model's files to `weights_path` in the volume.

    Each file is mounted separately, because those in a Hugging Face cache are symbolic links to
    another directory.
    """
    mounts = [
        {
            "type": "bind",
            "source": str(file.resolve()),
            "target": f"/source/{file.name}",
            "read_only": True,
        }
        for file in list_model_files(placement.model_card.path)
    ]
    return {
        "image": COPIER_IMAGE,
        "command": ["sh", "-c", COPY_ONCE_SCRIPT, "sh", weights_path],
        "network_mode": "none",
        "volumes": ["weights:/weights", *mounts],
    }


def _escape_interpolation(value: Any) -> Any:
    """Escape `$` in all strings of `value`: Compose expands `$NAME` even in file names."""
    if isinstance(value, dict):
        return {key: _escape_interpolation(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_interpolation(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
