"""Tests of boundary detection on curves outside the model family. `make validate` runs larger samples."""

import numpy as np
import polars as pl
import pytest

import boundary_validation as validation
import cpbatch
import discrimination_reference
import synthetic_cohorts
from conftest import EXAMPLE_PATH
from cpbatch import InputError, Settings
from cpbatch.experiments.discrimination.cohort.groups import split_display_groups
from cpbatch.experiments.discrimination.reporting.listener_figures import build_listener_plots
from cpbatch.experiments.discrimination.reporting.overview import GroupOverview
from cpbatch.stats.curve_index import add_curve_offsets

FAST_SETTINGS = Settings(replicates=199, restarts=8)
SHAPES = validation.SHAPES | validation.HELD_OUT_SHAPES


def build_expected_counts(rates, trial_count, listener_count=1):
    """Return a table of `listener_count` listeners whose counts are the rounded expectations under `rates`."""
    different = np.rint(np.multiply(rates, trial_count)).astype(int)
    return synthetic_cohorts.build_count_table(
        [(np.linspace(0, 1, len(rates)), different, trial_count - different)] * listener_count
    )


@pytest.mark.parametrize("name", SHAPES)
def test_boundary_overcount_rate_is_bounded(name):
    curve, true_count = SHAPES[name]
    for design in (*validation.DESIGNS, (9, 200)):
        boundary_counts = validation.simulate_boundary_counts(curve, design, 300)
        assert np.mean(boundary_counts > true_count) <= 0.11  # 8% plus two standard errors.


@pytest.mark.parametrize(
    ("name", "min_detection_rate"),
    [("clear peak", 0.97), ("shallow labeller", 0.83), ("peak on Weber", 0.92), ("weak peak", 0.4)],
)
def test_boundary_detection_rate_meets_minimum(name, min_detection_rate):
    for design in validation.DESIGNS[:2]:
        assert (
            np.mean(validation.simulate_boundary_counts(validation.PEAKED_SHAPES[name][0], design, 300) > 0)
            >= min_detection_rate
        )


def test_p_shape_matches_exhaustive_step_function_search():
    rng, trial_count = np.random.default_rng(0), 6
    different = np.array([1, 4, 2, 3, 2])
    p_shape = cpbatch.run(
        build_expected_counts(different / trial_count, trial_count), Settings(alpha=0.7, replicates=4999)
    ).fits["p_shape"][1]

    def compute_gain(counts):
        return discrimination_reference.fit_step_function(
            counts, trial_count - counts, 1
        ) - discrimination_reference.fit_step_function(counts, trial_count - counts, 0)

    # The best curve without an interior maximum rises once and is then constant.
    null_rates = np.array([1 / 6] + [11 / 24] * 4)
    best_log_likelihood = discrimination_reference.fit_step_function(different, trial_count - different, 0)
    assert discrimination_reference.compute_log_likelihood(
        null_rates, different, trial_count - different
    ) == pytest.approx(best_log_likelihood)
    observed_gain = compute_gain(different) - 1e-6
    expected_p_value = np.mean(
        [compute_gain(counts) >= observed_gain for counts in rng.binomial(trial_count, null_rates, (600, 5))]
    )
    assert p_shape == pytest.approx(expected_p_value, abs=0.04)


@pytest.mark.parametrize(("name", "location"), [("peak on Weber", 0.6), ("peak between anchors", 0.5)])
@pytest.mark.parametrize("position_count", [7, 11, 130])
def test_boundary_location_is_recovered_with_trend(name, location, position_count):
    curve = SHAPES[name][0]
    result = cpbatch.run(build_expected_counts(curve(np.linspace(0, 1, position_count)), 200), FAST_SETTINGS)
    (peak,) = result.peaks.filter("selected").rows(named=True)
    assert result.listeners["peaks"].item() == 1
    assert peak["location"] == pytest.approx(location, abs=0.02)
    assert peak["location_low"] <= location <= peak["location_high"]
    assert peak["height_low"] <= curve(location) <= peak["height_high"]
    nearby_rows = result.curves.filter((pl.col("position") - location).abs() < 0.2)
    assert (nearby_rows["fit"] - nearby_rows["different"] / 200).abs().max() < 0.04
    # The plotted curve equals the fitted one, and the paper's models keep their rows in `peaks`.
    (listener_plot,) = build_listener_plots(result, result.curves.lazy(), add_curve_offsets(result.listeners)).values()
    assert np.interp(result.curves["position"], *listener_plot.combined_plot.fit) == pytest.approx(
        result.curves["fit"], abs=0.02
    )
    assert result.peaks["peaks"].count() == result.fits["peaks"].sum()


def test_undecided_peak_appears_in_tables_summary_and_report(tmp_path):
    result = cpbatch.run(
        build_expected_counts(SHAPES["one easy end"][0](np.linspace(0, 1, 11)), 100),
        FAST_SETTINGS,
        output=tmp_path / "out",
    )
    assert result.listeners.select("peaks", "undecided", "shape").row(0) == (0, 1, "slope")
    assert result.peaks.filter("undecided")["location"].to_list() == [1]
    assert "Undecided: L00000 at 1.0" in result.summary()
    assert "undecided rise at 1.0" in cpbatch.write_report(tmp_path / "out").read_text("utf-8")


