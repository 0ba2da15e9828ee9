"""Tests that all input forms give the same result, and that invalid input raises an error with location and cause."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import cpbatch
from conftest import EXAMPLE_PATH, TEST_DATA_DIRECTORY, assert_same_tables
from cpbatch import Settings
from sample_data import FAST_SETTINGS, IS_DIFFERENT, expect_input_error

TRIALS = (
    pl.read_parquet(EXAMPLE_PATH).head(520).drop("simulated").with_columns(pl.col("listener").str.replace("sim", "0"))
)

INPUT_FORMS = {
    "response": TRIALS,
    "booleans": TRIALS.select("listener", "position", different=IS_DIFFERENT),
    "ones and zeros": TRIALS.select("listener", "position", different=IS_DIFFERENT.cast(pl.Int8)),
    "floats": TRIALS.select("listener", pl.col("position").cast(pl.Float32), different=IS_DIFFERENT.cast(pl.Float64)),
    "counts": TRIALS.group_by("listener", "position").agg(different=IS_DIFFERENT.sum(), same=(~IS_DIFFERENT).sum()),
    "counts per trial": TRIALS.select("listener", "position", different=IS_DIFFERENT * 1, same=~IS_DIFFERENT * 1),
    "categories": TRIALS.cast({"listener": pl.Categorical, "response": pl.Enum(["same", "different"])}),
    "mixed case and padding": TRIALS.select(
        (pl.col("listener") + " ").alias(" Listener"),
        pl.col("position").alias("POSITION"),
        Response=" " + pl.col("response").str.to_titlecase(),
    ),
}


@pytest.fixture(scope="module")
def expected():
    return cpbatch.run(TRIALS, FAST_SETTINGS)


@pytest.fixture
def run_csv(tmp_path):
    def write_and_run(text, settings=FAST_SETTINGS):
        (tmp_path / "in.csv").write_bytes(text.encode())
        return cpbatch.run(tmp_path / "in.csv", settings)

    return write_and_run


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_input_forms_and_formats_give_identical_results(form, expected, tmp_path, run_csv):
    INPUT_FORMS[form].write_parquet(tmp_path / "in [1].parquet")
    assert_same_tables(cpbatch.run(tmp_path / "in [1].parquet", FAST_SETTINGS), expected)
    assert_same_tables(run_csv(INPUT_FORMS[form].write_csv()), expected)
    assert expected.listeners["listener"].to_list() == ["001", "002"]


def test_in_memory_tables_give_identical_results(expected):
    for table in (TRIALS.lazy(), TRIALS.to_arrow(), pd.DataFrame(TRIALS.to_dict(as_series=False))):
        assert_same_tables(cpbatch.run(table, FAST_SETTINGS), expected)


def replace_missing_rates(result, rates):
    return replace(result, listeners=result.listeners.with_columns(missing_rate=pl.Series(rates)))


def test_inputs_are_concatenated_and_repeated_path_is_read_once(expected, tmp_path):
    TRIALS.head(300).write_csv(tmp_path / "a.csv")
    inputs = [tmp_path / "a.csv", INPUT_FORMS["counts per trial"].tail(220), tmp_path / "." / "a.csv"]
    # The second listener has rows of counts, which do not record missed trials.
    assert_same_tables(cpbatch.run(inputs, FAST_SETTINGS), replace_missing_rates(expected, [0.0, None]))


def test_line_endings_bom_and_empty_rows_do_not_change_results(expected, run_csv):
    lines = TRIALS.write_csv().splitlines()
    for line_ending in ("\r\n", "\r"):
        result = run_csv("\ufeff" + line_ending.join([*lines[:9], "", ",,", "001,5,", "001,,NA", *lines[9:]]))
        # Of the two rows without an answer, only one has a position.
        assert_same_tables(result, replace_missing_rates(expected, [1 / 261, 0.0]))
        assert result.record.rows == {"used": 520, "no answer": 2, "empty": 2}
        assert "Left out: 2 rows (no answer), 2 rows (empty)." in result.summary()


def test_position_and_distance_are_derived_from_stimuli(expected):
    half_distance = pl.Series([0.45, -0.45] * 260)
    pairs = TRIALS.select(
        "listener",
        "response",
        stimulus1=pl.col("position") - half_distance,
        stimulus2=pl.col("position") + half_distance,
    )
    result = cpbatch.run(pairs, FAST_SETTINGS)
    assert result.listeners["distance"].to_list() == [0.9, 0.9]
    np.testing.assert_allclose(result.fits["log_likelihood"], expected.fits["log_likelihood"], atol=1e-6)


def test_saved_input_reproduces_results():
    unanswered_trials = pl.DataFrame({"listener": ["Z"], "stimulus1": 1, "stimulus2": 3, "response": ""})
    original_result = cpbatch.run([TEST_DATA_DIRECTORY / "mixed-distances.csv", unanswered_trials], FAST_SETTINGS)
    assert_same_tables(cpbatch.run(original_result.input, FAST_SETTINGS), original_result)


def test_by_groups_are_analysed_independently():
    two_session_trials = pl.concat(
        [TRIALS.with_columns(session=10), TRIALS.with_columns(pl.col("response").reverse(), session=2)]
    )
    settings = Settings(replicates=19, by=("session",))
    result = cpbatch.run(two_session_trials, settings)
    assert result.listeners.select("listener", "session", "trials").rows() == [
        (name, session, 260) for name in ("001", "002") for session in (2, 10)
    ]
    single_session_result = cpbatch.run(two_session_trials.filter(session=2).cast(pl.String), settings)
    assert single_session_result.fits.equals(result.fits.filter(session=2))
    assert re.findall("== (.*) ==", result.summary()) == ["session 2", "session 10"]


def test_constant_columns_are_copied_to_listener_table(run_csv):
    trials_with_metadata = TRIALS.with_row_index("trial").with_columns(
        age=pl.col("listener").cast(int) + 20, code="0" + pl.col("listener"), status=pl.lit("student")
    )
    listeners = run_csv(trials_with_metadata.write_csv()).listeners
    assert listeners.select("age", "code", "status_input", "status").row(0) == (21, "0001", "student", "ok")
    assert "trial" not in listeners.columns


def test_unfittable_listeners_have_explanatory_status(run_csv):
    rows = [f"never,{x},same\nalways,{x},different\nsilent,{x}," for x in range(20)]
    rows += ["one,3,same\none,3,different", "three,1,same\nthree,2,different\nthree,3,same"]
    result = run_csv(TRIALS.write_csv() + "\n".join(rows))
    assert result.listeners.select("listener", "status", "peaks").rows()[2:] == [
        ("always", "always different", None),
        ("never", "always same", None),
        ("one", "one position", None),
        ("silent", "no usable trials", None),
        ("three", "too few positions", None),
    ]
    assert result.fits.filter(listener="never").select("peaks", "log_likelihood", "baseline").rows() == [(0, 0, 0)]
    for table in (result.listeners, result.fits, result.peaks, result.curves):
        assert not any(table.select(pl.col(pl.Float64).is_nan().any()).row(0))
    assert "(no usable trials): silent" in result.summary()


@pytest.mark.parametrize("rows", ["A,1,1,same\n", "A,1,2,same\n"])
@pytest.mark.parametrize("settings", [Settings(), Settings(fit_only=True), Settings(max_peaks=0)])
def test_cohort_without_fittable_listeners_reports_null_peaks(run_csv, rows, settings):
    result = run_csv("listener,stimulus1,stimulus2,response\n" + rows, settings)
    assert result.listeners["peaks"].to_list() == [None]
    assert "No peaks can be tested for 1 listener" in result.summary()


def test_position_count_limits_peak_count():
    counts = pl.DataFrame({"listener": "A", "position": range(6), "different": [1, 2, 19, 3, 1, 1]})
    result = cpbatch.run(counts.with_columns(same=20 - pl.col("different")))
    assert result.fits["peaks"].to_list() == [0, 1]
    assert "at least 1; more can't be tested" in result.summary()


def test_distances_are_separate_series_and_identical_pairs_are_catch_trials():
    trials = pl.read_csv(TEST_DATA_DIRECTORY / "mixed-distances.csv")
    result = cpbatch.run(TEST_DATA_DIRECTORY / "mixed-distances.csv")
    assert result.listeners["distance"].to_list() == [2, 12] * 6
    assert result.listeners["peaks"].sum() == 0
    catch_trials = trials.filter(pl.col("stimulus1") == pl.col("stimulus2"), listener="A1")
    false_alarm_count = (catch_trials["response"] == "different").sum()
    assert result.listeners.select("catch_trials", "false_alarms", "false_alarm_rate").row(0) == (
        160,
        false_alarm_count,
        false_alarm_count / 160,
    )
    row = result.curves.row(0, named=True)
    rates = (row["different"] + 0.5) / (row["different"] + row["same"] + 1), (false_alarm_count + 0.5) / 161
    assert row["d_prime"] == pytest.approx(stats.norm.ppf(rates[0]) - stats.norm.ppf(rates[1]))


def compute_distances(first_stimuli, second_stimuli):
    pairs = pl.DataFrame({"listener": "A", "stimulus1": first_stimuli, "stimulus2": second_stimuli, "response": "same"})
    return cpbatch.run(pairs, FAST_SETTINGS).listeners["distance"].to_list()


def test_distances_are_merged_only_within_rounding_error():
    erb, vot, steps = 6.93 + 0.0391 * np.arange(130), np.round(np.arange(10) * 20 / 3), np.arange(1, 41)
    assert compute_distances(erb.round(2), (erb + 0.904).round(2)) == [0.9]
    assert compute_distances(erb.astype(np.float32), (erb + 0.9).astype(np.float32)) == pytest.approx([0.9], rel=1e-5)
    assert compute_distances(vot[:-1], vot[1:]) == [7]
    assert compute_distances([*vot[:-1], *vot[:-2]], [*vot[1:], *vot[2:]]) == [7, 13]
    assert compute_distances(steps, steps + np.where(steps < 20, 20, 21)) == [20, 21]
    assert compute_distances(steps / 10, (steps + np.where(steps < 20, 9, 10)) / 10) == [0.9, 1]
    assert compute_distances([*steps * 5, *steps * 5], [*steps * 5 + 30, *steps * 5 + 31]) == [30, 31]
    assert compute_distances([0.1 + 0.2, 1], [0.3, 2]) == [1]
    with expect_input_error("varies gradually"):
        compute_distances(np.geomspace(280, 650, 130), np.geomspace(280, 650, 130) * 1.11)


TRIALS_CSV = "listener,position,response\nA,1,same\n"
COUNTS_CSV = "listener,position,different,same\nA,1,1,1\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "in.csv is empty"),
        (" \n\n", "in.csv is empty"),
        ("listener,position,response\n", "header but no rows"),
        ("listener,position,response\n,,\n", "only empty rows"),
        ("who,position,response\n" + "A,1,same\nB,1,same\n" * 2, "no column 'listener'; its columns are 'who'"),
        ("listener,response\nA,same\n", "no column 'position'"),
        ("listener,position\nA,1\n", "no column 'response', 'different' or 'correct'"),
        ("listener,stimulus,response\nA,1,same\n", "identification"),
        ("listener,position,Position,response\nA,1,2,same\n", "2 columns that could be the position"),
        ("listener,position,position,response\nA,1,2,same\n", "two columns named 'position'"),
        (TRIALS_CSV + "A,2,maybe\n", "line 3, column 'response': 'maybe' is not an answer"),
        (TRIALS_CSV + "\nA,inf,same\n", "line 4, column 'position': 'inf' is not a finite number"),
        (TRIALS_CSV + "A,NaN,same\n", "line 3, column 'position': 'NaN' is not a finite number"),
        (TRIALS_CSV + "A,,same\n", "line 3, column 'position': an empty cell"),
        (TRIALS_CSV + ",2,same\n", "line 3, column 'listener': an empty cell"),
        (TRIALS_CSV + "A,2", "line 3: 2 cells, where the header has 3. The file may be truncated"),
        (TRIALS_CSV + 'A,2,"sa', "line 3: .*truncated"),
        (TRIALS_CSV + "A,2,5,same\n", "line 3: 4 cells"),
        ("listener,position,different\nA,1,2\n", "line 2, column 'different': '2' is not true/false"),
        (COUNTS_CSV + "A,2,-1,3\n", "line 3, column 'different': '-1' is negative"),
        (COUNTS_CSV + "A,2,1,0.5\n", "line 3, column 'same': '0.5' is not a count"),
        (COUNTS_CSV + "A,2,1,\n", "line 3, column 'same': an empty cell is not a count"),
        (COUNTS_CSV + "A,2,1,1e30\n", "past the limit"),
        (COUNTS_CSV + "A,2,600000,600000\n", "Listener A has 1,200,002 trials, past the limit"),
    ],
)
def test_invalid_csv_raises_input_error(run_csv, text, message):
    with expect_input_error(message):
        run_csv(text)


def test_invalid_parquet_raises_input_error(tmp_path):
    path, valid_bytes = tmp_path / "in.parquet", EXAMPLE_PATH.read_bytes()
    for corrupt_bytes in (
        valid_bytes[: len(valid_bytes) // 2],
        valid_bytes[:3],
        b"PAR1" + bytes(1500) + valid_bytes[1504:],
    ):
        path.write_bytes(corrupt_bytes)
        with expect_input_error(r"in.parquet .* truncated or damaged"):
            cpbatch.run(path)
    TRIALS.with_columns(pl.col("position").replace(3.0, np.nan)).write_parquet(path)
    with expect_input_error("row 5, column 'position': nan is not a finite number"):
        cpbatch.run(path)
    with expect_input_error("column 'position' holds List"):
        cpbatch.run(TRIALS.with_columns(pl.concat_list("position")))


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0.0001}, {"alpha": 1}, {"alpha": float("nan")}, {"max_peaks": 9}, {"max_peaks": 1.5}, {"restarts": 0},
        {"replicates": 10**9}, {"seed": -1}, {"search": "best"}, {"chance": 1}, {"min_width": 0},
        {"min_width": 3, "max_width": 2}, {"smoothing": float("inf")}, {"by": "absent"}, {"by": "position"},
        {"by": "listener"},
    ],
)  # fmt: skip
def test_invalid_setting_error_names_option(options):
    name = next(iter(options))
    with expect_input_error("--" + name.replace("_", "-")) as error_info:
        cpbatch.run(TRIALS, Settings(**options))
    assert f"`{name}" in str(error_info.value)


def test_negative_zero_position_is_normalised():
    counts = pl.DataFrame({"listener": "a", "position": [-0.0, 1.0], "different": 1, "same": 2})
    assert str(cpbatch.check(counts).table["position"].to_list()) == "[0.0, 1.0]"
