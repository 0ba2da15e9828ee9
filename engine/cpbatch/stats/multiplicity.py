"""The correction of p values over contrasts and measures."""

from collections.abc import Collection, Mapping, Sequence

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.formatting import format_truncated_list
from cpbatch.settings import Settings


def validate_primary_measures(settings: Settings, measures: Sequence[str]) -> None:
    """Raise `InputError` unless each name in `settings.measure` is one of `measures`, and something is tested."""
    if settings.measure and not (settings.compare or settings.covariate):
        raise InputError(
            t"{Option('measure')} names the primary measures of a test. Add {Option('compare')} or "
            t"{Option('covariate')}, or leave it out."
        )
    if invalid_names := [name for name in settings.measure if name not in measures]:
        raise InputError(
            t"{Option('measure')} is {invalid_names[0]!r}; give one of "
            t"{format_truncated_list(measures, len(measures))}."
        )


def adjust_p_values(
    tables: Mapping[str, pl.DataFrame], primary_measures: Collection[str], strata: Sequence[str]
) -> dict[str, pl.DataFrame]:
    """Return `tables` with `p_holm`, `p_adjusted` and `primary_measure` set in `comparisons` and `effects`.

    A term's tests are corrected over `primary_measures`, and over the key columns that are not in `strata`, such as the
    boundary. A contrast's `p_adjusted` is its `p_holm`, but no less than its term's `p_adjusted`. The other measures
    have none.
    """
    comparisons, effects = tables["comparisons"], tables["effects"]
    keys = [*effects.columns[: effects.columns.index("measure") + 1], "term"]
    is_primary = pl.col("measure").is_in(list(primary_measures))
    effects = add_holm_column(effects, "p_adjusted", pl.when(is_primary).then("p_value"), [*strata, "term"])
    effects = effects.with_columns(primary_measure=is_primary)
    comparisons = add_holm_column(comparisons, "p_holm", pl.col("p_value"), keys)
    tested_terms = effects.drop_nulls("p_adjusted").select(*keys, "p_adjusted")
    term_p_values = comparisons.select(keys).join(
        tested_terms, on=keys, how="left", nulls_equal=True, maintain_order="left"
    )["p_adjusted"]
    p_holm = pl.col("p_holm")
    is_defined = p_holm.is_not_null() & term_p_values.is_not_null()
    comparisons = comparisons.with_columns(
        p_adjusted=pl.when(is_defined).then(pl.max_horizontal(p_holm, term_p_values))
    )
    return {**tables, "comparisons": comparisons, "effects": effects}


def add_holm_column(table: pl.DataFrame, name: str, p_value: pl.Expr, family: Sequence[str]) -> pl.DataFrame:
    """Return `table` with `p_value` corrected by Holm's method among the rows that share `family`, as `name`."""
    p = pl.col(name)
    ordered = (
        table.with_row_index("\0row").with_columns(p_value.alias(name)).sort(p, nulls_last=True, maintain_order=True)
    )
    corrected = (p * (p.count() - pl.int_range(pl.len()))).cum_max().clip(upper_bound=1)
    return ordered.with_columns(corrected.over(family)).sort("\0row").drop("\0row")
