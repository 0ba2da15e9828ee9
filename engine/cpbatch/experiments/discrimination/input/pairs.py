"""The position and distance of each trial's pair, from a position column or from two to four stimuli."""

from dataclasses import dataclass

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import (
    create_missing_column_error,
    find_role_column,
    has_values,
    is_empty,
    parse_label,
    parse_number,
)
from cpbatch.io.hints import create_column_option, create_repeated_option, sanitise_column_name
from cpbatch.io.options import ScaleName
from cpbatch.io.patterns import ContinuumExpression, infer_continua
from cpbatch.io.roles import STIMULUS_X_PATTERN, normalise_name
from cpbatch.io.source_table import RowCheck, SourceTable
from cpbatch.stats.positions import (
    AmbiguousNamesError,
    create_ambiguous_names_error,
    detect_continuum_name,
    find_populated_column,
    parse_position_column,
    parse_positions,
)
from cpbatch.stats.scales import SCALE_COLUMN, SCALES


@dataclass(frozen=True)
class StimulusPairs:
    columns: list[str]
    position: pl.Expr
    distance: pl.Expr
    stimuli: list[pl.Expr]  # In presentation order; empty if only the position is known.
    row_checks: list[RowCheck]
    interpretations: tuple[str, ...]
    name_pattern: str | None  # The part common to all stimulus names.
    continuum: ContinuumExpression | None

    @property
    def odd_interval(self) -> pl.Expr:
        """The 1-based index of the stimulus that differs from all others; null unless there is exactly one."""
        unique_masks = [
            pl.sum_horizontal(stimulus == other_stimulus for other_stimulus in self.stimuli) == 1
            for stimulus in self.stimuli
        ]
        interval = pl.sum_horizontal(is_unique * n for n, is_unique in enumerate(unique_masks, 1))
        return pl.when(pl.sum_horizontal(unique_masks) == 1).then(interval)


def _find_position_columns(table: SourceTable, row_mask: pl.Expr | None) -> tuple[str | None, list[str], list[str]]:
    """Return the position column, the columns with one stimulus each, and the columns to read stimuli from.

    The last list equals the per-stimulus columns if any exist. Otherwise it holds the single column with all of a
    trial's stimuli, if there is one.
    """
    declared_roles = {role for role, column in table.reading.columns.items() if column}
    numbered_columns = [find_populated_column(table, f"stimulus{n}", row_mask) for n in range(1, 5)]
    separate_columns = (
        [column for column in numbered_columns if column]
        if all(numbered_columns[:2]) and "stimulus" not in declared_roles
        else []
    )
    columns = separate_columns or [column for column in [find_populated_column(table, "stimulus", row_mask)] if column]
    if "position" not in declared_roles and {"stimulus", "stimulus1", "stimulus2"} & declared_roles:
        return None, separate_columns, columns
    # Without stimulus columns, keep an empty position column so that the error can cite its first cell.
    position = find_populated_column(table, "position", row_mask) if columns else find_role_column(table, "position")
    return position, separate_columns, columns


def find_stimulus_columns(table: SourceTable) -> list[str]:
    """Return the names of the position, distance and stimulus columns of `table`."""
    position, _, columns = _find_position_columns(table, None)
    distance = find_populated_column(table, "distance", None)
    return list(dict.fromkeys(column for column in (position, distance, *columns) if column))


