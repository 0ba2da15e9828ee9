"""The main findings, which open the summary and the report: how many listeners have a boundary, and where."""

import math
from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np

from cpbatch.experiments.discrimination.reporting.overview import GroupOverview
from cpbatch.experiments.discrimination.tables import (
    DiscriminationResultTables,
    get_deciding_p_value,
)
from cpbatch.formatting import format_count, format_p_clause, format_truncated_list, join_with_and
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.components import (
    MAX_PROSE_GROUPS,
    MAX_REPORT_GROUPS,
    TextBlock,
    describe_omitted_groups,
    is_above_chance,
)
from cpbatch.reporting.exclusions import select_included_rows
from cpbatch.reporting.selection import list_listener_ids
from cpbatch.reporting.text_layout import abbreviate_names

_MAX_LISTED_RISES = 30  # Listeners with an undecided rise, per list.
_MAX_LIST_CHARACTERS = 400  # Limits the list of undecided rises under the findings to one screen.
_MIN_REPORTED_PROPORTION = 0.1  # Of listeners with a boundary; rarer peak counts are reported without locations.
_MAX_TITLE_LENGTH = 28
_LOW_TRIAL_COUNT = 200  # The paper's 260 trials miss a peak 0.3 above the baseline about half the time.
_UNDECIDED_NOTE = (
    "Such a rise is significant, but is not counted, since the data don't show a fall on both sides. It may be a "
    "boundary, a trend, an easy end of the continuum, or part of a broad peak."
)


def _format_boundary_count(count: int) -> str:
    return "1 boundary" if count == 1 else f"{count} boundaries"


def build_findings(groups: Sequence[GroupOverview], compared_groups: Sequence[GroupOverview]) -> Iterator[TextBlock]:
    """Yield the findings for `groups`. With `compared_groups`, omit locations, which would mix those groups."""
    is_split = bool(compared_groups)
    if not groups:
        yield TextBlock("No listener has a trial that could be fitted.")
    elif len(groups) > MAX_PROSE_GROUPS and any(group.listener_counts for group in groups):
        yield _build_findings_table(groups, is_split)
    elif len(groups) > MAX_PROSE_GROUPS:
        yield TextBlock(_describe_untested_group(groups[0]))
    else:
        for group in groups:
            sentences = list(_describe_prevalence(group))
            if not is_split:
                sentences += [*_describe_locations(group), *_describe_pooled_curve(group)]
            title = f"{group.title}: " if group.title else ""
            yield TextBlock(title + " ".join(sentences))
    pooled_groups = [group for group in compared_groups[:MAX_REPORT_GROUPS] if group.has_rows("pooled_fits")]
    if peakless_titles := [group.title for group in pooled_groups if _has_no_pooled_boundary(group)]:
        yield TextBlock(f"The pooled curve shows no evidence of a boundary for {'; '.join(peakless_titles)}.")
    elif is_split and not pooled_groups and len(groups) == 1 and _has_no_pooled_boundary(groups[0]):
        yield TextBlock("Pooled over the compared groups, the curve shows no evidence of a boundary.")


def _describe_untested_group(group: GroupOverview) -> str:
    settings = group.result.record.settings
    cause = "--fit-only" if settings.fit_only else "these data" if settings.max_peaks else "--max-peaks 0"
    return f"With {cause} no listener is tested, so no number of peaks is chosen."


def _format_boundary_proportion(group: GroupOverview) -> tuple[str, str] | None:
    """Format the cohort model's proportion of listeners with a boundary, and its interval.

    Return None if the model has no boundary or is inconsistent with the individual tests.
    """
    if not group.has_rows("boundaries") or group.inconsistent_peak_count:
        return None
    proportion, low, high = group.get_table("classes").filter(peaks=0).select("share", "share_low", "share_high").row(0)
    return f"{1 - proportion:.0%}", f"{1 - high:.0%} to {1 - low:.0%}"


def _has_no_cohort_boundary(group: GroupOverview) -> bool:
    return group.has_rows("classes") and not group.has_rows("boundaries")


