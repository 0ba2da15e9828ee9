"""The proportion of a listener's test trials that have no answer."""

import re
from collections.abc import Sequence

import polars as pl

from cpbatch.io.columns import is_empty
from cpbatch.io.roles import normalise_name
from cpbatch.io.source_table import SourceTable

MISSING_RATE = "missing_rate"
MISSED_TRIALS, ANSWERED_TRIALS = "\0missed trials", "\0answered trials"
# Columns that may say that a trial asks for no answer. Others, such as `correct`, may record that it was missed.
_TRIAL_KIND_PATTERN = re.compile(
    "(spreadsheet)?(phase|category|task|display|(block|trial)?(type|kind)|block|practi[cs]e)"
)


def find_unasked_rows(table: SourceTable, columns: Sequence[str], has_answer: pl.Expr) -> pl.Expr:
    """Return a mask of the rows of a kind, such as the phase "exposure", that no listener in `table` answered."""
    masks = []
    for column in columns:
        if _TRIAL_KIND_PATTERN.fullmatch(normalise_name(column)):
            kinds = table.collect_query(table.frame.group_by(column).agg(has_answer.any().alias("\0answered")))
            if len(unasked_kinds := kinds.filter(~pl.col("\0answered"), ~is_empty(table, column))[column]):
                masks.append(pl.col(column).is_in(unasked_kinds.implode()).fill_null(False))
    return pl.any_horizontal(False, *masks)


def compute_missing_rates(trial_counts: pl.DataFrame) -> pl.Series:
    """Return the missing rate of each row of `trial_counts`; null without trials, or if a count is unknown (NaN)."""
    rate = pl.col(MISSED_TRIALS) / (pl.col(MISSED_TRIALS) + pl.col(ANSWERED_TRIALS))
    return trial_counts.select(rate.fill_nan(None).alias(MISSING_RATE)).to_series()
