"""Mixed-effects logistic regression with the `glmm` library, by the Laplace approximation as in lme4.

`glmm` holds the GIL, so parallel fits use worker processes. They import this module, which therefore imports nothing
from cpbatch.
"""

import importlib.util
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from joblib import Parallel, delayed, parallel_config
from numpy.typing import NDArray
lazy import glmm

MIN_REGRESSION_LISTENERS = 4
# Aggregated trials give the same fit but cost more per row, so aggregate only below this row ratio.
_MAX_AGGREGATION_RATIO = 0.7
_SEPARATION_SE = 15.0  # A standard error this large, in logits, indicates separation: no finite estimate.


class Formula(NamedTuple):
    """A model formula.

    chosen ~ 1 + terms + (1 + slope | g in slope_groupings) + (1 | g in intercept_groupings, if in the data)
    """

    terms: tuple[str, ...]  # Numeric columns, and interactions such as a:b.
    slope: str
    slope_groupings: tuple[str, ...] = ("listener",)
    intercept_groupings: tuple[str, ...] = ()


class FixedEffect(NamedTuple):
    term: str
    estimate: float
    se: float
    z: float  # Wald's statistic.
    p_value: float


class RandomEffect(NamedTuple):
    grouping: str
    term: str
    sd: float
    correlation: float | None  # With the intercept.


class MixedFit(NamedTuple):
    fixed_effects: list[FixedEffect]
    random_effects: list[RandomEffect]
    log_likelihood: float
    bic: float
    converged: bool
    singular: bool
    trials: int
    listeners: int
    warning: str | None  # Warnings from `glmm`, except for singularity.


def get_skip_reason(listener_count: int) -> str | None:
    """Return the reason why no regression can be fitted to `listener_count` listeners, for any responses, or None."""
    if listener_count < MIN_REGRESSION_LISTENERS:
        return f"random effects need at least {MIN_REGRESSION_LISTENERS} listeners"
    return get_installation_error()


def get_installation_error() -> str | None:
    """Return a clause that says how to install `glmm`, or None if it is installed."""
    if importlib.util.find_spec("glmm") is None:
        return "the glmm package is not installed (pip install glmm; on this kind of machine that needs Rust)"
    return None


def fit_mixed_model(formula: Formula, data: pl.DataFrame, slope_unit: float) -> MixedFit | str:
    """Fit `formula` to `data`. Return the fit, or a string that explains why it is unusable.

    `data` has the formula's columns and `chosen`: 0 or 1, or a count out of `trials` if that column is present. Its
    slope column is a predictor divided by `slope_unit`. The effects are returned in the predictor's original units.
    """
    fit, log_likelihood = _fit_glmm(formula, data)
    slope_sd = data[formula.slope].to_numpy().std()
    scaled_errors = fit.se * [1, *(slope_sd if formula.slope in term.split(":") else 1 for term in formula.terms)]
    if failure_reason := get_failure_reason(fit, scaled_errors):
        return failure_reason
    random_effects = []
    for index, (grouping, _) in enumerate(fit.re_groups):
        with np.errstate(invalid="ignore"):  # A term with zero variance has no correlation.
            sds, correlations = fit.stddev_corr(index)
        for term, sd in zip(("intercept", formula.slope), sds, strict=False):
            correlation = float(correlations[0, 1]) if term == formula.slope and sds.min() > 0 else None
            unit = slope_unit if term == formula.slope else 1.0
            random_effects.append(RandomEffect(grouping, term, sd / unit, correlation))
    trial_count = int(data["trials"].sum()) if "trials" in data.columns else data.height
    bic = (len(fit.beta) + sum(map(len, fit.varcorr))) * math.log(trial_count) - 2 * log_likelihood
    fixed_effects = []
    for term, estimate, se in zip(("intercept", *formula.terms), fit.beta, fit.se, strict=True):
        unit = slope_unit if formula.slope in term.split(":") else 1.0
        fixed_effects.append(build_fixed_effect(term, estimate, se)._replace(estimate=estimate / unit, se=se / unit))
    return MixedFit(
        fixed_effects,
        random_effects,
        log_likelihood,
        bic,
        bool(fit.converged),
        bool(fit.singular),
        trial_count,
        data["listener"].n_unique(),
        format_glmm_warnings(fit) or None,
    )


