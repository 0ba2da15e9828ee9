"""Model fits for series of responses, the table of fits, and the fitted models' predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from cpbatch.experiments.adaptation.fitting.search import allocate_visits, fit_series
from cpbatch.experiments.adaptation.fitting.workspace import (
    BIAS,
    COORDINATE_COUNT,
    LAPSE,
    NOISE,
    PREFERRED_VOT,
    AdaptationArrays,
    KernelModel,
    count_scratch_rows,
    fill_choices,
)
from cpbatch.experiments.adaptation.input.trials import MEAN_VOTS, TOKEN_COUNTS, build_arrays
from cpbatch.experiments.adaptation.model import (
    BAYESIAN_MODELS,
    EXPOSURE_FREE_MODELS,
    MODEL_PARAMETERS,
    NOISE_LIMITS,
    NORMALISING_MODELS,
    compute_normalised_target,
    compute_preferred_vot_limits,
    compute_rank_bounds,
    compute_rank_choice,
)
from cpbatch.experiments.adaptation.population import resolve_population
from cpbatch.models.gaussian_beliefs import GaussianPrior
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.memory import allocate_scratch
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.numeric.simd import LANES
from cpbatch.settings import Settings
from cpbatch.storage.tables import add_interval_columns

_PARAMETER_INDICES = {"noise": NOISE, "lapse": LAPSE, "bias": BIAS, "preferred_vot": PREFERRED_VOT}


def fit_models(
    test_trials: pl.LazyFrame,
    series_keys: pl.DataFrame,
    settings: Settings,
    thread_pool: ThreadPool,
    model_names: Sequence[str] = tuple(MODEL_PARAMETERS),
) -> pl.DataFrame:
    """Fit `model_names` and return a row per series and model.

    Each row of `series_keys` selects one series from `test_trials`.
    """
    model_names = [model_name for model_name in model_names if model_name != "rank" or settings.order]
    # Zeroing the exposure for models that ignore it leaves fewer distinct pairs to evaluate.
    arrays_by_exposure = {
        ignores_exposure: build_arrays(
            test_trials.with_columns(TOKEN_COUNTS * 0, MEAN_VOTS.abs() * 0) if ignores_exposure else test_trials,
            series_keys,
            settings,
        )
        for ignores_exposure in {model_name in EXPOSURE_FREE_MODELS for model_name in model_names}
    }
    kernel_inputs = [
        (
            arrays := arrays_by_exposure[model_name in EXPOSURE_FREE_MODELS],
            build_kernel_model(model_name, arrays, settings),
        )
        for model_name in model_names
    ]
    log_likelihoods = np.empty((len(model_names), series_keys.height))
    # The last axis holds the estimate and the lower and upper bound of its interval.
    estimates = np.full((len(model_names), series_keys.height, COORDINATE_COUNT, 3), np.nan)

    def fit_tasks(tasks: Integers) -> None:
        # A task is one model of one series. The models of a series have consecutive task indices.
        for index, (arrays, model) in enumerate(kernel_inputs):
            series_indices = tasks[tasks % len(model_names) == index] // len(model_names)
            if len(series_indices):
                memory = allocate_scratch(
                    count_scratch_rows(model, np.diff(arrays.series_offsets)[series_indices].max())
                )
                visits = allocate_visits(settings.restarts or 0)
                fit_series(
                    arrays,
                    model,
                    series_indices,
                    not settings.fit_only,
                    memory,
                    visits,
                    log_likelihoods[index],
                    estimates[index],
                )

    thread_pool.map_tasks(fit_tasks, np.arange(len(model_names) * series_keys.height))
    tables = [
        pl.concat(
            [
                series_keys,
                _build_fit_table(model_name, *kernel_inputs[index], log_likelihoods[index], estimates[index], settings),
            ],
            how="horizontal",
        )
        for index, model_name in enumerate(model_names)
    ]
    # Reorder the rows from model-major to series-major.
    return pl.concat(tables)[np.arange(log_likelihoods.size).reshape(log_likelihoods.shape).T.ravel()]


def _build_parameter_limits(model_name: str, settings: Settings) -> Floats:
    """Return the lower and upper parameter limits in result units, with shape (stops, coordinates, 2)."""
    population = resolve_population(settings)
    limits = np.empty((len(population.stops), COORDINATE_COUNT, 2))
    limits[:, LAPSE], limits[:, BIAS] = (0 if "lapse" in MODEL_PARAMETERS[model_name] else 1, 1), (0, 1)
    limits[:, NOISE] = NOISE_LIMITS[settings.vot_scale]
    limits[:, PREFERRED_VOT] = compute_preferred_vot_limits(population, settings.vot_scale)
    return limits


def build_kernel_model(model_name: str, arrays: AdaptationArrays, settings: Settings) -> KernelModel:
    """Build the kernel representation of `model_name`, with its limits in search coordinates."""
    population = resolve_population(settings)
    prior, dimension = (
        GaussianPrior.from_population(population, model_name == "independent"),
        max(len(MODEL_PARAMETERS[model_name]), 2),
    )
    target = percept_variance = np.zeros(len(arrays.token_counts))
    choice_probabilities = np.full(len(arrays.vots), 0.5)
    if model_name in NORMALISING_MODELS:
        target, percept_variance = compute_normalised_target(
            model_name, prior, arrays.state_stops, arrays.token_counts, arrays.mean_vots
        )
    if model_name == "rank":
        bounds = compute_rank_bounds(
            settings.order or (), population.stops, arrays.state_stops, arrays.token_counts, arrays.mean_vots
        )
        low, high = np.repeat(bounds, np.diff(arrays.pair_offsets), axis=1)
        choice_probabilities = compute_rank_choice(arrays.vots[:, 0], arrays.vots[:, 1], (low, high))
    limits = _build_parameter_limits(model_name, settings)
    if settings.vot_scale == "log":
        limits[:, PREFERRED_VOT] = np.log(limits[:, PREFERRED_VOT])
    limits[:, NOISE:] /= prior.within[:, None, None]
    limits[:, NOISE] = np.arcsinh(limits[:, NOISE])
    limits[:, dimension:] = 0
    lower, upper = (limits[:, :, bound_index].astype(np.float32).astype(np.float64) for bound_index in (0, 1))
    return KernelModel(
        dimension, model_name in BAYESIAN_MODELS, prior, target, percept_variance, choice_probabilities, lower, upper
    )


def _build_fit_table(
    model_name: str,
    arrays: AdaptationArrays,
    model: KernelModel,
    log_likelihoods: Floats,
    points: Floats,
    settings: Settings,
) -> pl.DataFrame:
    """Build one model's rows of the fit table, converting `points` from search coordinates to result units."""
    first_counts, second_counts = np.add.reduceat(arrays.response_counts, arrays.series_offsets[:-1]).T
    trial_counts, estimates = first_counts + second_counts, points.copy()
    estimates[:, NOISE] = np.sinh(estimates[:, NOISE])
    estimates[:, NOISE:] *= model.prior.within[arrays.stop, None, None]
    if settings.vot_scale == "log":
        estimates[:, PREFERRED_VOT] = np.exp(estimates[:, PREFERRED_VOT])
    if model_name == "guessing":
        estimates[:, BIAS, 0] = first_counts / trial_counts
    # A parameter at a float32 limit is reported as the exact limit.
    limits = _build_parameter_limits(model_name, settings)[arrays.stop]
    is_at_lower, is_at_upper = points <= model.lower[arrays.stop, :, None], points >= model.upper[arrays.stop, :, None]
    estimates = np.where(is_at_lower, limits[:, :, :1], np.where(is_at_upper, limits[:, :, 1:], estimates))
    free_parameters = MODEL_PARAMETERS[model_name]
    table = pl.DataFrame(
        {
            "model": pl.Series([model_name] * len(trial_counts), dtype=pl.String),
            "trials": trial_counts.astype(np.int64),
            "log_likelihood": log_likelihoods,
            "parameters": np.full(len(trial_counts), len(free_parameters)),
            "bic": len(free_parameters) * np.log(trial_counts) - 2 * log_likelihoods,
            **{
                column: estimates[:, j, n] if parameter in free_parameters else np.full(len(trial_counts), np.nan)
                for parameter, j in _PARAMETER_INDICES.items()
                for n, column in enumerate(add_interval_columns(parameter))
            },
        },
        nan_to_null=True,
    )
    limit_flags = zip(is_at_lower[:, :, 0].tolist(), is_at_upper[:, :, 0].tolist(), strict=True)
    active_limits = [_format_active_limits(free_parameters, low, high) for low, high in limit_flags]
    return table.with_columns(at_limit=pl.Series(active_limits, dtype=pl.String))


