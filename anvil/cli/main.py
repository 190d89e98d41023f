"""The `anvil` command. A subcommand's module is imported only when it runs."""

from importlib import import_module

import click

from anvil import __version__
lazy from anvil.errors.config import ConfigError

# Section title -> command name -> summary. Each command is in the module of the same name.
HELP_SECTIONS = {
    "Run": {
        "up": "Serve a model, writing a config first if there is none.",
        "status": "Show aliases, tiers and their load.",
        "reload": "Apply the config file to the running services.",
        "drain": "Stop sending new requests to a tier or member.",
        "readmit": "Put a drained tier or member back in service.",
        "keys": "Add, list and revoke client keys.",
        "models": "Catalog models; load and unload recipes.",
    },
    "Use": {
        "launch": "Start a coding harness against the gateway.",
        "connect": "Print a harness's persistent configuration.",
        "route": "Show where a preset would send a request, and why.",
    },
    "Set up": {
        "init": "Write a config for this machine.",
        "deploy": "Write a Docker Compose deployment.",
        "check": "Validate a config.",
        "doctor": "Find problems with this machine and its tiers.",
    },
    "Measure": {
        "preflight": "Check that a tier answers correctly.",
        "benchmark": "Measure a tier's capacity.",
        "eval": "Measure quality per alias and work-class.",
        "promote": "Move an alias or apply a profile, based on evidence.",
        "rollback": "Undo the last promotion.",
    },
}
COMMANDS = tuple(name for section in HELP_SECTIONS.values() for name in section)


class LazyGroup(click.Group):
    """Imports subcommands on demand, and prints `OSError` and `ConfigError` without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"anvil.cli.commands.{cmd_name}")
        commands = (value for value in vars(module).values() if isinstance(value, click.Command))
        return next(command for command in commands if command.name == cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except OSError as error:
            path_prefix = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{path_prefix}{error.strerror or error}") from None
        except ConfigError as error:
            click.echo(error, err=True)
            ctx.exit(error.exit_status)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in HELP_SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:9}", summary) for name, summary in section.items()])


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="anvil")
def main() -> None:
    """One endpoint between coding harnesses and the models on your own hardware."""
