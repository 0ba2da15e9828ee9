"""Columns that vary within a listener: covariates, items and the columns of a formula."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.special import expit

import cpbatch
from cpbatch.execution.study import read_chunks, read_study
from cpbatch.experiments.identification.estimation import build_label_counts
from cpbatch.experiments.registry import EXPERIMENTS
from cpbatch.numeric.parallel import ThreadPool

IDENTIFICATION = cpbatch.Reading(experiment="identification")


def simulate_trials():
    """Return 6 listeners in 2 groups, each with 2 blocks, 2 words and 5 positions."""
    listener, block, word, position = np.indices((6, 2, 2, 5)).reshape(4, -1)
    is_upper = np.random.default_rng(0).random(len(position)) < expit(1.5 * (position - 2))
    return pl.DataFrame(
        {
            "listener": [f"s{index}" for index in listener],
            "group": np.where(listener < 3, "a", "b"),
            "block": block + 1,
            "word": np.where(word, "007", "7"),
            "position": position + 1.0,
            "response": np.where(is_upper, "pa", "ba"),
        }
    )


TRIALS = simulate_trials()


def read_input(inputs, reading=IDENTIFICATION, **options):
    """Return the run metadata and the clean table."""
    study = read_study(inputs, cpbatch.Settings(**options), reading, EXPERIMENTS)
    return study.record, next(read_chunks(study.dataset, study.experiment, [range(study.record.listeners)]))[1]


def test_clean_table_has_a_row_per_combination_of_trial_columns():
    record, clean_table = read_input(pl.concat([TRIALS, TRIALS]), covariate="BLOCK", item="Word")
    settings = record.settings
    assert (settings.covariate, settings.item, settings.trial_columns) == (("block",), "word", ("block", "word"))
    columns = ["listener", "block", "word", "position", "response"]
    expected = TRIALS.select(*columns, n=pl.lit(2, pl.Int64)).sort(columns)
    assert_frame_equal(clean_table.select(*columns, "n"), expected)
    shuffled = pl.concat([TRIALS, TRIALS]).sample(fraction=1, shuffle=True, seed=1)
    assert_frame_equal(read_input(shuffled, covariate="block", item="word")[1], clean_table)


def test_listener_tables_do_not_depend_on_trial_columns():
    # One listener has no answer, and the positions of one block have floating-point error.
    trials = TRIALS.with_columns(
        response=pl.when(pl.col("listener") != "s1").then("response"),
        position=pl.col("position") * (1 + (pl.col("block") == 2) * 2e-16),
    )
    assert trials["position"].n_unique() > 5
    results = []
    for options in ({}, {"covariate": "block", "item": "word"}):
        record, clean_table = read_input(trials, **options)
        results.append(EXPERIMENTS["identification"].analyse_chunk(clean_table, record.settings, ThreadPool()))
        assert len(build_label_counts(clean_table, record.settings).position) == 25
    for name in ("listeners", "fits", "curves"):
        assert_frame_equal(results[0][name], results[1][name], check_exact=True)


def test_trial_covariate_is_parsed_with_the_decimal_mark_of_each_file(tmp_path):
    for name, separator, values in (("a", ";", ["0,50", "1,25"]), ("b", ",", ["0.5", "NA"])):
        rows = TRIALS.filter(group=name).with_columns(pl.col("block").replace_strict([1, 2], values))
        rows.rename({"block": "cue" if name == "a" else "Cue"}).write_csv(tmp_path / f"{name}.csv", separator=separator)
    record, clean_table = read_input(tmp_path, covariate="cue")
    totals = clean_table.group_by("cue").agg(pl.col("n").sum())
    assert dict(totals.iter_rows()) == {0.5: 60, 1.25: 30, None: 30}
    assert any("'cue' is empty for 30 rows" in note for note in record.notes)


def test_formula_columns_keep_their_types():
    trials = TRIALS.with_columns(
        is_late=pl.col("block") == 2,
        talker=pl.col("word").cast(pl.Categorical),
        cue=pl.col("block") / 4,
        unused="block",
    )
    record, clean_table = read_input(trials, formula="response ~ position * group + is_late + cue + (1 | talker)")
    assert record.settings.trial_columns == ("is_late", "cue", "talker")
    assert clean_table.select(record.settings.trial_columns).dtypes == [pl.Boolean, pl.Float64, pl.String]
    assert not any("pooled" in note for note in record.notes)


def test_formula_columns_get_the_spelling_of_the_input():
    trials = TRIALS.rename({"word": "Target word"})
    record, _ = read_input(trials, formula="response ~ Group + scale(BLOCK) + (1 | target_word)")
    assert record.settings.formula == "response ~ group + scale(block) + (1 | `Target word`)"
    assert record.settings.trial_columns == ("block", "Target word")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"item": "speaker"}, "has no column 'speaker'"),
        ({"formula": "response ~ age + (1 | listener)"}, "has no column 'age'"),
        ({"item": "position"}, "already in use"),
        ({"item": "listener"}, "already in use"),
        ({"covariate": "response"}, "already in use"),
        ({"item": "group", "compare": "group"}, "both name group"),
        ({"item": "block", "covariate": "block"}, "both name block"),
        ({"covariate": "block", "compare": "block"}, "analysed apart"),
        ({"item": "label"}, "the results have a column of that name"),
        ({"covariate": "text"}, "where numbers are needed"),
        ({"item": "constant"}, "only one value"),
        ({"item": "empty"}, "is empty in every row"),
    ],
)
def test_invalid_columns_are_rejected(options, message):
    trials = TRIALS.with_columns(label="word", text="x" + pl.col("word"), constant=pl.lit("x"), empty=None)
    with pytest.raises(cpbatch.InputError, match=message):
        read_input(trials, **options)


OWN_WORDS = pl.col("group") + pl.col("word")


@pytest.mark.parametrize(
    ("columns", "options", "expected_item"),
    [
        ({"word": OWN_WORDS}, {}, "word"),
        ({"Talker ID": "t" + pl.col("listener")}, {}, "Talker ID"),
        ({"word": pl.format("{}{}", "block", "word")}, {"compare": "block"}, "word"),
        ({"word": OWN_WORDS}, {"item": ""}, None),
        ({"word": OWN_WORDS}, {"compare": "block"}, None),
        ({"list": OWN_WORDS}, {}, None),
        ({"word": "group"}, {}, None),
        ({"word": pl.format("{}{}", "group", "position")}, {}, None),
        ({"word": OWN_WORDS + pl.col("response")}, {}, None),
    ],
)
def test_items_are_detected_if_the_compared_levels_differ_in_them(columns, options, expected_item):
    record, clean_table = read_input(TRIALS.with_columns(**columns), **{"compare": "group", **options})
    assert record.settings.item == expected_item
    assert any("source of error" in note for note in record.notes) == bool(expected_item)
    assert record.settings.trial_columns == (("word",) if expected_item == "word" else ())
    assert expected_item is None or expected_item in clean_table


@pytest.mark.parametrize("first_boundary", [4.5, 1.5])
@pytest.mark.parametrize("lapse_labels", [(0, 9), range(10)])
def test_lapses_do_not_change_the_order_of_ten_labels(first_boundary, lapse_labels):
    generator, position = np.random.default_rng(0), np.repeat(np.arange(1.0, 41), 100)
    percept = position + generator.normal(0, 0.6, len(position))
    label_index = np.searchsorted(np.linspace(first_boundary, 36.5, 9), percept)
    is_lapse = generator.random(len(position)) < 0.15
    label_index[is_lapse] = generator.choice(lapse_labels, is_lapse.sum())
    labels = tuple("jihgfedcba")
    trials = pl.DataFrame({"listener": "s", "position": position, "response": np.array(labels)[label_index]})
    assert read_input(trials)[0].settings.label_orders == (("", labels),)
