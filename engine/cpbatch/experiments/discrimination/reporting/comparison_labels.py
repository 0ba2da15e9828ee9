"""Labels and report text for --compare, --covariate, --boundary and --task."""

from collections.abc import Iterator

import polars as pl

from cpbatch.experiments.discrimination.inference.result_tables import BELOW_CHANCE
from cpbatch.experiments.discrimination.tables import DiscriminationResultTables
from cpbatch.formatting import format_count, format_p_clause, format_p_value, format_truncated_list, join_with_and
from cpbatch.reporting.comparison_methods import describe_comparison_methods
from cpbatch.reporting.comparison_tables import build_comparison_details
from cpbatch.reporting.comparison_terms import MeasureLabel
from cpbatch.reporting.comparisons import build_comparison_findings
from cpbatch.reporting.components import MAX_PROSE_GROUPS, MAX_REPORT_GROUPS, TextBlock, format_with_interval
from cpbatch.reporting.selection import find_varying_keys, list_listener_ids
from cpbatch.reporting.units import get_continuum_units
from cpbatch.settings import Settings
from cpbatch.stats.groups import partition_groups

_TASK_LABELS = {"ax": "same/different (AX)", "abx": "ABX", "oddity": "oddity", "4iax": "4IAX"}


def build_measure_labels(result: DiscriminationResultTables) -> dict[str, MeasureLabel]:
    """Return the label of each compared measure, with the primary measure first."""
    _, unit, _, decimals = get_continuum_units(result)
    labels = {"advantage": MeasureLabel("the between-category advantage")} if result.advantage.height else {}
    labels |= {
        "location": MeasureLabel("peak location", unit, decimals),
        "height": MeasureLabel("peak height"),
        "width": MeasureLabel("peak width", unit, decimals),
        "baseline": MeasureLabel("the baseline"),
        "evidence of a peak": MeasureLabel("the share with a significant peak"),
    }
    measures = result.comparisons["measure"].unique(maintain_order=True) if result.comparisons.height else ()
    return labels | {name: MeasureLabel(f"peak {name}", unit, decimals) for name in measures if name not in labels}


def build_hypothesis_findings(result: DiscriminationResultTables) -> list[TextBlock]:
    """Return the findings for --compare, --covariate and --boundary."""
    settings = result.record.settings
    comparison_blocks = build_comparison_findings(
        result.comparisons, build_measure_labels(result), settings, result.effects
    )
    if settings.boundary is None:
        return comparison_blocks
    boundary = f"{settings.boundary:g} {get_continuum_units(result).unit}".strip()
    question = f"Are pairs across {boundary} told apart better than the others?"
    if result.advantage.height > MAX_PROSE_GROUPS and result.advantage["listeners"].sum():
        return [*comparison_blocks, _build_advantage_table(question, result.advantage)]
    return [*comparison_blocks, TextBlock(" ".join([question, *_describe_advantages(result.advantage, settings)]))]


def _build_advantage_table(question: str, table: pl.DataFrame) -> TextBlock:
    rows = [["", "listeners", "advantage (95% CI)", "p", "significant singly"]]
    for group in partition_groups(table, find_varying_keys(table, "listeners"))[:MAX_REPORT_GROUPS]:
        row = group.members.row(0, named=True)
        statistics = format_with_interval(row, "advantage", 2), format_p_value(row["p_value"])
        rows.append([group.title, f"{row['listeners']:,}", *statistics, f"{row['listeners_significant']:,}"])
    return TextBlock(question, rows, notes=["p is small only if those pairs are better than the pairs on both sides."])


