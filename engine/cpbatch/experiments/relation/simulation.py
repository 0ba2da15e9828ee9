"""Simulation of listeners who perform both tasks with a specified categoricity."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit, logit

from cpbatch.errors import InputError, Option
from cpbatch.experiments.identification.model import PARAMETERS, compute_label_rates
from cpbatch.experiments.relation.model import compute_label_probabilities
from cpbatch.models.label_model import predict_discrimination_rate, predict_label_discriminability
from cpbatch.settings import Settings, Task
from cpbatch.storage.ownership import open_tracked_output, validate_output_paths
from cpbatch.storage.simulation import Simulation, build_trial_table, create_rng, get_table_writer

_BASELINE_LOGIT_SD = 0.2  # Between-listener standard deviation.


@dataclass(frozen=True, eq=False)
class BothTasks:
    """Simulated trials of the same listeners in two tasks, as returned by `simulate_both`.

    Attributes
    ----------
    labelling : polars.DataFrame
        The identification trials.
    discrimination : polars.DataFrame
        The discrimination trials.
    truth : polars.DataFrame
        The true parameters, with one row per listener and boundary.
    """

    labelling: pl.DataFrame
    discrimination: pl.DataFrame
    truth: pl.DataFrame

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> list[Path]:
        """Write the three tables to files.

        Parameters
        ----------
        path : str or os.PathLike
            NAME.parquet or NAME.csv. The file stems are NAME-labelling, NAME-discrimination and NAME-truth.
        overwrite : bool, default False
            Replace files that cpbatch wrote earlier.

        Returns
        -------
        list of pathlib.Path
            The paths of `labelling`, `discrimination` and `truth`.

        Raises
        ------
        InputError
            If `path` has another suffix, or a file exists and cannot be replaced.
        """
        path = Path(path)
        write_table = get_table_writer(path)
        tables_by_path = {path.with_stem(f"{path.stem}-{name}"): table for name, table in vars(self).items()}
        validate_output_paths(tables_by_path, overwrite)
        for file, table in tables_by_path.items():
            with open_tracked_output(file, overwrite) as stream:
                write_table(table, stream)
        return list(tables_by_path)


def simulate_pair_trials(
    labelling: Simulation, distance: int, repetitions: int, task: Task, categoricity: float, baseline: float, seed: int
) -> BothTasks:
    """Simulate discrimination for the listeners of `labelling`, on every stimulus pair `distance` steps apart."""
    listener_ids, positions = (labelling.trials[name].unique(maintain_order=True) for name in ("listener", "position"))
    chance, rng = Settings(task=task).chance, create_rng(seed).spawn(1)[0]
    if not 1 <= distance <= len(positions) - 3:
        raise InputError(
            t"{Option('distance')} is {distance}; give at least 1 step, "
            t"and {Option('positions')} that leave three pairs."
        )
    if not 0 <= categoricity <= 1:
        raise InputError(t"{Option('categoricity')} is {categoricity}; give a number from 0 to 1.")
    if not 0 < baseline < 1:
        raise InputError(t"{Option('baseline')} is {baseline}; give a number between 0 and 1.")
    curves = labelling.truth.select(PARAMETERS).to_numpy().reshape(len(listener_ids), 1, -1, len(PARAMETERS))
    p = compute_label_probabilities(compute_label_rates(positions.to_numpy()[:, None], curves, "logistic")[0])
    acoustic_rate = expit(logit(baseline) + rng.normal(0, _BASELINE_LOGIT_SD, (len(listener_ids), 1)))
    baselines = chance + (1 - chance) * acoustic_rate
    rate = predict_discrimination_rate(
        baselines, categoricity, predict_label_discriminability(p[:, :-distance], p[:, distance:], task)
    )
    response_indices = (rng.random((*rate.shape, repetitions), np.float32) < rate[..., None]).ravel().astype(np.uint32)
    responses = pl.Series("response", ["same", "different"]) if task == "ax" else pl.Series("correct", [0, 1])
    trials = build_trial_table(
        listener_ids, positions[:-distance].to_numpy() + distance / 2, responses.gather(response_indices)
    )
    return BothTasks(
        labelling.trials,
        trials.with_columns(distance=distance, task=pl.lit(task), simulated=True),
        labelling.truth.with_columns(baseline=baselines.repeat(curves.shape[2]), categoricity=float(categoricity)),
    )
