"""Public functions that write the HTML report and the figure files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

lazy from matplotlib.figure import Figure

from cpbatch.errors import InputError, Option
from cpbatch.experiments.registry import open_result_directory
from cpbatch.fork_guard import add_fork_guard
from cpbatch.reporting.figure_formats import FigureFormat
from cpbatch.reporting.html_renderer import render_html
from cpbatch.reporting.result import ReportSource, Result
from cpbatch.storage.atomic import open_atomic
from cpbatch.storage.ownership import (
    ReportState,
    add_checksum_header,
    get_report_state,
    open_tracked_output,
    remove_report,
    validate_output_paths,
)
from cpbatch.storage.result_directory import ResultDirectory
lazy from cpbatch.reporting.matplotlib_renderer import encode_figure

type ResultOrPath = Result | str | os.PathLike[str]


@add_fork_guard
def write_report(
    results: ResultOrPath,
    output: str | os.PathLike[str] | None = None,
    *,
    listeners: Sequence[str] = (),
    axis: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the HTML report of an analysis.

    Parameters
    ----------
    results : result, str or path-like
        The return value of `run`, `relate` or `load`, or a result directory.
    output : str or path-like, optional
        The path of the report. By default, report.html in the result directory; required for an in-memory result.
    listeners : sequence of str, optional
        IDs of the listeners to show first and in detail, regardless of cohort size.
    axis : str, optional
        The label of the continuum, such as ``"VOT (ms)"``. By default, that of the run.
    overwrite : bool, default False
        Whether to replace an edited report. A file that cpbatch did not write also requires an explicit `output`.

    Returns
    -------
    pathlib.Path
        The path of the report.

    Raises
    ------
    InputError
        If the result directory is unreadable, an ID in `listeners` is unknown, or `output` is missing or must not be
        replaced.

    Examples
    --------
    >>> result = cpbatch.run(cpbatch.simulate_identification(3).trials)
    >>> cpbatch.write_report(result, "labelling.html", axis="VOT (ms)").name
    'labelling.html'
    """
    return write_report_files(results, output, listeners, overwrite=overwrite, axis=axis)[0]


@add_fork_guard
def figures(results: ResultOrPath, listeners: Sequence[str] = (), *, axis: str | None = None) -> Mapping[str, Figure]:
    """Return the figures of an analysis, for editing or saving.

    Parameters
    ----------
    results : result, str or path-like
        The return value of `run`, `relate` or `load`, or a result directory.
    listeners : sequence of str, optional
        IDs of the listeners to plot in individual figures. By default, those that the report shows in detail.
    axis : str, optional
        The label of the continuum, such as ``"VOT (ms)"``. By default, that of the run.

    Returns
    -------
    mapping of str to matplotlib.figure.Figure
        The figures by name, as listed in docs/report.md. Each access renders a new figure.

    Raises
    ------
    InputError
        If the result directory is unreadable, or an ID in `listeners` is unknown.

    Examples
    --------
    >>> result = cpbatch.run(cpbatch.simulate_identification(3).trials)
    >>> figure = cpbatch.figures(result, axis="VOT (ms)")["means"]
    >>> figure.axes[0].get_xlabel()
    'VOT (ms)'
    """
    return _open_source(results).with_axis(axis).build_figures(listeners)


def write_report_files(
    results: ResultOrPath,
    output: str | os.PathLike[str] | None = None,
    listeners: Sequence[str] = (),
    figure_directory: str | os.PathLike[str] | None = None,
    format: FigureFormat = "pdf",
    overwrite: bool = False,
    axis: str | None = None,
) -> list[Path]:
    """Write the report and, with `figure_directory`, one file per figure. Return the paths, the report's first."""
    if format not in get_args(FigureFormat):
        raise InputError(t"{Option('format')} is {format!r}; give pdf, svg or png.")
    has_explicit_output = output is not None
    if output is None:
        if not isinstance(results, str | os.PathLike):
            raise InputError(
                t"These results have no directory. Give the report's path, as in {Option('output', 'report.html')}."
            )
        output = ResultDirectory(Path(results)).report_path
    report_path, source = Path(output), _open_source(results).with_axis(axis)
    state = get_report_state(report_path)
    if state is ReportState.EDITED and not overwrite:
        raise InputError(
            t"{report_path} has been edited. Choose another name with {Option('output')}, or add "
            t"{Option('overwrite', True)}."
        )
    if state is ReportState.FOREIGN and not (has_explicit_output and overwrite):
        raise InputError(
            t"{report_path} is not a report that cpbatch wrote. Move it, or choose another name with "
            t"{Option('output')}."
        )
    contents = source.build_contents(listeners)
    figures_by_name = {} if figure_directory is None else source.build_figures(listeners)
    figure_paths = {name: Path(figure_directory or ".", f"{name}.{format}") for name in figures_by_name}
    validate_output_paths(figure_paths.values(), overwrite)
    html = render_html("page.html", source.result, source.result.build_summary(), contents)
    if state is ReportState.UNVERIFIABLE:
        remove_report(report_path, overwrite)
    with open_atomic(report_path, overwrite=True) as stream:
        stream.write(add_checksum_header(html.encode(errors="replace")))
    for name, path in figure_paths.items():
        with open_tracked_output(path, overwrite) as stream:
            stream.write(encode_figure(figures_by_name[name], format))
    return [report_path, *figure_paths.values()]


def _open_source(results: ResultOrPath) -> ReportSource:
    return ReportSource.from_result(results) if isinstance(results, Result) else open_result_directory(results)
