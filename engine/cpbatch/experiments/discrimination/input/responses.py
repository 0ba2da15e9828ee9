"""Mapping of responses to "different" and "same" counts, from labels, keys, scores or interval choices."""

import unicodedata
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from cpbatch.errors import InputError, Message, Option, join_messages
from cpbatch.experiments.discrimination.input.pairs import StimulusPairs
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import (
    count_values,
    find_column_by_name,
    find_role_column,
    is_empty,
    is_in,
    map_distinct_values,
    normalise_values,
)
from cpbatch.io.dataset import ColumnMapping
from cpbatch.io.hints import create_repeated_option, create_verbatim_option, create_where_option
from cpbatch.io.source_table import COUNT, RowCheck, SourceTable
from cpbatch.io.validation.count_columns import CountColumn, create_count_mapping, parse_count_column
from cpbatch.io.validation.missing_responses import NO_PRESS

_RESPONSE_CODES = {"different": True, "diff": True, "same": False}
_BOOLEAN_CODES = {"true": True, "false": False, "1": True, "0": False}
_SCORE_CODES = {**_BOOLEAN_CODES, "correct": True, "incorrect": False, "wrong": False}
_MIN_TRIALS_TO_VALIDATE = 20  # With fewer trials, an unexpected response pattern may be chance.


def _build_trial_mapping(
    columns: list[str],
    has_response: pl.Expr,
    is_different: pl.Expr,
    row_checks: list[RowCheck],
    interpretation: str,
    exclusions: Mapping[str, pl.Expr] = {},
) -> ColumnMapping:
    """Return the mapping for one trial per row. `exclusions` maps each reason to a mask of excluded rows."""
    is_different = is_different.fill_null(False)
    values = {
        "different": (has_response & is_different).cast(pl.Int64),
        "same": (has_response & ~is_different).cast(pl.Int64),
    }
    return ColumnMapping(columns, values, has_response, row_checks, exclusions, (f"answers: {interpretation}",))


def _decode_column(
    table: SourceTable, column: str, has_response: pl.Expr, codes: dict[str, bool], message: Message
) -> tuple[pl.Expr, RowCheck]:
    """Return `column` decoded to booleans by `codes`, and a row check that rejects any other value."""
    is_true = is_in(table, column, [code for code in codes if codes[code]])
    return is_true, RowCheck(has_response & ~is_in(table, column, list(codes)), column, message)


def is_correct(table: SourceTable, column: str) -> pl.Expr:
    return is_in(table, column, [code for code, code_value in _SCORE_CODES.items() if code_value])


def has_same_different_labels(table: SourceTable, column: str, has_response: pl.Expr) -> bool:
    """Return whether the responses in `column` are "same" and "different", literally or through --answer."""
    declared_values = {value for value, category in table.reading.answers.items() if category in _RESPONSE_CODES}
    return bool(declared_values or count_values(table, column, has_response).keys() & _RESPONSE_CODES.keys())


def map_boolean_responses(table: SourceTable, column: str, has_response: pl.Expr) -> ColumnMapping:
    is_different, row_check = _decode_column(
        table,
        column,
        has_response,
        _BOOLEAN_CODES,
        "is not true/false or 1/0. Counts need a column 'same' or 'total' as well.",
    )
    return _build_trial_mapping([column], has_response, is_different, [row_check], "1 or true is different")


def map_scores(table: SourceTable, column: str, has_response: pl.Expr, pairs: StimulusPairs) -> ColumnMapping:
    """Map a column of scores: a correct trial is "different", or "same" if its pair is identical."""
    correct, row_check = _decode_column(
        table,
        column,
        has_response,
        _SCORE_CODES,
        t"is not true/false or 1/0. If it counts correct trials, name their total with "
        t"{Option('column', 'total=NAME')}.",
    )
    is_identical = (pairs.distance == 0).fill_null(False)
    if len(pairs.stimuli) > 2:
        return _build_forced_choice_mapping(
            column, has_response, correct, pairs, [row_check], "a correct trial is different"
        )
    has_distance = pairs.stimuli or find_role_column(table, "distance")
    interpretation = (
        "or same if the pair is identical" if has_distance else "since without stimuli every pair is taken to differ"
    )
    return _build_trial_mapping(
        [column], has_response, correct != is_identical, [row_check], f"a correct trial is different, {interpretation}"
    )


