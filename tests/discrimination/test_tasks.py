"""Tests of --task: d′ against simulated decision rules, chance rates, and below-chance listeners."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm

import cpbatch
import synthetic_cohorts
from cpbatch import InputError, Settings

FAST_OPTIONS = {"max_peaks": 1, "replicates": 99}
TRIAL_COUNT = 100_000


def simulate_decision_rule(task, d_prime, rng):
    """Return the number of correct trials under the differencing rule, or of "different" responses for AX."""
    a, b, c, e = rng.standard_normal((4, TRIAL_COUNT))
    b += d_prime
    if task == "ax":
        return (abs(a - b) > 1.7).sum()
    if task == "abx":
        return (abs(c - a) < abs(c - b)).sum()
    if task == "oddity":
        return (abs(a - c) < np.minimum(abs(a - b), abs(c - b))).sum()
    return (abs(a - b) > abs(c - e)).sum()


@pytest.mark.parametrize(("task", "chance"), [("ax", 0), ("abx", 1 / 2), ("oddity", 1 / 3), ("4iax", 1 / 2)])
def test_d_prime_matches_simulated_decision_rule(task, chance):
    rng, true_d_primes = np.random.default_rng(0), [1.0, 2.0, 3.0, 4.0]
    different = np.array([simulate_decision_rule(task, d, rng) for d in [0, *true_d_primes]])
    counts = synthetic_cohorts.build_count_table([(np.arange(5.0), different, TRIAL_COUNT - different)]).with_columns(
        distance=np.sign([0, *true_d_primes])
    )
    result = cpbatch.run(counts, Settings(task=task, fit_only=True, max_peaks=0))
    assert result.curves["d_prime_task"].to_list() == pytest.approx(true_d_primes, abs=0.04)
    assert result.curves["d_prime"].to_list() == pytest.approx(
        np.diff(norm.ppf(different / TRIAL_COUNT)).cumsum(), abs=1e-3
    )
    assert result.record.settings.chance == chance


def test_nonstandard_chance_rate_gives_null_task_d_prime():
    counts = synthetic_cohorts.simulate_homogeneous_cohort(np.full(5, 0.7), 2, 20)
    result = cpbatch.run(counts, Settings(task="oddity", chance=0.25, fit_only=True))
    assert (result.record.settings.chance, result.curves["d_prime_task"].count()) == (0.25, 0)


def build_forced_choice_trials(interval_count, odd_intervals, encode_response):
    """Return three trials per position and odd interval: two correct, and one that chooses `odd_intervals[0]`.

    `encode_response` maps the chosen and the odd interval to the response columns.
    """
    rows = []
    for step in range(1, 6):
        for odd_interval in odd_intervals:
            for chosen_interval in (odd_interval, odd_interval, odd_intervals[0]):
                stimuli = {f"stimulus{n}": step + (n == odd_interval) for n in range(1, interval_count + 1)}
                rows.append({"listener": "a", **stimuli, **encode_response(chosen_interval, odd_interval)})
    return pl.DataFrame(rows)


def encode_interval_response(chosen_interval, odd_interval):
    return {"response": chosen_interval}


def encode_correctness(chosen_interval, odd_interval):
    return {"correct": int(chosen_interval == odd_interval)}


@pytest.mark.parametrize(
    ("trials", "task", "chance"),
    [
        (build_forced_choice_trials(3, [1, 2, 3], encode_interval_response), "oddity", 1 / 3),
        (build_forced_choice_trials(3, [1, 3], encode_correctness), "abx", 1 / 2),
        (
            build_forced_choice_trials(
                4, [1, 2, 3, 4], lambda chosen_interval, odd_interval: {"response": (chosen_interval + 1) // 2}
            ),
            "4iax",
            1 / 2,
        ),
        (build_forced_choice_trials(4, [1, 2, 3, 4], encode_interval_response), None, 1 / 4),
        (build_forced_choice_trials(4, [2, 3], encode_correctness), None, 1 / 2),
        (
            synthetic_cohorts.simulate_homogeneous_cohort(np.full(5, 0.7), 2, 20).with_columns(Task=pl.lit("AXB")),
            "abx",
            1 / 2,
        ),
    ],
)
def test_task_is_inferred_from_raw_and_clean_tables(trials, task, chance):
    for table in (trials, cpbatch.check(trials).table):
        settings = cpbatch.run(table, Settings(fit_only=True)).record.settings
        assert (settings.task, settings.chance) == (task, chance)


def test_ambiguous_forced_choice_raises_input_error():
    trials = build_forced_choice_trials(4, [1, 2, 3, 4], encode_correctness)
    with pytest.raises(InputError) as error:
        cpbatch.run(cpbatch.check(trials).table, Settings(fit_only=True))
    assert "--task 4iax" in error.value.command_message
    assert cpbatch.run(trials, Settings(fit_only=True, task="4iax")).record.settings.chance == 0.5


def test_below_chance_listeners_are_flagged_and_have_no_boundary():
    peak_offsets = np.array([0, 0, 0.1, 0.35, 0.1, 0, 0])
    below_chance_counts, above_chance_counts = (
        synthetic_cohorts.simulate_homogeneous_cohort(baseline + peak_offsets, 8, 100).with_columns(
            listener=f"{baseline} " + pl.col("listener")
        )
        for baseline in (0.1, 0.5)
    )
    result = cpbatch.run(pl.concat([below_chance_counts, above_chance_counts]), Settings(task="abx", **FAST_OPTIONS))
    assert result.listeners.select("status", "peaks").rows() == [("below chance", 0)] * 8 + [("ok", 1)] * 8
    assert result.pooled_fits["listeners"][0] == 8
    assert "8 listeners scored reliably below chance" in " ".join(result.summary().split())
