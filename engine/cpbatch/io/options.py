"""Input options. This module has no slow imports, so that --help starts quickly."""

import codecs
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from cpbatch.errors import InputError, Option
from cpbatch.io.hints import create_labels_option, create_verbatim_option
from cpbatch.io.roles import ROLES
from cpbatch.settings import MAX_LABELS

ScaleName = Literal["erb", "bark", "mel", "semitone"]
DecimalMark = Literal["point", "comma"]

CONDITION_PATTERN = re.compile(r"(?P<column>.+?)(?P<sign>!=|!~|<=|>=|==?|<|>|~)(?P<value>.*)", re.DOTALL)
_DISCRIMINATION_RESPONSE_PATTERN = re.compile("[1-4](,[1-4])*|same|different")


@dataclass(frozen=True, kw_only=True)
class Reading:
    r"""Input parsing options, for `run` and `check`.

    All are optional: if a file is ambiguous, the `InputError` names the required option. `column`, `where`, `different`
    and `answer` accept one string or several, and are stored as tuples. `column` and `answer` also accept a mapping.

    Parameters
    ----------
    column : str or iterable of str or mapping
        ``"ROLE=NAME"`` assigns a role, such as listener, position or response, to the column NAME. ``"ROLE="`` means
        that no column has the role.
    where : str or iterable of str
        Row filters, all of which a row must satisfy: a column, an operator and a value, as in ``"rt<2000"``. The
        operators are ``=``, ``!=``, ``<``, ``>``, ``<=`` and ``>=``, and ``~`` and ``!~`` for a regular expression.
    different : str or iterable of str
        The responses that mean "different", or the name of the column that holds that response for each row.
    answer : str or iterable of str or mapping
        ``"VALUE=MEANING"`` maps a response to a label, an interval number, "same" or "different". In a go/no-go task,
        the VALUE "none" stands for no key press.
    labels : str or iterable of str
        The labels of an identification task, from low positions to high. One string is split at commas. By default,
        the order is inferred from the responses.
    pattern : str, optional
        A regular expression that finds the number of each stimulus in its name, such as ``r"step(\d+)"``.
    name_pattern : str, optional
        A regular expression for each file's path. Its named groups become columns.
    stimuli : str or os.PathLike, optional
        The path of a table with two columns: the name of each stimulus, and its value on the continuum.
    hz_to : {"erb", "bark", "mel", "semitone"}, optional
        The auditory scale to which stimulus values in Hz are converted.
    decimal : {"point", "comma"}, optional
        The decimal mark, for columns in which numbers such as 1,250 are ambiguous.
    encoding : str, optional
        The encoding of text files. UTF-8, UTF-16 and Windows-1252 are detected.
    experiment : {"discrimination", "identification", "adaptation"}, optional
        The experiment. By default, it is detected from the columns and responses.

    Attributes
    ----------
    columns : dict of str to str
        The column name for each role in `column`.
    answers : dict of str to str
        The meaning of each response in `answer`, both in lower case.
    intervals : dict of str to set of int
        The interval numbers of each response that `answer` maps to intervals.
    has_label_responses : bool
        Whether `answer` maps any response to a label.

    Raises
    ------
    InputError
        If a value is malformed, such as a `where` without an operator or an invalid regular expression.

    Examples
    --------
    >>> trials = pl.DataFrame({"Proband": "A", "position": [1, 2, 3], "response": ["p", "q", "p"], "rt": [4, 5, 90]})
    >>> reading = cpbatch.Reading(column="listener=Proband", different="q", where="rt<50")
    >>> cpbatch.check(trials, reading).table.select("listener", "position", "different", "same").rows()
    [('A', 1.0, 0, 1), ('A', 2.0, 1, 0)]
    """

    column: Iterable[str] = ()
    where: Iterable[str] = ()
    different: Iterable[str] = ()
    answer: Iterable[str] = ()
    labels: Iterable[str] = ()
    pattern: str | None = None
    name_pattern: str | None = None
    stimuli: str | os.PathLike[str] | None = None
    hz_to: ScaleName | None = None
    decimal: DecimalMark | None = None
    encoding: str | None = None
    experiment: str | None = None

    def __post_init__(self) -> None:
        for name in ("column", "where", "different", "answer"):
            option_values = getattr(self, name)
            if isinstance(option_values, Mapping):
                option_values = [f"{key}={value}" for key, value in option_values.items()]
            object.__setattr__(
                self, name, tuple(map(str, [option_values] if isinstance(option_values, str | int) else option_values))
            )
        self._normalise_labels()
        if self.stimuli is not None:
            object.__setattr__(self, "stimuli", os.fspath(self.stimuli))
        for name, choices in (("hz_to", get_args(ScaleName)), ("decimal", get_args(DecimalMark))):
            if getattr(self, name) not in (None, *choices):
                raise InputError(t"{Option(name)} is {getattr(self, name)!r}; give one of {', '.join(choices)}.")
        for argument in self.column:
            role, separator, _ = argument.partition("=")
            if role.strip().lower() not in ROLES or not separator:
                raise InputError(
                    t"{create_verbatim_option('column', argument)}: write ROLE=NAME, where ROLE is one of "
                    t"{', '.join(ROLES)}."
                )
        if len(self.columns) < len({*self.column}):
            raise InputError(t"{Option('column')} names one role twice. Give each role one column.")
        for argument in self.answer:
            if not re.fullmatch(r".+=\s*[^=\s][^=]*", argument):
                raise InputError(
                    t"{create_verbatim_option('answer', argument)}: write VALUE=LABEL, VALUE=INTERVAL, VALUE=same or "
                    t"VALUE=different."
                )
        for argument in self.where:
            if not CONDITION_PATTERN.fullmatch(argument):
                raise InputError(
                    t"{create_verbatim_option('where', argument)}: write a column, then =, !=, <, >, <=, >=, ~ or !~, "
                    t"then a value."
                )
        self._validate_patterns()
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                t"{Option('encoding', self.encoding, self.encoding)} is not known. Give a name such as cp1250."
            ) from None

    def _normalise_labels(self) -> None:
        raw_labels = self.labels.split(",") if isinstance(self.labels, str) else self.labels
        labels = tuple(unicodedata.normalize("NFC", str(label)).strip() for label in raw_labels)
        if labels and not (all(labels) and 2 <= len(set(labels)) == len(labels) <= MAX_LABELS):
            raise InputError(
                t"{create_labels_option(labels)}: give 2 to {MAX_LABELS} different labels, from low positions to high, "
                t"as in {create_labels_option(['b', 'p'])}."
            )
        object.__setattr__(self, "labels", labels)

    def _validate_patterns(self) -> None:
        for name in ("pattern", "name_pattern"):
            try:
                re.compile(getattr(self, name) or "")
            except re.error as error:
                raise InputError(t"{Option(name)} is not a regular expression: {error}.") from None
        if self.name_pattern is not None and not re.compile(self.name_pattern).groupindex:
            raise InputError(
                t"{Option('name_pattern')} has no named group. Write it as in " rt'"(?P<listener>\d+)_run".'
            )

    @property
    def columns(self) -> dict[str, str]:
        """The column name for each role in `column`. An empty name means that no column has the role."""
        pairs = (argument.partition("=") for argument in self.column)
        return {role.strip().lower(): name.strip() for role, _, name in pairs}

    @property
    def answers(self) -> dict[str, str]:
        """The meaning of each response in `answer`, both in lower case."""
        pairs = (argument.rpartition("=") for argument in self.answer)
        return {value.strip().lower(): meaning.strip().lower() for value, _, meaning in pairs}

    @property
    def has_label_responses(self) -> bool:
        """Whether any meaning in `answer` is a label, as opposed to an interval, same or different."""
        return not all(_DISCRIMINATION_RESPONSE_PATTERN.fullmatch(meaning) for meaning in self.answers.values())

    def validate_no_labels(self) -> None:
        """Check that no option gives identification labels, which comparison tasks do not accept.

        Raises
        ------
        InputError
            If `labels` is set, or `answer` maps a response to a label.
        """
        if self.labels:
            raise InputError(
                t"{Option('labels')} is for identification (labelling). Leave it out, or {Option('experiment')}."
            )
        for value, meaning in self.answers.items():
            if not _DISCRIMINATION_RESPONSE_PATTERN.fullmatch(meaning):
                raise InputError(
                    t"{create_verbatim_option('answer', f'{value}={meaning}')}: write VALUE=INTERVAL, with the odd "
                    t"sound's number, as in left=1; or VALUE=same or VALUE=different. If it is a label, add "
                    t"{Option('experiment', 'identification')}."
                )

    @property
    def intervals(self) -> dict[str, set[int]]:
        """The interval numbers that each raw response value denotes."""
        interval_meanings = {value: meaning for value, meaning in self.answers.items() if meaning[0].isdigit()}
        return {value: set(map(int, meaning.split(","))) for value, meaning in interval_meanings.items()}