def _describe_prevalence(group: GroupOverview) -> Iterator[str]:
    """Yield sentences on how many listeners of `group` have a boundary."""
    if not group.listener_counts:
        yield _describe_untested_group(group)
        return
    listener_count, detected_count = sum(group.listener_counts), sum(group.listener_counts[1:])
    listeners_text = format_count(listener_count, "listener")
    expected_false_positives = group.result.record.settings.alpha * listener_count
    if listener_count < group.members.height:
        listeners_text += " who could be tested"
    if proportion_text := _format_boundary_proportion(group):
        yield (
            f"An estimated {proportion_text[0]} of the {listeners_text} have a category boundary (95% CI "
            f"{proportion_text[1]}; cohort model)."
        )
        if detected_count:
            yield (
                f"Tested singly, {detected_count:,} show one; those tests tell who has a boundary and where, but can "
                "miss weak ones."
            )
        else:
            yield "It is too weak to show in any one listener's answers."
    elif _has_no_cohort_boundary(group) and not group.inconsistent_peak_count:
        yield f"The cohort model finds no evidence of a category boundary in the {listeners_text}."
        if detected_count:
            yield (
                f"Tested singly, {detected_count:,} of them pass, where chance alone would give up to about "
                f"{expected_false_positives:.1f}."
            )
        else:
            yield "Nor does any of them show one when tested singly."
        yield "Peaks too weak for these data can't be ruled out."
    elif listener_count == 1:
        yield f"The listener shows {'evidence' if detected_count else 'no evidence'} of a category boundary."
    else:
        if detected_count:
            yield (
                f"There is evidence of a category boundary in {detected_count:,} of {listeners_text}, each tested "
                "singly."
            )
            if detected_count < listener_count:
                yield (
                    "Such tests miss weak peaks, and chance alone would give up to about "
                    f"{expected_false_positives:.1f}."
                )
        else:
            yield f"There is no evidence of a category boundary in any of the {listeners_text}, each tested singly."
        if _has_no_cohort_boundary(group):
            yield "The cohort model finds no boundary that they share."


def _estimate_median(locations: Floats) -> tuple[float, float | None, float | None]:
    """Return the median of `locations` and its 95% order-statistic interval.

    The interval's bounds are None if `locations` has fewer than six values.
    """
    count, sorted_locations = len(locations), np.sort(locations)
    log_binomial_coefficients = [
        math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1) for k in range(count)
    ]
    rank = int((np.exp(np.array(log_binomial_coefficients) - count * math.log(2)).cumsum() <= 0.025).sum())
    median = float(np.median(sorted_locations))
    return (median, sorted_locations[rank - 1], sorted_locations[-rank]) if rank else (median, None, None)


def _estimate_locations(group: GroupOverview, peak_count: int) -> list[tuple[float, float | None, float | None]]:
    """Return (median, low, high) for each boundary of the listeners with `peak_count` boundaries.

    For a single such listener, return that listener's estimates and intervals.
    """
    peak_tables = group.boundaries.filter(peaks=peak_count).sort("peak").partition_by("peak")
    if group.listener_counts[peak_count] == 1:
        rows = [peak_table.row(0, named=True) for peak_table in peak_tables]
        return [(row["location"], row["location_low"], row["location_high"]) for row in rows]
    return [_estimate_median(peak_table["location"].to_numpy()) for peak_table in peak_tables]


def _describe_locations(group: GroupOverview) -> Iterator[str]:
    for peak_count, listener_count in enumerate(group.listener_counts):
        if not peak_count or not listener_count:
            continue
        if listener_count < _MIN_REPORTED_PROPORTION * sum(group.listener_counts[1:]):
            yield (
                f"{'One shows' if listener_count == 1 else f'{listener_count:,} show'} "
                f"{_format_boundary_count(peak_count)}."
            )
            continue
        locations_text = join_with_and(
            [group.units.format_position(*interval) for interval in _estimate_locations(group, peak_count)]
        )
        if sum(group.listener_counts) == 1:
            yield f"{'It lies' if peak_count == 1 else f'There are {peak_count}:'} at {locations_text}."
        elif listener_count == 1:
            yield f"One listener shows {_format_boundary_count(peak_count)}, at {locations_text}."
        else:
            median_phrase = "the median lies" if peak_count == 1 else "the medians lie"
            yield (
                f"In the {listener_count:,} who show {_format_boundary_count(peak_count)}, {median_phrase} at "
                f"{locations_text}."
            )


