"""Validation of the figures in docs/adaptation.md on model selection, intervals and the optimum."""

import itertools

import numpy as np
import polars as pl

import cpbatch
from adaptation_reference import NOISE_LIMITS, ReferenceResponses
from cpbatch.experiments.adaptation.analysis import prepare_settings
from cpbatch.experiments.adaptation.fitting.fits import fit_models
from cpbatch.experiments.adaptation.input.trials import accumulate_exposure, select_test_trials
from cpbatch.experiments.adaptation.model import BIC_TIE_THRESHOLD, MODEL_PARAMETERS
from cpbatch.numeric.parallel import ThreadPool
from validation_runner import Bounds, bound_rates, run_sections

TRUE_PARAMETERS = {"noise": 30, "lapse": 0.5, "bias": 0.65}
PROFILE_CUTOFF = 1.920729  # Half the 95th percentile of χ²(1).


def fit_trials(trials, keys=("test_stop",), models=tuple(MODEL_PARAMETERS), **options):
    """Fit `models` to `trials`, grouped by `keys`, without the other analyses of a run."""
    settings = prepare_settings(cpbatch.Settings(**options))
    test_trials = select_test_trials(accumulate_exposure(trials, settings))
    return fit_models(
        test_trials.lazy(), test_trials.select(keys).unique(maintain_order=True), settings, ThreadPool(), models
    )


def simulate_bic_comparisons(model, cohort_count, seed):
    """Simulate `cohort_count` cohorts from `model`, and return all fits with `excess`, the BIC above the minimum."""
    fits = pl.concat(
        fit_trials(cpbatch.simulate_adaptation(model=model, seed=seed + n).trials, fit_only=True).with_columns(cohort=n)
        for n in range(cohort_count)
    )
    return fits.with_columns(excess=pl.col("bic") - pl.col("bic").min().over("cohort", "test_stop"))


def compute_covariance_selection_rate(bic_table):
    """Return the proportion of series in `bic_table` where covariance has a lower BIC than guessing and preference."""
    bic = bic_table.pivot("model", index=["cohort", "test_stop"], values="bic")
    return ((bic["covariance"] < bic["guessing"]) & (bic["covariance"] < bic["preference"])).mean()


def estimate_coverage(cohort_count, seed, keys=("test_stop",), **simulation_options):
    """Return the coverage of the covariance model's intervals for noise, lapse and bias."""
    fits = pl.concat(
        fit_trials(cpbatch.simulate_adaptation(seed=seed + n, **simulation_options).trials, keys, ["covariance"])
        for n in range(cohort_count)
    )
    return [
        ((fits[f"{name}_low"] <= true_value) & (true_value <= fits[f"{name}_high"])).mean()
        for name, true_value in TRUE_PARAMETERS.items()
    ]


def simulate_mixed_listeners(listener_count, seed, scale="ms", blocks=7):
    """Simulate trials of `listener_count` listeners, cycling through all models and lapse rates from 0 to 0.6."""
    noise_values = np.geomspace(*NOISE_LIMITS[scale], 7)[1:-1]
    configurations = itertools.cycle(itertools.product((0.0, 0.15, 0.6), MODEL_PARAMETERS))
    rng = np.random.default_rng(seed)
    listener_trials = []
    for n, (lapse, model) in zip(range(listener_count), configurations, strict=False):
        true_parameters = {
            "noise": rng.choice(noise_values),
            "bias": rng.random(),
            "preferred_vot": rng.uniform(40, 160),
        }
        trials = cpbatch.simulate_adaptation(
            4, model=model, lapse=lapse, blocks=blocks, vot_scale=scale, seed=seed + n, **true_parameters
        ).trials
        listener_trials.append(trials.filter(listener=f"sim{rng.integers(1, 5)}").with_columns(listener=pl.lit(str(n))))
    return pl.concat(listener_trials)


