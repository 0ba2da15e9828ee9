"""Tests of identification input: forms, file formats, experiment detection and input errors."""

import json

import numpy as np
import polars as pl
import pytest

import cpbatch
from cpbatch import Reading
from sample_data import assert_input_error, expect_input_error

TRIALS = cpbatch.simulate_identification(3, positions=7, repetitions=8, seed=3).trials.drop("simulated")
TRIALS = TRIALS.with_columns(pl.col("position").cast(int)).sample(fraction=1, shuffle=True, seed=0)
TRIALS = TRIALS.sort("listener", maintain_order=True)
TRIALS_BY_LISTENER = {
    listener_id: rows.drop("listener").rows()
    for (listener_id,), rows in TRIALS.group_by("listener", maintain_order=True)
}
COUNTS = TRIALS.group_by(pl.all()).len("n").sort(pl.all())
WIDE_COUNTS = COUNTS.pivot("response", values="n").fill_null(0)
IS_P = pl.col("response") == "p"


def assert_reads_expected_counts(inputs, **options):
    check_result = cpbatch.check(inputs, Reading(**options))
    assert check_result.record.experiment == "identification"
    assert check_result.table.select(COUNTS.columns).rows() == COUNTS.rows()
    assert check_result.record.settings.label_orders == (("", ("b", "p")),)
    return check_result


def relabel_trials(lower_label, upper_label):
    return TRIALS.with_columns(response=pl.when(IS_P).then(pl.lit(upper_label)).otherwise(pl.lit(lower_label)))


def read_label_orders(inputs, by=(), **options):
    return dict(cpbatch.check(inputs, Reading(**options), by=by).record.settings.label_orders)


def test_praat_results_are_read_as_counts(write_file, tmp_path):
    for listener_id, trials in TRIALS_BY_LISTENER.items():
        rows = "".join(f'"vot{step}"\n"{response}"\n0\n0.9\n' for step, response in trials)
        write_file(
            f"praat/{listener_id}.ResultsMFC",
            f'File type = "ooTextFile"\nObject class = "ResultsMFC 2"\n\n{len(trials)}\n{rows}',
        )
    assert_reads_expected_counts(tmp_path / "praat")


def test_psychopy_keys_are_mapped_to_labels(write_file, tmp_path):
    for listener_id, trials in TRIALS_BY_LISTENER.items():
        rows = "".join(
            f"snd/v0{step}.wav,{'left' if response == 'b' else 'right'},0.8,{listener_id},\n"
            for step, response in trials
        )
        write_file(
            f"psychopy/{listener_id}.csv",
            f"sound,key.keys,key.rt,participant,\n,,,{listener_id},\nsnd/v01.wav,None,,{listener_id},\n{rows}",
        )
    assert read_label_orders(tmp_path / "psychopy") == {"": ("left", "right")}
    assert (
        assert_reads_expected_counts(tmp_path / "psychopy", answer=["left=b", "RIGHT=p"]).record.rows["no answer"] == 6
    )


@pytest.mark.parametrize("is_split", [False, True])
def test_jspsych_json_is_read_as_counts(write_file, tmp_path, is_split):
    for listener_id, trials in TRIALS_BY_LISTENER.items():
        rows = [{"trial_type": "html-keyboard-response", "stimulus": "<p>Press a key</p>", "response": "x"}]
        for step, response in trials:
            rows.append({"trial_type": "audio-keyboard-response", "stimulus": f"audio/step_{step}.mp3"})
            if is_split:
                rows.append({"trial_type": "html-keyboard-response", "stimulus": "<p>b or p?</p>"})
            rows[-1]["response"] = response
        write_file(f"jspsych/{listener_id}.json", json.dumps([row | {"subject": listener_id} for row in rows]))
    assert_reads_expected_counts(tmp_path / "jspsych")


