"""Estimation and significance test of categoricity, vectorised over series with equal pair counts.

Arrays have shape (series, pair). Under the model in `model.py`, the miss rate is (1 − baseline) · (1 − categoricity ·
H), so it is regressed on H and a linear or quadratic baseline. The gain is the reduction in misses due to H, the
maximum gain (the column `room`) is the baseline's miss rate, and categoricity is their ratio. Both gains are linear in
the responses, so group sums are unbiased at any trial count. The interval is Fieller's.

The test compares the rate of the pairs at a labelling boundary with that of the pairs on each side, and uses the larger
of the two one-sided p values. No monotonic or U-shaped baseline is higher at the boundary than on both sides, so the
type I error rate is controlled under any such baseline and trial count. The labels only select the pairs and come from
other trials, so labelling errors reduce only power.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from cpbatch.experiments.relation.model import Z_95
from cpbatch.numeric.arrays import Booleans, Floats

# The ratio is unbounded for uninformative data. These limits are symmetric about the range 0 to 1.
MIN_CATEGORICITY, MAX_CATEGORICITY = -1.0, 2.0
_RATIO_GRID = np.linspace(MIN_CATEGORICITY, MAX_CATEGORICITY, 601)
_EPSILON = 1e-9


class RatioMoments(NamedTuple):
    """The numerator and denominator of categoricity for each series, with their variances and covariance."""

    gain: Floats
    max_gain: Floats
    gain_variance: Floats
    max_gain_variance: Floats
    covariance: Floats

    @property
    def estimate(self) -> Floats:
        return np.clip(self.gain / np.maximum(self.max_gain, _EPSILON), MIN_CATEGORICITY, MAX_CATEGORICITY)

    def compute_interval(self, critical_value: float = Z_95) -> tuple[Floats, Floats]:
        """Return Fieller's interval: the ratios at which `critical_value` accepts gain − ratio · max_gain = 0."""
        gain, max_gain, gain_variance, max_gain_variance, covariance = (values[:, None] for values in self)
        variance = gain_variance - 2 * _RATIO_GRID * covariance + _RATIO_GRID**2 * max_gain_variance
        is_accepted = (gain - _RATIO_GRID * max_gain) ** 2 <= critical_value**2 * variance
        low = np.where(is_accepted, _RATIO_GRID, np.inf).min(axis=1)
        high = np.where(is_accepted, _RATIO_GRID, -np.inf).max(axis=1)
        return np.minimum(low, self.estimate), np.maximum(high, self.estimate)


class BaselineFit(NamedTuple):
    """The regression results for one baseline shape."""

    ratio: RatioMoments
    information: Floats  # Precision of the gain, as determined by the design and the labels.
    label_variance: Floats  # Component of the variance of `max_gain` due to uncertainty in the labelling curve.
    baseline: Floats  # Shape (series, pair).
    rate: Floats


class BaselineFits(NamedTuple):
    linear: BaselineFit
    quadratic: BaselineFit
    curvature: Floats  # Height of the quadratic baseline at its ends relative to its midpoint.
    is_quadratic: Booleans  # Whether `curvature` differs significantly from 0.


class CategoricityEstimate(NamedTuple):
    estimate: Floats
    low: Floats
    high: Floats


def fit_baselines(
    position: Floats, hits: Floats, trials: Floats, discriminability: Floats, label_errors: Floats
) -> BaselineFits:
    """Fit the model with a linear and a quadratic baseline, and test the curvature.

    `discriminability` is H. `label_errors` has independent error components of H along an extra first axis.
    """
    scaled_position = 2 * (position - position[:, :1]) / (position[:, -1:] - position[:, :1]) - 1
    basis = _orthonormalise_columns([np.ones_like(scaled_position), scaled_position, scaled_position**2], trials)
    miss_rate = 1 - hits / trials
    variance = _estimate_rate_variance(miss_rate, trials, discriminability, basis)
    linear, quadratic = (
        _fit_baseline(miss_rate, trials, variance, discriminability, label_errors, basis[:term_count])
        for term_count in (2, 3)
    )
    curvature_weights = -trials * basis[2] / _sum_products(trials * basis[2], scaled_position**2)
    gain_weights, _ = _compute_gain_weights(trials, discriminability, basis)
    curvature_weights = curvature_weights + _sum_products(curvature_weights, discriminability) * gain_weights
    curvature = _sum_products(curvature_weights, miss_rate)[:, 0]
    standard_error = np.sqrt(_sum_products(curvature_weights**2, variance)[:, 0])
    return BaselineFits(
        linear, quadratic, curvature, (np.abs(curvature) > Z_95 * standard_error) & (quadratic.information > _EPSILON)
    )


