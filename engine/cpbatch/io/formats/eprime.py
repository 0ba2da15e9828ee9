"""Parser for E-Prime text logs: a header, then a frame of `Name: value` lines for each procedure run.

A frame is written when its procedure ends, so a block's frame follows the frames of its trials.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from cpbatch.errors import InputError
from cpbatch.io.formats.common import ParsedFile, build_string_frame
from cpbatch.io.roles import infer_role
from cpbatch.io.source_table import Origin

_SIGNATURE_PATTERN = re.compile(r"\s*\*\*\* Header Start \*\*\*")
_DEFAULT_LEVEL_NAMES = ("Session", "Block", "Trial", "SubTrial")
_INCOMPLETE_SESSION_NOTE = (
    "the session has no last frame, as when E-Prime is stopped early. Its finished trials are used."
)


@dataclass
class _LogFrame:
    level: int
    line_number: int
    values: dict[str, str] = field(default_factory=dict)
    children: list[_LogFrame] = field(default_factory=list)


@dataclass
class _LogSession:
    header: _LogFrame
    level_names: list[str] = field(default_factory=list)
    frames: list[_LogFrame] = field(default_factory=list)  # Frames whose parent has not been parsed yet.

    def add_frame(self, frame: _LogFrame) -> None:
        while self.frames and self.frames[-1].level > frame.level:
            frame.children.append(self.frames.pop())
        frame.children.reverse()
        self.frames.append(frame)


def is_eprime_log(text: str) -> bool:
    return bool(_SIGNATURE_PATTERN.match(text))


def parse_eprime_log(text: str, origin: Origin) -> ParsedFile:
    """Return one row per innermost frame of `text`, with its ancestors' values, as E-DataAid does."""
    sessions, truncated_count = _parse_sessions(text, origin.name)
    records, line_numbers = [], []
    for session in sessions:
        _add_qualified_keys(session)
        for frame in session.frames:
            for line_number, record in _flatten_frame(frame, session.header.values):
                line_numbers.append(line_number)
                records.append(record)
    is_incomplete = any(session.level_names and session.frames and session.frames[-1].level > 1 for session in sessions)
    notes = (_INCOMPLETE_SESSION_NOTE,) if is_incomplete or truncated_count else ()
    return ParsedFile(
        origin, build_string_frame(records, origin.name), line_numbers, {"frame cut short": truncated_count}, notes
    )


def _parse_sessions(text: str, file_name: str) -> tuple[list[_LogSession], int]:
    """Return the sessions in `text` and the number of unterminated frames.

    Concatenated logs contain several sessions.
    """
    sessions: list[_LogSession] = []
    frame: _LogFrame | None = None
    level = truncated_count = 0
    for line_number, line in enumerate(text.split("\n"), 1):
        line = line.strip().lstrip("\ufeff")
        key, colon, value = (part.strip() for part in line.partition(":"))
        if line == "*** Header Start ***":
            truncated_count += frame is not None
            frame = _LogFrame(1, line_number)
            sessions.append(_LogSession(frame))
        elif line == "*** LogFrame Start ***":
            if frame or not level:
                raise InputError(
                    f"{file_name}, line {line_number}: this frame starts inside another or has no level. Copy the "
                    "E-Prime log again."
                )
            frame = _LogFrame(level, line_number)
        elif line in ("*** Header End ***", "*** LogFrame End ***"):
            if frame is None:
                raise InputError(
                    f"{file_name}, line {line_number}: this frame has no start. Copy the E-Prime log again."
                )
            if frame is not sessions[-1].header:
                sessions[-1].add_frame(frame)
            frame, level = None, 0
        elif frame is None:
            if key == "Level" and re.fullmatch("[0-9]{1,2}", value):
                level = int(value)
        elif key == "LevelName":
            sessions[-1].level_names.append(value)
        elif colon and key not in ("VersionPersist", "Clock.Information"):
            frame.values[key] = value
    return sessions, truncated_count + (frame is not None)


def _add_qualified_keys(session: _LogSession) -> None:
    """Add a qualified key, such as `Procedure[Block]`, for each key that several levels of `session` use.

    The unqualified key resolves to the innermost level.
    """
    frames = list(session.frames)
    levels_by_key: dict[str, set[int]] = defaultdict(set)
    for frame in frames:
        frames += frame.children
        for key in frame.values:
            levels_by_key[key].add(frame.level)
    level_names = dict(enumerate(session.level_names or _DEFAULT_LEVEL_NAMES, 1))
    shared_keys = [key for key in levels_by_key if len(levels_by_key[key]) > 1 and not infer_role(key)]
    for frame in frames:
        level_name = level_names.get(frame.level, f"LogLevel{frame.level}")
        frame.values |= {f"{key}[{level_name}]": frame.values[key] for key in shared_keys if key in frame.values}


def _flatten_frame(frame: _LogFrame, parent_values: dict[str, str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and values of each row in `frame`, merged with `parent_values`."""
    values = parent_values | frame.values
    response_keys = (
        {key for key in values if infer_role(key) in ("response", "correct")} if len(frame.children) > 1 else set()
    )
    # A response gets its own row and is not inherited, so that it is counted once and not once per child frame.
    inherited_values = {key: value for key, value in values.items() if key not in response_keys}
    for child in frame.children:
        yield from _flatten_frame(child, inherited_values)
    if frame.level > 1 and (response_keys or not frame.children):
        yield frame.line_number, values
