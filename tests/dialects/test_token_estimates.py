"""Token estimates from sampled text."""

import pytest

from anvil.dialects.request.analysis import estimate_text_tokens

SEGMENTS = [b"The order is paid. " * 50, b"1234567890" * 100, b"f(x[0]);\n" * 100, b" " * 1000]


@pytest.mark.parametrize("repeat_count", [1, 2, 8, 64, 512])
@pytest.mark.parametrize("bound", ["lower_bound", "expected", "upper_bound"])
def test_sampled_estimate_matches_sum_of_segments(repeat_count, bound):
    text = b"".join(segment * repeat_count for segment in SEGMENTS) * (512 // repeat_count)
    expected = 512 * getattr(estimate_text_tokens(b"".join(SEGMENTS)), bound)
    assert getattr(estimate_text_tokens(text), bound) == pytest.approx(expected, rel=0.15)
