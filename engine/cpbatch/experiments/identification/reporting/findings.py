"""The finding about each group's boundary, and its caveats, from the tables `means` and `mean_curves`."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import polars as pl

from cpbatch.experiments.identification.cohort.group_statistics import MEAN_LAPSE
from cpbatch.experiments.identification.reporting.overview import (
    IdentificationGroup,
    compute_slope_decimals,
    format_label_pair,
    has_population_model,
    list_model_terms,
)
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.formatting import format_count, join_with_and
from cpbatch.reporting.components import Row, TextBlock, format_with_interval
from cpbatch.reporting.units import ContinuumUnits, get_continuum_units
from cpbatch.stats.comparisons import get_stratifying_columns
from cpbatch.stats.design_matrix import MIN_CELL_LISTENERS

_MAX_PROSE_BOUNDARIES = 2  # More boundaries are shown as a table.
_MIN_RISE = 0.25  # Of the population curve over the continuum. Below it, the location is poorly defined.
_MIN_REPORTED_GUESSERS = 0.1
_MIN_POSITIONS = 3  # With fewer in a group, its location and width are determined by the priors.
_FLAT_NOTE = "In a flat group, the labels hardly depend on position, so there is no boundary to locate."


class GroupBoundary(NamedTuple):
    """One boundary of one group."""

    group: IdentificationGroup
    estimate: Row  # The row of `means`, with the listener's own fit if it has one listener.

    @property
    def name(self) -> str:
        """The group's title, and the boundary's labels if the group has several boundaries."""
        label_pair = format_label_pair(self.estimate) if len(self.group.labels) > 2 else ""
        return ": ".join(filter(None, [self.group.title, label_pair]))

    @property
    def has_estimate(self) -> bool:
        return self.estimate["location"] is not None

    @property
    def is_modelled(self) -> bool:
        """Whether `estimate` is a group's, and not one listener's own fit."""
        return self.estimate["width"] is not None and self.estimate["listeners"] > 1

    @property
    def is_flat(self) -> bool:
        """Whether the population's curve is too flat for the model to give a location."""
        return self.is_modelled and not self.has_estimate


def list_group_boundaries(groups: Sequence[IdentificationGroup]) -> list[GroupBoundary]:
    return [GroupBoundary(group, _get_boundary_estimate(group, mean)) for group in groups for mean in group.means]


def _get_boundary_estimate(group: IdentificationGroup, mean: Row) -> Row:
    """Return `mean`, or for one listener or too few positions, the own fit with status `ok` if there is one."""
    fits = group.fits.filter(boundary=mean["boundary"])
    if mean["listeners"] != 1 and group.position_count >= _MIN_POSITIONS:
        return mean
    ok_fits = fits.filter(status="ok").with_columns(lapse=MEAN_LAPSE, location_median="location")
    no_estimate = {name: None for name in mean if name.startswith(("location", "width", "slope", "lapse"))}
    return {**mean, **no_estimate, **(ok_fits.row(0, named=True) if ok_fits.height else {})}


def build_boundary_findings(
    result: IdentificationResultTables, boundaries: Sequence[GroupBoundary]
) -> Iterator[TextBlock]:
    """Yield a paragraph for each of `boundaries`, or one table if there are more than `_MAX_PROSE_BOUNDARIES`."""
    if result.record.settings.fit_only:
        ok_count = result.fits.filter(status="ok").height
        yield TextBlock(
            f"{ok_count:,} of {format_count(result.fits.height, 'curve')} show a boundary. With --fit-only, the table "
            "of fits has their estimates, without intervals or means."
        )
    elif len(boundaries) > _MAX_PROSE_BOUNDARIES:
        yield _build_boundary_table(result, boundaries)
    else:
        for boundary in boundaries:
            title = f"{boundary.group.title}: " if boundary.group.title else ""
            yield TextBlock(title + " ".join(_describe_boundary(result, boundary)))


def _format_between_labels(row: Row) -> str:
    return f"between “{row['lower_label']}” and “{row['upper_label']}”"


def _format_sd_scope(result: IdentificationResultTables) -> str:
    """Return the phrase that names the units of `location_sd`, and says if it is common to the compared groups."""
    settings = result.record.settings
    if not has_population_model(result):
        return "between listeners"
    series_keys = ["listener", *get_stratifying_columns(settings)]
    series_count = result.listeners.n_unique(series_keys)
    columns = [name for name in settings.compare if result.listeners.n_unique([*series_keys, name]) > series_count]
    columns += [name for name in settings.covariate if name in settings.trial_columns]
    unit_text = f"curves, one for each {join_with_and(['listener', *columns])}" if columns else "listeners"
    return f"between {unit_text}{' (pooled)' if settings.compare else ''}"


