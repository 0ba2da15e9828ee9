"""NumPy array type aliases, and indexing of variable-length runs in flat arrays."""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]
type Booleans = NDArray[np.bool_]


def concatenate_ranges(starts: Integers | int, lengths: Integers) -> Integers:
    """Return the indices `starts[i]` to `starts[i] + lengths[i] - 1` for each i, concatenated."""
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths))
