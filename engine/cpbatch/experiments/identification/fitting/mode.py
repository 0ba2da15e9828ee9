"""The posterior mode, by Newton's method from eight start points per round, one per SIMD lane.

The posterior can be multimodal: a steep curve has a local mode in many gaps between positions, a shallow curve can fit
as well as a steep one with higher lapse rates, and an overdispersion of 0 is always a local mode. Two rounds find these
modes. Overdispersed or near-chance responses have further modes, for which three more rounds are run.
"""

import math

import numpy as np

from cpbatch.experiments.identification.fitting.beta_binomial import MAX_PRODUCT_TRIALS
from cpbatch.experiments.identification.fitting.curves import CurveArrays
from cpbatch.experiments.identification.fitting.posterior import (
    HIGH_LAPSE_RATE,
    PARAMETER_COUNT,
    CurveView,
    ScaledCurves,
    compute_posterior_derivatives,
    count_curve_responses,
    evaluate_log_posterior,
    get_curve_view,
    scale_curves,
    set_parameter_bounds,
)
from cpbatch.experiments.identification.model import (
    BETA_POWER,
    LAPSE_LEFT,
    LAPSE_RIGHT,
    LOCATION,
    MAX_LAPSE,
    OVERDISPERSION,
    WIDTH,
)
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.bounds import Bounds, clip_point, copy_rows
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.numeric.memory import VectorPointer, stack_alloc, view_scalars
from cpbatch.numeric.newton import StartQueue, newton_maximise
from cpbatch.numeric.simd import LANES, Lanes, broadcast, find_best_lane, get_lane, log, minimum, where, with_lane

_STEP_START_COUNT = 3  # The number of step functions among the eight initial starts.
_OVERDISPERSIONS = (0.0, 0.002, 0.01, 0.04, 0.1, 0.18, 0.3, 0.5)
# The best width can change with overdispersion. Lane n multiplies both by the factors at index n.
_WIDTH_FACTORS = (1.0, 1.0, 1.0, 1.0, 0.6, 0.3, 1.8, 3.5)
_OVERDISPERSION_FACTORS = (1.0, 1.0, 0.7, 1.5, 1.0, 1.0, 1.0, 1.0)
# If the lapse rates sum to more than the threshold, lanes from `_FIRST_WIDE_LANE` on start without lapses.
_LAPSE_SUM_THRESHOLD, _FIRST_WIDE_LANE = 0.08, 3


@jit_helper
def _fit_plateau(lapse_count: Lanes, other_count: Lanes) -> tuple[Lanes, Lanes]:
    """Return the most probable lapse rate for the responses on one side of a step, and its log posterior."""
    rate = minimum(lapse_count / (lapse_count + other_count + BETA_POWER) + 1e-4, MAX_LAPSE)
    return rate, lapse_count * log(rate) + (other_count + BETA_POWER) * log(1.0 - rate)


@jit_helper
def _write_step_starts(curve: CurveView, point: VectorPointer, overdispersion: float) -> Lanes:
    """Write to lane n of `point` the most probable step function in gaps n, n + 8, …; return the log posteriors.

    A gap is the interval between adjacent positions. There is also one beyond each end of the continuum.
    """
    total_upper, total_lower = count_curve_responses(curve)
    cumulative_upper = cumulative_lower = 0.0
    best_scores, outer_position = broadcast(-math.inf), 0.5 + 1 / (curve.end - curve.begin)
    upper = lower = gap_start = gap_end = broadcast(0.0)
    point[OVERDISPERSION] = broadcast(overdispersion)
    for first_gap in range(curve.begin, curve.end + 1, LANES):
        for n in range(LANES):
            i = first_gap + n if first_gap + n < curve.end else curve.end  # Surplus lanes repeat the last gap.
            upper, lower = with_lane(upper, n, cumulative_upper), with_lane(lower, n, cumulative_lower)
            gap_start = with_lane(gap_start, n, curve.position[i - 1] if i > curve.begin else -outer_position)
            gap_end = with_lane(gap_end, n, curve.position[i] if i < curve.end else outer_position)
            if i < curve.end:
                cumulative_upper, cumulative_lower = (
                    cumulative_upper + curve.upper[i],
                    cumulative_lower + curve.lower[i],
                )
        (lapse_left, left_score), (lapse_right, right_score) = (
            _fit_plateau(upper, lower),
            _fit_plateau(total_lower - lower, total_upper - upper),
        )
        is_better = left_score + right_score > best_scores
        best_scores = where(is_better, left_score + right_score, best_scores)
        point[LOCATION] = where(is_better, 0.5 * (gap_start + gap_end), point[LOCATION])
        point[WIDTH] = where(is_better, 0.6 * (gap_end - gap_start) + curve.min_width, point[WIDTH])
        point[LAPSE_LEFT] = where(is_better, lapse_left, point[LAPSE_LEFT])
        point[LAPSE_RIGHT] = where(is_better, lapse_right, point[LAPSE_RIGHT])
    return best_scores


