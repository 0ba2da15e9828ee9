"""The validated input: a listener index whose rows are collected one range at a time to bound memory."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_
from pathlib import Path
from typing import Self

import polars as pl

from cpbatch.errors import InputError, Option, join_messages
from cpbatch.io import input_notes
from cpbatch.io.cell_types import MISSING_VALUES, SourceColumns, infer_cell_type, parse_cell_text
from cpbatch.io.columns import (
    count_distinct_values,
    create_missing_column_error,
    find_column_by_name,
    find_role_column,
    has_values,
    parse_label,
)
from cpbatch.io.files import InputSources
from cpbatch.io.hints import create_verbatim_option
from cpbatch.io.missing_rates import (
    ANSWERED_TRIALS,
    MISSED_TRIALS,
    MISSING_RATE,
    compute_missing_rates,
    find_unasked_rows,
)
from cpbatch.io.patterns import ContinuumExpression
from cpbatch.io.source_table import ORIGIN, RowCheck, SourceTable

WHERE_REASON_PREFIX = "--where "  # Followed by the condition, in the stored `Dataset.row_counts`.
_MIN_DUPLICATE_TRIALS = 20  # Sequences of at least this many trials are not identical by chance.
_ROW_COUNT, _USED_COUNT, _FILE = "\0rows", "\0used", "\0file"
_ANSWERED, _FIRST_CONTINUUM, _LAST_CONTINUUM = "\0answered", "\0first continuum", "\0last continuum"

type CellConverter = Callable[[pl.Series, SourceColumns], pl.Series]


@dataclass(frozen=True)
class ColumnMapping:
    """The mapping from the columns of one source table to the input values of an experiment."""

    columns: list[str]  # The columns that have a role.
    values: dict[str, pl.Expr]
    is_answered: pl.Expr
    row_checks: list[RowCheck]
    # Masks of answered but unusable rows, by reason. `is_answered` is false for these rows.
    exclusion_masks: Mapping[str, pl.Expr] = field(default_factory=dict)
    interpretations: tuple[str, ...] = ()  # Descriptions of how cells were interpreted, for `check`.
    constants: Mapping[str, str] = field(default_factory=dict)  # Provenance columns for the clean table.
    stimulus_naming: str | None = None  # Tables that differ in this value are not pooled for one listener.
    continuum: ContinuumExpression | None = None
    # The response column and its non-empty mask, if that differs from `is_answered`.
    response_source: tuple[str, pl.Expr] | None = None
    # The number of trials in a row. None for counts of answers, which do not record the missed trials.
    row_weight: pl.Expr | None = field(default_factory=lambda: pl.lit(1))
    asks_for_answer: pl.Expr = field(default_factory=lambda: pl.lit(True))  # False for rows that are no test trials.

    @property
    def has_response(self) -> pl.Expr:
        return self.response_source[1] if self.response_source else self.is_answered


@dataclass(frozen=True)
class _TableScan:
    table: SourceTable
    column_mapping: ColumnMapping
    key_columns: dict[str, str]  # The source column of each key.
    group_stats: pl.DataFrame  # One row per origin and combination of raw key values.
    trial_values: Mapping[str, pl.Expr] = field(default_factory=dict)  # See `Dataset.convert_column`.

    @property
    def values(self) -> dict[str, pl.Expr]:
        return {**self.column_mapping.values, **self.trial_values}


@dataclass(frozen=True)
class Dataset:
    keys: list[str]  # `listener`, then the --by columns.
    # The keys as strings, `MISSING_RATE`, and the columns that are constant within each key.
    listener_metadata: pl.DataFrame
    listeners: pl.DataFrame  # Columns `listener` and `rows`, in result order.
    row_counts: dict[str, int]  # The number of rows used, and the number excluded for each reason.
    notes: tuple[str, ...]
    interpretations: tuple[str, ...]
    naming_digest: str  # Hash of the assignment of file contents to listeners, which depends on file names.
    _scans: list[_TableScan]
    _trial_counts: pl.DataFrame  # The keys, `MISSED_TRIALS` and `ANSWERED_TRIALS`, in the order of `listener_metadata`.

    @cached_property
    def _empty_frame(self) -> pl.DataFrame:
        """An empty frame with the union of all tables' columns, so that all chunks have the same schema."""
        schemas = (scan.table.frame.select(**scan.values).collect_schema() for scan in self._scans)
        return pl.DataFrame(
            schema=dict.fromkeys(self.keys, pl.String)
            | {name: dtype for schema in schemas for name, dtype in schema.items()}
        )

    def collect_listeners(self, listeners: pl.Series) -> pl.DataFrame:
        """Return the rows of `listeners`, with the keys as strings, the mapped values and the trial columns."""
        frames = [self._empty_frame]
        for scan in self._scans:
            selected_groups = scan.group_stats.filter(pl.col("listener").is_in(listeners.implode()))
            if selected_groups.is_empty():
                continue
            rows, key_expressions = scan.table.frame, {}
            for key, column in scan.key_columns.items():
                key_lookup = selected_groups.select(f"\0raw {key}", key).unique()
                raw_keys, clean_keys = key_lookup.get_columns()
                key_expressions[key] = pl.col(column)
                if not raw_keys.equals(clean_keys, check_dtypes=True):
                    key_expressions[key] = key_expressions[key].replace_strict(
                        raw_keys, clean_keys, default=None, return_dtype=pl.String
                    )
                if key == "listener" and selected_groups.height < scan.group_stats.height:
                    # Filtering on the raw column lets the Parquet reader skip the row groups of other listeners.
                    rows = rows.filter(pl.col(column).is_in(raw_keys.implode()))
            frames.append(scan.table.collect_query(rows.select(**key_expressions, **scan.values)))
        return pl.concat(frames, how="diagonal")

    def compute_totals(self, *group_columns: str) -> pl.DataFrame:
        """Return the mapped values summed over all listeners, per --by group and values of `group_columns`.

        Each of `group_columns` is a mapped value, a trial column or a column of `listener_metadata`.
        """
        columns = list(dict.fromkeys([*self.keys[1:], *group_columns]))
        metadata_columns = [name for name in columns if name not in self._empty_frame.columns]
        keys = self.keys if metadata_columns else self.keys[1:]
        raw_keys, frames = [f"\0raw {key}" for key in keys], [self._empty_frame.drop("listener", *self._trial_columns)]
        for scan in self._scans:
            rows = scan.table.frame.filter(scan.column_mapping.is_answered).select(
                *(pl.col(scan.key_columns[key]).alias(f"\0raw {key}") for key in keys),
                **scan.column_mapping.values,
                **{name: value for name, value in scan.trial_values.items() if name in columns},
            )
            if keys:
                key_lookup = scan.group_stats.select(*raw_keys, *keys).unique()
                if metadata_columns:
                    metadata = self.listener_metadata.select(*keys, *metadata_columns)
                    key_lookup = key_lookup.join(metadata, on=keys).drop("listener")
                rows = rows.join(key_lookup.lazy(), on=raw_keys).drop(raw_keys)
            frames.append(scan.table.collect_query(rows.group_by(columns).sum()))
        return pl.concat(frames, how="diagonal").group_by(columns).sum().sort(columns)

    @property
    def _trial_columns(self) -> list[str]:
        return list(self._scans[0].trial_values)

    def iter_unassigned_columns(self) -> Iterator[tuple[SourceTable, list[str]]]:
        """Yield each table that has rows, with its scalar columns that are neither keys nor mapped."""
        for scan in self._scans:
            yield scan.table, _get_extra_columns(scan.table, scan.column_mapping, scan.key_columns)

    def _iter_source_columns(self, name: str) -> Iterator[tuple[_TableScan, str]]:
        return ((scan, column) for scan in self._scans if (column := find_column_by_name(scan.table, name)))

    def has_values(self, name: str) -> bool:
        """Return whether the input column `name` has a value in a row with an answer."""
        return any(
            has_values(scan.table, column, scan.column_mapping.is_answered)
            for scan, column in self._iter_source_columns(name)
        )

    def count_unknown_rows(self, name: str) -> int:
        """Return the number of rows with an answer in which the trial column `name` is null."""
        return sum(
            scan.table.count_rows(scan.column_mapping.is_answered & scan.trial_values[name].is_null())
            for scan in self._scans
        )

    def convert_column(self, name: str, convert_cells: CellConverter | None = None) -> Self:
        """Return a copy in which `convert_cells` gives the values of the input column `name`, after type inference.

        A column that is not in `listener_metadata` becomes a trial column, which `collect_listeners` returns. Every
        table must have it.
        """
        source_columns = [(scan.table, column) for scan, column in self._iter_source_columns(name)]
        convert_cells = convert_cells or (lambda cells, _: cells)
        if name in self.listener_metadata:
            values = convert_cells(self.listener_metadata[name], source_columns)
            return replace(self, listener_metadata=self.listener_metadata.with_columns(values))
        lookup_tables = [
            count_distinct_values(scan.table, column, scan.column_mapping.is_answered)
            .select(raw=column, text=parse_cell_text(scan.table, column).str.normalize("NFC"))
            .drop_nulls()
            for scan, column in self._iter_source_columns(name)
        ]
        cells = pl.concat([lookup_table["text"] for lookup_table in lookup_tables]).alias(name)
        values = convert_cells(infer_cell_type(cells, source_columns), source_columns)
        scans, start = [], 0
        for scan, (_, column), lookup_table in zip(self._scans, source_columns, lookup_tables, strict=True):
            table_values = values[start : (start := start + lookup_table.height)]
            value = pl.lit(None, values.dtype)
            if lookup_table.height:
                value = pl.col(column).replace_strict(
                    lookup_table["raw"], table_values, default=None, return_dtype=values.dtype
                )
            scans.append(replace(scan, trial_values={**scan.trial_values, name: value}))
        obsolete_notes = set(input_notes.generate_pooling_notes([column for _, column in source_columns]))
        return replace(self, notes=tuple(note for note in self.notes if note not in obsolete_notes), _scans=scans)

    def pool_missing_rates(self, by_columns: Sequence[str]) -> Self:
        """Return a copy in which `MISSING_RATE` is pooled over the --by columns that are not in `by_columns`."""
        if len(by_columns) == len(self.keys[1:]):
            return self
        totals = self._trial_counts.select(pl.col(MISSED_TRIALS, ANSWERED_TRIALS).sum().over("listener", *by_columns))
        rates = compute_missing_rates(totals)
        return replace(self, listener_metadata=self.listener_metadata.with_columns(rates))


