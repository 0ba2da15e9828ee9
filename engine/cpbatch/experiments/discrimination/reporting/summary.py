"""The summary that `cpbatch run` prints, including the group details for --verbose and the report."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from cpbatch.experiments.discrimination.cohort.classes import MIN_LISTENERS
from cpbatch.experiments.discrimination.fitting.series import get_series_keys
from cpbatch.experiments.discrimination.inference.result_tables import BELOW_CHANCE
from cpbatch.experiments.discrimination.input.clean_table import describe_reversed_keys
from cpbatch.experiments.discrimination.reporting.comparison_labels import (
    build_hypothesis_details,
    build_hypothesis_findings,
    describe_task,
)
from cpbatch.experiments.discrimination.reporting.findings import (
    build_findings,
    build_undecided_details,
    generate_warnings,
)
from cpbatch.experiments.discrimination.reporting.listener_figures import has_location
from cpbatch.experiments.discrimination.reporting.overview import (
    GroupOverview,
    build_compared_overviews,
    build_group_overviews,
)
from cpbatch.experiments.discrimination.tables import (
    DiscriminationResultTables,
    get_deciding_p_value,
    select_boundaries,
)
from cpbatch.formatting import format_cohort_size, format_count, format_p_value, format_truncated_list, join_with_and
from cpbatch.reporting.components import Row, Summary, TextBlock, chain_group_blocks
from cpbatch.reporting.exclusions import build_exclusion_findings, is_cohort_excluded, select_included_rows
from cpbatch.reporting.selection import list_listener_ids
from cpbatch.reporting.units import ContinuumUnits
from cpbatch.settings import Settings
from cpbatch.storage.run_metadata import RunMetadata

EXAMPLE_LISTENER_COUNT = 3
_HISTOGRAM_BINS, _MAX_BAR_LENGTH = 10, 40


def format_peak_evidence(peak_count: int) -> str:
    return f"evidence of {format_count(peak_count, 'peak')}" if peak_count else "no evidence of a peak"


def format_undecided_rises(locations: Sequence[float], decimals: int) -> str:
    """Return the sentence on `undecided` peaks. `locations` is empty for results of version 0.2.0, which lack it."""
    if not locations:
        return "Undecided: a significant rise, without a clear fall on both sides."
    locations_text = join_with_and([f"{location:.{decimals}f}" for location in locations])
    return f"Undecided: a significant rise at {locations_text}, without a clear fall on both sides."


def _describe_group_tables(group: GroupOverview) -> Iterator[TextBlock]:
    """Yield text blocks on the classes, pooled curve and order effect of `group`."""
    if group.has_rows("classes"):
        yield from _describe_classes(group.get_table("classes"), group.get_table("boundaries"), group.units.decimals)
    else:
        yield TextBlock(
            f"Too few listeners to estimate shares of classes: that takes {MIN_LISTENERS} who can be tested."
        )
    if group.has_rows("pooled_fits"):
        yield _describe_pooled_fit(group)
    for row in group.get_table("order").iter_rows(named=True):
        yield TextBlock(
            "Order of presentation: with the lower stimulus first, the rate of different changes by "
            f"{row['difference']:+.3f} (95% interval {row['difference_low']:+.3f} to {row['difference_high']:+.3f}, "
            f"p = {format_p_value(row['p_value'])})."
        )


def _describe_classes(class_table: pl.DataFrame, boundaries: pl.DataFrame, decimals: int) -> Iterator[TextBlock]:
    if boundaries.is_empty():
        yield TextBlock(
            "The cohort model finds no evidence of a boundary, and so puts every listener in the class without a "
            "peak. Peaks too weak for these data to show can't be ruled out."
        )
        return
    rows = [["", "share", "95% interval"]] + [
        [format_count(peak_count, "peak"), f"{proportion:.0%}", f"{low:.0%} to {high:.0%}"]
        for peak_count, proportion, low, high in class_table.select(
            "peaks", "share", "share_low", "share_high"
        ).iter_rows()
    ]
    yield TextBlock("What share of listeners has each number of peaks? (cohort model: weak peaks count too)", rows)
    boundary_rows = [["", "share", "boundary", "mean location", "SD of location", "mean width", "SD of width"]]
    for _, members in boundaries.filter(pl.col("share") >= 0.005).group_by("boundary_set", maintain_order=True):
        for n, row in enumerate(members.iter_rows(named=True)):
            boundary_numbers = row["boundary_set"].split("+")
            name = (
                f"boundaries {join_with_and(boundary_numbers)}"
                if len(boundary_numbers) > 1
                else f"only boundary {boundary_numbers[0]}"
            )
            values = (f"{row[name]:.{decimals}f}" for name in ("location", "location_sd", "width", "width_sd"))
            boundary_rows.append([*(["", ""] if n else [name, f"{row['share']:.0%}"]), str(row["boundary"]), *values])
    yield TextBlock(
        "Which of the cohort's boundaries do listeners have? (cohort model; SDs are between listeners)", boundary_rows
    )


def _describe_pooled_fit(group: GroupOverview) -> TextBlock:
    fit, decimals = group.get_table("pooled_fits").filter("selected").row(0, named=True), group.units.decimals
    evidence_text = format_peak_evidence(fit["peaks"])
    if fit["peaks"]:
        evidence_text += f" (p = {format_p_value(get_deciding_p_value(fit))})"
    items = []
    for peak in group.get_pooled_peaks("selected"):
        location, low, high = (f"{peak[name]:.{decimals}f}" for name in ("location", "location_low", "location_high"))
        hz_suffix = f", or {peak['location_hz']:.1f} Hz" if "location_hz" in peak else ""
        items.append(f"at {location} (95% interval {low} to {high}){hz_suffix}")
    if fit["shape"] and group.has_rows("pooled_peaks"):
        items.append(
            format_undecided_rises([peak["location"] for peak in group.get_pooled_peaks("undecided")], decimals)
        )
    return TextBlock(
        f"The pooled curve of {format_count(fit['listeners'], 'listener')} shows {evidence_text}.", items=items
    )


def build_summary(result: DiscriminationResultTables) -> Summary:
    metadata, listeners, fits = result.record, result.listeners, result.fits
    settings, (headline, *input_notes) = metadata.settings, _describe_dataset(metadata, listeners)
    if is_cohort_excluded(result):
        return Summary(headline, input_notes, build_exclusion_findings(result))
    groups = build_group_overviews(result, result.curves.lazy())
    detail_blocks = [
        *build_hypothesis_details(result),
        *chain_group_blocks([(group.title, _describe_group(group)) for group in groups]),
        *build_undecided_details(groups),
    ]
    if fits["p_value"].count():
        criterion_text = "It decides the count."
        if not result.record.is_older_than("0.3.0"):
            criterion_text = "The count is decided by p (shape), which asks for a fall on both sides of every peak."
        text = (
            "* As many peaks as were counted. p is simulated (up to "
            f"{format_count(settings.replicates, 'replicate')}). {criterion_text} The paper's chi-square p is shown "
            "for comparison: it finds too many peaks. A count of peaks is a minimum: a listener may have boundaries "
            "that these data can't show."
        )
        detail_blocks.append(TextBlock(text, show_in_html=False))
    finding_blocks = [
        *build_hypothesis_findings(result),
        *build_findings(groups, build_compared_overviews(result, result.curves.lazy())),
        *build_exclusion_findings(result),
    ]
    if fits["p_value"].count() and result.record.is_older_than("0.3.0"):
        version_warning = (
            f"These results are from cpbatch {metadata.cpbatch_version}, which could count a trend, an easy end or an "
            "item effect as a boundary. Run the analysis again."
        )
        finding_blocks.insert(0, TextBlock(version_warning))
    return Summary(headline, input_notes, finding_blocks, [*generate_warnings(result, groups)], detail_blocks)


def _count_catch_trials(listeners: pl.DataFrame, settings: Settings) -> tuple[int, int]:
    """Return the numbers of catch trials and false alarms, which a listener's rows repeat for each distance."""
    unique_listeners = listeners.unique(["listener", *settings.by])
    return int(unique_listeners["catch_trials"].sum()), int(unique_listeners["false_alarms"].sum())