def test_second_peak_near_endpoint_is_selected_or_undecided():
    assert validation.estimate_second_peak_detection(100)[1] >= 0.92


def test_plateau_counts_as_one_boundary():
    result = cpbatch.run(
        synthetic_cohorts.simulate_homogeneous_cohort(
            synthetic_cohorts.build_plateau_rates(0.1, 0.9), 3, trial_count=40
        ),
        FAST_SETTINGS,
    )
    assert result.listeners.select("peaks", "shape").rows() == [(1, "broad")] * 3


def test_narrow_peak_between_positions_is_refitted_wider():
    result = cpbatch.run(build_expected_counts([0.2, 0.2, 0.45, 0.45, 0.2, 0.2], 100, listener_count=10), FAST_SETTINGS)
    assert result.peaks.filter(peaks=1)["height"].min() > 0.9
    for peaks in (result.peaks, result.pooled_peaks):
        peak = peaks.filter("selected").row(0, named=True)
        assert peak["height_low"] < 0.46 < peak["height"] < 0.6
        assert peak["height_high"] == 1
        assert peak["location"] == pytest.approx(0.5, abs=0.01)


def test_plotted_curves_stay_within_unit_interval():
    result = cpbatch.run(
        build_expected_counts([0, 0.1, 1, 1, 0.95, 1, 1, 0.1, 0, 0], 20, listener_count=8), FAST_SETTINGS
    )
    listeners = add_curve_offsets(result.listeners)
    plots = [*build_listener_plots(result, result.curves.lazy(), listeners)[0].models]
    plots.append(GroupOverview(result, result.curves.lazy(), split_display_groups(listeners, ())[0]).pooled_plot)
    assert all(0 <= plot.fit.rate.min() <= plot.fit.rate.max() <= 1 for plot in plots)


def test_interval_coverage_meets_minimum_on_coarse_designs():
    assert min(validation.estimate_coarse_coverage(7, 20, 120, trend=0.35)) >= 0.88
    assert min(validation.estimate_pooled_coverage(6, 15)) >= 0.9


@pytest.mark.parametrize(
    ("shape", "item_sd", "peak_location"), [("Weber", 0, 0.6), ("anchors", 0, 0.5), ("flat", 0.3, 0.45)]
)
def test_cohort_model_recovers_true_boundary_count(shape, item_sd, peak_location):
    for location in (None, peak_location):
        assert validation.estimate_cohort_accuracy(shape, (9, 20), 24, 4, location, item_sd)[1] >= 0.75


def test_shifted_plateaus_create_no_boundary_class():
    assert validation.estimate_cohort_accuracy("shelf", (9, 200), 24, 4, shift_sd=0.1)[1] == 1


def test_response_bias_creates_no_boundary_class():
    rng = np.random.default_rng(0)
    p = np.linspace(0.15, 1.9, 24)[:, None] * np.array([0.4, 0.36, 0.2, 0.17, 0.2])
    result = cpbatch.run(validation.simulate_count_table(p, 30, rng), FAST_SETTINGS)
    assert result.classes["share"][0] == 1
    assert result.pooled_peaks["selected"].sum() == 0
    assert "Undecided" in result.summary()


@pytest.mark.parametrize("outlier", [9999, -999])
def test_outlier_position_raises_input_error_with_working_filter(outlier):
    trials = pl.read_parquet(EXAMPLE_PATH).filter(pl.col("listener") < "sim04")
    trials_with_outlier = pl.concat([trials, trials[:1].with_columns(position=pl.lit(outlier, pl.Float64))])
    for operation in (
        lambda: cpbatch.run(trials_with_outlier, FAST_SETTINGS),
        lambda: cpbatch.check(trials_with_outlier).summary(),
    ):
        with pytest.raises(InputError, match=f"sim01 has position {outlier},") as error:
            operation()
    suggested_filter = error.value.command_message.split('"')[1]
    assert cpbatch.run(
        trials_with_outlier, FAST_SETTINGS, reading=cpbatch.Reading(where=[suggested_filter])
    ).fits.equals(cpbatch.run(trials, FAST_SETTINGS).fits)


def test_distant_cluster_raises_and_mild_outlier_keeps_min_width():
    clustered_positions = np.concatenate([synthetic_cohorts.POSITIONS[:40], 1000 + synthetic_cohorts.POSITIONS[:40]])
    with pytest.raises(InputError, match="position 1001, far from the others, which end at 40"):
        cpbatch.run(synthetic_cohorts.build_count_table([(clustered_positions, np.ones(80, int), np.ones(80, int))]))
    x = np.append(synthetic_cohorts.POSITIONS, 220)
    result = cpbatch.run(
        synthetic_cohorts.build_count_table([(x, 9 * (x == 60), 9 * (x != 60))]), Settings(fit_only=True, max_peaks=1)
    )
    assert result.peaks["width"].item() == pytest.approx(130 / 50)
