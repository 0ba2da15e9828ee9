"""Kernel data structures for fitting a series, and its q as a function of noise and preferred VOT.

The search coordinates are lapse, bias, asinh(noise / w) and preferred VOT / w, where w is the test stop's within-talker
SD. Noise far below w has almost no effect, so the likelihood would be nearly constant over a long range of a
logarithmic coordinate.

Computing q dominates the cost. Where q depends on the noise alone, it is tabulated at a few dozen noise values and
interpolated during the search. The reported log-likelihood does not use the interpolation.
"""

import math
from typing import NamedTuple

import numpy as np

from cpbatch.experiments.adaptation.model import ChoiceTarget, compute_choice_probability
from cpbatch.models.gaussian_beliefs import GaussianPrior, compute_belief, compute_belief_size, get_entry_indices
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.bounds import Bounds
from cpbatch.numeric.chebyshev import compute_chebyshev_nodes, compute_node_weights, interpolate_values
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.numeric.memory import Scratch, VectorPointer, get_vector_pointer, offset_pointer
from cpbatch.numeric.simd import LANES, Lanes, broadcast, exp, get_lane, with_lane


class AdaptationArrays(NamedTuple):
    """Flat kernel input for several series. Each series has exposure states, and each state has test pairs."""

    stop: Integers  # (series,): index of the test stop.
    seed: Integers  # (series,)
    state_offsets: Integers  # (series + 1,): index of each series' first state.
    token_counts: Floats  # (states, stops): number of exposure tokens so far.
    mean_vots: Floats  # (states, stops): mean VOT of those tokens.
    pair_offsets: Integers  # (states + 1,): index of each state's first pair.
    vots: Floats  # (pairs, 2): VOT of the first and second token.
    response_counts: Floats  # (pairs, 2): number of times each token was chosen.

    @property
    def state_stops(self) -> Integers:
        return np.repeat(self.stop, np.diff(self.state_offsets))

    @property
    def series_offsets(self) -> Integers:
        """The index of each series' first pair, followed by the total number of pairs."""
        return self.pair_offsets[self.state_offsets]

    def select_series(self, series_index: int) -> AdaptationArrays:
        """Return the arrays of the single series at `series_index`."""
        start, end = self.state_offsets[series_index : series_index + 2]
        series_slice, state_slice, pair_slice = (
            slice(series_index, series_index + 1),
            slice(start, end),
            slice(*self.pair_offsets[[start, end]]),
        )
        return AdaptationArrays(
            self.stop[series_slice],
            self.seed[series_slice],
            np.array([0, end - start]),
            self.token_counts[state_slice],
            self.mean_vots[state_slice],
            self.pair_offsets[start : end + 1] - pair_slice.start,
            self.vots[pair_slice],
            self.response_counts[pair_slice],
        )


LAPSE, BIAS, NOISE, PREFERRED_VOT = range(4)
COORDINATE_COUNT = 4
DIFFERENCE_STEP = 0.03  # Finite-difference step for the derivatives of q.


class KernelModel(NamedTuple):
    dimension: int  # Number of coordinates: 2 without noise, 3 with noise, 4 with a preferred VOT too.
    is_bayesian: bool
    prior: GaussianPrior
    target: Floats  # (states,): the target VOT of a non-Bayesian model.
    percept_variance: Floats  # (states,): V / noise².
    choice_probabilities: Floats  # (pairs,): q for a model without noise.
    lower: Floats  # (stops, coordinates)
    upper: Floats


class SeriesBuffers(NamedTuple):
    belief: VectorPointer
    nodes: VectorPointer
    weights: VectorPointer
    table: VectorPointer  # q at the interpolation nodes, for each pair.
    q: VectorPointer  # q for each pair, followed by space for q at the finite-difference points.


