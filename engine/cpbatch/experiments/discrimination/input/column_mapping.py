"""Mapping of every discrimination input form to position, distance, response counts and presentation order."""

import re

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.discrimination.input import responses
from cpbatch.experiments.discrimination.input.detection import FORCED_CHOICE, detect_forced_choice_task
from cpbatch.experiments.discrimination.input.pairs import StimulusPairs, find_stimulus_columns, locate_pairs
from cpbatch.experiments.discrimination.tables import LOWER_FIRST_COLUMNS
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import (
    count_values,
    create_missing_column_error,
    find_role_candidates,
    find_role_column,
    has_values,
    is_empty,
    parse_number,
)
from cpbatch.io.dataset import ColumnMapping
from cpbatch.io.hints import create_column_option
from cpbatch.io.roles import infer_role, normalise_name
from cpbatch.io.source_table import RowCheck, SourceTable
from cpbatch.io.validation.count_columns import apply_row_weights, find_row_weights, parse_k_of_n, parse_score_counts
from cpbatch.io.validation.missing_responses import (
    NO_PRESS,
    build_answered_mask,
    find_score_column,
    has_response,
    is_go_no_go,
)
from cpbatch.io.validation.response_type import (
    find_minimal_pair,
    find_single_sound_column,
    has_interior_peak,
    is_identification_curve,
    is_pair_column,
    is_scored_identification_curve,
    validate_not_answer_key,
)
from cpbatch.stats.scales import SCALE_COLUMN


def map_order_columns(table: SourceTable, response_mapping: ColumnMapping, pairs: StimulusPairs) -> ColumnMapping:
    """Map the counts of trials with the lower stimulus first, from two stimuli or a clean table's columns.

    The mapping has no values if the presentation order is unknown.
    """
    values, row_checks = {}, []
    columns = [column for name in LOWER_FIRST_COLUMNS if (column := find_role_column(table, name))]
    if len(columns) == len(LOWER_FIRST_COLUMNS):
        for (name, total_name), column in zip(LOWER_FIRST_COLUMNS.items(), columns, strict=True):
            values[name] = parse_number(table, column).cast(pl.Int64, strict=False)
            is_in_range = values[name].is_between(0, response_mapping.values[total_name]).fill_null(False)
            row_checks.append(
                RowCheck(
                    ~is_empty(table, column) & ~is_in_range, column, f"is not a count from 0 to that of {total_name}."
                )
            )
    # "Standard" and "deviant" are roles, and do not imply a presentation order.
    elif len(pairs.stimuli) == 2 and "standard" not in map(normalise_name, pairs.columns):
        values = {
            name: response_mapping.values[total_name] * (pairs.stimuli[0] < pairs.stimuli[1])
            for name, total_name in LOWER_FIRST_COLUMNS.items()
        }
    return ColumnMapping(columns, values, response_mapping.is_answered, row_checks)


def compute_order_effect() -> pl.Expr:
    """Return an expression for a listener's order effect on the rate of "different".

    The effect is the rate with the lower stimulus first minus the rate with the higher stimulus first. Only positions
    presented in both orders contribute, with Mantel-Haenszel weights, so the curve's shape cancels.
    """
    different, same = (pl.col(name) for name in LOWER_FIRST_COLUMNS)
    lower_first_trials, trials = different + same, pl.col("different") + pl.col("same")
    excess = (different * trials - pl.col("different") * lower_first_trials) / trials
    # A cumulative sum adds in row order, regardless of the thread count.
    total, weight = (
        terms.fill_null(0).cum_sum().last()
        for terms in (excess, lower_first_trials * (trials - lower_first_trials) / trials)
    )
    return (total / weight).fill_nan(None)


# Count tables use these names, but programs also use them for a running score, so they have the lowest priority.
_SCORE_COLUMN_PATTERN = re.compile("(n|num|prop|p)corr(ect)?|hits")
_MAX_GO_KEYS = 4


def map_columns(table: SourceTable) -> ColumnMapping:
    """Return the mapping from the columns of `table` to the values of the clean table."""
    table.reading.validate_no_labels()
    response_mapping, pairs = _map_responses_and_pairs(table)
    order_mapping, scale = map_order_columns(table, response_mapping, pairs), table.reading.hz_to
    constants: dict[str, str] = {SCALE_COLUMN: scale} if scale else {}
    if len(pairs.stimuli) > 2:
        role, column = _find_response_column(table)
        if role != "response" or not responses.has_same_different_labels(table, column, response_mapping.is_answered):
            constants[FORCED_CHOICE] = detect_forced_choice_task(
                table, pairs, response_mapping.is_answered, column if role == "response" else None
            )
    return ColumnMapping(
        [*response_mapping.columns, *pairs.columns, *order_mapping.columns],
        {"position": pairs.position, "distance": pairs.distance, **response_mapping.values, **order_mapping.values},
        response_mapping.is_answered,
        [*pairs.row_checks, *response_mapping.row_checks, *order_mapping.row_checks],
        response_mapping.exclusion_masks,
        (*pairs.interpretations, *response_mapping.interpretations),
        constants,
        pairs.name_pattern,
        pairs.continuum,
        row_weight=response_mapping.row_weight,
        asks_for_answer=pairs.position.is_not_null(),
    )


