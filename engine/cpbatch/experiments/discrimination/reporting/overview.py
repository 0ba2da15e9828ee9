"""A group's data for the report: its listeners sorted by boundary, and their smoothed curves."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from cpbatch.experiments.discrimination.cohort.groups import split_display_groups
from cpbatch.experiments.discrimination.fitting.series import get_series_keys
from cpbatch.experiments.discrimination.inference.result_tables import IS_POOLABLE
from cpbatch.experiments.discrimination.reporting.listener_figures import (
    RateCurve,
    SubplotData,
    build_data_plot,
    build_model_plot,
    build_refit_plot,
)
from cpbatch.experiments.discrimination.tables import (
    COMPARED_TABLE_NAMES,
    DiscriminationResultTables,
    extract_estimates,
    select_boundaries,
)
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.components import Row
from cpbatch.reporting.exclusions import select_included_rows
from cpbatch.reporting.units import ContinuumUnits
from cpbatch.stats.curve_index import LISTENER_ROW_INDEX, add_curve_offsets, iter_curve_blocks
from cpbatch.stats.groups import Group

RANK, _FIRST_LOCATION = "\0rank", "\0first"
MAX_HEAT_MAP_ROWS, _HEAT_MAP_COLUMNS = 300, 390


@dataclass(frozen=True)
class GroupOverview:
    result: DiscriminationResultTables
    curves: pl.LazyFrame
    group: Group
    is_compared: bool = False  # True for a level of --compare, which has a pooled curve but no cohort model.

    @property
    def title(self) -> str:
        return self.group.title

    @property
    def members(self) -> pl.DataFrame:
        return self.group.members

    def get_table(self, name: str) -> pl.DataFrame:
        """Return this group's rows of the group-level table `name`."""
        table: pl.DataFrame = getattr(self.result, COMPARED_TABLE_NAMES[name] if self.is_compared else name)
        return self.group.filter_rows(table) if table.height else table

    def has_rows(self, name: str) -> bool:
        """Return whether the group-level table `name` has rows of this group."""
        return not self.get_table(name).is_empty()

    def get_pooled_peaks(self, flag: Literal["selected", "undecided"]) -> list[Row]:
        """Return this group's rows of `pooled_peaks` in which the column `flag` is true."""
        return [peak for peak in self.get_table("pooled_peaks").iter_rows(named=True) if peak[flag]]

    def filter_member_rows(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of the listener-level `table` that belong to `members`."""
        keys = get_series_keys(self.members, self.result.record.settings)
        return table.join(self.members, on=keys, how="semi", nulls_equal=True, maintain_order="left")

    @cached_property
    def units(self) -> ContinuumUnits:
        return ContinuumUnits.from_metadata(self.result.record, self.members, *self.extent)

    @cached_property
    def poolable_members(self) -> pl.DataFrame:
        """The members whose responses vary and are not below chance, or all members if there are none."""
        varying = self.members.filter(IS_POOLABLE)
        return varying if varying.height else self.members

    @cached_property
    def extent(self) -> tuple[float, float]:
        return self.members["first_position"].to_numpy().min(), self.members["last_position"].to_numpy().max()

    @cached_property
    def listener_counts(self) -> list[int]:
        """The numbers of listeners with evidence of 0, 1, … peaks. Empty if no listener was tested."""
        tested_listeners = self.members.drop_nulls("peaks")
        max_peaks = tested_listeners["max_peaks"].to_numpy().max(initial=-1)
        return [int((tested_listeners["peaks"] == peak_count).sum()) for peak_count in range(max_peaks + 1)]

    @cached_property
    def inconsistent_peak_count(self) -> int:
        """The smallest peak count k at which the individual tests contradict the cohort model, or 0 if there is none.

        They contradict it if the proportion of listeners with at least k peaks exceeds the sum of those classes'
        `share_high` by more than 0.1. A listener's peak count is a lower bound, so such an excess indicates a failure
        of the model.
        """
        class_table = self.get_table("classes")
        for peak_count in range(1, len(self.listener_counts)) if class_table.height else ():
            upper_bound = float(class_table.filter(pl.col("peaks") >= peak_count)["share_high"].sum())
            if sum(self.listener_counts[peak_count:]) / sum(self.listener_counts) > upper_bound + 0.1:
                return peak_count
        return 0

    @cached_property
    def _member_peaks(self) -> pl.DataFrame:
        keys = get_series_keys(self.result.listeners, self.result.record.settings)
        # Without tests, the one-peak model provides the sort order.
        peaks = (
            select_boundaries(self.result.peaks, keys) if self.listener_counts else self.result.peaks.filter(peaks=1)
        )
        return peaks.join(
            self.members.select(*keys, LISTENER_ROW_INDEX), on=keys, nulls_equal=True, maintain_order="left"
        )

    @cached_property
    def ranked_members(self) -> pl.DataFrame:
        """The members sorted by peak count and first location; those without a peak by their rate of "different"."""
        first_locations = self._member_peaks.filter(peak=1).select(
            LISTENER_ROW_INDEX, pl.col("location").alias(_FIRST_LOCATION)
        )
        members = self.members.join(first_locations, on=LISTENER_ROW_INDEX, how="left")
        sort_keys = -pl.col("peaks"), _FIRST_LOCATION, pl.col("different") / pl.col("trials"), LISTENER_ROW_INDEX
        return members.sort(sort_keys, nulls_last=True).with_row_index(RANK)

    @cached_property
    def boundaries(self) -> pl.DataFrame:
        """The selected peaks, with each listener's rank in `ranked_members`."""
        return (
            self._member_peaks.filter("selected")
            .join(self.ranked_members.select(LISTENER_ROW_INDEX, RANK), on=LISTENER_ROW_INDEX)
            .sort(RANK, "peak")
        )

    @cached_property
    def heat_map_values(self) -> Floats:
        """The smoothed rate at the nearest tested position. In a large group, each row averages adjacent listeners."""
        listener_count, position_counts = self.ranked_members.height, self.ranked_members["positions"].to_numpy()
        row_count = min(listener_count, MAX_HEAT_MAP_ROWS)
        grid = np.linspace(*self.extent, 2 * _HEAT_MAP_COLUMNS + 1)[1::2]
        sums, counts = np.zeros((2, row_count, _HEAT_MAP_COLUMNS))
        for ranks, block, starts in iter_curve_blocks(self.curves.select("position", "smoothed"), self.ranked_members):
            positions, smoothed = block["position"].to_numpy(), block["smoothed"].to_numpy()
            for rank, start in zip(ranks.tolist(), starts.tolist(), strict=True):
                x, row_index = positions[start : start + position_counts[rank]], rank * row_count // listener_count
                is_covered = (x[0] <= grid) & (grid <= x[-1])
                sums[row_index] += is_covered * smoothed[start + np.searchsorted((x[1:] + x[:-1]) / 2, grid)]
                counts[row_index] += is_covered
        return np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)

    @cached_property
    def pooled_plot(self) -> SubplotData:
        rows, fit = self.get_table("pooled_curves"), self.get_table("pooled_fits").filter("selected")
        data, peaks = build_data_plot(rows), self.get_table("pooled_peaks")
        if peaks["peaks"].null_count():
            plot = build_refit_plot(data, peaks.filter(pl.col("peaks").is_null()))
        else:
            peaks = peaks.filter("selected")
            plot = build_model_plot(data, extract_estimates(fit, peaks)[0], peaks.rows(named=True), True)
        return replace(
            plot, raw=data.raw, smoothed_fit=RateCurve(rows["position"].to_numpy(), rows["smoothed_fit"].to_numpy())
        )


def build_group_overviews(result: DiscriminationResultTables, curves: pl.LazyFrame) -> list[GroupOverview]:
    """Return an overview for each combination of --by levels and distance."""
    settings = result.record.settings
    groups = split_display_groups(select_included_rows(add_curve_offsets(result.listeners), settings), settings.by)
    return [GroupOverview(result, curves, group) for group in groups]


def build_compared_overviews(result: DiscriminationResultTables, curves: pl.LazyFrame) -> list[GroupOverview]:
    """Return an overview for each --compare level within each group, or none if --compare splits no group further."""
    settings = result.record.settings
    if set(settings.compare) <= set(settings.by):
        return []
    members = select_included_rows(add_curve_offsets(result.listeners), settings).drop_nulls(settings.compare)
    keys = dict.fromkeys([*settings.by, *settings.compare])
    return [GroupOverview(result, curves, group, True) for group in split_display_groups(members, list(keys))]