class SeriesWorkspace(NamedTuple):
    arrays: AdaptationArrays
    model: KernelModel
    series_index: int
    pair_offset: int  # Index of the series' first pair in `arrays`.
    pair_count: int
    trial_count: float
    node_row_count: int  # Rows of interpolation nodes, or 0 if q is not interpolated.
    bounds: Bounds  # Bounds of the current optimisation.
    offset: VectorPointer  # Values are relative to offset[0], so that float32 resolves them for any cohort size.
    rounding_error: float  # Of the objective value.
    buffers: SeriesBuffers


@jit_helper
def _count_node_rows(dimension: int, max_noise: float, trial_count: float) -> int:
    """Return the number of rows of interpolation nodes, or 0 unless `dimension` is 3.

    Eight nodes per unit of the noise coordinate give q to about 1e-5. The node count is doubled if `trial_count`
    exceeds 1,000.
    """
    if dimension != NOISE + 1:
        return 0
    return max(3, math.ceil(max_noise - 0.2)) * (2 if trial_count > 1000 else 1)


def count_scratch_rows(model: KernelModel, pair_count: int) -> int:
    """Return the number of scratch rows that `load_series` needs for `pair_count` pairs."""
    row_count = _count_node_rows(model.dimension, model.upper[:, NOISE].max(), math.inf)
    # `compute_derivatives` needs q at two more points for the noise, and three more for a preferred VOT.
    q_buffer_count = {2: 1, 3: 3, 4: 6}[model.dimension]
    return (
        2 * COORDINATE_COUNT
        + 1
        + compute_belief_size(len(model.prior.mean))
        + row_count * (1 + LANES)
        + pair_count * (row_count + q_buffer_count)
    )


@jit_helper
def load_series(
    arrays: AdaptationArrays, model: KernelModel, series_index: int, scratch_memory: VectorPointer
) -> SeriesWorkspace:
    """Build the workspace for `series_index` in `scratch_memory`, with its interpolation table if one is used."""
    pair_offset, stop = arrays.pair_offsets[arrays.state_offsets[series_index]], arrays.stop[series_index]
    pair_count = arrays.pair_offsets[arrays.state_offsets[series_index + 1]] - pair_offset
    trial_count = sum_of_squares = 0.0
    for n in range(pair_offset, pair_offset + pair_count):
        pair_trial_count = arrays.response_counts[n, 0] + arrays.response_counts[n, 1]
        trial_count, sum_of_squares = (
            trial_count + pair_trial_count,
            sum_of_squares + pair_trial_count * pair_trial_count,
        )
    row_count = _count_node_rows(model.dimension, model.upper[stop, NOISE], trial_count)
    bounds, offset = (
        Bounds(scratch_memory, offset_pointer(scratch_memory, COORDINATE_COUNT)),
        offset_pointer(scratch_memory, 2 * COORDINATE_COUNT),
    )
    nodes = offset_pointer(offset, 1 + compute_belief_size(len(model.prior.mean)))
    table = offset_pointer(nodes, row_count * (1 + LANES))
    buffers = SeriesBuffers(
        offset_pointer(offset, 1),
        nodes,
        offset_pointer(nodes, row_count),
        table,
        offset_pointer(table, row_count * pair_count),
    )
    for n in range(pair_count):
        buffers.q[n] = broadcast(model.choice_probabilities[pair_offset + n])
    workspace = SeriesWorkspace(
        arrays,
        model,
        series_index,
        pair_offset,
        pair_count,
        trial_count,
        row_count,
        bounds,
        offset,
        1e-5 + 3e-7 * sum_of_squares**0.5,
        buffers,
    )
    offset[0] = broadcast(0.0)
    reset_bounds(workspace)
    compute_chebyshev_nodes(
        nodes, row_count, model.lower[stop, NOISE] - DIFFERENCE_STEP, model.upper[stop, NOISE] + DIFFERENCE_STEP
    )
    for row in range(row_count):
        compute_choices(workspace, nodes[row], broadcast(0.0), buffers.q)
        for n in range(pair_count):
            table[n * row_count + row] = buffers.q[n]
    return workspace


