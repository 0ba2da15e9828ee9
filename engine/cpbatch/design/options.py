"""Defaults and validators shared by the designs. It has no slow imports, so that --help starts quickly."""

import unicodedata
from collections.abc import Iterable
from typing import Literal

from cpbatch.errors import InputError, Option
from cpbatch.io.options import ScaleName

DesignScale = Literal[ScaleName, "linear"]
DEFAULT_STEPS, DEFAULT_REPETITIONS = 13, 10  # For identification designs.
SAME_DIFFERENT = ("same", "different")
PAIR_QUESTION, LABEL_QUESTION = "Were the two sounds the same or different?", "Which did you hear?"
_MAX_TEXT_LENGTH = 200


def validate_text_line(name: str, text: str) -> str:
    """Return `text` stripped and NFC-normalised, or raise `InputError` unless it is one printable line."""
    text = unicodedata.normalize("NFC", str(text)).strip()
    # Category Cc is control characters; Cs is surrogates, which represent undecodable command-line bytes.
    is_printable = all(unicodedata.category(character) not in ("Cc", "Cs") for character in text)
    if not (is_printable and 0 < len(text) <= _MAX_TEXT_LENGTH):
        raise InputError(t"{Option(name)} has {text[:60]!r}; give one line of 1 to {_MAX_TEXT_LENGTH} characters.")
    return text


def parse_button_texts(buttons: str | Iterable[str]) -> tuple[str, ...]:
    """Return two distinct button texts from `buttons`, a sequence or a comma-separated string."""
    texts = tuple(
        validate_text_line("buttons", text) for text in (buttons.split(",") if isinstance(buttons, str) else buttons)
    )
    if len(texts) != 2 or texts[0] == texts[1]:
        raise InputError(
            t"{Option('buttons', texts, ','.join(texts))}: give two different texts, the one for same first."
        )
    return texts
