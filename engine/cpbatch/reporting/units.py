"""The continuum's name and unit, for axes and text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from cpbatch.formatting import compute_decimal_places
from cpbatch.reporting.figure_spec import Axis, compute_ticks
from cpbatch.stats.scales import SCALES, get_common_scale
from cpbatch.storage.run_metadata import RunMetadata
from cpbatch.storage.tables import ResultTables

MAX_LABELLED_PAIRS = 13  # More positions than this get a numeric axis.


class ContinuumUnits(NamedTuple):
    name: str  # Such as VOT; can be empty.
    unit: str  # Such as ms; can be empty.
    scale: str | None  # The --hz-to scale, if any.
    decimals: int

    @classmethod
    def from_metadata(
        cls, metadata: RunMetadata, listeners: pl.DataFrame, min_position: float, max_position: float
    ) -> ContinuumUnits:
        """Parse the units from `metadata.axis`, with a precision suited to `min_position` to `max_position`.

        A --hz-to scale overrides the unit given in --axis.
        """
        name, unit, scale = metadata.axis or "", "", get_common_scale(listeners)
        if unit_match := re.fullmatch(r"(.*?) ?[(\[]([^()\[\]]+)[)\]]", name):
            name, unit = unit_match.groups()
        return cls(name, scale or unit, scale, compute_decimal_places(min_position, max_position))

    @property
    def label(self) -> str:
        return self.append_unit(self.name or "Position")

    def append_unit(self, quantity: str) -> str:
        """Return the label `quantity`, followed by the continuum's unit if it has one."""
        return f"{quantity} ({self.unit})" if self.unit else quantity

    def format_number(self, value: float) -> str:
        return f"{value:z.{self.decimals}f}"

    def format_quantity(self, value: float) -> str:
        return f"{self.format_number(value)} {self.unit}".strip()

    def format_range(self, low: float, high: float) -> str:
        return f"{self.format_number(low)} to {self.format_number(high)}"

    def format_position(self, value: float, low: float | None = None, high: float | None = None) -> str:
        """Format `value` and its interval, as in "32.9 ms (95% CI 30.1 to 35.0)" or, without a unit, "F1 step 4.2".

        After --hz-to, both follow in Hz, as in "361 mel (95% CI 356 to 367) = 511 Hz (500 to 522)".
        """
        text = self.format_quantity(value) if self.unit else f"{self.name or 'position'} {self.format_number(value)}"
        hz_text = f" = {self._format_hz(value)} Hz" if self.scale else ""
        if low is None or high is None:
            return text + hz_text
        hz_interval = f" ({self._format_hz(low)} to {self._format_hz(high)})" if self.scale else ""
        return f"{text} (95% CI {self.format_range(low, high)}){hz_text}{hz_interval}"

    def _format_hz(self, position: float) -> str:
        assert self.scale
        return f"{pl.select(SCALES[self.scale].to_hz(pl.lit(float(position)))).item():z.0f}"

    def build_axis(self, limits: tuple[float, float]) -> Axis:
        return Axis(self.label, limits)

    def build_pair_axis(self, limits: tuple[float, float], positions: Sequence[float], distance: float | None) -> Axis:
        """Return an axis that labels each pair by its two stimuli, or a numeric axis.

        The axis is numeric if `distance` is None or 0, or there are more than `MAX_LABELLED_PAIRS` `positions`.
        """
        if not distance or len(positions) > MAX_LABELLED_PAIRS:
            return self.build_axis(limits)
        ticks = []
        for position in positions:
            lower, upper = (f"{round(position + side * distance / 2, self.decimals):zg}" for side in (-1, 1))
            ticks.append((position, f"{lower} to {upper}".replace("-", "−") if "-" in lower else f"{lower}–{upper}"))
        return Axis(f"Pair: {self.label}" if self.name else self.append_unit("Pair of stimuli"), limits, ticks)

    def build_hz_axis(self, limits: tuple[float, float]) -> Axis | None:
        """Return a secondary axis in Hz, or None unless the positions were converted from Hz."""
        if not self.scale:
            return None
        conversion, x = SCALES[self.scale], pl.col("x")
        low, high = pl.DataFrame({"x": limits}).select(conversion.to_hz(x)).to_series()
        hz_ticks = compute_ticks(low, high, 5)
        positions = pl.DataFrame({"x": [hz for hz, _ in hz_ticks]}).select(conversion.from_hz(x)).to_series()
        return Axis("Hz", limits, [(position, label) for position, (_, label) in zip(positions, hz_ticks, strict=True)])


def get_continuum_units(result: ResultTables) -> ContinuumUnits:
    """Return the units of `result`, with a precision suited to the range of all its listeners' positions."""
    position_range = result.listeners.select(pl.min("first_position"), pl.max("last_position")).fill_null(0)
    return ContinuumUnits.from_metadata(result.record, result.listeners, *position_range.row(0))
