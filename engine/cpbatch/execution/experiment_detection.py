"""Detection of the input's experiment, and of the settings that apply to it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from cpbatch.errors import InputError, Option, format_cli_flag, join_messages
from cpbatch.experiments.base import Experiment, MatchLevel
from cpbatch.io.source_table import SourceTable
from cpbatch.settings import Settings

_COMMON_OPTIONS = ("seed", "by", "fit_only")


def select_experiment(tables: Sequence[SourceTable], experiments: Mapping[str, Experiment]) -> Experiment:
    """Return the experiment that `Reading.experiment` names, or else the one that best matches all `tables`."""
    if requested_name := tables[0].reading.experiment:
        if requested_name not in experiments:
            raise InputError(t"{Option('experiment')} is {requested_name!r}; give one of {', '.join(experiments)}.")
        return experiments[requested_name]
    selected_experiment = _find_best_match(tables[0], experiments)
    for table in tables[1:]:
        if _find_best_match(table, experiments) is not selected_experiment:
            raise InputError(
                t"{tables[0].name} holds {selected_experiment.name} data and {table.name} does not. Run them apart, "
                t"or add {Option('experiment')} if they are of one task."
            )
    return selected_experiment


def _find_best_match(table: SourceTable, experiments: Mapping[str, Experiment]) -> Experiment:
    """Return the experiment with the highest match level for `table`; raise `InputError` on a tie."""
    if len(experiments) == 1:
        return next(iter(experiments.values()))
    match_levels = {name: experiment.match_table(table) for name, experiment in experiments.items()}
    best_level = max(match_levels.values())
    candidates = [experiments[name] for name, level in match_levels.items() if level == best_level]
    if len(candidates) == 1:
        return candidates[0]
    if best_level <= MatchLevel.PARTIAL:
        error_messages = []
        for experiment in candidates:
            try:
                experiment.map_columns(table)
            except InputError as error:
                error_messages.append(t"As {experiment.name}: {error}")
        if len(error_messages) == len(candidates):
            raise InputError(join_messages("\n", [f"{table.name} has the columns of no experiment.", *error_messages]))
    names = [experiment.name for experiment in candidates]
    options = join_messages(" or ", (Option("experiment", name) for name in names))
    raise InputError(t"{table.name} could hold {' or '.join(names)} data. Say which: add {options}.")


def reset_unused_settings(settings: Settings, experiment: Experiment) -> Settings:
    """Return `settings` with defaults in the fields that `experiment` does not use, and warn of any that were set."""
    used_names = {*_COMMON_OPTIONS, *experiment.options}
    defaults: dict[str, Any] = {field.name: field.default for field in fields(settings) if field.name not in used_names}
    if ignored_flags := [
        format_cli_flag(name) for name, default in defaults.items() if getattr(settings, name) != default
    ]:
        logging.getLogger("cpbatch").warning(
            "Ignored, since %s does not use it: %s.", experiment.name, ", ".join(ignored_flags)
        )
    return replace(settings, **defaults)
