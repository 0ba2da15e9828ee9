"""Studies of two groups or conditions: the tests of --compare on simulated cohorts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.formatting import format_count, format_truncated_list, join_with_and
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.power.cohorts import GROUP_COLUMN
from cpbatch.power.planning import DesignPoint, PowerPlan, PowerPlanner
from cpbatch.power.table import SIMULATION_COLUMN, PowerTableSpec
from cpbatch.stats.comparisons import Measure, compare_measures
from cpbatch.stats.effects import Row
from cpbatch.stats.multiplicity import adjust_p_values

DEFAULT_COMPARISON_SIMULATIONS = 200
_TEST_VALUES = ("p_value", "difference", "difference_low", "difference_high")
_TEST_SCHEMA = {
    **dict.fromkeys(["listeners", SIMULATION_COLUMN, "subset"], pl.Int64),
    **dict.fromkeys(["measure", "term"], pl.String),
    **dict.fromkeys(_TEST_VALUES, pl.Float64),
}


def select_measures(requested_names: Sequence[str], measures: Sequence[str]) -> list[str]:
    """Return the `measures` in `requested_names`, or all if it is empty. Raise `InputError` for an unknown name."""
    if invalid_names := [name for name in requested_names if name not in measures]:
        raise InputError(
            t"{Option('measures')} is {invalid_names[0]!r}; give one of {format_truncated_list(measures)}."
        )
    return [name for name in measures if name in requested_names or not requested_names]


def build_comparison_spec(planner: PowerPlanner[Any], plan: PowerPlan[Any]) -> PowerTableSpec:
    """Return the table specification for a study of two groups or conditions."""
    sentences = [
        "Listeners are those in each group."
        if plan.cohort.within_correlation is None
        else "Trials are those in each condition.",
        _describe_detection(planner, plan),
    ]
    log_measures = [name for name in plan.measures if name in planner.log_measures]
    log_note = f", and of logarithms for {join_with_and(log_measures)}" if log_measures else ""
    sentences.append(f"The difference (second less first{log_note}) and the length of its 95% interval are medians.")
    return PowerTableSpec(
        figures=["detected", "difference", "difference_interval"],
        shares=["detected"],
        meaning=" ".join(sentences),
        error="difference_interval",
        error_label="Length of the difference's interval",
        by_size=True,
    )


def _describe_detection(planner: PowerPlanner[Any], plan: PowerPlan[Any]) -> str:
    """Return the sentences that define `detected`."""
    primary_measures, subsets = plan.primary_measures, planner.describe_subsets(plan)
    text = (
        f"Of {format_count(plan.simulation_count, 'simulated cohort')} a design: detected is the share of tests in "
        f"which --compare would give p ≤ {plan.settings.alpha:g}"
    )
    if len(primary_measures) > 1 or subsets:
        text += f", after Holm's correction over {join_with_and(primary_measures)}"
        text += f" at {subsets}" if subsets else ""
    if other_measures := [name for name in plan.measures if name not in primary_measures]:
        text += (
            f". The finding does not test {join_with_and(other_measures)}, for which detected uses the uncorrected p; "
            "--measure makes a measure primary"
        )
    return f"{text}."


def compare_simulated_listeners(
    plan: PowerPlan[Any],
    design: DesignPoint,
    group_size: int,
    simulation_index: int,
    listeners: pl.DataFrame,
    measures: Iterable[Measure],
) -> list[Row]:
    """Return the rows of `comparisons` for those `measures` of `listeners` that are in `plan.measures`."""
    selected_measures = [measure for measure in measures if measure.name in plan.measures]
    rng = plan.create_rng(design, group_size, simulation_index).spawn(1)[0]
    return compare_measures(listeners, selected_measures, [GROUP_COLUMN], plan.settings.replicates, rng).to_dicts()


def simulate_comparisons(
    planner: PowerPlanner[Any],
    plan: PowerPlan[Any],
    design: DesignPoint,
    simulation_indices: Sequence[int],
    thread_pool: ThreadPool,
) -> pl.DataFrame:
    """Return a row per group size, simulation, subset and measure. A test without a p value detects nothing."""
    rows = []
    for group_size in plan.group_sizes:
        subsets = planner.simulate_tests(plan, design, group_size, simulation_indices, thread_pool)
        for subset_index, (simulation_index, comparison_rows) in enumerate(subsets):
            by_measure: Mapping[object, Row] = {row["measure"]: row for row in comparison_rows}
            keys = group_size, simulation_index, subset_index
            rows += [
                (*keys, name, GROUP_COLUMN, *map(by_measure.get(name, {}).get, _TEST_VALUES)) for name in plan.measures
            ]
    tests = pl.DataFrame(rows, _TEST_SCHEMA, orient="row").fill_nan(None)
    # With two levels, the term's test is that of its only contrast.
    tables = adjust_p_values(
        {"comparisons": tests, "effects": tests}, plan.primary_measures, ["listeners", SIMULATION_COLUMN]
    )
    return tables["effects"].select(
        "listeners",
        "measure",
        SIMULATION_COLUMN,
        detected=(pl.coalesce("p_adjusted", "p_value") <= plan.settings.alpha).fill_null(False).cast(pl.Float64),
        difference=pl.when(pl.col("p_value").is_not_null()).then("difference"),
        difference_interval=pl.col("difference_high") - pl.col("difference_low"),
    )