def test_gorilla_response_rows_are_read_as_counts(write_file):
    text = "Event Index,Participant Public ID,Zone Type,Response,Correct,sound\n"
    for listener_id, step, response in TRIALS.rows():
        text += f"1,{listener_id},content_web_audio,AUDIO STARTED,0,f1_{step}.mp3\n"
        text += f"2,{listener_id},response_button_text,{response},0,f1_{step}.mp3\n"
    path = write_file("gorilla.csv", text + "END OF FILE\n")
    assert_reads_expected_counts(path, where="Zone Type=response_button_text")
    assert_reads_expected_counts(path)


def test_eprime_codes_are_mapped_to_labels(write_file, tmp_path):
    for listener_id, trials in TRIALS_BY_LISTENER.items():
        text = f"*** Header Start ***\nSubject: {listener_id}\n*** Header End ***\n"
        for step, response in trials:
            lines = ["Level: 2", "*** LogFrame Start ***", f"Step: {step}", f"Ask.RESP: {1 + (response == 'p')}"]
            text += "".join(f"\t{line}\n" for line in [*lines, "*** LogFrame End ***"])
        write_file(f"logs/{listener_id}.txt", text, "utf-16")
    assert_reads_expected_counts(tmp_path / "logs", answer=["1=b", "2=p"])
    assert read_label_orders(tmp_path / "logs", experiment="identification") == {"": ("1", "2")}


def test_excel_input_is_read_and_where_selects_task(tmp_path):
    TRIALS.write_excel(tmp_path / "labels.xlsx")
    assert_reads_expected_counts(tmp_path / "labels.xlsx")
    combined_tasks = pl.concat(
        [TRIALS.with_columns(task=pl.lit("label")), relabel_trials("same", "different").with_columns(task=pl.lit("ax"))]
    )
    assert_reads_expected_counts(combined_tasks, where="task=label")
    assert cpbatch.check(combined_tasks, Reading(where="task=ax")).record.experiment == "discrimination"


def test_positions_are_derived_from_pattern_stimulus_list_or_hz(write_file):
    named_trials = TRIALS.select(
        "listener", "response", stimulus=pl.format("t{}_step{}.wav", pl.int_range(pl.len()) % 2, "position")
    )
    assert_input_error(named_trials, "--pattern")
    assert_reads_expected_counts(named_trials, pattern=r"step(\d+)")
    letter_trials = TRIALS.select("listener", "response", sound=pl.lit(pl.Series(list("_qwertyu"))).gather("position"))
    stimulus_list = write_file(
        "stimuli.csv", "name,value\n" + "".join(f"{name},{n}\n" for n, name in enumerate("qwertyu", 1))
    )
    assert_reads_expected_counts(letter_trials, stimuli=stimulus_list)
    assert_input_error(TRIALS.rename({"position": "vot"}), "--column position=vot")
    hz_trials = TRIALS.with_columns(position=100 * 2 ** (pl.col("position") / 12))
    result = cpbatch.run(hz_trials, reading=Reading(hz_to="semitone"))
    assert result.fits["location"].to_numpy() == pytest.approx(cpbatch.run(TRIALS).fits["location"], abs=1e-3)
    assert result.means["location_hz"][0] == pytest.approx(100 * 2 ** (result.means["location"][0] / 12))


def test_aggregated_count_formats_match_trial_counts(write_file):
    assert_reads_expected_counts(COUNTS)
    assert_reads_expected_counts(WIDE_COUNTS)
    assert_reads_expected_counts(WIDE_COUNTS.rename({"b": "n_b", "p": "n_p"}).with_columns(age=30, total=8))
    assert_reads_expected_counts(WIDE_COUNTS.with_columns(order=pl.int_range(pl.len()) % 7), labels="b,p")
    k_of_n_counts = WIDE_COUNTS.select("listener", "position", k="p", n=8)
    assert_reads_expected_counts(k_of_n_counts, labels="b,p")
    assert read_label_orders(k_of_n_counts) == {"": ("not k", "k")}
    assert_reads_expected_counts(
        WIDE_COUNTS.select("listener", "position", prop_b=(pl.col("b") / 8).round(2), trials=8), labels="b,p"
    )
    assert_reads_expected_counts(
        k_of_n_counts.rename({"k": "voiceless", "n": "of"}), labels="b,p", column=["response=voiceless", "total=of"]
    )
    assert_input_error(k_of_n_counts.with_columns(n=7), "more than the trials")
    coded_counts = COUNTS.with_columns(pl.col("response").replace_strict({"b": 1, "p": 2}))
    assert_reads_expected_counts(coded_counts, answer=["1=b", "2=p"])


