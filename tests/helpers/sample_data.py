"""The sample experiment in data/samples, and assertions that an input is read correctly or rejected."""

import ast
import re
from contextlib import contextmanager

import polars as pl
import pytest

import cpbatch
from conftest import PROJECT_ROOT
from cpbatch import InputError, Reading, Settings

SAMPLES_DIRECTORY = PROJECT_ROOT / "data" / "samples"
EXPECTED_COUNTS = pl.read_csv(SAMPLES_DIRECTORY / "expected.csv", schema_overrides={"listener": pl.String})
TRIALS = pl.read_csv(SAMPLES_DIRECTORY / "trials.csv", schema_overrides={"listener": pl.String})
LOWER_STIMULUS, UPPER_STIMULUS = ((pl.col("position") + half).cast(int) for half in (-1, 1))
IS_DIFFERENT = pl.col("response") == "different"
PAIRS = TRIALS.select("listener", "response", stim1=LOWER_STIMULUS, stim2=UPPER_STIMULUS)
FAST_SETTINGS = Settings(replicates=19, max_peaks=1)


def select_counts(table):
    return table.select(EXPECTED_COUNTS.columns)


def assert_reads_counts(inputs, expected=EXPECTED_COUNTS, **options):
    check_result = cpbatch.check(inputs, Reading(**options))
    assert select_counts(check_result.table).equals(expected)
    return check_result


@contextmanager
def expect_input_error(message):
    """Assert that the block raises an InputError whose `command_message` matches `message`, and validate its `str`.

    The `str` form must use Python syntax: it holds no command-line flag, and each argument that it proposes is a
    literal.
    """
    with pytest.raises(InputError) as error_info:
        yield error_info
    error = error_info.value
    assert re.search(message, error.command_message), error.command_message
    assert not re.search(r"(?<![\w-])(--[a-z]|-o\b)|(Option|Template)\(", str(error)), str(error)
    parse_hint_arguments(str(error))


def assert_input_error(inputs, message, **options):
    with expect_input_error(message) as error_info:
        cpbatch.check(inputs, Reading(**options))
    return error_info.value


def build_named_trials(*templates, shift=0):
    """Return `TRIALS` with stimulus names from `templates`, where {a} and {b} are the steps and {n} a token number."""
    columns = ["stimulus"] if len(templates) == 1 else ["stimulus1", "stimulus2"]
    rows = [
        (
            listener_id,
            *(template.format(a=int(x) - 1 + shift, b=int(x) + 1 + shift, n=row_index % 3) for template in templates),
            response,
        )
        for row_index, (listener_id, x, response) in enumerate(TRIALS.rows())
    ]
    return pl.DataFrame(rows, ["listener", *columns, "response"], orient="row")


def parse_hint_options(message):
    """Return the (name, value) options in `message`, and assert valid quoting for sh, cmd.exe and PowerShell."""
    options = []
    for name, argument in re.findall(r'--([a-z-]+) ("[^"]*"|\S+)', message):
        if argument.startswith('"'):
            assert not re.search(r'`|\$[^"]|%.*%|![^=]|\\[\\"$]', argument), f"a shell would act on {argument}"
        else:
            argument = argument.rstrip(".,;")
            assert re.fullmatch(r"[\w./=+:-]+", argument), f"{argument} needs double quotes"
        options.append((name.replace("-", "_"), argument.strip('"')))
    return options


def parse_hint_arguments(message):
    """Return the (name, value) of each `name=value` in `message`, with the value evaluated as a Python literal."""
    return [(name, ast.literal_eval(value)) for name, value in re.findall(r"`(\w+)=([^`]+)`", message)]


def get_error_hints(inputs, message, **options):
    """Assert that `inputs` raise an InputError matching `message`, and return the keyword arguments that it proposes.

    Also assert that the command proposes the same values, so that a test of one form covers both.
    """
    error = assert_input_error(inputs, message, **options)
    arguments, command_options = parse_hint_arguments(str(error)), parse_hint_options(error.command_message)
    for name, value in arguments:
        for item in value if isinstance(value, list) else [value]:
            assert (name, f"{item:g}" if isinstance(item, float) else item) in command_options
    return [{name: value} for name, value in arguments]
