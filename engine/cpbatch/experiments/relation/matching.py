"""Matching of labelling curves to discrimination series, and validation that both use one continuum."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Never

import polars as pl

from cpbatch.errors import InputError, Message, Option
from cpbatch.experiments.relation import tables
from cpbatch.formatting import format_count, format_group_title, format_level, format_truncated_list, join_with_and
from cpbatch.io.roles import normalise_name
from cpbatch.stats.scales import SCALE_COLUMN, get_common_scale

LABELS_ROW, PAIRS_ROW = "\0labels row", "\0pairs row"  # Row indices in each result's `listeners`.
_MIN_PAIRS = 3
# Discrimination statuses for which the responses are valid.
_VALID_STATUSES = ("ok", "always same", "one position", "too few positions")
_CONTINUUM_COLUMNS = ("continuum", "contrast")
_EXCLUSION_REASON = pl.coalesce("\0labels excluded", "\0pairs excluded")


class TaskListeners(NamedTuple):
    """The `listeners` table of one result, with its grouping and input columns."""

    name: str  # Identifies the result in messages.
    listeners: pl.DataFrame
    by: Sequence[str]
    input_columns: Sequence[str]  # Input columns that are constant within a listener.
    # Maps each --exclude condition of the result to its text in the relation's `excluded`, which names the task.
    exclusion_reasons: Mapping[str, str]


class TaskMatch(NamedTuple):
    by: list[str]
    series: pl.DataFrame  # `listener`, `by`, `distance`, `status`, `excluded`, the input columns and both row indices.
    notes: list[str]


def match_tasks(labels: TaskListeners, pairs: TaskListeners, label_fits: pl.DataFrame) -> TaskMatch:
    """Join the series of `labels` and `pairs`, and assign each a status.

    A `by` column of either task is a join key if the other task has that column. `label_fits` is keyed by `LABELS_ROW`.
    """
    labels = _align_column_names(labels, pairs)
    by = list(dict.fromkeys([*pairs.by, *labels.by]))
    if reserved_names := [name for name in by if name in tables.RESERVED_COLUMNS]:
        option = Option("by", reserved_names[0], reserved_names[0])
        raise InputError(t"{option}: relate's results have a column of that name. Rename it in the input.")
    join_keys = ["listener", *(name for name in by if name in labels.listeners and name in pairs.listeners)]
    left, right = _select_join_columns(pairs, PAIRS_ROW, "pairs"), _select_join_columns(labels, LABELS_ROW, "labels")
    left, right = _align_dtypes(left, right)
    joined_rows = left.join(right, on=join_keys, how="full", coalesce=True, nulls_equal=True, suffix="\0labels")
    matched_rows = joined_rows.drop_nulls([LABELS_ROW, PAIRS_ROW])
    _validate_overlap(matched_rows, left, right, join_keys, labels, pairs)
    matched_rows = matched_rows.filter(_EXCLUSION_REASON.is_null())
    _validate_continua(matched_rows, label_fits, by, labels, pairs)
    input_columns = [name for name in dict.fromkeys([*pairs.input_columns, *labels.input_columns]) if name not in by]
    duplicate_columns = [name for name in input_columns if f"{name}\0labels" in joined_rows.columns]
    series = joined_rows.with_columns(pl.coalesce(name, f"{name}\0labels") for name in duplicate_columns).select(
        "listener",
        *by,
        "distance",
        _build_status_expression().alias("status"),
        _EXCLUSION_REASON.alias("excluded"),
        *(pl.col(name).alias(f"{name}_input" if name in tables.RESERVED_COLUMNS else name) for name in input_columns),
        LABELS_ROW,
        PAIRS_ROW,
    )
    # Listeners keep the order of the discrimination result; labelling-only listeners follow.
    sort_keys = (pl.col(index_column).min().over("listener") for index_column in (PAIRS_ROW, LABELS_ROW))
    series = series.sort(*sort_keys, PAIRS_ROW, LABELS_ROW, nulls_last=True)
    notes = [
        *_describe_missing_tasks(series),
        *_describe_column_mismatches(matched_rows, by, join_keys, duplicate_columns),
    ]
    return TaskMatch(by, series, notes)


def _align_column_names(task: TaskListeners, reference: TaskListeners) -> TaskListeners:
    """Rename the columns of `task` to their spelling in `reference`, ignoring case and punctuation."""
    reference_names = {normalise_name(name): name for name in (*reference.by, *reference.input_columns)}
    name_mapping = {
        name: new_name
        for name in (*task.by, *task.input_columns)
        if name not in reference_names.values()
        and (new_name := reference_names.get(normalise_name(name), name)) not in task.listeners.columns
    }
    by, input_columns = (
        [name_mapping.get(name, name) for name in columns] for columns in (task.by, task.input_columns)
    )
    return task._replace(listeners=task.listeners.rename(name_mapping), by=by, input_columns=input_columns)


def _select_join_columns(task: TaskListeners, index_column: str, prefix: str) -> pl.DataFrame:
    prefixed_columns = pl.col("status", "positions", "first_position", "last_position").name.prefix(f"\0{prefix} ")
    columns = ["listener", *task.by, *task.input_columns, *(["distance"] if index_column == PAIRS_ROW else [])]
    reason = pl.lit(None, pl.String)
    if task.exclusion_reasons:
        reason = pl.col("excluded").replace_strict(task.exclusion_reasons, return_dtype=pl.String)
    return task.listeners.with_row_index(index_column).select(
        index_column, *map(task.listeners.get_column, columns), prefixed_columns, reason.alias(f"\0{prefix} excluded")
    )


def _align_dtypes(left: pl.DataFrame, right: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Cast the columns shared by `left` and `right` to a common dtype.

    Dtypes are inferred from values, so a column can be numeric in one task and a string in the other.
    """
    mismatched_columns = [name for name, dtype in left.schema.items() if right.schema.get(name, dtype) != dtype]

    def cast_column(name: str, table: pl.DataFrame) -> pl.Series:
        if left.schema[name].is_numeric() and right.schema[name].is_numeric():
            return table[name].cast(pl.Float64)
        return pl.Series(name, [None if cell is None else format_level(cell) for cell in table[name]], pl.String)

    left_aligned, right_aligned = (
        table.with_columns(cast_column(name, table) for name in mismatched_columns) for table in (left, right)
    )
    return left_aligned, right_aligned


