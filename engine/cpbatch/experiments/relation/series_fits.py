"""Per-series results, where a series is a listener's pairs at one distance with one labelling curve."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from cpbatch.experiments.identification.model import PARAMETERS
from cpbatch.experiments.relation import tables
from cpbatch.experiments.relation.categoricity import (
    combine_boundary_p_values,
    combine_side_p_values,
    compute_boundary_contrasts,
    estimate_categoricity,
    fit_baselines,
)
from cpbatch.experiments.relation.cohort import get_series_keys
from cpbatch.experiments.relation.model import (
    LabellingEstimates,
    get_prediction_task,
    predict_discriminability,
    predict_rate,
)
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.settings import Settings
from cpbatch.stats.advantage import ADVANTAGE_COLUMNS, compute_advantages
from cpbatch.storage.tables import add_interval_columns

SERIES_INDEX = "\0series"


class RelationChunk(NamedTuple):
    """The input tables of one chunk, each keyed and sorted by `SERIES_INDEX`."""

    series: pl.DataFrame  # Keys, `status`, `excluded` and input columns. The other tables hold only `ok` series.
    pairs: pl.DataFrame  # `distance`, `position`, `different` and `same`.
    peaks: pl.DataFrame  # The `location` of each discrimination boundary, with its interval.
    label_fits: pl.DataFrame  # One row of identification's fits per boundary.
    labelling: pl.DataFrame


def relate_chunk(chunk: RelationChunk, settings: Settings) -> dict[str, pl.DataFrame]:
    """Fit every series in `chunk`, and return the chunk's rows of each result table."""
    fit_tables = _fit_in_blocks(chunk, settings)
    boundary_keys = [SERIES_INDEX, "boundary"]
    boundaries = (
        chunk.label_fits.join(fit_tables["rises"], on=boundary_keys, how="left")
        .join(_compute_peak_offsets(chunk), on=boundary_keys, how="left")
        .join(_compute_boundary_advantages(chunk), on=boundary_keys, how="left")
        .sort(boundary_keys)
    )
    # Boundary columns are null for a listener with several boundaries.
    single_boundary_values = pl.when(pl.len() == 1).then(
        pl.col(*tables.LOCATION_COLUMNS, *add_interval_columns("advantage"), "p_advantage").first()
    )
    listeners = chunk.series.join(fit_tables["listeners"], on=SERIES_INDEX, how="left", maintain_order="left").join(
        boundaries.group_by(SERIES_INDEX).agg(single_boundary_values, boundaries=pl.len().cast(pl.Int64)),
        on=SERIES_INDEX,
        how="left",
        maintain_order="left",
    )
    is_at_end = (pl.col("status") == tables.OK) & pl.col("p_value").is_null()
    listeners = listeners.with_columns(
        pl.when(~is_at_end).then(pl.col(add_interval_columns("categoricity"))),
        status=pl.when(is_at_end).then(pl.lit(tables.BOUNDARY_AT_END)).otherwise("status"),
        trials=pl.col("trials").cast(pl.Int64),
    )
    keys = get_series_keys(settings)
    input_columns = [name for name in chunk.series.columns if name not in (SERIES_INDEX, *keys, "status", "excluded")]
    detail_tables = {
        "boundaries": boundaries,
        "fits": fit_tables["fits"],
        "curves": fit_tables["curves"],
        "labelling": chunk.labelling,
    }
    return {"listeners": listeners.select(*keys, *tables.LISTENERS, *input_columns)} | {
        name: table.join(chunk.series.select(SERIES_INDEX, *keys), on=SERIES_INDEX, maintain_order="left").select(
            *keys, *tables.COLUMNS[name]
        )
        for name, table in detail_tables.items()
    }


def _fit_in_blocks(chunk: RelationChunk, settings: Settings) -> dict[str, pl.DataFrame]:
    """Fit the series of `chunk` in vectorised blocks with equal pair and boundary counts."""
    pairs, label_fits = (
        table.with_columns(size=pl.len().over(SERIES_INDEX)) for table in (chunk.pairs, chunk.label_fits)
    )
    block_shapes = (
        pairs.select(SERIES_INDEX, "size")
        .unique()
        .join(label_fits.select(SERIES_INDEX, count="size").unique(), on=SERIES_INDEX)
    )
    block_tables = defaultdict(list)
    # If no series is valid, an empty block still provides the tables' schemas.
    blocks = block_shapes.partition_by("size", "count", as_dict=True) or {(3, 1): block_shapes}
    for (pair_count, boundary_count), members in blocks.items():
        block_pairs, block_fits = (
            table.join(members, on=SERIES_INDEX, how="semi", maintain_order="left") for table in (pairs, label_fits)
        )
        for name, table in _fit_block(block_pairs, block_fits, pair_count, boundary_count, settings).items():
            block_tables[name].append(table)
    return {
        name: pl.concat(frames).sort(SERIES_INDEX, maintain_order=True).with_columns(pl.col(pl.Float64).fill_nan(None))
        for name, frames in block_tables.items()
    }


