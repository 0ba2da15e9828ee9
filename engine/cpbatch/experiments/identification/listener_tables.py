"""Construction of the per-listener tables `listeners`, `fits` and `curves` from fitted curves."""

import numpy as np
import polars as pl

from cpbatch.execution.exclusion import mark_exclusions
from cpbatch.experiments.identification.diagnostics import FLAT, NO_USABLE_TRIALS, OK, REVERSED, STATUSES
from cpbatch.experiments.identification.estimation import CurveFits, LabelCounts, enumerate_runs
from cpbatch.experiments.identification.fitting.curves import select_curve_rows
from cpbatch.experiments.identification.model import (
    PARAMETERS,
    WIDTH,
    compute_label_probabilities,
    compute_label_rates,
    compute_slope,
)
from cpbatch.experiments.identification.tables import FIT_COLUMNS, LISTENER_COLUMNS
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.settings import Settings, Sigmoid
from cpbatch.stats.comparisons import get_stratifying_columns


def build_listener_tables(series: LabelCounts, fits: CurveFits, settings: Settings) -> dict[str, pl.DataFrame]:
    key_table = series.listeners.select("listener", *settings.by)
    status = _compute_listener_status(series, fits)
    listeners = _build_listeners_table(series, fits, status).with_columns(_compute_endpoint_accuracy(series, settings))
    listeners = key_table.hstack(listeners.select(LISTENER_COLUMNS))
    return {
        "listeners": mark_exclusions(listeners.hstack(series.listeners.drop(key_table.columns)), settings),
        "fits": key_table[series.enumerate_boundaries()[0]].hstack(
            _build_fits_table(series, fits, status).select(FIT_COLUMNS)
        ),
        "curves": _build_curves_table(series, fits, key_table, settings.sigmoid),
    }


def _compute_listener_status(series: LabelCounts, fits: CurveFits) -> Integers:
    """Return each series' status from its boundaries' statuses, by precedence: `REVERSED`, `OK`, `FLAT`, any other.

    One reversed boundary suggests that any of the response keys may be swapped.
    """
    series_index, _ = series.enumerate_boundaries()
    status = np.full(series.listeners.height, NO_USABLE_TRIALS)
    status[series_index] = fits.status
    for overriding_status in (FLAT, OK, REVERSED):
        status[series_index[fits.status == overriding_status]] = overriding_status
    return status


def _sum_label_counts(series: LabelCounts) -> Integers:
    """Return the total counts, with shape (series, label)."""
    cumulative_counts = np.vstack(
        [np.zeros_like(series.counts, shape=series.counts.shape[1]), series.counts.cumsum(axis=0)]
    )
    return np.diff(cumulative_counts[series.offsets], axis=0)


def _compute_upper_proportions(series: LabelCounts) -> Floats:
    """Return each curve's overall proportion of responses above its boundary, or NaN without responses."""
    series_index, boundary = series.enumerate_boundaries()
    cumulative_counts = _sum_label_counts(series).cumsum(axis=1)
    with np.errstate(invalid="ignore"):
        return np.asarray(1 - cumulative_counts[series_index, boundary - 1] / cumulative_counts[series_index, -1])


def _compute_endpoint_accuracy(series: LabelCounts, settings: Settings) -> pl.Series:
    """Return, per series, the proportion of responses at the listener's two extreme positions with that end's label.

    A listener's series are pooled over the compared --by columns. The value is null with fewer than two positions.
    """
    keys = ["listener", *get_stratifying_columns(settings)]
    series_index, _ = enumerate_runs(np.diff(series.offsets))
    position = pl.col("\0position")
    counts = {
        "\0position": series.position,
        "\0lowest": series.counts[:, 0],
        "\0highest": series.counts[np.arange(len(series_index)), series.labels_per_series[series_index] - 1],
        "\0total": series.counts.sum(axis=1),
    }
    cells = series.listeners.select(keys)[series_index].hstack(pl.DataFrame(counts))
    is_first, is_last = position == position.min(), position == position.max()
    correct_count = (pl.col("\0lowest") * is_first + pl.col("\0highest") * is_last).sum()
    accuracy = correct_count / (pl.col("\0total") * (is_first | is_last)).sum()
    accuracies = cells.group_by(keys).agg(endpoint_accuracy=pl.when(position.min() < position.max()).then(accuracy))
    rows = series.listeners.select(keys).join(accuracies, on=keys, how="left", nulls_equal=True, maintain_order="left")
    return rows["endpoint_accuracy"]