def _describe_boundary(result: IdentificationResultTables, boundary: GroupBoundary) -> Iterator[str]:
    row, units = boundary.estimate, get_continuum_units(result)
    if not boundary.has_estimate:
        yield _explain_missing_estimate(result, boundary)
        return
    count, total_count = row["listeners"], row["listeners"] + row["left_out"]
    count_text = f"{count:,} of the {total_count:,}" if row["left_out"] else f"{count:,}"
    label_text = _format_between_labels(row)
    location_text = units.format_position(row["location"], row["location_low"], row["location_high"])
    if total_count == 1:
        yield f"The boundary {label_text} lies at {location_text}."
    elif count == 1 and has_population_model(result):
        yield f"For the one included listener of {total_count:,}, the boundary {label_text} lies at {location_text}."
    elif count == 1:
        yield f"One of the {total_count:,} listeners shows a boundary {label_text}, at {location_text}."
    else:
        mean_text = f"lies at {location_text}, with an SD of {units.format_quantity(row['location_sd'])}"
        sd_scope = _format_sd_scope(result)
        if has_population_model(result):
            yield f"For {count_text} listeners, the mean boundary {label_text} {mean_text} {sd_scope}."
        else:
            yield f"{'' if row['left_out'] else 'All '}{count_text} listeners show a boundary {label_text}."
            yield f"On average it {mean_text} between listeners."
    ci_text = "" if row["width_low"] is None else f" (95% CI {units.format_range(row['width_low'], row['width_high'])})"
    yield (
        f"The {'typical ' if count > 1 else ''}curve is {units.format_quantity(row['width'])} wide{ci_text} from 5% "
        f"to 95% of its rise, which is a logistic slope of {row['slope']:.{compute_slope_decimals(result)}f} per "
        f"{units.unit or 'unit'}."
    )


def _explain_missing_estimate(result: IdentificationResultTables, boundary: GroupBoundary) -> str:
    statuses = boundary.group.fits["status"]
    if boundary.is_flat:
        return (
            f"For {boundary.estimate['listeners']:,} listeners taken together, the labels hardly depend on position, "
            f"so there is no boundary {_format_between_labels(boundary.estimate)} to locate."
        )
    if len(statuses) and (statuses == "too few positions").all():
        return "No listener heard enough positions for a boundary to be sought."
    if has_population_model(result) and not boundary.estimate["listeners"]:
        return f"No listener is included, so the boundary {_format_between_labels(boundary.estimate)} has no estimate."
    return f"No listener shows a boundary {_format_between_labels(boundary.estimate)}."


def _build_boundary_table(result: IdentificationResultTables, boundaries: Sequence[GroupBoundary]) -> TextBlock:
    """Return the table of mean boundaries. Labels common to all rows move to the caption, to narrow the table."""
    units, is_one_pair = get_continuum_units(result), len({format_label_pair(row) for _, row in boundaries}) == 1
    key_header = ", ".join(boundaries[0].group.group.keys.columns)
    rows = [[key_header, "listeners", units.append_unit("boundary"), "SD", units.append_unit("width")]]
    for boundary in boundaries:
        group, row = boundary
        cells = [format_with_interval(row, name, units.decimals) for name in ("location", "location_sd", "width")]
        rows.append(
            [
                ": ".join(filter(None, [group.level_names, "" if is_one_pair else format_label_pair(row)])),
                f"{row['listeners']:,} of {row['listeners'] + row['left_out']:,}",
                *(["flat", "", ""] if boundary.is_flat else cells),
            ]
        )
    label_text = f" {_format_between_labels(boundaries[0].estimate)}" if is_one_pair else ""
    source_text = ", from the population model" if has_population_model(result) else " of the listeners who show one"
    return TextBlock(
        f"The mean boundary{label_text}{source_text}, with its 95% CI and the SD "
        f"{_format_sd_scope(result)}. The width is the distance over which the typical curve makes 5% to 95% "
        "of its rise.",
        rows,
        notes=[_FLAT_NOTE] if any(boundary.is_flat for boundary in boundaries) else [],
    )


