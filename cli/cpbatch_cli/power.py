"""The `power` command."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import cpbatch
from cpbatch.settings import Task
from cpbatch_cli import options
from cpbatch_cli.console import handle_cli_errors, print_results, print_shard_finished, run_interruptibly, show_progress
from cpbatch_cli.options import collect_options
from cpbatch_cli.simulation_options import ALL_SIMULATION_OPTIONS, parse_listener_options

_grid_option = partial(typer.Option, metavar="N,N,...", rich_help_panel="The designs")
_analysis_option = partial(typer.Option, rich_help_panel="The analysis")
_OutputDirectoryOption = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The study's folder.")]
CountLists = list[str] | None


@collect_options("listener_parameters", parse_listener_options, ALL_SIMULATION_OPTIONS)
def run_power_study(
    listener_parameters: dict[str, Any],
    source: Annotated[
        str | None,
        typer.Argument(metavar="[EXPERIMENT|DIR]", help="The kind of experiment, or a result folder to take it from."),
    ] = None,
    output: _OutputDirectoryOption = Path("power-results"),
    overwrite: options.Overwrite = False,
    positions: Annotated[CountLists, _grid_option(help="Along the continuum. Default: 130 pairs, or 9 sounds.")] = None,
    repetitions: Annotated[
        CountLists, _grid_option(help="Trials a position. Default: 1,2,4,8, or for identification 5,10,20.")
    ] = None,
    blocks: Annotated[CountLists, _grid_option(help="Adaptation: blocks of 27 test pairs. Default: 1,2,4,7.")] = None,
    listeners: Annotated[CountLists, _grid_option(help="In each group. Default: 20, for adaptation 16,48.")] = None,
    measure: Annotated[
        list[str] | None,
        _analysis_option(metavar="NAME", help="A primary measure, as in run. May be repeated. Default: report all."),
    ] = None,
    task: Annotated[Task | None, _analysis_option(help="Discrimination: it sets the chance rate.")] = None,
    boundary: Annotated[
        float | None, _analysis_option(help="Discrimination: the boundary for the measure advantage, in percent.")
    ] = None,
    alpha: Annotated[float | None, _analysis_option(help="The level of the tests. Default: 0.05.")] = None,
    simulations: Annotated[
        int | None, typer.Option(help="For each design. Default: 200, or for adaptation's one group 25.")
    ] = None,
    seed: options.Seed = 0,
    jobs: options.Jobs = None,
    shard: options.Shard = None,
    scheduler: options.Scheduler = None,
) -> None:
    """How many listeners and trials do I need? Detection and precision over a grid of designs.

    The default effect for discrimination is --baseline 0.3 --peak 50,7,0.6. With --versus, the power is that to tell
    two groups or conditions apart.
    """
    with handle_cli_errors():
        grid = {"positions": positions, "repetitions": repetitions, "blocks": blocks, "listeners": listeners}
        study_options: dict[str, Any] = listener_parameters | {
            name: options.parse_number_list(name, ",".join(texts), int) for name, texts in grid.items() if texts
        }
        study_options |= {"measures": measure, "task": task, "boundary": boundary, "alpha": alpha}
        study_options |= {"simulations": simulations, "seed": seed}
        study_options |= {"overwrite": overwrite, "jobs": jobs, "shard": shard, "scheduler": scheduler}
        with show_progress("simulations") as progress:
            run_interruptibly(lambda: cpbatch.power_to_folder(source, output, progress=progress, **study_options), jobs)
        if shard is None:
            print_results(output, verbose=True)
        else:
            print_shard_finished(output)