def locate_pairs(table: SourceTable, has_response: pl.Expr) -> StimulusPairs:
    """Return the position and distance of each row's pair. Only rows where `has_response` is true are validated."""
    declared_roles = table.reading.columns
    row_mask = has_response if table.collect_query(table.frame.filter(has_response).head(1)).height else None
    position_column, separate_columns, columns = _find_position_columns(table, row_mask)
    distance_column = find_role_column(table, "distance")
    x_columns = [
        name
        for name in table.schema
        if STIMULUS_X_PATTERN.fullmatch(normalise_name(name)) and name not in separate_columns
    ]
    if (
        separate_columns
        and "stimulus3" not in declared_roles
        and any(has_values(table, name, row_mask) for name in x_columns)
    ):
        raise InputError(
            t"{table.name}: the order of {format_truncated_list([*separate_columns, *x_columns])} is not known (AXB or "
            t"ABX?). Give it as "
            t"{create_repeated_option('column', ['stimulus1=NAME', 'stimulus2=NAME', 'stimulus3=NAME'])}."
        )
    if table.reading.hz_to and (SCALE_COLUMN in table.schema or (position_column and distance_column)):
        raise InputError(
            t"{Option('hz_to')}: {table.name} is already converted, or has a distance that can't be. Leave it out."
        )
    if not (position_column or columns):
        hint = (
            t"Name it with {Option('column', 'position=NAME')}, or the stimuli with "
            t"{create_repeated_option('column', ['stimulus1=NAME', 'stimulus2=NAME'])}."
        )
        raise create_missing_column_error(table, "'position', nor both 'stimulus1' and 'stimulus2'", hint)

    stimuli: list[pl.Expr] = []
    row_checks: list[RowCheck] = []
    interpretations: tuple[str, ...] = ()
    try:
        if columns and not (position_column and distance_column):
            stimuli, row_checks, interpretations = parse_positions(
                table, columns, has_response, is_multi_stimulus=not separate_columns
            )
        elif separate_columns and distance_column:
            # Position and distance are read from their columns; the stimuli only validate the distance.
            stimulus_values = parse_positions(table, separate_columns, has_response, is_multi_stimulus=False)[0]
            _validate_distance_column(table, distance_column, separate_columns, has_response, stimulus_values)
        if len(stimuli) == 1 and not position_column:
            raise InputError(
                t"{table.name}, column '{columns[0]}': With one stimulus a trial this looks like identification "
                t"(labelling): add {Option('experiment', 'identification')}. If each number stands for a pair of "
                t"sounds, add {create_column_option('position', columns[0])}."
            )
    except AmbiguousNamesError as error:
        # With a position column, the stimuli are optional: they would only supply the distance.
        if not position_column:
            raise create_ambiguous_names_error(table, columns, error) from None
    if len(stimuli) > 1:
        low, high = pl.min_horizontal(stimuli), pl.max_horizontal(stimuli)
        pair_position, pair_distance = (low + high) / 2, high - low
        has_third_stimulus = pl.any_horizontal(
            (stimulus_value != low) & (stimulus_value != high) for stimulus_value in stimuli
        )
        if distance_column:
            # Catch trials may carry their block's distance, but they name the same stimulus twice.
            is_catch = (
                parse_label(table, columns[0]) == parse_label(table, columns[1]) if len(columns) == 2 else pl.lit(False)
            )
            _validate_distance_column(
                table, distance_column, columns, has_response & ~is_catch.fill_null(False), stimuli
            )
        if table.reading.hz_to:
            _raise_if_uniform_in_hz(table, has_response, low, high, table.reading.hz_to)
        if len(stimuli) > 2:
            pattern_hint = (
                ""
                if separate_columns
                else t" If one of its numbers is a repetition, pick out the others with {Option('pattern')}."
            )
            message = t"is in a trial of three different stimuli, which has no one pair.{pattern_hint}"
            row_checks.append(RowCheck(has_response & has_third_stimulus, columns[0], message))
    else:
        columns, stimuli, row_checks, interpretations = [], [], [], ()
        pair_distance = parse_number(table, distance_column) if distance_column else pl.lit(None, pl.Float64)
        if distance_column:
            is_invalid = ~is_empty(table, distance_column) & (pair_distance < 0).fill_null(True)
            row_checks.append(
                RowCheck(has_response & is_invalid, distance_column, "is not a distance. Give a number of 0 or more.")
            )
    if position_column:
        column_position, position_checks, position_interpretations = parse_position_column(
            table, position_column, has_response
        )
        if (
            stimuli
            and "position" not in declared_roles
            and table.count_rows(
                has_response
                & ((column_position - pair_position).abs() > 0.05 * pair_distance + 1e-6 * pair_position.abs())
            )
        ):
            assignments = [
                f"stimulus{n if separate_columns else ''}={sanitise_column_name(name)}"
                for n, name in enumerate(columns, 1)
            ]
            raise InputError(
                t"{table.name}: the column '{position_column}' is not the midpoint of "
                t"{format_truncated_list(columns)}. To go by the stimuli, add "
                t"{create_repeated_option('column', assignments)}; to go by that column, add "
                t"{create_column_option('position', position_column)}."
            )
        pair_position, row_checks = column_position, row_checks + position_checks
        interpretations += position_interpretations
    used_columns = [column for column in (position_column, distance_column, *columns) if column]
    name_pattern = detect_continuum_name(table, columns[0], has_response) if columns else None
    continuum = infer_continua(table, columns or [name for name in [position_column] if name], has_response)
    return StimulusPairs(
        used_columns, pair_position, pair_distance, stimuli, row_checks, interpretations, name_pattern, continuum
    )


