"""Detection of several people under one listener ID, from another ID column or a trial counter that resets."""

import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import (
    count_values,
    create_missing_column_error,
    find_column_by_name,
    find_role_column,
    parse_label,
    parse_number,
)
from cpbatch.io.hints import create_column_option
from cpbatch.io.roles import STIMULUS_X_PATTERN, infer_role, normalise_name
from cpbatch.io.source_table import ORIGIN, SourceTable
from cpbatch.io.validation.missing_responses import is_response_name

FILE_NAME_OPTION = Option("name_pattern", r"(?P<listener>[^/]+)\.\w+$")
_FILE_PATH_OPTION = Option("name_pattern", "(?P<listener>[^/]+/[^/]+/[^/]+)$")
SECTION_COLUMN = "file section"  # The column that numbers the result sets concatenated in one file.
# Columns that partition or describe one listener's trials, and so do not indicate several listeners.
_WITHIN_LISTENER_PATTERN = re.compile(
    r"(block|session|run|phase|continuum|contrast|order|type|task|practice|rep|goodness|time|rt$|key|choice|interval|this|ran$|isi$|trial)"
)
_ID_NAME_PATTERN = re.compile(r"id$|^(ppt|vp|ss?|row)$|name$|code$|subj|partic|listen|proband|person|worker|prolific")
_ID_OR_DATE_PATTERN = re.compile(f"{_ID_NAME_PATTERN.pattern}|^date|logfile")
# Names that recruitment sites and online platforms use for a participant ID or a submission ID.
_PLATFORM_ID_PATTERN = re.compile(
    r".*(uuid|(worker|prolific|prolificp|sona|turk|assignment|participant|private|subject|user|studyresult)id)"
    r"|(result|response|run)?id|prolific|worker|email|initials|participant|subject"
)
_SESSION_NAME_PATTERN = re.compile(
    r"block|sess|^run|phase|continuum|contrast|task|practi[cs]e|cond|day|visit|wave|^part$|^rep|list"
)
_PLACEHOLDER_IDS = ["0", "1", "2"]  # OpenSesame online writes the counterbalancing group number as subject_nr.
_MAX_GROUPS = 8
_DEFAULT_ID_PATTERN = re.compile("0|999+|anon(ymous)?|default|unknown|test|participant|subject")


def validate_one_listener_per_file(table: SourceTable, is_only_input: bool) -> None:
    """Raise InputError if a file of `table`, which has no listener column, appears to contain several listeners.

    `is_only_input` is true if `table` is a single file and there is no other input.
    """
    if not all(origin.path for origin in table.origins):
        raise create_missing_column_error(table, "'listener'", t"Name it with {Option('column', 'listener=NAME')}.")
    user_columns = {find_column_by_name(table, name) for name in table.reading.columns.values()}
    candidates = [
        column
        for column in table.scalar_columns
        if column not in user_columns
        and not infer_role(column)
        and not STIMULUS_X_PATTERN.fullmatch(normalise_name(column))
        if not _WITHIN_LISTENER_PATTERN.search(normalise_name(column)) or normalise_name(column) == "runid"
        if not is_response_name(column) and not _is_jspsych_preload_column(table, column)
    ]
    if not candidates:
        return
    cells = pl.selectors.by_name(candidates).cast(pl.String).replace("", None).drop_nulls()
    file_groups = table.frame.group_by(ORIGIN)
    distinct_counts = table.collect_query(file_groups.agg(cells.n_unique(), pl.len().alias("\0rows")))
    scores = {}
    for name in candidates:
        if not ((distinct_counts[name] > 1) & (2 * distinct_counts[name] <= distinct_counts["\0rows"])).any():
            continue
        is_contiguous = _has_contiguous_values(table, name)
        has_id_name = bool(_ID_NAME_PATTERN.search(normalise_name(name)))
        # With several input files, a candidate must also have an ID-like name or contiguous values.
        if is_only_input or is_contiguous or has_id_name:
            is_platform_id = bool(_PLATFORM_ID_PATTERN.fullmatch(normalise_name(name)))
            scores[name] = is_contiguous and has_id_name, is_platform_id, has_id_name, is_contiguous
            if all(scores[name]):
                break
    if not scores:
        return
    best_candidate = max(scores, key=scores.__getitem__)
    hint = t"add {create_column_option('listener', best_candidate)}. If a file is one listener, add {FILE_NAME_OPTION}."
    if best_candidate == SECTION_COLUMN:
        raise InputError(
            t"{table.name} names no listener, and seems to be several results joined: its header or its trial count "
            t"starts again. If each is a person, {hint}"
        )
    raise create_missing_column_error(table, "'listener'", t"If '{best_candidate}' is it, {hint}")


