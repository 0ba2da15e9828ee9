"""Tests of the text formatting functions."""

import pytest

from cpbatch.formatting import format_p_value


@pytest.mark.parametrize(("p", "expected"), [(0.001, "0.0010"), (0.0, "<1e-300"), (float("nan"), "nan")])
def test_only_zero_p_value_is_formatted_as_upper_bound(p, expected):
    assert format_p_value(p) == expected
