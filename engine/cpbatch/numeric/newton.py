"""Damped Newton maximisation within bounds, one optimisation per lane.

A quadratic model is stored as the gradient, then each parameter's maximum step (its trust radius), then the curvature
(the negated Hessian) as a packed lower triangle.
"""

from collections.abc import Callable
from typing import NamedTuple

from cpbatch.numeric.bounds import MAX_PARAMETERS, Bounds, clip, copy_rows, copy_rows_where
from cpbatch.numeric.jit import jit_helper, jit_inline
from cpbatch.numeric.memory import VectorPointer, offset_pointer, stack_alloc
from cpbatch.numeric.simd import Lanes, Mask, any_lane, broadcast, fabs, maximum, minimum, where

_MAX_TRIANGLE_SIZE = MAX_PARAMETERS * (MAX_PARAMETERS + 1) // 2
_MAX_QUADRATIC_SIZE = 2 * MAX_PARAMETERS + _MAX_TRIANGLE_SIZE
_FIXED_DAMPING = 1e7  # Damping large enough to hold a parameter at its assigned value.


@jit_helper
def get_packed_offset(row: int) -> int:
    """Return the offset of `row` in a packed lower triangle."""
    return row * (row + 1) >> 1


@jit_helper
def _solve_damped_system(curvature: VectorPointer, ridge: VectorPointer, step: VectorPointer, size: int) -> Mask:
    """Overwrite `step` with (curvature + diag(ridge))⁻¹ · step. Return the mask of lanes that are not concave.

    Uses an LDLᵀ factorisation, with the forward substitution in the same loop.
    """
    factor, scaled_row, inverse_pivots = (
        stack_alloc(_MAX_TRIANGLE_SIZE),
        stack_alloc(MAX_PARAMETERS),
        stack_alloc(MAX_PARAMETERS),
    )
    failed_mask = broadcast(0.0) > 0.0
    for i in range(size):
        row_offset = get_packed_offset(i)
        diagonal = curvature[row_offset + i] + ridge[i]
        pivot, forward_sum = diagonal, step[i]
        for j in range(i):
            column_offset = get_packed_offset(j)
            entry = curvature[row_offset + j]
            for m in range(j):
                entry -= scaled_row[m] * factor[column_offset + m]
            scaled_row[j] = entry
            factor[row_offset + j] = entry * inverse_pivots[j]
            pivot -= entry * factor[row_offset + j]
            forward_sum -= factor[row_offset + j] * step[j]
        failed_mask = failed_mask | ~(pivot > 1e-6 * fabs(diagonal))
        inverse_pivots[i] = where(failed_mask, 0.0, 1.0 / pivot)
        step[i] = forward_sum
    for i in range(size - 1, -1, -1):
        backward_sum = step[i] * inverse_pivots[i]
        for j in range(i + 1, size):
            backward_sum -= factor[get_packed_offset(j) + i] * step[j]
        step[i] = backward_sum
    return failed_mask


@jit_helper
def _propose_step(
    point: VectorPointer,
    quadratic: VectorPointer,
    candidate: VectorPointer,
    size: int,
    bounds: Bounds,
    damping: Lanes,
    active_mask: Mask,
) -> tuple[Lanes, Lanes]:
    """Write the next point to `candidate`. Return the predicted remaining gain and the damping used."""
    gradient, max_step, curvature = quadratic, offset_pointer(quadratic, size), offset_pointer(quadratic, 2 * size)
    scale, ridge, step = stack_alloc(MAX_PARAMETERS), stack_alloc(MAX_PARAMETERS), stack_alloc(MAX_PARAMETERS)
    for j in range(size):
        scale[j] = fabs(curvature[get_packed_offset(j) + j]) + 0.3 / (max_step[j] * max_step[j])
    # Increase the damping until the quadratic is concave in every active lane.
    for _ in range(12):
        for j in range(size):
            # A parameter stays at its bound while the gradient points outward.
            is_fixed = ((point[j] <= bounds.lower[j]) & (gradient[j] <= 0.0)) | (
                (point[j] >= bounds.upper[j]) & (gradient[j] >= 0.0)
            )
            ridge[j] = scale[j] * where(is_fixed, _FIXED_DAMPING, damping)
            step[j] = where(is_fixed, 0.0, gradient[j])
        failed_mask = _solve_damped_system(curvature, ridge, step, size) & active_mask
        if not any_lane(failed_mask):
            break
        damping = where(failed_mask, maximum(4.0 * damping, 0.02), damping)

    gain, step_ratio = broadcast(0.0), broadcast(1.0)
    for j in range(size):
        gain += 0.5 * gradient[j] * step[j]
        step_ratio = maximum(fabs(step[j]) / max_step[j], step_ratio)

    # Fix parameters that would cross a bound at that bound, and solve again for the others.
    any_crossed = broadcast(0.0) > 0.0
    for j in range(size):
        unclipped_value = point[j] + step[j] / step_ratio
        candidate[j] = clip(unclipped_value, bounds.lower[j], bounds.upper[j])
        is_fixed = ridge[j] >= _FIXED_DAMPING * scale[j]
        crosses_bound = ((unclipped_value < bounds.lower[j]) | (unclipped_value > bounds.upper[j])) & ~is_fixed
        candidate[j] = where(is_fixed, point[j], candidate[j])
        any_crossed = any_crossed | crosses_bound
        ridge[j] = where(crosses_bound, _FIXED_DAMPING * scale[j], ridge[j])
        step[j] = where(crosses_bound | is_fixed, ridge[j] * (candidate[j] - point[j]), gradient[j] / step_ratio)
    if any_lane(any_crossed & active_mask):
        _solve_damped_system(curvature, ridge, step, size)
        for j in range(size):
            adjusted_value = clip(point[j] + clip(step[j], -max_step[j], max_step[j]), bounds.lower[j], bounds.upper[j])
            candidate[j] = where(any_crossed & (ridge[j] < _FIXED_DAMPING * scale[j]), adjusted_value, candidate[j])
    return gain * (1.0 + damping), damping