def compute_restart_gains(trials, scale, restarts):
    """Return each fit's gain in log-likelihood from `restarts` random restarts over the default search."""
    default_values, restart_values = (
        fit_trials(trials, ("listener", "test_stop"), vot_scale=scale, fit_only=True, restarts=restart_count)[
            "log_likelihood"
        ]
        for restart_count in (None, restarts)
    )
    return (restart_values - default_values).to_numpy()


def compare_with_reference(trials, scale, start_count, keys=("listener", "test_stop")):
    """Return each fit's absolute error against the reference log-likelihood, and SciPy's gain over that fit."""
    rng, differences = np.random.default_rng(0), []
    for fit in fit_trials(trials, keys, vot_scale=scale, fit_only=True).iter_rows(named=True):
        series_trials = trials.filter(listener=fit["listener"]) if "listener" in keys else trials
        responses, log_likelihood = ReferenceResponses(series_trials, fit["test_stop"], scale), fit["log_likelihood"]
        differences.append(
            (
                abs(responses.compute_log_likelihood(fit) - log_likelihood),
                responses.maximise_with_scipy(fit, start_count, rng) - log_likelihood,
            )
        )
    return np.transpose(differences)


def compute_interval_excess(trials, model, noise_count=30, preferred_count=40):
    """Return, per listener, the highest grid log-likelihood outside the intervals minus the profile cutoff."""
    lapse, bias = (values.reshape(-1, 1) for values in np.meshgrid(*[np.linspace(0, 1, 26)] * 2))
    excess = []
    for fit in fit_trials(trials, ("listener", "test_stop"), [model]).iter_rows(named=True):
        responses, max_value = ReferenceResponses(trials.filter(listener=fit["listener"]), fit["test_stop"]), -np.inf
        targets = np.linspace(1, 300, preferred_count) if model == "preference" else [None]
        for noise, target in itertools.product(np.geomspace(1, 200, noise_count), targets):
            point = {"lapse": lapse[:, 0], "bias": bias[:, 0], "noise": noise, "preferred_vot": target}
            is_outside = False
            for name in MODEL_PARAMETERS[model]:
                is_outside = (
                    is_outside | (point[name] < fit[f"{name}_low"] - 1e-9) | (point[name] > fit[f"{name}_high"] + 1e-9)
                )
            values = responses.sum_log_probabilities(
                responses.compute_q(model, noise, target, (61, 15)), lapse[is_outside], bias[is_outside]
            )
            max_value = values.max(initial=max_value)
        excess.append(max_value - (fit["log_likelihood"] - PROFILE_CUTOFF))
    return np.array(excess)


def validate_model_selection(report):
    # By simulated and fitted model: the percentages with the lowest BIC and with a tie. Omitted entries are (0, 0).
    documented_rates = {
        "guessing": {"guessing": (100, 100), "rank": (0, 6)},
        "preference": {"preference": (46, 62), "independent": (54, 62)},
        "covariance": {"covariance": (36, 100), "linear": (26, 100), "offset": (22, 100), "zscore": (16, 100)},
        "independent": {"guessing": (2, 7), "preference": (0, 16), "independent": (98, 100), "rank": (0, 1)},
        "linear": {"covariance": (40, 100), "linear": (23, 100), "offset": (22, 99), "zscore": (16, 100)},
        "offset": {"covariance": (22, 99), "linear": (18, 99), "offset": (43, 100), "zscore": (16, 100)},
        "zscore": {"covariance": (33, 100), "linear": (19, 100), "offset": (28, 98), "zscore": (20, 100)},
        "rank": {"rank": (100, 100)},
    }
    cohort_count = report.scale_count(100)
    fit_count = 2 * cohort_count  # One per test stop.
    bic_tables = {
        model: simulate_bic_comparisons(model, cohort_count, 1000 * seed)
        for seed, model in enumerate(MODEL_PARAMETERS, 1)
    }
    criteria = {
        "Lowest pooled BIC": pl.col("excess") == 0,
        f"Within {BIC_TIE_THRESHOLD} of the lowest pooled BIC": pl.col("excess") < BIC_TIE_THRESHOLD,
    }
    for criterion_index, (title, is_selected) in enumerate(criteria.items()):
        report.start_table(f"{title}, of {fit_count} fits", MODEL_PARAMETERS)
        for model, bic_table in bic_tables.items():
            rates = [bic_table.filter(is_selected, model=name).height / fit_count for name in MODEL_PARAMETERS]
            percentages = [documented_rates[model].get(name, (0, 0))[criterion_index] for name in MODEL_PARAMETERS]
            report.add_row(f"simulated from {model}", rates, bound_rates(percentages, fit_count))
    report.start_table("Covariance has a lower BIC than guessing and preference", ["rate"])
    for model, bic_table in bic_tables.items():
        bounds = bound_rates([{"covariance": 100, "guessing": 0, "preference": 0}.get(model)], fit_count)
        report.add_row(f"simulated from {model}", compute_covariance_selection_rate(bic_table), bounds)


