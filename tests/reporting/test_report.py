"""Tests of report and figure contents, edge-case cohorts and the lifecycle of report.html."""

import html
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from scipy import stats

import cpbatch
import discrimination_reference
import synthetic_cohorts
from conftest import EXAMPLE_PATH, PROJECT_ROOT, TEST_DATA_DIRECTORY
from cpbatch import InputError, Reading, Settings
from cpbatch.api.report import write_report_files
from cpbatch.experiments.adaptation.fitting.fits import predict_first_response
from cpbatch.experiments.adaptation.input.trials import accumulate_exposure, build_arrays, select_test_trials
from cpbatch.experiments.adaptation.reporting import plot_data
from cpbatch.experiments.discrimination.cohort.groups import split_groups
from cpbatch.experiments.discrimination.reporting import findings, listener_figures
from cpbatch.experiments.discrimination.reporting.overview import GroupOverview
from cpbatch.reporting.figure_spec import Points
from cpbatch.reporting.result import ReportSource
from cpbatch.stats import curve_index

FAST_SETTINGS = {"replicates": 19, "max_peaks": 2, "restarts": 8}
SAMPLE_TRIALS = pl.read_parquet(EXAMPLE_PATH).filter(pl.col("listener") < "sim04")


def read_page_text(path):
    """Return the visible text of the HTML file at `path`, with whitespace normalised."""
    page = re.sub(r"(?s)<(style|script|svg).*?</\1>", "", path.read_text())
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def render_page_text(result, tmp_path, **options):
    return read_page_text(cpbatch.write_report(result, tmp_path / "page.html", **options))


def test_example_report_has_ordered_sections_and_all_fits(example_result, tmp_path):
    text = render_page_text(example_result, tmp_path)
    assert (tmp_path / "page.html").stat().st_size < 5e6
    assert f"Tested singly, {(example_result.listeners['peaks'] > 0).sum()} show one" in text
    expected_sections = [
        "These data are simulated",
        "The cohort",
        "The listeners",
        "What was read",
        "up to 999 simulated",
    ]
    offsets = [text.index(section) for section in expected_sections]
    assert offsets == sorted(offsets)
    assert not re.search("(?i)no peak", text)
    for fit in example_result.fits.filter(pl.col("peaks") > 0).iter_rows(named=True):
        assert f"{fit['peaks']}-peak model {fit['log_likelihood']:.3f} {fit['improvement']:+.3f}" in text
    assert "have a category boundary" in example_result._repr_html_()


def test_model_curves_match_their_parameter_estimates(example_result):
    listeners = curve_index.add_curve_offsets(example_result.listeners)[[40, 5, 17]]
    plots_by_row = listener_figures.build_listener_plots(example_result, example_result.curves.lazy(), listeners)
    for row, plots in plots_by_row.items():
        listener_id = example_result.listeners["listener"][row]
        assert plots.title == f"Listener {listener_id}"
        (selected_plot,) = (plot for plot in plots.models if plot.selected)
        assert (
            selected_plot.locations
            == example_result.peaks.filter("selected", listener=listener_id)["location"].to_list()
        )
        for peak_count, plot in enumerate(plots.models[:4]):
            peaks = (
                example_result.peaks.filter(listener=listener_id, peaks=peak_count)
                .select("height", "location", "width")
                .rows()
            )
            baseline = example_result.fits.filter(listener=listener_id, peaks=peak_count)["baseline"].item()
            assert plot.fit.rate == pytest.approx(discrimination_reference.compute_curve(plot.fit.x, baseline, peaks))
            assert plot.smoothed_fit.rate == pytest.approx(
                example_result.model_curves(listener_id, peak_count)["smoothed_fit"].to_numpy()
            )
            assert plot.locations == [location for _, location, _ in peaks]


