"""Tests that the input heuristics reject ambiguous files but accept valid files that resemble them."""

import numpy as np
import polars as pl
import pytest

import cpbatch
from cpbatch import Reading, Settings
from sample_data import IS_DIFFERENT, assert_input_error, expect_input_error, get_error_hints

ROW_INDEX = pl.int_range(pl.len())
IS_DIFFERENT_PAIR = pl.col("stim1") != pl.col("stim2")
IS_CORRECT = pl.col("correct") == 1
REPETITION = ROW_INDEX.over("listener", "stim1", "stim2") + 1
IS_MISSED = pl.col("trial") % 9 == 0


def simulate_trials(
    listener_count=3,
    repetitions=6,
    include_catch_trials=False,
    compute_rate=lambda x: 0.15 + 0.7 * np.exp(-0.5 * (x - 5) ** 2),
):
    rng, rows = np.random.default_rng(1), []
    pairs = [(a, a + 2) for a in range(1, 8)] * repetitions + [(a, a) for a in range(1, 8)] * 2 * include_catch_trials
    for listener_index in range(listener_count):
        for trial, (a, b) in enumerate(rng.permutation(pairs).tolist(), 1):
            is_different = rng.random() < (compute_rate(a + 1) if a != b else 0.1)
            rows.append(
                (
                    f"P{listener_index}",
                    trial,
                    a,
                    b,
                    "different" if is_different else "same",
                    int(is_different == (a != b)),
                )
            )
    return pl.DataFrame(rows, ["listener", "trial", "stim1", "stim2", "response", "correct"], orient="row")


BASE_TRIALS, TRIALS_WITH_CATCH = simulate_trials(), simulate_trials(include_catch_trials=True)


def select_scores(trials, /, **columns):
    return trials.select("listener", "stim1", "stim2", **{"correct": "correct", **columns})


def encode_response(different_code, same_code):
    return pl.when(IS_DIFFERENT).then(pl.lit(different_code)).otherwise(pl.lit(same_code))


def assert_counts(inputs, trials, **options):
    table = cpbatch.check(inputs, Reading(**options)).table
    assert table.select("different", "same").sum().row(0) == trials.select(
        a=IS_DIFFERENT.sum(), b=(~IS_DIFFERENT).sum()
    ).row(0)
    assert table["listener"].n_unique() == trials["listener"].n_unique()


@pytest.mark.parametrize(
    ("repetitions", "columns"),
    [
        (6, {"block": REPETITION, "n_trials": 42}),
        (6, {"rep": REPETITION, "nReps": 6}),
        (6, {"rep": REPETITION, "N": 3}),
        (6, {"n": REPETITION}),
        (6, {"n": "trial"}),
        (1, {"trials": "trial"}),
        (1, {"n_trials": 7}),
        (1, {"total": pl.col("correct").sum().over("listener") + 1}),
    ],
)
def test_trial_count_column_does_not_weight_single_trials(repetitions, columns):
    trials = simulate_trials(6, repetitions).sort("listener", "stim1")
    assert_counts(select_scores(trials, **columns), trials)


def test_small_binary_table_with_total_raises_error_with_hint():
    small_table = pl.DataFrame({"listener": "A", "position": [1, 2, 3], "correct": [0, 1, 0], "total": 10})
    table = cpbatch.check(small_table, Reading(**get_error_hints(small_table, "may say how many trials")[1])).table
    assert table["same"].to_list() == [10, 9, 10]


@pytest.mark.parametrize("trials", [BASE_TRIALS, TRIALS_WITH_CATCH])
@pytest.mark.parametrize(
    ("column", "different_code", "same_code", "missing_code"),
    [("button_pressed", 1, 0, -1), ("key", 1, 0, 9), ("key", 1, 2, 0), ("key_press", 74, 70, -2), ("Taste", 1, -1, -9)],
)
def test_missed_trials_are_excluded_and_incorrect_trials_kept(trials, column, different_code, same_code, missing_code):
    key_presses = {column: pl.when(IS_MISSED).then(missing_code).otherwise(encode_response(different_code, same_code))}
    assert_counts(select_scores(trials, correct=IS_CORRECT & ~IS_MISSED, **key_presses), trials.filter(~IS_MISSED))


def test_code_without_response_time_is_read_as_missing():
    key = pl.when(IS_MISSED).then(2).otherwise(encode_response(1, 0))
    assert_counts(
        select_scores(BASE_TRIALS, correct=IS_CORRECT & ~IS_MISSED, key=key, rt=~IS_MISSED * 500),
        BASE_TRIALS.filter(~IS_MISSED),
    )


