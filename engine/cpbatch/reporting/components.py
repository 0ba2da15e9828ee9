"""Experiment-independent components of the summary and the HTML report.

The terminal and the report render the same `Summary`, so their text is identical.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cpbatch.formatting import format_aligned_table, format_count, wrap_paragraph
from cpbatch.reporting.figure_spec import FigureSpec

MAX_REPORT_GROUPS = 12  # Applies to both the summary and the HTML report.
MAX_PROSE_GROUPS = 2  # The findings of more groups are shown as a table.

type Row = Mapping[str, Any]  # A row of a result table, by column name.


class Chart(NamedTuple):
    """A named, captioned figure whose specification is built on demand."""

    name: str
    caption: str  # The first sentence describes the figure and is used as its alt text.
    build_figure: Callable[[], FigureSpec]

    @property
    def file_name(self) -> str:
        """`name` as a safe file stem.

        Above 60 characters, the middle is elided, since names usually differ in their suffix.
        """
        name = re.sub(r"[^\w.]+", "-", self.name).strip("-.")
        return name if len(name) <= 60 else f"{name[:30]}-{name[-29:]}"

    @property
    def description(self) -> str:
        return re.split(r"(?<=\.) (?=[A-Z*])", self.caption)[0]


class PageTable(NamedTuple):
    caption: str
    rows: Sequence[Sequence[str]]  # The first row is the header.
    bold_cells: Collection[tuple[int, int]] = ()  # (row, column) indices.


class GroupSection(NamedTuple):
    """The charts and tables of one group of the cohort."""

    title: str
    charts: Sequence[Chart]
    tables: Sequence[PageTable] = ()


def format_with_interval(row: Row, name: str, decimals: int, format_type: str = "f") -> str:
    """Format `row[name]` as "value (low to high)", omitting whatever is null. `format_type` is "f" or "%"."""
    value, low, high = (row.get(name + suffix) for suffix in ("", "_low", "_high"))
    if value is None:
        return ""
    spec = f"z.{decimals}{format_type}"
    return f"{value:{spec}}" + ("" if low is None else f" ({low:{spec}} to {high:{spec}})")


def add_group_titles(charts: Iterable[Chart], title: str) -> list[Chart]:
    return [_add_title(chart, title) if title else chart for chart in charts]


def _add_title(chart: Chart, title: str) -> Chart:
    """Add `title` to the name and figure of `chart`, so that a saved file identifies its group."""
    return chart._replace(name=f"{chart.name} {title}", build_figure=lambda: chart.build_figure()._replace(title=title))


class TextBlock(NamedTuple):
    """A paragraph or captioned table of a summary."""

    text: str = ""  # The paragraph, or the table's caption.
    rows: Sequence[Sequence[str]] = ()  # Table rows, of which the first is the header.
    items: Sequence[str] = ()  # Indented list items.
    notes: Sequence[str] = ()  # Trailing paragraphs.
    show_in_html: bool = True  # False if the report has a figure or a fuller table instead.

    def __str__(self) -> str:
        table = [format_aligned_table(self.rows)] if self.rows else []
        trailing_lines = [*(f"  {item}" for item in self.items), *self.notes]
        return "\n".join(filter(None, [wrap_paragraph(self.text), *table, *map(wrap_paragraph, trailing_lines)]))


class GroupHeading(NamedTuple):
    group: str

    def __str__(self) -> str:
        return f"== {self.group} =="


class Summary(NamedTuple):
    """The text summary of a result. All fields except `details` should together fit one screen."""

    headline: str
    input_notes: Sequence[str]  # Notes on excluded input.
    findings: Sequence[TextBlock]  # Quotable sentences with intervals, comparisons first.
    warnings: Sequence[str] = ()  # Caveats on the findings.
    # Displayed with --verbose and in the report's "In numbers" section.
    details: Sequence[TextBlock | GroupHeading] = ()

    def to_text(self, verbose: bool) -> str:
        blocks = [TextBlock(self.headline), *self.findings, TextBlock(notes=[*self.warnings, *self.input_notes])]
        return "\n\n".join(filter(None, map(str, [*blocks, *self.details] if verbose else blocks)))


def chain_group_blocks(groups: Sequence[tuple[str, Iterable[TextBlock]]]) -> Iterator[TextBlock | GroupHeading]:
    """Yield the heading and blocks of each of the first `MAX_REPORT_GROUPS` groups.

    Pass the blocks as generators, so that the blocks of omitted groups are never computed.
    """
    for title, blocks in groups[:MAX_REPORT_GROUPS]:
        if title:
            yield GroupHeading(title)
        yield from blocks
    yield from map(TextBlock, describe_omitted_groups(len(groups), "The tables hold"))


def describe_omitted_groups(group_count: int, prefix: str) -> list[str]:
    """Return a sentence that starts with `prefix` and counts the groups beyond `MAX_REPORT_GROUPS`, if any."""
    omitted_count = group_count - MAX_REPORT_GROUPS
    return [f"{prefix} {format_count(omitted_count, 'more group')}."] if omitted_count > 0 else []


def is_above_chance(count: int, expected_count: float) -> bool:
    """Return whether `count` exceeds `expected_count` by more than two Poisson standard deviations."""
    return count > expected_count + 2 * math.sqrt(expected_count)
