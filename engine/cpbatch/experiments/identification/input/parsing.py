"""Parsing of the response column into labels, and of the stimulus column into positions."""

import re
import unicodedata
from collections import Counter, defaultdict
from typing import NamedTuple

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import (
    count_distinct_values,
    find_role_candidates,
    find_role_column,
    has_values,
    map_distinct_values,
    parse_label,
)
from cpbatch.io.hints import create_labels_option, create_repeated_option, create_verbatim_option, create_where_option
from cpbatch.io.source_table import COUNT, RowCheck, SourceTable
from cpbatch.settings import MAX_LABELS
from cpbatch.stats.positions import (
    StimulusPositions,
    find_populated_column,
    parse_position_column,
)
from cpbatch.stats.scales import SCALE_COLUMN

_MIN_RATING_LEVELS = 4
_NUMBER_PATTERN = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+")
_INTEGER_PATTERN = r"^(-?[0-9]+)[.,]0+$"


class ResponseLabel(NamedTuple):
    key: str  # The identity of the label across spellings and files.
    name: str  # The spelling in the result tables.

    @classmethod
    def from_name(cls, name: str, table: SourceTable) -> ResponseLabel:
        """Return the label for `name`, spelled as in --labels if it is listed there."""
        declared_labels = list(table.reading.labels)
        matches = (
            [name]
            if name in declared_labels
            else [label for label in declared_labels if _normalise_option_value(label).lower() == name.lower()]
        )
        return cls(matches[0], matches[0]) if len(matches) == 1 else cls(name.lower(), name)

    @property
    def column_name(self) -> str:
        """The name of this label's count column in the column mapping."""
        return f"{self.key}\0{self.name}"


def group_label_columns(columns: list[str]) -> dict[str, list[str]]:
    """Return a map from each label's name to the `columns` that count it."""
    columns_by_key = defaultdict(list)
    for column in sorted(column for column in columns if "\0" in column):
        columns_by_key[column.partition("\0")[0]].append(column)
    return {key_columns[0].partition("\0")[2]: key_columns for key_columns in columns_by_key.values()}


def normalise_responses(table: SourceTable, column: str) -> pl.Expr:
    """Return the normalised responses in `column`, preserving case, since i and I may be different vowels."""
    cells = parse_label(table, column).str.replace(r"""^\[u?['"]([^'"]*)['"]\]$""", "$1")
    return cells.str.replace(_INTEGER_PATTERN, "$1")


def match_responses(table: SourceTable, column: str, responses: list[str]) -> pl.Expr:
    """Return a mask of the rows whose normalised value in `column` is one of `responses`."""
    return map_distinct_values(
        table, column, normalise_responses(table, column).is_in(pl.Series(responses, dtype=pl.String).implode())
    )


def _normalise_option_value(option_value: str) -> str:
    """Normalise `option_value` as `normalise_responses` does, so that 1.0 matches 1."""
    return re.sub(_INTEGER_PATTERN, r"\1", option_value.strip())


def count_response_values(table: SourceTable, column: str, response_mask: pl.Expr) -> Counter[str]:
    """Return the number of rows for each normalised value of `column`, among the rows in `response_mask`."""
    response_counts = (
        count_distinct_values(table, column, response_mask)
        .group_by(normalise_responses(table, column))
        .agg(pl.col(COUNT).sum())
    )
    return Counter(dict(response_counts.drop_nulls().sort(column).iter_rows()))


def read_labels(
    table: SourceTable, column: str, response_mask: pl.Expr
) -> tuple[dict[ResponseLabel, pl.Expr], list[RowCheck], str]:
    """Return a row mask for each label in `column`, the row checks, and a description of the interpretation."""
    response_counts, declared_labels = count_response_values(table, column, response_mask), list(table.reading.labels)
    answer_mapping = _resolve_answer_mapping(table, column, response_counts)
    label_counts = Counter[str]()
    for response, count in response_counts.items():
        label_counts[answer_mapping.get(response, response)] += count
    labels = (
        {name: ResponseLabel.from_name(name, table) for name in label_counts}
        if declared_labels
        else _merge_case_variants(table, column, label_counts)
    )
    responses_by_label = defaultdict(list)
    for response in response_counts:
        responses_by_label[labels[answer_mapping.get(response, response)]].append(response)
    if not declared_labels:
        _validate_label_set(table, column, [label.name for label in responses_by_label])

    undeclared_responses = [
        response
        for label, responses in responses_by_label.items()
        if declared_labels and label.name not in declared_labels
        for response in responses
    ]
    row_checks = []
    if undeclared_responses:
        message = (
            t"is not one of {create_labels_option(declared_labels)}. Say which it is, as in "
            t"{Option('answer', f'{undeclared_responses[0]}={declared_labels[0]}')}, or leave such rows out, as with "
            t"{create_where_option(column, '!=' + undeclared_responses[0])}."
        )
        row_checks.append(
            RowCheck(response_mask & match_responses(table, column, undeclared_responses), column, message)
        )
    label_masks = {
        label: response_mask & match_responses(table, column, responses)
        for label, responses in responses_by_label.items()
        if not declared_labels or label.name in declared_labels
    }
    mapping_notes = [f"'{response}' is {name}" for response, name in answer_mapping.items()]
    return (
        label_masks,
        row_checks,
        ", ".join(mapping_notes) or f"the labels {format_truncated_list([label.name for label in label_masks])}",
    )


