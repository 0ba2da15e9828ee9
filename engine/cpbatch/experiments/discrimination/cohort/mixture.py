"""The latent-class model of a cohort, fitted by marginal likelihood.

A cohort has a few boundaries, and a listener's class is the subset that they have. For positions x in [0, 1],

    P(different) = b(x) + (1 − b(x)) · Σⱼ uⱼ · exp(−(x − μⱼ)² / (2 σⱼ²)),    for the boundaries j of the class

where b is a straight line plus a shared logit offset at each position. The offsets model the pooled curve's trend and
item effects, so neither can create a class. A listener's traits (random effects) are independent and normal: the
line's logit intercept, its slope, and each boundary's logit u, μ and ln σ. The mean intercept is specific to a class;
all other parameters are shared.

The integral over traits is a sum over quasi-random draws common to all listeners, so the likelihoods are one matrix
product. EM reweights the draws, which are regenerated every `_EM_STEPS` steps.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri

from cpbatch.experiments.discrimination import calibration
from cpbatch.experiments.discrimination.cohort.groups import CountMatrix, Matrix
from cpbatch.numeric.arrays import Booleans, Floats, Integers
from cpbatch.numeric.parallel import ThreadPool

LEVEL, TILT, FIRST_BOUNDARY = 0, 1, 2
RISE, LOCATION, LOG_WIDTH = 0, 1, 2
# Each holds values for (level, tilt) and for a boundary's traits. The typical SD is a prior worth `_PRIOR_WEIGHT`
# listeners. The minimum mean rise keeps a boundary identifiable.
_TYPICAL_SD = (0.3, 0.2), (0.3, 0.03, 0.15)
_MAX_SD = (2.0, 2.0), (0.8, 0.35, 0.6)
_MIN_MEAN = (-6.0, -6.0), (logit(0.08), 0.0, np.log(1 / 50))
_MAX_MEAN = (4.0, 6.0), (4.0, 1.0, np.log(1 / 2))
_PRIOR_WEIGHT = 1.0
_DRAW_COUNTS = (384, 1536, 3072)  # For a class with 0, 1, and 2 or more boundaries.
_PROPOSAL_SCALE = 1.2  # SD of the draws relative to the population's, so that EM can shift the mean.
_SAMPLING_ROUNDS, _EM_STEPS = 5, 20
_BOOTSTRAP_BLOCKS = 2  # Independent of the core count, since a matrix product's rounding depends on its shape.
_MIN_PROBABILITY = 1e-3  # Keeps both responses possible under every draw.


class SharedBaseline(NamedTuple):
    """The baseline component common to all listeners' curves."""

    chance: float
    logit_offsets: Floats  # Per position, on the logit scale of (rate − chance) / (1 − chance).


class MixtureModel(NamedTuple):
    """Population parameters of the mixture. Arrays may have a leading axis for simultaneous fits."""

    has_boundary: Booleans  # Shape (classes, boundaries).
    proportions: Floats  # Shape (classes,).
    mean: Floats  # Shape (classes, traits).
    sd: Floats  # Shape (1, traits).


class TraitDraws(NamedTuple):
    """Quasi-random draws of listener traits for each class, and the curves that they imply."""

    centre: Floats  # Shape (classes, traits).
    scale: Floats  # Shape (traits,).
    scores: list[Matrix]  # Per class, one row per draw: the traits' z-scores, then their squares.
    traits: list[Floats]
    curves: Matrix  # Shape (draws of all classes, positions).

    @property
    def log_curves(self) -> Matrix:
        """The log probabilities of "different" at each position, followed by those of "same"."""
        return np.asarray(np.log(np.hstack([self.curves, 1 - self.curves])))

    @property
    def class_slices(self) -> list[slice]:
        offsets = np.cumsum([0, *map(len, self.scores)])
        return [slice(*pair) for pair in itertools.pairwise(offsets)]


def _expand_to_traits(values: tuple[tuple[float, ...], tuple[float, ...]], boundary_count: int) -> Floats:
    """Return one value per trait: `values[0]`, then `values[1]` repeated for each boundary."""
    return np.array(values[0] + values[1] * boundary_count)


