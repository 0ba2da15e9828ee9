"""Tests of categoricity recovery and of matching identification to discrimination results."""

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import cpbatch
from conftest import assert_same_tables
from cpbatch import InputError, Reading, Settings
from cpbatch.experiments.relation import analysis
from cpbatch.experiments.relation.model import predict_rate
from cpbatch.experiments.relation.tables import COLUMNS
from cpbatch.models.label_model import predict_label_discriminability
from cpbatch_cli.main import app
from two_task_cohort import BASELINES, CHANCE_RATES, TwoTaskCohort, compute_reference_rate

FAST_SETTINGS = {"fit_only": True, "max_peaks": 0}


@pytest.fixture(scope="module")
def cohort():
    return TwoTaskCohort(300, 9, 10, seed=1)


@pytest.fixture(scope="module")
def simulation():
    return cpbatch.simulate_both(8, seed=2)


@pytest.fixture(scope="module")
def label_result(simulation):
    return cpbatch.run(simulation.labelling)


def run_discrimination(trials, **settings):
    return cpbatch.run(trials, Settings(**FAST_SETTINGS, **settings))


def compute_coverage(table, name, truth):
    """Return the proportion of rows in `table` whose interval for `name` contains `truth`."""
    return ((table[f"{name}_low"] <= truth) & (truth <= table[f"{name}_high"])).mean()


@pytest.mark.parametrize("task", CHANCE_RATES)
@pytest.mark.parametrize("label_count", [2, 3, 4])
def test_predicted_rate_matches_label_enumeration(task, label_count):
    p, q = np.random.default_rng(label_count).dirichlet(np.full(label_count, 0.5), (2, 20))
    assert predict_rate(predict_label_discriminability(p, q, task), task) == pytest.approx(
        compute_reference_rate(p, q, task)
    )


def test_predicted_rate_matches_worked_example():
    p, q = np.array([0.7, 0.2, 0.1]), np.array([0.1, 0.3, 0.6])
    rates = [predict_rate(predict_label_discriminability(p, q, task), task) for task in ("ax", "abx", "oddity")]
    assert rates == pytest.approx([0.81, 0.655, 0.54])


@pytest.mark.parametrize("baseline", BASELINES)
def test_acoustic_baseline_is_not_reported_as_categoricity(cohort, baseline):
    result = cohort.run_relation("ax", baseline, 0.0, 200)
    for name in ("p_value", "p_advantage"):
        assert (result.listeners[name] <= 0.05).mean() <= 0.07
    assert compute_coverage(result.listeners, "categoricity", 0) >= 0.9
    group = result.means.filter(pl.col("measure").is_in(["categoricity", "advantage"]))
    assert group["p_value"].min() > 0.05
    assert compute_coverage(group.head(1), "mean", 0) == 1


@pytest.mark.parametrize(
    ("task", "baseline"), [("ax", "anchored"), ("abx", "flat"), ("4iax", "sloping"), ("oddity", "Weber")]
)
def test_categoricity_is_recovered(cohort, task, baseline):
    result = cohort.run_relation(task, baseline, 0.8, 200)
    assert compute_coverage(result.listeners, "categoricity", 0.8) >= 0.9
    group = result.means.row(0, named=True)
    assert group["mean"] == pytest.approx(0.8, abs=0.1)
    assert 0.5 < group["mean_low"] < 0.8 < group["mean_high"] < 1.1
    assert group["p_value"] < 0.001
    assert group["baseline_shape"] == ("bent" if baseline in ("anchored", "Weber") else "straight")


def test_interval_includes_labelling_uncertainty():
    """With 20,000 trials per pair, labelling is the only remaining source of uncertainty."""
    interval_widths = []
    for label_trials in (5, 200):
        listeners = TwoTaskCohort(60, 9, label_trials, seed=3).run_relation("ax", "flat", 0.7, 20_000).listeners
        assert compute_coverage(listeners, "categoricity", 0.7) >= 0.9
        interval_widths.append((listeners["categoricity_high"] - listeners["categoricity_low"]).median())
    assert interval_widths[0] > 3 * interval_widths[1]


def test_three_label_continuum_recovers_both_boundaries():
    simulated_tasks = cpbatch.simulate_both(
        12, positions=16, labels="a,b,c", task="oddity", categoricity=1, repetitions=40
    )
    identification_result = cpbatch.run(simulated_tasks.labelling, reading=Reading(labels="a,b,c"))
    pairs = simulated_tasks.discrimination.with_columns(age=pl.col("listener").rank("dense"))
    result = cpbatch.relate(identification_result, cpbatch.run(pairs, Settings(replicates=99)), covariate="age")
    assert result.record.settings.task == "oddity"
    compared_values = result.compared_values.filter(measure="advantage")["measure_value"].to_numpy()
    assert compared_values == pytest.approx(result.boundaries["advantage"].to_numpy().reshape(12, 2).mean(axis=1))
    assert "Too few" not in result.summary()
    assert result.boundaries["location"].to_numpy() == pytest.approx(simulated_tasks.truth["location"], abs=0.5)
    assert result.boundaries["peak_location"].count() >= 12
    assert compute_coverage(result.boundaries, "offset", 0) >= 0.8
    assert result.boundaries["advantage"].min() > 0
    assert result.listeners["location"].count() == 0
    assert compute_coverage(result.means.head(1), "mean", 1) == 1
    assert "boundary 2" in result.summary()
    assert result.figures()["two-tasks"].axes[0].get_ylabel().startswith("Proportion above")


