"""The group tables: `means`, `mean_curves`, and the tests of --compare and --covariate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from cpbatch.experiments.identification.cohort.estimates import ITEM, LOWER, UPPER, BoundaryPopulation
from cpbatch.experiments.identification.diagnostics import MIN_POSITIONS
from cpbatch.experiments.identification.estimation import get_label_orders
from cpbatch.experiments.identification.model import compute_label_probabilities, compute_slope
from cpbatch.experiments.identification.tables import BOUNDARY_COLUMNS, MEAN_CURVE_COLUMNS, MEAN_SCHEMA
from cpbatch.numeric.arrays import Integers
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import (
    COMPARISON_SCHEMA,
    EFFECT_SCHEMA,
    Measure,
    build_compared_values,
    build_comparison_tables,
    get_stratifying_columns,
)
from cpbatch.stats.design_matrix import MIN_CELL_LISTENERS
from cpbatch.stats.effects import Row, iter_comparison_rows, iter_effect_rows
from cpbatch.stats.groups import Group, partition_groups
from cpbatch.stats.multiplicity import adjust_p_values
from cpbatch.stats.student_t import compute_t_interval

PRIMARY_MEASURES = ("location", "consistency")
MEAN_LAPSE = (pl.col("lapse_left") + pl.col("lapse_right")) / 2
PROPORTION = Measure("proportion", pl.col("proportion"))
_WHEN_STATUS_OK = pl.when(pl.col("status") == "ok")
# The listeners' own estimates, for `compared_values`. Only `PROPORTION` is tested on them.
_LISTENER_MEASURES = [
    Measure("location", _WHEN_STATUS_OK.then("location")),
    Measure("consistency", _WHEN_STATUS_OK.then(1 / pl.col("width_median")), "log"),
    Measure("width", _WHEN_STATUS_OK.then("width_median"), "log"),
    Measure("lapse", _WHEN_STATUS_OK.then(MEAN_LAPSE)),
    PROPORTION,
]
# Responses with swapped keys would cancel those of other listeners.
IS_INCLUDED = (pl.col("status") != "reversed") & pl.col("excluded").is_null()
_SERIES, _ORDER, _LABEL = "\0series", "\0order", "\0label"


class _BoundaryFit(NamedTuple):
    """The population model of one boundary in one stratum, which is a group of the uncompared --by columns."""

    group: Group  # The keys of the stratum and the boundary, and its rows of `fits`, included or not.
    population: BoundaryPopulation | None  # None with fewer than `MIN_POSITIONS` positions.
    listener_count: int  # Of those in the model.

    def enumerate_cells(self) -> list[tuple[Row, BoundaryPopulation, int]]:
        """Return the key values, the model and the index of each cell that has listeners."""
        if self.population is None:
            return []
        design = self.population.design
        keys, levels = (
            dict(zip(self.group.keys.columns, self.group.values, strict=True)),
            design.cells.to_dicts() or [{}],
        )
        return [(keys | levels[cell], self.population, cell) for cell in np.flatnonzero(design.cell_listeners).tolist()]


def get_group_columns(settings: Settings) -> list[str]:
    """Return the columns that define a group: those of --by, then those of --compare."""
    return list(dict.fromkeys([*settings.by, *settings.compare]))


def build_cohort_tables(
    chunk_tables: Mapping[str, pl.LazyFrame], settings: Settings, thread_pool: ThreadPool
) -> dict[str, pl.DataFrame]:
    """Return the group tables by name, computed from the per-listener `chunk_tables`."""
    key_columns, strata = ["listener", *settings.by], get_stratifying_columns(settings)
    constant_covariates = [name for name in settings.covariate if name not in settings.trial_columns]
    listeners = chunk_tables["listeners"].filter(pl.col("trials") > 0).collect()
    listeners = listeners.select(
        *dict.fromkeys([*key_columns, *settings.compare, *constant_covariates]), IS_INCLUDED.alias("\0included")
    ).with_row_index(_SERIES)
    fit_scan = chunk_tables["fits"].select(
        *key_columns, *BOUNDARY_COLUMNS, "location", "width_median", "lapse_left", "lapse_right", "proportion", "status"
    )
    fits = fit_scan.collect().join(listeners, on=key_columns, nulls_equal=True, maintain_order="left")
    groups = partition_groups(fits, [*strata, "boundary"], sort=True)
    included = listeners.filter("\0included")
    boundary_fits = _fit_populations(
        groups, _collect_counts(chunk_tables["input"], included, settings), settings, thread_pool
    )
    tables = {
        "means": _build_means(boundary_fits, fits, settings),
        "mean_curves": _build_mean_curves(boundary_fits, chunk_tables["curves"], included, settings),
    }
    if groups and (settings.compare or settings.covariate):
        tables |= _build_test_tables(boundary_fits, settings, constant_covariates)
    return tables


def _collect_counts(clean_table: pl.LazyFrame, listeners: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Return the rows of `clean_table` for `listeners`, with each response's index in its order."""
    key_columns = ["listener", *settings.by]
    orders, order_index = get_label_orders(listeners, settings)
    label_rows = [(index, label, rank) for index, order in enumerate(orders) for rank, label in enumerate(order)]
    labels = pl.LazyFrame(label_rows, {_ORDER: pl.Int64, "response": pl.String, _LABEL: pl.Int8}, orient="row")
    series = listeners.select(*key_columns, _SERIES, pl.Series(_ORDER, order_index)).lazy()
    trial_columns = [name for name in settings.covariate if name in settings.trial_columns]
    items = [pl.col(settings.item).cast(pl.String).fill_null("").alias(ITEM)] if settings.item else []
    rows = clean_table.filter(pl.col("n") > 0).select(*key_columns, "position", "response", "n", *trial_columns, *items)
    rows = rows.join(series, on=key_columns, nulls_equal=True).join(labels, on=[_ORDER, "response"])
    return rows.drop(*key_columns, "response", _ORDER).collect(engine="streaming")


