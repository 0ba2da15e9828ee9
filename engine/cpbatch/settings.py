"""The settings that affect numerical results, and the documented limits.

This module imports no large library, so that --help starts quickly.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from cpbatch.errors import InputError, Option

Search = Literal["hybrid", "climb"]
ExportFormat = Literal["csv", "xlsx"]
Task = Literal["ax", "abx", "oddity", "4iax"]
Sigmoid = Literal["logistic", "normal"]
VotScale = Literal["ms", "log"]

DEFAULT_RESTARTS = {"hybrid": 32, "climb": 100}
CHANCE_RATES = {"ax": 0.0, "abx": 1 / 2, "oddity": 1 / 3, "4iax": 1 / 2}
MAX_PEAKS = 8
MAX_RESTARTS = 10_000
MAX_REPLICATES = 99_999
MAX_LABELS = 10
MAX_LEVELS = 10  # Per --compare column.
# Limits per listener and analysis. Above them, float32 is too imprecise to locate the optimum.
MAX_POSITIONS = 10_000
MAX_TRIALS = 1_000_000
# Text files and workbooks are loaded fully into memory; Parquet is streamed.
MAX_TEXT_BYTES = 2**30
MAX_UNPACKED_BYTES = 2**28


@dataclass(frozen=True)
class Population:
    """The distribution of VOT between and within talkers, on the scale of `Settings.vot_scale`.

    Parameters
    ----------
    stops : tuple of str
        The names of the stops, in the order of the other parameters.
    mean : tuple of float
        The mean of the talkers' mean VOTs, for each stop.
    covariance : tuple of tuple of float
        The covariance matrix of the talkers' mean VOTs.
    within : tuple of float
        The within-talker SD, for each stop.
    left_out : tuple of str, optional
        The talkers that were excluded from the estimate because they have no token of some stop.
    """

    stops: tuple[str, ...]
    mean: tuple[float, ...]
    covariance: tuple[tuple[float, ...], ...]
    within: tuple[float, ...]
    left_out: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "stops", tuple(self.stops))
        object.__setattr__(self, "left_out", tuple(self.left_out))
        object.__setattr__(self, "covariance", tuple(tuple(map(float, row)) for row in self.covariance))
        for name in ("mean", "within"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `cpbatch run` that affect numerical results.

    Parameters
    ----------
    seed : int, default 0
        The seed of all random numbers.
    by : str or sequence of str, optional
        Columns whose levels are analysed separately.
    compare : str or sequence of str, optional
        One or two columns whose levels are tested for differences.
    covariate : str or sequence of str, optional
        Numeric columns to which each measure is related.
    measure : str or sequence of str, optional
        The primary measures: those that the finding tests, and over which `p_adjusted` is corrected.
    exclude : str or sequence of str, optional
        Conditions on a listener's columns, such as "missing_rate>0.2". Listeners who meet any are in no group result.
    item : str, optional
        Identification: the column of words or talkers, which then are a source of error.
    formula : str, optional
        Identification: a mixed logistic regression to fit too, in lme4's syntax.
    trial_columns : tuple of str, optional
        Identification: the columns that vary within a listener and that the clean table keeps. The run sets this.
    fit_only : bool, default False
        Whether to omit the tests, intervals, cohort steps and report.
    max_peaks : int, default 3
        Discrimination: the number of peaks in the largest model.
    search : {"hybrid", "climb"}, default "hybrid"
        Discrimination: the optimiser. "climb" is the paper's shrinking random hill climb.
    restarts : int, optional
        Discrimination and adaptation: the number of random starts of each fit.
    replicates : int, default 999
        The number of simulations for each p value.
    alpha : float, default 0.05
        Discrimination: the significance level.
    task : {"ax", "abx", "oddity", "4iax"}, optional
        Discrimination: the task, which sets `chance`.
    chance : float, default 0
        Discrimination: the chance rate. 0 selects that of `task`.
    boundary : float, optional
        Discrimination: the position at which to test the between-category advantage.
    min_width, max_width : float, optional
        The bounds of a peak's width, in units of the continuum. Identification uses `min_width` too.
    smoothing : float, optional
        Discrimination: the width of the kernel that smooths the plotted responses.
    sigmoid : {"logistic", "normal"}, default "logistic"
        Identification: the shape of the labelling curve.
    label_orders : tuple, optional
        Identification: each `by` group's title, and its labels by ascending position. The run sets this.
    vot_scale : {"ms", "log"}, default "ms"
        Adaptation: the scale on which VOTs are Gaussian.
    population : Population or path, optional
        Adaptation: the talker population, or a file of tokens. The run replaces a file by its estimate.
    order : sequence of str, optional
        Adaptation: the stops by ascending VOT, for the rank-order model.

    Raises
    ------
    InputError
        If a value is out of range, or two values conflict.

    Examples
    --------
    >>> cpbatch.Settings(task="abx", compare="group").chance
    0.5
    """

    seed: int = 0
    by: Sequence[str] = ()
    compare: Sequence[str] = ()
    covariate: Sequence[str] = ()
    measure: Sequence[str] = ()
    exclude: Sequence[str] = ()
    item: str | None = None
    formula: str | None = None
    trial_columns: tuple[str, ...] = ()
    fit_only: bool = False
    max_peaks: int = 3
    search: Search = "hybrid"
    restarts: int | None = None
    replicates: int = 999
    alpha: float = 0.05
    task: Task | None = None
    chance: float = 0.0
    boundary: float | None = None
    min_width: float | None = None
    max_width: float | None = None
    smoothing: float | None = None
    sigmoid: Sigmoid = "logistic"
    label_orders: tuple[tuple[str, tuple[str, ...]], ...] = ()
    vot_scale: VotScale = "ms"
    population: Population | str | os.PathLike[str] | None = None
    order: Sequence[str] | None = None

    def __post_init__(self) -> None:
        # Normalise to built-in types, so that equal settings have equal fingerprints.
        for name in ("by", "compare", "covariate", "measure", "exclude", "trial_columns"):
            columns = getattr(self, name)
            object.__setattr__(self, name, (columns,) if isinstance(columns, str) else tuple(columns or ()))
        self._validate_test_options()
        if self.order is not None:
            object.__setattr__(self, "order", tuple(self.order))
        object.__setattr__(self, "label_orders", tuple((group, tuple(order)) for group, order in self.label_orders))
        if self.sigmoid not in ("logistic", "normal"):
            raise InputError(t"{Option('sigmoid')} is {self.sigmoid!r}; give logistic or normal.")
        if self.vot_scale not in ("ms", "log"):
            raise InputError(t"{Option('vot_scale')} is {self.vot_scale!r}; give ms or log.")
        if self.search not in DEFAULT_RESTARTS:
            raise InputError(t"{Option('search')} is {self.search!r}; give hybrid or climb.")
        for name, low, high in (("seed", 0, 2**63 - 1), ("max_peaks", 0, MAX_PEAKS), ("replicates", 1, MAX_REPLICATES)):
            object.__setattr__(self, name, validate_integer(name, getattr(self, name), low, high))
        if self.restarts is not None:
            object.__setattr__(self, "restarts", validate_integer("restarts", self.restarts, 1, MAX_RESTARTS))
        for name, limit in (
            ("alpha", 1),
            ("chance", 1),
            ("min_width", math.inf),
            ("max_width", math.inf),
            ("smoothing", math.inf),
        ):
            value = getattr(self, name)
            if value is None and limit == math.inf:
                continue
            if not (isinstance(value, Real) and (0 < float(value) < limit or (name == "chance" and value == 0))):
                expected_range = "above 0" if limit == math.inf else "between 0 and 1"
                raise InputError(t"{Option(name)} is {value!r}; give a number {expected_range}.")
            object.__setattr__(self, name, float(value))
        if self.min_width and self.max_width and self.min_width > self.max_width:
            raise InputError(t"{self._get_option('min_width')} is above {self._get_option('max_width')}; swap them.")
        if not self.fit_only and self.stopping_count < 1:
            raise InputError(
                t"With {self._get_option('replicates')}, no p value can be as small as {self._get_option('alpha')}. "
                t"Raise {Option('alpha')}, or give at least {math.ceil(1 / self.alpha - 1 - 1e-9)} replicates."
            )

    def _get_option(self, name: str) -> Option:
        return Option(name, getattr(self, name), argument=f"{getattr(self, name):g}")

    def _validate_test_options(self) -> None:
        for name in ("compare", "covariate", "boundary", "measure", "item", "formula"):
            if self.fit_only and getattr(self, name) not in (None, ()):
                raise InputError(
                    t"{Option(name)} needs the tests that {Option('fit_only')} leaves out. Give only one of the two."
                )
        if len(self.compare) > 2:
            raise InputError(
                t"{Option('compare')} names {len(self.compare)} columns. "
                t"Give at most two, and {Option('by')} for the others."
            )
        if self.boundary is not None:
            if not (isinstance(self.boundary, Real) and math.isfinite(self.boundary)):
                raise InputError(t"{Option('boundary')} is {self.boundary!r}; give a position on the continuum.")
            object.__setattr__(self, "boundary", float(self.boundary))
        if self.task is not None and self.task not in CHANCE_RATES:
            raise InputError(t"{Option('task')} is {self.task!r}; give one of {', '.join(CHANCE_RATES)}.")
        if self.task is not None and self.chance == 0:
            object.__setattr__(self, "chance", CHANCE_RATES[self.task])

    @property
    def random_start_count(self) -> int:
        return self.restarts or DEFAULT_RESTARTS[self.search]

    @property
    def stopping_count(self) -> int:
        return compute_stopping_count(self.alpha, self.replicates)


def compute_stopping_count(alpha: float, replicates: int) -> int:
    """Return the exceedance count at which p is certain to exceed `alpha`, out of `replicates` replicates.

    An exceedance is a replicate whose statistic is at least the observed statistic.
    """
    exceedance_count = round(alpha * (replicates + 1))
    return exceedance_count if exceedance_count / (replicates + 1) <= alpha else exceedance_count - 1


def validate_integer(name: str, value: object, low: int, high: int) -> int:
    """Return `value` as an int; raise `InputError` for option `name` unless it is an integer in [`low`, `high`]."""
    if not (isinstance(value, Integral) and low <= int(value) <= high):
        raise InputError(t"{Option(name)} is {value!r}; give a whole number from {low} to {high:,}.")
    return int(value)


def validate_number(name: str, value: object, low: float, high: float) -> float:
    """Return `value` as a float; raise `InputError` for option `name` unless it is in [`low`, `high`]."""
    if not (isinstance(value, Real) and low <= float(value) <= high):
        raise InputError(t"{Option(name)} is {value!r}; give a number from {low:,.10g} to {high:,.10g}.")
    return float(value)
