"""Inference and validation of the label order along the continuum, for each --by group."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.identification.input.parsing import group_label_columns
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import infer_column_type
from cpbatch.io.dataset import Dataset
from cpbatch.io.hints import create_where_option
from cpbatch.io.options import Reading
from cpbatch.numeric.arrays import Floats
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import get_stratifying_columns
from cpbatch.stats.groups import partition_groups

_POSITION_BIN_COUNT = 12
_BINS_PER_LABEL = 4  # For finding the peaks of three or more labels.
_CRITICAL_Z = 4.0  # Above the conventional 2, because positions and listeners add variance.
_MIN_REVERSAL = 0.3  # A rate that both increases and decreases by this much has no single boundary.
_MIN_PEAK_PROPORTION = 0.1  # The proportion that a label must reach in at least one bin.


class _GroupResponses(NamedTuple):
    """The response counts of a group, pooled over listeners."""

    title: str
    position: Floats
    counts: dict[str, Floats]  # Counts by position for each observed label.

    @property
    def title_suffix(self) -> str:
        return f" for {self.title}" if self.title else ""


def resolve_label_orders(settings: Settings, reading: Reading, dataset: Dataset) -> Settings:
    """Return `settings` with `label_orders` set. Raise `InputError` if a group's labels have no order."""
    totals, declared_labels = dataset.compute_totals("position"), tuple(reading.labels)
    columns_by_label = group_label_columns(totals.columns)
    for key in settings.by:
        # Match the clean table, whose key types are inferred from all values in the listener metadata.
        key_values = dataset.listener_metadata[key].drop_nulls().unique()
        totals = totals.with_columns(pl.col(key).replace_strict(key_values, infer_column_type(key_values)))
    groups = []
    for group in partition_groups(totals, settings.by):
        counts = {
            name: group.members.select(columns).sum_horizontal().to_numpy()
            for name, columns in columns_by_label.items()
        }
        observed_counts = {name: count.astype(np.float64) for name, count in counts.items() if count.any()}
        groups.append(_GroupResponses(group.title, group.members["position"].to_numpy(), observed_counts))
    observed_labels = sorted({name for group in groups for name in group.counts})
    if len(observed_labels) < 2:
        raise InputError(
            t"Every answer is the label {format_truncated_list(observed_labels)}, so there is no boundary to find. "
            t"Check the column of answers ({Option('column', 'response=NAME')}) and any {Option('where')}. If not "
            t"pressing a key was the other label, write that label into the empty cells."
        )
    orders = [(group.title, declared_labels or _infer_label_order(group, groups)) for group in groups]
    for responses, (_, order) in zip(groups, orders, strict=True):
        if len(responses.counts) > 2 and not declared_labels:
            _validate_label_peaks(responses, order)
        if len(order) > 2 or not declared_labels:
            _validate_monotonic_rates(responses, order)
    orders_by_title = dict(orders)
    for comparison_group in partition_groups(totals, get_stratifying_columns(settings)):
        orders_by_title |= _align_label_orders(
            {
                level.title: orders_by_title[level.title]
                for level in partition_groups(comparison_group.members, settings.by)
            }
        )
    return replace(settings, label_orders=tuple(orders_by_title.items()))


