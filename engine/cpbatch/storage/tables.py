"""The base class for the result tables of every experiment."""

from dataclasses import dataclass, field

import polars as pl

from cpbatch.storage.run_metadata import RunMetadata


@dataclass(frozen=True, eq=False, repr=False)
class ResultTables:
    """The run metadata and the tables that all experiments have. Subclasses add one field per additional table."""

    record: RunMetadata
    listeners: pl.DataFrame
    # Both are empty unless the run had --compare or --covariate.
    comparisons: pl.DataFrame = field(default_factory=pl.DataFrame, kw_only=True)
    effects: pl.DataFrame = field(default_factory=pl.DataFrame, kw_only=True)
    compared_values: pl.DataFrame = field(default_factory=pl.DataFrame, kw_only=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.listeners['listener'].n_unique():,} listeners>"


def add_interval_columns(*names: str) -> tuple[str, ...]:
    """Return each of `names`, followed by its `_low` and `_high` interval column names."""
    return tuple(name + suffix for name in names for suffix in ("", "_low", "_high"))
