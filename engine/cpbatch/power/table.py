"""Aggregation of simulation outcomes into one row per design, with the sampling error of each metric."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from cpbatch.numeric.arrays import Floats
from cpbatch.storage.tables import add_interval_columns

SIMULATION_COLUMN = "simulation"
TARGET_POWER = 0.8
_Z_95 = 1.959964


@dataclass(frozen=True, kw_only=True)
class PowerTableSpec:
    """The specification of a study's table, summary and plot. It is stored in run.json, for `merge`."""

    figures: Sequence[str]  # Metric columns in order: medians, or means for those in `shares`.
    shares: Sequence[str]
    meaning: str
    error: str  # The metric that measures precision.
    error_label: str
    by_size: bool  # Whether `detected` depends on the number of listeners.
    # Maps a metric that some simulations lack to the column that counts those that have it.
    counts: Mapping[str, str] = field(default_factory=dict)
    # Maps a proportion that depends on a pilot sample to that sample's listener count.
    pilots: Mapping[str, int] = field(default_factory=dict)


def get_key_columns(table: pl.DataFrame) -> list[str]:
    """Return the leading columns of `table`, which identify the design, group size and measure."""
    last_key = "measure" if "measure" in table.columns else "listeners"
    return table.columns[: table.columns.index(last_key) + 1]


def build_power_table(outcomes: pl.DataFrame, table_spec: PowerTableSpec) -> pl.DataFrame:
    keys = get_key_columns(outcomes)
    groups = outcomes.partition_by(keys, as_dict=True)
    rows = [
        dict(zip(keys, values, strict=True)) | dict(_summarise_metrics(group_outcomes, table_spec))
        for values, group_outcomes in groups.items()
    ]
    table = pl.DataFrame(rows, infer_schema_length=None)
    return table.with_columns(pl.col(add_interval_columns(*table_spec.figures)).cast(pl.Float64))


def _summarise_metrics(outcomes: pl.DataFrame, table_spec: PowerTableSpec) -> Iterator[tuple[str, float | None]]:
    yield "simulations", outcomes[SIMULATION_COLUMN].n_unique()
    for metric in table_spec.figures:
        valid_rows = outcomes.select(SIMULATION_COLUMN, metric).drop_nulls()
        values = valid_rows[metric].to_numpy()
        simulation_count = valid_rows[SIMULATION_COLUMN].n_unique()
        if metric in table_spec.counts:
            yield table_spec.counts[metric], simulation_count
        estimates: Sequence[float | None] = (None, None, None)
        if simulation_count and metric in table_spec.shares:
            effective_size = _estimate_effective_size(values, valid_rows[SIMULATION_COLUMN])
            if metric in table_spec.pilots:
                effective_size = 1 / (1 / effective_size + 1 / table_spec.pilots[metric])
            estimates = _estimate_proportion(float(values.mean()), effective_size)
        elif simulation_count:
            estimates = _estimate_median(values, simulation_count)
        yield from zip(add_interval_columns(metric), estimates, strict=True)


def _estimate_effective_size(values: Floats, simulation_indices: pl.Series) -> float:
    """Estimate the effective sample size of `values`, which are correlated within a simulation by shared stimuli."""
    residual_sums = np.bincount(
        simulation_indices.rank("dense").to_numpy().astype(np.int64) - 1, values - values.mean()
    )
    if not residual_sums.any():
        return len(residual_sums)
    effective_size = values.var() * len(values) ** 2 / np.square(residual_sums).sum()
    return float(np.clip(effective_size, len(residual_sums), len(values)))


def _estimate_proportion(proportion: float, sample_size: float) -> tuple[float, float, float]:
    """Return `proportion` and the bounds of its 95% Wilson interval."""
    centre = (sample_size * proportion + _Z_95**2 / 2) / (sample_size + _Z_95**2)
    half_width = _Z_95 * (sample_size * proportion * (1 - proportion) + _Z_95**2 / 4) ** 0.5 / (sample_size + _Z_95**2)
    return proportion, max(min(centre - half_width, proportion), 0), min(max(centre + half_width, proportion), 1)


def _estimate_median(values: Floats, simulation_count: int) -> Sequence[float | None]:
    """Return the median and its 95% order-statistic interval bounds, which are None if `simulation_count` < 6."""
    median, half_width = float(np.median(values)), (_Z_95 * simulation_count**0.5 + 1) / (2 * simulation_count)
    if half_width >= 0.5:
        return median, None, None
    return median, *np.quantile(values, [0.5 - half_width, 0.5 + half_width]).tolist()
