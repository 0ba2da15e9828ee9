"""The chunk and cohort steps of the adaptation analysis."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from cpbatch.execution.exclusion import mark_exclusions
from cpbatch.experiments.adaptation.fitting.fits import fit_models
from cpbatch.experiments.adaptation.inference.contrasts import (
    BOTH_CONDITIONS,
    add_talker_condition,
    compare_listeners,
    compute_detection_measures,
    compute_longer_proportions,
    count_rank_choices,
    run_detection_tests,
    run_generalisation_tests,
    run_rank_order_tests,
)
from cpbatch.experiments.adaptation.inference.median_listener import (
    MAX_FIT_LISTENERS,
    MIN_FIT_LISTENERS,
    fit_median_listener,
)
from cpbatch.experiments.adaptation.inference.regression import fit_regressions
from cpbatch.experiments.adaptation.input.trials import (
    FIRST_COUNT,
    MEAN_VOTS,
    SECOND_COUNT,
    TOKEN_COUNTS,
    accumulate_exposure,
    aggregate_responses,
    extract_matrix,
    select_test_trials,
)
from cpbatch.experiments.adaptation.population import resolve_population, resolve_stop_order
from cpbatch.experiments.adaptation.tables import (
    COHORT_ESTIMATES,
    DETECTION_COUNTS,
    DETECTION_MEASURES,
    LEFT_OUT_SCHEMA,
    RANDOM_EFFECTS_SCHEMA,
    REGRESSION_SCHEMA,
    ROLES,
    TABLE_COLUMNS,
)
from cpbatch.formatting import format_count
from cpbatch.models.gaussian_beliefs import GaussianPrior, compute_belief_marginals
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.reporting.exclusions import select_included_rows
from cpbatch.settings import Settings
from cpbatch.stats.groups import partition_groups

_RESPONSES_PER_SCAN = 200_000
_REGRESSION_INPUT_COLUMNS = ("condition", "trial", "block", "word", "vot1", "vot2", FIRST_COUNT)


def prepare_settings(settings: Settings) -> Settings:
    """Return `settings` with `population` and `order` loaded and validated."""
    population = resolve_population(settings)
    return replace(settings, population=population, order=resolve_stop_order(settings, population))


def compute_chunk_size(settings: Settings) -> int:
    """Return the number of listeners per chunk: about one second of computation in the poster's design."""
    return max(1, (200 if settings.fit_only else 100) * 16 // (16 + (settings.restarts or 0)))


def analyse_chunk(clean_table: pl.DataFrame, settings: Settings, thread_pool: ThreadPool) -> dict[str, pl.DataFrame]:
    """Return the per-listener result tables of one chunk, and the intermediate tables for `finish_cohort`."""
    listener_keys, group_keys = ["listener", *settings.by], [*settings.by, "test_stop"]
    trials = accumulate_exposure(clean_table, settings)
    test_trials = add_talker_condition(select_test_trials(trials), settings)
    measures = compute_detection_measures(test_trials, [*listener_keys, "test_stop"])
    blocks = trials.drop_nulls("trial").group_by(*listener_keys, "block", maintain_order=True)
    listeners = _build_listener_table(clean_table, test_trials, measures, settings)
    included_trials = test_trials.join(
        select_included_rows(listeners, settings), on=listener_keys, how="semi", nulls_equal=True, maintain_order="left"
    )
    return {
        "input": clean_table,
        "listeners": listeners,
        "fits": fit_models(test_trials.lazy(), measures.select(*listener_keys, "test_stop"), settings, thread_pool),
        "tallies": aggregate_responses(included_trials.lazy(), group_keys).collect(),
        "blocks": blocks.agg(TOKEN_COUNTS.last(), MEAN_VOTS.last()),
        "orders": count_rank_choices(included_trials, settings),
        "shares": compute_longer_proportions(included_trials, settings),
        "answers": included_trials.select(
            *listener_keys, "test_stop", *_REGRESSION_INPUT_COLUMNS, SECOND_COUNT, TOKEN_COUNTS, MEAN_VOTS
        ),
    }


def _build_listener_table(
    clean_table: pl.DataFrame, test_trials: pl.DataFrame, measures: pl.DataFrame, settings: Settings
) -> pl.DataFrame:
    """Build the `listeners` table: a row per listener and test stop, with `status` and detection measures."""
    listener_keys = ["listener", *settings.by]
    extra_columns = [name for name in clean_table.columns if name not in (*listener_keys, *ROLES)]
    listener_rows = clean_table.select(*listener_keys, "condition", *extra_columns).unique(
        listener_keys, keep="first", maintain_order=True
    )
    pre_exposure_counts = test_trials.group_by(*listener_keys, "test_stop").agg(
        before_exposure=(pl.col("block") == 0).cast(pl.Int64).sum()
    )
    measures = measures.join(
        pre_exposure_counts, on=[*listener_keys, "test_stop"], nulls_equal=True, maintain_order="left"
    )
    table = listener_rows.join(measures, on=listener_keys, how="left", nulls_equal=True, maintain_order="left_right")
    table = table.with_columns(pl.col(*DETECTION_COUNTS, "before_exposure").fill_null(0))
    first_response_count, trial_count = pl.col("first_responses"), pl.col("trials")
    status_conditions = {
        "no answered test trials": trial_count == 0,
        "always 1": first_response_count == trial_count,
        "always 2": first_response_count == 0,
    }
    status = pl.coalesce(
        *(pl.when(condition).then(pl.lit(reason)) for reason, condition in status_conditions.items()), pl.lit("ok")
    )
    table = mark_exclusions(table.with_columns(status=status), settings)
    return table.select(
        *listener_keys,
        "condition",
        "test_stop",
        "trials",
        "status",
        *DETECTION_MEASURES,
        *DETECTION_COUNTS[1:],
        "before_exposure",
        "excluded",
        *extra_columns,
    )


def finish_cohort(
    chunk_tables: Mapping[str, pl.LazyFrame], settings: Settings, thread_pool: ThreadPool
) -> dict[str, pl.LazyFrame]:
    """Build the result tables from `chunk_tables`.

    Pooled fits use aggregated counts. Steps that need individual responses load the groups in batches.
    """
    group_keys = [*settings.by, "test_stop"]
    listeners = select_included_rows(chunk_tables["listeners"].collect(), settings).filter(pl.col("trials") > 0)
    stop_order = pl.col("test_stop").cast(pl.Enum(resolve_population(settings).stops))
    sort_keys = [*settings.by, stop_order, pl.col("condition").eq_missing(BOTH_CONDITIONS), "condition"]
    groups = listeners.select(group_keys).unique().sort(*settings.by, stop_order)
    models = fit_models(chunk_tables["tallies"], groups, settings, thread_pool)
    row_limit = 0 if settings.fit_only else None
    rank_order = run_rank_order_tests(chunk_tables["orders"].slice(0, row_limit), settings).sort(sort_keys)
    group_sizes = listeners.group_by(group_keys).agg(pl.col("trials").sum())
    group_sizes = groups.slice(0, row_limit).join(group_sizes, on=group_keys, nulls_equal=True, maintain_order="left")
    responses_with_condition = (
        chunk_tables["answers"].select("listener", *group_keys, *_REGRESSION_INPUT_COLUMNS).drop_nulls("condition")
    )
    regressions = fit_regressions(
        _iter_group_responses(responses_with_condition, group_sizes), int(group_sizes["trials"].sum()), thread_pool.jobs
    )
    group_regressions = list(zip(partition_groups(group_sizes, group_keys), regressions, strict=True))
    for cohort, results in group_regressions:
        results.left_out += _iter_skipped_analyses(
            cohort.filter_rows(listeners), cohort.filter_rows(rank_order), settings
        )

    def build_keyed_table(attribute: str, schema: pl.Schema) -> pl.DataFrame:
        rows = [(*cohort.values, *row) for cohort, results in group_regressions for row in getattr(results, attribute)]
        return pl.DataFrame(rows, {**groups.schema, **schema}, orient="row")

    tables = {
        "cohort": _build_cohort_table(chunk_tables, listeners.slice(0, row_limit), models, settings),
        "models": models,
        "beliefs": _build_belief_table(chunk_tables["blocks"], listeners, models, settings),
        "regression": build_keyed_table("fixed_effects", REGRESSION_SCHEMA),
        "random_effects": build_keyed_table("random_effects", RANDOM_EFFECTS_SCHEMA),
        "detection": run_detection_tests(listeners.slice(0, row_limit), group_keys).sort(
            sort_keys, maintain_order=True
        ),
        "rank_order": rank_order,
        "left_out": build_keyed_table("left_out", LEFT_OUT_SCHEMA),
        **compare_listeners(listeners, settings),
    }
    return {name: chunk_tables[name] for name in TABLE_COLUMNS if name in chunk_tables} | {
        name: table.lazy() for name, table in tables.items()
    }


def _build_cohort_table(
    chunk_tables: Mapping[str, pl.LazyFrame], listeners: pl.DataFrame, models: pl.DataFrame, settings: Settings
) -> pl.DataFrame:
    """Build the `cohort` table: median-listener estimates and the generalisation test per group and test stop."""
    group_keys = [*settings.by, "test_stop"]
    sampled_listeners = listeners.filter(pl.int_range(pl.len()).shuffle(seed=0).over(group_keys) < MAX_FIT_LISTENERS)
    group_sizes = sampled_listeners.group_by(group_keys).agg(pl.col("trials").sum(), listeners=pl.len().cast(pl.Int64))
    pooled_fits = models.filter(model="covariance").drop("trials")
    pooled_fits = pooled_fits.join(group_sizes, on=group_keys, nulls_equal=True, maintain_order="left")
    sampled_keys = sampled_listeners.select("listener", *group_keys)
    responses = chunk_tables["answers"].join(sampled_keys.lazy(), on=sampled_keys.columns, how="semi", nulls_equal=True)
    fits = [
        fit_median_listener(test_trials, fit, settings) if fit["listeners"] >= MIN_FIT_LISTENERS else {}
        for fit, test_trials in zip(
            pooled_fits.to_dicts(),
            _iter_group_responses(responses, pooled_fits.select(*group_keys, "trials")),
            strict=True,
        )
    ]
    estimates = (pl.Series(name, [fit.get(name) for fit in fits], pl.Float64) for name in COHORT_ESTIMATES)
    table = pooled_fits.select(*group_keys, "listeners").with_columns(estimates)
    generalisation_tests = run_generalisation_tests(chunk_tables["shares"].collect(), group_keys)
    return table.join(generalisation_tests, on=group_keys, how="left", nulls_equal=True, maintain_order="left")


def _iter_group_responses(responses: pl.LazyFrame, group_sizes: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield the `responses` for each row of `group_sizes` (key columns and `trials`).

    `responses` is scanned once per batch of groups with about `_RESPONSES_PER_SCAN` trials in total.
    """
    batches = group_sizes.with_columns(pl.col("trials").cum_sum() // _RESPONSES_PER_SCAN)
    for batch in batches.partition_by("trials", include_key=False):
        batch_responses = responses.join(
            batch.lazy(), on=batch.columns, how="semi", nulls_equal=True, maintain_order="left"
        )
        rows = batch_responses.collect(engine="streaming")
        yield from (group.filter_rows(rows) for group in partition_groups(batch, batch.columns))


def _iter_skipped_analyses(
    listeners: pl.DataFrame, rank_order: pl.DataFrame, settings: Settings
) -> Iterator[tuple[str, str]]:
    """Yield (analysis, reason) for each signal-detection or rank-order analysis skipped in one group."""
    missing_condition_count = listeners["condition"].null_count()
    if 0 < missing_condition_count < listeners.height:
        yield (
            f"{format_count(missing_condition_count, 'listener')}, from the regressions, d', criterion and log beta",
            "no condition is given",
        )
    if missing_d_prime_count := listeners.drop_nulls("condition")["d_prime"].null_count():
        reason = "they need pairs with the longer token first, and with it second"
        yield f"d', criterion and log beta of {format_count(missing_d_prime_count, 'listener')}", reason
    if not settings.order:
        yield "the rank model and the rank-order test", "the population lacks p or k; give the stops' --order"
    elif rank_order.is_empty():
        yield (
            "the rank-order test",
            f"the order {' < '.join(settings.order)} ranks this stop against none that was heard",
        )
    elif not rank_order["p_choice"].count():
        reason = "it needs listeners who differ, of two talkers after whom the order favours different tokens"
        yield "the rank-order test", reason


def _build_belief_table(
    blocks: pl.LazyFrame, listeners: pl.DataFrame, models: pl.DataFrame, settings: Settings
) -> pl.DataFrame:
    """Build the `beliefs` table: the posterior after each exposure block.

    The noise is that of the pooled covariance fit for the listener's test stop.
    """
    listener_keys, group_keys, population = (
        ["listener", *settings.by],
        [*settings.by, "test_stop"],
        resolve_population(settings),
    )
    pooled_noise = models.filter(model="covariance").select(*group_keys, "noise")
    rows = listeners.select(*listener_keys, "test_stop").join(
        pooled_noise, on=group_keys, nulls_equal=True, maintain_order="left"
    )
    rows = rows.join(blocks.collect(), on=listener_keys, nulls_equal=True, maintain_order="left_right")
    exposure = extract_matrix(rows, TOKEN_COUNTS), extract_matrix(rows, MEAN_VOTS)
    mean, variance = compute_belief_marginals(
        GaussianPrior.from_population(population), *exposure, rows["noise"].to_numpy()
    )
    row_indices, stop_indices = np.indices(mean.shape).reshape(2, -1)
    return rows.select(*listener_keys, "test_stop", "block")[row_indices].with_columns(
        stop=pl.Series(population.stops).gather(stop_indices), mean=mean.ravel(), sd=np.sqrt(variance).ravel()
    )
