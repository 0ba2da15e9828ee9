"""The model that predicts discrimination from labelling.

Let pₖ and qₖ be the probabilities of label k for a pair's two sounds, and D = Σ (pₖ − qₖ)². A purely categorical
listener gives:

    ax            P(different) = 1 − Σ pₖqₖ
    abx, 4iax     P(correct)   = ½ + D/4
    oddity        P(correct)   = (1 + D)/3

The discriminability H is that prediction rescaled so that chance is 0 and perfect performance is 1. A listener who also
uses acoustic differences gives:

    P = baseline + categoricity · (1 − baseline) · H

The baseline is the rate without label information, and can vary along the continuum.
"""

import itertools
from typing import NamedTuple

import numpy as np

from cpbatch.experiments.identification.model import LAPSE_LEFT, LAPSE_RIGHT, LOCATION, WIDTH, compute_label_rates
from cpbatch.models.label_model import predict_discrimination_rate, predict_label_discriminability
from cpbatch.numeric.arrays import Floats
from cpbatch.settings import CHANCE_RATES, Settings, Sigmoid

Z_95 = 1.959964
# The maximum-likelihood curve is too steep and has too few lapses, which biases categoricity downwards by 3% to 10%.
# The posterior mean biases it upwards. This interpolation weight was calibrated by simulation.
_POSTERIOR_MEAN_WEIGHT = 2 / 3


def get_prediction_task(settings: Settings) -> str:
    """Return the first task whose chance rate is `settings.chance`; such tasks share one prediction."""
    return next(task for task, chance in CHANCE_RATES.items() if chance == settings.chance)


def compute_label_probabilities(upper_probability: Floats) -> Floats:
    """Convert `upper_probability`, P(label above each boundary), to P(each label), along the last axis."""
    # Boundary curves are fitted separately and can cross, so the cumulative minimum prevents negative probabilities.
    return -np.diff(np.minimum.accumulate(upper_probability, axis=-1), axis=-1, prepend=1.0, append=0.0)


def predict_rate(discriminability: Floats, task: str) -> Floats:
    """Return the response rate of a purely categorical listener with H equal to `discriminability`."""
    return predict_discrimination_rate(CHANCE_RATES[task], 1.0, discriminability)


class LabellingEstimates(NamedTuple):
    """Labelling parameters with their 95% intervals, each of shape (series, boundary, parameter)."""

    estimate: Floats
    low: Floats
    high: Floats
    sigmoid: Sigmoid


class LabelDiscriminability(NamedTuple):
    """The predicted discriminability H, of shape (series, pair)."""

    fitted: Floats
    adjusted: Floats  # H adjusted for parameter uncertainty; categoricity is estimated against it.
    by_boundary: Floats  # H for each boundary in isolation, along an extra last axis.
    errors: Floats  # Error components along an extra first axis; their squares sum to the variance of H.


def predict_discriminability(
    labelling: LabellingEstimates, position: Floats, distance: Floats, task: str
) -> LabelDiscriminability:
    """Return H and its uncertainty for each pair, as `labelling` predicts for `task`.

    `position` has shape (series, pair) and `distance` has shape (series,).
    """
    stimuli = np.stack([position + side * distance[:, None] / 2 for side in (-1, 1)])
    upper_probability = compute_label_rates(stimuli[..., None], labelling.estimate[:, None], labelling.sigmoid)[0]

    def evaluate_curves(curves: Floats) -> Floats:
        lower, upper = compute_label_probabilities(curves)
        return predict_label_discriminability(lower, upper, task)

    # Each parameter is set to each bound of its 95% interval in turn. The two bounds share its variance, and their
    # effects cancel unless the mean of H differs from its fitted value.
    fitted, changes = evaluate_curves(upper_probability), []
    perturbations = (
        range(upper_probability.shape[-1]),
        (LOCATION, WIDTH, LAPSE_LEFT, LAPSE_RIGHT),
        (labelling.low, labelling.high),
    )
    for boundary, parameter, ci_bound in itertools.product(*perturbations):
        perturbed, curves = labelling.estimate[:, boundary].copy(), upper_probability.copy()
        perturbed[:, parameter] = ci_bound[:, boundary, parameter]
        curves[..., boundary] = compute_label_rates(stimuli, perturbed[:, None], labelling.sigmoid)[0]
        changes.append(evaluate_curves(curves) - fitted)
    mean_shift = np.sum(changes, axis=0) / (2 * Z_95**2)
    errors = np.array(changes) / (Z_95 * np.sqrt(2))
    return LabelDiscriminability(
        fitted, fitted + _POSTERIOR_MEAN_WEIGHT * mean_shift, evaluate_curves(upper_probability[..., None]), errors
    )
