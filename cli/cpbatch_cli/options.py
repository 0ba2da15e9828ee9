"""Options that several commands share, and helpers that parse and group options."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from cpbatch.errors import InputError
from cpbatch_cli.console import handle_cli_errors

CommandFunction = Callable[..., None]


class GroupedCommand(TyperCommand):
    """A command whose help groups options into sections. Typer needs Rich for that, which is slow to import."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if help_record := parameter.get_help_record(ctx):
                default_heading = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or default_heading].append(help_record)
        for heading, help_records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(help_records)


def collect_options(
    parameter_name: str, factory: Callable[..., Any], annotations: Mapping[str, Any]
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds the options in `annotations` to a command.

    Their values, except None, are passed to `factory`, and the command receives the result as `parameter_name`. If
    `factory` is a dataclass, its field defaults are the option defaults.
    """

    def decorate_command(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def call_command(**arguments: Any) -> None:
            values = {option: arguments.pop(option) for option in annotations}
            with handle_cli_errors():
                arguments[parameter_name] = factory(
                    **{option: value for option, value in values.items() if value is not None}
                )
            command(**arguments)

        dataclass_fields = fields(factory) if is_dataclass(factory) else ()
        defaults = {field.name: None if field.default == () else field.default for field in dataclass_fields}
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != parameter_name
        ]
        parameters += [
            inspect.Parameter(option, keyword_only, default=defaults.get(option), annotation=annotation)
            for option, annotation in annotations.items()
        ]
        call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call_command

    return decorate_command


Inputs = Annotated[list[Path], Argument(metavar="INPUT...", help="Data files, folders or globs.", show_default=False)]
OutputDirectory = Annotated[
    Path | None,
    Option("--output", "-o", metavar="DIR", help="The result folder. Default: <first input's stem>-results."),
]
OutputFile = Annotated[Path, Option("--output", "-o", metavar="FILE", help="A .parquet or .csv file.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
Jobs = Annotated[int | None, Option(help="How many cores to use. Default: all that are allowed.")]
Seed = Annotated[int, Option(help="The seed of all random numbers.")]
NoReport = Annotated[bool, Option("--no-report", help="Don't write report.html.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Print every table, and not only the finding.")]
Axis = Annotated[
    str | None, Option(metavar="NAME", help='The continuum and its unit, for figures and sentences: "VOT (ms)".')
]
Shard = Annotated[
    str | None,
    Option(
        metavar="I/N|auto",
        help="Analyse only share I of N, from 0; auto asks a Slurm array. Then merge.",
        rich_help_panel="On a cluster",
    ),
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Work on the Dask cluster at this address.", rich_help_panel="On a cluster"),
]
ResultDirectoryArgument = Annotated[Path, Argument(metavar="DIR", help="A result folder.", show_default=False)]


def parse_number_list(name: str, text: str, number_type: Callable[[str], Any]) -> tuple[Any, ...]:
    """Parse the comma-separated `text` with `number_type`; raise `InputError` for option `name` on failure."""
    try:
        return tuple(map(number_type, text.split(",")))
    except ValueError:
        expected = "whole numbers" if number_type is int else "numbers"
        raise InputError(f"--{name} {text}: give {expected} with commas between them.") from None
