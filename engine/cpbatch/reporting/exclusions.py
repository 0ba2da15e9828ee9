"""The listeners that group results include, and the sentences that count the others by reason."""

import polars as pl

from cpbatch.formatting import format_count, join_with_and
from cpbatch.reporting.components import TextBlock
from cpbatch.settings import Settings
from cpbatch.storage.tables import ResultTables

_REASON_INDEX, _IS_PARTIAL = "\0reason", "\0partial"


def select_included_rows(listeners: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Return the rows of `listeners` that `settings.exclude` leaves in the group results."""
    # In a result from before 0.4.0, which has no conditions, `excluded` can be an input column.
    return listeners.filter(pl.col("excluded").is_null()) if settings.exclude else listeners


def is_cohort_excluded(result: ResultTables) -> bool:
    """Return whether the --exclude conditions leave no listener of `result`."""
    return select_included_rows(result.listeners, result.record.settings).is_empty()


def build_exclusion_findings(result: ResultTables) -> list[TextBlock]:
    """Return `describe_exclusions` as one paragraph of the findings, or as none."""
    sentences = describe_exclusions(result)
    return [TextBlock(" ".join(sentences))] if sentences else []


def describe_exclusions(result: ResultTables) -> list[str]:
    """Return the sentences, for the findings and the methods, that count the listeners left out of group results.

    The reasons are the --exclude conditions and, from 0.4.0, identification's status `reversed`. Each listener counts
    once, under the first reason. The list is empty if there is no condition and no such listener.
    """
    conditions, listeners = result.record.settings.exclude, result.listeners
    masks = [pl.col("excluded") == condition for condition in conditions]
    if not result.record.is_older_than("0.4.0"):
        masks.append(pl.col("status") == "reversed")
    reason_index = pl.coalesce(*(pl.when(mask).then(index) for index, mask in enumerate(masks)), pl.lit(None, pl.Int32))
    omitted = (
        listeners.select("listener", reason_index.alias(_REASON_INDEX))
        .group_by("listener")
        .agg(pl.col(_REASON_INDEX).min(), pl.col(_REASON_INDEX).has_nulls().alias(_IS_PARTIAL))
        .drop_nulls(_REASON_INDEX)
    )
    counts, reasons = dict(omitted[_REASON_INDEX].value_counts().iter_rows()), [*conditions, "reversed labels"]
    sentences = []
    if counts:
        total_count, partial_count = listeners["listener"].n_unique(), int(omitted[_IS_PARTIAL].sum())
        clauses = [f"{counts[index]:,} for {reasons[index]}" for index in sorted(counts)]
        reason_text = f": {join_with_and(clauses)}" if len(clauses) > 1 else f" for {reasons[min(counts)]}"
        predicate = "partly excluded" if partial_count == omitted.height else "excluded"
        sentences.append(
            f"{omitted.height:,} of {format_count(total_count, 'listener')} {'was' if omitted.height == 1 else 'were'} "
            f"{predicate} from the group results{reason_text}."
        )
        if 0 < partial_count < omitted.height:
            sentences.append(f"For {partial_count:,} of them, that applies to only part of their data.")
        if omitted.height == total_count and not partial_count:
            sentences.append("No listener remains, so there is no group result.")
    if unmet_conditions := [condition for index, condition in enumerate(conditions) if index not in counts]:
        sentences.append(f"No {'other ' if counts else ''}listener was excluded for {' or '.join(unmet_conditions)}.")
    return sentences