def test_heat_map_rows_match_listener_curves(example_result, monkeypatch):
    monkeypatch.setattr(curve_index, "_BLOCK_ROWS", 1000)
    group = GroupOverview(
        example_result,
        example_result.curves.lazy(),
        split_groups(curve_index.add_curve_offsets(example_result.listeners), ())[0],
    )
    for name, row in zip(group.ranked_members["listener"], group.heat_map_values, strict=True):
        assert list(dict.fromkeys(row)) == example_result.curves.filter(listener=name)["smoothed"].to_list()
    assert group.boundaries.filter(peaks=1)["location"].is_sorted()


def test_report_contains_text_summary(example_result, tmp_path):
    text, summary_blocks = render_page_text(example_result, tmp_path), example_result.summary().split("\n\n")
    omitted_blocks = [block for block in summary_blocks[1:] if " ".join(block.split()) not in text]
    assert [block.split()[0] for block in omitted_blocks] == ["location", "Log-likelihood", "*"]
    assert "Biometrika, 78(2), 301–304" in text


def test_brief_summary_fits_20_lines_and_starts_report(example_result, tmp_path):
    brief_text, text = example_result.summary(verbose=False), render_page_text(example_result, tmp_path)
    assert len(brief_text.splitlines()) <= 20 and "Table 1" not in brief_text
    assert example_result.summary().startswith(brief_text)
    assert " ".join(brief_text.split("\n\n")[1].split()) in text[: text.index("The cohort")]
    assert f"An estimated {1 - example_result.classes['share'][0]:.0%} of the 62" in brief_text
    for name, location in example_result.peaks.filter("undecided").select("listener", "location").iter_rows():
        assert f"{name} at {location:.1f}" in text and f"{name} at {location:.1f}" in " ".join(brief_text.split())


@pytest.mark.parametrize(("count", "rank"), [(5, None), (6, 1), (10, 2), (20, 6), (100, 40)])
def test_median_interval_uses_sign_test_ranks(count, rank):
    ci_bounds = (rank, count + 1 - rank) if rank else (None, None)
    assert findings._estimate_median(np.arange(count, 0.0, -1)) == ((count + 1) / 2, *ci_bounds)


def test_verbose_summary_lists_all_undecided_rises(example_result):
    long_ids = pl.col("listener") + "_in_the_quiet_booth_on_the_second_day"
    result = replace(
        example_result,
        **{name: getattr(example_result, name).with_columns(long_ids) for name in ("listeners", "fits", "peaks")},
    )
    brief_text, verbose_text = (" ".join(result.summary(verbose).split()) for verbose in (False, True))
    rises = [
        f"{name} at {location:.1f}"
        for name, location in result.peaks.filter("undecided").select("listener", "location").rows()
    ]
    assert all(rise in verbose_text for rise in rises)
    assert f"and {sum(rise not in brief_text for rise in rises)} more" in brief_text


def test_axis_label_persists_without_triggering_reanalysis(tmp_path):
    report_path, settings = tmp_path / "report.html", Settings(**FAST_SETTINGS)
    cpbatch.run_to_folder(SAMPLE_TRIALS, tmp_path, settings, shard="0/1", axis="F1 step")
    cpbatch.merge(tmp_path)
    assert "at F1 step " in read_page_text(report_path)
    result = cpbatch.run(SAMPLE_TRIALS, settings, output=tmp_path, axis="VOT (ms)", progress=pytest.fail)
    assert " ms" in result.summary(verbose=False) and ">VOT (ms)<" in report_path.read_text()
    cpbatch.run(SAMPLE_TRIALS, settings, output=tmp_path, progress=pytest.fail)
    assert ">Tone<" in cpbatch.write_report(tmp_path, axis="Tone").read_text()
    assert ">VOT (ms)<" in cpbatch.write_report(tmp_path).read_text()
    report_path.write_text(report_path.read_text() + "user edit")
    cpbatch.run(SAMPLE_TRIALS, settings, output=tmp_path, axis="Other", progress=pytest.fail)
    assert report_path.read_text().endswith("user edit")


