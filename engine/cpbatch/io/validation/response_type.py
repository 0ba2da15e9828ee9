"""Heuristics for what a response column holds: an answer key, identification labels or discrimination responses."""

import itertools
import re
from collections.abc import Iterable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cpbatch.errors import InputError, Option
from cpbatch.io.columns import (
    count_values,
    find_role_column,
    lookup_normalised_values,
    normalise_values,
    parse_label,
)
from cpbatch.io.hints import create_column_option
from cpbatch.io.roles import SOUND_FILE_PATTERN, infer_role, normalise_name
from cpbatch.io.source_table import SourceTable
from cpbatch.io.transforms.path_columns import LISTENER_FROM_FILE_NOTE
from cpbatch.io.validation.missing_responses import is_response_name, is_time_name

# Real responses vary well within this many rows, which avoids a full scan of a large table.
_ANSWER_KEY_SAMPLE_ROWS = 5000
_MIN_REPEATED_TRIALS = 30  # Listeners do not give identical responses on this many repeated trials.
_MAX_CANDIDATE_COLUMNS = 200
_Z_THRESHOLD = 2


def validate_not_answer_key(
    table: SourceTable, role: str, column: str, is_answered: pl.Expr, stimulus_columns: list[str], ground_truth: pl.Expr
) -> None:
    """Raise InputError if `column` appears to hold the correct answers instead of the listeners' responses.

    `ground_truth` partitions the trials by their correct answer, for example by whether a pair is identical.
    """
    rows = table.frame.filter(is_answered)
    if not all(
        _is_determined_by(table, row_subset, column, map(pl.col, stimulus_columns))
        for row_subset in (rows.head(_ANSWER_KEY_SAMPLE_ROWS), rows)
    ):
        return
    count_query = rows.select(
        pl.len(),
        pl.struct(stimulus_columns).n_unique().alias("\0stimuli"),
        pl.col(find_role_column(table, "listener") or column).n_unique().alias("\0listeners"),
    )
    trial_count, stimulus_count, listener_count = table.collect_query(count_query).row(0)
    if not trial_count:
        return
    matches_ground_truth = _is_determined_by(table, rows, column, [ground_truth])
    has_response_name = _is_key_press_name(column)
    override_hint = t"If it does hold the answers, add {create_column_option(role, column)}."
    may_be_condition_list = LISTENER_FROM_FILE_NOTE in table.notes and table.count_rows(
        is_answered & ground_truth.is_not_null()
    )
    if (
        may_be_condition_list
        and matches_ground_truth
        and not has_response_name
        and not any(is_time_name(name) or _is_key_press_name(name) for name in table.schema)
    ):
        raise InputError(
            t"{table.name} looks like a list of conditions: it names no listener, and its column '{column}' follows "
            t"from the stimuli alone. Leave the file out. {override_hint}"
        )
    alternative_column = _find_alternative_response(table, rows, role, column, stimulus_columns, matches_ground_truth)
    # A single listener may score perfectly, but an always-correct column named `answer` is still likely to be the key.
    is_conclusive = listener_count > 1 or (matches_ground_truth and normalise_name(column) == "answer")
    are_all_perfect = listener_count > 1 and matches_ground_truth and len(count_values(table, column, is_answered)) > 1
    if not alternative_column and matches_ground_truth and not has_response_name and role != "correct":
        alternative_column = _find_correlated_response(table, rows, column, stimulus_columns)
    if alternative_column or (
        is_conclusive
        and trial_count - stimulus_count >= _MIN_REPEATED_TRIALS
        and (are_all_perfect or not has_response_name)
    ):
        hint = (
            t"add {create_column_option('response', alternative_column)}"
            if alternative_column
            else t"name their column with {Option('column', 'response=NAME')}"
        )
        raise InputError(
            t"{table.name}: the column '{column}' is the same for every listener whenever the stimuli are, so it looks "
            t"like the answer key. To use what was answered, {hint}. {override_hint}"
        )


