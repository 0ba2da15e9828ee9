"""The `Job` interface that the runner executes, and its callback types."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl

from cpbatch.io.input_changes import WatchedFile
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.storage.run_metadata import RunMetadata

# Called with the completed and total listener counts.
type ProgressCallback = Callable[[int, int], None]


def ignore_progress(completed_count: int, total_count: int) -> None:
    """Discard a progress update. This is the default `ProgressCallback`."""


# Computes one chunk's rows of each table. It is self-contained, so that it can be pickled for a remote worker.
type ChunkTask = Callable[[ThreadPool], dict[str, pl.DataFrame]]
# Stores the tables of a completed chunk.
type SaveChunk = Callable[[range, Mapping[str, pl.DataFrame]], None]


class Job(ABC):
    """An indexed sequence of listeners to analyse, or of simulations to run.

    A chunk is a subrange of `range(record.listeners)`. Results are independent of the chunk boundaries.
    """

    record: RunMetadata
    input_paths: Sequence[Path]  # Files that no output may overwrite.
    watched_files: Sequence[WatchedFile]  # Files that are read lazily, and must not change during the run.

    @property
    @abstractmethod
    def chunk_size(self) -> int:
        """The number of listeners or simulations per chunk, for a run time of about one second."""

    def split_into_chunks(self, gaps: Sequence[range], max_size: int) -> list[range]:
        """Return chunks of at most `max_size` indices that cover `gaps`."""
        return [chunk for gap in gaps for chunk in split_evenly(gap, -(-len(gap) // max_size))]

    @abstractmethod
    def create_tasks(self, chunks: Sequence[range]) -> Iterator[tuple[range, ChunkTask]]:
        """Yield each of `chunks` with its task, which is created lazily."""


def split_evenly(indices: range, chunk_count: int) -> list[range]:
    """Split `indices` into `chunk_count` contiguous ranges whose lengths differ by at most 1."""
    return [
        indices[len(indices) * n // chunk_count : len(indices) * (n + 1) // chunk_count] for n in range(chunk_count)
    ]