def test_comparison_figures_match_result_tables():
    reading = Reading(different="d", name_pattern=r"(?P<group>[a-z]+)_(?P<listener>sim\d+)")
    result = cpbatch.run(
        PROJECT_ROOT / "data" / "tutorial", Settings(compare="group", **FAST_SETTINGS), reading=reading
    )
    (means,), comparison = (
        chart.build_figure().subplots for chart in ReportSource.from_result(result).build_contents(()).lead_charts
    )
    assert [label for _, label in means.x.ticks][:2] == ["0–10", "5–15"]
    native_curves = result.curves.join(result.listeners.filter(group="native"), on="listener", how="semi").sort(
        "listener", "position"
    )
    rates = (
        (native_curves["different"] / (native_curves["different"] + native_curves["same"])).to_numpy().reshape(10, 11)
    )
    low, high = stats.ttest_1samp(rates, 0).confidence_interval()
    intervals, points = means.marks[-2:]
    assert points.label == "group native (n = 10)" and points.y == pytest.approx(rates.mean(axis=0))
    assert (intervals.y, intervals.y_end) == (pytest.approx(low.clip(0, 1)), pytest.approx(high.clip(0, 1)))
    peak = result.compared_peaks.filter("selected", group="native")["location"].item()
    assert means.marks[1].x[np.argmax(means.marks[1].y)] == pytest.approx(peak)
    for subplot, measure in zip(comparison, ("location", "height", "width", "baseline"), strict=True):
        plotted_means = [float(mark.y) for mark in subplot.marks if isinstance(mark, Points) and mark.label]
        assert plotted_means == pytest.approx(
            result.comparisons.filter(measure=measure).select("mean_a", "mean_b").row(0)
        )


def test_report_file_is_created_and_removed_with_run_options(tmp_path):
    report_path, settings = tmp_path / "report.html", Settings(**FAST_SETTINGS)
    cpbatch.run(SAMPLE_TRIALS, settings, output=tmp_path, report=False)
    assert not report_path.exists()
    cpbatch.run(SAMPLE_TRIALS, settings, output=tmp_path, progress=pytest.fail)
    assert "3 simulated listeners" in read_page_text(report_path)
    cpbatch.run(SAMPLE_TRIALS, Settings(fit_only=True), output=tmp_path, overwrite=True)
    assert not report_path.exists()
    assert "With --fit-only no listener is tested" in read_page_text(cpbatch.write_report(tmp_path))


def test_user_report_file_is_not_overwritten(tmp_path):
    report_path = tmp_path / "report.html"
    report_path.write_text("user content")
    with pytest.raises(InputError, match="not written by cpbatch"):
        cpbatch.run(SAMPLE_TRIALS, output=tmp_path, overwrite=True, progress=pytest.fail)
    cpbatch.run(SAMPLE_TRIALS, Settings(**FAST_SETTINGS), output=tmp_path, overwrite=True, report=False)
    with pytest.raises(InputError, match=r"not a report that cpbatch wrote.* with `output`\.$") as error:
        cpbatch.write_report(tmp_path)
    assert error.value.command_message.endswith("choose another name with -o.")
    assert report_path.read_text() == "user content"


def test_report_is_written_by_merge_and_not_by_shard(tmp_path):
    cpbatch.run_to_folder(SAMPLE_TRIALS, tmp_path, Settings(**FAST_SETTINGS), shard="0/1")
    cpbatch.merge(tmp_path, report=False)
    cpbatch.run_to_folder(SAMPLE_TRIALS, tmp_path, Settings(**FAST_SETTINGS), shard="0/1")
    assert not (tmp_path / "report.html").exists()
    cpbatch.merge(tmp_path)
    assert "up to 19 simulated" in read_page_text(tmp_path / "report.html")


