"""`anvil keys`: management of client keys, one for each person or program."""

import re
import shlex
import socket
import time
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
from rich.table import Table

from anvil.cli.clients import create_operator_client
from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.output import echo_json
from anvil.cli.reactor_runner import run_with_reactor
from anvil.cli.tables import build_table, print_renderable
from anvil.config.addresses import get_host, get_root_url, is_loopback, parse_host_and_port
from anvil.config.sections.root import Config
from anvil.service_client.client import get_local_url

KEYS_PATH = "/v1/admin/keys"
SECONDS_PER_UNIT = frozendict(h=3600, d=86400, w=7 * 86400)
LIMIT_RANGE = click.IntRange(1, 1_000_000)


def _parse_expiry(_context: object, _option: object, text: str | None) -> float | None:
    if text is None:
        return None
    if duration_match := re.fullmatch(r"([0-9]{1,5})([hdw])", text.strip().lower()):
        return time.time() + int(duration_match[1]) * SECONDS_PER_UNIT[duration_match[2]]
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except ValueError, OverflowError:
        raise click.BadParameter("give a duration such as 12h, 30d or 8w, or YYYY-MM-DD") from None


@click.group()
def keys() -> None:
    """Add, list and revoke client keys. Changes take effect immediately."""


@keys.command("add")
@click.argument("name")
@click.option(
    "-m", "--model", "models", multiple=True, help="An alias or preset it may use. Default: all."
)
@click.option(
    "--expires",
    "expires_at",
    callback=_parse_expiry,
    help="A duration (12h, 30d, 8w), or a date at whose start the key expires.",
)
@click.option(
    "--concurrency", "max_concurrency", type=LIMIT_RANGE, help="Maximum concurrent requests."
)
@click.option(
    "--rate", "requests_per_minute", type=LIMIT_RANGE, help="Maximum requests in any minute."
)
@click.option("--cloud", "can_use_cloud", is_flag=True, help="Allow cloud tiers, which cost money.")
@click.option(
    "--capture", "should_capture", is_flag=True, help="Allow capturing its prompts for evals."
)
@config_option
@json_option
def add_key(
    name: str,
    models: tuple[str, ...],
    expires_at: float | None,
    max_concurrency: int | None,
    requests_per_minute: int | None,
    can_use_cloud: bool,
    should_capture: bool,
    config_path: Path | None,
    as_json: bool,
) -> None:
    """Create a key for NAME, and print the shell commands that use it."""
    config = load_cli_config(config_path)
    permissions = {
        "name": name,
        "models": [model for model_list in models for model in model_list.split(",")] or None,
        "expires_at": expires_at,
        "max_concurrency": max_concurrency,
        "requests_per_minute": requests_per_minute,
        "cloud": can_use_cloud,
        "capture": should_capture,
    }
    url = _get_client_url(config)
    created_key = _call_gateway(config, "POST", KEYS_PATH, permissions)
    if as_json:
        echo_json({**created_key, "url": url})
    else:
        click.echo(
            f"Send this to {name}. The key is not stored, and is shown only now.\n", err=True
        )
        click.echo(_format_shell_snippet(url, created_key))
    if url.startswith("unix:") or is_loopback(get_host(url)):
        click.echo("\nOnly this machine can use that address; see server.public_url.", err=True)
    if created_key["was_keyless"]:
        click.echo(
            "\nThis gateway now needs a token from every caller, you included. "
            "Add a key for yourself, and export it as ANVIL_KEY.",
            err=True,
        )


@keys.command("list")
@config_option
@json_option
def list_keys(config_path: Path | None, as_json: bool) -> None:
    """Show each key's permissions and usage."""
    rows = _call_gateway(load_cli_config(config_path), "GET", KEYS_PATH)["data"]
    if as_json:
        echo_json(rows)
    elif rows:
        print_renderable(build_keys_table(rows))
    else:
        click.echo("There are no keys. `anvil keys add NAME` creates one.")


@keys.command("revoke")
@click.argument("name")
@config_option
@json_option
def revoke_key(name: str, config_path: Path | None, as_json: bool) -> None:
    """Revoke NAME's key. Its open requests finish."""
    path = f"{KEYS_PATH}/{quote(name, safe='')}"
    row = _call_gateway(load_cli_config(config_path), "DELETE", path)
    if as_json:
        echo_json(row)
    else:
        click.echo(f"{name}'s key is revoked.")


def build_keys_table(rows: list[Any]) -> Table:
    table = build_table(("Key", "State", "May use", "Requests", "In", "Out", "Cost"))
    for column in table.columns[3:]:
        column.justify = "right"
    for row in rows:
        usage, state = row["usage"], row.get("state", "active")
        if state == "active" and row["expires_at"]:
            state = f"until {datetime.fromtimestamp(row['expires_at']):%Y-%m-%d %H:%M}"
        table.add_row(
            row["name"],
            state,
            _format_permissions(row),
            *(f"{usage[key]:,}" for key in ("requests", "prompt_tokens", "completion_tokens")),
            f"${usage['cost_usd']:.2f}",
            style=None if row.get("state", "active") == "active" else "dim",
        )
    return table


def _format_permissions(permissions: Any) -> str:
    parts = [
        ", ".join(permissions["models"] or ["any model"]),
        permissions["cloud"] and "cloud",
        permissions["capture"] and "capture",
        permissions["max_concurrency"] and f"{permissions['max_concurrency']} at once",
        permissions["requests_per_minute"] and f"{permissions['requests_per_minute']} a minute",
    ]
    return "; ".join(filter(None, parts))


def _format_shell_snippet(url: str, created_key: Any) -> str:
    """Return commands to paste. They have no comments, which an interactive zsh would run."""
    return (
        f"export ANVIL_URL={shlex.quote(url)}\n"
        f"export ANVIL_KEY={created_key['key']}\n"
        'curl -H "Authorization: Bearer $ANVIL_KEY" "$ANVIL_URL/v1/models"'
    )


def _get_client_url(config: Config) -> str:
    server = config.server
    if server.public_url:
        return get_root_url(server.public_url)
    address = parse_host_and_port(server.listen)
    if address and address[0] in ("0.0.0.0", "::"):
        return f"http://{socket.gethostname()}:{address[1]}"
    return get_local_url(server.listen, config.path.parent)


def _call_gateway(config: Config, method: str, path: str, body: object = None) -> Any:
    return run_with_reactor(
        lambda reactor: create_operator_client(reactor, config).request_json(method, path, body)
    )
