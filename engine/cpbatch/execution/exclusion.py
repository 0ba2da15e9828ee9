"""Validation and evaluation of the --exclude conditions, which remove listeners from all group results."""

import logging
from collections.abc import Collection
from dataclasses import replace

import polars as pl

from cpbatch.errors import InputError, Message, Option
from cpbatch.experiments.base import Experiment
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import is_empty, parse_number
from cpbatch.io.dataset import Dataset, rename_reserved_columns
from cpbatch.io.missing_rates import MISSING_RATE
from cpbatch.io.options import CONDITION_PATTERN, Reading
from cpbatch.io.roles import infer_role, normalise_name
from cpbatch.io.source_table import Origin, SourceTable, add_origin_columns
from cpbatch.io.transforms.row_filters import _ORDERING_OPERATORS, _build_condition_mask, _parse_condition
from cpbatch.settings import Settings
from cpbatch.stats.advantage import ADVANTAGE_COLUMNS
from cpbatch.stats.comparisons import get_stratifying_columns

EXCLUDED = "excluded"  # The column of `listeners` with the first condition met, or null.
_INPUT_SUFFIX = "_input"  # Appended to an input column that has the name of a result column.
_TEXT_COLUMNS = ("status", "shape", "condition", "test_stop")
_TEST_COLUMNS = ("p_fit", "peaks", "max_peaks", "shape", "undecided")  # Null with --fit-only.
_COHORT_COLUMN_PREFIX = "p_class_"


def resolve_exclusions(settings: Settings, experiment: Experiment, dataset: Dataset) -> Settings:
    """Return `settings` without repeated `exclude` conditions; raise `InputError` if one cannot be evaluated."""
    if not settings.exclude:
        return settings
    conditions = tuple(dict.fromkeys(str(condition).strip() for condition in settings.exclude))
    result_columns = [*experiment.columns["listeners"]]
    metadata = rename_reserved_columns(dataset.listener_metadata, experiment.reserved_columns)
    # The result columns are null before fitting, which suffices to validate a condition's value.
    listeners = metadata.with_columns(
        pl.lit(None, pl.String if name in _TEXT_COLUMNS else pl.Float64).alias(name)
        for name in [*result_columns, *experiment.reserved_columns.intersection(["distance"])]
    )
    for condition in conditions:
        if not CONDITION_PATTERN.fullmatch(condition):
            raise _create_error(condition, "write a column, then =, !=, <, >, <=, >=, ~ or !~, then a value.")
        column = _find_column(condition, listeners.columns)
        if column in result_columns:
            _validate_result_column(condition, column, settings)
        if column == MISSING_RATE and metadata[column].is_null().all():
            raise _create_error(condition, f"the input has counts of answers only, so {column} is unknown.")
        if column in (*result_columns, MISSING_RATE) and column + _INPUT_SUFFIX in metadata:
            logging.getLogger("cpbatch").warning(
                "The condition %s tests the result's %s. The input's column is %s.",
                condition,
                column,
                column + _INPUT_SUFFIX,
            )
        _evaluate_condition(condition, listeners)
    return replace(settings, exclude=conditions)


def mark_exclusions(listeners: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Return `listeners` with the column `EXCLUDED`.

    A condition that holds in one row applies to all of the listener's rows in that group of the uncompared --by
    columns, so that a within-listener comparison keeps or loses the whole listener.
    """
    keys = ["listener", *get_stratifying_columns(settings)]
    if not settings.exclude:
        return listeners.with_columns(pl.lit(None, pl.String).alias(EXCLUDED))
    indices = (
        pl.when(_evaluate_condition(condition, listeners)).then(index)
        for index, condition in enumerate(settings.exclude)
    )
    indexed_listeners = listeners.with_columns(pl.coalesce(indices).alias(EXCLUDED))
    first_index = indexed_listeners.select(pl.col(EXCLUDED).min().over(keys)).to_series()
    return listeners.with_columns(pl.Series(EXCLUDED, settings.exclude, pl.String).gather(first_index))


def _create_error(condition: str, message: Message) -> InputError:
    return InputError(t"{Option('exclude', condition)}: {message}")


def _find_column(condition: str, columns: Collection[str]) -> str:
    """Return the one of `columns` that `condition` tests. The name `excluded` denotes the input's column."""
    name = _parse_condition(condition)[0]
    candidates = [column for column in columns if column != EXCLUDED]
    for requested_name in (name, name + _INPUT_SUFFIX):
        if requested_name in candidates:
            return requested_name
        matches = [column for column in candidates if normalise_name(column) == normalise_name(requested_name)]
        if len(matches) > 1:
            raise _create_error(condition, f"it could be any of {format_truncated_list(matches)}. Write it exactly.")
        if matches:
            return matches[0]
    if infer_role(name) == "listener":
        return "listener"
    available_columns = [column for column in candidates if not column.startswith(_COHORT_COLUMN_PREFIX)]
    raise _create_error(
        condition,
        t"listeners have no column '{name}'; their columns are {format_truncated_list(available_columns, 60)}. "
        t"For a column that changes within a listener, select trials with {Option('where')}.",
    )


def _validate_result_column(condition: str, column: str, settings: Settings) -> None:
    """Raise `InputError` if a run with `settings` has no value of `column` before its cohort steps."""
    if column.startswith(_COHORT_COLUMN_PREFIX):
        raise _create_error(condition, f"{column} is estimated from the group, so it cannot select the group.")
    if column in _TEST_COLUMNS and settings.fit_only:
        raise _create_error(condition, t"{column} needs the tests that {Option('fit_only')} leaves out.")
    if column in ADVANTAGE_COLUMNS and settings.boundary is None:
        raise _create_error(condition, t"{column} needs {Option('boundary')}.")
    if column in _TEXT_COLUMNS and _parse_condition(condition)[1] in _ORDERING_OPERATORS:
        raise _create_error(condition, f"{column} holds text. Test it with =, !=, ~ or !~.")


def _evaluate_condition(condition: str, listeners: pl.DataFrame) -> pl.Series:
    """Return the mask of the rows of `listeners` that meet `condition`. A null meets no numeric condition."""
    column, (_, operator_symbol, value) = _find_column(condition, listeners.columns), _parse_condition(condition)
    rows = listeners.select(pl.col(name) for name in dict.fromkeys(["listener", column]))
    table = SourceTable((Origin("listeners"),), add_origin_columns(rows.lazy()), Reading(decimal="point"))
    is_ordering, is_numeric = operator_symbol in _ORDERING_OPERATORS, rows[column].dtype.is_numeric()
    if (
        is_ordering
        and (text_rows := rows.filter(parse_number(table, column).is_null(), ~is_empty(table, column))).height
    ):
        listener, cell = text_rows["listener"][0], text_rows[column][0]
        raise _create_error(condition, f"listener {listener} has {cell!r}, where {operator_symbol} needs a number.")
    try:
        if operator_symbol.endswith("~"):
            pl.Series([""]).str.contains(value)  # The mask compiles the pattern only if the column has a value.
        mask = _build_condition_mask(table, column, operator_symbol, value)
        if is_numeric and value:
            mask &= ~is_empty(table, column)
        return rows.with_columns(mask.fill_null(False).alias(EXCLUDED))[EXCLUDED]
    except InputError as error:
        error.args = (str(error).replace("`where`", "`exclude`"),)
        error.command_message = error.command_message.replace("--where", "--exclude")
        raise
    except pl.exceptions.ComputeError, pl.exceptions.InvalidOperationError, ValueError:
        expected = "a number" if is_ordering else "a regular expression without look-around"
        raise _create_error(condition, f"'{value}' is not {expected}.") from None