@pytest.mark.parametrize("template", ["step{}", "{}"])
def test_position_columns_are_unpivoted(write_file, template):
    def write_wide_csv(table, values):
        named_table = table.with_columns(position=pl.format(template, "position")).sort("position")
        return write_file("wide.csv", named_table.pivot("position", values=values).write_csv())

    assert_reads_expected_counts(
        write_wide_csv(WIDE_COUNTS.select("listener", "position", "p", total=8), "p"), labels="b,p"
    )
    assert_reads_expected_counts(write_wide_csv(COUNTS, "n"))
    numbered_trials = TRIALS.with_columns(round=pl.int_range(pl.len()).over("listener", "position"))
    assert_reads_expected_counts(write_wide_csv(numbered_trials, "response"))


def test_missing_responses_are_counted_and_empty_listener_is_retained():
    missing_trials = pl.DataFrame({"listener": ["sim1", "sim1", "x"], "position": 1, "response": [None, "timeout", ""]})
    result = cpbatch.run(pl.concat([TRIALS, missing_trials.cast(TRIALS.schema)]))
    assert result.record.rows == {"used": TRIALS.height, "no answer": 3}
    assert result.listeners.row(-1, named=True)["status"] == "no usable trials"
    assert result.means["listeners"][0] == 3


@pytest.mark.parametrize(
    "label_pair", [("ba", "pa"), ("d", "t"), ("Rock", "Walk"), ("s", "ʃ"), ("voiced", "voiceless")]
)
def test_phonetic_labels_are_detected_without_options(label_pair):
    assert read_label_orders(relabel_trials(*label_pair)) == {"": label_pair}


@pytest.mark.parametrize("label_pair", [("0", "1"), ("f", "j"), ("s", "d"), ("left", "right"), ("no", "yes")])
def test_ambiguous_binary_codes_require_experiment_option(label_pair):
    assert_input_error(relabel_trials(*label_pair), "--different .*--experiment identification")
    assert read_label_orders(relabel_trials(*label_pair), experiment="identification") == {"": label_pair}
    assert_input_error(
        relabel_trials(*label_pair), "--experiment identification in place of --different", different=label_pair[1]
    )
    assert read_label_orders(relabel_trials(*label_pair).with_columns(file=pl.format("v{}.wav", "position"))) == {
        "": label_pair
    }


def test_scored_labels_are_not_detected_as_discrimination():
    large_trials = cpbatch.simulate_identification(10, positions=8).trials
    for is_correct in ((pl.col("position") > 4.5) == IS_P, IS_P):
        scored_trials = large_trials.select("listener", "position", correct=is_correct)
        assert_input_error(scored_trials, "--experiment identification.*--experiment discrimination")
        assert cpbatch.check(scored_trials, Reading(experiment="discrimination")).record.experiment == "discrimination"
    assert_input_error(scored_trials, "does not say which label", experiment="identification")
    peaked_trials = large_trials.select("listener", "position", correct=(pl.col("position") > 4.5) != IS_P)
    assert cpbatch.check(peaked_trials).record.experiment == "discrimination"


def test_label_options_on_stimulus_pairs_raise_input_error():
    pairs = (
        relabel_trials("f", "j").with_columns(stimulus1="position", stimulus2=pl.col("position") + 2).drop("position")
    )
    assert_input_error(pairs, "VALUE=INTERVAL", answer="f=diferent")
    assert_input_error(relabel_trials("f", "j"), "VALUE=INTERVAL", answer=["f=diferent", "j=same"])
    assert_input_error(pairs, "two sounds", labels="f,j")


