"""The tables `listeners`, `fits` and `peaks`, and the task-dependent columns (d′ and below-chance status).

The tables are built without their keys: the column `SERIES_INDEX` indexes the series of the kernel arrays.
"""

from functools import partial
from itertools import compress

import numpy as np
import polars as pl
from scipy.special import bdtr

from cpbatch.experiments.discrimination.fitting.arrays import MIN_POSITIONS, UNTESTED, DiscriminationArrays
from cpbatch.experiments.discrimination.fitting.estimates import compute_model_rates
from cpbatch.experiments.discrimination.inference.pipeline import InferenceResult
from cpbatch.experiments.discrimination.inference.significance import compute_chi2_p_value
from cpbatch.experiments.discrimination.input.clean_table import TRIALS
from cpbatch.experiments.discrimination.model import BASELINE, FIRST_PEAK, HEIGHT, LOCATION, LOG_LIKELIHOOD, WIDTH
from cpbatch.numeric.arrays import Booleans, Floats, Integers
from cpbatch.settings import CHANCE_RATES, Settings
from cpbatch.stats.signal_detection import (
    FORCED_CHOICE_MODELS,
    compute_corrected_rate,
    compute_z_score,
    predict_ax_rate,
    solve_d_prime,
)

SERIES_INDEX = "\0series"


def mask_with_null(null_mask: Booleans, values: Integers | Booleans) -> pl.Series:
    """Return `values` as a Polars series that is null where `null_mask` is true."""
    return pl.Series(values).scatter(np.flatnonzero(null_mask), None)


def build_listener_table(inference: InferenceResult, p_fit: Floats) -> pl.DataFrame:
    arrays, boundary_counts = inference.arrays, inference.boundaries.counts
    different, same = arrays.sum_by_series(arrays.different), arrays.sum_by_series(arrays.same)
    status = np.select(
        [arrays.sizes == 1, arrays.sizes < MIN_POSITIONS, different == 0, same == 0],
        ["one position", "too few positions", "always same", "always different"],
        "ok",
    )
    return pl.DataFrame(
        {
            SERIES_INDEX: np.arange(arrays.series_count),
            "trials": (different + same).astype(np.int64),
            "different": different.astype(np.int64),
            "positions": arrays.sizes,
            "first_position": arrays.first_position,
            "last_position": arrays.last_position,
            "peaks": mask_with_null(boundary_counts == UNTESTED, boundary_counts),
            "undecided": mask_with_null(boundary_counts == UNTESTED, inference.undecided.mask.sum(axis=(1, 2))),
            "max_peaks": arrays.max_peaks,
            "shape": pl.Series(inference.undecided.shape.tolist(), dtype=pl.String),
            "status": pl.Series(status.tolist(), dtype=pl.String),
            "p_fit": p_fit,
        },
        nan_to_null=True,
    )


def build_fit_table(inference: InferenceResult) -> pl.DataFrame:
    arrays, estimates, tests, boundary_counts = (
        inference.arrays,
        inference.estimates,
        inference.peak_tests,
        inference.boundaries.counts,
    )
    series_index, peak_counts = np.nonzero(np.arange(estimates.shape[1]) <= arrays.max_peaks[:, None])
    log_likelihood = estimates[series_index, peak_counts, LOG_LIKELIHOOD]
    improvement = np.where(
        peak_counts > 0, log_likelihood - estimates[series_index, peak_counts - 1, LOG_LIKELIHOOD], np.nan
    )
    parameter_counts, replicates = 1 + 3 * peak_counts, tests.replicate_counts[series_index, peak_counts]
    return pl.DataFrame(
        {
            SERIES_INDEX: series_index,
            "peaks": peak_counts,
            "log_likelihood": log_likelihood,
            "improvement": improvement,
            "p_value": tests.p_value[series_index, peak_counts],
            "replicates": mask_with_null(replicates == 0, replicates),
            "p_chi2": np.array([compute_chi2_p_value(gain) for gain in improvement.tolist()]),
            "baseline": estimates[series_index, peak_counts, BASELINE],
            "aic": 2 * parameter_counts - 2 * log_likelihood,
            "bic": parameter_counts * np.log(arrays.sum_by_series(arrays.different + arrays.same))[series_index]
            - 2 * log_likelihood,
            "selected": mask_with_null(
                boundary_counts[series_index] == UNTESTED, peak_counts == boundary_counts[series_index]
            ),
            "p_shape": inference.shape_tests.p_value[series_index, peak_counts],
        },
        nan_to_null=True,
    )


BELOW_CHANCE = "below chance"
# Selects the rows of `listeners` that enter the pooled curve. A constant response says nothing about the curve's shape.
IS_POOLABLE = ~pl.col("status").is_in(["always same", "always different", BELOW_CHANCE])
# Stricter than --alpha, because guessing listeners are common and this status excludes them from group analyses.
_BELOW_CHANCE_ALPHA = 0.005


