"""Latent classes of a group's listeners: candidate boundaries, model selection and result tables."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import logit, pdtrc

from cpbatch.experiments.discrimination import calibration, model
from cpbatch.experiments.discrimination.cohort.groups import CountMatrix
from cpbatch.experiments.discrimination.cohort.mixture import (
    FIRST_BOUNDARY,
    LOCATION,
    LOG_WIDTH,
    MixtureFit,
    SharedBaseline,
    bootstrap_proportions,
    compute_draw_likelihoods,
    compute_prior_weights,
    fit_mixture,
    initialise_mixture,
    refit_without_last_boundary,
)
from cpbatch.experiments.discrimination.cohort.pooled import PooledSeries, compute_baseline_offsets
from cpbatch.experiments.discrimination.inference.boundaries import BoundaryFits, select_model_boundaries
from cpbatch.experiments.discrimination.inference.pipeline import InferenceResult
from cpbatch.experiments.discrimination.inference.shape import MIN_BINS
from cpbatch.experiments.discrimination.tables import BOUNDARY_SCHEMA, CLASS_SCHEMA
from cpbatch.numeric.arrays import Booleans, Floats, Integers
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings

MAX_BOUNDARIES = 4
_STRICT_ALPHA = 0.005  # Stricter than alpha, since one false boundary misclassifies many listeners.
_MIN_LISTENER_PROPORTION = 0.25
_FALSE_PEAK_RATE, _CLUSTER_ALPHA = 0.05, 0.02  # False peaks per listener; significance level of a window's peak count.
_WINDOW_HALF_WIDTHS = (0.04, 0.1, 0.5)


class BoundaryCandidates(NamedTuple):
    """Candidate boundaries of a cohort, each a row of traits: logit amplitude, location and ln width.

    Candidates come from the significance tests, since selection by likelihood alone would add a peak for any lack of
    fit.
    """

    pooled_peaks: Floats  # Boundaries of the pooled curve, highest first.
    confirmed_count: int  # Number of `pooled_peaks` significant at `_STRICT_ALPHA`.
    baseline: SharedBaseline  # The pooled curve without its boundaries.
    extended_peaks: Floats  # Peaks of the pooled model with one more peak, if its gain is large enough.
    extended_baseline: SharedBaseline
    listener_peaks: Floats  # Boundaries of all listeners, grouped by listener.
    peak_counts: Integers  # For each row of `listener_peaks`, that listener's number of boundaries.


def collect_candidates(
    pooled_series: PooledSeries, inference: InferenceResult, selected_peaks: pl.DataFrame, replicates: int
) -> BoundaryCandidates:
    """Collect candidates from the pooled curve's `inference` and the listeners' `selected_peaks`."""
    arrays, boundaries, p_shape = pooled_series.arrays, inference.boundaries, inference.shape_tests.p_value[0]

    def convert_to_traits(peaks: Floats, baseline: Floats) -> Floats:
        rise = np.clip((peaks[:, model.HEIGHT] - baseline) / np.maximum(1 - baseline, 1e-9), 0.3, 0.9)
        span = arrays.last_position - arrays.first_position
        location, width = (peaks[:, model.LOCATION] - arrays.first_position) / span, peaks[:, model.WIDTH] / span
        return np.stack([logit(rise), location, np.log(width)], axis=1)

    def get_pooled_traits(curve: BoundaryFits) -> Floats:
        peaks, baselines = curve.peaks[0, : curve.counts[0]], curve.baselines[0, : curve.counts[0]]
        return convert_to_traits(peaks, baselines)[np.argsort(baselines - peaks[:, model.HEIGHT], kind="stable")]

    extended_boundaries, gains = (
        boundaries,
        np.diff(inference.estimates[0, boundaries.counts[0] :, model.LOG_LIKELIHOOD]),
    )
    if len(gains) and gains[0] >= calibration.MIN_CANDIDATE_GAIN:
        extended_boundaries = select_model_boundaries(
            inference.shape_tests._replace(counts=boundaries.counts + 1), inference.estimates
        )
    return BoundaryCandidates(
        get_pooled_traits(boundaries),
        int(np.flatnonzero(p_shape <= max(_STRICT_ALPHA, 1 / (replicates + 1))).max(initial=0)),
        SharedBaseline(arrays.chance, compute_baseline_offsets(pooled_series, boundaries)),
        get_pooled_traits(extended_boundaries),
        SharedBaseline(arrays.chance, compute_baseline_offsets(pooled_series, extended_boundaries)),
        convert_to_traits(
            selected_peaks.select("height", "location", "width").to_numpy(), selected_peaks["baseline"].to_numpy()
        ),
        selected_peaks["peaks"].to_numpy(),
    )


def generate_extended_starts(
    starts: Floats, candidates: BoundaryCandidates, listener_count: int
) -> Iterator[tuple[Floats, SharedBaseline | None]]:
    """Yield initial traits with one more row than `starts`, each paired with a shared baseline or None.

    The last row is the new boundary. The baseline, if not None, excludes that boundary.
    """
    if len(starts) < len(candidates.pooled_peaks):
        yield candidates.pooled_peaks[: len(starts) + 1], None
        return
    for proposed_peaks, baseline in (
        (candidates.extended_peaks, candidates.extended_baseline),
        (_compute_median_peaks(candidates, listener_count), None),
    ):
        if len(proposed_peaks) > len(starts):
            distance = np.abs(proposed_peaks[:, LOCATION, None] - starts[:, LOCATION]).min(axis=1, initial=1)
            yield proposed_peaks[np.argsort(distance, kind="stable")[: len(starts) + 1]], baseline
    # A boundary that is rare, or whose location varies widely, is weak in the pooled curve.
    for peak in _find_peak_cluster(
        candidates.listener_peaks[compute_separation_mask(candidates.listener_peaks, starts).all(axis=1)],
        listener_count,
    ):
        yield np.vstack([starts, peak]), None


def _compute_median_peaks(candidates: BoundaryCandidates, listener_count: int) -> Floats:
    """Return the median peaks of the largest model selected for `_MIN_LISTENER_PROPORTION` of the listeners.

    Individual fits resolve close peaks that pooling merges.
    """
    for peak_count in range(MAX_BOUNDARIES, 1, -1):
        models = candidates.listener_peaks[candidates.peak_counts == peak_count].reshape(-1, peak_count, 3)
        if len(models) >= _MIN_LISTENER_PROPORTION * listener_count:
            return np.asarray(np.median(models, axis=0))
    return np.empty((0, 3))


def _find_peak_cluster(peaks: Floats, listener_count: int) -> Floats:
    """Return the median of `peaks` in the location window that contains most of them, as one row.

    Return no rows if that window's peak count is consistent with the false-positive rate of `listener_count` listeners.
    """
    for half_width in _WINDOW_HALF_WIDTHS if len(peaks) else ():
        window_masks = np.abs(np.linspace(0, 1, 41)[:, None] - peaks[:, LOCATION]) <= half_width
        densest_mask = window_masks[window_masks.sum(axis=1).argmax()]
        if pdtrc(densest_mask.sum() - 1, _FALSE_PEAK_RATE * listener_count * 2 * half_width) < _CLUSTER_ALPHA:
            return np.asarray(np.median(peaks[densest_mask], axis=0, keepdims=True))
    return np.empty((0, 3))


def compute_separation_mask(peaks: Floats, other_peaks: Floats) -> Booleans:
    """Return a mask of shape (peaks, other peaks): true where two peaks are distinct rather than one broad peak.

    Two peaks are distinct if their locations differ by more than 1.5 times the sum of their widths.
    """
    width_sums = np.exp(peaks[:, LOG_WIDTH, None]) + np.exp(other_peaks[:, LOG_WIDTH])
    return np.asarray(np.abs(peaks[:, LOCATION, None] - other_peaks[:, LOCATION]) > 1.5 * width_sums)


def select_boundaries(
    count_matrix: CountMatrix, candidates: BoundaryCandidates, listener_count: int, max_peaks: int
) -> list[MixtureFit]:
    """Select the cohort's boundaries by forward selection from `candidates`.

    Return the selected fit, followed by any fits with one more boundary that is neither accepted nor rejected.
    `count_matrix` may be a sample of the `listener_count` listeners.

    A peak of height 0 is not identifiable, so a boundary needs a minimum log-likelihood gain. A candidate that is
    absent from the pooled curve stays in the shared baseline while it is tested. It is therefore accepted only if
    listeners differ in its presence or location, which item effects cannot cause. Listener-specific trends can, so it
    must also exceed the curve on both sides.
    """

    def fit_from_starts(starts: Floats, baseline: SharedBaseline) -> MixtureFit:
        return fit_mixture(count_matrix, initialise_mixture(count_matrix, starts, max_peaks, baseline.chance), baseline)

    starts, baseline = candidates.pooled_peaks[: min(candidates.confirmed_count, MAX_BOUNDARIES)], candidates.baseline
    fit = fit_from_starts(starts, baseline)
    while len(starts) < min(max(max_peaks, 3), MAX_BOUNDARIES):
        inconclusive_fits = []
        for extended_starts, adjusted_baseline in generate_extended_starts(starts, candidates, listener_count):
            extended_fit = fit_from_starts(extended_starts, baseline)
            null_log_likelihood = max(
                fit.log_likelihood, refit_without_last_boundary(count_matrix, extended_fit, baseline).log_likelihood
            )
            gain = extended_fit.log_likelihood - null_log_likelihood
            is_in_pooled_curve = len(extended_starts) <= len(candidates.pooled_peaks)
            if gain < calibration.MIN_WIDENING_GAIN or not (
                is_in_pooled_curve or _is_last_boundary_distinct(extended_fit, count_matrix, baseline)
            ):
                continue
            if adjusted_baseline is not None:
                extended_fit = fit_from_starts(extended_starts, adjusted_baseline)
            if gain >= calibration.MIN_ENTRY_GAIN:
                starts, baseline, fit = extended_starts, adjusted_baseline or baseline, extended_fit
                break
            inconclusive_fits.append(extended_fit)
        else:
            return [fit, *inconclusive_fits]
    return [fit]


def _is_last_boundary_distinct(fit: MixtureFit, count_matrix: CountMatrix, baseline: SharedBaseline) -> bool:
    """Return whether the last peak is separate from the others, and prominent in the classes that have it."""
    traits = fit.model.mean[0, FIRST_BOUNDARY:].reshape(-1, 3)
    if not compute_separation_mask(traits[-1:], traits[:-1]).all():
        return False
    prior_weights = compute_prior_weights(fit.model, fit.draws)
    posterior = prior_weights * ((1 / (fit.likelihood @ prior_weights)) @ fit.likelihood)
    class_indices = np.flatnonzero(fit.model.has_boundary[:, -1])
    draw_indices = np.r_[tuple(fit.draws.class_slices[class_index] for class_index in class_indices)]
    location = np.concatenate([fit.draws.traits[class_index][:, LOCATION - 3] for class_index in class_indices])
    # Binning averages out the baseline's noise at single positions.
    bin_starts = np.unique(np.arange(MIN_BINS) * len(count_matrix.x) // MIN_BINS)
    bin_sizes = np.diff(bin_starts, append=len(count_matrix.x))
    curves = np.add.reduceat(fit.draws.curves[draw_indices], bin_starts, axis=1) / bin_sizes
    peak_bin = np.abs(np.add.reduceat(count_matrix.x, bin_starts) / bin_sizes - location[:, None]).argmin(axis=1)
    left_minima, right_minima = (
        np.minimum.accumulate(curves, axis=1),
        np.minimum.accumulate(curves[:, ::-1], axis=1)[:, ::-1],
    )
    prominence = (curves - np.maximum(left_minima, right_minima))[np.arange(len(draw_indices)), peak_bin] / (
        1 - baseline.chance
    )
    return bool(np.average(prominence, weights=posterior[draw_indices]) >= calibration.MIN_PROMINENCE)


MIN_LISTENERS = 20
MAX_LISTENERS = 1000  # Sample size for estimating the population; all listeners are then classified.
MAX_TRIALS = 1000  # With more, a listener's likelihood is too narrow for the shared draws to resolve.
_RESAMPLE_COUNT = 120


class ClassEstimates(NamedTuple):
    proportions: pl.DataFrame
    boundaries: pl.DataFrame
    probabilities: Floats  # Shape (listeners, peak counts).


def fit_classes(
    count_matrix: CountMatrix,
    candidates: BoundaryCandidates,
    settings: Settings,
    rng: np.random.Generator,
    thread_pool: ThreadPool,
) -> ClassEstimates:
    """Fit the latent-class model and return class proportions, boundaries and listeners' probabilities."""
    count_matrix, listener_count = _subsample_trials(count_matrix, rng), len(count_matrix.trials)
    sample = count_matrix.select_listeners(np.sort(rng.permutation(listener_count)[:MAX_LISTENERS]))
    fit, *alternatives = select_boundaries(sample, candidates, listener_count, settings.max_peaks)
    class_probabilities, posterior = _classify_listeners(count_matrix, fit, thread_pool)
    probabilities = class_probabilities @ _build_peak_count_indicator(fit, settings)
    probabilities /= probabilities.sum(axis=1, keepdims=True)

    proportions = probabilities.mean(axis=0)
    # The Wilson interval, which assumes known classes, is the minimum interval.
    bounds = [*_compute_wilson_interval(proportions, listener_count)]
    for plausible_fit in (fit, *alternatives):
        class_proportions = bootstrap_proportions(plausible_fit, _RESAMPLE_COUNT, rng, thread_pool)
        resampled_proportions = class_proportions @ _build_peak_count_indicator(plausible_fit, settings)
        bounds += list(np.quantile(resampled_proportions, [0.025, 0.975], axis=0, method="weibull"))
    ci_bounds = np.min(bounds, axis=0), np.max(bounds, axis=0)
    class_table = pl.DataFrame([np.arange(len(proportions)), proportions, *ci_bounds], CLASS_SCHEMA, orient="col")
    return ClassEstimates(
        class_table, _build_boundary_table(fit, count_matrix, posterior / listener_count), probabilities
    )


