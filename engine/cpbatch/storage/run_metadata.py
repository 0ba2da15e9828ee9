"""The run metadata that is stored in `run.json`."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from cpbatch.errors import InputError, Message, Option
from cpbatch.formatting import format_count, format_truncated_list
from cpbatch.io.options import Reading
from cpbatch.settings import Population, Settings
from cpbatch.version import __version__

FORMAT_VERSION = 1
RELATION = "relation"  # The value of `experiment` for the results of `relate`.


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """The settings, input hashes and table list of a run. The field names are the keys of `run.json`.

    Attributes
    ----------
    format_version : int
        The version of the result directory's format.
    cpbatch_version : str
        The release that created the run.
    experiment : str
        The experiment's name, or "relation" for the results of `relate`.
    settings : Settings
        The analysis options, including those resolved from the input.
    reading : Reading
        The options with which the input was read.
    inputs : tuple of str
        The names of the inputs.
    input_hash : str
        The SHA-256 of the inputs' contents.
    naming_hash : str
        A hash of the assignment of each input's trials to listeners and groups.
    listeners : int
        The listener count; for a power study, the simulation count over all designs.
    rows : dict of str to int
        The input row counts: "used", and one entry per exclusion reason.
    skipped : dict of str to list of str
        The names of the skipped files, by reason.
    notes : tuple of str
        Notes on how the input was interpreted.
    tables : tuple of str
        The names of the result tables.
    checksums : dict of str to str
        The SHA-256 of each stored table. Empty for a run in memory, and before version 0.3.0.
    power : dict or None
        For a power study, its options and the specification from which its table is built and described.
    axis : str or None
        The label of the continuum. It is not part of `fingerprint`.
    """

    format_version: int = FORMAT_VERSION
    cpbatch_version: str = __version__
    experiment: str
    settings: Settings
    reading: Reading
    inputs: tuple[str, ...]
    input_hash: str
    naming_hash: str
    listeners: int
    rows: dict[str, int]
    skipped: dict[str, list[str]]
    notes: tuple[str, ...]
    tables: tuple[str, ...]
    checksums: dict[str, str] = field(default_factory=dict)
    power: dict[str, Any] | None = None
    axis: str | None = None

    @property
    def unit(self) -> str:
        """The noun for what `listeners` counts: "listener" or "simulation"."""
        return "simulation" if self.power else "listener"

    def is_older_than(self, version: str) -> bool:
        """Compare the release that created this run with `version`.

        Parameters
        ----------
        version : str
            A release number, such as "0.3.0".

        Returns
        -------
        bool
            True if `cpbatch_version` precedes `version`.
        """
        return _parse_version(self.cpbatch_version) < _parse_version(version)

    def with_axis(self, axis: str | None) -> Self:
        """Set the label of the continuum in a copy.

        Parameters
        ----------
        axis : str or None
            The label, such as "VOT (ms)". None keeps the current one.

        Returns
        -------
        RunMetadata
            The metadata with that label.
        """
        return self if axis is None else replace(self, axis=" ".join(axis.split()))

    def format_notes(self) -> list[str]:
        """Describe the skipped files and the interpretation of the input.

        Returns
        -------
        list of str
            One line per reason for skipping files, followed by `notes`.
        """
        skipped_messages = (
            f"Skipped {format_count(len(names), 'file')} ({reason}): {format_truncated_list(names, 3)}."
            for reason, names in self.skipped.items()
        )
        return [*skipped_messages, *self.notes]

    def format_exclusions(self) -> list[str]:
        """Describe the excluded rows, the skipped files and the interpretation of the input.

        Returns
        -------
        list of str
            A line on the excluded rows if there are any, followed by the lines of `format_notes`.
        """
        exclusions = ", ".join(
            f"{format_count(row_count, 'row')} ({reason})"
            for reason, row_count in self.rows.items()
            if reason != "used"
        )
        return [f"Left out: {exclusions}.", *self.format_notes()] if exclusions else self.format_notes()

    @property
    def _options(self) -> dict[str, object]:
        # The stimulus file's contents are in `input_hash`, so its path is omitted.
        options = {**asdict(self.settings), **asdict(self.reading), "stimuli": self.reading.stimuli is not None}
        del options["label_orders"], options["trial_columns"]  # Derived from the input and the other options.
        if self.power:
            options |= self.power["options"]
        return options

    @property
    def fingerprint(self) -> str:
        """A 16-digit hex hash of everything that affects the numerical results: version, input and options."""
        hashed_values = [self.cpbatch_version, self.input_hash, self.naming_hash, self._options]
        return hashlib.sha256(json.dumps(hashed_values, sort_keys=True).encode()).hexdigest()[:16]

    def list_differences(self, requested: Self) -> list[Message]:
        """Compare this run's input, version and options with those of `requested`.

        Parameters
        ----------
        requested : RunMetadata
            The later run.

        Returns
        -------
        list of str or string.templatelib.Template
            One part of an `InputError` message per difference. Empty if the runs have the same results.
        """
        differences: list[Message] = ["the input is not the same"] if self.input_hash != requested.input_hash else []
        if self.cpbatch_version != requested.cpbatch_version:
            differences.append(f"it was made by cpbatch {self.cpbatch_version}")
        old_options, new_options = self._options, requested._options
        differences += [
            t"{Option(name)} was {_format_option_value(old_options.get(name))} "
            t"and is now {_format_option_value(new_options.get(name))}"
            for name in old_options | new_options
            if old_options.get(name) != new_options.get(name)
        ]
        if not differences and self.naming_hash != requested.naming_hash:
            differences.append("the input files have other names")
        return differences

    def to_json(self) -> str:
        """Serialise the metadata.

        Returns
        -------
        str
            The contents of `run.json`.
        """
        fields = {**asdict(self), "seed": self.settings.seed, "fingerprint": self.fingerprint}
        return json.dumps(fields, indent=2) + "\n"

    @classmethod
    def read_json(cls, path: Path) -> Self:
        """Read a `run.json` file.

        Parameters
        ----------
        path : pathlib.Path
            The file.

        Returns
        -------
        RunMetadata
            Its contents. Fields that an earlier release did not store have their defaults.

        Raises
        ------
        InputError
            If the file is invalid, or has a later format version.
        """
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] <= FORMAT_VERSION:
                del fields["seed"], fields["fingerprint"]
                if population := fields["settings"].get("population"):
                    fields["settings"]["population"] = Population(**population)
                fields.update(settings=Settings(**fields["settings"]), reading=Reading(**fields["reading"]))
                fields.update({name: tuple(fields[name]) for name in ("inputs", "notes", "tables")})
                return cls(**fields)
        except ValueError, KeyError, TypeError:
            raise InputError(f"{path} is damaged, or was not written by cpbatch. Use another folder.") from None
        raise InputError(f"{path} was written by a later cpbatch ({fields['cpbatch_version']}). Upgrade to open it.")


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)]


def _format_option_value(value: object) -> str:
    if isinstance(value, tuple | list):
        value = ", ".join(map(str, value)) or None
    if isinstance(value, dict):
        return f"the one with means {', '.join(f'{mean:.5g}' for mean in value['mean'])}"
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value is None else str(value)
