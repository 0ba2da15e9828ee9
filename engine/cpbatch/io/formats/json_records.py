"""Parser for JSON: a list of trials, an object containing one, an object of columns, or a sequence of these."""

import json
import re
from collections.abc import Iterator

from cpbatch.errors import InputError
from cpbatch.io.formats.common import RESULT_ID_COLUMN, ParsedFile, build_string_frame
from cpbatch.io.source_table import Origin

_SIGNATURE_PATTERN = re.compile(r'\s*(\[\s*[\[{\]]|\{\s*")')
_NON_WHITESPACE_PATTERN = re.compile(r"\S")
# Numbers are kept as strings, like the cells of a CSV file.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
_UNCLOSED_LIST_NOTE = "a list of trials has no end, as when an OSWeb session is abandoned. Its whole trials are used."


def is_json(text: str) -> bool:
    return bool(_SIGNATURE_PATTERN.match(text))


def parse_json_records(text: str, origin: Origin) -> ParsedFile:
    file_name = origin.name
    try:
        try:
            documents, is_unclosed = _parse_documents(text), False
        except json.JSONDecodeError, RecursionError:
            documents, is_unclosed = _parse_streamed_documents(text)
        results = [
            [record for record in _extract_records(result, file_name) if record]
            for result in _group_by_result(documents)
        ]
        results = [result for result in results if result]
        records = [
            {key: _format_cell(value) for key, value in record.items()}
            | ({RESULT_ID_COLUMN: str(result_id)} if len(results) > 1 else {})
            for result_id, result in enumerate(results, 1)
            for record in result
        ]
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file_name}, line {error.lineno}: {error.msg}. The file may be truncated; copy it again."
        ) from None
    except RecursionError:
        raise InputError(f"{file_name} is nested too deeply to be a list of trials. Save it as CSV.") from None
    return ParsedFile(
        origin, build_string_frame(records, file_name), notes=(_UNCLOSED_LIST_NOTE,) if is_unclosed else ()
    )


def _parse_documents(text: str) -> list[object]:
    """Parse `text` as a sequence of complete JSON documents."""
    documents, end = [], 0
    while match := _NON_WHITESPACE_PATTERN.search(text, end):
        document, end = _DECODER.raw_decode(text, match.start())
        documents.append(document)
    return documents


def _parse_streamed_documents(text: str) -> tuple[list[object], bool]:
    """Parse OSWeb's streamed lists, and return the documents and whether a list is unclosed.

    OSWeb writes an opening bracket, then each trial and a comma, and the closing bracket only if the session completes.
    Truncation within a trial raises `JSONDecodeError`.
    """
    documents: list[object] = []
    trials, is_unclosed, end = documents, False, 0
    while match := _NON_WHITESPACE_PATTERN.search(text, end):
        end = match.end()
        if match[0] == "[":
            is_unclosed |= trials is not documents
            trials = []
            documents.append(trials)
        elif match[0] == "]":
            trials = documents
        elif match[0] != ",":
            trial, end = _DECODER.raw_decode(text, match.start())
            trials.append(trial)
    return documents, is_unclosed or trials is not documents


def _group_by_result(documents: list[object]) -> list[list[object]]:
    """Group `documents` by participant result, which JATOS concatenates, often without an identifier."""
    results: list[list[object]] = [[]]
    for document in documents:
        if isinstance(document, list) or (isinstance(document, dict) and document.keys() == {"data", "context"}):
            results += [[document], []]
        else:
            results[-1].append(document)
    return results


def _extract_records(document: object, file_name: str) -> Iterator[dict[str, object]]:
    """Yield one flat record for each trial in `document`."""
    if isinstance(document, list):
        for item in document:
            yield from _extract_records(item, file_name)
        return
    if not isinstance(document, dict):
        raise InputError(
            f"{file_name} is not a list of trials: it has {document!r} where an object should be. Save it as CSV."
        )
    # The default layout of pandas' to_json.
    if document and all(isinstance(value, dict) and "0" in value for value in document.values()):
        document = {key: list(value.values()) for key, value in document.items()}
    list_fields = {key: value for key, value in document.items() if isinstance(value, list)}
    nested_keys = [key for key, value in list_fields.items() if value and isinstance(value[0], dict)]
    # A jsPsych trial can contain nested lists that are not trials, such as mouse movements.
    if nested_keys and "trial_type" not in document:
        shared_fields = {key: value for key, value in document.items() if key not in nested_keys}
        for key in nested_keys:
            yield from (shared_fields | record for record in _extract_records(document[key], file_name))
    elif list_fields and len(list_fields) == len(document) and len({len(value) for value in list_fields.values()}) == 1:
        yield from (dict(zip(list_fields, cells, strict=True)) for cells in zip(*list_fields.values(), strict=True))
    else:
        yield dict(document.items())


def _format_cell(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ",".join(value)
    return json.dumps(value)
