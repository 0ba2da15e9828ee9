"""The `relate` and `report` commands, which read result directories."""

from pathlib import Path
from typing import Annotated

import typer

import cpbatch
from cpbatch import InputError
from cpbatch.reporting.figure_formats import FigureFormat
from cpbatch_cli import options
from cpbatch_cli.console import handle_cli_errors, limit_threads, print_results, run_interruptibly, show_progress
lazy from cpbatch.api.report import write_report_files


def relate_results(
    labels: Annotated[Path, typer.Argument(metavar="LABELS-DIR", help="The results of an identification run.")],
    pairs: Annotated[Path, typer.Argument(metavar="PAIRS-DIR", help="The results of a discrimination run.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The result folder.")] = Path(
        "relate-results"
    ),
    compare: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Test whether these groups or conditions differ. May be given twice."),
    ] = None,
    covariate: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Relate each measure to this number. May be repeated.")
    ] = None,
    measure: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A primary measure: the finding tests only these. May be repeated."),
    ] = None,
    distance: Annotated[
        float | None, typer.Option(help="How far apart a pair's sounds are, if the discrimination input did not say.")
    ] = None,
    axis: options.Axis = None,
    verbose: options.Verbose = False,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    no_report: options.NoReport = False,
    jobs: options.Jobs = None,
) -> None:
    """Test whether perception is categorical: set discrimination against what the listeners' labelling predicts."""
    with handle_cli_errors():
        with show_progress() as progress:
            run_interruptibly(
                lambda: cpbatch.relate(
                    labels,
                    pairs,
                    output=output,
                    compare=compare or (),
                    covariate=covariate or (),
                    measure=measure or (),
                    distance=distance,
                    seed=seed,
                    overwrite=overwrite,
                    jobs=jobs,
                    report=not no_report,
                    axis=axis,
                    progress=progress,
                ),
                jobs,
            )
        print_results(output, verbose)


def write_report(
    folder: options.ResultDirectoryArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: report.html, in the result folder.")
    ] = None,
    listener: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Show this listener first, in detail. May be repeated.")
    ] = None,
    axis: options.Axis = None,
    figures: Annotated[Path | None, typer.Option(metavar="DIR", help="Also save each figure in this folder.")] = None,
    format: Annotated[FigureFormat | None, typer.Option(help="Of the figures. Default: pdf.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an edited page, and earlier figure files.")
    ] = False,
) -> None:
    """Write report.html from a result folder, and figure files for a journal."""
    with handle_cli_errors():
        if format and figures is None:
            raise InputError("--format is for figure files. Name their folder with --figures DIR.")
        limit_threads(None)
        for path in write_report_files(folder, output, listener or (), figures, format or "pdf", overwrite, axis):
            typer.echo(path)
