"""The command line, table printer and bounds that the validation scripts share.

A script passes its sections to `run_sections`. Each section adds rows of figures to a `Report`, with a bound for every
figure that the manual quotes. The script exits with status 1 if a figure is out of bounds.
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

# The margin of a documented rate, in standard errors. The simulations are seeded, so another processor changes only
# the outcomes that depend on rounding, and a rate moves less than it would with another seed.
MARGIN_Z_SCORE = 3
_NAME_WIDTH, _MIN_COLUMN_WIDTH = 48, 8


@dataclass(frozen=True)
class Bounds:
    """A closed interval. It never contains NaN."""

    low: float = -math.inf
    high: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high


def bound_value(value: float, margin: float) -> Bounds:
    """Return the bounds `value` ± `margin`."""
    return Bounds(value - margin, value + margin)


def bound_rate_range(low_percent: float, high_percent: float, sample_count: int) -> Bounds:
    """Return the bounds of a rate in `sample_count` samples: the given range with a margin for Monte Carlo error."""

    def compute_margin(rate: float) -> float:
        # Agresti and Coull's adjustment keeps the margin positive at rates 0 and 1.
        adjusted_rate = (sample_count * rate + MARGIN_Z_SCORE**2 / 2) / (sample_count + MARGIN_Z_SCORE**2)
        return MARGIN_Z_SCORE * math.sqrt(adjusted_rate * (1 - adjusted_rate) / sample_count)

    low, high = low_percent / 100, high_percent / 100
    return Bounds(low - compute_margin(low), high + compute_margin(high))


def bound_rates(percentages: Iterable[float | None], sample_count: int) -> list[Bounds | None]:
    """Return two-sided bounds for each of `percentages`. None stands for a rate that the manual does not quote."""
    return [None if percent is None else bound_rate_range(percent, percent, sample_count) for percent in percentages]


@dataclass
class Report:
    """Prints tables of figures and records those that are out of bounds."""

    scale: float = 1.0
    failures: list[str] = field(default_factory=list)
    _title: str = ""
    _columns: Sequence[str] = ()

    def scale_count(self, count: int) -> int:
        """Return the sample size `count` multiplied by --scale, and at least 2."""
        return max(2, round(count * self.scale))

    def start_table(self, title: str, columns: Iterable[str]) -> None:
        """Print the header of a table, to which the following rows belong."""
        self._title, self._columns = title, list(columns)
        print(f"\n{title}")
        self._print_cells("", self._columns)

    def add_row(
        self,
        name: str,
        values: ArrayLike,
        bounds: Bounds | Sequence[Bounds | None] | None = None,
        format_spec: str = ".1%",
    ) -> None:
        """Print one of `values` per column, and check each against its entry in `bounds`.

        A single `Bounds` applies to all columns. A figure whose bounds are None is only printed.
        """
        cells = []
        column_bounds = bounds if isinstance(bounds, Sequence) else [bounds] * len(self._columns)
        for column, value, limits in zip(self._columns, np.array(values, float).ravel(), column_bounds, strict=True):
            cells.append(format(value, format_spec))
            if limits is not None and value not in limits:
                cells[-1] = f"!{cells[-1]}"
                self.failures.append(
                    f"{self._title} / {name} / {column}: {value:.4g} is outside [{limits.low:.4g}, {limits.high:.4g}]"
                )
        self._print_cells(name, cells)

    def _print_cells(self, name: str, cells: Sequence[str]) -> None:
        widths = (max(len(column), _MIN_COLUMN_WIDTH) for column in self._columns)
        print(f"  {name:{_NAME_WIDTH}}", *map(str.rjust, cells, widths, strict=True), sep="  ", flush=True)


def run_sections(sections: Mapping[str, Callable[[Report], None]], arguments: Sequence[str] | None = None) -> None:
    """Run the `sections` that the command line names, or all, in the order of `sections`.

    After the last, exit with status 1 and a list of the figures that are out of bounds, if there are any.
    """
    parser = argparse.ArgumentParser(description="Print simulated figures, and fail if one is out of bounds.")
    parser.add_argument("sections", nargs="*", choices=list(sections), help="the sections to run (default: all)")
    parser.add_argument(
        "--scale",
        type=float,
        default=1.0,
        help="multiply the sample sizes by this, for a quick run; only the bounds of rates widen to match",
    )
    options = parser.parse_args(arguments)
    report = Report(options.scale)
    for name, run_section in sections.items():
        if name in (options.sections or sections):
            run_section(report)
    if report.failures:
        sys.exit("\n  ".join([f"\nFigures out of bounds: {len(report.failures)}", *report.failures]))
