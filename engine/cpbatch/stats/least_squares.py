"""Least-squares tests of a measure on a `LinearDesign`, with errors from a jackknife over listeners."""

from collections.abc import Sequence

import numpy as np

from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.stats.contrasts import TRIM_DIVISOR
from cpbatch.stats.design_matrix import MIN_CELL_LISTENERS, LinearDesign, Term
from cpbatch.stats.effects import JackknifeErrors, MeasureEstimate, Row, iter_comparison_rows, iter_effect_rows
from cpbatch.stats.student_t import compute_t_interval, compute_t_tail_probability

LEAST_SQUARES, TRIMMED_LEAST_SQUARES = "least squares", "trimmed least squares"  # Values of `test_method`.
_RANK_TOLERANCE = 1e-9
_MAX_TRIM_ITERATIONS = 200


class LeastSquaresFit:
    """The fit of a measure's `values`, one for each unit of `design`.

    `name`, `scale` and `trim` are as in `Measure`. An effect whose interval is within `tolerance` of 0 counts as 0.
    """

    def __init__(
        self, design: LinearDesign, values: Floats, name: str, scale: str, trim: bool, tolerance: float
    ) -> None:
        self._design, self._tolerance, self._matrix = design, tolerance, design.matrix[design.row_index]
        self._inverse = np.linalg.pinv(self._matrix.T @ self._matrix, _RANK_TOLERANCE, hermitian=True)
        self.listener_count = int(design.listener_index.max()) + 1
        cell_sizes = design.cell_listeners
        is_trimmed = trim and (cell_sizes[cell_sizes >= MIN_CELL_LISTENERS] >= TRIM_DIVISOR).all()
        self._method = TRIMMED_LEAST_SQUARES if is_trimmed else LEAST_SQUARES
        if is_trimmed:
            values = self._compute_trimmed_pseudo_values(values)
        coefficients = self._solve_coefficients(values)
        self._residuals = values - self._matrix @ coefficients
        # Residuals of 0 must not give a standard error of 0. A share gets the variance of one pseudo-observation.
        min_variance = 1 / (cell_sizes[cell_sizes > 0].mean() + 2) if scale == "share" else (tolerance / 100) ** 2
        self._deletion_weights = self._compute_deletion_weights()
        influence = self._sum_by_listener(self._deletion_weights * self._residuals[:, None])
        errors = JackknifeErrors(influence * np.sqrt(1 - 1 / self.listener_count), min_variance * self._inverse)
        self._estimate = MeasureEstimate(name, scale, design.grid @ coefficients, design.grid, errors)

    def _solve_coefficients(self, values: Floats) -> Floats:
        return self._inverse @ (values @ self._matrix)

    def _compute_trimmed_pseudo_values(self, values: Floats) -> Floats:
        """Return values whose least-squares fit leaves residuals with a trimmed mean of 0 in each cell.

        Each is the fitted value plus its influence on that trimmed mean. Without covariates, the cells' means are then
        the trimmed means of `values`, with Yuen's variance.
        """
        cells = [np.flatnonzero(self._design.cell_index == cell) for cell in np.unique(self._design.cell_index)]
        pseudo_values = values
        for _ in range(_MAX_TRIM_ITERATIONS):
            previous_values, pseudo_values = pseudo_values, self._matrix @ self._solve_coefficients(pseudo_values)
            residuals = values - pseudo_values
            for units in cells:
                trim_count = len(units) // TRIM_DIVISOR
                retained = np.sort(residuals[units])[trim_count : len(units) - trim_count]
                winsorised = residuals[units].clip(retained[0], retained[-1])
                pseudo_values[units] += retained.mean() + (winsorised - winsorised.mean()) * len(units) / len(retained)
            if np.abs(pseudo_values - previous_values).max() <= 1e-9 * np.ptp(values):
                break
        return pseudo_values

    def _compute_deletion_weights(self) -> Floats:
        """Return each unit's weight, per coefficient, in the change that deleting its listener causes."""
        listener_index = self._design.listener_index
        unit_counts, order = np.bincount(listener_index), np.argsort(listener_index, kind="stable")
        starts, weights = unit_counts.cumsum() - unit_counts, self._matrix @ self._inverse
        for unit_count in np.unique(unit_counts):
            units: Integers = order[starts[unit_counts == unit_count, None] + np.arange(unit_count)]
            leverage = weights[units] @ self._matrix[units].mT
            # The ridge keeps the system regular for a listener who alone determines a coefficient.
            weights[units] = np.linalg.solve((1 + 1e-7) * np.eye(unit_count) - leverage, weights[units])
        return weights

    def _sum_by_listener(self, values: Floats) -> Floats:
        sums = np.zeros((self.listener_count, *values.shape[1:]))
        np.add.at(sums, self._design.listener_index, values)
        return sums

    def _compute_variance_moments(self, weights: Floats) -> tuple[float, float]:
        """Return the factor by which the jackknife overestimates the variance of the contrast `weights`, and its df.

        Both follow from the design, for independent errors of equal variance, as in Bell & McCaffrey (2002).
        """
        gradient = weights @ self._design.grid
        unit_weights = self._deletion_weights @ gradient
        diagonal = self._sum_by_listener(unit_weights**2)
        loadings = self._sum_by_listener(unit_weights[:, None] * self._matrix)
        leverage = (loadings @ self._inverse * loadings).sum(axis=1)
        product = self._inverse @ (loadings.T @ loadings)
        trace = float((diagonal - leverage).sum())
        squared_norm = float(diagonal @ (diagonal - 2 * leverage) + (product * product.T).sum())
        bias = trace * (1 - 1 / self.listener_count) / float(gradient @ self._inverse @ gradient)
        return max(bias, 1.0), max(trace**2 / squared_norm, 1.0) if squared_norm > 0 else 1.0

    def _correct_for_leverage(self, weights: Floats, name: str) -> dict[str, float]:
        """Return the interval of `name`, `se`, `df` and `p_value` for the contrast `weights`."""
        value, test = float(weights @ self._estimate.values), self._estimate.test_weights(weights)
        bias, design_df = self._compute_variance_moments(weights)
        se, df = test.se / bias**0.5, min(test.df, design_df)
        low, high = compute_t_interval(value, se, df)
        p_value = 2 * compute_t_tail_probability(abs(value) / se, df)
        return {f"{name}_low": low, f"{name}_high": high, "se": se, "df": df, "p_value": p_value}

    def _is_negligible(self, weights: Floats) -> bool:
        """Return whether the contrasts `weights` are within the tolerance, for design columns of unit scale."""
        upper_bound = np.linalg.norm(weights @ self._estimate.values) + 2 * self._estimate.test_weights(weights).se
        return bool(upper_bound <= self._tolerance * np.linalg.norm(weights @ self._design.grid))

    def build_effect_row(self, term: Term) -> Row:
        """Return the row of the table `effects` for `term`."""
        (row,) = iter_effect_rows(self._estimate, [term])
        if not term.skip_reason and self._is_negligible(term.weights):
            row |= dict.fromkeys(["se", "df", "estimate_low", "estimate_high"])
            row |= {"estimate": 0.0 if "estimate" in row else None, "p_value": 1.0}
        elif "estimate" in row:
            row |= self._correct_for_leverage(term.contrasts[0].weights_b - term.contrasts[0].weights_a, "estimate")
        return row | {"listeners": self.listener_count, "test_method": self._method}

    def build_comparison_rows(self, term: Term, columns: Sequence[str]) -> list[Row]:
        """Return the rows of the table `comparisons` for `term`. `columns` are the design's factors and covariates."""
        rows = [row | {"test_method": self._method} for row in iter_comparison_rows(self._estimate, [term])]
        for row, contrast in zip(rows, term.contrasts, strict=True):
            if contrast.skip_reason:
                continue
            weights = contrast.weights_b - contrast.weights_a
            if self._is_negligible(weights):
                row |= {"difference": 0.0, "difference_low": None, "difference_high": None, "p_value": 1.0}
                continue
            row |= self._correct_for_leverage(weights, "difference")
            if term.comparison == "covariate" and (correlation := self._compute_correlation(weights)) is not None:
                name = "Pearson's r" if len(columns) == 1 else "partial r"
                row |= {"effect_size": correlation, "effect_size_name": name}
        return rows

    def _compute_correlation(self, weights: Floats) -> float | None:
        """Return the partial correlation for the slope `weights`, or None for trimmed or repeated values."""
        if self._method != LEAST_SQUARES or self.listener_count < len(self._residuals):
            return None
        gradient = weights @ self._design.grid
        score = weights @ self._estimate.values / np.sqrt(gradient @ self._inverse @ gradient)
        total = np.sqrt(score**2 + self._residuals @ self._residuals)
        return float(score / total) if total > self._tolerance else None
