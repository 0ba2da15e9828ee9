"""The steps of the identification analysis, as called by the chunk runner."""

from collections.abc import Mapping

import polars as pl

from cpbatch.experiments.identification.cohort.group_statistics import IS_INCLUDED, build_cohort_tables
from cpbatch.experiments.identification.estimation import MEDIAN_DRAW_COUNT, build_label_counts
from cpbatch.experiments.identification.listener_tables import build_listener_tables
from cpbatch.experiments.identification.tables import HZ_LOCATION_COLUMNS
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings
from cpbatch.stats.scales import SCALES, get_common_scale
lazy from cpbatch.experiments.identification.cohort.regression import build_regression_tables


def get_chunk_size(settings: Settings) -> int:
    """Return the number of listeners per chunk: about one second of computation for a typical design."""
    return 20_000 if settings.fit_only else 1000


def analyse_chunk(clean_table: pl.DataFrame, settings: Settings, thread_pool: ThreadPool) -> dict[str, pl.DataFrame]:
    """Fit the listeners in `clean_table` and return their result tables by name."""
    series = build_label_counts(clean_table, settings)
    fits = series.fit_boundaries(settings, thread_pool, 0 if settings.fit_only else MEDIAN_DRAW_COUNT)
    return {**build_listener_tables(series, fits, settings), "input": clean_table}


def finish_cohort(
    chunk_tables: Mapping[str, pl.LazyFrame], settings: Settings, thread_pool: ThreadPool
) -> dict[str, pl.LazyFrame]:
    """Return `chunk_tables` plus the group tables, with locations also in Hz if the input was converted from Hz."""
    tables = dict(chunk_tables)
    if not settings.fit_only:
        tables |= {
            name: table.lazy() for name, table in build_cohort_tables(chunk_tables, settings, thread_pool).items()
        }
    if settings.formula is not None:
        listeners = chunk_tables["listeners"].filter(pl.col("trials") > 0, IS_INCLUDED).collect()
        regression_tables = build_regression_tables(chunk_tables["input"], listeners, settings)
        tables |= {name: table.lazy() for name, table in regression_tables.items()}
    if scale := get_common_scale(chunk_tables["listeners"].collect()):
        hz_columns = {hz_name: SCALES[scale].to_hz(pl.col(name)) for name, hz_name in HZ_LOCATION_COLUMNS.items()}
        tables |= {name: tables[name].with_columns(**hz_columns) for name in ("fits", "means") if name in tables}
    return tables