def test_group_comparison_is_independent_of_labelling_width():
    cohort = TwoTaskCohort(400, 11, 20, seed=4, width_ratio=2)
    for truth in ((0.6, 0.6), (0.8, 0.4)):
        result = cohort.run_relation("ax", "flat", truth, 20, compare="Half")
        assert (
            compute_coverage(result.comparisons.filter(measure="categoricity"), "difference", truth[1] - truth[0]) == 1
        )
    means = result.means.filter(measure="categoricity")["mean"].to_list()
    assert result.comparisons.select("mean_a", "mean_b").row(0) == pytest.approx(means)
    assert result.summary(verbose=False).split("\n\n")[1].startswith("Does half matter? Categoricity was 0.")


def test_listeners_without_task_or_boundary_are_reported(simulation):
    chance_responses = pl.Series(["b", "p"])[np.arange(simulation.labelling.height) % 2]
    labels = simulation.labelling.with_columns(
        response=pl.when(listener="sim3").then(chance_responses).otherwise("response")
    ).filter(pl.col("listener") != "sim1")
    pairs = simulation.discrimination.filter(
        pl.col("listener") != "sim2",
        (pl.col("listener") != "sim4") | (pl.col("position") < 4),
        (pl.col("listener") != "sim5") | (pl.col("position") < 5),
    )
    result = cpbatch.relate(cpbatch.run(labels), run_discrimination(pairs))
    assert result.listeners.sort("listener")["status"].to_list() == [
        "discrimination only", "labelling only", "labelling: flat", "too few pairs", "boundary at an end", *["ok"] * 3
    ]  # fmt: skip
    assert result.listeners["categoricity"].count() == result.means["listeners"][0] == 3
    summary_text = " ".join(result.summary(verbose=False).split())
    assert (
        "Only labelling was found for 1 listener (sim2). Only discrimination was found for 1 listener (sim1)"
        in summary_text
    )
    assert "labelling: flat (sim3)" in summary_text


@pytest.mark.parametrize("listener_ids", [[], ["sim1"]])
def test_report_is_written_for_zero_or_one_valid_listener(simulation, label_result, listener_ids, tmp_path):
    pairs = simulation.discrimination.filter(pl.col("listener").is_in(listener_ids) | (pl.col("position") == 2))
    result = cpbatch.relate(label_result, run_discrimination(pairs), output=tmp_path)
    assert ("For listener sim1, categoricity was 0." if listener_ids else "nothing can be predicted") in " ".join(
        result.summary().split()
    )
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("column_overrides", "message"),
    [
        ({"position": pl.col("position") * 10, "distance": 20}, "run from 1 to 11, and those of the pairs from 10 to"),
        ({"position": pl.col("position") / 10, "distance": 0.2}, "don't match"),
        ({"position": pl.col("position") - 1}, "those of the pairs from 0 to 10"),
        ({"listener": pl.col("listener") + "x"}, "no listener in common"),
        ({"distance": None}, "Add `distance`"),
    ],
)
def test_mismatched_tasks_raise_input_error(simulation, label_result, column_overrides, message):
    with pytest.raises(InputError, match=message):
        cpbatch.relate(label_result, run_discrimination(simulation.discrimination.with_columns(**column_overrides)))


def test_invalid_results_or_options_raise_input_error(simulation, label_result):
    pair_result = run_discrimination(simulation.discrimination)
    stops = simulation.labelling.with_columns(sounds=pl.lit("stops"), continuum=pl.lit("bp"))
    fricatives = stops.with_columns(pl.col("response").replace({"b": "s", "p": "sh"}), sounds=pl.lit("fricatives"))
    two_continua = cpbatch.run(pl.concat([stops, fricatives]), Settings(by="sounds"))
    dt_pairs = simulation.discrimination.with_columns(sounds=pl.lit("stops"), continuum=pl.lit("dt"))
    fit_only_result = cpbatch.run(simulation.labelling, Settings(fit_only=True))
    mel_result = cpbatch.run(simulation.labelling, reading=Reading(hz_to="mel"))
    chance_result = run_discrimination(simulation.discrimination, chance=0.25)
    for results, options, command_message, python_message in (
        ((pair_result, pair_result), {}, "needs the results of an identification run", "relate needs"),
        ((fit_only_result, pair_result), {}, "without --fit-only", "without `fit_only`"),
        ((label_result, chance_result), {}, "--chance 0.25", "`chance=0.25`"),
        ((mel_result, pair_result), {}, "no --hz-to. Run both on the same scale", "had `hz_to='mel'`"),
        ((two_continua, pair_result), {}, "other labels for each sounds", "the same `by`"),
        ((two_continua, run_discrimination(dt_pairs)), {}, "of dt. Run both with --by continuum", "`by='continuum'`"),
        ((label_result, pair_result), {"distance": 2}, "leave out --distance", "leave out `distance`"),
        ((label_result, pair_result), {"compare": "shoe"}, "shoe: neither result has that column", "`compare='shoe'`"),
        ((label_result, pair_result), {"covariate": "task"}, "must hold numbers", "`covariate='task'`"),
    ):
        with pytest.raises(InputError, match=python_message) as error:
            cpbatch.relate(*results, **options)
        assert command_message in error.value.command_message
        assert "--" not in str(error.value)


