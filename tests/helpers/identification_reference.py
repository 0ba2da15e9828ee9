"""A slow float64 reference implementation of the posterior intervals, independent of the kernels.

Scrambled Sobol points sample a grid over the five parameters. Refinement passes move the cell edges towards the
posterior mass, while some edges still cover each full axis. Scaled copies of the grid cover high overdispersion, which
widens all other parameters, and a shear removes any ridge between location and width. Points are then added until the
effective sample size reaches `target_effective_size`.
"""

import numpy as np
from scipy.stats import qmc

from cpbatch.experiments.identification.model import (
    OVERDISPERSION,
    compute_label_rates,
    compute_log_likelihood,
    compute_log_prior,
)

CELL_COUNT = 200
BLOCK_SIZE = 2**15
GRID_SCALES = (1, 1, 2, 5)


def evaluate_reference_posterior(points, position, upper, lower, min_width, sigmoid):
    log_density = compute_log_prior(points, position[0], position[-1], min_width)
    theta = points[:, OVERDISPERSION] ** 2 / (1 - points[:, OVERDISPERSION] ** 2)
    for x, k, m in zip(position, upper.astype(int), lower.astype(int), strict=True):
        if k + m > 12:
            log_density += compute_log_likelihood(x, k, m, points, sigmoid)
            continue
        # Pólya urn: each response increases the probability of its label.
        (p, q), probability = compute_label_rates(x, points, sigmoid), 1.0
        for j in range(k + m):
            probability = probability * (p + j * theta if j < k else q + (j - k) * theta) / (1 + j * theta)
        with np.errstate(divide="ignore"):
            log_density += np.log(probability)
    return log_density


def compute_weighted_quantiles(values, weights, probabilities):
    order = np.argsort(values)
    return np.interp(probabilities, (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum(), values[order])


def compute_effective_size(weights):
    return weights.sum() ** 2 / (weights @ weights)


def compute_reference_intervals(
    position, upper, lower, min_width, sigmoid, target_effective_size=60_000, max_points=2**23
):
    """Return the lower and upper bounds of the 95% intervals, and the effective sample size."""
    span, unit_grid, sobol = np.ptp(position), np.linspace(0, 1, CELL_COUNT + 1), qmc.Sobol(5, seed=1)
    max_width = 3 * max(span, 2 * min_width)

    def build_full_axes(shear):
        min_location, max_location = (
            position[0] - span / 2 - max(shear, 0) * max_width,
            position[-1] + span / 2 - min(shear, 0) * max_width,
        )
        widths = np.geomspace(min_width, max_width, CELL_COUNT + 1)
        return np.array(
            [
                min_location + unit_grid * (max_location - min_location),
                widths,
                unit_grid**2 / 2,
                unit_grid**2 / 2,
                0.999 * unit_grid**3,
            ]
        )

    def compute_cell_edges(values, weights, full_axis, grid_scale):
        quantiles = compute_weighted_quantiles(values, weights, unit_grid)
        quantiles = quantiles[CELL_COUNT // 2] + grid_scale * (quantiles - quantiles[CELL_COUNT // 2])
        knots = np.union1d(np.clip(quantiles, full_axis[0], full_axis[-1]), full_axis)
        probabilities = 0.9 * np.interp(knots, quantiles, unit_grid) + 0.1 * np.interp(knots, full_axis, unit_grid)
        return np.interp(unit_grid, (probabilities - probabilities[0]) / (probabilities[-1] - probabilities[0]), knots)

    def draw_weighted_points(grids, shear):
        cell_coordinates = np.split(sobol.random(BLOCK_SIZE) * CELL_COUNT, len(grids))
        axes = [
            np.concatenate(
                [
                    np.interp(grid_coordinates[:, j], unit_grid * CELL_COUNT, grid[j])
                    for grid_coordinates, grid in zip(cell_coordinates, grids, strict=True)
                ]
            )
            for j in range(5)
        ]
        density = sum(
            1 / np.prod([np.diff(grid[j])[np.searchsorted(grid[j, 1:-1], axes[j])] for j in range(5)], axis=0)
            for grid in grids
        )
        points = np.column_stack([axes[0] + shear * axes[1], *axes[1:]])
        return points, evaluate_reference_posterior(points, position, upper, lower, min_width, sigmoid) - np.log(
            density
        )

    grids, shear, untempered_count = [build_full_axes(0)], 0, 0
    for _ in range(12):
        points, log_weights = draw_weighted_points(grids, shear)
        inverse_temperature = 1.0
        while compute_effective_size(weights := np.exp(inverse_temperature * (log_weights - log_weights.max()))) < 150:
            inverse_temperature *= 0.7
        covariance = np.cov(points[:, :2].T, aweights=weights)
        is_ridge = covariance[0, 1] ** 2 > 0.6 * covariance[0, 0] * covariance[1, 1]
        shear = covariance[0, 1] / covariance[1, 1] if is_ridge else 0
        points[:, 0] -= shear * points[:, 1]
        grids = [
            np.array(
                [
                    compute_cell_edges(points[:, j], weights, full_axis, grid_scale)
                    for j, full_axis in enumerate(build_full_axes(shear))
                ]
            )
            for grid_scale in GRID_SCALES
        ]
        untempered_count += inverse_temperature == 1
        if untempered_count == 2:
            break

    points, log_weights, point_count = np.empty((0, 5)), np.empty(0), 0
    while point_count < max_points and (
        not point_count or compute_effective_size(np.exp(log_weights - log_weights.max())) < target_effective_size
    ):
        blocks = [draw_weighted_points(grids, shear) for _ in range(max(1, point_count // BLOCK_SIZE // 3))]
        points, log_weights = (np.concatenate(arrays) for arrays in zip((points, log_weights), *blocks, strict=True))
        point_count, retained_mask = point_count + len(blocks) * BLOCK_SIZE, log_weights > log_weights.max() - 25
        points, log_weights = points[retained_mask], log_weights[retained_mask]
    weights = np.exp(log_weights - log_weights.max())
    low, high = np.transpose([compute_weighted_quantiles(values, weights, [0.025, 0.975]) for values in points.T])
    return low, high, compute_effective_size(weights)
