"""The adaptation benchmark, which times cpbatch against SciPy and lme4."""

import shutil
import subprocess
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from joblib import Parallel, delayed

from cpbatch.benchmark.case import COMMAND_NAME, SCIPY_NAME, BenchmarkCase
from cpbatch.benchmark.timing import compare_optima
from cpbatch.experiments.adaptation.benchmark.scipy_baseline import START_COUNT, ChoiceProblem, fit_choices_with_scipy
from cpbatch.experiments.adaptation.fitting.fits import fit_models
from cpbatch.experiments.adaptation.inference.regression import BLOCK_FILTERS, build_regression_data
from cpbatch.experiments.adaptation.input.trials import accumulate_exposure, build_arrays, select_test_trials
from cpbatch.experiments.adaptation.model import NOISE_LIMITS
from cpbatch.experiments.adaptation.population import resolve_population
from cpbatch.experiments.adaptation.result import AdaptationResult
from cpbatch.models.gaussian_beliefs import GaussianPrior
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings


class AdaptationBenchmarkCase(BenchmarkCase[AdaptationResult]):
    """A benchmark of the covariance fit against SciPy, and of `cpbatch run` against lme4 if it is installed.

    The `run_*` fitting methods return the covariance model's log-likelihood per listener, then per pooled series.
    """

    PROBLEM_DESCRIPTION = "answered test trial"
    IS_RESULT_FIT_ONLY = False  # lme4 fits the regressions of a full run.

    def time_contenders(self) -> None:
        self.timings.measure_time("SciPy, one start", lambda: self.run_scipy(1), 3)
        self.timings.measure_time(SCIPY_NAME, self.run_scipy, 1)
        self.timings.measure_time("cpbatch, covariance fits", self.run_engine, 15, SCIPY_NAME)
        if baseline := "lme4" if self._has_lme4 else None:
            self.timings.measure_time(baseline, self._time_lme4, 3)
        self.timings.measure_time("cpbatch run --no-report", lambda: self.run_command("--no-report"), 3, baseline)
        self.timings.measure_time(COMMAND_NAME, self.run_command, 3, baseline)

    def describe_optimisers(self) -> str:
        lme4_note = (
            "lme4's is for the regressions alone, without starting R or reading the data."
            if self._has_lme4
            else "lme4 is not timed: that needs Rscript, the package, and regressions to fit."
        )
        return (
            "The covariance model is fitted to each listener and to each test stop's pool. SciPy is L-BFGS-B on "
            f"vectorised NumPy with {START_COUNT} starts, as many as cpbatch has; its time is for the fits alone. "
            f"{lme4_note}"
        )

    def build_optima_table(self) -> pl.DataFrame:
        categories = np.repeat(["listeners", "pooled"], [series.height for series in self._series_keys])
        return compare_optima(self.timings.outputs, pl.Series("fits", categories))

    @cached_property
    def _fit_only_settings(self) -> Settings:
        return replace(self.result.record.settings, fit_only=True)

    @cached_property
    def _test_trials(self) -> pl.DataFrame:
        return select_test_trials(accumulate_exposure(self.result.input, self._fit_only_settings))

    @cached_property
    def _series_keys(self) -> list[pl.DataFrame]:
        group_keys = [*self.context.settings.by, "test_stop"]
        return [
            self._test_trials.select(keys).unique(maintain_order=True)
            for keys in (["listener", *group_keys], group_keys)
        ]

    @cached_property
    def problems(self) -> list[ChoiceProblem]:
        prior, problems = GaussianPrior.from_population(resolve_population(self._fit_only_settings)), []
        for series in self._series_keys:
            arrays = build_arrays(self._test_trials.lazy(), series, self._fit_only_settings)
            for index, stop in enumerate(arrays.stop):
                states = slice(*arrays.state_offsets[index : index + 2])
                pairs = slice(*arrays.series_offsets[index : index + 2])
                pair_counts = np.diff(arrays.pair_offsets)[states]
                block_indices = np.repeat(np.arange(len(pair_counts)), pair_counts)
                exposure = arrays.token_counts[states], arrays.mean_vots[states], block_indices
                responses = arrays.vots[pairs], arrays.response_counts[pairs]
                problems.append(ChoiceProblem(*prior, stop, *exposure, *responses, NOISE_LIMITS["ms"]))
        return problems

    def warm_up(self) -> None:
        """Load the compiled kernels and start SciPy's worker processes, so that neither is timed."""
        self.run_engine()
        self.run_scipy(1)

    def run_engine(self) -> Floats:
        """Fit the covariance model from the trial table. Unlike `run_scipy`, this includes building the arrays."""
        fits = (
            fit_models(
                self._test_trials.lazy(), series, self._fit_only_settings, ThreadPool(self.context.jobs), ["covariance"]
            )
            for series in self._series_keys
        )
        return np.concatenate([table["log_likelihood"].to_numpy() for table in fits])

    def run_scipy(self, start_count: int = START_COUNT) -> Floats:
        # Pooled series are the longest tasks, so they are scheduled first.
        tasks = (delayed(fit_choices_with_scipy)(problem, start_count) for problem in self.problems[::-1])
        return np.array(Parallel(self.context.jobs, prefer="processes")(tasks)[::-1])

    @cached_property
    def _has_lme4(self) -> bool:
        if self.result.regression.is_empty() or not shutil.which("Rscript"):
            return False
        return subprocess.run(["Rscript", "-e", "library(lme4)"], capture_output=True, check=False).returncode == 0

    def _time_lme4(self) -> float:
        """Return lme4's fitting time in seconds, measured in R, for the regressions that `cpbatch run` fits."""
        group_keys, datasets = [*self.context.settings.by, "test_stop"], []
        regressions = self.result.regression.select(*group_keys, "blocks", "predictor").unique(maintain_order=True)
        for fit_index, (*key, blocks, predictor) in enumerate(regressions.iter_rows()):
            group_values = dict(zip(group_keys, key, strict=True))
            test_trials = self._test_trials.filter(BLOCK_FILTERS[blocks], **group_values).drop_nulls("condition")
            datasets.append(build_regression_data(test_trials, predictor).with_columns(fit=fit_index))
        with tempfile.TemporaryDirectory() as directory:
            pl.concat(datasets).write_csv(csv_path := Path(directory, "responses.csv"))
            arguments = ["Rscript", str(Path(__file__).with_name("lme4.R")), str(csv_path), str(self.context.jobs)]
            return float(subprocess.run(arguments, check=True, capture_output=True, text=True).stdout)
