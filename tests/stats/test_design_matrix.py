"""Tests of the linear design's terms and of their tests, against textbook formulas."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from cpbatch.stats.design_matrix import CONFOUNDED, EMPTY_CELL, SINGLE_LISTENER, TOO_FEW_LISTENERS, LinearDesign
from cpbatch.stats.effects import JackknifeErrors


def create_units(listener_count=60, **columns):
    index = pl.int_range(listener_count)
    defaults = {"a": index % 2, "age": pl.Series(np.random.default_rng(0).normal(30, 8, listener_count))}
    return pl.select(listener=index, **defaults | columns)


def estimate_contrasts(units, factors, covariates, response):
    """Return each term's contrasts from a least-squares fit of the expression `response`."""
    design = LinearDesign(units, factors, covariates)
    values = design.grid @ np.linalg.lstsq(design.matrix[design.row_index], units.select(response).to_numpy()[:, 0])[0]
    return {term.name: [(c.weights_b - c.weights_a) @ values for c in term.contrasts] for term in design.build_terms()}


def get_skip_reasons(units, factors, covariates=()):
    return {term.name: term.skip_reason for term in LinearDesign(units, factors, covariates).build_terms()}


def test_contrasts_recover_coefficients_in_original_units():
    units = create_units(score=pl.int_range(60) % 7)
    a, age, score = pl.col("a") - 0.5, pl.col("age") - pl.col("age").mean(), pl.col("score") - pl.col("score").mean()
    response = 2 * a + 0.3 * age - score + 0.1 * a * age + 0.05 * age * score
    estimates = estimate_contrasts(units, ["a"], ["age", "score"], response)
    expected = {"a": 2, "age": 0.3, "score": -1, "a × age": 0.1, "a × score": 0, "age × score": 0.05}
    assert {name: values[0] for name, values in estimates.items()} == pytest.approx(expected, abs=1e-6)


def test_main_effect_is_unweighted_mean_over_unequal_cells():
    units = create_units(b=(pl.int_range(60) < 12).cast(int))
    assert estimate_contrasts(units, ["a", "b"], [], pl.col("a") * (1 + 4 * pl.col("b")))["a"] == pytest.approx([3])


def test_many_levels_have_joint_terms_and_few_contrasts():
    index = pl.int_range(300)
    terms = LinearDesign(create_units(300, a=index % 10, b=index // 10 % 10), ["a", "b"], []).build_terms()
    assert [(len(term.weights), len(term.contrasts)) for term in terms] == [(9, 9), (9, 9), (81, 0)]


def test_empty_cell_leaves_main_effects_and_no_interaction():
    units = create_units(a=pl.int_range(60) % 3 > 0, b=pl.int_range(60) % 3 > 1)
    assert get_skip_reasons(units, ["a", "b"]) == {"a": None, "b": None, "a × b": EMPTY_CELL}


def test_untestable_terms_give_their_cause():
    assert get_skip_reasons(create_units(age=pl.int_range(60) % 2 * 5), ["a"], ["age"])["age"] == CONFOUNDED
    assert get_skip_reasons(create_units(age=pl.int_range(60) == 0), [], ["age"]) == {"age": SINGLE_LISTENER}
    assert get_skip_reasons(create_units(5), ["a"]) == {"a": TOO_FEW_LISTENERS}


def test_single_contrast_matches_one_sample_t_test():
    values = stats.norm.ppf((np.arange(30) + 0.5) / 30) + 0.4
    influence = ((values - values.mean()) / np.sqrt(30 * 29))[:, None]
    result = JackknifeErrors(influence, np.zeros((1, 1))).test_contrasts(values.mean(keepdims=True), np.ones((1, 1)))
    assert result.se == pytest.approx(stats.sem(values))
    assert result.p_value == pytest.approx(stats.ttest_1samp(values, 0).pvalue)


def test_joint_test_holds_its_level_with_more_contrasts_than_listeners():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(1000):
        values = rng.standard_normal((12, 14)) * np.linspace(0.3, 2, 14)
        errors = JackknifeErrors((values - values.mean(axis=0)) / np.sqrt(12 * 11), np.zeros((14, 14)))
        p_values.append(errors.test_contrasts(values.mean(axis=0), np.eye(14)).p_value)
    assert 0.005 < np.mean(np.array(p_values) <= 0.05) < 0.07


def test_dropout_biases_neither_session_nor_group_effect():
    # Half of group 1 has scores 2 below its mean and drops out; no score changes between sessions.
    listeners = create_units(score=pl.int_range(60) // 2 % 2 * 4 - 2)
    units = listeners.join(pl.DataFrame({"session": [1, 2]}), how="cross")
    units = units.filter((pl.col("session") == 1) | (pl.col("a") == 0) | (pl.col("score") > 0))
    second_group = units.filter(a=1)
    for factors, covariates in ((["session"], []), ([], ["session"])):
        estimates = estimate_contrasts(second_group, factors, covariates, pl.col("score"))
        assert estimates["session"] == pytest.approx([0], abs=1e-9)
    estimates = estimate_contrasts(units, ["a", "session"], [], pl.col("score"))
    assert [values[0] for values in estimates.values()] == pytest.approx([0, 0, 0], abs=1e-9)
