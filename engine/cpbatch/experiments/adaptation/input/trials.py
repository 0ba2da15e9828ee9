"""Cumulative exposure per trial, and the response counts to which the models are fitted.

Throughout this package, `test_trials` are the test-phase trials that have a response.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Message, Option
from cpbatch.experiments.adaptation.fitting.workspace import AdaptationArrays
from cpbatch.experiments.adaptation.input.columns import HAS_RESPONSE, IS_EXPOSURE, format_row_location
from cpbatch.experiments.adaptation.population import (
    ENGLISH_POPULATIONS,
    NO_LOGARITHM_MESSAGE,
    format_unknown_stop,
    match_stop_names,
    resolve_population,
    scale_vot,
)
from cpbatch.experiments.adaptation.tables import ROLES
from cpbatch.formatting import format_count
from cpbatch.io.run_length import find_first_row
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.settings import MAX_TRIALS, Settings
from cpbatch.stats.groups import derive_series_seeds

# Selectors of one column per stop of the population: the number of exposure tokens so far, and their mean VOT. The NUL
# prefix prevents collisions with user columns.
TOKEN_COUNTS, MEAN_VOTS = pl.col("^\0tokens [0-9]+$"), pl.col("^\0mean vot [0-9]+$")
FIRST_COUNT, SECOND_COUNT = "\0first", "\0second"  # Columns that count the choices of each token.
_SERIES_INDEX = "\0series"


def accumulate_exposure(clean_table: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Add `block` and the cumulative `TOKEN_COUNTS` and `MEAN_VOTS` to each trial of `clean_table`.

    The statistics include the trial itself. Test trials before any exposure are in block 0.
    """
    listener_keys, stops = ["listener", *settings.by], resolve_population(settings).stops
    rows = _validate_trials(clean_table.select(*listener_keys, *ROLES), listener_keys, settings)
    vot = scale_vot(pl.col("vot"), settings.vot_scale)
    cumulative_columns = {"block": (IS_EXPOSURE & ~IS_EXPOSURE.shift(fill_value=False)).cum_sum().cast(pl.Int64)}
    for n, stop in enumerate(stops):
        is_stop_token = IS_EXPOSURE & pl.col("stop").eq_missing(stop)
        vot_sum = pl.when(is_stop_token).then(vot).otherwise(0.0).cum_sum()
        cumulative_columns[f"\0tokens {n}"] = is_stop_token.cum_sum()
        cumulative_columns[f"\0mean vot {n}"] = vot_sum / is_stop_token.cum_sum().clip(1)
    rows = rows.with_columns(value.over(listener_keys).alias(name) for name, value in cumulative_columns.items())
    # Rounding lets listeners with the same tokens in a different order be aggregated together.
    return rows.with_columns(MEAN_VOTS.round(9))


def _validate_trials(rows: pl.DataFrame, listener_keys: list[str], settings: Settings) -> pl.DataFrame:
    """Apply the checks that depend on `settings`, and return `rows` with the population's stop names."""
    _validate_trial_counts(rows, listener_keys)
    population, is_used = resolve_population(settings), IS_EXPOSURE | HAS_RESPONSE
    canonical_stops = match_stop_names(rows["stop"].drop_nulls().unique(), population)
    is_unknown_stop = ~pl.col("stop").is_in(pl.Series(list(canonical_stops), dtype=pl.String).implode())
    if row := find_first_row(rows, is_used & is_unknown_stop):
        raise InputError(t"{format_row_location(row, listener_keys)}: {format_unknown_stop(row['stop'], population)}")
    message: Message = NO_LOGARITHM_MESSAGE
    log_columns = ["vot", "vot1", "vot2"]
    if settings.vot_scale == "ms":
        # A custom population may have prevoiced stops. The VOT-ratio regression is then skipped instead.
        message = (
            t"has no logarithm, which the VOT ratio needs. Correct it, or give {Option('population')} for prevoiced "
            t"stops."
        )
        log_columns = ["vot1", "vot2"] if population == ENGLISH_POPULATIONS["ms"] and not settings.fit_only else []
    for column in log_columns:
        if row := find_first_row(rows, is_used & (pl.col(column) <= 0)):
            raise InputError(
                t"{format_row_location(row, listener_keys)}, column '{column}': a VOT of {row[column]:g} ms {message}"
            )
    replacements = {input_name: name for input_name, name in canonical_stops.items() if input_name != name}
    return rows.with_columns(pl.col("stop").replace(replacements)) if replacements else rows


def _validate_trial_counts(rows: pl.DataFrame, listener_keys: list[str]) -> None:
    trial_counts = rows.group_by(listener_keys).len("trials").sort(listener_keys)
    if row := find_first_row(trial_counts, pl.col("trials") > MAX_TRIALS):
        raise InputError(
            t"Listener {row['listener']} has {row['trials']:,} trials, past the limit of {MAX_TRIALS:,}. Check the "
            t"listener column, or divide the data with {Option('by')}."
        )


