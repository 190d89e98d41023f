"""`anvil status`: the gateway's state for the owner, or one key's models, usage and queue."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import click
from rich.console import RenderableType

from anvil.cli.clients import create_gateway_client
from anvil.cli.commands.keys import build_keys_table
from anvil.cli.options import config_option, json_option, url_option
from anvil.cli.output import echo_json, sanitize_text
from anvil.cli.reactor_runner import run_with_reactor
from anvil.cli.tables import build_table, print_renderable
from anvil.service_client.client import ServiceClientError
lazy from anvil.clocks import Reactor


@click.command()
@config_option
@url_option
@json_option
def status(config_path: Path | None, url: str | None, as_json: bool) -> None:
    """Show aliases, tiers and their load. With a client key: its models, usage and queue."""

    async def fetch_report(reactor: Reactor) -> Any:
        service_client = create_gateway_client(reactor, config_path, url)
        try:
            report = await service_client.request_json("GET", "/v1/router/status")
            extra_fields = {"recent": await service_client.request_json("GET", "/v1/stats")}
        except ServiceClientError as error:
            if error.code != "permission_denied":
                raise
            report = await service_client.request_json("GET", "/v1/key")
            models = await service_client.request_json("GET", "/v1/models")
            extra_fields = {"available_models": models["data"]}
        return {"url": service_client.url, **report, **extra_fields}

    report = run_with_reactor(fetch_report)
    if as_json:
        echo_json(report)
        return
    render_sections = _render_key_status if report["object"] == "key" else _render_gateway_status
    for index, section in enumerate(render_sections(report)):
        if index:
            click.echo()
        print_renderable(section)


def _render_gateway_status(report: Any) -> Iterator[RenderableType]:
    uptime = timedelta(seconds=int(report["uptime_seconds"]))
    yield sanitize_text(f"anvil {report['package_version']} at {report['url']}, up {uptime}")
    rows: list[tuple[object, ...]] = []
    notes = []
    if report["cluster"] and not report["cluster"]["reachable"]:
        notes.append(
            "Valkey cannot be reached, so requests that are subject to a limit are refused."
        )
    for tier in report["tiers"]:
        context = f"{tier['context_limit']:,}" if tier["context_limit"] else "-"
        model_cells = (", ".join(tier["aliases"]) or "-", tier["model"] or "-", context)
        rows.append(
            (tier["id"], tier["state"], *model_cells, _format_load(tier), tier["queued_requests"])
        )
        notes += _format_notes(tier["id"], tier, should_show_error=not tier["replicated"])
        for member in tier["members"] if tier["replicated"] else ():
            rows.append(
                (f"  {member['id']}", member["state"], "", "", "", _format_load(member), "")
            )
            notes += _format_notes(f"{tier['id']}/{member['id']}", member, should_show_error=True)
    titles = ("Tier", "State", "Aliases", "Model", "Context", "Busy", "Queued")
    yield build_table(titles, rows) if rows else "No tier is configured."
    if notes:
        yield "\n".join(map(sanitize_text, notes))
    yield _format_recent_stats(report["recent"])


def _render_key_status(report: Any) -> Iterator[RenderableType]:
    yield f"anvil at {report['url']}"
    yield build_keys_table([report])
    rows = []
    for model in report["available_models"]:
        context = f"{model['context_window']:,}" if model["context_window"] else "-"
        rows.append((model["id"], "up" if model["available"] else "down", context))
    yield build_table(("Model", "State", "Context"), rows)
    queue_lines = [
        f"Waiting for {position['tier']}: {position['place']} of {position['of']}."
        for position in report["queue"]
    ]
    yield "\n".join(map(sanitize_text, queue_lines)) or "None of your requests is waiting."


def _format_load(target: Any) -> str:
    active_count = target["active_requests"] + target["active_elsewhere"]
    max_concurrency = target["max_concurrency"]
    return f"{active_count}/{max_concurrency}" if max_concurrency else str(active_count)


def _format_notes(name: str, target: Any, *, should_show_error: bool) -> Iterator[str]:
    if target["drain_reason"]:
        yield f"{name} is drained ({target['drain_reason']}); `anvil readmit {name}` undoes it."
    if should_show_error and not target["ready"]:
        yield f"{name} is down: {target['message']} ({target['reason']})."
    if budget := target.get("budget"):
        yield f"{name} spent ${budget['spent_usd']:.2f} of ${budget['max_usd_per_day']:g} today."


def _format_recent_stats(stats: Any) -> str:
    if not stats["count"]:
        return "No requests yet."
    parts = [
        f"{stats['requests']['failed']} failed",
        f"{stats['tokens']['prompt']:,} tokens in ({stats['tokens']['cached']:,} cached)",
        f"{stats['tokens']['completion']:,} out",
    ]
    if (median_ms := stats["first_token_ms"]["p50"]) is not None:
        parts.append(f"median first token {median_ms / 1000:.2f} s")
    return f"Last {stats['count']} requests: {', '.join(parts)}."
