"""SVG rendering of a `FigureSpec` for the HTML report.

Matplotlib would take a second to import and minutes to draw a cohort's listeners. Each subplot and legend entry is a
separate image, so that the page can reflow them. Lengths are in points. All styles are attributes, so an image renders
identically outside the page.
"""

import base64
import html
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy from PIL import Image

from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.colours import BLACK, VIRIDIS
from cpbatch.reporting.figure_spec import (
    Annotation,
    Area,
    Axis,
    FigureSpec,
    HeatMap,
    Line,
    Mark,
    Points,
    Segments,
    Style,
    Subplot,
    build_legend,
)
from cpbatch.reporting.text_layout import (
    FONT_SIZE,
    LINE_HEIGHT,
    estimate_text_width,
    fit_tick_labels,
    get_y_font_size,
    wrap_text,
    wrap_y_label,
)

NARROW_WIDTH = 300.0  # Wider subplots are also rendered at this width, to be legible on phones.
_TICK_LENGTH, _COLOUR_BAR_WIDTH = 3.0, 9.0
_INVALID_XML_PATTERN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# Path data relative to the current point, for radius r and diameter d.
_MARKER_PATHS = {
    "o": "m-{r},0a{r},{r} 0 1 0 {d},0a{r},{r} 0 1 0-{d},0z",
    "s": "m-{r},-{r}h{d}v{d}h-{d}z",
    "^": "m0,-{r}l{r},{d}h-{d}z",
    "v": "m0,{r}l{r},-{d}h-{d}z",
    "D": "m0,-{r}l{r},{r} -{r},{r} -{r},-{r}z",
}


class SvgImage(NamedTuple):
    width: float
    height: float
    body: str

    @property
    def markup(self) -> str:
        size = f'width="{self.width:.0f}" height="{self.height:.0f}" viewBox="0 0 {self.width:.0f} {self.height:.0f}"'
        font = f'font-family="Helvetica,Arial,sans-serif" font-size="{FONT_SIZE:g}" text-anchor="middle" fill="{BLACK}"'
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="--width:{self.width:.0f}px">'
            f'<g {font} stroke-linejoin="round">{self.body}</g></svg>'
        )

    @property
    def data_uri(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.markup.encode(errors="replace")).decode()


class SvgFigure(NamedTuple):
    title: SvgImage | None
    subplots: list[SvgImage]
    narrow_subplots: list[SvgImage]  # Empty if no subplot is wider than `NARROW_WIDTH`.
    legend: list[SvgImage]
    column_count: int


class _PlotArea(NamedTuple):
    """The bounds of a subplot's plot area within its image."""

    left: float
    top: float
    width: float
    height: float
    subplot: Subplot

    def transform_x(self, x: ArrayLike) -> Floats:
        return self.left + self.width * _normalise_to_axis(x, self.subplot.x)

    def transform_y(self, y: ArrayLike) -> Floats:
        return self.top + self.height * (1 - _normalise_to_axis(y, self.subplot.y))


def render_svg_figure(figure_spec: FigureSpec, note: str = "") -> SvgFigure:
    """Render `figure_spec` as SVG images, with `note` appended to the legend."""
    width = 72 * figure_spec.width / figure_spec.column_count
    legend = [_render_legend_entry(label, marks) for label, marks in figure_spec.legend.items()]
    if note:
        legend.append(_render_label(note, NARROW_WIDTH, ' font-style="italic"'))
    return SvgFigure(
        _render_label(figure_spec.title, 72 * figure_spec.width, ' font-weight="bold"') if figure_spec.title else None,
        _render_subplots(figure_spec, width),
        _render_subplots(figure_spec, NARROW_WIDTH) if width > NARROW_WIDTH else [],
        legend,
        figure_spec.column_count,
    )


def _render_label(text: str, max_width: float, attributes: str) -> SvgImage:
    text = wrap_text(text, max_width / 1.1 - 12)
    return SvgImage(
        1.1 * estimate_text_width(text) + 12,
        _compute_text_height(text) + 5,
        _render_text(6, 10, text, f' text-anchor="start"{attributes}'),
    )


def _render_subplots(figure_spec: FigureSpec, width: float) -> list[SvgImage]:
    """Render each subplot of `figure_spec` at `width`, with shared margins so that the axes align."""
    subplots = list(filter(None, figure_spec.subplots))
    left = max(_compute_left_margin(subplot) for subplot in subplots)
    right = 48.0 if any(subplot.heat_map for subplot in subplots) else 10.0
    width = max(width, left + right + 80)
    titles = [wrap_text(subplot.title, width - left - right + 12, 1.05 * FONT_SIZE) for subplot in subplots]
    top = 7 + max(map(_compute_text_height, titles)) + (24 if any(subplot.top_axis for subplot in subplots) else 0)
    images = [
        _render_subplot(_PlotArea(left, top, width - left - right, 72 * subplot.height, subplot), title, width)
        for subplot, title in zip(subplots, titles, strict=True)
    ]
    return list(map(_append_legend, images, subplots, strict=True)) if figure_spec.has_subplot_legends else images


