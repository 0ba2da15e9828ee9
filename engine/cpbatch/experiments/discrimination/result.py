"""The public result class of the discrimination analysis."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import polars as pl

from cpbatch.errors import InputError
from cpbatch.experiments.discrimination.fitting.estimates import compute_smoothed_curves
from cpbatch.experiments.discrimination.fitting.series import build_series_arrays, get_series_keys
from cpbatch.experiments.discrimination.reporting.summary import build_summary
from cpbatch.experiments.discrimination.tables import CURVE_COLUMNS, DiscriminationResultTables, extract_estimates
from cpbatch.reporting.components import Summary
from cpbatch.reporting.result import Result
lazy from cpbatch.experiments.discrimination.reporting.page import build_report_contents
lazy from cpbatch.reporting.html_renderer import ReportContents


class DiscriminationResult(DiscriminationResultTables, Result):
    """The result of a discrimination analysis.

    docs/discrimination.md lists the columns. A group-level table is empty if the run did not compute it.

    Attributes
    ----------
    record : RunMetadata
        The settings, input files and cpbatch version of the run.
    listeners : polars.DataFrame
        One row per listener: trial counts, the number of `peaks` with evidence, goodness of fit and `status`.
    fits : polars.DataFrame
        One row per listener and number of peaks: baseline, log-likelihood, tests and whether it is `selected`.
    peaks : polars.DataFrame
        One row per peak of each model: `location`, `width` and `height`, with intervals for the selected peaks.
    curves : polars.DataFrame
        One row per listener and position: response counts, the smoothed rate, the fit and d′.
    input : polars.DataFrame
        The clean input table.
    classes : polars.DataFrame
        The cohort model's proportion of listeners with each number of peaks.
    boundaries : polars.DataFrame
        The cohort model's mean location, width and height of each boundary in each class.
    pooled_fits, pooled_peaks, pooled_curves : polars.DataFrame
        As `fits`, `peaks` and `curves`, for each group's pooled responses.
    order : polars.DataFrame
        The effect of presentation order in each group.
    effects : polars.DataFrame
        The test of each factor, covariate and interaction, one row per measure and term.
    comparisons : polars.DataFrame
        The tests of `Settings.compare` and `Settings.covariate`, one row per measure and contrast.
    compared_values : polars.DataFrame
        Each listener's value of each compared measure.
    compared_fits, compared_peaks, compared_curves : polars.DataFrame
        As the pooled tables, for each level of `Settings.compare`.
    advantage : polars.DataFrame
        Each group's between-category advantage at `Settings.boundary`.
    """

    LAZY_TABLES: ClassVar[tuple[str, ...]] = ("curves", "input")

    def build_summary(self) -> Summary:
        return build_summary(self)

    def build_contents(self, lazy_tables: Mapping[str, pl.LazyFrame], listeners: Sequence[str]) -> ReportContents:
        return build_report_contents(self, lazy_tables["curves"], listeners)

    def model_curves(self, listener: str, peaks: int, smoothing: float | None = None) -> pl.DataFrame:
        """Return a listener's curves under one model, whether or not that model was selected.

        Parameters
        ----------
        listener : str
            The listener's ID.
        peaks : int
            The model's number of peaks.
        smoothing : float, optional
            The SD of the smoothing kernel, in the units of the positions. By default, that of the run.

        Returns
        -------
        polars.DataFrame
            The listener's rows of `curves`, with `smoothed`, `fit` and `smoothed_fit` recomputed.

        Raises
        ------
        InputError
            If `fits` has no row for `listener` and `peaks`, or `smoothing` is invalid.

        Examples
        --------
        >>> trials = cpbatch.simulate_discrimination(1, positions=20).trials
        >>> result = cpbatch.run(trials, cpbatch.Settings(max_peaks=1, fit_only=True))
        >>> result.model_curves(result.listeners["listener"][0], peaks=1).select("position", "fit").shape
        (20, 2)
        """
        settings = self.record.settings
        keys = get_series_keys(self.curves, settings)
        model_filter = (pl.col("listener") == listener) & (pl.col("peaks") == peaks)
        fits = self.fits.filter(model_filter)
        if fits.is_empty():
            raise InputError(
                f"Listener {listener!r} has no model with {peaks} peaks. See `fits` for the fitted models."
            )
        if smoothing is not None:
            settings = replace(settings, smoothing=smoothing)
        rows = self.curves.join(fits, on=keys, how="semi", nulls_equal=True, maintain_order="left")
        estimates = extract_estimates(fits, self.peaks.filter(model_filter))
        _, arrays = build_series_arrays(rows, settings)
        curves = compute_smoothed_curves(arrays, estimates, np.full(fits.height, peaks), settings.smoothing)
        return rows.with_columns(map(pl.Series, CURVE_COLUMNS, curves, strict=True))
