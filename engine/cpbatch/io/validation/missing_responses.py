"""Detection of missed trials, which experiment programs write as an empty cell or a code and score as incorrect."""

import re

import polars as pl

from cpbatch.io.columns import (
    count_values,
    find_role_column,
    has_values,
    is_empty,
    is_in,
    map_distinct_values,
    normalise_values,
    parse_label,
    parse_number,
)
from cpbatch.io.roles import PRAAT_COLUMNS, infer_role, normalise_name, split_screen_and_field
from cpbatch.io.source_table import SourceTable

# These codes can also be valid responses, as in a 1/-1 coding, so they mean missing only if two other responses exist.
# Spreadsheets may format -1 as (1) or 1-.
_MISSING_CODE_PATTERN = re.compile(r"-[0-9]+|\([0-9]+\)|[0-9]+-|999?|miss(ed)?|nr")
_MISSING_PHRASE_PATTERN = re.compile(r"timed?out|tooslow|missing|no(resp|response|answer|key|press)")
_RESPONSE_NAME_PATTERN = re.compile(
    r"(key|button)s?(press|pressed)?|pressedkey|(key|subj(ect)?|participant)?resp(onse)?(key|button)?|choice|chosen"
)
_TIME_NAME_PATTERN = re.compile(r"rt(ms)?|(reaction|response)time(ms)?|latency")
_MIN_GO_NO_GO_TRIALS, _MIN_MISSING_TRIALS = 8, 4
_MAX_RESPONSE_VALUES, _SAMPLE_ROWS = 8, 1000
NO_PRESS = "none"  # The --answer value that denotes no key press.


def is_response_name(column: str) -> bool:
    """Return whether experiment programs use the name `column` for the pressed key.

    This accepts more names than the aliases of the response role.
    """
    return infer_role(column) == "response" or bool(_RESPONSE_NAME_PATTERN.fullmatch(split_screen_and_field(column)[1]))


def is_time_name(column: str) -> bool:
    return bool(_TIME_NAME_PATTERN.fullmatch(split_screen_and_field(column)[1]))


def has_response(table: SourceTable, column: str) -> pl.Expr:
    """Return a mask of the rows where `column` is neither empty nor a missing-response code."""
    is_answered, is_response_event = ~is_empty(table, column), _build_response_event_mask(table)
    responses = list(count_values(table, column, is_response_event))
    if labels := list(table.reading.labels):
        # The syllable na is a response if --labels lists it. The match is case-sensitive, so NA is still missing.
        is_answered |= map_distinct_values(table, column, parse_label(table, column).is_in(labels)).fill_null(False)
    if is_response_event is not None:
        is_answered &= is_response_event
    missing_codes = [response for response in responses if _MISSING_PHRASE_PATTERN.fullmatch(normalise_name(response))]
    # Praat writes ? for an empty table cell.
    if "stimulus" in table.schema and set(table.schema) - {"listener"} <= PRAAT_COLUMNS:
        missing_codes += [response for response in responses if response == "?"]
    missing_codes += _find_missing_codes({*responses} - {*missing_codes})
    declared_responses = {*(value.strip().lower() for value in table.reading.different), *table.reading.answers}
    declared_responses |= {name.lower() for name in labels}
    missing_codes = [response for response in missing_codes if response not in declared_responses]
    return is_answered & ~is_in(table, column, missing_codes) if missing_codes else is_answered


def _build_response_event_mask(table: SourceTable) -> pl.Expr | None:
    """Return a mask of the response events in a Gorilla table, or None for other tables.

    Gorilla writes one row per event, and logs "audio started" as an incorrect response.
    """
    column_by_name = {normalise_name(name): name for name in table.scalar_columns}
    column = column_by_name.get("responsetype") or column_by_name.get("zonetype")
    if not (column and "eventindex" in column_by_name):
        return None
    event_types = [event_type for event_type in count_values(table, column) if event_type.startswith("response")]
    return is_in(table, column, event_types) if event_types else None


def _find_missing_codes(responses: set[str]) -> set[str]:
    """Return the missing-response codes among `responses`, provided that at least two other responses remain."""
    codes = set(filter(_MISSING_CODE_PATTERN.fullmatch, responses))
    if responses & {"hit", "hits"}:  # In signal detection terms, a miss is an incorrect response.
        codes -= {"miss", "missed"}
    # A rating scale is symmetric around zero, but -1 together with 0 and 1 is a missing code.
    if responses - codes == {"1"} or {"-2", "-1", "1", "2"} <= responses:
        codes -= {f"-{response}" for response in responses}
    return codes if len(responses - codes) >= 2 else set()


