"""Estimation of labelling curves: from the clean table to arrays, and from arrays to fits.

There is one series per listener and --by group, and one curve per boundary of a series.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.experiments.identification.diagnostics import (
    OK,
    LimitFlags,
    compute_fit_p_values,
    compute_limit_flags,
    compute_trend_status,
    get_prefit_status,
)
from cpbatch.experiments.identification.fitting.curves import CurveArrays, build_curves, select_curve_rows
from cpbatch.experiments.identification.fitting.intervals import find_intervals
from cpbatch.experiments.identification.fitting.mode import find_modes
from cpbatch.experiments.identification.fitting.posterior import to_input_units
from cpbatch.experiments.identification.model import LAPSE_LEFT, MAX_LAPSE, PARAMETERS, WIDTH, compute_log_likelihood
from cpbatch.formatting import format_group_title
from cpbatch.io.run_length import RUN_LENGTH, RUN_START, encode_key_runs
from cpbatch.numeric.arrays import Floats, Integers, concatenate_ranges
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings, Sigmoid
from cpbatch.stats.gap_validation import validate_position_gaps

MEDIAN_DRAW_COUNT = 101  # Posterior draws per curve, for the median width.
_BLOCK_ROWS = 2**14  # Approximate rows per block of curves, which bounds memory use.


class CurveFits(NamedTuple):
    """The fit results, with one row per curve.

    Values are NaN for a curve with one label, too few positions or no trials.
    """

    status: Integers  # Indices into `STATUSES`.
    estimate: Floats  # The posterior mode, with one column for each of `PARAMETERS`.
    low: Floats  # With `high`, the central 95% posterior interval, extended to contain the mode.
    high: Floats
    log_likelihood: Floats
    p_fit: Floats
    at_limit: LimitFlags
    min_width: Floats  # The lower bound of the width prior.
    draws: Floats  # Equally weighted posterior draws, with shape (curve, draw, parameter).

    @property
    def width_median(self) -> Floats:
        return np.median(self.draws[..., WIDTH], axis=1) if self.draws.size else np.full(len(self.status), np.nan)


def fit_curves(
    offsets: Integers,
    position: Floats,
    upper: Floats,
    lower: Floats,
    thread_pool: ThreadPool,
    *,
    sigmoid: Sigmoid = "logistic",
    min_width: float | None = None,
    fit_only: bool = False,
    draw_count: int = 0,
) -> CurveFits:
    """Fit each curve and return its estimates, intervals, goodness of fit and status.

    Curve i has rows `offsets[i]:offsets[i + 1]` in ascending `position`; `upper` and `lower` count its two labels. A
    curve may have no rows, and a row no trials. A curve's result depends only on its own rows. With `fit_only`, the
    intervals, `p_fit` and the draws are NaN.
    """
    curve_count, parameter_count = len(offsets) - 1, len(PARAMETERS)

    def create_nan_array(*shape: int) -> Floats:
        return np.full((curve_count, *shape), np.nan)

    fits = CurveFits(
        status=np.zeros(curve_count, np.int64),
        estimate=create_nan_array(parameter_count),
        low=create_nan_array(parameter_count),
        high=create_nan_array(parameter_count),
        log_likelihood=create_nan_array(),
        p_fit=create_nan_array(),
        at_limit=LimitFlags(*np.zeros((len(LimitFlags._fields), curve_count), np.bool_)),
        min_width=create_nan_array(),
        draws=create_nan_array(draw_count, parameter_count),
    )

    def fit_partition(partition: Integers) -> None:
        for block in np.split(partition, np.flatnonzero(np.diff(offsets[partition] // _BLOCK_ROWS)) + 1):
            rows = slice(offsets[block[0]], offsets[block[-1] + 1])
            block_offsets = offsets[block[0] : block[-1] + 2] - rows.start
            fits.status[block], fittable_arrays = _select_fittable_curves(
                block_offsets, position[rows], upper[rows], lower[rows]
            )
            curve_indices = block[fits.status[block] == OK]
            if len(curve_indices):
                _fit_block(build_curves(*fittable_arrays, min_width, sigmoid), fit_only, fits, curve_indices)

    thread_pool.map_tasks(fit_partition, np.arange(curve_count))
    return fits


def _select_fittable_curves(
    offsets: Integers, position: Floats, upper: Floats, lower: Floats
) -> tuple[Integers, tuple[Integers, Floats, Floats, Floats]]:
    """Return each curve's status before fitting, and the offsets and non-empty rows of the fittable curves."""
    nonempty_rows = np.flatnonzero((upper != 0) | (lower != 0))
    offsets = np.searchsorted(nonempty_rows, offsets)
    upper_position_counts, lower_position_counts = (
        np.diff(np.append(0, np.cumsum(counts[nonempty_rows] != 0))[offsets]) for counts in (upper, lower)
    )
    status = get_prefit_status(np.diff(offsets), upper_position_counts, lower_position_counts)
    offsets, row_indices = select_curve_rows(offsets, np.flatnonzero(status == OK))
    row_indices = nonempty_rows[row_indices]
    return status, (offsets, position[row_indices], upper[row_indices], lower[row_indices])


