"""The options and the gateway lookup that `anvil launch` and `anvil connect` share."""

from collections.abc import Callable
from pathlib import Path

import click
import msgspec
from attrs import evolve

from anvil.cli.clients import create_gateway_client, get_explicit_url
from anvil.cli.options import config_option, load_cli_config, url_option
from anvil.cli.reactor_runner import run_with_reactor
from anvil.config.addresses import get_root_url
from anvil.config.sections.server import ServerConfig
from anvil.harnesses.registry import HARNESS_ALIASES, HARNESSES
from anvil.harnesses.target import (
    KEY_VARIABLE,
    HarnessSetupError,
    HarnessTarget,
    ModelListEntry,
    ModelPreferences,
    choose_target,
)
lazy from anvil.clocks import Reactor
lazy from anvil.service_client.client import ServiceClientError

_CLIENT_KEY_HINT = (
    f"Put a client key in {KEY_VARIABLE}; `anvil keys add NAME` on the gateway creates one."
)


class HarnessChoice(click.Choice[str]):
    """A case-insensitive harness name or one of `HARNESS_ALIASES`."""

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(HARNESS_ALIASES.get(value.lower(), value.lower()), param, ctx)


def add_harness_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.argument("harness_name", metavar="HARNESS", type=HarnessChoice(HARNESSES)),
        click.option("--presets", is_flag=True, help="Fill the model slots with presets."),
        click.option("-m", "--model", "main", help="Default: llm.primary, else the first alias."),
        click.option("--small-model", "small", help="For titles, summaries and commit messages."),
        click.option("--planning-model", "planning", help="For plan mode."),
        config_option,
        url_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


def load_local_server_config(config_path: Path | None, url: str | None) -> ServerConfig | None:
    """Return the config's `[server]`, or None if the gateway is identified only by a URL."""
    return None if get_explicit_url(config_path, url) else load_cli_config(config_path).server


def find_target(
    config_path: Path | None, url: str | None, preferences: ModelPreferences
) -> HarnessTarget:
    """Query the gateway for its models, and select those that match `preferences`.

    Raise `HarnessSetupError` if the key is missing, invalid or the operator token.
    """

    async def fetch_target(reactor: Reactor) -> HarnessTarget:
        service_client = create_gateway_client(
            reactor, config_path, url, should_use_caller_token=True
        )
        try:
            listing = (await service_client.request_json("GET", "/v1/models"))["data"]
            models = msgspec.convert(listing, list[ModelListEntry])
        except msgspec.ValidationError, LookupError, TypeError:
            raise HarnessSetupError(
                f"{service_client.url} lists models, but not as anvil's gateway does."
            ) from None
        except ServiceClientError as error:
            if error.status != 401:
                raise
            reason = "refused the key" if service_client.token else "needs a key"
            raise HarnessSetupError(
                f"The gateway at {service_client.url} {reason}. {_CLIENT_KEY_HINT}"
            ) from None
        if service_client.token:
            key_info = await service_client.request_json("GET", "/v1/key")
            if key_info["name"] == "operator":
                raise HarnessSetupError(
                    f"That is the operator's token, which no harness may hold. {_CLIENT_KEY_HINT}"
                )
        return choose_target(service_client.url, service_client.token, models, preferences)

    return run_with_reactor(fetch_target)


def resolve_reachable_target(
    target: HarnessTarget, server: ServerConfig | None, *, should_prefer_public_url: bool
) -> HarnessTarget:
    """Replace the URL of `target` with `server.public_url` where the local one is unsuitable.

    Persistent settings may be copied to another machine, and no harness supports a Unix socket.
    """
    is_unix_socket = target.url.startswith("unix:")
    # A keyless gateway rejects every Host that is not a loopback name.
    should_replace_url = is_unix_socket or (should_prefer_public_url and target.key)
    if server and server.public_url and should_replace_url:
        return evolve(target, url=get_root_url(server.public_url))
    if is_unix_socket:
        raise HarnessSetupError(
            "A harness cannot use a Unix socket. Set server.public_url or give --url."
        )
    return target