def validate_coverage(report):
    # The cohort count, the fits per cohort, the options and the documented percentages.
    scenarios = {
        "pooled": (500, 2, {}, (96.4, 96.4, 96.3)),
        "one listener": (40, 48, {"keys": ("listener", "test_stop")}, (99.0, 99.4, 98.8)),
        "pooled, listener_sd 0.5": (200, 2, {"listener_sd": 0.5}, (85.2, 89.0, 85.8)),
    }
    report.start_table("Interval coverage", TRUE_PARAMETERS)
    for n, (name, (full_count, fits_per_cohort, options, percentages)) in enumerate(scenarios.items()):
        cohort_count = report.scale_count(full_count)
        coverage = estimate_coverage(cohort_count, 20_000 + 1000 * n, **options)
        fit_count = cohort_count * fits_per_cohort
        report.add_row(f"{name} ({fit_count})", coverage, bound_rates(percentages, fit_count))


def validate_optimum(report):
    # The documented maxima are 0.0015 for restarts, 0.00005 against NumPy and 0.0003 for SciPy.
    report.start_table("Log-likelihood gain from 64 restarts", ["max"])
    for scale in NOISE_LIMITS:
        gains = compute_restart_gains(simulate_mixed_listeners(report.scale_count(480), 30_000, scale), scale, 64)
        report.add_row(f"{scale} scale ({len(gains)})", gains.max(), Bounds(high=0.005), ".1e")
    report.start_table("Log-likelihood against the reference", ["max error against NumPy", "max gain from SciPy"])
    bounds = [Bounds(high=0.00015), Bounds(high=0.001)]
    for scale in NOISE_LIMITS:
        trials = simulate_mixed_listeners(report.scale_count(24), 40_000, scale, blocks=3)
        differences = compare_with_reference(trials, scale, start_count=2)
        report.add_row(f"{scale} scale ({differences.shape[1]})", differences.max(axis=1), bounds, ".1e")
    differences = compare_with_reference(cpbatch.simulate_adaptation().trials, "ms", start_count=0, keys=["test_stop"])
    report.add_row("the example, pooled", differences.max(axis=1), bounds, ".1e")


def validate_interval_extent(report):
    report.start_table("Log-likelihood outside the intervals, minus the profile cutoff", ["max"])
    for model, listener_count in (("covariance", 240), ("preference", 48)):
        trials = simulate_mixed_listeners(report.scale_count(listener_count), 50_000, blocks=2)
        excess = compute_interval_excess(trials, model)
        report.add_row(f"{model} ({len(excess)})", excess.max(), Bounds(high=0.01), ".3f")


if __name__ == "__main__":
    run_sections(
        {
            "model-selection": validate_model_selection,
            "coverage": validate_coverage,
            "optimum": validate_optimum,
            "interval-extent": validate_interval_extent,
        }
    )
