"""The plan of a power study, and the interface that each experiment implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import polars as pl

from cpbatch.numeric.parallel import ThreadPool
from cpbatch.power.cohorts import CohortSpec, SimulationParameters
from cpbatch.power.table import PowerTableSpec
from cpbatch.settings import MAX_POSITIONS, Settings, validate_integer
from cpbatch.stats.effects import Row
from cpbatch.storage.simulation import validate_design_size

type DesignPoint = Mapping[str, int]  # Per-listener design sizes, such as positions and repetitions.


@dataclass(frozen=True, kw_only=True)
class PowerPlan[P: SimulationParameters]:
    """The validated options of a power study."""

    cohort: CohortSpec[P]
    designs: Sequence[DesignPoint]
    group_sizes: Sequence[int]  # Listeners per group.
    simulation_count: int  # Per design.
    measures: Sequence[str]  # Measures compared between two groups; empty for one group.
    primary_measures: Sequence[str]  # Those of `measures` over which the finding corrects its p values.
    settings: Settings

    @property
    def parameters(self) -> P:
        return self.cohort.group_parameters[0]

    def create_rng(self, design: DesignPoint, group_size: int, simulation_index: int) -> np.random.Generator:
        """Create a generator that depends only on the seed and the arguments, not on the shard."""
        return np.random.default_rng([self.settings.seed, *design.values(), group_size, simulation_index])


class PilotEstimate(NamedTuple):
    """The simulation parameters and design estimated from the results of a run."""

    parameters: SimulationParameters
    design: Mapping[str, Sequence[int]]


class PowerPlanner[P: SimulationParameters](ABC):
    """An experiment's power analysis. Each experiment's `power.py` defines one subclass."""

    parameter_class: ClassVar[type[SimulationParameters]]
    default_grid: ClassVar[Mapping[str, Sequence[int]]]  # Default values of each design dimension and of `listeners`.
    default_simulation_count: ClassVar[int] = 200  # For a study of one group.
    min_listeners: ClassVar[int] = 1
    min_positions: ClassVar[int] = 4
    log_measures: ClassVar[Sequence[str]] = ()  # The measures that are compared as logarithms.

    def build_parameters(self, options: Mapping[str, Any]) -> SimulationParameters:
        """Build the simulation parameters from `options`."""
        return self.parameter_class(**options)

    def adjust_settings(self, settings: Settings, cohort: CohortSpec[P]) -> Settings:
        """Return the default `settings` adjusted to `cohort`."""
        return settings

    def count_trials(self, design: DesignPoint, listener_count: int) -> int:
        """Return the trials per listener. Raise `InputError` if `design` cannot be simulated for `listener_count`."""
        position_count = validate_integer("positions", design["positions"], self.min_positions, MAX_POSITIONS)
        validate_design_size(listener_count, position_count, design["repetitions"])
        return position_count * design["repetitions"]

    @abstractmethod
    def estimate_from_pilot(self, result: Any, directory: str) -> PilotEstimate:
        """Estimate the parameters and design from `result`, a run of this experiment stored in `directory`."""

    @abstractmethod
    def list_measures(self, cohort: CohortSpec[P], settings: Settings) -> Sequence[str]:
        """Return the names of the measures that --compare tests."""

    def list_primary_measures(self, cohort: CohortSpec[P], settings: Settings) -> Sequence[str]:
        """Return the names of the measures that the finding tests without --measure."""
        return self.list_measures(cohort, settings)

    def describe_subsets(self, plan: PowerPlan[P]) -> str:
        """Return a phrase for the subsets of a cohort that are tested separately, or "" if there is only one."""
        return ""

    @abstractmethod
    def estimate_milliseconds(self, plan: PowerPlan[P]) -> float:
        """Estimate the duration of one simulation of one design, over all group sizes."""

    @abstractmethod
    def build_table_spec(self, plan: PowerPlan[P]) -> PowerTableSpec:
        """Return the table specification for a study of one group."""

    @abstractmethod
    def simulate_outcomes(
        self, plan: PowerPlan[P], design: DesignPoint, simulation_indices: Sequence[int], thread_pool: ThreadPool
    ) -> pl.DataFrame:
        """Simulate one group. Return the columns `listeners` (the group size), `simulation`, and each metric."""

    @abstractmethod
    def simulate_tests(
        self,
        plan: PowerPlan[P],
        design: DesignPoint,
        group_size: int,
        simulation_indices: Sequence[int],
        thread_pool: ThreadPool,
    ) -> Iterator[tuple[int, Sequence[Row]]]:
        """Yield the simulation index and the rows of `comparisons`, for each subset that a run tests separately.

        A subset is, for example, a boundary or a test stop. Only the values needed for `plan.measures` are computed.
        """