def test_conditions_and_distances_match_separate_runs(simulation, label_result, monkeypatch):
    second_simulation = cpbatch.simulate_both(8, distance=3, seed=3)
    labels = pl.concat(
        tasks.labelling.with_columns(Session=n) for n, tasks in enumerate((simulation, second_simulation), 1)
    )
    pairs = pl.concat(
        tasks.discrimination.with_columns(session=pl.lit(session), pause=pause)
        for tasks in (simulation, second_simulation)
        for session, pause in (("1", 100), ("1", 500), ("retest", 100))
    )
    results = cpbatch.run(labels, Settings(by="Session")), run_discrimination(pairs, by=("session", "pause"))
    result = cpbatch.relate(*results, compare="distance")
    assert dict(result.listeners["status"].value_counts().rows()) == {
        "ok": 32, "labelling only": 8, "discrimination only": 16
    }  # fmt: skip
    for distance, tasks in ((2, simulation), (3, second_simulation)):
        expected = cpbatch.relate(
            run_discrimination(tasks.discrimination.drop("distance")), label_result, distance=distance
        ).listeners
        actual = result.listeners.filter(session="1", pause=500, distance=distance)
        assert actual.select(COLUMNS["listeners"]).equals(expected.select(COLUMNS["listeners"]))
    assert set(result.comparisons["comparison"]) == {"within"}
    assert "Only one task was analysed by pause" in result.summary()
    monkeypatch.setattr(analysis, "_CHUNK_LISTENERS", 3)
    assert_same_tables(cpbatch.relate(*results, compare="distance"), result)


def test_result_directory_supports_resume_export_and_overwrite_checks(simulation, tmp_path, monkeypatch):
    label_directory, pair_directory, output_directory = (tmp_path / name for name in ("labels", "pairs", "both"))
    files = simulation.save(tmp_path / "sim.csv")
    cpbatch.run(files[0], output=label_directory, report=False, axis="<b>VOT</b> (ms)")
    cpbatch.run(files[1], output=pair_directory, report=False)
    expected = cpbatch.relate(label_directory, pair_directory)
    for table, columns in COLUMNS.items():
        assert set(getattr(expected, table).columns) <= {"listener", "distance", "simulated", "task", *columns}

    def interrupt_after_first_chunk(completed_count, total_count):
        if completed_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(analysis, "_CHUNK_LISTENERS", 4)
    with pytest.raises(KeyboardInterrupt):
        cpbatch.relate(
            label_directory, pair_directory, output=output_directory, jobs=1, progress=interrupt_after_first_chunk
        )
    assert cpbatch.status(output_directory).missing_listeners == 4
    assert_same_tables(cpbatch.relate(label_directory, pair_directory, output=output_directory), expected)
    assert cpbatch.status(output_directory).finished
    assert cpbatch.summarise(output_directory) == expected.summary()
    page = (output_directory / "report.html").read_text("utf-8")
    assert "predicted from labels" in page and "&lt;b&gt;VOT" in page and "<b>VOT" not in page
    cpbatch.export(output_directory)
    assert pl.read_csv(output_directory / "export" / "listeners.csv")["categoricity"].count() == 8

    with pytest.raises(InputError, match="holds another run"):
        cpbatch.relate(label_directory, pair_directory, output=output_directory, seed=1)
    with pytest.raises(InputError, match="holds the results of a run"):
        cpbatch.relate(label_directory, pair_directory, output=pair_directory, overwrite=True)
    with pytest.raises(InputError, match="relates two tasks"):
        cpbatch.power_from_results(output_directory)
    assert cpbatch.load(pair_directory).record.experiment == "discrimination"


def test_simulate_both_command_writes_trials_and_preserves_user_files(tmp_path):
    arguments = ["simulate", "both", "-o", str(tmp_path / "sim.csv"), "--listeners", "3", "--task", "abx"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert pl.read_csv(tmp_path / "sim-discrimination.csv").height == 3 * 9 * 20
    (tmp_path / "sim-labelling.csv").write_text("user data")
    assert CliRunner().invoke(app, [*arguments, "--overwrite"]).exit_code == 2
    assert (tmp_path / "sim-labelling.csv").read_text() == "user data"
