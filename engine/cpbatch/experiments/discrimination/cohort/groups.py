"""Groups of a cohort, one per --by value and distance, and their response counts on common positions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cpbatch.numeric.arrays import Floats, Integers, concatenate_ranges
from cpbatch.stats.curve_index import iter_curve_blocks
from cpbatch.stats.groups import Group, partition_groups
from cpbatch.stats.spacing import canonicalise_distances

_DISTANCE_LABEL = "\0distance"


def split_groups(listeners: pl.DataFrame, by: Sequence[str]) -> list[Group]:
    """Split the `listeners` that have trials into groups by the `by` columns and distance."""
    members, columns = listeners.filter(pl.col("trials") > 0), list(by)
    if "distance" in members.columns:
        members = members.with_columns(canonicalise_distances(members, by).alias(_DISTANCE_LABEL))
        columns.append(_DISTANCE_LABEL)
    groups = partition_groups(members, columns, sort=True)
    return [
        Group(keys.rename({_DISTANCE_LABEL: "distance"}, strict=False), rows.drop(_DISTANCE_LABEL, strict=False))
        for keys, rows in groups
    ]


def split_display_groups(listeners: pl.DataFrame, by: Sequence[str]) -> list[Group]:
    """Split like `split_groups`, but omit the distance from the keys if all groups have the same one."""
    groups = split_groups(listeners, by)
    if groups and "distance" in groups[0].keys and len({group.keys["distance"][0] for group in groups}) == 1:
        return [group._replace(keys=group.keys.drop("distance")) for group in groups]
    return groups


type Matrix = NDArray[np.float32]

MAX_GROUP_POSITIONS = 200  # More distinct positions are reduced to this many equal-width bins.


class CountMatrix(NamedTuple):
    """A group's response counts on common positions, with one row per listener regardless of design."""

    position: Floats
    different: Matrix  # Shape (listeners, positions).
    trials: Matrix

    @property
    def x(self) -> Floats:
        """The positions, rescaled to [0, 1]."""
        return np.asarray((self.position - self.position[0]) / (self.position[-1] - self.position[0]))

    def select_listeners(self, listener_indices: Integers | slice) -> CountMatrix:
        return CountMatrix(self.position, self.different[listener_indices], self.trials[listener_indices])


def read_count_matrix(curves: pl.LazyFrame, members: pl.DataFrame) -> CountMatrix:
    """Read the counts of `members` from `curves`. `members` holds rows of `listeners` with `CURVE_OFFSET`."""
    position_counts = members["positions"].to_numpy()

    def read_blocks() -> Iterator[tuple[Integers, pl.DataFrame]]:
        """Yield blocks of the members' rows, each preceded by the listener index of every row."""
        for indices, block, starts in iter_curve_blocks(curves.select("position", "different", "same"), members):
            row_counts = position_counts[indices]
            yield np.repeat(indices, row_counts), block[concatenate_ranges(starts, row_counts)]

    distinct_positions = pl.concat(rows["position"].unique() for _, rows in read_blocks()).unique().sort().to_numpy()
    edges = (
        distinct_positions
        if len(distinct_positions) <= MAX_GROUP_POSITIONS
        else np.linspace(distinct_positions[0], distinct_positions[-1], MAX_GROUP_POSITIONS + 1)[:-1]
    )
    different, trials = np.zeros((2, members.height, len(edges)), np.float32)
    # A bin's position is the mean over its trials, so accumulate their offsets from its lower edge.
    offset_sums = np.zeros(len(edges))
    for row_listeners, rows in read_blocks():
        position, trial_counts = rows["position"].to_numpy(), (rows["different"] + rows["same"]).to_numpy()
        bin_indices = np.searchsorted(edges, position, side="right") - 1
        np.add.at(
            different.ravel(), row_listeners * len(edges) + bin_indices, rows["different"].to_numpy().astype(np.float32)
        )
        np.add.at(trials.ravel(), row_listeners * len(edges) + bin_indices, trial_counts.astype(np.float32))
        offset_sums += np.bincount(bin_indices, trial_counts * (position - edges[bin_indices]), len(edges))
    bin_totals = trials.sum(axis=0, dtype=np.float64)
    has_trials = bin_totals > 0
    return CountMatrix(
        edges[has_trials] + offset_sums[has_trials] / bin_totals[has_trials],
        different[:, has_trials],
        trials[:, has_trials],
    )
