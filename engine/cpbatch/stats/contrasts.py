"""Permutation tests of contrasts between listener means.

Every statistic is studentised, which keeps a permutation test valid when the groups' SDs differ.

In a two-factor design, a within-listener factor is reduced to one score per listener, and a between-listener factor
defines independent groups. Every main effect and interaction is then a weighted sum of group means.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.numeric.arrays import Booleans, Floats
from cpbatch.stats.student_t import compute_t_interval, compute_t_tail_probability

MIN_GROUP_SIZE = 3  # In listeners.
TRIM_DIVISOR = 5  # A trimmed mean drops n // TRIM_DIVISOR values from each tail.
_WINSORISED_SD = 0.642  # The SD of a standard normal distribution after 20% winsorising.
CONTRAST_SCHEMA = dict.fromkeys(
    ["difference", "difference_low", "difference_high", "effect_size", "p_value"], pl.Float64
)
_BLOCK_VALUES = 2_000_000
_TOLERANCE = 1e-9


class Contrast(NamedTuple):
    difference: float
    low: float
    high: float
    effect_size: float | None
    p_value: float
    se: float | None = None  # With `df`, that of the t interval.
    df: float | None = None


def compute_paired_contrast(differences: Floats, replicate_count: int, rng: np.random.Generator) -> Contrast:
    """Test the mean of the per-listener `differences` against 0."""
    return compute_weighted_contrast([differences], np.ones(1), replicate_count, rng)


def compute_weighted_contrast(
    groups: Sequence[Floats], weights: Floats, replicate_count: int, rng: np.random.Generator, is_trimmed: bool = False
) -> Contrast:
    """Test Σ weight · mean over independent `groups`, with a Welch–Satterthwaite interval (Yuen's if trimmed).

    If `weights` sum to 0, listeners are permuted between groups and the effect size is Hedges' g. Otherwise the values
    are per-listener differences, whose signs are flipped, and the effect size is Cohen's dz. If `is_trimmed`, the
    effect size is the robust d of Algina, Keselman and Penfield.
    """
    values, sizes = np.concatenate(groups), np.array([len(group) for group in groups])
    is_between, retained_sizes = (
        abs(weights.sum()) < _TOLERANCE,
        sizes - 2 * (sizes // TRIM_DIVISOR) if is_trimmed else sizes,
    )
    min_error, error_weights = (
        _TOLERANCE * np.abs(values).max() or 1.0,
        weights**2 / (retained_sizes * (retained_sizes - 1)),
    )

    def compute_moments(rows: Floats) -> tuple[Floats, Floats]:
        group_moments = [
            compute_mean_and_squares(group_values, is_trimmed)
            for group_values in np.split(rows, np.cumsum(sizes)[:-1], axis=1)
        ]
        means, squares = np.moveaxis(np.array(group_moments), 0, 2)
        return means @ weights, squares

    def compute_statistic(rows: Floats) -> Floats:
        differences, squares = compute_moments(rows)
        return np.asarray(np.abs(differences) / np.maximum(np.sqrt(squares @ error_weights), min_error))

    def simulate_null(permutation_count: int) -> Floats:
        if is_between:
            return compute_statistic(rng.permuted(np.tile(values, (permutation_count, 1)), axis=1))
        return compute_statistic(rng.choice([-1.0, 1.0], (permutation_count, len(values))) * values)

    (difference,), (squares,) = compute_moments(values[None])
    variances, t = squares * error_weights, compute_statistic(values[None])[0]
    if np.sqrt(variances.sum()) <= min_error:
        return Contrast(
            difference,
            difference,
            difference,
            None,
            _compute_permutation_p(t, None, simulate_null, len(values), replicate_count),
        )
    degrees_of_freedom, pooled_df = (
        variances.sum() ** 2 / (variances**2 / (retained_sizes - 1)).sum(),
        (sizes - 1).sum(),
    )
    low, high = compute_t_interval(difference, np.sqrt(variances.sum()), degrees_of_freedom)
    effect_size = difference / np.sqrt(squares.sum() / pooled_df)
    if is_trimmed:
        effect_size *= _WINSORISED_SD
    elif is_between:
        effect_size *= 1 - 3 / (4 * pooled_df - 1)
    p = _compute_permutation_p(t, degrees_of_freedom, simulate_null, len(values), replicate_count)
    return Contrast(difference, low, high, effect_size, p, np.sqrt(variances.sum()), degrees_of_freedom)


def compute_mean_and_squares(rows: Floats, is_trimmed: bool) -> tuple[Floats, Floats]:
    """Return each row's mean and sum of squared deviations, or if `is_trimmed` the trimmed mean and winsorised sum."""
    size = rows.shape[1]
    if not is_trimmed:
        return rows.mean(axis=1), size * rows.var(axis=1)
    trimmed_values = np.sort(rows, axis=1)[:, size // TRIM_DIVISOR : size - size // TRIM_DIVISOR]
    return trimmed_values.mean(axis=1), size * rows.clip(trimmed_values[:, :1], trimmed_values[:, -1:]).var(axis=1)


def _compute_permutation_p(
    t: float,
    degrees_of_freedom: float | None,
    simulate_null: Callable[[int], Floats],
    listener_count: int,
    replicate_count: int,
) -> float:
    """Return the permutation p value of `t`.

    If no permuted statistic is at least `t` and `degrees_of_freedom` is given, return the minimum of the permutation p
    value and the t distribution's p value.

    Without that fallback, no effect of any size could be significant after multiple-comparison correction over many
    pairs of levels.
    """
    block_size = max(_BLOCK_VALUES // listener_count, 1)
    sizes = (min(block_size, replicate_count - start) for start in range(0, replicate_count, block_size))
    exceedance_count = sum(int((simulate_null(size) >= t * (1 - _TOLERANCE) - _TOLERANCE).sum()) for size in sizes)
    p = (1 + exceedance_count) / (1 + replicate_count)
    if exceedance_count or degrees_of_freedom is None:
        return p
    return min(p, float(2 * compute_t_tail_probability(t, degrees_of_freedom)))


def compute_proportion_difference_ci(a: Floats, b: Floats, is_paired: bool) -> tuple[float, float]:
    """Return the 95% interval of mean(`b`) − mean(`a`) for binary values.

    Pseudo-observations keep the interval valid when all values are equal.
    """
    if is_paired:
        gain_count, loss_count, n = (b > a).sum() + 0.5, (b < a).sum() + 0.5, len(a) + 2
        centre, standard_error = (
            (gain_count - loss_count) / n,
            np.sqrt(gain_count + loss_count - (gain_count - loss_count) ** 2 / n) / n,
        )
    else:
        sizes = np.array([len(a), len(b)]) + 2
        proportions = (np.array([a.sum(), b.sum()]) + 1) / sizes
        centre, standard_error = (
            proportions[1] - proportions[0],
            np.sqrt((proportions * (1 - proportions) / sizes).sum()),
        )
    low, high = np.clip([centre - 1.96 * standard_error, centre + 1.96 * standard_error], -1, 1)
    return min(low, b.mean() - a.mean()), max(high, b.mean() - a.mean())


def compute_cohens_h(a: float, b: float) -> float:
    angle_a, angle_b = np.arcsin(np.sqrt(np.clip([a, b], 0, 1)))
    return float(2 * (angle_b - angle_a))


# Flipping the sign of a trimmed value may not change the statistic, so with fewer pairs p can rarely reach .05.
_MIN_PAIRS_TO_TRIM = 8


class Stratum(NamedTuple):
    """Scores at two levels of the first factor, for listeners with the same levels of the second."""

    weight: float
    a: Floats
    b: Floats


class ContrastSamples(NamedTuple):
    strata: list[Stratum]
    is_paired: bool  # Whether the first factor is within listeners, so that `a` and `b` are paired.
    excluded_count: int  # Listeners with one of the levels but no score.
    is_trimmed: bool

    @property
    def listener_counts(self) -> tuple[int, int]:
        return sum(len(stratum.a) for stratum in self.strata), sum(len(stratum.b) for stratum in self.strata)

    @property
    def means(self) -> tuple[float | None, float | None]:
        def compute_weighted_mean(groups: list[Floats]) -> float | None:
            if not all(map(len, groups)):
                return None
            means = [compute_mean_and_squares(group[None], self.is_trimmed)[0].item() for group in groups]
            return float(np.dot([stratum.weight for stratum in self.strata], means))

        return (
            compute_weighted_mean([stratum.a for stratum in self.strata]),
            compute_weighted_mean([stratum.b for stratum in self.strata]),
        )

    @property
    def is_testable(self) -> bool:
        return all(min(len(a), len(b)) >= MIN_GROUP_SIZE for _, a, b in self.strata)

    @property
    def is_within(self) -> bool:
        """Whether the contrast is entirely within listeners."""
        return self.is_paired and all(stratum.weight > 0 for stratum in self.strata)

    def compute_contrast(self, replicate_count: int, rng: np.random.Generator) -> Contrast:
        """Estimate and test the difference b − a."""
        weights = np.array([stratum.weight for stratum in self.strata])
        if self.is_paired:
            return compute_weighted_contrast(
                [b - a for _, a, b in self.strata], weights, replicate_count, rng, self.is_trimmed
            )
        groups = [stratum.a for stratum in self.strata] + [stratum.b for stratum in self.strata]
        return compute_weighted_contrast(
            groups, np.concatenate([-weights, weights]), replicate_count, rng, self.is_trimmed
        )


def build_contrast_samples(values: Floats, presence_mask: Booleans, weights: Floats, trim: bool) -> ContrastSamples:
    """Split `values` into the strata of one contrast.

    `values` and `presence_mask` have shape (listeners, 2, second-factor levels). `weights` apply to the second factor's
    levels: equal for a main effect, and −1 and 1 for an interaction.
    """
    is_paired, first_usable_mask = _classify_factor(np.asarray(presence_mask.any(axis=2)))
    second_is_within, second_usable_mask = _classify_factor(np.asarray(presence_mask.any(axis=1)))
    if is_paired and second_is_within and _is_crossover(presence_mask):
        # The two orders are independent groups. Re-index each cell by order, preserving its weight.
        values, second_is_within = np.stack([values[:, 0], (values[:, 1] * weights)[:, ::-1] / weights], axis=1), False
    values = values[first_usable_mask & second_usable_mask]
    scores = [(1.0, values @ weights)] if second_is_within else zip(weights, np.moveaxis(values, 2, 0), strict=True)
    strata, is_used = [], np.zeros(len(values), np.bool_)
    for weight, pairs in scores:
        is_valid = ~np.isnan(pairs)
        if is_paired:
            is_valid &= is_valid.all(axis=1, keepdims=True)
        strata.append(Stratum(weight, pairs[is_valid[:, 0], 0], pairs[is_valid[:, 1], 1]))
        is_used |= is_valid.any(axis=1)
    min_size = _MIN_PAIRS_TO_TRIM if is_paired else TRIM_DIVISOR
    can_trim = all(min(len(a), len(b)) >= min_size for _, a, b in strata)
    return ContrastSamples(
        strata, is_paired, int(presence_mask.any(axis=(1, 2)).sum() - is_used.sum()), trim and can_trim
    )


def _is_crossover(presence_mask: Booleans) -> bool:
    """Return whether each listener has each level once, as for two conditions counterbalanced over two sessions."""
    return presence_mask.shape[2] == 2 and bool(
        presence_mask.sum(axis=1).max() == 1 and presence_mask.sum(axis=2).max() == 1
    )


def _classify_factor(has_level: Booleans) -> tuple[bool, Booleans]:
    """Return whether a factor is within listeners, and the mask of usable listeners.

    For a between-listener factor, listeners with several levels are excluded.
    """
    has_multiple_levels = has_level.sum(axis=1) > 1
    is_within = bool(2 * has_multiple_levels.sum() > has_level.sum(axis=0).min())
    return is_within, is_within | ~has_multiple_levels
