"""The fit of a formula's model matrices with `glmm`.

`glmm` receives orthogonalised, scaled columns, so that raw units do not affect its optimiser. It requires
each random slope to be one of its fixed columns, so the bases share their vectors. The estimates are transformed back.

`glmm` has only random terms that include an intercept and estimate all correlations. Uncorrelated terms, as in
(1 + x || g), are therefore fitted as the parts of one such term, to copies of the data. Each copy has its own levels of
every grouping, and its own sign for each part, from a Hadamard matrix. The joint likelihood is then symmetric about 0
in the correlations between parts and in the fixed effects of the signed columns. At 0, it is the required likelihood
to the power of the copy count. A maximum at 0 is thus the required fit; any other is rejected.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cpbatch.experiments.identification.cohort.formula_syntax import FormulaError
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.stats.mixed_model import (
    MixedFit,
    RandomEffect,
    build_fixed_effect,
    call_glmm,
    format_glmm_warnings,
    get_failure_reason,
    sum_log_binomials,
)

_CONSTANT = "constant"
_RANK_TOLERANCE = 1e-7  # As in lme4.
_MAX_COVARIANCE = 1e-3  # Between uncorrelated terms, relative to the largest variance.
_ZERO_VARIANCE = 1e-12  # In squared log odds. Smaller variances are rounding errors.
_MAX_RANDOM_COLUMNS = 16  # Per grouping.


class RandomBlock(NamedTuple):
    """The model matrix of one random term."""

    grouping: str
    levels: Integers
    columns: Mapping[str, Floats]


class _Part(NamedTuple):
    """A block within a random term of `glmm`. Only the first part of a term spans the constant."""

    block: RandomBlock
    basis: dict[str, Floats]  # Spans the columns of `block`. Its keys are column names for `glmm`.


def fit_model_matrices(
    fixed_columns: Mapping[str, Floats], blocks: Sequence[RandomBlock], counts: pl.DataFrame
) -> MixedFit:
    """Fit the model to the columns `chosen` and `trials` of `counts`; raise `FormulaError` if it has no usable fit."""
    names = list(_extend_basis([], fixed_columns))
    if not names:
        raise FormulaError("every fixed effect is 0 in all trials")
    glmm_terms, shared_bases = _build_glmm_terms(blocks)
    basis = _build_fixed_basis(fixed_columns, shared_bases[0])
    copy_count = 1 << (len(shared_bases) - 1).bit_length()
    fit = _fit_copies([basis, *shared_bases[1:]], glmm_terms, counts, copy_count)
    if failure_reason := get_failure_reason(fit, fit.se * math.sqrt(copy_count)):
        raise FormulaError(failure_reason)
    log_likelihood = fit.loglik / copy_count - sum_log_binomials(counts)
    transform = _compute_transform([fixed_columns[name] for name in names], basis.values())
    covariance = transform @ np.asarray(fit.vcov)[: len(basis), : len(basis)] @ transform.T * copy_count
    estimates, errors = transform @ fit.beta[: len(basis)], np.sqrt(np.diag(covariance))
    fixed_effects = list(map(build_fixed_effect, names, estimates.tolist(), errors.tolist(), strict=True))
    index_by_grouping = {grouping: index for index, (grouping, _) in enumerate(fit.re_groups)}
    random_effects = [
        effect
        for index, parts in enumerate(glmm_terms)
        for effect in _iter_random_effects(parts, _get_covariance(fit, index_by_grouping[f"g{index}"]))
    ]
    redundant_names = ", ".join(name for name in fixed_columns if name not in names)
    notes = [
        f"Omitted, because the other terms determine them: {redundant_names}." if redundant_names else "",
        format_glmm_warnings(fit),
    ]
    trial_count = int(counts["trials"].sum())
    parameter_count = len(names) + sum(math.comb(len(block.columns) + 1, 2) for block in blocks)
    return MixedFit(
        fixed_effects,
        random_effects,
        log_likelihood,
        parameter_count * math.log(trial_count) - 2 * log_likelihood,
        bool(fit.converged),
        bool(fit.singular),
        trial_count,
        counts["listener"].n_unique(),
        " ".join(filter(None, notes)) or None,
    )


def _extend_basis(basis: Iterable[Floats], columns: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return the scaled residual of each of `columns` that is independent of `basis` and of the earlier columns."""
    residuals: dict[object, Floats] = {}
    for key, column in [*enumerate(basis), *columns.items()]:
        residual = column.copy()
        for vector in residuals.values():
            residual -= (vector @ residual) / len(vector) * vector
        if (norm := np.linalg.norm(residual)) > _RANK_TOLERANCE * np.linalg.norm(column):
            residuals[key] = residual * (math.sqrt(len(column)) / norm)
    return {name: residuals[name] for name in columns if name in residuals}


