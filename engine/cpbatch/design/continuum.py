"""A stimulus continuum, and the names and values of stimuli at positions on it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

import numpy as np
import polars as pl

from cpbatch.design import paper
from cpbatch.design.options import DesignScale
from cpbatch.errors import InputError, Option
from cpbatch.numeric.arrays import Floats
from cpbatch.settings import validate_number
from cpbatch.stats.scales import SCALES

_LINEAR_LIMITS, _HZ_LIMITS, _F1_LIMITS = (-1e6, 1e6), (1.0, 1e5), (200.0, 1200.0)
_DECIMALS = 9
_MIN_STEP = 1e-5  # The smallest step that stays uniform after rounding to `_DECIMALS`.
_MERGE_TOLERANCE = 1e-4  # Positions closer than this fraction of a step are one stimulus.
_NAME_TOLERANCE = 0.01  # Maximum rounding error in a name, as a fraction of the smallest gap between stimuli.


@dataclass(frozen=True)
class Continuum:
    """A stimulus continuum. Positions are on `scale`; values and `endpoints` are in Hz unless `scale` is linear."""

    endpoints: tuple[float, float]
    scale: DesignScale
    name: str
    is_vowel: bool  # Whether the values are F1 frequencies of the paper's vowel.

    @property
    def endpoint_positions(self) -> Floats:
        if self.scale == "linear":
            return np.array(self.endpoints)
        return pl.select(SCALES[self.scale].from_hz(pl.lit(pl.Series(self.endpoints)))).to_series().to_numpy()

    def format_range(self) -> str:
        unit = "" if self.scale == "linear" else " Hz"
        return f"from {self.endpoints[0]:g} to {self.endpoints[1]:g}{unit}"

    def format_distance(self, distance: float) -> str:
        unit = "" if self.scale == "linear" else f" {self.scale}"
        return f"{distance:.3g}{unit}"

    def build_stimulus_table(self, positions: Floats, step: float) -> pl.DataFrame:
        """Return the `name` and `value` at each of `positions`. `step` is the design's smallest intended difference."""
        if step < _MIN_STEP:
            raise InputError(
                t"The design has steps of {self.format_distance(step)}, under the limit of {_MIN_STEP:.5f}. "
                t"Ask for fewer or larger steps, or give {Option('ends')} in a smaller unit."
            )
        sorted_positions = np.sort(positions)
        distinct_positions = sorted_positions[np.diff(sorted_positions, prepend=-np.inf) > _MERGE_TOLERANCE * step]
        value = pl.lit(pl.Series(distinct_positions[np.searchsorted(distinct_positions, positions, side="right") - 1]))
        if self.scale != "linear":
            value = SCALES[self.scale].to_hz(value)
        values = _round_values(pl.select(value).to_series().to_numpy(), _DECIMALS)
        # Each name encodes its value, so a sound file from an earlier design cannot be mistaken for another stimulus.
        decimals = _count_name_decimals(np.unique(values))
        names = [f"{self.name}_{rounded_value:.{decimals}f}" for rounded_value in _round_values(values, decimals)]
        return pl.DataFrame({"name": names, "value": values})


def _round_values(values: Floats, decimals: int) -> Floats:
    return np.round(values, decimals) + 0.0  # Adding 0.0 normalises -0.0.


def _count_name_decimals(values: Floats) -> int:
    """Return the fewest decimals that represent the sorted `values` within `_NAME_TOLERANCE`."""
    max_error = _NAME_TOLERANCE * np.diff(values).min()
    for decimals in range(_DECIMALS):
        if np.abs(_round_values(values, decimals) - values).max() <= max_error:
            return decimals
    return _DECIMALS


def create_continuum(
    ends: Iterable[float] | None, scale: DesignScale | None, name: str | None, vowel: bool
) -> Continuum:
    """Validate the options and create a continuum. The paper's defaults apply only to its vowel continuum."""
    raw_endpoints = paper.F1_ENDPOINTS if ends is None else tuple(ends)
    is_vowel = vowel or raw_endpoints == paper.F1_ENDPOINTS
    if scale is None and is_vowel:
        scale = paper.SCALE
    if scale is None or scale not in get_args(DesignScale):
        raise InputError(
            t"Say with {Option('scale')} on which scale the steps are even: {', '.join(SCALES)} if the ends are in Hz, "
            t"or linear for their own unit."
        )
    limits = _F1_LIMITS if is_vowel else _LINEAR_LIMITS if scale == "linear" else _HZ_LIMITS
    endpoints = [validate_number("ends", endpoint, *limits) for endpoint in raw_endpoints]
    if len(endpoints) != 2 or endpoints[0] >= endpoints[1]:
        raise InputError(
            t"{Option('ends')} takes two different numbers, the lower first, "
            t"as in {Option('ends', (280, 725), '280,725')}."
        )
    if name is None:
        name = "f1" if is_vowel else "sound"
    # This pattern is valid in any file system, and excludes spreadsheet formulas and script commands.
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,39}", name):
        raise InputError(
            t"{Option('name', name[:60], repr(name[:60]))} would begin the sounds' file names. "
            t"Give up to 40 of a-z, A-Z, 0-9 and _, with a letter first."
        )
    return Continuum((endpoints[0], endpoints[1]), scale, name, is_vowel)
