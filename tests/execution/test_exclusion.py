"""Tests of --exclude: group results equal those of an input without the excluded listeners."""

from dataclasses import replace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cpbatch
from conftest import TEST_DATA_DIRECTORY
from cpbatch import InputError, Settings
from cpbatch.reporting.exclusions import describe_exclusions
from cpbatch.reporting.html_renderer import render_html
from cpbatch.reporting.result import ReportSource
from cpbatch.reporting.svg_renderer import render_svg_figure

LISTENER_NUMBER = pl.col("listener").rank("dense").cast(pl.Int64)
CONDITIONS = ("age<22", "excluded=yes")
# The tables in which excluded listeners keep their rows.
LISTENER_TABLES = {"listeners", "fits", "peaks", "curves", "input"}
SIMULATORS = {
    "discrimination": lambda: cpbatch.simulate_discrimination(16, positions=15, repetitions=12).trials,
    "identification": lambda: cpbatch.simulate_identification(12).trials,
    "adaptation": lambda: cpbatch.simulate_adaptation(8, blocks=1).trials,
}
SETTINGS = {
    "discrimination": Settings(compare="group", max_peaks=1, replicates=39, boundary=8),
    "identification": Settings(compare="group"),
    "adaptation": Settings(covariate="age"),
}


def add_listener_columns(trials):
    """Add columns by which `CONDITIONS` exclude the first listener (who meets both) and the fourth."""
    return trials.with_columns(
        age=20 + LISTENER_NUMBER,
        group=pl.when(LISTENER_NUMBER % 2 == 0).then(pl.lit("a")).otherwise(pl.lit("b")),
        excluded=pl.when(LISTENER_NUMBER.is_in([1, 4])).then(pl.lit("yes")).otherwise(pl.lit("no")),
    )


def get_text(result):
    return " ".join(result.summary().split())


def read_report(result):
    source = ReportSource.from_result(result)
    return render_html("page.html", result, result.build_summary(), source.build_contents(()))


def list_group_charts(result):
    contents = ReportSource.from_result(result).build_contents(())
    charts = [*contents.lead_charts, *(chart for section in contents.sections for chart in section.charts)]
    return [render_svg_figure(chart.build_figure()) for chart in charts]


@pytest.mark.parametrize("experiment", SIMULATORS)
def test_group_results_equal_those_without_the_excluded_listeners(experiment):
    trials, settings = add_listener_columns(SIMULATORS[experiment]()), SETTINGS[experiment]
    result = cpbatch.run(trials, replace(settings, exclude=CONDITIONS))
    expected = cpbatch.run(trials.filter(excluded="no"), settings)
    assert result.listeners["excluded"][:5].to_list() == ["age<22", None, None, "excluded=yes", None]
    assert result.listeners["excluded_input"][0] == "yes" and result.listeners["listener"][0] in result.fits["listener"]
    for name in vars(result).keys() - {"record"}:
        table, expected_table = getattr(result, name), getattr(expected, name)
        if name in LISTENER_TABLES:
            table = table.filter(pl.col("listener").is_in(expected.listeners["listener"].implode()))
        columns = pl.exclude("left_out", "listeners_left_out")
        assert_frame_equal(table.select(columns), expected_table.select(columns))
    sentence = f"2 of {trials['listener'].n_unique()} listeners were excluded from the group results: 1 for age<22 and"
    assert sentence in get_text(result)
    if experiment != "identification":  # Its findings also state the count in `left_out`.
        assert result.build_summary().findings[:-1] == expected.build_summary().findings
    assert list_group_charts(result) == list_group_charts(expected)
    html = read_report(result)
    assert '<td class="notes">excluded for age&lt;22' in html and html.count(sentence.replace("<", "&lt;")) == 2


@pytest.mark.parametrize("experiment", SIMULATORS)
def test_excluding_every_listener_keeps_only_their_own_fits(experiment, tmp_path):
    trials = add_listener_columns(SIMULATORS[experiment]()).filter(pl.col("age") < 24)
    result = cpbatch.run(trials, replace(SETTINGS[experiment], exclude="trials>0"), output=tmp_path / "results")
    assert "3 of 3 listeners were excluded from the group results for trials>0. No listener remains" in get_text(result)
    assert result.fits["listener"].n_unique() == 3 and result.compared_values.is_empty()
    assert (tmp_path / "results" / "report.html").read_text().count('"notes">excluded for trials&gt;0') == 3


@pytest.fixture(scope="module")
def labelling_counts():
    """Two listeners in two blocks and sessions. In block 2 of session 1, A gives 6 of 20 wrong labels at the ends."""
    rows = [
        (listener, age, session, block, position, 10 - count, count)
        for listener, age in (("A", 30), ("007", None))
        for session in (1, 2)
        for block in (1, 2)
        for position, count in enumerate((2, 3, 6, 6) if (listener, session, block) == ("A", 1, 2) else (0, 2, 8, 10))
    ]
    table = pl.DataFrame(rows, ["listener", "age", "session", "block", "position", "b", "p"], orient="row")
    return table.unpivot(["b", "p"], index=table.columns[:5], variable_name="response", value_name="n")


