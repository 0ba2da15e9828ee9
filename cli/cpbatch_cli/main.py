"""The Typer application and its top-level commands."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

import cpbatch
from cpbatch.settings import ExportFormat
from cpbatch.storage.atomic import raise_if_existing
from cpbatch_cli import options
from cpbatch_cli.analysis_options import READING_OPTIONS, SETTINGS_OPTIONS, ByOption
from cpbatch_cli.console import (
    handle_cli_errors,
    limit_threads,
    print_results,
    print_shard_finished,
    run_interruptibly,
    show_progress,
)
from cpbatch_cli.design import design_app
from cpbatch_cli.options import GroupedCommand, collect_options
from cpbatch_cli.power import run_power_study
from cpbatch_cli.result_commands import relate_results, write_report
from cpbatch_cli.simulate import simulate_app

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(simulate_app, name="simulate")
app.add_typer(design_app, name="design")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"cpbatch {cpbatch.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Fit speech-perception models to many listeners at once."""


@app.command("run", cls=GroupedCommand)
@collect_options("settings", cpbatch.Settings, SETTINGS_OPTIONS)
@collect_options("reading", cpbatch.Reading, READING_OPTIONS)
def run_analysis(
    inputs: options.Inputs,
    settings: cpbatch.Settings,
    reading: cpbatch.Reading,
    output: options.OutputDirectory = None,
    overwrite: options.Overwrite = False,
    no_report: options.NoReport = False,
    axis: options.Axis = None,
    verbose: options.Verbose = False,
    jobs: options.Jobs = None,
    shard: options.Shard = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Analyse every listener of an experiment, and write the tables and the report."""
    with handle_cli_errors():
        output_directory = output or _get_default_output_directory(inputs[0])
        with show_progress() as progress:
            run_interruptibly(
                lambda: cpbatch.run_to_folder(
                    inputs,
                    output_directory,
                    settings,
                    reading=reading,
                    overwrite=overwrite,
                    jobs=jobs,
                    shard=shard,
                    scheduler=scheduler,
                    report=not no_report,
                    axis=axis,
                    progress=progress,
                ),
                jobs,
            )
        if shard is None:
            print_results(output_directory, verbose)
        else:
            print_shard_finished(output_directory)


def _get_default_output_directory(input_path: Path) -> Path:
    """Return STEM-results, from the stem of `input_path` or, for a glob, of the directory that it searches."""
    while not input_path.exists() and re.search(r"[*?\[]", str(input_path)):
        input_path = input_path.parent
    return Path(f"{Path(os.path.normpath(input_path.absolute())).stem}-results")


@app.command("check", cls=GroupedCommand)
@collect_options("reading", cpbatch.Reading, READING_OPTIONS)
def check_input(
    inputs: options.Inputs,
    reading: cpbatch.Reading,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save it as clean Parquet.")
    ] = None,
    overwrite: options.Overwrite = False,
    by: ByOption = None,
) -> None:
    """Show how the input is read, and fit nothing."""
    with handle_cli_errors():
        limit_threads(None)
        check_result = cpbatch.check(inputs, reading, by=tuple(by or ()))
        if output:
            check_result.save(output, overwrite=overwrite)
        typer.echo(check_result.summary())


@app.command("status")
def show_status(folder: options.ResultDirectoryArgument) -> None:
    """Show what is finished, and which shards are missing."""
    with handle_cli_errors():
        limit_threads(None)
        typer.echo(cpbatch.status(folder).summary())


@app.command("merge")
def merge_shards(
    folder: options.ResultDirectoryArgument,
    jobs: options.Jobs = None,
    no_report: options.NoReport = False,
    verbose: options.Verbose = False,
) -> None:
    """Join finished shards into the usual results."""
    with handle_cli_errors():
        run_interruptibly(lambda: cpbatch.merge(folder, jobs=jobs, report=not no_report), jobs)
        print_results(folder, verbose)


app.command("relate")(relate_results)
app.command("report")(write_report)
app.command("power", cls=GroupedCommand)(run_power_study)


@app.command("export")
def export_tables(
    folder: options.ResultDirectoryArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR|FILE.xlsx", help="Default: export, in the result folder."),
    ] = None,
    format: Annotated[ExportFormat | None, typer.Option(help="Default: both.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write the result tables as CSV and xlsx."""
    with handle_cli_errors():
        limit_threads(None)
        for path in cpbatch.export(folder, output, format=format, overwrite=overwrite):
            typer.echo(path)


@app.command("benchmark")
def run_benchmark(
    file: Annotated[
        Path | None, typer.Argument(metavar="[INPUT]", help="Default: the example's 62 simulated listeners.")
    ] = None,
    by: ByOption = None,
    jobs: options.Jobs = None,
    full: Annotated[
        bool, typer.Option("--full", help="Also time the paper's climb, and one core against all.")
    ] = False,
    rivals: Annotated[
        bool, typer.Option("--rivals", help="Also time stronger optimisers, at more and more starts.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="As --rivals, and plot time against quality.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Time this engine beside SciPy, psignifit or lme4 on the same data, and compare the optima reached."""
    with handle_cli_errors():
        limit_threads(jobs)
        raise_if_existing([plot] if plot else [], overwrite)
        result = cpbatch.run_benchmark(file, by=tuple(by or ()), jobs=jobs, rivals=rivals or bool(plot), full=full)
        typer.echo(result.summary())
        if plot:
            result.save_plot(plot, overwrite=overwrite)
