"""The experiment-independent pipeline from inputs to tables with one row per trial and a listener column."""

from collections.abc import Iterable
from dataclasses import replace

from cpbatch.io.files import Inputs, InputSources, open_sources
from cpbatch.io.options import Reading
from cpbatch.io.roles import normalise_name
from cpbatch.io.source_table import SourceTable
from cpbatch.io.transforms.jspsych_screens import merge_jspsych_screens
from cpbatch.io.transforms.listener_identity import add_section_column
from cpbatch.io.transforms.path_columns import assign_listeners
from cpbatch.io.transforms.praat_buttons import resolve_praat_buttons
from cpbatch.io.transforms.row_filters import drop_duplicate_files, drop_footers, exclude_rows, find_repeated_headers
from cpbatch.io.transforms.wide_tables import (
    find_question_candidates,
    get_referenced_columns,
    prune_columns,
    unpivot_listeners,
)


def read_trials(inputs: Inputs, reading: Reading, analysis_columns: Iterable[str | None] = ()) -> InputSources:
    """Open `inputs` and transform them to one row per trial. `analysis_columns` are never pruned."""
    sources, required_columns = open_sources(inputs, reading), get_referenced_columns(reading, analysis_columns)
    is_only_input = sum(len(table.origins) for table in sources.tables) == 1
    tables = assign_listeners([_normalise_table(table, required_columns, is_only_input) for table in sources.tables])
    tables = drop_duplicate_files(tables, sources.digests, sources.skipped)
    return replace(sources, tables=[merge_jspsych_screens(table) for table in resolve_praat_buttons(tables)])


def _normalise_table(table: SourceTable, required_columns: frozenset[str], is_only_input: bool) -> SourceTable:
    """Apply `prune_columns` to `table`, drop repeated headers and footers, and unpivot it if it is in wide format."""
    table = prune_columns(table, required_columns.union(map(normalise_name, find_question_candidates(table))))
    header_mask = find_repeated_headers(table)
    table = add_section_column(table, header_mask, is_only_input)
    if header_mask is not None:
        table = exclude_rows(table, header_mask, "repeated header")
    return unpivot_listeners(drop_footers(table), required_columns)