def build_fixed_effect(term: str, estimate: float, se: float) -> FixedEffect:
    """Return the effect with its Wald test."""
    z = estimate / se
    return FixedEffect(term, estimate, se, z, math.erfc(abs(z) / math.sqrt(2)))


def format_glmm_warnings(fit: Any) -> str:
    """Return the warnings of the `glmm` fit, except for singularity."""
    return " ".join(f"{note['title']}. {note['message']}" for note in fit.warnings if note["kind"] != "singular")


def get_failure_reason(fit: Any, scaled_errors: NDArray[np.float64]) -> str | None:
    """Return the reason why the `glmm` fit is unusable, or None. `scaled_errors` are SEs for predictors with SD 1."""
    if np.isfinite([*fit.beta, fit.loglik]).all() and (scaled_errors < _SEPARATION_SE).all():
        return None
    reason = "its estimates or standard errors have no finite value: the answers are too few, or predicted perfectly"
    return f"{reason} (glmm: {warning_text})" if (warning_text := format_glmm_warnings(fit)) else reason


def _fit_glmm(formula: Formula, data: pl.DataFrame) -> tuple[Any, float]:
    """Return the `glmm` fit and the Bernoulli log-likelihood of the individual responses."""
    intercept_groupings = [name for name in formula.intercept_groupings if name in data.columns]
    groupings, rows, success = [*formula.slope_groupings, *intercept_groupings], data, pl.col("chosen")
    if "trials" not in data.columns:
        counts = data.group_by(pl.exclude("chosen"), maintain_order=True).agg(success.sum(), trials=pl.len())
        rows = counts if counts.height < _MAX_AGGREGATION_RATIO * data.height else data
    response, log_coefficient_sum = "chosen", 0.0
    if "trials" in rows.columns:
        rows, response = rows.with_columns(other=pl.col("trials") - success), "cbind(chosen, other)"
        log_coefficient_sum = sum_log_binomials(rows)
    columns: dict[str, object] = {name: rows[name].to_list() for name in groupings}
    columns |= {values.name: values.cast(pl.Float64).to_numpy() for values in rows.drop(groupings)}
    random_terms = [
        *(f"(1 + {formula.slope} | {name})" for name in formula.slope_groupings),
        *(f"(1 | {name})" for name in intercept_groupings),
    ]
    fit = call_glmm(columns, f"{response} ~ {' + '.join(['1', *formula.terms, *random_terms])}")
    return fit, fit.loglik - log_coefficient_sum


def call_glmm(columns: dict[str, object], formula: str) -> Any:
    """Return the `glmm` fit of the binomial model `formula`."""
    # `fit.warnings` holds the same warnings, and carries them to the results, even from a worker process.
    with warnings.catch_warnings(action="ignore", category=glmm.DiagnosticWarning):
        return glmm.fit(columns, formula, "binomial")


def sum_log_binomials(counts: pl.DataFrame) -> float:
    """Return the binomial log-likelihood of `chosen` out of `trials` minus the Bernoulli log-likelihood."""
    return math.fsum(
        frequency * _compute_log_binomial(trial_count, success_count)
        for trial_count, success_count, frequency in counts.group_by("trials", "chosen").len().iter_rows()
    )


def _compute_log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


_IDLE_TIMEOUT_SECONDS = 10  # An idle worker then exits and releases its memory.


def map_in_processes[*Arguments, Outcome](
    function: Callable[[*Arguments], Outcome], tasks: Iterable[tuple[*Arguments]], process_count: int
) -> list[Outcome]:
    """Call `function` with each argument tuple in `tasks`, consumed lazily, and return the results in order.

    A `process_count` of 1 runs in the current process.
    """
    with parallel_config(
        "loky", idle_worker_timeout=_IDLE_TIMEOUT_SECONDS, initializer=_start_parent_watchdog, initargs=(os.getpid(),)
    ):
        return list(Parallel(process_count, batch_size=1)(delayed(function)(*arguments) for arguments in tasks))


def _start_parent_watchdog(parent_pid: int) -> None:
    """Exit this worker when `parent_pid` terminates; otherwise it could block forever on a partly received task."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    # On Windows the worker's direct parent may be a launcher process.
    if os.name == "posix":
        threading.Thread(target=poll_parent, daemon=True).start()
