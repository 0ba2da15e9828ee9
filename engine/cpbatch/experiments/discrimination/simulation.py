"""Simulated discrimination listeners, of the paper's three types or with user-defined parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np
import polars as pl
from scipy.special import expit

from cpbatch.errors import InputError, Option
from cpbatch.experiments.discrimination.fitting.estimates import evaluate_curves
from cpbatch.experiments.discrimination.model import BASELINE, FIRST_PEAK, HEIGHT, LOCATION, WIDTH
from cpbatch.fork_guard import add_fork_guard
from cpbatch.models.label_model import predict_discrimination_rate, predict_label_discriminability
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.power.cohorts import CohortSpec, RandomStreams, SimulationParameters, shift_logits
from cpbatch.settings import MAX_PEAKS
from cpbatch.storage.simulation import (
    Simulation,
    build_trial_table,
    generate_listener_ids,
    validate_design_size,
)

# Location and width, both in percent of the continuum, and height.
type Peak = tuple[float, float, float]

PAPER_POSITIONS = 130
# Mean parameters of each type, in the paper's steps: the baseline, then each peak's height, location and width.
PAPER_LISTENER_TYPES = ((0.5,), (0.16, 0.8, 49.0, 11.0), (0.13, 0.75, 53.0, 9.0, 0.6, 113.0, 8.0))
_HEIGHTS, _LOCATIONS, _WIDTHS = (slice(FIRST_PEAK + field, None, 3) for field in (HEIGHT, LOCATION, WIDTH))
_STEPS_PER_PERCENT = (PAPER_POSITIONS - 1) / 100  # The paper's steps in one percent of the continuum.
_PAPER_DISTANCE = 0.9 / 0.039 / _STEPS_PER_PERCENT


class SimulatedListeners(NamedTuple):
    """True parameters and response rates, with one row per simulated listener."""

    # In the format of an estimate, on positions 1, 2, …, with NaN for absent peaks. A labeller has one peak, which
    # holds the labelling curve's location and width, and the categoricity as its height.
    truth: Floats
    rates: Floats  # One column per position.


class DiscriminationOptions(TypedDict, total=False):
    """The fields of `DiscriminationParameters`, as keyword arguments."""

    baseline: float | None
    peaks: Sequence[Peak]
    labeller: tuple[float, float, float] | None
    distance: float
    trend: float
    item_sd: float
    listener_sd: float
    location_sd: float
    width_sd: float
    chance: float


@dataclass(frozen=True, kw_only=True)
class DiscriminationParameters(SimulationParameters):
    """The population parameters of simulated listeners, described in `simulate_discrimination`.

    Without `baseline`, listeners cycle through the paper's three types.
    """

    baseline: float | None = None
    peaks: Sequence[Peak] = ()
    labeller: tuple[float, float, float] | None = None  # The labelling curve's location and width, and categoricity.
    distance: float = _PAPER_DISTANCE  # Between a pair's stimuli, in percent. Used only with `labeller`.
    trend: float = 0.0  # In logits, from the first position to the last.
    item_sd: float = 0.0  # In logits.
    listener_sd: float = 0.2  # Of the logits of baseline and height.
    location_sd: float = 300 / (PAPER_POSITIONS - 1)
    width_sd: float = 0.1  # Of ln width.
    chance: float = 0.0

    def __post_init__(self) -> None:
        self.validate_ranges(
            distance=(0.1, 200),
            trend=(-20, 20),
            item_sd=(0, 5),
            listener_sd=(0, 5),
            location_sd=(0, 100),
            width_sd=(0, 5),
            chance=(0, 0.99),
        )
        object.__setattr__(self, "peaks", tuple(sorted(tuple(map(float, peak)) for peak in self.peaks)))
        if self.labeller is not None:
            object.__setattr__(self, "labeller", tuple(map(float, self.labeller)))
        if min(listener_type[0] for listener_type in self._build_listener_types()) < self.chance:
            raise InputError(
                t"The baseline is below the chance rate of {self.chance:.3g}. Give a higher {Option('baseline')}."
            )

    def _build_listener_types(self) -> Sequence[tuple[float, ...]]:
        if self.labeller is None:
            return (
                PAPER_LISTENER_TYPES
                if self.baseline is None and not self.peaks
                else [build_listener_type(self.baseline, self.peaks)]
            )
        if self.peaks:
            raise InputError(
                t"{Option('labeller')} and {Option('peaks')} each give the shape of the curve. "
                t"Give only one of the two."
            )
        labeller = self.labeller
        if len(labeller) != 3 or not (0 <= labeller[0] <= 100 and 0 < labeller[1] <= 300 and 0 <= labeller[2] <= 1):
            raise InputError(
                t"{Option('labeller', labeller, ','.join(map(str, labeller)))}: give LOCATION,WIDTH,CATEGORICITY, with "
                t"location and width in percent of the continuum, and a categoricity from 0 to 1."
            )
        return [
            (
                *build_listener_type(self.baseline, ()),
                labeller[2],
                1 + _STEPS_PER_PERCENT * labeller[0],
                _STEPS_PER_PERCENT * labeller[1],
            )
        ]

    def draw_listeners(self, listener_count: int, position_count: int, streams: RandomStreams) -> SimulatedListeners:
        truth = rescale_parameters(
            sample_listeners(self._build_listener_types(), listener_count, streams, self), position_count
        )
        x = np.arange(1.0, position_count + 1)
        rates = self._compute_labeller_rates(x, truth) if self.labeller else compute_peak_rates(x, truth)
        if self.trend or self.item_sd:
            logits = self.trend * np.linspace(-0.5, 0.5, position_count)
            logits += self.item_sd * streams.item_rng.standard_normal(position_count)
            above_chance = np.maximum(rates - self.chance, 0) / (1 - self.chance)
            rates = self.chance + (1 - self.chance) * shift_logits(above_chance, logits)
        return SimulatedListeners(truth, rates)

    def compute_pair_distance(self, position_count: int) -> float:
        """Return `distance` in steps of a continuum with `position_count` positions."""
        return self.distance * (position_count - 1) / 100

    def _compute_labeller_rates(self, x: Floats, truth: Floats) -> Floats:
        """Return the discrimination rates at `x` that logistic labelling curves predict.

        A labelling curve's width is the distance from its 5% point to its 95% point.
        """
        half_distance, slope = self.compute_pair_distance(len(x)) / 2, 2 * np.log(19) / truth[:, _WIDTHS]
        upper_probabilities = (
            expit((x + offset - truth[:, _LOCATIONS]) * slope) for offset in (-half_distance, half_distance)
        )
        p, q = (np.stack([1 - p_upper, p_upper], axis=-1) for p_upper in upper_probabilities)
        # Equal for all forced choices.
        predicted_difference = predict_label_discriminability(p, q, "abx" if self.chance else "ax")
        return predict_discrimination_rate(truth[:, BASELINE, None], truth[:, _HEIGHTS], predicted_difference)

    def describe_effect(self) -> str:
        descriptions = [
            f"a peak of {height:g} at {location:g}% (width {width:g}%)" for location, width, height in self.peaks
        ]
        if self.labeller:
            location, width, categoricity = self.labeller
            descriptions = [f"a labelling boundary at {location:g}% (width {width:g}%, categoricity {categoricity:g})"]
        return (
            f"{' and '.join(descriptions) or 'no peak'} on a baseline of {self.baseline:.3g}{self.format_variability()}"
        )


@add_fork_guard
def simulate_discrimination(
    listeners: int = 62,
    *,
    positions: int = PAPER_POSITIONS,
    repetitions: int = 2,
    versus: Mapping[str, Any] | None = None,
    within: float | None = None,
    cohorts: int = 1,
    seed: int = 0,
    **options: Unpack[DiscriminationOptions],
) -> Simulation:
    """Simulate a same/different experiment, by default in Boersma & Chládková's design.

    Without `baseline`, listeners cycle through the paper's types with 0, 1 and 2 peaks. Locations, widths and
    distances in `options` are in percent of the continuum; those in the result are in positions.

    Parameters
    ----------
    listeners : int, default 62
        The number of listeners per group.
    positions : int, default 130
        The number of stimulus pairs, at positions 1, 2, and so on.
    repetitions : int, default 2
        The number of trials per position.
    versus : mapping of str to any, optional
        The `options` that differ in a second group, for example ``{"baseline": 0.4}``. Adds a `group` column.
    within : float, optional
        Makes the two groups the same listeners in two conditions. It is the correlation, from 0 to 1, between a
        listener's deviations from the population mean in the two.
    cohorts : int, default 1
        The number of repetitions of the whole experiment. More than one adds a `cohort` column.
    seed : int, default 0
        The seed of all random numbers.
    **options
        The population parameters listed under Other Parameters.

    Returns
    -------
    Simulation
        The trials and the true parameters.

    Other Parameters
    ----------------
    baseline : float, optional
        The rate of "different" away from the peaks. Required with `peaks` or `labeller`.
    peaks : sequence of (float, float, float), optional
        The location, width and height of each peak.
    labeller : (float, float, float), optional
        Instead of `peaks`: the location and width of a labelling curve that predicts discrimination, and the
        categoricity.
    distance : float, default 17.9
        The distance between the stimuli of a pair. Used only with `labeller`.
    trend : float, default 0
        The increase from the first position to the last, in logits.
    item_sd : float, default 0
        The SD of a per-position effect that all listeners share, in logits.
    listener_sd : float, default 0.2
        The between-listener SD of the logits of baseline and height.
    location_sd : float, default 2.3
        The between-listener SD of location.
    width_sd : float, default 0.1
        The between-listener SD of ln width.
    chance : float, default 0
        The lowest rate, for forced-choice tasks.

    Raises
    ------
    InputError
        If an option is out of range, or the design exceeds the trial limit.

    Examples
    --------
    >>> simulation = cpbatch.simulate_discrimination(4, positions=20, baseline=0.3, peaks=[(50, 7, 0.8)])
    >>> simulation.trials.height
    160
    >>> simulation.truth["peaks"].to_list()
    [1, 1, 1, 1]
    """
    cohort = CohortSpec.from_options(DiscriminationParameters(**options), versus, within)
    validate_design_size(cohort.count_listeners(listeners, cohorts), positions, repetitions)
    return cohort.simulate_cohorts(partial(_simulate_group, int(listeners), positions, repetitions), cohorts, seed)


def build_listener_type(baseline: float | None, peaks: Sequence[Peak]) -> tuple[float, ...]:
    """Validate `baseline` and `peaks`, and return them in the format of `PAPER_LISTENER_TYPES`."""
    if baseline is None or not 0 < baseline < 1:
        raise InputError(
            t"{Option('baseline')} is {baseline}; give the rate of different away from the peaks, between 0 and 1."
        )
    listener_type = [baseline]
    for peak in sorted(peaks):
        if len(peak) != 3 or not (0 <= peak[0] <= 100 and 0 < peak[1] <= 100 and baseline < peak[2] < 1):
            raise InputError(
                t"{Option('peaks', [peak], ','.join(map(str, peak)))}: give LOCATION,WIDTH,HEIGHT, with location and "
                t"width in percent of the continuum, and a height between the baseline and 1."
            )
        listener_type += [peak[2], 1 + _STEPS_PER_PERCENT * peak[0], _STEPS_PER_PERCENT * peak[1]]
    if len(peaks) > MAX_PEAKS:
        raise InputError(t"{Option('peaks')} gives {len(peaks)} peaks; give at most {MAX_PEAKS}.")
    return tuple(listener_type)


def sample_listeners(
    listener_types: Sequence[tuple[float, ...]],
    listener_count: int,
    streams: RandomStreams,
    parameters: DiscriminationParameters,
) -> Floats:
    """Return true parameters in the paper's steps, cycling through `listener_types`, with NaN for absent peaks."""
    type_means = np.full((len(listener_types), 1 + max(map(len, listener_types))), np.nan)
    for row, listener_type in zip(type_means, listener_types, strict=True):
        row[BASELINE : BASELINE + len(listener_type)] = listener_type
    truth = type_means[np.arange(listener_count) % len(listener_types)]
    noise, chance = streams.draw_deviations(*truth.shape), parameters.chance
    for rate_columns in (BASELINE, _HEIGHTS):
        # Categoricity is a proportion of the range above the baseline, so the chance rate does not bound it.
        lower_bound = 0.0 if parameters.labeller and rate_columns == _HEIGHTS else chance
        with np.errstate(divide="ignore"):
            odds_against = (1 - lower_bound) / (truth[:, rate_columns] - lower_bound) - 1
        truth[:, rate_columns] = lower_bound + (1 - lower_bound) / (
            1 + odds_against * np.exp(parameters.listener_sd * noise[:, rate_columns])
        )
    truth[:, _LOCATIONS] += parameters.location_sd * (PAPER_POSITIONS - 1) / 100 * noise[:, _LOCATIONS]
    truth[:, _WIDTHS] *= np.exp(parameters.width_sd * noise[:, _WIDTHS])
    return truth


