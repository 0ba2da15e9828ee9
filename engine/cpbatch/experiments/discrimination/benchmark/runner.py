"""The optimisers that the discrimination benchmark compares."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl
from joblib import Parallel, delayed, parallel_config

from cpbatch.benchmark.case import COMMAND_NAME, SCIPY_NAME, BenchmarkCase
from cpbatch.benchmark.result import DEFAULT_START_COUNT, ENGINE_NAME, MINUIT_NAME
from cpbatch.benchmark.timing import OPTIMUM_TOLERANCE, Timing, compare_optima, log_timing_start, time_function
from cpbatch.experiments.discrimination.benchmark.scalar_climb import fit_with_scalar_climb
from cpbatch.experiments.discrimination.benchmark.scipy_baseline import (
    SCIPY_BASELINE,
    FitProblem,
    ReferenceOptimiser,
    RestartSweep,
    run_restart_sweep,
)
from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays
from cpbatch.experiments.discrimination.fitting.search import fit_models
from cpbatch.experiments.discrimination.fitting.series import build_series_arrays
from cpbatch.experiments.discrimination.model import LOG_LIKELIHOOD
from cpbatch.experiments.discrimination.result import DiscriminationResult
from cpbatch.experiments.discrimination.simulation import simulate_discrimination
from cpbatch.formatting import format_count
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Search, Settings
lazy from cpbatch.experiments.discrimination.benchmark.compiled_optimisers import DIFFERENTIAL_EVOLUTION, LBFGSB, MINUIT

_RESTART_COUNTS = np.array([1, 8, DEFAULT_START_COUNT, 128, 1024])
_LARGE_COHORT_SIZE = 5000


class DiscriminationBenchmarkCase(BenchmarkCase[DiscriminationResult]):
    """The benchmark of the peak search against SciPy.

    `rivals` adds the compiled optimisers, and `full` adds the scalar hill climb and a single-core run. Each fitting
    method returns one log-likelihood per listener and model with at least one peak.
    """

    PROBLEM_DESCRIPTION = "listener to whom a peak can be fitted"
    HAS_OPTIONAL_CONTENDERS = True

    def time_contenders(self) -> None:
        seconds, log_likelihoods = self._scipy_sweep.seconds[-1], self._scipy_sweep.best_log_likelihoods[-1]
        self.timings.add_timing(SCIPY_NAME, Timing(float(seconds), 1, log_likelihoods))
        self.timings.measure_time("cpbatch, fits alone", self.run_engine, 15, SCIPY_NAME)
        self.timings.measure_time("cpbatch, fits alone, from arrays", self.run_kernels, 15, SCIPY_NAME)
        self.timings.measure_time(COMMAND_NAME, self.run_command, 3, SCIPY_NAME)
        if self.context.full:
            self.run_scalar_climb(sample_size=1)
            self.timings.measure_time("scalar climb", self.run_scalar_climb, 1)
            self.timings.measure_time("cpbatch, --search climb", lambda: self.run_engine("climb"), 3, "scalar climb")
            self._time_large_cohort()

    def describe_optimisers(self) -> str:
        return (
            f"SciPy is L-BFGS-B with an analytic gradient and {SCIPY_BASELINE.start_count} random starts a model; its "
            "time is for the fits alone, from arrays. cpbatch's runs from the file to the result tables."
        )

    def build_optima_table(self) -> pl.DataFrame:
        peak_counts = pl.Series("peaks", [n + 1 for problem in self.problems for n in range(problem.max_peaks)])
        return compare_optima(self.timings.outputs, peak_counts, self._compute_best_log_likelihoods())

    def build_quality_table(self) -> pl.DataFrame:
        return compare_sweeps(self._sweeps, self._compute_best_log_likelihoods()) if self._sweeps else pl.DataFrame()

    @staticmethod
    def format_category_heading(category: int) -> str:
        return format_count(category, "peak")

    def _compute_best_log_likelihoods(self) -> Floats:
        sweep_values = (sweep.best_log_likelihoods for sweep in self._sweeps.values())
        return np.asarray(np.vstack([*self.timings.outputs.values(), *sweep_values]).max(axis=0))

    def _time_large_cohort(self) -> None:
        """Time the command on a large simulated cohort, on one core and on `jobs` cores."""
        label = f"{_LARGE_COHORT_SIZE:,} simulated listeners"
        serial_name, parallel_name = f"{label}, one core", f"{label}, {format_count(self.context.jobs, 'core')}"
        with tempfile.TemporaryDirectory() as directory:
            path, _ = simulate_discrimination(_LARGE_COHORT_SIZE, seed=1).save(Path(directory, "large.parquet"))
            for name, jobs, baseline in ((serial_name, 1, None), (parallel_name, self.context.jobs, serial_name)):
                case = DiscriminationBenchmarkCase(replace(self.context, path=path, jobs=jobs, settings=Settings()))
                self.timings.measure_time(name, case.run_command, 1, baseline)

    @cached_property
    def _scipy_sweep(self) -> RestartSweep:
        log_timing_start(SCIPY_NAME)
        return self.run_reference_optimiser(SCIPY_BASELINE)

    @cached_property
    def _sweeps(self) -> dict[str, RestartSweep]:
        """The restart sweeps of the engine and of all reference optimisers, by name. Empty without `rivals`."""
        if not self.context.rivals:
            return {}
        timings = [time_function(partial(self.run_engine, restarts=count), 9) for count in _RESTART_COUNTS]
        seconds, _, log_likelihoods = map(np.array, zip(*timings, strict=True))
        sweeps = {ENGINE_NAME: RestartSweep(_RESTART_COUNTS, seconds, log_likelihoods)}
        rivals = {"L-BFGS-B, compiled": LBFGSB, MINUIT_NAME: MINUIT, "differential evolution": DIFFERENTIAL_EVOLUTION}
        for name, optimiser in rivals.items():
            if name != MINUIT_NAME or find_spec("iminuit"):
                log_timing_start(name)
                sweeps[name] = self.run_reference_optimiser(optimiser)
        return sweeps | {SCIPY_NAME: self._scipy_sweep}

    @cached_property
    def arrays(self) -> DiscriminationArrays:
        return build_series_arrays(self.result.curves, self.context.settings)[1]

    @cached_property
    def problems(self) -> list[FitProblem]:
        arrays, problems = self.arrays, []
        for index in np.flatnonzero(arrays.max_peaks):
            rows = slice(*arrays.offsets[index : index + 2])
            x = arrays.position[rows] - arrays.position[rows][0]
            width_bounds = arrays.min_width[index] / x[-1], arrays.max_width[index] / x[-1]
            response_counts = arrays.different[rows], arrays.same[rows]
            problems.append(
                FitProblem(x / x[-1], *response_counts, *width_bounds, int(arrays.max_peaks[index]), int(index))
            )
        return problems

    def run_engine(self, search: Search = "hybrid", restarts: int | None = None) -> Floats:
        """Run the engine from the input file to the result tables, and return the log-likelihoods."""
        settings = replace(self.context.settings, fit_only=True, search=search, restarts=restarts)
        return self.run_analysis(settings).fits.filter(pl.col("peaks") > 0)["log_likelihood"].to_numpy()

    def run_kernels(self) -> Floats:
        """Run only the search kernels, on the arrays of the reference optimisers, and return the log-likelihoods."""
        fits = fit_models(self.arrays, self.context.settings, ThreadPool(self.context.jobs))
        log_likelihoods = fits[:, 1:, LOG_LIKELIHOOD]
        return log_likelihoods[~np.isnan(log_likelihoods)]

    def run_reference_optimiser(self, optimiser: ReferenceOptimiser, sample_size: int | None = None) -> RestartSweep:
        """Return the restart sweep of `optimiser`.

        The sweep's `seconds` cover all listeners and assume linear scaling over `jobs` cores. If `sample_size` is set,
        only `sample_size` listeners are fitted and the time is extrapolated.
        """
        with parallel_config("loky", inner_max_num_threads=1):
            sweeps = Parallel(self.context.jobs)(
                delayed(run_restart_sweep)(optimiser, problem) for problem in self.problems[:sample_size]
            )
        seconds = np.mean([sweep.seconds for sweep in sweeps], axis=0) * len(self.problems) / self.context.jobs
        return RestartSweep(
            sweeps[0].start_counts, seconds, np.hstack([sweep.best_log_likelihoods for sweep in sweeps])
        )

    def run_scalar_climb(self, sample_size: int | None = None) -> Floats:
        """Return the scalar hill climb's log-likelihoods for the first `sample_size` listeners (all if it is None)."""
        tasks = map(delayed(fit_with_scalar_climb), self.problems[:sample_size])
        return np.concatenate(Parallel(self.context.jobs, prefer="threads")(tasks))


def compare_sweeps(sweeps: Mapping[str, RestartSweep], best_log_likelihoods: Floats) -> pl.DataFrame:
    """Return the time and the proportion of `best_log_likelihoods` reached, per optimiser and start count."""
    return pl.concat(
        pl.DataFrame(
            {
                "contender": name,
                "starts": start_counts,
                "seconds": seconds,
                "reached": (best_log_likelihoods - log_likelihoods <= OPTIMUM_TOLERANCE).mean(axis=1),
            }
        )
        for name, (start_counts, seconds, log_likelihoods) in sweeps.items()
    )
