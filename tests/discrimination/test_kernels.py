"""Tests of the SIMD kernels against their reference implementations, on seeded random cases."""

import platform
import re

import numba
import numpy as np
import pytest
from scipy import stats

import discrimination_reference
import synthetic_cohorts
from cpbatch import Settings
from cpbatch.experiments.discrimination.fitting import likelihood, scan
from cpbatch.experiments.discrimination.fitting.arrays import PositionBins, build_arrays
from cpbatch.experiments.discrimination.inference import significance
from cpbatch.numeric import simd
from cpbatch.numeric.bounds import Bounds
from cpbatch.numeric.hill_climb import StepSchedule, hill_climb
from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.memory import allocate_scratch, get_vector_pointer, offset_pointer
from cpbatch.numeric.newton import StartQueue
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.numeric.rng import draw_uniform
from cpbatch.numeric.simd import LANES
from cpbatch.stats.smoothing import compute_gaussian_sums


def build_lane_rows(values):
    """Return `values` as float32 rows of `LANES` columns in scratch memory."""
    values = np.asarray(values).reshape(-1, LANES)
    memory = allocate_scratch(len(values))[: values.size].reshape(values.shape)
    memory[:] = values
    return memory


def generate_random_case(seed):
    """Return a random series, its kernel arrays and one random point per lane.

    Across seeds, the trial counts lie both below and above `MAX_PRODUCT_TRIALS`.
    """
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(-50, 900, rng.integers(4, 200)))
    trials = rng.integers(1, rng.choice([3, 8, 300]), len(x))
    different = rng.binomial(trials, 0.4)
    peak_count = 1 + seed % 4
    point = rng.uniform(
        [0.05] + [0, 0, -3.8] * peak_count,
        [0.8] + [0.95 / peak_count, 1, -0.7] * peak_count,
        (LANES, 1 + 3 * peak_count),
    )
    data = x, different, trials - different
    return data, build_arrays(np.array([len(x)]), *data, np.array([seed]), Settings()), build_lane_rows(point.T)


@numba.njit
def apply_exp2_and_log(values, exps, logs):
    for i in range(len(values)):
        get_vector_pointer(exps)[i] = simd.exp2(get_vector_pointer(values)[i])
        get_vector_pointer(logs)[i] = simd.log(get_vector_pointer(exps)[i])


def test_exp2_and_log_meet_error_bounds():
    x = build_lane_rows(np.concatenate([np.linspace(-125, 125, 400_000), np.linspace(-1, 1, 400_000)]))
    exps, logs = build_lane_rows(x), build_lane_rows(x)
    apply_exp2_and_log(x, exps, logs)
    np.testing.assert_allclose(exps, 2 ** x.astype(float), rtol=3e-7)
    np.testing.assert_allclose(logs, np.log(exps.astype(float)), rtol=3e-7)


def test_uniform_matches_splitmix64():
    @numba.njit
    def sample_uniform(address, out):
        get_vector_pointer(out)[0] = draw_uniform(address)

    out = build_lane_rows(np.zeros(LANES))
    for address in (0, 1, 2**61 + 12345, -(2**61)):
        sample_uniform(address, out)
        assert out[0].tolist() == discrimination_reference.sample_uniform(address).tolist()
    published_first_output = 0xE220A8397B1DCDAF
    assert discrimination_reference.sample_uniform(0)[1] == (published_first_output >> 40) / 2**24


@numba.njit
def evaluate_derivatives(arrays, memory, point, value, derivatives):
    workspace = likelihood.load_series(arrays, 0, get_vector_pointer(memory))
    get_vector_pointer(value)[0] = likelihood.evaluate_objective(
        (workspace, 0.0), get_vector_pointer(point), len(point)
    )
    likelihood.compute_derivatives(
        (workspace, 0.0), get_vector_pointer(point), len(point), get_vector_pointer(derivatives)
    )
    return workspace.offset


