"""Tests of `cpbatch power` against separate `simulate` and `run` calls."""

import re
import shlex
from dataclasses import fields, replace

import numpy as np
import polars as pl
import pytest
from scipy.stats import nct, t
from typer.testing import CliRunner

import cpbatch
import power_reference
from conftest import PROJECT_ROOT
from cpbatch import InputError, Settings
from cpbatch.api import power as power_api
from cpbatch.experiments.identification.simulated_fits import simulate_responses
from cpbatch.experiments.registry import EXPERIMENTS
from cpbatch.power.study import get_option_names, load_planner
from cpbatch.power.table import PowerTableSpec, build_power_table
from cpbatch_cli.main import app

FAST_SETTINGS = Settings(replicates=99, max_peaks=2)


@pytest.fixture
def cli_runner(tmp_path, monkeypatch):
    """A function that runs a command in-process, without changing signal handlers or thread limits."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cpbatch_cli.console._install_signal_handlers", lambda: None)
    monkeypatch.setattr("cpbatch_cli.console.limit_threads", lambda jobs: None)

    def invoke_cli(*arguments, expected_exit_code=0):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == expected_exit_code, result.output
        return result.output

    return invoke_cli


def test_discrimination_power_matches_simulate_and_run():
    effect = {"baseline": 0.25, "peaks": [(40, 8, 0.6)]}
    design = {"positions": [40], "repetitions": [2, 6], "listeners": [4, 10]}
    table = cpbatch.power_discrimination(**effect, **design, simulations=300, settings=FAST_SETTINGS).table
    for repetitions in (2, 6):
        cohort = cpbatch.simulate_discrimination(300, positions=40, repetitions=repetitions, seed=9, **effect)
        expected_rate = (cpbatch.run(cohort.trials, FAST_SETTINGS).listeners["peaks"] > 0).mean()
        assert 0.2 < expected_rate < 0.9
        assert table.filter(repetitions=repetitions)["detected"].to_list() == pytest.approx(
            [expected_rate] * 2, abs=0.1
        )
    assert table["pooled_detected"].to_list() == [None, pytest.approx(1, abs=0.1), None, pytest.approx(1, abs=0.03)]
    assert table["location_error"][0] > table["location_error"][-1]


def test_adaptation_power_matches_simulate_and_run():
    table = cpbatch.power_adaptation(blocks=[2], listeners=[16], simulations=30).table
    cohorts = (cpbatch.simulate_adaptation(16, blocks=2, seed=seed).trials for seed in range(15))
    expected_rate = pl.concat(cpbatch.run(trials).cohort for trials in cohorts)["generalised"].mean()
    assert 0.2 < expected_rate < 0.9
    assert table["detected"].item() == pytest.approx(expected_rate, abs=0.22)


def test_identification_power_matches_simulate_and_run():
    effect = {"width": 150, "guessers": 0.2}
    row = cpbatch.power_identification(**effect, positions=[6], repetitions=[4], listeners=[1], simulations=400).table
    cohort = cpbatch.simulate_identification(400, positions=6, repetitions=4, **effect)
    fits = cpbatch.run(cohort.trials, Settings(fit_only=True)).fits
    assert row["detected"].item() == pytest.approx((fits["status"] == "ok").mean(), abs=0.1)
    errors = (fits["location"] - cohort.truth["location"]).filter(fits["status"] == "ok").abs() * 20
    assert row["location_error"].item() == pytest.approx(errors.median(), rel=0.3)


@pytest.fixture
def recorded_responses(monkeypatch):
    """The responses of each group that an identification study simulates, in order."""
    responses = []

    def record_responses(*arguments):
        responses.append(simulate_responses(*arguments))
        return responses[-1]

    monkeypatch.setattr("cpbatch.experiments.identification.power.simulate_responses", record_responses)
    return responses


def build_count_table(groups, repetitions, is_within=False):
    """Return the input of `run` for the responses `groups`, of which each pair is a cohort."""
    rows = [
        (f"{index // 2}-{0 if is_within else index % 2}-{listener}", index // 2, index % 2, position, label, n)
        for index, responses in enumerate(groups)
        for listener, counts in enumerate(responses.upper[:, 0].tolist())
        for position, upper_count in zip(np.linspace(0, 100, len(counts)), counts, strict=True)
        for label, n in (("b", repetitions - upper_count), ("p", upper_count))
    ]
    return pl.DataFrame(rows, ["listener", "cohort", "group", "position", "response", "n"], orient="row")


@pytest.mark.parametrize(("within", "measures"), [(None, ()), (0.5, ("location", "width", "lapse"))])
def test_simulated_tests_match_run_on_same_cohorts(recorded_responses, within, measures):
    options = {"positions": 7, "repetitions": 4, "listeners": 8, "within": within, "measures": measures}
    study = cpbatch.power_identification(**options, versus={"location": 58, "width": 50}, simulations=12, jobs=1)
    counts = build_count_table(recorded_responses, 4, within is not None)
    tests = cpbatch.run(counts, Settings(by="cohort", compare="group", measure=measures)).comparisons
    tests = tests.filter(pl.col("measure").is_in(study.table["measure"].implode()))
    outcomes = study.simulations
    assert study.table["measure"].to_list() == list(
        measures or ["location", "consistency", "width", "lapse", "proportion"]
    )
    assert outcomes.select("simulation", "measure").rows() == tests.select("cohort", "measure").rows()
    assert outcomes["difference"].to_list() == pytest.approx(tests["difference"].to_list(), abs=1e-6)
    assert outcomes["difference_interval"].to_list() == pytest.approx(
        (tests["difference_high"] - tests["difference_low"]).to_list(), abs=1e-6
    )
    # The p value of `proportion` comes from random permutations.
    is_model = tests["measure"] != "proportion"
    is_significant = tests["p_adjusted"].fill_null(tests["p_value"]) <= 0.05
    assert outcomes["detected"].filter(is_model).to_list() == is_significant.filter(is_model).to_list()
    assert 0 < is_significant.sum() < (tests["p_value"] <= 0.05).sum()


def test_mean_error_is_that_of_population_location(recorded_responses):
    study = cpbatch.power_identification(location=95, positions=7, repetitions=4, listeners=8, simulations=1, jobs=1)
    means = cpbatch.run(build_count_table(recorded_responses[1:], 4)).means
    assert study.table["mean_error"].item() == pytest.approx(abs(means["location"].item() - 95), abs=1e-6)


def test_summary_states_which_p_values_are_corrected():
    def summarise_study(**options):
        study = cpbatch.power_identification(repetitions=4, listeners=4, simulations=1, **options)
        return " ".join(study.summary().split())

    summary = summarise_study(versus={})
    assert "Holm's correction over location and consistency." in summary
    assert "does not test width, lapse and proportion, for which detected uses the uncorrected p" in summary
    assert "correct" not in summarise_study(measures="width")
    assert "correction over width at 2 boundaries." in summarise_study(measures="width", labels=("a", "b", "c"))
    assert summarise_study(settings=Settings(measure=["width", "lapse"])) == summarise_study(
        measures=["lapse", "width"]
    )


@pytest.mark.parametrize("experiment", EXPERIMENTS)
@pytest.mark.parametrize(
    "setting", [{"exclude": "missing_rate>0.2"}, {"item": "word"}, {"formula": "response ~ position"}, {"by": "age"}]
)
def test_column_settings_raise_input_error(experiment, setting):
    for options in (setting, {"settings": Settings(**setting)}):
        with pytest.raises(InputError, match=f"`{next(iter(setting))}`"):
            getattr(cpbatch, f"power_{experiment}")(**options)


@pytest.mark.parametrize("within", [None, 0.9])
def test_comparison_power_matches_analytic_t_test(within):
    """With 3,000 repetitions, the fitted locations are almost exactly the true ones."""
    shift, design = (3 if within is None else 1.5), {"positions": [11], "repetitions": [3000], "listeners": [10]}
    options = {"location_sd": 3, "versus": {"location": 50 + shift}, "within": within, "measures": "location"}
    row = cpbatch.power_identification(**design, **options, simulations=120).table.row(0, named=True)
    degrees_of_freedom, standard_error = (
        (18, 3 * (2 / 10) ** 0.5) if within is None else (9, 3 * (2 * (1 - within) / 10) ** 0.5)
    )
    assert row["detected"] == pytest.approx(
        nct.sf(t.isf(0.025, degrees_of_freedom), degrees_of_freedom, shift / standard_error), abs=0.14
    )
    assert row["difference"] == pytest.approx(shift, rel=0.15)


def test_familywise_rate_equals_alpha_under_null():
    options = {"labeller": (50, 30, 0.7), "item_sd": 0.3, "trend": 1, "measures": ["location", "height", "advantage"]}
    design = {"positions": [9], "repetitions": [20], "listeners": [8]}
    study = cpbatch.power_discrimination(**options, **design, boundary=50, alpha=0.2, simulations=100)
    assert study.table["measure"].to_list() == ["location", "height", "advantage"]
    detected = study.simulations.group_by("simulation").agg(pl.max("detected"))["detected"]
    assert detected.mean() == pytest.approx(0.2, abs=0.11)


def test_difference_is_detected_only_in_affected_measure():
    peaks = {"peaks": [(30, 6, 0.9), (70, 6, 0.9)], "versus": {"peaks": [(30, 6, 0.9), (80, 6, 0.9)]}}
    table = cpbatch.power_discrimination(**peaks, positions=[20], repetitions=[30], listeners=[6], simulations=6).table
    differences = dict(table.select("measure", "difference").rows())
    assert (differences["location 1 of 2"], differences["location 2 of 2"]) == pytest.approx((0, 10), abs=2)
    options = {"versus": {"bias": 0.2}, "blocks": [1], "listeners": [24], "simulations": 8}
    detection_rates = dict(cpbatch.power_adaptation(**options).table.select("measure", "detected").rows())
    assert detection_rates["d_prime"] < 0.4 and detection_rates["log_odds_first"] > 0.9


def test_sampling_intervals_have_nominal_coverage():
    """Each of 300 studies has 40 simulations, each with two identical outcomes."""
    rng, size = np.random.default_rng(0), 300 * 40
    outcomes = {"listeners": np.arange(size) // 40, "simulation": np.arange(size) % 40}
    outcomes |= {"detected": (rng.random(size) < 0.7).astype(float), "error": rng.exponential(size=size)}
    table_spec = PowerTableSpec(
        figures=["detected", "error"], shares=["detected"], meaning="", error="", error_label="", by_size=True
    )
    table = build_power_table(pl.concat([pl.DataFrame(outcomes)] * 2), table_spec)
    for name, true_value in (("detected", 0.7), ("error", np.log(2))):
        assert 0.92 < table.select(pl.lit(true_value).is_between(f"{name}_low", f"{name}_high").mean()).item() < 0.99


def test_pilot_power_interval_contains_true_power(tmp_path):
    """Half of the listeners have no peak, so power cannot greatly exceed 0.5 for any trial count."""

    def simulate_trials(listener_count, repetitions):
        options = {"baseline": 0.3, "peaks": [(45, 8, 0.65)], "versus": {"peaks": []}, "positions": 30}
        return cpbatch.simulate_discrimination(listener_count, repetitions=repetitions, **options).trials

    cpbatch.run(
        simulate_trials(30, 6).with_columns(pl.col("position") * 7 + 300), FAST_SETTINGS, output=tmp_path, report=False
    )
    power_result = cpbatch.power_from_results(tmp_path, repetitions=[6, 60], listeners=[1], simulations=150)
    assert "like the 60 listeners in" in power_result.summary()
    for row in power_result.table.iter_rows(named=True):
        assert (
            row["detected_low"]
            < power_reference.compute_peak_detection_rate(simulate_trials(75, row["repetitions"]), FAST_SETTINGS)
            < row["detected_high"]
        )


def test_pilot_without_peaks_raises_input_error(tmp_path):
    trials = cpbatch.simulate_discrimination(40, positions=30, repetitions=6, baseline=0.4).trials
    cpbatch.run(trials, Settings(fit_only=True), output=tmp_path)
    with pytest.raises(InputError, match="too little evidence of a peak"):
        cpbatch.power_from_results(tmp_path)


def test_identification_pilot_recovers_simulation_parameters(tmp_path):
    true_parameters = {"width": 50, "lapse": 0.06, "guessers": 0.15, "location": 40}
    cpbatch.run(
        cpbatch.simulate_identification(300, repetitions=5, **true_parameters).trials,
        Settings(fit_only=True),
        output=tmp_path / "pilot",
    )
    metadata = cpbatch.power_to_folder(tmp_path / "pilot", tmp_path / "study", simulations=2, shard="0/6")
    assert {name: metadata.power["options"][name] for name in true_parameters} == pytest.approx(
        true_parameters, rel=0.35
    )


def test_identification_pilot_uses_population_means(tmp_path):
    trials = cpbatch.simulate_identification(12, location=40, repetitions=5).trials
    means = cpbatch.run(trials, output=tmp_path / "pilot", report=False).means.row(0, named=True)
    options = cpbatch.power_to_folder(tmp_path / "pilot", tmp_path / "study", simulations=2, shard="0/6").power[
        "options"
    ]
    expected = {"location": (means["location"] - 1) * 12.5, "width_sd": means["log_width_sd"]}
    expected |= {name: means[name] * 12.5 for name in ("width", "location_sd")}
    expected |= {name: means[name] for name in ("lapse", "guessers")}
    assert {name: options[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_pilot_omits_excluded_listeners(experiment, tmp_path):
    options = {
        "discrimination": {
            "baseline": 0.1,
            "peaks": [(30, 8, 0.9)],
            "versus": {"peaks": [(70, 8, 0.9)]},
            "positions": 20,
        },
        "identification": {"versus": {"width": 80}},
        "adaptation": {"blocks": 1, "versus": {"lapse": 0.1}},
    }[experiment]
    trials = getattr(cpbatch, f"simulate_{experiment}")(8, **options).trials
    grid = {"blocks": 1} if experiment == "adaptation" else {"repetitions": 10}
    tables = []
    for name, pilot_trials, exclude in (("all", trials, "group=b"), ("subset", trials.filter(group="a"), ())):
        cpbatch.run_to_folder(pilot_trials, tmp_path / name, Settings(fit_only=True, exclude=exclude), report=False)
        settings = Settings(replicates=19, max_peaks=1) if experiment == "discrimination" else None
        tables.append(
            cpbatch.power_from_results(tmp_path / name, **grid, listeners=4, simulations=2, settings=settings).table
        )
    assert tables[0].equals(tables[1])


def test_stored_identification_result_serves_as_pilot():
    pilot_directory = PROJECT_ROOT / "tests" / "data" / "format-1-identification"
    assert cpbatch.power_from_results(pilot_directory, repetitions=4, simulations=1).table.height == 1


def test_adaptation_pilot_uses_fitted_noise(tmp_path):
    pilot_result = cpbatch.run(
        PROJECT_ROOT / "data" / "adaptation.parquet", Settings(fit_only=True), output=tmp_path / "talker"
    )
    power_result = cpbatch.power_from_results(tmp_path / "talker", blocks=[1], listeners=[4], simulations=2)
    assert f"noise {pilot_result.models.filter(model='covariance')['noise'].mean():.3g}" in power_result.summary()


@pytest.mark.parametrize(
    ("experiment", "grid"),
    [
        ("discrimination", {"positions": 9, "repetitions": 20, "listeners": 4}),
        ("identification", {"positions": 7, "repetitions": np.int64(4), "listeners": 10}),
        ("adaptation", {"blocks": 1, "listeners": 4}),
    ],
)
def test_single_grid_value_equals_list_of_one(experiment, grid, tmp_path):
    run_power = getattr(cpbatch, f"power_{experiment}")
    list_grid = {name: [value] for name, value in grid.items()}
    expected = run_power(**list_grid, simulations=2).table
    assert expected.select(list(grid)).to_dicts() == [grid]
    assert run_power(**grid, simulations=2).table.equals(expected)
    cpbatch.power_to_folder(experiment, tmp_path / "study", **grid, simulations=2)
    assert cpbatch.load_power(tmp_path / "study").table.equals(expected)

    trials = getattr(cpbatch, f"simulate_{experiment}")(8).trials
    cpbatch.run(trials, Settings(fit_only=True), output=tmp_path / "pilot")
    pilot_table = cpbatch.power_from_results(tmp_path / "pilot", **grid, simulations=2).table
    assert pilot_table.select(list(grid)).to_dicts() == [grid]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"listeners": 0}, "`listeners` is 0"),
        ({"repetitions": 2.5}, "`repetitions` is 2.5"),
        ({"positions": "12"}, "`positions` is '12'"),
        ({"listeners": range(1, 100)}, "201 designs or more"),
        ({"listners": 10}, "`listners` does not go with identification"),
        ({"measures": "slope"}, "`measures` is 'slope'"),
        ({"measures": "width", "settings": Settings(measure="lapse")}, "`measures` differs"),
        ({"settings": Settings(fit_only=True)}, "Leave out `fit_only`"),
    ],
)
def test_invalid_power_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        cpbatch.power_identification(**options)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_typed_options_match_runtime_options(name):
    planner = load_planner(EXPERIMENTS[name])
    parameter_options = getattr(power_api, f"{name.capitalize()}Options")
    assert parameter_options.__optional_keys__ == {field.name for field in fields(planner.parameter_class)}
    typed_names = getattr(power_api, f"{name.capitalize()}PowerOptions").__optional_keys__
    execution_names = {"overwrite", "jobs", "scheduler", "progress"}
    run_only_names = {"compare", "covariate", "label_orders", "measure", "exclude", "item", "formula", "trial_columns"}
    expected = get_option_names(EXPERIMENTS[name]) - run_only_names - set(planner.default_grid)
    assert typed_names - execution_names == expected


def test_experiment_without_planner_raises_input_error(monkeypatch, tmp_path):
    cpbatch.run(cpbatch.simulate_identification(4).trials, Settings(fit_only=True), output=tmp_path / "pilot")
    monkeypatch.setitem(EXPERIMENTS, "identification", replace(EXPERIMENTS["identification"], get_power_planner=None))
    for source in ("identification", tmp_path / "pilot"):
        with pytest.raises(InputError, match="no power analysis for identification"):
            cpbatch.power_to_folder(source, tmp_path / "study")
    assert cpbatch.power_to_folder(None, tmp_path / "study", blocks=1, shard="0/25").experiment == "adaptation"


def test_documented_power_commands_succeed_in_order(cli_runner, tmp_path):
    (tmp_path / "data").mkdir()
    cpbatch.simulate_discrimination(3).save(tmp_path / "data" / "cohort.parquet")
    lines = re.findall(r"^cpbatch (.*)", (PROJECT_ROOT / "docs" / "power.md").read_text("utf-8"), re.MULTILINE)
    fast_options = {"power": ["--simulations=1", "--shard=0/2"], "run": ["--fit-only"], "simulate": ["--cohorts=2"]}
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        cli_runner(name, *arguments, *(["--no-report"] if "--compare" in arguments else fast_options[name]))
    assert len(list(tmp_path.glob("*/.parts/*/run.json"))) == sum(line.startswith("power") for line in lines)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--peak", "50,7"], "LOCATION,WIDTH,HEIGHT"),
        (["--peak", "50,7,0.2"], "a height between the baseline and 1"),
        (["--repetitions", "1,two"], "whole numbers"),
        (["adaptation", "--positions", "9"], "does not go with adaptation"),
        (["--versus", "noise=3"], "these listeners can differ in baseline"),
        (["--versus", "baseline"], "give an option and its value"),
        (["--measure", "slope"], "give one of 'evidence of a peak'"),
        (["absent"], "no finished run"),
    ],
)
def test_invalid_power_options_exit_with_error(cli_runner, arguments, message):
    assert message in cli_runner("power", *arguments, expected_exit_code=2)