def _has_no_pooled_boundary(group: GroupOverview) -> bool:
    return group.has_rows("pooled_fits") and not group.get_pooled_peaks("selected")


def _describe_pooled_curve(group: GroupOverview) -> Iterator[str]:
    if not group.has_rows("pooled_fits"):
        return
    fit, units = group.get_table("pooled_fits").filter("selected").row(0, named=True), group.units
    if fit["peaks"]:
        intervals = map(itemgetter("location", "location_low", "location_high"), group.get_pooled_peaks("selected"))
        locations_text = join_with_and([units.format_position(*interval) for interval in intervals])
        p_clause = format_p_clause(get_deciding_p_value(fit))
        yield f"The pooled curve shows {_format_boundary_count(fit['peaks'])}, at {locations_text}, {p_clause}."
    else:
        yield "The pooled curve shows no evidence of a boundary."
    if fit["shape"]:
        locations_text = join_with_and(
            [units.format_position(peak["location"]) for peak in group.get_pooled_peaks("undecided")]
        )
        yield (
            f"Its rise{f' at {locations_text}' if locations_text else ''} is undecided: it has no clear fall on both "
            "sides."
        )


def _build_findings_table(groups: Sequence[GroupOverview], is_split: bool) -> TextBlock:
    rows = [["", "listeners", "with a boundary", "found singly", "median location", "pooled curve"]]
    titles = abbreviate_names([group.title for group in groups[:MAX_REPORT_GROUPS]], _MAX_TITLE_LENGTH)
    for group, title in zip(groups, titles, strict=False):
        proportion_text = "no evidence" if _has_no_cohort_boundary(group) else ""
        if proportion_parts := _format_boundary_proportion(group):
            proportion_text = "{} ({})".format(*proportion_parts)
        locations_text = pooled_text = ""
        if sum(group.listener_counts[1:]):
            locations_text = "; ".join(
                group.units.format_number(location)
                + ("" if low is None or high is None else f" ({group.units.format_range(low, high)})")
                for location, low, high in _estimate_locations(group, 1 + int(np.argmax(group.listener_counts[1:])))
            )
        if group.has_rows("pooled_fits"):
            locations, rises = (
                [group.units.format_number(peak["location"]) for peak in group.get_pooled_peaks(flag)]
                for flag in ("selected", "undecided")
            )
            pooled_text = "; ".join(locations) or "no boundary"
            pooled_text += f"; undecided at {join_with_and(rises)}" if rises else ""
        detected_text = f"{sum(group.listener_counts[1:]):,}" if group.listener_counts else "not tested"
        rows.append([title, f"{group.members.height:,}", proportion_text, detected_text, locations_text, pooled_text])
    column_indices = [n for n in range(4 if is_split else len(rows[0])) if any(row[n] for row in rows[1:])]
    notes = ["Testing listeners singly misses weak peaks, so that count is a minimum."]
    if 2 in column_indices:
        notes = [f"The share with a boundary is the cohort model's. {notes[0]}"]
    if 4 in column_indices:
        notes[0] += " The median is that of the listeners with the commonest number of boundaries."
    notes += describe_omitted_groups(len(groups), "The result tables hold")
    units = groups[0].units
    axis_phrase = f" along {units.label}" if units.name else f" in {units.unit}" if units.unit else ""
    caption = f"Category boundaries{axis_phrase}, with 95% confidence intervals:"
    if not any(
        sum(group.listener_counts[1:]) or _format_boundary_proportion(group) or group.get_pooled_peaks("selected")
        for group in groups
    ):
        tested_count = sum(bool(group.listener_counts) for group in groups)
        scope_text = f"any of the {tested_count:,} groups"
        if tested_count < len(groups):
            scope_text = f"the {format_count(tested_count, 'group')} that could be tested"
        caption = (
            f"There is no evidence of a category boundary in {scope_text}:"
            if tested_count
            else "No group could be tested:"
        )
    return TextBlock(caption, [[row[n] for n in column_indices] for row in rows], notes=notes)


