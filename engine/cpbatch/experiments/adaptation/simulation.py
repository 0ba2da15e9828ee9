"""The poster's stimuli and design, and simulation of listeners under any of the models.

The simulation samples noisy percepts of exposure and test tokens, and applies the poster's choice rule to them. It
marginalises nothing, so it is an independent check of the likelihood.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, Unpack

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.adaptation.input.columns import CONDITION_SIGNS, MAX_VOT
from cpbatch.experiments.adaptation.model import (
    BAYESIAN_MODELS,
    MODEL_PARAMETERS,
    NOISE_LIMITS,
    NORMALISING_MODELS,
    PREFERRED_VOT_LIMITS,
    compute_normalised_target,
    compute_rank_bounds,
    compute_rank_choice,
)
from cpbatch.experiments.adaptation.population import ENGLISH_POPULATIONS, resolve_population, resolve_stop_order
from cpbatch.fork_guard import add_fork_guard
from cpbatch.models.gaussian_beliefs import GaussianPrior, compute_belief_marginals
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.power.cohorts import CohortSpec, RandomStreams, SimulationParameters, shift_logits
from cpbatch.settings import Settings, VotScale, validate_integer
from cpbatch.storage.simulation import MAX_ROWS, Simulation, create_rng, generate_listener_ids

STOPS = ENGLISH_POPULATIONS["ms"].stops
# Gamma shape and scale for p, t and k, of a long-VOT and a short-VOT talker in Chodroff & Wilson's study.
GAMMA_PARAMETERS = {
    "long": ((25.60, 4.15), (40.02, 3.10), (34.59, 3.35)),
    "short": ((8.81, 5.22), (15.48, 3.71), (14.37, 4.67)),
}
RHYMES = ("eet", "ate", "et", "at", "ut", "ot", "aught", "oat", "oot")
REPETITIONS = 3
DEFAULT_NOISE = {"ms": 30.0, "log": 0.35}
_TOKENS_PER_STOP = len(RHYMES) * REPETITIONS  # For each condition.
PAIRS_PER_BLOCK = _TOKENS_PER_STOP  # Each long token of the test stop is paired with its short counterpart.
_TRIALS_PER_BLOCK = len(STOPS) * _TOKENS_PER_STOP
_TEST_STOP_INDICES = (STOPS.index("p"), STOPS.index("k"))


@add_fork_guard
def simulate_stimuli(seed: int = 0) -> pl.DataFrame:
    """Draw the VOTs of the 162 stimuli for an adaptation experiment.

    Parameters
    ----------
    seed : int, default 0
        The seed. `simulate_adaptation` with one group and the same seed uses the same stimuli.

    Returns
    -------
    polars.DataFrame
        One row per stimulus: 2 lengths × 3 stops × 9 vowels × 3 repetitions, with `vot` in ms.

    Raises
    ------
    InputError
        If `seed` is not a non-negative integer.
    """
    return _sample_stimuli(create_rng(seed)).with_columns(simulated=True)


def _sample_stimuli(rng: np.random.Generator) -> pl.DataFrame:
    gamma_parameters = np.reshape([GAMMA_PARAMETERS[length] for length in CONDITION_SIGNS], (-1, 2))
    shape, scale = np.repeat(gamma_parameters, _TOKENS_PER_STOP, axis=0).T
    rows = [
        (f"{stop}{rhyme}-{length}-{n}", length, stop, stop + rhyme, n)
        for length, stop, rhyme, n in itertools.product(CONDITION_SIGNS, STOPS, RHYMES, range(1, REPETITIONS + 1))
    ]
    table = pl.DataFrame(rows, ["stimulus", "length", "stop", "word", "repetition"], orient="row")
    return table.with_columns(vot=np.clip(np.round(rng.gamma(shape, scale), 1), 1, MAX_VOT))


class AdaptationOptions(TypedDict, total=False):
    """The fields of `AdaptationParameters`, as keyword arguments."""

    model: str
    noise: float | None
    lapse: float
    bias: float
    preferred_vot: float
    listener_sd: float
    word_sd: float
    vot_scale: VotScale


@dataclass(frozen=True, kw_only=True)
class AdaptationParameters(SimulationParameters):
    """The population parameters of simulated listeners, described in `simulate_adaptation`."""

    model: str = "covariance"
    noise: float | None = None
    lapse: float = 0.5
    bias: float = 0.65
    preferred_vot: float = 100.0
    listener_sd: float = 0.0  # SD of ln noise, logit lapse and logit bias.
    word_sd: float = 0.0  # SD of a per-word shift in the logit of response 1.
    vot_scale: VotScale = "ms"

    def __post_init__(self) -> None:
        scale = Settings(vot_scale=self.vot_scale).vot_scale
        if self.model not in MODEL_PARAMETERS:
            raise InputError(t"{Option('model')} is {self.model!r}; give one of {', '.join(MODEL_PARAMETERS)}.")
        if self.noise is None:
            object.__setattr__(self, "noise", DEFAULT_NOISE[scale])
        self.validate_ranges(
            noise=NOISE_LIMITS[scale],
            lapse=(0, 1),
            bias=(0, 1),
            preferred_vot=PREFERRED_VOT_LIMITS,
            listener_sd=(0, 5),
            word_sd=(0, 5),
        )

    def describe_effect(self) -> str:
        values = ", ".join(f"{name} {getattr(self, name):.3g}" for name in MODEL_PARAMETERS[self.model])
        return f"the {self.model} model with {values}{self.format_variability()}"


@add_fork_guard
def simulate_adaptation(
    listeners: int = 48,
    *,
    blocks: int = 7,
    versus: Mapping[str, Any] | None = None,
    within: float | None = None,
    cohorts: int = 1,
    seed: int = 0,
    **options: Unpack[AdaptationOptions],
) -> Simulation:
    """Simulate adaptation to a talker's VOT, in Chodroff, Golden & Wilson's design.

    Listeners cycle through long and short with test stop p, then long and short with test stop k. A block has the 54
    tokens of the other two stops, then 27 pairs of a word's long and short token, each in random order.

    Parameters
    ----------
    listeners : int, default 48
        The number of listeners per group.
    blocks : int, default 7
        The number of blocks per listener.
    versus : mapping of str to any, optional
        The `options` that differ in a second group, for example ``{"noise": 20}``. Adds a `group` column.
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
    model : str, default "covariance"
        "covariance", "guessing", "preference", "independent", "linear", "offset", "zscore" or "rank". A model ignores
        the parameters that it lacks.
    noise : float, optional
        The SD of a percept; by default 30 ms, or 0.35 ln ms.
    lapse : float, default 0.5
        The proportion of trials that are guessed.
    bias : float, default 0.65
        The proportion of guesses that are response 1.
    preferred_vot : float, default 100
        The target of the preference model, in ms.
    listener_sd : float, default 0
        The between-listener SD of ln noise, logit lapse and logit bias.
    word_sd : float, default 0
        The between-word SD of the logit of response 1.
    vot_scale : {"ms", "log"}, default "ms"
        The scale on which listeners represent VOT.

    Raises
    ------
    InputError
        If an option is out of range, or the design exceeds the trial limit.

    Examples
    --------
    >>> simulation = cpbatch.simulate_adaptation(4, blocks=1, model="offset")
    >>> simulation.truth.select("condition", "test_stop").rows()
    [('long', 'p'), ('short', 'p'), ('long', 'k'), ('short', 'k')]
    """
    cohort = CohortSpec.from_options(AdaptationParameters(**options), versus, within)
    validate_design(cohort.count_listeners(listeners, cohorts), blocks)
    return cohort.simulate_cohorts(partial(simulate_group, int(listeners), int(blocks)), cohorts, seed)


def validate_design(listener_count: int, block_count: int) -> None:
    """Raise `InputError` if `block_count` is invalid or the design exceeds the trial limit."""
    if listener_count * validate_integer("blocks", block_count, 1, 1000) * _TRIALS_PER_BLOCK > MAX_ROWS // 5:
        raise InputError(f"That is past the limit of {MAX_ROWS // 5:,} trials. Simulate fewer listeners to a file.")


def simulate_group(
    listener_count: int, block_count: int, parameters: AdaptationParameters, streams: RandomStreams
) -> Simulation:
    model, rng, settings = parameters.model, streams.rng, Settings(vot_scale=parameters.vot_scale)
    stimuli = _sample_stimuli(streams.item_rng)
    condition_indices = np.arange(listener_count) % 2
    stop_indices = np.array(_TEST_STOP_INDICES)[np.arange(listener_count) // 2 % 2]
    exposure, pairs = _sample_design(condition_indices, stop_indices, block_count, rng)
    deviations = parameters.listener_sd * streams.draw_deviations(listener_count, 3).reshape(3, listener_count)
    true_parameters = {
        "noise": parameters.noise * np.exp(deviations[0]),
        "lapse": shift_logits(np.full(listener_count, 1.0 if model == "guessing" else parameters.lapse), deviations[1]),
        "bias": shift_logits(np.full(listener_count, parameters.bias), deviations[2]),
        "preferred_vot": np.full(listener_count, parameters.preferred_vot),
    }
    q = _simulate_choice_probabilities(
        model, stimuli["vot"].to_numpy(), exposure, pairs, stop_indices, true_parameters, settings, rng
    )
    p = q + true_parameters["lapse"][:, None, None] * (true_parameters["bias"][:, None, None] - q)
    word_effects = parameters.word_sd * streams.item_rng.standard_normal(len(STOPS) * len(RHYMES))
    p = shift_logits(p, word_effects[pairs[0] // REPETITIONS % len(word_effects)])
    listener_table = pl.DataFrame(
        {
            "listener": generate_listener_ids(listener_count),
            "condition": pl.Series(list(CONDITION_SIGNS)).gather(condition_indices),
            "test_stop": pl.Series(STOPS).gather(stop_indices),
        }
    )
    parameter_columns = {
        name: pl.Series(values) if name in MODEL_PARAMETERS[model] else pl.lit(None, pl.Float64)
        for name, values in true_parameters.items()
    }
    trials = _build_trial_table(listener_table, stimuli, exposure, pairs, np.where(rng.random(p.shape) < p, 1, 2))
    return Simulation(trials, listener_table.with_columns(model=pl.lit(model), **parameter_columns))


def _sample_design(
    condition_indices: Integers, stop_indices: Integers, block_count: int, rng: np.random.Generator
) -> tuple[Integers, Integers]:
    """Return the stimulus indices of the exposure trials and of the test pairs.

    Their shapes are (listener, block, trial) and (2, listener, block, trial).
    """
    stimulus_indices = np.arange(len(CONDITION_SIGNS) * len(STOPS) * _TOKENS_PER_STOP).reshape(
        len(CONDITION_SIGNS), len(STOPS), _TOKENS_PER_STOP
    )
    other_stops = np.array([np.delete(np.arange(len(STOPS)), test_stop) for test_stop in range(len(STOPS))])

    def shuffle_blocks(trials: Integers) -> Integers:
        return rng.permuted(np.repeat(trials.reshape(len(stop_indices), 1, -1), block_count, axis=1), axis=2)

    long_tokens = shuffle_blocks(stimulus_indices[0, stop_indices])
    # Half of each listener's pairs have the long token first.
    is_reversed = rng.permuted(np.tile(np.arange(long_tokens[0].size) % 2, (len(stop_indices), 1)), axis=1).reshape(
        long_tokens.shape
    )
    exposure = shuffle_blocks(stimulus_indices[condition_indices[:, None], other_stops[stop_indices]])
    return exposure, long_tokens + stimulus_indices[1, 0, 0] * np.stack([is_reversed, 1 - is_reversed])


def _simulate_choice_probabilities(
    model: str,
    vots: Floats,
    exposure: Integers,
    pairs: Integers,
    stop_indices: Integers,
    true_parameters: dict[str, Floats],
    settings: Settings,
    rng: np.random.Generator,
) -> Floats:
    """Sample percepts and return each test trial's probability of choosing the first token without a lapse."""
    population, block_count = resolve_population(settings), exposure.shape[1]
    prior = GaussianPrior.from_population(population, model == "independent")
    to_scale = np.log if settings.vot_scale == "log" else np.asarray
    noise = true_parameters["noise"][:, None, None] * ("noise" in MODEL_PARAMETERS[model])
    percepts, (first_percepts, second_percepts) = (
        to_scale(vots)[stimulus_indices] + noise * rng.standard_normal(stimulus_indices.shape)
        for stimulus_indices in (exposure, pairs)
    )
    is_stop = exposure[..., None] // _TOKENS_PER_STOP % len(STOPS) == np.arange(len(STOPS))
    token_counts, vot_sums = (
        np.cumsum(np.sum(values, axis=2), axis=1, dtype=float).reshape(-1, len(STOPS))
        for values in (is_stop, is_stop * percepts[..., None])
    )
    mean_vots, block_stops = vot_sums / np.maximum(token_counts, 1), np.repeat(stop_indices, block_count)
    block_shape = (len(stop_indices), block_count, 1)
    if model == "rank":
        low, high = compute_rank_bounds(
            resolve_stop_order(settings, population), STOPS, block_stops, token_counts, mean_vots
        )
        return compute_rank_choice(
            first_percepts, second_percepts, (low.reshape(block_shape), high.reshape(block_shape))
        )
    target = np.repeat(to_scale(true_parameters["preferred_vot"]), block_count)
    variance = prior.within[block_stops] ** 2
    if model in NORMALISING_MODELS:
        target, _ = compute_normalised_target(model, prior, block_stops, token_counts, mean_vots)
    if model in BAYESIAN_MODELS:
        means, variances = compute_belief_marginals(prior, token_counts, mean_vots, np.repeat(noise, block_count))
        test_cells = np.arange(len(block_stops)), block_stops
        target, variance = means[test_cells], variance + variances[test_cells]
    target, variance = target.reshape(block_shape), variance.reshape(block_shape) + noise**2
    log_ratio = ((second_percepts - target) ** 2 - (first_percepts - target) ** 2) / (2 * variance)
    return np.asarray(0.5 + 0.5 * np.tanh(log_ratio / 2))


