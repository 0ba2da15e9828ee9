"""The hierarchical covariance model: ln noise, logit lapse and logit bias are independent normal over listeners.

    likelihood = Π_listeners ∫ L_listener(θ) N(θ; medians, variances) dθ

A listener's L is strongly non-Gaussian, with nonlinearly dependent parameters, so it is tabulated on a grid. The
integral is a sum over nodes, each weighted by the normal mass in its cell. A point is the three medians followed by the
three variances.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import ndtr

from cpbatch.experiments.adaptation.fitting.fits import compute_choices_by_noise
from cpbatch.experiments.adaptation.fitting.likelihood import add_log_likelihoods
from cpbatch.experiments.adaptation.fitting.workspace import AdaptationArrays
from cpbatch.experiments.adaptation.input.trials import build_arrays
from cpbatch.experiments.adaptation.model import MODEL_PARAMETERS, NOISE_LIMITS
from cpbatch.experiments.adaptation.tables import COHORT_ESTIMATES
from cpbatch.numeric.arrays import Floats
from cpbatch.settings import Settings
from cpbatch.stats.student_t import compute_t_critical_value

_MAX_Z = 15.0  # In SDs. The normal mass beyond this is negligible.
_MIN_LOG_LIKELIHOOD = -200.0  # Relative to the maximum. Keeps sums positive and avoids slow subnormal numbers.
_MAX_VARIANCE = 25.0
_MAX_COARSENESS = 24.0  # `is_coarse` accepts cells one standard error wide for this many listeners.
_MAX_ITERATIONS, _TOLERANCE = 60, 1e-3
# A normal density's derivative by its variance is half its second derivative by its mean. For each coordinate of a
# point, these give the order of differentiation by each median, and the factor.
_DERIVATIVE_ORDERS, _DERIVATIVE_FACTORS = (
    np.vstack([np.eye(3, dtype=int), 2 * np.eye(3, dtype=int)]),
    np.repeat([1, 0.5], 3),
)
_GRADIENT_INDICES = _DERIVATIVE_ORDERS @ [25, 5, 1]  # Indices in a flattened table of derivatives of order 0 to 4.
_HESSIAN_INDICES = _GRADIENT_INDICES[:, None] + _GRADIENT_INDICES


class GridAxis(NamedTuple):
    """A sinh-spaced grid from `low` to `high`: nearly uniform within `core_width` of `centre`, sparser outside."""

    low: float
    high: float
    centre: float
    core_width: float
    size: int

    @property
    def step(self) -> float:
        return (self._transform_value(self.high) - self._transform_value(self.low)) / (self.size - 1)

    def get_values(self, index: Floats) -> Floats:
        return self.centre + self.core_width * np.sinh(self._transform_value(self.low) + self.step * index)

    @property
    def nodes(self) -> Floats:
        return self.get_values(np.arange(self.size, dtype=float))

    def refine_around(self, endpoints: Sequence[float], sd: float) -> GridAxis:
        """Return a finer axis that covers `endpoints`, with a margin of 4 `sd` plus two cells."""
        centre = min(max(self.centre, min(endpoints)), max(endpoints))
        margin = 4 * sd + 2 * self.step * math.hypot(self.core_width, centre - self.centre)
        low, high = max(min(endpoints) - margin, self.low), min(max(endpoints) + margin, self.high)
        return GridAxis(low, high, centre, self.core_width / 2, self.size)

    def _transform_value(self, value: float) -> float:
        return math.asinh((value - self.centre) / self.core_width)


class QuadraticExpansion(NamedTuple):
    point: Floats
    value: float  # The log-likelihood, up to a constant.
    gradient: Floats
    hessian: Floats


class HierarchicalModel:
    def __init__(self, axes: Sequence[GridAxis], log_likelihoods: Floats) -> None:
        """Take `log_likelihoods` of shape (listeners, *axis sizes), and overwrite it in place to save memory."""
        self.likelihoods = log_likelihoods
        for table in self.likelihoods:
            table[:] = _deconvolve_grid(np.exp(np.maximum(table - table.max(), _MIN_LOG_LIKELIHOOD)))
        low, high, self.centres, self.core_widths, _ = np.array(axes).T
        self.steps = np.array([axis.step for axis in axes])
        self.lower, self.upper = np.append(low, np.zeros(3)), np.append(high, np.full(3, _MAX_VARIANCE))
        # The outer cells are unbounded, so the mass beyond a limit is assigned to the node at that limit.
        self.edges = np.full((3, max(axis.size for axis in axes) + 1), np.inf)
        for edges, axis in zip(self.edges, axes, strict=True):
            edges[0], edges[1 : axis.size] = -np.inf, axis.get_values(np.arange(0.5, axis.size - 1, dtype=float))

    def _compute_cell_widths(self, point: Floats) -> Floats:
        """Return the cell width of each axis at the medians of `point`."""
        return np.asarray(self.steps * np.hypot(self.core_widths, point[:3] - self.centres))

    def is_coarse(self, point: Floats) -> bool:
        """Return whether discretisation could bias the fit. The error per listener grows as (cell width / SE)⁴."""
        listener_count = len(self.likelihoods)
        information = -self.compute_expansion(point).hessian.diagonal()[:3] / listener_count
        return bool(listener_count * (information * self._compute_cell_widths(point) ** 2).max() ** 2 > _MAX_COARSENESS)

    def compute_expansion(self, point: Floats) -> QuadraticExpansion:
        """Compute the marginal log-likelihood, its gradient and its Hessian at `point`."""
        # An SD of at least half a cell keeps the likelihood smooth as a median crosses a cell edge.
        masses = _compute_cell_masses(
            self.edges, point[:3], np.sqrt(point[3:] + self._compute_cell_widths(point) ** 2 / 4)
        )
        listener_count, noise_count, lapse_count, bias_count = self.likelihoods.shape
        sums = masses[0, :, :noise_count] @ self.likelihoods.reshape(listener_count, noise_count, -1)
        sums = masses[1, :, :lapse_count] @ sums.reshape(-1, lapse_count, bias_count)
        sums = (sums.reshape(listener_count, -1, bias_count) @ masses[2, :, :bias_count].T).reshape(listener_count, -1)
        ratios = sums / sums[:, :1]
        scores = ratios[:, _GRADIENT_INDICES] * _DERIVATIVE_FACTORS
        gradient = scores.sum(axis=0)
        hessian = ratios.sum(axis=0)[_HESSIAN_INDICES] * _DERIVATIVE_FACTORS * _DERIVATIVE_FACTORS[:, None]
        hessian -= np.einsum("ni,nj->ij", scores, scores)
        # Chain rule: the half-cell width depends on the median.
        jacobian = np.eye(6) + np.diag(self.steps**2 * (point[:3] - self.centres) / 2, -3)
        hessian = jacobian.T @ hessian @ jacobian
        hessian[:3, :3] += np.diag(gradient[3:] * self.steps**2 / 2)
        return QuadraticExpansion(point, float(np.log(sums[:, 0]).sum()), gradient @ jacobian, hessian)

    def newton_maximise(self, start: Floats, fixed_index: int | None = None) -> QuadraticExpansion:
        """Maximise from `start` by bounded Newton steps, holding the coordinate `fixed_index` constant."""
        current = self.compute_expansion(start)
        for _ in range(_MAX_ITERATIONS):
            step = self._compute_newton_step(current, fixed_index)
            if step @ current.gradient < _TOLERANCE:
                break
            step /= max(1, np.abs(step).max())
            while (
                candidate := self.compute_expansion(np.clip(current.point + step, self.lower, self.upper))
            ).value <= current.value:
                step /= 4
                if np.abs(step).max() < 1e-6:
                    return current
            current = candidate
        return current

    def _compute_newton_step(self, current: QuadraticExpansion, fixed_index: int | None) -> Floats:
        def is_at_bound(direction: Floats) -> Floats:
            return np.where(direction < 0, current.point <= self.lower, current.point >= self.upper)

        is_free = np.logical_not(is_at_bound(current.gradient)) & (np.arange(6) != fixed_index)
        while True:
            # Absolute eigenvalues give an ascent direction even where the log-likelihood is not concave.
            curvatures, directions = np.linalg.eigh(current.hessian * is_free * is_free[:, None])
            step = is_free * (directions @ ((current.gradient * is_free) @ directions / (np.abs(curvatures) + 1e-6)))
            is_blocked = np.logical_and(is_free, is_at_bound(step))
            if not is_blocked.any():
                return np.asarray(step)
            is_free &= ~is_blocked

    def fit_parameters(self) -> tuple[Floats, Floats]:
        """Return the maximum-likelihood point, shape (6,), and the medians' 95% profile intervals, shape (3, 2)."""
        # For the mean of a normal sample this cutoff gives Student's interval exactly. χ² would be too narrow.
        listener_count = len(self.likelihoods)
        cutoff = (
            listener_count / 2 * math.log1p(compute_t_critical_value(listener_count - 1) ** 2 / (listener_count - 1))
        )
        optimum = self.newton_maximise(np.append(self.centres, np.full(3, 0.25)))
        while True:
            bounds = [
                self._find_profile_bound(optimum, j, direction, cutoff) for j in range(3) for direction in (-1, 1)
            ]
            best_bound = max(bounds, key=lambda bound: bound.value)
            if best_bound.value <= optimum.value + 10 * _TOLERANCE:
                return optimum.point, np.array([bound.point[n // 2] for n, bound in enumerate(bounds)]).reshape(3, 2)
            optimum = self.newton_maximise(best_bound.point)

    def _find_profile_bound(
        self, optimum: QuadraticExpansion, j: int, direction: int, cutoff: float
    ) -> QuadraticExpansion:
        """Move median `j` in `direction` until the profile log-likelihood is `cutoff` below `optimum`.

        Stop early at the median's limit, or at a point with a higher log-likelihood than `optimum`.
        """
        limit = self.upper[j] if direction > 0 else self.lower[j]
        inner_fit, outer_median, current = optimum, None, optimum
        target = optimum.point[j] + direction * 2 * self.steps[j] * self.core_widths[j]
        for _ in range(_MAX_ITERATIONS):
            if inner_fit.point[j] == limit:
                return inner_fit
            start = inner_fit.point.copy()
            start[j] = np.clip(target, self.lower[j], self.upper[j])
            current = self.newton_maximise(start, j)
            if abs(optimum.value - current.value - cutoff) < 20 * _TOLERANCE:
                # Variation in noise and variation in lapse predict similar responses, so the likelihood has two ridges.
                # The search may be on the lower one, so refit the bound from another start.
                start = np.append(self.centres, np.ones(3))
                start[j] = current.point[j]
                if (restart_fit := self.newton_maximise(start, j)).value > current.value + 20 * _TOLERANCE:
                    current, outer_median = restart_fit, None
            decrease = optimum.value - current.value
            if decrease < -10 * _TOLERANCE or abs(decrease - cutoff) < 20 * _TOLERANCE:
                break
            if decrease < cutoff:
                inner_fit = current
            else:
                outer_median = current.point[j]
            # The square root of `decrease` is nearly linear in the median, so apply Newton's method to it.
            slope, decrease = max(-direction * current.gradient[j], 1e-9), max(decrease, _TOLERANCE)
            target = current.point[j] + direction * min(2 * (math.sqrt(decrease * cutoff) - decrease) / slope, 1)
            if outer_median is not None:
                if abs(outer_median - inner_fit.point[j]) < _TOLERANCE:
                    break
                if (target - inner_fit.point[j]) * (target - outer_median) >= 0:
                    target = (inner_fit.point[j] + outer_median) / 2
        return current


def _deconvolve_grid(table: Floats) -> Floats:
    """Correct `table` for the smoothing that the grid adds, which would bias the between-listener variances.

    The smoothing variance, in cells², is 1/4 from the half cell in `compute_expansion` plus 1/12 from rounding to a
    node. The smoothing adds half that variance times the second difference. The correction is multiplicative, so that
    the likelihood stays positive.
    """
    curvature = np.zeros_like(table)
    for axis in range(table.ndim):
        axis_view = table.swapaxes(0, axis)
        curvature.swapaxes(0, axis)[1:-1] += axis_view[2:] - 2 * axis_view[1:-1] + axis_view[:-2]
    return np.asarray(table * np.exp(np.maximum(-(1 / 4 + 1 / 12) / 2 * curvature / table, _MIN_LOG_LIKELIHOOD)))


def _compute_cell_masses(edges: Floats, medians: Floats, sds: Floats) -> Floats:
    """Return the normal mass in each cell and its first four derivatives by the median, shape (axes, 5, cells)."""
    z = np.clip((edges - medians[:, None]) / sds[:, None], -_MAX_Z, _MAX_Z)
    density, is_above_median = np.exp(-z * z / 2) / -math.sqrt(2 * math.pi), z > 0
    # Above the median, use the CDF minus 1, so that the upper tail is not lost to rounding.
    tail = ndtr(-np.abs(z)) * (1 - 2 * is_above_median)
    cdf_derivatives = np.stack([tail, density, density * z, density * (z * z - 1), density * z * (z * z - 3)], axis=1)
    masses = (cdf_derivatives[:, :, 1:] - cdf_derivatives[:, :, :-1]) / sds[:, None, None] ** np.arange(5)[:, None]
    masses[:, 0] += is_above_median[:, 1:] != is_above_median[:, :-1]
    return np.asarray(masses)


_PARAMETERS = MODEL_PARAMETERS["covariance"]
MIN_FIT_LISTENERS, MAX_FIT_LISTENERS = 2, 1000  # Each listener's likelihood table takes 93 kB.
_NODE_COUNTS, _CORE_WIDTH = (16, 27, 27), 0.7  # Grid resolution. `make validate` compares it with a much finer grid.
_MAX_GRIDS = 4
_LOGIT_LIMIT = 6.0  # A lapse or bias within 0.0025 of 0 or 1 is reported as 0 or 1.


def fit_median_listener(responses: pl.DataFrame, pooled_fit: Mapping[str, Any], settings: Settings) -> dict[str, float]:
    """Return `COHORT_ESTIMATES` for the `responses` to one test stop.

    `pooled_fit` is their pooled covariance fit, which determines the centre of the grid.
    """
    arrays = build_arrays(
        responses.lazy(), responses.select("listener", "test_stop").unique().sort("listener"), settings
    )
    initial_axes = [
        _build_axis(parameter, pooled_fit, node_count, settings)
        for parameter, node_count in zip(_PARAMETERS, _NODE_COUNTS, strict=True)
    ]
    axes = initial_axes
    for _ in range(_MAX_GRIDS):
        model = HierarchicalModel(axes, _tabulate_log_likelihoods(arrays, axes, settings))
        point, intervals = model.fit_parameters()
        if not model.is_coarse(point):
            break
        # Many responses from similar listeners need a finer grid. Their parameters are also near `pooled_fit`.
        axes = [
            axis.refine_around(
                [
                    *ci_bounds,
                    *(
                        _convert_to_coordinate(parameter, pooled_fit[parameter + suffix])
                        for suffix in ("_low", "_high")
                    ),
                ],
                sd,
            )
            for parameter, axis, ci_bounds, sd in zip(_PARAMETERS, axes, intervals, np.sqrt(point[3:]), strict=True)
        ]
    estimates = []
    for parameter, axis, median, ci_bounds, sd in zip(
        _PARAMETERS, initial_axes, point[:3], intervals, np.sqrt(point[3:]), strict=True
    ):
        limits = dict(zip((axis.low, axis.high), _get_parameter_limits(parameter, settings), strict=True))
        estimates += [
            limits.get(value, float(_convert_from_coordinate(parameter, value))) for value in (median, *ci_bounds)
        ] + [float(sd)]
    return dict(zip(COHORT_ESTIMATES, estimates, strict=True))


def _get_parameter_limits(parameter: str, settings: Settings) -> tuple[float, float]:
    return NOISE_LIMITS[settings.vot_scale] if parameter == "noise" else (0.0, 1.0)


def _convert_to_coordinate(parameter: str, value: float) -> float:
    if parameter == "noise":
        return math.log(value)
    with np.errstate(divide="ignore"):
        return float(np.clip(np.log(value) - np.log1p(-value), -_LOGIT_LIMIT, _LOGIT_LIMIT))


def _convert_from_coordinate(parameter: str, value: Floats) -> Floats:
    return np.exp(value) if parameter == "noise" else 1 / (1 + np.exp(-value))


def _build_axis(parameter: str, pooled_fit: Mapping[str, Any], node_count: int, settings: Settings) -> GridAxis:
    """Build the axis of `parameter`, centred in the pooled interval for noise and at ½ for lapse and bias.

    Nodes are densest at the centre, where responses are most informative.
    """
    centre = (pooled_fit["noise_low"] + pooled_fit["noise_high"]) / 2 if parameter == "noise" else 0.5
    low, high = (_convert_to_coordinate(parameter, limit) for limit in _get_parameter_limits(parameter, settings))
    return GridAxis(low, high, _convert_to_coordinate(parameter, centre), _CORE_WIDTH, node_count)


def _tabulate_log_likelihoods(arrays: AdaptationArrays, axes: list[GridAxis], settings: Settings) -> Floats:
    """Return log-likelihoods on the grid `axes`, with shape (listeners, noise, lapse, bias)."""
    noise, lapse, bias = (
        _convert_from_coordinate(parameter, axis.nodes) for parameter, axis in zip(_PARAMETERS, axes, strict=True)
    )
    q = compute_choices_by_noise(arrays, "covariance", noise, None, settings)
    guess_rates = np.array([np.outer(lapse, bias).ravel(), np.outer(lapse, 1 - bias).ravel()])
    table = np.zeros((len(arrays.stop), len(noise), guess_rates.shape[1]))
    attention_rates = np.repeat(1 - lapse, len(bias))
    add_log_likelihoods(
        arrays.series_offsets,
        arrays.response_counts,
        q,
        guess_rates,
        attention_rates,
        np.ones_like(attention_rates),
        table,
    )
    return table.reshape(-1, len(noise), len(lapse), len(bias))
