"""Parallel execution of kernel tasks on threads, which start quickly and suffice because kernels release the GIL."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from joblib.parallel import ThreadingBackend

from cpbatch.numeric.arrays import Integers

_PARTITIONS_PER_JOB = 8  # Tasks vary in cost, so several partitions per thread balance the load.


class _BlockingThreadBackend(ThreadingBackend):  # type: ignore[misc]
    """A backend that blocks on results, because joblib's 10 ms polling interval exceeds the duration of many steps."""

    supports_retrieve_callback = False

    def retrieve_result(self, out: Any, timeout: float | None = None) -> Any:
        return self.retrieve_result_callback(out.get())


@dataclass(frozen=True)
class ThreadPool:
    """The threads available to an analysis step."""

    jobs: int = 1

    @property
    def partition_count(self) -> int:
        """The number of task partitions for load balancing: `_PARTITIONS_PER_JOB` per thread, or 1 for one thread."""
        return self.jobs * _PARTITIONS_PER_JOB if self.jobs > 1 else 1

    def map_tasks(self, function: Callable[[Integers], None], tasks: Integers) -> None:
        """Call `function` on contiguous partitions of `tasks`.

        `function` must write each task's result to a separate memory location.
        """
        partition_count = min(len(tasks), self.partition_count)
        if partition_count == 1:
            function(tasks)
        elif partition_count:
            executor = Parallel(
                min(self.jobs, partition_count), backend=_BlockingThreadBackend(), batch_size=1, pre_dispatch="all"
            )
            executor(delayed(function)(partition) for partition in np.array_split(tasks, partition_count))