def _is_jspsych_preload_column(table: SourceTable, column: str) -> bool:
    """Return whether `column` is one that jsPsych fills only on preload and full-screen screens."""
    return "trial_type" in table.schema and (column == "success" or column.startswith("failed_"))


def add_section_column(table: SourceTable, header_mask: pl.Expr | None, is_only_input: bool) -> SourceTable:
    """Add `SECTION_COLUMN` if a file has several sections, starting at `header_mask` or at a trial counter reset."""
    user_column = table.reading.columns.get("listener")
    if find_column_by_name(table, SECTION_COLUMN) or (
        user_column and normalise_name(user_column) != normalise_name(SECTION_COLUMN)
    ):
        return table
    listener_columns = [name for name in table.schema if infer_role(name) == "listener"]
    is_unknown = bool(user_column) or all(_is_uninformative_id(table, name) for name in listener_columns)
    start_masks = [header_mask] if header_mask is not None and is_unknown else []
    for counter_column in _find_counter_columns(
        table, include_user_counters=bool(user_column) or (is_only_input and is_unknown)
    ):
        if (reset_mask := _find_counter_resets(table, counter_column, listener_columns)) is not None:
            start_masks.append(reset_mask)
    is_start = pl.any_horizontal(pl.repeat(False, pl.len()), *start_masks).fill_null(False)
    if not user_column and not (start_masks and table.count_rows(is_start)):
        return table
    # A header and the counter reset directly below it start a single section.
    section_number = (is_start.rle_id().over(ORIGIN) + 1) // 2 + 1
    section_ids = (
        section_number.cast(pl.String) if is_only_input else pl.format("{} {}", table.origin_name, section_number)
    )
    return table.with_frame(table.frame.with_columns(section_ids.alias(SECTION_COLUMN)).collect().lazy())


def _get_listener_ids(table: SourceTable, column: str) -> set[str]:
    return count_values(table, column).keys() - {column.lower()} if column in table.scalar_columns else set()


def _are_group_numbers(listener_ids: set[str]) -> bool:
    """Return whether `listener_ids` may be counterbalancing group numbers.

    They must be a subset of `_PLACEHOLDER_IDS`, or include "0" and number at most `_MAX_GROUPS`.
    """
    return listener_ids <= set(_PLACEHOLDER_IDS) or ("0" in listener_ids and len(listener_ids) <= _MAX_GROUPS)


def _has_placeholder_ids(table: SourceTable, column: str) -> bool:
    """Return whether `column` holds only a program's default ID or counterbalancing group numbers."""
    listener_ids = _get_listener_ids(table, column)
    return (
        (normalise_name(column) == "subjectnr" and _are_group_numbers(listener_ids))
        or listener_ids == {"0", "1"}
        or (len(listener_ids) == 1 and bool(_DEFAULT_ID_PATTERN.fullmatch(min(listener_ids))))
        or _has_alternating_ids(table, column)
    )


def _has_alternating_ids(table: SourceTable, column: str) -> bool:
    """Return whether the IDs in `column` satisfy `_are_group_numbers` and are interleaved within a file.

    The rows of a real listener ID are contiguous.
    """
    listener_ids = _get_listener_ids(table, column)
    if len(listener_ids) < 2 or not _are_group_numbers(listener_ids):
        return False
    cells = pl.col(column).filter(parse_number(table, column).is_not_null())
    per_file_query = table.frame.group_by(ORIGIN).agg(cells.rle_id().max() + 1 > cells.n_unique())
    # Listeners 1 and 2 also alternate if each attends on several days, but then the table has a date column.
    has_date_column = "0" not in listener_ids and any("date" in normalise_name(name) for name in table.schema)
    return not has_date_column and bool(table.collect_query(per_file_query)[column].any())