def select_test_trials(trials: pl.DataFrame) -> pl.DataFrame:
    """Return the test trials that have a response, with `test_stop`, `FIRST_COUNT` and `SECOND_COUNT`."""
    counts = (
        (pl.col("response") == n).cast(pl.Int64).alias(name) for n, name in enumerate((FIRST_COUNT, SECOND_COUNT), 1)
    )
    return trials.filter(HAS_RESPONSE).rename({"stop": "test_stop"}).with_columns(counts)


def aggregate_responses(test_trials: pl.LazyFrame, keys: Sequence[str]) -> pl.LazyFrame:
    """Sum the responses by `keys`, exposure state and VOT pair. These counts are sufficient for every model."""
    return test_trials.group_by(*keys, TOKEN_COUNTS, MEAN_VOTS, "vot1", "vot2").agg(
        pl.col(FIRST_COUNT, SECOND_COUNT).sum()
    )


def extract_matrix(rows: pl.DataFrame, columns: pl.Expr) -> Floats:
    """Return `columns` of `rows` as a writable C-order float64 array; Numba would recompile for any other type."""
    return np.array(rows.select(columns).to_numpy(), np.float64, order="C")


def get_stop_indices(stops: pl.Series, settings: Settings) -> Integers:
    return np.array(stops.cast(pl.Enum(resolve_population(settings).stops)).to_physical(), np.int64)


def extract_vot_pairs(test_trials: pl.DataFrame, settings: Settings) -> Floats:
    """Return `vot1` and `vot2` on `settings.vot_scale`, with shape (trials, 2)."""
    return extract_matrix(test_trials, scale_vot(pl.col("vot1", "vot2"), settings.vot_scale))


def build_arrays(test_trials: pl.LazyFrame, series_keys: pl.DataFrame, settings: Settings) -> AdaptationArrays:
    """Build the kernel arrays from `test_trials`, with a series per row of `series_keys`, which has `test_stop`."""
    indexed_trials = test_trials.join(
        series_keys.lazy().with_row_index(_SERIES_INDEX), on=series_keys.columns, nulls_equal=True
    )
    # Make the two orders of a pair adjacent, because the q of one is the complement of the other's.
    vot_sort_keys = pl.min_horizontal("vot1", "vot2"), pl.max_horizontal("vot1", "vot2"), "vot1"
    pairs = (
        aggregate_responses(indexed_trials, [_SERIES_INDEX])
        .sort(_SERIES_INDEX, TOKEN_COUNTS, MEAN_VOTS, *vot_sort_keys)
        .collect()
    )
    is_state_start = pl.any_horizontal(
        column.ne_missing(column.shift()) for column in (pl.col(_SERIES_INDEX), TOKEN_COUNTS, MEAN_VOTS)
    )
    pair_offsets = np.flatnonzero(pairs.select(is_state_start).to_series())
    states = pairs[pair_offsets]
    return AdaptationArrays(
        get_stop_indices(series_keys["test_stop"], settings),
        derive_series_seeds(series_keys, settings.seed),
        np.searchsorted(states[_SERIES_INDEX].to_numpy(), np.arange(series_keys.height + 1)),
        extract_matrix(states, TOKEN_COUNTS),
        extract_matrix(states, MEAN_VOTS),
        np.append(pair_offsets, pairs.height),
        extract_vot_pairs(pairs, settings),
        extract_matrix(pairs, pl.col(FIRST_COUNT, SECOND_COUNT)),
    )


def describe_input(clean_table: pl.DataFrame, settings: Settings) -> Iterator[str]:
    """Yield sentences that summarise `clean_table`, raising the same input errors as a run with `settings`."""
    trials = accumulate_exposure(clean_table, settings)
    exposure_trials = trials.filter(IS_EXPOSURE)
    yield (
        f"{format_count(exposure_trials.height, 'exposure token')}, in at most "
        f"{format_count(trials['block'].to_numpy().max(), 'block')}."
    )
    for (stop,), tokens in exposure_trials.sort("stop").group_by("stop", maintain_order=True):
        vots = tokens["vot"].to_numpy()
        yield f"Heard {stop}: {format_count(len(vots), 'token')}, VOT from {vots.min():g} to {vots.max():g} ms."
    group_keys = ["test_stop", "condition"]
    for (stop, condition), test_trials in (
        select_test_trials(trials).sort(group_keys).group_by(group_keys, maintain_order=True)
    ):
        first_rate = (test_trials["response"].to_numpy() == 1).mean()
        yield (
            f"Test {stop}, {condition or 'no condition'}: "
            f"{format_count(test_trials['listener'].n_unique(), 'listener')}, "
            f"{format_count(test_trials.height, 'answer')}, {first_rate:.0%} of them 1."
        )
