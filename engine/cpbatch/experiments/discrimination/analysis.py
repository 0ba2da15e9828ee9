"""The steps of the discrimination analysis that the runner calls."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from cpbatch.execution.exclusion import mark_exclusions
from cpbatch.experiments.discrimination.cohort.steps import build_cohort_tables
from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays
from cpbatch.experiments.discrimination.fitting.estimates import compute_smoothed_curves
from cpbatch.experiments.discrimination.fitting.series import build_series_arrays, get_series_keys
from cpbatch.experiments.discrimination.inference.goodness_of_fit import compute_goodness_of_fit
from cpbatch.experiments.discrimination.inference.intervals import compute_profile_intervals
from cpbatch.experiments.discrimination.inference.pipeline import run_inference
from cpbatch.experiments.discrimination.inference.result_tables import (
    SERIES_INDEX,
    build_fit_table,
    build_listener_table,
    build_peak_table,
    compute_d_primes,
    mark_below_chance,
)
from cpbatch.experiments.discrimination.input.clean_table import IS_CATCH, TRIALS
from cpbatch.experiments.discrimination.input.column_mapping import compute_order_effect
from cpbatch.experiments.discrimination.tables import (
    COUNT_COLUMNS,
    CURVE_COLUMNS,
    LISTENER_COLUMNS,
    LOCATION_HZ_COLUMNS,
    LOWER_FIRST_COLUMNS,
)
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings
from cpbatch.stats.advantage import ADVANTAGE_COLUMNS, compute_advantages
from cpbatch.stats.gap_validation import validate_position_gaps
from cpbatch.stats.scales import SCALES, get_common_scale


def estimate_chunk_size(settings: Settings) -> int:
    """Return the number of listeners per chunk.

    A chunk takes about one second in the paper's design. That duration amortises the per-chunk overhead and bounds the
    work lost to an interruption.
    """
    milliseconds = settings.random_start_count * (0.5 if settings.search == "climb" else 0.03)
    if not settings.fit_only:
        milliseconds += settings.replicates * 0.003
    return max(1, int(1000 / (milliseconds * max(settings.max_peaks / 3, 1) ** 3)))


def analyse_chunk(clean_table: pl.DataFrame, settings: Settings, thread_pool: ThreadPool) -> dict[str, pl.DataFrame]:
    """Fit and test every series in `clean_table`, and return the chunk's result tables by name."""
    keys, listener_keys = get_series_keys(clean_table, settings), ["listener", *settings.by]
    counts = clean_table.filter((TRIALS > 0) & ~IS_CATCH)
    series, arrays = build_series_arrays(counts, settings)
    validate_position_gaps(arrays.offsets, arrays.position, "Listener " + series["listener"], settings.min_width)
    tables = {
        name: series[table.drop_in_place(SERIES_INDEX)].hstack(table)
        for name, table in _analyse_series(arrays, settings, thread_pool).items()
    }
    extra_columns = [name for name in clean_table.columns if name not in (*keys, *COUNT_COLUMNS, *LOWER_FIRST_COLUMNS)]
    if LOWER_FIRST_COLUMNS.keys() <= set(clean_table.columns):
        order_effects = counts.group_by(keys, maintain_order=True).agg(order_effect=compute_order_effect())
        tables["listeners"] = tables["listeners"].with_columns(order_effects["order_effect"])
        extra_columns.insert(0, "order_effect")
    listener_attributes = _aggregate_listener_attributes(clean_table, settings)
    listeners = listener_attributes.join(
        tables["listeners"], on=listener_keys, how="left", nulls_equal=True, maintain_order="left_right"
    )
    listeners = listeners.with_columns(
        pl.col("trials", "different", "positions").fill_null(0), pl.col("status").fill_null("no usable trials")
    )
    listeners = mark_below_chance(listeners, settings.chance)
    if settings.boundary is not None:
        advantage_table = compute_advantages(counts, keys, pl.lit(settings.boundary))
        listeners = listeners.join(advantage_table, on=keys, how="left", nulls_equal=True, maintain_order="left")
        extra_columns = [*ADVANTAGE_COLUMNS, *extra_columns]
    return {
        **tables,
        "listeners": mark_exclusions(listeners, settings).select(*keys, *LISTENER_COLUMNS, *extra_columns),
        "curves": tables["curves"].with_columns(**compute_d_primes(counts, listener_attributes, settings)),
        "input": clean_table,
    }


def finish_cohort(
    chunk_tables: Mapping[str, pl.LazyFrame], settings: Settings, thread_pool: ThreadPool
) -> dict[str, pl.LazyFrame]:
    """Return the concatenated `chunk_tables` with the cohort-level tables added.

    The `distance` column is dropped unless the input has distances.
    """
    tables = dict(chunk_tables)
    if not chunk_tables["input"].select(pl.col("distance").is_not_null().any()).collect(engine="streaming").item():
        tables = {name: table.drop("distance") for name, table in tables.items()}
    if not settings.fit_only:
        tables |= {name: table.lazy() for name, table in build_cohort_tables(tables, settings, thread_pool).items()}
    if scale := get_common_scale(chunk_tables["listeners"].collect()):
        hz_columns = {hz_name: SCALES[scale].to_hz(pl.col(name)) for name, hz_name in LOCATION_HZ_COLUMNS.items()}
        tables |= {
            name: tables[name].with_columns(**hz_columns)
            for name in ("peaks", "pooled_peaks", "compared_peaks")
            if name in tables
        }
    return tables


def _aggregate_listener_attributes(clean_table: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Return the values that a listener's series share across distances.

    These are the catch-trial counts, the false-alarm rate and the input's constant columns.
    """
    listener_attributes = clean_table.group_by("listener", *settings.by, maintain_order=True).agg(
        pl.exclude("distance", *COUNT_COLUMNS, *LOWER_FIRST_COLUMNS).first(),
        catch_trials=(TRIALS * IS_CATCH).sum(),
        false_alarms=(pl.col("different") * IS_CATCH).sum(),
    )
    return listener_attributes.with_columns(
        false_alarm_rate=(pl.col("false_alarms") / pl.col("catch_trials")).fill_nan(None)
    )


def _analyse_series(
    arrays: DiscriminationArrays, settings: Settings, thread_pool: ThreadPool
) -> dict[str, pl.DataFrame]:
    """Return the result tables of the series in `arrays`, each keyed by the `SERIES_INDEX` column."""
    inference, p_fit = run_inference(arrays, settings, thread_pool), np.full(arrays.series_count, np.nan)
    boundaries = inference.boundaries
    if not settings.fit_only:
        p_fit = compute_goodness_of_fit(arrays, boundaries, settings, thread_pool)
    curves = compute_smoothed_curves(arrays, boundaries.estimate, boundaries.gaussian_counts, settings.smoothing)
    return {
        "listeners": build_listener_table(inference, p_fit),
        "fits": build_fit_table(inference),
        "peaks": build_peak_table(inference, compute_profile_intervals(arrays, boundaries, thread_pool)),
        "curves": pl.DataFrame(
            {
                SERIES_INDEX: np.repeat(np.arange(arrays.series_count), arrays.sizes),
                "position": arrays.position,
                "different": arrays.different.astype(np.int64),
                "same": arrays.same.astype(np.int64),
                **dict(zip(CURVE_COLUMNS, curves, strict=True)),
            },
            nan_to_null=True,
        ),
    }