def _append_legend(image: SvgImage, subplot: Subplot) -> SvgImage:
    for label, marks in build_legend([subplot]).items():
        entry = _render_legend_entry(label, marks, image.width - 24)
        body = f'{image.body}<g transform="translate(24 {image.height:.0f})">{entry.body}</g>'
        image = SvgImage(image.width, image.height + entry.height - 3, body)
    return image._replace(height=image.height + 6)


def _compute_left_margin(subplot: Subplot) -> float:
    max_label_width = max(
        (estimate_text_width(label, get_y_font_size(subplot)) for _, label in subplot.y.get_ticks(5)), default=0
    )
    return 12 + _compute_text_height(wrap_y_label(subplot)) + max_label_width


def _render_subplot(area: _PlotArea, title: str, width: float) -> SvgImage:
    subplot, bottom, centre_x = area.subplot, area.top + area.height, area.left + area.width / 2
    elements = [*_render_heat_map(area, subplot.heat_map)] if subplot.heat_map else []
    elements += [_render_mark(area, mark) for mark in subplot.marks]
    elements.append(_render_text(centre_x, 10, title, ' font-weight="bold"' if subplot.has_bold_title else ""))
    axis_paths = [f"M{area.left:.1f},{area.top:.1f}V{bottom:.1f}h{area.width:.1f}"]
    y_ticks, font = subplot.y.get_ticks(5), f' text-anchor="end" font-size="{get_y_font_size(subplot):g}"'
    for y, (_, label) in zip(area.transform_y([position for position, _ in y_ticks]).tolist(), y_ticks, strict=True):
        axis_paths.append(f"M{area.left:.1f},{y:.1f}h-{_TICK_LENGTH:g}")
        elements.append(
            _render_text(area.left - _TICK_LENGTH - 2, y + 7.4 - _compute_text_height(label) / 2, label, font)
        )
    elements.append(_render_rotated_text(9, area.top + area.height / 2, wrap_y_label(subplot)))
    x_ticks, is_rotated = fit_tick_labels(subplot.x, area.width)
    for x, (_, label) in zip(area.transform_x([position for position, _ in x_ticks]).tolist(), x_ticks, strict=True):
        axis_paths.append(f"M{x:.1f},{bottom:.1f}v{_TICK_LENGTH:g}")
        elements.append(
            _render_rotated_text(x + 3, bottom + 5, label, "end") if is_rotated else _render_text(x, bottom + 12, label)
        )
    tick_heights = (estimate_text_width(text) + 4 if is_rotated else _compute_text_height(text) for _, text in x_ticks)
    label_top = bottom + 4 + max(tick_heights, default=0)
    x_label = wrap_text(subplot.x.label, area.width + 16)
    elements.append(_render_text(centre_x, label_top + 9, x_label))
    if subplot.top_axis:
        axis_paths.append(f"M{area.left:.1f},{area.top:.1f}h{area.width:.1f}")
        for position, label in subplot.top_axis.get_ticks(4):
            axis_paths.append(f"M{area.transform_x(position):.1f},{area.top:.1f}v-{_TICK_LENGTH:g}")
            elements.append(_render_text(float(area.transform_x(position)), area.top - 5, label))
        elements.append(_render_text(centre_x, area.top - 15, subplot.top_axis.label))
    elements.append(_render_path("".join(axis_paths), Style(width=0.6)))
    return SvgImage(width, label_top + _compute_text_height(x_label) + 5, "".join(elements))


def _normalise_to_axis(values: ArrayLike, axis: Axis) -> Floats:
    """Map `values` linearly so that the limits of `axis` become 0 and 1."""
    start, end = axis.limits
    return np.asarray((np.asarray(values, float) - start) / (end - start))


def _render_mark(area: _PlotArea, mark: Mark) -> str:
    """Return the SVG element for `mark`, clipped to `area`."""
    if isinstance(mark, Annotation):
        return _render_text(
            float(area.transform_x(mark.x)) + 3,
            float(area.transform_y(mark.y)) + 2.8,
            mark.text,
            ' text-anchor="start"',
        )
    if isinstance(mark, Segments):
        endpoints = mark.endpoints
        x, y = area.transform_x(endpoints[:, ::2]), area.transform_y(endpoints[:, 1::2])
    else:
        x, y = area.transform_x(mark.x).reshape(-1, 1), area.transform_y(mark.y).reshape(-1, 1)
    clipped_x = x.clip(area.left, area.left + area.width)
    clipped_y = y.clip(area.top, area.top + area.height)
    is_visible = np.isfinite(x + y).all(axis=1)
    if isinstance(mark, Points | Segments):
        for values, clipped_values in ((x, clipped_x), (y, clipped_y)):
            is_visible &= (values == clipped_values).any(axis=1) | (clipped_values[:, 0] != clipped_values[:, -1])
    return _render_geometry(mark, np.stack([clipped_x[is_visible], clipped_y[is_visible]], axis=-1))


