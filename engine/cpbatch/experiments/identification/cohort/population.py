"""The population model of labelling curves.

A unit is one listener's trials in one cell of the design. Its responses are binomial, with the curve of model.py. Its
ln width, location and two lapse logits are independent and normal among units:

    parameter ~ Normal(design row · coefficients, sd²),   lapse = ½ logistic(logit)

The fit maximises the marginal likelihood times weak normal priors on the coefficients and on each ln sd. With shared
lapses, the logits have only an intercept. With free lapses they have the whole design, and a unit may instead be a
guesser, whose rate does not depend on position. Positions are scaled to [−½, ½].
"""

import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, expit

from cpbatch.experiments.identification.cohort.quadrature import (
    DIMENSION,
    FEATURE_COUNT,
    LEFT_LOGIT,
    LOG_WIDTH,
    UnitCounts,
    UnitPosteriors,
    build_nodes,
    integrate_units,
)
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.parallel import ThreadPool

# A unit's likelihood depends on its four means, the four ln SDs and the logit of the proportion of guessers.
LOG_SDS, GUESSER_LOGIT = slice(DIMENSION, FEATURE_COUNT), FEATURE_COUNT
LOCAL_COUNT = FEATURE_COUNT + 1
_PRIOR_MEAN = np.array([np.log(0.4), 0, -3, -3, *np.log([0.4, 0.12, 1, 1]), -3])
_PRIOR_SD = np.array([2, 1, 2, 2, 0.8, 1.2, 0.3, 0.3, 2])
# The quadrature has four nodes for each lapse logit, and is inaccurate for a larger SD.
_UPPER_BOUND = np.array([*[np.inf] * 6, *np.log([1.8, 1.8]), np.inf])
_TERM_PRIOR_SD = np.array([1.5, 1, 0.75, 0.75])  # Of each term's root mean square over the design.
_MAX_STEP = np.array([0.8, 0.3, 1.5, 1.5, 0.6, 0.6, 0.6, 0.6, 1.5])
_GUESSER_CONCENTRATION = 8  # A guesser's rate is Beta(8, 8).
_MAX_ITERATIONS = 40
# Of the Newton decrement, the squared distance to the mode in standard errors. For step-like curves the quadrature's
# error can exceed the first value, so the tolerance grows over the iterations.
_TOLERANCES = np.geomspace(3e-4, 1e3, _MAX_ITERATIONS).clip(1e-3, 0.3)
_MIN_PARALLEL_UNITS, _BLOCK_SIZE = 200, 4096


class Units(NamedTuple):
    """The responses and the design of the units of one boundary."""

    counts: UnitCounts
    listener: Integers  # Each unit's listener index, ascending.
    design_row: Integers  # Each unit's row of `design`.
    design: Floats  # The distinct rows of the design matrix. The first column is the intercept.
    column_scale: Floats  # The prior SD of each column's coefficient, relative to that of its term.


class Derivatives(NamedTuple):
    """Each unit's gradient and negative Hessian of the log-likelihood, in its `LOCAL_COUNT` parameters."""

    gradient: Floats
    curvature: NDArray[np.float32]


