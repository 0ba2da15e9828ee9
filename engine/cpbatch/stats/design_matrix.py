"""One linear design for the --compare factors and the covariates, with its terms as contrasts on a reference grid.

The design has every main effect and every interaction of two columns. The grid crosses the factors' cells with points
near the covariates' means. A main effect is therefore an unweighted mean over the other factor's levels, at the
covariates' means.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.formatting import format_level
from cpbatch.numeric.arrays import Booleans, Floats, Integers

MIN_CELL_LISTENERS, MIN_SLOPE_LISTENERS = 3, 6
MAX_CONTRASTS = 10  # Per term. Above it, a factor's levels are compared with the first only, and an interaction's not.
TOO_FEW_LISTENERS = "too few listeners"
CONFOUNDED = "confounded with the other columns"
SINGLE_LISTENER = "only one listener's value differs"
EMPTY_CELL = "a combination of the levels has no listeners"
ONE_LEVEL = "only one level occurs"
_MIN_WITHIN_FRACTION = 0.25  # Of the listeners, within whom a column must vary to count as a within-listener column.
_SLOPE_STEP = 0.01  # In SDs of the covariate.
_MAX_LEVERAGE = 0.8  # The largest proportion of a slope's variance that one listener may account for.
_RANK_TOLERANCE = 1e-9


class GridContrast(NamedTuple):
    """The difference of two weighted means over the grid."""

    levels: dict[str, str]  # By column of the table `comparisons`.
    weights_a: Floats  # Zero for a slope.
    weights_b: Floats
    listener_counts: tuple[int, int | None]
    skip_reason: str | None


class Term(NamedTuple):
    """A main effect or an interaction."""

    name: str
    comparison: str  # "between", "within", "covariate" or "interaction".
    weights: Floats  # Shape (degrees of freedom, grid row): orthogonal contrasts of equal length, for the joint test.
    contrasts: list[GridContrast]
    skip_reason: str | None
    restriction: dict[str, str]  # The column `restricted_to`, if the joint test omits levels of the other factor.


class LinearDesign:
    """The design of `units`: rows with a `listener`, and no null in the at most two `factors` or the `covariates`.

    Attributes
    ----------
    matrix
        The distinct rows of the design matrix. The first column is the intercept, and each has a scale of about 1.
    row_index, listener_index, cell_index
        Each unit's row of `matrix`, listener and cell.
    column_scale
        For each column, one over the root of its term's column count.
    cells
        Each combination of the factors' levels, which is the grid row of the same index.
    cell_listeners
        The number of listeners in each cell.
    grid
        The design matrix of the reference grid.
    """

    def __init__(self, units: pl.DataFrame, factors: Sequence[str], covariates: Sequence[str]) -> None:
        self._factors, self._covariates = list(factors), list(covariates)
        self._levels = [units[factor].unique().sort() for factor in factors]
        self._shape = (*map(len, self._levels), 1, 1)[:2]
        self.listener_index, *level_indices = (_rank_values(units[name]) for name in ("listener", *factors))
        level_indices += [np.zeros(units.height, np.int64)] * (2 - len(factors))
        self.cell_index = np.ravel_multi_index(level_indices, self._shape)
        cell_levels = np.indices(self._shape).reshape(2, -1)
        self.cells = pl.DataFrame([levels.gather(cell_levels[axis]) for axis, levels in enumerate(self._levels)])
        self._is_present = np.zeros((self.listener_index.max() + 1, *self._shape), np.bool_)
        self._is_present[self.listener_index, *level_indices] = True
        self.cell_listeners = self._is_present.sum(axis=0).ravel()
        self._is_usable = self.cell_listeners.reshape(self._shape) >= MIN_CELL_LISTENERS

        values = np.array([units[name].cast(pl.Float64).to_numpy() for name in covariates]).reshape(-1, units.height).T
        self._sds = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)
        scores = (values - values.mean(axis=0)) / self._sds
        rows, self.row_index = np.unique(np.column_stack([self.cell_index, scores]), axis=0, return_inverse=True)
        # A term is a tuple of variable indices, in which the covariates follow the two factors.
        variables = [*range(len(factors)), *range(2, 2 + len(covariates))]
        self._all_terms = [term for size in (1, 2) for term in itertools.combinations(variables, size)]
        self._fitted_terms = self._select_identified_terms(rows)
        self.matrix = self._build_matrix(rows, self._fitted_terms)
        sizes = [1, *(self._build_matrix(rows[:1], [term]).shape[1] - 1 for term in self._fitted_terms)]
        self.column_scale = np.repeat(np.maximum(sizes, 1), sizes) ** -0.5

        self._points = [(), *(term for term in self._all_terms if min(term) >= 2)]
        grid_rows = [
            [cell, *(_SLOPE_STEP * (2 + index in point) for index in range(len(covariates)))]
            for point in self._points
            for cell in range(len(self.cell_listeners))
        ]
        self.grid = self._build_matrix(np.array(grid_rows, np.float64), self._fitted_terms)
        self._add_listener_means()

    def _add_listener_means(self) -> None:
        """Append the listeners' means of the columns that vary within listeners, where these differ (Mundlak 1978).

        Effects of those columns are then estimated within listeners. Otherwise, listeners who lack a session, say,
        would make it differ from the others by being unlike the other listeners.
        """
        unit_rows, unit_counts = self.matrix[self.row_index], np.bincount(self.listener_index)
        means = np.column_stack([np.bincount(self.listener_index, column) / unit_counts for column in unit_rows.T])
        is_varying = np.zeros(means.shape, np.bool_)
        np.logical_or.at(is_varying, self.listener_index, np.abs(unit_rows - means[self.listener_index]) > 1e-9)
        is_within = is_varying.mean(axis=0) >= _MIN_WITHIN_FRACTION
        if not is_within.any():
            return
        # Centred within the groups of listeners, so that these are not adjusted for each other's dropout.
        deviations = _compute_residuals(means[:, is_within], means[:, ~is_varying.any(axis=0)])
        residuals = _compute_residuals(deviations[self.listener_index], unit_rows)
        _, sizes, directions = np.linalg.svd(residuals / np.sqrt(len(residuals)), full_matrices=False)
        columns = deviations @ directions[sizes > 1e-6].T
        if not columns.size:
            return
        unit_rows = np.hstack([unit_rows, (columns / columns.std(axis=0))[self.listener_index]])
        self.matrix, self.row_index = np.unique(unit_rows.round(12), axis=0, return_inverse=True)
        self.column_scale = np.pad(self.column_scale, (0, len(columns.T)), constant_values=len(columns.T) ** -0.5)
        self.grid = np.pad(self.grid, ((0, 0), (0, len(columns.T))))

    def _build_matrix(self, rows: Floats, terms: Sequence[tuple[int, ...]]) -> Floats:
        """Return the intercept and the columns of `terms`, for `rows` of a cell index and standardised covariates."""
        level_indices = np.unravel_index(rows[:, 0].astype(np.int64), self._shape)
        columns = [
            _build_level_contrasts(size).T[index] * np.sqrt(size)
            for size, index in zip(self._shape, level_indices, strict=True)
        ]
        columns += list(rows[:, 1:].T[..., None])
        blocks = [np.ones((len(rows), 1))]
        for first, *others in terms:
            second = columns[others[0]] if others else blocks[0]
            blocks.append((columns[first][:, :, None] * second[:, None, :]).reshape(len(rows), -1))
        return np.hstack(blocks)

    def _select_identified_terms(self, rows: Floats) -> list[tuple[int, ...]]:
        """Return the factors' terms, and each term with a covariate that the preceding terms leave identified."""
        terms = [term for term in self._all_terms if max(term) < 2]

        def count_aliased_columns(candidates: Sequence[tuple[int, ...]]) -> int:
            matrix = self._build_matrix(rows, candidates)
            return len(matrix.T) - int(np.linalg.matrix_rank(matrix.T @ matrix, rtol=_RANK_TOLERANCE, hermitian=True))

        for term in self._all_terms:
            has_main_effects = len(term) == 1 or all((variable,) in terms for variable in term)
            if (
                max(term) >= 2
                and has_main_effects
                and count_aliased_columns([*terms, term]) == count_aliased_columns(terms)
            ):
                terms.append(term)
        return terms

    def build_terms(self) -> list[Term]:
        """Return the main effects, then the interactions."""
        return [self._build_term(term) for term in self._all_terms]

    def _build_term(self, term: tuple[int, ...]) -> Term:
        axes, slopes = [index for index in term if index < 2], tuple(index for index in term if index >= 2)
        names = [self._factors[axis] for axis in axes] + [self._covariates[index - 2] for index in slopes]
        # The finite difference over the grid's points that gives the derivative in each of `slopes`.
        point_weights = np.array(
            [(-1) ** (len(slopes) - len(point)) * (set(point) <= set(slopes)) for point in self._points]
        )
        point_weights = point_weights / np.prod([_SLOPE_STEP * self._sds[index - 2] for index in slopes])

        def expand_weights(cell_weights: Floats) -> Floats:
            return np.kron(point_weights, cell_weights.reshape(*cell_weights.shape[:-2], self._is_usable.size))

        def get_skip_reason(weights: Floats) -> str | None:
            if term not in self._fitted_terms:
                return CONFOUNDED
            if not weights.any():
                return self._explain_missing_test(axes)
            return self._validate_slope(weights) if slopes else None

        contrasts = []
        for levels, cells_a, cells_b in self._iter_contrasts(axes):
            weights_a, weights_b = expand_weights(cells_a), expand_weights(cells_b)
            is_testable = self._is_usable[(cells_a != 0) | (cells_b != 0)].all() and cells_a.any() == bool(axes)
            counts = self._count_listeners(cells_a), self._count_listeners(cells_b)
            skip_reason = get_skip_reason((weights_b - weights_a) * is_testable)
            levels |= self._describe_restriction(axes, cells_b)
            contrasts.append(
                GridContrast(levels, weights_a, weights_b, counts if axes else (counts[1], None), skip_reason)
            )
        cell_weights = self._build_joint_weights(axes)
        weights, restriction = expand_weights(cell_weights), self._describe_restriction(axes, cell_weights)
        comparison = self._classify_term(term)
        return Term(" × ".join(names), comparison, weights, contrasts, get_skip_reason(weights), restriction)

    def _explain_missing_test(self, axes: list[int]) -> str:
        """Return why a term of the factors `axes` has no contrast over usable cells."""
        if any(self._shape[axis] == 1 for axis in axes):
            return ONE_LEVEL
        if not axes or (self._is_usable.ravel() != (self.cell_listeners > 0)).any():
            return TOO_FEW_LISTENERS
        return EMPTY_CELL if len(axes) == 2 else CONFOUNDED

    def _describe_restriction(self, axes: list[int], cell_weights: Floats) -> dict[str, str]:
        """Return the column `restricted_to` if a main effect's `cell_weights` omit levels of the other factor."""
        if len(axes) != 1 or len(self._factors) != 2:
            return {}
        other_axis = 1 - axes[0]
        is_used = np.moveaxis(cell_weights != 0, other_axis - 2, 0).reshape(self._shape[other_axis], -1).any(axis=1)
        names = ", ".join(map(format_level, self._levels[other_axis].filter(is_used)))
        return {"restricted_to": f"{self._factors[other_axis]} {names}"} if names and not is_used.all() else {}

    def _classify_term(self, term: tuple[int, ...]) -> str:
        if len(term) == 2 or term[0] >= 2:
            return "interaction" if len(term) == 2 else "covariate"
        level_counts = self._is_present.any(axis=2 - term[0]).sum(axis=1)
        return "within" if (level_counts > 1).mean() >= _MIN_WITHIN_FRACTION else "between"

    def _count_listeners(self, cell_weights: Floats) -> int:
        return int(self._is_present[:, cell_weights != 0].any(axis=1).sum())

    def _validate_slope(self, weights: Floats) -> str | None:
        """Return why the slopes that `weights` give can't be tested, or None."""
        if len(self._is_present) < MIN_SLOPE_LISTENERS:
            return TOO_FEW_LISTENERS
        variance = self._compute_listener_variances(weights)
        return SINGLE_LISTENER if variance.max() > _MAX_LEVERAGE * variance.sum() else None

    @functools.cached_property
    def _inverse_gram(self) -> Floats:
        gram = self.matrix.T * np.bincount(self.row_index) @ self.matrix
        return np.linalg.pinv(gram, _RANK_TOLERANCE, hermitian=True)

    def _compute_listener_variances(self, weights: Floats) -> Floats:
        """Return each listener's part of the least-squares variance of the contrasts `weights`."""
        loadings = self.matrix @ (self._inverse_gram @ (np.atleast_2d(weights) @ self.grid).T)
        return np.bincount(self.listener_index, (loadings**2).sum(axis=1)[self.row_index]).astype(np.float64)

    def compute_max_df(self, weights: Floats) -> float:
        """Return the degrees of freedom that leverage allows the contrasts `weights`, or infinity without covariates.

        A listener with an extreme covariate has a small residual, so the jackknife does not show their weight.
        """
        if not self._covariates:
            return np.inf
        variance = self._compute_listener_variances(weights)
        return max(float(variance.sum() ** 2 / (variance**2).sum()) - 1, 1) * len(np.atleast_2d(weights))

    def _average_levels(self, axis: int, levels: Sequence[int]) -> Floats:
        """Return cell weights for each of `levels`, over the other factor's levels at which all of them are usable."""
        is_shared: Booleans = np.moveaxis(self._is_usable, axis, 0)[list(levels)].all(axis=0)
        if not is_shared.any():  # There is no test, but there may be means.
            is_shared = np.moveaxis(self._is_present.any(axis=0), axis, 0)[list(levels)].all(axis=0)
        weights: Floats = np.eye(self._shape[axis])[list(levels), :, None] * is_shared / max(int(is_shared.sum()), 1)
        return np.moveaxis(weights, 1, 1 + axis)

    def _iter_contrasts(self, axes: list[int]) -> Iterator[tuple[dict[str, str], Floats, Floats]]:
        """Yield the level names and the two sides' cell weights of each contrast of the factors `axes`."""
        pairs = [list(itertools.combinations(range(self._shape[axis]), 2)) for axis in axes]
        names = [[format_level(level) for level in self._levels[axis]] for axis in axes]
        if not axes:
            yield {}, np.zeros(self._shape), self._build_joint_weights(axes)[0]
        elif len(axes) == 1:
            for a, b in pairs[0] if len(pairs[0]) <= MAX_CONTRASTS else pairs[0][: len(names[0]) - 1]:
                cells_a, cells_b = self._average_levels(axes[0], (a, b))
                yield {"level_a": names[0][a], "level_b": names[0][b]}, cells_a, cells_b
        elif len(pairs[0]) * len(pairs[1]) <= MAX_CONTRASTS:
            first, second = (np.eye(size) for size in self._shape)
            for (a, b), (c, d) in itertools.product(*pairs):
                levels = {"level_a": names[0][a], "level_b": names[0][b]}
                levels |= {"second_level_a": names[1][c], "second_level_b": names[1][d]}
                yield levels, np.outer(first[a], second[d] - second[c]), np.outer(first[b], second[d] - second[c])

    def _build_joint_weights(self, axes: list[int]) -> Floats:
        """Return orthogonal contrasts over the usable cells that span the term of the factors `axes`."""
        if not axes:
            return self._is_usable[None].astype(np.float64) / max(int(self._is_usable.sum()), 1)
        if len(axes) == 1:
            levels = np.flatnonzero(self._is_usable.any(axis=1 - axes[0])).tolist()
            means = self._average_levels(axes[0], levels)
            is_testable = self._is_usable[means.any(axis=0)].all()
            return np.tensordot(_build_level_contrasts(len(levels)), means, 1) * is_testable
        # An interaction is orthogonal to both main effects and to the cells that are not usable.
        constraints = [
            np.repeat(np.eye(self._shape[0]), self._shape[1], axis=1),
            np.tile(np.eye(self._shape[1]), self._shape[0]),
        ]
        _, values, vectors = np.linalg.svd(np.vstack([*constraints, np.diag(~self._is_usable.ravel())]))
        return vectors[values < _RANK_TOLERANCE].reshape(-1, *self._shape)


def _compute_residuals(values: Floats, predictors: Floats) -> Floats:
    """Return the least-squares residuals of each column of `values`."""
    residuals: Floats = values - predictors @ np.linalg.lstsq(predictors, values, 1e-8)[0]
    return residuals


def _rank_values(values: pl.Series) -> Integers:
    return values.rank("dense").to_numpy().astype(np.int64) - 1


def _build_level_contrasts(level_count: int) -> Floats:
    """Return orthonormal Helmert contrasts, one in each row."""
    contrasts = np.diag(np.arange(level_count, dtype=np.float64))[1:] - np.tri(level_count, k=-1)[1:]
    normalised: Floats = contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True)
    return normalised