@pytest.mark.parametrize("scale", [(-2, -1, 1, 2), (0, 1, 2, 3)])
def test_rating_value_is_not_read_as_missing_code(scale):
    rating = pl.when(IS_MISSED).then(encode_response(scale[3], scale[0])).otherwise(encode_response(scale[2], scale[1]))
    assert_counts(select_scores(BASE_TRIALS, choice=rating), BASE_TRIALS)


@pytest.mark.parametrize(
    "outcomes", [("hit", "CR", "miss", "FA"), ("ok", "ok", "miss", "fa"), (2, 2, -1, 0), (2, 2, 1, 0), (1, 1, None, 0)]
)
def test_score_derived_column_is_not_used_as_response(outcomes):
    hit, rejection, miss, false_alarm = map(pl.lit, outcomes)
    outcome = (
        pl.when(IS_CORRECT & IS_DIFFERENT_PAIR)
        .then(hit)
        .when(IS_CORRECT)
        .then(rejection)
        .when(IS_DIFFERENT_PAIR)
        .then(miss)
        .otherwise(false_alarm)
    )
    assert_counts(select_scores(TRIALS_WITH_CATCH, outcome=outcome), TRIALS_WITH_CATCH)


def test_error_counts_are_distinguished_from_cumulative_scores():
    for correct_column, incorrect_column in (("correct", "incorrect"), ("n_correct", "n_errors")):
        counts = TRIALS_WITH_CATCH.group_by("listener", "stim1", "stim2").agg(
            IS_CORRECT.sum().alias(correct_column), (~IS_CORRECT).sum().alias(incorrect_column)
        )
        assert_counts(counts, TRIALS_WITH_CATCH)
    assert_counts(select_scores(BASE_TRIALS, errors=(~IS_CORRECT).cum_sum()), BASE_TRIALS)
    assert_input_error(
        select_scores(BASE_TRIALS, correct=IS_CORRECT.cum_sum(), errors=(~IS_CORRECT).cum_sum()), "is not true/false"
    )


@pytest.mark.parametrize("code", ["−1", "(1)", "1-"])
def test_spreadsheet_formats_of_minus_one_are_read_as_missing(code):
    key_presses = pl.when(IS_MISSED).then(pl.lit(code)).otherwise(encode_response("1", "0"))
    assert_counts(
        select_scores(BASE_TRIALS, correct=IS_CORRECT & ~IS_MISSED, key=key_presses), BASE_TRIALS.filter(~IS_MISSED)
    )


LISTENER_INDEX = pl.col("listener").str.slice(1).cast(int)
TWELVE_LISTENER_TRIALS = simulate_trials(12, 2)


@pytest.mark.parametrize(
    "group_number",
    [
        LISTENER_INDEX % 4,
        LISTENER_INDEX % 4 + 1,
        (LISTENER_INDEX % 2).replace({0: 999}),
        pl.when(LISTENER_INDEX > 0).then(LISTENER_INDEX % 2).otherwise(999),
    ],
)
def test_files_sharing_group_number_are_split_by_hint(write_file, tmp_path, group_number):
    for (listener_id,), rows in TWELVE_LISTENER_TRIALS.group_by("listener"):
        write_file(f"{listener_id}.csv", rows.select("stim1", "stim2", "response", subject_nr=group_number))
    assert_counts(tmp_path, TWELVE_LISTENER_TRIALS, **get_error_hints(tmp_path, "may be several people")[0])


@pytest.mark.parametrize(("column", "first_id"), [("subject_nr", 1), ("listener", 0)])
def test_session_files_named_by_listener_are_merged(write_file, tmp_path, column, first_id):
    numbered_trials = BASE_TRIALS.with_columns(listener=LISTENER_INDEX + first_id)
    for (listener_id, session), rows in numbered_trials.group_by("listener", pl.col("trial") % 2):
        write_file(
            f"subject-{listener_id}_s{session}.csv",
            rows.select("stim1", "stim2", "response", pl.col("listener").alias(column)),
        )
    assert_counts(tmp_path, BASE_TRIALS)


@pytest.mark.parametrize(
    "listener",
    [
        {"subject_nr": LISTENER_INDEX % 4},
        {"subject": LISTENER_INDEX % 2 + 1},
        {"subject": 1},
        {"subject": 999},
        {"pp": pl.lit("anonymous")},
    ],
)
def test_concatenated_results_with_placeholder_id_are_split_by_hint(write_file, listener):
    concatenated_path = write_file(
        "all.csv", TWELVE_LISTENER_TRIALS.select("trial", "stim1", "stim2", "response", **listener)
    )
    assert_counts(
        concatenated_path, TWELVE_LISTENER_TRIALS, **get_error_hints(concatenated_path, "may be several people")[0]
    )