def _build_trial_table(
    listener_table: pl.DataFrame, stimuli: pl.DataFrame, exposure: Integers, pairs: Integers, response: Integers
) -> pl.DataFrame:
    first_stimuli, second_stimuli, responses = (
        np.concatenate([exposure_values, test_values], axis=2).ravel()
        for exposure_values, test_values in ((exposure, pairs[0]), (exposure, pairs[1]), (0 * exposure, response))
    )
    trials_per_listener = len(first_stimuli) // listener_table.height
    table = pl.concat(
        [
            listener_table[np.repeat(np.arange(listener_table.height), trials_per_listener)],
            stimuli.select("stop", "word", "vot")[first_stimuli],
        ],
        how="horizontal",
    )
    is_test = pl.lit(pl.Series(responses > 0))
    return table.select(
        "listener",
        pl.Series("trial", np.tile(np.arange(1, trials_per_listener + 1), listener_table.height)),
        pl.when(is_test).then(pl.lit("test")).otherwise(pl.lit("exposure")).alias("phase"),
        "stop",
        pl.when(~is_test).then("vot").alias("vot"),
        pl.when(is_test).then("vot").alias("vot1"),
        pl.when(is_test).then(stimuli["vot"].gather(second_stimuli)).alias("vot2"),
        pl.when(is_test).then(pl.Series(responses)).alias("response"),
        "condition",
        "word",
        simulated=True,
    )