def scan_and_validate(
    sources: InputSources, map_columns: Callable[[SourceTable], ColumnMapping], by: Sequence[str]
) -> Dataset:
    """Validate every row of `sources` and return a Dataset of its listeners, without keeping the rows in memory."""
    keys, row_counts = ["listener", *by], Counter({"used": 0})
    scans = [_scan_table(table, map_columns(table), keys) for table in sources.tables if table.count_rows()]
    for table in sources.tables:
        row_counts.update(table.excluded_counts)
    if not any(scan.group_stats["listener"].is_not_null().any() for scan in scans):
        has_conditions = sources.tables[0].reading.where
        cause = (
            t"{Option('where')} leaves no rows. Check its values"
            if has_conditions
            else "only empty rows. Save it again"
        )
        raise InputError(t"{sources.tables[0].name} has a header but {cause}.")
    groups = pl.concat([scan.group_stats.select(pl.exclude("^\0raw .*$")) for scan in scans], how="diagonal_relaxed")
    listener_groups = groups.filter(pl.col("listener").is_not_null())
    excluded_counts = Counter[str]()
    for scan in scans:
        excluded_counts.update(
            {reason: scan.table.count_rows(rows) for reason, rows in scan.column_mapping.exclusion_masks.items()}
        )
    used_count, identified_count = int(groups[_USED_COUNT].sum()), int(listener_groups[_ROW_COUNT].sum())
    row_counts.update(
        {
            "used": used_count,
            "no answer": identified_count - used_count - excluded_counts.total(),
            "empty": int(groups[_ROW_COUNT].sum()) - identified_count,
            **excluded_counts,
        }
    )

    if not listener_groups[_ANSWERED].any():
        raise _create_no_responses_error(scans[0], row_counts)
    _validate_single_continuum(listener_groups, keys, scans)
    files = pl.col(_FILE).filter(pl.col(_USED_COUNT) > 0).unique().sort()
    listeners = listener_groups.group_by("listener").agg(rows=pl.col(_ROW_COUNT).sum(), files=files)
    # Zero-pad the numbers so that S2 sorts before S10.
    natural_sort_key = (
        pl.col("listener").str.replace_all("[0-9]+", "0" * 20 + "$0").str.replace_all("0*([0-9]{20})", "$1")
    )
    listeners = listeners.sort(natural_sort_key, "listener")
    multi_file_listeners = listeners.filter(pl.col("files").list.len() > 1)
    if multi_file_listeners.height:
        _validate_no_format_duplicates(multi_file_listeners)
        _validate_multi_file_listeners(scans, keys, multi_file_listeners["listener"])
    listener_metadata, trial_counts, varying_columns = _build_listener_metadata(listener_groups, keys, sources)
    notes = [note for scan in scans for note in scan.table.notes]
    notes += input_notes.generate_listener_notes(
        listeners["listener"].to_list(), multi_file_listeners["listener"].to_list()
    )
    notes += input_notes.generate_pooling_notes(varying_columns)
    for scan in scans:
        extra_columns = _get_extra_columns(scan.table, scan.column_mapping, scan.key_columns)
        notes += input_notes.generate_practice_notes(scan.table, extra_columns, scan.column_mapping.is_answered)
    return Dataset(
        keys,
        listener_metadata,
        listeners.drop("files"),
        {
            reason: count
            for reason, count in row_counts.items()
            if count or reason.startswith(("used", WHERE_REASON_PREFIX))
        },
        tuple(dict.fromkeys(notes)),
        tuple(dict.fromkeys(interpretation for scan in scans for interpretation in _describe_columns(scan))),
        _compute_naming_digest(listener_groups, keys, sources),
        scans,
        trial_counts,
    )


