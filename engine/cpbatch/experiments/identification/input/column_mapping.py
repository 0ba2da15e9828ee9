"""Mapping of each input form to a position and one count per label.

The forms are single trials, k of n, and one count column per label.
"""

import re
from dataclasses import replace

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.identification.input.missing_responses import build_response_mask
from cpbatch.experiments.identification.input.parsing import (
    ResponseLabel,
    find_stimulus_column,
    find_stimulus_pair_columns,
    read_labels,
    read_stimulus_positions,
)
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import (
    count_values,
    create_missing_column_error,
    find_role_candidates,
    find_role_column,
    is_empty,
    parse_number,
    parse_text,
)
from cpbatch.io.dataset import ColumnMapping
from cpbatch.io.files import is_saved_by_check
from cpbatch.io.hints import create_column_option
from cpbatch.io.patterns import infer_continua
from cpbatch.io.roles import infer_role, normalise_name
from cpbatch.io.source_table import SourceTable
from cpbatch.io.validation.count_columns import (
    CountColumn,
    apply_row_weights,
    create_count_mapping,
    find_row_weights,
    find_total_candidates,
    has_distinct_rows,
    parse_count_column,
    parse_k_of_n,
)
from cpbatch.io.validation.missing_responses import is_time_name
from cpbatch.io.validation.response_type import has_dominant_peak
from cpbatch.stats.positions import detect_continuum_name
from cpbatch.stats.scales import SCALE_COLUMN

# A column name such as n_b, prop.p or "b responses" contains the label that it counts.
_COUNT_COLUMN_PATTERN = re.compile(
    r"(?i)(?:n|num|k|count|p|prop|proportion|resp|responses?)[\W_]+(?P<after>.+)"
    r"|(?P<before>.+?)[\W_]+(?:n|counts?|resp|responses)"
    r"|(?:n|num|prop)(?P<capital>(?-i:[A-Z]).*)"
)
_GENERIC_COUNT_NAMES = ("k", "p", "prop", "proportion", "yes", "nyes", "successes", "upper")
_SCORE_NAMES = ("corr", "correct", "hits")


def extract_label_name(column: str) -> str:
    """Return the label in the name of a count column, such as "b" for "n_b"."""
    match = _COUNT_COLUMN_PATTERN.fullmatch(column.strip())
    return next(filter(None, match.groups())) if match else column.strip()


def find_label_count_columns(table: SourceTable, stimulus_column: str) -> dict[ResponseLabel, str]:
    """Return one count column per label: those named by --labels, or those with a nearly constant sum."""
    unassigned_columns = _find_unassigned_columns(table, stimulus_column)
    if declared_labels := list(table.reading.labels):
        columns_by_label = {
            ResponseLabel.from_name(extract_label_name(column), table): column for column in unassigned_columns
        }
        declared_columns = {
            label: column for label, column in columns_by_label.items() if label.name in declared_labels
        }
        return declared_columns if len(declared_columns) == len(declared_labels) else {}
    count_columns = [column for column in unassigned_columns if _is_count_column(table, column)]
    if len(count_columns) < 2 or any(
        normalise_name(extract_label_name(column)) in _SCORE_NAMES for column in count_columns
    ):
        return {}
    total = pl.sum_horizontal(parse_number(table, column) for column in count_columns)
    # Label counts are negatively correlated, so their sum varies much less than the individual columns.
    sd_query = table.frame.filter(total > 0).select(
        total.std().alias("\0total"), *(parse_number(table, column).std().alias(column) for column in count_columns)
    )
    total_sd, *column_sds = table.collect_query(sd_query).fill_null(0).row(0)
    if total_sd >= 0.5 * max(column_sds):
        return {}
    return {ResponseLabel.from_name(extract_label_name(column), table): column for column in count_columns}


def _find_unassigned_columns(table: SourceTable, stimulus_column: str) -> list[str]:
    assigned_columns = {stimulus_column, find_role_column(table, "listener"), *table.reading.columns.values()}
    return [
        name
        for name in table.scalar_columns
        if name not in assigned_columns and not infer_role(name) and not is_time_name(name)
    ]