def test_counter_reset_without_block_column_does_not_split_listeners(write_file):
    blocks = BASE_TRIALS.with_columns(
        (pl.col("trial") - 1) % 14, listener=LISTENER_INDEX, date=(pl.col("trial") - 1) // 14
    )
    for trials in (blocks, blocks.filter(listener=2), blocks.filter(pl.col("listener") > 0).sort("date", "listener")):
        assert_counts(write_file("a.csv", trials), trials)


def test_answer_key_is_detected_regardless_of_column_name():
    assert_input_error(
        TRIALS_WITH_CATCH.drop("correct").with_columns(response=IS_DIFFERENT_PAIR), "answer key", different="true"
    )
    trials_with_key = TRIALS_WITH_CATCH.select(
        "stim1", "stim2", listener=pl.lit("A"), different=IS_DIFFERENT_PAIR, Antwort="response"
    )
    assert_counts(
        trials_with_key, TRIALS_WITH_CATCH.with_columns(listener=1), **get_error_hints(trials_with_key, "answer key")[0]
    )
    assert cpbatch.check(trials_with_key.drop("Antwort").with_columns(block=ROW_INDEX % 2)).table["same"].sum() == 42


@pytest.mark.parametrize("names", [("s{}_a.wav", "s{}_b.wav"), ("female_s{}", "male_s{}"), ("as{}.wav", "bs{}.wav")])
def test_where_hint_selects_one_of_two_continua(names):
    first_continuum, second_continuum = (
        BASE_TRIALS.with_columns(pl.format(name, stim).alias(stim) for stim in ("stim1", "stim2")) for name in names
    )
    combined_trials, pattern = pl.concat([first_continuum, second_continuum]), r"s(\d+)"
    (where_options,) = [
        option
        for option in get_error_hints(combined_trials, "different continua", pattern=pattern)
        if "where" in option
    ]
    assert_counts(combined_trials, BASE_TRIALS, pattern=pattern, **where_options)


DECREASING_TRIALS = simulate_trials(6, 10, compute_rate=lambda x: 0.9 - 0.125 * (x - 2))


def test_monotonic_discrimination_is_not_detected_as_identification():
    for column, cell in (("pair", "{}-{}"), ("stimulus", "v{},v{}"), ("stimulus", "v{}_v{}.wav")):
        pairs = DECREASING_TRIALS.select(
            "listener", pl.format(cell, "stim1", "stim2").alias(column), response=encode_response("j", "f")
        )
        assert_counts(pairs, DECREASING_TRIALS, different="j")
    keys = DECREASING_TRIALS.select("listener", position="stim1", response=encode_response("j", "f"))
    assert_counts(keys, DECREASING_TRIALS, different="j", experiment="discrimination")
    sounds = keys.with_columns(sound=pl.format("s{}.wav", "position"))
    options = {"different": "j", "experiment": "discrimination"}
    assert_counts(sounds, DECREASING_TRIALS, **options, **get_error_hints(sounds, "names one sound", **options)[1])


def test_label_counts_are_rejected_as_discrimination():
    counts = DECREASING_TRIALS.group_by("listener", step="stim1").agg(n_p=IS_DIFFERENT.sum(), n_b=(~IS_DIFFERENT).sum())
    assert_input_error(counts, "identification", column=["different=n_p", "same=n_b"])


def test_single_file_scores_require_interior_peak():
    columns = {"position": "stim1", "sound": pl.format("ax{}.wav", "stim1")}
    assert_counts(BASE_TRIALS.select("listener", "correct", **columns), BASE_TRIALS)
    assert_input_error(BASE_TRIALS.select("listener", correct=~IS_CORRECT, **columns), "names one sound")