def _create_no_responses_error(scan: _TableScan, row_counts: Mapping[str, int]) -> InputError:
    column = (scan.column_mapping.response_source or scan.column_mapping.columns)[0]
    reasons = [
        t"{count:,} ({create_verbatim_option('where', reason.removeprefix(WHERE_REASON_PREFIX))})"
        if reason.startswith(WHERE_REASON_PREFIX)
        else t"{count:,} ({reason})"
        for reason, count in row_counts.items()
        if count and reason != "used"
    ]
    explanation = (
        t"Rows left out: {join_messages(', ', reasons)}."
        if reasons
        else "No row asks for one, so the tests may be in another file."
    )
    return InputError(
        t"{scan.table.name}: no trial has a usable answer in the column '{column}'. {explanation} If the answers are "
        t"in another column, name it with {Option('column', 'response=NAME')}."
    )


def _validate_single_continuum(listener_groups: pl.DataFrame, keys: list[str], scans: list[_TableScan]) -> None:
    hint_formatters = [scan.column_mapping.continuum[1] for scan in scans if scan.column_mapping.continuum]
    if not hint_formatters:
        return
    continuum_ranges = listener_groups.group_by(keys).agg(pl.col(_FIRST_CONTINUUM).min(), pl.col(_LAST_CONTINUUM).max())
    pooled_groups = continuum_ranges.filter(pl.col(_FIRST_CONTINUUM) != pl.col(_LAST_CONTINUUM)).sort(keys)
    if pooled_groups.height:
        listener, first_continuum, last_continuum = pooled_groups.select(
            "listener", _FIRST_CONTINUUM, _LAST_CONTINUUM
        ).row(0)
        raise InputError(t"Listener {listener}: {hint_formatters[0](first_continuum, last_continuum)}")


