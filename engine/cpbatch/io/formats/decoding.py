"""Character encoding detection and newline normalisation for text files."""

from pathlib import Path

from charset_normalizer import from_bytes

from cpbatch.errors import InputError, Option
from cpbatch.io.formats import unsupported

_MIN_NULL_RUN_LENGTH = 16  # No valid text has this many consecutive null characters.


def decode_text(data: bytes, path: Path, encoding: str | None) -> str:
    """Decode `data` and normalise its line endings to LF.

    If `encoding` is None, it is detected. Raises `InputError`, naming `path`, for binary or corrupt data.
    """
    text = _try_decode(data, encoding)
    if text is not None and "\0" not in text:
        return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    unsupported.validate_suffix(path)
    prefix, null_character, suffix = (text or "").partition("\0")
    if null_character and (
        not suffix.strip("\0") or ("\n" in prefix and suffix.startswith("\0" * _MIN_NULL_RUN_LENGTH))
    ):
        line_number = prefix.count("\n") + 1
        raise InputError(
            f"{path}, line {line_number}: there are zero bytes in place of text, as a crash or an unfinished copy "
            "leaves them, so trials may be lost. Copy the file again, or delete them in a text editor to use what is "
            "left."
        )
    raise InputError(
        t"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Name its code page with "
        t"{Option('encoding')}, or save it as text, .xlsx or .parquet."
    )


def _try_decode(data: bytes, encoding: str | None) -> str | None:
    """Return `data` decoded with `encoding` or a detected encoding, or None if decoding fails."""
    if encoding:
        try:
            return data.decode(encoding)
        except UnicodeError, LookupError:
            return None
    # Without `cp_isolation`, charset_normalizer corrupts Western names. It can also rank a code page above valid UTF-8.
    matches = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100)
    return str(min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset)) if matches else None
