"""The search objective (a penalised log-likelihood, LL) and its derivatives, for eight points at a time.

In search coordinates, positions are scaled to [0, 1] and

    P = b + (1 − b) · S,    S = Σⱼ uⱼ · exp(−(x − μⱼ)² / (2 σⱼ²)),    u = (height − b) / (1 − b)

A point is b, then u, μ and ln σ for each peak. All constraints are box bounds, except S ≤ 1 at every position, which a
penalty enforces.
"""

import math
from typing import NamedTuple

from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays
from cpbatch.experiments.discrimination.model import MAX_GAUSSIANS
from cpbatch.numeric.bounds import MAX_PARAMETERS, Bounds
from cpbatch.numeric.jit import jit_helper, jit_inline
from cpbatch.numeric.memory import (
    ScalarPointer,
    VectorPointer,
    load_wide,
    offset_pointer,
    stack_alloc,
    view_scalars,
    view_wide_rows,
)
from cpbatch.numeric.newton import StartQueue, get_packed_offset, newton_maximise
from cpbatch.numeric.simd import (
    LN2,
    WIDE_FACTOR,
    Lanes,
    any_lane,
    broadcast,
    exp,
    exp2,
    get_exponent,
    get_mantissa,
    log,
    maximum,
    sum_positions,
    where,
    widen,
)

# A response of probability 0 adds ln(PROBABILITY_FLOOR), a larger loss than any baseline gains within MAX_TRIALS.
PROBABILITY_FLOOR = 1e-9
# Up to this many trials per position, multiplying probabilities is faster than summing logs and cannot underflow.
MAX_PRODUCT_TRIALS = 4
# The penalty weight during the search, low enough for Newton steps to move along the constraint S ≤ 1.
SEARCH_PENALTY = 100.0
MAX_BASELINE = 1 - 5e-7  # Below 1 in float32 too.
GAUSSIAN_SCALE = math.sqrt(0.5 / LN2)
_ROWS_PER_POSITION = 8 + MAX_GAUSSIANS


class SeriesWorkspace(NamedTuple):
    """One series' design, a set of response counts in each lane, and scratch buffers.

    The positions are padded to whole wide rows with a position that has no trials.
    """

    position_count: int
    wide_row_count: int  # The wide rows that the positions occupy.
    x: ScalarPointer
    trials: ScalarPointer
    product_trials: ScalarPointer  # Per wide row: trials per position if equal and at most MAX_PRODUCT_TRIALS, else 0.
    saturated: ScalarPointer  # Each position's approximate maximum LL, subtracted to preserve float32 precision.
    different: VectorPointer
    peak_sum: VectorPointer  # S, until `compute_derivatives` or a scan overwrites it with the residual.
    weight: VectorPointer
    cross_derivative: VectorPointer
    gaussians: VectorPointer  # Each peak's Gaussian, concatenated.
    bounds: Bounds
    mean_trials: float
    rounding_error: float  # Of the log-likelihood.
    offset: float  # Add to an objective value to get LL.
    free_memory: VectorPointer  # The memory after this workspace's rows.


type PenalisedData = tuple[SeriesWorkspace, float]


def count_workspace_rows(position_count: int) -> int:
    """Return the number of memory rows that `load_series` uses for `position_count` positions."""
    return 2 * MAX_PARAMETERS + _ROWS_PER_POSITION * (position_count + WIDE_FACTOR)


