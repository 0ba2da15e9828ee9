"""The migration of tables that earlier releases stored to the current schema.

It is applied in memory when a result directory is read, and never modifies the stored files. It keeps every stored
column, and appends the missing ones. A value that the earlier release did not compute is null, and a table that it did
not compute is absent, as after --fit-only. Text about the methods of earlier releases uses `RunMetadata.is_older_than`.
"""

from collections.abc import Mapping

import polars as pl

from cpbatch.storage.run_metadata import RunMetadata

# The columns that 0.3.0 added, by experiment and table. The lists are literal, because they describe a past release.
_NULL_COLUMNS: dict[str, dict[str, dict[str, type[pl.DataType]]]] = {
    "discrimination": {
        "listeners": {"undecided": pl.Int64},
        "fits": {"p_shape": pl.Float64},
        "peaks": {"undecided": pl.Boolean},
        "curves": {"d_prime_task": pl.Float64},
        "pooled_fits": {"p_shape": pl.Float64, "item_sd": pl.Float64},
        "pooled_peaks": {"undecided": pl.Boolean},
        "comparisons": {"second_level_a": pl.String, "second_level_b": pl.String, "listeners_left_out": pl.Int64},
    },
    "adaptation": {
        "regression": {"warning": pl.String},
        "rank_order": {"listeners": pl.Int64, **dict.fromkeys(["estimate", "se", "t", "df"], pl.Float64)},
    },
}


def migrate_tables(metadata: RunMetadata, stored_tables: Mapping[str, pl.LazyFrame]) -> dict[str, pl.LazyFrame]:
    """Return `stored_tables`, which belong to the run that `metadata` describes, in the current schema."""
    tables = dict(stored_tables)
    if "listeners" in tables and "excluded" not in tables["listeners"].collect_schema():
        tables["listeners"] = tables["listeners"].with_columns(excluded=pl.lit(None, pl.String))
    if metadata.is_older_than("0.3.0"):
        tables = _migrate_to_0_3(metadata, tables)
    if "comparisons" in tables and "p_adjusted" not in tables["comparisons"].collect_schema():
        # Before 0.4.0, every test was by permutation, and `p_holm` was the p value that decided a finding.
        tables["comparisons"] = tables["comparisons"].with_columns(
            p_adjusted="p_holm", test_method=pl.lit("permutation"), restricted_to=pl.lit(None, pl.String)
        )
    return tables


def _migrate_to_0_3(metadata: RunMetadata, tables: dict[str, pl.LazyFrame]) -> dict[str, pl.LazyFrame]:
    """Update `tables`, which a release before 0.3.0 stored, to the schema of 0.3.0, and return them."""
    for peaks_name, fits_name in (("peaks", "fits"), ("pooled_peaks", "pooled_fits")):
        if peaks_name in tables and "baseline" not in tables[peaks_name].collect_schema():
            tables[peaks_name] = _add_baselines(tables[peaks_name], tables[fits_name])
    if "comparisons" in tables and "term" not in tables["comparisons"].collect_schema():
        tables["comparisons"] = _add_comparison_labels(tables["comparisons"], metadata.settings.compare[0])
    if "detection" in tables:
        tables["detection"] = tables["detection"].cast({"df": pl.Float64})
    for name, columns in _NULL_COLUMNS.get(metadata.experiment, {}).items():
        if name in tables:
            stored_schema = tables[name].collect_schema()
            tables[name] = tables[name].with_columns(
                pl.lit(None, dtype).alias(column) for column, dtype in columns.items() if column not in stored_schema
            )
    return tables


def _add_baselines(peaks: pl.LazyFrame, fits: pl.LazyFrame) -> pl.LazyFrame:
    """Return `peaks` with the `baseline` of each peak's model, which only `fits` stored."""
    names = peaks.collect_schema().names()
    model_keys = names[: names.index("peaks") + 1]
    baselines = fits.select(*model_keys, "baseline")
    return peaks.join(baselines, on=model_keys, how="left", nulls_equal=True, maintain_order="left")


def _add_comparison_labels(comparisons: pl.LazyFrame, compared_column: str) -> pl.LazyFrame:
    """Return `comparisons` with the term, effect size name and scale that were implicit for one --compare column."""
    is_proportion, is_within = pl.col("measure") == "evidence of a peak", pl.col("comparison") == "within"
    mean_effect_name = pl.when(is_within).then(pl.lit("Cohen's dz")).otherwise(pl.lit("Hedges' g"))
    return comparisons.with_columns(
        term=pl.lit(compared_column),
        effect_size_name=pl.when(is_proportion).then(pl.lit("Cohen's h")).otherwise(mean_effect_name),
        measure_scale=pl.when(is_proportion).then(pl.lit("share")).otherwise(pl.lit("linear")),
    )
