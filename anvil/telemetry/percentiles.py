"""The percentile definition shared by live traffic reports and benchmarks."""

from collections.abc import Sequence
from math import ceil


def compute_percentile(values: Sequence[float], fraction: float) -> float | None:
    """Return the nearest-rank percentile, which is always a measured value, or None if empty."""
    return sorted(values)[ceil(fraction * len(values)) - 1] if values else None