def _get_extra_columns(table: SourceTable, column_mapping: ColumnMapping, key_columns: Mapping[str, str]) -> list[str]:
    """Return the scalar columns of `table` that are neither keys nor used by `column_mapping`."""
    assigned_columns = {*key_columns.values(), *column_mapping.columns}
    return [
        column for column in table.scalar_columns if column not in assigned_columns and table.schema[column] != pl.Null
    ]


def _scan_table(table: SourceTable, column_mapping: ColumnMapping, keys: list[str]) -> _TableScan:
    """Validate the rows of `table` and aggregate them by origin and `keys`."""
    key_columns: dict[str, str] = {}
    for key in keys:
        column = find_role_column(table, key) if key == "listener" else find_column_by_name(table, key)
        if column is None or column not in table.scalar_columns:
            raise create_missing_column_error(table, f"'{key}'", t"Give {Option('by')} one of those.")
        if column in column_mapping.columns or column in key_columns.values():
            raise InputError(
                t"{create_verbatim_option('by', key)}: that column is already in use. Name one such as a continuum or "
                t"session."
            )
        key_columns[key] = column
    # Comparing the minimum and maximum detects a constant column faster than counting distinct values.
    extra_columns = _get_extra_columns(table, column_mapping, key_columns)
    extrema = [
        getattr(_make_comparable(table, column), extremum)().alias(f"{extremum}\0{column}")
        for column in extra_columns
        for extremum in ("min", "max")
    ]
    is_invalid = pl.any_horizontal(False, *(row_check.is_invalid for row_check in column_mapping.row_checks))
    continuum = (
        pl.when(column_mapping.is_answered).then(column_mapping.continuum[0])
        if column_mapping.continuum
        else pl.lit(None, pl.String)
    )
    group_query = table.frame.group_by(*key_columns.values(), *([ORIGIN] if len(table.origins) > 1 else [])).agg(
        pl.len().cast(pl.Int64).alias(_ROW_COUNT),
        column_mapping.is_answered.cast(pl.Int64).sum().alias(_USED_COUNT),
        is_invalid.any().alias("\0has invalid row"),
        column_mapping.has_response.any().alias(_ANSWERED),
        *_count_trials(table, column_mapping, [*extra_columns, *key_columns.values()]),
        continuum.min().alias(_FIRST_CONTINUUM),
        continuum.max().alias(_LAST_CONTINUUM),
        *extrema,
    )
    group_stats = table.collect_query(group_query)
    labels = {key: parse_label(table, column) for key, column in key_columns.items()}
    labels |= {key: labels[key].replace(MISSING_VALUES, None) for key in keys[1:]}
    group_stats = group_stats.select(
        pl.exclude(ORIGIN, *key_columns.values()),
        table.origin_name.alias(_FILE),
        *(pl.col(column).alias(f"\0raw {key}") for key, column in key_columns.items()),
        *(
            pl.lit(value).alias(f"{extremum}\0{name}")
            for name, value in column_mapping.constants.items()
            for extremum in ("min", "max")
        ),
        **labels,
    )
    missing_key_checks = [
        RowCheck(
            column_mapping.is_answered & labels[key].is_null(),
            column,
            f"leaves the {key} of an answer unknown. Fill it in.",
        )
        for key, column in key_columns.items()
        if group_stats.filter(pl.col(key).is_null())[_USED_COUNT].sum()
    ]
    if missing_key_checks or group_stats["\0has invalid row"].any():
        table.validate_rows([*column_mapping.row_checks, *missing_key_checks])
    return _TableScan(table, column_mapping, key_columns, group_stats)


