"""Tests of the mapping from response codes to same/different, and of the errors for ambiguous codes."""

import polars as pl
import pytest

import cpbatch
from sample_data import (
    EXPECTED_COUNTS,
    FAST_SETTINGS,
    IS_DIFFERENT,
    LOWER_STIMULUS,
    PAIRS,
    SAMPLES_DIRECTORY,
    TRIALS,
    UPPER_STIMULUS,
    assert_input_error,
    assert_reads_counts,
    get_error_hints,
    select_counts,
)


@pytest.mark.parametrize("codes", [("1", "0"), ("2", "1"), ("q", "p"), ("no", "yes"), ("d", "s"), ("['k']", "['d']")])
def test_ambiguous_response_codes_require_different_option(codes):
    key_coded_trials = TRIALS.with_columns(pl.col("response").replace(["different", "same"], codes))
    key = codes[0].strip("[']")
    assert_input_error(key_coded_trials, f"Say which means different: .*--different {key}")
    assert_reads_counts(key_coded_trials, different=key.upper())
    assert_input_error(key_coded_trials, "--different z: .* has only", different="z")
    trials_with_third_code = pl.concat([key_coded_trials, key_coded_trials[:1].with_columns(response=pl.lit("x"))])
    assert_input_error(trials_with_third_code, "row 97, column 'response': 'x' is not an answer", different=key)


def test_different_option_accepts_counterbalanced_key_column():
    key = pl.when(listener="007").then(pl.lit("q")).otherwise(pl.lit("p"))
    key_coded_trials = TRIALS.with_columns(
        response=pl.when(IS_DIFFERENT).then(key).otherwise(key.replace({"q": "p", "p": "q"})), Key=key
    )
    assert_reads_counts(key_coded_trials, different="Key")
    assert_input_error(
        key_coded_trials.with_columns(Key=pl.lit("left")),
        "column 'Key': 'left' is not one of the answers",
        different="Key",
    )
    assert_input_error(
        pl.concat([key_coded_trials, key_coded_trials[:1].with_columns(response=pl.lit("x"))]),
        "a third answer",
        different="Key",
    )


def test_reversed_keys_are_reported_in_summary():
    catch_trials = pl.DataFrame(
        {"listener": ["007", "012"], "position": 3.0, "response": ["same", "different"], "distance": 0}
    )
    inputs = [TRIALS.with_columns(distance=2), catch_trials]
    for summary in (cpbatch.check(inputs).summary(), cpbatch.run(inputs, FAST_SETTINGS).summary()):
        assert "1 listener answered different more often on identical pairs than on others: '012'" in summary


def test_correct_column_is_converted_to_response_counts():
    pairs = TRIALS.select(
        "listener", stimulus1=LOWER_STIMULUS, stimulus2=UPPER_STIMULUS, correct=IS_DIFFERENT.cast(int)
    )
    assert_reads_counts(pairs)
    identical_pair_counts = cpbatch.check(
        pairs.with_columns(stimulus1=pl.col("stimulus1") + 1, stimulus2=pl.col("stimulus2") - 1)
    ).table
    assert select_counts(identical_pair_counts.rename({"same": "different", "different": "same"})).equals(
        EXPECTED_COUNTS
    )
    missed_trials = pairs[:1].with_columns(pl.lit(0, pl.Int64).alias("correct"), response=pl.lit("None"))
    key_coded_trials = pl.concat([pairs.with_columns(response=pl.lit("f")), missed_trials])
    assert assert_reads_counts(key_coded_trials, column="correct=correct").record.rows["no answer"] == 1


def test_missed_trial_is_detected_from_same_screen_response():
    table = PAIRS.select(
        pl.exclude("response"), **{"Answer.ACC": IS_DIFFERENT.cast(int), "Answer.RESP": 1, "Welcome.RESP": 5}
    )
    missed_trials = table[:3].with_columns(pl.lit(None, pl.Int32).alias("Answer.RESP"))
    assert_reads_counts(pl.concat([table, missed_trials]), column="correct=Answer.ACC")


