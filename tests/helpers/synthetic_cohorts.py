"""Simulated discrimination listeners with known parameters, for the tests and the validation scripts."""

import numpy as np
import polars as pl

import discrimination_reference

POSITIONS = np.arange(1.0, 131)
ONE_PEAK = discrimination_reference.compute_curve(POSITIONS, 0.16, [(0.8, 49, 11)])
TWO_PEAKS = discrimination_reference.compute_curve(POSITIONS, 0.13, [(0.75, 53, 9), (0.6, 113, 8)])


def build_linear_rates(first_rate, last_rate):
    return np.linspace(first_rate, last_rate, len(POSITIONS))


def build_plateau_rates(baseline, plateau_rate):
    return np.where(abs(POSITIONS - 60) <= 11, plateau_rate, baseline)


def build_count_table(listeners):
    """Return a count table from one (positions, different, same) tuple per listener."""
    x, different, same = (np.concatenate(column) for column in zip(*listeners, strict=True))
    names = np.repeat([f"L{n:05}" for n in range(len(listeners))], [len(listener[0]) for listener in listeners])
    return pl.DataFrame({"listener": names, "position": x, "different": different, "same": same})


def simulate_homogeneous_cohort(rates, listener_count, trial_count=2, seed=0):
    """Return the counts of `listener_count` listeners who share the true `rates`, on positions 1, 2, …"""
    different = np.random.default_rng(seed).binomial(trial_count, rates, (listener_count, len(rates)))
    return build_count_table([(np.arange(1.0, len(rates) + 1), row, trial_count - row) for row in different])


def simulate_heterogeneous_cohort(listener_count, seed=0, is_dense=False):
    """Return the counts of listeners with 0 to 3 random peaks, cycling through three designs.

    The designs are the paper's, 70 random positions, and 21 equally spaced positions. With `is_dense`, each listener
    has 400 to 2,000 random positions of one trial instead.
    """
    rng, listener_data = np.random.default_rng(seed), []
    for n in range(listener_count):
        x, trials = (
            (POSITIONS, 2),
            (np.sort(rng.uniform(250, 750, 70)), rng.integers(1, 7, 70)),
            (np.arange(-20.0, 81, 5), 16),
        )[n % 3]
        if is_dense:
            x, trials = np.sort(rng.uniform(250, 750, (400, 1000, 2000)[n % 3])), 1
        baseline, span = rng.uniform(0.05, 0.55), x[-1] - x[0]
        peaks = [
            (
                rng.uniform(baseline + 0.1, 1),
                x[0] + span * rng.uniform(0.05, 0.95),
                span * rng.uniform(0.03, 0.13),
            )
            for _ in range(rng.integers(4))
        ]
        different = rng.binomial(trials, np.minimum(discrimination_reference.compute_curve(x, baseline, peaks), 0.99))
        listener_data.append((x, different, trials - different))
    return build_count_table(listener_data)


def iterate_models(result):
    """Yield each model's row of `fits`, positions, different and same counts, and (height, location, width) tuples."""
    counts = result.curves.partition_by("listener", as_dict=True)
    peaks = result.peaks.drop_nulls("peaks").partition_by("listener", "peaks", as_dict=True)
    for fit in result.fits.iter_rows(named=True):
        listener_counts = counts[(fit["listener"],)]
        peak_parameters = (
            peaks[fit["listener"], fit["peaks"]].select("height", "location", "width").rows() if fit["peaks"] else []
        )
        yield fit, *(listener_counts[name].to_numpy() for name in ("position", "different", "same")), peak_parameters
