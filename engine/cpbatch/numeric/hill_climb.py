"""Boersma & Chládková's search: a random hill climb with exponentially decaying steps, one per lane."""

from collections.abc import Callable
from typing import NamedTuple

from cpbatch.numeric.bounds import MAX_PARAMETERS, Bounds, clip, copy_rows_where
from cpbatch.numeric.jit import jit_helper, jit_inline
from cpbatch.numeric.memory import VectorPointer, stack_alloc
from cpbatch.numeric.rng import draw_uniform
from cpbatch.numeric.simd import Lanes, maximum


class StepSchedule(NamedTuple):
    """The step-size decay of a hill climb. Step sizes are fractions of each parameter's range."""

    step_count: int
    initial_max_step: float
    final_max_step: float


@jit_helper
def draw_random_point(point: VectorPointer, size: int, bounds: Bounds, rng_address: int) -> None:
    """Draw `point` uniformly within `bounds`, using `size` random numbers starting at the counter `rng_address`."""
    for j in range(size):
        point[j] = bounds.lower[j] + draw_uniform(rng_address + j) * (bounds.upper[j] - bounds.lower[j])


@jit_helper
def _perturb_point(
    point: VectorPointer, candidate: VectorPointer, size: int, bounds: Bounds, max_step: float, rng_address: int
) -> None:
    for j in range(size):
        u = 2.0 * draw_uniform(rng_address + j) - 1.0
        # u¹⁵ keeps most changes near zero, so an improvement in one parameter is rarely cancelled by the others.
        cube = u * u * u
        delta = cube * cube * cube * cube * cube * max_step * (bounds.upper[j] - bounds.lower[j])
        candidate[j] = clip(point[j] + delta, bounds.lower[j], bounds.upper[j])


@jit_inline
def hill_climb[Data](
    objective: Callable[[Data, VectorPointer, int], Lanes],
    data: Data,
    point: VectorPointer,
    size: int,
    bounds: Bounds,
    schedule: StepSchedule,
    rng_address: int,
) -> Lanes:
    """Maximise `objective` by updating `point` in place, and return the best value."""
    candidate = stack_alloc(MAX_PARAMETERS)
    best_value = objective(data, point, size)
    max_step = schedule.initial_max_step
    decay = (schedule.final_max_step / max_step) ** (1 / schedule.step_count)
    for step in range(schedule.step_count):
        _perturb_point(point, candidate, size, bounds, max_step, rng_address + step * size)
        value = objective(data, candidate, size)
        copy_rows_where(value > best_value, candidate, point, size)
        best_value = maximum(value, best_value)
        max_step *= decay
    return best_value