def compute_d_primes(
    counts: pl.DataFrame, listener_attributes: pl.DataFrame, settings: Settings
) -> dict[str, pl.Series]:
    """Return the columns `d_prime` (yes/no) and `d_prime_task` for the rows of `counts`.

    `listener_attributes` has the catch-trial counts.
    """
    yes_no_d_prime = task_d_prime = pl.Series(dtype=pl.Float64).extend_constant(None, counts.height)
    hit_rate = compute_corrected_rate(pl.col("different"), TRIALS)
    if listener_attributes["catch_trials"].sum():
        listener_keys, catch_columns = ["listener", *settings.by], (pl.col("false_alarms"), pl.col("catch_trials"))
        counts = counts.join(listener_attributes, on=listener_keys, how="left", maintain_order="left")
        yes_no_d_prime = compute_z_score(counts, pl.col("different"), TRIALS) - compute_z_score(counts, *catch_columns)
        if settings.task == "ax" or not settings.chance:
            task_d_prime = _solve_d_prime(
                counts.select(hits=hit_rate, false_alarms=compute_corrected_rate(*catch_columns)), "ax"
            )
    # The task's decision rule applies only if `settings.chance` is that task's chance rate.
    if settings.task in FORCED_CHOICE_MODELS and abs(settings.chance - CHANCE_RATES[settings.task]) < 0.005:
        task_d_prime = _solve_d_prime(counts.select(hits=hit_rate), settings.task)
    return {"d_prime": yes_no_d_prime, "d_prime_task": task_d_prime}


def _solve_d_prime(rates: pl.DataFrame, task: str) -> pl.Series:
    """Return the d′ of `task` for each row of `rates`, solving each distinct row once."""
    distinct_rates = rates.drop_nulls().unique()
    if task == "ax":
        solutions = solve_d_prime(
            partial(predict_ax_rate, false_alarm_rate=distinct_rates["false_alarms"].to_numpy()),
            distinct_rates["hits"].to_numpy(),
        )
    else:
        solutions = solve_d_prime(FORCED_CHOICE_MODELS[task], distinct_rates["hits"].to_numpy())
    solved_rates = distinct_rates.with_columns(d=solutions)
    return rates.join(solved_rates, on=rates.columns, how="left", maintain_order="left")["d"]


def mark_below_chance(listeners: pl.DataFrame, chance: float) -> pl.DataFrame:
    """Return `listeners` with the status `BELOW_CHANCE` where the overall rate is significantly below `chance`.

    The test is a one-sided binomial test of all of a series' trials. The usual causes are swapped response keys and a
    misunderstood task.
    """
    if not chance:
        return listeners
    p_values = bdtr(listeners["different"].to_numpy().astype(np.float64), listeners["trials"].to_numpy(), chance)
    is_below = pl.Series(p_values <= _BELOW_CHANCE_ALPHA)
    return listeners.with_columns(status=pl.when(is_below).then(pl.lit(BELOW_CHANCE)).otherwise("status"))


_CEILING_TOLERANCE = 1e-4  # A penalty enforces P ≤ 1, so that bound is met only to this tolerance.
PEAK_FIELDS = {"location": LOCATION, "width": WIDTH, "height": HEIGHT}


def build_peak_table(inference: InferenceResult, ci_bounds: Floats) -> pl.DataFrame:
    """Return the table `peaks`: every model's peaks and the refitted boundaries, with intervals from `ci_bounds`."""
    table = _build_model_rows(inference, ci_bounds)
    if inference.boundaries.is_refitted.any():
        table = pl.concat([table, _build_refitted_rows(inference, ci_bounds)]).sort(SERIES_INDEX, maintain_order=True)
    return table


def extract_fitted_peaks(
    arrays: DiscriminationArrays, estimates: Floats
) -> tuple[Integers, Integers, Integers, Floats]:
    """Return the series index, the model's peak count, the peak index and the parameters of every fitted peak."""
    model_sizes = np.arange(estimates.shape[1])
    series_index, peak_counts, peak_index = np.nonzero(
        (model_sizes <= arrays.max_peaks[:, None])[:, :, None] & (model_sizes[:-1] < model_sizes[:, None])
    )
    return (
        series_index,
        peak_counts,
        peak_index,
        estimates[series_index[:, None], peak_counts[:, None], FIRST_PEAK + 3 * peak_index[:, None] + np.arange(3)],
    )