def build_forced_choice_trials(orders, encode_response):
    """Return trials whose sounds cycle through `orders`. `encode_response` maps the chosen interval to a response."""
    rows = []
    for row_index, (listener, x, response) in enumerate(TRIALS.rows()):
        order = orders[row_index % len(orders)]
        odd_interval, incorrect_interval = order.index("B") + 1, orders[(row_index + 1) % len(orders)].index("B") + 1
        sounds = ",".join(f"s{x + (1 if (letter == 'B') == (row_index % 5 < 2) else -1):g}.wav" for letter in order)
        rows.append(
            (listener, sounds, encode_response(odd_interval if response == "different" else incorrect_interval))
        )
    return pl.DataFrame(rows, ["listener", "stimulus", "response"], orient="row")


def test_forced_choice_responses_are_scored_by_odd_interval():
    assert_reads_counts(build_forced_choice_trials(["BAA", "ABA", "AAB"], str))
    assert_reads_counts(build_forced_choice_trials(["ABAA", "AABA"], str))
    assert_reads_counts(
        build_forced_choice_trials(["BAAA", "AABA", "ABAA", "AAAB"], lambda odd_interval: (odd_interval + 1) // 2)
    )
    axb_trials = build_forced_choice_trials(["BAA", "AAB"], {1: "B", 3: "A"}.get)
    assert_input_error(axb_trials, "--answer")
    assert_reads_counts(axb_trials, answer=["A=3", "b=1"])
    assert_input_error(build_forced_choice_trials(["BAA", "AAB"], {1: 2, 3: 1}.get), "--answer")
    assert_input_error(
        build_forced_choice_trials(["BAA", "ABA", "AAB"], lambda odd_interval: odd_interval - 1), "--answer"
    )
    oddity_trials = pl.DataFrame({"listener": "A", "stimulus": ["1,1,3", "2,2,2"], "response": 3})
    assert cpbatch.check(oddity_trials).record.rows == {"used": 1, "no odd stimulus": 1}
    assert_input_error(oddity_trials.with_columns(stimulus=pl.lit("1,2,3")), "three different stimuli")


def test_axb_error_suggests_correct_answer_mapping():
    axb_trials = build_forced_choice_trials(["BAA", "AAB"], {1: "B", 3: "A"}.get)
    high_accuracy_trials = pl.concat([axb_trials.filter(TRIALS["response"] == "different")] * 2 + [axb_trials[:20]])
    answer_options = get_error_hints(high_accuracy_trials, "do best with --answer a=3 --answer b=1")[0]
    assert answer_options == {"answer": ["a=3", "b=1"]}
    assert_reads_counts(axb_trials, **answer_options)
    assert_input_error(high_accuracy_trials, "--different does not apply", different="a")


def test_ambiguous_column_roles_raise_input_error():
    trials_with_step = PAIRS.with_columns(step=pl.col("stim1"))
    stimulus_options = get_error_hints(trials_with_step, "'step' is not the midpoint")[0]
    assert stimulus_options == {"column": ["stimulus1=stim1", "stimulus2=stim2"]}
    assert_reads_counts(trials_with_step, **stimulus_options)
    assert_reads_counts(PAIRS.with_columns(position=TRIALS["position"]))
    trials_with_pair_type = PAIRS.select(pl.exclude("response"), different=1, correct=IS_DIFFERENT)
    assert_input_error(trials_with_pair_type, "what was answered or what was right")
    assert_reads_counts(trials_with_pair_type, column="correct=correct")
    assert_reads_counts(TRIALS.select("listener", "position", different=1 - IS_DIFFERENT.cast(int)), different=0)


def test_different_option_inverts_swapped_responses():
    swapped_trials = TRIALS.with_columns(pl.col("response").replace({"same": "different", "different": "same"}))
    assert_reads_counts(swapped_trials, different="same")


def test_response_error_states_that_counts_cover_all_files():
    assert_input_error(
        SAMPLES_DIRECTORY / "opensesame", r"subject-007.csv and 1 more, column 'response' has the answers"
    )
