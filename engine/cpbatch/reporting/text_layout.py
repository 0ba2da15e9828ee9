"""Wrapping and abbreviation of figure text, based on estimated widths. Lengths are in points."""

import textwrap
from collections.abc import Sequence
from itertools import pairwise, takewhile

from rich.cells import cell_len

from cpbatch.reporting.figure_spec import Axis, Subplot, Ticks

FONT_SIZE, SMALL_FONT_SIZE, LINE_HEIGHT = 8.0, 7.0, 9.5
_CHARACTER_WIDTH = 0.58  # Conservative mean character width, as a fraction of the font size.


def estimate_text_width(text: str, font_size: float = FONT_SIZE) -> float:
    return _CHARACTER_WIDTH * font_size * max(map(cell_len, text.split("\n")))


def wrap_text(text: str, max_width: float, font_size: float = FONT_SIZE) -> str:
    if estimate_text_width(text, font_size) <= max_width:
        return text
    line_length = max(1, int(max_width / estimate_text_width(text, font_size) * max(map(len, text.split("\n")))))
    return "\n".join(textwrap.fill(line, line_length) for line in text.split("\n"))


def wrap_y_label(subplot: Subplot) -> str:
    """Wrap the y label of `subplot` to the axis height plus 12 points, or plus 30 if `subplot` has a title."""
    return wrap_text(subplot.y.label, 72 * subplot.height + (30 if subplot.title else 12))


def get_y_font_size(subplot: Subplot) -> float:
    return SMALL_FONT_SIZE if len(subplot.y.ticks or ()) * LINE_HEIGHT > 72 * subplot.height else FONT_SIZE


def fit_tick_labels(axis: Axis, length: float) -> tuple[Ticks, bool]:
    """Return the ticks of a horizontal `axis`, wrapped to avoid overlap, and whether to rotate the labels instead."""
    ticks = axis.get_ticks(max(4, int(length / 36)))
    if not ticks:
        return ticks, False
    positions = sorted(position for position, _ in ticks)
    span = abs(axis.limits[1] - axis.limits[0])
    max_width = length / span * min((b - a for a, b in pairwise(positions)), default=span) - 2
    if max(estimate_text_width(word) for _, label in ticks for word in label.split(" ")) > max_width:
        return [(position, label.replace("\n", " ")) for position, label in ticks], True
    return [(position, wrap_text(label, max_width)) for position, label in ticks], False


def abbreviate_names(names: Sequence[str], max_length: int = 22) -> list[str]:
    """Abbreviate `names` to `max_length` characters where they can remain distinct.

    The common prefix and suffix are elided first, and then the middle of each name.
    """
    if max(map(len, names), default=0) <= max_length:
        return list(names)
    unique_names = list(dict.fromkeys(names))
    if len(unique_names) > 1:
        # Keep a few common characters, so that sim07 is not reduced to 7.
        start = max(0, _count_common_prefix(unique_names) - 6)
        end = max(0, _count_common_prefix([name[::-1] for name in unique_names]) - 3)
        prefix, suffix = "…" if start else "", "…" if end else ""
        names = [prefix + name[start : len(name) - end] + suffix for name in names]
    half_length = max_length // 2
    short_names = [
        name if len(name) <= max_length else f"{name[: half_length - 1]}…{name[-half_length:]}" for name in names
    ]
    return short_names if len(set(short_names)) == len(unique_names) else list(names)


def _count_common_prefix(names: Sequence[str]) -> int:
    """Return the number of leading characters that all `names` share."""
    return sum(1 for _ in takewhile(lambda characters: len(set(characters)) == 1, zip(*names, strict=False)))
