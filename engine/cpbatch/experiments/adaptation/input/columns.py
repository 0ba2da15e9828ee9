"""Column mapping and validation of adaptation input, which has a row per exposure or test trial."""

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.base import MatchLevel
from cpbatch.io.columns import (
    create_missing_column_error,
    find_role_column,
    is_empty,
    map_distinct_values,
    normalise_values,
    parse_number,
    parse_text,
)
from cpbatch.io.dataset import ColumnMapping
from cpbatch.io.hints import create_repeated_option
from cpbatch.io.roles import infer_roles
from cpbatch.io.run_length import find_first_row
from cpbatch.io.source_table import RowCheck, SourceTable
from cpbatch.io.validation.missing_responses import has_response

_REQUIRED_ROLE_HINTS = {
    "trial": "Add one that numbers each listener's trials in the order of presentation.",
    "phase": "Add one that says 'exposure' or 'test'.",
    "stop": "Add one that names the stop, such as p, t or k.",
    "vot": "Add one with the VOT of each exposure token, in ms.",
    "vot1": "Add one with the VOT of each test pair's first token, in ms.",
    "vot2": "Add one with the VOT of each test pair's second token, in ms.",
    "response": "Add one that says which token was chosen, 1 or 2.",
}
CONDITION_SIGNS = {"long": 1.0, "short": -1.0}
MAX_VOT = 500  # In ms. Speech has no longer VOTs, and 999 may be a missing-value code.
IS_EXPOSURE = pl.col("phase").eq_missing("exposure")
HAS_RESPONSE = pl.col("response").is_not_null()


def select_exempt_exposure(table: SourceTable, column: str) -> pl.Expr:
    """Return a mask of the exposure rows that a --where condition on `column` must not remove.

    They are exempt if `column` is empty on every exposure row, as a reaction time is.
    """
    phase_column = require_column(table, "phase", _REQUIRED_ROLE_HINTS["phase"])
    is_exposure = normalise_values(table, phase_column).eq_missing("exposure")
    return pl.lit(False) if table.count_rows(is_exposure & ~is_empty(table, column)) else is_exposure


def require_column(table: SourceTable, role: str, hint: str) -> str:
    """Return the column with `role`, or raise `InputError` with `hint`."""
    column = find_role_column(table, role)
    if column is None:
        raise create_missing_column_error(table, f"'{role}'", hint)
    return column


def build_vot_checks(
    table: SourceTable, column: str, row_mask: pl.Expr, magnitude: pl.Expr | None = None
) -> list[RowCheck]:
    """Build the checks of the VOT `column` for the rows in `row_mask`.

    A `magnitude` below 1 indicates seconds rather than ms. It defaults to the cell's absolute value.
    """
    vot = parse_number(table, column).abs()
    is_in_seconds = (vot > 0) & ((vot if magnitude is None else magnitude) < 1)
    return [
        RowCheck(row_mask & vot.is_null(), column, "is not a VOT. Give a number of milliseconds."),
        RowCheck(row_mask & is_in_seconds, column, "looks like a VOT in seconds. Give milliseconds: multiply by 1000."),
        RowCheck(
            row_mask & (vot > MAX_VOT),
            column,
            f"is past the limit of {MAX_VOT:,} ms. Give the VOT in milliseconds.",
        ),
    ]


