"""Tests of simulator options against their theoretical response curves."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

import cpbatch
from conftest import PROJECT_ROOT
from cpbatch import InputError

NO_LISTENER_VARIANCE = {"listener_sd": 0, "location_sd": 0, "width_sd": 0}


def compute_response_rates(trials, response="different"):
    return (
        trials.group_by("position").agg(pl.col("response").eq(response).mean()).sort("position")["response"].to_numpy()
    )


@pytest.mark.parametrize(("file", "experiment"), [("cohort", "discrimination"), ("adaptation", "adaptation")])
def test_default_simulation_reproduces_example_data(file, experiment):
    assert getattr(cpbatch, f"simulate_{experiment}")().trials.equals(
        pl.read_parquet(PROJECT_ROOT / "data" / f"{file}.parquet")
    )


@pytest.mark.parametrize("chance", [0, 1 / 2, 1 / 3])
def test_labeller_rates_match_label_model(chance):
    options = {
        "baseline": chance or 1e-9,
        "chance": chance,
        "labeller": (50, 60, 1),
        "distance": 50,
        **NO_LISTENER_VARIANCE,
    }
    trials = cpbatch.simulate_discrimination(1, positions=5, repetitions=20_000, **options).trials
    p, q = (expit((np.arange(5) + side - 2) * 2 * np.log(19) / 2.4) for side in (-1, 1))
    expected = {0: p * (1 - q) + q * (1 - p), 1 / 2: 1 / 2 + (p - q) ** 2 / 2, 1 / 3: (1 + 2 * (p - q) ** 2) / 3}[
        chance
    ]
    assert compute_response_rates(trials) == pytest.approx(expected, abs=0.012)
    assert trials["distance"].unique().to_list() == [2]


def test_trend_and_item_effects_use_logit_scale():
    base_options = {"baseline": 0.4, "repetitions": 2000, **NO_LISTENER_VARIANCE}
    trend_trials = cpbatch.simulate_discrimination(5, positions=5, trend=2, **base_options).trials
    assert logit(compute_response_rates(trend_trials)) == pytest.approx(logit(0.4) + np.linspace(-1, 1, 5), abs=0.08)
    trials = cpbatch.simulate_discrimination(1, positions=100, item_sd=0.5, versus={}, cohorts=2, **base_options).trials
    (logits_a, logits_b), (other_cohort_logits, _) = (
        [logit(compute_response_rates(rows)) for rows in cohort.partition_by("group")]
        for cohort in trials.partition_by("cohort")
    )
    assert logits_a.std() == pytest.approx(0.5, abs=0.1)
    assert np.corrcoef(logits_a, logits_b)[0, 1] > 0.95 and abs(np.corrcoef(logits_a, other_cohort_logits)[0, 1]) < 0.3


def test_listener_parameters_have_specified_sd_and_correlation():
    options = {"baseline": 0.2, "peaks": [(40, 8, 0.7)], "listener_sd": 0.5, "location_sd": 5, "width_sd": 0.3}
    versus = {"peaks": [(50, 8, 0.7), (90, 4, 0.5)]}
    truth = cpbatch.simulate_discrimination(
        2000, positions=101, repetitions=1, versus=versus, within=0.6, **options
    ).truth
    group_a, group_b = truth.filter(peak=1).partition_by("group")
    assert group_a["listener"].equals(group_b["listener"])
    assert (group_a["location"].mean(), group_b["location"].mean()) == pytest.approx((41, 51), abs=0.4)
    standard_deviations = (
        group_a["location"].std(),
        group_a["width"].log().std(),
        logit(group_a["height"].to_numpy()).std(),
    )
    assert standard_deviations == pytest.approx((5, 0.3, 0.5), rel=0.06)
    assert np.corrcoef(group_a["location"], group_b["location"])[0, 1] == pytest.approx(0.6, abs=0.05)


def test_identification_groups_have_specified_location_and_guessing():
    cohort = cpbatch.simulate_identification(400, location=25, location_sd=3, versus={"guessers": 1}, cohorts=2)
    assert cohort.trials["listener"].n_unique() == 1600
    locations = cohort.truth.filter(group="a")["location"]
    assert (locations.mean(), locations.std()) == pytest.approx((3, 0.24), abs=0.03)
    assert compute_response_rates(cohort.trials.filter(group="b"), "p") == pytest.approx([0.5] * 9, abs=0.025)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"versus": {"chance": 0.5}}, "can differ in baseline, peak"),
        ({"within": 2}, "--within is 2"),
        ({"cohorts": 0}, "--cohorts is 0"),
        ({"cohorts": 100_000}, "past the limit"),
        ({"item_sd": float("nan")}, "--item-sd is nan"),
        ({"baseline": 0.3, "chance": 0.5}, "below the chance rate"),
        ({"baseline": 0.3, "labeller": (50, 20, 1), "peaks": [(50, 7, 0.6)]}, "only one of the two"),
    ],
)
def test_invalid_simulation_options_raise_input_error(options, message):
    with pytest.raises(InputError) as error:
        cpbatch.simulate_discrimination(**options)
    assert message in error.value.command_message
    assert "--" not in str(error.value)


def test_invalid_versus_key_lists_python_parameters():
    with pytest.raises(InputError, match=r"`versus` `noise`: .* in `baseline`, `peaks`, .* and `width_sd`\.$"):
        cpbatch.simulate_discrimination(versus={"noise": 3})
