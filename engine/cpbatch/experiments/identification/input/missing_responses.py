"""Detection of labels that are spelled like missing responses, such as the syllable na, or -1 with 0 and 1.

Missing responses are rare or about equally frequent at all positions. A label is the most frequent response over a
range of positions.
"""

import re

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.identification.input.label_order import bin_positions
from cpbatch.experiments.identification.input.parsing import (
    ResponseLabel,
    count_response_values,
    match_responses,
    read_stimulus_positions,
)
from cpbatch.io.columns import is_empty
from cpbatch.io.hints import create_where_option
from cpbatch.io.source_table import SourceTable
from cpbatch.io.validation.count_columns import find_row_weights
from cpbatch.io.validation.missing_responses import has_response
from cpbatch.io.validation.response_type import find_minimal_pair

_NA_SYLLABLES = ("na", "Na", "nan", "Nan")  # Programs write missing values as NA or NaN; Python also writes nan.
_MISSING_CODE_PATTERN = re.compile("-[0-9]+|999?")
_CRITICAL_Z = 4.0
_MIN_TRIALS = 4
# Proportions of the trials in a bin. Missing responses cluster at a boundary, but rarely reach these.
_AMBIGUOUS_PROPORTION, _MAJORITY_PROPORTION = 0.25, 0.5


def build_response_mask(table: SourceTable, column: str, stimulus_column: str) -> pl.Expr:
    """Return a mask of the rows with a response, including labels that are spelled like missing values.

    Raise `InputError` if the data are ambiguous.
    """
    response_mask, declared_labels = has_response(table, column), list(table.reading.labels)
    response_counts = count_response_values(table, column, pl.col(column).is_not_null())
    mapped_responses = {item.rpartition("=")[0].strip() for item in table.reading.answer}
    labels = [
        response
        for response in response_counts
        if response in mapped_responses
        and table.count_rows(match_responses(table, column, [response]) & is_empty(table, column))
    ]
    for response, proportion in find_ambiguous_responses(table, column, stimulus_column).items():
        if response in mapped_responses:
            continue
        if declared_labels:
            # NA matches na in --labels, unless the file also contains na.
            name = ResponseLabel.from_name(response, table).name
            if name in declared_labels and name not in response_counts:
                labels.append(response)
        elif response in _NA_SYLLABLES and proportion > _MAJORITY_PROPORTION:
            labels.append(response)
        elif response in _NA_SYLLABLES or proportion > _AMBIGUOUS_PROPORTION:
            raise InputError(
                t"{table.name}, column '{column}': '{response}' usually marks a missed trial, but it is "
                t"{proportion:.0%} of the answers in one range of the continuum, as a label would be. If it is one, "
                t"add {Option('answer', f'{response}={response}')}. If those trials were missed, add "
                t"{create_where_option(column, '!=' + response)}."
            )
    return response_mask | match_responses(table, column, labels) if labels else response_mask


def find_ambiguous_responses(table: SourceTable, column: str, stimulus_column: str) -> dict[str, float]:
    """Return the missing-value tokens that resemble the labels and depend on position, with their peak proportions."""
    response_mask = has_response(table, column)
    other_responses = list(count_response_values(table, column, response_mask))
    missing_counts = count_response_values(table, column, ~response_mask & pl.col(column).is_not_null())
    proportions = {}
    for response in missing_counts:
        if _is_similar_to_labels(response, other_responses):
            candidate_mask = match_responses(table, column, [response]) & ~is_empty(table, stimulus_column)
            if proportion := _find_peak_proportion(table, column, stimulus_column, candidate_mask, response_mask):
                proportions[response] = proportion
    return proportions


def _is_similar_to_labels(response: str, other_responses: list[str]) -> bool:
    if response.lower() in _NA_SYLLABLES:
        return any(
            _get_case_pattern(other_response) == _get_case_pattern(response)
            and find_minimal_pair([response, other_response])
            for other_response in other_responses
        )
    return bool(_MISSING_CODE_PATTERN.fullmatch(response) and other_responses) and all(
        other_response.lstrip("-").isdigit() for other_response in other_responses
    )


def _get_case_pattern(response: str) -> tuple[bool, bool, bool]:
    return response.islower(), response.isupper(), response.istitle()


def _find_peak_proportion(
    table: SourceTable, column: str, stimulus_column: str, candidate_mask: pl.Expr, response_mask: pl.Expr
) -> float | None:
    """Return the highest proportion of `candidate_mask` rows in a bin of positions.

    Return None unless it is significantly higher than the lowest proportion and more than three times as high.
    """
    try:
        position = read_stimulus_positions(table, stimulus_column, candidate_mask | response_mask).position
        weights = find_row_weights(table, column, candidate_mask | response_mask, [stimulus_column])
    except InputError:
        return None  # The rows are not trials, or `map_columns` raises the same error.
    row_weight = weights.trial_count if weights else pl.lit(1)
    weighted_rows = table.frame.filter(candidate_mask | response_mask).select(
        position=position, chosen=candidate_mask * row_weight, trials=row_weight
    )
    position_totals = (
        table.collect_query(weighted_rows.group_by("position").sum())
        .drop_nulls()
        .filter(pl.col("trials") > 0)
        .sort("position")
    )
    if position_totals.is_empty():
        return None
    candidate_counts, trial_counts = bin_positions(
        position_totals.select("chosen", "trials").to_numpy().T.astype(np.float64)
    )
    proportions, overall_proportion = candidate_counts / trial_counts, candidate_counts.sum() / trial_counts.sum()
    max_index, min_index = proportions.argmax(), proportions.argmin()
    standard_error = np.sqrt(
        overall_proportion * (1 - overall_proportion) * (1 / trial_counts[max_index] + 1 / trial_counts[min_index])
    )
    # With few trials, a change from zero to a majority is sufficient evidence.
    is_dominant = (
        proportions[min_index] == 0
        and proportions[max_index] > _MAJORITY_PROPORTION
        and candidate_counts[max_index] >= _MIN_TRIALS
    )
    is_significant = is_dominant or proportions[max_index] - proportions[min_index] > _CRITICAL_Z * standard_error
    return (
        float(proportions[max_index])
        if is_significant and proportions[max_index] > 3 * proportions[min_index]
        else None
    )
