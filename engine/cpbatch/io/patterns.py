"""Matching of --pattern and --name-pattern, and detection of continua that --pattern would pool.

The patterns run on the Polars regex engine, which takes linear time.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import polars as pl

from cpbatch.errors import InputError, Message, Option
from cpbatch.io.columns import map_labels, parse_label
from cpbatch.io.hints import create_verbatim_option, create_where_option
from cpbatch.io.roles import SOUND_FILE_PATTERN
from cpbatch.io.source_table import SourceTable

_MATCH_DELIMITER, _GROUP_DELIMITER = "\x1e", "\x1f"


# The continuum of each row, and a formatter of the error for a listener with two continua in one analysis.
type ContinuumExpression = tuple[pl.Expr, Callable[[str, str], Message]]


class PatternMatch(NamedTuple):
    groups: list[str]  # The groups of all matches in order, or the full matches if the pattern has no group.
    remainder: str  # The text with `groups` removed.


def match_pattern(pattern: str, texts: Sequence[str]) -> list[PatternMatch]:
    """Return the matches of the --pattern regex `pattern` in each of `texts`."""
    cells = pl.Series(texts, dtype=pl.String).str.replace_all(f"[{_MATCH_DELIMITER}{_GROUP_DELIMITER}]", "")
    group_indices = range(1, re.compile(pattern).groups + 1) or [0]
    replacement = (
        _MATCH_DELIMITER
        + _GROUP_DELIMITER.join(f"${{{group_index}}}" for group_index in [0, *group_indices])
        + _MATCH_DELIMITER
    )
    try:
        delimited_texts = cells.str.replace_all(f"(?:{pattern})", replacement)
    except pl.exceptions.PolarsError:
        raise _create_unsupported_regex_error("pattern", pattern) from None
    matches = []
    for segments in delimited_texts.str.split(_MATCH_DELIMITER).to_list():
        groups = []
        for index in range(1, len(segments), 2):
            match, *match_groups = segments[index].split(_GROUP_DELIMITER)
            for group in filter(None, match_groups):
                groups.append(group)
                match = match.replace(group, "", 1)
            segments[index] = match
        matches.append(PatternMatch(groups, "".join(segments)))
    return matches


def extract_named_groups(pattern: str, texts: Sequence[str]) -> list[dict[str, str | None] | None]:
    """Return the named groups of the --name-pattern regex `pattern` for each of `texts`, or None for no match."""
    cells, group_names = pl.Series(texts, dtype=pl.String), re.compile(pattern).groupindex
    try:
        match_mask, groups = cells.str.contains(pattern), cells.str.extract_groups(pattern)
    except pl.exceptions.PolarsError:
        raise _create_unsupported_regex_error("name_pattern", pattern) from None
    return [
        {name: group_values[name] for name in group_names} if is_match else None
        for is_match, group_values in zip(match_mask, groups, strict=True)
    ]


def _create_unsupported_regex_error(parameter: str, pattern: str) -> InputError:
    return InputError(
        t"{create_verbatim_option(parameter, pattern)} can't be used: look-around and back-references are not "
        rt"supported. Write the text around the group as it stands, as in v(\d+) for (?<=v)\d+."
    )


# Other numbers in a name identify tokens or talkers, which --pattern is meant to ignore.
_WORD_PATTERN = re.compile(r"(?:cont(?:inuum|rast)?|series)[_-]?[0-9]+|[^\W\d_]+")


def infer_continua(table: SourceTable, columns: list[str], is_answered: pl.Expr) -> ContinuumExpression | None:
    """Return each row's continuum, inferred from the words in its stimulus names, and an error formatter.

    The formatter takes two continua that --pattern would pool. Names belong to one continuum if they occur in one
    trial, share no number, or differ only in words that the pattern lists. Return None if no continuum check is needed.
    """
    pattern = table.reading.pattern
    if not pattern or table.reading.stimuli:
        return None
    name_expressions = [parse_label(table, column).alias(str(index)) for index, column in enumerate(columns)]
    trials = table.collect_query(
        table.frame.filter(is_answered).select(columns).unique().select(name_expressions)
    ).drop_nulls()
    cells = sorted({cell for trial in trials.iter_rows() for cell in trial})
    pattern_words = set(_WORD_PATTERN.findall(pattern.casefold())) if "|" in pattern else set()
    words_by_cell, numbers_by_words = {}, defaultdict(set)
    for cell, match in zip(cells, match_pattern(pattern, cells), strict=True):
        parts = (re.sub(SOUND_FILE_PATTERN, "", part.strip()) for part in re.split("[,;]", match.remainder.casefold()))
        words_by_cell[cell] = " ".join(
            sorted({word for part in parts for word in _WORD_PATTERN.findall(part)} - pattern_words)
        )
        numbers_by_words[words_by_cell[cell]].update(match.groups)
    continuum_by_words = {name: name for name in numbers_by_words}
    for cooccurring_words in {frozenset(words_by_cell[cell] for cell in trial) for trial in trials.iter_rows()}:
        merged_continua = {continuum_by_words[name] for name in cooccurring_words}
        continuum_by_words = {
            name: min(merged_continua) if representative in merged_continua else representative
            for name, representative in continuum_by_words.items()
        }
    steps_by_continuum: dict[str, set[str]] = defaultdict(set)
    for name, representative in continuum_by_words.items():
        steps_by_continuum[representative] |= numbers_by_words[name]
    steps = [step for continuum_steps in steps_by_continuum.values() for step in continuum_steps]
    if len(steps_by_continuum) > 1 and len(steps) == len(set(steps)):
        return None
    continuum_by_cell = {cell: continuum_by_words[words_by_cell[cell]] for cell in cells}

    def format_hint(first_continuum: str, second_continuum: str) -> Message:
        # A continuum from another table has no example cell here, so its words are shown instead.
        first_examples, second_examples = (
            [cell for cell in cells if continuum_by_cell[cell] == name] or [name]
            for name in (first_continuum, second_continuum)
        )
        word_regex = _build_word_regex(min(set(first_continuum.split()) ^ set(second_continuum.split())), words_by_cell)
        return (
            t"{Option('pattern')} gives stimuli such as '{first_examples[0]}' and '{second_examples[0]}' the same "
            t"numbers, though they may be of different continua. Keep them apart with {Option('by', 'COLUMN')}, or "
            t"take one at a time, as with {create_where_option(columns[0], f'~(?i){word_regex}')}. If they are one "
            t"continuum, list their words in the pattern, as in (?:male|female), or their values with "
            t"{Option('stimuli', 'FILE')}."
        )

    return map_labels(table, columns[0], continuum_by_cell, pl.String), format_hint


def _build_word_regex(word: str, words_by_cell: dict[str, str]) -> str:
    """Return the simplest regex that matches exactly the cells containing `word`.

    For example, 'a' must not match '.wav', and 'male' must not match 'female'.
    """
    word_boundary, escaped_word = r"(\b|[\d_])", re.escape(word)
    candidates = [prefix + escaped_word + suffix for suffix in ("", word_boundary) for prefix in ("", word_boundary)]
    for candidate in candidates:
        if all(
            bool(re.search(candidate, cell, re.IGNORECASE)) == (word in words_by_cell[cell].split())
            for cell in words_by_cell
        ):
            return candidate
    return candidates[-1]