def _map_responses_and_pairs(table: SourceTable) -> tuple[ColumnMapping, StimulusPairs]:
    """Return the response mapping and the stimulus pairs of a table of counts or trials."""
    declared_columns = table.reading.columns
    if not (declared_columns.get("response") or declared_columns.get("correct")):
        same_column, different_column = find_role_column(table, "same"), find_role_column(table, "different")
        if (
            same_column
            and different_column
            and (has_values(table, same_column) or not has_values(table, different_column))
        ):
            count_mapping = responses.map_count_columns(table, different_column, same_column)
            pairs = locate_pairs(table, count_mapping.is_answered)
            if not any(
                role in normalise_name(name) for role in ("diff", "same") for name in (different_column, same_column)
            ):
                _raise_if_identification(table, "different", different_column, count_mapping, pairs)
            return count_mapping, pairs
    role, column = _find_response_column(table)
    stimulus_column_names = find_stimulus_columns(table)
    count_pair = None
    if role != "response" and not table.reading.different:
        # A total may include missed trials, which the count of errors does not.
        if role == "correct" and "total" not in declared_columns:
            count_pair = parse_score_counts(table, column)
        count_pair = count_pair or parse_k_of_n(table, column)
    if count_pair:
        pairs = locate_pairs(table, count_pair[0].trial_count + count_pair[1].trial_count > 0)
        response_mapping = responses.map_k_of_n_counts(role, *count_pair, pairs)
    elif role == "same":
        raise create_missing_column_error(
            table, "'different' or 'total'", t"Name the number of trials with {Option('column', 'total=NAME')}."
        )
    else:
        response_mapping, pairs = _map_trial_rows(table, role, column, stimulus_column_names)
    if role == "response":
        is_explicit_discrimination = responses.has_same_different_labels(table, column, response_mapping.is_answered)
    else:
        is_explicit_discrimination = role != "correct" and infer_role(column) == role
    if not is_explicit_discrimination:
        _raise_if_identification(table, role, column, response_mapping, pairs)
    return response_mapping, pairs


def _find_response_column(table: SourceTable) -> tuple[str, str]:
    """Return the role and the name of the column that holds the responses."""
    declared_columns = table.reading.columns
    # Next to a response column, a column named `different` usually describes the pair, not the response.
    declared_roles = [role for role in ("correct", "response", "different", "same") if declared_columns.get(role)]
    for role in declared_roles or ["response", "different", "correct", "same"]:
        column = find_role_column(table, role)
        # Skip an empty column only if a score column shows that there were responses.
        if column and (declared_columns.get(role) or has_values(table, column) or not _has_correct_trials(table)):
            break
    else:
        role = "correct"
        column = next((name for name in table.schema if _SCORE_COLUMN_PATTERN.fullmatch(normalise_name(name))), None)
    if column is None:
        hint = (
            t"Name the answers with {Option('column', 'response=NAME')}, or their counts with "
            t"{Option('column', 'different=NAME')}."
        )
        raise create_missing_column_error(table, "'response', 'different' or 'correct'", hint)
    score_columns = [name for name in table.schema if infer_role(name) == "correct" and name != column]
    if (
        score_columns
        and role not in declared_columns
        and normalise_name(column) in ("different", "isdifferent", "answer")
    ):
        raise InputError(
            t"{table.name}: beside '{score_columns[0]}', the column '{column}' could be what was answered or what was "
            t"right. Add {create_column_option(role, column)} or {create_column_option('correct', score_columns[0])}."
        )
    return role, column


def _has_correct_trials(table: SourceTable) -> bool:
    return any(table.count_rows(responses.is_correct(table, name)) for name in find_role_candidates(table, "correct"))


def _map_trial_rows(
    table: SourceTable, role: str, column: str, stimulus_column_names: list[str]
) -> tuple[ColumnMapping, StimulusPairs]:
    """Return the response mapping and the stimulus pairs of a table with one response per row."""
    reading = table.reading
    if role == "correct":
        response_mask = build_answered_mask(table, column, responses.is_correct(table, column), stimulus_column_names)
    else:
        response_mask = has_response(table, column)
    if role == "response" and (
        response_mapping := _detect_go_no_go_mapping(table, column, response_mask, stimulus_column_names)
    ):
        return response_mapping, locate_pairs(table, response_mapping.is_answered)
    pairs = locate_pairs(table, response_mask)
    is_choice = len(pairs.stimuli) > 2
    if reading.different and (role == "correct" or is_choice):
        raise InputError(
            t"{Option('different')} does not apply to {table.name}: a trial that is right counts as different. See "
            t"{Option('answer')}."
        )
    if reading.intervals and not is_choice and role != "correct":
        raise InputError(
            t"{Option('answer')} is for trials of three or four stimuli, which {table.name} lacks. Use "
            t"{Option('different')}."
        )
    weights = find_row_weights(table, column, response_mask, stimulus_column_names)
    if role not in reading.columns and not weights:
        validate_not_answer_key(
            table,
            role,
            column,
            response_mask,
            stimulus_column_names,
            pairs.odd_interval if is_choice else pairs.distance == 0,
        )
    if role == "correct":
        response_mapping = responses.map_scores(table, column, response_mask, pairs)
    elif is_choice and role == "response":
        response_mapping = responses.map_interval_choices(
            table, column, response_mask, pairs, weights.trial_count if weights else pl.lit(1)
        )
    elif role == "different" and not reading.different:
        response_mapping = responses.map_boolean_responses(table, column, response_mask)
    else:
        response_mapping = responses.map_responses(table, column, response_mask)
    return apply_row_weights(response_mapping, weights) if weights else response_mapping, pairs


