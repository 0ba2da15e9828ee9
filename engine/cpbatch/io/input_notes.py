"""Non-fatal notes about the input."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import polars as pl

from cpbatch.errors import quote_argument
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import count_values, is_empty, is_in, normalise_values
from cpbatch.io.hints import create_repeated_option, sanitise_column_name
from cpbatch.io.roles import normalise_name
from cpbatch.io.source_table import SourceTable

_PRACTICE_PATTERN = "practi[cs]e|training|warm.?up|familiari[sz]"
_GROUPING_NAME_PATTERN = re.compile(
    "continuum|contrast|session|group|cond(ition)?|l1|lang(uage)?|time|day|phase|talker|speaker|(participant|subject|prolific|worker).*id"
)


def generate_practice_notes(table: SourceTable, columns: Sequence[str], is_answered: pl.Expr) -> Iterator[str]:
    """Yield a note for the first of `columns` that appears to mark practice trials."""
    for column in sorted(columns, key=lambda column: not re.search(_PRACTICE_PATTERN, column.lower())):
        # OpenSesame's count_* columns count the runs of an item, and stay filled after the practice block.
        if column.startswith("count_") or not (practice_rows := _find_practice_rows(table, column, is_answered)):
            continue
        is_practice, conditions = practice_rows
        row_count, used_count = table.count_rows(is_practice), table.count_rows(is_practice & is_answered)
        if not row_count or used_count == table.count_rows(is_answered):
            continue
        message_prefix = f"Column '{column}' looks as if it marks practice trials"
        if used_count:
            where = create_repeated_option("where", [sanitise_column_name(column) + suffix for suffix in conditions])
            yield f"{message_prefix}, and {used_count:,} are used. To leave them out, add {where.format_for_command()}."
        else:
            yield f"{message_prefix}; none of those {row_count:,} rows has an answer, so none is used."
        return


def _find_practice_rows(table: SourceTable, column: str, is_answered: pl.Expr) -> tuple[pl.Expr, list[str]] | None:
    """Return a mask of the practice rows that `column` marks and the --where conditions that exclude them, or None."""
    if re.search(_PRACTICE_PATTERN, column.lower()):
        flags = list(count_values(table, column))
        practice_values = [flag for flag in flags if flag not in ("false", "no", "n")]
        has_blanks = table.count_rows(is_answered & is_empty(table, column))
        # If the column has empty cells, 0 is the index of the first practice trial.
        if not has_blanks:
            practice_values = [flag for flag in practice_values if flag != "0"]
        non_practice_values = [flag for flag in flags if flag not in practice_values]
        if not non_practice_values:
            return is_in(table, column, practice_values), ["="]
        if len(non_practice_values) == 1 and not has_blanks:
            return is_in(table, column, practice_values), [f"={non_practice_values[0]}"]
    elif table.schema[column] in (pl.String, pl.Categorical, pl.Enum):
        cells = table.get_distinct_values(column).select(normalise_values(table, column)).to_series()
        practice_values = sorted(
            set(cells.filter(cells.str.contains(_PRACTICE_PATTERN) & (cells.str.len_chars() < 40)))
        )
    else:
        return None
    # Use != because the shorter !~ triggers history expansion in an interactive shell.
    conditions = [f"!={practice_value}" for practice_value in practice_values]
    return (is_in(table, column, practice_values), conditions) if conditions else None


def generate_pooling_notes(varying_columns: Sequence[str]) -> Iterator[str]:
    for column in varying_columns:
        if _GROUPING_NAME_PATTERN.fullmatch(normalise_name(column)):
            yield (
                f"Column '{column}' varies within listeners and is pooled; see --by "
                f"{quote_argument(sanitise_column_name(column))}."
            )


def generate_listener_notes(listener_ids: Sequence[str], multi_file_listeners: Sequence[str]) -> Iterator[str]:
    """Yield notes on listeners with several files, the ID 'NA', and IDs that differ only in case or leading zeros."""
    if multi_file_listeners:
        yield (
            f"Rows from several files are joined for {len(multi_file_listeners):,} of the listeners: "
            f"{format_truncated_list(multi_file_listeners, 5)}."
        )
    if "NA" in listener_ids:
        yield """'NA' is taken to be a listener. If it means unknown, add --where "listener!=NA"."""
    variants_by_id = defaultdict(list)
    for listener_id in listener_ids:
        variants_by_id[listener_id.casefold().lstrip("0")].append(listener_id)
    for variants in [variants for variants in variants_by_id.values() if len(variants) > 1][:3]:
        yield f"{format_truncated_list(variants)} are taken to be different listeners."
