"""The values of a formula's variables, and its model matrices, with the coding and the names that R gives them."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from cpbatch.experiments.identification.cohort.formula import ModelFormula, Term, TermList
from cpbatch.experiments.identification.cohort.formula_syntax import FormulaError, Node, format_r_number
from cpbatch.numeric.arrays import Floats, Integers

_INTERCEPT = "(Intercept)"
_MAX_COLUMNS = 300
_COMPARISONS = {
    **{"==": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "^": operator.pow}
_FUNCTIONS: dict[str, Callable[[pl.Series], pl.Series]] = {
    "log": pl.Series.log,
    "log2": lambda values: values.log(2),
    "log10": pl.Series.log10,
    "sqrt": pl.Series.sqrt,
    "exp": pl.Series.exp,
    "abs": pl.Series.abs,
}

type Variables = Mapping[Node, pl.Series]


def evaluate_variables(formula: ModelFormula, counts: pl.DataFrame) -> tuple[Variables, pl.Series]:
    """Return the variables of `formula` in the rows of `counts` where none is null, and the mask of those rows.

    `counts` has the formula's columns, and the trial count `n`. A factor has the type `Enum`, without unused levels.
    """
    terms = [
        *formula.fixed.terms,
        *(term for random in formula.random for term in (*random.effects.terms, random.grouping)),
    ]
    variables = {node: _evaluate_node(node, counts) for node in dict.fromkeys(itertools.chain(*terms))}
    is_complete = pl.Series(np.all([values.is_not_null().to_numpy() for values in variables.values()], axis=0))
    if not is_complete.any():
        raise FormulaError("no trial has a value in all of the formula's columns")
    for node, all_values in variables.items():
        values = all_values.filter(is_complete)
        variables[node] = values if values.dtype.is_numeric() else _convert_to_factor(values)
        if values.dtype.is_numeric() and not values.is_finite().all():
            raise FormulaError(f"{node} is infinite or undefined in some trials")
    return variables, is_complete


def build_model_matrix(term_list: TermList, variables: Variables) -> dict[str, Floats]:
    """Return the columns of the model matrix by name, with treatment contrasts."""
    row_count = len(next(iter(variables.values())))
    columns = {_INTERCEPT: np.ones(row_count)} if term_list.has_intercept else {}
    spans_constant = term_list.has_intercept
    for index, term in enumerate(term_list.terms):
        codings = []
        for node in term:
            # R omits a factor's first level if an earlier term contains the rest of this term. Without an intercept,
            # the first factor keeps all its levels.
            margin = set(term) - {node}
            has_margin = not margin or any(margin <= set(earlier) for earlier in term_list.terms[:index])
            codings.append(_code_variable(node, variables[node], has_margin and spans_constant))
            spans_constant |= isinstance(variables[node].dtype, pl.Enum)
        if len(columns) + math.prod(map(len, codings)) > _MAX_COLUMNS:
            raise FormulaError(f"the formula has more than {_MAX_COLUMNS} coefficients")
        for reversed_parts in itertools.product(*(coding.items() for coding in reversed(codings))):
            names, factors = zip(*reversed(reversed_parts), strict=True)
            if (name := ":".join(names)) in columns:
                raise FormulaError(f"two coefficients have the name {name}; rename a column")
            columns[name] = np.prod(factors, axis=0)
    return columns


def encode_grouping(grouping: Term, variables: Variables) -> Integers:
    """Return each row's level of `grouping`, numbered from 0."""
    table = pl.DataFrame({str(index): variables[node].to_physical() for index, node in enumerate(grouping)})
    return table.select(pl.struct(pl.all()).rank("dense").cast(pl.Int64) - 1).to_series().to_numpy()


def _code_variable(node: Node, values: pl.Series, omits_first_level: bool) -> dict[str, Floats]:
    if not isinstance(values.dtype, pl.Enum):
        return {str(node): values.cast(pl.Float64).to_numpy()}
    levels, codes = values.dtype.categories.to_list(), values.to_physical().to_numpy()
    if not 2 <= len(levels) <= _MAX_COLUMNS:
        raise FormulaError(f"{node} has {'only one level' if len(levels) < 2 else f'{len(levels):,} levels'}")
    return {f"{node}{levels[code]}": (codes == code).astype(float) for code in range(omits_first_level, len(levels))}


