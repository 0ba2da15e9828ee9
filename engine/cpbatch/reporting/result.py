"""The base class of results, and the assembly of their report."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import polars as pl
lazy from matplotlib.figure import Figure

from cpbatch.formatting import is_simulated_cohort
from cpbatch.reporting.components import Summary
from cpbatch.storage.tables import ResultTables
lazy from cpbatch.reporting.html_renderer import ReportContents, render_html
lazy from cpbatch.reporting.matplotlib_renderer import FigureCollection


class Result(ResultTables, ABC):
    """The base class of each experiment's result, whose fields are its tables."""

    LAZY_TABLES: ClassVar[tuple[str, ...]]  # Names of the large tables, which the summary does not read.

    @abstractmethod
    def build_summary(self) -> Summary:
        """Build the structured form of `summary`.

        Returns
        -------
        Summary
            The findings and detail tables, for the terminal and the HTML report.
        """

    def summary(self, verbose: bool = True) -> str:
        """Return the findings as text.

        Parameters
        ----------
        verbose : bool, default True
            Whether to include the detail tables, as ``cpbatch run --verbose`` does.

        Returns
        -------
        str
            The text that ``cpbatch run`` prints.
        """
        return self.build_summary().to_text(verbose)

    @abstractmethod
    def build_contents(self, lazy_tables: Mapping[str, pl.LazyFrame], listeners: Sequence[str]) -> ReportContents:
        """Build the contents of the HTML report.

        Parameters
        ----------
        lazy_tables : mapping of str to polars.LazyFrame
            The tables named in `LAZY_TABLES`.
        listeners : sequence of str
            IDs of the listeners to show first and in detail.

        Returns
        -------
        ReportContents
            The charts, the listener table and the methods paragraph.

        Raises
        ------
        InputError
            If an ID in `listeners` is not in the result.
        """

    def figures(self, listeners: Sequence[str] = ()) -> Mapping[str, Figure]:
        """Return the figures of the report, for editing or saving.

        Parameters
        ----------
        listeners : sequence of str, optional
            IDs of the listeners to plot in individual figures. By default, those that the report shows in detail.

        Returns
        -------
        mapping of str to matplotlib.figure.Figure
            The figures by name, as listed in docs/report.md. Each access renders a new figure.

        Raises
        ------
        InputError
            If an ID in `listeners` is not in the result.
        """
        return ReportSource.from_result(self).build_figures(listeners)

    def _repr_html_(self) -> str:
        return render_html(
            "notebook.html", self, self.build_summary(), ReportSource.from_result(self).build_contents(())
        )


class ReportSource(NamedTuple):
    """The input of a report: a result whose large tables are lazy frames, which can remain on disk."""

    result: Result
    lazy_tables: Mapping[str, pl.LazyFrame]

    @classmethod
    def from_result(cls, result: Result) -> ReportSource:
        return cls(result, {name: getattr(result, name).lazy() for name in result.LAZY_TABLES})

    def build_contents(self, listeners: Sequence[str]) -> ReportContents:
        return self.result.build_contents(self.lazy_tables, [listeners] if isinstance(listeners, str) else listeners)

    def build_figures(self, listeners: Sequence[str]) -> Mapping[str, Figure]:
        contents = self.build_contents(listeners)
        charts = [
            *contents.lead_charts,
            *(chart for section in contents.sections for chart in section.charts),
            *contents.build_extra_charts(),
            *contents.build_listener_table().exported_charts,
        ]
        return FigureCollection(charts, is_simulated_cohort(self.result.listeners))

    def with_axis(self, axis: str | None) -> ReportSource:
        """Return a copy whose continuum label is `axis`, or the run's label if `axis` is None."""
        return self._replace(result=replace(self.result, record=self.result.record.with_axis(axis)))
