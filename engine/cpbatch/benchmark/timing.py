"""Timing of implementations, and comparison of the optima that they reach."""

import logging
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.numeric.arrays import Floats

OPTIMUM_TOLERANCE = 0.01  # A fit within this log-likelihood of the best counts as reaching the optimum.

# Returns its fits as an array, its own duration in seconds if it times itself, or None.
type TimedFunction = Callable[[], Floats | float | None]


class Timing(NamedTuple):
    seconds: float  # Median over the runs.
    run_count: int
    output: Floats | None = None  # The array that the last run returned.


def log_timing_start(name: str) -> None:
    logging.getLogger("cpbatch").info("Timing %s", name)


def time_function(function: TimedFunction, run_count: int) -> Timing:
    """Call `function` `run_count` times and return the median duration."""
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        result = function()
        durations.append(result if isinstance(result, float) else time.perf_counter() - start_time)
    return Timing(statistics.median(durations), run_count, result if isinstance(result, np.ndarray) else None)


class TimingTable:
    """Timings by implementation name. Each speed-up is relative to the implementation named by its `baseline`."""

    def __init__(self) -> None:
        self._rows: dict[str, tuple[float, int, str | None, float | None]] = {}
        self.outputs: dict[str, Floats] = {}

    def add_timing(self, name: str, timing: Timing, baseline: str | None = None) -> None:
        speedup = self._rows[baseline][0] / timing.seconds if baseline else None
        self._rows[name] = timing.seconds, timing.run_count, baseline, speedup
        if timing.output is not None:
            self.outputs[name] = timing.output

    def measure_time(
        self, name: str, function: TimedFunction, run_count: int, baseline: str | None = None, scale: float = 1
    ) -> None:
        """Record under `name` the median duration of `run_count` calls to `function`, multiplied by `scale`.

        `scale` extrapolates the duration to all problems when `function` processes only a sample of them.
        """
        log_timing_start(name)
        timing = time_function(function, run_count)
        self.add_timing(name, timing._replace(seconds=timing.seconds * scale), baseline)

    @property
    def times(self) -> pl.DataFrame:
        rows = [(name, *row) for name, row in self._rows.items()]
        return pl.DataFrame(rows, ["contender", "seconds", "runs", "against", "speedup"], orient="row")


def compare_optima(
    log_likelihoods: Mapping[str, Floats], categories: pl.Series, best_log_likelihoods: Floats | None = None
) -> pl.DataFrame:
    """Return, by optimiser and category, the proportion of fits at the optimum and the maximum log-likelihood gap.

    `best_log_likelihoods` defaults to each fit's maximum over `log_likelihoods`.
    """
    if best_log_likelihoods is None:
        best_log_likelihoods = np.asarray(np.max(list(log_likelihoods.values()), axis=0))
    gaps = pl.concat(
        pl.DataFrame({"contender": name, categories.name: categories, "gap": best_log_likelihoods - values})
        for name, values in log_likelihoods.items()
    )
    return gaps.group_by("contender", categories.name, maintain_order=True).agg(
        reached=(pl.col("gap") <= OPTIMUM_TOLERANCE).mean(), worst_gap=pl.col("gap").max()
    )
