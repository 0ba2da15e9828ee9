"""The cohort steps: each group's classes, pooled curve and order effect, and the comparisons."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from cpbatch.experiments.discrimination.cohort import classes, pooled
from cpbatch.experiments.discrimination.cohort.classes import collect_candidates
from cpbatch.experiments.discrimination.cohort.groups import CountMatrix, read_count_matrix, split_groups
from cpbatch.experiments.discrimination.cohort.measures import compare_listeners
from cpbatch.experiments.discrimination.fitting.estimates import compute_smoothed_curves
from cpbatch.experiments.discrimination.fitting.series import get_series_keys
from cpbatch.experiments.discrimination.inference.pipeline import InferenceResult, run_inference
from cpbatch.experiments.discrimination.inference.result_tables import (
    BELOW_CHANCE,
    IS_POOLABLE,
    SERIES_INDEX,
    build_fit_table,
    build_peak_table,
)
from cpbatch.experiments.discrimination.tables import (
    CLASS_PROBABILITY_COLUMNS,
    CLASS_SCHEMA,
    COMPARED_TABLE_NAMES,
    CURVE_COLUMNS,
    ORDER_SCHEMA,
    POOLED_FIT_COLUMNS,
    select_boundaries,
)
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.reporting.exclusions import select_included_rows
from cpbatch.settings import Settings
from cpbatch.stats import contrasts
from cpbatch.stats.advantage import compute_group_advantage
from cpbatch.stats.curve_index import LISTENER_ROW_INDEX, add_curve_offsets
from cpbatch.stats.gap_validation import validate_position_gaps
from cpbatch.stats.groups import Group, create_group_rng


class _PooledAnalysis(NamedTuple):
    members: pl.DataFrame
    count_matrix: CountMatrix
    pooled_series: pooled.PooledSeries
    inference: InferenceResult
    tables: dict[str, pl.DataFrame]


def build_cohort_tables(
    tables: Mapping[str, pl.LazyFrame], settings: Settings, thread_pool: ThreadPool
) -> dict[str, pl.DataFrame]:
    """Return the group-level tables that the data support, and `listeners` with class probabilities added."""
    listeners = tables["listeners"].collect()
    probabilities = np.full((listeners.height, settings.max_peaks + 1), np.nan)
    tables_by_name, keys = defaultdict(list), get_series_keys(listeners, settings)
    all_peaks = select_boundaries(tables["peaks"].filter("selected").collect(), keys)
    # The offsets are added first, since `curves` also has the rows of excluded listeners.
    members = select_included_rows(add_curve_offsets(listeners), settings)
    # One BLAS thread fixes the summation order, so results are bit-identical on any number of cores.
    with threadpool_limits(1, "blas"):
        for group in split_groups(members, settings.by):
            member_peaks = all_peaks.join(group.members, on=keys, how="semi", nulls_equal=True, maintain_order="left")
            curve_tables = _fit_pooled_curve_and_classes(
                group, tables["curves"], member_peaks, probabilities, settings, thread_pool
            )
            for name, table in (_build_order_table(group, settings) | curve_tables).items():
                tables_by_name[name].append(group.prepend_keys(table))
        for group in _split_compared_groups(members, settings):
            for name, table in _analyse_compared_group(group, tables["curves"], settings, thread_pool).items():
                tables_by_name[name].append(group.prepend_keys(table))
        comparison_results = compare_listeners(select_included_rows(listeners, settings), tables["peaks"], settings)
    if "classes" not in tables_by_name:
        tables_by_name["classes"] = [listeners.select(keys[1:]).clear().hstack(pl.DataFrame(schema=CLASS_SCHEMA))]
    columns = map(partial(pl.Series, nan_to_null=True), CLASS_PROBABILITY_COLUMNS, probabilities.T, strict=False)
    group_tables = {name: pl.concat(frames) for name, frames in tables_by_name.items() if frames}
    return {"listeners": listeners.with_columns(columns), **group_tables, **comparison_results}


def _split_compared_groups(listeners: pl.DataFrame, settings: Settings) -> list[Group]:
    """Split `listeners` by the --by and --compare columns. Return no groups without --compare or --boundary."""
    if not settings.compare and settings.boundary is None:
        return []
    members = listeners.filter(True, *(pl.col(column).is_not_null() for column in settings.compare))
    return split_groups(members, list(dict.fromkeys([*settings.by, *settings.compare])))


def _analyse_compared_group(
    group: Group, curves: pl.LazyFrame, settings: Settings, thread_pool: ThreadPool
) -> dict[str, pl.DataFrame]:
    """Return the advantage table of `group` if `settings.boundary` is set, and pooled tables if `compare` is set."""
    tables = {}
    if settings.boundary is not None:
        tables["advantage"] = compute_group_advantage(
            group.members.filter(pl.col("status") != BELOW_CHANCE), settings.alpha
        )
    if settings.compare and (curve := _analyse_pooled_curve(group, curves, settings, thread_pool)):
        tables |= {COMPARED_TABLE_NAMES[name]: table for name, table in curve.tables.items()}
    return tables


def _analyse_pooled_curve(
    group: Group, curves: pl.LazyFrame, settings: Settings, thread_pool: ThreadPool
) -> _PooledAnalysis | None:
    """Pool and test the curve of `group`. Return None if it cannot be tested."""
    members = group.members.filter(IS_POOLABLE)
    if members.height < pooled.MIN_POOLED_LISTENERS or not settings.max_peaks:
        return None
    count_matrix = read_count_matrix(curves, members)
    if not pooled.is_testable(count_matrix):
        return None
    rng = create_group_rng(group, settings.seed, "pooled")
    pooled_series = pooled.pool_listeners(count_matrix, settings, rng)
    validate_position_gaps(
        pooled_series.arrays.offsets,
        count_matrix.position,
        pl.Series([f"The group {group.title}".strip()]),
        settings.min_width,
    )
    inference = run_inference(pooled_series.arrays, settings, thread_pool)
    return _PooledAnalysis(
        members,
        count_matrix,
        pooled_series,
        inference,
        _build_pooled_tables(count_matrix, pooled_series, inference, settings, rng, thread_pool),
    )


def _fit_pooled_curve_and_classes(
    group: Group,
    curves: pl.LazyFrame,
    member_peaks: pl.DataFrame,
    probabilities: Floats,
    settings: Settings,
    thread_pool: ThreadPool,
) -> dict[str, pl.DataFrame]:
    """Return the pooled-curve and class tables of `group`, whose boundaries are `member_peaks`.

    If classes are fitted, write the members' rows of `probabilities` in place.
    """
    curve = _analyse_pooled_curve(group, curves, settings, thread_pool)
    if curve is None:
        return {}
    members, count_matrix, pooled_series, inference, tables = curve
    testable_indices = np.flatnonzero(members["status"] == "ok")
    if len(testable_indices) < classes.MIN_LISTENERS:
        return tables
    candidates = collect_candidates(pooled_series, inference, member_peaks, settings.replicates)
    rng = create_group_rng(group, settings.seed, "classes")
    fit = classes.fit_classes(count_matrix.select_listeners(testable_indices), candidates, settings, rng, thread_pool)
    probabilities[members[LISTENER_ROW_INDEX].to_numpy()[testable_indices]] = fit.probabilities
    return tables | {"classes": fit.proportions, "boundaries": fit.boundaries}


def _build_order_table(group: Group, settings: Settings) -> dict[str, pl.DataFrame]:
    if "order_effect" not in group.members.columns:
        return {}
    effects = group.members["order_effect"].drop_nulls().to_numpy()
    if len(effects) < contrasts.MIN_GROUP_SIZE:
        return {}
    contrast = contrasts.compute_paired_contrast(
        effects, settings.replicates, create_group_rng(group, settings.seed, "order")
    )
    return {"order": pl.DataFrame([(len(effects), *contrast[: len(ORDER_SCHEMA) - 1])], ORDER_SCHEMA, orient="row")}


def _build_pooled_tables(
    count_matrix: CountMatrix,
    pooled_series: pooled.PooledSeries,
    inference: InferenceResult,
    settings: Settings,
    rng: np.random.Generator,
    thread_pool: ThreadPool,
) -> dict[str, pl.DataFrame]:
    ci_bounds = pooled.compute_pooled_intervals(count_matrix, pooled_series, inference.boundaries, rng, thread_pool)
    curves = compute_smoothed_curves(
        pooled_series.arrays, inference.boundaries.estimate, inference.boundaries.gaussian_counts, settings.smoothing
    )
    different, trials = (counts.sum(axis=0, dtype=np.int64) for counts in count_matrix[1:])
    counts = {"position": count_matrix.position, "different": different, "same": trials - different}
    fits = build_fit_table(inference).select(POOLED_FIT_COLUMNS)
    return {
        "pooled_fits": fits.with_columns(
            listeners=pl.lit(len(count_matrix.trials), pl.Int64),
            shape=pl.lit(inference.undecided.shape[0], pl.String),
            item_sd=pooled_series.item_sd,
        ),
        "pooled_peaks": build_peak_table(inference, ci_bounds).drop(SERIES_INDEX),
        "pooled_curves": pl.DataFrame(counts | dict(zip(CURVE_COLUMNS, curves, strict=True))),
    }