def test_html_report_does_not_import_matplotlib(tmp_path):
    SAMPLE_TRIALS.write_parquet(tmp_path / "sample.parquet")
    arguments = [sys.executable, "-X", "importtime", "-m", "cpbatch_cli", "run", "sample.parquet", "--max-peaks=1"]
    imports = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "jinja2" in imports and "matplotlib" not in imports
    assert (tmp_path / "sample-results" / "report.html").exists()


def test_figure_files_escape_listener_ids(run_cli, tmp_path):
    names = {"sim02": "$x_1$", "sim03": "../<b>&"}
    trials = SAMPLE_TRIALS.with_columns(pl.col("listener").replace(names))
    result = cpbatch.run(trials, Settings(**FAST_SETTINGS), output=tmp_path / "out", report=False)
    run_cli("report", "out", "--figures", "figures", "--format", "svg", "--listener", "$x_1$")
    files = {path.stem: path for path in (tmp_path / "figures").glob("*.svg")}
    assert files.keys() == {"means", "heat-map", "boundaries", "classes", "data", "models", "overview", "listener-x_1"}
    texts = {text.strip() for text in ElementTree.parse(files["boundaries"]).getroot().itertext()}
    assert {*names.values(), "Simulated data"} < texts
    with pytest.raises(InputError, match="overwrite") as error:
        write_report_files(tmp_path / "out", figure_directory=tmp_path / "figures", format="svg")
    assert "--overwrite" in error.value.command_message
    result.figures()["listener-..-b"].savefig(tmp_path / "custom.svg")
    assert "Listener ../<b>& (simulated data)" in ElementTree.parse(tmp_path / "custom.svg").getroot().itertext()
    with pytest.raises(InputError, match=r"^`listeners='unknown'`: there is no such listener") as error:
        result.figures(["unknown"])
    assert error.value.command_message.startswith("--listener unknown: there is no such listener.")


def test_large_cohort_report_describes_listener_sample(tmp_path):
    result = cpbatch.run(
        synthetic_cohorts.simulate_homogeneous_cohort(synthetic_cohorts.ONE_PEAK[::10], 1100, trial_count=8),
        Settings(fit_only=True, max_peaks=1),
    )
    text = render_page_text(result, tmp_path, listeners=["L00003"])
    assert "121 of the 1,100 listeners are shown: 1 on request" in text
    assert "mean of about 4 neighbours" in text
    displayed_ids = re.findall(r"L\d{5}(?= 104)", text)
    assert (len(displayed_ids), displayed_ids[0], displayed_ids[-1]) == (121, "L00003", "L01095")


