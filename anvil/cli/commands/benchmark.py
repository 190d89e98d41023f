"""`anvil benchmark`."""

from pathlib import Path
from typing import Any

import click

from anvil.cli.measurement import echo_document, run_with_progress, yes_option
from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.tables import echo_table
from anvil.evidence import benchmark
from anvil.evidence.client import EvidenceClient, ProgressCallbacks

_DEFAULT_LOAD = benchmark.BenchmarkLoad()
# Title -> (field of `ConcurrencyLevel`, format string).
_COLUMNS = {
    "At once": ("concurrency", "{}"),
    "Done": ("completed", "{}"),
    "Tokens/s": ("tokens_per_s", "{:.1f}"),
    "Per stream": ("stream_tokens_per_s", "{:.1f}"),
    "Cached": ("cache_hit_rate", "{:.0%}"),
    "First p50": ("first_token_p50_s", "{:.2f} s"),
    "p95": ("first_token_p95_s", "{:.2f} s"),
    "Total p50": ("total_p50_s", "{:.2f} s"),
    "p95 ": ("total_p95_s", "{:.2f} s"),
}


@click.command("benchmark", context_settings={"show_default": True})
@click.argument("tier")
@click.option(
    "--up-to",
    type=click.IntRange(1, 256),
    help="The highest concurrency. Default: the tier's limit, else twice its slots.",
)
@click.option(
    "--turns",
    type=click.IntRange(1, 100),
    default=_DEFAULT_LOAD.turns,
    help="Turns in each agent's conversation.",
)
@click.option(
    "--prompt-tokens",
    type=click.IntRange(100, 1_000_000),
    default=_DEFAULT_LOAD.prompt_tokens,
    help="The prompt size at the last turn.",
)
@click.option("--output-tokens", type=click.IntRange(2, 65536), default=_DEFAULT_LOAD.output_tokens)
@click.option("--seed", default=_DEFAULT_LOAD.seed)
@yes_option
@config_option
@json_option
def benchmark_command(
    tier: str, is_cost_accepted: bool, config_path: Path | None, as_json: bool, **load_options: Any
) -> None:
    """Measure TIER's capacity over rising concurrency, and recommend max_concurrency.

    The exit status is 1 if any request fails.
    """

    async def run_measurement(
        client: EvidenceClient, callbacks: ProgressCallbacks
    ) -> benchmark.BenchmarkResult:
        tier_state = (await client.fetch_serving_state()).get_tier(tier)
        load = benchmark.BenchmarkLoad(**load_options)
        return await benchmark.run_benchmark(client, tier_state, load, callbacks)

    config = load_cli_config(config_path)
    result = run_with_progress(config, run_measurement, is_cost_accepted=is_cost_accepted)
    if as_json:
        echo_document(result)
    else:
        echo_table(list(_COLUMNS), map(_format_cells, result.levels))
        click.echo()
        if result.max_concurrency:
            click.echo(f"max_concurrency = {result.max_concurrency}")
        click.echo(result.advice)
    if errors := result.levels[-1].errors:
        raise click.ClickException(f"{len(errors)} requests failed. The first: {errors[0]}")


def _format_cells(level: benchmark.ConcurrencyLevel) -> list[str]:
    values = ((getattr(level, field), template) for field, template in _COLUMNS.values())
    return ["-" if value is None else template.format(value) for value, template in values]