def _describe_dataset(metadata: RunMetadata, listeners: pl.DataFrame) -> list[str]:
    """Return the headline, followed by notes on the input, the task and untestable listeners."""
    catch_trial_count, _ = _count_catch_trials(listeners, metadata.settings)
    trial_text = format_count(int(listeners["trials"].sum()) + catch_trial_count, "trial")
    lines = [f"Discrimination peaks: {format_cohort_size(listeners)}, {trial_text}.", *metadata.format_exclusions()]
    listeners = select_included_rows(listeners, metadata.settings)
    catch_trial_count, false_alarm_count = _count_catch_trials(listeners, metadata.settings)
    if catch_trial_count:
        lines.append(
            f"Identical pairs, not fitted: {format_count(catch_trial_count, 'catch trial')}, "
            f"{false_alarm_count / catch_trial_count:.1%} false alarms."
        )
        lines += describe_reversed_keys(listeners, metadata.settings)
    if "distance" in listeners.columns and listeners["distance"].drop_nulls().n_unique() > 1:
        lines.append("Pairs at different distances are analysed apart.")
    lines += describe_task(listeners, metadata.settings)
    for (status,), rows in listeners.filter(~pl.col("status").is_in(["ok", BELOW_CHANCE])).group_by(
        "status", maintain_order=True
    ):
        listener_ids = list_listener_ids(rows)
        id_list = format_truncated_list(listener_ids, 5, quoted=False)
        qualifier = " in some groups" if listeners.height > listeners["listener"].n_unique() else ""
        lines.append(
            f"No peaks can be tested for {format_count(len(listener_ids), 'listener')}{qualifier} ({status}): "
            f"{id_list}."
        )
    return lines


