"""The `repetition` check: detects a model that generates the same passage in a loop."""

REPETITION_WINDOW_CHARS = 16384
_PROBE_CHARS = 48
_MAX_PERIOD_CHARS = 2048
_MIN_REPEATS = 8
_MIN_PROSE_CHARS = 1024
_MIN_DATA_CHARS = 8192  # Tables, padding and test data are legitimately repetitive.


def check_repetition(tail: str, *, is_prose: bool) -> str | None:
    """Return a reason if `tail`, the last `REPETITION_WINDOW_CHARS` of a text, ends in a loop."""
    if len(tail) < _MIN_PROSE_CHARS:
        return None
    probe_start = len(tail) - _PROBE_CHARS
    previous_start = tail.rfind(tail[probe_start:], max(0, probe_start - _MAX_PERIOD_CHARS), -1)
    if previous_start < 0:
        return None
    period = probe_start - previous_start
    repeats_prose = is_prose and "|" not in tail[-period:] and any(map(str.isalpha, tail[-period:]))
    span = max(_MIN_PROSE_CHARS if repeats_prose else _MIN_DATA_CHARS, _MIN_REPEATS * period)
    if span <= len(tail) and tail[-span:-period] == tail[period - span :]:
        return f"it repeats the same {period} characters in a loop"
    return None
