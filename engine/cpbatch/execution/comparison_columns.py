"""Resolution of the --compare columns, and validation of compared and covariate values before fitting."""

import re
from dataclasses import replace

import polars as pl

from cpbatch.errors import InputError, Message, Option
from cpbatch.experiments.base import Experiment
from cpbatch.formatting import format_truncated_list
from cpbatch.io.cell_types import SourceColumns, parse_cell_numbers
from cpbatch.io.columns import (
    NULL_STRINGS,
    create_missing_column_error,
    find_role_column,
)
from cpbatch.io.dataset import Dataset, scan_and_validate
from cpbatch.io.files import InputSources
from cpbatch.io.missing_rates import MISSING_RATE
from cpbatch.io.roles import normalise_name
from cpbatch.settings import MAX_LEVELS, Settings
from cpbatch.stats.comparisons import get_stratifying_columns

_COMPARE, _COVARIATE = Option("compare"), Option("covariate")


def resolve_comparison_columns(
    settings: Settings, sources: InputSources, experiment: Experiment, dataset: Dataset
) -> tuple[Settings, Dataset]:
    """Return `settings` with resolved --compare names, and a `dataset` that has those columns."""
    factors = []
    for requested_name in settings.compare:
        column = find_metadata_column(requested_name, dataset)
        if column is None and normalise_name(requested_name) in experiment.comparable_columns:
            if not any(find_role_column(table, normalise_name(requested_name)) for table in sources.tables):
                raise create_missing_column_error(
                    sources.tables[0], f"'{requested_name}'", t"Give {_COMPARE} one of those."
                )
            factors.append(normalise_name(requested_name))
            continue
        if column is None:
            # A column that varies within listeners partitions their trials, so it is added to `settings.by`.
            column, settings = requested_name, replace(settings, by=(*settings.by, requested_name))
            try:
                dataset = scan_and_validate(sources, experiment.map_columns, settings.by)
            except InputError as error:
                error.args = (re.sub(r"`by\b", "`compare", str(error)),)
                error.command_message = error.command_message.replace("--by", "--compare")
                raise
        validate_levels(requested_name, dataset.listener_metadata[column])
        factors.append(column)
    if len(set(factors)) < len(factors):
        raise InputError(t"{_COMPARE} names {factors[0]} twice. Name two different columns, or one.")
    settings = replace(settings, compare=tuple(factors))
    for column in factors:
        if column not in experiment.comparable_columns or column in dataset.listener_metadata:
            validate_not_reserved("compare", column, experiment)
    for column in settings.by:
        validate_not_reserved("by", column, experiment)
    return settings, dataset.pool_missing_rates(get_stratifying_columns(settings))


def validate_not_reserved(parameter: str, column: str, experiment: Experiment) -> None:
    """Raise `InputError` if `column`, which was given as `parameter`, has the name of a result column."""
    if column in {*experiment.reserved_columns, MISSING_RATE}:
        raise create_column_error(parameter, column, "the results have a column of that name. Rename it in the input.")


def create_column_error(parameter: str, column: str, message: Message) -> InputError:
    """Return the error that `message` describes for `column`, which was given as `parameter`."""
    return InputError(t"{Option(parameter, column, argument=column)}: {message}")


def find_metadata_column(requested_name: str, dataset: Dataset) -> str | None:
    """Return the column of the listener metadata that `requested_name` denotes, or None. An exact match wins."""
    names = [name for name in dataset.listener_metadata.columns[1:] if name != MISSING_RATE]
    matches = (name for name in names if normalise_name(name) == normalise_name(requested_name))
    return requested_name if requested_name in names else next(matches, None)


def validate_levels(requested_name: str, values: pl.Series) -> None:
    """Raise `InputError` unless `values` has 2 to `MAX_LEVELS` distinct non-null levels."""
    levels = values.drop_nulls().unique().sort().to_list()
    if not 2 <= len(levels) <= MAX_LEVELS:
        hint = t"Name a column with 2 to {MAX_LEVELS}"
        if len(levels) > MAX_LEVELS and values.dtype.is_numeric():
            hint += t", or give this one to {_COVARIATE}"
        raise create_column_error("compare", requested_name, t"its values are {format_truncated_list(levels)}. {hint}.")


def parse_covariate(values: pl.Series, source_columns: SourceColumns) -> pl.Series:
    """Return `values` as a numeric or Boolean series; raise `InputError` if it is non-numeric or constant.

    Strings such as "7.50" or "7,5" are parsed with the decimal separator of their source file.
    """
    name = values.name
    if values.dtype == pl.String:
        numeric_values = parse_cell_numbers(values, source_columns)
        is_invalid = numeric_values.is_null() & ~values.str.to_lowercase().is_in(NULL_STRINGS)
        if invalid_values := values.filter(is_invalid).unique().sort().to_list():
            raise create_column_error(
                "covariate",
                name,
                t"it has {format_truncated_list(invalid_values, 5)}, where numbers are needed. "
                t"Correct or empty those cells, or give a column of groups to {_COMPARE}.",
            )
        values = numeric_values
    if not (values.dtype.is_numeric() or values.dtype == pl.Boolean):
        raise create_column_error("covariate", name, f"it holds {values.dtype}, where numbers are needed.")
    if values.dtype.is_float():
        if values.is_infinite().any():
            raise create_column_error("covariate", name, "it has an infinite value. Correct or empty those cells.")
        values = values.fill_nan(None)
    if values.drop_nulls().n_unique() < 2:
        raise create_column_error(
            "covariate", name, "it is the same for every listener. Name a column in which they differ."
        )
    return values
