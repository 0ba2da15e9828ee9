"""Merging of jsPsych's rows, one per screen, into one row per trial."""

from dataclasses import replace

import polars as pl

from cpbatch.io.columns import find_column_by_name, find_role_column, is_empty, parse_text
from cpbatch.io.roles import SOUND_FILE_PATTERN
from cpbatch.io.source_table import ORIGIN, ROW, SourceTable
from cpbatch.io.validation.missing_responses import NO_PRESS, has_response

_TRIAL_INDEX, _IS_SOUND, _IS_ANSWERED = "\0trial", "\0sound", "\0answered"
_IN_TRIAL, _TRIAL_OFFSET, _IS_LAST_SOUND = "\0in trial", "\0trial offset", "\0last sound"


def merge_jspsych_screens(table: SourceTable) -> SourceTable:
    """Merge each jsPsych response row with the preceding sound rows, taking each column's last non-empty value.

    jsPsych writes one row per screen. A trial has the modal number of sounds, and its response follows within the modal
    number of screens or at a prompt. These counts distinguish a trial from a preceding missed trial, and from a key
    press during instructions or a break.
    """
    type_column = find_column_by_name(table, "trial_type")
    # Adaptation data have exposure sounds without a response.
    if (
        not type_column
        or (find_role_column(table, "phase") and find_role_column(table, "stop"))
        or not (response_column := find_role_column(table, "response"))
    ):
        return table
    stimulus_column, listener_column = find_role_column(table, "stimulus"), find_role_column(table, "listener")
    is_sound = parse_text(table, type_column).str.contains("(?i)audio")
    if stimulus_column:
        is_sound |= parse_text(table, stimulus_column).str.contains(SOUND_FILE_PATTERN)
    if not table.count_rows(is_sound):
        return table
    is_answered = has_response(table, response_column)
    is_trial_start = is_answered.shift() | pl.any_horizontal(
        pl.col(key) != pl.col(key).shift() for key in (ORIGIN, listener_column) if key
    )
    rows = table.frame.collect().with_columns(
        is_sound.fill_null(False).alias(_IS_SOUND), is_answered.alias(_IS_ANSWERED)
    )
    remaining_sounds = pl.col(_IS_SOUND).cum_sum(reverse=True).over(_TRIAL_INDEX)
    rows = rows.with_columns(is_trial_start.fill_null(True).cum_sum().alias(_TRIAL_INDEX))
    rows = rows.with_columns(
        pl.col(_IS_SOUND).sum().over(_TRIAL_INDEX).alias("\0sounds"),
        (remaining_sounds == 0).sum().over(_TRIAL_INDEX).alias("\0screen lag"),
    )
    answered_trials = rows.filter(pl.col(_IS_ANSWERED) & (pl.col("\0sounds") > 0))
    if answered_trials.is_empty():
        return table
    sound_count, max_screen_lag = answered_trials.select(
        pl.col("\0sounds").mode().min(), pl.col("\0screen lag").mode().max()
    ).row(0)
    screen_columns = [type_column, *([stimulus_column] if stimulus_column else [])]
    is_on_time = (pl.col("\0screen lag") <= max_screen_lag) | _is_late_response(
        rows, screen_columns, response_column, sound_count, max_screen_lag
    )
    is_complete = (pl.col(_IS_ANSWERED) & is_on_time).any().over(_TRIAL_INDEX) & (pl.col("\0sounds") >= sound_count)
    is_in_trial = is_complete & (pl.col(_IS_ANSWERED) | pl.col(_IS_SOUND) & (remaining_sounds <= sound_count))
    rows = rows.with_columns(
        ((remaining_sounds - 1) // sound_count).alias(_TRIAL_OFFSET),
        ((remaining_sounds - 1) % sound_count == 0).alias(_IS_LAST_SOUND),
        is_in_trial.alias(_IN_TRIAL),
    )
    trial_keys = [pl.col(_TRIAL_INDEX)]
    is_go_no_go = NO_PRESS in table.reading.answers
    if is_go_no_go:
        # Sounds without a key press are also trials, so they are grouped backwards from the next key press.
        trial_keys.append(pl.when(~pl.col(_IN_TRIAL)).then(_TRIAL_OFFSET).alias(_TRIAL_OFFSET))
    is_member = pl.col(_IN_TRIAL) | (pl.col(_IS_SOUND) & ~pl.col(_IS_ANSWERED) & is_go_no_go)
    trial_rows, other_rows = rows.filter(is_member), rows.filter(~is_member)
    aggregations = {column: pl.col(column).filter(~is_empty(table, column)).last() for column in table.schema}
    if stimulus_column:
        aggregations[stimulus_column] = pl.col(stimulus_column).filter(_IS_SOUND).cast(pl.String).str.join(",")
    trials = trial_rows.group_by(trial_keys, maintain_order=True).agg(pl.col(ORIGIN, ROW).last(), **aggregations)
    trials = trials.drop(_TRIAL_INDEX, _TRIAL_OFFSET, strict=False)
    no_response_rows = other_rows.filter(~pl.col(_IS_ANSWERED)).select(trials.columns)
    retained_rows = no_response_rows.clear() if is_go_no_go else no_response_rows
    excluded_counts = {
        "sound, joined to its answer": trial_rows.height - trials.height,
        "key press that follows no trial": other_rows.height - no_response_rows.height,
        "screen without a sound": no_response_rows.height - retained_rows.height,
    }
    # A missed trial is counted at its last sound. A sound that is in no answered trial is no test stimulus.
    last_sounds = other_rows.filter(_IS_SOUND, pl.col(_IS_LAST_SOUND), ~pl.col(_IS_ANSWERED))
    if stimulus_column:
        last_sounds = last_sounds.join(trial_rows, on=stimulus_column, how="semi")
    row_id = pl.col(ORIGIN).cast(pl.Int64) * 2**32 + pl.col(ROW)
    return replace(table, is_missed_trial=row_id.is_in(last_sounds.select(row_id).to_series().implode())).with_frame(
        pl.concat([trials, retained_rows], how="vertical_relaxed").sort(ORIGIN, ROW).lazy(), excluded_counts
    )


def _is_late_response(
    rows: pl.DataFrame, screen_columns: list[str], response_column: str, sound_count: int, max_screen_lag: int
) -> pl.Expr:
    """Return a mask of the responses given at a prompt, which is shown if there was no response during the sounds.

    A prompt accepts the same keys as on-time responses, is a different screen, and mostly follows an unanswered trial.
    A break screen appears whether or not the preceding trial was answered.
    """
    is_after_trial = pl.col("\0sounds") >= sound_count
    is_late = pl.col(_IS_ANSWERED) & is_after_trial & (pl.col("\0screen lag") > max_screen_lag)
    on_time_rows = rows.filter(pl.col(_IS_ANSWERED), is_after_trial, ~is_late)
    is_late &= pl.col(response_column).is_in(on_time_rows[response_column].unique().implode())
    screen_stats = rows.group_by(screen_columns).agg(
        is_late.sum().alias("\0late"), pl.col(_IS_ANSWERED).sum(), pl.len().alias("\0screens")
    )
    # A prompt that is shown on every trial may also receive a second key press after an early response.
    is_prompt = (2 * pl.col("\0late") > pl.col(_IS_ANSWERED)) | (pl.col("\0screens") >= on_time_rows.height)
    prompts = screen_stats.filter(pl.col("\0late") > 1, is_prompt).join(
        on_time_rows, on=screen_columns, how="anti", nulls_equal=True
    )
    return is_late & pl.struct(screen_columns).is_in(prompts.select(pl.struct(screen_columns)).to_series().implode())
