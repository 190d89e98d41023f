"""`anvil doctor`."""

from collections.abc import Iterator
from pathlib import Path

import click
from attrs import asdict

from anvil.cli.commands.check import collect_warnings
from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.output import echo_json
from anvil.cli.reactor_runner import run_with_reactor
from anvil.config.sections.root import Config
from anvil.errors.config import ConfigError
from anvil.provisioning.doctor import machine, network
from anvil.provisioning.doctor.machine import DoctorFinding
lazy from anvil.clocks import Reactor

LEVEL_COLORS = frozendict(ok="green", warn="yellow", fail="red")


@click.command()
@config_option
@json_option
@click.pass_context
def doctor(context: click.Context, config_path: Path | None, as_json: bool) -> None:
    """Check the config, this machine and each tier. No model is loaded or sent a prompt.

    The exit status is 1 if a check fails, and 0 if there are only warnings.
    """
    findings = []
    for finding in _run_checks(config_path):
        findings.append(finding)
        if not as_json:
            _print_finding(finding)
    has_failed = any(finding.level == "fail" for finding in findings)
    if as_json:
        echo_json({"passed": not has_failed, "findings": list(map(asdict, findings))})
    context.exit(int(has_failed))


def _run_checks(config_path: Path | None) -> Iterator[DoctorFinding]:
    try:
        config = load_cli_config(config_path)
    except ConfigError as error:
        for issue in error.issues:
            yield DoctorFinding("fail", "config", str(issue), f"Write or correct {error.path}.")
        yield from machine.check_machine(None)
        return
    yield DoctorFinding("ok", "config", str(config.path))
    for issue in collect_warnings(config):
        is_secret = issue.key.endswith("auth_env")
        remedy = "Set it in the gateway's environment." if is_secret else f"See {config.path}."
        yield DoctorFinding("warn", issue.key, issue.message, remedy)
    yield from machine.check_machine(config)
    yield from run_with_reactor(lambda reactor: _run_network_checks(reactor, config))


async def _run_network_checks(reactor: Reactor, config: Config) -> list[DoctorFinding]:
    return [
        *await network.check_ports(reactor, config),
        *await network.check_tiers(reactor, config),
    ]


def _print_finding(finding: DoctorFinding) -> None:
    level = click.style(f"{finding.level:4}", fg=LEVEL_COLORS[finding.level])
    click.echo(f"{level}  {finding.subject}: {finding.message}")
    if finding.remedy:
        click.echo(f"      {finding.remedy}")