def test_case_variants_are_merged_unless_phonetically_distinct():
    mixed_case_trials = relabel_trials("ba", "pa").with_columns(
        pl.when(pl.int_range(pl.len()) % 5 == 0).then(pl.col("response").str.to_uppercase()).otherwise("response")
    )
    assert read_label_orders(mixed_case_trials) == {"": ("ba", "pa")}
    assert read_label_orders(relabel_trials("s", "S"), experiment="identification") == {"": ("s", "S")}
    vowel_trials = cpbatch.simulate_identification(3, labels="i,I,e").trials
    assert_input_error(vowel_trials, "differ only in case")
    assert read_label_orders(vowel_trials, labels="i,I,e") == {"": ("i", "I", "e")}
    assert_reads_expected_counts(relabel_trials("B", "P"), labels="b,p")


def test_label_order_is_inferred_per_group():
    groups = {
        "1": relabel_trials("ba", "da"),
        "2": relabel_trials("sa", "sha"),
        "3": relabel_trials("da", "ba"),
        "4": relabel_trials("sa", "sa"),
    }
    table = pl.concat(trials.with_columns(continuum=pl.lit(name)) for name, trials in groups.items())
    expected_orders = [("ba", "da"), ("sa", "sha"), ("da", "ba"), ("sa", "sha")]
    assert list(read_label_orders(table, by=("continuum",)).values()) == expected_orders
    assert_input_error(table.filter(pl.col("continuum") < "3"), "no order along the continuum.*--by")


def test_unordered_responses_raise_input_error_with_cause():
    assert_input_error(relabel_trials("ba", "ba"), "Every answer is the label 'ba'", experiment="identification")
    rng = np.random.default_rng(0)
    large_trials = cpbatch.simulate_identification(20).trials
    assert_input_error(
        large_trials.with_columns(response=rng.choice(["ba", "da", "ga"], large_trials.height)), "no order"
    )
    nonmonotonic_responses = pl.when((pl.col("position") - 5).abs() < 2).then(pl.lit("da")).otherwise(pl.lit("ba"))
    assert_input_error(large_trials.with_columns(response=nonmonotonic_responses), "rises and falls")
    noisy_responses = pl.when(pl.Series(rng.random(large_trials.height) < 0.01)).then(pl.lit("x")).otherwise("response")
    assert_input_error(large_trials.with_columns(response=noisy_responses), r"'x' \(\d+ of 1,800 answers\).*--where")
    assert_input_error(large_trials.with_columns(response=noisy_responses), "'x' is not one of --labels", labels="b,p")
    assert_input_error(cpbatch.simulate_identification(9, labels="b,d,g").trials, "rises and falls", labels="b,g,d")
    for ratings in (rng.integers(1, 8, large_trials.height), rng.random(large_trials.height)):
        assert_input_error(large_trials.with_columns(response=ratings), "ratings")
        assert_input_error(large_trials.with_columns(response=ratings), "ratings", experiment="identification")
    assert_input_error(TRIALS, "2 to 10 different labels", labels="b,b")


