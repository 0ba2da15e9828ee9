"""Tests that distinct listeners are not merged and that no trial is counted twice."""

import polars as pl

import cpbatch
from cpbatch import Reading
from sample_data import (
    FAST_SETTINGS,
    TRIALS,
    assert_input_error,
    assert_reads_counts,
    build_named_trials,
    expect_input_error,
)


def test_ambiguous_listener_identity_raises_input_error(write_file, tmp_path):
    for (listener,), rows in TRIALS.group_by("listener"):
        write_file(f"directories/{listener}/data.csv", rows.drop("listener"))
    assert_input_error(tmp_path / "directories", "would all become 'data'")
    assert_reads_counts(tmp_path / "directories", name_pattern=r"(?P<listener>\d+)/data")
    assert_input_error(write_file("all.csv", TRIALS.rename({"listener": "Hörer"})), "--column listener=Hörer")
    assert_reads_counts(tmp_path / "all.csv", column="listener=hörer")
    assert_input_error(
        TRIALS.rename({"listener": "subject"}).with_columns(participant=1), "2 columns that could be the listener"
    )
    assert_input_error(
        [write_file("x.csv", TRIALS), write_file("x.json", TRIALS.write_json())], "same trials in two formats"
    )


def test_praat_subject_is_used_unless_it_is_object_name(write_file, tmp_path):
    def write_praat_table(name, subject):
        return write_file(
            name, f'subject,stimulus,response,reactionTime\n{subject},"1,3",same,{len(name)}.{ord(name[-5])}\n'
        )

    def read_listener_ids(*files, **options):
        return cpbatch.check(files, Reading(**options)).table["listener"].to_list()

    assert read_listener_ids(
        write_praat_table("vowels_1.csv", "vowels"), write_praat_table("vowels_2.csv", "vowels")
    ) == ["vowels_1", "vowels_2"]
    assert read_listener_ids(write_praat_table("S1_a.csv", "S1"), write_praat_table("S1_b.csv", "S1")) == ["S1"]
    files = write_praat_table("a.csv", "ax"), write_praat_table("b.csv", "ax"), write_praat_table("c.csv", "Eva")
    assert_input_error(files, "all have the subject 'ax'")
    assert read_listener_ids(*files, column="listener=subject") == ["Eva", "ax"]


def test_swapped_file_names_are_detected_as_changed_input(write_file, tmp_path):
    first_trials, second_trials = (rows.drop("listener") for rows in TRIALS.partition_by("listener"))
    cpbatch.run(
        [write_file("A.csv", first_trials), write_file("B.csv", second_trials[1:])],
        FAST_SETTINGS,
        output=tmp_path / "out",
    )
    with expect_input_error("other names"):
        cpbatch.run(
            [write_file("B.csv", first_trials), write_file("A.csv", second_trials[1:])],
            FAST_SETTINGS,
            output=tmp_path / "out",
        )


def test_unrecognised_listener_column_raises_error_with_hint(write_file):
    assert_input_error(write_file("all.csv", TRIALS.rename({"listener": "run_id"})), "listener=run_id")
    assert_input_error(
        [write_file(f"{file_index}.csv", TRIALS[file_index:].rename({"listener": "kid_nr"})) for file_index in (0, 1)],
        "listener=kid_nr",
    )
    lines = "\n".join(rows.drop("listener").write_json() for rows in TRIALS.partition_by("listener"))
    assert_input_error(write_file("jatos.txt", lines), "listener=result id")
    assert_input_error(
        TRIALS.drop("listener").with_columns(pl.lit("BLINDED").alias("Participant Public ID")), "Private ID"
    )
    trials_with_reused_ids = pl.concat([TRIALS.with_columns(group=group) for group in (1, 2)])
    assert "'group' varies within listeners" in cpbatch.check(trials_with_reused_ids).summary()


def test_duplicate_trials_and_mixed_continua_across_files_are_reported(write_file):
    assert_input_error(
        [write_file("all.csv", TRIALS), write_file("one.csv", TRIALS.filter(listener="012").with_columns(rt=1))],
        "same trials of listener 012",
    )
    second_continuum = build_named_trials("i_u_{a}.wav", "i_u_{b}.wav").reverse().with_columns(rt=1)
    assert_input_error([build_named_trials("ba_da_{a}.wav", "ba_da_{b}.wav"), second_continuum], "different continua")
    duplicate_paths = [write_file(name, TRIALS.drop("listener")) for name in ("anna.csv", "anna (1).csv")]
    assert "have the same contents" in cpbatch.check(duplicate_paths).summary()