def _validate_distance_column(
    table: SourceTable,
    column: str,
    stimulus_column_names: list[str],
    has_response: pl.Expr,
    stimulus_values: list[pl.Expr],
) -> None:
    """Raise `InputError` if the distances in `column` disagree with `stimulus_values`.

    The column may be signed, use another unit, or count steps.
    """
    column_distance = parse_number(table, column).abs()
    low, high = pl.min_horizontal(stimulus_values), pl.max_horizontal(stimulus_values)

    def is_inconsistent(pair_distance: pl.Expr) -> pl.Expr:
        unit = table.collect_query(
            table.frame.filter(has_response, pair_distance > 0).select((column_distance / pair_distance).median())
        ).item()
        return (column_distance - (unit or 0) * pair_distance).abs() > 0.2 * column_distance

    is_invalid = (column_distance == 0) != (high == low)
    # Steps converted by --stimuli or --hz-to need not remain evenly spaced.
    if not (table.reading.stimuli or table.reading.hz_to) and table.count_rows(
        has_response & (is_uneven := is_inconsistent(high - low))
    ):
        endpoints = table.collect_query(
            table.frame.filter(has_response).select(low=low, high=high).unique()
        ).drop_nulls()
        values = pl.concat(endpoints.get_columns()).unique().sort()
        low_rank, high_rank = (
            endpoint.replace_strict(values, range(len(values)), default=None) for endpoint in (low, high)
        )
        if table.count_rows(has_response & is_inconsistent(high_rank - low_rank)):
            is_invalid |= is_uneven
    message = (
        t"is not the distance between the stimuli as they were read from "
        t"{format_truncated_list(stimulus_column_names)}. Check which number in their names is the position on the "
        t"continuum ({Option('pattern')}), or leave such rows out with {Option('where')}. To go by the stimuli alone, "
        t"add {create_column_option('distance')}."
    )
    table.validate_rows([RowCheck(has_response & is_invalid, column, message)])


def _raise_if_uniform_in_hz(
    table: SourceTable, has_response: pl.Expr, low: pl.Expr, high: pl.Expr, scale: ScaleName
) -> None:
    """Raise `InputError` if the pairs have a constant distance in Hz that varies on `scale`.

    Each distance would otherwise be fitted as a separate series.
    """
    distance_hz = (SCALES[scale].to_hz(high) - SCALES[scale].to_hz(low)).round(3)
    pairs = table.collect_query(
        table.frame.filter(has_response, high > low).select(low=low, high=high, hz=distance_hz).unique()
    )
    closest_pairs = pairs.filter(pl.col("hz") == pl.col("hz").min())
    pair_distance, span = pl.col("high") - pl.col("low"), pl.col("high").max() - pl.col("low").min()
    if closest_pairs.height < 3 or closest_pairs.select(span).item() < 0.8 * pairs.select(span).item():
        return
    if closest_pairs.select(pair_distance.max() > 1.05 * pair_distance.min()).item():
        raise InputError(
            t"{table.name}: the pairs are {closest_pairs['hz'][0]:g} Hz apart all along the continuum, so in {scale} "
            t"their distance varies, and a peak could come from the stimuli. Analyse them in Hz, without "
            t"{Option('hz_to')}."
        )
