"""The kernel that integrates a unit's likelihood over the population, by adaptive Gauss–Hermite quadrature.

A unit's four parameters are its ln width, its location and the logits of twice its two lapse rates. Each unit keeps a
normal approximation of its posterior, which positions the nodes and is updated from their weighted moments (Naylor &
Smith 1982).
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from cpbatch.experiments.identification.fitting.posterior import evaluate_sigmoid
from cpbatch.experiments.identification.model import MAX_LAPSE, STANDARD_WIDTH
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.numeric.memory import (
    Scratch,
    VectorPointer,
    allocate_scratch,
    get_vector_pointer,
    offset_pointer,
    stack_alloc,
    view_scalars,
)
from cpbatch.numeric.simd import LANES, Lanes, broadcast, exp, log, maximum, minimum

LOG_WIDTH, LOCATION, LEFT_LOGIT, RIGHT_LOGIT = range(4)
DIMENSION = 4
FEATURE_COUNT = 2 * DIMENSION  # Each standardised parameter, then each one's square.
_NODE_COUNTS = (7, 2 * LANES, 4, 4)
_LAPSE_NODES = _NODE_COUNTS[LEFT_LOGIT] * _NODE_COUNTS[RIGHT_LOGIT]
_ROWS = math.prod(_NODE_COUNTS) // LANES
_NODE_FIELDS = DIMENSION + 1  # The coordinates and the log weight.
_PARAMETER_ROWS, _PRODUCT_ROWS = _ROWS * DIMENSION, FEATURE_COUNT * FEATURE_COUNT
_MAX_PASSES = 25
# The weight of the previous covariance in the next. It stops the nodes collapsing when one has all the weight.
_INERTIA = 0.15
_MAX_SHIFT, _MAX_VARIANCE_CHANGE = 0.15, 0.15  # Of the posterior, relative to the approximation, at convergence.
_LOGISTIC_WIDTH, _NORMAL_WIDTH = STANDARD_WIDTH["logistic"], STANDARD_WIDTH["normal"]


class UnitCounts(NamedTuple):
    """The responses of all units, with positions scaled to [−½, ½]. Unit i has rows `offsets[i]:offsets[i + 1]`."""

    offsets: Integers
    position: Scratch
    upper: Scratch
    lower: Scratch
    is_normal: bool


class UnitPosteriors(NamedTuple):
    """Each unit's normal approximation, and the integrals that the last pass gave."""

    mean: Floats  # Shape (unit, `DIMENSION`).
    covariance: Floats  # Shape (unit, `DIMENSION`, `DIMENSION`).
    log_likelihood: Floats  # Marginal, without binomial coefficients.
    feature_mean: Floats  # Shape (unit, `FEATURE_COUNT`).
    feature_covariance: Scratch  # Shape (unit, `FEATURE_COUNT`, `FEATURE_COUNT`).


@functools.cache
def build_nodes() -> Scratch:
    """Return the nodes, with shape (row, field, lane). Lanes differ in location, and adjacent rows in their lapses."""
    rules = [hermegauss(count) for count in _NODE_COUNTS]
    coordinates = np.meshgrid(*(nodes for nodes, _ in rules), indexing="ij")
    log_weights = (np.log(weights / weights.sum()) + nodes**2 / 2 for nodes, weights in rules)
    fields = np.stack([*coordinates, sum(np.meshgrid(*log_weights, indexing="ij"))], axis=-1)
    by_lane = fields.reshape(-1, LANES, _LAPSE_NODES, _NODE_FIELDS).transpose(0, 2, 3, 1)
    nodes = allocate_scratch(_ROWS * _NODE_FIELDS)
    nodes[: by_lane.size] = by_lane.ravel()
    return nodes


@jit_helper
def _sum_lanes(rows: VectorPointer, row: int) -> float:
    total = 0.0
    for lane in range(LANES):
        total += view_scalars(rows)[row * LANES + lane]
    return total


@jit_helper
def _factorise_covariance(covariance: Floats, unit: int, factor: VectorPointer) -> float:
    """Write the lower Cholesky factor of the unit's covariance to `factor` as scalars, and return its determinant."""
    values, determinant = view_scalars(factor), 1.0
    for i in range(DIMENSION):
        for j in range(i + 1):
            remainder = covariance[unit, i, j]
            for k in range(j):
                remainder -= values[i * DIMENSION + k] * values[j * DIMENSION + k]
            if i == j:
                values[i * DIMENSION + i] = math.sqrt(max(remainder, 1e-4 * covariance[unit, i, i]))
                determinant *= values[i * DIMENSION + i]
            else:
                values[i * DIMENSION + j] = remainder / values[j * DIMENSION + j]
    return determinant


@jit_helper
def _exp_bounded(value: Lanes) -> Lanes:
    return exp(maximum(minimum(value, 12.0), -12.0))


@jit_helper
def _add_log_likelihoods(
    counts: UnitCounts, unit: int, mean: Floats, offsets: VectorPointer, log_weights: VectorPointer
) -> None:
    """Add to `log_weights` the unit's log-likelihood at `_LAPSE_NODES` rows that share a width and a location."""
    left, right = stack_alloc(_LAPSE_NODES), stack_alloc(_LAPSE_NODES)
    for row in range(_LAPSE_NODES):
        left[row] = MAX_LAPSE / (1.0 + _exp_bounded(-(offsets[row * DIMENSION + LEFT_LOGIT] + mean[unit, LEFT_LOGIT])))
        right[row] = MAX_LAPSE / (
            1.0 + _exp_bounded(-(offsets[row * DIMENSION + RIGHT_LOGIT] + mean[unit, RIGHT_LOGIT]))
        )
    standard_width = _NORMAL_WIDTH if counts.is_normal else _LOGISTIC_WIDTH
    steepness = standard_width / _exp_bounded(offsets[LOG_WIDTH] + mean[unit, LOG_WIDTH])
    location = offsets[LOCATION] + mean[unit, LOCATION]
    for i in range(counts.offsets[unit], counts.offsets[unit + 1]):
        cdf, survival, _ = evaluate_sigmoid((counts.position[i] - location) * steepness, counts.is_normal)
        if counts.upper[i]:
            for row in range(_LAPSE_NODES):
                log_weights[row] += counts.upper[i] * log(left[row] * survival + (1.0 - right[row]) * cdf)
        if counts.lower[i]:
            for row in range(_LAPSE_NODES):
                log_weights[row] += counts.lower[i] * log(right[row] * cdf + (1.0 - left[row]) * survival)


