"""Property-based tests of reading: rows are conserved, row order has no effect, and file formats round-trip."""

import tempfile
import unicodedata
from collections import Counter
from functools import partial
from pathlib import Path

import openpyxl
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import cpbatch
from cpbatch import Reading, Settings

PROPERTY_SETTINGS = settings(
    max_examples=8, derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
FAST_SETTINGS = Settings(replicates=19, max_peaks=1)
BLOCKS = st.sampled_from(["main", "main", "main", "pilot"])
# IDs that a reader could confuse with numbers, missing values, delimiters or each other, and arbitrary ones.
LISTENER_IDS = st.lists(
    st.sampled_from(["007", "7", "1.50", "1e3", "NA", "S2", "s2", "S10", "Zoe\u0308", "a,b", "a;b", 'a "b"', "a b"])
    | st.text(st.characters(categories=["Lu", "Ll", "Lo", "Nd"]), min_size=1, max_size=6),
    min_size=1,
    max_size=3,
    unique_by=partial(unicodedata.normalize, "NFC"),  # The reader converts IDs to NFC.
)


@st.composite
def generate_continuum_trials(draw, labels):
    """Generate trials with a response from `labels` or none, on a continuum that every listener completes once."""
    start, step = draw(st.integers(-20, 500)), draw(st.sampled_from([1, 10, 0.1, 0.125, 2.5]))
    positions = [round(start + step * index, 3) for index in range(draw(st.integers(5, 8)))]
    extra_trial = st.tuples(st.sampled_from(positions), st.sampled_from([*labels, None]), BLOCKS)
    rows = []
    for listener_id in draw(LISTENER_IDS):
        # The first and last responses differ, so that the table has both labels.
        responses = [labels[0], *(draw(st.sampled_from(labels)) for _ in positions[2:]), labels[-1]]
        trials = [(position, response, "main") for position, response in zip(positions, responses, strict=True)]
        rows += [(listener_id, *trial) for trial in trials + draw(st.lists(extra_trial, max_size=20))]
    return pl.DataFrame(rows, ["listener", "position", "response", "block"], orient="row")


@st.composite
def generate_adaptation_trials(draw):
    """Generate exposure and test trials in any sequence, with gaps in the trial numbers."""
    vots, stops = st.integers(10, 1600).map(lambda tenths: tenths / 10), st.sampled_from("ptk")

    def build_test_strategy(responses, blocks):
        return st.tuples(st.just("test"), stops, st.none(), vots, vots, responses, blocks)

    exposure_trial = st.tuples(st.just("exposure"), stops, vots, st.none(), st.none(), st.none(), st.just("main"))
    answered_trial = build_test_strategy(st.sampled_from([1, 2]), st.just("main"))
    extra_trial = exposure_trial | build_test_strategy(st.sampled_from([1, 2, None]), BLOCKS)
    rows = []
    for listener_id in draw(LISTENER_IDS):
        condition, trial_step = draw(st.sampled_from(["long", "short"])), draw(st.integers(1, 3))
        trials = [draw(exposure_trial), draw(answered_trial), *draw(st.lists(extra_trial, max_size=15))]
        for index, trial in enumerate(draw(st.permutations(trials))):
            rows.append((listener_id, condition, 1 + trial_step * index, *trial))
    columns = ["listener", "condition", "trial", "phase", "stop", "vot", "vot1", "vot2", "response", "block"]
    return pl.DataFrame(rows, columns, orient="row", infer_schema_length=None)


TRIAL_STRATEGIES = {
    "discrimination": generate_continuum_trials(["same", "different"]),
    "identification": generate_continuum_trials(["b", "p"]),
    "adaptation": generate_adaptation_trials(),
}
pytestmark = pytest.mark.parametrize("experiment", TRIAL_STRATEGIES)


def draw_permutation(data, trials):
    return trials[data.draw(st.permutations(range(trials.height)), label="row order")]


def write_workbook(trials, path):
    workbook = openpyxl.Workbook()
    for row in (trials.columns, *trials.iter_rows()):
        workbook.active.append(row)
    workbook.save(path)


WRITERS = {
    "parquet": pl.DataFrame.write_parquet,
    "csv": pl.DataFrame.write_csv,
    "xlsx": write_workbook,
    "json": pl.DataFrame.write_json,
}


def count_trials(table, experiment):
    """Count the used trials of a raw or clean `table` by listener, stimulus and response."""
    if experiment == "adaptation":
        used_rows = table.filter((pl.col("phase") == "exposure") | pl.col("response").is_not_null())
        return Counter(used_rows.select("listener", "trial", "stop", "vot", "vot1", "vot2", "response").rows())
    if "different" in table.columns:
        table = table.unpivot(
            ["same", "different"], index=["listener", "position"], variable_name="response", value_name="n"
        )
    return Counter(
        (row["listener"], row["position"], row["response"])
        for row in table.drop_nulls("response").iter_rows(named=True)
        for _ in range(row.get("n", 1))
    )


@PROPERTY_SETTINGS
@given(data=st.data())
def test_used_and_excluded_rows_sum_to_the_input(experiment, data):
    trials = data.draw(TRIAL_STRATEGIES[experiment])
    result = cpbatch.check(trials, Reading(experiment=experiment, where=("block=main",)))
    main_trials = trials.filter(block="main").with_columns(pl.col("listener").str.normalize("NFC"))
    expected = count_trials(main_trials, experiment)
    assert count_trials(result.table, experiment) == expected
    assert result.record.rows["used"] == expected.total()
    assert sum(result.record.rows.values()) == trials.height


@PROPERTY_SETTINGS
@given(data=st.data())
def test_row_order_does_not_change_the_clean_table(experiment, data):
    trials, reading = data.draw(TRIAL_STRATEGIES[experiment]), Reading(experiment=experiment)
    expected, actual = (cpbatch.check(table, reading) for table in (trials, draw_permutation(data, trials)))
    assert_frame_equal(actual.table, expected.table, check_exact=True)
    assert actual.record.rows == expected.record.rows


@settings(PROPERTY_SETTINGS, max_examples=3)
@given(data=st.data())
def test_row_order_does_not_change_the_results(experiment, data):
    trials, reading = data.draw(TRIAL_STRATEGIES[experiment]), Reading(experiment=experiment)
    expected, actual = (
        cpbatch.run(table, FAST_SETTINGS, reading=reading, jobs=1) for table in (trials, draw_permutation(data, trials))
    )
    for name in vars(expected).keys() - {"record"}:
        assert_frame_equal(getattr(actual, name), getattr(expected, name), check_exact=True)


@settings(PROPERTY_SETTINGS, max_examples=5)
@given(data=st.data())
def test_all_file_formats_give_the_same_clean_table(experiment, data):
    trials, reading = data.draw(TRIAL_STRATEGIES[experiment]), Reading(experiment=experiment)
    expected = cpbatch.check(trials, reading)
    with tempfile.TemporaryDirectory() as directory:
        for extension, write_table in WRITERS.items():
            path = Path(directory, f"trials.{extension}")
            write_table(trials, path)
            actual = cpbatch.check(path, reading)
            assert_frame_equal(actual.table, expected.table, check_exact=True)
            assert actual.record.rows == expected.record.rows


@PROPERTY_SETTINGS
@given(data=st.data())
def test_saved_clean_table_reads_back_unchanged_without_options(experiment, data):
    expected = cpbatch.check(data.draw(TRIAL_STRATEGIES[experiment]), Reading(experiment=experiment))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "clean.parquet")
        expected.save(path)
        actual = cpbatch.check(path)
    assert actual.record.experiment == experiment
    assert_frame_equal(actual.table, expected.table, check_exact=True)
