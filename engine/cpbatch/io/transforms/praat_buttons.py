"""Resolution of Praat's response buttons to the labels that they showed."""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from cpbatch.io.columns import find_column_by_name, is_empty, normalise_values
from cpbatch.io.source_table import RowCheck, SourceTable

# The index of each response's button among the labels, which are in the order of the experiment file.
_BUTTON_INDICES = {
    **dict.fromkeys(("left", "l", "first", "top"), 0),
    **dict.fromkeys(("middle", "centre", "center", "second"), 1),
    **dict.fromkeys(("right", "r", "last", "bottom"), -1),
    "third": 2,
    **{str(number): number - 1 for number in range(1, 10)},
}
_BUTTON_LABEL_NOTE = "The answer is the label on the button that was pressed, with the first label on the left."
_UNKNOWN_BUTTON_MESSAGE = (
    "does not say which button was pressed, and the buttons change sides. "
    "Rename the responses to 1, 2 and so on, in the order of the labels after the stimulus."
)


def resolve_praat_buttons(tables: Sequence[SourceTable]) -> list[SourceTable]:
    """Replace Praat button responses with their labels if the label order varies within or between `tables`.

    If the labels depend on the stimulus, Praat appends them to the stimulus name, as in `v1,v3|same|different`, and the
    response identifies only the button.
    """
    layouts = [_get_button_layouts(table) for table in tables]
    indices_by_label: dict[str, set[int]] = defaultdict(set)
    for labels in set().union(*layouts):
        for button_index, label in enumerate(labels):
            indices_by_label[label].add(button_index)
    has_swapped_labels = any(len(indices) > 1 for indices in indices_by_label.values())
    reading = tables[0].reading
    # With a fixed label order, buttons are valid responses, and --pattern or --stimuli may refer to the whole cell.
    if not has_swapped_labels and (reading.pattern or reading.stimuli):
        return list(tables)
    transform = _map_buttons_to_labels if has_swapped_labels else _strip_button_labels
    return [transform(table) if table_layouts else table for table, table_layouts in zip(tables, layouts, strict=True)]


def _get_button_layouts(table: SourceTable) -> set[tuple[str, ...]]:
    """Return the distinct tuples of button labels in the stimulus column of `table`."""
    if table.schema.get("stimulus") != pl.String or not find_column_by_name(table, "response"):
        return set()
    cells = table.get_distinct_values("stimulus")["stimulus"].drop_nulls()
    parts = cells.filter(cells.str.count_matches("|", literal=True) > 1).str.to_lowercase().str.split("|").to_list()
    layouts = {tuple(map(str.strip, labels)) for _, *labels in parts}
    # In v1|v3|v1, the bars separate sounds, not labels.
    sounds = {sound.strip() for sound, *_ in parts}
    return set() if any(label in sounds for labels in layouts for label in labels) else layouts


def _map_buttons_to_labels(table: SourceTable) -> SourceTable:
    column = find_column_by_name(table, "response") or "response"
    labels = pl.col("stimulus").str.split("|").list.slice(1)
    button_index = normalise_values(table, column).replace_strict(_BUTTON_INDICES, default=None, return_dtype=pl.Int64)
    label = labels.list.get(button_index, null_on_oob=True)
    has_labels = (labels.list.len() > 1).fill_null(False)
    # Praat writes ? for an empty table cell.
    is_answered = ~is_empty(table, column) & normalise_values(table, column).ne_missing("?")
    table.validate_rows([RowCheck(has_labels & is_answered & label.is_null(), column, _UNKNOWN_BUTTON_MESSAGE)])
    response = pl.when(has_labels).then(label).otherwise(pl.col(column).cast(pl.String))
    return _strip_button_labels(
        table.with_frame(table.frame.with_columns(response.alias(column)), notes=(_BUTTON_LABEL_NOTE,))
    )


def _strip_button_labels(table: SourceTable) -> SourceTable:
    return table.with_frame(table.frame.with_columns(pl.col("stimulus").str.replace(r"\|.*", "")))
