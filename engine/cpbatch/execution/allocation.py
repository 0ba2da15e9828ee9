"""The cores and the shard of listeners allocated to this process, by its options or by Slurm.

The command imports this module before it limits Polars' thread pool, so it must not import Polars.
"""

import os
import re
from typing import NamedTuple

from joblib import cpu_count

from cpbatch.errors import InputError, Option
from cpbatch.settings import validate_integer

MAX_SHARDS = 100_000


def resolve_jobs(jobs: int | None) -> int:
    """Return the validated `jobs`, or if it is None the core count that CPU affinity, cgroups and Slurm allow."""
    if jobs is not None:
        return validate_integer("jobs", jobs, 1, 4096)
    slurm_cpus = os.environ.get("SLURM_CPUS_PER_TASK", "")
    available_cpus = int(cpu_count())
    return min(available_cpus, max(int(slurm_cpus), 1)) if slurm_cpus.isdecimal() else available_cpus


class Shard(NamedTuple):
    """One of `shard_count` nearly equal subsets of the listeners."""

    shard_index: int
    shard_count: int

    def get_listener_range(self, listener_count: int) -> range:
        """Return this shard's listener indices. They are contiguous, so the shard reads one range of a sorted file."""
        return range(
            -(-listener_count * self.shard_index // self.shard_count),
            -(-listener_count * (self.shard_index + 1) // self.shard_count),
        )


def parse_shard(text: str, known_shard_count: int | None) -> Shard:
    """Parse a --shard value, "I/N" or "auto".

    `known_shard_count` is the shard count stored by the run in progress, or None for a new run.
    """
    if text == "auto":
        return _read_slurm_shard(known_shard_count)
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
        raise InputError(
            t"{Option('shard')} is {text!r}; give auto, or I/N with I from 0 to N-1 and N up to {MAX_SHARDS:,}."
        )
    return Shard(int(match[1]), int(match[2]))


def _read_slurm_shard(known_shard_count: int | None) -> Shard:
    """Return the shard that the SLURM_ARRAY_TASK_* environment variables specify."""
    try:
        task_id, min_task_id, max_task_id, task_count = (
            int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX", "COUNT")
        )
    except KeyError, ValueError:
        raise InputError(
            t"{Option('shard', 'auto')} works inside a Slurm array (sbatch --array=0-9). "
            t"Elsewhere give {Option('shard', 'I/N')}."
        ) from None
    # An array that resubmits only the missing shards does not give the total shard count.
    if known_shard_count is not None and max_task_id < known_shard_count:
        return Shard(task_id, known_shard_count)
    if min_task_id != 0 or task_count != max_task_id + 1:
        hint = (
            f"This run has {known_shard_count} shards, 0 to {known_shard_count - 1}"
            if known_shard_count
            else "The first array of a run must be whole"
        )
        raise InputError(
            t"{Option('shard', 'auto')}: the array is {task_count} of the tasks {min_task_id} to {max_task_id}. "
            t"{hint}: --array=0-{(known_shard_count or task_count) - 1}."
        )
    return parse_shard(f"{task_id}/{task_count}", None)