class PopulationModel:
    """The model's parameter vector and log posterior, for `units`."""

    def __init__(self, units: Units, has_free_lapses: bool, thread_pool: ThreadPool) -> None:
        self.units, self.has_free_lapses = units, has_free_lapses
        unit_count, column_count = len(units.listener), units.design.shape[1]
        self._thread_pool = thread_pool if unit_count >= _MIN_PARALLEL_UNITS else ThreadPool()
        # Each parameter is the coefficient of one design column for one local parameter.
        varying_count = DIMENSION if has_free_lapses else LEFT_LOGIT
        sizes = [column_count] * varying_count + [1] * (FEATURE_COUNT + has_free_lapses - varying_count)
        self.local_index = np.repeat(np.arange(len(sizes)), sizes)
        self.column_index = np.concatenate([np.arange(size) for size in sizes])
        self._selection = np.eye(LOCAL_COUNT)[self.local_index]
        self._columns = units.design[:, self.column_index]
        self._row_order = np.argsort(units.design_row, kind="stable")
        self._row_starts = np.searchsorted(units.design_row[self._row_order], np.arange(len(units.design)))
        is_intercept = self.column_index == 0
        term_sd = _TERM_PRIOR_SD[self.local_index % DIMENSION] * units.column_scale[self.column_index]
        self.prior_mean = np.where(is_intercept, _PRIOR_MEAN[self.local_index], 0)
        self.prior_precision = np.where(is_intercept, _PRIOR_SD[self.local_index], term_sd) ** -2
        self._prior = np.tile(_PRIOR_MEAN[:DIMENSION], (unit_count, 1)), np.exp(_PRIOR_MEAN[LOG_SDS])
        self.posteriors = _create_posteriors(*self._prior)
        self._guesser_log_likelihood = _compute_guesser_log_likelihood(units.counts)

    def predict_parameters(self, coefficients: Floats, design: Floats) -> Floats:
        """Return the local parameters for each row of `design`."""
        return (design[:, self.column_index] * coefficients) @ self._selection

    def compute_jacobian(self, local_gradient: Floats, design: Floats) -> Floats:
        """Return, for each row of `design`, a function's gradient in the coefficients from its `local_gradient`."""
        return local_gradient[:, self.local_index] * design[:, self.column_index]

    def compute_derivatives(self, coefficients: Floats) -> Derivatives:
        """Return each unit's derivatives at `coefficients`."""
        local = self.predict_parameters(coefficients, self.units.design)
        mean, sd = local[self.units.design_row, :DIMENSION].copy(), np.exp(local[0, LOG_SDS])
        posteriors = self.posteriors
        _replace_prior(posteriors, *self._prior, mean, sd)
        self._prior = mean, sd
        derivatives = Derivatives(
            np.zeros((len(mean), LOCAL_COUNT)), np.zeros((len(mean), LOCAL_COUNT, LOCAL_COUNT), np.float32)
        )

        def evaluate_units(indices: Integers) -> None:
            for start in range(0, len(indices), _BLOCK_SIZE):
                block = indices[start : start + _BLOCK_SIZE]
                integrate_units(self.units.counts, build_nodes(), mean, sd, posteriors, block)
                rows = slice(block[0], block[-1] + 1)
                gradient, curvature = derivatives.gradient[rows], derivatives.curvature[rows]
                _fill_normal_derivatives(posteriors, rows, sd, gradient, curvature)
                if self.has_free_lapses:
                    log_odds = self._guesser_log_likelihood[rows] - posteriors.log_likelihood[rows]
                    _mix_in_guessers(log_odds, local[0, GUESSER_LOGIT], gradient, curvature)

        self._thread_pool.map_tasks(evaluate_units, np.arange(len(mean)))
        return derivatives

    def sum_derivatives(self, derivatives: Derivatives) -> tuple[Floats, Floats]:
        """Return the log-likelihood's gradient and negative Hessian in the coefficients."""
        design = self.units.design
        gradient, curvature = (
            np.add.reduceat(values[self._row_order], self._row_starts, dtype=np.float64) for values in derivatives
        )
        blocks = [
            design[:, self.column_index[self.local_index == index]].T
            @ (curvature[:, index, self.local_index] * self._columns)
            for index in range(self.local_index[-1] + 1)
        ]
        return (gradient[:, self.local_index] * self._columns).sum(axis=0), np.concatenate(blocks)

    def fit_coefficients(self, start: Floats) -> tuple[Floats, Derivatives, bool]:
        """Return the posterior mode, the derivatives there, and whether Newton's method converged from `start`."""
        coefficients, step, initial_slope = start, np.zeros_like(start), 0.0
        upper_bound = _UPPER_BOUND[self.local_index]
        for tolerance in _TOLERANCES:
            derivatives = self.compute_derivatives(coefficients)
            gradient, curvature = self.sum_derivatives(derivatives)
            gradient -= self.prior_precision * (coefficients - self.prior_mean)
            is_bounded = (coefficients >= upper_bound) & (gradient > 0)
            gradient[is_bounded] = curvature[is_bounded] = curvature[:, is_bounded] = 0
            if (slope := gradient @ step) < -0.7 * initial_slope:
                # The last step overshot: go back to where the secant puts the maximum along it.
                retreat = step * slope / (slope - initial_slope)
                coefficients, step, initial_slope = coefficients - retreat, np.zeros_like(step), 0.0
                continue
            step = self.invert_curvature(curvature, is_at_mode=False) @ gradient
            if gradient @ step < tolerance:
                return np.minimum(coefficients + step, upper_bound), derivatives, True
            step /= max(1, (np.abs(self.predict_parameters(step, self.units.design)) / _MAX_STEP).max())
            coefficients, initial_slope = np.minimum(coefficients + step, upper_bound), float(gradient @ step)
        return coefficients, derivatives, False

    def invert_curvature(self, curvature: Floats, is_at_mode: bool) -> Floats:
        """Return the inverse of `curvature` plus the prior's precision.

        Negative eigenvalues of `curvature` are clipped at the mode. Elsewhere they are negated, to limit the step.
        """
        scale = self.prior_precision**-0.5
        values, vectors = np.linalg.eigh(scale[:, None] * curvature * scale)
        vectors *= scale[:, None]
        inverse: Floats = vectors / (1 + (np.maximum(values, 0) if is_at_mode else np.abs(values))) @ vectors.T
        return inverse

    def sum_by_listener(self, local_values: Floats) -> Floats:
        """Return, for each listener, the sum over their units of `local_values` as a gradient in the coefficients."""
        starts = np.flatnonzero(np.diff(self.units.listener, prepend=-1))
        return np.add.reduceat(local_values[:, self.local_index] * self._columns[self.units.design_row], starts)

    def predict_change(self, change: Floats) -> Floats:
        """Return the change of each unit's local parameters, given a `change` of the coefficients for each listener."""
        return (change[self.units.listener] * self._columns[self.units.design_row]) @ self._selection

    def adopt_fit(self, other: PopulationModel, coefficients: Floats) -> Floats:
        """Take over the approximations of `other`, and return a start that equals its `coefficients` where it can."""
        self.posteriors, self._prior = copy.deepcopy(other.posteriors), other._prior
        start = np.zeros((LOCAL_COUNT, self.units.design.shape[1]))
        start[self.local_index, self.column_index] = self.prior_mean
        start[other.local_index, other.column_index] = coefficients
        # Without a class for guessers, they inflate the SD of the width, which would trap this fit in a local maximum.
        width_sd_index = DIMENSION + LOG_WIDTH
        start[width_sd_index, 0] = min(start[width_sd_index, 0], _PRIOR_MEAN[width_sd_index])
        return np.asarray(start[self.local_index, self.column_index])

    def copy_with_counts(self, counts: UnitCounts) -> PopulationModel:
        """Return the model for other `counts` of the same units, starting from this one's approximations."""
        model = copy.copy(self)
        model.units, model.posteriors = self.units._replace(counts=counts), copy.deepcopy(self.posteriors)
        model._guesser_log_likelihood = _compute_guesser_log_likelihood(counts)
        return model