def _build_model_rows(inference: InferenceResult, ci_bounds: Floats) -> pl.DataFrame:
    arrays, estimates, boundaries = inference.arrays, inference.estimates, inference.boundaries
    series_index, peak_counts, peak_index, parameters = extract_fitted_peaks(arrays, estimates)
    baseline, is_selected = (
        estimates[series_index, peak_counts, BASELINE],
        (peak_counts == boundaries.counts[series_index]) & ~boundaries.is_refitted[series_index],
    )
    is_untested = boundaries.counts[series_index] == UNTESTED
    return pl.DataFrame(
        {
            SERIES_INDEX: series_index,
            "peaks": peak_counts,
            "peak": peak_index + 1,
            **_build_parameter_columns(
                parameters, np.where(is_selected[:, None, None], ci_bounds[series_index, peak_index], np.nan)
            ),
            "selected": mask_with_null(is_untested, is_selected),
            "at_limit": _format_active_bounds(
                arrays,
                series_index,
                parameters,
                baseline,
                _compute_local_max_rates(arrays, estimates)[series_index, peak_counts, peak_index],
            ),
            "baseline": baseline,
            "undecided": mask_with_null(is_untested, inference.undecided.mask[series_index, peak_counts, peak_index]),
        }
    )


def _build_refitted_rows(inference: InferenceResult, ci_bounds: Floats) -> pl.DataFrame:
    """Return the rows of refitted boundaries, whose `peaks` is null because they are in none of the paper's models.

    The Gaussians of a trend follow the boundaries, with a null `peak`.
    """
    boundaries = inference.boundaries
    gaussian_indices = np.arange((boundaries.estimate.shape[1] - FIRST_PEAK) // 3)
    series_index, peak_index = np.nonzero(
        boundaries.is_refitted[:, None] & (gaussian_indices < boundaries.gaussian_counts[:, None])
    )
    parameters = boundaries.estimate[series_index[:, None], FIRST_PEAK + 3 * peak_index[:, None] + np.arange(3)]
    baseline, intervals = boundaries.estimate[series_index, BASELINE], np.full((len(series_index), 3, 2), np.nan)
    is_selected = peak_index < boundaries.counts[series_index]
    selected_indices = series_index[is_selected], peak_index[is_selected]
    parameters[is_selected], baseline[is_selected], intervals[is_selected] = (
        boundaries.peaks[selected_indices],
        boundaries.baselines[selected_indices],
        ci_bounds[selected_indices],
    )
    return pl.DataFrame(
        {
            SERIES_INDEX: series_index,
            "peaks": pl.Series([None] * len(series_index), dtype=pl.Int64),
            "peak": mask_with_null(~is_selected, peak_index + 1),
            **_build_parameter_columns(parameters, intervals),
            "selected": is_selected,
            "at_limit": _format_active_bounds(
                inference.arrays, series_index, parameters, baseline, np.zeros(len(series_index))
            ),
            "baseline": baseline,
            "undecided": np.zeros(len(series_index), np.bool_),
        }
    )


def _build_parameter_columns(parameters: Floats, intervals: Floats) -> dict[str, Floats | pl.Series]:
    return {name: parameters[:, field_index] for name, field_index in PEAK_FIELDS.items()} | {
        f"{name}_{bound}": pl.Series(intervals[:, field_index, bound_index], nan_to_null=True)
        for name, field_index in PEAK_FIELDS.items()
        for bound_index, bound in enumerate(("low", "high"))
    }


def _format_active_bounds(
    arrays: DiscriminationArrays, series_index: Integers, parameters: Floats, baseline: Floats, max_rate: Floats
) -> pl.Series:
    """Return the column `at_limit`: the comma-separated names of the bounds that each peak reaches, or null."""
    height, location, width = parameters[:, HEIGHT], parameters[:, LOCATION], parameters[:, WIDTH]
    bound_masks = {
        "min_location": location <= arrays.first_position[series_index],
        "max_location": location >= arrays.last_position[series_index],
        "min_width": width <= arrays.min_width[series_index],
        "max_width": width >= arrays.max_width[series_index],
        "min_height": height <= baseline,
        "max_height": height >= 1 - _CEILING_TOLERANCE,
        "ceiling": (max_rate >= 1 - _CEILING_TOLERANCE) & (height < 1 - _CEILING_TOLERANCE),
        "min_baseline": baseline <= arrays.chance,
    }
    names = [
        ",".join(compress(bound_masks, is_active)) or None
        for is_active in np.transpose([*bound_masks.values()]).tolist()
    ]
    return pl.Series(names, dtype=pl.String)


def _compute_local_max_rates(arrays: DiscriminationArrays, estimates: Floats) -> Floats:
    """Return the curve's maximum at the positions within three widths of each peak, by series, model and peak."""
    max_rates = np.zeros((*estimates.shape[:2], estimates.shape[1] - 1))
    for peak_count in range(2, estimates.shape[1]):
        rates = compute_model_rates(arrays, estimates[:, peak_count], peak_count)
        for peak_index in range(peak_count):
            location, width = (
                np.repeat(estimates[:, peak_count, FIRST_PEAK + 3 * peak_index + field_index], arrays.sizes)
                for field_index in (LOCATION, WIDTH)
            )
            is_near = np.abs(arrays.position - location) < 3 * width
            max_rates[:, peak_count, peak_index] = np.maximum.reduceat(np.where(is_near, rates, 0), arrays.offsets[:-1])
    return max_rates
