"""The figure file formats, in a separate module so that --help has no slow imports."""

from typing import Literal

FigureFormat = Literal["pdf", "svg", "png"]
