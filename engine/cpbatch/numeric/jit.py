"""JIT decorators for kernels, and the on-disk cache of compiled code.

No kernel uses `fastmath`, which would break infinities; `simd` enables only fused multiply-add contraction.
"""

import ast
import contextlib
import functools
import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite import binding
from numba.extending import register_jitable

from cpbatch.numeric.numba_internals import MINIMAL_COMPILE_OPTIONS, enable_disk_cache

_logger = logging.getLogger("cpbatch")
_lock = threading.Lock()
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_JIT_OPTIONS = MINIMAL_COMPILE_OPTIONS | {"error_model": "numpy"}


def jit_helper[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile a `function` that is called only from kernels.

    Unlike `njit`, this generates no Python wrapper and no specialisation per constant argument.
    """
    return cast(Callable[P, R], register_jitable(**_JIT_OPTIONS)(function))


def jit_inline[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` inline into each caller.

    Inlining is required if `function` takes compiled functions as arguments; otherwise Numba cannot cache its callers.
    It also reduces compile time if `function` calls large functions, which Numba re-optimises wherever they are linked.
    """
    return cast(Callable[P, R], numba.njit(error_model="numpy", inline="always")(function))


def jit_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile a `function` that is called from Python: on first use, cached on disk, and releasing the GIL.

    Always call it with the same argument types, because Numba's signature index is not process-safe.
    """

    @functools.cache
    def get_dispatcher() -> Any:
        dispatcher = numba.njit(nogil=True, **_JIT_OPTIONS)(function)
        directory = get_cache_directory()
        if directory is not None:
            directory /= hash_module_sources(Path(function.__code__.co_filename))
        if directory is None or not any(directory.glob(f"*/*.{function.__name__}-*.nbi")):
            _log_compilation_notice()
        if directory is not None:
            enable_disk_cache(dispatcher, directory)
        return dispatcher

    @functools.wraps(function)
    def call_kernel(*args: P.args, **kwargs: P.kwargs) -> R:
        with _lock:
            dispatcher = get_dispatcher()
        try:
            return cast(R, dispatcher(*args, **kwargs))
        except OSError:  # The cache disk is full; compilation itself succeeded.
            return cast(R, dispatcher(*args, **kwargs))

    return call_kernel


@functools.cache
def _log_compilation_notice() -> None:
    _logger.info("Compiling for this processor. Later runs start at once.")


@functools.cache
def hash_module_sources(module: Path) -> str:
    """Return the cache key of the kernels in `module`."""
    sources = collect_module_sources(module)
    return hashlib.sha256(b"".join(sources[path] for path in sorted(sources))).hexdigest()[:16]


def collect_module_sources(module: Path) -> dict[Path, bytes]:
    """Return the source of `module` and of its transitive cpbatch imports, by path.

    Numba's own cache is not invalidated by a change to a function or constant imported from another file.
    """
    sources: dict[Path, bytes] = {}
    pending_paths = [module]
    while pending_paths:
        path = pending_paths.pop()
        if path in sources:
            continue
        sources[path], imported_paths = _read_module(path)
        pending_paths += imported_paths
    return sources


@functools.cache
def _read_module(path: Path) -> tuple[bytes, list[Path]]:
    """Return the source at `path` and the paths of the cpbatch modules that it imports."""
    source = path.read_bytes()
    imported_paths = []
    for module_name, member_names in _iter_imports(source):
        package, *components = module_name.split(".")
        if package == "cpbatch":
            parent = _PACKAGE_DIRECTORY.joinpath(*components)
            imported_paths += [parent / name for name in member_names] if parent.is_dir() else [parent]
    return source, [module for path in imported_paths if (module := path.with_suffix(".py")).is_file()]


def _iter_imports(source: bytes) -> Iterator[tuple[str, list[str]]]:
    """Yield the module name and the member names of each top-level import in `source`, eager or lazy."""
    # Parsing whole modules would slow down every start, so stop at the blank line after the last cpbatch import.
    last_import_offset = max(source.rfind(b"from cpbatch"), source.rfind(b"import cpbatch"))
    if last_import_offset < 0:
        return
    try:
        tree = ast.parse(source[:last_import_offset] + source[last_import_offset:].partition(b"\n\n")[0])
    except SyntaxError:  # The blank line is inside a statement or a string.
        tree = ast.parse(source)
    for node in tree.body:
        if isinstance(node, ast.ImportFrom):
            yield node.module or "", [alias.name for alias in node.names]
        elif isinstance(node, ast.Import):
            yield from ((alias.name, []) for alias in node.names)


@functools.cache
def get_cache_directory() -> Path | None:
    """Return the first writable cache directory for compiled code, or None.

    Its name identifies the processor, because Numba does not detect a different processor model writing to a shared
    disk.
    """
    digest = hashlib.sha256(f"{numba.__version__} {binding.get_host_cpu_features().flatten()}".encode())
    name = f"{binding.get_host_cpu_name()}-{digest.hexdigest()[:16]}"
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    candidates = (
        os.environ.get("CPBATCH_CACHE"),
        numba.config.CACHE_DIR,
        not cache_home.startswith("~") and Path(cache_home, "cpbatch"),
    )
    for parent in (*filter(None, candidates), None):
        with contextlib.suppress(OSError):
            directory = Path(parent or _create_private_temp_directory(), name).absolute()
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return directory
    return None


def _create_private_temp_directory() -> Path:
    """Create a temporary directory accessible only to this user, because cached code is executed."""
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    directory = Path(tempfile.gettempdir(), f"cpbatch-{user_id}")
    directory.mkdir(0o700, exist_ok=True)
    if directory.lstat().st_uid != user_id or directory.lstat().st_mode & 0o077:
        raise PermissionError(directory)
    return directory
