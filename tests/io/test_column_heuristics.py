"""Tests of the content-based column heuristics, and that the options suggested in their errors work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import cpbatch
from conftest import TEST_DATA_DIRECTORY
from cpbatch import Reading, Settings
from cpbatch.errors import quote_argument
from cpbatch.experiments.discrimination.fitting.series import build_series_arrays
from cpbatch.io.hints import create_column_option
from cpbatch.stats.groups import derive_series_seeds
from sample_data import (
    EXPECTED_COUNTS,
    IS_DIFFERENT,
    PAIRS,
    TRIALS,
    assert_input_error,
    assert_reads_counts,
    build_named_trials,
    get_error_hints,
    parse_hint_arguments,
    parse_hint_options,
)

EDGE_CASE_DIRECTORY = TEST_DATA_DIRECTORY / "hard"
ROW_INDEX = pl.int_range(pl.len())
SCORED_TRIALS = PAIRS.select(pl.exclude("response"), correct=IS_DIFFERENT.cast(int))
KEY_CODE = pl.when(pl.col("correct") == 1).then(pl.lit("80")).otherwise(pl.lit("81"))


def count_listeners(inputs, **options):
    return cpbatch.check(inputs, Reading(**options)).record.listeners


@pytest.mark.parametrize("column", ["jatos_uuid", "PROLIFIC_PID", "workerId", "jatosStudyResultId", "datetime"])
def test_platform_id_column_reveals_merged_listeners(column):
    merged_trials = TRIALS.sort("listener").rename({"listener": column}).with_columns(subject_nr=0)
    split_options, merge_options = get_error_hints(merged_trials, "may be several people")
    assert_reads_counts(merged_trials, **split_options)
    assert count_listeners(merged_trials, **merge_options) == 1
    assert_reads_counts(TRIALS.with_columns(id=ROW_INDEX % 8, trial_uuid=ROW_INDEX, run_id=ROW_INDEX % 2))


def test_files_sharing_placeholder_id_raise_error_with_valid_hints(write_file, tmp_path):
    for (listener_id,), rows in TRIALS.group_by("listener"):
        write_file(f"flat/{listener_id}.csv", rows.drop("listener").with_columns(subject_nr=0))
        write_file(f"deep/study_{listener_id}/files/data.csv", rows.drop("listener").with_columns(subject_nr=1))
    split_options, merge_options = get_error_hints(tmp_path / "flat", "may be several people")
    assert_reads_counts(tmp_path / "flat", **split_options)
    assert count_listeners(tmp_path / "flat", **merge_options) == 1
    assert count_listeners(tmp_path / "deep", **get_error_hints(tmp_path / "deep", "several people")[0]) == 2


@pytest.mark.parametrize(
    "columns",
    [
        {"trial": ROW_INDEX.over("listener")},
        {
            "trial_index": ROW_INDEX.over("listener") * 3 + 2,
            "trial_type": pl.lit("x"),
            "task": ROW_INDEX.over("listener") < 4,
        },
        {"count_logger": ROW_INDEX.over("listener"), "subject_nr": 0},
    ],
)
def test_trial_counter_reset_raises_error_with_valid_hints(write_file, columns):
    concatenated_path = write_file("all.csv", TRIALS.sort("listener").with_columns(**columns).drop("listener"))
    split_options, merge_options = get_error_hints(concatenated_path, "starts again")
    assert_reads_counts(
        concatenated_path,
        EXPECTED_COUNTS.with_columns(pl.col("listener").replace({"007": "1", "012": "2"})),
        **split_options,
    )
    assert count_listeners(concatenated_path, **merge_options) == 1


def test_concatenated_files_with_placeholder_id_are_split_by_hint(write_file):
    listener_tables = TRIALS.with_columns(subject_nr=0).partition_by("listener", include_key=False)
    concatenated_path = write_file("all.csv", "".join(rows.write_csv() for rows in listener_tables))
    assert count_listeners(concatenated_path, **get_error_hints(concatenated_path, "may be several people")[0]) == 2


def test_blocks_and_sorted_rows_do_not_split_listeners(write_file):
    listener_trials = TRIALS.filter(listener="007").drop("listener")
    assert (
        count_listeners(write_file("a.csv", listener_trials.with_columns(trial=ROW_INDEX % 12, block=ROW_INDEX // 12)))
        == 1
    )
    assert count_listeners(write_file("b.csv", listener_trials.with_columns(trial=ROW_INDEX).sort("position"))) == 1
    assert_reads_counts(TRIALS.with_columns(trial=ROW_INDEX % 12))


@pytest.mark.parametrize(
    ("column", "code"),
    [
        ("key_press", "-1"), ("button_pressed", "null"), ("Ask.RESP[Trial]", ""), ("Taste", ""), ("Taste", "-99"),
        ("resp", "timeout"), ("key", "0"),
    ],
)  # fmt: skip
def test_missed_trial_is_not_counted_as_incorrect(column, code):
    missed_trials = SCORED_TRIALS[:5].with_columns(pl.lit(code).alias(column), correct=pl.lit(0, pl.Int64))
    table = pl.concat([SCORED_TRIALS.with_columns(KEY_CODE.alias(column)), missed_trials])
    assert assert_reads_counts(table, column="correct=correct").record.rows["no answer"] == 5


def test_missed_trials_are_inferred_only_from_valid_indicators():
    missed_trials = SCORED_TRIALS[:5].with_columns(correct=pl.lit(0, pl.Int64), rt=0)
    assert_reads_counts(pl.concat([SCORED_TRIALS.with_columns(rt=500), missed_trials]))
    assert_reads_counts(SCORED_TRIALS.with_columns(rt=pl.when(correct=1).then(500)))
    assert_reads_counts(
        SCORED_TRIALS.with_columns(note=pl.when((ROW_INDEX > 30) | (pl.col("correct") == 1)).then(ROW_INDEX % 3))
    )
    assert_reads_counts(SCORED_TRIALS.with_columns(response=None), column="correct=correct")
    assert_reads_counts(TRIALS.with_columns(response=2 * IS_DIFFERENT.cast(int) - 1), different=1)
    key_coded_trials = TRIALS.with_columns(response=IS_DIFFERENT.cast(int))
    assert_reads_counts(
        pl.concat([key_coded_trials, key_coded_trials[:3].with_columns(response=pl.lit(-1, pl.Int64))]), different=1
    )


def test_go_no_go_blank_is_read_as_second_response():
    go_no_go_trials = PAIRS.with_columns(response=pl.when(IS_DIFFERENT).then(pl.lit("space")))
    blank_as_same_options, _, blank_as_missing_options = get_error_hints(go_no_go_trials, "go/no-go", different="space")
    assert_reads_counts(go_no_go_trials, **blank_as_same_options)
    assert (
        cpbatch.check(go_no_go_trials, Reading(different="space", **blank_as_missing_options)).table["same"].sum() == 0
    )
    assert_reads_counts(
        PAIRS.with_columns(response=pl.when(~IS_DIFFERENT).then(pl.lit("space"))), answer="none=different"
    )
    assert_reads_counts(
        go_no_go_trials.with_columns(correct=pl.col("response").is_not_null()), column="correct=correct"
    )
    for options in ({"different": "j"}, {"column": "correct=key_resp.corr"}):
        table = cpbatch.check(EDGE_CASE_DIRECTORY / "psychopy-go-no-go", Reading(**options)).table
        assert (table["different"].sum(), table["same"].sum()) == (37, 155)


def test_jspsych_go_no_go_keeps_trials_without_key_press():
    rows = []
    for listener_id, response, first_stimulus, second_stimulus in PAIRS.rows():
        rows += [
            (listener_id, "html", "+", None),
            (listener_id, "audio", f"v{first_stimulus}.wav", None),
            (listener_id, "audio", f"v{second_stimulus}.wav", None),
        ]
        rows.append((listener_id, "html", "?", "j" if response == "different" else None))
    table = pl.DataFrame(rows, ["subject", "trial_type", "stimulus", "response"], orient="row")
    check_result = assert_reads_counts(table, **get_error_hints(table, "go/no-go", different="j")[0])
    assert sum(check_result.record.rows.values()) == len(rows)


def test_answer_key_column_raises_input_error(write_file):
    answer_key = pl.when(pl.col("stim1").is_between(5, 7)).then(pl.lit("different")).otherwise(pl.lit("same"))
    trials_with_key = PAIRS.with_columns(Antwort="response", answer=answer_key).drop("response")
    response_options, _ = get_error_hints(trials_with_key, "'answer' is the same for every listener")
    assert_reads_counts(trials_with_key, **response_options)
    assert_input_error(trials_with_key.drop("Antwort"), "looks like the answer key")
    assert count_listeners(trials_with_key, column="response=answer") == 2
    conditions_path = write_file("conditions.csv", "stim1,stim2,correct\n1,3,1\n2,4,1\n2,2,0\n")
    assert_input_error(
        [write_file("a.csv", SCORED_TRIALS), conditions_path], "conditions.csv looks like a list of conditions"
    )


def test_aggregated_count_formats_give_expected_counts():
    trial_count = pl.col("different") + pl.col("same")
    for count_columns in (
        {"correct": "different", "total": trial_count},
        {"n_different": "different", "n": trial_count},
        {"same": "same", "N": trial_count},
    ):
        assert_reads_counts(EXPECTED_COUNTS.select("listener", "position", **count_columns))
    assert_reads_counts(
        EXPECTED_COUNTS.select("listener", "position", accuracy=pl.col("different") / trial_count, n_trials=trial_count)
    )
    assert_reads_counts(
        EXPECTED_COUNTS.select("listener", "position", k="different", of=trial_count),
        column=["different=k", "total=of"],
    )
    assert_input_error(
        EXPECTED_COUNTS.select("listener", "position", correct="different", total=2), "is more than the trials"
    )
    for name in ("n", "Freq", "count"):
        assert_reads_counts(TRIALS.group_by(TRIALS.columns, maintain_order=True).len(name))
    assert_reads_counts(SCORED_TRIALS.group_by(SCORED_TRIALS.columns, maintain_order=True).len("n"))
    catch_trials = pl.DataFrame({"listener": "A", "stim1": 1, "stim2": [1, 3], "correct": [9, 7], "total": 10})
    assert cpbatch.check(catch_trials).table.select("different", "same").rows() == [(1, 9), (7, 3)]


def test_non_count_column_is_not_used_as_row_weight():
    for extra_columns in ({"n": ROW_INDEX + 1}, {"n": 48}, {"frequency": pl.col("position") * 100}, {"total": 96}):
        assert_reads_counts(TRIALS.with_columns(**extra_columns))
    assert_reads_counts(SCORED_TRIALS.with_columns(total=48))
    assert_reads_counts(TRIALS.with_columns(n=48).with_row_index("X"))
    timed_counts = TRIALS.group_by(TRIALS.columns, maintain_order=True).len("n").with_columns(rt=ROW_INDEX + 400)
    assert_reads_counts(timed_counts, **get_error_hints(timed_counts, "may say how many trials")[0])
    small_table = pl.DataFrame({"listener": "A", "position": [1, 2], "correct": [0, 1], "n": 2})
    clean_tables = [
        cpbatch.check(small_table, Reading(**option)).table
        for option in get_error_hints(small_table, "may say how many trials")
    ]
    assert [table.select("different", "same").sum().row(0) for table in clean_tables] == [(2, 2), (1, 3), (1, 1)]


@pytest.mark.parametrize("repetitions", [4, 60])
def test_wide_table_is_unpivoted_to_trials(write_file, repetitions):
    names = [f"v{step}_v{step + 2}" for step in range(1, 13)] * repetitions
    is_different = np.random.default_rng(0).random((3, len(names))) < 0.4
    lines = [["ResponseId", "Q1", "group", *names], ["Response ID", "Age?", "group", *["Same?"] * len(names)]]
    lines += [
        [f"R{listener_index}", str(20 + listener_index), "a", *np.where(row, "Different", "Same")]
        for listener_index, row in enumerate(is_different)
    ]
    path = write_file("survey.csv", "\n".join(map(",".join, lines)) + "\n")
    table = cpbatch.check(path, Reading(**get_error_hints(path, "ResponseId")[0])).table
    assert table["different"].to_list() == is_different.reshape(3, repetitions, 12).sum(axis=1).ravel().tolist()
    assert table["position"].to_list() == list(range(2, 14)) * 3
    assert (table["different"] + table["same"] == repetitions).all()


def test_pandas_duplicate_suffixes_are_read_as_repetitions():
    names = [f"v{step}_v{step + 2}{suffix}" for suffix in ("", ".1") for step in (1, 2, 3)]
    table = cpbatch.check(pl.DataFrame({"subject": "A", **dict.fromkeys(names, "same")})).table
    assert table.select("distance", "position", "same").rows() == [(2, 2, 2), (2, 3, 2), (2, 4, 2)]


def test_distance_inconsistent_with_stimuli_raises_input_error():
    for consistent_distance in (2, -2, 20, "near"):
        assert_reads_counts(PAIRS.with_columns(distance=pl.lit(consistent_distance)))
    inconsistent_trials = PAIRS.with_columns(distance=pl.when(ROW_INDEX == 5).then(1).otherwise(2))
    for table in (inconsistent_trials, inconsistent_trials.with_columns(TRIALS["position"])):
        assert_reads_counts(table, **get_error_hints(table, "row 6, column 'distance'")[-1])


@pytest.mark.parametrize("second_template", ["bp_v{}.wav", "lr/x/lr_v{}.wav", "lr_cont2_v{}.wav"])
def test_pattern_matching_two_continua_raises_input_error(second_template):
    first_continuum = build_named_trials("lr_v{a}.wav", "lr_v{b}.wav").with_columns(set=1)
    second_continuum = (
        build_named_trials(second_template.format("{a}"), second_template.format("{b}")).with_columns(set=2).reverse()
    )
    combined_trials, pattern = pl.concat([first_continuum, second_continuum]), r"v(\d+)"
    assert_input_error([first_continuum, second_continuum.with_columns(rt=1)], "different continua", pattern=pattern)
    (where_options,) = [
        option
        for option in get_error_hints(combined_trials, "different continua", pattern=pattern)
        if "where" in option
    ]
    assert_reads_counts(combined_trials, pattern=pattern, **where_options)
    assert (
        cpbatch.check(combined_trials, Reading(pattern=pattern), by=("set",)).table.height == 2 * EXPECTED_COUNTS.height
    )


def test_continua_listed_in_pattern_are_pooled():
    combined_trials = pl.concat([build_named_trials("m_{a}", "m_{b}")[::2], build_named_trials("f_{a}", "f_{b}")[1::2]])
    assert_reads_counts(combined_trials, pattern=r"(?:m|f)_(\d+)")


def test_identification_data_are_rejected_as_discrimination():
    for options in ({"different": "pa"}, {"different": "pa", "column": "position=file"}):
        assert_input_error(EDGE_CASE_DIRECTORY / "labels-with-step", "identification", **options)
    steps = np.tile(np.arange(7), 20)
    is_upper_label = np.random.default_rng(1).random(len(steps)) < 1 / (1 + np.exp(3 - steps))
    labels = pl.DataFrame({"listener": "A", "vot": 10 * steps, "response": np.where(is_upper_label, "p", "b")})
    for label in "pb":
        assert_input_error(labels, "identification", column="position=vot", different=label)
    flags = labels.select("listener", "vot", voiceless=pl.col("response") == "p")
    assert_input_error(flags, "identification", column=["position=vot", "different=voiceless"])
    for pair in (["sha", "sa"], ["beach", "peach"]):
        assert_input_error(
            TRIALS.with_columns(pl.col("response").replace(["different", "same"], pair)), "labels", different=pair[0]
        )
    for pair in (["ulike", "like"], ["lshift", "rshift"], ["nee", "ja"]):
        assert_reads_counts(
            TRIALS.with_columns(pl.col("response").replace(["different", "same"], pair)), different=pair[0]
        )
    key_coded_trials = TRIALS.with_columns(response=IS_DIFFERENT.cast(int))
    assert_reads_counts(key_coded_trials.with_columns(file=pl.format("pair{}.wav", "position")), different=1)
    single_sound_trials = key_coded_trials.with_columns(file=pl.format("s{}.wav", "position"))
    assert_input_error(single_sound_trials, "'file' names one sound", different=1)
    assert_reads_counts(single_sound_trials, answer="1=different")


def test_empty_column_does_not_affect_role_assignment():
    assert_reads_counts(PAIRS.with_columns(stimulus3=None, stim_x=None, sound1=None, position=None))
    assert_reads_counts(SCORED_TRIALS.with_columns(response=None))
    assert_reads_counts(TRIALS.select("listener", "position", heard=IS_DIFFERENT, same=None), column="different=heard")


@pytest.mark.parametrize(
    "practice_columns",
    [
        {"practice": pl.when("is_practice").then(0)},
        {"is practice?": pl.col("is_practice").cast(int)},
        {"practice": pl.when("is_practice").then(pl.lit("yes")).when(ROW_INDEX < 9).then(pl.lit("no"))},
        {
            "block (name)": pl.when("is_practice")
            .then(pl.format("Practice {}", ROW_INDEX % 2))
            .otherwise(pl.lit("main"))
        },
    ],
)
def test_practice_hint_excludes_only_practice_trials(practice_columns):
    table = pl.concat([TRIALS.with_columns(is_practice=False), TRIALS[:6].with_columns(is_practice=True)])
    table = table.with_columns(**practice_columns).drop("is_practice").with_columns(count_practice=0)
    (note,) = cpbatch.check(table).record.notes
    assert_reads_counts(table, where=[value for _, value in parse_hint_options(note)])


def test_practice_hint_is_omitted_if_it_would_exclude_all_trials():
    assert not cpbatch.check(EDGE_CASE_DIRECTORY / "false-practice-hint").record.notes
    assert not cpbatch.check(TRIALS.with_columns(trained=pl.lit("training"), practice=1)).record.notes


def test_nested_regex_quantifiers_do_not_hang(write_file):
    long_name = "a" * 60
    assert_input_error(write_file(f"{long_name}.csv", TRIALS), "does not match", name_pattern="(?P<listener>(a+)+b)")
    assert_input_error(build_named_trials(long_name + "{a}", long_name + "{b}"), "finds nothing", pattern="(a+)+b")
    assert_input_error(build_named_trials("v{a}", "v{b}"), "look-around", pattern=r"(?<=v)\d+")


@pytest.mark.parametrize("typed_values", [[True, False], [1, 2], [1.0, 2.5]])
def test_series_seed_is_independent_of_column_dtype(typed_values):
    string_values = [str(value).upper().removesuffix(".0") for value in typed_values]
    typed_keys, string_keys = (
        pl.DataFrame({"listener": "A", "session": values}) for values in (typed_values, string_values)
    )
    assert derive_series_seeds(typed_keys, 0).tolist() == derive_series_seeds(string_keys, 0).tolist()
    cells = {"position": pl.lit(1.0), "different": pl.lit(1, pl.Int64), "same": pl.lit(1, pl.Int64)}
    batches = [
        build_series_arrays(keys.with_columns(**cells), Settings(by=("session",)))[1]
        for keys in (typed_keys, string_keys)
    ]
    assert all(map(np.array_equal, *batches, strict=True))


def test_column_hint_handles_shell_metacharacters():
    for name in ("Who is it?", "$who", "100% `id`", 'the "id"', "a<b>!c"):
        table = TRIALS.rename({"listener": name})
        option = create_column_option("listener", name)
        assert_reads_counts(table, **dict(parse_hint_options(option.format_for_command())))
        assert_reads_counts(table, **dict(parse_hint_arguments(option.format_for_python())))


@pytest.mark.parametrize("shell", ["sh", "pwsh", "cmd"])
def test_quoted_arguments_round_trip_through_shell(shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    arguments = [
        "listener=a b",
        "n=",
        "-1",
        "a,b",
        "it's",
        "x!=y",
        "s~(?i)lr",
        r"(?P<listener>[^/]+)\.\w+$",
        "a&b|c;#@",
    ]
    script = quote_argument("import sys; print(*sys.argv[1:], sep=chr(10))")
    command_line = f"{Path(sys.executable).name} -c {script} {' '.join(map(quote_argument, arguments))}"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    shell_command = f"cmd /c {command_line}" if shell == "cmd" else [shell, "-c", command_line]
    process = subprocess.run(shell_command, capture_output=True, text=True, env=os.environ | {"PATH": path}, check=True)
    assert process.stdout.splitlines() == arguments
