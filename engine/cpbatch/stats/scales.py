"""Conversions between Hz and auditory scales, with Praat's formulas (which the paper uses for erb)."""

from collections.abc import Callable
from typing import NamedTuple

import polars as pl

# The column of the clean table that names the scale to which Hz were converted.
SCALE_COLUMN = "hz_to"


class ScaleConversion(NamedTuple):
    from_hz: Callable[[pl.Expr], pl.Expr]
    to_hz: Callable[[pl.Expr], pl.Expr]


SCALES = {
    "erb": ScaleConversion(
        lambda hz: 11.17 * ((hz + 312) / (hz + 14680)).log() + 43,
        lambda erb: 14368 / (1 - ((erb - 43) / 11.17).exp()) - 14680,
    ),
    "bark": ScaleConversion(lambda hz: 7 * (hz / 650).arcsinh(), lambda bark: 650 * (bark / 7).sinh()),
    "mel": ScaleConversion(lambda hz: 550 * (1 + hz / 550).log(), lambda mel: 550 * ((mel / 550).exp() - 1)),
    "semitone": ScaleConversion(lambda hz: 12 * (hz / 100).log(2), lambda semitones: 100 * 2 ** (semitones / 12)),
}


def get_common_scale(table: pl.DataFrame) -> str | None:
    """Return the auditory scale of the positions in `table`, or None unless all rows share one."""
    scales = table[SCALE_COLUMN].unique().to_list() if SCALE_COLUMN in table.columns else []
    return scales[0] if len(scales) == 1 and scales[0] in SCALES else None