@pytest.mark.parametrize("seed", range(24))
def test_objective_and_derivatives_match_finite_differences(seed):
    data, arrays, point = generate_random_case(seed)
    parameter_count = len(point)
    value, derivatives = (
        build_lane_rows(np.zeros(LANES)),
        build_lane_rows(np.zeros((parameter_count * (parameter_count + 5) // 2, LANES))),
    )
    offset = evaluate_derivatives(arrays, scan.allocate_search_memory(arrays), point, value, derivatives)
    lane_index, steps = seed % LANES, 1e-5 * np.eye(parameter_count)

    def evaluate_reference(delta):
        return discrimination_reference.evaluate_objective(point[:, lane_index] + delta, *data)

    gradient = np.array([evaluate_reference(a) - evaluate_reference(-a) for a in steps]) / 2e-5
    curvature = (
        -np.array(
            [
                [
                    evaluate_reference(a + b)
                    - evaluate_reference(a - b)
                    - evaluate_reference(b - a)
                    + evaluate_reference(-a - b)
                    for a in steps
                ]
                for b in steps
            ]
        )
        / 4e-10
    )
    assert float(value[0, lane_index]) + offset == pytest.approx(
        evaluate_reference(np.zeros(parameter_count)), rel=2e-6
    )
    scale = np.sqrt(np.abs(np.diag(curvature))) + 10
    assert np.abs((derivatives[:parameter_count, lane_index] - gradient) / scale).max() < 1e-3
    triangle_indices = np.tril_indices(parameter_count)
    assert (
        np.abs(
            (derivatives[2 * parameter_count :, lane_index] - curvature[triangle_indices])
            / np.outer(scale, scale)[triangle_indices]
        ).max()
        < 2e-3
    )


@jit_helper
def evaluate_paraboloid(centre, point, parameter_count):
    return -(point[0] - centre) * (point[0] - centre) - (point[1] + centre) * (point[1] + centre)


def test_hill_climb_matches_reference_implementation():
    @numba.njit
    def run_hill_climb(point, bounds, schedule):
        hill_climb(
            evaluate_paraboloid,
            0.3,
            get_vector_pointer(point),
            2,
            Bounds(get_vector_pointer(bounds), offset_pointer(get_vector_pointer(bounds), 2)),
            schedule,
            77,
        )

    lower, upper, schedule = np.array([-1.0, 0.0]), np.array([1.0, 2.0]), StepSchedule(60, 1.0, 0.2)
    start = np.random.default_rng(0).uniform(lower, upper, (LANES, 2))
    point = build_lane_rows(start.T)
    run_hill_climb(point, build_lane_rows(np.repeat([*lower, *upper], LANES)), schedule)
    for lane_index in range(LANES):
        expected_point = discrimination_reference.run_hill_climb(
            lambda v: -np.sum((v - [0.3, -0.3]) ** 2), start[lane_index], lower, upper, schedule, 77, lane_index
        )
        np.testing.assert_allclose(point[:, lane_index], expected_point, atol=1e-3)
    assert np.abs(point.T - start).max(axis=1).min() > 0.1


@numba.njit
def simulate_responses(arrays, memory, p, out):
    workspace = likelihood.load_series(arrays, 0, get_vector_pointer(memory))
    for block_index in range(len(out) // workspace.position_count):
        if p:
            significance.sample_responses(
                workspace, np.full(workspace.position_count, p), block_index * 1000, workspace.different
            )
        else:
            significance.permute_responses(workspace, block_index * 1000, workspace.different)
        for i in range(workspace.position_count):
            get_vector_pointer(out)[block_index * workspace.position_count + i] = workspace.different[i]


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_replicates_follow_binomial_or_hypergeometric_distribution(p):
    trials, different = np.array([3, 9, 1, 6]), np.array([3, 4, 0, 0])
    arrays = build_arrays(np.array([4]), np.arange(4.0), different, trials - different, np.array([0]), Settings())
    out = build_lane_rows(np.zeros((4 * 2000, LANES)))
    simulate_responses(arrays, scan.allocate_search_memory(arrays), p, out)
    responses = out.reshape(-1, 4, LANES).transpose(1, 0, 2).reshape(4, -1).astype(int)
    assert p or (responses.sum(axis=0) == 7).all()
    for counts, n in zip(responses, trials, strict=True):
        expected = (stats.binom(n, p) if p else stats.hypergeom(19, 7, n)).pmf(np.arange(n + 1))
        np.testing.assert_allclose(np.bincount(counts, minlength=n + 1) / len(counts), expected, atol=0.012)


@pytest.mark.parametrize("sd", [1e-9, 0.02, 0.7, 30, 1e9])
def test_gaussian_sums_match_direct_summation(sd):
    rng = np.random.default_rng(0)
    series = [np.sort(rng.normal(0, 20, position_count) ** 3 / 400) for position_count in (1, 2, 700, 40)]
    values = [10 ** rng.uniform(0, 5, len(x)) for x in series]
    offsets = np.cumsum([0, *map(len, series)])
    (sums,) = compute_gaussian_sums(offsets, np.concatenate(series), np.full(4, float(sd)), np.concatenate(values))
    expected_sums = [
        np.exp(-0.5 * ((x[:, None] - x) / sd) ** 2) @ series_values
        for x, series_values in zip(series, values, strict=True)
    ]
    np.testing.assert_allclose(sums, np.concatenate(expected_sums), rtol=1e-9)


@numba.njit
def refine_queue(arrays, memory, points, values, parameter_count):
    workspace, queue = (
        likelihood.load_series(arrays, 0, get_vector_pointer(memory)),
        StartQueue(get_vector_pointer(points), get_vector_pointer(values), len(values)),
    )
    likelihood.refine_points(workspace, queue, parameter_count, likelihood.SEARCH_PENALTY, 20, 1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_newton_optima_are_independent_of_queue_position(seed):
    _, arrays, point = generate_random_case(seed)
    starts = np.stack([point, np.roll(point, 3, axis=1), np.roll(point, 5, axis=1)])
    points, values, value = (
        build_lane_rows(starts),
        build_lane_rows(np.zeros((3, LANES))),
        build_lane_rows(np.zeros(LANES)),
    )
    refine_queue(arrays, scan.allocate_search_memory(arrays), points, values, len(point))
    refine_queue(arrays, scan.allocate_search_memory(arrays), point, value, len(point))
    assert (point != starts[0]).any(axis=0).all()
    for queue_index, shift in enumerate((0, 3, 5)):
        assert values[queue_index].tolist() == np.roll(value[0], shift).tolist()
        assert points.reshape(starts.shape)[queue_index].tolist() == np.roll(point, shift, axis=1).tolist()


def test_binning_preserves_counts_and_endpoints():
    rng, sizes = np.random.default_rng(0), np.array([1, 2000, 130, 400, 1000])
    x = np.concatenate([np.sort(rng.uniform(-5, 90, position_count)) for position_count in sizes])
    x[-1000:] = np.sort(rng.normal(10 * rng.integers(7, size=1000), 0.1))  # Clustered positions.
    unbinned_arrays = build_arrays(sizes, x, *rng.integers(1, 4, (2, len(x))), np.arange(5), Settings())
    binned_arrays = PositionBins(unbinned_arrays).arrays
    assert binned_arrays.sizes[[0, 2]].tolist() == [1, 130]
    assert all(150 < position_count <= 302 for position_count in binned_arrays.sizes[[1, 3, 4]])
    assert all(
        (np.diff(series_positions) > 0).all()
        for series_positions in np.split(binned_arrays.position, binned_arrays.offsets[1:-1])
    )
    assert (binned_arrays.first_position.tolist(), binned_arrays.last_position.tolist()) == (
        unbinned_arrays.first_position.tolist(),
        unbinned_arrays.last_position.tolist(),
    )
    for field_name in ("different", "same"):
        assert (
            binned_arrays.sum_by_series(getattr(binned_arrays, field_name)).tolist()
            == unbinned_arrays.sum_by_series(getattr(unbinned_arrays, field_name)).tolist()
        )
    moments = (
        arrays.sum_by_series(arrays.position * (arrays.different + arrays.same))
        for arrays in (binned_arrays, unbinned_arrays)
    )
    np.testing.assert_allclose(*moments)


def test_thread_pool_propagates_worker_exception():
    with pytest.raises(ZeroDivisionError):
        ThreadPool(2).map_tasks(lambda tasks: 1 // int(tasks[0] - 5), np.arange(10))


def test_residual_scan_proposes_missing_peak():
    @numba.njit
    def propose_peak(arrays, memory, parent, child):
        workspace = likelihood.load_series(arrays, 0, get_vector_pointer(memory))
        grid = scan.build_grid(workspace)
        scan.scan_residuals(workspace, grid, get_vector_pointer(parent), 4)
        scan.add_best_peak(workspace, grid, get_vector_pointer(parent), 4, get_vector_pointer(child))

    different = np.round(100 * synthetic_cohorts.TWO_PEAKS)
    arrays = build_arrays(
        np.array([130]), synthetic_cohorts.POSITIONS, different, 100 - different, np.array([0]), Settings()
    )
    child = build_lane_rows(np.zeros((7, LANES)))
    propose_peak(
        arrays,
        scan.allocate_search_memory(arrays),
        build_lane_rows(np.repeat([0.13, 0.71, 52 / 129, np.log(9 / 129)], LANES)),
        child,
    )
    assert 1 + 129 * child[5, 0] == pytest.approx(113, abs=4)
    assert 129 * np.exp(child[6, 0]) == pytest.approx(8, rel=0.4)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="reads x86 assembly")
@pytest.mark.parametrize("function", [likelihood.evaluate_objective, likelihood.compute_derivatives])
def test_likelihood_loops_compile_to_simd_instructions(function):
    _, arrays, _ = generate_random_case(0)
    loader = numba.njit(lambda arrays, memory: likelihood.load_series(arrays, 0, get_vector_pointer(memory)))
    loader.compile((numba.typeof(arrays), numba.float32[::1]))
    workspace_type = loader.nopython_signatures[0].return_type
    pointer_type = workspace_type.types[workspace_type.fields.index("peak_sum")]
    signature = (numba.types.Tuple([workspace_type, numba.float64]), pointer_type, numba.int64, pointer_type)
    dispatcher = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    dispatcher.compile(signature[: function.__code__.co_argcount])
    assembly = dispatcher.inspect_asm(dispatcher.signatures[0])
    packed_count, scalar_count = (
        len(re.findall(rf"\bv?(?:add|sub|mul|div|fn?m(?:add|sub)\d+){suffix}\b", assembly))
        for suffix in ("ps", "s[sd]")
    )
    assert packed_count > 50
    assert packed_count > 10 * scalar_count
    assert not re.search(r"\b_?(exp|log)f?\b", assembly)