def test_endpoint_accuracy_and_exclusion_span_compared_levels_only(labelling_counts):
    settings = Settings(by="session", compare="block", exclude="endpoint_accuracy<0.9")
    result = cpbatch.run(labelling_counts, settings)
    rows = result.listeners.filter(listener="A").sort("session", "block")
    assert rows["endpoint_accuracy"].to_list() == [34 / 40, 34 / 40, 1, 1]
    assert rows["excluded"].to_list() == ["endpoint_accuracy<0.9"] * 2 + [None] * 2
    assert describe_exclusions(result) == [
        "1 of 2 listeners was partly excluded from the group results for endpoint_accuracy<0.9."
    ]
    result = cpbatch.run(labelling_counts, replace(settings, by=(), exclude=["block=2", "age>99"]))
    assert result.listeners["excluded"].to_list() == ["block=2"] * 4
    assert describe_exclusions(result)[-1] == "No other listener was excluded for age>99."


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("age>=30", ["A"]),
        ("Age != 31", ["A"]),
        ("age=", ["007"]),
        ("listener=7", []),
        ("subject=007", ["007"]),
        ("listener~^A", ["A"]),
        ("status!=ok", []),
    ],
)
def test_conditions_have_the_syntax_of_where(labelling_counts, condition, expected):
    listeners = cpbatch.run(labelling_counts, Settings(exclude=condition, fit_only=True)).listeners
    assert listeners.drop_nulls("excluded")["listener"].to_list() == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("age", "write a column, then"),
        ("height>2", "listeners have no column 'height'"),
        ("excluded=yes", "listeners have no column 'excluded'"),
        ("trials<few", "'few' is not a number"),
        ("trials<1,250", "--exclude: 1,250 could be"),
        ("status>1", "status holds text"),
        ("status~(", "is not a regular expression"),
        ("listener>1", "listener sim1 has 'sim1'"),
        ("p_fit<0.05", "needs the tests that --fit-only"),
        ("advantage<0", "needs --boundary"),
        ("p_class_0>0.5", "estimated from the group"),
    ],
)
def test_invalid_condition_is_refused_before_fitting(condition, message, tmp_path):
    trials = pl.DataFrame({"listener": "sim1", "position": [1, 2], "different": 1, "same": 1})
    with pytest.raises(InputError) as error:
        cpbatch.run(trials, Settings(exclude=condition, fit_only=True), output=tmp_path / "results")
    assert message in error.value.command_message and not list(tmp_path.rglob("*.parquet"))


def test_missing_rate_counts_unanswered_trials():
    trials = pl.DataFrame({"listener": [*"AAAABBBB"], "position": [1, 2, 3, 4] * 2, "response": [*"bbppbb", None, "p"]})
    listeners = cpbatch.run(trials, Settings(exclude="missing_rate>0.2", fit_only=True)).listeners
    assert listeners["excluded"].to_list() == [None, "missing_rate>0.2"]


def test_exclude_condition_takes_precedence_over_reversed_status(labelling_counts):
    reversed_counts = labelling_counts.with_columns(listener="R" + pl.col("listener"), position=3 - pl.col("position"))
    settings, reading = Settings(exclude="listener=RA", fit_only=True), cpbatch.Reading(labels="b,p")
    assert describe_exclusions(cpbatch.run([labelling_counts, reversed_counts], settings, reading=reading)) == [
        "2 of 4 listeners were excluded from the group results: 1 for listener=RA and 1 for reversed labels."
    ]


def test_input_column_of_an_earlier_release_excludes_no_listener():
    result = cpbatch.load(TEST_DATA_DIRECTORY / "format-1")
    assert result.listeners["excluded"].is_null().all()
    with_input_column = replace(result, listeners=result.listeners.with_columns(excluded=pl.lit("no")))
    assert with_input_column.summary() == result.summary() and "excluded for" not in read_report(with_input_column)


def test_relate_omits_listeners_excluded_in_either_result():
    tasks = cpbatch.simulate_both(6)
    labelling, discrimination = map(add_listener_columns, (tasks.labelling, tasks.discrimination))
    settings = Settings(max_peaks=1, replicates=39)
    labels = cpbatch.run(labelling, Settings(exclude="age=21"))
    pairs = cpbatch.run(discrimination, replace(settings, exclude="age=24"))
    result = cpbatch.relate(labels, pairs)
    expected = cpbatch.relate(
        cpbatch.run(labelling.filter(excluded="no")), cpbatch.run(discrimination.filter(excluded="no"), settings)
    )
    assert_frame_equal(result.means, expected.means)
    assert_frame_equal(result.listeners.filter(pl.col("status") != "excluded"), expected.listeners)
    assert "1 for age=21 in labelling and 1 for age=24 in discrimination." in get_text(result)
    assert "excluded for age=24 in discrimination" in read_report(result)
    result = cpbatch.relate(labels, cpbatch.run(discrimination, replace(settings, exclude="age>21")))
    assert "No listener remains" in get_text(result) and "No listener remains" in read_report(result)


def test_condition_on_unknown_missing_rate_raises_input_error():
    counts = pl.DataFrame({"listener": "a", "position": [1, 2, 3], "different": 1, "same": 2})
    with pytest.raises(InputError, match="missing_rate is unknown"):
        cpbatch.run(counts, Settings(exclude="missing_rate>0.2"))