def rescale_parameters(truth: Floats, position_count: int) -> Floats:
    """Return a copy of `truth` rescaled from the paper's steps to a design with `position_count` positions."""
    truth, scale = truth.copy(), (position_count - 1) / (PAPER_POSITIONS - 1)
    truth[:, _LOCATIONS] = 1 + (truth[:, _LOCATIONS] - 1) * scale
    truth[:, _WIDTHS] *= scale
    return truth


def count_peaks(truth: Floats) -> Integers:
    return np.asarray(np.isfinite(truth[:, _HEIGHTS]).sum(axis=1))


def get_locations(truth: Floats) -> Floats:
    return truth[..., _LOCATIONS]


def compute_peak_rates(x: Floats, truth: Floats) -> Floats:
    return evaluate_curves(x, truth, count_peaks(truth))


def _simulate_group(
    listener_count: int,
    position_count: int,
    repetitions: int,
    parameters: DiscriminationParameters,
    streams: RandomStreams,
) -> Simulation:
    truth, rates = parameters.draw_listeners(listener_count, position_count, streams)
    peak_counts, x = count_peaks(truth), np.arange(1.0, position_count + 1)
    is_different = streams.rng.random((listener_count, position_count, repetitions), np.float32) < rates[:, :, None]
    listener_ids = generate_listener_ids(listener_count)
    responses = pl.Series("response", ["same", "different"]).gather(is_different.ravel().astype(np.uint32))
    trials = build_trial_table(listener_ids, x, responses)
    # One row per peak, and one row for a listener without peaks.
    truth = np.pad(truth, [(0, 0), (0, 3)], constant_values=np.nan)
    listener_index, peak_index = np.nonzero(np.arange(MAX_PEAKS) < np.maximum(peak_counts, 1)[:, None])
    fields = {"location": _LOCATIONS, "width": _WIDTHS, "height": _HEIGHTS}
    if parameters.labeller:
        trials = trials.with_columns(distance=parameters.compute_pair_distance(position_count))
        fields = {"location": _LOCATIONS, "label_width": _WIDTHS, "categoricity": _HEIGHTS}
    truth_columns = {
        "listener": listener_ids.gather(listener_index),
        "peaks": peak_counts[listener_index],
        "baseline": truth[listener_index, BASELINE],
        "peak": pl.Series(np.minimum(peak_index + 1, peak_counts[listener_index])).replace(0, None),
        **{name: truth[:, field][listener_index, peak_index] for name, field in fields.items()},
    }
    return Simulation(trials.with_columns(simulated=True), pl.DataFrame(truth_columns, nan_to_null=True))
