"""Every use of Numba's private interfaces. Check this module against each new Numba release."""

from pathlib import Path
from typing import Any

import numba
from numba.core import cgutils
from numba.core.runtime import rtsys
from numba.core.typeconv import Conversion

# Kernels use no allocation, array expressions or C callbacks. Disabling support for them reduces compile time.
MINIMAL_COMPILE_OPTIONS: dict[str, Any] = {"no_cfunc_wrapper": True, "_nrt": False, "no_rewrites": True}
# The result of `Type.can_convert_from` that allows an implicit, possibly lossy conversion.
UNSAFE_CONVERSION = Conversion.unsafe


def enable_disk_cache(dispatcher: Any, directory: Path) -> None:
    """Make `dispatcher` load its compiled code from `directory`, and save it there."""
    # Numba reads `CACHE_DIR` only in `enable_caching`. Restore it for other users of Numba in this process.
    previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)
    try:
        dispatcher.enable_caching()
    finally:
        numba.config.CACHE_DIR = previous_directory
    # Numba's default loader first imports all its compiler extensions, which takes a fifth of a short run. Cached code
    # needs only the runtime.
    rtsys.initialize(dispatcher.targetctx)
    dispatcher._cache.load_overload = dispatcher._cache._load_overload


def emit_stack_allocation(builder: Any, element_type: Any, count: int) -> Any:
    """Emit one stack allocation of `count` elements in the function's entry block, even from within a loop."""
    return cgutils.alloca_once(builder, element_type, count)


def emit_data_pointer(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """Emit the pointer to the first element of the NumPy `array`."""
    return context.make_array(array_type)(context, builder, array).data


def emit_function_call(builder: Any, function_type: Any, name: str, *arguments: Any) -> Any:
    """Emit a call to the LLVM function `name`, declaring it if necessary."""
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)