@jit_helper
def _integrate_unit(
    counts: UnitCounts,
    nodes: VectorPointer,
    prior_mean: Floats,
    prior_sd: Floats,
    posteriors: UnitPosteriors,
    unit: int,
) -> bool:
    """Make one pass over the unit's nodes, update `posteriors`, and return whether its approximation has converged."""
    factor_rows, offsets, log_weights = stack_alloc(2), stack_alloc(_PARAMETER_ROWS), stack_alloc(_ROWS)
    centres, scales, features = stack_alloc(DIMENSION), stack_alloc(DIMENSION), stack_alloc(FEATURE_COUNT)
    sums, products, total = stack_alloc(FEATURE_COUNT), stack_alloc(_PRODUCT_ROWS), stack_alloc(1)
    volume, factor = _factorise_covariance(posteriors.covariance, unit, factor_rows), view_scalars(factor_rows)
    for i in range(DIMENSION):
        centres[i] = broadcast((posteriors.mean[unit, i] - prior_mean[unit, i]) / prior_sd[i])
        scales[i] = broadcast(1 / prior_sd[i])
        volume /= prior_sd[i]
    for row in range(_ROWS):
        log_weight = nodes[row * _NODE_FIELDS + DIMENSION]
        for i in range(DIMENSION):
            offset = broadcast(0.0)
            for j in range(i + 1):
                offset += factor[i * DIMENSION + j] * nodes[row * _NODE_FIELDS + j]
            offsets[row * DIMENSION + i] = offset
            score = offset * scales[i] + centres[i]
            log_weight -= 0.5 * score * score
        log_weights[row] = log_weight
    for row in range(0, _ROWS, _LAPSE_NODES):
        _add_log_likelihoods(
            counts, unit, posteriors.mean, offset_pointer(offsets, row * DIMENSION), offset_pointer(log_weights, row)
        )
    total[0] = log_weights[0]
    for row in range(_ROWS):
        total[0] = maximum(total[0], log_weights[row])
    peak = view_scalars(total)[0]
    for lane in range(LANES):
        peak = max(peak, view_scalars(total)[lane])

    # The features are relative to their values at the centre, so that float32 keeps the precision of their covariance.
    total[0] = broadcast(0.0)
    for i in range(FEATURE_COUNT):
        sums[i] = broadcast(0.0)
        for j in range(i + 1):
            products[i * FEATURE_COUNT + j] = broadcast(0.0)
    for row in range(_ROWS):
        weight = exp(maximum(log_weights[row] - peak, -40.0))
        total[0] += weight
        for i in range(DIMENSION):
            features[i] = offsets[row * DIMENSION + i] * scales[i]
            features[DIMENSION + i] = features[i] * (features[i] + 2.0 * centres[i])
        for i in range(FEATURE_COUNT):
            weighted = weight * features[i]
            sums[i] += weighted
            for j in range(i + 1):
                products[i * FEATURE_COUNT + j] += weighted * features[j]
    mass, means = _sum_lanes(total, 0), posteriors.feature_mean
    posteriors.log_likelihood[unit] = peak + math.log(mass * volume)
    for i in range(FEATURE_COUNT):
        means[unit, i] = _sum_lanes(sums, i) / mass
        for j in range(i + 1):
            covariance = _sum_lanes(products, i * FEATURE_COUNT + j) / mass - means[unit, i] * means[unit, j]
            posteriors.feature_covariance[unit, i, j] = posteriors.feature_covariance[unit, j, i] = covariance

    has_converged = True
    for i in range(DIMENSION):
        centre = (posteriors.mean[unit, i] - prior_mean[unit, i]) / prior_sd[i]
        shift, variance = means[unit, i] * prior_sd[i], posteriors.covariance[unit, i, i]
        variance_ratio = posteriors.feature_covariance[unit, i, i] * prior_sd[i] ** 2 / variance
        has_converged &= shift**2 < _MAX_SHIFT**2 * variance and abs(variance_ratio - 1) < _MAX_VARIANCE_CHANGE
        posteriors.mean[unit, i] += shift
        means[unit, i] += centre
        means[unit, DIMENSION + i] += centre**2
        for j in range(i + 1):
            covariance = posteriors.feature_covariance[unit, i, j] * prior_sd[i] * prior_sd[j]
            posteriors.covariance[unit, i, j] += (1 - _INERTIA) * (covariance - posteriors.covariance[unit, i, j])
    return has_converged


@jit_kernel
def integrate_units(
    counts: UnitCounts,
    nodes: Scratch,
    prior_mean: Floats,
    prior_sd: Floats,
    posteriors: UnitPosteriors,
    units: Integers,
) -> None:
    """Update `posteriors` for `units`, given each unit's `prior_mean` and the shared `prior_sd`."""
    for unit in units:
        for _ in range(_MAX_PASSES):
            if _integrate_unit(counts, get_vector_pointer(nodes), prior_mean, prior_sd, posteriors, unit):
                break