def _format_active_limits(
    free_parameters: Sequence[str], is_at_lower: list[bool], is_at_upper: list[bool]
) -> str | None:
    """Return the `at_limit` value, such as "min_lapse,max_noise", or None if no parameter is at a limit."""
    active_limits = (
        f"{'min' if is_at_lower[j] else 'max'}_{parameter}"
        for parameter, j in _PARAMETER_INDICES.items()
        if parameter in free_parameters and (is_at_lower[j] or is_at_upper[j])
    )
    return ",".join(active_limits) or None


def predict_first_response(arrays: AdaptationArrays, fit: Mapping[str, Any], settings: Settings) -> Floats:
    """Return P(response 1) for each pair in `arrays` under `fit`, a row of `models` or `fits`."""
    if fit["noise"] is None:
        q = build_kernel_model(fit["model"], arrays, settings).choice_probabilities
    else:
        q = compute_choices_by_noise(
            arrays, fit["model"], np.full(LANES, fit["noise"]), fit["preferred_vot"], settings
        )[:, 0]
    lapse = 1.0 if fit["lapse"] is None else fit["lapse"]
    return np.asarray(lapse * fit["bias"] + (1 - lapse) * q)


def compute_choices_by_noise(
    arrays: AdaptationArrays, model_name: str, noise_values: Floats, preferred_vot: float | None, settings: Settings
) -> Floats:
    """Return q with shape (pairs, `noise_values`), for `arrays` of one test stop.

    The length of `noise_values` must be a multiple of `LANES`.
    """
    # With dimension 2, `load_series` builds no interpolation table.
    model = build_kernel_model(model_name, arrays, settings)._replace(dimension=2)
    within_sd = model.prior.within[arrays.stop[0]]
    target = 0.0
    if preferred_vot is not None:
        target = np.log(preferred_vot) if settings.vot_scale == "log" else preferred_vot
    q, memory = (
        np.empty((len(arrays.vots), len(noise_values))),
        allocate_scratch(count_scratch_rows(model, np.diff(arrays.series_offsets).max())),
    )
    fill_choices(arrays, model, np.arcsinh(noise_values / within_sd), float(target / within_sd), memory, q)
    return q
