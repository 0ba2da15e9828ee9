"""The between-category advantage: the extra discriminability of pairs that straddle a boundary.

    advantage = rate(straddling) − w · rate(left) − (1 − w) · rate(right)

where w is chosen so that a linear trend gives 0. Curvature can still give a positive advantage, so the test requires
the straddling rate to exceed both the left and the right rate: p is the larger of the two one-sided p values. No
monotonic or U-shaped curve satisfies both conditions.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl
lazy from scipy.stats import hypergeom

from cpbatch.numeric.arrays import Floats
from cpbatch.stats.contrasts import MIN_GROUP_SIZE
from cpbatch.stats.student_t import compute_one_sided_p, compute_standard_error, compute_t_interval

ADVANTAGE_COLUMNS = ("advantage", "advantage_low", "advantage_high", "p_advantage", "advantage_left", "advantage_right")
GROUP_ADVANTAGE_SCHEMA = {
    "listeners": pl.Int64,
    **dict.fromkeys(["advantage", "advantage_low", "advantage_high", "p_value"], pl.Float64),
    "listeners_significant": pl.Int64,
}
_RELATIVE_TOLERANCE = 1e-6  # Distances are rounded to six significant digits.


def compute_advantages(counts: pl.DataFrame, keys: Sequence[str], boundary: pl.Expr) -> pl.DataFrame:
    """Return `keys` and `ADVANTAGE_COLUMNS` for each series with straddling pairs and pairs on both sides.

    `counts` has `keys`, `position`, `different`, `same` and optionally `distance`. `boundary` may differ by series.
    """
    trials, offset = pl.col("different") + pl.col("same"), pl.col("position") - boundary
    distance = pl.col("distance") if "distance" in counts.columns else pl.lit(None, pl.Float64)
    rows = counts.filter(trials > 0).select(
        *keys, offset.alias("\0offset"), distance.alias("\0distance"), "different", "same"
    )
    offset = pl.col("\0offset")
    is_straddling = _is_straddling(offset.abs(), pl.col("\0distance") / 2, keys)
    rows = rows.with_columns(pl.when(is_straddling).then(0).otherwise(offset.sign()).alias("\0side"))
    summands = {"different": pl.col("different"), "trials": trials, "moment": trials * offset}
    sums = rows.group_by(keys, maintain_order=True).agg(
        (value * (pl.col("\0side") == side)).sum().alias(f"\0{name} {side}")
        for name, value in summands.items()
        for side in (-1, 0, 1)
    )
    sums = sums.filter(pl.all_horizontal(pl.col("^\0trials .*$") > 0))
    columns = _compute_advantage_columns(
        *(sums.select(f"^\0{name} .*$").cast(pl.Float64).to_numpy().T for name in summands)
    )
    return sums.select(keys).with_columns(map(pl.Series, ADVANTAGE_COLUMNS, columns, strict=True))


def _is_straddling(boundary_distance: pl.Expr, half_distance: pl.Expr, keys: Sequence[str]) -> pl.Expr:
    """Return whether each pair straddles the boundary.

    If no pair has a stimulus on each side, pairs with a stimulus on the boundary are treated as straddling. If
    `half_distance` is null, the pairs are assumed to be adjacent, and the pair nearest to the boundary is treated as
    straddling.
    """
    is_nearest = boundary_distance <= boundary_distance.min().over(keys) * (1 + _RELATIVE_TOLERANCE)
    is_inside, is_touching = (
        boundary_distance < half_distance * (1 + margin)
        for margin in (-10 * _RELATIVE_TOLERANCE, 10 * _RELATIVE_TOLERANCE)
    )
    return (is_inside | (is_nearest & is_touching)).fill_null(is_nearest)


def _compute_advantage_columns(different: Floats, trials: Floats, moment: Floats) -> list[Floats]:
    """Compute `ADVANTAGE_COLUMNS` from sums of shape (3, series), whose rows are left, straddling and right."""
    rate, (left, middle, right) = different / trials, moment / trials
    weights = np.stack([middle - right, right - left, left - middle]) / (right - left)
    advantage = (weights * rate).sum(axis=0)
    # Four pseudo-trials, divided among the three rates, maintain coverage at rates of 0 and 1.
    adjusted_rate = (different + 2 / 3) / (trials + 4 / 3)
    centre = (weights * adjusted_rate).sum(axis=0)
    ci_half_width = 1.96 * np.sqrt((weights**2 * adjusted_rate * (1 - adjusted_rate) / (trials + 4 / 3)).sum(axis=0))
    p = np.maximum(*(_compute_mid_p(different[1], trials[1], different[side], trials[side]) for side in (0, 2)))
    low, high = np.clip(centre - ci_half_width, -1, advantage), np.clip(centre + ci_half_width, advantage, 1)
    return [advantage, low, high, p, rate[1] - rate[0], rate[1] - rate[2]]


def _compute_mid_p(different: Floats, trials: Floats, other_different: Floats, other_trials: Floats) -> Floats:
    """Return the mid-p value of Fisher's one-sided exact test that the first rate exceeds the other.

    The rates are `different` / `trials` and `other_different` / `other_trials`.
    """
    if not len(trials):
        return np.empty(0)
    tables = np.stack([different, trials + other_trials, different + other_different, trials]).astype(np.int64)
    distinct_tables, inverse_indices = np.unique(tables, axis=1, return_inverse=True)
    return np.asarray(hypergeom.sf(*distinct_tables) + hypergeom.pmf(*distinct_tables) / 2)[inverse_indices.ravel()]


def compute_group_advantage(listeners: pl.DataFrame, alpha: float) -> pl.DataFrame:
    """Return one row of `GROUP_ADVANTAGE_SCHEMA` from a group's output of `compute_advantages`.

    p is the maximum over three one-sided t tests: of the advantage, and of the difference from each side.
    """
    listeners = listeners.drop_nulls("advantage")
    row = {"listeners": listeners.height, "advantage": listeners["advantage"].mean()}
    row["listeners_significant"] = (listeners["p_advantage"] <= alpha).sum()
    if listeners.height >= MIN_GROUP_SIZE:
        differences = listeners.select("advantage", "advantage_left", "advantage_right").to_numpy().T
        advantages = differences[0]
        low, high = compute_t_interval(advantages.mean(), compute_standard_error(advantages), len(advantages) - 1)
        row |= {"advantage_low": low, "advantage_high": high, "p_value": max(map(compute_one_sided_p, differences))}
    return pl.DataFrame([row], GROUP_ADVANTAGE_SCHEMA)
