"""Process-level support for all commands: logging, exit codes, thread limits, signals and progress."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import typer
lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeRemainingColumn

from cpbatch.errors import InputError, format_message, quote_argument
lazy from cpbatch.api.run import summarise
lazy from cpbatch.execution.allocation import resolve_jobs
lazy from cpbatch.storage.ownership import ReportState, get_report_state
lazy from cpbatch.storage.result_directory import ResultDirectory

_LOG_INTERVAL_SECONDS = 10


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is resolved on each call, because the progress bar redirects it.
        print(record.getMessage(), file=sys.stderr, flush=True)


class _SignalInterrupt(BaseException):
    pass


def _handle_signal(signal_number: int, frame: object) -> None:
    raise _SignalInterrupt(signal.Signals(signal_number).name)


def _install_signal_handlers() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _handle_signal)


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Configure logging, and convert `InputError`, `OSError` and signals into a message and an exit code.

    The exit code is 2 for `InputError`, and 1 otherwise.
    """
    logger = logging.getLogger("cpbatch")
    logger.handlers, logger.level, logger.propagate = [_StderrHandler()], logging.INFO, False
    logging.getLogger("distributed.client").disabled = True  # It logs tracebacks for errors that cpbatch reports.
    # Numba and Matplotlib allocate many long-lived objects, and scanning them takes 10% of a short run.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (InputError, OSError) as error:
        typer.echo(f"Error: {format_message(error, for_command=True)}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except _SignalInterrupt as interrupt:
        typer.echo(f"Stopped by {interrupt}. Finished work is kept: run the same command again to go on.", err=True)
        os._exit(1)  # All writes are atomic, so exiting without cleanup is safe.


def print_shard_finished(directory: Path) -> None:
    typer.echo(f"This shard is finished. When all are, run: cpbatch merge {quote_argument(str(directory))}", err=True)


def run_interruptibly[T](function: Callable[[], T], jobs: int | None) -> T:
    """Call `function` on a worker thread, with thread pools limited to `jobs`, and return its result.

    The main thread remains available to handle signals, which Python cannot do during a kernel call.
    """
    _install_signal_handlers()
    limit_threads(jobs)
    import polars  # noqa: F401 (replaces the SIGINT handler, which is reinstalled below)

    _install_signal_handlers()
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run_function, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)
    return future.result()


def limit_threads(jobs: int | None) -> None:
    """Limit Polars to `jobs` threads and BLAS to one.

    Call this before importing either library: each reads its environment variables only once.
    """
    for library in ("OPENBLAS", "MKL", "OMP"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    core_count = resolve_jobs(jobs)
    for library in ("POLARS_MAX_THREADS", "RAYON_NUM_THREADS"):
        environment_value = os.environ.get(library, "")
        os.environ[library] = str(
            min(core_count, int(environment_value) or core_count) if environment_value.isdecimal() else core_count
        )


def print_results(directory: Path, verbose: bool) -> None:
    typer.echo(summarise(directory, verbose))
    metadata = ResultDirectory(directory).read_finished_run()
    if metadata and metadata.power:
        typer.echo(f"\nThe table and the plot are in {directory}", err=True)
        return
    verbose_hint = "" if verbose else " (--verbose prints more of them)"
    typer.echo(f"\nThe results are in {directory}{verbose_hint}", err=True)
    report_path = ResultDirectory(directory).report_path
    if get_report_state(report_path) not in (ReportState.ABSENT, ReportState.FOREIGN):
        typer.echo(f"Open {report_path} in a browser to see them.", err=True)


class _ProgressLogger:
    """A progress callback for non-terminal output: one line at the first incomplete update, then at intervals."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._initial_state: tuple[float, int] | None = None
        self._next_log_time = 0.0

    def __call__(self, completed_count: int, total_count: int) -> None:
        now = time.monotonic()
        if self._initial_state is None:
            self._initial_state = now, completed_count
            if completed_count:
                typer.echo(f"{completed_count:,} of {total_count:,} {self._unit} were analysed earlier.", err=True)
        elif now >= self._next_log_time and completed_count < total_count:
            start_time, initial_count = self._initial_state
            remaining_time = timedelta(
                seconds=round((now - start_time) * (total_count - completed_count) / (completed_count - initial_count))
            )
            counts = f"{completed_count:,} of {total_count:,} {self._unit}"
            typer.echo(f"{counts} ({100 * completed_count // total_count}%), about {remaining_time} left.", err=True)
            self._next_log_time = now + _LOG_INTERVAL_SECONDS


@contextmanager
def show_progress(unit: str = "listeners") -> Iterator[Callable[[int, int], None]]:
    """Yield a progress callback: a bar if stderr is a terminal, and otherwise log lines."""
    if not sys.stderr.isatty():
        yield _ProgressLogger(unit)
        return
    columns = SpinnerColumn(), BarColumn(), MofNCompleteColumn(), unit, TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda completed_count, total_count: bar.update(task, completed=completed_count, total=total_count)
