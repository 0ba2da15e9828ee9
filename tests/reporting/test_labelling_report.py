"""Tests that identification's finding, figures and methods describe the population model."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import cpbatch
from conftest import PROJECT_ROOT
from cpbatch import Reading, Settings
from cpbatch.reporting.figure_spec import Line, Points
from cpbatch.reporting.result import ReportSource

LISTENER_NUMBER = pl.col("listener").str.slice(3).cast(int)
TRIALS = cpbatch.simulate_identification(16, seed=3).trials.with_columns(
    group=LISTENER_NUMBER % 2, age=20 + LISTENER_NUMBER * 7 % 11
)


def get_summary_text(result):
    return " ".join(result.summary(verbose=False).split())


def build_contents(result):
    return ReportSource.from_result(result).build_contents(())


def build_subplots(result, name):
    contents = build_contents(result)
    charts = [*contents.lead_charts, *(chart for section in contents.sections for chart in section.charts)]
    return next(chart for chart in charts if chart.name == name).build_figure().subplots


@pytest.fixture(scope="module")
def design_result():
    return cpbatch.run(TRIALS, Settings(compare="group", covariate="age", exclude="listener=sim01"))


def test_finding_reports_means_table(design_result):
    text = get_summary_text(design_result)
    for mean in design_result.means.iter_rows(named=True):
        assert "{location:.2f} (95% CI {location_low:.2f} to {location_high:.2f})".format(**mean) in text
        assert "{width:.2f} wide (95% CI {width_low:.2f} to {width_high:.2f})".format(**mean) in text
    assert "For 7 of the 8 listeners" in text and "1 of 16 listeners was excluded" in text
    assert "at the mean of age" in text
    assert not any(warning in text for warning in ("mean little", "guess", "converge", "mean boundary lies beyond"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"location": 108, "location_sd": 3, "width": 60}, "The mean boundary lies beyond an end"),
        ({"guessers": 1}, "hardly depend on position, so there is no boundary"),
        ({"guessers": 0.4}, "The width and the lapse rate are those of the others"),
    ],
)
def test_finding_warns_of_limited_estimates(options, expected):
    trials = cpbatch.simulate_identification(20, seed=1, **options).trials
    assert expected in get_summary_text(cpbatch.run(trials, reading=Reading(labels="b,p")))


def test_flat_group_has_no_location_in_table_or_figure():
    flat_response = pl.when(pl.int_range(pl.len()) % 2 == 0).then(pl.lit("b")).otherwise(pl.lit("p"))
    response = pl.when(LISTENER_NUMBER % 3 == 0).then(flat_response).otherwise("response")
    trials = TRIALS.sort("listener", "position").with_columns(response=response, group=LISTENER_NUMBER % 3)
    result = cpbatch.run(trials, Settings(compare="group"))
    assert "0 5 of 5 flat 1 6 of 6" in get_summary_text(result)
    marks = build_subplots(result, "comparison")[0].marks
    assert [mark.x for mark in marks if isinstance(mark, Points) and mark.label] == [1.2, 2.2]


def test_small_rise_of_population_curve_is_reported(design_result):
    fit = pl.when(group=1).then(0.4 + 0.2 * pl.col("fit")).otherwise("fit")
    result = replace(design_result, mean_curves=design_result.mean_curves.with_columns(fit=fit))
    assert "(group 1), so the boundary's location and width mean little" in get_summary_text(result)


def test_nonconvergence_is_reported_for_its_group(design_result):
    result = replace(design_result, means=design_result.means.with_columns(converged=pl.col("group") == 0))
    assert "did not converge (group 1)" in get_summary_text(result)
    assert "did not converge" in build_contents(result).methods


@pytest.mark.parametrize("name", ["comparison", "boundaries"])
def test_figures_plot_model_means_and_omit_excluded_listeners(design_result, name):
    points = [mark for mark in build_subplots(design_result, name)[0].marks if isinstance(mark, Points)]
    assert [mark.y for mark in points if mark.label] == design_result.means["location"].to_list()
    own_locations = np.concatenate([mark.y for mark in points if not mark.label])
    assert sorted(own_locations) == sorted(design_result.fits.filter(pl.col("listener") != "sim01")["location"])


def test_figures_plot_population_curve_and_model_slope(design_result):
    line = next(mark for mark in build_subplots(design_result, "means")[0].marks if isinstance(mark, Line))
    curve = design_result.mean_curves.filter(group=0, label="p")
    assert np.interp(curve["position"], line.x, line.y) == pytest.approx(curve["fit"].to_numpy())
    line = build_subplots(design_result, "covariate age")[0].marks[-1]
    slope = design_result.effects.filter(measure="location", term="age")["estimate"].item()
    assert np.ptp(line.x) * slope == pytest.approx(line.y[1] - line.y[0])
    assert sum(len(subplot.marks) for subplot in build_subplots(design_result, "curves")) == 15


def test_methods_name_bins_items_and_joint_tests(design_result):
    trial = pl.int_range(pl.len()).over("listener") * 7 % 90
    trials = TRIALS.with_columns(trial=trial, word=(trial % 4).cast(pl.String) + "w", group=LISTENER_NUMBER % 3)
    methods = build_contents(cpbatch.run(trials, Settings(compare="group", covariate="trial", item="word"))).methods
    simple_methods = build_contents(design_result).methods
    for phrase in ("cut into 6 bins", "jackknife over items (word)", "tested jointly"):
        assert phrase in methods and phrase not in simple_methods
    assert "fitted twice" in simple_methods and "1 of 16 listeners was excluded" in simple_methods


def test_single_listener_finding_reports_own_fit():
    result = cpbatch.run(TRIALS.filter(listener="sim02"))
    fit_text = "{location:.2f} (95% CI {location_low:.2f} to {location_high:.2f})"
    assert fit_text.format(**result.fits.row(0, named=True)) in get_summary_text(result)
    assert "population model" not in build_contents(result).methods


def test_hz_estimate_is_followed_by_its_own_interval():
    result = cpbatch.run(TRIALS.with_columns(position=400 + 30 * pl.col("position")), reading=Reading(hz_to="mel"))
    expected = (
        "{location:.1f} mel (95% CI {location_low:.1f} to {location_high:.1f}) = "
        "{location_hz:.0f} Hz ({location_low_hz:.0f} to {location_high_hz:.0f})"
    )
    assert expected.format(**result.means.row(0, named=True)) in get_summary_text(result)


def test_stored_result_keeps_description_of_averaged_fits():
    result = cpbatch.load(PROJECT_ROOT / "tests" / "data" / "format-1-identification")
    contents = build_contents(result)
    assert "All 6 listeners show a boundary" in result.summary() and "were averaged" in contents.methods
    assert "population" not in result.summary() + contents.methods + contents.lead_charts[0].caption
