"""Parser for Praat's long and short text formats: ExperimentMFC results, Tables and Collections of either."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import polars as pl

from cpbatch.errors import InputError
from cpbatch.io.formats.common import ParsedFile, make_unique_names
from cpbatch.io.roles import infer_role
from cpbatch.io.source_table import Origin

_SIGNATURE_PATTERN = re.compile(r'\s*(![^\n]*\n\s*)*(File type *= *)?"ooTextFile')
# Only quoted strings and free-standing numbers are data. Praat also ignores the labels of the long format, and the rest
# of a line after an exclamation mark.
_TOKEN_PATTERN = re.compile(r'"((?:[^"]|"")*)"|(?<!\S)([-+]?[0-9][0-9.eE+-]*|--undefined--)(?![^\s!])|![^\n]*')
_RESULT_COLUMNS = {
    "ResultsMFC": ("stimulus", "response"),
    "ResultsMFC 1": ("stimulus", "response", "goodness"),
    "ResultsMFC 2": ("stimulus", "response", "goodness", "reactionTime"),
}


def is_praat_text(text: str) -> bool:
    return bool(_SIGNATURE_PATTERN.match(text))


def parse_praat_text(text: str, origin: Origin) -> ParsedFile:
    tokens = (token[token.lastindex].replace('""', '"') for token in _TOKEN_PATTERN.finditer(text) if token.lastindex)
    count_error = f"{origin.name} has fewer or more values than it says. The file may be truncated; copy it again."
    try:
        _, class_name = next(tokens), next(tokens)
        frame = (
            _parse_collection(tokens, origin.name)
            if class_name == "Collection"
            else _parse_object(class_name, tokens, origin.name)
        )
    except InputError:
        raise
    except StopIteration, ValueError, OverflowError:
        raise InputError(count_error) from None
    if next(tokens, None) is not None:
        raise InputError(count_error)
    return ParsedFile(origin, frame)


def _parse_collection(tokens: Iterator[str], file_name: str) -> pl.DataFrame:
    """Parse a Collection from `tokens`, using each object's name as `subject`, as Collect to Table does."""
    frames, subject_counts = [], Counter[str]()
    for _ in range(int(next(tokens))):
        class_name, subject = next(tokens), next(tokens)
        frame = _parse_object(class_name, tokens, file_name)
        if not any(infer_role(column) == "listener" for column in frame.columns):
            frame = frame.select(pl.repeat(subject, pl.len()).alias("subject"), pl.all())
            subject_counts[subject] += 1
        frames.append(frame)
    if duplicates := [subject for subject, count in subject_counts.items() if count > 1]:
        raise InputError(
            f"{file_name} holds {subject_counts[duplicates[0]]} results named '{duplicates[0]}', which may be of "
            "several people. In Praat, rename each after its listener and choose Collect to Table."
        )
    return pl.concat(frames, how="diagonal") if frames else pl.DataFrame()


def _parse_object(class_name: str, tokens: Iterator[str], file_name: str) -> pl.DataFrame:
    """Parse one ResultsMFC or Table object from `tokens` into a frame of strings."""
    if class_name not in (*_RESULT_COLUMNS, "Table"):
        if not class_name[:1].isupper():
            raise ValueError(class_name)
        raise InputError(
            f"{file_name} holds a Praat {class_name}, not results. Choose 'Extract results', and save only those as "
            "text."
        )
    columns = (
        make_unique_names(_take_tokens(tokens, int(next(tokens))), file_name)
        if class_name == "Table"
        else _RESULT_COLUMNS[class_name]
    )
    # Each row of a Table is prefixed with its cell count.
    prefix_length = 1 if class_name == "Table" else 0
    stride = prefix_length + len(columns)
    cells = _take_tokens(tokens, int(next(tokens)) * stride)
    return pl.DataFrame(
        {column: cells[prefix_length + n :: stride] for n, column in enumerate(columns)},
        dict.fromkeys(columns, pl.String),
    )


def _take_tokens(tokens: Iterator[str], count: int) -> list[str]:
    """Return the next `count` tokens, or raise `ValueError` if fewer remain."""
    values = list(islice(tokens, count))
    if len(values) < count:
        raise ValueError(count)
    return values
