"""Tests of intervals, goodness of fit, classes, the pooled curve and comparisons.

`make validate` runs larger samples.
"""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.optimize import minimize

import cpbatch
import discrimination_reference
import inference_validation as validation
import synthetic_cohorts
from conftest import EXAMPLE_PATH, PROJECT_ROOT, assert_same_tables
from cpbatch import InputError, Settings
from cpbatch.experiments.discrimination.cohort import classes, pooled
from cpbatch.stats import contrasts

FAST_SETTINGS = Settings(replicates=99, max_peaks=2)
POSITIONS = synthetic_cohorts.POSITIONS


def test_interval_coverage_and_p_fit_rejection_rate_are_nominal():
    location_coverage, width_coverage, height_coverage, rejection_rate = validation.estimate_example_coverage(450)
    assert 0.92 <= location_coverage <= 0.98
    assert min(width_coverage, height_coverage) >= 0.9
    assert 0.01 < rejection_rate <= 0.07


def test_profile_likelihood_at_interval_bounds_equals_cutoff():
    def compute_loss(parameters, x, different, same):
        rates = discrimination_reference.compute_curve(x, parameters[0], [parameters[1:]])
        return -discrimination_reference.compute_log_likelihood(rates, different, same)

    result = cpbatch.run(
        synthetic_cohorts.simulate_homogeneous_cohort(synthetic_cohorts.ONE_PEAK, 3, trial_count=4),
        Settings(max_peaks=1, replicates=19),
    )
    for (fit, x, different, same, (peak,)), row in zip(
        list(synthetic_cohorts.iterate_models(result))[1::2], result.peaks.iter_rows(named=True), strict=True
    ):
        for field_index, name in enumerate(("height", "location", "width"), 1):
            for ci_bound in (row[f"{name}_low"], row[f"{name}_high"]):
                bounds = [(0.01, 0.5), (0.5, 0.999), (1, 130), (2.58, 64.5)]
                bounds[field_index] = (ci_bound, ci_bound)
                profile_fit = minimize(
                    compute_loss,
                    [fit["baseline"], *peak],
                    args=(x, different, same),
                    method="SLSQP",
                    bounds=bounds,
                )
                assert fit["log_likelihood"] + profile_fit.fun == pytest.approx(
                    1.9207 * (1 + 4 / fit["improvement"]), abs=0.04
                )


def test_intervals_contain_estimates_and_respect_bounds_and_peak_order():
    edge_listener = (POSITIONS, 2 * (abs(POSITIONS - 15) < 4), 2 * (abs(POSITIONS - 15) >= 4))
    result = cpbatch.run(
        [
            synthetic_cohorts.simulate_heterogeneous_cohort(45, seed=2),
            synthetic_cohorts.build_count_table([edge_listener]).with_columns(listener=pl.lit("edge")),
        ],
        Settings(replicates=39),
    )
    peaks = result.peaks.join(result.listeners.select("listener", "first_position", "last_position"), on="listener")
    assert peaks.filter(~pl.col("selected"))["location_low"].is_null().all()
    peaks = peaks.filter("selected")
    for name in validation.PEAK_PARAMETERS:
        assert peaks.select(pl.col(name).is_between(f"{name}_low", f"{name}_high").all(ignore_nulls=False)).item()
        assert (peaks[f"{name}_low"] < peaks[f"{name}_high"]).all()
    assert peaks.select(
        (
            (pl.col("first_position") <= pl.col("location_low")) & (pl.col("location_high") <= pl.col("last_position"))
        ).all()
    ).item()
    assert peaks.select(
        (pl.col("location_low") - pl.col("location_high").shift() > -0.01).over("listener").all()
    ).item()
    assert peaks.filter(listener="edge").select("width_low", "height_high").row(0) == pytest.approx((2.58, 1))


def test_p_fit_detects_item_effects_and_negative_peaks():
    assert validation.estimate_misfit_power(synthetic_cohorts.ONE_PEAK, 20, 8, 1.5) > 0.9
    assert (
        validation.estimate_misfit_power(discrimination_reference.compute_curve(POSITIONS, 0.6, [(0.25, 70, 8)]), 60)
        > 0.25
    )


@pytest.mark.parametrize("class_probabilities", [validation.FIRST_OR_BOTH, validation.EITHER])
def test_weak_peak_classification_accuracy_is_near_optimal(class_probabilities):
    metrics = validation.evaluate_cohorts(2, 300, class_probabilities, jobs=2)
    assert np.abs(metrics["error"]).max() < 0.07
    assert metrics["right"] > metrics["ideal"] - 0.03


def test_cohort_without_peaks_has_no_boundary():
    assert validation.evaluate_cohorts(10, 62, validation.PEAKLESS, baseline=0.4, slope=0.1)["peakless"] >= 0.9


