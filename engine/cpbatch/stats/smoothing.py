"""Gaussian-weighted sums over n points in O(n) time.

A Gaussian is the convolution of two narrower ones, and the trapezoid rule evaluates that integral to 1e-13 on nodes 0.4
SD apart. Each point scatters its values to the nearby nodes, and then gathers from the same nodes:

    exp(−(z − z′)² / 2) = 0.4 √(2/π) · Σₖ exp(−(z − nodeₖ)²) · exp(−(z′ − nodeₖ)²)
"""

import math

import numpy as np

from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.jit import jit_kernel

_NODE_SPACING = 0.4
_NODE_COUNT = 32  # Per point. More distant nodes have weights below 1e-16.
_RATIO_DECAY = math.exp(-2 * _NODE_SPACING * _NODE_SPACING)


def compute_gaussian_sums(offsets: Integers, x: Floats, sds: Floats, *values: Floats) -> Floats:
    """Return Σ value · exp(−distance² / (2 SD²)) over each point's series, with shape (len(values), points).

    Series i has SD `sds[i]` and the points `x[offsets[i]:offsets[i + 1]]`, in ascending order.
    """
    sums, max_size = np.stack(values), int(np.diff(offsets).max(initial=0))
    _convolve_series(
        offsets,
        x,
        sds,
        sums,
        np.empty(max_size, np.int64),
        np.empty((max_size, _NODE_COUNT)),
        np.empty((max_size + 1) * _NODE_COUNT),
    )
    return sums


@jit_kernel
def _convolve_series(
    offsets: Integers, x: Floats, sds: Floats, sums: Floats, first_nodes: Integers, weights: Floats, nodes: Floats
) -> None:
    for series in range(len(sds)):
        offset, size, grid_position = offsets[series], offsets[series + 1] - offsets[series], 0.0
        for i in range(size):
            if i:  # Cap the gap at the distance where points share no node.
                grid_position += min((x[offset + i] - x[offset + i - 1]) / (sds[series] * _NODE_SPACING), _NODE_COUNT)
            first_nodes[i] = int(grid_position)
            z = (grid_position - first_nodes[i] + _NODE_COUNT // 2 - 1) * _NODE_SPACING
            weight, ratio = math.exp(-z * z), math.exp((2 * z - _NODE_SPACING) * _NODE_SPACING)
            for k in range(_NODE_COUNT):
                weights[i, k] = weight
                weight, ratio = weight * ratio, ratio * _RATIO_DECAY
        for row in range(len(sums)):
            for k in range(int(grid_position) + _NODE_COUNT):
                nodes[k] = 0.0
            for i in range(size):
                value, local_nodes = sums[row, offset + i], nodes[first_nodes[i] :]
                for k in range(_NODE_COUNT):
                    local_nodes[k] += value * weights[i, k]
            for i in range(size):
                total, local_nodes = 0.0, nodes[first_nodes[i] :]
                for k in range(_NODE_COUNT):
                    total += local_nodes[k] * weights[i, k]
                sums[row, offset + i] = total * (_NODE_SPACING * math.sqrt(2 / math.pi))