def _is_uninformative_id(table: SourceTable, column: str) -> bool:
    """Return whether `column` holds only the ID 1 or placeholder IDs.

    A new section is then more likely a new listener than a new block.
    """
    return _get_listener_ids(table, column) == {"1"} or _has_placeholder_ids(table, column)


def _has_contiguous_values(table: SourceTable, column: str) -> bool:
    """Return whether some file has several values in `column`, each in one contiguous run of rows."""
    non_null_values = pl.col(column).drop_nulls()
    per_file_query = table.frame.group_by(ORIGIN).agg(
        (non_null_values.rle_id().max() + 1 == non_null_values.n_unique()) & (non_null_values.n_unique() > 1)
    )
    return bool(table.collect_query(per_file_query)[column].any())


def _find_counter_columns(table: SourceTable, include_user_counters: bool) -> list[str]:
    """Return the global trial counter column, or else, if `include_user_counters`, up to 3 user-defined ones."""
    user_counters = [
        name
        for name in table.scalar_columns
        if include_user_counters and (infer_role(name) == "trial" or name.endswith(".thisN"))
    ]
    return [name for name in table.scalar_columns if _is_global_counter(table, name)][:1] or user_counters[:3]


def _is_global_counter(table: SourceTable, column: str) -> bool:
    """Return whether `column` is a jsPsych or OpenSesame counter that does not reset between blocks."""
    if column == "trial_index":
        return "trial_type" in table.schema
    return bool(re.fullmatch("count_(.*logger|trial_sequence)", column))


def _find_counter_resets(table: SourceTable, counter_column: str, listener_columns: list[str]) -> pl.Expr | None:
    """Return a mask of the rows where `counter_column` resets.

    Return None if a change of listener, block or session explains every reset.
    """
    count = parse_number(table, counter_column)
    previous_count = count.forward_fill().shift().over(ORIGIN)
    # A reset returns to near the minimum and is rare, unlike the decreases in a table sorted by stimulus.
    is_decrease = count < previous_count
    is_reset = (
        is_decrease & (count - count.min() <= (previous_count - count.min()) / 4) & (4 * is_decrease.sum() < pl.len())
    )
    if not table.count_rows(is_reset & pl.struct(ORIGIN, *listener_columns, counter_column).is_duplicated()):
        return None
    session_columns = [
        name
        for name in table.scalar_columns
        if name != counter_column and not name.startswith("count_")
        if _SESSION_NAME_PATTERN.search(normalise_name(name)) or name.endswith(".thisN")
    ]
    if _is_global_counter(table, counter_column) and not listener_columns:
        session_columns = []
    start_rows = table.frame.filter(count.is_not_null(), is_reset | previous_count.is_null())
    duplicate_query = start_rows.select(
        pl.struct(ORIGIN, *dict.fromkeys([*listener_columns, *session_columns])).is_duplicated().any()
    )
    return is_reset if table.collect_query(duplicate_query).item() else None


def validate_distinct_listeners(tables: Sequence[SourceTable]) -> None:
    """Raise InputError if an ID in an automatically detected listener column appears to denote several listeners."""
    file_listeners = []
    for table in tables:
        listener_column = find_role_column(table, "listener")
        if not listener_column:
            continue
        override_hint = t"If '{listener_column}' is right, add {create_column_option('listener', listener_column)}."
        id_columns = [
            name
            for name in table.scalar_columns
            if name != listener_column and _PLATFORM_ID_PATTERN.fullmatch(normalise_name(name))
        ]
        # If the IDs are placeholders, any varying name or date column is sufficient evidence.
        id_or_date_columns = [
            name
            for name in table.scalar_columns
            if name != listener_column and _ID_OR_DATE_PATTERN.search(normalise_name(name))
        ]
        if id_or_date_columns and _has_placeholder_ids(table, listener_column):
            id_columns += [
                name
                for name in id_or_date_columns
                if not _WITHIN_LISTENER_PATTERN.search(normalise_name(name).removesuffix("time"))
                and _has_contiguous_values(table, name)
            ]
        for name in [*id_columns, *([SECTION_COLUMN] if SECTION_COLUMN in table.schema else [])]:
            if merged_listener := _find_merged_listener(table, listener_column, name):
                evidence = (
                    "a header or trial count that starts again"
                    if name == SECTION_COLUMN
                    else f"several values of '{name}'"
                )
                raise InputError(
                    t"{table.name}: listener {merged_listener} of the column '{listener_column}' has {evidence}, and "
                    t"may be several people. To tell them apart, add {create_column_option('listener', name)}. "
                    t"{override_hint}"
                )
        if len(table.origins) > 1 or len(tables) > 1:
            origin_listeners = table.collect_query(table.frame.select(ORIGIN, listener_column).unique())
            file_listeners.append(
                origin_listeners.select(
                    file=table.origin_name, listener=parse_label(table, listener_column), column=pl.lit(listener_column)
                )
            )
    if file_listeners:
        _validate_shared_ids(pl.concat(file_listeners).drop_nulls())


