"""The source table, with the origin of each row for error messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import polars as pl

from cpbatch.errors import InputError, Message
from cpbatch.io.options import Reading

# Every frame has these columns: the index into `SourceTable.origins`, and the line or row number in that origin.
ORIGIN, ROW = "\0origin", "\0row"
COUNT = "\0count"


class Origin(NamedTuple):
    name: str
    path: Path | None = None
    sheet: str | None = None  # Set only for a workbook with several data sheets.
    row_unit: str = "row"


@dataclass(frozen=True)
class RowCheck:
    """A mask of invalid rows, the column to report, and a message with the cause and a hint."""

    is_invalid: pl.Expr
    column: str
    message: Message


@dataclass(frozen=True)
class SourceTable:
    """The rows of one input, or of several small inputs with the same columns."""

    origins: tuple[Origin, ...]
    frame: pl.LazyFrame
    reading: Reading
    has_semicolon_separator: bool = False  # Semicolon-separated files default to a decimal comma.
    # The number of rows removed from `frame`, by reason.
    excluded_counts: Mapping[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # For logs with several rows per trial: a mask with one row for each trial that has no answer.
    is_missed_trial: pl.Expr | None = None
    # Per-column caches; see `find_role_column`, `parse_number` and `get_normalised_values` in `columns`.
    roles: dict[str, str | None] = field(default_factory=dict)
    decimal_marks: dict[str, str] = field(default_factory=dict)
    normalised_values: dict[str, pl.DataFrame] = field(default_factory=dict)
    _distinct_values: dict[str, pl.DataFrame] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.origins[0].name

    @cached_property
    def schema(self) -> dict[str, pl.DataType]:
        return {name: dtype for name, dtype in self.frame.collect_schema().items() if name not in (ORIGIN, ROW)}

    @cached_property
    def scalar_columns(self) -> list[str]:
        """The names of the columns whose cells can be parsed as numbers or text."""
        return [name for name, dtype in self.schema.items() if is_scalar_dtype(dtype)]

    @property
    def origin_name(self) -> pl.Expr:
        """The name of each row's origin. The expression reads the `ORIGIN` column only if there are several origins."""
        names = pl.Series([origin.name for origin in self.origins])
        return pl.lit(names).gather(pl.col(ORIGIN)) if len(names) > 1 else pl.lit(self.name)

    def with_frame(
        self, frame: pl.LazyFrame, excluded_counts: Mapping[str, int] = {}, notes: tuple[str, ...] = ()
    ) -> Self:
        """Return a copy with `frame`, with `excluded_counts` and `notes` added and the value caches cleared."""
        return replace(
            self,
            frame=frame,
            excluded_counts={**self.excluded_counts, **excluded_counts},
            notes=self.notes + notes,
            decimal_marks={},
            normalised_values={},
            _distinct_values={},
        )

    def collect_query(self, query: pl.LazyFrame) -> pl.DataFrame:
        """Execute `query`. Raise InputError for Parquet corruption, which is detected only during execution."""
        try:
            return query.collect(engine="streaming")
        except (pl.exceptions.ComputeError, pl.exceptions.PanicException, OSError) as error:
            raise create_corrupt_file_error(self.name, error) from None

    def get_distinct_values(self, column: str) -> pl.DataFrame:
        """Return the distinct values of `column`, with their frequencies in `COUNT`."""
        if column not in self._distinct_values:
            self._distinct_values[column] = self.collect_query(self.frame.group_by(column).len(name=COUNT))
        return self._distinct_values[column]

    def count_rows(self, row_mask: pl.Expr | bool = True) -> int:
        return int(self.collect_query(self.frame.filter(row_mask).select(pl.len())).item())

    def validate_rows(self, row_checks: list[RowCheck]) -> None:
        """Raise InputError for the first row that fails any of `row_checks`."""
        is_invalid = pl.any_horizontal(False, *(row_check.is_invalid for row_check in row_checks))
        if not self.count_rows(is_invalid):
            return
        row = self.collect_query(self.frame.filter(is_invalid).head(1))
        row_check = next(row_check for row_check in row_checks if row.filter(row_check.is_invalid).height)
        origin, value = self.origins[row[ORIGIN][0]], row[row_check.column][0]
        raise InputError(
            t"{origin.name}, {origin.row_unit} {row[ROW][0]}, column '{row_check.column}': "
            t"{'an empty cell' if value in (None, '') else repr(value)[:200]} {row_check.message}"
        )


def is_scalar_dtype(dtype: pl.DataType) -> bool:
    return not (dtype.is_nested() or dtype.is_object() or dtype in (pl.Binary, pl.Duration))


def add_origin_columns(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Return `frame` with the `ROW` and `ORIGIN` columns of a table that has one origin."""
    return frame.with_row_index(ROW, 1).with_columns(pl.lit(0, pl.UInt32).alias(ORIGIN))


def create_corrupt_file_error(name: str, error: BaseException) -> InputError:
    cause = str(error).partition("\n")[0][:200]
    return InputError(f"{name} can't be read: it is truncated or damaged ({cause}). Save or copy it again.")
