"""The exception for invalid input, and the option references in its messages."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert

# Parameters whose flag is not their name with hyphens.
_IRREGULAR_FLAGS = {"peaks": "--peak", "measures": "--measure", "output": "-o"}
_SAFE_ARGUMENT_PATTERN = re.compile(r"-?[0-9]+|\w[\w./=+:-]*")
# At least one shell interprets these even inside double quotes, the only quoting that all three support.
_METACHARACTER_PATTERN = re.compile(r'["“”„`]|\$(?!$)|%(?=.*%)|!(?![= ])|\\(?=[\\$]|$)')

type Message = str | Template


def quote_argument(argument: str) -> str:
    """Return `argument` quoted for sh, PowerShell and cmd.exe, or for the first two if no cmd.exe quoting exists."""
    if _SAFE_ARGUMENT_PATTERN.fullmatch(argument):
        return argument
    return shlex.quote(argument) if _METACHARACTER_PATTERN.search(argument) else f'"{argument}"'


def format_cli_flag(name: str) -> str:
    """Return the command-line flag of the parameter `name`."""
    return _IRREGULAR_FLAGS.get(name, "--" + name.replace("_", "-"))


@dataclass(frozen=True)
class Option:
    """A reference in an error message to the parameter `name`, with `value` unless that is None."""

    name: str
    value: object = None
    argument: str | None = None  # The value as typed on the command line, where quoting `str(value)` does not give it.
    flag: str | None = None  # The flag, where `format_cli_flag` does not give it.

    def format_for_python(self) -> str:
        """Return, for example, `max_peaks` or `overwrite=True`, in backticks."""
        return f"`{self.name}`" if self.value is None else f"`{self.name}={self.value!r}`"

    def format_for_command(self) -> str:
        """Return, for example, --max-peaks, --overwrite, --no-report or --different d."""
        flag = self.flag or format_cli_flag(f"no_{self.name}" if self.value is False else self.name)
        if self.value is None or isinstance(self.value, bool):
            return flag
        return f"{flag} {self.argument or quote_argument(str(self.value))}"


def join_messages(separator: str, messages: Iterable[Message | Option]) -> Template:
    """Return `messages` joined by `separator`, with their option references unformatted."""
    parts = [part for message in messages for part in (separator, Interpolation(message))]
    return Template(*parts[1:])


def format_message(message: object, for_command: bool) -> str:
    """Return `message` as text. Each `Option`, also in nested templates, is a flag if `for_command`."""
    if isinstance(message, Option):
        return message.format_for_command() if for_command else message.format_for_python()
    if isinstance(message, InputError):
        return message.command_message if for_command else str(message)
    if isinstance(message, Interpolation):
        if message.conversion or message.format_spec:
            return format(convert(message.value, message.conversion), message.format_spec)
        return format_message(message.value, for_command)
    if isinstance(message, Template):
        return "".join(format_message(part, for_command) for part in message)
    return format(message)


class InputError(ValueError):
    """Invalid input or options. The message gives the location, the cause and the correction.

    Parameters
    ----------
    message : str or string.templatelib.Template
        The message. ``str(error)`` shows each option reference in a template as a Python parameter.

    Attributes
    ----------
    command_message : str
        The message as the command prints it, with command-line options in place of parameters.
    """

    def __init__(self, message: Message) -> None:
        super().__init__(format_message(message, for_command=False))
        self.command_message = format_message(message, for_command=True)