@jit_helper
def reset_bounds(workspace: SeriesWorkspace) -> None:
    """Reset `workspace.bounds` to the model's parameter limits."""
    stop = workspace.arrays.stop[workspace.series_index]
    for j in range(COORDINATE_COUNT):
        workspace.bounds.lower[j] = broadcast(workspace.model.lower[stop, j])
        workspace.bounds.upper[j] = broadcast(workspace.model.upper[stop, j])


@jit_helper
def compute_choices(
    workspace: SeriesWorkspace, noise_coordinate: Lanes, preferred_coordinate: Lanes, q: VectorPointer
) -> None:
    """Write each pair's choice probability at `noise_coordinate` and `preferred_coordinate` to `q`."""
    arrays, model, belief, vots = workspace.arrays, workspace.model, workspace.buffers.belief, workspace.arrays.vots
    stop = arrays.stop[workspace.series_index]
    within_sd, exp_coordinate = model.prior.within[stop], exp(noise_coordinate)
    noise = 0.5 * within_sd * (exp_coordinate - 1.0 / exp_coordinate)
    variance = within_sd * within_sd + noise * noise
    for state in range(arrays.state_offsets[workspace.series_index], arrays.state_offsets[workspace.series_index + 1]):
        target = ChoiceTarget(
            model.target[state] + within_sd * preferred_coordinate,
            variance,
            noise * noise * model.percept_variance[state],
            noise,
        )
        if model.is_bayesian:
            compute_belief(belief, model.prior, arrays.token_counts, arrays.mean_vots, state, noise)
            sigma_index, v_index = get_entry_indices(len(model.prior.mean), stop, stop)
            target = ChoiceTarget(belief[stop], variance + belief[sigma_index], belief[v_index], noise)
        first_pair = arrays.pair_offsets[state]
        for n in range(first_pair, arrays.pair_offsets[state + 1]):
            # A pair that reverses the previous pair has the complementary probability.
            if n > first_pair and vots[n, 0] == vots[n - 1, 1] and vots[n, 1] == vots[n - 1, 0]:
                q[n - workspace.pair_offset] = 1.0 - q[n - 1 - workspace.pair_offset]
            else:
                q[n - workspace.pair_offset] = compute_choice_probability(vots[n, 0], vots[n, 1], target)


@jit_helper
def predict_choices(
    workspace: SeriesWorkspace, noise_coordinate: Lanes, preferred_coordinate: Lanes, q: VectorPointer
) -> None:
    """Write `q` as `compute_choices` does, but by interpolation where possible.

    For a model without noise, `q` keeps the values from `load_series`.
    """
    buffers, row_count = workspace.buffers, workspace.node_row_count
    if workspace.model.dimension > PREFERRED_VOT:
        compute_choices(workspace, noise_coordinate, preferred_coordinate, q)
    elif row_count:
        compute_node_weights(buffers.nodes, row_count, noise_coordinate, buffers.weights)
        for n in range(workspace.pair_count):
            q[n] = interpolate_values(offset_pointer(buffers.table, n * row_count), row_count, buffers.weights)


@jit_kernel
def fill_choices(
    arrays: AdaptationArrays, model: KernelModel, noise_values: Floats, preferred_vot: float, memory: Scratch, q: Floats
) -> None:
    """Write `q`, of shape (pairs, `noise_values`). `noise_values` and `preferred_vot` are search coordinates."""
    for series_index in range(len(arrays.stop)):
        _fill_series_choices(
            load_series(arrays, model, series_index, get_vector_pointer(memory)), noise_values, preferred_vot, q
        )


@jit_helper
def _fill_series_choices(workspace: SeriesWorkspace, noise_values: Floats, preferred_vot: float, q: Floats) -> None:
    for start in range(0, len(noise_values), LANES):
        noise = broadcast(0.0)
        for lane_index in range(LANES):
            noise = with_lane(noise, lane_index, noise_values[start + lane_index])
        compute_choices(workspace, noise, broadcast(preferred_vot), workspace.buffers.q)
        for n in range(workspace.pair_count):
            for lane_index in range(LANES):
                q[workspace.pair_offset + n, start + lane_index] = get_lane(workspace.buffers.q[n], lane_index)
