"""Simulated cohorts for any experiment: one group, two groups, or one group in two conditions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option, format_cli_flag, join_messages
from cpbatch.numeric.arrays import Floats
from cpbatch.settings import Settings, validate_integer, validate_number
from cpbatch.storage.simulation import MAX_ROWS, Simulation, create_rng

GROUP_COLUMN, GROUP_LABELS = "group", ("a", "b")
_MAX_COHORTS = 100_000


@dataclass(frozen=True, kw_only=True)
class SimulationParameters(ABC):
    """Parameters of simulated listeners. A subclass's fields are options of both `simulate` and `power`."""

    @abstractmethod
    def describe_effect(self) -> str:
        """Return a phrase for the effect, which completes "Simulated power for"."""

    @property
    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def format_variability(self) -> str:
        """Format the non-default `*_sd` and trend options in parentheses, or return "" if there are none."""
        non_default_options = [
            f"{format_cli_flag(field.name)} {getattr(self, field.name):.3g}"
            for field in fields(self)
            if field.name.endswith(("_sd", "trend")) and field.default not in (None, getattr(self, field.name))
        ]
        return f" ({', '.join(non_default_options)})" if non_default_options else ""

    def validate_ranges(self, **limits: tuple[float, float]) -> None:
        """Validate the fields named in `limits` and convert them to floats, so equal values have equal fingerprints."""
        for name, (low, high) in limits.items():
            object.__setattr__(self, name, validate_number(name, getattr(self, name), low, high))


@dataclass(frozen=True)
class RandomStreams:
    """The random number generators of one group."""

    rng: np.random.Generator  # For the group's trials and responses.
    item_rng: np.random.Generator  # For stimuli and item effects, shared by a cohort's two groups.
    trait_rng: np.random.Generator | None = None  # For listener effects shared between conditions.
    correlation: float = 0.0

    def draw_deviations(self, listener_count: int, parameter_count: int) -> Floats:
        """Draw standardised deviations from the population mean, with shape (`listener_count`, `parameter_count`)."""
        deviations = self.rng.standard_normal((listener_count, parameter_count))
        if self.trait_rng is None:
            return deviations
        # Draw in parameter-major order, so that the values match when one condition has more parameters.
        shared_deviations = self.trait_rng.spawn(1)[0].standard_normal((parameter_count, listener_count)).T
        return math.sqrt(self.correlation) * shared_deviations + math.sqrt(1 - self.correlation) * deviations