def is_go_no_go(table: SourceTable, column: str, trial_mask: pl.Expr, is_correct: pl.Expr | None) -> bool:
    """Return whether each listener uses a single key, so that no key press is the second response.

    `is_correct` masks the trials that the program scored as correct, or is None if there are no scores.
    """
    is_pressed = has_response(table, column)
    blank_count = table.count_rows(trial_mask & ~is_pressed)
    if not blank_count or 10 * blank_count < table.count_rows(trial_mask & is_pressed):
        return False
    key_groups = table.frame.filter(trial_mask & is_pressed).group_by(
        listener=find_role_column(table, "listener"), key=normalise_values(table, column)
    )
    listener_counts = (
        key_groups.len().group_by("listener").agg(modal_key_presses=pl.col("len").max(), presses=pl.col("len").sum())
    )
    modal_key_count, press_count = table.collect_query(
        listener_counts.select(pl.col("modal_key_presses", "presses").sum())
    ).row(0)
    if is_correct is not None and table.count_rows(trial_mask & ~is_pressed & is_correct):
        return bool(press_count and modal_key_count >= 0.9 * press_count)
    return bool(modal_key_count == press_count >= _MIN_GO_NO_GO_TRIALS and blank_count >= _MIN_GO_NO_GO_TRIALS)


def build_answered_mask(
    table: SourceTable, correct_column: str, is_correct: pl.Expr, stimulus_columns: list[str]
) -> pl.Expr:
    """Return a mask of the trials scored in `correct_column` that have a response, inferred from other columns."""
    is_scored = has_response(table, correct_column)
    time_columns = _filter_same_screen(correct_column, [name for name in table.scalar_columns if is_time_name(name)])
    has_response_time = (parse_number(table, time_columns[0]) > 0).fill_null(False) if time_columns else None
    response_column = _find_response_column(table, correct_column, is_correct) or _infer_response_column(
        table, correct_column, is_scored, is_correct, stimulus_columns
    )
    if response_column:
        if is_go_no_go(table, response_column, is_scored, is_correct):
            return is_scored
        is_answered = is_scored & _has_valid_response(
            table, response_column, is_correct, stimulus_columns, has_response_time
        )
        if time_columns:
            is_answered &= is_correct | (parse_number(table, time_columns[0]) != -1).fill_null(True)
        return is_answered
    # Analysts may also clear the response times of all errors, or of outliers regardless of correctness.
    if (
        has_response_time is not None
        and not table.count_rows(is_correct & ~has_response_time)
        and table.count_rows(is_scored & ~is_correct & has_response_time)
    ):
        return is_scored & has_response_time
    return is_scored


def _has_valid_response(
    table: SourceTable,
    response_column: str,
    is_correct: pl.Expr,
    stimulus_columns: list[str],
    has_response_time: pl.Expr | None = None,
) -> pl.Expr:
    """Return `has_response`, also excluding a missing code inferred from the scores, such as MATLAB's 0 or 9.

    A response is not a missing code merely because it is never scored correct: without identical pairs, the "same" key
    is never correct either.
    """
    is_answered = has_response(table, response_column)
    responses = count_values(table, response_column, is_answered)
    correct_responses = count_values(table, response_column, is_correct)
    # Most frequent first.
    never_correct_responses = [response for response in responses if response not in correct_responses]
    if len(responses) < 3 or not never_correct_responses:
        return is_answered
    missing_codes = []
    if has_response_time is not None and table.count_rows(is_answered & ~is_correct & has_response_time):
        timed_responses = count_values(table, response_column, has_response_time)
        missing_codes = [response for response in never_correct_responses if response not in timed_responses]
    # With three sounds, 0 may be the first button.
    if not missing_codes and len(stimulus_columns) < 3:
        if "9" in never_correct_responses and "8" not in responses:
            missing_codes = ["9"]
        elif never_correct_responses[-1] == "0" and (len(never_correct_responses) == 1 or len(responses) == 3):
            missing_codes = ["0"]
    return is_answered & ~is_in(table, response_column, missing_codes)