def initialise_mixture(count_matrix: CountMatrix, boundaries: Floats, max_peaks: int, chance: float) -> MixtureModel:
    """Return the initial model for `boundaries`, which has one row of traits per boundary.

    Two classes have no boundary, so that the distribution of baseline intercepts need not be normal.
    """
    subsets = [(False,) * len(boundaries), *itertools.product((False, True), repeat=len(boundaries))]
    has_boundary = np.array([subset for subset in subsets if sum(subset) <= max_peaks], bool)
    rate = (count_matrix.different.sum(axis=1) + 0.5) / (count_matrix.trials.sum(axis=1) + 1)
    levels = logit(np.clip((rate - chance) / (1 - chance), 0.02, 0.98))
    mean = np.tile([0.0, 0.0, *boundaries.ravel()], (len(has_boundary), 1))
    mean[:, LEVEL] = np.median(levels) - 0.4 * has_boundary.sum(axis=1)
    mean[:2, LEVEL] = np.quantile(levels, [0.2, 0.8])
    sd = 1.5 * _expand_to_traits(_TYPICAL_SD, len(boundaries))
    sd[LEVEL], sd[TILT] = max(levels.std(), 0.5), 0.7
    return MixtureModel(has_boundary, np.full(len(has_boundary), 1 / len(has_boundary)), mean, sd[None])


@functools.cache
def _generate_normal_scores(draw_count: int, trait_count: int) -> Floats:
    """Return z-scores of shape (`draw_count`, `trait_count`): a Kronecker sequence on normal quantiles."""
    primes = np.array([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43][:trait_count])
    ranks = (np.arange(1, draw_count + 1)[:, None] * np.sqrt(primes) % 1).argsort(axis=0).argsort(axis=0)
    return np.asarray(ndtri((ranks + 0.5) / draw_count))


def _build_trait_mask(has_boundary: Booleans) -> Booleans:
    """Return a mask of shape (classes, traits): true where the trait affects the class's curve."""
    return np.hstack([np.ones((len(has_boundary), FIRST_BOUNDARY), bool), np.repeat(has_boundary, 3, axis=1)])