@jit_helper
def load_series(arrays: DiscriminationArrays, index: int, memory: VectorPointer) -> SeriesWorkspace:
    """Return a workspace in `memory` for series `index` of `arrays`, with its observed counts in every lane."""
    start_row = arrays.offsets[index]
    n = arrays.offsets[index + 1] - start_row
    span = arrays.position[start_row + n - 1] - arrays.position[start_row]
    lower, upper, rows = memory, offset_pointer(memory, MAX_PARAMETERS), offset_pointer(memory, 2 * MAX_PARAMETERS)
    wide_row_count = -(-n // WIDE_FACTOR)
    padded_count = wide_row_count * WIDE_FACTOR
    x, trials, product_trials = (
        view_scalars(rows),
        view_scalars(offset_pointer(rows, padded_count)),
        view_scalars(offset_pointer(rows, 2 * padded_count)),
    )
    saturated, different = view_scalars(offset_pointer(rows, 3 * padded_count)), offset_pointer(rows, 4 * padded_count)
    x[padded_count - 1], different[padded_count - 1] = 1.0, broadcast(0.0)
    trials[padded_count - 1] = saturated[padded_count - 1] = 0.0
    trial_count, squared_trials_sum, offset = 0.0, 0.0, 0.0
    for i in range(n):
        d, s = arrays.different[start_row + i], arrays.same[start_row + i]
        x[i] = (arrays.position[start_row + i] - arrays.position[start_row]) / span
        trials[i] = d + s
        different[i] = broadcast(d)
        trial_count += d + s
        squared_trials_sum += (d + s) * (d + s)
    for row in range(wide_row_count):
        first_trials, last_trials = trials[row * WIDE_FACTOR], trials[(row + 1) * WIDE_FACTOR - 1]
        product_trials[row] = (
            first_trials if first_trials == last_trials and first_trials <= MAX_PRODUCT_TRIALS else 0.0
        )
    for i in range(n):
        if product_trials[i // WIDE_FACTOR] == 0:
            d, s = arrays.different[start_row + i], arrays.same[start_row + i]
            p, q = (d + PROBABILITY_FLOOR) / (d + s), (s + PROBABILITY_FLOOR) / (d + s)
            saturated[i] = d * math.log(p) + s * math.log(q)
            offset += saturated[i]
    lower[0], upper[0] = broadcast(arrays.chance), broadcast(MAX_BASELINE)
    for j in range(1, 3 * MAX_GAUSSIANS, 3):
        lower[j], upper[j] = broadcast(0.0), broadcast(1.0)
        lower[j + 1], upper[j + 1] = broadcast(0.0), broadcast(1.0)
        lower[j + 2] = broadcast(math.log(arrays.min_width[index] / span))
        upper[j + 2] = broadcast(math.log(arrays.max_width[index] / span))
    return SeriesWorkspace(
        position_count=n,
        wide_row_count=wide_row_count,
        x=x,
        trials=trials,
        product_trials=product_trials,
        saturated=saturated,
        different=different,
        peak_sum=offset_pointer(rows, 5 * padded_count),
        weight=offset_pointer(rows, 6 * padded_count),
        cross_derivative=offset_pointer(rows, 7 * padded_count),
        gaussians=offset_pointer(rows, 8 * padded_count),
        bounds=Bounds(lower, upper),
        mean_trials=trial_count / n,
        rounding_error=2e-7 * (math.sqrt(squared_trials_sum) + n),
        offset=offset,
        free_memory=offset_pointer(rows, _ROWS_PER_POSITION * padded_count),
    )


@jit_helper
def evaluate_gaussian(log2_value: Lanes) -> Lanes:
    """Return exp(−z²/2), given `log2_value` = −(z · GAUSSIAN_SCALE)².

    The far tails are exactly 0, which avoids slow denormal numbers.
    """
    return where(log2_value > -30.0, exp2(log2_value), 0.0)


@jit_helper
def evaluate_peaks(workspace: SeriesWorkspace, point: VectorPointer, parameter_count: int) -> None:
    """Write each peak's Gaussian at `point` to `workspace.gaussians`, and S to `workspace.peak_sum`."""
    n, peak_sum = workspace.wide_row_count, view_wide_rows(workspace.peak_sum)
    for i in range(n):
        peak_sum[i] = widen(0.0)
    for j in range(1, parameter_count, 3):
        gaussians = _get_gaussian_rows(workspace, j)
        u, inverse_width = point[j], GAUSSIAN_SCALE * exp(-point[j + 2])
        scaled_location = point[j + 1] * inverse_width
        # Two short loops pipeline better than one loop with a long dependency chain.
        for i in range(n):
            t = load_wide(workspace.x, i) * inverse_width - scaled_location
            gaussians[i] = -t * t
        for i in range(n):
            gaussians[i] = g = evaluate_gaussian(gaussians[i])
            peak_sum[i] += u * g


@jit_helper
def _get_gaussian_rows(workspace: SeriesWorkspace, j: int) -> VectorPointer:
    """Return the wide rows of the Gaussian whose parameters start at index `j` of a point."""
    return view_wide_rows(offset_pointer(workspace.gaussians, j // 3 * workspace.wide_row_count * WIDE_FACTOR))


@jit_helper
def compute_penalised_likelihood(workspace: SeriesWorkspace, baseline: Lanes, penalty_weight: float) -> Lanes:
    """Return the LL of the curve in `workspace.peak_sum`, minus `workspace.offset` and the penalty."""
    baseline_complement, peak_sums, different = (
        1.0 - baseline,
        view_wide_rows(workspace.peak_sum),
        view_wide_rows(workspace.different),
    )
    total, max_peak_sum = widen(0.0), widen(0.0)
    product, exponent_sum, factor_count = widen(1.0), widen(0.0), 0
    for i in range(workspace.wide_row_count):
        peak_sum, d, trials = peak_sums[i], different[i], int(workspace.product_trials[i])
        p, q = (
            maximum(baseline + baseline_complement * peak_sum, PROBABILITY_FLOOR),
            maximum(baseline_complement - baseline_complement * peak_sum, PROBABILITY_FLOOR),
        )
        max_peak_sum = maximum(peak_sum, max_peak_sum)
        if trials == 0:
            total += d * log(p) + (load_wide(workspace.trials, i) - d) * log(q) - load_wide(workspace.saturated, i)
            continue
        term = where(d > 0.0, p, q)
        if trials > 1:
            term *= where(d > 1.0, p, q)
            if trials > 2:
                term *= where(d > 2.0, p, q)
                if trials > 3:
                    term *= where(d > 3.0, p, q)
        factor_count += trials
        if factor_count > MAX_PRODUCT_TRIALS:
            product, exponent_sum, factor_count = get_mantissa(product), exponent_sum + get_exponent(product), trials
        product *= term
    squared_violations = broadcast(0.0)
    if any_lane(max_peak_sum > 1.0):
        for i in range(workspace.wide_row_count):
            violation = maximum(peak_sums[i] - 1.0, 0.0)
            squared_violations += sum_positions(violation * violation)
    total += log(get_mantissa(product)) + (exponent_sum + get_exponent(product)) * LN2
    return sum_positions(total) - 0.5 * penalty_weight * workspace.mean_trials * squared_violations


@jit_helper
def evaluate_objective(data: PenalisedData, point: VectorPointer, parameter_count: int) -> Lanes:
    """Return the penalised LL at `point` in each lane, minus the workspace's `offset`."""
    workspace, penalty_weight = data
    evaluate_peaks(workspace, point, parameter_count)
    return compute_penalised_likelihood(workspace, point[0], penalty_weight)


@jit_helper
def _compute_baseline_derivatives(workspace: SeriesWorkspace, b: Lanes, penalty_weight: float) -> tuple[Lanes, Lanes]:
    """Return the LL's gradient and negative second derivative with respect to the baseline `b`.

    Also write ∂/∂S to the workspace's `peak_sum`, −∂²/∂S² to `weight` and −∂²/∂S∂b to `cross_derivative`.
    """
    baseline_complement = 1.0 - b
    scaled_penalty = widen(penalty_weight * workspace.mean_trials)
    slope, curvature, same_count = widen(0.0), widen(0.0), widen(0.0)
    residual, weight, cross_derivatives = (
        view_wide_rows(workspace.peak_sum),
        view_wide_rows(workspace.weight),
        view_wide_rows(workspace.cross_derivative),
    )
    for i in range(workspace.wide_row_count):
        peak_sum, d = residual[i], view_wide_rows(workspace.different)[i]
        s, complement = load_wide(workspace.trials, i) - d, 1.0 - peak_sum
        p = b + baseline_complement * peak_sum
        # Where a response has probability 0, substitute denominators direct the step towards a positive one.
        inverse_p, inverse_complement = (
            1.0 / where(p > 1e-7, p, 0.01),
            1.0 / where(complement > 1e-7, complement, 0.02 - complement),
        )
        different_term, same_term = d * inverse_p, s * inverse_complement
        cross_derivative = different_term * inverse_p
        penalty = where(complement < 0.0, scaled_penalty, 0.0)
        residual[i] = different_term * baseline_complement - same_term + penalty * complement
        weight[i] = (
            cross_derivative * baseline_complement * baseline_complement + same_term * inverse_complement + penalty
        )
        cross_derivatives[i] = cross_derivative
        slope += different_term * complement
        curvature += cross_derivative * complement * complement
        same_count += s
    return (
        sum_positions(slope) - sum_positions(same_count) / baseline_complement,
        sum_positions(curvature) + sum_positions(same_count) / (baseline_complement * baseline_complement),
    )


@jit_helper
def compute_derivatives(
    data: PenalisedData, point: VectorPointer, parameter_count: int, derivatives: VectorPointer
) -> None:
    """Write the exact gradient, the step limits and the packed negative Hessian at `point` to `derivatives`.

    With z = (x − μ)/σ and g the Gaussian, ∂S/∂(u, μ, ln σ) = g · (1, u z/σ, u z²).
    """
    workspace, penalty_weight = data
    n, x = workspace.wide_row_count, workspace.x
    residual, weight, cross_derivative = (
        view_wide_rows(workspace.peak_sum),
        view_wide_rows(workspace.weight),
        view_wide_rows(workspace.cross_derivative),
    )
    gradient, max_step, curvature = (
        derivatives,
        offset_pointer(derivatives, parameter_count),
        offset_pointer(derivatives, 2 * parameter_count),
    )
    gradient[0], curvature[0] = _compute_baseline_derivatives(workspace, point[0], penalty_weight)
    max_step[0] = broadcast(0.3)
    for j in range(1, parameter_count, 3):
        u, location, inverse_width = point[j], point[j + 1], exp(-point[j + 2])
        gaussians = _get_gaussian_rows(workspace, j)
        # Sums of residual · g · zᵐ, weight · g² · zᵐ and cross_derivative · g · zᵐ.
        r0 = r1 = r2 = r3 = r4 = w0 = w1 = w2 = w3 = w4 = c0 = c1 = c2 = widen(0.0)
        for i in range(n):
            z = (load_wide(x, i) - location) * inverse_width
            r, c, zz = residual[i] * gaussians[i], cross_derivative[i] * gaussians[i], z * z
            rzz = r * zz
            r0, r1, r2, r3, r4 = r0 + r, r1 + r * z, r2 + rzz, r3 + rzz * z, r4 + rzz * zz
            c0, c1, c2 = c0 + c, c1 + c * z, c2 + c * zz
        for i in range(n):
            z = (load_wide(x, i) - location) * inverse_width
            w, zz = weight[i] * gaussians[i] * gaussians[i], z * z
            wzz = w * zz
            w0, w1, w2, w3, w4 = w0 + w, w1 + w * z, w2 + wzz, w3 + wzz * z, w4 + wzz * zz
        v = u * inverse_width
        gradient[j], gradient[j + 1], gradient[j + 2] = sum_positions(r0), v * sum_positions(r1), u * sum_positions(r2)
        max_step[j], max_step[j + 1], max_step[j + 2] = broadcast(0.6), 1.0 / inverse_width, broadcast(0.7)
        u_row, location_row = (
            offset_pointer(curvature, get_packed_offset(j)),
            offset_pointer(curvature, get_packed_offset(j + 1)),
        )
        width_row = offset_pointer(curvature, get_packed_offset(j + 2))
        u_row[0], location_row[0], width_row[0] = sum_positions(c0), v * sum_positions(c1), u * sum_positions(c2)
        u_row[j] = sum_positions(w0)
        location_row[j] = v * sum_positions(w1) - inverse_width * sum_positions(r1)
        location_row[j + 1] = v * (v * sum_positions(w2) - inverse_width * (sum_positions(r2) - sum_positions(r0)))
        width_row[j] = u * sum_positions(w2) - sum_positions(r2)
        width_row[j + 1] = v * (u * sum_positions(w3) - (sum_positions(r3) - 2.0 * sum_positions(r1)))
        width_row[j + 2] = u * (u * sum_positions(w4) - (sum_positions(r4) - 2.0 * sum_positions(r2)))
        for k in range(1, j, 3):
            other_u, other_location, other_inverse_width = point[k], point[k + 1], exp(-point[k + 2])
            other_gaussians = _get_gaussian_rows(workspace, k)
            # Sums of weight · g · g′ · zᵐ · z′ⁿ.
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = widen(0.0)
            for i in range(n):
                z, y = (
                    (load_wide(x, i) - location) * inverse_width,
                    (load_wide(x, i) - other_location) * other_inverse_width,
                )
                w, yy = weight[i] * gaussians[i] * other_gaussians[i], y * y
                s00, s01, s02 = s00 + w, s01 + w * y, s02 + w * yy
                wz, wzz = w * z, w * (z * z)
                s10, s11, s12 = s10 + wz, s11 + wz * y, s12 + wz * yy
                s20, s21, s22 = s20 + wzz, s21 + wzz * y, s22 + wzz * yy
            other_v = other_u * other_inverse_width
            u_row[k], u_row[k + 1], u_row[k + 2] = (
                sum_positions(s00),
                other_v * sum_positions(s01),
                other_u * sum_positions(s02),
            )
            location_row[k], location_row[k + 1], location_row[k + 2] = (
                v * sum_positions(s10),
                v * other_v * sum_positions(s11),
                v * other_u * sum_positions(s12),
            )
            width_row[k], width_row[k + 1], width_row[k + 2] = (
                u * sum_positions(s20),
                u * other_v * sum_positions(s21),
                u * other_u * sum_positions(s22),
            )


@jit_helper
def refine_points(
    workspace: SeriesWorkspace,
    queue: StartQueue,
    parameter_count: int,
    penalty_weight: float,
    max_iterations: int,
    tolerance: float,
) -> Lanes:
    """Move every point in `queue` to its local optimum by Newton steps, in place."""
    return newton_maximise(
        evaluate_objective,
        compute_derivatives,
        (workspace, penalty_weight),
        queue,
        parameter_count,
        workspace.bounds,
        max_iterations,
        tolerance,
        workspace.rounding_error,
    )


@jit_inline
def refine_point(
    workspace: SeriesWorkspace,
    point: VectorPointer,
    parameter_count: int,
    penalty_weight: float,
    max_iterations: int,
    tolerance: float,
) -> Lanes:
    """Move `point` to its local optimum in place, and return its objective value in each lane."""
    return refine_points(
        workspace, StartQueue(point, stack_alloc(1), 1), parameter_count, penalty_weight, max_iterations, tolerance
    )
