"""Stored reference results that are too slow to compute in a test.

tests/identification/data/README.md gives the commands that regenerate them.
"""

import importlib.metadata
import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np

from cpbatch.experiments.identification.benchmark import fit_with_psignifit
from identification_reference import compute_reference_intervals
from synthetic_curves import draw_curve_parameters, simulate_counts

DATA_DIRECTORY = Path(__file__).parents[1] / "identification" / "data"


def build_curve_case(name, position, upper, trial_count, min_width, sigmoid="logistic"):
    upper = np.asarray(upper)
    counts = {"position": np.asarray(position, float), "upper": upper, "lower": trial_count - upper}
    return {"name": name, "sigmoid": sigmoid, "min_width": float(min_width)} | counts


def generate_varied_cases():
    """Yield 30 simulated curves: five designs, both sigmoids, three minimum widths, and some with overdispersion."""
    rng = np.random.default_rng(2016)
    designs = [
        (np.arange(1.0, 8), 10),
        (np.arange(1.0, 12), 20),
        (np.arange(-20.0, 61, 10), 5),
        (np.array([0.0, 15, 20, 25, 30, 35, 45, 70]), 40),
        (np.linspace(0.2, 0.8, 7), 100),
    ]
    for n, (position, trial_count) in zip(range(30), itertools.cycle(designs)):
        span, step, sigmoid = np.ptp(position), np.diff(position).min(), ("logistic", "normal")[n % 2]
        truth = draw_curve_parameters(
            1,
            rng,
            location=(position[0] + 0.25 * span, position[0] + 0.75 * span),
            width=(step, span),
            lapse=(0, 0.1),
            overdispersion=(0, 0.25 if n % 4 > 1 else 0),
        )
        upper = simulate_counts(truth, position, trial_count, sigmoid, rng)[0]
        yield build_curve_case(f"varied {n + 1}", position, upper, trial_count, step / (1, 4, 8)[n % 3], sigmoid)


def generate_edge_cases():
    rng, seven_positions, dense_positions = np.random.default_rng(4), np.arange(1.0, 8), np.arange(1.0, 131)

    def simulate_case(name, position, trial_count, *truth, sigmoid="logistic"):
        upper = simulate_counts(np.array([truth], float), position, trial_count, sigmoid, rng)[0]
        return build_curve_case(name, position, upper, trial_count, 0.125, sigmoid)

    yield build_curve_case("1 trial", seven_positions, [0, 0, 1, 0, 1, 1, 1], 1, 0.125)
    yield build_curve_case("step, 1 trial", seven_positions, [0, 0, 0, 1, 1, 1, 1], 1, 0.125, "normal")
    for trial_count in (10, 100, 10_000):
        yield build_curve_case(
            f"step, {trial_count} trials", seven_positions, trial_count * (seven_positions > 3), trial_count, 0.125
        )
        yield simulate_case(f"flat, {trial_count} trials", seven_positions, trial_count, 4, 1, 0.5, 0.5, 0)
    yield simulate_case("flat at 0.2", seven_positions, 50, 4, 1, 0.2, 0.8, 0)
    yield simulate_case("10000 trials", np.arange(1.0, 12), 10_000, 6.3, 4, 0.03, 0.01, 0)
    yield simulate_case("10000 trials, normal", seven_positions, 10_000, 3.6, 3, 0, 0.05, 0, sigmoid="normal")
    yield simulate_case("10000 trials, overdispersed", seven_positions, 10_000, 4.2, 3, 0.02, 0.05, 0.15)
    yield simulate_case("10000 trials, one position on the rise", seven_positions, 10_000, 4.1, 0.5, 0.02, 0.02, 0)
    yield simulate_case("beyond the end", seven_positions, 30, 7.5, 3, 0.02, 0.02, 0)
    yield build_curve_case("reversed", seven_positions, [10, 10, 9, 5, 1, 0, 0], 10, 0.125)
    yield build_curve_case("two steps", seven_positions, [0, 0, 20, 19, 21, 40, 40], 40, 0.125)
    yield build_curve_case(
        "uneven trials", seven_positions, [0, 1, 9, 1, 70, 2, 12], np.array([1, 30, 90, 3, 80, 2, 12]), 0.125
    )
    yield build_curve_case("three positions", [1, 2, 3], [1, 4, 10], 10, 0.125)
    yield build_curve_case("least width above the span", seven_positions, [0, 1, 2, 5, 8, 9, 10], 10, 8)
    yield simulate_case("130 positions", dense_positions, 2, 60, 25, 0.03, 0.03, 0)
    yield simulate_case("130 positions, steep", dense_positions, 2, 40.3, 0.5, 0.05, 0.05, 0)
    yield simulate_case("130 positions, flat", dense_positions, 2, 60, 25, 0.5, 0.5, 0)
    # The posterior has mass beyond each end of the continuum and within it.
    upper = [5056, 5051, 4938, 5026, 4988, 4922, 5061, 4908, 4993]
    yield build_curve_case("flat, 10000 trials, three modes", np.arange(1.0, 10), upper, 10_000, 0.125)


def get_curve_arguments(curve):
    return curve["position"], curve["upper"], curve["lower"], curve["min_width"], curve["sigmoid"]


def compute_psignifit_results():
    for curve in generate_varied_cases():
        start_time = time.process_time()
        estimate, low, high = fit_with_psignifit(*get_curve_arguments(curve))
        run_metadata = {
            "cpu_seconds": round(time.process_time() - start_time, 1),
            "version": importlib.metadata.version("psignifit"),
        }
        yield curve | {"estimate": estimate, "low": low, "high": high} | run_metadata


def compute_reference_results():
    for curve in itertools.chain(generate_edge_cases(), generate_varied_cases()):
        low, high, effective_size = compute_reference_intervals(*get_curve_arguments(curve))
        yield curve | {"low": low, "high": high, "effective_points": round(effective_size)}


def load_stored_results(name):
    lines = (DATA_DIRECTORY / f"{name}.jsonl").read_text().splitlines()
    return [
        {key: np.array(value, float) if isinstance(value, list) else value for key, value in json.loads(line).items()}
        for line in lines
    ]


if __name__ == "__main__":
    with (DATA_DIRECTORY / f"{sys.argv[1]}.jsonl").open("w") as file:
        for result in {"psignifit": compute_psignifit_results, "twin": compute_reference_results}[sys.argv[1]]():
            print(json.dumps(result, default=np.ndarray.tolist), file=file, flush=True)
