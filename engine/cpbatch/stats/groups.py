"""Partitioning of a cohort into groups by key columns, and random seeds derived from listener and group keys."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.formatting import format_group_title, format_level
from cpbatch.numeric.arrays import Integers
from cpbatch.numeric.rng import derive_listener_seed


class Group(NamedTuple):
    keys: pl.DataFrame  # One row, or empty if there are no key columns.
    members: pl.DataFrame  # The group's rows of the partitioned table.

    @property
    def values(self) -> list[object]:
        return [key_column[0] for key_column in self.keys]

    @property
    def title(self) -> str:
        return format_group_title(self.keys.columns, self.values)

    def filter_rows[Frame: (pl.DataFrame, pl.LazyFrame)](self, table: Frame) -> Frame:
        """Return the rows of `table` that match this group's keys."""
        return table.filter(
            True, *(pl.col(key_column.name).eq_missing(pl.lit(key_column).first()) for key_column in self.keys)
        )

    def prepend_keys(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return `table` with this group's keys as its leading columns."""
        return pl.DataFrame([*(key_column.new_from_index(0, table.height) for key_column in self.keys), *table])


def partition_groups(table: pl.DataFrame, keys: Sequence[str], sort: bool = False) -> list[Group]:
    """Partition `table` by `keys`, in order of the keys if `sort`, and otherwise in order of first appearance."""
    if not keys:
        return [Group(pl.DataFrame(), table)] if table.height else []
    table = table.sort(keys, maintain_order=True) if sort else table
    return [Group(rows[:1].select(keys), rows) for rows in table.partition_by(list(keys))]


def derive_series_seeds(series: pl.DataFrame, seed: int) -> Integers:
    """Return a seed per row of `series`, determined only by `seed` and the row's non-null keys."""
    keys = ([label for label in row if label is not None] for row in _format_seed_keys(series).iter_rows())
    return np.array([derive_listener_seed(seed, key) for key in keys], np.int64)


def create_group_rng(group: Group, seed: int, purpose: str) -> np.random.Generator:
    """Create a generator determined only by `seed`, `purpose` and the keys of `group`."""
    return np.random.default_rng(abs(derive_listener_seed(seed, [purpose, *map(format_level, group.values)])))


def _format_seed_keys(series: pl.DataFrame) -> pl.DataFrame:
    """Convert the keys of `series` to strings for hashing, with the listener first.

    A --by column's dtype depends on all listeners' values, so 1 and 1.0, or TRUE and true, must give the same string.
    """
    listener_column, *group_columns = series.columns
    key_strings = pl.selectors.by_name(group_columns).cast(pl.String).str.strip_suffix(".0")
    normalised_keys = key_strings.str.replace("(?i)^true$", "true").str.replace("(?i)^false$", "false")
    return series.select(listener_column, normalised_keys)