def _count_trials(table: SourceTable, column_mapping: ColumnMapping, columns: list[str]) -> list[pl.Expr]:
    """Return the aggregations `MISSED_TRIALS` and `ANSWERED_TRIALS`. `columns` may mark other kinds of trial."""
    if (weight := column_mapping.row_weight) is None:
        return [pl.lit(float("nan")).alias(name) for name in (MISSED_TRIALS, ANSWERED_TRIALS)]
    has_answer = reduce(or_, column_mapping.exclusion_masks.values(), column_mapping.has_response)
    if (is_missed := table.is_missed_trial) is None:
        is_missed = column_mapping.asks_for_answer & ~find_unasked_rows(table, columns, has_answer)
    masks = {MISSED_TRIALS: is_missed & ~has_answer.fill_null(False), ANSWERED_TRIALS: has_answer}
    # Without weights, `ANSWERED_TRIALS` usually equals the aggregation `_USED_COUNT`, which Polars then computes once.
    return [
        (mask.cast(pl.Int64) if weight.meta.is_literal() else mask * weight).sum().alias(name)
        for name, mask in masks.items()
    ]


def _make_comparable(table: SourceTable, column: str) -> pl.Expr:
    """Return `column` in a form that supports min and max, with missing-value markers as null."""
    dtype = table.schema[column]
    return (
        pl.col(column)
        if dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean
        else parse_cell_text(table, column)
    )


