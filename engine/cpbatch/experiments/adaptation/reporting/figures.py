"""Figure specifications for adaptation results. VOT is displayed in ms, regardless of `vot_scale`."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from cpbatch.experiments.adaptation.model import BIC_TIE_THRESHOLD
from cpbatch.experiments.adaptation.population import resolve_population
from cpbatch.experiments.adaptation.reporting.plot_data import BinnedChoices
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.colours import BLUE, GREY, LIGHT_GREY
from cpbatch.reporting.figure_spec import (
    COLUMN_WIDTH,
    DOTTED,
    PAGE_WIDTH,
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
    build_band,
    build_category_axis,
    build_proportion_axis,
    build_rectangle,
    compute_padded_limits,
    compute_ticks,
    get_series_style,
)
from cpbatch.reporting.group_figures import GroupMeans, arrange_subplots, build_means_subplot, build_measure_subplot
from cpbatch.settings import Population, Settings

MAX_SUBPLOT_COLUMNS = 4  # With more stops than this, the belief and population figures use a compact form.
_CONDITION_LABELS = {"long": "after long VOTs", "short": "after short VOTs", None: "no condition"}
_PREDICTOR_LABELS = {
    "ratio": "ln(VOT of token 1 / VOT of token 2)",
    "difference": "VOT of token 1 − VOT of token 2 (ms)",
}
_FIRST_RESPONSE_LABEL = "Proportion “token 1”"


def _split_by_condition(table: pl.DataFrame) -> list[tuple[str, pl.DataFrame, Style]]:
    """Return the label, rows and style of each condition in `table`."""
    partitions = table.partition_by("condition", as_dict=True)
    return [
        (label, partitions[condition,], get_series_style(n))
        for n, (condition, label) in enumerate(_CONDITION_LABELS.items())
        if (condition,) in partitions
    ]


def _convert_to_ms(values: ArrayLike, settings: Settings) -> Floats:
    return np.exp(values) if settings.vot_scale == "log" else np.asarray(values)


def _arrange_subplots(subplots: Sequence[Subplot], max_columns: int, title: str = "") -> FigureSpec:
    column_count = min(len(subplots), max_columns)
    return FigureSpec(subplots, column_count, COLUMN_WIDTH if column_count == 1 else PAGE_WIDTH, title)


def build_means_figure(choices: BinnedChoices, stops: Sequence[str]) -> FigureSpec:
    """Plot the mean rate of response 1 against the VOT predictor, by condition, for each of `stops`."""
    x_axis = Axis(_PREDICTOR_LABELS[choices.predictor], compute_padded_limits(choices.bins["x"], margin=0.08))
    subplots = []
    for stop in stops:
        groups, styles = [], []
        for label, rates, style in _split_by_condition(choices.listeners.filter(test_stop=stop)):
            bins = choices.bins.filter(pl.col("condition").eq_missing(rates["condition"][0]), test_stop=stop)
            # A row per listener and a column per bin.
            row_indices, column_indices = (rates[key].rank("dense").to_numpy() - 1 for key in ("listener", "step"))
            rate_matrix = np.full((row_indices.max() + 1, bins.height), np.nan)
            rate_matrix[row_indices, column_indices] = rates["first"]
            groups.append(
                GroupMeans.from_rates(label, bins["x"].to_numpy(), rate_matrix, (bins["x"], bins["covariance"]))
            )
            styles.append(style)
        subplot = build_means_subplot(groups, x_axis, build_proportion_axis(_FIRST_RESPONSE_LABEL), styles=styles)
        subplots.append(subplot._replace(title=f"Test stop /{stop}/", height=1.8))
    return _arrange_subplots(subplots, 2)


def build_choice_figure(choices: BinnedChoices, stops: Sequence[str]) -> FigureSpec:
    """Plot binned response rates and model predictions for each of `stops` and each condition."""
    x_axis, subplots = Axis(_PREDICTOR_LABELS[choices.predictor], compute_padded_limits(choices.bins["x"])), []
    for stop in stops:
        for label, bins, _ in _split_by_condition(choices.bins.filter(test_stop=stop)):
            x, rate, trial_counts = (bins[column].to_numpy() for column in ("x", "first", "trials"))
            marks: list[Mark] = [
                Line(x, bins[model], get_series_style(n), model) for n, model in enumerate(choices.models)
            ]
            # Avoids a standard error of 0 at rates 0 and 1.
            smoothed_rate = (rate * trial_counts + 0.5) / (trial_counts + 1)
            standard_error = np.sqrt(smoothed_rate * (1 - smoothed_rate) / trial_counts)
            marks.append(Segments(x, rate - standard_error, x, rate + standard_error, Style(width=0.8), "answers ± SE"))
            marks.append(Points(x, rate, Style(), "answers ± SE"))
            subplots.append(
                Subplot(
                    x_axis,
                    build_proportion_axis(_FIRST_RESPONSE_LABEL, 2),
                    marks,
                    f"Test stop /{stop}/, {label}",
                    height=1.3,
                )
            )
    return _arrange_subplots(subplots, 2)


def build_listener_figure(bins: pl.DataFrame, predictor: str, title: str) -> FigureSpec:
    """Plot one listener's response rates and covariance fit. `bins` is from `bin_listener_choices`."""
    marks: list[Mark] = [
        Line(bins["x"], bins["fit"], get_series_style(0), "covariance model"),
        Points(bins["x"], bins["first"], Style(is_hollow=True), "answers"),
    ]
    x_axis = Axis(_PREDICTOR_LABELS[predictor], compute_padded_limits(bins["x"], margin=0.08))
    return _arrange_subplots(
        [Subplot(x_axis, build_proportion_axis("Proportion choosing\ntoken 1", 2), marks, height=1.2)], 1, title
    )