def generate_population_warnings(
    result: IdentificationResultTables, boundaries: Sequence[GroupBoundary]
) -> Iterator[str]:
    """Yield the caveats on the population model's estimates of `boundaries`."""
    settings, units = result.record.settings, get_continuum_units(result)
    modelled = [boundary for boundary in boundaries if boundary.is_modelled]

    def warn_if(predicate: Callable[[GroupBoundary], bool], subject: str, consequence: str) -> Iterator[str]:
        if matches := [boundary for boundary in modelled if predicate(boundary)]:
            yield f"{subject}{_format_scope(matches, boundaries)}{consequence}"

    yield from warn_if(
        lambda boundary: not boundary.estimate["converged"],
        "The population model did not converge",
        ", so don't rely on its estimates or tests.",
    )
    yield from warn_if(
        lambda boundary: boundary.has_estimate and _compute_rise(result, boundary) < _MIN_RISE,
        f"The labels change by less than {100 * _MIN_RISE:.0f} percentage points over the whole continuum",
        ", so the boundary's location and width mean little.",
    )
    yield from warn_if(
        _is_beyond_continuum,
        "The mean boundary lies beyond an end of the continuum",
        f", so it is extrapolated from the shape of the curve{_format_continuum(modelled, units)}.",
    )
    yield from _describe_guessers([boundary for boundary in modelled if not boundary.is_flat])
    yield from warn_if(
        lambda boundary: boundary.estimate["location_lapses"] == "free",
        "Lapses may favour one label more in some conditions than in others",
        ", so the location comes from the fit in which lapses may differ.",
    )
    yield from warn_if(
        lambda boundary: boundary.estimate["listeners"] < MIN_CELL_LISTENERS,
        "There is no interval",
        f", since one takes {MIN_CELL_LISTENERS} listeners.",
    )
    if modelled and settings.item:
        yield f"The model's intervals and tests allow for variation between items ({settings.item}) and listeners."
    if modelled and (covariates := [name for name in list_model_terms(result)[0] if name in settings.covariate]):
        yield (
            f"Boundaries, widths and differences between groups are estimated at the mean of "
            f"{join_with_and(covariates)}."
        )


def _format_scope(matches: Sequence[GroupBoundary], boundaries: Sequence[GroupBoundary]) -> str:
    """Return a parenthesis that names `matches`, or an empty string if they are all of `boundaries`."""
    return "" if len(matches) == len(boundaries) else f" ({'; '.join(boundary.name for boundary in matches)})"


def _format_continuum(boundaries: Sequence[GroupBoundary], units: ContinuumUnits) -> str:
    ranges = {boundary.group.position_range for boundary in boundaries}
    return f". The positions run from {units.format_range(*min(ranges))}" if len(ranges) == 1 else ""


def _is_beyond_continuum(boundary: GroupBoundary) -> bool:
    first_position, last_position = boundary.group.position_range
    return boundary.has_estimate and not first_position <= boundary.estimate["location"] <= last_position


def _compute_rise(result: IdentificationResultTables, boundary: GroupBoundary) -> float:
    """Return the change of the population's rate above `boundary`, from the first position to the last."""
    group = boundary.group
    upper_labels = list(group.labels[boundary.estimate["boundary"] :])
    rows = group.group.filter_rows(result.mean_curves).filter(pl.col("label").is_in(upper_labels))
    rates = rows.group_by("position").agg(pl.col("fit").sum()).sort("position")["fit"]
    return float(rates[-1] - rates[0])


def _describe_guessers(modelled: Sequence[GroupBoundary]) -> Iterator[str]:
    """Yield a sentence if any of `modelled` has at least `_MIN_REPORTED_GUESSERS` guessers."""
    proportions = [boundary.estimate["guessers"] for boundary in modelled]
    if max(proportions, default=0) < _MIN_REPORTED_GUESSERS:
        return
    if len(modelled) > _MAX_PROSE_BOUNDARIES:
        proportion_text = f"{min(proportions):.0%} to {max(proportions):.0%}, depending on the row above"
    else:
        proportion_text = join_with_and(
            [
                f"{proportion:.0%}{f' for {boundary.name}' if boundary.name else ''}"
                for boundary, proportion in zip(modelled, proportions, strict=True)
            ]
        )
    yield (
        "The estimated share of curves that are guesses, with labels that don't depend on position, is "
        f"{proportion_text}. The width and the lapse rate are those of the others."
    )