def _build_forced_choice_mapping(
    column: str,
    has_response: pl.Expr,
    correct: pl.Expr,
    pairs: StimulusPairs,
    row_checks: list[RowCheck],
    interpretation: str,
) -> ColumnMapping:
    has_odd_interval = pairs.odd_interval.is_not_null()
    return _build_trial_mapping(
        [column],
        has_response & has_odd_interval,
        correct,
        row_checks,
        interpretation,
        {"no odd stimulus": has_response & ~has_odd_interval},
    )


def map_responses(table: SourceTable, column: str, has_response: pl.Expr) -> ColumnMapping:
    """Map a column of two response values, using --different and --answer to identify "different"."""
    different_values = [unicodedata.normalize("NFC", value).strip().lower() for value in table.reading.different]
    declared_codes = {
        value: _RESPONSE_CODES[category]
        for value, category in table.reading.answers.items()
        if category in _RESPONSE_CODES
    }
    different_values += [value for value in declared_codes if declared_codes[value]]
    response_counts = count_values(table, column, has_response)
    if (
        len(different_values) == 1
        and different_values[0] not in {*response_counts, *_RESPONSE_CODES}
        and (key_column := find_column_by_name(table, different_values[0]))
    ):
        return _map_counterbalanced_keys(table, column, key_column, has_response)
    # If --different names the label "same", the labels are swapped, so the default codes do not apply.
    codes = (
        ({} if "same" in different_values else _RESPONSE_CODES) | dict.fromkeys(different_values, True) | declared_codes
    )
    unknown_responses = [response for response in response_counts if response not in codes]
    if different_values and unknown_responses and not any(codes.get(response) is False for response in response_counts):
        if len(unknown_responses) > 1 and not response_counts.keys() & different_values:
            raise InputError(
                t"{create_verbatim_option('different', different_values[0])}: {_format_column_source(table, column)} "
                t"has only {_format_response_counts(response_counts)}. Name one of those."
            )
        codes[unknown_responses[0]] = False
    elif unknown_responses and len(unknown_responses) == len(response_counts):
        raise _create_ambiguous_response_error(table, column, response_counts)
    interpretation = ", ".join(
        f"'{response}' is {'different' if codes[response] else 'same'}"
        for response in response_counts
        if response in codes
    )
    message = (
        t"is not an answer: {interpretation}, and there can be no third. Correct it, or leave such rows out with "
        t"{Option('where')}."
    )
    is_different, row_check = _decode_column(table, column, has_response, codes, message)
    return _build_trial_mapping([column], has_response, is_different, [row_check], interpretation)


def map_go_no_go_responses(
    table: SourceTable, column: str, is_trial: pl.Expr, is_pressed: pl.Expr, is_confirmed_by_scores: bool
) -> ColumnMapping:
    """Map a go/no-go task, in which a key press is one response and no press is the other.

    `is_confirmed_by_scores` means that a score column marks some trials without a press as correct.
    """
    response_counts, reading = count_values(table, column, is_trial & is_pressed), table.reading
    different_values = {value.strip().lower() for value in reading.different}
    no_press_is_different = _RESPONSE_CODES.get(reading.answers.get(NO_PRESS, ""))
    if (
        no_press_is_different is None
        and is_confirmed_by_scores
        and response_counts.keys() & {*different_values, *_RESPONSE_CODES}
    ):
        no_press_is_different = "same" in response_counts
    if no_press_is_different is None:
        raise InputError(
            t"{_format_column_source(table, column)} has only {_format_response_counts(response_counts)} and "
            t"{table.count_rows(is_trial & ~is_pressed):,} trials without a key press, as in a go/no-go task. If not "
            t"pressing is an answer, add {Option('answer', 'none=same')} or {Option('answer', 'none=different')}. If "
            t"those trials were missed, add {create_where_option(column, '!=')}."
        )
    key_counts = (
        table.frame.filter(is_trial & is_pressed)
        .group_by(listener=find_role_column(table, "listener"), key=normalise_values(table, column))
        .len()
    )
    modal_key_query = key_counts.sort("len", "key").group_by("listener").agg(pl.col("key").last())
    modal_keys = table.collect_query(modal_key_query)["key"].to_list()
    message = t"is a second key in a go/no-go task. Correct it, or leave such rows out with {Option('where')}."
    row_check = RowCheck(is_trial & is_pressed & ~is_in(table, column, modal_keys), column, message)
    interpretation = (
        "a key press is same, and none is different"
        if no_press_is_different
        else "a key press is different, and none is same"
    )
    return _build_trial_mapping([column], is_trial, is_pressed != no_press_is_different, [row_check], interpretation)


