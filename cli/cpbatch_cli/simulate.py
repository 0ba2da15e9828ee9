"""The `simulate` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

import cpbatch
from cpbatch_cli import options
from cpbatch_cli.console import handle_cli_errors
from cpbatch_cli.options import GroupedCommand, collect_options
from cpbatch_cli.simulation_options import (
    ADAPTATION_OPTIONS,
    BOTH_TASKS_OPTIONS,
    DISCRIMINATION_OPTIONS,
    IDENTIFICATION_OPTIONS,
    parse_listener_options,
)
lazy from cpbatch.storage.simulation import save_table

simulate_app = typer.Typer(no_args_is_help=True, help="Make a simulated cohort with known truth.")
CohortsOption = Annotated[
    int, typer.Option(help="Repeat the whole experiment, and number the repeats in a column cohort.")
]


@simulate_app.command("discrimination", cls=GroupedCommand)
@collect_options("listener_parameters", parse_listener_options, DISCRIMINATION_OPTIONS)
def simulate_discrimination(
    listener_parameters: dict[str, Any],
    output: options.OutputFile,
    listeners: Annotated[
        int, typer.Option(help="They have 0, 1 and 2 peaks in turn, unless --baseline is given.")
    ] = 62,
    positions: Annotated[int, typer.Option(help="Stimulus pairs along the continuum.")] = 130,
    repetitions: Annotated[int, typer.Option(help="Trials at each position.")] = 2,
    cohorts: CohortsOption = 1,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Simulate same/different answers, by default in Boersma & Chládková's design."""
    with handle_cli_errors():
        cohort = cpbatch.simulate_discrimination(
            listeners, positions=positions, repetitions=repetitions, cohorts=cohorts, seed=seed, **listener_parameters
        )
        _save_simulation(cohort, output, overwrite)


@simulate_app.command("identification", cls=GroupedCommand)
@collect_options("listener_parameters", parse_listener_options, IDENTIFICATION_OPTIONS)
def simulate_identification(
    listener_parameters: dict[str, Any],
    output: options.OutputFile,
    listeners: Annotated[int, typer.Option(help="Each differs a little from the typical listener.")] = 62,
    positions: Annotated[int, typer.Option(help="Sounds along the continuum, numbered from 1.")] = 9,
    repetitions: Annotated[int, typer.Option(help="Trials at each position.")] = 10,
    cohorts: CohortsOption = 1,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Simulate labels for the sounds of a continuum."""
    with handle_cli_errors():
        cohort = cpbatch.simulate_identification(
            listeners, positions=positions, repetitions=repetitions, cohorts=cohorts, seed=seed, **listener_parameters
        )
        _save_simulation(cohort, output, overwrite)


@simulate_app.command("both", cls=GroupedCommand)
@collect_options("listener_parameters", parse_listener_options, BOTH_TASKS_OPTIONS)
def simulate_both(
    listener_parameters: dict[str, Any],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="NAME.parquet or NAME.csv, which names three files.")
    ],
    listeners: Annotated[int, typer.Option(help="Each does both tasks.")] = 24,
    positions: Annotated[int, typer.Option(help="Sounds along the continuum.")] = 11,
    repetitions: Annotated[int, typer.Option(help="Trials of each sound, and of each pair.")] = 20,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Simulate labelling and discrimination by the same listeners, for relate."""
    with handle_cli_errors():
        cohort = cpbatch.simulate_both(
            listeners, positions=positions, repetitions=repetitions, seed=seed, **listener_parameters
        )
        _save_simulation(cohort, output, overwrite)


@simulate_app.command("adaptation", cls=GroupedCommand)
@collect_options("listener_parameters", parse_listener_options, ADAPTATION_OPTIONS)
def simulate_adaptation(
    listener_parameters: dict[str, Any],
    output: options.OutputFile,
    listeners: Annotated[int, typer.Option(help="They take long and short, test p and test k in turn.")] = 48,
    blocks: Annotated[int, typer.Option(help="Each has 54 exposures and 27 test pairs.")] = 7,
    cohorts: CohortsOption = 1,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Simulate adaptation to a talker's VOT, by default in Chodroff, Golden & Wilson's design."""
    with handle_cli_errors():
        cohort = cpbatch.simulate_adaptation(
            listeners, blocks=blocks, cohorts=cohorts, seed=seed, **listener_parameters
        )
        _save_simulation(cohort, output, overwrite)


@simulate_app.command("stimuli")
def simulate_stimuli(output: options.OutputFile, seed: options.Seed = 0, overwrite: options.Overwrite = False) -> None:
    """Draw the VOTs of the 162 stimuli for an adaptation experiment."""
    with handle_cli_errors():
        save_table(cpbatch.simulate_stimuli(seed), output, overwrite)
        typer.echo(f"The stimuli are in {output}", err=True)


def _save_simulation(cohort: cpbatch.Simulation | cpbatch.BothTasks, output: Path, overwrite: bool) -> None:
    *trial_paths, truth_path = map(str, cohort.save(output, overwrite=overwrite))
    typer.echo(f"The simulated trials are in {' and '.join(trial_paths)}, and their truth is in {truth_path}", err=True)