def map_columns(table: SourceTable) -> ColumnMapping:
    """Map the columns of `table` to the adaptation roles, with a check for each."""
    table.reading.validate_no_labels()
    columns = {role: require_column(table, role, hint) for role, hint in _REQUIRED_ROLE_HINTS.items()}
    columns |= {role: column for role in ("condition", "word") if (column := find_role_column(table, role))}
    phase, response = _normalise_labels(table, columns["phase"]), _parse_response(table, columns["response"])
    is_exposure, is_test = phase.eq_missing("exposure"), phase.eq_missing("test")
    has_test_response = is_test & has_response(table, columns["response"])
    has_values = pl.any_horizontal(~is_empty(table, columns[role]) for role in _REQUIRED_ROLE_HINTS)
    null_string = pl.lit(None, pl.String)
    values = {
        "trial": parse_number(table, columns["trial"]),
        "phase": phase,
        "stop": parse_text(table, columns["stop"]),
        "vot": pl.when(is_exposure).then(parse_number(table, columns["vot"])),
        "vot1": pl.when(is_test).then(parse_number(table, columns["vot1"])),
        "vot2": pl.when(is_test).then(parse_number(table, columns["vot2"])),
        "response": pl.when(has_test_response).then(response).cast(pl.Int64, strict=False),
        "condition": _normalise_labels(table, columns["condition"]) if "condition" in columns else null_string,
        "word": null_string,
    }
    if "word" in columns:
        values["word"] = pl.when(~is_empty(table, columns["word"])).then(parse_text(table, columns["word"]))
    is_integer = (values["trial"] == values["trial"].floor()) & (values["trial"].abs() < 2.0**53)
    checks = [
        RowCheck(has_values & ~is_exposure & ~is_test, columns["phase"], "is not a phase. Give 'exposure' or 'test'."),
        RowCheck(
            has_values & ~is_integer.fill_null(False), columns["trial"], "is not a trial number. Give a whole number."
        ),
        RowCheck(
            (is_exposure | has_test_response) & values["stop"].is_null(),
            columns["stop"],
            "is not a stop. Name it, as in p.",
        ),
        *build_vot_checks(table, columns["vot"], is_exposure),
        *build_vot_checks(table, columns["vot1"], has_test_response),
        *build_vot_checks(table, columns["vot2"], has_test_response),
        RowCheck(
            has_test_response & ~response.is_in([1.0, 2.0]).fill_null(False),
            columns["response"],
            t"is not an answer. Give 1 or 2, the token that was chosen, or name the keys: "
            t"{create_repeated_option('answer', ['f=1', 'j=2'])}.",
        ),
    ]
    if "condition" in columns:
        message = "is not a condition. Give 'long' or 'short', or leave the cell empty."
        checks.append(RowCheck(~values["condition"].is_in(list(CONDITION_SIGNS)), columns["condition"], message))
    values["trial"] = values["trial"].cast(pl.Int64, strict=False)
    response_source = columns["response"], has_test_response
    return ColumnMapping(
        list(columns.values()),
        values,
        is_exposure | has_test_response,
        checks,
        response_source=response_source,
        asks_for_answer=is_test,
    )


def _normalise_labels(table: SourceTable, column: str) -> pl.Expr:
    return map_distinct_values(table, column, normalise_values(table, column))


def _parse_response(table: SourceTable, column: str) -> pl.Expr:
    """Return an expression for the number of the chosen token in `column`, applying any --answer mapping."""
    if token_by_key := {key: float(min(tokens)) for key, tokens in table.reading.intervals.items()}:
        return normalise_values(table, column).replace_strict(token_by_key, default=None, return_dtype=pl.Float64)
    if table.schema[column].is_numeric():
        return parse_number(table, column)
    return normalise_values(table, column).cast(pl.Float64, strict=False)


def build_clean_table(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Sort `rows` by `keys` and trial, and reject duplicate trial numbers and changes of condition.

    Unanswered test trials are retained, because they mark the end of a block.
    """
    # A row with a null trial or --by value is retained only as a placeholder for a listener with no usable row.
    is_usable = pl.all_horizontal(pl.col(*keys, "trial").is_not_null())
    rows = rows.sort(*keys, "trial").filter(
        is_usable | (~is_usable.any() & (pl.int_range(pl.len()) == 0)).over("listener")
    )
    hint = (
        t"If the listener has several sessions or talkers, name the column that tells them apart with {Option('by')}."
    )
    is_duplicate = pl.all_horizontal(pl.col(name) == pl.col(name).shift() for name in (*keys, "trial"))
    if row := find_first_row(rows, is_duplicate):
        raise InputError(
            t"{format_row_location(row, keys)}: that trial number is repeated. Give each trial its own. {hint}"
        )
    condition = pl.col("condition").drop_nulls().first().over(keys)
    if row := find_first_row(rows, pl.col("condition") != condition):
        raise InputError(
            t"{format_row_location(row, keys)}: the condition changes to {row['condition']!r}, but the models follow "
            t"one talker. {hint}"
        )
    return rows.with_columns(condition)


def format_row_location(row: dict[str, object], keys: list[str]) -> str:
    """Format the listener, --by values and trial number of `row` for an error message."""
    return "Listener " + ", ".join([str(row["listener"]), *(f"{key} {row[key]}" for key in (*keys[1:], "trial"))])


def match_table(table: SourceTable) -> MatchLevel:
    """Return the strength of the evidence that `table` contains adaptation data.

    A partial match allows the error message to name the missing columns.
    """
    roles = infer_roles(table.schema, table.reading.columns)
    adaptation_roles = roles & {"phase", "stop", "vot", "vot1", "vot2"}
    if len(adaptation_roles) > 3:
        return MatchLevel.CERTAIN
    # Identification and discrimination data can also have a VOT column.
    if (
        len(adaptation_roles) > 1
        and adaptation_roles & {"vot", "vot1", "vot2"}
        and not roles & {"position", "stimulus1", "different"}
    ):
        return MatchLevel.LIKELY
    return MatchLevel.PARTIAL if len(adaptation_roles) > 1 else MatchLevel.NONE