def _is_count_column(table: SourceTable, column: str) -> bool:
    """Return whether `column` has non-negative integers that start near 0 and vary within a listener.

    This excludes columns such as age or session number.
    """
    count, has_value = parse_number(table, column), ~is_empty(table, column)
    if table.count_rows(has_value & ((count < 0) | (count != count.floor())).fill_null(True)):
        return False
    listener_ranges = table.frame.group_by(find_role_column(table, "listener")).agg(min=count.min(), max=count.max())
    return bool(table.collect_query(listener_ranges.select((2 * pl.col("min") < pl.col("max") - 1).any())).item())


def find_k_column(table: SourceTable, stimulus_column: str) -> str | None:
    """Return the only column whose name indicates a label count, if `table` also has a total column."""
    if not find_total_candidates(table):
        return None
    declared_labels = list(table.reading.labels)
    matches = [
        column
        for column in _find_unassigned_columns(table, stimulus_column)
        if normalise_name(extract_label_name(column)) not in _SCORE_NAMES
        and (
            _COUNT_COLUMN_PATTERN.fullmatch(column)
            or normalise_name(column) in _GENERIC_COUNT_NAMES
            or ResponseLabel.from_name(column, table).name in declared_labels
        )
    ]
    return matches[0] if len(matches) == 1 else None


def read_k_of_n(table: SourceTable, column: str, stimulus_column: str) -> dict[ResponseLabel, CountColumn] | None:
    """Return the counts of two labels if `column` counts one of them out of a total, otherwise None."""
    total_columns = find_total_candidates(table)
    if not total_columns or not table.count_rows(parse_number(table, column).is_not_null()):
        return None
    # Response codes such as 1 and 2 with a count column have two rows per position, and single trials have more.
    if not (
        table.reading.columns.get("total") or has_distinct_rows(table, [column, total_columns[0]], [stimulus_column])
    ):
        return None
    if _has_response_codes(table, column, total_columns[0]) or not (count_pair := parse_k_of_n(table, column)):
        return None
    label_name, declared_labels = extract_label_name(column), list(table.reading.labels)
    if len(declared_labels) > 2:
        raise InputError(
            t"{table.name}, column '{column}' counts one label of two, but {Option('labels')} has "
            t"{len(declared_labels)}."
        )
    if infer_role(column) == "response":
        label_name = "counted"
    if declared_labels:
        declared_name = ResponseLabel.from_name(label_name, table).name
        label_name = declared_name if declared_name in declared_labels else declared_labels[1]
    other_label = next((label for label in declared_labels if label != label_name), f"not {label_name}")
    return {
        ResponseLabel.from_name(label_name, table): count_pair[0],
        ResponseLabel.from_name(other_label, table): count_pair[1],
    }


def _has_response_codes(table: SourceTable, column: str, total_column: str) -> bool:
    """Return whether `column` holds response codes, such as 1 and 2, and not counts out of `total_column`.

    A fully consistent listener has one row per position in both forms, so row counts cannot distinguish them.
    """
    if infer_role(column) != "response" or table.reading.columns.get("total"):
        return False
    responses = set(count_values(table, column))
    if table.reading.labels:
        return all(ResponseLabel.from_name(response, table).name in table.reading.labels for response in responses)
    return responses <= {"1", "2", "3"} and not table.count_rows(parse_number(table, total_column) <= len(responses))


def _validate_no_interior_peak(
    table: SourceTable, stimulus_column: str, label_count: CountColumn, other_count: CountColumn
) -> None:
    """Raise `InputError` if a generically named count peaks inside the continuum.

    A name such as k does not identify what is counted, so the data may be from a discrimination task.
    """
    is_unnamed = (
        normalise_name(label_count.column) in _GENERIC_COUNT_NAMES or infer_role(label_count.column) == "response"
    )
    if table.reading.experiment or table.reading.labels or not is_unnamed:
        return
    trial_count = label_count.trial_count + other_count.trial_count
    if has_dominant_peak(
        table,
        read_stimulus_positions(table, stimulus_column, trial_count > 0).position,
        label_count.trial_count,
        trial_count,
    ):
        raise InputError(
            t"{table.name}: the column '{label_count.column}' does not say what it counts out of "
            t"'{other_count.column}', and its share peaks inside the continuum, as in discrimination. If listeners "
            t"compared sounds, add {create_column_option('different', label_count.column)} or "
            t"{create_column_option('correct', label_count.column)}. If it counts a label, add "
            t"{Option('experiment', 'identification')}."
        )