def _classify_listeners(count_matrix: CountMatrix, fit: MixtureFit, thread_pool: ThreadPool) -> tuple[Floats, Floats]:
    """Return each listener's class probabilities, and each draw's posterior summed over listeners."""
    prior_weights, listener_count = compute_prior_weights(fit.model, fit.draws), len(count_matrix.trials)
    class_probabilities = np.empty((listener_count, len(fit.model.has_boundary)))
    block_sums = np.empty((-(-listener_count // MAX_LISTENERS), len(prior_weights)))

    def classify_blocks(block_indices: Integers) -> None:
        for block_index in block_indices:
            members = slice(block_index * MAX_LISTENERS, (block_index + 1) * MAX_LISTENERS)
            posterior = compute_draw_likelihoods(count_matrix.select_listeners(members), fit.draws)[0]
            posterior *= prior_weights
            posterior /= posterior.sum(axis=1, keepdims=True)
            block_sums[block_index] = posterior.sum(axis=0)
            for class_index, class_draws in enumerate(fit.draws.class_slices):
                class_probabilities[members, class_index] = posterior[:, class_draws].sum(axis=1, dtype=np.float64)

    thread_pool.map_tasks(classify_blocks, np.arange(len(block_sums)))
    return class_probabilities, block_sums.sum(axis=0)


def _build_peak_count_indicator(fit: MixtureFit, settings: Settings) -> Floats:
    """Return the indicator matrix, of shape (classes, peak counts), that sums classes by peak count."""
    return np.asarray(np.eye(settings.max_peaks + 1)[fit.model.has_boundary.sum(axis=1)])


def _subsample_trials(count_matrix: CountMatrix, rng: np.random.Generator) -> CountMatrix:
    """Randomly subsample the trials of each listener with more than `MAX_TRIALS` to approximately `MAX_TRIALS`."""
    keep_probability = MAX_TRIALS / count_matrix.trials.sum(axis=1, keepdims=True)
    if keep_probability.min() >= 1:
        return count_matrix
    counts = count_matrix.different, count_matrix.trials - count_matrix.different
    different, same = (
        rng.binomial(count.astype(np.int32), np.minimum(keep_probability, 1)).astype(np.float32) for count in counts
    )
    return CountMatrix(count_matrix.position, different, different + same)


def _compute_wilson_interval(proportion: Floats, listener_count: int) -> tuple[Floats, Floats]:
    z = 1.96 / np.sqrt(listener_count)
    centre, half_width = proportion + z * z / 2, z * np.sqrt(proportion * (1 - proportion) + z * z / 4)
    low, high = (centre - half_width) / (1 + z * z), (centre + half_width) / (1 + z * z)
    return np.clip(low, 0, proportion), np.clip(high, proportion, 1)


def _build_boundary_table(fit: MixtureFit, count_matrix: CountMatrix, posterior: Floats) -> pl.DataFrame:
    """Tabulate each class's boundaries: means and SDs of listeners' true values, without estimation error."""
    first_position, span = count_matrix.position[0], count_matrix.position[-1] - count_matrix.position[0]
    order = np.argsort(fit.model.mean[0, FIRST_BOUNDARY + LOCATION :: 3])
    rows = []
    for has_boundary, class_draws, traits in zip(
        fit.model.has_boundary, fit.draws.class_slices, fit.draws.traits, strict=True
    ):
        numbered_boundaries = [(boundary_number, j) for boundary_number, j in enumerate(order, 1) if has_boundary[j]]
        for boundary_number, j in numbered_boundaries:
            location, log_width = (traits[:, FIRST_BOUNDARY + 3 * j + field] for field in (LOCATION, LOG_WIDTH))
            height = fit.draws.curves[class_draws][
                np.arange(len(traits)), np.abs(location[:, None] - count_matrix.x).argmin(axis=1)
            ]
            values = np.stack([first_position + span * location, span * np.exp(log_width), height])
            mean = np.average(values, axis=1, weights=posterior[class_draws])
            sd = np.sqrt(np.average((values - mean[:, None]) ** 2, axis=1, weights=posterior[class_draws]))
            boundary_set = "+".join(str(boundary_number) for boundary_number, _ in numbered_boundaries)
            rows.append(
                (
                    boundary_set,
                    len(numbered_boundaries),
                    posterior[class_draws].sum(),
                    boundary_number,
                    mean[0],
                    sd[0],
                    mean[1],
                    sd[1],
                    mean[2],
                )
            )
    return pl.DataFrame(rows, BOUNDARY_SCHEMA, orient="row").sort("peaks", "boundary_set", "boundary")
