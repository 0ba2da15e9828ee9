"""95% profile-likelihood intervals: the range over which the profile is within 1.92 of the maximum.

Four parameters have eight bounds, one per lane. Each lane searches away from the estimate until the square root of the
deviance, which is nearly linear in the parameter, is 1.96. A listener's likelihood often has several ridges, so further
searches start from other points that the optimiser visited.
"""

import math

from cpbatch.experiments.adaptation.fitting.likelihood import maximise_likelihood
from cpbatch.experiments.adaptation.fitting.workspace import (
    BIAS,
    COORDINATE_COUNT,
    LAPSE,
    NOISE,
    SeriesWorkspace,
    reset_bounds,
)
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.bounds import copy_rows, copy_rows_where
from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.memory import VectorPointer, stack_alloc
from cpbatch.numeric.simd import (
    LANES,
    Lanes,
    any_lane,
    broadcast,
    fabs,
    get_lane,
    maximum,
    minimum,
    sqrt,
    where,
    with_lane,
)

# A row of `visits` holds a point's coordinates, its log-likelihood and the approximate standard error of its lapse.
VALUE_COLUMN, LAPSE_ERROR_COLUMN = COORDINATE_COUNT, COORDINATE_COUNT + 1
_Z_CRITICAL = 1.959964
_TOLERANCE, _MAX_STEPS = 1e-3, 40
_PRIMARY_SEARCH_COUNT = 3  # Searches that start at the optimum or at `_select_frontier_point`.
# Indexed by model dimension − 2. Each coordinate that affects q adds ridges, and so searches.
_SEARCH_COUNTS = (1, 2, _PRIMARY_SEARCH_COUNT + LANES)