def estimate_categoricity(
    linear: RatioMoments,
    quadratic: RatioMoments,
    is_quadratic: Booleans,
    has_peak: Booleans,
    critical_value: float = Z_95,
) -> CategoricityEstimate:
    """Return the categoricity estimate and its confidence interval.

    The estimate comes from `quadratic` where `is_quadratic`, and otherwise from `linear`; the interval allows for
    undetected curvature. The significance test assumes no baseline shape, so it takes precedence: the interval contains
    0 unless `has_peak`, and is non-negative if `has_peak`.
    """
    linear_low, linear_high = linear.compute_interval(critical_value)
    quadratic_low, quadratic_high = quadratic.compute_interval(critical_value)
    estimate = np.where(is_quadratic, quadratic.estimate, linear.estimate)
    low = np.where(is_quadratic, quadratic_low, np.minimum(linear_low, quadratic_low))
    high = np.maximum(linear_high, quadratic_high)
    low = np.where(has_peak, np.maximum(low, 0), np.minimum(low, 0))
    return CategoricityEstimate(np.where(has_peak, np.maximum(estimate, 0), estimate), low, np.maximum(high, 0))


def _fit_baseline(
    miss_rate: Floats,
    trials: Floats,
    variance: Floats,
    discriminability: Floats,
    label_errors: Floats,
    basis: list[Floats],
) -> BaselineFit:
    """Regress `miss_rate` on `discriminability` and the baseline terms in `basis`."""
    gain_weights, information = _compute_gain_weights(trials, discriminability, basis)
    gain = _sum_products(gain_weights, miss_rate)
    baseline_miss_rate = _project_onto_basis(miss_rate + gain * discriminability, trials, basis)
    # The maximum gain is the baseline's miss rate, averaged over pairs with the same weighting as the gain.
    max_gain_weights = trials * _project_onto_basis(-gain_weights * discriminability / trials, trials, basis)
    max_gain_weights = max_gain_weights + _sum_products(max_gain_weights, discriminability) * gain_weights
    # An error in H changes the gain in proportion to categoricity, as an error in the maximum gain does.
    label_variance = (_sum_products(gain_weights * baseline_miss_rate, label_errors) ** 2).sum(axis=0)
    moments = (
        gain,
        _sum_products(max_gain_weights, miss_rate),
        _sum_products(gain_weights**2, variance),
        _sum_products(max_gain_weights**2, variance) + label_variance,
        _sum_products(gain_weights * max_gain_weights, variance),
    )
    baseline, rate = (
        np.clip(1 - baseline_miss_rate + label_effect, 0, 1) for label_effect in (0, gain * discriminability)
    )
    return BaselineFit(
        RatioMoments(*(values[:, 0] for values in moments)), information[:, 0], label_variance[:, 0], baseline, rate
    )


def _compute_gain_weights(trials: Floats, discriminability: Floats, basis: list[Floats]) -> tuple[Floats, Floats]:
    """Return the weights that map miss rates to the gain, and the gain's precision.

    The weights are 0 where `discriminability` lies in the span of `basis`.
    """
    residual = discriminability - _project_onto_basis(discriminability, trials, basis)
    information = _sum_products(trials * residual, residual)
    return np.where(information > _EPSILON, -trials * residual / np.maximum(information, _EPSILON), 0), information


def _estimate_rate_variance(miss_rate: Floats, trials: Floats, discriminability: Floats, basis: list[Floats]) -> Floats:
    """Return the variance of each pair's rate: binomial, inflated by any overdispersion about the quadratic model."""
    gain = _sum_products(_compute_gain_weights(trials, discriminability, basis)[0], miss_rate)
    fitted_rate = _project_onto_basis(miss_rate + gain * discriminability, trials, basis) - gain * discriminability
    # Pseudo-counts prevent zero variance at rates of 0 and 1. A fitted rate is weighted as a quarter of all trials.
    effective_trials = np.maximum(trials.sum(axis=1, keepdims=True) / 4, 1)
    rate = (np.clip(fitted_rate, 0, 1) * effective_trials + 1) / (effective_trials + 2)
    binomial_variance = rate * (1 - rate) / trials
    residual = miss_rate - fitted_rate
    dispersion = _sum_products(residual, residual / binomial_variance) / max(miss_rate.shape[1] - 4, 1)
    return np.asarray(binomial_variance * np.maximum(dispersion, 1))


def _orthonormalise_columns(columns: list[Floats], trials: Floats) -> list[Floats]:
    """Return an orthonormal basis of `columns` under the inner product weighted by `trials`."""
    basis: list[Floats] = []
    for column in columns:
        residual = column - _project_onto_basis(column, trials, basis)
        basis.append(residual / np.sqrt(_sum_products(trials * residual, residual)))
    return basis


def _project_onto_basis(values: Floats, trials: Floats, basis: list[Floats]) -> Floats:
    return sum((term * _sum_products(trials * term, values) for term in basis), np.zeros_like(values))


