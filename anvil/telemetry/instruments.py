"""Counters and histograms stored as plain numbers, and converted for prometheus-client on scrape.

The instruments of prometheus-client take a lock and validate their labels on every update, which
is several times slower. These need no lock, because only the reactor thread updates them.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

lazy from prometheus_client import Metric
lazy from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

MAX_STORED_VALUES = 8192  # Per instrument. Further series are aggregated under the label "other".

type Labels = tuple[str, ...]


class _Instrument:
    def __init__(self, name: str, help_text: str, labels: Labels, values_per_series: int) -> None:
        self._name = f"anvil_{name}"
        self._help_text = help_text
        self._label_names = labels
        self._values_per_series = values_per_series
        self._series: dict[Labels, list[float]] = {}

    def _create_series(self, labels: Labels) -> list[float]:
        if len(self._series) * self._values_per_series >= MAX_STORED_VALUES:
            labels = ("other",) * len(labels)
        return self._series.setdefault(labels, [0] * self._values_per_series)


class MetricCounter(_Instrument):
    def __init__(self, name: str, help_text: str, *labels: str) -> None:
        super().__init__(name, help_text, labels, 1)

    def add_amount(self, labels: Labels, amount: float = 1) -> None:
        (self._series.get(labels) or self._create_series(labels))[0] += amount

    def build_family(self) -> Metric:
        family = CounterMetricFamily(self._name, self._help_text, labels=self._label_names)
        for labels, (total,) in self._series.items():
            family.add_metric(labels, total)
        return family


class MetricHistogram(_Instrument):
    """A histogram. A series holds a count for each of `bounds`, a count for +Inf, and the sum."""

    def __init__(self, name: str, help_text: str, bounds: Sequence[float], *labels: str) -> None:
        super().__init__(name, help_text, labels, len(bounds) + 2)
        self._bounds = tuple(map(float, bounds))

    def observe_value(self, labels: Labels, value: float) -> None:
        series = self._series.get(labels) or self._create_series(labels)
        series[bisect_left(self._bounds, value)] += 1
        series[-1] += value

    def build_family(self) -> Metric:
        family = HistogramMetricFamily(self._name, self._help_text, labels=self._label_names)
        bucket_labels = [*map(str, self._bounds), "+Inf"]
        for labels, (*counts, total) in self._series.items():
            buckets = list(zip(bucket_labels, accumulate(counts), strict=True))
            family.add_metric(labels, buckets, total)
        return family