def build_belief_figure(
    beliefs: pl.DataFrame, exposed_stops: set[tuple[str, str]], stops: Sequence[str], settings: Settings
) -> FigureSpec:
    """Plot the posterior mean ± SD by exposure block, for each test stop in `stops`."""
    population_stops = resolve_population(settings).stops
    stop_pairs = list(
        itertools.product(stops, population_stops)
        if len(population_stops) <= MAX_SUBPLOT_COLUMNS
        else zip(stops, stops, strict=True)
    )
    beliefs = pl.concat(beliefs.filter(test_stop=test_stop, stop=stop) for test_stop, stop in stop_pairs)
    limits = compute_padded_limits(
        *(_convert_to_ms(beliefs["mean"] + sign * beliefs["sd"], settings) for sign in (-1, 1))
    )
    block_limits = compute_padded_limits(beliefs["block"])
    x_axis = Axis(
        "Blocks of exposure",
        block_limits,
        compute_ticks(*block_limits, min(5, max(1, int(block_limits[1] - block_limits[0])))),
    )
    subplots = []
    for test_stop, stop in stop_pairs:
        is_exposed, marks = (test_stop, stop) in exposed_stops, list[Mark]()
        for label, rows, style in _split_by_condition(beliefs.filter(test_stop=test_stop, stop=stop)):
            mean, low, high = (_convert_to_ms(rows["mean"] + sign * rows["sd"], settings) for sign in (0, -1, 1))
            marks.append(build_band(rows["block"], low, high, style._replace(opacity=0.2)))
            marks += [
                Line(rows["block"], mean, style, label),
                Points(rows["block"], mean, style._replace(size=3), label),
            ]
        title = f"Test stop /{test_stop}/\nBelief about {'heard' if is_exposed else 'unheard'} /{stop}/"
        subplots.append(Subplot(x_axis, Axis("Believed mean VOT (ms)", limits), marks, title, not is_exposed, 1.2))
    return _arrange_subplots(subplots, min(len(population_stops), MAX_SUBPLOT_COLUMNS))


