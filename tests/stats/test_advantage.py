"""Tests of the between-category advantage."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import comparison_validation as validation
from cpbatch.stats.advantage import compute_advantages


def compute_listener_advantage(different_counts, boundary, distance=None, position=None, trial_count=20):
    position = np.arange(1.0, len(different_counts) + 1) if position is None else np.array(position, float)
    counts = pl.DataFrame(
        {"position": position, "different": different_counts, "same": trial_count - np.array(different_counts)}
    )
    counts = counts.with_columns(listener=pl.lit("a"), distance=pl.lit(distance, pl.Float64))
    return compute_advantages(counts, ["listener"], pl.lit(boundary))


def test_linear_trend_has_zero_advantage_on_uneven_positions():
    position = [1, 2, 4, 7, 8, 15]
    assert compute_listener_advantage(position, 4.2, position=position)["advantage"].item() == pytest.approx(0)


@pytest.mark.parametrize(
    ("boundary", "distance", "straddling_positions"),
    [
        (3.2, None, [3]),
        (3.5, None, [3, 4]),
        (3.2, 1, [3]),
        (3.5, 1, [3, 4]),
        (3, 2, [3]),
        (3.2, 2, [3, 4]),
        (3, 3, [2, 3, 4]),
    ],
)
def test_straddling_pairs_follow_boundary_and_distance(boundary, distance, straddling_positions):
    different_counts = [15 if position in straddling_positions else 5 for position in range(1, 7)]
    assert compute_listener_advantage(different_counts, boundary, distance)["advantage"].item() == pytest.approx(0.5)


@pytest.mark.parametrize(("boundary", "distance"), [(1, 1), (40, None), (3.5, 0.5)])
def test_advantage_requires_straddling_pair_and_both_sides(boundary, distance):
    assert compute_listener_advantage([5] * 6, boundary, distance).is_empty()


def test_p_value_is_mid_p_against_higher_rate_side():
    table = [[14, 6], [18, 22]]
    expected = (stats.fisher_exact(table, "greater").pvalue + 1 - stats.fisher_exact(table, "less").pvalue) / 2
    assert compute_listener_advantage([2, 3, 14, 9, 9], 3)["p_advantage"].item() == pytest.approx(expected)


@pytest.mark.parametrize("shape", validation.NULL_CURVES)
def test_false_positive_rate_is_bounded_for_curves_without_peak(shape):
    listener_rate, group_rate = validation.estimate_advantage_rates(validation.NULL_CURVES[shape], 9, 200, 0.5, 100)
    assert listener_rate <= 0.07
    assert group_rate <= 0.11


def test_peak_at_boundary_gives_significant_advantage():
    listener_rate, group_rate = validation.estimate_advantage_rates(lambda x: 0.3 + 0.4 * (x == 0.5), 9, 20, 0.5, 10)
    assert (listener_rate > 0.8, group_rate) == (True, 1)
