"""Public functions for simulation-based power analysis."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack

from cpbatch.api.run import DirectoryPath, load
from cpbatch.errors import InputError
from cpbatch.experiments.adaptation.simulation import AdaptationOptions
from cpbatch.experiments.discrimination.simulation import DiscriminationOptions
from cpbatch.experiments.identification.simulation import IdentificationOptions
from cpbatch.experiments.registry import EXPERIMENTS
from cpbatch.fork_guard import add_fork_guard
from cpbatch.power.result import Power
from cpbatch.power.study import (
    GridValues,
    PowerStudy,
    StudyOptions,
    get_option_names,
    load_planner,
    plan_study,
    run_study,
    save_study,
)
from cpbatch.settings import Population, Search, Settings, Sigmoid, Task
from cpbatch.storage.run_metadata import RunMetadata

# Settings that a power study inherits from a run. The others name its columns, use its units or disable the tests.
_INHERITED_SETTINGS = (
    "max_peaks",
    "search",
    "restarts",
    "replicates",
    "alpha",
    "task",
    "chance",
    "sigmoid",
    "vot_scale",
)


class DiscriminationStudyOptions(StudyOptions, total=False):
    """`StudyOptions`, and the `Settings` fields of a discrimination analysis."""

    max_peaks: int
    search: Search
    restarts: int | None
    replicates: int
    alpha: float
    boundary: float | None
    min_width: float | None
    max_width: float | None
    smoothing: float | None


class IdentificationStudyOptions(StudyOptions, total=False):
    """`StudyOptions`, and the `Settings` fields of an identification analysis."""

    replicates: int
    min_width: float | None
    sigmoid: Sigmoid


class AdaptationStudyOptions(StudyOptions, total=False):
    """`StudyOptions`, and the `Settings` fields of an adaptation analysis."""

    restarts: int | None
    population: Population | str | os.PathLike[str] | None
    order: tuple[str, ...] | None


class DiscriminationPowerOptions(DiscriminationStudyOptions, DiscriminationOptions, total=False):
    """The keyword arguments of `power_discrimination`."""

    task: Task | None


class IdentificationPowerOptions(IdentificationStudyOptions, IdentificationOptions):
    """The keyword arguments of `power_identification`."""


class AdaptationPowerOptions(AdaptationStudyOptions, AdaptationOptions):
    """The keyword arguments of `power_adaptation`."""


class PilotPowerOptions(DiscriminationStudyOptions, IdentificationStudyOptions, AdaptationStudyOptions):
    """The keyword arguments of `power_from_results`. The pilot determines the population parameters."""


class PowerOptions(DiscriminationPowerOptions, IdentificationPowerOptions, AdaptationPowerOptions):
    """The keyword arguments of `power_to_folder`."""


@add_fork_guard
def power_discrimination(
    *,
    positions: GridValues = None,
    repetitions: GridValues = None,
    listeners: GridValues = None,
    output: DirectoryPath | None = None,
    **options: Unpack[DiscriminationPowerOptions],
) -> Power:
    """Estimate power and precision for a grid of discrimination designs, by simulation.

    The default effect is ``baseline=0.3, peaks=[(50, 7, 0.6)]``, with rates as proportions of the range above chance.
    Locations and widths are in percent of the continuum.

    Parameters
    ----------
    positions : int or iterable of int, default 130
        The numbers of stimulus pairs.
    repetitions : int or iterable of int, default (1, 2, 4, 8)
        The numbers of trials per position.
    listeners : int or iterable of int, default 20
        The numbers of listeners per group.
    output : str or os.PathLike, optional
        A directory in which to store the study. A repeated call runs only the missing simulations.
    **options
        The keywords listed under Other Parameters.

    Returns
    -------
    Power
        The detection rate and precision of each design.

    Other Parameters
    ----------------
    baseline, peaks, labeller, distance, trend, item_sd, listener_sd, location_sd, width_sd, chance
        The population parameters, as for `simulate_discrimination`.
    simulations : int, default 200
        The number of simulations per design.
    versus : mapping of str to any, optional
        The population parameters that differ in a second group. The power is then that of the group comparison.
    within : float, optional
        Makes the two groups the same listeners in two conditions, with this correlation between their deviations.
    measures : str or sequence of str, optional
        The primary measures, as `Settings.measure`: only these are compared, with p corrected over them. By default
        all are compared, and p is corrected as in a run. Without `versus`, the groups do not differ.
    settings : Settings, optional
        The settings of the simulated analysis, without those that name columns, such as `exclude` or `item`.
    seed, task, max_peaks, search, restarts, replicates, alpha, boundary, min_width, max_width, smoothing
        Override these fields of `settings`.
    overwrite, jobs, scheduler, progress
        As for `run`. `progress` receives simulation counts.

    Raises
    ------
    InputError
        If an option is unknown or invalid, the grid has more than 200 designs, or `output` contains other results.

    Examples
    --------
    >>> power = cpbatch.power_discrimination(positions=20, repetitions=[2, 8], listeners=1, simulations=5)
    >>> power.table["trials"].to_list()
    [40, 160]
    """
    create_study = partial(plan_study, EXPERIMENTS["discrimination"])
    return run_study(create_study, output, positions=positions, repetitions=repetitions, listeners=listeners, **options)


@add_fork_guard
def power_identification(
    *,
    positions: GridValues = None,
    repetitions: GridValues = None,
    listeners: GridValues = None,
    output: DirectoryPath | None = None,
    **options: Unpack[IdentificationPowerOptions],
) -> Power:
    """Estimate power and precision for a grid of identification designs, by simulation.

    Locations and widths are in percent of the continuum.

    Parameters
    ----------
    positions : int or iterable of int, default 9
        The numbers of stimuli.
    repetitions : int or iterable of int, default (5, 10, 20)
        The numbers of trials per position.
    listeners : int or iterable of int, default 20
        The numbers of listeners per group.
    output : str or os.PathLike, optional
        A directory in which to store the study. A repeated call runs only the missing simulations.
    **options
        The keywords listed under Other Parameters.

    Returns
    -------
    Power
        The detection rate and precision of each design.

    Other Parameters
    ----------------
    labels, location, width, lapse, overdispersion, guessers, location_sd, width_sd, item_sd
        The population parameters, as for `simulate_identification`.
    simulations, measures, versus, within, settings, seed, overwrite, jobs, scheduler, progress
        As for `power_discrimination`.
    replicates, min_width, sigmoid
        Override these fields of `settings`.

    Raises
    ------
    InputError
        If an option is unknown or invalid, the grid has more than 200 designs, or `output` contains other results.

    Examples
    --------
    >>> power = cpbatch.power_identification(
    ...     versus={"location": 80}, measures="location", repetitions=10, listeners=10, simulations=5
    ... )
    >>> power.table.select("listeners", "measure", "detected").rows()
    [(10, 'location', 1.0)]
    """
    create_study = partial(plan_study, EXPERIMENTS["identification"])
    return run_study(create_study, output, positions=positions, repetitions=repetitions, listeners=listeners, **options)


@add_fork_guard
def power_adaptation(
    *,
    blocks: GridValues = None,
    listeners: GridValues = None,
    output: DirectoryPath | None = None,
    **options: Unpack[AdaptationPowerOptions],
) -> Power:
    """Estimate power and precision for a grid of adaptation designs, by simulation.

    For one group, `simulations` defaults to 25.

    Parameters
    ----------
    blocks : int or iterable of int, default (1, 2, 4, 7)
        The numbers of blocks, each with 27 test pairs.
    listeners : int or iterable of int, default (16, 48)
        The numbers of listeners per group, each at least 4.
    output : str or os.PathLike, optional
        A directory in which to store the study. A repeated call runs only the missing simulations.
    **options
        The keywords listed under Other Parameters.

    Returns
    -------
    Power
        The detection rate and precision of each design.

    Other Parameters
    ----------------
    model, noise, lapse, bias, preferred_vot, listener_sd, word_sd, vot_scale
        The population parameters, as for `simulate_adaptation`.
    simulations, measures, versus, within, settings, seed, overwrite, jobs, scheduler, progress
        As for `power_discrimination`.
    restarts, population, order
        Override these fields of `settings`.

    Raises
    ------
    InputError
        If an option is unknown or invalid, the grid has more than 200 designs, or `output` contains other results.
    """
    create_study = partial(plan_study, EXPERIMENTS["adaptation"])
    return run_study(create_study, output, blocks=blocks, listeners=listeners, **options)


@add_fork_guard
def power_from_results(
    folder: DirectoryPath,
    *,
    positions: GridValues = None,
    repetitions: GridValues = None,
    blocks: GridValues = None,
    listeners: GridValues = None,
    output: DirectoryPath | None = None,
    **options: Unpack[PilotPowerOptions],
) -> Power:
    """Estimate power and precision for the population estimated from a pilot run.

    Parameters
    ----------
    folder : str or os.PathLike
        The result directory of the pilot. It determines the experiment, the population and the default `settings`.
    positions, repetitions, blocks, listeners : int or iterable of int, optional
        The design grid, as for the experiment's `power_*` function. `positions` defaults to that of the pilot.
    output : str or os.PathLike, optional
        A directory in which to store the study. A repeated call runs only the missing simulations.
    **options
        The other keywords of the experiment's `power_*` function, except `task` and the population parameters.

    Returns
    -------
    Power
        The detection rate and precision of each design.

    Raises
    ------
    InputError
        If `folder` has no finished run of one experiment, the pilot shows too little effect, or an option is invalid.
    """
    grid: dict[str, Any] = {
        "positions": positions,
        "repetitions": repetitions,
        "blocks": blocks,
        "listeners": listeners,
    }
    return run_study(partial(_plan_from_results, folder), output, **grid, **options)


@add_fork_guard
def power_to_folder(
    source: DirectoryPath | None,
    output: DirectoryPath,
    *,
    positions: GridValues = None,
    repetitions: GridValues = None,
    blocks: GridValues = None,
    listeners: GridValues = None,
    shard: str | None = None,
    **options: Unpack[PowerOptions],
) -> RunMetadata:
    """Run a power study, or one shard of it, into a directory, as `cpbatch power` does.

    Parameters
    ----------
    source : str or os.PathLike or None
        An experiment name, or the result directory of a pilot. None selects the first experiment that accepts the
        largest number of the given options.
    output : str or os.PathLike
        The directory in which to store the study. `load_power` reads it.
    positions, repetitions, blocks, listeners : int or iterable of int, optional
        The design grid, as for the experiment's `power_*` function.
    shard : str, optional
        "I/N" runs only shard I of N, counted from 0; "auto" reads both from a Slurm array. `merge` combines the shards.
    **options
        The other keywords of the experiment's `power_*` function, or for a pilot those of `power_from_results`.

    Returns
    -------
    RunMetadata
        The contents of the study's run.json.

    Raises
    ------
    InputError
        If an option is unknown or invalid, the grid has more than 200 designs, or `output` contains other results.
    """
    grid = {"positions": positions, "repetitions": repetitions, "blocks": blocks, "listeners": listeners}
    all_options: dict[str, Any] = {name: value for name, value in {**grid, **options}.items() if value is not None}
    source = source or max(
        (name for name, experiment in EXPERIMENTS.items() if experiment.get_power_planner),
        key=lambda name: len(all_options.keys() & get_option_names(EXPERIMENTS[name])),
    )
    if isinstance(source, str) and source in EXPERIMENTS:
        return save_study(partial(plan_study, EXPERIMENTS[source]), output, shard=shard, **all_options)
    return save_study(partial(_plan_from_results, source), output, shard=shard, **all_options)


def _plan_from_results(directory: DirectoryPath, options: Mapping[str, Any]) -> PowerStudy:
    """Plan a power study that uses the results in `directory` as pilot data."""
    result = load(directory)
    if (experiment := EXPERIMENTS.get(result.record.experiment)) is None:
        raise InputError(f"{directory} relates two tasks. Give the results of one of them.")
    settings = Settings(**{name: getattr(result.record.settings, name) for name in _INHERITED_SETTINGS})
    pilot = load_planner(experiment).estimate_from_pilot(result, str(directory))
    return plan_study(
        experiment, {**options, "settings": options.get("settings") or settings}, pilot, result.record.fingerprint
    )