def build_three_label_trials(*labels):
    """Return trials of two listeners whose middle label dominates positions 3 to 5."""
    label_indices = [0] * 20 + [0, 0] + [1] * 26 + [2, 2] + [2] * 20
    rows = [
        (listener_id, 1 + n // 10, labels[label_index])
        for listener_id in "AB"
        for n, label_index in enumerate(label_indices)
    ]
    return pl.DataFrame(rows, ["listener", "position", "response"], orient="row")


def read_label_totals(inputs, **options):
    return dict(cpbatch.check(inputs, Reading(**options)).table.group_by("response").agg(pl.sum("n")).rows())


def test_na_is_read_as_label_when_dominant_in_position_range(write_file):
    expected_totals = {"ma": 44, "na": 52, "nga": 44}
    assert (
        read_label_totals(
            write_file("na.csv", build_three_label_trials(*expected_totals).write_csv() + "A,4,NA\nA,4,\n")
        )
        == expected_totals
    )
    assert read_label_totals(build_three_label_trials(*expected_totals).group_by(pl.all()).len("n")) == expected_totals
    assert read_label_totals(build_three_label_trials("MA", "NA", "NGA"), labels="ma,na,nga") == expected_totals
    assert read_label_orders(relabel_trials("la", "na")) == {"": ("la", "na")}
    assert read_label_orders(relabel_trials("nan", "lan")) == {"": ("nan", "lan")}
    assert read_label_totals(build_three_label_trials(*expected_totals), labels="ma,nga") == {"ma": 44, "nga": 44}
    assert read_label_totals(build_three_label_trials("ba", "NA", "pa")) == {"ba": 44, "pa": 44}
    missing_trials = pl.DataFrame({"listener": "A", "position": range(1, 8), "response": "na"})
    assert read_label_totals(pl.concat([build_three_label_trials("ba", "ba", "pa"), missing_trials])) == {
        "ba": 96,
        "pa": 44,
    }


@pytest.mark.parametrize(("labels", "code"), [(("MA", "NA", "NGA"), "NA"), (("-1", "0", "1"), "-1")])
def test_ambiguous_missing_code_requires_answer_or_where_option(labels, code):
    trials, expected_totals = build_three_label_trials(*labels), dict(zip(labels, (44, 52, 44), strict=True))
    assert_input_error(trials, f"'{code}' usually marks a missed trial", experiment="identification")
    assert read_label_totals(trials, experiment="identification", answer=f"{code}={code}") == expected_totals
    del expected_totals[code]
    assert read_label_totals(trials, experiment="identification", where=f"response!={code}") == expected_totals


def test_numeric_responses_are_read_as_labels():
    assert read_label_totals(build_three_label_trials("1.0", "2.0", "2.0"), labels="1.0,2.0") == {"1.0": 44, "2.0": 96}
    assert read_label_totals(build_three_label_trials(1.0, 2.0, 2.0), answer=["1.0=b", "2.0=p"]) == {"b": 44, "p": 96}
    # A fully consistent listener has one row per position; the codes 1 and 2 must not be read as counts out of 10.
    consistent_counts = pl.DataFrame(
        {"listener": "A", "position": range(7), "response": [1, 1, 1, 2, 2, 2, 2], "n": 10}
    )
    assert_input_error(consistent_counts, "how many trials each row stands for", labels="1,2")
    assert read_label_totals(consistent_counts, experiment="identification", column="n=n") == {"1": 30, "2": 40}


def test_k_of_n_with_interior_peak_requires_explicit_option():
    peaked_counts = pl.DataFrame({"listener": "A", "position": range(7), "k": [10, 11, 12, 15, 12, 10, 10], "n": 20})
    assert_input_error(peaked_counts, "'k' does not say what it counts.*--column different=k")
    assert cpbatch.check(peaked_counts, Reading(column="different=k")).record.experiment == "discrimination"
    assert read_label_totals(peaked_counts, experiment="identification") == {"k": 80, "not k": 60}
    assert read_label_orders(peaked_counts.with_columns(k=pl.Series([0, 1, 5, 12, 20, 20, 16]))) == {"": ("not k", "k")}


def test_compare_aligns_boundaries_when_level_lacks_label():
    def build_two_context_trials(*second_labels):
        first_context = build_three_label_trials("b", "d", "g").with_columns(context=1)
        return pl.concat([first_context, build_three_label_trials(*second_labels).with_columns(context=2)])

    settings = cpbatch.Settings(compare="context", replicates=19)
    comparisons = cpbatch.run(build_two_context_trials("d", "d", "g"), settings).comparisons.filter(measure="location")
    assert comparisons.select("boundary", "listeners_b").rows() == [(1, 2), (2, 2)]
    assert comparisons["mean_a"][1] == pytest.approx(comparisons["mean_b"][1])
    with expect_input_error("boundaries can't be paired"):
        cpbatch.run(build_two_context_trials("s", "s", "z"), settings)