def _sum_products(a: Floats, b: Floats) -> Floats:
    """Return the dot product of `a` and `b` along the last axis, which is kept with length 1."""
    return np.asarray((a * b).sum(axis=-1, keepdims=True))


# Each side is tested in full, and also on its third nearest the boundary, which high rates at the continuum's end do
# not affect. Alpha is divided between the two tests in these proportions.
_ALPHA_WEIGHTS = np.array([0.9, 0.1])
_NEAR_FRACTION = 1 / 3


class BoundaryRises(NamedTuple):
    """Arrays of shape (series, boundary, side, extent), with NaN where a side has no pairs.

    The sides are left and right; the extents are the full side and its nearest third.
    """

    rise: Floats  # The rate at the boundary minus the rate on the side.
    p_value: Floats


def compute_boundary_contrasts(
    position: Floats, hits: Floats, trials: Floats, discriminability: Floats
) -> BoundaryRises:
    """Compare the rate at each boundary with the rate on each side.

    `discriminability` has shape (series, pair, boundary), with H computed for each boundary in isolation.
    """
    series_count, _, boundary_count = discriminability.shape
    rises = BoundaryRises(*np.empty((2, series_count, boundary_count, 2, 2)))
    for boundary in range(boundary_count):
        peak_position = np.take_along_axis(position, discriminability[..., boundary].argmax(axis=1)[:, None], axis=1)
        threshold = _compute_boundary_threshold(discriminability[..., boundary], trials)
        # The weight grows with the distance of H from `threshold`. Pairs at another boundary are on no side.
        centre_weights = trials * np.maximum(discriminability[..., boundary] - threshold, 0)
        side_weights = trials * np.maximum(threshold - discriminability.max(axis=-1), 0)
        for side, direction in enumerate((-1, 1)):
            full_weights = side_weights * (direction * (position - peak_position) > 0)
            inner_weight = full_weights[:, ::direction].cumsum(axis=1)[:, ::direction] - full_weights
            near_weights = full_weights * (inner_weight < _NEAR_FRACTION * full_weights.sum(axis=1, keepdims=True))
            for extent, weights in enumerate((full_weights, near_weights)):
                index = np.s_[:, boundary, side, extent]
                rises.rise[index], rises.p_value[index] = _compare_weighted_rates(centre_weights, weights, hits, trials)
    return rises


def combine_side_p_values(p_values: Floats) -> Floats:
    """Return each boundary's p value from `p_values`, whose last two axes are side and extent."""
    p: Floats = np.minimum((p_values / _ALPHA_WEIGHTS).min(axis=-1).max(axis=-1), 1)
    return p


def combine_boundary_p_values(p_values: Floats) -> Floats:
    """Return the Bonferroni-corrected minimum of the finite `p_values` along the last (boundary) axis."""
    p: Floats = np.minimum(np.fmin.reduce(p_values, axis=-1) * np.isfinite(p_values).sum(axis=-1), 1)
    return p


def _compute_boundary_threshold(discriminability: Floats, trials: Floats) -> Floats:
    """Return the value of H that separates boundary pairs from side pairs.

    This is the trial-weighted mean of `discriminability`, with a lower bound of min + (max − min) / 3.
    """
    min_value, max_value = discriminability.min(axis=1, keepdims=True), discriminability.max(axis=1, keepdims=True)
    threshold = np.maximum(
        np.average(discriminability, axis=1, weights=trials, keepdims=True), (2 * min_value + max_value) / 3
    )
    # On a short continuum a side may have only the end pair, which counts as a side if its H is well below the maximum.
    end_value = discriminability[:, [0, -1]].max(axis=1, keepdims=True)
    is_short = (end_value >= threshold) & (end_value < (min_value + 3 * max_value) / 4)
    return np.asarray(np.where(is_short, (end_value + max_value) / 2, threshold))


def _compare_weighted_rates(
    centre_weights: Floats, side_weights: Floats, hits: Floats, trials: Floats
) -> tuple[Floats, Floats]:
    """Return the rate weighted by `centre_weights` minus that weighted by `side_weights`, and the one-sided p value."""
    with np.errstate(invalid="ignore", divide="ignore"):
        weights = [values / values.sum(axis=1, keepdims=True) for values in (centre_weights, side_weights)]
        rates = [(values * hits / trials).sum(axis=1) for values in weights]
        sample_sizes = [1 / (values**2 / trials).sum(axis=1) for values in weights]
    pooled_rate = (rates[0] * sample_sizes[0] + rates[1] * sample_sizes[1]) / (sample_sizes[0] + sample_sizes[1])
    variance = np.maximum(pooled_rate * (1 - pooled_rate), 1e-9) * (1 / sample_sizes[0] + 1 / sample_sizes[1])
    return rates[0] - rates[1], ndtr((rates[1] - rates[0]) / np.sqrt(variance))
