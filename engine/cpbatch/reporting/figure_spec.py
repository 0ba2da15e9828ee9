"""Renderer-independent figure specifications, drawn by `svg_renderer` and `matplotlib_renderer`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.colours import BLACK, BLUE, GREEN, ORANGE, PINK, SKY_BLUE, VERMILION

PAGE_WIDTH, COLUMN_WIDTH = 7.0, 3.4  # Journal page and column widths, in inches.
# Series also differ in dash and marker, so that none is identified by colour alone. Dash lengths are in line widths.
DASHED, DOTTED = (4.0, 2.0), (1.0, 2.0)
COLOURS = (BLUE, VERMILION, GREEN, BLACK, PINK, ORANGE, SKY_BLUE)
DASHES = ((), DASHED, (6.0, 1.5, 1.0, 1.5), DOTTED, (5.0, 1.0, 1.0, 1.0, 1.0, 1.0), (8.0, 2.0), (1.0, 3.0))
MARKERS = ("o", "s", "^", "D", "v")

type Ticks = Sequence[tuple[float, str]]


class Style(NamedTuple):
    colour: str = BLACK
    width: float = 1.2  # Line width, in points.
    dash: tuple[float, ...] = ()
    marker: str = "o"
    size: float = 4.0  # Marker size, in points.
    is_hollow: bool = False
    opacity: float = 1.0


def get_series_style(index: int) -> Style:
    """Return the colour, dash pattern and marker for the group or model at `index`."""
    colour_index = index % len(COLOURS)
    return Style(COLOURS[colour_index], dash=DASHES[colour_index], marker=MARKERS[index % len(MARKERS)])


# Mark types. Labelled marks appear in the legend, with one entry per distinct label.
class Line(NamedTuple):
    x: ArrayLike
    y: ArrayLike
    style: Style = Style()
    label: str = ""


class Points(NamedTuple):
    x: ArrayLike
    y: ArrayLike
    style: Style = Style()
    label: str = ""


class Segments(NamedTuple):
    """Disconnected line segments, such as error bars. Scalar coordinates are broadcast."""

    x: ArrayLike
    y: ArrayLike
    x_end: ArrayLike
    y_end: ArrayLike
    style: Style = Style()
    label: str = ""

    @property
    def endpoints(self) -> Floats:
        """An array of shape (segment, 4) with the columns x, y, x_end and y_end."""
        return np.column_stack(np.broadcast_arrays(*(np.asarray(values, float) for values in self[:4])))

    @property
    def is_vertical(self) -> bool:
        return bool(np.array_equal(self.x, self.x_end))


class Area(NamedTuple):
    """A filled polygon."""

    x: ArrayLike
    y: ArrayLike
    style: Style = Style()
    label: str = ""


class Annotation(NamedTuple):
    """A text label that starts immediately to the right of (`x`, `y`)."""

    x: float
    y: float
    text: str


type Mark = Line | Points | Segments | Area | Annotation


class Axis(NamedTuple):
    label: str
    limits: tuple[float, float]  # (left, right) or (bottom, top).
    ticks: Ticks | None = None  # None selects round numbers.

    def get_ticks(self, max_count: int) -> Ticks:
        return compute_ticks(*self.limits, max_count) if self.ticks is None else self.ticks


class HeatMap(NamedTuple):
    """An image that fills its subplot, with the first row at the top."""

    values: Floats  # NaN is rendered white.
    scale: Axis


class Subplot(NamedTuple):
    x: Axis
    y: Axis
    marks: Sequence[Mark]
    title: str = ""
    has_bold_title: bool = False
    height: float = 1.5  # Height of the plot area, in inches.
    top_axis: Axis | None = None  # A secondary x axis with the same limits.
    heat_map: HeatMap | None = None


class FigureSpec(NamedTuple):
    """A grid of subplots, each with its own axes so that the page can stack them on narrow screens."""

    subplots: Sequence[Subplot | None]  # In row-major order. None leaves an empty cell.
    column_count: int = 1
    width: float = PAGE_WIDTH
    title: str = ""
    side_subplot: Subplot | None = None  # A full-height subplot left of the grid, in figure files only.
    has_subplot_legends: bool = False  # For subplots in which one style has different meanings.

    @property
    def legend(self) -> Legend:
        return {} if self.has_subplot_legends else build_legend(self.subplots)


type Legend = dict[str, list[Line | Points | Segments | Area]]


def build_legend(subplots: Sequence[Subplot | None]) -> Legend:
    """Map each label in `subplots` to its first mark of each type."""
    entries: dict[str, dict[type, Line | Points | Segments | Area]] = {}
    for subplot in filter(None, subplots):
        for mark in subplot.marks:
            if not isinstance(mark, Annotation) and mark.label:
                entries.setdefault(mark.label, {}).setdefault(type(mark), mark)
    return {label: list(marks_by_type.values()) for label, marks_by_type in entries.items()}


def build_band(x: ArrayLike, low: ArrayLike, high: ArrayLike, style: Style, label: str = "") -> Area:
    """Return the filled area between the curves `low` and `high`."""
    return Area(np.append(x, np.flip(x)), np.append(low, np.flip(high)), style, label)


def build_rectangle(left: float, right: float, bottom: float, top: float, style: Style, label: str = "") -> Area:
    return Area([left, right, right, left], [bottom, bottom, top, top], style, label)


def compute_ticks(start: float, end: float, max_count: int) -> Ticks:
    """Return ticks at round values that divide `start` to `end` into at most `max_count` intervals."""
    low, high = sorted((start, end))
    exponent = math.floor(math.log10((high - low) / max_count))
    step = next(
        factor * 10.0**exponent for factor in (1, 2, 5, 10) if factor * 10.0**exponent * max_count >= high - low
    )
    decimals = max(0, -math.floor(math.log10(step) + 1e-9))
    multiples = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return [(n * step, f"{n * step:z.{decimals}f}".replace("-", "−")) for n in multiples]


def compute_padded_limits(*values: ArrayLike, margin: float = 0.04) -> tuple[float, float]:
    """Return axis limits that contain all finite `values`, padded by the fraction `margin` of their range."""
    all_values = np.concatenate([np.ravel(np.asarray(part, float)) for part in values])
    finite_values = all_values[np.isfinite(all_values)]
    if not len(finite_values):
        return 0.0, 1.0
    low, high = float(finite_values.min()), float(finite_values.max())
    padding = margin * (high - low) if high - low > 1e-9 * abs(high) else 1.0
    return low - padding, high + padding


def build_proportion_axis(label: str, step_count: int = 4) -> Axis:
    return Axis(label, (-0.03, 1.03), [(n / step_count, f"{n / step_count:g}") for n in range(step_count + 1)])


def build_category_axis(label: str, names: Sequence[str], is_inverted: bool = False) -> Axis:
    """Return an axis with the categories `names` at 0, 1, 2 and so on."""
    limits = (len(names) - 0.4, -0.6) if is_inverted else (-0.6, len(names) - 0.4)
    return Axis(label, limits, list(enumerate(names)))
