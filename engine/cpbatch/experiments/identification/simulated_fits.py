"""Simulated label counts and their individual fits, without a table of trials. Positions run from 0 to 100."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.experiments.identification.diagnostics import STATUSES
from cpbatch.experiments.identification.estimation import MEDIAN_DRAW_COUNT, fit_curves
from cpbatch.experiments.identification.model import LOCATION, PARAMETERS, WIDTH
from cpbatch.experiments.identification.simulation import IdentificationParameters
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.power.cohorts import RandomStreams
from cpbatch.power.planning import DesignPoint
from cpbatch.settings import Settings


class SimulatedResponses(NamedTuple):
    truth: Floats  # Shape (listener, boundary, parameter).
    upper: Integers  # Counts of labels above the boundary, with shape (listener, boundary, position).


def simulate_responses(
    parameters: IdentificationParameters, listener_count: int, design: DesignPoint, streams: RandomStreams
) -> SimulatedResponses:
    truth, upper_rates = parameters.draw_curves(listener_count, design["positions"], streams)
    return SimulatedResponses(
        truth, streams.rng.binomial(design["repetitions"], np.clip(upper_rates, 0, 1).transpose(0, 2, 1))
    )


def fit_responses(
    responses: Sequence[SimulatedResponses],
    design: DesignPoint,
    settings: Settings,
    thread_pool: ThreadPool,
    *,
    fit_only: bool,
) -> pl.DataFrame:
    """Fit `responses` on positions from 0 to 100 and return one row per listener and boundary.

    The columns are a subset of the table `fits`, plus the true location and width.
    """
    truth, upper = (np.concatenate(arrays) for arrays in zip(*responses, strict=True))
    (listener_count, boundary_count, position_count), repetitions = upper.shape, design["repetitions"]
    curve_count, counts = listener_count * boundary_count, upper.ravel().astype(np.float64)
    fits = fit_curves(
        position_count * np.arange(curve_count + 1),
        np.tile(np.linspace(0, 100, position_count), curve_count),
        counts,
        repetitions - counts,
        thread_pool,
        sigmoid=settings.sigmoid,
        min_width=settings.min_width,
        fit_only=fit_only,
        draw_count=0 if fit_only else MEDIAN_DRAW_COUNT,
    )
    percent_per_step = 100 / (position_count - 1)
    columns = {
        "boundary": np.tile(np.arange(1, boundary_count + 1), listener_count),
        "status": pl.Series(STATUSES).gather(fits.status),
        **dict(zip(PARAMETERS, fits.estimate.T, strict=True)),
        "location_low": fits.low[:, LOCATION],
        "location_high": fits.high[:, LOCATION],
        "true_location": (truth[..., LOCATION].ravel() - 1) * percent_per_step,
        "true_width": truth[..., WIDTH].ravel() * percent_per_step,
    }
    return pl.DataFrame(columns, nan_to_null=True)