def _describe_group(group: GroupOverview) -> Iterator[TextBlock]:
    result, members, decimals = group.result, group.members, group.units.decimals
    settings, peaks = result.record.settings, group.filter_member_rows(result.peaks)
    tested_listeners = members.filter(pl.col("peaks").is_not_null())
    if tested_listeners.height:
        yield _build_evidence_table(tested_listeners, group.listener_counts, settings)
        selected_peaks = select_boundaries(peaks, get_series_keys(members, settings))
        if selected_peaks.height:
            yield _build_location_table(selected_peaks, group.units)
        if selected_peaks.height >= _HISTOGRAM_BINS:
            yield _build_location_histogram(selected_peaks["location"], *group.extent, decimals)
        yield from _describe_poor_fits(tested_listeners, settings)
        yield from _describe_group_tables(group)
        examples = tested_listeners.unique("peaks", keep="first").sort("peaks").head(EXAMPLE_LISTENER_COUNT)
    else:
        examples = members.filter(pl.col("status") == "ok").head(EXAMPLE_LISTENER_COUNT)
        if examples.is_empty():
            yield TextBlock("No listener has enough data for a model with a peak.")
            if not settings.fit_only:
                yield from _describe_group_tables(group)
            return
    yield _build_likelihood_table(
        examples["listener"].to_list(), group.filter_member_rows(result.fits), peaks, decimals
    )


def _build_evidence_table(tested_listeners: pl.DataFrame, listener_counts: list[int], settings: Settings) -> TextBlock:
    rows = [["", "listeners", "share"]]
    for peak_count, listener_count in enumerate(listener_counts):
        rows.append(
            [format_peak_evidence(peak_count), f"{listener_count:,}", f"{listener_count / tested_listeners.height:.0%}"]
        )
    notes = []
    for (peak_count,), capped_listeners in (
        tested_listeners.filter(pl.col("peaks") == pl.col("max_peaks"))
        .sort("peaks")
        .group_by("peaks", maintain_order=True)
    ):
        cause = f"--max-peaks {peak_count}" if peak_count == settings.max_peaks else "so few positions"
        notes.append(
            f"{format_count(capped_listeners.height, 'listener')}: at least {peak_count}; more can't be tested with "
            f"{cause}."
        )
    if listener_count := tested_listeners["shape"].count():
        notes.append(f"{format_count(listener_count, 'listener')}: a significant rise is undecided, and not counted.")
    return TextBlock("How many boundaries do listeners show singly?", rows, notes)