def test_example_cohort_classes_match_ground_truth(example_result):
    truth = pl.read_parquet(PROJECT_ROOT / "data" / "cohort-truth.parquet").unique("listener", maintain_order=True)[
        "peaks"
    ]
    probabilities = example_result.listeners.select("^p_class_.*$").to_numpy()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert np.mean(probabilities.argmax(axis=1) == truth.to_numpy()) > 0.95
    assert example_result.classes["share"].to_list() == pytest.approx([21 / 62, 21 / 62, 20 / 62, 0], abs=0.03)
    assert example_result.boundaries.filter(boundary_set="1+2")["location"].to_list() == pytest.approx([53, 113], abs=3)


def test_classes_are_recovered_per_group_with_heterogeneous_designs(monkeypatch):
    monkeypatch.setattr("cpbatch.stats.curve_index._BLOCK_ROWS", 500)
    monkeypatch.setattr(classes, "MAX_LISTENERS", 25)
    monkeypatch.setattr(pooled, "_MAX_RESAMPLING_UNITS", 20)
    rng, listener_counts = np.random.default_rng(0), []
    for n in range(45):
        x, trials = np.sort(rng.uniform(200, 800, 60)), (3, 400)[n % 5 == 0]
        different = rng.binomial(trials, discrimination_reference.compute_curve(x, 0.2, [(0.8, 400, 40)] * (n % 2)))
        listener_counts.append((x, different, trials - different))
    cohort = synthetic_cohorts.build_count_table(listener_counts).with_columns(
        room=pl.when(pl.col("listener") < "L00005").then(1).otherwise(2)
    )
    result = cpbatch.run(cohort, Settings(replicates=39, max_peaks=2, by=("room",)))
    assert result.classes.select("room", "share").to_numpy().tolist() == [
        [2, pytest.approx(s, abs=0.04)] for s in (0.5, 0.5, 0)
    ]
    assert result.boundaries["location"].to_list() == pytest.approx([400], abs=10)
    assert result.listeners["p_class_0"].null_count() == 5
    assert result.summary().count("Too few listeners to estimate") == 1
    assert result.pooled_curves["different"].sum() == cohort.filter(room=2)["different"].sum()


def test_cohort_model_counts_plateau_as_one_boundary():
    result = cpbatch.run(
        synthetic_cohorts.simulate_homogeneous_cohort(synthetic_cohorts.build_plateau_rates(0.1, 0.9), 40),
        FAST_SETTINGS,
    )
    assert result.classes["share"][1] > 0.95
    assert result.pooled_fits.filter("selected").select("peaks", "shape").row(0) == (1, "broad")


