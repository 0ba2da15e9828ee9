"""Signal detection theory: corrected rates, and d′ by the differencing rule (Macmillan & Creelman 2005).

That rule applies to roving designs, where the pair changes between trials, as it does along a continuum. Each stimulus
gives an independent percept with SD 1, and the two stimuli of a pair are d′ apart.
"""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri, owens_t

from cpbatch.numeric.arrays import Floats


def compute_corrected_rate(count: pl.Expr, trial_count: pl.Expr) -> pl.Expr:
    """Return (`count` + 0.5) / (`trial_count` + 1), so that d′ is finite at rates of 0 and 1. Null without trials."""
    return pl.when(trial_count > 0).then((count + 0.5) / (trial_count + 1))


def compute_z_score(table: pl.DataFrame, count: pl.Expr, trial_count: pl.Expr) -> pl.Series:
    """Return the standard normal quantile of the corrected rate in each row of `table`."""
    rates = table.select(compute_corrected_rate(count, trial_count)).to_series()
    distinct_rates = rates.drop_nulls().unique()
    quantiles = pl.Series([NormalDist().inv_cdf(rate) for rate in distinct_rates], dtype=pl.Float64)
    return rates.replace_strict(distinct_rates, quantiles, default=None, return_dtype=pl.Float64)


_MAX_D_PRIME, _BISECTION_STEPS = 20.0, 44


def predict_ax_rate(d: Floats, false_alarm_rate: Floats) -> Floats:
    """Return P("different") at d′ = `d`: the probability that two percepts differ by more than the criterion."""
    criterion = -ndtri(false_alarm_rate / 2)
    return np.asarray(ndtr(d / np.sqrt(2) - criterion) + ndtr(-d / np.sqrt(2) - criterion))


def predict_abx_rate(d: Floats) -> Floats:
    """Return P(correct) at d′ = `d` when X is matched to the nearer of A and B."""
    p_order, p_side = ndtr(d / np.sqrt(2)), ndtr(d / np.sqrt(6))
    return np.asarray(p_order * p_side + (1 - p_order) * (1 - p_side))


def predict_oddity_rate(d: Floats) -> Floats:
    """Return P(correct) at d′ = `d` when the two nearest of three percepts are judged equal, using Owen's T."""
    return np.asarray(1 - 4 * owens_t(d / np.sqrt(6), np.sqrt(3)))


def predict_4iax_rate(d: Floats) -> Floats:
    """Return P(correct) at d′ = `d` when the pair with the larger perceptual difference is chosen."""
    return np.asarray(ndtr(d / 2) ** 2 + ndtr(-d / 2) ** 2)


FORCED_CHOICE_MODELS = {"abx": predict_abx_rate, "oddity": predict_oddity_rate, "4iax": predict_4iax_rate}


def solve_d_prime(predict_rate: Callable[[Floats], Floats], rates: Floats) -> Floats:
    """Invert `predict_rate` at `rates` by bisection. Return 0 for a rate at or below chance."""
    d, step = np.zeros(len(rates)), _MAX_D_PRIME
    for _ in range(_BISECTION_STEPS):
        step /= 2
        d += step * (predict_rate(d + step) < rates - 1e-12)
    return d
