"""The container for simulated data, and helpers that the simulators share."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from cpbatch.errors import InputError
from cpbatch.numeric.arrays import Floats
from cpbatch.settings import MAX_POSITIONS, MAX_TRIALS, validate_integer
from cpbatch.storage.atomic import open_atomic
from cpbatch.storage.ownership import open_tracked_output, validate_output_paths

MAX_ROWS = 100_000_000
_WRITERS: dict[str, Callable[..., None]] = {".parquet": pl.DataFrame.write_parquet, ".csv": pl.DataFrame.write_csv}


@dataclass(frozen=True, eq=False)
class Simulation:
    """Simulated trials, and the true parameters that generated them.

    Attributes
    ----------
    trials : polars.DataFrame
        One row per trial, in a format that `run` accepts.
    truth : polars.DataFrame
        The true parameters, with one row per listener, or per listener and peak or boundary.
    """

    trials: pl.DataFrame
    truth: pl.DataFrame

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> tuple[Path, Path]:
        """Write `trials` and `truth` to two files.

        Parameters
        ----------
        path : str or os.PathLike
            NAME.parquet or NAME.csv, for `trials`. `truth` is written to NAME-truth in the same directory and format.
        overwrite : bool, default False
            Replace existing files.

        Returns
        -------
        tuple of pathlib.Path
            The paths of `trials` and `truth`.

        Raises
        ------
        InputError
            If `path` has another suffix, or a file exists and cannot be replaced.
        """
        path = Path(path)
        truth_path, write_table = path.parent / f"{path.stem}-truth{path.suffix}", get_table_writer(path)
        validate_output_paths([truth_path], overwrite)
        save_table(self.trials, path, overwrite)
        with open_tracked_output(truth_path, overwrite) as stream:
            write_table(self.truth, stream)
        return path, truth_path


def save_table(table: pl.DataFrame, path: Path, overwrite: bool) -> None:
    write_table = get_table_writer(path)
    with open_atomic(path, overwrite) as stream:
        write_table(table, stream)


def get_table_writer(path: Path) -> Callable[..., None]:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: give a name that ends in .parquet or .csv.")
    return _WRITERS[path.suffix.lower()]


def create_rng(seed: int) -> np.random.Generator:
    return np.random.default_rng(validate_integer("seed", seed, 0, 2**63 - 1))


def generate_listener_ids(listener_count: int) -> pl.Series:
    return pl.Series("listener", [f"sim{n:0{len(str(listener_count))}}" for n in range(1, listener_count + 1)])


def build_trial_table(listener_ids: pl.Series, positions: Floats, responses: pl.Series) -> pl.DataFrame:
    """Return one row for each of `responses`, which are ordered by listener, position and repetition."""
    trials_per_listener = len(responses) // len(listener_ids)
    listener_column = listener_ids.gather(np.arange(len(listener_ids), dtype=np.uint32).repeat(trials_per_listener))
    position_column = np.tile(positions.repeat(trials_per_listener // len(positions)), len(listener_ids))
    return pl.DataFrame([listener_column, pl.Series("position", position_column), responses])


def validate_design_size(listener_count: int, position_count: int, repetition_count: int) -> None:
    """Raise `InputError` if the position, repetition or total trial count is outside its limits."""
    validate_integer("positions", position_count, 2, MAX_POSITIONS)
    validate_integer("repetitions", repetition_count, 1, MAX_TRIALS // position_count)
    if listener_count * position_count * repetition_count > MAX_ROWS:
        raise InputError(f"That is past the limit of {MAX_ROWS:,} trials. Simulate fewer listeners at a time.")