@jit_helper
def compute_profile_intervals(
    workspace: SeriesWorkspace, visits: Floats, visit_count: int, best_index: int, estimates: Floats
) -> None:
    """Write the interval bounds to `estimates`.

    Lane 2j finds the lower bound of coordinate j, lane 2j + 1 the upper.
    """
    start, direction, coordinate, bound = (
        stack_alloc(COORDINATE_COUNT),
        broadcast(0.0),
        broadcast(0.0),
        broadcast(-math.inf),
    )
    limit, step_size = broadcast(0.0), broadcast(0.0)
    for lane_index in range(LANES):
        j, sign = lane_index // 2, 2.0 * (lane_index % 2) - 1.0
        direction, coordinate = with_lane(direction, lane_index, sign), with_lane(coordinate, lane_index, j)
        # Coordinates are multiplied by `direction`, so that every bound is a maximum.
        limit = with_lane(
            limit, lane_index, sign * get_lane(workspace.bounds.upper[j] if sign > 0 else workspace.bounds.lower[j], 0)
        )
        step_size = with_lane(step_size, lane_index, (2.0 if j < NOISE else 6.0) / math.sqrt(workspace.trial_count))
    max_value = visits[best_index, VALUE_COLUMN] - get_lane(workspace.offset[0], 0)
    for search_index in range(_SEARCH_COUNTS[workspace.model.dimension - 2]):
        # Later searches start at the other local optima, which are the last rows of `visits`.
        optimum_index = (
            best_index
            if search_index < _PRIMARY_SEARCH_COUNT
            else visit_count - 1 - (search_index - _PRIMARY_SEARCH_COUNT)
        )
        if search_index >= _PRIMARY_SEARCH_COUNT and not _is_distinct_optimum(
            visits, visit_count, best_index, optimum_index
        ):
            continue
        for lane_index in range(LANES):
            start_index = (
                _select_frontier_point(visits, visit_count, best_index, lane_index, search_index == 1)
                if 0 < search_index < _PRIMARY_SEARCH_COUNT
                else optimum_index
            )
            for j in range(COORDINATE_COUNT):
                start[j] = with_lane(start[j], lane_index, visits[start_index, j])
        bound = _search_bounds(
            workspace,
            start,
            direction,
            coordinate,
            _extend_bounds(bound, direction, start),
            limit,
            step_size,
            max_value,
            search_index > 0,
        )
        bound = _extend_bounds(bound, direction, start)
        # If the interval includes lapse 1, noise and preferred VOT are unidentified; if lapse 0, so is bias.
        if get_lane(bound, 2 * LAPSE + 1) >= 1:
            bound = where(coordinate >= NOISE, limit, bound)
        if get_lane(bound, 2 * LAPSE) >= 0:
            bound = where(fabs(coordinate - BIAS) < 0.5, limit, bound)
    for lane_index in range(LANES):
        estimates[workspace.series_index, lane_index // 2, 1 + lane_index % 2] = get_lane(direction * bound, lane_index)


@jit_helper
def _extend_bounds(bound: Lanes, direction: Lanes, inner_point: VectorPointer) -> Lanes:
    """Extend each lane's `bound` to include every lane's `inner_point`, which is inside all the intervals."""
    for lane_index in range(LANES):
        for other_lane in range(LANES):
            extent = get_lane(direction, lane_index) * get_lane(inner_point[lane_index // 2], other_lane)
            bound = with_lane(bound, lane_index, max(get_lane(bound, lane_index), extent))
    return bound


@jit_helper
def _compute_deviance_margin(visits: Floats, best_index: int, other_index: int) -> float:
    """Return the deviance cutoff minus the deviance of `visits[other_index]`: positive inside the intervals."""
    return float(_Z_CRITICAL * _Z_CRITICAL - 2 * (visits[best_index, VALUE_COLUMN] - visits[other_index, VALUE_COLUMN]))


@jit_helper
def _is_distinct_optimum(visits: Floats, visit_count: int, best_index: int, optimum_index: int) -> bool:
    """Return whether row `optimum_index` of `visits` is a distinct optimum inside the profile intervals.

    Its log-likelihood must differ by at least `_TOLERANCE` from that of row `best_index` and of every later row.
    """
    # The index `visit_count` stands for `best_index`.
    for other_index in range(optimum_index + 1, visit_count + 1):
        other_value = visits[other_index if other_index < visit_count else best_index, VALUE_COLUMN]
        if abs(other_value - visits[optimum_index, VALUE_COLUMN]) < _TOLERANCE:
            return False
    return _compute_deviance_margin(visits, best_index, optimum_index) > 0


@jit_helper
def _select_frontier_point(visits: Floats, visit_count: int, best_index: int, lane_index: int, by_lapse: bool) -> int:
    """Return the row index in `visits` from which to restart the search for the bound of `lane_index`.

    Among the points inside the intervals, it has the most extreme estimated bound in that lane's direction.
    """
    j, sign = lane_index // 2, 2.0 * (lane_index % 2) - 1.0
    if j == BIAS and by_lapse:
        j, sign = LAPSE, -1.0  # The lower the lapse rate, the wider the interval of the bias.
    selected_index, max_extent = best_index, -math.inf
    for other_index in range(visit_count):
        deviance_margin = _compute_deviance_margin(visits, best_index, other_index)
        if deviance_margin > 0:
            extent = sign * visits[other_index, j] + math.sqrt(deviance_margin) * (
                visits[other_index, LAPSE_ERROR_COLUMN] if j == LAPSE else 0.05
            )
            if extent > max_extent:
                selected_index, max_extent = other_index, extent
    return selected_index


@jit_helper
def _search_bounds(
    workspace: SeriesWorkspace,
    inner_point: VectorPointer,
    direction: Lanes,
    coordinate: Lanes,
    inner_bound: Lanes,
    limit: Lanes,
    step_size: Lanes,
    max_value: float,
    is_restart: bool,
) -> Lanes:
    """Move `inner_bound`, which is inside the interval, to the interval's bound by safeguarded secant steps."""
    point, bounds = stack_alloc(COORDINATE_COUNT), workspace.bounds
    outer_bound, previous_guess, previous_root = broadcast(math.inf), inner_bound, broadcast(0.0)
    # With `is_restart`, first try just beyond the known bound, and stop if that is outside the interval.
    guess, is_active = minimum(inner_bound + step_size * (0.01 if is_restart else 1.0), limit), inner_bound < limit
    for step in range(_MAX_STEPS):
        if not any_lane(is_active):
            break
        copy_rows(inner_point, point, COORDINATE_COUNT)
        for j in range(COORDINATE_COUNT):
            is_fixed = is_active & (fabs(coordinate - j) < 0.5)
            point[j] = where(is_fixed, direction * guess, point[j])
            # Fix all coordinates of a finished lane, so that it adds no Newton iterations.
            bounds.lower[j] = where(is_fixed | ~is_active, point[j], bounds.lower[j])
            bounds.upper[j] = where(is_fixed | ~is_active, point[j], bounds.upper[j])
        root = sqrt(2.0 * maximum(max_value - maximise_likelihood(workspace, point, workspace.model.dimension), 0.0))
        reset_bounds(workspace)
        is_inside = is_active & (root < _Z_CRITICAL + _TOLERANCE)
        copy_rows_where(is_inside, point, inner_point, COORDINATE_COUNT)
        increment = guess - inner_bound
        inner_bound, outer_bound = (
            where(is_inside, guess, inner_bound),
            where(is_active & ~is_inside, guess, outer_bound),
        )
        is_converged = is_inside & (root > _Z_CRITICAL - _TOLERANCE)
        if is_restart and step == 0:
            is_active, increment, previous_root = is_inside, 0.25 * step_size, broadcast(math.nan)
        is_active = is_active & ~is_converged & (inner_bound < limit) & (outer_bound - inner_bound > 1e-4 * step_size)
        secant = guess + (_Z_CRITICAL - root) * (guess - previous_guess) / (root - previous_root)
        bracketed_guess = where(
            (secant > inner_bound) & (secant < outer_bound) & (broadcast(step % 6) < 5.0),
            secant,
            0.5 * (inner_bound + outer_bound),
        )
        extrapolated_guess = minimum(where(secant > inner_bound, secant, math.inf), inner_bound + 4.0 * increment)
        previous_guess, previous_root = guess, root
        guess = minimum(where(outer_bound < math.inf, bracketed_guess, extrapolated_guess), limit)
    return inner_bound
