"""Simulated designs that differ from the example, so that speed is measured on more than one design."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from cpbatch.benchmark.timing import OPTIMUM_TOLERANCE
from cpbatch.execution.allocation import resolve_jobs
from cpbatch.experiments.base import BenchmarkContext
from cpbatch.experiments.discrimination.fitting.estimates import evaluate_curves
from cpbatch.experiments.discrimination.model import FIRST_PEAK
from cpbatch.experiments.discrimination.simulation import (
    PAPER_LISTENER_TYPES,
    PAPER_POSITIONS,
    DiscriminationParameters,
    build_listener_type,
    sample_listeners,
)
from cpbatch.experiments.registry import EXPERIMENTS
from cpbatch.power.cohorts import RandomStreams
from cpbatch.settings import Settings
from cpbatch.storage.simulation import generate_listener_ids

_FIVE_PEAKS = build_listener_type(0.1, [(location, 4, 0.8) for location in (10, 30, 50, 70, 90)])


def create_context(experiment_name: str, path: Path, settings: Settings) -> BenchmarkContext:
    """Return the context of a benchmark on all cores."""
    return BenchmarkContext(EXPERIMENTS[experiment_name], path, resolve_jobs(None), settings)


def count_better_and_worse(gains: np.ndarray) -> tuple[int, int]:
    """Return the counts of log-likelihood `gains` above `OPTIMUM_TOLERANCE` and below `-OPTIMUM_TOLERANCE`."""
    return int(np.sum(gains > OPTIMUM_TOLERANCE)), int(np.sum(gains < -OPTIMUM_TOLERANCE))


@dataclass(frozen=True)
class BenchmarkDesign:
    listeners: int = 62
    positions: int = PAPER_POSITIONS
    repetitions: int = 2
    # "uneven" draws one set of random positions for all listeners; "own" draws a set per listener.
    spacing: Literal["even", "uneven", "own"] = "even"
    peaks: Literal[3, 5] = 3
    suffix: Literal["parquet", "csv"] = "parquet"

    @property
    def settings(self) -> Settings:
        return Settings(max_peaks=self.peaks)

    def simulate_trials(self, seed: int = 1) -> pl.DataFrame:
        """Return one row per trial. Listeners cycle through 1, 2 and 0 peaks, or all have 5 if `peaks` is 5."""
        rng = np.random.default_rng(seed)
        listener_types = (*PAPER_LISTENER_TYPES[1:], PAPER_LISTENER_TYPES[0]) if self.peaks == 3 else (_FIVE_PEAKS,)
        true_parameters = sample_listeners(
            listener_types, self.listeners, RandomStreams(rng, rng), DiscriminationParameters()
        )
        peak_counts = np.isfinite(true_parameters[:, FIRST_PEAK::3]).sum(axis=1)
        x = np.linspace(1.0, PAPER_POSITIONS, self.positions)[None]
        if self.spacing != "even":
            x = rng.uniform(1, PAPER_POSITIONS, (self.listeners if self.spacing == "own" else 1, self.positions))
        x = np.broadcast_to(x, (self.listeners, self.positions))
        probabilities = np.vstack(
            [evaluate_curves(x[n], true_parameters[n, None], peak_counts[n, None]) for n in range(self.listeners)]
        )
        is_different = rng.random(probabilities.size * self.repetitions) < np.repeat(probabilities, self.repetitions)
        listener_indices = np.repeat(np.arange(self.listeners, dtype=np.uint32), self.positions * self.repetitions)
        return pl.DataFrame(
            {
                "listener": generate_listener_ids(self.listeners).gather(listener_indices),
                "position": np.repeat(x, self.repetitions),
                "response": pl.Series(["same", "different"]).gather(is_different.astype(np.uint32)),
            }
        ).with_columns(simulated=True)

    def save_trials(self, directory: Path) -> Path:
        path = directory / f"trials.{self.suffix}"
        getattr(self.simulate_trials(), f"write_{self.suffix}")(path)
        return path


DESIGNS = {
    "62 listeners": BenchmarkDesign(),
    "62 listeners, as text": BenchmarkDesign(suffix="csv"),
    "1 listener": BenchmarkDesign(listeners=1),
    "10,000 listeners": BenchmarkDesign(listeners=10_000),
    "7 positions of 40 trials": BenchmarkDesign(positions=7, repetitions=40),
    "2,000 positions": BenchmarkDesign(positions=2000),
    "uneven spacing": BenchmarkDesign(spacing="uneven"),
    "260 own positions of 1 trial": BenchmarkDesign(positions=260, repetitions=1, spacing="own"),
    "200 trials a position": BenchmarkDesign(repetitions=200),
    "5 peaks": BenchmarkDesign(peaks=5),
}
