"""`anvil reload`."""

from pathlib import Path

import click

from anvil.cli.clients import create_multiplexer_client, create_operator_client
from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.output import echo_json
from anvil.cli.reactor_runner import run_with_reactor
from anvil.service_client.client import ServiceClientError
lazy from anvil.clocks import Reactor


@click.command()
@config_option
@json_option
def reload(config_path: Path | None, as_json: bool) -> None:
    """Apply the config file to the running gateway and multiplexer.

    No request is aborted, and a loaded recipe that has not changed keeps running.
    """
    config = load_cli_config(config_path)

    async def reload_services(reactor: Reactor) -> dict[str, str | None]:
        clients = {}
        if config.serves:  # Reloaded first, so that a new recipe exists before a tier requests it.
            clients["multiplexer"] = create_multiplexer_client(reactor, config)
        clients["gateway"] = create_operator_client(reactor, config)
        errors: dict[str, str | None] = {}
        for name, service_client in clients.items():
            try:
                await service_client.request_json("POST", "/v1/admin/reload")
                errors[name] = None
            except ServiceClientError as error:
                # A multiplexer with no recipes need not be running.
                is_optional = name == "multiplexer" and config.serves and not config.serves.recipes
                if not (is_optional and error.status is None):
                    errors[name] = str(error)
        return errors

    errors = run_with_reactor(reload_services)
    if as_json:
        echo_json(
            {name: {"reloaded": error is None, "error": error} for name, error in errors.items()}
        )
    elif reloaded_services := [name for name, error in errors.items() if error is None]:
        click.echo(f"Reloaded the {' and the '.join(reloaded_services)}.")
    failure_messages = [
        f"The {name} was not reloaded. {error}"
        for name, error in errors.items()
        if error is not None
    ]
    if failure_messages:
        raise click.ClickException("\n".join(failure_messages))