def build_population_figure(settings: Settings) -> FigureSpec:
    """Plot the 50% and 95% ellipses of talkers' mean VOTs per pair of stops, or a heat map for many stops."""
    population = resolve_population(settings)
    if len(population.stops) > MAX_SUBPLOT_COLUMNS:
        return _build_correlation_figure(population)
    subplots, angles = [], np.linspace(0, 2 * math.pi, 90)
    for i, j in itertools.combinations(range(len(population.stops)), 2):
        covariance = np.array(population.covariance)[np.ix_([i, j], [i, j])]
        mean = np.array(population.mean)[[i, j], None]
        ellipse = np.linalg.cholesky(covariance) @ [np.cos(angles), np.sin(angles)]
        outer_contour, inner_contour = (
            _convert_to_ms(mean + math.sqrt(-2 * math.log(1 - probability)) * ellipse, settings)
            for probability in (0.95, 0.5)
        )
        limits, centre = compute_padded_limits(outer_contour), _convert_to_ms(mean, settings)
        marks: list[Mark] = [
            Area(outer_contour[0], outer_contour[1], Style(BLUE, opacity=0.2), "95% of talkers"),
            Area(inner_contour[0], inner_contour[1], Style(BLUE, opacity=0.5), "50% of talkers"),
            Line(limits, limits, Style(GREY, 0.8, DOTTED), "equal VOTs"),
            Points(centre[0], centre[1], Style(size=3), "mean"),
        ]
        x_axis, y_axis = (Axis(f"Mean VOT of /{population.stops[k]}/ (ms)", limits) for k in (i, j))
        r = covariance[0, 1] / np.sqrt(covariance.diagonal().prod())
        subplots.append(Subplot(x_axis, y_axis, marks, f"r = {r:.2f}", height=1.65))
    return _arrange_subplots(subplots, 3)


def _build_correlation_figure(population: Population) -> FigureSpec:
    sd, ticks = np.sqrt(np.diagonal(population.covariance)), list(enumerate(f"/{stop}/" for stop in population.stops))
    correlations, axis_limit = population.covariance / np.outer(sd, sd), len(ticks) - 0.5
    heat_map = HeatMap(correlations, Axis("Correlation of talkers' means", (min(0, correlations.min()), 1)))
    subplot = Subplot(
        Axis("", (-0.5, axis_limit), ticks), Axis("", (axis_limit, -0.5), ticks), [], height=3.4, heat_map=heat_map
    )
    return FigureSpec([subplot], width=0.7 * PAGE_WIDTH)


def build_bic_figure(fits: pl.DataFrame, stops: Sequence[str]) -> FigureSpec:
    """Plot each model's BIC minus the minimum BIC, for each of `stops`."""
    fits = fits.with_columns(excess=pl.col("bic") - pl.col("bic").min().over("test_stop"))
    max_excess = max(fits["excess"].to_numpy().max(), 2 * BIC_TIE_THRESHOLD)
    x_axis, subplots = Axis("BIC above the best", (-0.07 * max_excess, 1.3 * max_excess)), []
    for stop in stops:
        stop_fits, marks = fits.filter(test_stop=stop), list[Mark]()
        for row, excess in enumerate(stop_fits["excess"]):
            marks.append(
                build_rectangle(
                    0, excess, row - 0.35, row + 0.35, Style(BLUE if excess < BIC_TIE_THRESHOLD else LIGHT_GREY)
                )
            )
            marks.append(Annotation(excess, row, f"{excess:,.1f}"))
            if excess < BIC_TIE_THRESHOLD:
                marks.append(Points(-0.03 * max_excess, row, Style(BLUE, marker="D"), "the best, or tied with it"))
        model_axis = build_category_axis("", stop_fits["model"].to_list(), is_inverted=True)
        subplots.append(Subplot(x_axis, model_axis, marks, f"Test stop /{stop}/"))
    return _arrange_subplots(subplots, 2 if len(stops) in (2, 4) else 3)


def build_sensitivity_figure(listeners: pl.DataFrame, stops: Sequence[str]) -> FigureSpec:
    """Plot the d′ of `listeners` by condition, for each of `stops`."""
    subplots = []
    for stop in stops:
        if conditions := _split_by_condition(listeners.drop_nulls("d_prime").filter(test_stop=stop)):
            values = {label: rows["d_prime"].to_numpy() for label, rows, _ in conditions}
            styles = [style for _, _, style in conditions]
            subplots.append(build_measure_subplot("d′", values, title=f"Test stop /{stop}/", styles=styles))
    limits = compute_padded_limits(0, *(subplot.y.limits for subplot in subplots), margin=0.02)
    zero_line_style = Style(GREY, 0.6)
    return arrange_subplots(
        [
            subplot._replace(
                y=Axis("d′", limits), marks=[Line(subplot.x.limits, (0, 0), zero_line_style), *subplot.marks]
            )
            for subplot in subplots
        ]
    )
