"""Simulation parameters estimated from the results of a pilot run.

A noisy listener's fit overestimates a peak and can contain a spurious one, so the fits are not used. Each curve is the
listener's mean rate plus a linear trend and a few Gaussians, sampled from its posterior. The prior of each Gaussian's
amplitude, location and width is estimated from the other listeners (empirical Bayes). A Gaussian with little evidence
across listeners is omitted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from cpbatch.errors import InputError, Option
from cpbatch.experiments.discrimination.fitting.series import get_series_keys
from cpbatch.experiments.discrimination.model import BASELINE, FIRST_PEAK
from cpbatch.experiments.discrimination.simulation import (
    PAPER_POSITIONS,
    DiscriminationParameters,
    SimulatedListeners,
    compute_peak_rates,
    rescale_parameters,
)
from cpbatch.experiments.discrimination.tables import DiscriminationResultTables
from cpbatch.formatting import format_count
from cpbatch.numeric.arrays import Floats
from cpbatch.power.cohorts import RandomStreams
from cpbatch.reporting.exclusions import select_included_rows

_MAX_SERIES = 200  # A larger result is subsampled at random.
_MAX_GAUSSIANS = 3
_POSITIONS = np.linspace(0, 1, PAPER_POSITIONS)
_LOCATIONS, _WIDTHS = np.linspace(0, 1, 41), np.geomspace(0.025, 0.25, 7)
_AMPLITUDES, _SLOPES = np.linspace(0, 0.9, 19), np.linspace(-0.8, 0.8, 33)
_SWEEP_COUNT, _BURN_IN, _EM_ITERATIONS = 7, 2, 6
# The prior count of listeners without a component. With less, listeners without a peak often get a small one.
_ABSENCE_PSEUDOCOUNT = 2.0
_MIN_GAIN = 3.0  # The leave-one-out log-likelihood gain over all listeners that a Gaussian needs.
_EFFECT_OPTIONS = Option("power_discrimination(baseline=..., peaks=...)", flag="--baseline and --peak")


@dataclass(frozen=True, kw_only=True, eq=False)
class PilotParameters(DiscriminationParameters):
    true_parameters: Floats  # In the paper's steps, with several posterior samples per listener.
    slopes: Floats  # The change in rate from the first position to the last.
    listener_count: int
    directory: str

    def __post_init__(self) -> None:
        """Skip validation, because these fields are not user input."""

    @property
    def options(self) -> dict[str, Any]:
        return {}

    def draw_listeners(self, listener_count: int, position_count: int, streams: RandomStreams) -> SimulatedListeners:
        sample_indices = streams.rng.integers(len(self.true_parameters), size=listener_count)
        true_parameters = rescale_parameters(self.true_parameters[sample_indices], position_count)
        trends = self.slopes[sample_indices, None] * np.linspace(-0.5, 0.5, position_count)
        return SimulatedListeners(
            true_parameters,
            np.clip(compute_peak_rates(np.arange(1.0, position_count + 1), true_parameters) + trends, self.chance, 1),
        )

    def describe_effect(self) -> str:
        return (
            f"listeners like the {format_count(self.listener_count, 'listener')} in {self.directory}, "
            "with a peak or without"
        )


def estimate_pilot_parameters(result: DiscriminationResultTables, directory: str) -> PilotParameters:
    """Return parameters that simulate listeners like those of `result`, which was loaded from `directory`."""
    rng = np.random.default_rng(0)
    listener_count, different, trials = _aggregate_counts(result, rng)
    listeners = select_included_rows(result.listeners, result.record.settings)
    gaussian_count = min(max(listeners.select(pl.col("peaks").max()).item() or 0, 1), _MAX_GAUSSIANS)
    # Use one BLAS thread, so that every shard samples identical listeners.
    with threadpool_limits(1, "blas"):
        samples = list(_sample_curves(different, trials, gaussian_count, rng))[_BURN_IN:]
    true_parameters, slopes = (np.concatenate(arrays) for arrays in zip(*samples, strict=True))
    if np.isnan(true_parameters[:, FIRST_PEAK]).all():
        raise InputError(
            t"The listeners in {directory} give too little evidence of a peak. Assume one, with {_EFFECT_OPTIONS}."
        )
    chance = result.record.settings.chance
    return PilotParameters(
        true_parameters=true_parameters,
        slopes=slopes,
        listener_count=listener_count,
        directory=directory,
        chance=chance,
    )


def _aggregate_counts(result: DiscriminationResultTables, rng: np.random.Generator) -> tuple[int, Floats, Floats]:
    """Return the number of listeners used, and their "different" and trial counts.

    The counts have shape (series, `PAPER_POSITIONS`), with each position rounded to the nearest of the paper's steps.
    """
    keys = get_series_keys(result.listeners, result.record.settings)
    listeners = select_included_rows(result.listeners, result.record.settings)
    series = listeners.filter(pl.col("positions") > 1).select(*keys, "first_position", "last_position")
    if series.is_empty():
        raise InputError(t"No listener in those results has a curve. Assume one, with {_EFFECT_OPTIONS}.")
    series = series[np.sort(rng.permutation(series.height)[:_MAX_SERIES])].with_row_index("\0row")
    rows = result.curves.join(series, on=keys, nulls_equal=True)
    scaled_position = (rows["position"] - rows["first_position"]) / (rows["last_position"] - rows["first_position"])
    cell_indices = (
        rows["\0row"].to_numpy(),
        np.rint(scaled_position.to_numpy() * (len(_POSITIONS) - 1)).astype(np.int64),
    )
    different, trials = np.zeros((2, series.height, len(_POSITIONS)))
    np.add.at(different, cell_indices, rows["different"].to_numpy())
    np.add.at(trials, cell_indices, (rows["different"] + rows["same"]).to_numpy())
    return series["listener"].n_unique(), different, trials


def _sample_curves(
    different: Floats, trials: Floats, gaussian_count: int, rng: np.random.Generator
) -> Iterator[tuple[Floats, Floats]]:
    """Yield the curve parameters and the trend slopes after each Gibbs sweep over the curves' components."""
    series_count, rates = len(trials), different / np.maximum(trials, 1)
    mean_rates = different.sum(axis=1, keepdims=True) / trials.sum(axis=1, keepdims=True)
    gaussians = np.exp(-0.5 * np.square((_POSITIONS - _LOCATIONS[:, None, None]) / _WIDTHS[:, None]))
    # The height of a peak much narrower than the gaps between positions is not identifiable.
    position_gap = 1 / (np.median((trials > 0).sum(axis=1)) - 1)
    width_indices = np.flatnonzero(min(position_gap / 2, _WIDTHS[-1]) <= _WIDTHS)
    basis_functions = [*[gaussians[:, width_indices]] * gaussian_count, (_POSITIONS - 0.5)[None, None]]
    coefficients = [*[_AMPLITUDES] * gaussian_count, _SLOPES]
    components = np.zeros((gaussian_count + 1, *trials.shape))
    grid_indices = np.zeros((gaussian_count + 1, 3, series_count), np.int64)

    def average_over_trials(values: Floats) -> Floats:
        return np.asarray((trials * values).sum(axis=1, keepdims=True) / trials.sum(axis=1, keepdims=True))

    for _ in range(_SWEEP_COUNT):
        # Sample the trend first; otherwise Gaussians at the endpoints would absorb it.
        for component_index in (gaussian_count, *range(gaussian_count)):
            curves = components.sum(axis=0)
            fitted_rates = np.clip(mean_rates - average_over_trials(curves) + curves, 0.03, 0.97)
            # One variance for all of a series' positions keeps the estimates unbiased.
            variance_sum = (trials * fitted_rates * (1 - fitted_rates)).sum(axis=1, keepdims=True)
            posterior = _compute_posterior(
                rates - (curves - components[component_index]),
                trials / (variance_sum / trials.sum(axis=1, keepdims=True)),
                basis_functions[component_index],
                coefficients[component_index],
            )
            cumulative_posterior = posterior.reshape(series_count, -1).cumsum(axis=1, dtype=np.float64)
            thresholds = cumulative_posterior[:, -1:] * rng.random((series_count, 1))
            cell_indices = (cumulative_posterior < thresholds).sum(axis=1)
            grid_indices[component_index] = np.unravel_index(cell_indices, posterior.shape[1:])
            location_index, width_index, coefficient_index = grid_indices[component_index]
            components[component_index] = (
                coefficients[component_index][coefficient_index, None]
                * basis_functions[component_index][location_index, width_index]
            )
        baseline = mean_rates - average_over_trials(components.sum(axis=0))
        location_index, width_index, coefficient_index = grid_indices[:gaussian_count].transpose(1, 2, 0)
        step_count = PAPER_POSITIONS - 1
        peaks = np.stack(
            [
                baseline + _AMPLITUDES[coefficient_index],
                1 + step_count * _LOCATIONS[location_index],
                step_count * _WIDTHS[width_indices][width_index],
            ],
            axis=2,
        )
        peaks[coefficient_index == 0] = np.nan
        true_parameters = np.zeros((series_count, FIRST_PEAK + 3 * gaussian_count))
        true_parameters[:, BASELINE] = baseline[:, 0]
        sorted_peaks = np.take_along_axis(peaks, np.argsort(peaks[..., 1:2], axis=1), axis=1)
        true_parameters[:, FIRST_PEAK:] = sorted_peaks.reshape(series_count, -1)
        yield true_parameters, _SLOPES[grid_indices[gaussian_count, 2]]


