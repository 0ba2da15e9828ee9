"""Detection of identification data: tables of labels for single stimuli.

A table that could equally be discrimination data is assigned to the discrimination experiment, whose error message
names both interpretations.
"""

import re
from contextlib import suppress

import polars as pl

from cpbatch.errors import InputError
from cpbatch.experiments.base import MatchLevel
from cpbatch.experiments.identification.input.column_mapping import find_k_column, find_label_count_columns
from cpbatch.experiments.identification.input.missing_responses import find_ambiguous_responses
from cpbatch.experiments.identification.input.parsing import find_stimulus_column, read_stimulus_positions
from cpbatch.io.columns import (
    count_values,
    find_role_candidates,
    find_role_column,
    has_values,
    is_in,
    parse_number,
)
from cpbatch.io.files import InputSources, is_saved_by_check
from cpbatch.io.roles import infer_role, infer_roles
from cpbatch.io.source_table import SourceTable
from cpbatch.io.transforms.row_filters import apply_where_conditions
from cpbatch.io.validation.missing_responses import has_response
from cpbatch.io.validation.response_type import (
    find_minimal_pair,
    find_single_sound_column,
    is_identification_curve,
    is_pair_column,
)

_DISCRIMINATION_RESPONSES = {"same", "different", "diff"}
# Single letters are usually response keys, but these pairs are the endpoints of common continua.
_CONSONANT_CONTRASTS = [set(pair) for pair in ("bp", "dt", "gk", "bd", "dg", "pt", "tk", "bw", "sz", "fv", "mn", "fs")]
_MAX_INTERVALS = 4
_VOWELS = set("aeiou")
_KEY_CODE_PATTERN = re.compile(
    r"[\x00-\x7f]|[-+0-9.,]+|(arrow)?(left|right|up|down)(arrow|shift|ctrl)?|[lr](shift|ctrl|alt)|space|return|enter"
    r"|yes|no|true|false|first|second|(key|button|btn|num|numpad)[\W_]?.|\{.*\}"
)


def detect_identification(table: SourceTable) -> MatchLevel:
    """Return the strength of the evidence that `table` contains identification data."""
    reading = table.reading
    if reading.labels:
        return MatchLevel.CERTAIN
    if reading.different or _DISCRIMINATION_RESPONSES & set(reading.answers.values()):
        return MatchLevel.NONE
    # The column mapping of the selected experiment reports any input errors.
    with suppress(InputError):
        # A file may contain both tasks, with --where selecting one.
        (table,) = apply_where_conditions(
            InputSources([table], {}, [], {}, []), lambda table, column: pl.lit(False)
        ).tables
        return _classify_table(table)
    return MatchLevel.NONE


def _classify_table(table: SourceTable) -> MatchLevel:
    roles = infer_roles(table.schema, table.reading.columns)
    if _has_non_empty_role_column(table, "distance") or (
        _has_non_empty_role_column(table, "stimulus1") and _has_non_empty_role_column(table, "stimulus2")
    ):
        return MatchLevel.NONE
    if table.reading.has_label_responses:
        return MatchLevel.CERTAIN
    stimulus_column, response_column = find_stimulus_column(table), find_role_column(table, "response")
    if response_column is None:
        if roles & {"correct", "different", "same"}:
            return MatchLevel.NONE
        if (
            stimulus_column
            and not _has_pair_names(table, stimulus_column)
            and (find_label_count_columns(table, stimulus_column) or find_k_column(table, stimulus_column))
        ):
            return MatchLevel.LIKELY
        return MatchLevel.PARTIAL if stimulus_column else MatchLevel.NONE
    response_mask = has_response(table, response_column)
    responses = list(count_values(table, response_column, response_mask))
    if _DISCRIMINATION_RESPONSES & set(responses) or not responses:
        return MatchLevel.NONE
    if stimulus_column is None:
        return MatchLevel.POSSIBLE if _is_label_set(responses) else MatchLevel.PARTIAL
    if _has_pair_names(table, stimulus_column):
        return MatchLevel.NONE
    # On a continuum from la or ma, the only other response may be the syllable na.
    if any(map(str.isalpha, find_ambiguous_responses(table, response_column, stimulus_column))):
        return MatchLevel.LIKELY
    path = table.origins[0].path
    if infer_role(stimulus_column) == "stimulus" and "position" not in table.reading.columns:
        return MatchLevel.LIKELY
    if _is_label_set(responses) or (path and is_saved_by_check(path)):
        return MatchLevel.LIKELY
    # No discrimination task has this many numeric responses. `map_columns` reads them as counts or raises an error.
    if (
        len(responses) > _MAX_INTERVALS
        and table.count_rows(response_mask & parse_number(table, response_column).is_null()) == 0
    ):
        return MatchLevel.LIKELY
    position = read_stimulus_positions(table, stimulus_column, response_mask).position
    if find_single_sound_column(table, response_mask, position):
        return MatchLevel.LIKELY
    # The words may mean same and different in another language, but the rates of those are not monotonic in position.
    has_word_responses = not any(map(_KEY_CODE_PATTERN.fullmatch, responses[:2]))
    response_indicators = (is_in(table, response_column, [response]).cast(pl.Int64) for response in responses[:3])
    if has_word_responses and any(
        is_identification_curve(table, position, indicator, response_mask.cast(pl.Int64))
        for indicator in response_indicators
    ):
        return MatchLevel.LIKELY
    return MatchLevel.NONE


def _has_non_empty_role_column(table: SourceTable, role: str) -> bool:
    return any(has_values(table, column) for column in find_role_candidates(table, role))


def _has_pair_names(table: SourceTable, column: str) -> bool:
    """Return whether `column` has names of stimulus pairs.

    This is false for a position column, whose cells are single numbers, possibly with a decimal comma.
    """
    if infer_role(column) != "stimulus" and "stimulus" not in table.reading.columns:
        return False
    response_column = find_role_column(table, "response")
    return is_pair_column(table, column, has_response(table, response_column) if response_column else pl.lit(True))


def _is_label_set(responses: list[str]) -> bool:
    """Return whether `responses` include a consonant contrast, an IPA symbol or a minimal pair, or are all vowels."""
    response_set = set(responses)
    has_phoneme_contrast = any(pair <= response_set for pair in _CONSONANT_CONTRASTS) or (
        len(response_set) > 1 and response_set <= _VOWELS
    )
    has_ipa_symbol = any(len(response) == 1 and "\u0250" <= response <= "\u02af" for response in responses)
    return has_phoneme_contrast or has_ipa_symbol or find_minimal_pair(responses) is not None