def test_report_renders_every_listener_status_and_design(tmp_path):
    x, dense_x = np.arange(1.0, 9), np.arange(300.0)
    edge_cases = [
        (x, 0 * x, 0 * x + 2),
        (x, 0 * x + 2, 0 * x),
        ([3.0], [1], [1]),
        (x[:3], x[:3], x[:3]),
        (x, 0 * x, 0 * x),
    ]
    result = cpbatch.run(
        synthetic_cohorts.build_count_table([*edge_cases, (dense_x, dense_x // 100 % 2, 1 - dense_x // 100 % 2)]),
        Settings(**FAST_SETTINGS),
    )
    text = render_page_text(result, tmp_path)
    assert result.listeners["status"].n_unique() == 6
    for name, trials, status in result.listeners.select("listener", "trials", "status").head(5).iter_rows():
        assert f"{name} {trials} {status}" in text
    assert "simulated listener" not in text and "in 260 bins" in text
    single_result = cpbatch.run(synthetic_cohorts.build_count_table(edge_cases[2:3]))
    assert "no listener is tested" in render_page_text(single_result, tmp_path)


def test_untested_groups_are_excluded_from_group_count(tmp_path):
    x = np.arange(1.0, 9)
    trials = synthetic_cohorts.build_count_table([(x, 0 * x + 2, 0 * x + 2), ([3.0], [1], [1]), ([4.0], [1], [1])])
    result = cpbatch.run(
        trials.with_columns(room="room " + pl.col("listener")), Settings(by=("room",), **FAST_SETTINGS)
    )
    assert "no evidence of a category boundary in the 1 group that could be tested" in render_page_text(
        result, tmp_path
    )
    assert not re.search(r"</h3>\s*<h3>", (tmp_path / "page.html").read_text())


def test_single_listener_report_omits_group_intervals(tmp_path):
    simulation = cpbatch.simulate_both(1)
    label_result = cpbatch.run(simulation.labelling)
    pair_result = cpbatch.run(simulation.discrimination, Settings(**FAST_SETTINGS))
    for result in (
        label_result,
        pair_result,
        cpbatch.relate(label_result, pair_result),
        TEST_DATA_DIRECTORY / "format-1-adaptation",
    ):
        assert "95% confidence intervals" not in render_page_text(result, tmp_path, overwrite=True)


def test_group_comparison_reports_hz_equivalents(tmp_path):
    low = 280 + 3 * pl.col("position")
    trials = pl.read_parquet(EXAMPLE_PATH).filter(pl.col("listener") < "sim09").with_columns(stimulus1=low)
    trials = trials.with_columns(stimulus2=low * 1.1 + 30, age=pl.col("listener") < "sim05").drop("position")
    settings = Settings(by=("age",), compare="age", **FAST_SETTINGS)
    result = cpbatch.run(trials, settings, reading=Reading(hz_to="erb"))
    text = render_page_text(result, tmp_path)
    assert re.search(r"age True: There is evidence .* erb = \d+ Hz", text)
    assert "Does age matter?" in text and "location in Hz" in text
    axes = result.figures()["heat-map-age-True"].axes[0]
    assert (axes.get_xlabel(), axes.child_axes[0].get_xlabel()) == ("Position (erb)", "Hz")


def test_format_1_report_includes_every_distance(tmp_path):
    text = render_page_text(TEST_DATA_DIRECTORY / "format-1", tmp_path)
    for distance in cpbatch.load(TEST_DATA_DIRECTORY / "format-1").listeners["distance"].unique():
        assert f"distance {distance:g}:" in text


@pytest.fixture(scope="module", params=["ms", "log"])
def adaptation_result(request):
    trials = cpbatch.simulate_adaptation(8, blocks=2, lapse=0.1).trials
    return cpbatch.run(trials, Settings(vot_scale=request.param, fit_only=request.param == "log"))


def test_adaptation_predictions_match_reported_log_likelihood(adaptation_result):
    settings = adaptation_result.record.settings
    test_trials = select_test_trials(accumulate_exposure(adaptation_result.input, settings)).lazy()
    for fit in adaptation_result.models.iter_rows(named=True):
        arrays = build_arrays(test_trials, pl.DataFrame({"test_stop": [fit["test_stop"]]}), settings)
        p = predict_first_response(arrays, fit, settings)
        assert (arrays.response_counts * np.log([p, 1 - p]).T).sum() == pytest.approx(fit["log_likelihood"], abs=0.01)


def test_binned_choices_include_every_trial(adaptation_result, monkeypatch):
    monkeypatch.setattr(plot_data, "_LISTENERS_PER_SCAN", 3)
    choices = plot_data.bin_group_choices(
        adaptation_result.input.lazy(),
        adaptation_result.listeners,
        adaptation_result.models,
        adaptation_result.record.settings,
    )
    test_trials = adaptation_result.input.drop_nulls("response")
    for (stop, condition), condition_trials in test_trials.group_by("stop", "condition"):
        bins = choices.bins.filter(test_stop=stop, condition=condition)
        assert bins["trials"].sum() == condition_trials.height
        assert bins["trials"].dot(bins["first"]) == pytest.approx((condition_trials["response"] == 1).sum())
        assert bins["trials"].dot(bins["x"]) == pytest.approx(
            (condition_trials["vot1"] / condition_trials["vot2"]).log().sum()
        )
    (stop, listener_id), rates = next(iter(choices.listeners.group_by("test_stop", "listener")))
    responses = test_trials.filter(listener=listener_id, stop=stop)
    assert rates["first"].min() <= (responses["response"] == 1).mean() <= rates["first"].max()
    assert choices.exposed_stops == {("p", "t"), ("p", "k"), ("k", "p"), ("k", "t")}


def test_listener_figure_matches_listener_responses_and_fit(adaptation_result):
    settings, series = adaptation_result.record.settings, adaptation_result.listeners.select("listener", "test_stop")
    fits = series.join(
        adaptation_result.fits.filter(model="covariance"), on=series.columns, maintain_order="left"
    ).to_dicts()
    test_trials = select_test_trials(accumulate_exposure(adaptation_result.input, settings)).lazy()
    listener_bins = plot_data.bin_listener_choices(adaptation_result.input, series, fits, "ratio", settings)
    for index, (bins, fit) in enumerate(zip(listener_bins, fits, strict=True)):
        arrays = build_arrays(test_trials, series[index], settings)
        assert bins["trials"].dot(bins["first"]) == pytest.approx(adaptation_result.listeners["first_responses"][index])
        assert bins["trials"].dot(bins["fit"]) == pytest.approx(
            arrays.response_counts.sum(1) @ predict_first_response(arrays, fit, settings)
        )
    points = adaptation_result.figures()["listener-{}-{}".format(*series.row(-1))].axes[0].lines[1]
    assert points.get_ydata() == pytest.approx(listener_bins[-1]["first"].to_numpy())


def test_adaptation_report_from_directory_matches_in_memory_report(tmp_path):
    result = cpbatch.run(cpbatch.simulate_adaptation(16, blocks=2).trials, output=tmp_path / "out")
    text = read_page_text(tmp_path / "out" / "report.html")
    assert "(1 + VOT | listener) + (1 | word)" in text
    for fit in result.fits.iter_rows(named=True):
        assert f"{fit['model']} {fit['bic']:.1f}" in text
    assert text == render_page_text(result, tmp_path)


def test_adaptation_report_contains_expected_figures_and_statistics(adaptation_result, tmp_path):
    text, figures = render_page_text(adaptation_result, tmp_path), adaptation_result.figures()
    assert list(figures)[:6] == ["means", "choices", "beliefs", "population", "bic", "d-prime"]
    assert ("they chose the longer token" in text) == bool(adaptation_result.cohort.height)
    for term in adaptation_result.regression.filter(predictor="ratio").iter_rows(named=True):
        assert f"{term['estimate']:z.2f} {term['se']:.2f} {term['z']:.2f}" in text
    for row in adaptation_result.cohort.iter_rows(named=True):
        points = 100 * (row["longer_after_long"] - row["longer_after_short"])
        assert f"a difference of {points:z.0f} percentage points (95% CI" in text
    assert len({axes.get_xlim() for axes in figures["bic"].axes}) == 1
    belief_axes = figures["beliefs"].axes[0]
    (prior, *_, long), (_, *_, short) = (line.get_ydata() for line in belief_axes.lines[::2])
    assert "unheard /p/" in " ".join(belief_axes.get_title().split())
    assert 30 < short < 80 < prior < 90 < long < 130  # In ms for both VOT scales.


@pytest.mark.parametrize("position_count", [300, 301])
def test_methods_mention_binning_only_above_300_positions(tmp_path, position_count):
    trials = cpbatch.simulate_discrimination(2, positions=position_count).trials
    cpbatch.run(trials, cpbatch.Settings(replicates=19, max_peaks=1), output=tmp_path)
    assert ("pooled answers in bins" in (tmp_path / "report.html").read_text("utf-8")) == (position_count > 300)