def _build_status_expression() -> pl.Expr:
    label_status, pair_status = pl.col("\0labels status"), pl.col("\0pairs status")
    return (
        pl.when(_EXCLUSION_REASON.is_not_null())
        .then(pl.lit(tables.EXCLUDED))
        .when(pair_status.is_null())
        .then(pl.lit(tables.LABELLING_ONLY))
        .when(label_status.is_null())
        .then(pl.lit(tables.DISCRIMINATION_ONLY))
        .when(label_status != tables.OK)
        .then("labelling: " + label_status)
        .when(~pair_status.is_in(_VALID_STATUSES))
        .then("discrimination: " + pair_status)
        .when(pl.col("\0pairs positions") < _MIN_PAIRS)
        .then(pl.lit(tables.TOO_FEW_PAIRS))
        .otherwise(pl.lit(tables.OK))
    )


def _validate_overlap(
    matched_rows: pl.DataFrame,
    left: pl.DataFrame,
    right: pl.DataFrame,
    join_keys: list[str],
    labels: TaskListeners,
    pairs: TaskListeners,
) -> None:
    """Raise `InputError`, naming the join key without common values, if `matched_rows` is empty."""
    if not matched_rows.is_empty():
        return
    for name in join_keys:
        pair_values, label_values = (table[name].unique(maintain_order=True).to_list() for table in (left, right))
        if not set(pair_values) & set(label_values):
            raise InputError(
                f"The two tasks have no {name} in common: {labels.name} has {format_truncated_list(label_values, 4)}, "
                f"and {pairs.name} has {format_truncated_list(pair_values, 4)}. If they are the same, name them alike "
                "in the input and run again."
            )
    raise InputError(f"No listener did both tasks with the same {join_with_and(join_keys[1:])}.")


