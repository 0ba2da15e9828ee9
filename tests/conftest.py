import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import cpbatch

PROJECT_ROOT = Path(__file__).parents[1]
TEST_DATA_DIRECTORY = PROJECT_ROOT / "tests" / "data"
EXAMPLE_PATH = PROJECT_ROOT / "data" / "cohort.parquet"
CLI_COMMAND = [sys.executable, "-m", "cpbatch_cli"]


@pytest.fixture
def run_cli(tmp_path):
    """A function that runs the command in `tmp_path`, asserts the `exit_code`, and returns the process."""

    def run_process(*arguments, exit_code=0, **environment):
        process = subprocess.run(
            [*CLI_COMMAND, *map(str, arguments)],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            env=os.environ | environment,
        )
        assert process.returncode == exit_code, process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run_process


@pytest.fixture
def start_cli(tmp_path):
    """A function that starts the command in `tmp_path` and returns its `Popen`. Teardown kills the processes."""
    processes = []

    def start_process(*arguments, **options):
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([*CLI_COMMAND, *map(str, arguments)], cwd=tmp_path, **streams, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
        process.stderr.close()


@pytest.fixture
def write_file(tmp_path):
    """A function that writes a string, or a DataFrame as CSV, to `tmp_path / name` and returns the path."""

    def write_content(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else content.write_csv()).encode(encoding))
        return path

    return write_content


def wait_until(condition, timeout=120):
    """Poll `condition` until it is true; fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met before the timeout"
        time.sleep(0.02)


@pytest.fixture(scope="session")
def example_result():
    return cpbatch.run(EXAMPLE_PATH)


def assert_same_tables(actual, expected):
    for name in vars(actual).keys() - {"record", "input"}:
        tables = [getattr(actual, name), getattr(expected, name)]
        # Counts do not record missed trials, so their missing rate is null.
        if any("missing_rate" in table and table["missing_rate"].is_null().all() for table in tables):
            tables = [table.drop("missing_rate") for table in tables]
        assert tables[0].equals(tables[1]), name
