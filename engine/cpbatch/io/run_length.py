"""Run-length encoding of key columns. Comparing adjacent rows is much faster than hashing or sorting strings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

RUN_START, RUN_LENGTH = "\0start", "\0length"


def encode_key_runs(table: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Return one row per run of equal `keys`, with its first row index in `RUN_START` and length in `RUN_LENGTH`."""
    runs = table.select(pl.struct(keys).rle()).to_series().struct.unnest()
    run_lengths = runs["len"].to_numpy()
    run_starts = np.cumsum(run_lengths, dtype=run_lengths.dtype) - run_lengths
    return runs["value"].struct.unnest().hstack([pl.Series(RUN_START, run_starts), pl.Series(RUN_LENGTH, run_lengths)])


def find_first_row(table: pl.DataFrame, condition: pl.Expr) -> dict[str, Any] | None:
    """Return the first row of `table` that satisfies `condition`, or None, for use in error messages."""
    return next(table.filter(condition).head(1).iter_rows(named=True), None)
