"""Constructors of the option references that input errors and notes propose."""

import re
from collections.abc import Sequence

from cpbatch.errors import Option, format_cli_flag, quote_argument


def sanitise_column_name(column: str) -> str:
    """Return `column` without shell metacharacters and --where operators. Column lookup ignores punctuation."""
    return re.sub(r'["“”„`$%!\\<>=~]', " ", column).strip() or column


def create_column_option(role: str, column: str = "") -> Option:
    """Return the option that assigns `role` to `column`. An empty `column` means that no column has the role."""
    return Option("column", f"{role}={sanitise_column_name(column)}")


def create_where_option(column: str, condition: str) -> Option:
    """Return the option that keeps the rows whose `column` satisfies `condition`, such as "!=NA"."""
    return Option("where", sanitise_column_name(column) + condition)


def create_labels_option(labels: Sequence[str]) -> Option:
    """Return the option for `labels`: a list in Python, and one comma-separated argument on the command line."""
    return Option("labels", list(labels), ",".join(labels))


def create_repeated_option(name: str, values: Sequence[str]) -> Option:
    """Return the option `name` with several `values`: a list in Python, and a repeated flag on the command line."""
    return Option(name, list(values), f" {format_cli_flag(name)} ".join(map(quote_argument, values)))


def create_verbatim_option(name: str, value: str) -> Option:
    """Return the option `name` with `value` unquoted on the command line, as the user passed it."""
    return Option(name, value, value)
