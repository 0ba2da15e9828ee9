"""Detection of discrimination data, and of the task and chance rate when --task and --chance are absent."""

from dataclasses import replace
from typing import cast

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.base import MatchLevel
from cpbatch.experiments.discrimination.input.pairs import StimulusPairs
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import count_values
from cpbatch.io.roles import infer_roles, normalise_name
from cpbatch.io.source_table import SourceTable
from cpbatch.settings import CHANCE_RATES, Settings, Task

_POSITION_ROLES = {"position", "distance", "stimulus", "stimulus1", "stimulus2"}
_RESPONSE_ROLES = {"response", "correct", "different", "same"}


def detect_discrimination(table: SourceTable) -> MatchLevel:
    """Return the `MatchLevel` between the column roles of `table` and those of discrimination data."""
    roles = infer_roles(table.schema, table.reading.columns)
    if roles & _POSITION_ROLES and (table.reading.different or roles & {"different", "same"}):
        return MatchLevel.CERTAIN
    if roles & _POSITION_ROLES and roles & _RESPONSE_ROLES:
        return MatchLevel.POSSIBLE
    return MatchLevel.PARTIAL if roles & (_POSITION_ROLES | _RESPONSE_ROLES) else MatchLevel.NONE


# The column of the clean table that records the forced-choice task, since that table has no stimuli.
FORCED_CHOICE = "forced_choice"
_UNCLEAR = "unclear"
# These designs have a chance rate, but no decision rule of a supported task.
_OTHER_CHANCE_RATES = {"second or third of four": 1 / 2, "any of four": 1 / 4}


def detect_forced_choice_task(
    table: SourceTable, pairs: StimulusPairs, has_response: pl.Expr, response_column: str | None
) -> str:
    """Return the task for trials of three or four stimuli. `response_column` is None if there are only scores."""
    odd_intervals = set(
        table.collect_query(
            table.frame.filter(has_response).select(pairs.odd_interval.drop_nulls().unique())
        ).to_series()
    )
    choice_count = len(count_values(table, response_column, has_response)) if response_column else len(odd_intervals)
    if len(pairs.stimuli) == 3 and len(odd_intervals) == 3:
        return "oddity"
    if len(pairs.stimuli) == 3:
        return "abx" if len(odd_intervals) == 2 and choice_count <= 2 else _UNCLEAR
    if odd_intervals == {2, 3} and choice_count <= 2:
        return "second or third of four"
    # Scores alone cannot distinguish a choice between two pairs from a choice between four intervals.
    if response_column and choice_count == 2:
        return "4iax"
    return "any of four" if response_column and choice_count == len(odd_intervals) == 4 else _UNCLEAR


def resolve_task(settings: Settings, listener_metadata: pl.DataFrame) -> Settings:
    """Return `settings` with the task or chance rate that `listener_metadata` implies, unless either is set.

    `listener_metadata` holds the columns that are constant within listeners; one named "task" may state the task.
    """
    if settings.task or settings.chance:
        return settings
    detected_tasks = (
        set(listener_metadata[FORCED_CHOICE].fill_null("ax")) if FORCED_CHOICE in listener_metadata.columns else set()
    )
    for column in (name for name in listener_metadata.columns if normalise_name(name) == "task"):
        declared_tasks = set(
            listener_metadata[column].cast(pl.String).str.to_lowercase().replace("axb", "abx").drop_nulls()
        )
        if declared_tasks <= CHANCE_RATES.keys() and detected_tasks <= {_UNCLEAR}:
            detected_tasks = declared_tasks
    if len(detected_tasks) > 1:
        raise InputError(
            t"The input has trials of several tasks ({format_truncated_list(sorted(detected_tasks))}), and a run has "
            t"one chance rate. Run them apart, or if they are one task, name it with {Option('task')}."
        )
    if not detected_tasks:
        return settings
    (task_name,) = detected_tasks
    if task_name in CHANCE_RATES:
        return replace(settings, task=cast(Task, task_name))
    if task_name in _OTHER_CHANCE_RATES:
        return replace(settings, chance=_OTHER_CHANCE_RATES[task_name])
    raise InputError(
        t"The trials are a forced choice between three or four sounds, but they don't show the chance rate. Add "
        t"{Option('task', 'abx')}, {Option('task', 'oddity')} or {Option('task', '4iax')}, or give the rate, as in "
        t"{Option('chance', 0.25)}."
    )