def _describe_advantages(table: pl.DataFrame, settings: Settings) -> Iterator[str]:
    if table.is_empty() or not table["listeners"].sum():
        yield (
            "That can't be tested: no listener with usable answers has a pair across it and other pairs on both "
            "sides. --boundary is in the units of the positions, which after --hz-to are no longer Hz."
        )
        return
    keys = find_varying_keys(table, "listeners")
    for group in partition_groups(table, keys)[:MAX_REPORT_GROUPS]:
        row = group.members.row(0, named=True)
        prefix = f"For {group.title}, the" if keys else "The"
        if not row["listeners"]:
            yield f"{prefix} pairs don't lie across it and on both sides."
            continue
        individual_text = (
            f"{row['listeners_significant']:,} of {format_count(row['listeners'], 'listener')} showed it on their own."
        )
        effect_text = f"{prefix} between-category advantage was {row['advantage']:z.2f}"
        if row["p_value"] is None:
            yield f"{effect_text}, among too few listeners for a test of the group; {individual_text}"
            continue
        significance_text = "were better" if row["p_value"] <= settings.alpha else "were not significantly better"
        yield (
            f"{effect_text} (95% CI {row['advantage_low']:z.2f} to {row['advantage_high']:z.2f}), and those pairs "
            f"{significance_text} than the pairs on both sides ({format_p_clause(row['p_value'])}); {individual_text}"
        )


def build_hypothesis_details(result: DiscriminationResultTables) -> list[TextBlock]:
    tables = build_comparison_details(
        result.comparisons, build_measure_labels(result), result.record.settings, result.effects
    )
    return [*tables, _describe_compared_curves(result)] if result.compared_fits.height else tables


def _describe_compared_curves(result: DiscriminationResultTables) -> TextBlock:
    fits, units = result.compared_fits.filter("selected"), get_continuum_units(result)
    keys = [key for key in fits.columns[: fits.columns.index("peaks")] if key != "distance" or fits[key].n_unique() > 1]
    items = []
    for group in partition_groups(fits, keys)[:MAX_REPORT_GROUPS]:
        peaks = (
            group.filter_rows(result.compared_peaks)
            .filter("selected")
            .select("location", "location_low", "location_high")
        )
        locations_text = join_with_and([units.format_position(*interval) for interval in peaks.iter_rows()])
        items.append(
            f"{group.title}: {f'a boundary at {locations_text}' if locations_text else 'no evidence of a boundary'}."
        )
    return TextBlock("The pooled curve of each compared group that has enough listeners:", items=items)


def describe_task(listeners: pl.DataFrame, settings: Settings) -> Iterator[str]:
    """Yield sentences on the task, which may have been detected from the input, and on listeners below chance."""
    if settings.task:
        yield f"The task is taken to be {_TASK_LABELS[settings.task]}."
    if listener_ids := list_listener_ids(listeners.filter(status=BELOW_CHANCE)):
        yield (
            f"{format_count(len(listener_ids), 'listener')} scored reliably below chance: "
            f"{format_truncated_list(listener_ids, 5, quoted=False)}. Their keys may be swapped, or --task may be "
            "wrong. They are left out of pooled curves, classes and comparisons."
        )


def describe_hypothesis_methods(result: DiscriminationResultTables) -> Iterator[str]:
    settings = result.record.settings
    if settings.task:
        yield (
            f"The task was {_TASK_LABELS[settings.task]}, for which d′ assumed the differencing rule (Macmillan & "
            "Creelman 2005)."
        )
    if (result.listeners["status"] == BELOW_CHANCE).any():
        yield "Listeners who scored below chance (binomial test, p ≤ .005) were left out of the analyses of groups."
    if settings.boundary is not None:
        yield (
            f"The between-category advantage was the rate on pairs across {settings.boundary:g} less that on the other "
            "pairs, whose two sides were weighted so that a straight slope gives 0. It counted as significant only if "
            "those pairs exceeded both sides in one-sided tests: Fisher's with the mid-p (Lancaster 1961) for a "
            "listener, and t tests over listeners for a group."
        )
    if result.compared_values.height:
        yield (
            "A listener's peak location, height, width (as its logarithm) and baseline were those of their one-peak "
            "model, whether or not its peak was significant."
        )
    yield from describe_comparison_methods(result.comparisons, settings, result.effects)