def _build_listener_metadata(
    groups: pl.DataFrame, keys: list[str], sources: InputSources
) -> tuple[pl.DataFrame, pl.DataFrame, list[str]]:
    """Return the listener metadata, the trial counts of its rows, and the names of the columns that vary per key."""
    extra_columns = [name.removeprefix("min\0") for name in groups.columns if name.startswith("min\0")]
    extrema = groups.group_by(keys).agg(
        pl.col(MISSED_TRIALS, ANSWERED_TRIALS).sum(),
        *(getattr(pl.col(f"{extremum}\0{name}"), extremum)() for name in extra_columns for extremum in ("min", "max")),
    )
    varying_columns = [
        column for column in extra_columns if not extrema[f"min\0{column}"].equals(extrema[f"max\0{column}"])
    ]
    constant_columns = [
        extrema[f"min\0{column}"].alias(column) for column in extra_columns if column not in (*varying_columns, *keys)
    ]
    typed_columns = (
        infer_cell_type(cells, [(table, cells.name) for table in sources.tables if cells.name in table.scalar_columns])
        if cells.dtype == pl.String
        else cells
        for cells in constant_columns
        if cells.is_not_null().any()
    )
    metadata = extrema.select(keys).with_columns(typed_columns)
    if MISSING_RATE in keys:
        raise InputError(
            t"{create_verbatim_option('by', MISSING_RATE)}: the results have a column of that name. Rename it "
            t"in the input."
        )
    metadata = rename_reserved_columns(metadata, {MISSING_RATE})
    trial_counts = extrema.select(*keys, MISSED_TRIALS, ANSWERED_TRIALS)
    return metadata.insert_column(len(keys), compute_missing_rates(trial_counts)), trial_counts, varying_columns


def rename_reserved_columns(table: pl.DataFrame, reserved_columns: Set[str]) -> pl.DataFrame:
    """Return `table` with the suffix "_input" on each of `reserved_columns`, repeated until the name is unique."""
    for name in sorted(reserved_columns & set(table.columns)):
        unique_name = f"{name}_input"
        while unique_name in table.columns:
            unique_name += "_input"
        table = table.rename({name: unique_name})
    return table