def _filter_same_screen(column: str, columns: list[str]) -> list[str]:
    """Return the `columns` from the same screen as `column`: Answer.ACC matches Answer.RESP, not Welcome.RESP."""
    screen = split_screen_and_field(column)[0]
    for target_screen in (screen, ""):
        if matches := [name for name in columns if split_screen_and_field(name)[0] == target_screen]:
            return matches
    return columns if len(columns) == 1 and not screen else []


def find_score_column(table: SourceTable, response_column: str) -> str | None:
    """Return the column that holds the program's score for `response_column`, or None."""
    score_columns = [
        name
        for name in table.scalar_columns
        if split_screen_and_field(name)[1] in ("corr", "acc", "correct", "iscorrect")
    ]
    return next((name for name in _filter_same_screen(response_column, score_columns) if has_values(table, name)), None)


def _find_response_column(table: SourceTable, correct_column: str, is_correct: pl.Expr) -> str | None:
    """Return the response column that `correct_column` scores, identified by name, or None."""
    if "response" in table.reading.columns:
        return find_role_column(table, "response")
    candidates = [name for name in table.scalar_columns if is_response_name(name) and name != correct_column]
    candidates = _filter_same_screen(
        correct_column, sorted(candidates, key=lambda name: normalise_name(name) != "response")
    )
    # A column that is empty on all correct trials belongs to another screen, and `answer` may be the answer key.
    correct_count = table.count_rows(is_correct)
    candidates = [name for name in candidates if not correct_count or has_values(table, name, is_correct)]
    return next(
        (name for name in candidates if table.count_rows(~has_response(table, name))), next(iter(candidates), None)
    )


def _infer_response_column(
    table: SourceTable, correct_column: str, is_scored: pl.Expr, is_correct: pl.Expr, stimulus_columns: list[str]
) -> str | None:
    """Return a response column identified by its contents, or None.

    The column has at most `_MAX_RESPONSE_VALUES` distinct values, determines the score together with
    `stimulus_columns`, and is empty only on incorrect trials.
    """
    listener_column = find_role_column(table, "listener")
    candidates = [
        name
        for name in table.scalar_columns
        if name not in (correct_column, listener_column, *stimulus_columns) and not infer_role(name)
    ]
    # A sample of the first rows excludes most columns, which avoids counting distinct values in a large table.
    sample = table.collect_query(table.frame.head(_SAMPLE_ROWS))
    candidates = [name for name in candidates if sample[name].n_unique() <= _MAX_RESPONSE_VALUES]
    if not candidates:
        return None
    # A response column has a value that occurs on errors but never on correct trials.
    scored_value_counts, correct_value_counts = (
        table.collect_query(table.frame.filter(row_mask).select(pl.selectors.by_name(candidates).n_unique()))
        for row_mask in (is_scored, is_correct)
    )
    trial_columns = [*stimulus_columns, *([listener_column] if listener_column else [])]
    for name in candidates:
        if not correct_value_counts[name][0] < scored_value_counts[name][0] <= _MAX_RESPONSE_VALUES:
            continue
        is_answered = _has_valid_response(table, name, is_correct, stimulus_columns)
        is_error, is_missing = is_scored & ~is_correct & is_answered, is_scored & ~is_answered
        if table.count_rows(is_correct & ~is_answered) or not (
            table.count_rows(is_error) and table.count_rows(is_missing)
        ):
            continue
        if not _is_score_determined_by(table, [*trial_columns, name], is_scored & is_answered, is_correct):
            continue
        # Points and outcomes are derived from the score, and have one error value per stimulus pair.
        is_derived = table.count_rows(is_missing) >= _MIN_MISSING_TRIALS and _is_score_determined_by(
            table, [name], is_scored, is_correct
        )
        if not is_derived or _has_shared_stimuli(table, is_error, is_missing, stimulus_columns):
            return name
    return None


def _is_score_determined_by(table: SourceTable, columns: list[str], row_mask: pl.Expr, is_correct: pl.Expr) -> bool:
    score_counts = table.frame.filter(row_mask).group_by(columns).agg(is_correct.n_unique().alias("\0scores"))
    return bool(table.collect_query(score_counts.select(pl.col("\0scores").max())).item() == 1)


def _has_shared_stimuli(
    table: SourceTable, first_mask: pl.Expr, second_mask: pl.Expr, stimulus_columns: list[str]
) -> bool:
    overlap = table.frame.group_by(stimulus_columns or pl.lit(0)).agg(
        (first_mask.any() & second_mask.any()).alias("\0both")
    )
    return bool(table.collect_query(overlap)["\0both"].any())