def map_columns(table: SourceTable) -> ColumnMapping:
    """Return the column mapping of `table`, or raise `InputError` if it is not identification data."""
    if table.reading.different:
        raise InputError(
            t"{Option('different')} is for discrimination. For labels, leave it out, or see {Option('labels')} and "
            t"{Option('answer')}."
        )
    if pair_columns := find_stimulus_pair_columns(table):
        raise InputError(
            t"{table.name}: by {format_truncated_list(pair_columns)}, each trial had two sounds, but a label is for "
            t"one. If it had one, name its position with {Option('column', 'position=NAME')} or its name with "
            t"{Option('column', 'stimulus=NAME')}."
        )
    if (stimulus_column := find_stimulus_column(table)) is None:
        hint = (
            t"Name the sound's position on the continuum with {Option('column', 'position=NAME')}, as in "
            t"{Option('column', 'position=vot')}."
        )
        raise create_missing_column_error(table, "'position' or 'stimulus'", hint)
    response_mapping = _map_response_columns(table, stimulus_column)
    stimuli, scale = read_stimulus_positions(table, stimulus_column, response_mapping.is_answered), table.reading.hz_to
    return replace(
        response_mapping,
        columns=[*response_mapping.columns, stimulus_column],
        values={"position": stimuli.position, **response_mapping.values},
        row_checks=[*stimuli.row_checks, *response_mapping.row_checks],
        interpretations=(*stimuli.interpretations, *response_mapping.interpretations),
        asks_for_answer=stimuli.position.is_not_null(),
        constants={SCALE_COLUMN: scale} if scale else {},
        stimulus_naming=detect_continuum_name(table, stimulus_column, response_mapping.is_answered),
        continuum=infer_continua(table, [stimulus_column], response_mapping.is_answered),
    )


def _map_response_columns(table: SourceTable, stimulus_column: str) -> ColumnMapping:
    """Detect the input form of `table` and return the mapping of its responses to label counts."""
    response_column = find_role_column(table, "response")
    if response_column is None and (columns := find_label_count_columns(table, stimulus_column)):
        has_value = pl.any_horizontal(~is_empty(table, column) for column in columns.values())
        return create_count_mapping(
            {label.column_name: parse_count_column(table, column, has_value) for label, column in columns.items()},
            f"answers: the columns {format_truncated_list(list(columns.values()))} count them",
        )
    count_column = response_column or find_k_column(table, stimulus_column)
    if count_column and (counts := read_k_of_n(table, count_column, stimulus_column)):
        (label, label_count), (_, other_count) = counts.items()
        _validate_no_interior_peak(table, stimulus_column, label_count, other_count)
        return create_count_mapping(
            {key.column_name: count for key, count in counts.items()},
            f"answers: '{label_count.column}' counts those that are {label.name}, of all in '{other_count.column}'",
        )
    if response_column is None:
        hint = (
            t"Name the labels that were given with {Option('column', 'response=NAME')}. For counts, add "
            t"{Option('column', 'total=NAME')}; or, if each label has a column, name those with {Option('labels')}."
        )
        if score_columns := find_role_candidates(table, "correct"):
            hint += (
                t" The column '{score_columns[0]}' does not say which label was given, unless it stands for one label "
                t"throughout: then add {create_column_option('response', score_columns[0])}."
            )
        raise create_missing_column_error(table, "'response'", hint)
    return _map_trial_responses(table, response_column, stimulus_column)


def _map_trial_responses(table: SourceTable, column: str, stimulus_column: str) -> ColumnMapping:
    path = table.origins[0].path
    is_clean = bool(path and "n" in table.schema and is_saved_by_check(path))
    response_mask = (
        parse_text(table, column).is_not_null() if is_clean else build_response_mask(table, column, stimulus_column)
    )
    label_masks, row_checks, interpretation = read_labels(table, column, response_mask)
    values = {label.column_name: has_label.cast(pl.Int64) for label, has_label in label_masks.items()}
    column_mapping = ColumnMapping(
        [column], values, response_mask, row_checks, interpretations=(f"answers: {interpretation}",)
    )
    weights = (
        parse_count_column(table, "n", response_mask)
        if is_clean
        else find_row_weights(table, column, response_mask, [stimulus_column])
    )
    column_mapping = apply_row_weights(column_mapping, weights) if weights else column_mapping
    return replace(column_mapping, row_weight=None) if is_clean else column_mapping
