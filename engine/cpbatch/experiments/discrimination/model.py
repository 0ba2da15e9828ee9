"""The peak model of Boersma & Chládková (2010), in float64 and the user's units.

Their equations 1, 4 and 5 give the probability of a "different" response to stimulus pair n, with j over the peaks:

    pₙ = p₋ + Σⱼ (p₊ⱼ − p₋) · exp(−(n − μⱼ)² / (2 σⱼ²))

Here n is `position`, p₋ is `baseline`, and p₊, μ and σ are a peak's `height`, `location` and `width`. Their equation 3
is the log-likelihood:

    LL = Σₙ differentₙ · ln pₙ + sameₙ · ln(1 − pₙ)

Every reported log-likelihood and curve is computed here. An estimate is a vector of LL, the baseline, and then each
peak's height, location and width. A trend adds two Gaussians after the peaks, one towards each end of the continuum.
"""

import math

from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.jit import jit_helper
from cpbatch.settings import MAX_PEAKS

LOG_LIKELIHOOD, BASELINE, FIRST_PEAK = 0, 1, 2
HEIGHT, LOCATION, WIDTH = 0, 1, 2
TREND_GAUSSIANS = 2
MAX_GAUSSIANS = MAX_PEAKS + TREND_GAUSSIANS


@jit_helper
def compute_probability(x: float, estimate: Floats, peak_count: int) -> float:
    """Return P(different | `x`) for the first `peak_count` Gaussians of `estimate`."""
    p = estimate[BASELINE]
    for peak_offset in range(FIRST_PEAK, FIRST_PEAK + 3 * peak_count, 3):
        z = (x - estimate[peak_offset + LOCATION]) / estimate[peak_offset + WIDTH]
        p += (estimate[peak_offset + HEIGHT] - estimate[BASELINE]) * math.exp(-0.5 * z * z)
    return float(p)


@jit_helper
def compute_log_likelihood(arrays: DiscriminationArrays, series_index: int, estimate: Floats, peak_count: int) -> float:
    """Return the log-likelihood of `estimate` for series `series_index` of `arrays`."""
    total = 0.0
    for n in range(arrays.offsets[series_index], arrays.offsets[series_index + 1]):
        p = compute_probability(arrays.position[n], estimate, peak_count)
        if arrays.different[n] > 0:
            total += arrays.different[n] * math.log(p)
        if arrays.same[n] > 0:
            total += arrays.same[n] * math.log(1.0 - p)
    return total
