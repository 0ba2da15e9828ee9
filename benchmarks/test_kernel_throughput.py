"""Kernel timings, compared with the processor's minimum time for the same number of multiplications."""

import numba
import numpy as np
import pytest

from cpbatch import Settings
from cpbatch.experiments.discrimination.fitting.arrays import build_arrays
from cpbatch.experiments.discrimination.fitting.likelihood import (
    SEARCH_PENALTY,
    compute_derivatives,
    evaluate_objective,
    load_series,
)
from cpbatch.experiments.discrimination.fitting.scan import allocate_search_memory
from cpbatch.experiments.discrimination.inference import shape
from cpbatch.experiments.identification.fitting import posterior
from cpbatch.numeric.memory import allocate_scratch, get_vector_pointer, offset_pointer, view_wide_rows
from cpbatch.numeric.simd import LANES, WIDE_FACTOR, broadcast, get_lane, sum_positions
from process_timing import time_call

POSITION_COUNT, CALL_COUNT = 130, 5000


def measure_min_seconds(kernel, *arguments):
    """Return the minimum duration in seconds of nine calls to `kernel`, of which the first compiles it."""
    return min(time_call(lambda: kernel(*arguments)) for _ in range(9))


def count_multiplications(peak_count):
    """Return the multiplication count, with FMAs, of the likelihood and its derivatives at one two-trial position."""
    return (9 * peak_count + 4) + (13 + 18 * peak_count + 14 * peak_count * (peak_count - 1) // 2)


@numba.njit
def run_multiply_adds(memory, iteration_count):
    """Run 12 independent multiply-adds per iteration on the widest vector type."""
    row = view_wide_rows(get_vector_pointer(memory))
    a, b, c, d, e, f = row[0], row[1], row[2], row[3], row[4], row[5]
    g, h, i, j, k, m = row[6], row[7], row[8], row[9], row[10], row[11]
    x = row[12]
    for _ in range(iteration_count):
        a, b, c, d, e, f = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x, f * x + x
        g, h, i, j, k, m = g * x + x, h * x + x, i * x + x, j * x + x, k * x + x, m * x + x
    return get_lane(sum_positions(a + b + c + d + e + f + g + h + i + j + k + m), 0)


@numba.njit(error_model="numpy")
def run_newton_loop(arrays, memory, rows, parameter_count):
    data = load_series(arrays, 0, get_vector_pointer(memory)), SEARCH_PENALTY
    point, total = get_vector_pointer(rows), broadcast(0.0)
    for _ in range(CALL_COUNT):
        total += evaluate_objective(data, point, parameter_count)
        compute_derivatives(data, point, parameter_count, offset_pointer(point, parameter_count))
    return get_lane(total, 0) / CALL_COUNT


@pytest.fixture
def record_throughput(record_result):
    """A function that records a measured time beside the minimum time for `operation_count` eight-lane operations."""
    rows = allocate_scratch(13 * WIDE_FACTOR)
    rows[:] = 0.5
    seconds_per_operation = measure_min_seconds(run_multiply_adds, rows, 10**7) / 12e7 / WIDE_FACTOR

    def add_row(name, operation_count, seconds):
        min_seconds = operation_count * seconds_per_operation
        row = {
            "": name,
            "operations": f"{operation_count:,}",
            "limit, ns": f"{min_seconds * 1e9:.1f}",
            "measured, ns": f"{seconds * 1e9:.1f}",
            "ratio": f"{seconds / min_seconds:.1f}",
        }
        record_result("Eight lanes", row)

    return add_row


@pytest.mark.parametrize("peak_count", [1, 2, 3, 5])
def test_peak_likelihood_throughput(record_throughput, peak_count):
    rng, parameter_count, rows = np.random.default_rng(0), 1 + 3 * peak_count, allocate_scratch(300)
    different_counts = rng.binomial(2, 0.4, POSITION_COUNT)
    arrays = build_arrays(
        np.array([POSITION_COUNT]),
        np.arange(POSITION_COUNT),
        different_counts,
        2 - different_counts,
        np.array([0]),
        Settings(),
    )
    point = rng.uniform(
        [0.1] + [0, 0, -3.8] * peak_count, [0.5] + [1 / peak_count, 1, -1.5] * peak_count, (LANES, parameter_count)
    )
    rows[: parameter_count * LANES], memory = point.T.ravel(), allocate_search_memory(arrays)
    seconds = measure_min_seconds(run_newton_loop, arrays, memory, rows, parameter_count) / CALL_COUNT / POSITION_COUNT
    record_throughput(f"peaks: {peak_count}, one position", count_multiplications(peak_count), seconds)
    assert -400 < run_newton_loop(arrays, memory, rows, parameter_count) < -130


@numba.njit(error_model="numpy")
def run_log_posterior_loop(curves, rows):
    curve, point, total = posterior.get_curve_view(curves, 0), get_vector_pointer(rows), broadcast(0.0)
    for _ in range(CALL_COUNT):
        total += posterior.evaluate_log_posterior(curve, point, posterior.PARAMETER_COUNT)
        point[0] += 1e-6  # Prevents the compiler from hoisting the call out of the loop.
    return get_lane(total, 0) / CALL_COUNT


def test_labelling_posterior_throughput(record_throughput):
    x, rows = np.linspace(-0.5, 0.5, POSITION_COUNT, dtype=np.float32), allocate_scratch(posterior.PARAMETER_COUNT)
    upper_counts = np.random.default_rng(0).binomial(2, x + 0.5).astype(np.float32)
    curves = posterior.ScaledCurves(
        np.array([0, POSITION_COUNT]), x, upper_counts, 2 - upper_counts, np.array([0.01]), False
    )
    rows[: posterior.PARAMETER_COUNT * LANES] = np.repeat([0.0, 0.9, 0.05, 0.05, 0.1], LANES)
    seconds = measure_min_seconds(run_log_posterior_loop, curves, rows) / CALL_COUNT / POSITION_COUNT
    # Multiplications and divisions: 9 for the sigmoid, 2 for the two rates and 3 for the two trials.
    record_throughput("labelling, one position", 14, seconds)
    assert -400 < run_log_posterior_loop(curves, rows) < -100


@numba.njit(error_model="numpy")
def run_isotonic_loop(memory, bin_count):
    rows, total = get_vector_pointer(memory), broadcast(0.0)
    isotonic_fits = shape.IsotonicFits(
        bin_count,
        0.0,
        rows,
        offset_pointer(rows, bin_count),
        offset_pointer(rows, 2 * bin_count),
        offset_pointer(rows, 200),
    )
    for _ in range(CALL_COUNT):
        total += shape._fit_step_functions(isotonic_fits, 1)
    return get_lane(total, 0) / CALL_COUNT


def test_isotonic_fit_throughput(record_throughput):
    bin_count, memory = shape.MIN_BINS, allocate_scratch(1000)
    memory[: bin_count * LANES] = np.random.default_rng(0).binomial(20, 0.4, bin_count * LANES)
    memory[bin_count * LANES : 2 * bin_count * LANES] = 20
    seconds = measure_min_seconds(run_isotonic_loop, memory, bin_count) / CALL_COUNT
    step_count, join_count = bin_count * (bin_count + 1) // 2, (bin_count**3 - bin_count) // 6
    # Per step: two logarithms of 7 operations, plus 5.
    # Per join: two comparisons, plus 2 operations in each of 4 phases.
    record_throughput("the shape test, one set of replicates", 19 * step_count + 10 * join_count, seconds)
    assert 0 <= run_isotonic_loop(memory, bin_count) < 10
