"""Start-up time, compared with minimal Python programs that use the same libraries."""

import statistics
import sys

from process_timing import CPBATCH_EXECUTABLE, EXAMPLE_PATH, measure_command, measure_process
from simulated_designs import DESIGNS

TYPER_BASELINE_SCRIPT = """
import typer

app = typer.Typer(add_completion=False, rich_markup_mode=None)
app.command()(lambda: None)
app()
"""
KERNEL_BASELINE_SCRIPT = """
import numba, polars, joblib, typer

@numba.njit(cache=True)
def kernel(x):
    return x + 1

kernel(1)
"""


def record_comparison(record_result, name, cpbatch_seconds, baseline_name, baseline_seconds):
    row = {
        "": name,
        "seconds": f"{cpbatch_seconds:.3f}",
        "beside": baseline_name,
        "its seconds": f"{baseline_seconds:.3f}",
    }
    record_result("Starting", row | {"ratio": f"{cpbatch_seconds / baseline_seconds:.2f}"})


def time_interleaved(build_command, build_baseline):
    """Return the median seconds of two commands run alternately, excluding the first round.

    `build_command` and `build_baseline` map the round index to a command line.
    """
    timings = [
        [measure_process(*builder(round_index)).seconds for builder in (build_command, build_baseline)]
        for round_index in range(12)
    ]
    return map(statistics.median, zip(*timings[1:], strict=True))


def test_help_startup_time_against_typer(record_result):
    cpbatch_seconds, baseline_seconds = time_interleaved(
        lambda _: (CPBATCH_EXECUTABLE, "--help"), lambda _: (sys.executable, "-c", TYPER_BASELINE_SCRIPT, "--help")
    )
    record_comparison(record_result, "cpbatch --help", cpbatch_seconds, "a bare Typer program", baseline_seconds)
    assert "benchmark" in measure_command("--help").stdout


def test_single_listener_run_time_against_imports(record_result, tmp_path):
    path, script = DESIGNS["1 listener"].save_trials(tmp_path), tmp_path / "bare.py"
    script.write_text(KERNEL_BASELINE_SCRIPT)
    cpbatch_seconds, baseline_seconds = time_interleaved(
        lambda round_index: (CPBATCH_EXECUTABLE, "run", path, "--fit-only", "-o", tmp_path / str(round_index)),
        lambda _: (sys.executable, script),
    )
    record_comparison(
        record_result, "one listener, --fit-only", cpbatch_seconds, "imports and one cached kernel", baseline_seconds
    )
    assert (tmp_path / "11" / "fits.parquet").exists()


def test_cold_cache_run_time_against_scipy(record_result, tmp_path, example_benchmark):
    scipy_seconds = example_benchmark.times.filter(contender="SciPy")["seconds"].item()
    for name, flags in (("the first run ever", []), ("the first run ever, --fit-only", ["--fit-only"])):
        cache_directory, output_directory = (tmp_path / f"{prefix} {len(flags)}" for prefix in ("cache", "results"))
        # Also resets Matplotlib's font cache.
        environment = dict.fromkeys(("CPBATCH_CACHE", "MPLCONFIGDIR"), str(cache_directory))
        measurement = measure_command("run", EXAMPLE_PATH, "-o", output_directory, *flags, **environment)
        record_comparison(record_result, name, measurement.seconds, "SciPy's fits", scipy_seconds)
        assert "Compiling" in measurement.stderr
