"""Rendering of an evaluation as one HTML file that needs no network and runs no script."""

from collections.abc import Iterator, Sequence
from math import floor, log10
from pathlib import Path

from attrs import frozen
lazy from jinja2 import Environment, FileSystemLoader, StrictUndefined

from anvil.evidence.evaluation.results import EvaluationResult, PolicyResult
from anvil.evidence.evaluation.statistics import ALLOW_THRESHOLD, DENY_THRESHOLD, MIN_SAMPLE_SIZE

_WIDTH, _HEIGHT = 960, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 930, 22, 322
_MIDDLE = (_TOP + _BOTTOM) / 2
_LABEL_HEIGHT, _CHARACTER_WIDTH = 18, 7.5


@frozen
class _PlotPoint:
    """A policy's marker and label, in SVG coordinates."""

    policy: PolicyResult
    x: float
    y: float
    label_x: float  # The edge of the label that is nearest to the marker.
    label_y: float


@frozen
class _ReportPlot:
    """The layout of the plot of quality against cost. A tick is a position and a value."""

    has_cost: bool  # If False, the x axis shows seconds instead of USD.
    x_ticks: list[tuple[float, float]]
    y_ticks: list[tuple[float, float]]
    points: list[_PlotPoint]


def render_report(evaluation: EvaluationResult) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = format_percent
    return environment.get_template("report.html.jinja").render(
        evaluation=evaluation,
        decided_count=len(evaluation.to_measurements()),
        changed_count=sum(
            row.verdict not in (None, row.current.verdict) for row in evaluation.rows
        ),
        plot=_build_plot(evaluation.policies),
        canvas={"width": _WIDTH, "height": _HEIGHT},
        axes={"left": _LEFT, "right": _RIGHT, "middle": _MIDDLE, "bottom": _BOTTOM},
        allow_threshold=ALLOW_THRESHOLD,
        deny_threshold=DENY_THRESHOLD,
        min_sample_size=MIN_SAMPLE_SIZE,
    )


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def _build_plot(policies: Sequence[PolicyResult]) -> _ReportPlot:
    has_cost = any(policy.usd_per_1000 for policy in policies)
    costs = [policy.usd_per_1000 if has_cost else policy.mean_duration_s for policy in policies]
    step = _choose_tick_step(max(costs) / 5 or 1)
    step_count = floor(max(costs) / step) + 1
    width, height = _RIGHT - _LEFT, _BOTTOM - _TOP
    positions = [
        (_LEFT + width * cost / (step_count * step), _BOTTOM - height * policy.quality)
        for policy, cost in zip(policies, costs, strict=True)
    ]
    return _ReportPlot(
        has_cost,
        x_ticks=[
            (_LEFT + width * index / step_count, index * step) for index in range(step_count + 1)
        ],
        y_ticks=[(_BOTTOM - height * index / 4, index / 4) for index in range(5)],
        points=list(_place_points(policies, positions)),
    )


def _place_points(
    policies: Sequence[PolicyResult], positions: Sequence[tuple[float, float]]
) -> Iterator[_PlotPoint]:
    """Shift each label toward the middle until it overlaps no other label and no marker."""
    occupied = [(x - 9, x + 9, y) for x, y in positions]
    outermost_first = sorted(
        zip(policies, positions, strict=True), key=lambda pair: -abs(pair[1][1] - _MIDDLE)
    )
    for policy, (x, y) in outermost_first:
        width = len(policy.name) * _CHARACTER_WIDTH
        start = x + 16 if x + 16 + width < _WIDTH else x - 16 - width
        offset_step = _LABEL_HEIGHT if y < _MIDDLE else -_LABEL_HEIGHT
        label_y = y + (offset_step if y in (_TOP, _BOTTOM) else 0)
        while any(
            left < start + width and start < right and abs(label_y - other_y) < _LABEL_HEIGHT - 1
            for left, right, other_y in occupied
        ):
            label_y += offset_step
        occupied.append((start, start + width, label_y))
        yield _PlotPoint(policy, x, y, start if start > x else start + width, label_y)


def _choose_tick_step(min_step: float) -> float:
    unit = 10.0 ** floor(log10(min_step))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= min_step)
