"""Tests of a `LinearDesign`'s terms, with errors from jackknives over listeners and items."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.special import fdtrc

from cpbatch.numeric.arrays import Booleans, Floats
from cpbatch.stats.design_matrix import GridContrast, LinearDesign, Term
from cpbatch.stats.student_t import compute_t_interval

# The proportion of each listener's fourth moment that biases the trace of the squared covariance. It is 2/3 for
# contrasts between listeners, and nearly 1 for many contrasts within them.
_SELF_PRODUCT_BIAS = 5 / 6
_MIN_RESPONSE_FRACTION = 0.5

type Row = dict[str, object]


class WaldTest(NamedTuple):
    """The test that some contrasts are all zero. `se` is the root of their summed variances."""

    se: float
    df: float
    p_value: float


class JackknifeErrors(NamedTuple):
    """The sampling errors of a model's coefficients. An influence matrix has a row for each listener or item."""

    listener_influence: Floats
    prior_covariance: Floats  # The uncertainty that the data do not reduce, which no jackknife shows.
    item_influence: Floats | None = None
    # The part of the items' covariance that is due to single responses, and so is in the listeners' too.
    item_noise: Floats | None = None
    # That of binomial noise alone. Listeners who happen to respond alike would otherwise give an error of 0.
    response_covariance: Floats | None = None

    def test_contrasts(self, values: Floats, gradient: Floats, max_df: float = np.inf) -> WaldTest:
        """Test orthogonal contrasts of equal length, with `values` and a row of `gradient` for each.

        The statistic is the ANOVA-type one of Brunner, Dette & Munk (1997), which needs no inverse and so holds with
        few listeners and many contrasts. For one contrast it is t². Its denominator has Satterthwaite's degrees of
        freedom.
        """
        influence = self.listener_influence @ gradient.T
        covariance, instability = _estimate_covariance(influence)
        if self.response_covariance is not None:
            min_covariance = _MIN_RESPONSE_FRACTION * gradient @ self.response_covariance @ gradient.T
            covariance = max(covariance, min_covariance, key=np.trace)
        covariance += gradient @ self.prior_covariance @ gradient.T
        if self.item_influence is not None and self.item_noise is not None:
            item_covariance, item_instability = _estimate_covariance(self.item_influence @ gradient.T)
            if (excess := item_covariance - gradient @ self.item_noise @ gradient.T).trace() > 0:
                covariance, instability = covariance + excess, instability + item_instability
        variance = float(covariance.trace())
        if variance <= 0:
            return WaldTest(0.0, np.nan, np.nan)
        df = min(variance**2 / max(instability, 1e-300), max_df, 1e9)
        squared_trace = (covariance**2).sum() - _SELF_PRODUCT_BIAS * ((influence**2).sum(axis=1) ** 2).sum()
        term_df = np.clip(variance**2 / max(squared_trace, 1e-300), 1, len(values))
        return WaldTest(variance**0.5, df, float(fdtrc(term_df, df, values @ values / variance)))


def _estimate_covariance(influence: Floats) -> tuple[Floats, float]:
    """Return the covariance that `influence` gives, and its squared trace over its degrees of freedom.

    The degrees of freedom come from the rows' kurtosis: about n − 1 for one contrast with n normal rows of equal
    scale, and fewer if a few rows dominate.
    """
    sizes = (influence**2).sum(axis=1)
    if not (total := sizes.sum()):
        return influence.T @ influence, 0.0
    max_df = max(len(sizes) - 1, 1) * influence.shape[1]
    df = min(max(3 / ((sizes / total) ** 2).sum() - 3, 3), max_df)
    return influence.T @ influence, float(total**2 / df)


class MeasureEstimate(NamedTuple):
    """A measure's fitted values on a design's grid."""

    name: str
    scale: str  # As in `Measure`.
    values: Floats
    jacobian: Floats  # Shape (grid row, coefficient).
    errors: JackknifeErrors
    design: LinearDesign | None = None  # If given, its leverages limit the degrees of freedom.
    is_undefined: Booleans | bool = False  # For each grid row.
    undefined_reason: str | None = None

    def get_skip_reason(self, weights: Floats) -> str | None:
        """Return `undefined_reason` if `weights` involve a grid row at which the measure is undefined."""
        return self.undefined_reason if (np.abs(weights) * self.is_undefined > 1e-9).any() else None

    def test_weights(self, weights: Floats) -> WaldTest:
        """Test the contrasts over the grid that the rows of `weights` give."""
        weights = np.atleast_2d(weights)
        max_df = self.design.compute_max_df(weights) if self.design else np.inf
        return self.errors.test_contrasts(weights @ self.values, weights @ self.jacobian, max_df)

    def estimate_mean(self, weights: Floats, name: str) -> dict[str, float]:
        """Return the columns `name`, `name`_low, `name`_high, `se`, `df` and `p_value` for the contrast `weights`."""
        value, test = float(weights @ self.values), self.test_weights(weights)
        low, high = compute_t_interval(value, test.se, test.df)
        return {name: value, f"{name}_low": low, f"{name}_high": high, **test._asdict()}


def iter_effect_rows(estimate: MeasureEstimate, terms: Sequence[Term]) -> Iterator[Row]:
    """Yield a row of the table `effects` for each of `terms`. Only a term of one contrast has an estimate."""
    for term in terms:
        skip_reason = term.skip_reason or estimate.get_skip_reason(term.weights)
        row = _label_row(estimate, term) | {"term_df": len(term.weights), "note": skip_reason} | term.restriction
        if len(term.contrasts) == 1:
            row |= term.contrasts[0].levels
        if skip_reason:
            yield row
        elif len(term.contrasts) == 1:
            yield row | estimate.estimate_mean(term.contrasts[0].weights_b - term.contrasts[0].weights_a, "estimate")
        else:
            yield row | estimate.test_weights(term.weights)._asdict() | {"se": None}


def iter_comparison_rows(estimate: MeasureEstimate, terms: Sequence[Term]) -> Iterator[Row]:
    """Yield a row of the table `comparisons` for each contrast of `terms`."""
    for term in terms:
        for contrast in term.contrasts:
            yield _label_row(estimate, term) | contrast.levels | _describe_contrast(estimate, contrast)


def _label_row(estimate: MeasureEstimate, term: Term) -> Row:
    return {"measure": estimate.name, "measure_scale": estimate.scale, "term": term.name, "comparison": term.comparison}


def _describe_contrast(estimate: MeasureEstimate, contrast: GridContrast) -> Row:
    row: Row = dict(zip(("listeners_a", "listeners_b"), contrast.listener_counts, strict=True))
    if estimate.get_skip_reason(contrast.weights_b - contrast.weights_a):
        return row
    if contrast.weights_a.any():
        row |= {"mean_a": contrast.weights_a @ estimate.values, "mean_b": contrast.weights_b @ estimate.values}
    if contrast.skip_reason:
        return row
    return row | estimate.estimate_mean(contrast.weights_b - contrast.weights_a, "difference")
