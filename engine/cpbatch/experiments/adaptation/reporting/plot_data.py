"""Aggregated data for the choice and belief figures. Trials are loaded in batches of listeners."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.experiments.adaptation.fitting.fits import predict_first_response
from cpbatch.experiments.adaptation.fitting.workspace import AdaptationArrays
from cpbatch.experiments.adaptation.inference.regression import PREDICTORS
from cpbatch.experiments.adaptation.input.trials import (
    FIRST_COUNT,
    accumulate_exposure,
    build_arrays,
    select_test_trials,
)
from cpbatch.experiments.adaptation.model import BIC_TIE_THRESHOLD
from cpbatch.experiments.adaptation.population import resolve_population
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.components import Row
from cpbatch.settings import Settings

_LISTENERS_PER_SCAN = 1000
_BIN_COUNT, _LISTENER_BIN_COUNT = 8, 6
_POSTER_MODELS = ("covariance", "preference", "guessing")
_PREDICTOR_RESOLUTION = {"ratio": 0.01, "difference": 1.0}  # Pairs are aggregated at this resolution before binning.


class BinnedChoices(NamedTuple):
    predictor: str
    models: list[str]
    # Per test stop, condition and bin: the mean predictor `x`, `trials`, the rate `first`, and each model's rate.
    bins: pl.DataFrame
    listeners: pl.DataFrame  # The rate `first` per `listener` in the same bins.
    exposed_stops: set[tuple[str, str]]  # Pairs of a test stop and an exposure stop of its listeners.


def bin_group_choices(
    trials: pl.LazyFrame, listeners: pl.DataFrame, fits: pl.DataFrame, settings: Settings
) -> BinnedChoices:
    """Bin one group's observed and predicted response rates by the VOT predictor.

    `trials`, `listeners` and `fits` are the group's rows of the `input`, `listeners` and `models` tables.
    """
    bic, is_poster_model = pl.col("bic"), pl.col("model").is_in(_POSTER_MODELS)
    best_models = fits.filter(
        ((bic == bic.min()) & (bic.filter(is_poster_model).min() - bic >= BIC_TIE_THRESHOLD)).over("test_stop")
    )["model"]
    models = list(dict.fromkeys([*_POSTER_MODELS, *best_models]))
    predictor, stops = select_predictor(trials), resolve_population(settings).stops
    keys, step_sums, listener_counts, exposed_stops = ["test_stop", "condition"], [], [], set()
    for test_trials in _iter_test_trials(trials, listeners, settings):
        responses = test_trials.with_columns(step=_quantise_predictor(predictor))
        listener_counts.append(
            responses.group_by("listener", *keys, "step").agg(trials=pl.len(), first=pl.col(FIRST_COUNT).sum())
        )
        for series_keys in test_trials.select(keys).unique().iter_slices(1):
            arrays, stop = build_arrays(test_trials.lazy(), series_keys, settings), series_keys["test_stop"][0]
            exposed_stops |= {(stop, stops[n]) for n in np.flatnonzero(arrays.token_counts.any(axis=0))}
            stop_fits = fits.filter(pl.col("model").is_in(models), test_stop=stop).rows(named=True)
            predictions = {fit["model"]: predict_first_response(arrays, fit, settings) for fit in stop_fits}
            steps = _build_pair_sums(arrays, predictions, predictor, settings).group_by("step").sum()
            step_sums.append(series_keys.join(steps, how="cross"))
    steps = pl.concat(step_sums, how="diagonal").group_by(*keys, "step").sum().sort(*keys, "step")
    steps = steps.with_columns(bin=_assign_bins(_BIN_COUNT).over(keys))
    bins = steps.drop("step").rename({"bin": "step"}).group_by(*keys, "step", maintain_order=True).sum()
    listener_rates = pl.concat(listener_counts).join(
        steps.select(*keys, "step", "bin"), on=[*keys, "step"], nulls_equal=True
    )
    rate = pl.col("first").sum() / pl.col("trials").sum()
    listener_rates = listener_rates.group_by("listener", *keys, step="bin").agg(first=rate).sort("listener", "step")
    return BinnedChoices(predictor, models, _compute_rates(bins), listener_rates, exposed_stops)


def bin_listener_choices(
    trials: pl.DataFrame,
    series_keys: pl.DataFrame,
    fits: Sequence[Row],
    predictor: str,
    settings: Settings,
) -> list[pl.DataFrame]:
    """Return a table per row of `series_keys` and `fits`, with `x` and the rates `first` and `fit` for each bin."""
    arrays = build_arrays(select_test_trials(accumulate_exposure(trials, settings)).lazy(), series_keys, settings)
    predictions = np.concatenate(
        [predict_first_response(arrays.select_series(n), fit, settings) for n, fit in enumerate(fits)]
    )
    series_indices = pl.Series(np.repeat(np.arange(series_keys.height), np.diff(arrays.series_offsets)))
    steps = _build_pair_sums(arrays, {"fit": predictions}, predictor, settings).with_columns(series=series_indices)
    steps = steps.group_by("series", "step").sum().sort("series", "step")
    bins = steps.with_columns(step=_assign_bins(_LISTENER_BIN_COUNT).over("series")).group_by(
        "series", "step", maintain_order=True
    )
    return _compute_rates(bins.sum()).partition_by("series")


def select_predictor(trials: pl.LazyFrame) -> str:
    """Return "ratio" if all test VOTs in `trials` are positive, and otherwise "difference"."""
    min_vot = trials.select(pl.min_horizontal("vot1", "vot2").min()).collect(engine="streaming").item()
    return "ratio" if min_vot is not None and min_vot > 0 else "difference"


def _quantise_predictor(predictor: str) -> pl.Expr:
    # The offset keeps round VOTs away from step edges, where rounding error would determine the step.
    return (PREDICTORS[predictor][0] / _PREDICTOR_RESOLUTION[predictor] + 0.4321).floor()


def _build_pair_sums(
    arrays: AdaptationArrays, predictions: Mapping[str, Floats], predictor: str, settings: Settings
) -> pl.DataFrame:
    """Return a row per pair in `arrays`, with its quantised predictor `step` and sums over its trials."""
    vots = np.exp(arrays.vots) if settings.vot_scale == "log" else arrays.vots
    trial_counts = arrays.response_counts.sum(axis=1)
    pairs = pl.DataFrame(vots, ["vot1", "vot2"], orient="row").select(
        step=_quantise_predictor(predictor), x=PREDICTORS[predictor][0]
    )
    sums = {
        "step": pairs["step"],
        "trials": trial_counts,
        "x": pairs["x"].to_numpy() * trial_counts,
        "first": arrays.response_counts[:, 0],
    }
    return pl.DataFrame(sums | {model: trial_counts * rates for model, rates in predictions.items()})


def _assign_bins(bin_count: int) -> pl.Expr:
    """Return an expression that assigns sorted steps to `bin_count` bins of about equal trial counts."""
    trial_count = pl.col("trials")
    return ((trial_count.cum_sum() - trial_count / 2) / trial_count.sum() * bin_count).floor()


def _compute_rates(sums: pl.DataFrame) -> pl.DataFrame:
    return sums.with_columns(pl.exclude("series", "test_stop", "condition", "step", "trials") / pl.col("trials"))


def _iter_test_trials(trials: pl.LazyFrame, listeners: pl.DataFrame, settings: Settings) -> Iterator[pl.DataFrame]:
    for listener_ids in listeners.select("listener").unique().sort("listener").iter_slices(_LISTENERS_PER_SCAN):
        first_id, last_id = (pl.lit(listener_ids["listener"][index]) for index in (0, -1))
        chunk = trials.filter(pl.col("listener").is_between(first_id, last_id)).collect(engine="streaming")
        yield select_test_trials(accumulate_exposure(chunk, settings))


def compute_mean_beliefs(beliefs: pl.LazyFrame, listeners: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Average `beliefs` over `listeners` by test stop, condition, stop and block. Block 0 is the prior."""
    population, keys = resolve_population(settings), ["test_stop", "condition"]
    conditions = listeners.lazy().select("listener", *keys)
    listener_beliefs = beliefs.filter(pl.col("block") > 0).join(conditions, on=["listener", "test_stop"])
    posterior_rows = (
        listener_beliefs.group_by(*keys, "stop", "block").agg(pl.col("mean", "sd").mean()).collect(engine="streaming")
    )
    prior = pl.DataFrame(
        {"stop": population.stops, "block": 0, "mean": population.mean, "sd": np.sqrt(np.diag(population.covariance))}
    )
    prior_rows = listeners.select(keys).unique().join(prior, how="cross")
    return pl.concat([prior_rows, posterior_rows], how="vertical_relaxed").sort(*keys, "stop", "block")