@dataclass(frozen=True)
class CohortSpec[P: SimulationParameters]:
    """The groups or conditions of one simulated experiment."""

    group_parameters: tuple[P, ...]  # One per group or condition.
    # Correlation of listener deviations between conditions; None for independent groups.
    within_correlation: float | None

    @classmethod
    def from_options(cls, parameters: P, versus: Mapping[str, Any] | None, within: float | None) -> CohortSpec[P]:
        """Create a cohort from `parameters`. `versus` holds the options that differ in the second group."""
        if versus is None and within is None:
            return cls((parameters,), None)
        # A field that is also in `Settings` applies to the whole run, so it cannot differ between groups.
        names = [name for name in parameters.options if not hasattr(Settings(), name)]
        if invalid_names := [name for name in versus or () if name not in names]:
            invalid_key, *keys = (Option(name, flag=format_cli_flag(name)[2:]) for name in [invalid_names[0], *names])
            choices = t"{join_messages(', ', keys[:-1])} and {keys[-1]}" if keys else "nothing"
            raise InputError(t"{Option('versus')} {invalid_key}: these listeners can differ in {choices}.")
        correlation = None if within is None else validate_number("within", within, 0, 1)
        return cls((parameters, replace(parameters, **(versus or {}))), correlation)

    def iter_group_streams(self, rng: np.random.Generator) -> Iterator[tuple[P, RandomStreams]]:
        if len(self.group_parameters) == 1:
            yield self.group_parameters[0], RandomStreams(rng, rng)
            return
        item_seed, trait_seed = rng.integers(2**62, size=2)
        for parameters in self.group_parameters:
            trait_rng = None if self.within_correlation is None else np.random.default_rng(trait_seed)
            item_rng = np.random.default_rng(item_seed)
            yield parameters, RandomStreams(rng, item_rng, trait_rng, self.within_correlation or 0.0)

    def simulate_cohort(
        self, simulate_group: Callable[[P, RandomStreams], Simulation], rng: np.random.Generator
    ) -> Simulation:
        """Call `simulate_group` for each group. With two groups, the tables have a `group` column."""
        simulations = [simulate_group(parameters, streams) for parameters, streams in self.iter_group_streams(rng)]
        return _concat_simulations(simulations, GROUP_COLUMN, GROUP_LABELS, prefix_ids=self.within_correlation is None)

    def build_key_columns(self, group_size: int, cohort_count: int = 1) -> list[pl.Series]:
        """Return the `listener` and `group` columns of `cohort_count` two-group cohorts, in simulation order."""
        row_indices = np.arange(2 * group_size * cohort_count) % (2 * group_size)
        listener_indices = row_indices if self.within_correlation is None else row_indices % group_size
        return [
            pl.Series("listener", listener_indices),
            pl.Series(GROUP_COLUMN, GROUP_LABELS).gather(row_indices // group_size),
        ]

    def count_listeners(self, group_size: int, cohort_count: int) -> int:
        """Validate `group_size` and `cohort_count`, and return the number of listeners to simulate in all groups."""
        return (
            validate_integer("listeners", group_size, 1, MAX_ROWS)
            * validate_integer("cohorts", cohort_count, 1, _MAX_COHORTS)
            * len(self.group_parameters)
        )

    def simulate_cohorts(
        self, simulate_group: Callable[[P, RandomStreams], Simulation], cohort_count: int, seed: int
    ) -> Simulation:
        """Simulate `cohort_count` cohorts with independent item effects.

        If `cohort_count` exceeds 1, the tables have a `cohort` column.
        """
        rng = create_rng(seed)
        simulations = [self.simulate_cohort(simulate_group, rng) for _ in range(cohort_count)]
        labels = [f"c{n:0{len(str(cohort_count))}}" for n in range(1, cohort_count + 1)]
        return _concat_simulations(simulations, "cohort", labels, prefix_ids=True)

    def describe_effect(self) -> str:
        first_effect, *other_effects = (parameters.describe_effect() for parameters in self.group_parameters)
        if not other_effects:
            return first_effect
        second_effect = "the same" if self.group_parameters[0] == self.group_parameters[1] else other_effects[0]
        if self.within_correlation is None:
            return f"{first_effect}, against {second_effect} in a second group"
        return (
            f"{first_effect}, against {second_effect} in a second condition "
            f"(listeners correlate by {self.within_correlation:g})"
        )


def _concat_simulations(
    simulations: list[Simulation], column: str, labels: Sequence[str], prefix_ids: bool
) -> Simulation:
    """Concatenate `simulations`, with `labels` in `column` and, if `prefix_ids`, before the listener IDs.

    A single simulation is returned unchanged.
    """
    if len(simulations) == 1:
        return simulations[0]

    def concat_tables(tables: list[pl.DataFrame]) -> pl.DataFrame:
        labelled_tables = (
            table.with_columns(pl.lit(label).alias(column)) for table, label in zip(tables, labels, strict=True)
        )
        table = pl.concat(labelled_tables, how="diagonal_relaxed")
        return table.with_columns(listener=pl.col(column) + "-" + pl.col("listener")) if prefix_ids else table

    return Simulation(
        concat_tables([simulation.trials for simulation in simulations]),
        concat_tables([simulation.truth for simulation in simulations]),
    )


def shift_logits(p: Floats, logits: Floats) -> Floats:
    """Add `logits` to `p` on the logit scale. Probabilities of 0 and 1 are unchanged."""
    odds_ratio = np.exp(logits)
    return np.asarray(p * odds_ratio / (1 + p * (odds_ratio - 1)))