def _fit_populations(
    groups: Sequence[Group], counts: pl.DataFrame, settings: Settings, thread_pool: ThreadPool
) -> list[_BoundaryFit]:
    """Fit each of `groups`, in parallel if there are enough of them, and otherwise each on all threads."""
    predictors = [*settings.compare, *settings.covariate]
    is_per_group = len(groups) >= 2 * thread_pool.jobs
    results = [_BoundaryFit(group, None, 0) for group in groups]

    def fit_groups(indices: Integers) -> None:
        for index in indices:
            group = groups[index]
            series = group.members.select(_SERIES, *(name for name in predictors if name not in counts.columns))
            series = series.with_columns(listener=group.members["listener"].rank("dense"))
            rows = counts.join(series, on=_SERIES).drop_nulls(predictors)
            is_upper = pl.col(_LABEL) >= group.keys["boundary"][0]
            rows = rows.with_columns((pl.col("n") * is_upper).alias(UPPER), (pl.col("n") * ~is_upper).alias(LOWER))
            if rows["position"].n_unique() >= MIN_POSITIONS:
                population = BoundaryPopulation(rows, settings, ThreadPool() if is_per_group else thread_pool)
                results[index] = _BoundaryFit(group, population, rows["listener"].n_unique())

    with threadpool_limits(1, "blas"):
        (thread_pool if is_per_group else ThreadPool()).map_tasks(fit_groups, np.arange(len(groups)))
    return results


