"""Tests of the finding, methods and input errors for designs in which some effects are not identified."""

import polars as pl
import pytest

import cpbatch
from cpbatch import InputError, Settings
from cpbatch.reporting.result import ReportSource

NUMBER = pl.col("listener").str.slice(3).cast(int)
TRIALS = cpbatch.simulate_identification(18, seed=3).trials.with_columns(
    group=NUMBER % 2, age=20 + NUMBER * 7 % 11, block=pl.int_range(pl.len()).over("listener", "position") % 2
)


def describe_run(trials, **options):
    """Return the result, its summary with normalised whitespace, and its methods."""
    result = cpbatch.run(trials, Settings(**options))
    methods = ReportSource.from_result(result).build_contents(()).methods
    return result, " ".join(result.summary(verbose=True).split()), methods


def test_empty_cell_restricts_main_effects():
    trials = TRIALS.with_columns(group=NUMBER % 3 // 2, site=NUMBER % 3 % 2)
    result, text, methods = describe_run(trials, compare=("group", "site"))
    for table in (result.effects, result.comparisons):
        assert set(table.filter(term="group")["restricted_to"]) == {"site 0"}
    assert ", at site 0 only (95% CI" in text and "between listeners, at site 0 only" in text
    assert "group at site 0 only; site at group 0 only" in methods
    assert "that the test needs has no listeners" in text


def test_stratum_with_one_level_gives_reason():
    trials = TRIALS.with_columns(site=NUMBER > 12, group=pl.when(NUMBER > 12).then(0).otherwise("group"))
    assert "group has only one level here" in describe_run(trials, by="site", compare="group")[1]


def test_confounded_covariate_is_not_described_as_fitted():
    _, text, methods = describe_run(TRIALS.with_columns(dose=2 * pl.col("group")), compare="group", covariate="dose")
    assert "not adjusted for dose, and can't be separated from it" in text and "mean of dose" not in text
    assert "depended on group (a factor);" in methods and "regressed on group, with" in methods
    assert "cannot be separated from it" in methods and "Mundlak" not in methods


def test_proportion_is_omitted_for_unequal_position_ranges():
    trials = TRIALS.filter((pl.col("group") == 0) | (pl.col("position") > pl.col("position").min()))
    _, text, _ = describe_run(trials, compare="group", measure="proportion")
    assert "Does group matter? That can't be tested for proportion: the compared levels heard different" in text
    assert text.lower().count("proportion") == 2


def test_trial_covariate_changes_sd_units_and_has_no_proportion_test():
    _, text, methods = describe_run(TRIALS, covariate="block", measure=("location", "proportion"))
    assert "between curves, one for each listener and block" in text
    assert "since block varies within listeners" in text and "Mundlak 1978" in methods
    with pytest.raises(InputError, match="can't be tested for proportion"):
        cpbatch.run(TRIALS, Settings(covariate="block", measure="proportion"))


def test_level_with_one_item_is_rejected():
    trials = TRIALS.with_columns(word=pl.format("w{}", pl.col("group") * (1 + pl.col("block"))))
    with pytest.raises(InputError, match="only one value for group 0"):
        cpbatch.run(trials, Settings(compare="group", item="word"))


def test_interaction_reports_listener_count():
    _, text, _ = describe_run(
        TRIALS.with_columns(age=pl.when(NUMBER > 2).then("age")), compare="group", covariate="age"
    )
    assert "16 listeners, 2 left out" in text.partition("Is there an interaction")[2]
    assert text.count("Any listener with an empty cell in group or age is left out.") == 1
