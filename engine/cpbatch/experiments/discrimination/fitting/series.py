"""Conversion of the clean table to kernel arrays.

A series is the unit of fitting: one listener in one group at one distance.
"""

import numpy as np
import polars as pl

from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays, build_arrays
from cpbatch.io.run_length import RUN_LENGTH, encode_key_runs
from cpbatch.settings import Settings
from cpbatch.stats.groups import derive_series_seeds


def get_series_keys(table: pl.DataFrame, settings: Settings) -> list[str]:
    return ["listener", *settings.by, *(["distance"] if "distance" in table.columns else [])]


def build_series_arrays(counts: pl.DataFrame, settings: Settings) -> tuple[pl.DataFrame, DiscriminationArrays]:
    """Return a table of each series' keys, and the kernel arrays.

    In `counts`, each series' rows must be contiguous and in ascending order of position.
    """
    keys = get_series_keys(counts, settings)
    series = encode_key_runs(counts, keys)
    seeds = derive_series_seeds(series.select(keys), settings.seed)
    position, different, same = (counts[name].to_numpy() for name in ("position", "different", "same"))
    sizes = series[RUN_LENGTH].to_numpy().astype(np.int64)
    return series.select(keys), build_arrays(sizes, position, different, same, seeds, settings)