def draw_traits(model: MixtureModel, x: Floats, shared_baseline: SharedBaseline) -> TraitDraws:
    """Draw traits for each class of `model` and evaluate their curves at positions `x`."""
    scale, grid, odds = (
        _PROPOSAL_SCALE * model.sd[0],
        x.astype(np.float32),
        np.exp(shared_baseline.logit_offsets).astype(np.float32),
    )
    min_log_width = np.log(np.median(np.diff(x)) / 2)  # A narrower peak could fall between two positions.
    scores, all_traits, curves = [], [], []
    for has_boundary, trait_mask, centre in zip(
        model.has_boundary, _build_trait_mask(model.has_boundary), model.mean, strict=True
    ):
        z = np.zeros((_DRAW_COUNTS[min(has_boundary.sum(), 2)], len(trait_mask)))
        z[:, trait_mask] = _generate_normal_scores(len(z), int(trait_mask.sum()))
        traits = centre + scale * z
        # Keep each peak's location within the continuum.
        traits[:, FIRST_BOUNDARY + LOCATION :: 3] = np.clip(traits[:, FIRST_BOUNDARY + LOCATION :: 3], 0, 1)
        traits[:, FIRST_BOUNDARY + LOG_WIDTH :: 3] = np.maximum(
            traits[:, FIRST_BOUNDARY + LOG_WIDTH :: 3], min_log_width
        )
        trait = traits.T[:, :, None].astype(np.float32)
        start_level, end_level = (expit(trait[LEVEL] + side * trait[TILT]) for side in (-0.5, 0.5))
        line = start_level + (end_level - start_level) * grid
        adjusted_line = line * odds / (line * odds + (1 - line))
        baseline, rise = shared_baseline.chance + (1 - shared_baseline.chance) * adjusted_line, np.float32(0)
        for j in FIRST_BOUNDARY + 3 * np.flatnonzero(has_boundary):
            distance = np.minimum(np.abs(grid - trait[j + LOCATION]) * np.exp(-trait[j + LOG_WIDTH]), 8)
            rise = rise + expit(trait[j + RISE]) * np.exp(-0.5 * distance * distance)
        curves.append(np.clip(baseline + (1 - baseline) * rise, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
        scores.append(np.hstack([z, z * z], dtype=np.float32))
        all_traits.append(traits)
    return TraitDraws(model.mean, scale, scores, all_traits, np.vstack(curves))


def compute_draw_likelihoods(count_matrix: CountMatrix, draws: TraitDraws) -> tuple[Matrix, float]:
    """Return likelihoods of shape (listeners, draws), scaled by row maxima, and the sum of the log maxima."""
    log_likelihoods = (
        np.hstack([count_matrix.different, count_matrix.trials - count_matrix.different]) @ draws.log_curves.T
    )
    row_maxima = log_likelihoods.max(axis=1, keepdims=True)
    log_likelihoods -= row_maxima
    # The lower bound avoids denormal numbers in products, which are slow.
    np.maximum(log_likelihoods, -40, out=log_likelihoods)
    return np.exp(log_likelihoods, out=log_likelihoods), float(row_maxima.sum(dtype=np.float64))


def compute_importance_weights(model: MixtureModel, draws: TraitDraws) -> Matrix:
    """Return each draw's probability within its class. `model` must be close to the one that generated `draws`."""
    shift, precision = (model.mean - draws.centre) / draws.scale, (draws.scale / model.sd) ** 2
    coefficients = np.concatenate([shift * precision, np.broadcast_to(0.5 - 0.5 * precision, shift.shape)], axis=-1)
    within_class_weights = []
    for class_index, scores in enumerate(draws.scores):
        log_weights = coefficients[..., class_index, :].astype(np.float32) @ scores.T
        weight = np.exp(np.maximum(log_weights - log_weights.max(axis=-1, keepdims=True), -20))
        within_class_weights.append(weight / weight.sum(axis=-1, keepdims=True))
    return np.concatenate(within_class_weights, axis=-1)


def compute_prior_weights(model: MixtureModel, draws: TraitDraws, within_class_weights: Matrix | None = None) -> Matrix:
    """Return each draw's prior probability: its class's proportion times its weight within the class."""
    class_proportions = np.repeat(
        np.maximum(model.proportions, 1e-6).astype(np.float32), list(map(len, draws.scores)), axis=-1
    )
    return class_proportions * (
        compute_importance_weights(model, draws) if within_class_weights is None else within_class_weights
    )


def run_em_step(
    model: MixtureModel, draws: TraitDraws, likelihood: Matrix, listener_weights: Matrix, pseudocounts: Floats
) -> MixtureModel:
    """Return `model` after one EM step with `listener_weights`, adding `pseudocounts` to the class sizes."""
    within_class_weights = compute_importance_weights(model, draws)
    prior_weights = compute_prior_weights(model, draws, within_class_weights)
    posterior = prior_weights * ((listener_weights / (prior_weights @ likelihood.T)) @ likelihood)
    class_sizes = np.stack(
        [posterior[..., class_draws].sum(axis=-1) for class_draws in draws.class_slices], axis=-1
    ).astype(np.float64)
    # Subtract the draws' prior moments, so that their sampling error does not accumulate over steps.
    posterior_moments, prior_moments = (
        np.stack(
            [
                w[..., class_draws] @ scores
                for class_draws, scores in zip(draws.class_slices, draws.scores, strict=True)
            ],
            axis=-2,
        )
        for w in (posterior, within_class_weights)
    )
    first_moment, second_moment = np.split(posterior_moments - class_sizes[..., None] * prior_moments, 2, axis=-1)
    boundary_count, current_shift = model.has_boundary.shape[1], (model.mean - draws.centre) / draws.scale
    member_counts = class_sizes[..., None] * _build_trait_mask(model.has_boundary)
    total_weight = member_counts.sum(axis=-2, keepdims=True) + _PRIOR_WEIGHT
    mean_step = np.repeat(first_moment.sum(axis=-2, keepdims=True) / total_weight, len(model.has_boundary), axis=-2)
    # A pseudo-observation at the cohort's mean level regularises the level of a small class.
    level = model.mean[..., LEVEL]
    mean_level = (class_sizes * level).sum(axis=-1, keepdims=True) / class_sizes.sum(axis=-1, keepdims=True)
    mean_step[..., LEVEL] = (first_moment[..., LEVEL] + 0.2 * (mean_level - level) / draws.scale[LEVEL]) / (
        class_sizes + 0.2
    )
    excess_squares = (second_moment - 2 * current_shift * first_moment - member_counts * mean_step**2).sum(
        axis=-2, keepdims=True
    ) * draws.scale**2
    typical_sd = _expand_to_traits(_TYPICAL_SD, boundary_count)
    variance = model.sd**2 + (excess_squares + _PRIOR_WEIGHT * (typical_sd**2 - model.sd**2)) / total_weight
    # Importance weights are reliable only near the distribution that generated the draws.
    mean = draws.centre + draws.scale * np.clip(current_shift + mean_step, -2, 2)
    sd = np.sqrt(np.clip(variance, (draws.scale / 3) ** 2, (1.5 * draws.scale) ** 2))
    class_totals = class_sizes + pseudocounts
    return MixtureModel(
        model.has_boundary,
        class_totals / class_totals.sum(axis=-1, keepdims=True),
        np.clip(mean, _expand_to_traits(_MIN_MEAN, boundary_count), _expand_to_traits(_MAX_MEAN, boundary_count)),
        np.minimum(sd, _expand_to_traits(_MAX_SD, boundary_count)),
    )


class MixtureFit(NamedTuple):
    model: MixtureModel
    draws: TraitDraws
    likelihood: Matrix
    log_likelihood: float


def fit_mixture(count_matrix: CountMatrix, model: MixtureModel, shared_baseline: SharedBaseline) -> MixtureFit:
    """Fit the mixture by EM from the initial `model`, regenerating the draws in each round."""
    for _ in range(_SAMPLING_ROUNDS):
        fit = _run_em(count_matrix, model, draw_traits(model, count_matrix.x, shared_baseline))
        model = fit.model
    return fit


def refit_without_last_boundary(
    count_matrix: CountMatrix, fit: MixtureFit, shared_baseline: SharedBaseline
) -> MixtureFit:
    """Refit with the last boundary's amplitude at 0, reusing the draws and classes so that sampling error cancels."""
    centre = fit.draws.centre.copy()
    centre[:, RISE - 3] = -30
    flattened_draws = draw_traits(
        fit.model._replace(mean=centre, sd=fit.draws.scale[None] / _PROPOSAL_SCALE), count_matrix.x, shared_baseline
    )
    return _run_em(count_matrix, fit.model, fit.draws._replace(curves=flattened_draws.curves))


def _run_em(count_matrix: CountMatrix, model: MixtureModel, draws: TraitDraws) -> MixtureFit:
    listener_weights, pseudocounts = (
        np.ones(len(count_matrix.trials), np.float32),
        np.full(len(model.has_boundary), 0.01),
    )
    likelihood, log_offset = compute_draw_likelihoods(count_matrix, draws)
    for _ in range(_EM_STEPS):
        model = run_em_step(model, draws, likelihood, listener_weights, pseudocounts)
    return MixtureFit(
        model,
        draws,
        likelihood,
        log_offset + float(np.log(likelihood @ compute_prior_weights(model, draws)).sum(dtype=np.float64)),
    )


def bootstrap_proportions(
    fit: MixtureFit, replicates: int, rng: np.random.Generator, thread_pool: ThreadPool
) -> Floats:
    """Return class proportions of shape (`replicates`, classes) from a Bayesian bootstrap over listeners.

    All parameters are refitted in each replicate.
    """
    listener_weights = calibration.WEIGHT_VARIANCE * rng.standard_gamma(
        1 / calibration.WEIGHT_VARIANCE, (replicates, len(fit.likelihood)), np.float32
    )
    # A prior of half a listener per peak count gives an empty class an interval of non-zero width.
    peak_counts = fit.model.has_boundary.sum(axis=1)
    pseudocounts = rng.gamma(0.5 / np.bincount(peak_counts)[peak_counts], size=(replicates, len(peak_counts)))
    proportions = np.empty_like(pseudocounts)

    def refit_blocks(block_indices: Integers) -> None:
        for block_index in block_indices:
            rows = np.array_split(np.arange(replicates), _BOOTSTRAP_BLOCKS)[block_index]
            model = MixtureModel(
                fit.model.has_boundary, *(np.repeat(field[None], len(rows), axis=0) for field in fit.model[1:])
            )
            for _ in range(3 * _EM_STEPS // 2):
                model = run_em_step(model, fit.draws, fit.likelihood, listener_weights[rows], pseudocounts[rows])
            proportions[rows] = model.proportions

    thread_pool.map_tasks(refit_blocks, np.arange(_BOOTSTRAP_BLOCKS))
    return proportions