def test_distance_in_steps_or_per_block_is_accepted():
    in_hz = (100 * 1.2 ** pl.col(name) for name in ("stim1", "stim2"))
    stimuli = dict(zip(("stim1", "stim2"), in_hz, strict=True))
    assert_counts(BASE_TRIALS.with_columns(position="stim1", distance=2, **stimuli), BASE_TRIALS)
    table = cpbatch.check(TRIALS_WITH_CATCH.with_columns(distance=2)).table
    assert table.equals(cpbatch.check(TRIALS_WITH_CATCH).table)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"stim1": "stim1", "stim2": "stim2"}, {}),
        ({"stimulus": pl.format("v{}.wav,v{}.wav", "stim1", "stim2")}, {}),
        ({"position": pl.format("v{}.wav", "stim1")}, {"column": "stimulus="}),
        ({"position": 200 + 20 * pl.col("stim1")}, {"hz_to": "erb"}),
        (
            {"stim1": "stim1", "stim2": "stim2", "position": ROW_INDEX % 2},
            {"column": ["stimulus1=stim1", "stimulus2=stim2"]},
        ),
    ],
)
def test_where_hint_excludes_outlier_position(columns, options):
    outlier_trials = BASE_TRIALS[:1].with_columns(pl.col("stim1", "stim2") + 9990)
    trials_with_outlier = pl.concat([BASE_TRIALS, outlier_trials]).select("listener", "response", **columns)
    where_options = get_error_hints(trials_with_outlier, "far from the others", **options)[0]
    assert_counts(trials_with_outlier, BASE_TRIALS, **options, **where_options)
    assert_counts(BASE_TRIALS, BASE_TRIALS.filter(pl.col("stim1") != 2), where="position!=3")


def test_identification_accepts_distant_anchors_and_rejects_outliers():
    x = np.repeat([-100, *range(0, 51, 5), 150], 6)
    labels = pl.DataFrame({"listener": "A", "position": x, "response": np.where(x > 22, "pa", "ba")})
    assert "--min-width" in " ".join(cpbatch.check(labels).description)
    outlier_trials = labels[6:-5].with_columns(pl.col("position").replace(150, 999))
    assert (
        cpbatch.check(outlier_trials, Reading(**get_error_hints(outlier_trials, "far from")[0])).table["n"].sum() == 66
    )


def test_distant_anchors_are_fitted_with_explicit_min_width():
    x = np.array([-100, *range(0, 51, 5), 150])
    different = np.round(300 * (0.2 + 0.6 * np.exp(-0.5 * ((x - 32) / 4) ** 2))).astype(int)
    counts = pl.DataFrame({"listener": "A", "position": x, "different": different, "same": 300 - different})
    assert "--min-width 1.25" in " ".join(cpbatch.check(counts).description)
    with expect_input_error(r"--min-width 1\.25"):
        cpbatch.run(counts, Settings(fit_only=True, max_peaks=1))
    peak = cpbatch.run(counts, Settings(fit_only=True, max_peaks=1, min_width=1.25)).peaks
    assert peak.select("location", "width").row(0) == pytest.approx((32, 4), abs=0.1)


@pytest.mark.parametrize("options", [{}, {"column": "correct=Correct"}])
@pytest.mark.parametrize(
    ("column", "sound_event", "response_event"),
    [("Response Type", "info", "response"), ("Zone Type", "content_audio", "response_key")],
)
def test_gorilla_non_response_events_are_ignored(column, sound_event, response_event, options):
    response_rows = TRIALS_WITH_CATCH.rename({"correct": "Correct"}).with_columns(pl.lit(response_event).alias(column))
    sound_rows = response_rows.with_columns(
        pl.lit(sound_event).alias(column), response=pl.lit("audio started"), Correct=0 * pl.col("Correct")
    )
    assert_counts(pl.concat([sound_rows, response_rows]).with_row_index("Event Index"), TRIALS_WITH_CATCH, **options)


@pytest.mark.parametrize("separator", [" ", ","])
def test_scientific_notation_codes_are_parsed(tmp_path, separator):
    trials = TRIALS_WITH_CATCH.select(LISTENER_INDEX, "stim1", "stim2", "correct", response=encode_response(74, 70))
    header = separator.join(trials.columns)
    np.savetxt(tmp_path / "a.txt", trials.to_numpy(), delimiter=separator, header=header, comments="")
    assert_counts(tmp_path, TRIALS_WITH_CATCH, different="74")
    assert_counts(tmp_path, TRIALS_WITH_CATCH, column="correct=correct")


def test_header_underline_and_r_row_names_are_ignored(write_file):
    header, *rows = BASE_TRIALS.write_csv(separator=" ", quote_style="non_numeric").splitlines()
    assert_counts(
        write_file("a.txt", "\n".join([header, "--- " * BASE_TRIALS.width, *rows]).replace('"', "")), BASE_TRIALS
    )
    assert_counts(
        write_file("a.txt", "\n".join([header, *(f'"P.{row_index}" {row}' for row_index, row in enumerate(rows))])),
        BASE_TRIALS,
    )


def test_hint_suggests_column_with_fewest_empty_cells():
    screens = BASE_TRIALS.select(
        "listener",
        "stim1",
        "stim2",
        pl.when(ROW_INDEX < 3).then("response").alias("Practice.RESP"),
        pl.col("response").alias("Ask.RESP"),
    )
    assert_counts(screens, BASE_TRIALS, **get_error_hints(screens, "could be the response")[0])
