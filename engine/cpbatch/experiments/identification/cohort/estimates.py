"""The measures of one boundary in a population of listeners, from two fits of the population model.

Width and lapses trade off, so with both free a real effect on either can be lost. The first fit shares the lapses
across the design, and gives `location` and `consistency`. The second frees them, and gives `width` and `lapse`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import expit

from cpbatch.experiments.identification.cohort.jackknife import estimate_errors
from cpbatch.experiments.identification.cohort.population import (
    GUESSER_LOGIT,
    LOCAL_COUNT,
    LOG_SDS,
    PopulationModel,
    Units,
)
from cpbatch.experiments.identification.cohort.quadrature import (
    DIMENSION,
    LEFT_LOGIT,
    LOCATION,
    LOG_WIDTH,
    RIGHT_LOGIT,
    UnitCounts,
)
from cpbatch.experiments.identification.model import MAX_LAPSE, compute_label_rates
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings, Sigmoid
from cpbatch.stats.design_matrix import LinearDesign, Term
from cpbatch.stats.effects import JackknifeErrors, MeasureEstimate

ITEM, UPPER, LOWER = "\0item", "\0upper", "\0lower"
MAX_COVARIATE_VALUES, COVARIATE_BINS = 12, 6  # A covariate with more values within listeners is cut into these bins.
# A wider curve rises by less than about 0.25 over the continuum. Its location would only express a response bias.
MAX_WIDTH_IN_SPANS = 6
NO_BOUNDARY = "labels hardly depend on position in some group"
_ASYMMETRY_LEVEL = 0.1
_LAPSE_RULE, _WIDTH_RULE, _LOCATION_RULE = hermegauss(15), hermegauss(9), hermegauss(61)


class _PopulationFit(NamedTuple):
    model: PopulationModel
    coefficients: Floats
    errors: JackknifeErrors
    design: LinearDesign
    parameters: Floats  # The local parameters of each grid row.
    guesser_probability: Floats  # Of each unit, given its responses. Defined with free lapses only.

    def build_estimate(self, name: str, scale: str, values: Floats, local_gradient: Floats) -> MeasureEstimate:
        """Return the measure with `values` on the grid, and `local_gradient` in the local parameters."""
        gradient = np.broadcast_to(local_gradient, self.parameters.shape)
        jacobian = self.model.compute_jacobian(gradient, self.design.grid)
        return MeasureEstimate(name, scale, values, jacobian, self.errors, self.design)

    def rescale_parameter(self, name: str, scale: str, index: int, factor: float, offset: float) -> MeasureEstimate:
        """Return the measure that is `factor` times the local parameter `index`, plus `offset`."""
        values = factor * self.parameters[:, index] + offset
        return self.build_estimate(name, scale, values, factor * np.eye(LOCAL_COUNT)[index])

    def compute_mean_lapse(self, index: int) -> tuple[Floats, Floats]:
        """Return the population mean of the lapse rate with logit `index`, and its gradient in the local parameters."""
        nodes, weights = _LAPSE_RULE[0], MAX_LAPSE * _LAPSE_RULE[1] / _LAPSE_RULE[1].sum()
        deviations = np.exp(self.parameters[0, DIMENSION + index]) * nodes
        rates, gradient = expit(self.parameters[:, index, None] + deviations), np.zeros_like(self.parameters)
        gradient[:, index] = rates * (1 - rates) @ weights
        gradient[:, DIMENSION + index] = rates * (1 - rates) * deviations @ weights
        return rates @ weights, gradient


class BoundaryPopulation:
    """The population model's estimates for one boundary.

    Parameters
    ----------
    counts
        Rows of `listener`, the factors and covariates of `settings`, `position`, `UPPER`, `LOWER`, and `ITEM` if items
        are a source of error. None has a null or no trials, and there are at least two positions.

    Attributes
    ----------
    measures
        `location`, `consistency`, `width` and `lapse`, in the input's units. All but the first are logarithms.
    """

    def __init__(self, counts: pl.DataFrame, settings: Settings, thread_pool: ThreadPool) -> None:
        self._sigmoid: Sigmoid = settings.sigmoid
        position = counts["position"].to_numpy()
        self._centre, self._span = (position.min() + position.max()) / 2, np.ptp(position)
        self.design, units, item_index = self._build_units(counts, settings.compare, settings.covariate)
        self.terms: list[Term] = self.design.build_terms()
        self.has_converged = True

        def fit_model(has_free_lapses: bool, start: _PopulationFit | None = None) -> _PopulationFit:
            model = PopulationModel(units, has_free_lapses, thread_pool)
            initial = model.adopt_fit(start.model, start.coefficients) if start else model.prior_mean
            coefficients, derivatives, has_converged = model.fit_coefficients(initial)
            self.has_converged &= has_converged
            errors = estimate_errors(model, coefficients, derivatives, item_index)
            parameters = model.predict_parameters(coefficients, self.design.grid)
            # The score of the guessers' logit is a unit's posterior probability minus the prior one.
            guesser_probability = derivatives.gradient[:, GUESSER_LOGIT] + expit(parameters[0, GUESSER_LOGIT])
            return _PopulationFit(model, coefficients, errors, self.design, parameters, guesser_probability)

        shared = fit_model(False)
        free = self._free_fit = fit_model(True, shared)
        (left, left_gradient), (right, right_gradient) = map(free.compute_mean_lapse, (LEFT_LOGIT, RIGHT_LOGIT))
        asymmetry = free.build_estimate("asymmetry", "linear", left - right, left_gradient - right_gradient)
        p_values = [asymmetry.test_weights(term.weights).p_value for term in self.terms if not term.skip_reason]
        # With shared lapses, one that is higher on one side in some cells would pass for a shift of the boundary.
        self.has_unequal_asymmetry = any(p * len(p_values) < _ASYMMETRY_LEVEL for p in p_values)
        self._location_fit = free if self.has_unequal_asymmetry else shared
        log_span, lapse_sum = np.log(self._span), left + right
        location = self._location_fit.rescale_parameter("location", "linear", LOCATION, self._span, self._centre)
        is_flat = shared.parameters[:, LOG_WIDTH] > np.log(MAX_WIDTH_IN_SPANS)
        measures = [
            location._replace(is_undefined=is_flat, undefined_reason=NO_BOUNDARY),
            shared.rescale_parameter("consistency", "log", LOG_WIDTH, -1, -log_span),
            free.rescale_parameter("width", "log", LOG_WIDTH, 1, log_span),
            free.build_estimate(
                "lapse", "log", np.log(lapse_sum / 2), (left_gradient + right_gradient) / lapse_sum[:, None]
            ),
        ]
        self.measures = {measure.name: measure for measure in measures}

    def _build_units(
        self, counts: pl.DataFrame, factors: Sequence[str], covariates: Sequence[str]
    ) -> tuple[LinearDesign, Units, Integers | None]:
        """Return the design, the units, and the item index of each row of their counts."""
        counts = counts.with_columns(_bin_covariate(counts, name, factors) for name in covariates)
        unit_keys, item_keys = ["listener", *factors, *covariates], [ITEM] * (ITEM in counts.columns)
        row_keys = [*unit_keys, "position", *item_keys]
        rows = counts.group_by(row_keys).agg(pl.col(UPPER, LOWER).sum()).sort(row_keys)
        unit_table = rows.group_by(unit_keys, maintain_order=True).len("\0rows")
        design = LinearDesign(unit_table, factors, covariates)
        unit_counts = UnitCounts(
            np.append(0, unit_table["\0rows"].to_numpy().cumsum(dtype=np.int64)),
            ((rows["position"].to_numpy() - self._centre) / self._span).astype(np.float32),
            rows[UPPER].to_numpy().astype(np.float32),
            rows[LOWER].to_numpy().astype(np.float32),
            self._sigmoid == "normal",
        )
        units = Units(unit_counts, design.listener_index, design.row_index, design.matrix, design.column_scale)
        return design, units, rows[ITEM].rank("dense").to_numpy().astype(np.int64) - 1 if item_keys else None

    @property
    def location_sd(self) -> float:
        """The SD of the location among the units of a cell."""
        return float(self._span * np.exp(self._location_fit.parameters[0, LOG_SDS][LOCATION]))

    @property
    def log_width_sd(self) -> float:
        """The SD of the ln width among the units of a cell."""
        return float(np.exp(self._free_fit.parameters[0, LOG_SDS][LOG_WIDTH]))

    def compute_guesser_proportion(self, cell: int) -> float:
        """Return the proportion of the units of `cell` that guess. `width` and `lapse` are of the others."""
        return float(self._free_fit.guesser_probability[self.design.cell_index == cell].mean().clip(0, 1))

    def compute_median_location(self, cell: int) -> float:
        """Return the median over the units of `cell` of their posterior mean location."""
        locations = self._location_fit.model.posteriors.mean[self.design.cell_index == cell, LOCATION]
        return float(self._centre + self._span * np.median(locations))

    def predict_upper_rate(self, cell: int, position: Floats) -> Floats:
        """Return the population's mean probability of the upper label in `cell`, at each `position`."""
        fit = self._free_fit
        mean, sd = fit.parameters[cell], np.exp(fit.parameters[cell, LOG_SDS])
        lapses = [fit.compute_mean_lapse(index)[0][cell] for index in (LEFT_LOGIT, RIGHT_LOGIT)]
        location = mean[LOCATION] + sd[LOCATION] * _LOCATION_RULE[0][:, None]
        width = np.exp(mean[LOG_WIDTH] + sd[LOG_WIDTH] * _WIDTH_RULE[0])
        curves = np.stack(np.broadcast_arrays(location, width, *lapses), axis=-1).reshape(-1, DIMENSION)
        weights = np.outer(_LOCATION_RULE[1], _WIDTH_RULE[1]).ravel()
        x = (position[:, None] - self._centre) / self._span
        rate: Floats = compute_label_rates(x, curves, self._sigmoid)[0] @ weights / weights.sum()
        return rate + self.compute_guesser_proportion(cell) * (0.5 - rate)


def _bin_covariate(counts: pl.DataFrame, name: str, factors: Sequence[str]) -> pl.Series:
    """Return the covariate `name` as floats, and as its bins' means if it has too many values within listeners."""
    value = pl.col(name).cast(pl.Float64)
    value_counts = counts.group_by("listener", *factors).agg(value.n_unique())[name]
    if not (value_counts > MAX_COVARIATE_VALUES).any():
        return counts.select(value).to_series()
    values, inverse = np.unique(counts.select(value).to_series().to_numpy(), return_inverse=True)
    trials = np.bincount(inverse, (counts[UPPER] + counts[LOWER]).to_numpy())
    bins = np.unique(((trials.cumsum() - trials / 2) * COVARIATE_BINS // trials.sum()), return_inverse=True)[1]
    return pl.Series(name, (np.bincount(bins, trials * values) / np.bincount(bins, trials))[bins[inverse]])
