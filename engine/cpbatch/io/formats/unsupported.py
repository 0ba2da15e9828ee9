"""Detection of unsupported file formats, with a conversion hint for each."""

import re
from pathlib import Path
from typing import NamedTuple

from cpbatch.errors import InputError


class _UnsupportedFormat(NamedTuple):
    name: str
    hint: str
    suffixes: str = ""
    signature: bytes = b""  # A regular expression that matches the file's first bytes.


_CSV_HINT = "Open it in the program that made it, and save the trials as CSV."
_XLSX_HINT = "Open it in a spreadsheet program, and save it as .xlsx or CSV, without a password."
_FORMATS = (
    _UnsupportedFormat(
        "an R data file",
        "Load it in R, and save the trials with write.csv(trials, 'trials.csv').",
        ".rdata .rda .rds",
        rb"RD[AXB][23]\n|X\n\0\0\0",
    ),
    _UnsupportedFormat(
        "an SPSS data file", "In SPSS, choose File > Save As, with the type CSV.", ".sav .zsav .por", rb"\$FL[23]"
    ),
    _UnsupportedFormat(
        "a MATLAB data file",
        "Load it in MATLAB, and save the trials with writetable(trials, 'trials.csv').",
        ".mat",
        rb"MATLAB [0-9.]+ MAT-file|# Created by Octave",
    ),
    _UnsupportedFormat(
        "a Stata data file", "In Stata, save it as CSV with 'export delimited'.", ".dta", rb"<stata_dta>"
    ),
    _UnsupportedFormat("a SAS data file", _CSV_HINT, ".sas7bdat .xpt"),
    _UnsupportedFormat("a JASP or jamovi file", _CSV_HINT, ".jasp .omv"),
    _UnsupportedFormat(
        "an E-Prime data file",
        "Name the .txt log that E-Prime saved beside it, or export tab-delimited text from E-DataAid.",
        ".edat .edat2 .edat3 .emrg .emrg2 .emrg3",
    ),
    _UnsupportedFormat("a PsychoPy data file", "Name the .csv file that PsychoPy saved beside it.", ".psydat"),
    _UnsupportedFormat(
        "a Python data file", "Load it in Python, and save the trials as CSV.", ".pkl .pickle .npy .npz", rb"\x93NUMPY"
    ),
    _UnsupportedFormat("an Arrow file", "Load it, and save it as Parquet.", ".feather .arrow", rb"ARROW1\0"),
    _UnsupportedFormat("an HDF5 file", _CSV_HINT, ".h5 .hdf5", rb"\x89HDF"),
    _UnsupportedFormat("an SQLite database", _CSV_HINT, ".sqlite", rb"SQLite format 3\0"),
    _UnsupportedFormat(
        "a binary Praat file", "Open it in Praat, and choose Save > Save as text file.", "", rb"ooBinaryFile"
    ),
    _UnsupportedFormat(
        "an Excel workbook in a binary format, or with a password", _XLSX_HINT, ".xls .xlsb", rb"\xd0\xcf\x11\xe0"
    ),
    _UnsupportedFormat("an OpenDocument or Numbers spreadsheet", _XLSX_HINT, ".ods .numbers"),
    _UnsupportedFormat(
        "a compressed archive",
        "Unpack it, and name what it holds.",
        ".zip .jrzip .gz .tgz .bz2 .xz .zst .7z .rar",
        rb"\x1f\x8b|BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a",
    ),
    _UnsupportedFormat(
        "a web page", "Download the data file itself, or save its table as CSV.", "", rb"(?i)\s*<(!doctype )?html"
    ),
    _UnsupportedFormat("a document", "Save its table as plain text or CSV.", "", rb"%PDF-|\{\\rtf"),
    _UnsupportedFormat("a Git LFS pointer", "Fetch the data with 'git lfs pull'.", "", rb"version https://git-lfs"),
)
_FORMATS_BY_SUFFIX = {suffix: file_format for file_format in _FORMATS for suffix in file_format.suffixes.split()}


def validate_signature(data: bytes, path: Path) -> None:
    """Raise `InputError` if `data` starts with the signature of an unsupported format.

    A known suffix of `path` determines the format named, since R files are compressed and E-Prime files have Excel's
    signature.
    """
    for file_format in _FORMATS:
        if file_format.signature and re.match(file_format.signature, data[:64]):
            raise _create_format_error(
                path, _FORMATS_BY_SUFFIX.get(path.suffix.lower(), file_format) if file_format.suffixes else file_format
            )


def validate_suffix(path: Path, fallback_suffix: str = "") -> None:
    """Raise `InputError` if the suffix of `path`, or `fallback_suffix`, denotes an unsupported format.

    Call this only after parsing has failed, since suffixes are unreliable: many .xls files are text.
    """
    if file_format := _FORMATS_BY_SUFFIX.get(path.suffix.lower()) or _FORMATS_BY_SUFFIX.get(fallback_suffix):
        raise _create_format_error(path, file_format)


def get_skip_reason(path: Path) -> str:
    file_format = _FORMATS_BY_SUFFIX.get(path.suffix.lower())
    return f"{file_format.name}, which cpbatch does not read" if file_format else "not a data file"


def _create_format_error(path: Path, file_format: _UnsupportedFormat) -> InputError:
    return InputError(f"{path} is {file_format.name}, which cpbatch does not read. {file_format.hint}")
