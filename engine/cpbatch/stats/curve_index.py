"""Block-wise access to a series' rows in the `curves` table, which may not fit in memory."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from cpbatch.numeric.arrays import Integers

LISTENER_ROW_INDEX, CURVE_OFFSET = "\0row", "\0start"  # A series' row in `listeners`, and its first row in `curves`.
_BLOCK_ROWS = 1_000_000


def add_curve_offsets(listeners: pl.DataFrame) -> pl.DataFrame:
    """Add `LISTENER_ROW_INDEX` and `CURVE_OFFSET`. Series are contiguous in `curves`, in the order of `listeners`."""
    return listeners.with_row_index(LISTENER_ROW_INDEX).with_columns(
        (pl.col("positions").cum_sum() - pl.col("positions")).alias(CURVE_OFFSET)
    )


def iter_curve_blocks(curves: pl.LazyFrame, members: pl.DataFrame) -> Iterator[tuple[Integers, pl.DataFrame, Integers]]:
    """Yield, per block, indices into `members`, a slice of `curves`, and those members' offsets in the slice."""
    offsets, sizes = members[CURVE_OFFSET].to_numpy(), members["positions"].to_numpy()
    for block_index in np.unique(offsets // _BLOCK_ROWS):
        member_indices = np.flatnonzero(offsets // _BLOCK_ROWS == block_index)
        start_row, end_row = int(offsets[member_indices].min()), int((offsets + sizes)[member_indices].max())
        yield (
            member_indices,
            curves.slice(start_row, end_row - start_row).collect(),
            offsets[member_indices] - start_row,
        )
