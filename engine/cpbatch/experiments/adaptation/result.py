"""The public result class of the adaptation analysis."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import polars as pl

from cpbatch.experiments.adaptation.reporting.summary import build_summary
from cpbatch.experiments.adaptation.tables import AdaptationResultTables
from cpbatch.reporting.components import Summary
from cpbatch.reporting.result import Result
lazy from cpbatch.experiments.adaptation.reporting.page import build_report_contents
lazy from cpbatch.reporting.html_renderer import ReportContents


class AdaptationResult(AdaptationResultTables, Result):
    """The result of an adaptation analysis.

    docs/adaptation.md lists the columns. A group-level table is empty if the run did not compute it.

    Attributes
    ----------
    record : RunMetadata
        The settings, input files and cpbatch version of the run.
    listeners : polars.DataFrame
        One row per listener and test stop: condition, trial count, signal detection measures and `status`.
    cohort : polars.DataFrame
        One row per test stop: the test of generalisation, and the median listener's parameters.
    models : polars.DataFrame
        One row per test stop and model: the fit to the pooled responses, with its BIC.
    fits : polars.DataFrame
        As `models`, for each listener.
    beliefs : polars.DataFrame
        The mean and SD of the belief about the talker's mean VOT, per listener, block and stop.
    regression : polars.DataFrame
        The fixed effects of the mixed logistic regressions, one row per term.
    random_effects : polars.DataFrame
        The SDs and correlations of their random effects.
    detection : polars.DataFrame
        The mean and t test of each signal detection measure, per test stop and condition.
    rank_order : polars.DataFrame
        Counts and tests of the choices that preserve the rank order of the stops.
    left_out : polars.DataFrame
        The analyses that could not run, with the `reason`.
    input : polars.DataFrame
        The clean input table.
    effects : polars.DataFrame
        The test of each factor, covariate and interaction, one row per measure and term.
    comparisons : polars.DataFrame
        The tests of `Settings.compare` and `Settings.covariate`, one row per measure and contrast.
    compared_values : polars.DataFrame
        Each listener's value of each compared measure.
    """

    LAZY_TABLES: ClassVar[tuple[str, ...]] = ("input", "fits", "beliefs", "random_effects")

    def build_summary(self) -> Summary:
        return build_summary(self)

    def build_contents(self, lazy_tables: Mapping[str, pl.LazyFrame], listeners: Sequence[str]) -> ReportContents:
        return build_report_contents(self, lazy_tables, listeners)
