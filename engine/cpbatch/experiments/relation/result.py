"""The public result class of the relation analysis."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import polars as pl

from cpbatch.experiments.relation.reporting.summary import build_summary
from cpbatch.experiments.relation.tables import RelationResultTables
from cpbatch.reporting.components import Summary
from cpbatch.reporting.result import Result
lazy from cpbatch.experiments.relation.reporting.page import build_report_contents
lazy from cpbatch.reporting.html_renderer import ReportContents


class RelationResult(RelationResultTables, Result):
    """The result of `cpbatch.relate`.

    docs/relate.md lists the columns. A group-level table is empty if the run did not compute it.

    Attributes
    ----------
    record : RunMetadata
        The settings, input files and cpbatch version of the run.
    listeners : polars.DataFrame
        One row per listener: `categoricity` and its test, obtained and predicted rates, and `status`.
    boundaries : polars.DataFrame
        One row per listener and labelling boundary: its location, the discrimination peak and the advantage.
    fits : polars.DataFrame
        One row per listener and baseline shape: the terms of the categoricity estimate.
    curves : polars.DataFrame
        One row per listener and pair: the obtained, predicted and fitted rates.
    labelling : polars.DataFrame
        One row per listener, boundary and stimulus: the proportion of labels above the boundary.
    means : polars.DataFrame
        One row per group, measure and boundary: the mean with its interval and test.
    effects : polars.DataFrame
        The test of each factor, covariate and interaction, one row per measure and term.
    comparisons : polars.DataFrame
        The tests of `Settings.compare` and `Settings.covariate`, one row per measure and contrast.
    compared_values : polars.DataFrame
        Each listener's value of each compared measure.
    """

    LAZY_TABLES: ClassVar[tuple[str, ...]] = ("curves", "labelling")

    def build_summary(self) -> Summary:
        return build_summary(self)

    def build_contents(self, lazy_tables: Mapping[str, pl.LazyFrame], listeners: Sequence[str]) -> ReportContents:
        return build_report_contents(self, lazy_tables, listeners)