def _evaluate_node(node: Node, counts: pl.DataFrame) -> pl.Series:
    match node:
        case Node("column", name):
            return counts[name].fill_nan(None) if counts[name].dtype.is_float() else counts[name]
        case Node("number" | "string" | "boolean" as kind, text):
            constant: Any = float(text) if kind == "number" else text if kind == "string" else text.startswith("T")
            return pl.repeat(constant, counts.height, eager=True)
        case Node("call", "I", (operand,)) | Node("operator", "(", (operand,)):
            return _evaluate_node(operand, counts)
        case Node("call", "factor" | "as.factor", (operand,)):
            return _convert_to_factor(_evaluate_node(operand, counts))
        case Node("call", "relevel", (operand, reference)):
            return _move_level_first(operand, (reference.operands or [reference])[0].value, counts)
        case Node("call", "scale", (operand, *options)):
            disabled_options = [option.value for option in options if option.operands[0].value.startswith("F")]
            return _standardise(_evaluate_number(operand, counts), counts["n"], disabled_options)
        case Node("call", name, (operand,)):
            return _FUNCTIONS[name](_evaluate_number(operand, counts))
        case Node("operator", sign, (operand,)):
            return _evaluate_number(operand, counts) * (-1 if sign == "-" else 1)
        case Node("operator", "==" | "!=", operands) if any(operand.kind == "string" for operand in operands):
            return _compare_with_level(node, counts)
    function = (_COMPARISONS | _ARITHMETIC)[node.value]
    values: pl.Series = function(*(_evaluate_number(operand, counts) for operand in node.operands))
    return values


def _evaluate_number(node: Node, counts: pl.DataFrame) -> pl.Series:
    values = _evaluate_node(node, counts)
    if not (values.dtype.is_numeric() or values.dtype == pl.Boolean):
        raise FormulaError(f"the formula computes with {node}, which is not numeric")
    return values.cast(pl.Float64)


def _standardise(values: pl.Series, trial_counts: pl.Series, disabled_options: Sequence[str]) -> pl.Series:
    """Return R's `scale(values)` over single trials."""
    weights = trial_counts.to_numpy() * values.is_not_null().to_numpy()
    if "center" not in disabled_options:
        values -= math.fsum(weights * values.fill_null(0).to_numpy()) / max(weights.sum(), 1)
    if "scale" not in disabled_options:
        values /= math.sqrt(math.fsum(weights * values.fill_null(0).to_numpy() ** 2) / max(weights.sum() - 1, 1))
    return values


def _compare_with_level(comparison: Node, counts: pl.DataFrame) -> pl.Series:
    variable, level = sorted(comparison.operands, key=lambda operand: operand.kind == "string")
    is_equal = _evaluate_factor(variable, level.value, counts).cast(pl.String) == level.value
    return is_equal if comparison.value == "==" else ~is_equal


def _move_level_first(node: Node, level: str, counts: pl.DataFrame) -> pl.Series:
    factor = _evaluate_factor(node, level, counts)
    return factor.cast(pl.String).cast(pl.Enum(list(dict.fromkeys([level, *factor.drop_nulls().unique().sort()]))))


def _evaluate_factor(node: Node, required_level: str, counts: pl.DataFrame) -> pl.Series:
    factor = _convert_to_factor(_evaluate_node(node, counts))
    if required_level not in factor.cast(pl.String):
        raise FormulaError(f"{node} has no level {required_level!r}")
    return factor


def _convert_to_factor(values: pl.Series) -> pl.Series:
    """Return `values` as an `Enum` of the levels that occur. Text is sorted as in an English locale: a, A, b, B."""
    levels = values.drop_nulls().unique().sort()
    if values.dtype == pl.Boolean:
        names = [str(level).upper() for level in levels]
    elif values.dtype.is_float():
        names = [format_r_number(level) for level in levels]
    else:
        names = levels.cast(pl.String).to_list()
    is_text = values.dtype in (pl.String, pl.Categorical)
    sorted_names = sorted(names, key=lambda name: (name.casefold(), name.swapcase())) if is_text else names
    factor = values.cast(pl.String) if is_text else values.replace_strict(levels, names, return_dtype=pl.String)
    return factor.cast(pl.Enum(list(dict.fromkeys(sorted_names))))