def _find_merged_listener(table: SourceTable, listener_column: str, column: str) -> str | None:
    """Return a listener with several values of `column`, or None.

    Each value must belong to a single listener, and the values must average at least three rows.
    """
    pair_query = table.frame.group_by(listener=listener_column, person=column).len().drop_nulls()
    pair_counts = table.collect_query(pair_query).filter(pl.col("person").cast(pl.String).str.strip_chars() != "")
    id_count = pair_counts["person"].n_unique()
    # A value shared by several listeners is an item or a run. With one listener, a generic ID may also be a run number.
    is_run_number = normalise_name(column) in ("id", "runid") and pair_counts["listener"].n_unique() == 1
    if (
        not id_count
        or (column != SECTION_COLUMN and (id_count < pair_counts.height or is_run_number))
        or pair_counts["len"].sum() < 3 * id_count
    ):
        return None
    # JATOS also assigns a separate result ID to each component of one participant's study.
    if (
        normalise_name(column) == "resultid"
        and not pair_counts["listener"].cast(pl.String).is_in(_PLACEHOLDER_IDS).all()
    ):
        return None
    merged_listeners = pair_counts.filter(pl.col("listener").is_duplicated())["listener"].sort()
    return str(merged_listeners[0]) if len(merged_listeners) else None


def _validate_shared_ids(file_listeners: pl.DataFrame) -> None:
    """Raise InputError if several files share a default ID, such as 0, or a group number."""
    if not file_listeners["listener"].is_in(_PLACEHOLDER_IDS).all():
        file_listeners = file_listeners.filter(pl.len().over("file") == 1)
    shared_id_rows = file_listeners.filter(pl.col("listener").is_duplicated()).sort("listener", "file")
    if shared_id_rows.is_empty() or shared_id_rows["listener"].n_unique() > _MAX_GROUPS:
        return
    # Browsers append (1), (2), ... to downloads with the same name.
    stems = {re.sub(r" ?\(\d+\)$", "", Path(name).stem) for name in file_listeners["file"]}
    has_ids_in_paths = file_listeners["listener"].n_unique() > 1 and all(
        _has_listener_in_path(file, listener_id) for file, listener_id, _ in file_listeners.iter_rows()
    )
    # Session files contain the listener ID in their path, and have distinct names or one directory each.
    are_sessions = has_ids_in_paths and (
        len(stems) == file_listeners["file"].n_unique() or file_listeners["listener"].n_unique() > 3
    )
    for listener, column in shared_id_rows.select("listener", "column").unique(maintain_order=True).iter_rows():
        is_default = bool(_DEFAULT_ID_PATTERN.fullmatch(listener.lower()))
        is_group = normalise_name(column) == "subjectnr"
        if (is_default and is_group) or ((is_default or is_group) and not are_sessions):
            file_names = shared_id_rows.filter(listener=listener)["file"].to_list()
            has_duplicate_stems = (
                len({Path(name).stem for name in file_listeners["file"]}) < file_listeners["file"].n_unique()
            )
            pattern_option = _FILE_PATH_OPTION if has_duplicate_stems else FILE_NAME_OPTION
            raise InputError(
                t"{format_truncated_list(file_names, 4)} all have {listener} in the column '{column}', and may be "
                t"several people. If each file is a listener, add {pattern_option}. If '{column}' is right, add "
                t"{create_column_option('listener', column)}."
            )


def _has_listener_in_path(file: str, listener: str) -> bool:
    """Return whether the name of `file` or of its parent directory contains `listener`."""
    path_tail = "/".join(Path(file).with_suffix("").parts[-2:])
    return bool(re.search(rf"(?<![0-9])0*{re.escape(listener)}(?![0-9])", path_tail))
