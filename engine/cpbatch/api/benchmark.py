"""The public function that benchmarks any experiment."""

import os
import tempfile
from pathlib import Path

from cpbatch.benchmark.result import Benchmark
from cpbatch.errors import InputError
from cpbatch.execution.allocation import resolve_jobs
from cpbatch.execution.experiment_detection import select_experiment
from cpbatch.experiments.base import BenchmarkContext
from cpbatch.experiments.registry import EXPERIMENTS
from cpbatch.fork_guard import add_fork_guard
from cpbatch.io.files import open_sources
from cpbatch.settings import Settings

_EXAMPLE_LISTENER_COUNT = 62


@add_fork_guard
def run_benchmark(
    path: str | os.PathLike[str] | None = None,
    *,
    by: tuple[str, ...] = (),
    jobs: int | None = None,
    rivals: bool = False,
    full: bool = False,
) -> Benchmark:
    """Time cpbatch and the reference optimisers on the same data and cores, as `cpbatch benchmark` does.

    SciPy is always timed. For identification data, psignifit is also timed if it is installed; for adaptation data,
    lme4 if R has it.

    Parameters
    ----------
    path : str or os.PathLike, optional
        The input file. The default is a simulated discrimination cohort of 62 listeners.
    by : tuple of str, default ()
        Columns whose values are analysed separately.
    jobs : int, optional
        The number of cores that each optimiser uses. The default is all available cores.
    rivals : bool, default False
        Also time stronger optimisers at increasing start counts. For discrimination data only.
    full : bool, default False
        Also time the paper's hill climb against a scalar implementation, and one core against `jobs` cores on a large
        simulated cohort. Ignored, with a warning, except for discrimination data.

    Returns
    -------
    Benchmark
        The run times, and how often each optimiser reached the best optimum.

    Raises
    ------
    InputError
        If the input is invalid or has nothing to fit, or if `rivals` is set for non-discrimination data.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        if path is None:
            example = next(iter(EXPERIMENTS.values())).simulate_cohort(_EXAMPLE_LISTENER_COUNT, 0)
            path, _ = example.save(Path(temporary_directory, "example.parquet"))
        experiment = select_experiment(open_sources(path).tables, EXPERIMENTS)
        if experiment.run_benchmark is None:
            raise InputError(f"{path} holds {experiment.name} data, which have no benchmark.")
        context = BenchmarkContext(experiment, Path(path), resolve_jobs(jobs), Settings(by=by), rivals, full)
        return experiment.run_benchmark(context)
