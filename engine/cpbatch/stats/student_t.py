"""Confidence intervals and p values from Student's t distribution."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import stdtr, stdtrit

from cpbatch.numeric.arrays import Floats

_TOLERANCE = 1e-12


def compute_t_critical_value(degrees_of_freedom: ArrayLike) -> Any:
    """Return the half-width of a 95% t interval in standard errors, elementwise for an array."""
    return stdtrit(degrees_of_freedom, 0.975)


def compute_t_interval[T: (float, Floats)](mean: T, standard_error: T, degrees_of_freedom: ArrayLike) -> tuple[T, T]:
    """Return the bounds of the 95% t interval around `mean`."""
    half_width = compute_t_critical_value(degrees_of_freedom) * standard_error
    return mean - half_width, mean + half_width


def compute_t_tail_probability(t: ArrayLike, degrees_of_freedom: ArrayLike) -> Any:
    """Return P(T > `t`), elementwise for an array."""
    return stdtr(degrees_of_freedom, np.negative(t))


def compute_standard_error(values: Floats) -> float:
    """Return the standard error of the mean of `values`."""
    return float(values.std(ddof=1) / np.sqrt(len(values)))


def compute_one_sided_p(values: Floats) -> float:
    """Return the one-sided t test's p value for a positive mean, or the sign test's if `values` are constant."""
    standard_error = compute_standard_error(values)
    if standard_error < _TOLERANCE:
        return 0.5 ** len(values) if values.mean() > _TOLERANCE else 1.0
    return float(compute_t_tail_probability(values.mean() / standard_error, len(values) - 1))