def _render_geometry(mark: Line | Points | Segments | Area, coordinates: Floats) -> str:
    """Return the SVG path for `mark`. `coordinates` has one row per point or segment."""
    if not len(coordinates):
        return ""
    style, template = mark.style, "%.1f,%.1f "
    if isinstance(mark, Points):
        radius = round(style.size * {"s": 0.45, "D": 0.65}.get(style.marker, 0.5), 1)
        template = "M%.1f,%.1f" + _MARKER_PATHS[style.marker].format(r=radius, d=2 * radius)
    elif isinstance(mark, Segments):
        template = "M%.1f,%.1f %.1f,%.1f"
    path_data = (template * len(coordinates)) % tuple(coordinates.ravel().tolist())
    if isinstance(mark, Points):
        fill = "#fff" if style.is_hollow else style.colour
        return _render_path(path_data, style._replace(width=style.size / 6, dash=()), fill)
    if isinstance(mark, Area):
        return _render_path(f"M{path_data}z", style._replace(width=0), style.colour)
    return _render_path(path_data if isinstance(mark, Segments) else f"M{path_data}", style)


def _render_path(path_data: str, style: Style, fill: str = "none") -> str:
    attributes = f'fill="{fill}" stroke="{style.colour}" stroke-width="{style.width:.2g}"'
    if style.dash:
        attributes += f' stroke-dasharray="{" ".join(f"{length * style.width:.2g}" for length in style.dash)}"'
    if style.opacity < 1:
        attributes += f' opacity="{style.opacity:g}"'
    return f'<path d="{path_data}" {attributes}/>'


def _render_legend_entry(
    label: str, marks: Sequence[Line | Points | Segments | Area], max_width: float = NARROW_WIDTH
) -> SvgImage:
    elements = [_render_geometry(mark, _get_legend_coordinates(mark)) for mark in marks]
    label = wrap_text(label, max_width - 34)
    elements.append(_render_text(28, 10, label, ' text-anchor="start"'))
    return SvgImage(34 + estimate_text_width(label), _compute_text_height(label) + 5, "".join(elements))


def _get_legend_coordinates(mark: Line | Points | Segments | Area) -> Floats:
    if isinstance(mark, Segments):
        return np.array([[14, 2, 14, 12] if mark.is_vertical else [4, 7, 24, 7]])
    coordinates = {Line: [4, 7, 24, 7], Points: [14, 7], Area: [8, 3, 20, 3, 20, 11, 8, 11]}
    return np.array(coordinates[type(mark)]).reshape(-1, 2)


def _render_heat_map(area: _PlotArea, heat_map: HeatMap) -> Iterator[str]:
    yield _render_raster(
        _normalise_to_axis(heat_map.values, heat_map.scale), area.left, area.top, area.width, area.height
    )
    left = area.left + area.width + 6
    yield _render_raster(np.linspace(1, 0, 128)[:, None], left, area.top, _COLOUR_BAR_WIDTH, area.height)
    for position, label in heat_map.scale.get_ticks(5):
        y = area.top + area.height * (1 - float(_normalise_to_axis(position, heat_map.scale)))
        yield _render_text(left + _COLOUR_BAR_WIDTH + 3, y + 2.8, label, ' text-anchor="start"')
    yield _render_rotated_text(left + _COLOUR_BAR_WIDTH + 29, area.top + area.height / 2, heat_map.scale.label)


def _render_raster(values: Floats, left: float, top: float, width: float, height: float) -> str:
    """Return an SVG image element with `values`, from 0 to 1, as an embedded viridis PNG."""
    anchors = np.array([list(bytes.fromhex(colour[1:])) for colour in VIRIDIS])
    palette = [np.interp(np.linspace(0, 1, 255), np.linspace(0, 1, len(anchors)), channel) for channel in anchors.T]
    pixels = np.where(np.isnan(values), 255, np.rint(254 * values.clip(0, 1))).astype(np.uint8)
    # Upsample, since some viewers interpolate when scaling and would blend adjacent rows.
    pixels = pixels.repeat(max(1, 600 // len(pixels)), axis=0).repeat(max(1, 390 // pixels.shape[1]), axis=1)
    image, stream = Image.fromarray(pixels), io.BytesIO()
    image.putpalette(np.column_stack(palette).astype(np.uint8).tobytes() + b"\xff\xff\xff")
    image.save(stream, "png", compress_level=3)
    return (
        f'<image x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height:.1f}" preserveAspectRatio="none" '
        'xmlns:xlink="http://www.w3.org/1999/xlink" '
        f'xlink:href="data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"/>'
    )


def _compute_text_height(text: str) -> float:
    return LINE_HEIGHT * (text.count("\n") + 1) if text else 0.0


def _render_text(x: float, y: float, text: str, attributes: str = "") -> str:
    lines = html.escape(_INVALID_XML_PATTERN.sub(" ", text), quote=False).split("\n")
    return "".join(
        f'<text x="{x:.1f}" y="{y + line_index * LINE_HEIGHT:.1f}"{attributes}>{line}</text>'
        for line_index, line in enumerate(lines)
        if line
    )


def _render_rotated_text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return _render_text(x, y, text, f' text-anchor="{anchor}" transform="rotate(-90 {x:.1f} {y:.1f})"')