def _build_listeners_table(series: LabelCounts, fits: CurveFits, status: Integers) -> pl.DataFrame:
    series_index, _ = series.enumerate_boundaries()
    position_counts, min_p_value = np.diff(series.offsets), np.full(len(status), np.nan)
    np.fmin.at(min_p_value, series_index, fits.p_fit)
    # Bonferroni correction over the listener's curves.
    p_fit = np.minimum(min_p_value * np.bincount(series_index, np.isfinite(fits.p_fit), len(status)), 1)
    padded_positions = np.append(series.position, np.nan)
    columns = {
        "trials": _sum_label_counts(series).sum(axis=1),
        "positions": position_counts,
        "first_position": padded_positions[np.where(position_counts, series.offsets[:-1], -1)],
        "last_position": padded_positions[np.where(position_counts, series.offsets[1:] - 1, -1)],
        "p_fit": p_fit,
        "status": pl.Series(STATUSES).gather(status),
        "excluded": pl.Series([None] * len(status), dtype=pl.String),
    }
    return pl.DataFrame(columns, nan_to_null=True)


def _build_fits_table(series: LabelCounts, fits: CurveFits, status: Integers) -> pl.DataFrame:
    series_index, boundary = series.enumerate_boundaries()
    estimates = {
        name + suffix: values[:, index]
        for index, name in enumerate(PARAMETERS)
        for suffix, values in (("", fits.estimate), ("_low", fits.low), ("_high", fits.high))
    }
    columns = {
        "boundary": boundary,
        "lower_label": series.get_label_names(series_index, boundary - 1),
        "upper_label": series.get_label_names(series_index, boundary),
        **estimates,
        "slope": compute_slope(fits.estimate[:, WIDTH]),
        "slope_low": compute_slope(fits.high[:, WIDTH]),
        "slope_high": compute_slope(fits.low[:, WIDTH]),
        "width_median": fits.width_median,
        "proportion": _compute_upper_proportions(series),
        "log_likelihood": fits.log_likelihood,
        "status": pl.Series(STATUSES).gather(np.where(status[series_index] == REVERSED, REVERSED, fits.status)),
        **fits.at_limit._asdict(),
    }
    limit_names = pl.concat_str(
        [pl.when(name).then(pl.lit(name)) for name in fits.at_limit._fields], separator=", ", ignore_nulls=True
    )
    return pl.DataFrame(columns, nan_to_null=True).with_columns(at_limit=limit_names.replace("", None))


def predict_label_probabilities(series: LabelCounts, estimates: Floats, sigmoid: Sigmoid) -> Floats:
    """Return the probabilities with shape (cell, label), given one row of `estimates` per curve.

    A curve that could not be fitted uses its overall proportion of responses above the boundary.
    """
    series_index, boundary = series.enumerate_boundaries()
    offsets, cell_indices = select_curve_rows(series.offsets, series_index)
    curve_index = np.repeat(np.arange(len(series_index)), np.diff(offsets))
    fitted_rates, _ = compute_label_rates(series.position[cell_indices], estimates[curve_index], sigmoid)
    observed_rates = _compute_upper_proportions(series)[curve_index]
    upper_rates = np.zeros((len(series.position), series.counts.shape[1] - 1))
    upper_rates[cell_indices, boundary[curve_index] - 1] = np.where(
        np.isnan(fitted_rates), observed_rates, fitted_rates
    )
    return compute_label_probabilities(upper_rates)


def _build_curves_table(
    series: LabelCounts, fits: CurveFits, key_table: pl.DataFrame, sigmoid: Sigmoid
) -> pl.DataFrame:
    series_index, _ = enumerate_runs(np.diff(series.offsets))
    cell_index, label_index = enumerate_runs(series.labels_per_series[series_index])
    columns = {
        "position": series.position[cell_index],
        "label": series.get_label_names(series_index[cell_index], label_index),
        "n": series.counts[cell_index, label_index],
        "total": series.counts.sum(axis=1)[cell_index],
        "fit": predict_label_probabilities(series, fits.estimate, sigmoid)[cell_index, label_index],
    }
    return key_table[series_index[cell_index]].hstack(pl.DataFrame(columns))