def _validate_continua(
    matched_rows: pl.DataFrame, label_fits: pl.DataFrame, by: list[str], labels: TaskListeners, pairs: TaskListeners
) -> None:
    """Raise `InputError` if `labels` and `pairs` differ in scale, continuum or stimulus range."""

    def raise_mismatch(cause: Message, hint: Message) -> Never:
        raise InputError(t"The two tasks' continua don't match: {cause}. {hint}")

    scales = [get_common_scale(task.listeners) for task in (labels, pairs)]
    if scales[0] != scales[1]:
        label_scale, pair_scale = (Option("hz_to", scale) if scale else t"no {Option('hz_to')}" for scale in scales)
        raise_mismatch(t"{labels.name} had {label_scale}, and {pairs.name} {pair_scale}", "Run both on the same scale.")
    for name in pairs.input_columns:
        if normalise_name(name) in _CONTINUUM_COLUMNS and f"{name}\0labels" in matched_rows.columns:
            mismatches = matched_rows.filter(pl.col(name) != pl.col(f"{name}\0labels"))
            if not mismatches.is_empty():
                listener, pair_value, label_value = mismatches.select("listener", name, f"{name}\0labels").row(0)
                raise_mismatch(
                    f"listener {listener} labelled {name} {label_value} and heard pairs of {pair_value}",
                    t"Run both with {Option('by', name, name)}, and only the same {name} is joined.",
                )
    label_sets = label_fits.group_by(LABELS_ROW).agg(pl.concat_list("lower_label", "upper_label").alias("\0names"))
    label_sets = label_sets.with_columns(pl.col("\0names").list.eval(pl.element().explode()).list.unique().list.sort())
    ambiguous_rows = matched_rows.join(label_sets, on=LABELS_ROW).filter(
        pl.col("\0names").n_unique().over(PAIRS_ROW) > 1
    )
    pooled_columns = [name for name in labels.by if name not in pairs.listeners]
    for name in pooled_columns:
        if normalise_name(name) in _CONTINUUM_COLUMNS and matched_rows[name].n_unique() > 1:
            raise_mismatch(
                f"{labels.name} has each {name} apart, and {pairs.name} does not say which {name} the pairs are of",
                t"Run the discrimination with {Option('by', name, name)}, or the labelling with {Option('where')} for "
                t"one {name}.",
            )
    if not ambiguous_rows.is_empty():
        raise_mismatch(
            f"listener {ambiguous_rows['listener'][0]} has other labels for each {join_with_and(pooled_columns)}, but "
            "one set of pairs",
            t"Run the discrimination with the same {Option('by')}, or the labelling with {Option('where')} for the "
            t"continuum of the pairs.",
        )
    for title, label_min, label_max, step, pair_min, pair_max in _compute_stimulus_ranges(matched_rows, by):
        # Labelling cannot be extrapolated beyond its range. Pairs that span under a quarter of it have other units.
        if (
            pair_min < label_min - step / 2
            or pair_max > label_max + step / 2
            or pair_max - pair_min < (label_max - label_min) / 4
        ):
            raise_mismatch(
                f"{title}the labelled sounds run from {label_min:g} to {label_max:g}, and those of the pairs from "
                f"{pair_min:g} to {pair_max:g}",
                t"Give both runs the same units and numbering ({Option('stimuli')}, {Option('pattern')}), or leave out "
                t"the pairs that reach beyond the labelled sounds ({Option('where')}).",
            )


def _compute_stimulus_ranges(
    matched_rows: pl.DataFrame, by: list[str]
) -> Iterator[tuple[str, float, float, float, float, float]]:
    """Yield each group's title, labelled range, median labelling step and range of paired stimuli."""
    start, end = pl.col("\0labels first_position"), pl.col("\0labels last_position")
    half_distance = pl.col("distance") / 2
    valid_rows = matched_rows.filter(pl.col("\0labels positions") > 1, pl.col("\0pairs positions") >= _MIN_PAIRS)
    extents = valid_rows.group_by(pl.lit(0).alias("\0all"), *by, maintain_order=True).agg(
        start.min(),
        end.max(),
        ((end - start) / (pl.col("\0labels positions") - 1)).median().alias("\0step"),
        (pl.col("\0pairs first_position") - half_distance).min(),
        (pl.col("\0pairs last_position") + half_distance).max(),
    )
    for _, *values, label_min, label_max, step, pair_min, pair_max in extents.drop_nulls("\0step").rows():
        yield f"for {format_group_title(by, values)}, " if by else "", label_min, label_max, step, pair_min, pair_max


def _describe_missing_tasks(series: pl.DataFrame) -> Iterator[str]:
    """Yield notes that list the listeners in `series` who have data for only one task."""
    for status, task in ((tables.LABELLING_ONLY, "labelling"), (tables.DISCRIMINATION_ONLY, "discrimination")):
        has_status = pl.col("status") == status
        listeners = series.filter(has_status.any().over("listener")).group_by("listener", maintain_order=True)
        listener_flags = listeners.agg(in_all_series=has_status.all())
        for prefix, in_all_series in (("Only", True), ("In some of their conditions, only", False)):
            if listener_ids := listener_flags.filter(in_all_series=in_all_series)["listener"].to_list():
                yield (
                    f"{prefix} {task} was found for {format_count(len(listener_ids), 'listener')} "
                    f"({format_truncated_list(listener_ids, 6, quoted=False)})."
                )


def _describe_column_mismatches(
    matched_rows: pl.DataFrame, by: list[str], join_keys: list[str], duplicate_columns: list[str]
) -> Iterator[str]:
    """Yield notes on `by` columns that only one task has, and on input columns whose values conflict."""
    if unshared_keys := [name for name in by if name not in join_keys]:
        yield (
            f"Only one task was analysed by {join_with_and(unshared_keys)}. The other's answers serve each value "
            "alike, so those results are not independent of each other."
        )
    conflicts = [
        name
        for name in duplicate_columns
        if name != SCALE_COLUMN and (matched_rows[name] != matched_rows[f"{name}\0labels"]).any()
    ]
    if conflicts:
        yield f"The two tasks differ in the input's {join_with_and(conflicts)}. The results have discrimination's."
