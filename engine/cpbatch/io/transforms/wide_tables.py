"""Wide tables: column pruning, and unpivoting of one-row-per-listener tables from Qualtrics or SPSS."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import polars as pl

from cpbatch.formatting import format_truncated_list
from cpbatch.io import paths
from cpbatch.io.columns import find_column_by_name, normalise_values
from cpbatch.io.options import CONDITION_PATTERN, Reading
from cpbatch.io.patterns import match_pattern
from cpbatch.io.roles import STIMULUS_X_PATTERN, infer_role, infer_roles, normalise_name
from cpbatch.io.source_table import ORIGIN, ROW, SourceTable, is_scalar_dtype
from cpbatch.io.transforms.row_filters import exclude_rows
from cpbatch.io.validation.missing_responses import is_response_name, is_time_name

MAX_UNPRUNED_COLUMNS = 500  # Tables with at most this many columns are not pruned.
# The number of columns kept in a pruned table besides those that have a role or that an option names.
MAX_EXTRA_COLUMNS = 100
_MAX_SAMPLED_CELLS = 2_000_000
# This many names that differ only in their numbers are questionnaire items or log entries.
_MIN_NUMBERED_FAMILY_SIZE = 20
_METADATA_NAME_PATTERN = re.compile(
    "id$|^(age|sex|gender|l1|n)$|subj|partic|listen|person|worker|prolific|jatos"
    "|group|cond|sess|block|lang|contin|contrast|talker|practi|train|trial"
)


def get_referenced_columns(reading: Reading, extra_columns: Iterable[str | None]) -> frozenset[str]:
    """Return the normalised column names that `reading` and `extra_columns` may refer to."""
    condition_columns = (CONDITION_PATTERN.split(condition)[1] for condition in reading.where)
    return frozenset(
        normalise_name(name)
        for name in (*reading.columns.values(), *reading.different, *condition_columns, *extra_columns)
        if name
    )


def prune_columns(table: SourceTable, required_columns: frozenset[str]) -> SourceTable:
    """Return `table`, pruned if it has more than `MAX_UNPRUNED_COLUMNS` columns.

    Pruning keeps the essential columns, and the `MAX_EXTRA_COLUMNS` others most likely to be listener metadata. Online
    experiments save thousands of columns, and each column costs additional queries.
    """
    if len(table.schema) <= MAX_UNPRUNED_COLUMNS:
        return table
    essential_columns = _find_essential_columns(table, required_columns)
    retained_columns = essential_columns.union(
        _rank_columns(table, [column for column in table.schema if column not in essential_columns])[:MAX_EXTRA_COLUMNS]
    )
    dropped_columns = [column for column in table.schema if column not in retained_columns]
    if not dropped_columns:
        return table
    frame = table.frame.select(
        pl.selectors.by_name(*(column for column in table.schema if column in retained_columns), ORIGIN, ROW)
    )
    if not any(origin.path and origin.path.suffix.lower() in paths.PARQUET_SUFFIXES for origin in table.origins):
        # The rows are already in memory; materialising avoids planning every later query over all columns.
        frame = frame.collect().lazy()
    note = (
        f"Of over {MAX_UNPRUNED_COLUMNS} columns, some are not looked at and not carried into the results, such as "
        f"{format_truncated_list(dropped_columns, 3)}. A column that an option names is always read."
    )
    return replace(table.with_frame(frame, notes=(note,)), roles={})


def _find_essential_columns(table: SourceTable, required_columns: frozenset[str]) -> set[str]:
    essential_columns = {
        column
        for column in table.schema
        if normalise_name(column) in required_columns or STIMULUS_X_PATTERN.fullmatch(normalise_name(column))
    }
    # Keep the other columns of a required screen: Ask.RESP shows whether a trial of Ask.ACC was missed.
    screens = {column.rpartition(".")[0] for column in essential_columns if "." in column}
    role_counts = Counter[str]()
    for column in table.schema:
        if role := infer_role(column) or ("response" if is_response_name(column) or is_time_name(column) else None):
            role_counts[role] += 1
            # A few candidates per role are sufficient to report the ambiguity.
            if (
                role_counts[role] <= _MIN_NUMBERED_FAMILY_SIZE
                or "." not in column
                or column.rpartition(".")[0] in screens
            ):
                essential_columns.add(column)
    return essential_columns


def _rank_columns(table: SourceTable, columns: list[str]) -> list[str]:
    """Rank `columns`: metadata names, then columns with one contiguous run per value, then constant columns."""
    columns = [column for column in columns if is_scalar_dtype(table.schema[column])]
    if not columns:
        return []
    stride = 1 + table.count_rows() * len(columns) // _MAX_SAMPLED_CELLS
    sample = table.collect_query(table.frame.filter(pl.int_range(pl.len()) % stride == 0))
    cells = pl.col("value").filter(pl.col("value") != "")
    column_stats = (
        sample[columns]
        .cast(pl.String)
        .unpivot()
        .group_by("variable")
        .agg(value_count=cells.n_unique(), run_count=cells.rle_id().n_unique(), filled_count=cells.len())
    )
    stems = {column: re.sub("[0-9]+", "", column) for column in columns}
    family_sizes = Counter(stems.values())
    sort_keys = {}
    for column, value_count, run_count, filled_count in column_stats.iter_rows():
        is_in_family = family_sizes[stems[column]] >= _MIN_NUMBERED_FAMILY_SIZE
        has_metadata_name = not is_in_family and bool(_METADATA_NAME_PATTERN.search(normalise_name(column)))
        is_partition = 1 < value_count == run_count and 2 * value_count <= filled_count
        sort_keys[column] = (not filled_count, not has_metadata_name, is_in_family, not is_partition, value_count > 1)
    return sorted(columns, key=sort_keys.__getitem__)


_RESPONSE_ROLES = ("response", "correct", "different", "same")
_SOUND_ROLES = ("stimulus1", "stimulus2", "stimulus3", "stimulus4")
_COUNT_PATTERN = re.compile(r"[0-9]+|0?[.,][0-9]+")
_NUMBER_PATTERN = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_DUPLICATE_SUFFIX_PATTERN = r" \(column [0-9]+\)$"
_TIMING_NAME_PATTERN = re.compile(r"(?i)click|submit|(^|[\W_])(rt|time|do)([\W_]|$)")
_MIN_QUESTION_COLUMNS, _MAX_RESPONSE_VALUES = 3, 5


def find_question_candidates(table: SourceTable) -> list[str]:
    """Return the columns with a number in their name, or [] if `table` already has one response per trial row."""
    user_columns = table.reading.columns
    has_response_column = any(
        infer_role(name) in _RESPONSE_ROLES and not _NUMBER_PATTERN.search(name) for name in table.schema
    ) or any(
        user_columns.get(role) and find_column_by_name(table, user_columns[role])
        for role in (*_RESPONSE_ROLES, "stimulus1")
    )
    if has_response_column and not _has_row_per_response(table):
        return []
    names = [
        name
        for name in table.scalar_columns
        if not _TIMING_NAME_PATTERN.search(name)
        and _NUMBER_PATTERN.search(re.sub(f"{_DUPLICATE_SUFFIX_PATTERN}|^column [0-9]+$", "", name))
    ]
    if not table.reading.pattern:
        return names
    return [
        name for name, match in zip(names, match_pattern(table.reading.pattern, names), strict=True) if match.groups
    ]


def _infer_unnumbered_roles(table: SourceTable) -> set[str]:
    return infer_roles((name for name in table.schema if not _NUMBER_PATTERN.search(name)), table.reading.columns)


def _has_row_per_response(table: SourceTable) -> bool:
    """Return whether each row is one response value, with a count column per stimulus and no stimulus column."""
    roles = _infer_unnumbered_roles(table)
    sound_column_count = sum(infer_role(name) in _SOUND_ROLES for name in table.schema)
    numbered_column_count = sum(bool(_NUMBER_PATTERN.search(name)) for name in table.schema)
    conflicting_roles = {"position", "stimulus", "stimulus1", "trial", "n", "correct", "different", "same"}
    return (
        "response" in roles
        and not roles & conflicting_roles
        and (not sound_column_count or numbered_column_count > len(_SOUND_ROLES))
    )


def unpivot_listeners(table: SourceTable, required_columns: frozenset[str]) -> SourceTable:
    """Unpivot a wide `table` to one row per cell, with the column name as stimulus.

    A table without question columns is not unpivoted.
    """
    if len(find_question_candidates(table)) < _MIN_QUESTION_COLUMNS:
        return table
    wide_table = _drop_question_rows(table)
    question_columns = _find_question_columns(wide_table)
    if not question_columns:
        return prune_columns(table, required_columns)
    # Unpivoting repeats every other column once per question, so prune first.
    wide_table = prune_columns(wide_table, required_columns.union(map(normalise_name, question_columns)))
    question_set = set(question_columns)
    index_columns = [name for name in wide_table.schema if name not in question_set and infer_role(name) != "stimulus"]
    value_column = "n" if _has_row_per_response(table) else "response"
    long_frame = (
        wide_table.frame.with_columns(pl.selectors.by_name(question_columns).cast(pl.String))
        .unpivot(
            question_columns, index=[ORIGIN, ROW, *index_columns], variable_name="stimulus", value_name=value_column
        )
        .with_columns(pl.col("stimulus").replace(_map_duplicate_names(question_columns)))
        .sort(ORIGIN, ROW, maintain_order=True)
    )
    if value_column == "n":
        # Spreadsheets leave a count of zero empty.
        long_frame = long_frame.with_columns(pl.col("n").replace("", None).fill_null("0"))
    if not any(infer_role(name) == "listener" for name in index_columns) and not find_column_by_name(table, "row"):
        # Without a listener column, the row number prevents the rows from being merged into one listener per file.
        long_frame = long_frame.with_columns(row=pl.col(ROW))
    note = (
        f"Each of {len(question_columns):,} columns, from '{question_columns[0]}' to '{question_columns[-1]}', holds "
        "the answers to the stimuli in its name, and each of their cells counts as a row."
    )
    return replace(wide_table.with_frame(table.collect_query(long_frame).lazy(), notes=(note,)), roles={})


def _map_duplicate_names(names: list[str]) -> dict[str, str]:
    """Map each of `names` to its base name, without the suffix that file readers add to duplicate columns."""
    base_names = {name: re.sub(rf"{_DUPLICATE_SUFFIX_PATTERN}|\.\.\.[0-9]+$", "", name) for name in names}
    # In v1_v3.1, the suffix is a repetition number if v1_v3 also exists and the suffixes are consecutive from 1.
    stems = {name: re.sub(r"\.[0-9]+$", "", base_name) for name, base_name in base_names.items()}
    repetition_numbers = {
        int(base_name.rpartition(".")[2]) for name, base_name in base_names.items() if base_name != stems[name]
    }
    are_pairs = all(len(_NUMBER_PATTERN.findall(stem)) > 1 for name, stem in stems.items() if stem != base_names[name])
    if (
        are_pairs
        and repetition_numbers == set(range(1, len(repetition_numbers) + 1))
        and set(stems.values()) <= set(base_names.values())
    ):
        return stems
    return base_names


def _drop_question_rows(table: SourceTable) -> SourceTable:
    """Drop the rows that Qualtrics writes below the header: the question texts and, in CSV files, the import IDs."""
    string_columns = [name for name, dtype in table.schema.items() if dtype == pl.String][:20]
    if not string_columns:
        return table
    cells = pl.selectors.by_name(string_columns)
    is_import_id = pl.any_horizontal(cells.str.starts_with('{"ImportId"'))
    # A 1 in a column named 1 is a response or a count, not a title.
    non_numeric_columns = [name for name in string_columns if not normalise_name(name).isdigit()]
    normalised_cells = (pl.col(name).str.to_lowercase().str.replace_all(r"[\W_]", "") for name in non_numeric_columns)
    is_title = pl.any_horizontal(
        False,
        *(
            cell.is_in([normalise_name(name), "responseid"])
            for name, cell in zip(non_numeric_columns, normalised_cells, strict=True)
        ),
    )
    has_value = pl.any_horizontal(cells.str.strip_chars() != "").fill_null(False)
    rank = has_value.cum_sum().over(ORIGIN)
    has_ids = (is_import_id & (rank == 2)).any().over(ORIGIN)
    return exclude_rows(table, has_value & (rank <= 2) & (has_ids | is_import_id | is_title), "question text")


def _find_question_columns(table: SourceTable) -> list[str]:
    """Return the numbered columns that hold counts or low-cardinality responses, in table order."""
    names = find_question_candidates(table)
    cells = table.frame.select(pl.selectors.by_name(names).cast(pl.String)).unpivot().unique()
    distinct_table = SourceTable(table.origins, table.collect_query(cells).lazy(), table.reading)
    responses_by_column: dict[str, set[str]] = defaultdict(set)
    for name, response in table.collect_query(
        distinct_table.frame.select("variable", normalise_values(distinct_table, "value")).drop_nulls()
    ).rows():
        responses_by_column[name].add(response)
    families: dict[tuple[str, ...], list[str]] = defaultdict(list)
    base_names = _map_duplicate_names(names)
    for name in names:
        families[tuple(_NUMBER_PATTERN.split(base_names.get(name, name).casefold()))].append(name)
    are_counts, reading = _has_row_per_response(table), table.reading
    may_be_counts = are_counts or _infer_unnumbered_roles(table) & {"total", "n"} or reading.labels
    # Prefer names with two numbers, which are more likely pairs than Q1 and Q2. stim1 to stim3 are one trial's sounds.
    for name_template, family in sorted(
        families.items(), key=lambda item: (len(item[0]) > 2, len(item[1])), reverse=True
    ):
        if len(family) < _MIN_QUESTION_COLUMNS or all(map(infer_role, family)):
            continue
        responses = {response for name in family for response in responses_by_column[name]}
        if may_be_counts and responses and all(map(_COUNT_PATTERN.fullmatch, responses)):
            return family
        if 0 < len(responses) <= _MAX_RESPONSE_VALUES and not are_counts:
            # Include other columns with the same responses, so that a second continuum is not silently dropped.
            matching_columns = {
                name
                for other_template, columns in families.items()
                for name in columns
                if len(other_template) >= len(name_template)
                and responses_by_column[name]
                and responses_by_column[name] <= responses
            }
            matching_columns.update(family)
            return [name for name in names if name in matching_columns]
    return []