def _is_key_press_name(column: str) -> bool:
    """Return whether experiment programs reserve the name `column` for the key that was pressed."""
    return is_response_name(column) and normalise_name(column) != "answer"


def _is_determined_by(table: SourceTable, rows: pl.LazyFrame, column: str, determinants: Iterable[pl.Expr]) -> bool:
    """Return whether `column` has a single value for each combination of `determinants` in `rows`."""
    aliased_determinants = [
        determinant.alias(f"\0determinant {index}") for index, determinant in enumerate(determinants)
    ]
    combinations = (
        rows.select(*aliased_determinants, lookup_normalised_values(table, column).alias("\0value"))
        .drop_nulls("\0value")
        .unique()
    )
    return not table.collect_query(combinations).drop("\0value").is_duplicated().any()


def _find_alternative_response(
    table: SourceTable,
    rows: pl.LazyFrame,
    role: str,
    column: str,
    stimulus_columns: list[str],
    matches_ground_truth: bool,
) -> str | None:
    """Return a column that is more likely than `column` to hold the responses, or None.

    It has a response name or the same values as `column`, and is not determined by `stimulus_columns`.
    """
    column_values = count_values(table, column).keys()
    if role == "correct" and len(column_values) == 1:  # With a perfect score, the pressed keys may still vary.
        return None
    other_columns = [name for name in table.scalar_columns if name not in (column, *stimulus_columns)]
    for name in sorted(other_columns, key=lambda name: not is_response_name(name))[:_MAX_CANDIDATE_COLUMNS]:
        if infer_role(name) not in (None, "response"):
            continue
        candidate_values = count_values(table, name).keys()
        has_same_values = any(map(str.isalpha, "".join(column_values))) and column_values <= candidate_values
        if 2 <= len(candidate_values) <= 5 and (has_same_values or is_response_name(name)):
            varies_within_stimulus = not _is_determined_by(table, rows, name, map(pl.col, stimulus_columns))
            if (varies_within_stimulus and (matches_ground_truth or role != "correct")) or (
                matches_ground_truth and len(candidate_values) > len(column_values)
            ):
                return name
    return None


def _find_correlated_response(
    table: SourceTable, rows: pl.LazyFrame, key_column: str, stimulus_columns: list[str]
) -> str | None:
    """Return a binary column of any name that is imperfectly correlated with `key_column`, or None.

    Responses are correlated with the answer key; blocks and talkers are not.
    """
    other_columns = [
        name for name in table.scalar_columns if not infer_role(name) and name not in (key_column, *stimulus_columns)
    ]
    for name in other_columns[:_MAX_CANDIDATE_COLUMNS]:
        value_counts = count_values(table, name)
        if len(value_counts) != 2 or _is_determined_by(table, rows, name, map(pl.col, stimulus_columns)):
            continue
        is_first_value = normalise_values(table, name) == min(value_counts)
        group_rates = table.collect_query(
            rows.group_by(normalise_values(table, key_column).alias("\0key")).agg(
                rate=is_first_value.mean(), size=is_first_value.count()
            )
        )
        if group_rates.height != 2 or 0 in group_rates["size"]:
            continue
        rates, sizes = group_rates["rate"].to_numpy(), group_rates["size"].to_numpy()
        pooled_rate = rates @ sizes / sizes.sum()
        if abs(rates[0] - rates[1]) > _Z_THRESHOLD * (pooled_rate * (1 - pooled_rate) * (1 / sizes).sum()) ** 0.5:
            return name
    return None


_SOUND_COLUMN_PATTERN = re.compile(r"(stim(ulus)?|sound|audio|wav|token)?(file|filename|name)?|token|wav")
_PAIR_PATTERN = re.compile(r"(?i)pair|[\W_](vs|ax)[\W_]|[,;]")
_KEY_NAME_PATTERN = re.compile(r".|[lr](shift|ctrl|alt)|(key|button|btn|resp|response|option).")
_SOUND_SAMPLE_ROWS = 2000
_RATE_TOLERANCE = 0.12  # Rates that differ by less than this are treated as equal.
_MIN_POSITIONS, _MIN_TRIALS = 5, 40