def _compute_posterior(rates: Floats, weights: Floats, basis_functions: Floats, coefficients: Floats) -> Floats:
    """Return one component's posterior, indexed by series, location, width and coefficient.

    The likelihood is that of weighted least squares with a free intercept.
    """
    weight_sum, flat_basis = weights.sum(axis=1, keepdims=True), basis_functions.reshape(-1, basis_functions.shape[-1])
    centred_rates = rates - (weights * rates).sum(axis=1, keepdims=True) / weight_sum
    projection = ((weights * centred_rates) @ flat_basis.T)[..., None]
    information = (weights @ np.square(flat_basis).T - np.square(weights @ flat_basis.T) / weight_sum)[..., None]
    log_ratio = (coefficients * projection - 0.5 * coefficients**2 * information).reshape(
        len(rates), *basis_functions.shape[:2], len(coefficients)
    )
    max_log_ratio = log_ratio.max(axis=(1, 2, 3), keepdims=True)
    likelihood = np.exp(np.maximum(log_ratio - max_log_ratio, -60).astype(np.float32))

    # Each prior starts with a pseudocount of one or two listeners, which favours an absent or else small component.
    is_absent = np.isclose(coefficients, 0)
    decaying_prior = ~is_absent * np.exp(-np.abs(coefficients) / 0.3)
    pseudocounts = [np.full(length, 1 / length) for length in basis_functions.shape[:2]] + [
        _ABSENCE_PSEUDOCOUNT * is_absent + decaying_prior / decaying_prior.sum() / 2
    ]
    responsibilities = [np.zeros((len(rates), len(pseudocount))) for pseudocount in pseudocounts]
    for _ in range(_EM_ITERATIONS):
        priors = (
            pseudocount + responsibility.sum(axis=0) - responsibility
            for pseudocount, responsibility in zip(pseudocounts, responsibilities, strict=True)
        )
        location_prior, width_prior, coefficient_prior = (
            (prior / prior.sum(axis=1, keepdims=True)).astype(np.float32) for prior in priors
        )
        posterior = likelihood * (
            location_prior[:, :, None, None] * (width_prior[:, :, None] * coefficient_prior[:, None])[:, None]
        )
        evidence = posterior.sum(axis=(1, 2, 3), keepdims=True)
        posterior /= evidence
        # A listener without this component contributes no information on its location or width.
        presence_posterior = posterior @ (~is_absent).astype(np.float32)
        responsibilities = [presence_posterior.sum(axis=2), presence_posterior.sum(axis=1), posterior.sum(axis=(1, 2))]
    if (np.log(evidence) + max_log_ratio).sum() < _MIN_GAIN:
        return np.broadcast_to(is_absent.astype(float), posterior.shape)
    return np.asarray(posterior)
