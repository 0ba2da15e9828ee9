"""A guard against Polars deadlocks in forked processes.

A forked child does not inherit Polars' threads. If the parent process had started them, the child blocks indefinitely.
"""

import functools
import io
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

lazy import polars as pl

_PROBE_TIMEOUT_SECONDS = 3  # A successful probe takes a few milliseconds.


def _is_forked_worker() -> bool:
    """Return whether this is a forked multiprocessing worker, for a child that imports cpbatch after the fork."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return False
    return bool(multiprocessing.get_start_method(allow_none=True) == "fork")


_has_inherited_polars = "polars" in sys.modules and _is_forked_worker()


def _handle_fork() -> None:
    global _has_inherited_polars
    _has_inherited_polars = "polars" in sys.modules
    _is_polars_responsive.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_handle_fork)


@functools.cache
def _is_polars_responsive() -> bool:
    """Return whether a two-row query completes on each Polars engine within the timeout.

    Polars has no API that reports whether its threads were started before the fork.
    """

    def run_probe() -> None:
        with suppress(Exception):  # Only a deadlock matters here; the actual call will report any exception.
            pl.DataFrame({"a": [2, 1]}).sort("a").write_parquet(buffer := io.BytesIO())
            pl.scan_parquet(buffer.getvalue()).group_by("a").len().collect(engine="streaming")

    thread = threading.Thread(target=run_probe, daemon=True)
    thread.start()
    thread.join(_PROBE_TIMEOUT_SECONDS)
    return not thread.is_alive()


def add_fork_guard[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` so that it raises `RuntimeError` instead of deadlocking in a forked process."""

    @functools.wraps(function)
    def call_with_guard(*args: P.args, **kwargs: P.kwargs) -> T:
        if _has_inherited_polars and not _is_polars_responsive():
            raise RuntimeError(
                "This process was forked from one that had used Polars, which can't work after a fork. Start "
                "processes with multiprocessing.get_context('spawn'), or use none: cpbatch uses every core by itself."
            )
        return function(*args, **kwargs)

    return call_with_guard