def _fit_block(
    pairs: pl.DataFrame, label_fits: pl.DataFrame, pair_count: int, boundary_count: int, settings: Settings
) -> dict[str, pl.DataFrame]:
    """Fit series that all have `pair_count` pairs and `boundary_count` boundaries."""
    series: Integers = pairs[SERIES_INDEX].to_numpy()[::pair_count]
    position, hits, misses, distance = (
        pairs[name].cast(pl.Float64).to_numpy().reshape(-1, pair_count)
        for name in ("position", "different", "same", "distance")
    )
    estimate, low, high = (
        label_fits.select(name + suffix for name in PARAMETERS).to_numpy().reshape(-1, boundary_count, len(PARAMETERS))
        for suffix in ("", "_low", "_high")
    )
    trials, task = hits + misses, get_prediction_task(settings)
    discriminability = predict_discriminability(
        LabellingEstimates(estimate, low, high, settings.sigmoid), position, distance[:, 0], task
    )
    rises = compute_boundary_contrasts(position, hits, trials, discriminability.by_boundary)
    p_boundaries = combine_side_p_values(rises.p_value)
    p_value = combine_boundary_p_values(p_boundaries)
    linear, quadratic, curvature, is_quadratic = fit_baselines(
        position, hits, trials, discriminability.adjusted, discriminability.errors
    )
    categoricity = estimate_categoricity(linear.ratio, quadratic.ratio, is_quadratic, p_value <= settings.alpha)
    predicted = predict_rate(discriminability.fitted, task)
    obtained_mean, predicted_mean = (values.sum(axis=1) / trials.sum(axis=1) for values in (hits, trials * predicted))

    def build_table(rows_per_series: int, **columns: ArrayLike) -> pl.DataFrame:
        return pl.DataFrame(
            {SERIES_INDEX: series.repeat(rows_per_series)} | {name: np.ravel(cells) for name, cells in columns.items()}
        )

    def select_by_shape(linear_values: Floats, quadratic_values: Floats) -> Floats:
        return np.where(is_quadratic[:, None], quadratic_values, linear_values)

    fits = [
        build_table(
            1,
            selected=is_selected,
            gain=fit.ratio.gain,
            room=fit.ratio.max_gain,
            information=fit.information,
            label_variance=fit.label_variance,
            bend=curvature * (shape == tables.QUADRATIC),
        ).with_columns(baseline_shape=pl.lit(shape))
        for shape, fit, is_selected in (
            (tables.LINEAR, linear, ~is_quadratic),
            (tables.QUADRATIC, quadratic, is_quadratic),
        )
    ]
    return {
        "listeners": build_table(
            1,
            trials=trials.sum(axis=1),
            obtained=obtained_mean,
            predicted=predicted_mean,
            excess=obtained_mean - predicted_mean,
            p_value=p_value,
            **dict(zip(add_interval_columns("categoricity"), categoricity, strict=True)),
        ),
        "rises": build_table(
            boundary_count,
            boundary=label_fits["boundary"].to_numpy(),
            p_value=p_boundaries,
            **dict(zip(tables.RISE_COLUMNS, rises.rise.reshape(-1, len(tables.RISE_COLUMNS)).T, strict=True)),
        ),
        "fits": pl.concat(fits),
        "curves": build_table(
            pair_count,
            position=position,
            trials=trials.astype(np.int64),
            obtained=hits / trials,
            predicted=predicted,
            fit=select_by_shape(linear.rate, quadratic.rate),
            acoustic=select_by_shape(linear.baseline, quadratic.baseline),
        ),
    }


def _compute_peak_offsets(chunk: RelationChunk) -> pl.DataFrame:
    """Return the offset of the discrimination peak from each labelling boundary, with its interval.

    Each peak is assigned to the nearest boundary, and each boundary keeps its nearest peak.
    """
    peak_location, label_location = pl.col("peak_location"), pl.col("location")
    peaks = chunk.peaks.select(SERIES_INDEX, pl.col(add_interval_columns("location")).name.prefix("peak_"))
    candidates = chunk.label_fits.join(peaks, on=SERIES_INDEX).with_columns(offset=peak_location - label_location)
    nearest_matches = (
        candidates.sort(pl.col("offset").abs(), "boundary", "peak_location")
        .unique([SERIES_INDEX, "peak_location"], keep="first", maintain_order=True)
        .unique([SERIES_INDEX, "boundary"], keep="first")
    )
    # The two tasks' errors are independent, so the interval margins add in quadrature.
    lower_margin = (
        (peak_location - pl.col("peak_location_low")) ** 2 + (pl.col("location_high") - label_location) ** 2
    ).sqrt()
    upper_margin = (
        (pl.col("peak_location_high") - peak_location) ** 2 + (label_location - pl.col("location_low")) ** 2
    ).sqrt()
    offset = pl.col("offset")
    return nearest_matches.select(
        SERIES_INDEX,
        "boundary",
        peak_location,
        offset,
        offset_low=offset - lower_margin,
        offset_high=offset + upper_margin,
    )


def _compute_boundary_advantages(chunk: RelationChunk) -> pl.DataFrame:
    """Return the between-category advantage at each boundary, excluding pairs that straddle only another boundary."""
    location = pl.col("location")
    boundaries = chunk.label_fits.select(SERIES_INDEX, "boundary", location)
    is_straddling = (pl.col("position") - location).abs() < pl.col("distance") / 2
    counts = chunk.pairs.join(boundaries, on=SERIES_INDEX, maintain_order="left_right")
    counts = counts.filter(is_straddling | ~is_straddling.any().over(SERIES_INDEX, "position"))
    return compute_advantages(counts, [SERIES_INDEX, "boundary"], location).select(
        SERIES_INDEX, "boundary", *ADVANTAGE_COLUMNS
    )
