"""Fixtures that collect the measurements of docs/speed.md, which `make benchmark` prints last.

Timings are reported, not asserted.
"""

from collections import defaultdict

import pytest

import cpbatch
from cpbatch.formatting import format_aligned_table
from process_timing import EXAMPLE_PATH

_TABLE_ROWS, _TEXT_SECTIONS = defaultdict(list), {}


@pytest.fixture
def record_result():
    """A function that appends a row (a dict) to the section `title`, or sets the section's text (a string)."""

    def add_content(title, content):
        if isinstance(content, str):
            _TEXT_SECTIONS[title] = content
        else:
            _TABLE_ROWS[title].append(content)

    return add_content


@pytest.fixture(scope="session")
def example_benchmark():
    """The result of `cpbatch benchmark --full --rivals` on the example cohort."""
    return cpbatch.run_benchmark(rivals=True, full=True)


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    for path in (EXAMPLE_PATH, EXAMPLE_PATH.with_stem("identification"), EXAMPLE_PATH.with_stem("adaptation")):
        cpbatch.run(path)


def pytest_terminal_summary(terminalreporter):
    tables = {
        title: format_aligned_table([list(rows[0]), *(list(row.values()) for row in rows)])
        for title, rows in _TABLE_ROWS.items()
    }
    for title, text in (_TEXT_SECTIONS | tables).items():
        terminalreporter.section(title)
        terminalreporter.line(text)