def find_single_sound_column(table: SourceTable, is_answered: pl.Expr, position: pl.Expr) -> str | None:
    """Return the column that names a single sound per trial, with one position per sound, or None.

    Return None also if any column indicates a second sound.
    """
    string_columns = [name for name, dtype in table.schema.items() if dtype in (pl.String, pl.Categorical, pl.Enum)]
    if not string_columns or table.reading.columns.get("stimulus") == "":
        return None
    rows = table.collect_query(table.frame.filter(is_answered).head(_SOUND_SAMPLE_ROWS))
    has_file_names = rows.select(
        pl.selectors.by_name(string_columns).cast(pl.String).str.contains(SOUND_FILE_PATTERN).any()
    ).row(0, named=True)
    candidates = [
        name
        for name in string_columns
        if has_file_names[name]
        or infer_role(name) == "stimulus"
        or _SOUND_COLUMN_PATTERN.fullmatch(normalise_name(name))
    ]
    sound_columns = []
    for name in candidates:
        name_positions = rows.select(name=parse_label(table, name), position=position).drop_nulls().unique()
        # A constant sound is a beep or a standard. A name shared by several positions, such as a log file's, is not a
        # sound.
        if name_positions["name"].n_unique() > 1 and not name_positions["name"].is_duplicated().any():
            sound_columns.append((name, name_positions["name"].to_list()))
        elif has_file_names[name] and infer_role(name) in ("stimulus1", "stimulus2"):
            return None
    stem_lists = {tuple(sorted(map(_get_file_stem, cells))) for name, cells in sound_columns if has_file_names[name]}
    if not sound_columns or len(stem_lists) > 1 or any(has_pair_names(name, cells) for name, cells in sound_columns):
        return None
    return sound_columns[0][0]


def has_pair_names(column: str, cells: list[str]) -> bool:
    """Return whether the name `column` or its distinct `cells` indicate two sounds per trial."""
    return "pair" in normalise_name(column) or any(map(_PAIR_PATTERN.search, cells)) or _has_two_steps(cells)


def is_pair_column(table: SourceTable, column: str, is_answered: pl.Expr) -> bool:
    """Return whether two numbers in each cell of `column` denote two sounds, as opposed to a step and a token."""
    cells = table.collect_query(
        table.frame.filter(is_answered).select(column).unique().select(parse_label(table, column))
    )
    return has_pair_names(column, cells.to_series().drop_nulls().to_list())


def _get_file_stem(cell: str) -> str:
    return re.split(r"[/\\]", re.sub(SOUND_FILE_PATTERN, "", cell))[-1]


def _has_two_steps(cells: list[str]) -> bool:
    """Return whether the two highest-cardinality numeric fields in `cells` both denote continuum steps.

    Their distinct counts must exceed 1 and differ by at most 1. A talker or token number has a lower cardinality.
    """
    numbers = [re.findall("[0-9]+", _get_file_stem(cell)) for cell in cells]
    distinct_counts = sorted(len(set(field_values)) for field_values in zip(*numbers, strict=False))
    return len(distinct_counts) > 1 and distinct_counts[-2] > 1 and distinct_counts[-2] >= distinct_counts[-1] - 1


def find_minimal_pair(responses: Iterable[str]) -> tuple[str, str] | None:
    """Return two of `responses` that differ in one sound, such as ba/pa or sa/sha, or None.

    Key names and same/different responses do not form such pairs.
    """
    words = sorted(
        {
            word
            for response in responses
            if (word := normalise_name(response)).isalpha() and not _KEY_NAME_PATTERN.fullmatch(word)
        }
    )
    for first_word, second_word in itertools.combinations(words[:20], 2):
        if (
            len(first_word) == len(second_word)
            and sum(a != b for a, b in zip(first_word, second_word, strict=True)) == 1
        ):
            return first_word, second_word
        if max(len(first_word), len(second_word)) <= 3 and first_word[-1] == second_word[-1]:
            return first_word, second_word
    return None


