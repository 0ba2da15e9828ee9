"""The public result class of the identification analysis."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import polars as pl

from cpbatch.experiments.identification.reporting.summary import build_summary
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.reporting.components import Summary
from cpbatch.reporting.result import Result
lazy from cpbatch.experiments.identification.reporting.page import build_report_contents
lazy from cpbatch.reporting.html_renderer import ReportContents


class IdentificationResult(IdentificationResultTables, Result):
    """The result of an identification analysis.

    docs/identification.md lists the columns. A group-level table is empty if the run did not compute it.

    Attributes
    ----------
    record : RunMetadata
        The settings, input files and cpbatch version of the run.
    listeners : polars.DataFrame
        One row per listener: trial count, position range, goodness of fit and `status`.
    fits : polars.DataFrame
        One row per listener and boundary: `location`, `width`, `slope` and lapse rates, with intervals.
    curves : polars.DataFrame
        One row per listener, position and label: the response count and the fitted probability.
    input : polars.DataFrame
        The clean input table.
    means : polars.DataFrame
        One row per group and boundary: the population model's location, width, slope and lapse rate, with intervals.
    mean_curves : polars.DataFrame
        One row per group, position and label: the mean proportion and the population model's curve.
    regression : polars.DataFrame
        The fixed effects of the mixed logistic regression of `Settings.formula`, one row per group, boundary and term.
    random_effects : polars.DataFrame
        The SDs and correlations of its random effects.
    effects : polars.DataFrame
        The tests of `Settings.compare` and `Settings.covariate`, one row per measure and term.
    comparisons : polars.DataFrame
        The contrasts of those terms, one row per measure and contrast.
    compared_values : polars.DataFrame
        Each listener's own estimate of each compared measure.
    """

    LAZY_TABLES: ClassVar[tuple[str, ...]] = ("curves", "input")

    def build_summary(self) -> Summary:
        return build_summary(self)

    def build_contents(self, lazy_tables: Mapping[str, pl.LazyFrame], listeners: Sequence[str]) -> ReportContents:
        return build_report_contents(self, lazy_tables, listeners)
