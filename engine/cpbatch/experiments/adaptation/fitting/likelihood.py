"""The log-likelihood of a series, Σ log P, with P(1) = lapse · bias + (1 − lapse) · q.

With `dimension` 2, only lapse and bias vary, and q is taken from the last call to `predict_choices`.
"""

import math

from cpbatch.experiments.adaptation.fitting.workspace import (
    BIAS,
    COORDINATE_COUNT,
    DIFFERENCE_STEP,
    LAPSE,
    NOISE,
    PREFERRED_VOT,
    SeriesWorkspace,
    compute_choices,
    predict_choices,
)
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.numeric.memory import VectorPointer, offset_pointer, stack_alloc
from cpbatch.numeric.newton import StartQueue, get_packed_offset, newton_maximise
from cpbatch.numeric.simd import Lanes, broadcast, get_lane, log, maximum, where

_MIN_PROBABILITY = 1e-7  # The precision limit of a computed probability.
_MAX_ITERATIONS, _TOLERANCE = 60, 2e-5
_MAX_STEPS = (0.5, 0.5, 0.7, 1.5)  # The maximum Newton step in each coordinate.
_PACKED_SIZE = COORDINATE_COUNT * (COORDINATE_COUNT + 1) // 2


@jit_helper
def compute_log_likelihood(workspace: SeriesWorkspace, point: VectorPointer) -> float:
    """Return the reported log-likelihood of lane 0 of `point`: without interpolation, and summed in float64."""
    q, counts = workspace.buffers.q, workspace.arrays.response_counts
    if workspace.model.dimension > NOISE:
        compute_choices(workspace, point[NOISE], point[PREFERRED_VOT], q)
    lapse, bias, total = 1.0 * get_lane(point[LAPSE], 0), 1.0 * get_lane(point[BIAS], 0), 0.0
    for n in range(workspace.pair_count):
        p = lapse * bias + (1.0 - lapse) * get_lane(q[n], 0)
        total += counts[workspace.pair_offset + n, 0] * math.log(max(p, _MIN_PROBABILITY))
        total += counts[workspace.pair_offset + n, 1] * math.log(max(1.0 - p, _MIN_PROBABILITY))
    return total


@jit_helper
def _compute_response_probabilities(lapse: Lanes, bias: Lanes, q: Lanes) -> tuple[Lanes, Lanes]:
    p_first = q + lapse * (bias - q)
    return maximum(p_first, _MIN_PROBABILITY), maximum(1.0 - p_first, _MIN_PROBABILITY)


@jit_helper
def evaluate_objective(workspace: SeriesWorkspace, point: VectorPointer, dimension: int) -> Lanes:
    """Return each lane's float32 log-likelihood at `point`, relative to `workspace.offset[0]`."""
    q, counts, total, compensation = (
        workspace.buffers.q,
        workspace.arrays.response_counts,
        -workspace.offset[0],
        broadcast(0.0),
    )
    if dimension > NOISE:
        predict_choices(workspace, point[NOISE], point[PREFERRED_VOT], q)
    for n in range(workspace.pair_count):
        p_first, p_second = _compute_response_probabilities(point[LAPSE], point[BIAS], q[n])
        # Kahan summation: `compensation` holds the float32 rounding error.
        term = (
            counts[workspace.pair_offset + n, 0] * log(p_first)
            + counts[workspace.pair_offset + n, 1] * log(p_second)
            - compensation
        )
        new_total = total + term
        compensation, total = (new_total - total) - term, new_total
    return total


@jit_helper
def _set_unidentified_bias(workspace: SeriesWorkspace, point: VectorPointer) -> None:
    """Where lapse is 0, set the unidentified bias to the bound that maximises the gradient in lapse.

    Otherwise the optimiser can stall at lapse 0.
    """
    counts, score = workspace.arrays.response_counts, broadcast(0.0)
    for n in range(workspace.pair_count):
        p_first, p_second = _compute_response_probabilities(point[LAPSE], point[BIAS], workspace.buffers.q[n])
        score += counts[workspace.pair_offset + n, 0] / p_first - counts[workspace.pair_offset + n, 1] / p_second
    bias_bound = where(score > 0.0, workspace.bounds.upper[BIAS], workspace.bounds.lower[BIAS])
    point[BIAS] = where(point[LAPSE] > 0.0, point[BIAS], bias_bound)


