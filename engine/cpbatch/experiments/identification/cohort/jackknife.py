"""One-step jackknives of the population model, over listeners and over items.

The likelihood takes a listener's units as independent. The jackknife does not, so its errors hold for any correlation
within listeners.
"""

import numpy as np

from cpbatch.experiments.identification.cohort.population import LOG_SDS, Derivatives, PopulationModel
from cpbatch.experiments.identification.cohort.quadrature import DIMENSION
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.stats.effects import JackknifeErrors

_ITERATIONS, _MAX_INFLATION = 4, 2.0
_MAX_ITEM_GROUPS = 24  # More items are left out in this many groups.


def estimate_errors(
    model: PopulationModel, coefficients: Floats, derivatives: Derivatives, item_index: Integers | None
) -> JackknifeErrors:
    """Return the errors of `coefficients`, the mode of `model`. `item_index` has the item of each row of counts."""
    covariance = model.invert_curvature(model.sum_derivatives(derivatives)[1], is_at_mode=True)
    prior_covariance = covariance * model.prior_precision @ covariance
    errors = JackknifeErrors(
        _compute_listener_influence(model, derivatives, covariance),
        prior_covariance,
        response_covariance=covariance @ _compute_response_information(model, coefficients, derivatives) @ covariance,
    )
    if item_index is None or not item_index.any():
        return errors
    influence, noise = _compute_item_influence(model, coefficients, derivatives, item_index % _MAX_ITEM_GROUPS)
    return errors._replace(item_influence=influence, item_noise=noise)


def _compute_response_information(model: PopulationModel, coefficients: Floats, derivatives: Derivatives) -> Floats:
    """Return the covariance of the gradient that binomial noise causes, without the variation among units."""
    variance = np.exp(2 * model.predict_parameters(coefficients, model.units.design[:1])[0, LOG_SDS]).astype(np.float32)
    curvature = derivatives.curvature
    response_curvature = curvature - curvature[:, :, :DIMENSION] * variance @ curvature[:, :DIMENSION]
    return model.sum_derivatives(derivatives._replace(curvature=response_curvature))[1]


def _compute_listener_influence(model: PopulationModel, derivatives: Derivatives, covariance: Floats) -> Floats:
    """Return the change of the coefficients that each listener causes.

    Leaving a listener out inflates their first-order influence by 1 / (1 − leverage). Only the root of that factor is
    kept, so that the sum of the outer products is unbiased.
    """
    scores = model.sum_by_listener(derivatives.gradient)
    scores -= scores.mean(axis=0)
    change = scores @ covariance
    first_order_size = np.maximum((change * scores).sum(axis=1), 1e-300)
    # Removing a listener also removes their curvature. This fixed-point iteration solves for the effect of that.
    for _ in range(_ITERATIONS):
        local_scores = np.einsum("uij,uj->ui", derivatives.curvature, model.predict_change(change).astype(np.float32))
        total_scores = scores + model.sum_by_listener(local_scores)
        change = total_scores @ covariance
    inflation = np.sqrt(np.maximum((change * total_scores).sum(axis=1) / first_order_size, 1e-12))
    return change * (np.sqrt(np.minimum(inflation, _MAX_INFLATION)) / inflation)[:, None]


def _compute_item_influence(
    model: PopulationModel, coefficients: Floats, derivatives: Derivatives, item_index: Integers
) -> tuple[Floats, Floats]:
    """Return the change of the coefficients that each item causes, and the covariance due to single responses."""
    counts, item_count = model.units.counts, int(item_index.max()) + 1
    row_listener = np.repeat(model.units.listener, np.diff(counts.offsets))
    influence, noise = [], np.zeros((len(coefficients), len(coefficients)))
    listener_sums = np.zeros((row_listener[-1] + 1, len(coefficients)))
    for item in range(item_count):
        is_kept = item_index != item
        reduced_model = model.copy_with_counts(
            counts._replace(upper=counts.upper * is_kept, lower=counts.lower * is_kept)
        )
        reduced = reduced_model.compute_derivatives(coefficients)
        covariance = model.invert_curvature(model.sum_derivatives(reduced)[1], is_at_mode=True)
        changes = model.sum_by_listener(derivatives.gradient - reduced.gradient) @ covariance
        influence.append(changes.sum(axis=0))
        noise += changes.T @ changes
        listener_sums += changes
    # A listener's mean change over their items is their own effect, which cancels in an item's sum over listeners.
    items_per_listener = np.bincount(np.unique(row_listener * item_count + item_index) // item_count)
    noise -= listener_sums.T / items_per_listener @ listener_sums
    factor = (item_count - 1) / item_count
    return (influence - np.mean(influence, axis=0)) * np.sqrt(factor), noise * factor