def _detect_go_no_go_mapping(
    table: SourceTable, column: str, is_pressed: pl.Expr, stimulus_column_names: list[str]
) -> ColumnMapping | None:
    """Return the go/no-go mapping, or None for a two-key task, where no key press is a missing response."""
    is_declared = NO_PRESS in table.reading.answers
    if not stimulus_column_names or (len(count_values(table, column)) > _MAX_GO_KEYS and not is_declared):
        return None
    is_trial = pl.all_horizontal(~is_empty(table, name) for name in stimulus_column_names)
    correct_mask = None
    if score_column := find_score_column(table, column):
        # Rows of non-trial screens have no score.
        is_trial &= ~is_empty(table, score_column)
        correct_mask = responses.is_correct(table, score_column)
    if not (is_declared or is_go_no_go(table, column, is_trial, correct_mask)):
        return None
    is_confirmed_by_scores = correct_mask is not None and bool(table.count_rows(is_trial & ~is_pressed & correct_mask))
    return responses.map_go_no_go_responses(table, column, is_trial, is_pressed, is_confirmed_by_scores)


def _raise_if_identification(
    table: SourceTable, role: str, column: str, response_mapping: ColumnMapping, pairs: StimulusPairs
) -> None:
    """Raise `InputError` if `table` appears to hold identification data.

    Two response keys and a position are ambiguous, and a peak in the rate of one label would be meaningless.
    """
    has_distance = any(name in pairs.columns for name in find_role_candidates(table, "distance"))
    if has_distance or (len(pairs.stimuli) > 1 and len(pairs.columns) > 1):
        return
    different, same = response_mapping.values["different"], response_mapping.values["same"]
    curve_arguments = table, pairs.position, different, different + same
    sound_column = (
        None if pairs.stimuli else find_single_sound_column(table, response_mapping.is_answered, pairs.position)
    )
    # Some labs store both sounds of a trial in one file.
    if sound_column and not (role == "correct" and has_interior_peak(*curve_arguments)):
        evidence = f"the column '{sound_column}' names one sound for each trial"
        hint = create_column_option("stimulus")
    elif table.reading.experiment:
        return
    else:
        is_pair = bool(pairs.stimuli) and is_pair_column(table, pairs.columns[0], response_mapping.is_answered)
        if role == "response" and (
            labels := find_minimal_pair(count_values(table, column, response_mapping.is_answered))
        ):
            evidence = f"the answers {format_truncated_list(labels)} in the column '{column}' look like labels"
        elif is_pair:
            return
        elif (role == "response" or infer_role(column) != role) and is_identification_curve(*curve_arguments):
            evidence = f"the column '{column}' changes from one answer to the other along the continuum"
        else:
            if role == "correct":
                _raise_if_identification_scores(table, column, pairs.position, different, different + same)
            return
        hint = Option("experiment", "discrimination")
    option_suffix = t" in place of {Option('different')}" if table.reading.different else ""
    raise InputError(
        t"{table.name}: {evidence}. This looks like identification (labelling), which is not discrimination data. If "
        t"it is, add {Option('experiment', 'identification')}{option_suffix}. If listeners did compare two sounds, add "
        t"{hint}."
    )


def _raise_if_identification_scores(
    table: SourceTable, column: str, position: pl.Expr, correct_count: pl.Expr, trial_count: pl.Expr
) -> None:
    """Raise `InputError` if the scores in `column` have the shape of scored identification responses.

    Those are highest at one or both ends of the continuum, whereas discrimination is highest in the interior.
    """
    if is_scored_identification_curve(table, position, correct_count, trial_count):
        shape_description = "is high at both ends of the continuum and falls between them"
    elif is_identification_curve(table, position, correct_count, trial_count):
        shape_description = "changes from one value to the other along the continuum"
    else:
        return
    raise InputError(
        t"{table.name}: the column '{column}' {shape_description}, as in identification (labelling). If each trial had "
        t"one sound, add {Option('experiment', 'identification')}, and name the labels that were given with "
        t"{Option('column', 'response=NAME')}. If listeners compared sounds, add "
        t"{Option('experiment', 'discrimination')}."
    )
