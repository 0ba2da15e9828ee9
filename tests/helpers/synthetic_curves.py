"""Labelling curves with known parameters, and counts drawn from them."""

import numpy as np

from cpbatch.experiments.identification.model import OVERDISPERSION, compute_label_rates


def draw_curve_parameters(listener_count, rng, *, location, width, lapse=(0.0, 0.05), overdispersion=(0.0, 0.0)):
    """Draw one row of model parameters per listener, uniformly from the given ranges; `width` log-uniformly."""
    return np.column_stack(
        [
            rng.uniform(*location, listener_count),
            np.exp(rng.uniform(np.log(width[0]), np.log(width[1]), listener_count)),
            rng.uniform(*lapse, (listener_count, 2)),
            rng.uniform(*overdispersion, listener_count),
        ]
    )


def simulate_counts(truth, position, trial_count, sigmoid, rng):
    """Draw counts of the upper label with shape (listener, position), from one row of `truth` per listener."""
    p, q = compute_label_rates(position, truth[:, None], sigmoid)
    overdispersion = np.broadcast_to(truth[:, OVERDISPERSION, None], p.shape)
    is_overdispersed = (overdispersion > 0) & (p > 0) & (q > 0)
    concentration = overdispersion[is_overdispersed] ** -2 - 1
    p[is_overdispersed] = rng.beta(concentration * p[is_overdispersed], concentration * q[is_overdispersed])
    return np.asarray(rng.binomial(trial_count, np.minimum(p, 1)), np.int64)
