"""Column roles and their aliases."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping

# Alias patterns, matched against `normalise_name` of a column. A column named after the role takes precedence.
# Gorilla's Task Builder 2 prefixes the experimenter's columns with "Spreadsheet: ".
_STIMULUS_PATTERN = "(spreadsheet)?(stimulus|stim|sound|token|audio|file|step)"
ROLES = {
    "listener": "(listener|subject|subj|participant)(id|nr|no|number|code|name)?|participantpublicid|sub|pp|ppn|pid",
    "position": "(spreadsheet)?(pos|position|midpoint|step)",
    "distance": "spreadsheetdistance",
    "response": "resp|answer",
    "different": "ndifferent|ndiff|numdifferent|isdifferent",
    "same": "nsame",
    "correct": "corr|iscorrect|acc|accuracy",
    "n": "count|counts|freq|frequency|size|nresponses|nobs",
    "total": "ntotal|totaln|ntrials|numtrials|trials|totaltrials|outof|nreps",
    "stimulus": "(spreadsheet)?(stim|stimulus|stimuli|pair|stimuluspair|sound|soundfile|audio)",
    "stimulus1": f"{_STIMULUS_PATTERN}[1a]|first{_STIMULUS_PATTERN}|s1|standard",
    "stimulus2": f"{_STIMULUS_PATTERN}[2b]|second{_STIMULUS_PATTERN}|s2|deviant|comparison",
    "stimulus3": f"{_STIMULUS_PATTERN}[3c]|s3",
    "stimulus4": f"{_STIMULUS_PATTERN}[4d]|s4",
    "trial": "trial(nr|no|number|index)",
    "phase": "",
    "stop": "consonant|category",
    "vot": "votms",
    "vot1": "vota|vot1ms|firstvot",
    "vot2": "votb|vot2ms|secondvot",
    "condition": "cond",
    "word": "item",
    "talker": "speaker",
}
# PsychoPy and E-Prime name a column SCREEN.FIELD.
_ROLE_SUFFIXES = {"response": (".keys", ".resp"), "correct": (".corr", ".acc")}
# The columns that Praat's "Collect to Table" can write.
PRAAT_COLUMNS = {"subject", "stimulus", "response", "goodness", "reactionTime"}
# The --where name of the analysed position, which is derived from the stimuli, their names or --hz-to.
FITTED_POSITION = "fitted_position"
SOUND_FILE_PATTERN = r"(?i)\.(wav|mp3|ogg|flac|m4a|aac|aiff?|opus|webm)$"
STIMULUS_X_PATTERN = re.compile(f"{_STIMULUS_PATTERN}?x")


@functools.lru_cache(4096)
def normalise_name(name: str) -> str:
    """Return `name` case-folded, without spacing and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


def split_screen_and_field(name: str) -> tuple[str, str]:
    """Split an E-Prime, PsychoPy or OpenSesame column `name`: Answer.RESP[Trial] gives ('Answer', 'resp')."""
    name = re.sub(r"\[\w+\]$", "", name.strip())
    if match := re.fullmatch(r"(response_time|response|correct)_(\w*(?:response|keyboard|mouse)\w*)", name):
        return match[2], normalise_name(match[1])
    screen, _, field = name.rpartition(".")
    if field.lower() in ("keys", "resp", "corr", "acc", "rt"):
        return screen, normalise_name(field)
    return "", normalise_name(name)


@functools.lru_cache(4096)
def infer_role(name: str) -> str | None:
    """Return the role that the column `name` or its suffix implies, or None."""
    for role, pattern in ROLES.items():
        is_match = normalise_name(name) == role or (pattern and re.fullmatch(pattern, normalise_name(name)))
        if is_match or name.strip().lower().endswith(_ROLE_SUFFIXES.get(role, ())):
            return role
    return None


def infer_roles(columns: Iterable[str], user_columns: Mapping[str, str]) -> set[str]:
    """Return the roles inferred from the names in `columns`, plus those assigned in `user_columns`."""
    inferred_roles = {role for column in columns if (role := infer_role(column)) and role not in user_columns}
    return inferred_roles | {role for role, column in user_columns.items() if column}
