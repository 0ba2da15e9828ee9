"""Tests of row exclusion and of the row counts per exclusion reason."""

import json
import shlex

import polars as pl
import pytest

import cpbatch
from cpbatch import Reading
from sample_data import (
    EXPECTED_COUNTS,
    FAST_SETTINGS,
    SAMPLES_DIRECTORY,
    TRIALS,
    assert_input_error,
    assert_reads_counts,
)


@pytest.mark.parametrize(
    ("sample", "options", "excluded_counts"),
    [
        ("spreadsheet.csv", {}, {"above the header": 2, "empty": 1}),
        ("jspsych", {"different": "q"}, {"sound, joined to its answer": 96, "key press that follows no trial": 2}),
        ("gorilla.csv", {"where": "zone_type~^response"}, {"--where zone_type~^response": 100, "total or remark": 1}),
    ],
)
def test_row_counts_include_every_exclusion_reason(sample, options, excluded_counts, tmp_path):
    assert assert_reads_counts(SAMPLES_DIRECTORY / sample, **options).record.rows == {"used": 96, **excluded_counts}
    result = cpbatch.run(SAMPLES_DIRECTORY / sample, FAST_SETTINGS, reading=Reading(**options), output=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["rows"] == {"used": 96, **excluded_counts}
    assert all(f"({reason})" in " ".join(result.summary().split()) for reason in excluded_counts)


def test_total_and_comment_rows_are_excluded(write_file):
    path = write_file("in.csv", EXPECTED_COUNTS.write_csv() + "Total,180,40,56\nChecked on 3 May,,,\n")
    assert assert_reads_counts(path).record.rows == {"used": 24, "total or remark": 2}


@pytest.mark.parametrize(
    ("where", "expected_listeners"),
    [
        (["block=main"], "ab"), (["block!=main"], "cd"), (["block="], "d"), (["block!="], "abc"), (["RT<2"], "a"),
        (["rt>=2,5"], "bc"), (["rt=2.50"], "b"), (["block~^pr"], "c"), (["block=main", "rt>1"], "b"),
        (["listener!=a"], "bcd"), (["subject~[bd]"], "bd"),
    ],
)  # fmt: skip
def test_where_condition_selects_expected_rows(write_file, where, expected_listeners):
    path = write_file(
        "in.csv",
        "subject,position,response,block,rt\na,1,same,main,1\nb,1,same,Main ,2.5\nc,1,same,practice,10\nd,1,same,,NA\n",
    )
    check_result = cpbatch.check(path, Reading(where=where))
    assert "".join(check_result.table["listener"]) == expected_listeners
    assert sum(check_result.record.rows.values()) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "absent=1"}, "no column 'absent'"),
        ({"where": "listener"}, "write a column"),
        ({"where": "listener=nobody"}, "leaves no rows"),
        ({"where": "position<x"}, "not a number"),
        ({"where": "position<nan"}, "not a number"),
        ({"where": "position<1,500"}, "1500 or 1.5"),
        ({"where": "response>1"}, "row 1, column 'response'"),
        ({"where": "listener~("}, "regular expression"),
        ({"column": "colour=x"}, "ROLE=NAME"),
        ({"column": "response=x"}, "no column 'x'"),
        ({"answer": "a"}, "VALUE=INTERVAL"),
        ({"pattern": "("}, "regular expression"),
        ({"name_pattern": "x"}, "named group"),
        ({"encoding": "klingon"}, "not known"),
        ({"hz_to": "octave"}, "--hz-to"),
        ({"stimuli": "absent.csv"}, "absent.csv"),
    ],
)
def test_invalid_reading_option_raises_input_error(options, message):
    assert_input_error(TRIALS, message, **options)


def test_no_responses_error_names_where_parameter():
    trials = TRIALS.with_columns(response=pl.when(listener="007").then("response"))
    error = assert_input_error(trials, r"48 \(--where listener!=007\)", where="listener!=007")
    assert "48 (`where='listener!=007'`)" in str(error)


def test_jspsych_screens_are_merged_despite_missed_trials_and_breaks():
    rows = []
    for trial_index, (listener_id, x, response) in enumerate(TRIALS.rows()):
        sounds = [(listener_id, "audio-keyboard-response", f"v{x + offset:g}.wav", None, "test") for offset in (-1, 1)]
        screen = (listener_id, "html-keyboard-response", "<p>+</p>", None, None)
        if trial_index % 10 == 0:
            rows += [screen, *sounds, screen, (*screen[:3], "q", None)]  # A missed trial followed by a break.
        if trial_index % 7 == 0:
            rows += [screen, *((*sound[:4], "practice") for sound in sounds), (*screen[:3], "p", None), *sounds, screen]
        rows += [screen, sounds[0], screen, sounds[1], (*screen[:3], "q" if response == "different" else "p", None)]
    table = pl.DataFrame(rows, ["subject", "trial_type", "stimulus", "response", "task"], orient="row")
    assert sum(assert_reads_counts(table, different="q", where="task=test").record.rows.values()) == len(rows)
    assert (
        "Column 'task' looks as if it marks practice trials, and 14 are used"
        in cpbatch.check(table, Reading(different="q")).summary()
    )


def test_where_condition_on_test_trials_keeps_exposure_trials():
    trials = cpbatch.simulate_adaptation(4, blocks=1).trials.with_columns(
        rt=pl.when(phase="test").then(pl.col("trial"))
    )
    assert cpbatch.check(trials, Reading(where="rt>55")).record.rows == {"used": 4 * 80, "--where rt>55": 4}


def test_suggested_where_option_excludes_practice_trials():
    (note,) = cpbatch.check(SAMPLES_DIRECTORY / "opensesame", Reading(different="m")).record.notes
    assert_reads_counts(SAMPLES_DIRECTORY / "opensesame", different="m", where=shlex.split(note.removesuffix("."))[-1])