@pytest.mark.parametrize(
    ("p", "trial_count", "peak_count"),
    [
        (np.array([0.1, 0.1, 0.9, 0.9, 0.1, 0.1, 0.1]), 40, 1),
        (discrimination_reference.compute_curve(np.arange(1.0, 41), 0.1, [(0.8, 15, 3), (0.8, 23.5, 3)]), 30, 2),
        (discrimination_reference.compute_curve(np.arange(2.0, 9), 0.1, [(0.9, 5, 2.5)]), 40, 1),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_shape_misfit_adds_no_spurious_cohort_boundary(p, trial_count, peak_count, seed):
    result = cpbatch.run(
        synthetic_cohorts.simulate_homogeneous_cohort(p, 30, trial_count, seed), Settings(replicates=99)
    )
    assert result.classes["share"][peak_count] > 0.9


def test_class_proportion_is_recovered_for_dispersed_and_rare_peaks():
    rng = np.random.default_rng(0)
    for locations in (np.linspace(10, 120, 40), [70] * 4):
        curves = [
            discrimination_reference.compute_curve(POSITIONS, 0.15, [(0.85, location, 6)]) for location in locations
        ] + [np.full(130, 0.15)] * (50 - len(locations))
        result = cpbatch.run(
            synthetic_cohorts.build_count_table([(POSITIONS, d, 2 - d) for d in rng.binomial(2, curves)]),
            Settings(replicates=99),
        )
        assert result.classes["share"][1] == pytest.approx(len(locations) / 50, abs=0.07)


def test_pooled_curve_detects_weak_peak_with_few_false_positives():
    assert min(validation.evaluate_pooled_curves(20, 20, 1)) >= 0.8
    assert validation.evaluate_pooled_curves(40, 20, 0)[0] >= 0.87


def test_single_listener_peak_is_not_selected_in_pooled_curve():
    outlier_listener = synthetic_cohorts.simulate_homogeneous_cohort(
        synthetic_cohorts.ONE_PEAK, 1, trial_count=200
    ).with_columns(listener=pl.lit("loud"))
    result = cpbatch.run(
        [
            synthetic_cohorts.simulate_homogeneous_cohort(synthetic_cohorts.build_linear_rates(0.3, 0.3), 12),
            outlier_listener,
        ],
        FAST_SETTINGS,
    )
    assert result.listeners.filter(listener="loud")["peaks"].item() == 1
    assert result.pooled_fits["selected"][0]


def test_order_effect_is_recovered_when_confounded_with_position(tmp_path):
    rng = np.random.default_rng(0)
    is_lower_first = rng.random((12, 400)) < np.repeat(np.linspace(0.1, 0.9, 20), 20)  # Confounded.
    position = np.tile(np.repeat(np.arange(20), 20), (12, 1))
    responses = rng.random(position.shape) < 0.1 + 0.03 * position + 0.1 * is_lower_first
    step = np.where(is_lower_first, 1, -1)
    columns = {
        "listener": np.indices(position.shape)[0],
        "stimulus1": position - step,
        "stimulus2": position + step,
        "different": responses,
    }
    trials = pl.DataFrame({name: values.ravel() for name, values in columns.items()})
    result = cpbatch.run(trials, FAST_SETTINGS)
    row = result.order.row(0, named=True)
    assert row["difference_low"] < 0.1 < row["difference_high"] < 0.16
    assert row["listeners"] == 12
    assert row["p_value"] < 0.05
    assert cpbatch.run(trials.rename({"stimulus1": "standard", "stimulus2": "deviant"}), FAST_SETTINGS).order.is_empty()
    cpbatch.check(trials).save(tmp_path / "clean.parquet")
    assert_same_tables(cpbatch.run(tmp_path / "clean.parquet", FAST_SETTINGS), result)


def test_contrasts_match_scipy():
    rng = np.random.default_rng(0)
    a, b = rng.normal(0, 1, 9), rng.normal(1, 2, 9)
    for actual, reference_test, permutation_type in (
        (
            contrasts.compute_weighted_contrast([a, b], np.array([-1.0, 1.0]), 20_000, rng),
            lambda a, b, axis=0: stats.ttest_ind(b, a, axis=axis, equal_var=False),
            "independent",
        ),
        (
            contrasts.compute_paired_contrast(b - a, 20_000, rng),
            lambda a, b, axis=0: stats.ttest_rel(b, a, axis=axis),
            "samples",
        ),
    ):
        assert (actual.low, actual.high) == pytest.approx(reference_test(a, b).confidence_interval())
        exact_test = stats.permutation_test(
            (a, b),
            lambda a, b, axis, test=reference_test: test(a, b, axis).statistic,
            permutation_type=permutation_type,
            n_resamples=np.inf,
        )
        assert actual.p_value == pytest.approx(exact_test.pvalue, abs=0.01)


def test_compare_detects_effects_within_and_between_listeners(run_cli, tmp_path):
    first_session, second_session = (
        synthetic_cohorts.simulate_homogeneous_cohort(
            discrimination_reference.compute_curve(POSITIONS, 0.15, [(0.8, location, 9)]), 10, seed=location
        )
        for location in (50, 60)
    )
    flat_session = synthetic_cohorts.simulate_homogeneous_cohort(synthetic_cohorts.build_linear_rates(0.3, 0.3), 10)
    trials = pl.concat(
        session_counts.with_columns(time=time)
        for time, session_counts in enumerate([first_session, second_session, flat_session])
    )
    trials.write_parquet(tmp_path / "in.parquet")
    assert "Does time matter?" in run_cli("run", "in.parquet", "--compare", "time", "--max-peaks=1").stdout
    between_trials = trials.with_columns(pl.col("listener") + pl.col("time").cast(pl.String))
    for result, design in (
        (cpbatch.load(tmp_path / "in-results"), "within"),
        (cpbatch.run(between_trials, Settings(compare="Time", max_peaks=1)), "between"),
    ):
        rows = {
            (row["measure"], row["level_a"], row["level_b"]): row for row in result.comparisons.iter_rows(named=True)
        }
        location_row, evidence_row = rows["location", "0", "1"], rows["evidence of a peak", "0", "2"]
        assert location_row["comparison"] == design
        assert location_row["difference_low"] < 10 < location_row["difference_high"]
        assert max(location_row["p_holm"], evidence_row["p_holm"]) < 0.05
        assert evidence_row["difference"] <= -0.9
        assert rows["evidence of a peak", "0", "1"]["p_value"] == 1
        assert rows["height", "0", "2"]["difference_high"] < 0


@pytest.mark.parametrize(
    ("column", "message"), [("simulated", "2 to 10"), ("absent", "Give --compare one"), ("position", "in use")]
)
def test_invalid_compare_column_raises_input_error(column, message):
    with pytest.raises(InputError) as error:
        cpbatch.run(EXAMPLE_PATH, Settings(compare=column))
    assert message in error.value.command_message
