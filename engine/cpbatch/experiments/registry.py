"""The registry of experiments. No other experiment-independent module refers to a specific one."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from cpbatch.experiments.adaptation.experiment import EXPERIMENT as ADAPTATION
from cpbatch.experiments.adaptation.result import AdaptationResult
from cpbatch.experiments.discrimination.experiment import EXPERIMENT as DISCRIMINATION
from cpbatch.experiments.discrimination.result import DiscriminationResult
from cpbatch.experiments.identification.experiment import EXPERIMENT as IDENTIFICATION
from cpbatch.experiments.identification.result import IdentificationResult
from cpbatch.experiments.relation.cohort import analyse_cohort as finish_relation
from cpbatch.experiments.relation.result import RelationResult
from cpbatch.reporting.result import ReportSource, Result
from cpbatch.storage.result_directory import ResultDirectory
from cpbatch.storage.run_metadata import RELATION, RunMetadata

# The first entry is the default for commands that simulate.
EXPERIMENTS = {experiment.name: experiment for experiment in (DISCRIMINATION, IDENTIFICATION, ADAPTATION)}
# Keyed by `RunMetadata.experiment`, which is an experiment's name, or `RELATION` for the results of `relate`.
RESULT_CLASSES = {name: experiment.result_class for name, experiment in EXPERIMENTS.items()}
RESULT_CLASSES[RELATION] = RelationResult
COHORT_STEPS = {name: experiment.finish_cohort for name, experiment in EXPERIMENTS.items()}
COHORT_STEPS[RELATION] = finish_relation

if TYPE_CHECKING:

    class AnyResult(DiscriminationResult, IdentificationResult, AdaptationResult, RelationResult):
        """The static type of a result whose class depends on the input. It has the tables of every experiment."""

        LAZY_TABLES: ClassVar[Any]  # The base classes' tuples differ in length.

else:
    AnyResult = Result


def load_result(path: str | os.PathLike[str], expected_run: RunMetadata | None = None) -> AnyResult:
    """Load all tables in the result directory at `path`. `expected_run` is passed to `ResultDirectory.read_results`."""
    metadata, tables = ResultDirectory(Path(path)).read_results(expected_run=expected_run)
    return cast(AnyResult, RESULT_CLASSES[metadata.experiment](metadata, **tables))


def open_result_directory(path: str | os.PathLike[str]) -> ReportSource:
    """Open the result directory at `path`. Its largest tables are Parquet scans, and have no rows in the result."""
    directory = ResultDirectory(Path(path))
    metadata = directory.require_finished_run()
    result_class = RESULT_CLASSES[metadata.experiment]
    lazy_names = result_class.LAZY_TABLES
    frames = directory.open_tables(metadata, lazy_names)
    tables = {
        name: (frame.clear() if name in lazy_names else frame).collect(engine="in-memory")
        for name, frame in frames.items()
    }
    return ReportSource(result_class(metadata, **tables), {name: frames[name] for name in lazy_names if name in frames})
