"""Text formatting for summaries, reports and error messages."""

import math
import textwrap
from collections.abc import Sequence

import polars as pl
from rich.cells import cell_len


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def wrap_paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def format_aligned_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as an indented text table, with the first column left-aligned and the others right-aligned."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *cells in rows:
        padded_cells = (" " * (width - cell_len(cell)) + cell for cell, width in zip(cells, widths[1:], strict=True))
        lines.append("   ".join(["  " + label + " " * (widths[0] - cell_len(label)), *padded_cells]).rstrip())
    return "\n".join(lines)


def format_p_value(p: float | None) -> str:
    """Format `p` with two significant digits, as in the paper. None becomes an empty table cell."""
    return "" if p is None else "<1e-300" if p == 0 else f"{p:#.2g}"


def format_p_clause(p: float) -> str:
    """Return "p < 0.001" or "p = ..." for use in a sentence."""
    return "p < 0.001" if p < 0.001 else f"p = {format_p_value(p)}"


def compute_decimal_places(first: float, last: float) -> int:
    """Return the number of decimal places that resolves about 1/300 of the range from `first` to `last`."""
    return max(0, 2 - math.floor(math.log10((last - first) / 2))) if last > first else 1


def format_truncated_list(values: Sequence[object], limit: int = 12, *, quoted: bool = True) -> str:
    """Join the first `limit` of `values` with commas, and append "..." if there are more."""
    formatted_values = [f"'{str(value)[:60]}'" if quoted else str(value) for value in values[:limit]]
    return ", ".join([*formatted_values, "..."] if len(values) > limit else formatted_values)


def join_with_and(words: Sequence[str]) -> str:
    """Join `words` in the form "a, b and c"."""
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def is_simulated_cohort(listeners: pl.DataFrame) -> bool:
    return "simulated" in listeners.columns and listeners["simulated"].cast(pl.String).eq_missing("true").all()


def format_cohort_size(listeners: pl.DataFrame) -> str:
    """Return the listener count as text, such as "62 listeners" or "62 simulated listeners"."""
    return format_count(
        listeners["listener"].n_unique(), "simulated listener" if is_simulated_cohort(listeners) else "listener"
    )


def format_level(value: object) -> str:
    """Format a value of a --by column. None becomes "unknown", and a float loses a trailing ".0"."""
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "unknown" if value is None else str(value)


def format_group_title(names: Sequence[str], values: Sequence[object]) -> str:
    return ", ".join(f"{name} {format_level(value)}" for name, value in zip(names, values, strict=True))