@jit_helper
def compute_derivatives(
    workspace: SeriesWorkspace, point: VectorPointer, dimension: int, quadratic: VectorPointer
) -> None:
    """Write the gradient, maximum steps and curvature to `quadratic`. Derivatives of q are finite differences."""
    q, pair_count, counts = workspace.buffers.q, workspace.pair_count, workspace.arrays.response_counts
    _set_unidentified_bias(workspace, point)
    # `q` is followed by its values at noise ± step, at preferred VOT ± step, and at + step in both.
    for n, (noise_steps, preferred_steps) in enumerate(((1.0, 0.0), (-1.0, 0.0), (0.0, 1.0), (0.0, -1.0), (1.0, 1.0))):
        if dimension > (NOISE if n < 2 else PREFERRED_VOT):
            predict_choices(
                workspace,
                point[NOISE] + noise_steps * DIFFERENCE_STEP,
                point[PREFERRED_VOT] + preferred_steps * DIFFERENCE_STEP,
                offset_pointer(q, (n + 1) * pair_count),
            )
    curvature, p_slope, p_curvature = (
        offset_pointer(quadratic, 2 * dimension),
        stack_alloc(COORDINATE_COUNT),
        stack_alloc(_PACKED_SIZE),
    )
    for j in range(dimension):
        quadratic[j], quadratic[dimension + j] = broadcast(0.0), broadcast(_MAX_STEPS[j])
    for j in range(get_packed_offset(dimension)):
        curvature[j] = p_curvature[j] = broadcast(0.0)
    # `p_slope` holds the first derivatives of P, and `p_curvature` the second, as a packed triangle.
    p_slope[BIAS], p_curvature[get_packed_offset(BIAS) + LAPSE], attention_rate = (
        point[LAPSE],
        broadcast(1.0),
        1.0 - point[LAPSE],
    )
    for n in range(pair_count):
        p_slope[LAPSE] = point[BIAS] - q[n]
        for j in range(NOISE, dimension):
            forward, backward = q[(2 * j - 3) * pair_count + n] - q[n], q[(2 * j - 2) * pair_count + n] - q[n]
            q_slope = (forward - backward) * (0.5 / DIFFERENCE_STEP)
            p_slope[j], p_curvature[get_packed_offset(j) + LAPSE] = attention_rate * q_slope, -q_slope
            p_curvature[get_packed_offset(j) + j] = attention_rate * (forward + backward) * (1 / DIFFERENCE_STEP**2)
        if dimension > PREFERRED_VOT:
            mixed_difference = (q[5 * pair_count + n] - q[3 * pair_count + n]) - (q[pair_count + n] - q[n])
            p_curvature[get_packed_offset(PREFERRED_VOT) + NOISE] = (
                attention_rate * mixed_difference * (1 / DIFFERENCE_STEP**2)
            )
        p_first, p_second = _compute_response_probabilities(point[LAPSE], point[BIAS], q[n])
        first_score, second_score = (
            counts[workspace.pair_offset + n, 0] / p_first,
            counts[workspace.pair_offset + n, 1] / p_second,
        )
        score, weight = first_score - second_score, first_score / p_first + second_score / p_second
        for i in range(dimension):
            quadratic[i] += score * p_slope[i]
            for j in range(i + 1):
                curvature[get_packed_offset(i) + j] += (
                    weight * p_slope[i] * p_slope[j] - score * p_curvature[get_packed_offset(i) + j]
                )


@jit_helper
def maximise_likelihood(workspace: SeriesWorkspace, point: VectorPointer, dimension: int) -> Lanes:
    """Maximise over the first `dimension` coordinates of `point` in place, within bounds, and return the value."""
    queue = StartQueue(point, stack_alloc(1), 1)
    return newton_maximise(
        evaluate_objective,
        compute_derivatives,
        workspace,
        queue,
        dimension,
        workspace.bounds,
        _MAX_ITERATIONS,
        _TOLERANCE,
        workspace.rounding_error,
    )


# The median listener's grid keeps each probability above exp(−12), so a product of this many can't underflow.
_FACTORS_PER_LOGARITHM = 48


@jit_kernel
def add_log_likelihoods(
    pair_offsets: Integers,
    response_counts: Floats,
    q: Floats,
    guess_rates: Floats,
    attention_rates: Floats,
    product: Floats,
    table: Floats,
) -> None:
    """Add log P to `table` for each response, where P = `guess_rates[response]` + `attention_rates` · q.

    Probabilities are multiplied in batches before taking the logarithm, which is expensive.
    """
    for listener in range(len(table)):
        for noise_index in range(q.shape[1]):
            factor_count = 0
            for pair in range(pair_offsets[listener], pair_offsets[listener + 1]):
                for response in range(2):
                    choice = 1 - q[pair, noise_index] if response else q[pair, noise_index]
                    for _ in range(int(response_counts[pair, response])):
                        for node in range(len(product)):
                            product[node] *= guess_rates[response, node] + attention_rates[node] * choice
                        factor_count += 1
                        if factor_count % _FACTORS_PER_LOGARITHM == 0:
                            _accumulate_logarithms(product, table[listener, noise_index])
            _accumulate_logarithms(product, table[listener, noise_index])


@jit_helper
def _accumulate_logarithms(product: Floats, total: Floats) -> None:
    """Add the logarithm of `product` to `total`, and reset `product` to 1."""
    for node in range(len(product)):
        total[node] += math.log(product[node])
        product[node] = 1.0
