"""Simulation of listeners in an identification experiment."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, Unpack

import numpy as np
import polars as pl
from scipy.special import ndtr

from cpbatch.experiments.identification.model import (
    LAPSE_LEFT,
    LOCATION,
    MAX_LAPSE,
    OVERDISPERSION,
    PARAMETERS,
    WIDTH,
    compute_label_rates,
    compute_slope,
)
from cpbatch.fork_guard import add_fork_guard
from cpbatch.formatting import join_with_and
from cpbatch.io.options import Reading
from cpbatch.numeric.arrays import Floats
from cpbatch.power.cohorts import CohortSpec, RandomStreams, SimulationParameters, shift_logits
from cpbatch.storage.simulation import (
    Simulation,
    build_trial_table,
    generate_listener_ids,
    validate_design_size,
)

_LOCATION_SD = 14  # In percent of one label's range of positions.


class IdentificationOptions(TypedDict, total=False):
    """The fields of `IdentificationParameters`, as keyword arguments."""

    labels: Iterable[str]
    location: float | None
    width: float
    lapse: float
    overdispersion: float
    guessers: float
    location_sd: float
    width_sd: float
    item_sd: float


@dataclass(frozen=True, kw_only=True)
class IdentificationParameters(SimulationParameters):
    """The population parameters of simulated listeners, described in `simulate_identification`.

    By default the labels divide the continuum equally. With more than two labels the curves are proportionally
    narrower, and each listener's curves differ only in location.
    """

    labels: Iterable[str] = ("b", "p")
    location: float | None = None  # Of the first boundary. Like `width` and `location_sd`, in percent.
    width: float = 35.0
    lapse: float = 0.02  # The mean of a uniform distribution from 0, drawn for each asymptote.
    overdispersion: float = 0.0
    guessers: float = 0.0
    location_sd: float | None = None
    width_sd: float = 0.3  # Of ln width.
    item_sd: float = 0.0  # In logits.

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", tuple(Reading(labels=self.labels).labels) or ("b", "p"))
        for name, total_percent in (("location", 100), ("location_sd", _LOCATION_SD)):
            if getattr(self, name) is None:
                object.__setattr__(self, name, total_percent / len(self.label_names))
        self.validate_ranges(
            location=(-50, 150),
            width=(0.01, 300),
            lapse=(0, 0.25),
            overdispersion=(0, 0.9),
            guessers=(0, 1),
            location_sd=(0, 100),
            width_sd=(0, 5),
            item_sd=(0, 5),
        )

    @property
    def label_names(self) -> list[str]:
        return list(self.labels)

    def draw_curves(self, listener_count: int, position_count: int, streams: RandomStreams) -> tuple[Floats, Floats]:
        """Draw `listener_count` listeners on positions 1 to `position_count`.

        Return the true parameters with shape (listener, boundary, parameter), and the rates of a label above each
        boundary with shape (listener, position, boundary).
        """
        assert self.location is not None and self.location_sd is not None
        label_count, rng = len(self.label_names), streams.rng
        label_span = (position_count - 1) / label_count
        shift = (self.location - 100 / label_count) * (position_count - 1) / 100
        location_deviations = self.location_sd * label_count / 100 * streams.draw_deviations(listener_count, 1)
        listener_parameters = np.column_stack(
            [
                1 + shift + label_span * location_deviations,
                2 * label_span * self.width / 100 * np.exp(self.width_sd * streams.draw_deviations(listener_count, 1)),
                rng.uniform(0, 2 * self.lapse, (listener_count, 2)),
                np.full(listener_count, self.overdispersion),
            ]
        )
        if self.guessers:
            is_guesser = ndtr(streams.draw_deviations(listener_count, 1)[:, 0]) < self.guessers
            listener_parameters[is_guesser, LAPSE_LEFT:OVERDISPERSION] = MAX_LAPSE
        truth = np.repeat(listener_parameters[:, None], label_count - 1, axis=1)
        truth[..., LOCATION] += label_span * np.arange(1, label_count)
        upper_rates, _ = compute_label_rates(np.arange(1.0, position_count + 1)[:, None], truth[:, None], "logistic")
        if self.item_sd:
            upper_rates = shift_logits(
                upper_rates, self.item_sd * streams.item_rng.standard_normal((position_count, 1))
            )
        if self.overdispersion:
            # Partial sums of Dirichlet rates are beta distributed, as the model assumes.
            probabilities = np.maximum(-np.diff(upper_rates, prepend=1, append=0), 1e-9)
            weights = rng.gamma(probabilities * (self.overdispersion**-2 - 1)) + 1e-300 * probabilities
            upper_rates = 1 - weights.cumsum(axis=-1)[..., :-1] / weights.sum(axis=-1, keepdims=True)
        return truth, upper_rates

    def describe_effect(self) -> str:
        phrases = [f"width {self.width:.3g}%", f"lapse {self.lapse:.2g}", f"SD of location {self.location_sd:.2g}%"]
        phrases += [
            f"{name} {getattr(self, name):.2g}" for name in ("overdispersion", "guessers") if getattr(self, name)
        ]
        return f"a labelling boundary at {self.location:.3g}% with {join_with_and(phrases)}{self.format_variability()}"


@add_fork_guard
def simulate_identification(
    listeners: int = 62,
    *,
    positions: int = 9,
    repetitions: int = 10,
    versus: Mapping[str, Any] | None = None,
    within: float | None = None,
    cohorts: int = 1,
    seed: int = 0,
    **options: Unpack[IdentificationOptions],
) -> Simulation:
    """Simulate an identification (labelling) experiment.

    Locations and widths in `options` are in percent of the continuum; those in the result are in positions. With more
    than two labels, the curves and the default `location_sd` are proportionally narrower.

    Parameters
    ----------
    listeners : int, default 62
        The number of listeners per group.
    positions : int, default 9
        The number of stimuli, at positions 1, 2, and so on.
    repetitions : int, default 10
        The number of trials per position.
    versus : mapping of str to any, optional
        The `options` that differ in a second group, for example ``{"location": 56}``. Adds a `group` column.
    within : float, optional
        If set, the two groups are the same listeners in two conditions. The value is the correlation, from 0 to 1,
        between a listener's deviations from the population mean in the two conditions.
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
    labels : iterable of str, default ("b", "p")
        The labels, from low positions to high.
    location : float, optional
        The location of the first boundary. By default the labels divide the continuum equally.
    width : float, default 35
        The distance from the curve's 5% point to its 95% point.
    lapse : float, default 0.02
        The mean lapse rate. Each asymptote's rate is uniform from 0 to twice this value.
    overdispersion : float, default 0
        The beta-binomial variation of each position's rate around the curve.
    guessers : float, default 0
        The proportion of listeners who only guess.
    location_sd : float, optional
        The between-listener SD of location; by default 7 for two labels.
    width_sd : float, default 0.3
        The between-listener SD of ln width.
    item_sd : float, default 0
        The SD of a per-position effect that all listeners share, in logits.

    Raises
    ------
    InputError
        If an option is out of range, or the design exceeds the trial limit.

    Examples
    --------
    >>> simulation = cpbatch.simulate_identification(2, versus={"location": 56})
    >>> simulation.truth["listener"].to_list()
    ['a-sim1', 'a-sim2', 'b-sim1', 'b-sim2']
    """
    cohort = CohortSpec.from_options(IdentificationParameters(**options), versus, within)
    validate_design_size(cohort.count_listeners(listeners, cohorts), positions, repetitions)
    return cohort.simulate_cohorts(partial(_simulate_group, int(listeners), positions, repetitions), cohorts, seed)


def _simulate_group(
    listener_count: int,
    position_count: int,
    repetitions: int,
    parameters: IdentificationParameters,
    streams: RandomStreams,
) -> Simulation:
    truth, upper_rates = parameters.draw_curves(listener_count, position_count, streams)
    label_names, listener_ids = parameters.label_names, generate_listener_ids(listener_count)
    trial_shape = (listener_count, position_count, repetitions, 1)
    is_upper = streams.rng.random(trial_shape, np.float32) < upper_rates[:, :, None]
    responses = pl.Series("response", label_names).gather(is_upper.sum(axis=-1, dtype=np.uint32).ravel())
    trials = build_trial_table(listener_ids, np.arange(1.0, position_count + 1), responses)
    truth_columns = {
        "listener": listener_ids.gather(np.repeat(np.arange(listener_count), len(label_names) - 1)),
        "boundary": np.tile(np.arange(1, len(label_names)), listener_count),
        **{name: truth[..., index].ravel() for index, name in enumerate(PARAMETERS)},
        "slope": compute_slope(truth[..., WIDTH].ravel()),
    }
    return Simulation(trials.with_columns(simulated=True), pl.DataFrame(truth_columns))
