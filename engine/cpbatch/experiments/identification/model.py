"""The psychometric model of Schütt, Harmeling, Macke & Wichmann (2016), in float64 and the input's units.

    P(upper label | x) = ψ(x) = γ + (1 − λ − γ) · S(x; m, w)
    S(x; m, w) = logistic((x − m) · 2 ln 19 / w),   or   Φ((x − m) · 3.2897 / w)

Here m is `location`, w is `width` (the distance from 5% to 95% of S), γ is `lapse_left` and λ is `lapse_right`. Each
position's count is beta-binomial with mean ψ and a + b = 1 / η² − 1, where η is `overdispersion`.

With R the span of the positions and d the minimum width, the priors are:

    location                      flat over the positions, falling as a raised cosine to 0 at R/2 beyond either end
    width                         rising as a raised cosine from 0 at d to 1 at 2d, flat to R, falling to 0 at 3R
    each lapse, overdispersion    Beta(1, 10), with lapse rates truncated at ½

If 2d exceeds R, 2d replaces R in the width prior.

The last axis of `parameters` follows `PARAMETERS`, and the other axes broadcast.
"""

import math

import numpy as np
import polars as pl
from scipy.special import betaln, expit, ndtr, xlogy

from cpbatch.numeric.arrays import Floats
from cpbatch.settings import Sigmoid

PARAMETERS = ("location", "width", "lapse_left", "lapse_right", "overdispersion")
LOCATION, WIDTH, LAPSE_LEFT, LAPSE_RIGHT, OVERDISPERSION = range(len(PARAMETERS))
# The distance from 5% to 95% of each standard sigmoid.
STANDARD_WIDTH: dict[Sigmoid, float] = {"logistic": 2 * math.log(19), "normal": 3.289707253902945}
MAX_LAPSE = 0.5
BETA_POWER = 9  # The density of Beta(1, 10) is proportional to (1 − x)⁹.
_MIN_OVERDISPERSION = 1e-5  # Below this, the rounding error of `betaln` exceeds the difference from the binomial.


def compute_slope[Width: (Floats, pl.Expr)](width: Width) -> Width:
    """Return the logistic coefficient, in log odds per unit of position, of a curve with the given `width`."""
    return STANDARD_WIDTH["logistic"] / width


def standardise_position(x: Floats, parameters: Floats, sigmoid: Sigmoid) -> Floats:
    """Return the argument of the standard sigmoid at positions `x`."""
    return (x - parameters[..., LOCATION]) * STANDARD_WIDTH[sigmoid] / parameters[..., WIDTH]


def compute_label_rates(x: Floats, parameters: Floats, sigmoid: Sigmoid) -> tuple[Floats, Floats]:
    """Return the probabilities of the upper and the lower label at `x`, each accurate even if the other rounds to 1."""
    z, cdf = standardise_position(x, parameters, sigmoid), expit if sigmoid == "logistic" else ndtr
    lapse_left, lapse_right = parameters[..., LAPSE_LEFT], parameters[..., LAPSE_RIGHT]
    return lapse_left + (1 - lapse_left - lapse_right) * cdf(z), lapse_right + (1 - lapse_left - lapse_right) * cdf(-z)


def compute_label_probabilities(upper_rates: Floats) -> Floats:
    """Return each label's probability from `upper_rates`, the probability of a label above each boundary.

    Boundaries and labels are on the last axis.
    """
    # Independently fitted curves may cross, which would give a negative probability.
    return np.abs(np.diff(np.minimum.accumulate(upper_rates, axis=-1), prepend=1, append=0))


def compute_rate_gradient(x: Floats, parameters: Floats, sigmoid: Sigmoid) -> Floats:
    """Return the derivatives of P(upper label) with respect to location, width and both lapses, on a new first axis."""
    z, width = standardise_position(x, parameters, sigmoid), parameters[..., WIDTH]
    if sigmoid == "logistic":
        cdf = expit(z)
        density = cdf * (1 - cdf)
    else:
        cdf, density = ndtr(z), np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    d_location_scale = (parameters[..., LAPSE_LEFT] + parameters[..., LAPSE_RIGHT] - 1) * density / width
    return np.array([d_location_scale * STANDARD_WIDTH[sigmoid], d_location_scale * z, 1 - cdf, -cdf])


def compute_log_likelihood(x: Floats, upper: Floats, lower: Floats, parameters: Floats, sigmoid: Sigmoid) -> Floats:
    """Return the log probability of the counts `upper` and `lower` at each `x`, without the binomial coefficient."""
    p, q, upper, lower, overdispersion = np.broadcast_arrays(
        *compute_label_rates(x, parameters, sigmoid), upper, lower, parameters[..., OVERDISPERSION]
    )
    terms: Floats = xlogy(upper, p) + xlogy(lower, q)
    is_overdispersed = (overdispersion > _MIN_OVERDISPERSION) & (np.minimum(p, q) > 1e-300)
    concentration = overdispersion[is_overdispersed] ** -2 - 1
    a, b = concentration * p[is_overdispersed], concentration * q[is_overdispersed]
    terms[is_overdispersed] = betaln(a + upper[is_overdispersed], b + lower[is_overdispersed]) - betaln(a, b)
    return terms


def compute_log_prior(parameters: Floats, first_position: float, last_position: float, min_width: float) -> Floats:
    """Return the unnormalised log prior of `parameters` for a continuum from `first_position` to `last_position`."""
    location, width, proportions = parameters[..., LOCATION], parameters[..., WIDTH], parameters[..., LAPSE_LEFT:]
    span = last_position - first_position
    flat_prior_end = max(span, 2 * min_width)
    density = (
        _compute_raised_cosine(2 - np.abs(2 * location - first_position - last_position) / span)
        * _compute_raised_cosine(width / min_width - 1)
        * _compute_raised_cosine(1.5 - 0.5 * width / flat_prior_end)
        * np.prod(1 - proportions, axis=-1) ** BETA_POWER
    )
    is_in_support = np.all((proportions >= 0) & (proportions <= [MAX_LAPSE, MAX_LAPSE, 1]), axis=-1)
    with np.errstate(divide="ignore"):
        return np.log(np.where(is_in_support, density, 0.0))


def _compute_raised_cosine(t: Floats) -> Floats:
    """Return a raised cosine that increases from 0 at `t` ≤ 0 to 1 at `t` ≥ 1."""
    return np.sin(np.pi / 2 * np.clip(t, 0, 1)) ** 2
