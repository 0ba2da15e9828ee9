"""The tables of --formula: the user's mixed logistic regression, fitted for each group and boundary."""

from collections.abc import Sequence

import polars as pl
from threadpoolctl import threadpool_limits

from cpbatch.experiments.identification.cohort.formula import ModelFormula, parse_formula
from cpbatch.experiments.identification.cohort.formula_fit import RandomBlock, fit_model_matrices
from cpbatch.experiments.identification.cohort.formula_matrix import (
    build_model_matrix,
    encode_grouping,
    evaluate_variables,
)
from cpbatch.experiments.identification.cohort.formula_syntax import FormulaError
from cpbatch.experiments.identification.estimation import get_label_orders
from cpbatch.experiments.identification.tables import RANDOM_EFFECTS_SCHEMA, REGRESSION_SCHEMA
from cpbatch.formatting import format_count
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import get_stratifying_columns
from cpbatch.stats.groups import partition_groups
from cpbatch.stats.mixed_model import MixedFit, get_skip_reason

type _Rows = list[dict[str, object]]


def build_regression_tables(
    clean_table: pl.LazyFrame, listeners: pl.DataFrame, settings: Settings
) -> dict[str, pl.DataFrame]:
    """Return the tables `regression` and `random_effects` for the rows of `clean_table` that belong to `listeners`."""
    if settings.formula is None or listeners.is_empty():
        return {}
    formula, key_columns = parse_formula(settings.formula), ["listener", *settings.by]
    cell_columns = list(dict.fromkeys([*key_columns, *formula.right_side.iter_columns()]))
    counts = (
        clean_table.filter(pl.col("n") > 0)
        .join(listeners.lazy().select(key_columns), on=key_columns, how="semi", nulls_equal=True)
        .group_by(*cell_columns, "response")
        .agg(pl.col("n").cast(pl.Int64).sum())
        .collect(engine="streaming")
    )
    fixed_tables, random_tables = [], []
    for group in partition_groups(counts, get_stratifying_columns(settings), sort=True):
        with threadpool_limits(1):  # The order of BLAS's sums depends on its thread count.
            fixed_rows, random_rows = _fit_boundaries(formula, group.members, settings)
        fixed_tables.append(group.prepend_keys(pl.from_dicts(fixed_rows, REGRESSION_SCHEMA)))
        random_tables.append(group.prepend_keys(pl.from_dicts(random_rows, RANDOM_EFFECTS_SCHEMA)))
    return {"regression": pl.concat(fixed_tables), "random_effects": pl.concat(random_tables)} if fixed_tables else {}


def _fit_boundaries(formula: ModelFormula, counts: pl.DataFrame, settings: Settings) -> tuple[_Rows, _Rows]:
    """Return one group's rows of `regression` and `random_effects`.

    A regression that cannot be fitted has one row, with the reason in `warning`.
    """
    order, *other_orders = set(get_label_orders(counts.unique(["listener", *settings.by]), settings)[0])
    if other_orders:
        return [{"warning": "the compared levels have different labels, or have them in different orders"}], []
    fixed_rows: _Rows = []
    random_rows: _Rows = []
    for boundary in range(1, max(len(order), 2)):
        try:
            fit = _fit_boundary(formula, counts, order[boundary:])
        except FormulaError as error:
            fixed_rows.append({"boundary": boundary, "warning": str(error)})
            continue
        fixed_rows += [{"boundary": boundary} | fit._asdict() | effect._asdict() for effect in fit.fixed_effects]
        random_rows += [{"boundary": boundary} | effect._asdict() for effect in fit.random_effects]
    return fixed_rows, random_rows


def _fit_boundary(formula: ModelFormula, counts: pl.DataFrame, upper_labels: Sequence[str]) -> MixedFit:
    cell_columns = list(dict.fromkeys(["listener", *formula.right_side.iter_columns()]))
    # `response` becomes the count of upper labels. Sorting makes the fit independent of the order of the input.
    cells = (
        counts.group_by(cell_columns)
        .agg(pl.col("n").filter(pl.col("response").is_in(upper_labels)).sum().alias("response"), pl.col("n").sum())
        .sort(cell_columns)
    )
    variables, is_complete = evaluate_variables(formula, cells)
    binomial_counts = cells.filter(is_complete).select("listener", chosen="response", trials="n")
    if skip_reason := get_skip_reason(binomial_counts["listener"].n_unique()):
        raise FormulaError(skip_reason)
    if binomial_counts["chosen"].sum() in (0, binomial_counts["trials"].sum()):
        raise FormulaError("every answer is on one side of the boundary")
    blocks = [
        RandomBlock(
            ":".join(map(str, grouping)), encode_grouping(grouping, variables), build_model_matrix(effects, variables)
        )
        for effects, grouping in formula.random
    ]
    fit = fit_model_matrices(build_model_matrix(formula.fixed, variables), blocks, binomial_counts)
    if incomplete_count := int(cells["n"].sum()) - fit.trials:
        note = f"It omits {format_count(incomplete_count, 'trial')} with an empty cell in a column of the formula."
        return fit._replace(warning=" ".join(filter(None, [note, fit.warning])))
    return fit