def _describe_poor_fits(tested_listeners: pl.DataFrame, settings: Settings) -> Iterator[TextBlock]:
    listener_ids = (
        tested_listeners.filter(pl.col("p_fit") <= settings.alpha)
        .sort("p_fit", maintain_order=True)["listener"]
        .to_list()
    )
    if listener_ids:
        yield TextBlock(
            f"The selected model fits poorly for {format_count(len(listener_ids), 'listener')} "
            f"({format_truncated_list(listener_ids, 5)}), where chance would give "
            f"{settings.alpha * tested_listeners.height:.1f} or fewer on average. Single pairs may be easier or "
            "harder than their neighbours, or the curve may have a dip, a slope, a flat top or a missed peak. Their "
            "intervals may then be too narrow."
        )


def _build_location_table(selected_peaks: pl.DataFrame, units: ContinuumUnits) -> TextBlock:
    decimals, scale = units.decimals, units.scale
    rows = [["listeners with", "boundary", "location", "middle half", "width", "height"]]
    if scale:
        rows[0].append("location in Hz")
    for (peak_count, peak_number), peak_rows in selected_peaks.sort("peaks", "peak").group_by(
        "peaks", "peak", maintain_order=True
    ):
        low, location, high = (
            f"{x:.{decimals}f}" for x in np.quantile(peak_rows["location"].to_numpy(), [0.25, 0.5, 0.75])
        )
        width, height = np.median(peak_rows.select("width", "height").to_numpy(), axis=0)
        label = format_count(peak_count, "peak") if peak_number == 1 else ""
        quartile_range = f"{low} to {high}" if peak_rows.height > 3 else ""
        rows.append([label, str(peak_number), location, quartile_range, f"{width:.{decimals}f}", f"{height:.2f}"])
        if scale:
            rows[-1].append(f"{np.median(peak_rows['location_hz'].to_numpy()):.1f}")
    unit = units.unit or "the input's units"
    return TextBlock(f"Where do they lie? (medians over listeners, in {unit})", rows)


def _build_location_histogram(
    locations: pl.Series, first_position: float, last_position: float, decimals: int
) -> TextBlock:
    counts, edges = np.histogram(locations.to_numpy(), _HISTOGRAM_BINS, (first_position, last_position))
    rows = [["location", "boundaries", ""]]
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        bar = "#" * math.ceil(count * min(1, _MAX_BAR_LENGTH / counts.max()))
        rows.append([f"{low:.{decimals}f} to {high:.{decimals}f}", f"{count:,}", bar.ljust(_MAX_BAR_LENGTH + 1)])
    return TextBlock(rows=rows, show_in_html=False)


def _build_likelihood_table(
    listener_ids: list[str], fits: pl.DataFrame, peaks: pl.DataFrame, decimals: int
) -> TextBlock:
    """Return the paper's Table 1 for `listener_ids`: log-likelihood and tests by number of peaks."""
    is_displayed = pl.col("listener").is_in(listener_ids)
    models = {(fit["listener"], fit["peaks"]): fit for fit in fits.filter(is_displayed).iter_rows(named=True)}
    for peak in peaks.filter(is_displayed).drop_nulls("peaks").iter_rows(named=True):
        location_text = f"{peak['location']:.{decimals}f}" if has_location(peak) else "-"
        models[peak["listener"], peak["peaks"]].setdefault("at", []).append(location_text)

    def format_model_cells(fit: Row) -> dict[str, str]:
        title = format_count(fit["peaks"], "peak") if fit["peaks"] else "no peaks"
        lines = {title: f"{'* ' if fit['selected'] else ''}{fit['log_likelihood']:.3f}"}
        if fit["peaks"]:
            lines["  at"], lines["  improvement"] = ", ".join(fit["at"]), f"{fit['improvement']:+.3f}"
            if fit["p_value"] is not None:
                lines["  p"] = format_p_value(fit["p_value"])
            lines["  p (chi-square)"] = format_p_value(fit["p_chi2"])
            if fit["p_shape"] is not None:
                lines["  p (shape)"] = format_p_value(fit["p_shape"])
        return lines

    rows = [["listener", *listener_ids]]
    for count in sorted({count for _, count in models}):
        columns = [format_model_cells(models[name, count]) if (name, count) in models else {} for name in listener_ids]
        rows += [[label, *(column.get(label, "") for column in columns)] for label in max(columns, key=len)]
    return TextBlock("Log-likelihood by number of peaks, as in Boersma & Chládková's Table 1", rows, show_in_html=False)