def is_identification_curve(
    table: SourceTable, position: pl.Expr, response_count: pl.Expr, trial_count: pl.Expr
) -> bool:
    """Return whether the response rate changes monotonically from low to high across the continuum.

    Identification rates are monotonic; discrimination rates peak inside the continuum or are flat.
    """
    rates = _compute_binned_rates(table, position, response_count, trial_count)
    if rates is None:
        return False
    if rates[0] > rates[-1]:
        rates = rates[::-1]
    is_monotonic = (np.maximum.accumulate(rates) - rates).max() < _RATE_TOLERANCE
    return bool(is_monotonic and rates[0] < 0.3 and rates[-1] > 0.7 and rates[-1] - rates[0] > 0.55)


def is_scored_identification_curve(
    table: SourceTable, position: pl.Expr, correct_count: pl.Expr, trial_count: pl.Expr
) -> bool:
    """Return whether accuracy is high at both endpoints of the continuum and has a minimum between them.

    Accuracy must exceed 0.8 at both endpoints, and the minimum must be more than 0.15 below both.
    """
    rates = _compute_binned_rates(table, position, correct_count, trial_count)
    if rates is None:
        return False
    endpoint_rate, minimum_index = min(rates[0], rates[-1]), int(rates.argmin())
    falling_rates, rising_rates = rates[: minimum_index + 1], rates[minimum_index:]
    max_reversal = max(
        (falling_rates - np.minimum.accumulate(falling_rates)).max(),
        (np.maximum.accumulate(rising_rates) - rising_rates).max(),
    )
    return bool(endpoint_rate > 0.8 and endpoint_rate - rates[minimum_index] > 0.15 and max_reversal < 0.08)


def has_interior_peak(table: SourceTable, position: pl.Expr, correct_count: pl.Expr, trial_count: pl.Expr) -> bool:
    """Return whether accuracy decreases towards both endpoints, unlike that of scored identification."""
    rates = _compute_binned_rates(table, position, correct_count, trial_count)
    return rates is not None and bool(rates.max() - max(rates[0], rates[-1]) > _RATE_TOLERANCE)


def has_dominant_peak(table: SourceTable, position: pl.Expr, response_count: pl.Expr, trial_count: pl.Expr) -> bool:
    """Return whether the peak rate exceeds both endpoint rates by more than they differ, unlike in identification."""
    rates = _compute_binned_rates(table, position, response_count, trial_count)
    if rates is None:
        return False
    lower_endpoint, upper_endpoint = sorted([rates[0], rates[-1]])
    return bool(rates.max() - upper_endpoint > max(_RATE_TOLERANCE, upper_endpoint - lower_endpoint))


def _compute_binned_rates(
    table: SourceTable, position: pl.Expr, response_count: pl.Expr, trial_count: pl.Expr
) -> NDArray[np.float64] | None:
    """Return the response rate in up to 7 bins of `position`, or None if the data are insufficient.

    At least `_MIN_POSITIONS` positions and `_MIN_TRIALS` trials are required.
    """
    sums = (
        table.frame.filter(trial_count > 0)
        .group_by(position=position)
        .agg(chosen=response_count.sum(), trials=trial_count.sum())
    )
    position_counts = table.collect_query(sums).drop_nulls().sort("position")
    if position_counts.height < _MIN_POSITIONS or position_counts["trials"].sum() < _MIN_TRIALS:
        return None
    bins = np.array_split(position_counts.select("chosen", "trials").to_numpy(), min(position_counts.height, 7))
    return np.array([bin_counts[:, 0].sum() / bin_counts[:, 1].sum() for bin_counts in bins])
