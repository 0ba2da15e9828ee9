"""The report's listener table. Each experiment declares its columns, flags and details."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from cpbatch.formatting import format_group_title, format_level
from cpbatch.reporting.components import Chart, PageTable, Row
from cpbatch.reporting.selection import ListenerSelection
from cpbatch.stats.curve_index import LISTENER_ROW_INDEX

_EXCLUSION_FLAG = "excluded for"


class ListenerColumn(NamedTuple):
    """A column whose callbacks take a row of `ListenerSelection.listeners`."""

    header: str
    format_cell: Callable[[Row], str]
    get_sort_key: Callable[[Row], float | None] = lambda row: None  # None sorts by the cell's text.


def build_label_column(name: str, header: str | None = None) -> ListenerColumn:
    return ListenerColumn(header or name, lambda row: format_level(row[name]))


def build_number_column(header: str, name: str, decimals: int) -> ListenerColumn:
    return ListenerColumn(
        header, lambda row: "" if row[name] is None else f"{row[name]:z,.{decimals}f}", lambda row: row[name]
    )


def format_listener_title(row: Row, keys: Sequence[str]) -> str:
    """Return the listener ID of `row`, followed by its values of `keys`, as in "sim01, group native"."""
    return ", ".join(filter(None, [row["listener"], format_group_title(keys, [row[key] for key in keys])]))


def list_status_flags(row: Row) -> list[str]:
    return [] if row["status"] == "ok" else [row["status"]]


class ListenerEntry(NamedTuple):
    cells: list[tuple[str, str, float | None]]  # The header, text and sort key of each column.
    flags: list[str]
    chart: Chart | None
    table: PageTable | None


@dataclass(frozen=True)
class ListenerTable:
    selection: ListenerSelection
    columns: Sequence[ListenerColumn]
    charts: Mapping[int, Chart]  # Keyed by `LISTENER_ROW_INDEX`.
    help_text: str  # Explains the columns.
    flag_descriptions: Sequence[tuple[str, str]] = ()  # Pairs of a flag substring and its explanation.
    list_flags: Callable[[Row], Iterable[str]] = list_status_flags
    build_detail_table: Callable[[Row], PageTable | None] = lambda row: None
    is_expanded: bool = True  # Whether the details are initially visible.

    def with_exclusion_notes(self, conditions: Sequence[str]) -> Self:
        """Return a copy that also flags each row whose `excluded` is one of the --exclude `conditions`."""

        def list_flags(row: Row) -> list[str]:
            notes = [f"{_EXCLUSION_FLAG} {row['excluded']}"] if row.get("excluded") in conditions else []
            return [*notes, *self.list_flags(row)]

        description = _EXCLUSION_FLAG, "The listener meets this --exclude condition, and is in no group result."
        return replace(self, list_flags=list_flags, flag_descriptions=[description, *self.flag_descriptions])

    @cached_property
    def entries(self) -> list[ListenerEntry]:
        return [
            ListenerEntry(
                [(column.header, column.format_cell(row), column.get_sort_key(row)) for column in self.columns],
                list(self.list_flags(row)),
                self.charts.get(row[LISTENER_ROW_INDEX]),
                self.build_detail_table(row),
            )
            for row in self.selection.listeners[self.selection.listed_rows].iter_rows(named=True)
        ]

    @property
    def used_flag_descriptions(self) -> list[tuple[str, str]]:
        flags = {flag for entry in self.entries for flag in entry.flags}
        return [(text, meaning) for text, meaning in self.flag_descriptions if any(text in flag for flag in flags)]

    @property
    def exported_charts(self) -> list[Chart]:
        return [chart for row_index, chart in self.charts.items() if row_index in self.selection.exported_rows]
