"""In-memory and on-disk stores for completed chunks. The on-disk store makes a run resumable."""

import io
import json
import logging
import re
import secrets
import zlib
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from cpbatch.storage.atomic import atomic_directory, atomic_write_path

_CHECKSUMS_FILE, _SHARD_COUNT_FILE = "checksums.json", "shards"
_logger = logging.getLogger("cpbatch")


class MemoryStore:
    """An in-memory chunk store, which starts empty."""

    def __init__(self) -> None:
        self._chunks: dict[int, Mapping[str, pl.DataFrame]] = {}

    def find_gaps(self, listeners: range) -> list[range]:
        return [listeners]

    def save_chunk(self, chunk: range, tables: Mapping[str, pl.DataFrame]) -> None:
        self._chunks[chunk.start] = tables

    def scan_tables(self) -> dict[str, pl.LazyFrame]:
        chunks = [self._chunks[start] for start in sorted(self._chunks)]
        return {name: pl.concat(chunk[name] for chunk in chunks).lazy() for name in chunks[0]}


class PartStore:
    """An on-disk chunk store. Each part is a directory with one Parquet file per table, and their checksums.

    It needs no locks: a part is created by an atomic rename and is immutable, and a part computed twice has identical
    contents. A corrupt part is ignored and not deleted, because another process may be reading it.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        self._validity_cache: dict[Path, bool] = {}

    def save_chunk(self, chunk: range, tables: Mapping[str, pl.DataFrame]) -> None:
        part_name = f"{chunk.start:09}-{chunk.stop:09}-{secrets.token_hex(4)}"
        with atomic_directory(self._directory / part_name) as part_directory:
            checksums = {}
            for name, table in tables.items():
                table.write_parquet(buffer := io.BytesIO(), compression="lz4")
                (part_directory / f"{name}.parquet").write_bytes(buffer.getbuffer())
                checksums[f"{name}.parquet"] = zlib.crc32(buffer.getbuffer())
            (part_directory / _CHECKSUMS_FILE).write_text(json.dumps(checksums))

    def find_gaps(self, listeners: range) -> list[range]:
        """Return the subranges of `listeners` that no intact part covers."""
        gaps, next_index = [], listeners.start
        for chunk, _ in self._select_parts(listeners):
            gaps.append(range(next_index, chunk.start))
            next_index = chunk.stop
        return [gap for gap in (*gaps, range(next_index, listeners.stop)) if gap]

    def scan_tables(self, listener_count: int) -> dict[str, pl.LazyFrame]:
        """Return each table as a scan over all parts; raise `OSError` unless they cover `listener_count` listeners."""
        all_listeners = range(listener_count)
        if self.find_gaps(all_listeners):
            raise OSError(f"Parts in {self._directory} are missing, or were split differently by runs at the same time")
        parts = [part for _, part in self._select_parts(all_listeners)]
        return {
            file.stem: pl.scan_parquet([part / file.name for part in parts], glob=False)
            for file in sorted(parts[0].glob("*.parquet"))
        }

    def write_shard_count(self, shard_count: int) -> None:
        try:
            with atomic_write_path(self._directory / _SHARD_COUNT_FILE) as temporary_path:
                temporary_path.write_text(str(shard_count))
        except PermissionError:
            # Windows cannot replace a file that another shard has open.
            if self.read_shard_count() != shard_count:
                raise

    def read_shard_count(self) -> int | None:
        """Return the run's most recently written shard count, or None if there is none."""
        try:
            return int((self._directory / _SHARD_COUNT_FILE).read_text())
        except FileNotFoundError, NotADirectoryError, ValueError:
            return None

    def _select_parts(self, listeners: range) -> list[tuple[range, Path]]:
        """Return the chunk and path of each intact part that intersects `listeners`, sorted and non-overlapping."""
        name_matches = ((re.fullmatch(r"(\d+)-(\d+)-\w+", part.name), part) for part in self._directory.glob("[0-9]*"))
        sorted_parts = sorted((int(name[1]), -int(name[2]), part) for name, part in name_matches if name)
        selected_parts, next_index = [], 0
        for start, negated_stop, part in sorted_parts:
            chunk = range(start, -negated_stop)
            is_overlapping = chunk.start < listeners.stop and listeners.start < chunk.stop
            if start >= next_index and (not is_overlapping or self._is_intact(part)):
                next_index = chunk.stop
                if is_overlapping:
                    selected_parts.append((chunk, part))
        return selected_parts

    def _is_intact(self, part: Path) -> bool:
        if part not in self._validity_cache:
            try:
                checksums = json.loads((part / _CHECKSUMS_FILE).read_bytes())
                self._validity_cache[part] = all(
                    zlib.crc32((part / name).read_bytes()) == checksums[name] for name in checksums
                )
            except FileNotFoundError, ValueError:
                self._validity_cache[part] = False
            if not self._validity_cache[part]:
                _logger.warning("The part %s is truncated or damaged, so it is not used.", part)
        return self._validity_cache[part]