def _is_in_span(vector: Floats, columns: Mapping[str, Floats]) -> bool:
    return not _extend_basis(columns.values(), {"": vector})


def _compute_transform(columns: Iterable[Floats], basis: Iterable[Floats]) -> Floats:
    """Return the matrix that converts coefficients of `basis` to those of `columns`, which have the same span."""
    return np.linalg.inv(np.linalg.lstsq(np.column_stack(list(basis)), np.column_stack(list(columns)))[0])


def _build_glmm_terms(blocks: Sequence[RandomBlock]) -> tuple[list[list[_Part]], list[dict[str, Floats]]]:
    """Return the parts of each random term for `glmm`, and for each part index the union of those parts' bases."""
    constant = np.ones(len(blocks[0].levels))
    glmm_terms = [[_Part(block, {})] for block in blocks if _is_in_span(constant, block.columns)]
    for block in blocks:
        _validate_block(block, blocks)
        if not _is_in_span(constant, block.columns):
            parts = next((parts for parts in glmm_terms if parts[0].block.grouping == block.grouping), None)
            if parts is None:
                raise FormulaError(f"glmm fits no random slope without a random intercept. Add (1 | {block.grouping})")
            parts.append(_Part(block, {}))
    shared_bases = [{_CONSTANT: constant}, *({} for _ in range(1, max(map(len, glmm_terms))))]
    for index, shared_basis in enumerate(shared_bases):
        _fill_bases([parts[index] for parts in glmm_terms if index < len(parts)], shared_basis, f"z{index}_")
    return glmm_terms, shared_bases


def _fill_bases(parts: Sequence[_Part], shared_basis: dict[str, Floats], name_prefix: str) -> None:
    """Fill the basis of each of `parts` with vectors of `shared_basis`, which is extended as required."""
    for block, basis in sorted(parts, key=lambda part: len(part.block.columns)):
        basis |= {name: vector for name, vector in shared_basis.items() if _is_in_span(vector, block.columns)}
        for column in block.columns.values():
            if _is_in_span(column, basis):
                continue
            if _is_in_span(column, shared_basis):
                raise FormulaError(f"the random slopes by {block.grouping} are combinations of other random slopes")
            # The new vector must lie in the span of every block that has `column`.
            spans = [part.block.columns for part in parts if _is_in_span(column, part.block.columns)]
            common_vectors = [vector for vector in basis.values() if all(_is_in_span(vector, span) for span in spans)]
            name = f"{name_prefix}{len(shared_basis)}"
            basis[name] = shared_basis[name] = _extend_basis(common_vectors, {name: column})[name]


def _validate_block(block: RandomBlock, blocks: Sequence[RandomBlock]) -> None:
    if not block.levels.any():
        raise FormulaError(f"the grouping {block.grouping} has only one level")
    if sum(len(other.columns) for other in blocks if other.grouping == block.grouping) > _MAX_RANDOM_COLUMNS:
        raise FormulaError(f"there are more than {_MAX_RANDOM_COLUMNS} random effects by {block.grouping}")
    independent_columns = _extend_basis([], block.columns)
    if redundant_names := [name for name in block.columns if name not in independent_columns]:
        raise FormulaError(f"the other random effects by {block.grouping} determine {', '.join(redundant_names)}")


