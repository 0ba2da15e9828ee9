"""Wall-clock time and peak memory of subprocesses and function calls."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

EXAMPLE_PATH = Path(__file__).parents[1] / "data" / "cohort.parquet"
CPBATCH_EXECUTABLE = Path(sys.executable).with_name("cpbatch")
# A small intermediate process is needed because a child inherits its parent's peak RSS.
_MONITOR_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class ProcessMeasurement(NamedTuple):
    seconds: float
    peak_megabytes: float
    stdout: str
    stderr: str


def measure_process(*command, **environment):
    """Run `command` with the extra `environment` variables, and return its time, peak memory and output."""
    process = subprocess.run(
        [sys.executable, "-c", _MONITOR_SCRIPT, *map(str, command)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert process.returncode == 0, process.stderr
    output, _, last_line = process.stdout.rstrip().rpartition("\n")
    seconds, max_rss = map(float, last_line.split())
    return ProcessMeasurement(seconds, max_rss / (2**20 if sys.platform == "darwin" else 2**10), output, process.stderr)


def time_call(function):
    """Return the wall-clock seconds of one call to `function`."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_command(*arguments, **environment):
    """Return the `measure_process` result of the cpbatch command with `arguments`."""
    return measure_process(CPBATCH_EXECUTABLE, *arguments, **environment)