def _build_means(boundary_fits: Sequence[_BoundaryFit], fits: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Return the table `means`, with a row for every group and boundary of `fits`."""
    keys = [*get_group_columns(settings), "boundary"]
    rows = [
        values | _describe_cell(population, cell)
        for fit in boundary_fits
        for values, population, cell in fit.enumerate_cells()
    ]
    schema: dict[str, Any] = {**MEAN_SCHEMA, **fits.select(keys).schema}
    estimates = pl.DataFrame(rows, schema).drop("lower_label", "upper_label", "left_out").fill_nan(None)
    means = fits.group_by(*keys, "lower_label", "upper_label").agg(left_out=pl.len().cast(pl.Int64))
    means = means.join(estimates, on=keys, how="left", nulls_equal=True).with_columns(pl.col("listeners").fill_null(0))
    means = means.with_columns(
        left_out=pl.col("left_out") - pl.col("listeners"),
        slope=compute_slope(pl.col("width")),
        slope_low=compute_slope(pl.col("width_high")),
        slope_high=compute_slope(pl.col("width_low")),
    )
    return means.sort(keys).select(*keys[:-1], *MEAN_SCHEMA)


def _describe_cell(population: BoundaryPopulation, cell: int) -> Row:
    """Return the estimates of `cell`, by column of `means`."""
    listener_count = int(population.design.cell_listeners[cell])
    row: Row = {
        "listeners": listener_count,
        "location_sd": population.location_sd if listener_count > 1 else None,
        "location_median": population.compute_median_location(cell),
        "log_width_sd": population.log_width_sd if listener_count > 1 else None,
        "guessers": population.compute_guesser_proportion(cell),
        "location_lapses": "free" if population.has_unequal_asymmetry else "shared",
        "converged": population.has_converged,
    }
    for name in ("location", "width", "lapse"):
        measure = population.measures[name]
        weights = np.eye(1, len(measure.values), cell)[0]
        if measure.get_skip_reason(weights):
            row["location_median"] = row["location_sd"] = None
            continue
        estimate = measure.estimate_mean(weights, name)
        for column in (name, f"{name}_low", f"{name}_high")[: 3 if listener_count >= MIN_CELL_LISTENERS else 1]:
            row[column] = np.exp(estimate[column]) if measure.scale == "log" else estimate[column]
    return row


def _build_mean_curves(
    boundary_fits: Sequence[_BoundaryFit], curves: pl.LazyFrame, members: pl.DataFrame, settings: Settings
) -> pl.DataFrame:
    """Return each label's mean proportion over `members` with a 95% t interval, and the population's curve as `fit`.

    A group without a population model has the mean of its listeners' curves.
    """
    key_columns, group_columns = ["listener", *settings.by], get_group_columns(settings)
    proportion = pl.col("n") / pl.col("total")
    members = members.select(dict.fromkeys([*key_columns, *group_columns]).keys())
    member_rows = curves.join(members.lazy(), on=key_columns, nulls_equal=True)
    # Rounded, since the last digits of a sum depend on the thread count.
    means = member_rows.group_by(*group_columns, "position", "label").agg(
        pl.len().cast(pl.Int64).alias("listeners"),
        proportion.mean().round_sig_figs(10).alias("proportion"),
        pl.col("fit").mean().round_sig_figs(10),
        (proportion.std() / pl.len().sqrt()).round_sig_figs(10).alias("\0se"),
    )
    table = means.collect(engine="streaming").sort(*group_columns, "position", "label")
    low, high = compute_t_interval(
        table["proportion"].to_numpy(), table["\0se"].to_numpy(), table["listeners"].to_numpy() - 1
    )
    cells: dict[tuple[object, ...], list[tuple[BoundaryPopulation, int]]] = {}
    for fit in boundary_fits:
        for values, population, cell in fit.enumerate_cells():
            cells.setdefault(tuple(values[name] for name in group_columns), []).append((population, cell))
    fitted = table["fit"].to_numpy().copy()
    for group in partition_groups(table.with_row_index("\0row"), group_columns):
        (order,), _ = get_label_orders(group.members[:1], settings)
        if len(boundaries := cells.get(tuple(group.values), [])) == len(order) - 1:
            position = group.members["position"].to_numpy()
            rates = np.column_stack([population.predict_upper_rate(cell, position) for population, cell in boundaries])
            label_index = [order.index(label) for label in group.members["label"]]
            fitted[group.members["\0row"].to_numpy()] = compute_label_probabilities(rates)[
                np.arange(len(position)), label_index
            ]
    columns = {"proportion_low": low.clip(0, 1), "proportion_high": high.clip(0, 1), "fit": fitted}
    return table.with_columns(pl.DataFrame(columns, nan_to_null=True)).select(*group_columns, *MEAN_CURVE_COLUMNS)


def _build_test_tables(
    boundary_fits: Sequence[_BoundaryFit], settings: Settings, constant_covariates: Sequence[str]
) -> dict[str, pl.DataFrame]:
    """Return `comparisons`, `effects` and `compared_values`."""
    listener_settings = replace(settings, covariate=constant_covariates)
    groups = [fit.group._replace(members=fit.group.members.filter("\0included")) for fit in boundary_fits]
    groups = [group for group in groups if group.members.height]
    comparisons, effects = [], []
    for group, population, listener_count in boundary_fits:
        measures, terms = (population.measures.values(), population.terms) if population else ((), [])
        left_out = {"listeners_left_out": group.members["listener"].n_unique() - listener_count}
        comparison_rows = [row | left_out for measure in measures for row in iter_comparison_rows(measure, terms)]
        effect_rows = [
            row | {"listeners": listener_count} for measure in measures for row in iter_effect_rows(measure, terms)
        ]
        comparisons.append(group.prepend_keys(pl.DataFrame(comparison_rows, COMPARISON_SCHEMA)).fill_nan(None))
        effects.append(group.prepend_keys(pl.DataFrame(effect_rows, EFFECT_SCHEMA)).fill_nan(None))
    tables = {"comparisons": comparisons, "effects": effects}
    for name, table in build_comparison_tables(groups, [PROPORTION], listener_settings).items():
        tables.get(name, []).append(table)
    strata = get_stratifying_columns(settings)
    sorted_tables = {
        name: pl.concat(parts).sort(*strata, "boundary", maintain_order=True) for name, parts in tables.items()
    }
    return {
        **adjust_p_values(sorted_tables, settings.measure or PRIMARY_MEASURES, strata),
        "compared_values": build_compared_values(groups, _LISTENER_MEASURES, listener_settings),
    }