@jit_helper
def _write_initial_starts(curve: CurveView, point: VectorPointer) -> None:
    """Write eight starts without overdispersion to `point`.

    They are the most probable step functions, then copies of the most probable one with widths increasing to the range
    of the positions.
    """
    candidates, coordinates = stack_alloc(PARAMETER_COUNT), view_scalars(point)
    scores = _write_step_starts(curve, candidates, 0.0)
    for n in range(_STEP_START_COUNT):
        best_lane = find_best_lane(scores)
        scores = with_lane(scores, best_lane, -math.inf)
        for j in range(PARAMETER_COUNT):
            value = get_lane(candidates[j], best_lane)
            point[j] = with_lane(point[j], n, value) if n else broadcast(value)
    for n in range(_STEP_START_COUNT, LANES):
        fraction = (n + 1 - _STEP_START_COUNT) / (LANES - _STEP_START_COUNT)
        coordinates[WIDTH * LANES + n] **= 1 - fraction
        for j in range(LAPSE_LEFT, OVERDISPERSION):
            coordinates[j * LANES + n] *= 1.1 - fraction


@jit_helper
def _write_shallow_starts(best_point: VectorPointer, point: VectorPointer) -> None:
    """Write eight wide curves to `point`, with locations within and beyond the continuum.

    Each has its high lapse rate on the side with more positions.
    """
    copy_rows(best_point, point, PARAMETER_COUNT)
    coordinates = view_scalars(point)
    for n in range(LANES):
        location = 0.4 * (n // 2) - 0.6
        coordinates[LOCATION * LANES + n], coordinates[WIDTH * LANES + n] = location, 1.5 if n % 2 else 0.4
        coordinates[LAPSE_LEFT * LANES + n], coordinates[LAPSE_RIGHT * LANES + n] = (
            (0.02, 0.35) if location < 0 else (0.35, 0.02)
        )


@jit_helper
def _write_refinement_starts(curve: CurveView, best_point: VectorPointer, point: VectorPointer) -> None:
    """Write `best_point` and variants of it to the lanes of `point`.

    The variants are overdispersed if that increases the log posterior, evaluated with a reduced prior penalty.
    Otherwise they have larger widths if the lapse rates sum to more than `_LAPSE_SUM_THRESHOLD`.
    """
    copy_rows(best_point, point, PARAMETER_COUNT)
    coordinates = view_scalars(point)
    for n in range(LANES):
        coordinates[OVERDISPERSION * LANES + n] = _OVERDISPERSIONS[n]
    # Remove most of the prior's penalty, because the other parameters are not yet re-optimised.
    scores = evaluate_log_posterior(curve, point, PARAMETER_COUNT)
    scores -= 0.75 * BETA_POWER * log(1.0 - point[OVERDISPERSION])
    overdispersion = _OVERDISPERSIONS[find_best_lane(scores)]
    copy_rows(best_point, point, PARAMETER_COUNT)
    if overdispersion > 0:
        for n in range(1, LANES):
            coordinates[OVERDISPERSION * LANES + n] = overdispersion * _OVERDISPERSION_FACTORS[n]
            coordinates[WIDTH * LANES + n] *= _WIDTH_FACTORS[n]
    elif coordinates[LAPSE_LEFT * LANES] + coordinates[LAPSE_RIGHT * LANES] > _LAPSE_SUM_THRESHOLD:
        # Apparent lapses may be the tail of a wider curve whose location is shifted towards them.
        shift = 0.5 * (coordinates[LAPSE_RIGHT * LANES] - coordinates[LAPSE_LEFT * LANES])
        for n in range(_FIRST_WIDE_LANE, LANES):
            coordinates[LOCATION * LANES + n] += shift
            coordinates[WIDTH * LANES + n] = 2 * _WIDTH_FACTORS[n] * max(coordinates[WIDTH * LANES + n], abs(shift))
            coordinates[LAPSE_LEFT * LANES + n] = coordinates[LAPSE_RIGHT * LANES + n] = 1e-4


_INITIAL_ROUND, _REFINE_ROUND, _STEP_ROUND, _SHALLOW_ROUND, _FINAL_ROUND = range(5)
# The maximum iteration count, and the gain in log posterior below which iteration stops.
_COARSE_STOPPING, _FINE_STOPPING = (12, 1e-3), (40, 2e-6)


def find_modes(curves: CurveArrays) -> Floats:
    """Return the posterior modes of `curves` in scaled units, with shape (curve, parameter)."""
    modes = np.empty((len(curves.position_counts), PARAMETER_COUNT))
    _find_modes_kernel(scale_curves(curves), modes)
    return modes


@jit_helper
def _estimate_rounding_error(curve: CurveView) -> float:
    """Return an upper bound on the rounding error of `evaluate_log_posterior` near the mode."""
    error = 1e-5
    for i in range(curve.begin, curve.end):
        trial_count = curve.upper[i] + curve.lower[i]
        error += 1e-7 * trial_count if trial_count <= MAX_PRODUCT_TRIALS else 1e-6 * math.sqrt(trial_count)
    return error


@jit_helper
def _centre_step_in_gap(curve: CurveView, best_point: VectorPointer, point: VectorPointer) -> bool:
    """Return whether the width of `best_point` is less than the gap between the positions adjacent to its location.

    If so, write to `point` the steepest curve with maximum prior density, centred in the gap. This curve is the mode,
    but the gradient near it is too small for a float32 search to converge to it.
    """
    location = get_lane(best_point[LOCATION], 0)
    copy_rows(best_point, point, PARAMETER_COUNT)
    for i in range(curve.begin + 1, curve.end):
        gap_start, gap_end = curve.position[i - 1], curve.position[i]
        if gap_start < location < gap_end and get_lane(best_point[WIDTH], 0) < gap_end - gap_start:
            point[LOCATION], point[WIDTH] = (
                broadcast(0.5 * (gap_start + gap_end)),
                minimum(best_point[WIDTH], 2 * curve.min_width),
            )
            return True
    return False


@jit_helper
def _is_regular_fit(best_point: VectorPointer) -> bool:
    """Return whether `best_point` has lapse rates ≤ `HIGH_LAPSE_RATE`, no overdispersion and an in-range location."""
    if get_lane(best_point[LAPSE_LEFT], 0) > HIGH_LAPSE_RATE or get_lane(best_point[LAPSE_RIGHT], 0) > HIGH_LAPSE_RATE:
        return False
    return get_lane(best_point[OVERDISPERSION], 0) == 0 and -0.5 < get_lane(best_point[LOCATION], 0) < 0.5


@jit_kernel
def _find_modes_kernel(curves: ScaledCurves, modes: Floats) -> None:
    bounds, point, best_point = (
        Bounds(stack_alloc(PARAMETER_COUNT), stack_alloc(PARAMETER_COUNT)),
        stack_alloc(PARAMETER_COUNT),
        stack_alloc(PARAMETER_COUNT),
    )
    queue = StartQueue(point, stack_alloc(1), 1)
    for curve_index in range(len(modes)):
        curve = get_curve_view(curves, curve_index)
        set_parameter_bounds(curve, bounds)
        best_value, rounding_error = -math.inf, _estimate_rounding_error(curve)
        for round_index in range(_FINAL_ROUND + 1):
            max_iterations, tolerance = _COARSE_STOPPING
            if round_index == _INITIAL_ROUND:
                _write_initial_starts(curve, point)
            elif round_index == _STEP_ROUND:
                if _is_regular_fit(best_point):
                    break
                _write_step_starts(curve, point, get_lane(best_point[OVERDISPERSION], 0))
            elif round_index == _SHALLOW_ROUND:
                _write_shallow_starts(best_point, point)
            else:
                _write_refinement_starts(curve, best_point, point)
                max_iterations, tolerance = _FINE_STOPPING
                best_value = -math.inf  # Rounding error must not rank the coarse point above its refinement.
            clip_point(point, PARAMETER_COUNT, bounds)
            log_posteriors = newton_maximise(
                evaluate_log_posterior,
                compute_posterior_derivatives,
                curve,
                queue,
                PARAMETER_COUNT,
                bounds,
                max_iterations,
                tolerance,
                rounding_error,
            )
            best_lane = find_best_lane(log_posteriors)
            # Lane 0 refines the current best point. Another lane replaces it only if higher by more than the rounding
            # error.
            if (
                round_index in (_REFINE_ROUND, _FINAL_ROUND)
                and get_lane(log_posteriors, best_lane) < get_lane(log_posteriors, 0) + rounding_error
            ):
                best_lane = 0
            if get_lane(log_posteriors, best_lane) > best_value:
                best_value = get_lane(log_posteriors, best_lane)
                for j in range(PARAMETER_COUNT):
                    best_point[j] = broadcast(get_lane(point[j], best_lane))
        if (
            _centre_step_in_gap(curve, best_point, point)
            and get_lane(evaluate_log_posterior(curve, point, PARAMETER_COUNT), 0) > best_value - rounding_error
        ):
            copy_rows(point, best_point, PARAMETER_COUNT)
        for j in range(PARAMETER_COUNT):
            modes[curve_index, j] = get_lane(best_point[j], 0)
