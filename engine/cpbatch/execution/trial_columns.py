"""Resolution of the columns that --covariate, --item and --formula name, and that may vary within a series."""

from dataclasses import replace

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.execution.comparison_columns import (
    create_column_error,
    find_metadata_column,
    parse_covariate,
    validate_not_reserved,
)
from cpbatch.experiments.base import Experiment
from cpbatch.formatting import format_count, format_level
from cpbatch.io.columns import create_missing_column_error, find_column_by_name
from cpbatch.io.dataset import Dataset
from cpbatch.io.files import InputSources
from cpbatch.settings import Settings


def resolve_trial_columns(
    settings: Settings, sources: InputSources, experiment: Experiment, dataset: Dataset
) -> tuple[Settings, Dataset]:
    """Return `settings` with resolved names and `trial_columns`, and a `dataset` whose rows have those columns."""
    trial_columns: dict[str, None] = {}

    def resolve_column(parameter: str, requested_name: str) -> str:
        column = find_metadata_column(requested_name, dataset)
        if column is None or ("trial_columns" in experiment.options and _is_varying_in_any_table(column, dataset)):
            column = _find_varying_column(parameter, requested_name, sources, experiment, dataset)
            trial_columns[column] = None
        if column not in settings.compare:
            validate_not_reserved(parameter, column, experiment)
        return column

    covariates = tuple(dict.fromkeys(resolve_column("covariate", name) for name in settings.covariate))
    for column in covariates:
        if column in settings.by:
            raise create_column_error(
                "covariate", column, "each of its values is analysed apart, so it can have no slope."
            )
        if column in settings.compare:
            raise create_column_error(
                "covariate", column, t"it is also given to {Option('compare')}. Give it to only one."
            )
        dataset = dataset.convert_column(column, parse_covariate)
    settings = replace(settings, covariate=covariates)
    if set(settings.measure) == {"proportion"} and not settings.compare and set(covariates) <= set(trial_columns):
        raise create_column_error(
            "covariate",
            covariates[0],
            t"it varies within listeners, so it can't be tested for proportion, which has one value for each "
            t"listener. Give the column to {Option('compare')}, or name another {Option('measure')}.",
        )
    if settings.item is None:
        item, dataset = experiment.detect_item_column(settings, dataset)
        settings = replace(settings, item=item)
    # An empty `item` only disables the detection.
    item = resolve_column("item", settings.item) if settings.item else None
    if formula := settings.formula:
        columns = {name: resolve_column("formula", name) for name in experiment.find_formula_columns(formula)}
        if new_names := {name: column for name, column in columns.items() if name != column}:
            settings = replace(settings, formula=experiment.rename_formula_columns(formula, new_names))
    for column in trial_columns:
        if column not in covariates:
            dataset = dataset.convert_column(column)
    if item:
        _validate_item(item, settings, dataset)
    notes = (
        f"Column '{column}' is empty for {format_count(row_count, 'row')} with an answer. The listeners' own fits use "
        "those rows, but the population model does not."
        for column in covariates
        if column in trial_columns and (row_count := dataset.count_unknown_rows(column))
    )
    return (
        replace(settings, item=item, trial_columns=tuple(trial_columns)),
        replace(dataset, notes=(*dataset.notes, *notes)),
    )


def _is_varying_in_any_table(name: str, dataset: Dataset) -> bool:
    """Return whether a table has the metadata column `name` under another spelling, which is not metadata."""
    return any(
        (column := find_column_by_name(table, name)) in columns and column not in dataset.listener_metadata.columns
        for table, columns in dataset.iter_unassigned_columns()
    )


def _find_varying_column(
    parameter: str, requested_name: str, sources: InputSources, experiment: Experiment, dataset: Dataset
) -> str:
    """Return the column that `requested_name` denotes, which is not listener metadata, or raise `InputError`."""
    if not any(find_column_by_name(table, requested_name) for table in sources.tables):
        raise create_missing_column_error(
            sources.tables[0], f"'{requested_name}'", t"Give {Option(parameter)} one of those."
        )
    if "trial_columns" not in experiment.options:
        raise create_column_error(
            parameter,
            requested_name,
            t"that column is in use, is empty, or changes within a listener. Name one with a number for each "
            t"listener, or add {Option('by')} for the sessions between which it changes.",
        )
    columns = []
    for table, unassigned_columns in dataset.iter_unassigned_columns():
        column = find_column_by_name(table, requested_name)
        if column is None:
            raise create_missing_column_error(
                table, f"'{requested_name}'", t"{Option(parameter)} needs that column in every file."
            )
        if column in dataset.keys or (column not in unassigned_columns and table.schema[column] != pl.Null):
            problem = "is already in use, as the listener, the position, the response or a count"
            if column not in table.scalar_columns:
                problem = f"holds {table.schema[column]}, not one number or text a row"
            hint = ", or write position or listener" if parameter == "formula" else ""
            raise create_column_error(parameter, requested_name, f"that column {problem}. Name another{hint}.")
        columns.append(column)
    if not dataset.has_values(columns[0]):
        raise create_column_error(parameter, requested_name, "that column is empty in every row with an answer.")
    return next(column for column in columns if column not in dataset.listener_metadata)


def _validate_item(item: str, settings: Settings, dataset: Dataset) -> None:
    """Raise `InputError` if another option names the column `item`, or if it has fewer than two values.

    That minimum also holds at each level of `settings.compare`.
    """
    for parameter in ("compare", "by", "covariate"):
        if item in getattr(settings, parameter):
            raise InputError(
                t"{Option('item')} and {Option(parameter)} both name {item}. Give it to only one of the two."
            )
    totals, item_count = dataset.compute_totals(*settings.compare, item), pl.col(item).drop_nulls().n_unique()
    if totals.select(item_count).item() < 2:
        raise create_column_error("item", item, "it has only one value. Name a column of several words or talkers.")
    for factor in settings.compare:
        for level, count in totals.drop_nulls(factor).group_by(factor).agg(item_count).sort(factor).iter_rows():
            if count < 2:
                raise create_column_error(
                    "item",
                    item,
                    t"it has {'only one' if count else 'no'} value for {factor} {format_level(level)}, so variation "
                    t"between items can't be separated from the effect of {factor}. Each compared level needs at "
                    t"least two items. An empty {Option('item')} pools the items.",
                )
