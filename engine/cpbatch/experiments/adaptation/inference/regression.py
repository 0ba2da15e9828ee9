"""The poster's mixed-effects logistic regressions of response 1 on condition and VOT, four per test stop.

    first ~ 1 + condition * vot + (1 + vot | listener) + (1 | word)

`condition` is +1 for long and −1 for short. `vot` is ln(vot1 / vot2) or vot1 − vot2 in ms, and each is fitted to all
blocks and to the first block.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from cpbatch.experiments.adaptation.input.columns import CONDITION_SIGNS, format_row_location
from cpbatch.experiments.adaptation.input.trials import FIRST_COUNT
from cpbatch.formatting import format_count
from cpbatch.io.run_length import find_first_row
from cpbatch.stats.mixed_model import (
    Formula,
    MixedFit,
    fit_mixed_model,
    get_skip_reason,
    map_in_processes,
)

REGRESSION_TERMS = ("intercept", "condition", "vot", "condition:vot")
_FORMULA = Formula(REGRESSION_TERMS[1:], "vot", intercept_groupings=("word",))
BLOCK_FILTERS = {"all": pl.lit(True), "first": pl.col("block") == 1}
# Each predictor's expression and scale factor. Slopes of very different magnitudes are ill-conditioned.
PREDICTORS = {
    "ratio": ((pl.col("vot1") / pl.col("vot2")).log(), 1.0),
    "difference": (pl.col("vot1") - pl.col("vot2"), 100.0),
}
_RESPONSES_PER_PROCESS = 40_000  # About one second of fitting, which amortises the start of a process.


@dataclass
class RegressionResults:
    """One group's rows for `REGRESSION_SCHEMA` and `RANDOM_EFFECTS_SCHEMA`, and skipped analyses with reasons."""

    fixed_effects: list[tuple[Any, ...]] = field(default_factory=list)
    random_effects: list[tuple[Any, ...]] = field(default_factory=list)
    left_out: list[tuple[str, str]] = field(default_factory=list)

    def add_skipped(self, blocks: str, predictor: str, reason: str) -> None:
        scope = "all blocks" if blocks == "all" else "the first block"
        self.left_out.append((f"the regression on the VOT {predictor} in {scope}", reason))

    def add_fit(self, blocks: str, predictor: str, fit: MixedFit | str) -> None:
        """Append the rows of `fit`. A string `fit` is a reason for skipping."""
        if isinstance(fit, str):
            self.add_skipped(blocks, predictor, fit)
            return
        fit_statistics = (
            fit.log_likelihood,
            fit.bic,
            fit.converged,
            fit.singular,
            fit.trials,
            fit.listeners,
            fit.warning,
        )
        self.fixed_effects += [(blocks, predictor, *effect, *fit_statistics) for effect in fit.fixed_effects]
        self.random_effects += [(blocks, predictor, *effect) for effect in fit.random_effects]


def fit_regressions(groups: Iterable[pl.DataFrame], response_count: int, jobs: int) -> list[RegressionResults]:
    """Fit the regressions for each of `groups`, the responses to one test stop that have a condition.

    `response_count` is the approximate total number of responses. It determines the process count, up to `jobs`.
    """
    results: list[RegressionResults] = []
    destinations: list[tuple[RegressionResults, str, str]] = []

    def iter_tasks() -> Iterator[tuple[Formula, pl.DataFrame, float]]:
        for test_trials in groups:
            results.append(group_results := RegressionResults())
            for blocks, predictor, data in _iter_feasible_regressions(test_trials, group_results):
                destinations.append((group_results, blocks, predictor))
                yield _FORMULA, data.rename({"first": "chosen"}), PREDICTORS[predictor][1]

    fits = map_in_processes(fit_mixed_model, iter_tasks(), max(1, min(jobs, response_count // _RESPONSES_PER_PROCESS)))
    for (group_results, blocks, predictor), fit in zip(destinations, fits, strict=True):
        group_results.add_fit(blocks, predictor, fit)
    return results


def build_regression_data(test_trials: pl.DataFrame, predictor: str) -> pl.DataFrame:
    vot, unit = PREDICTORS[predictor]
    condition = pl.col("condition").replace_strict(CONDITION_SIGNS)
    return test_trials.select("listener", "word", first=FIRST_COUNT, condition=condition, vot=vot / unit)


def _iter_feasible_regressions(
    test_trials: pl.DataFrame, results: RegressionResults
) -> Iterator[tuple[str, str, pl.DataFrame]]:
    """Yield (blocks, predictor, data) for each regression that can be fitted, and record the rest in `results`."""
    if test_trials.is_empty():
        results.left_out.append(("the regressions, d', criterion and log beta", "the input gives no condition"))
        return
    if reason := _get_skip_reason(test_trials):
        results.left_out.append(("the regressions", reason))
        return
    if word_skip_reason := _get_word_skip_reason(test_trials):
        results.left_out.append(("the regressions' term for words", word_skip_reason))
    for blocks, predictor in itertools.product(BLOCK_FILTERS, PREDICTORS):
        block_trials = test_trials.filter(BLOCK_FILTERS[blocks])
        if reason := _get_skip_reason(block_trials) or _get_predictor_skip_reason(block_trials, predictor):
            results.add_skipped(blocks, predictor, reason)
        else:
            data = build_regression_data(block_trials, predictor)
            yield (
                blocks,
                predictor,
                data.drop("word") if word_skip_reason or _get_word_skip_reason(block_trials) else data,
            )


def _get_skip_reason(test_trials: pl.DataFrame) -> str | None:
    """Return why no regression can be fitted to `test_trials`, or None."""
    if test_trials.is_empty():
        return "there are no answers"
    if test_trials["condition"].n_unique() < len(CONDITION_SIGNS):
        return f"every listener is in the {test_trials['condition'][0]} condition"
    if reason := get_skip_reason(test_trials["listener"].n_unique()):
        return reason
    return "every answer is the same" if test_trials[FIRST_COUNT].n_unique() == 1 else None


def _get_word_skip_reason(test_trials: pl.DataFrame) -> str | None:
    """Return why the random intercept for words can't be fitted to `test_trials`, or None."""
    if (missing_count := test_trials["word"].null_count()) == test_trials.height:
        return "the input gives no word"
    if missing_count:
        return f"the word is missing on {format_count(missing_count, 'trial')}"
    return "there is only one word" if test_trials["word"].n_unique() == 1 else None


def _get_predictor_skip_reason(test_trials: pl.DataFrame, predictor: str) -> str | None:
    """Return why `predictor` is undefined or constant in `test_trials`, or None."""
    if predictor == "ratio" and (row := find_first_row(test_trials, (pl.col("vot1") <= 0) | (pl.col("vot2") <= 0))):
        return (
            f"a VOT of {min(row['vot1'], row['vot2']):g} ms has no logarithm ({format_row_location(row, ['listener'])})"
        )
    if test_trials.group_by("condition").agg(values=PREDICTORS[predictor][0].round(9).n_unique())["values"].min() == 1:
        return f"the VOT {predictor} does not vary within a condition"
    return None