def _fit_block(curves: CurveArrays, fit_only: bool, fits: CurveFits, curve_indices: Integers) -> None:
    """Fit `curves` and write the results to rows `curve_indices` of `fits`."""
    modes = find_modes(curves)
    estimates = to_input_units(curves, modes[:, None])[:, 0]
    log_likelihood_terms = compute_log_likelihood(
        curves.position, curves.upper, curves.lower, curves.expand_to_rows(estimates), curves.sigmoid
    )
    fits.estimate[curve_indices], fits.log_likelihood[curve_indices] = (
        estimates,
        curves.sum_by_curve(log_likelihood_terms),
    )
    fits.status[curve_indices], fits.min_width[curve_indices] = (
        compute_trend_status(curves, estimates),
        curves.min_width,
    )
    for flags, block_flags in zip(fits.at_limit, compute_limit_flags(curves, estimates), strict=True):
        flags[curve_indices] = block_flags
    if fit_only:
        return
    intervals = find_intervals(curves, modes, fits.draws.shape[1])
    ci_bounds = to_input_units(curves, intervals.ci_bounds)
    # Interpolation within a histogram bin can put a bound just outside the parameter's range.
    ci_bounds[..., LAPSE_LEFT:] = np.clip(ci_bounds[..., LAPSE_LEFT:], 0, [MAX_LAPSE, MAX_LAPSE, 1])
    fits.low[curve_indices], fits.high[curve_indices] = (
        np.minimum(ci_bounds[:, 0], estimates),
        np.maximum(ci_bounds[:, 1], estimates),
    )
    fits.draws[curve_indices] = to_input_units(curves, intervals.draws)
    fits.p_fit[curve_indices] = compute_fit_p_values(curves, estimates)


class LabelCounts(NamedTuple):
    """Label counts of several series as flat arrays.

    Series i has cells `offsets[i]:offsets[i + 1]`, one per position, in ascending order.
    """

    listeners: pl.DataFrame  # The key columns and the input's per-listener constant columns.
    labels: pl.Series  # An ordered list per series; empty if its --by group has no responses.
    offsets: Integers
    position: Floats
    counts: Integers  # Shape (cell, label), with labels in continuum order.

    @property
    def labels_per_series(self) -> Integers:
        return self.labels.list.len().to_numpy().astype(np.int64)

    def enumerate_boundaries(self) -> tuple[Integers, Integers]:
        """Return each curve's series index and 1-based boundary number."""
        return enumerate_runs(np.maximum(self.labels_per_series - 1, 0), first_number=1)

    def get_label_names(self, series_index: Integers, label_index: Integers) -> pl.Series:
        """Return the label at each pair of `series_index` and `label_index`."""
        sizes = self.labels_per_series
        return self.labels.filter(sizes > 0).explode().gather((np.cumsum(sizes) - sizes)[series_index] + label_index)

    def to_curve_arrays(self) -> tuple[Integers, Floats, Floats, Floats]:
        """Return the offsets, positions, upper counts and lower counts of all curves.

        Boundary j separates the first j labels from the remaining ones.
        """
        series_index, boundary = self.enumerate_boundaries()
        offsets, cell_indices = select_curve_rows(self.offsets, series_index)
        cumulative_counts = self.counts.cumsum(axis=1).astype(np.float64)
        lower = cumulative_counts[cell_indices, np.repeat(boundary, np.diff(offsets)) - 1]
        return offsets, self.position[cell_indices], cumulative_counts[cell_indices, -1] - lower, lower

    def fit_boundaries(self, settings: Settings, thread_pool: ThreadPool, draw_count: int = 0) -> CurveFits:
        return fit_curves(
            *self.to_curve_arrays(),
            thread_pool,
            sigmoid=settings.sigmoid,
            min_width=settings.min_width,
            fit_only=settings.fit_only,
            draw_count=draw_count,
        )