def _resolve_answer_mapping(table: SourceTable, column: str, response_counts: Counter[str]) -> dict[str, str]:
    """Return the labels that --answer assigns to responses.

    Matching ignores case, unless the option lists values that differ only in case.
    """
    pairs = (unicodedata.normalize("NFC", item).rpartition("=") for item in table.reading.answer)
    exact_mapping = {_normalise_option_value(value): label_name.strip() for value, _, label_name in pairs}
    lowercase_mapping = {value.lower(): label_name for value, label_name in exact_mapping.items()}
    answer_mapping = {
        response: exact_mapping.get(response) or lowercase_mapping[response.lower()]
        for response in response_counts
        if response.lower() in lowercase_mapping
    }
    if exact_mapping and response_counts and not answer_mapping:
        raise InputError(
            t"{create_verbatim_option('answer', next(iter(table.reading.answer)))}: {table.name}, column '{column}' "
            t"has only {format_truncated_list(list(response_counts))}. Name one of those."
        )
    return answer_mapping


def _merge_case_variants(table: SourceTable, column: str, label_counts: Counter[str]) -> dict[str, ResponseLabel]:
    """Map capitalisation variants such as Ba and BA to one label with the most frequent spelling.

    Phonetic alphabets distinguish s from S and bit from bIt. Such names stay distinct if there are no other labels, and
    otherwise raise `InputError`.
    """
    variants_by_key = defaultdict(list)
    for name, _ in label_counts.most_common():
        variants_by_key[name.lower()].append(name)
    if len(variants_by_key) == 1 and len(label_counts) > 1:
        return {name: ResponseLabel(name, name) for name in label_counts}
    for key, variants in variants_by_key.items():
        is_capitalisation = len(key) > 1 and set(variants) <= {key, key.upper(), key.title()}
        if len(variants) > 1 and not is_capitalisation:
            raise InputError(
                t"{table.name}, column '{column}': the answers {format_truncated_list(variants)} differ only in case. "
                t"Give the labels from low positions to high with {Option('labels')}: with '{key}' once if they are "
                t"one label, and with each spelling if they are not."
            )
    return {name: ResponseLabel(key, variants[0]) for key, variants in variants_by_key.items() for name in variants}


def _validate_label_set(table: SourceTable, column: str, label_names: list[str]) -> None:
    """Raise `InputError` if `label_names` resemble numeric ratings or their count exceeds `MAX_LABELS`."""
    error_context = f"{table.name}, column '{column}'"
    if len(label_names) >= _MIN_RATING_LEVELS and all(map(_NUMBER_PATTERN.fullmatch, label_names)):
        sorted_names = sorted(label_names, key=lambda name: float(name.replace(",", ".")))
        if len(label_names) <= MAX_LABELS:
            answers = [f"{sorted_names[0]}=b", f"{sorted_names[-1]}=p"]
            hint = (
                t"If each number is a category, add {create_labels_option(sorted_names)}, from low positions to high. "
                t"To count ratings as labels, say which is which, as in {create_repeated_option('answer', answers)}."
            )
        else:
            hint = t"Name the column of labels with {Option('column', 'response=NAME')}."
        raise InputError(
            t"{error_context} has {len(label_names):,} numbers from {sorted_names[0]} to {sorted_names[-1]}, which "
            t"look like ratings, not labels. {hint} If they count answers, name the number of trials with "
            t"{Option('column', 'total=NAME')}."
        )
    if len(label_names) > MAX_LABELS:
        raise InputError(
            t"{error_context} has {len(label_names):,} answers, past the limit of {MAX_LABELS} labels: "
            t"{format_truncated_list(label_names)}. Join them with {Option('answer', 'VALUE=LABEL')}, keep some with "
            t"{Option('where')}, or name another column with {Option('column', 'response=NAME')}."
        )


def find_stimulus_column(table: SourceTable) -> str | None:
    """Return the position or stimulus-name column, or None.

    Positions take precedence, unless an option refers to stimulus names.
    """
    reading = table.reading
    prefers_names = reading.columns.get("stimulus") or reading.pattern or reading.stimuli
    roles = (
        ["stimulus", "position"] if prefers_names and not reading.columns.get("position") else ["position", "stimulus"]
    )
    for role in roles:
        if column := find_populated_column(table, role, None):
            return column
    # Return even an empty column, so that the error can cite its first cell.
    return find_role_column(table, "position")


def find_stimulus_pair_columns(table: SourceTable) -> list[str]:
    """Return the columns of a first and a second stimulus, or [] if --column specifies a single stimulus column."""
    explicit_columns = table.reading.columns
    columns_by_role = [
        [name for name in find_role_candidates(table, role) if has_values(table, name)]
        for role in ("stimulus1", "stimulus2")
    ]
    return (
        []
        if explicit_columns.get("position") or explicit_columns.get("stimulus") or not all(columns_by_role)
        else [names[0] for names in columns_by_role]
    )


def read_stimulus_positions(table: SourceTable, column: str, response_mask: pl.Expr) -> StimulusPositions:
    """Return the continuum positions given by `column`. Only the rows in `response_mask` must be valid."""
    if table.reading.hz_to and SCALE_COLUMN in table.schema:
        raise InputError(t"{Option('hz_to')}: {table.name} is already converted. Leave it out.")
    return parse_position_column(table, column, response_mask)