def _validate_no_format_duplicates(multi_file_listeners: pl.DataFrame) -> None:
    """Raise InputError if a listener has two files that differ only in extension.

    Experiment programs often save the same trials as both .csv and .json or .xlsx.
    """
    for listener, files in multi_file_listeners.select("listener", "files").iter_rows():
        file_by_stem: dict[Path, str] = {}
        for file in files:
            is_sheet = ", sheet '" in file
            if not is_sheet and (duplicate_file := file_by_stem.setdefault(Path(file).with_suffix(""), file)) != file:
                raise InputError(
                    f"{duplicate_file} and {file} both hold listener {listener}, and may be the same trials in two "
                    f'formats. Name only one kind, as in "{Path(file).parent.as_posix()}/*{Path(file).suffix}", '
                    "or rename one if they are different sessions."
                )


def _validate_multi_file_listeners(scans: list[_TableScan], keys: list[str], listeners: pl.Series) -> None:
    """Raise InputError if the files of one of `listeners` differ in stimulus naming or hold the same trials.

    Duplicate trials occur when a merged file is read together with its sources.
    """
    scan_by_key: dict[object, _TableScan] = {}
    file_by_sequence: dict[object, str] = {}
    for scan in scans:
        table, labels = scan.table, [parse_label(scan.table, scan.key_columns[key]).alias(key) for key in keys]
        raw_listeners = scan.group_stats.filter(pl.col("listener").is_in(listeners.implode()))["\0raw listener"]
        rows = table.frame.filter(
            pl.col(scan.key_columns["listener"]).is_in(raw_listeners.implode()), scan.column_mapping.is_answered
        )
        rows = rows.select(
            ORIGIN,
            *labels,
            pl.struct(value.alias(name) for name, value in scan.column_mapping.values.items()).hash().alias("\0hash"),
        )
        sequence_hashes = rows.group_by(ORIGIN, *keys).agg(
            pl.len().alias(_USED_COUNT), pl.struct("\0hash", pl.int_range(pl.len())).hash().sum()
        )
        for origin_index, *key, trial_count, sequence_hash in sequence_hashes.sort(ORIGIN).collect().iter_rows():
            file_name = table.origins[origin_index].name
            first_scan = scan_by_key.setdefault(tuple(key), scan) if scan.column_mapping.stimulus_naming else scan
            if first_scan.column_mapping.stimulus_naming != scan.column_mapping.stimulus_naming:
                raise InputError(
                    t"Listener {key[0]}: the stimuli in {first_scan.table.name} and {file_name} have other names, and "
                    t"may be of different continua. Keep them apart with {Option('name_pattern')} and {Option('by')}, "
                    t"or join them with {Option('stimuli', 'FILE')}."
                )
            if (
                trial_count >= _MIN_DUPLICATE_TRIALS
                and (duplicate_file := file_by_sequence.setdefault((*key, sequence_hash), file_name)) != file_name
            ):
                raise InputError(
                    f"{duplicate_file} and {file_name} hold the same trials of listener {key[0]}. Leave one of them "
                    "out."
                )


def _describe_columns(scan: _TableScan) -> list[str]:
    role_columns = {
        **{role: column for role, column in scan.table.roles.items() if column in scan.column_mapping.columns},
        **scan.key_columns,
    }
    roles = dict.fromkeys([*scan.key_columns, *role_columns])
    return [*(f"{role}: column '{role_columns[role]}'" for role in roles), *scan.column_mapping.interpretations]


def _compute_naming_digest(listener_groups: pl.DataFrame, keys: list[str], sources: InputSources) -> str:
    """Return a SHA-256 digest of the assignment of file contents to `keys`.

    Swapping the names of two listeners' files changes the results but not the digest of either file.
    """
    digest_by_name = {
        origin.name: sources.digests[str(origin.path or origin.name)]
        for table in sources.tables
        for origin in table.origins
    }
    assignments = listener_groups.select(pl.col(_FILE).replace_strict(digest_by_name), *keys, _USED_COUNT)
    return hashlib.sha256(assignments.sort(assignments.columns).write_csv(include_header=False).encode()).hexdigest()
