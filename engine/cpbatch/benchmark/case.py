"""The benchmark driver. Each experiment's subclass declares the implementations to time."""

import logging
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sized
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, cast

import polars as pl

from cpbatch.benchmark.result import Benchmark
from cpbatch.benchmark.timing import TimingTable
from cpbatch.errors import InputError, Option
from cpbatch.execution.runner import analyse_in_memory
from cpbatch.execution.study import open_study
from cpbatch.experiments.base import BenchmarkContext
from cpbatch.formatting import format_cohort_size, format_count, is_simulated_cohort
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.result import Result
from cpbatch.settings import Settings

SCIPY_NAME, COMMAND_NAME = "SciPy", "cpbatch run, whole command"


class BenchmarkCase[R: Result](ABC):
    """One input file and the implementations timed on it, for `cpbatch benchmark` and the suites in benchmarks/."""

    PROBLEM_DESCRIPTION: ClassVar[str]  # Completes "The file has no ..." if `problems` is empty.
    HAS_OPTIONAL_CONTENDERS: ClassVar = False  # Whether `rivals` and `full` apply.
    IS_RESULT_FIT_ONLY: ClassVar = True  # Whether `result` omits tests and intervals.

    def __init__(self, context: BenchmarkContext) -> None:
        self.context, self.timings = context, TimingTable()

    @property
    @abstractmethod
    def problems(self) -> Sized:
        """The fitting problems, in the form that the SciPy baseline takes."""

    @abstractmethod
    def run_engine(self) -> Floats:
        """Fit `problems` with cpbatch."""

    @abstractmethod
    def time_contenders(self) -> None:
        """Time each implementation and add it to `timings`, in display order."""

    @abstractmethod
    def describe_optimisers(self) -> str:
        """Return the sentences of the summary that define the optimisers and what their times include."""

    @abstractmethod
    def build_optima_table(self) -> pl.DataFrame:
        """Return `Benchmark.optima`. Requires `time_contenders`."""

    def build_quality_table(self) -> pl.DataFrame:
        """Return `Benchmark.quality`. Requires `time_contenders`."""
        return pl.DataFrame()

    def describe_cohort(self) -> str:
        return format_cohort_size(self.result.listeners)

    @staticmethod
    def format_category_heading(category: Any) -> str:
        return str(category)

    def warm_up(self) -> None:
        """Load the compiled kernels, so that timings exclude the load time."""
        self.run_engine()

    def run(self) -> Benchmark:
        """Time all implementations and compare their optima."""
        self._validate_context()
        self.warm_up()
        self.run_command()  # Fills the kernel cache for the timed commands.
        self.time_contenders()
        return Benchmark(
            f"{self.describe_cohort()} on {format_count(self.context.jobs, 'core')}, compiled code cached. "
            f"{self.describe_optimisers()} Short runs are repeated, and the median is shown.",
            self.timings.times,
            self.build_optima_table(),
            self.build_quality_table(),
            is_simulated_cohort(self.result.listeners),
            self.format_category_heading,
        )

    def _validate_context(self) -> None:
        """Raise `InputError` if `problems` is empty, or if `context.rivals` is set but unsupported by the experiment.

        Log a warning if `context.full` is set but unsupported.
        """
        path, name = self.context.path, self.context.experiment.name
        if self.context.rivals and not self.HAS_OPTIONAL_CONTENDERS:
            option = Option("rivals", flag="them")  # Either --rivals or --plot sets it, so the command names neither.
            raise InputError(t"The stronger rivals fit peaks, and {path} holds {name} data. Leave {option} out.")
        if self.context.full and not self.HAS_OPTIONAL_CONTENDERS:
            logging.getLogger("cpbatch").warning("Ignored, since %s does not use it: --full.", name)
        if not self.problems:
            raise InputError(f"{path} has no {self.PROBLEM_DESCRIPTION}, so there is nothing to time.")

    @cached_property
    def result(self) -> R:
        """The untimed analysis from which `problems` is built."""
        return self.run_analysis(replace(self.context.settings, fit_only=self.IS_RESULT_FIT_ONLY))

    def run_analysis(self, settings: Settings) -> R:
        """Read and analyse the input file in memory, as `cpbatch.run` does."""
        experiment = self.context.experiment
        study = open_study(self.context.path, settings, None, {experiment.name: experiment})
        return cast(R, experiment.result_class(study.record, **analyse_in_memory(study, self.context.jobs)))

    def run_command(self, *options: str) -> None:
        """Run `cpbatch run` on the input file in a subprocess, with the extra command-line `options`."""
        command = [sys.executable, "-m", "cpbatch_cli", "run", str(self.context.path.absolute()), *options]
        command += [f"--jobs={self.context.jobs}", *(f"--by={column}" for column in self.context.settings.by)]
        with tempfile.TemporaryDirectory() as output_directory:
            subprocess.run([*command, "-o", output_directory], check=True, capture_output=True)