def _build_fixed_basis(columns: Mapping[str, Floats], random_basis: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return a basis of `columns` that includes `random_basis`, unless that is only the constant."""
    basis = dict(random_basis) if len(random_basis) > 1 else {}
    if not all(_is_in_span(vector, columns) for vector in basis.values()):
        raise FormulaError("glmm fits a correlated random slope only if the fixed effects have it and an intercept")
    return basis | {f"x{index}": vector for index, vector in enumerate(_extend_basis(basis.values(), columns).values())}


def _fit_copies(
    bases: Sequence[Mapping[str, Floats]], glmm_terms: Sequence[Sequence[_Part]], counts: pl.DataFrame, copy_count: int
) -> Any:
    """Return the `glmm` fit to `copy_count` copies of the data.

    `bases[i]` has fixed columns with the signs of part `i`. The grouping of `glmm_terms[i]` is named g{i}.
    """
    copy_indices = np.arange(copy_count)
    fixed_columns = {
        name: np.outer((-1.0) ** np.bitwise_count(copy_indices & index), vector).ravel()
        for index, basis in enumerate(bases)
        for name, vector in basis.items()
    }
    chosen, trials = (np.tile(counts[name].to_numpy().astype(float), copy_count) for name in ("chosen", "trials"))
    columns: dict[str, object] = {"chosen": chosen, "other": trials - chosen, **fixed_columns}
    formula_terms = ["0", *fixed_columns]
    for index, parts in enumerate(glmm_terms):
        levels = np.add.outer(copy_indices, parts[0].block.levels * copy_count)
        columns[f"g{index}"] = levels.ravel().astype(str).tolist()
        slope_names = [name for part in parts for name in part.basis if name != _CONSTANT]
        formula_terms.append(f"({' + '.join(['1', *slope_names])} | g{index})")
    return call_glmm(columns, f"cbind(chosen, other) ~ {' + '.join(formula_terms)}")


def _get_covariance(fit: Any, grouping_index: int) -> Floats:
    with np.errstate(invalid="ignore", divide="ignore"):  # A term with zero variance has no correlation.
        sds, correlations = fit.stddev_corr(grouping_index)
    covariance: Floats = np.nan_to_num(correlations) * np.outer(sds, sds)
    np.fill_diagonal(covariance, sds**2)
    return covariance


def _iter_random_effects(parts: Sequence[_Part], joint_covariance: Floats) -> Iterator[RandomEffect]:
    """Yield the random effects of `parts`, from the covariance of the coefficients of their bases."""
    end, max_covariance = 0, max(_MAX_COVARIANCE * joint_covariance.max(), _ZERO_VARIANCE)
    for block, basis in parts:
        start, end = end, end + len(basis)
        if (np.abs(joint_covariance[start:end, end:]) > max_covariance).any():
            raise FormulaError(
                f"glmm found no fit in which the random effects by {block.grouping} are uncorrelated. Centre their "
                "predictors, or write them as one term with a single |"
            )
        transform = _compute_transform(block.columns.values(), basis.values())
        covariance = transform @ joint_covariance[start:end, start:end] @ transform.T
        is_nonzero = np.diag(covariance) > _ZERO_VARIANCE * (transform**2).sum(axis=1)
        sds = np.sqrt(np.where(is_nonzero, np.diag(covariance), 0))
        for index, name in enumerate(block.columns):
            has_correlation = index > 0 and sds[0] * sds[index] > 0
            correlation = float(np.clip(covariance[0, index] / sds[0] / sds[index], -1, 1)) if has_correlation else None
            yield RandomEffect(block.grouping, name, float(sds[index]), correlation)