def _format_column_source(table: SourceTable, column: str) -> str:
    """Format `table.name`, the number of other input files and `column` for an error whose counts span all files."""
    other_file_count = len(table.origins) - 1
    return f"{table.name}{f' and {other_file_count:,} more' if other_file_count else ''}, column '{column}'"


def _format_response_counts(response_counts: dict[str, int]) -> str:
    return format_truncated_list(
        [f"'{response[:40]}' ({count:,})" for response, count in response_counts.items()], 8, quoted=False
    )


def _create_ambiguous_response_error(table: SourceTable, column: str, response_counts: dict[str, int]) -> InputError:
    options = join_messages(" or ", (Option("different", response) for response in list(response_counts)[:2]))
    hint = (
        t" Only two can be answers: leave out the other rows with {Option('where')}."
        if len(response_counts) > 2
        else ""
    )
    return InputError(
        t"{_format_column_source(table, column)} has the answers {_format_response_counts(response_counts)}. Say which "
        t"means different: add {options}, or {Option('different', 'COLUMN')} if a column gives each listener's "
        t"key.{hint} If these are labels for single sounds, add {Option('experiment', 'identification')} instead."
    )


def _map_counterbalanced_keys(table: SourceTable, column: str, key_column: str, has_response: pl.Expr) -> ColumnMapping:
    """Map counterbalanced responses, where `key_column` holds the key that means "different" in each row."""
    response, key = (map_distinct_values(table, name, normalise_values(table, name)) for name in (column, key_column))
    response_counts = count_values(table, column, has_response)
    non_key_counts = table.collect_query(
        table.frame.filter(has_response & (response != key)).group_by(key.alias("key"), response.alias("answer")).len()
    )
    same_responses = non_key_counts.sort("len", "answer").group_by("key").agg(pl.col("answer").last())
    is_third_response = (response != key) & (
        response
        != key.replace_strict(same_responses["key"], same_responses["answer"], default=None, return_dtype=pl.String)
    )
    row_checks = [
        RowCheck(
            has_response & ~key.is_in(list(response_counts)).fill_null(False),
            key_column,
            f"is not one of the answers {format_truncated_list(list(response_counts))}. Give the key for different.",
        ),
        RowCheck(
            has_response & is_third_response,
            column,
            t"is a third answer. Correct it, or leave such rows out with {Option('where')}.",
        ),
    ]
    return _build_trial_mapping(
        [column, key_column],
        has_response,
        response == key,
        row_checks,
        f"different is the key in column '{key_column}'",
    )


