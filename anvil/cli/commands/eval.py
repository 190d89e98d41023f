"""`anvil eval`."""

from pathlib import Path
from typing import Any

import click

from anvil.cli.measurement import echo_document, run_with_progress, yes_option
from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.tables import echo_table
from anvil.config.sections.quality import WORK_CLASSES
from anvil.evidence.client import EvidenceClient, ProgressCallbacks
from anvil.evidence.evaluation import comparison, evaluator, report, workload
from anvil.evidence.evaluation.report import format_percent
from anvil.evidence.evaluation.results import EvaluationResult, EvaluationRow
from anvil.evidence.promotion import proposals
from anvil.evidence.serving_state import EvidenceError
from anvil.storage.atomic_files import write_file_atomically

_DEFAULT_SETTINGS = evaluator.EvaluationSettings()
_FILE_PATH_TYPE = click.Path(dir_okay=False, path_type=Path)


@click.command("eval", context_settings={"show_default": True})
@click.argument("aliases", nargs=-1)
@click.option(
    "--class",
    "classes",
    type=click.Choice(WORK_CLASSES, case_sensitive=False),
    multiple=True,
    default=WORK_CLASSES,
    show_default="all",
    help="A work-class to measure.",
)
@click.option(
    "--samples",
    type=click.IntRange(1, 1000),
    default=_DEFAULT_SETTINGS.samples,
    help="Samples for each class.",
)
@click.option("--seed", default=_DEFAULT_SETTINGS.seed)
@click.option(
    "--max-tokens",
    type=click.IntRange(16, 65536),
    default=_DEFAULT_SETTINGS.max_tokens,
    help="The token limit for each reply, including reasoning.",
)
@click.option(
    "--long-tokens",
    type=click.IntRange(200, 1_000_000),
    default=_DEFAULT_SETTINGS.long_tokens,
    help="The prompt size of a long-context task, if the context allows it.",
)
@click.option(
    "--workload",
    "workload_path",
    type=_FILE_PATH_TYPE,
    help="A file of requests, one JSON object per line.",
)
@click.option(
    "--captured", "should_use_capture", is_flag=True, help="Use the requests that [capture] stored."
)
@click.option("--reference", help="The alias that your requests' replies are compared with.")
@click.option("--judge", help="The alias that compares them. Default: the reference.")
@click.option(
    "--fresh",
    "should_reset",
    is_flag=True,
    help="Discard an interrupted run, instead of resuming it.",
)
@click.option(
    "--last",
    "should_show_last",
    is_flag=True,
    help="Show the last eval again, and measure nothing.",
)
@click.option("--report", "report_path", type=_FILE_PATH_TYPE, help="Default: anvil-eval-ID.html.")
@yes_option
@config_option
@json_option
def eval_command(
    workload_path: Path | None,
    should_use_capture: bool,
    reference: str | None,
    judge: str | None,
    should_show_last: bool,
    report_path: Path | None,
    is_cost_accepted: bool,
    config_path: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure the quality of ALIASES, by default the ladder's, in each work-class.

    This changes no routing: `anvil promote --profile` does. The exit status is 1 if any request
    got no reply; running it again repeats only those.
    """
    _validate_workload_options(workload_path, should_use_capture, reference, judge)
    settings, config = evaluator.EvaluationSettings(**options), load_cli_config(config_path)

    async def run_measurement(
        client: EvidenceClient, callbacks: ProgressCallbacks
    ) -> EvaluationResult:
        if should_show_last:
            return await proposals.fetch_evaluation(client, None)
        if reference is None:
            return await evaluator.run_builtin_evaluation(client, settings, callbacks)
        if workload_path:
            requests = workload.load_workload(workload_path)
        else:
            requests = await _fetch_captured_workload(client)
        return await comparison.run_judged_evaluation(
            client, requests, reference, judge or reference, settings, callbacks
        )

    result = run_with_progress(config, run_measurement, is_cost_accepted=is_cost_accepted)
    report_path = report_path or Path(f"anvil-eval-{result.id}.html")
    if as_json:
        echo_document(
            {"eval": result, "candidate": result.to_measurements(), "report": str(report_path)}
        )
    else:
        _print_evaluation(result)
    write_file_atomically(report_path, report.render_report(result), mode=0o644)
    click.echo(f"Report: {report_path}", err=as_json)
    if result.error_count and not should_show_last:
        first_error = next(row.common_failure for row in result.rows if "error" in row.counts)
        raise click.ClickException(
            f"{result.error_count} requests got no reply ({first_error}). Run it again."
        )


def _validate_workload_options(
    workload_path: Path | None, should_use_capture: bool, reference: str | None, judge: str | None
) -> None:
    if workload_path and should_use_capture:
        raise click.UsageError("--workload and --captured cannot be used together.")
    if workload_path or should_use_capture:
        if not reference:
            option = "--workload" if workload_path else "--captured"
            raise click.UsageError(f"{option} requires --reference ALIAS.")
    elif reference or judge:
        raise click.UsageError("--reference and --judge require --workload or --captured.")


async def _fetch_captured_workload(client: EvidenceClient) -> workload.Workload:
    if not (content := await client.send_admin_request("GET", "/v1/admin/capture")):
        raise EvidenceError("Nothing has been captured. Add a [capture] table to the config.")
    return workload.parse_workload(content, "The capture")


def _print_evaluation(result: EvaluationResult) -> None:
    titles = ["Alias", "Class", "Graded", "Valid", "Right", "True rate", "Today", "Measured"]
    echo_table(titles, map(_format_cells, result.rows))
    click.echo()
    if result.to_measurements():
        click.echo(f"To see what would change: anvil promote --profile {result.id}")


def _format_cells(row: EvaluationRow) -> list[str]:
    ungraded_note = f" (and {row.ungraded_summary})" if row.ungraded_summary else ""
    return [
        row.alias,
        row.work_class,
        f"{row.graded_count}{ungraded_note}",
        format_percent(row.validity),
        format_percent(row.score),
        "-".join(map(format_percent, row.interval)),
        f"{row.current.verdict} ({row.current.source})",
        row.verdict or "too little evidence",
    ]
