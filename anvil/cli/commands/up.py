"""`anvil up`."""

import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import click
from twisted.internet.defer import CancelledError

from anvil.cli import engine_discovery
from anvil.cli.foreground import ForegroundSupervisor, ServiceExitedError
from anvil.cli.options import config_option
from anvil.cli.reactor_runner import run_with_reactor
from anvil.config.loader import get_default_config_path, load_config
from anvil.config.sections.root import Config
from anvil.models.downloads.weights import STARTER_MODEL
from anvil.service_client.client import get_local_url
lazy from anvil.cli.initial_config import InitialConfigOptions, write_config
lazy from anvil.clocks import Reactor

STARTER_WARNING = """\
The starter model shows that everything works, but it is too small for agent work.
For that, run `anvil up --model OWNER/REPO[:QUANT]` (or FILE.gguf).
In a checkout, that is `make run ARGS='--model OWNER/REPO[:QUANT]'`."""


@click.command()
@config_option
@engine_discovery.engine_option
@engine_discovery.auth_option
@engine_discovery.search_option
@click.option("--model", metavar="MODEL", help="FILE.gguf or OWNER/REPO[:QUANT], for llama.cpp.")
@click.option("--listen", metavar="HOST:PORT", help="The gateway's address in a new config.")
@click.option(
    "--serves-listen", metavar="HOST:PORT", help="The multiplexer's address in a new config."
)
@click.option(
    "--force",
    "should_overwrite",
    is_flag=True,
    help="Write a new config over one that you have edited.",
)
def up(config_path: Path | None, should_overwrite: bool, **options: Any) -> None:
    """Run the gateway, and the multiplexer if there are recipes, until Ctrl-C.

    With no config it writes one: for the engines that are running, or else for a small starter
    model on llama.cpp, both of which it downloads.
    """
    path = config_path or get_default_config_path()
    # `search_urls` may come from the environment, so it does not request a new config.
    has_new_config_options = any(value for name, value in options.items() if name != "search_urls")
    if should_overwrite or has_new_config_options or not path.exists():
        write_config(path, InitialConfigOptions(**options), should_overwrite=should_overwrite)
        # A new process frees the memory of a model conversion, and can run the reactor again.
        os.execv(sys.executable, [sys.executable, "-P", "-m", "anvil", "up", "-c", str(path)])
    config = load_config(path)
    run_with_reactor(lambda reactor: _run_services(reactor, config))


async def _run_services(reactor: Reactor, config: Config) -> None:
    services = ForegroundSupervisor(reactor, config, lambda line: click.echo(line, err=True))
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Not under nohup.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        click.echo(_format_startup_message(config, await services.start_services()))
        await services.wait_for_exit()
    except ServiceExitedError as error:
        raise click.ClickException(str(error)) from None
    except CancelledError:
        click.echo("\nStopping once open requests have ended. Ctrl-C again aborts them.", err=True)
    finally:
        signal.signal(signal.SIGINT, lambda *_: services.kill_stopping_service())
        await services.stop_services()


def _format_startup_message(config: Config, url: str) -> str:
    aliases = list(config.router.model_routes)
    recipes = config.serves.recipes if config.serves else ()
    is_starter_model = any(
        STARTER_MODEL.partition("/")[2] in argument
        for recipe in recipes
        for argument in recipe.command
    )
    lines = [f"\nanvil is listening on {url}, with the config {config.path}"]
    if aliases:
        alias = "llm.primary" if "llm.primary" in aliases else aliases[0]
        lines += [f"Models: {', '.join(aliases)}", "\nTry, in another terminal:\n"]
        lines.append(f"  {_format_curl_example(config, url, alias)}\n")
        lines.append(f"  {_format_command_line(config, 'status')}")
        if is_starter_model:
            lines.append(f"\n{STARTER_WARNING}")
        else:
            lines.append(f"  {_format_command_line(config, 'launch')} claude")
    return "\n".join([*lines, "\nCtrl-C stops it.\n"])


def _format_curl_example(config: Config, url: str, alias: str) -> str:
    scheme, _, address = url.partition(":")
    if scheme == "unix":
        target = f"--unix-socket {shlex.quote(address)} http://localhost"
    else:
        target = get_local_url(address.removeprefix("//"), Path()).replace("http", scheme, 1)
    message = {"role": "user", "content": "What is the capital of France?"}
    token_variable = config.server.auth_env
    parts = [
        f"curl {target}/v1/chat/completions -H 'Content-Type: application/json'",
        *([f'-H "Authorization: Bearer ${token_variable}"'] if token_variable else []),
        f"-d {shlex.quote(json.dumps({'model': alias, 'messages': [message]}))}",
    ]
    return " \\\n    ".join(parts)


def _format_command_line(config: Config, command: str) -> str:
    """Return the command line for `command`. After `make run`, anvil is not on the PATH."""
    program = "anvil" if shutil.which("anvil") else str(Path(sys.prefix, "bin/anvil"))
    is_default_config = config.path == get_default_config_path().absolute()
    config_arguments = () if is_default_config else ("-c", str(config.path))
    return shlex.join([program, command, *config_arguments])