def map_interval_choices(
    table: SourceTable, column: str, has_response: pl.Expr, pairs: StimulusPairs, weight: pl.Expr
) -> ColumnMapping:
    """Map responses that name the odd interval of three or four, or the pair of intervals that contains it."""
    stimulus_count, odd_interval, declared_intervals = len(pairs.stimuli), pairs.odd_interval, table.reading.intervals
    is_scorable = has_response & odd_interval.is_not_null()
    response_counts = count_values(table, column, is_scorable)
    if response_counts and response_counts.keys() <= _RESPONSE_CODES.keys():
        return map_responses(table, column, has_response)
    intervals = declared_intervals or {str(n): {n} for n in range(1, stimulus_count + 1)}
    observed_odd_intervals = set(
        table.collect_query(table.frame.filter(is_scorable).select(odd_interval.unique())).to_series()
    )
    chosen_intervals = {n for response in response_counts for n in intervals.get(response, ())}
    if stimulus_count == 4 and chosen_intervals <= {1, 2} and observed_odd_intervals - {1, 2}:
        intervals = {
            response: {m for n in response_intervals for m in (2 * n - 1, 2 * n)}
            for response, response_intervals in intervals.items()
        }
        chosen_intervals = {n for response in response_counts for n in intervals.get(response, ())}
    correct = pl.any_horizontal(
        is_in(table, column, [response]) & odd_interval.is_in(list(response_intervals))
        for response, response_intervals in intervals.items()
    )
    sums = table.frame.select(trials=(weight * is_scorable).sum(), correct=(weight * (is_scorable & correct)).sum())
    trial_count, correct_count = table.collect_query(sums).row(0)
    # In AXB and ABX the response often names the stimulus that matches X, which is not the odd interval.
    is_match_response = (
        not declared_intervals
        and stimulus_count == 3
        and len(observed_odd_intervals) == 2
        and 2 * correct_count < trial_count
    )
    if (response_counts and not chosen_intervals) or (
        trial_count >= _MIN_TRIALS_TO_VALIDATE and (observed_odd_intervals - chosen_intervals or is_match_response)
    ):
        contingency_table = table.collect_query(
            table.frame.filter(is_scorable)
            .group_by(normalise_values(table, column), odd_interval.alias("\0odd"))
            .agg((weight * is_scorable).sum().alias(COUNT))
        )
        modal_intervals = (
            contingency_table.sort(COUNT, "\0odd").group_by(column).agg(pl.col("\0odd").last()).sort(column).head(4)
        )
        answer_option = create_repeated_option(
            "answer", [f"{response}={n}" for response, n in modal_intervals.iter_rows()]
        )
        raise InputError(
            t"{_format_column_source(table, column)} has the answers {_format_response_counts(response_counts)}, which "
            t"don't seem to be the number of the odd sound ({', '.join(map(str, sorted(observed_odd_intervals)))}). "
            t"Say which sound each answer calls odd. The listeners do best with {answer_option}; or use "
            t"{Option('column', 'correct=NAME')}."
        )
    row_check = RowCheck(
        is_scorable & ~is_in(table, column, list(intervals)),
        column,
        t"names no interval. Add {Option('answer', 'VALUE=INTERVAL')} for each answer.",
    )
    return _build_forced_choice_mapping(
        column,
        has_response,
        correct,
        pairs,
        [row_check],
        f"choosing the odd one of {stimulus_count} sounds is different ({correct_count:,} of {trial_count:,})",
    )


def map_count_columns(table: SourceTable, different_column: str, same_column: str) -> ColumnMapping:
    has_counts = ~(is_empty(table, different_column) & is_empty(table, same_column))
    different, same = (parse_count_column(table, column, has_counts) for column in (different_column, same_column))
    return create_count_mapping({"different": different, "same": same})


def map_k_of_n_counts(
    role: str, role_count: CountColumn, complement_count: CountColumn, pairs: StimulusPairs
) -> ColumnMapping:
    """Map k-of-n counts: `role_count` counts the responses of `role`, and `complement_count` all others."""
    interpretation = (
        f"answers: '{role_count.column}' counts those that are {role}, and '{complement_count.column}' tells the rest"
    )
    mapping = create_count_mapping({"different": role_count, "same": complement_count}, interpretation)
    is_same = (pairs.distance == 0).fill_null(False) if role == "correct" else pl.lit(role == "same")
    values = {
        "different": pl.when(is_same).then(complement_count.trial_count).otherwise(role_count.trial_count),
        "same": pl.when(is_same).then(role_count.trial_count).otherwise(complement_count.trial_count),
    }
    return replace(mapping, values=values)
