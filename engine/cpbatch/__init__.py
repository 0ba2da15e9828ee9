"""cpbatch fits speech-perception models to many listeners at once.

The names below are imported on first use, so that --help loads neither Numba nor Polars.
"""

from cpbatch import fork_guard  # noqa: F401 (registers its at-fork handler)
from cpbatch.errors import InputError
from cpbatch.io.options import Reading
from cpbatch.settings import Population, Settings
from cpbatch.version import __version__
lazy from cpbatch.api.benchmark import run_benchmark
lazy from cpbatch.api.check import Check, check
lazy from cpbatch.api.power import (
    power_adaptation,
    power_discrimination,
    power_from_results,
    power_identification,
    power_to_folder,
)
lazy from cpbatch.api.relate import relate, simulate_both
lazy from cpbatch.api.report import figures, write_report
lazy from cpbatch.api.run import load, merge, run, run_to_folder, status, summarise
lazy from cpbatch.benchmark.result import Benchmark
lazy from cpbatch.design.builders import Design, design_discrimination, design_identification
lazy from cpbatch.execution.persistence import Status
lazy from cpbatch.experiments.adaptation.population import Belief, belief_after
lazy from cpbatch.experiments.adaptation.result import AdaptationResult
lazy from cpbatch.experiments.adaptation.simulation import simulate_adaptation, simulate_stimuli
lazy from cpbatch.experiments.discrimination.result import DiscriminationResult
lazy from cpbatch.experiments.discrimination.simulation import simulate_discrimination
lazy from cpbatch.experiments.identification.result import IdentificationResult
lazy from cpbatch.experiments.identification.simulation import simulate_identification
lazy from cpbatch.experiments.relation.result import RelationResult
lazy from cpbatch.experiments.relation.simulation import BothTasks
lazy from cpbatch.power.result import Power, load_power
lazy from cpbatch.storage.export import export
lazy from cpbatch.storage.simulation import Simulation

__all__ = [
    "AdaptationResult",
    "Belief",
    "Benchmark",
    "BothTasks",
    "Check",
    "Design",
    "DiscriminationResult",
    "IdentificationResult",
    "InputError",
    "Population",
    "Power",
    "Reading",
    "RelationResult",
    "Settings",
    "Simulation",
    "Status",
    "__version__",
    "belief_after",
    "check",
    "design_discrimination",
    "design_identification",
    "export",
    "figures",
    "load",
    "load_power",
    "merge",
    "power_adaptation",
    "power_discrimination",
    "power_from_results",
    "power_identification",
    "power_to_folder",
    "relate",
    "run",
    "run_benchmark",
    "run_to_folder",
    "simulate_adaptation",
    "simulate_both",
    "simulate_discrimination",
    "simulate_identification",
    "simulate_stimuli",
    "status",
    "summarise",
    "write_report",
]
