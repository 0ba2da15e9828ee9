"""The sequence of fits and tests, shared by individual series and by a group's pooled curve."""

from typing import NamedTuple

import numpy as np

from cpbatch.experiments.discrimination.fitting.arrays import UNTESTED, DiscriminationArrays
from cpbatch.experiments.discrimination.fitting.search import fit_models
from cpbatch.experiments.discrimination.inference.boundaries import (
    BoundaryFits,
    UndecidedPeaks,
    find_undecided_peaks,
    locate_boundaries,
    select_model_boundaries,
)
from cpbatch.experiments.discrimination.inference.shape import ShapeTests, count_boundaries
from cpbatch.experiments.discrimination.inference.significance import PeakTests, run_peak_tests
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings


class InferenceResult(NamedTuple):
    arrays: DiscriminationArrays
    estimates: Floats  # The paper's models, indexed by series and peak count.
    peak_tests: PeakTests
    shape_tests: ShapeTests
    boundaries: BoundaryFits
    undecided: UndecidedPeaks


def run_inference(arrays: DiscriminationArrays, settings: Settings, thread_pool: ThreadPool) -> InferenceResult:
    """Fit every model to `arrays` and, unless `settings.fit_only`, run the tests and locate the boundaries."""
    estimates = fit_models(arrays, settings, thread_pool)
    if settings.fit_only:
        missing_p_values = np.full(estimates.shape[:2], np.nan)
        peak_tests = PeakTests(missing_p_values, np.zeros(missing_p_values.shape, np.int64))
        shape_tests = ShapeTests(np.full(arrays.series_count, UNTESTED), missing_p_values, missing_p_values[..., None])
        boundaries = select_model_boundaries(shape_tests, estimates)
    else:
        peak_tests = run_peak_tests(arrays, estimates, settings, thread_pool)
        shape_tests = count_boundaries(arrays, settings, thread_pool)
        boundaries = locate_boundaries(arrays, shape_tests, estimates, thread_pool)
    undecided = find_undecided_peaks(estimates, peak_tests.p_value <= settings.alpha, boundaries)
    return InferenceResult(arrays, estimates, peak_tests, shape_tests, boundaries, undecided)