def _format_group_rises(group: GroupOverview) -> list[str]:
    """Return one string per listener with `undecided` peaks: the listener's ID and the locations of those peaks."""
    rises = group.filter_member_rows(group.result.peaks.filter("undecided"))
    by_listener = rises.group_by("listener", maintain_order=True).agg("location").iter_rows()
    return [
        f"{name} at {join_with_and([group.units.format_quantity(x) for x in locations])}"
        for name, locations in by_listener
    ]


def _format_all_rises(groups: Sequence[GroupOverview]) -> list[str]:
    titles = abbreviate_names([group.title for group in groups[:MAX_REPORT_GROUPS]], _MAX_TITLE_LENGTH)
    return [
        f"{rise} ({title})" if title else rise
        for group, title in zip(groups, titles, strict=False)
        for rise in _format_group_rises(group)
    ]


def _count_displayable_rises(rises: Sequence[str]) -> int:
    """Return the number of leading `rises` whose joined length is at most `_MAX_LIST_CHARACTERS`, but at least 1."""
    return max(1, int((np.cumsum([len(rise) + 2 for rise in rises]) <= _MAX_LIST_CHARACTERS).sum()))


def build_undecided_details(groups: Sequence[GroupOverview]) -> Iterator[TextBlock]:
    """Yield each group's `undecided` peaks for the details section, if their list in the findings is truncated."""
    if _count_displayable_rises(rises := _format_all_rises(groups)) >= len(rises):
        return
    for group in groups[:MAX_REPORT_GROUPS]:
        if rises := _format_group_rises(group):
            omitted_count = len(rises) - _MAX_LISTED_RISES
            suffix = (
                f"; and {omitted_count:,} more, marked undecided in the table of peaks" if omitted_count > 0 else ""
            )
            title = f", {group.title}" if group.title else ""
            yield TextBlock(f"Undecided rises{title}: {'; '.join(rises[:_MAX_LISTED_RISES])}{suffix}.")


def generate_warnings(result: DiscriminationResultTables, groups: Sequence[GroupOverview]) -> Iterator[str]:
    """Yield warnings on inconsistent cohort models, undecided rises, low trial counts, chance rates and poor fits."""
    settings = result.record.settings
    tested_listeners = select_included_rows(result.listeners, settings).drop_nulls("peaks")
    if tested_listeners.is_empty():
        return
    if inconsistent_groups := [group for group in groups[:MAX_REPORT_GROUPS] if group.inconsistent_peak_count]:
        scope_text = (
            f"for {join_with_and([group.title for group in inconsistent_groups])}" if len(groups) > 1 else "here"
        )
        boundary_text = _format_boundary_count(inconsistent_groups[0].inconsistent_peak_count)
        yield (
            f"Don't rely on the cohort model {scope_text}: more listeners show {boundary_text} "
            "or more by their own tests than it allows."
        )
    if rises := _format_all_rises(groups):
        displayed_count = _count_displayable_rises(rises)
        omitted_count = tested_listeners["shape"].count() - displayed_count
        suffix = f"; and {omitted_count:,} more (see the report, or the table of peaks)" if omitted_count else ""
        yield f"Undecided: {'; '.join(rises[:displayed_count])}{suffix}. {_UNDECIDED_NOTE}"
    elif listener_ids := list_listener_ids(tested_listeners.drop_nulls("shape")):
        yield f"Undecided: a rise in {format_truncated_list(listener_ids, quoted=False)}. {_UNDECIDED_NOTE}"
    median_trials = np.median(tested_listeners["trials"].to_numpy())
    if median_trials < _LOW_TRIAL_COUNT and 2 * (tested_listeners["peaks"] == 0).sum() > tested_listeners.height:
        yield f"With about {median_trials:.0f} trials a listener, only a strong peak can show."
    if settings.chance:
        rate = int(tested_listeners["different"].sum()) / int(tested_listeners["trials"].sum())
        yield f"{rate:.0%} of the trials were discriminated, where chance is {settings.chance:.0%}."
    poor_fit_count = int((tested_listeners["p_fit"] <= settings.alpha).sum())
    expected_false_positives = settings.alpha * tested_listeners.height
    if is_above_chance(poor_fit_count, expected_false_positives):
        yield (
            f"The model fits poorly in {poor_fit_count:,} of {tested_listeners.height:,} cases, where chance would "
            f"give about {expected_false_positives:.1f}, so some intervals may be too narrow. Look at those listeners "
            "in the report."
        )
