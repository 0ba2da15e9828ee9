"""Validation and description of the input, without fitting."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.execution.allocation import resolve_jobs
from cpbatch.execution.study import plan_chunks, read_chunks, read_study
from cpbatch.experiments.registry import EXPERIMENTS
from cpbatch.fork_guard import add_fork_guard
from cpbatch.formatting import format_aligned_table, format_count, format_truncated_list, wrap_paragraph
from cpbatch.io.files import CLEAN_METADATA_KEY, Inputs, is_saved_by_check
from cpbatch.io.missing_rates import MISSING_RATE
from cpbatch.io.options import Reading
from cpbatch.settings import Settings
from cpbatch.storage.atomic import open_atomic
from cpbatch.storage.run_metadata import RunMetadata


@dataclass(frozen=True, eq=False)
class Check:
    """The clean table and the description of the input that `check` returns.

    Attributes
    ----------
    record : RunMetadata
        The experiment, the inputs, and the row counts by reason for exclusion.
    table : polars.DataFrame
        The clean table. It gives the same results as the raw files.
    meanings : tuple of str
        The role assigned to each input column and value.
    description : tuple of str
        The description of the clean table's contents.
    paths : tuple of pathlib.Path
        The input files.
    """

    record: RunMetadata
    table: pl.DataFrame = field(repr=False)
    meanings: tuple[str, ...]
    description: tuple[str, ...]
    paths: tuple[Path, ...] = field(repr=False)

    def summary(self) -> str:
        """Return the text that `cpbatch check` prints."""
        metadata, listener_ids = self.record, self.table["listener"].unique(maintain_order=True).head(9).to_list()
        heading = f"{metadata.experiment.capitalize()} data from {format_count(len(metadata.inputs), 'input')}."
        blocks = [
            [
                heading,
                f"{format_count(metadata.listeners, 'listener')}: {format_truncated_list(listener_ids, 8)}",
                *map(wrap_paragraph, self.description),
            ],
            ["Read as", *(f"  {meaning}" for meaning in self.meanings)],
            ["Rows", format_aligned_table([[reason, f"{count:,}"] for reason, count in metadata.rows.items()])],
            list(map(wrap_paragraph, metadata.format_notes())),
        ]
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the clean table as Parquet.

        Parameters
        ----------
        path : path
            A file name that ends in .parquet.
        overwrite : bool, default False
            Whether to replace an existing file. One that `check` saved is always replaced, and an input never.

        Raises
        ------
        InputError
            If `path` is invalid, or may not be replaced.
        """
        path = Path(path)
        if path.suffix.lower() != ".parquet":
            raise InputError(f"{path}: give a name that ends in .parquet.")
        if path.exists() and any(path.samefile(file) for file in self.paths):
            raise InputError(t"{path} is an input. Choose another name with {Option('path', flag='-o')}.")
        with open_atomic(path, overwrite or is_saved_by_check(path)) as stream:
            self.table.write_parquet(stream, metadata={CLEAN_METADATA_KEY: self.record.experiment})


@add_fork_guard
def check(inputs: Inputs, reading: Reading | None = None, *, by: Sequence[str] = ()) -> Check:
    """Read and validate `inputs` as `run` does, without fitting.

    Parameters
    ----------
    inputs : path, table or sequence of them
        Files, directories, globs, or Polars, pandas or Arrow tables.
    reading : Reading, optional
        The options for reading `inputs`.
    by : str or sequence of str, optional
        Columns whose levels are analysed separately.

    Returns
    -------
    Check
        The clean table, and how the input was read.

    Raises
    ------
    InputError
        If the input or an option is invalid.

    Examples
    --------
    >>> trials = pl.DataFrame({"listener": "a", "position": [1, 1, 2], "response": ["same", "different", "same"]})
    >>> cpbatch.check(trials).table.select("position", "different", "same").rows()
    [(1.0, 1, 1), (2.0, 0, 1)]
    """
    study = read_study(inputs, Settings(by=by), reading, EXPERIMENTS)
    chunks = plan_chunks(study.dataset, [range(study.record.listeners)], study.record.listeners)
    table = pl.concat(
        clean_table for _, clean_table in read_chunks(study.dataset, study.experiment, chunks, resolve_jobs(None))
    ).drop(MISSING_RATE)
    description = tuple(study.experiment.describe_input(table, study.record.settings))
    table = table.drop(name for name in study.experiment.optional_columns if table[name].is_null().all())
    return Check(study.record, table, study.dataset.interpretations, description, tuple(study.input_paths))