class StartQueue(NamedTuple):
    """The start points that each lane optimises in sequence, and one value row per start.

    Each start is overwritten with its optimum.
    """

    points: VectorPointer
    values: VectorPointer
    length: int


@jit_helper
def _advance_queue(
    queue: StartQueue,
    done_mask: Mask,
    start_index: Lanes,
    point: VectorPointer,
    value: Lanes,
    candidate: VectorPointer,
    size: int,
) -> None:
    """For lanes in `done_mask`, store `point` and `value` in `queue` and load the next start into `candidate`."""
    for n in range(queue.length):
        finished_mask = done_mask & (start_index >= n) & (start_index <= n)
        if any_lane(finished_mask):
            copy_rows_where(finished_mask, point, offset_pointer(queue.points, n * size), size)
            queue.values[n] = where(finished_mask, value, queue.values[n])
            if n + 1 < queue.length:
                copy_rows_where(finished_mask, offset_pointer(queue.points, (n + 1) * size), candidate, size)


@jit_inline
def newton_maximise[Data](
    objective: Callable[[Data, VectorPointer, int], Lanes],
    compute_derivatives: Callable[[Data, VectorPointer, int, VectorPointer], None],
    data: Data,
    queue: StartQueue,
    size: int,
    bounds: Bounds,
    max_iterations: int,
    tolerance: float,
    rounding_error: float,
) -> Lanes:
    """Maximise `objective` from each start in `queue`, until the predicted gain is below `tolerance`.

    Return the objective value at the first start's optimum. Lanes advance through `queue` independently, because their
    step counts can differ threefold. `compute_derivatives` writes the quadratic model at the point last passed to
    `objective`. `rounding_error` is the numerical error of `objective`. The gradient is more accurate, so a step that
    decreases `objective` by less than `rounding_error` is accepted.
    """
    point, candidate, quadratic, new_quadratic = (
        stack_alloc(MAX_PARAMETERS),
        stack_alloc(MAX_PARAMETERS),
        stack_alloc(_MAX_QUADRATIC_SIZE),
        stack_alloc(_MAX_QUADRATIC_SIZE),
    )
    copy_rows(queue.points, candidate, size)
    best_value = start_index = step_count = damping = broadcast(0.0)
    active_mask = start_index < queue.length
    while any_lane(active_mask):
        value, has_started = objective(data, candidate, size), step_count > 0.0
        is_accepted = active_mask & (~has_started | (value > best_value - rounding_error))
        if any_lane(is_accepted):
            compute_derivatives(data, candidate, size, new_quadratic)
            copy_rows_where(is_accepted, new_quadratic, quadratic, 2 * size + get_packed_offset(size))
            copy_rows_where(is_accepted, candidate, point, size)
            best_value = where(is_accepted, value, best_value)
        damping = where(is_accepted, maximum(0.2 * damping, 1e-6), minimum(maximum(6.0 * damping, 0.05), 1e5))
        gain, damping = _propose_step(
            point, quadratic, candidate, size, bounds, where(has_started, damping, 0.05), active_mask
        )
        done_mask = active_mask & ~((gain > tolerance) & (step_count < max_iterations))
        _advance_queue(queue, done_mask, start_index, point, best_value, candidate, size)
        start_index, step_count = (
            where(done_mask, start_index + 1.0, start_index),
            where(done_mask, 0.0, step_count + 1.0),
        )
        active_mask = start_index < queue.length
    return queue.values[0]