def enumerate_runs(run_lengths: Integers, first_number: int = 0) -> tuple[Integers, Integers]:
    """Return each item's run index and its number within the run, for consecutive runs of `run_lengths` items."""
    return np.repeat(np.arange(len(run_lengths)), run_lengths), concatenate_ranges(first_number, run_lengths)


def get_label_orders(listeners: pl.DataFrame, settings: Settings) -> tuple[list[tuple[str, ...]], Integers]:
    """Return the label order of each --by group in `listeners`, and each row's index into that list."""
    orders = dict(settings.label_orders)
    group_keys = listeners.select(settings.by).rows() if settings.by else [()] * listeners.height
    index_by_key = {values: index for index, values in enumerate(dict.fromkeys(group_keys))}
    group_index = np.array([index_by_key[values] for values in group_keys], np.int64)
    return [orders.get(format_group_title(settings.by, values), ()) for values in index_by_key], group_index


def build_label_counts(clean_table: pl.DataFrame, settings: Settings) -> LabelCounts:
    """Convert `clean_table`, the rows of the table `input` for a subset of listeners, to arrays.

    `settings` must be those of the run that produced `clean_table`. The counts are summed over its trial columns.
    """
    runs = encode_key_runs(clean_table, ["listener", *settings.by])
    listeners = clean_table.drop("position", "response", "n", *settings.trial_columns)[runs[RUN_START]]
    labels, group_index = get_label_orders(listeners, settings)

    has_response = clean_table["n"].to_numpy() > 0
    rows = clean_table.select("position", "response", "n").filter(has_response)
    series_index, position = (
        np.repeat(np.arange(listeners.height), runs[RUN_LENGTH])[has_response],
        rows["position"].to_numpy(),
    )
    label_names = sorted({name for order in labels for name in order})
    label_index_table = np.array(
        [[order.index(name) if name in order else -1 for name in label_names] for order in labels], np.int64
    )
    label_index = label_index_table[
        group_index[series_index], rows["response"].cast(pl.Enum(label_names)).to_physical().to_numpy()
    ]
    row_counts = rows["n"].to_numpy()
    if settings.trial_columns:
        row_order = np.lexsort((position, series_index))
        position, label_index, row_counts = position[row_order], label_index[row_order], row_counts[row_order]
    is_cell_start = (np.diff(series_index, prepend=-1) != 0) | (np.diff(position, prepend=np.inf) != 0)
    counts = np.zeros((is_cell_start.sum(), max(1, *map(len, labels))), np.int64)
    np.add.at(counts.reshape(-1), (np.cumsum(is_cell_start) - 1) * counts.shape[1] + label_index, row_counts)
    offsets = np.searchsorted(series_index[is_cell_start], np.arange(listeners.height + 1))
    nonempty_indices = np.flatnonzero(np.diff(offsets))
    series_names = "Listener " + listeners["listener"][nonempty_indices]
    validate_position_gaps(
        np.append(offsets[nonempty_indices], offsets[-1]), position[is_cell_start], series_names, settings.min_width
    )
    label_lists = pl.Series("labels", list(map(list, labels)), pl.List(pl.String)).gather(group_index)
    return LabelCounts(listeners, label_lists, offsets, position[is_cell_start], counts)
