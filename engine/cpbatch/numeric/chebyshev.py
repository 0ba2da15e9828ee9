"""Barycentric interpolation of smooth functions from their values at Chebyshev nodes.

Nodes and values are stored `LANES` per row. The interpolation point may differ between lanes.
"""

import math

from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.memory import VectorPointer, view_scalars
from cpbatch.numeric.simd import LANES, Lanes, broadcast, fabs, where


@jit_helper
def compute_chebyshev_nodes(nodes: VectorPointer, row_count: int, low: float, high: float) -> None:
    """Write `row_count * LANES` Chebyshev nodes on [`low`, `high`] to `nodes`."""
    node_count = row_count * LANES
    for k in range(node_count):
        view_scalars(nodes)[k] = low + (high - low) * 0.5 * (1 - math.cos(math.pi * k / (node_count - 1)))


@jit_helper
def compute_node_weights(nodes: VectorPointer, row_count: int, x: Lanes, weights: VectorPointer) -> None:
    """Write each node's barycentric weight at `x` to `weights`, for use with any function on `nodes`."""
    node_count, weight_sum = row_count * LANES, broadcast(0.0)
    for k in range(node_count):
        difference = x - view_scalars(nodes)[k]
        factor = (1.0 - 2.0 * (k % 2)) * (0.5 if k in (0, node_count - 1) else 1.0)
        weights[k] = factor / where(fabs(difference) > 1e-12, difference, 1e-12)
        weight_sum += weights[k]
    for k in range(node_count):
        weights[k] /= weight_sum


@jit_helper
def interpolate_values(values: VectorPointer, row_count: int, weights: VectorPointer) -> Lanes:
    scalars, even_sum, odd_sum = view_scalars(values), broadcast(0.0), broadcast(0.0)
    for k in range(0, row_count * LANES, 4):
        # Two accumulators shorten the dependency chain.
        even_sum += weights[k] * scalars[k] + weights[k + 1] * scalars[k + 1]
        odd_sum += weights[k + 2] * scalars[k + 2] + weights[k + 3] * scalars[k + 3]
    return even_sum + odd_sum