def _align_label_orders(orders: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """Extend each of `orders` to the longest one, or raise `InputError` if a shorter one is incompatible.

    Levels are compared boundary by boundary, so each level's order must include labels that have no responses at that
    level.
    """
    longest_title = max(orders, key=lambda title: len(orders[title]))
    longest_order, aligned_orders = orders[longest_title], {}
    for title, order in orders.items():
        compatible_orders = [
            candidate
            for candidate in (longest_order, longest_order[::-1])
            if tuple(name for name in candidate if name in order) == order
        ]
        if len(order) < len(longest_order) and not compatible_orders:
            raise InputError(
                t"{Option('compare')}: the labels are {format_truncated_list(longest_order)} for {longest_title} but "
                t"{format_truncated_list(order)} for {title}, so their boundaries can't be paired. Give them the same "
                t"names with {Option('answer')}, or use {Option('by')} in place of {Option('compare')}."
            )
        aligned_orders[title] = compatible_orders[0] if compatible_orders else order
    return aligned_orders


def _infer_label_order(group: _GroupResponses, groups: Sequence[_GroupResponses]) -> tuple[str, ...]:
    """Return the labels of `group` sorted by mean position.

    A group with one label, or without a significant order, uses the pooled `groups` that have the same labels.
    """
    order, min_z = _sort_by_mean_position([group])
    if min_z > _CRITICAL_Z:
        return order
    labels = set(group.counts)
    if len(labels) == 1:
        supersets = [set(other_group.counts) for other_group in groups if labels < set(other_group.counts)]
        if not supersets:
            raise InputError(
                t"Every answer{group.title_suffix} is the label {format_truncated_list(order)}, so there is no "
                t"boundary to find. Give the labels with {Option('labels')}, or leave those rows out with "
                t"{Option('where')}."
            )
        labels = supersets[0]
    return _sort_by_mean_position([other_group for other_group in groups if set(other_group.counts) == labels])[0]


def _sort_by_mean_position(groups: Sequence[_GroupResponses]) -> tuple[tuple[str, ...], float]:
    """Return the labels sorted by mean position, and the smallest z-score between adjacent labels.

    With more than two labels, the mean is that of a label's peak.
    """
    names = sorted(groups[0].counts)
    position = np.concatenate([group.position for group in groups])
    counts = np.array([np.concatenate([group.counts[name] for group in groups]) for name in names])
    label_totals, means = counts.sum(axis=1), counts @ position / counts.sum(axis=1)
    if len(names) > 2:
        means = _compute_peak_positions(position, counts)
    order = np.argsort(means, kind="stable")
    variance = np.cov(position, aweights=counts.sum(axis=0), ddof=0)
    standard_errors = np.sqrt(variance * (1 / label_totals[order][1:] + 1 / label_totals[order][:-1]))
    min_z = (np.diff(means[order]) / standard_errors).min() if len(names) > 1 and variance > 0 else 0.0
    return tuple(names[index] for index in order), float(min_z)


def _compute_peak_positions(position: Floats, counts: Floats) -> Floats:
    """Return each label's mean position, weighted by its counts in excess of half its highest rate.

    `counts` has shape (label, position). Lapses occur at all positions, so they would move an unweighted mean to the
    centre, past that of an adjacent label.
    """
    position_order, bin_count = np.argsort(position, kind="stable"), _BINS_PER_LABEL * len(counts)
    binned_counts = bin_positions(counts[:, position_order], bin_count)
    position_sums = bin_positions((counts * position)[:, position_order], bin_count)
    # The added trial prevents a single response in a sparse bin from being a peak.
    rates = binned_counts / (binned_counts.sum(axis=0) + 1)
    weights = np.maximum(rates - rates.max(axis=1, keepdims=True) / 2, 0)
    return np.asarray((weights * position_sums).sum(axis=1) / (weights * binned_counts).sum(axis=1))


def _bin_label_counts(group: _GroupResponses, order: Sequence[str], bin_count: int = _POSITION_BIN_COUNT) -> Floats:
    """Return the counts of `group` with shape (label, position bin), with labels in `order`."""
    return bin_positions(np.array([group.counts.get(name, np.zeros_like(group.position)) for name in order]), bin_count)


def bin_positions(counts: Floats, bin_count: int = _POSITION_BIN_COUNT) -> Floats:
    """Sum the columns of `counts`, which are ordered positions, into at most `bin_count` bins."""
    return np.add.reduceat(counts, np.unique(np.arange(bin_count) * counts.shape[1] // bin_count), axis=1)


def _validate_monotonic_rates(group: _GroupResponses, order: Sequence[str]) -> None:
    """Raise `InputError` if the rate of labels above a boundary of `order` is significantly non-monotonic."""
    counts = _bin_label_counts(group, order)
    trial_counts = counts.sum(axis=0)
    standard_error = np.sqrt(0.25 / trial_counts[:, None] + 0.25 / trial_counts)
    for boundary in range(1, len(order)):
        rate = counts[boundary:].sum(axis=0) / trial_counts
        change = np.triu(rate - rate[:, None])
        is_significant = np.abs(change) > np.maximum(_MIN_REVERSAL, _CRITICAL_Z * standard_error)
        if (is_significant & (change > 0)).any() and (is_significant & (change < 0)).any():
            raise InputError(
                t"The labels {format_truncated_list(order)}{group.title_suffix} have no such order along the "
                t"continuum: the share of {format_truncated_list(order[boundary:])} both rises and falls. Check "
                t"{Option('labels')} and the column of positions. Keep different continua apart with {Option('by')}, "
                t"or keep a part of this one with {Option('where')}. If listeners compared two sounds, add "
                t"{Option('experiment', 'discrimination')}."
            )


def _validate_label_peaks(group: _GroupResponses, order: Sequence[str]) -> None:
    """Raise `InputError` if a label's rate has no peak over the position bins.

    A peak is at least `_MIN_PEAK_PROPORTION` and 1.5 times the label's rate in the first and last bin, excluding the
    first bin for the first label of `order` and the last bin for the last.

    An accidental key press or a "don't know" response has a mean position, but no peak.
    """
    counts = _bin_label_counts(group, order, _BINS_PER_LABEL * len(order))
    rates = counts / counts.sum(axis=0)
    for label_index in np.argsort(counts.sum(axis=1)):
        rate, name = rates[label_index], order[label_index]
        edge_rates = (
            [rate[-1]] if label_index == 0 else [rate[0]] if label_index == len(order) - 1 else [rate[0], rate[-1]]
        )
        if rate.max() < max(_MIN_PEAK_PROPORTION, 1.5 * max(edge_rates)):
            raise InputError(
                t"The labels {format_truncated_list(order)}{group.title_suffix} have no order along the continuum: "
                t"'{name}' ({counts[label_index].sum():,.0f} of {counts.sum():,.0f} answers) has no range of positions "
                t"where it is clearly more common than elsewhere. If it is an accidental key press, leave it out, as "
                t"with {create_where_option('response', '!=' + name)}. If these are several continua, keep them apart "
                t"with {Option('by')}. If they do have an order, give it with {Option('labels')}."
            )
