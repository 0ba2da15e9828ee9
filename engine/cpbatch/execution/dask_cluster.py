"""Execution of chunks on a Dask cluster. Tables are sent over the network, so no shared filesystem is needed.

joblib's Dask backend is not used: it reads the thread count only once, and runs tasks locally if that count is 1.
"""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4

import polars as pl
lazy import distributed

from cpbatch.errors import InputError, Option
from cpbatch.execution.job import ChunkTask, Job, SaveChunk
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.version import __version__

_CONNECT_TIMEOUT_SECONDS = 10
_MIN_PENDING_TASKS = 64  # Keeps tasks queued for workers that join later.
_logger = logging.getLogger("cpbatch")


def run_on_cluster(job: Job, gaps: Sequence[range], save_chunk: SaveChunk, scheduler: str) -> Generator[range]:
    """Run the chunks that cover `gaps` on the cluster at `scheduler`, and yield each once it is saved."""
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except ImportError:
        raise InputError(
            t"{Option('scheduler')} needs Dask. Install cpbatch with its extra: pip install '.[dask]'."
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(
            t"{Option('scheduler', scheduler, argument=scheduler)}: no Dask scheduler answers there ({error}). "
            t"Check the address."
        ) from None
    with client:
        thread_count = _wait_for_workers(client)
        max_chunk_size = min(job.chunk_size, max(sum(map(len, gaps)) // thread_count, 1))
        # Each task embeds its input table, because scattered data would be lost if its worker died.
        tasks = (
            partial(_run_task, chunk, task, __version__)
            for chunk, task in job.create_tasks(job.split_into_chunks(gaps, max_chunk_size))
        )
        try:
            for chunk, tables in _iterate_results(tasks, client):
                save_chunk(chunk, tables)
                yield chunk
        except (distributed.KilledWorker, CancelledError, distributed.comm.CommClosedError) as error:
            cause = (
                "a chunk killed several workers, which may lack memory"
                if isinstance(error, distributed.KilledWorker)
                else "the scheduler went away"
            )
            raise ConnectionError(f"The Dask cluster at {scheduler} failed: {cause}") from None


def _iterate_results[T](tasks: Iterator[Callable[[], T]], client: Any) -> Iterator[T]:
    """Submit `tasks` and yield their results in completion order.

    The number of pending tasks scales with the cluster's current thread count.
    """
    completed_futures: SimpleQueue[Any] = SimpleQueue()
    pending_futures: set[Any] = set()
    while client.status == "running":
        try:
            max_pending = max(2 * _count_threads(client), _MIN_PENDING_TASKS)
        except OSError:
            break
        for task in islice(tasks, max(max_pending - len(pending_futures), 0)):
            future = client.submit(task, key=f"cpbatch-{uuid4().hex}")
            future.add_done_callback(completed_futures.put)
            pending_futures.add(future)
        if not pending_futures:
            return
        with suppress(Empty):
            future = completed_futures.get(timeout=0.5)
            pending_futures.remove(future)
            yield future.result()
    raise CancelledError


def _count_threads(client: Any) -> int:
    return int(sum(client.nthreads().values()))


def _wait_for_workers(client: Any) -> int:
    """Block until the cluster has a worker, and return its total thread count."""
    if not client.nthreads():
        _logger.info("Waiting for a Dask worker to join.")
        client.wait_for_workers(1)
    return max(_count_threads(client), 1)


def _run_task(chunk: range, task: ChunkTask, client_version: str) -> tuple[range, dict[str, pl.DataFrame]]:
    """Run `task` on a worker, after checking that its cpbatch version equals `client_version`."""
    if client_version != __version__:
        raise InputError(
            f"A Dask worker has cpbatch {__version__}, and this is {client_version}. Install the same on all."
        )
    return chunk, task(ThreadPool())
