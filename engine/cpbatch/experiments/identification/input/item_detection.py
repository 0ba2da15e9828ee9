"""Detection of a column of items, such as words or talkers, that differ between the compared levels."""

import re
from dataclasses import replace

import polars as pl

from cpbatch.errors import quote_argument
from cpbatch.experiments.identification.input.parsing import group_label_columns
from cpbatch.io.dataset import Dataset
from cpbatch.io.hints import sanitise_column_name
from cpbatch.io.roles import normalise_name
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import get_stratifying_columns
from cpbatch.stats.groups import partition_groups

_ITEM_NAME_PATTERN = re.compile(
    "(spreadsheet)?(target|test|stim|stimulus)?(word|item|talker|speaker|voice|(min|minimal|word)pair)s?"
    "(id|name|nr|no|num|number|code)?"
)


def detect_item_column(settings: Settings, dataset: Dataset) -> tuple[str | None, Dataset]:
    """Return the first column of items that differ between the levels of a --compare column, or None.

    Also return `dataset`, with a note on the choice.
    """
    if not settings.compare:
        return None, dataset
    used_names = {normalise_name(name) for name in (*settings.by, *settings.compare, *settings.covariate)}
    first_columns, *other_columns = (columns for _, columns in dataset.iter_unassigned_columns())
    for column in first_columns:
        name = normalise_name(column)
        is_in_all_tables = all(name in map(normalise_name, columns) for columns in other_columns)
        if name in used_names or not _ITEM_NAME_PATTERN.fullmatch(name) or not is_in_all_tables:
            continue
        if not dataset.has_values(column):
            continue
        totals = dataset.convert_column(column).compute_totals(*settings.compare, column, "position")
        totals = totals.drop_nulls([*settings.compare, column])
        for factor in settings.compare:
            strata = partition_groups(totals, get_stratifying_columns(settings))
            if any(_has_different_items(stratum.members, factor, column) for stratum in strata):
                note = (
                    f"The levels of '{factor}' heard different values of '{column}', so those are a source of error, "
                    f"as with --item {quote_argument(sanitise_column_name(column))}. An empty --item= pools them."
                )
                return column, replace(dataset, notes=(*dataset.notes, note))
    return None, dataset


def _has_different_items(totals: pl.DataFrame, factor: str, column: str) -> bool:
    """Return whether the levels of `factor` have different sets of two or more items in `column`.

    A column that the position determines within a level, or that determines the response, holds no items.
    """
    item_sets = [frozenset(items) for items in totals.group_by(factor).agg(pl.col(column).unique())[column]]
    if len(set(item_sets)) < 2 or min(map(len, item_sets)) < 2:
        return False
    items_per_position = totals.group_by(factor, "position").agg(pl.col(column).n_unique())[column]
    label_count = pl.sum_horizontal(
        pl.sum_horizontal(columns).sum() > 0 for columns in group_label_columns(totals.columns).values()
    )
    labels_per_item = totals.group_by(factor, column).agg(label_count.alias("\0labels"))["\0labels"]
    return (items_per_position > 1).any() and (labels_per_item > 1).any()