def _create_posteriors(mean: Floats, sd: Floats) -> UnitPosteriors:
    unit_count = len(mean)
    return UnitPosteriors(
        mean.copy(),
        np.tile(np.diag(sd**2), (unit_count, 1, 1)),
        np.empty(unit_count),
        np.empty((unit_count, FEATURE_COUNT)),
        np.empty((unit_count, FEATURE_COUNT, FEATURE_COUNT), np.float32),
    )


def _replace_prior(posteriors: UnitPosteriors, old_mean: Floats, old_sd: Floats, mean: Floats, sd: Floats) -> None:
    """Move the normal approximations to about where they lie under the new prior, so that one pass usually suffices."""
    prior_weight = np.minimum(np.diagonal(posteriors.covariance, axis1=1, axis2=2) / old_sd**2, 1)
    variance_ratio = 1 / (1 + prior_weight * (old_sd**2 / sd**2 - 1))
    pull = (mean - posteriors.mean) * old_sd**2 / sd**2 - (old_mean - posteriors.mean)
    posteriors.mean[:] += variance_ratio * prior_weight * pull
    posteriors.covariance[:] *= np.sqrt(variance_ratio[:, :, None] * variance_ratio[:, None, :])


def _compute_guesser_log_likelihood(counts: UnitCounts) -> Floats:
    upper, lower = (np.add.reduceat(n, counts.offsets[:-1], dtype=np.float64) for n in (counts.upper, counts.lower))
    shape = _GUESSER_CONCENTRATION
    log_likelihood: Floats = betaln(upper + shape, lower + shape) - betaln(shape, shape)
    return log_likelihood


def _fill_normal_derivatives(
    posteriors: UnitPosteriors, rows: slice, sd: Floats, gradient: Floats, curvature: NDArray[np.float32]
) -> None:
    """Write the derivatives in the means and ln SDs, from the posterior moments of `rows` (Louis 1982)."""
    scale, means, log_sds = (
        np.append(1 / sd, np.ones(DIMENSION)),
        np.arange(DIMENSION),
        np.arange(DIMENSION, 2 * DIMENSION),
    )
    moments = posteriors.feature_mean[rows] * scale
    gradient[:, :FEATURE_COUNT] = moments
    gradient[:, LOG_SDS] -= 1
    curvature[:, :FEATURE_COUNT, :FEATURE_COUNT] = posteriors.feature_covariance[rows] * -np.outer(scale, scale)
    curvature[:, means, means] += sd**-2
    curvature[:, means, log_sds] += 2 * moments[:, :DIMENSION]
    curvature[:, log_sds, means] += 2 * moments[:, :DIMENSION]
    curvature[:, log_sds, log_sds] += 2 * moments[:, DIMENSION:]


def _mix_in_guessers(
    log_likelihood_ratio: Floats, guesser_logit: float, gradient: Floats, curvature: NDArray[np.float32]
) -> None:
    """Update `gradient` and `curvature` to those of the mixture in which a unit may be a guesser."""
    prior, posterior = expit(guesser_logit), expit(log_likelihood_ratio + guesser_logit)
    gradient[:, GUESSER_LOGIT] = -1
    curvature -= posterior[:, None, None] * gradient[:, :, None] * gradient[:, None, :]
    curvature *= (1 - posterior)[:, None, None]
    curvature[:, GUESSER_LOGIT, GUESSER_LOGIT] += prior * (1 - prior)
    gradient *= (1 - posterior)[:, None]
    gradient[:, GUESSER_LOGIT] = posterior - prior
