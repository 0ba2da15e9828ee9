"""--formula: its syntax, its agreement with lme4, and its description in the summary."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import cpbatch
from cpbatch import InputError, Settings
from cpbatch.experiments.identification.cohort.formula import find_formula_columns
from cpbatch.experiments.identification.cohort.regression import build_regression_tables
from cpbatch.experiments.identification.reporting.regression import describe_regression_methods


def simulate_trials():
    """Return 16 listeners × 6 positions × 6 words × 2 conditions, less a random tenth of the trials."""
    rng = np.random.default_rng(3)
    listener, step, word, condition = np.indices((16, 6, 6, 2)).reshape(4, -1)
    intercepts, slopes, shifts = rng.normal(size=(3, 16))[:, listener]
    log_odds = (step - 2.5) * (0.9 + 0.3 * slopes) + 0.8 * intercepts + condition * (0.4 + 0.9 * shifts)
    log_odds += np.linspace(-0.8, 0.8, 6)[word]
    trials = {
        "listener": [f"s{index}" for index in listener],
        "position": 10.0 * step + 10,
        "word": [f"w{index}" for index in word],
        "condition": np.array(["Noise", "clear"])[condition],
        "group": np.array(["x", "y", "z"])[listener % 3],
        "block": np.array([2, 10, 1])[word % 3],
        "response": np.where(rng.logistic(size=len(step)) < log_odds, "p", "b"),
    }
    return pl.DataFrame(trials).filter(rng.random(len(step)) < 0.9)


TRIALS = simulate_trials()
# From lme4 2.0.6, with "clear" as the first level and glmerControl("bobyqa", calc.derivs = TRUE, tolPwrss = 1e-12).
# For each formula: the terms' estimates and SEs, the random effects' SDs and correlations, the log-likelihood and BIC.
LME4_FITS = {
    "position * condition + (1 + position | listener) + (1 | word)": (
        {
            "(Intercept)": (-2.7138, 0.49202),
            "position": (0.0813, 0.010129),
            "conditionNoise": (-1.098, 0.4229),
            "position:conditionNoise": (0.022566, 0.010813),
        },
        {
            "listener (Intercept)": (1.394, None),
            "listener position": (0.0251, -0.5704),
            "word (Intercept)": (0.4573, None),
        },
        (-498.737, 1052.972),
    ),
    "scale(position) + factor(block) + (scale(position) || listener)": (
        {
            "(Intercept)": (0.25024, 0.30764),
            "scale(position)": (1.5159, 0.14618),
            "factor(block)2": (-0.6005, 0.19707),
            "factor(block)10": (-0.21376, 0.19576),
        },
        {
            "listener (Intercept)": (1.09, None),
            "listener scale(position)": (0.4009, None),
        },
        (-506.612, 1054.848),
    ),
    "0 + condition/log(position) + (0 + condition | listener)": (
        {
            "conditionclear": (-7.8025, 0.90371),
            "conditionNoise": (-9.5812, 1.001),
            "conditionclear:log(position)": (2.3154, 0.24194),
            "conditionNoise:log(position)": (2.7319, 0.27173),
        },
        {
            "listener conditionclear": (1.323, None),
            "listener conditionNoise": (1.043, 0.7559),
        },
        (-513.787, 1076.136),
    ),
    '(relevel(group, ref = "y") + I((position-35)/10))^2 + (1 | listener/condition)': (
        {
            "(Intercept)": (-0.86373, 0.44424),
            'relevel(group, ref = "y")x': (1.4177, 0.59748),
            'relevel(group, ref = "y")z': (0.80384, 0.6195),
            "I((position - 35)/10)": (1.1836, 0.12575),
            'relevel(group, ref = "y")x:I((position - 35)/10)': (-0.38564, 0.1543),
            'relevel(group, ref = "y")z:I((position - 35)/10)': (-0.46125, 0.15427),
        },
        {
            "condition:listener (Intercept)": (0.706, None),
            "listener (Intercept)": (0.7684, None),
        },
        (-498.667, 1052.833),
    ),
    'I(position - 35) * I((group == "y") - 0.5) + (1 + I(position - 35) | listener)': (
        {
            "(Intercept)": (-0.22149, 0.28817),
            "I(position - 35)": (0.095228, 0.0084896),
            'I((group == "y") - 0.5)': (-1.122, 0.5739),
            'I(position - 35):I((group == "y") - 0.5)': (0.03676, 0.01658),
        },
        {
            "listener (Intercept)": (0.9977, None),
            "listener I(position - 35)": (0.01707, 0.6993),
        },
        (-506.324, 1061.210),
    ),
}


def fit_formula(formula, trials=TRIALS, labels=("b", "p")):
    settings = Settings(formula=formula, label_orders=(("", labels),))
    tables = build_regression_tables(trials.with_columns(n=1).lazy(), trials.select("listener").unique(), settings)
    return tables["regression"], tables["random_effects"]


@pytest.mark.parametrize("formula", LME4_FITS)
def test_fit_matches_lme4(formula):
    expected_fixed, expected_random, expected_criteria = LME4_FITS[formula]
    fixed, random = fit_formula(formula)
    assert fixed["term"].to_list() == list(expected_fixed)
    assert fixed.select("estimate", "se").rows() == [
        pytest.approx(values, rel=0.002, abs=1e-4) for values in expected_fixed.values()
    ]
    assert {f"{grouping} {term}": (sd, correlation) for _, grouping, term, sd, correlation in random.rows()} == {
        name: pytest.approx(values, abs=0.002) for name, values in expected_random.items()
    }
    assert fixed.select("log_likelihood", "bic").row(0) == pytest.approx(expected_criteria, abs=0.01)


def test_fit_is_independent_of_row_order_and_units():
    formula = "position + (position | listener)"
    fixed, _ = fit_formula(formula)
    assert fit_formula(f"response ~ {formula}", TRIALS.reverse())[0].equals(fixed)
    rescaled, _ = fit_formula(f"~ {formula}", TRIALS.with_columns(pl.col("position") * 100 + 50_000))
    assert 100 * rescaled["estimate"][1] == pytest.approx(fixed["estimate"][1], rel=1e-4)
    assert rescaled["z"][1] == pytest.approx(fixed["z"][1], rel=1e-4)


def test_random_terms_may_share_some_of_their_slopes():
    formula = "condition + position + block + (condition + position | listener) + (block + position | listener)"
    fixed, random = fit_formula(formula, TRIALS.filter(pl.col("listener") < "s2"))
    assert fixed["estimate"].count() == 4
    assert random["term"].to_list() == ["(Intercept)", "conditionNoise", "position", "(Intercept)", "block", "position"]


def test_each_boundary_has_a_regression():
    response = pl.when(pl.col("response") == "p", pl.col("condition") == "clear").then(pl.lit("t"))
    formula = "position + (1 | listener)"
    fixed, _ = fit_formula(formula, TRIALS.with_columns(response=response.otherwise("response")), ("b", "p", "t"))
    assert fixed["boundary"].to_list() == [1, 1, 2, 2] and fixed[:2].equals(fit_formula(formula)[0])


def test_incomplete_trials_and_redundant_terms_are_reported():
    trials = TRIALS.with_columns(age=pl.when(pl.col("listener") != "s0").then(pl.col("block")))
    fixed, _ = fit_formula("block + age + (1 | listener)", trials)
    assert fixed["term"].to_list() == ["(Intercept)", "block"] and fixed["listeners"][0] == 15
    assert f"omits {trials['age'].null_count()} trials" in fixed["warning"][0] and "them: age." in fixed["warning"][0]


@pytest.mark.parametrize(
    ("formula", "condition", "reason"),
    [
        ("log(group) + (1 | listener)", True, "group, which is not numeric"),
        ("log(position - 10) + (1 | listener)", True, "log(position - 10) is infinite or undefined"),
        ('relevel(group, "w") + (1 | listener)', True, "group has no level 'w'"),
        ("position + (0 + position | listener)", True, "Add (1 | listener)"),
        ("position + (condition | listener)", True, "only if the fixed effects have it"),
        ("group + (1 | listener)", pl.col("group") == "x", "group has only one level"),
        ("(1 | word)", pl.col("word") == "w0", "word has only one level"),
        ("(1 | listener)", pl.col("listener") < "s11", "at least 4 listeners"),
        ("(1 | listener)", pl.col("response") == "p", "one side of the boundary"),
        ("position + (1 | listener)", (pl.col("response") == "p") == (pl.col("position") > 30), "predicted perfectly"),
    ],
)
def test_unfittable_model_has_one_row_with_the_reason(formula, condition, reason):
    fixed, random = fit_formula(formula, TRIALS.filter(condition))
    assert fixed["term"].to_list() == [None] and reason in fixed["warning"][0] and random.is_empty()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("", "ends where a term is expected"),
        ("y ~ position + (1 | listener)", "its left side is y"),
        ("position * group", "no random effects"),
        ("position + 1 | listener", "needs parentheses"),
        ("position + (1 | listener", "closing parenthesis"),
        ("position group + (1 | listener)", "'group' where an operator"),
        ("position * (1 | listener)", "must be added"),
        ("position^2 + (1 | listener)", "write I(position^2)"),
        ("position/10 + (1 | listener)", "inside I()"),
        ("poly(position, 2) + (1 | listener)", "poly() is not supported"),
        ("scale(position, 5) + (1 | listener)", "scale() takes only"),
        ("word %in% group + (1 | listener)", "'%in%'"),
        ("response + (1 | listener)", "can't be a predictor"),
        ("position + (1 | listener + word)", "is not a grouping"),
        ("(" * 550, "nested too deeply"),
    ],
)
def test_invalid_formula_is_rejected(formula, message):
    with pytest.raises(InputError, match=re.escape(message)):
        cpbatch.run(TRIALS, Settings(formula=formula))


def test_missing_glmm_error_says_what_to_install(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "glmm" else find_spec(name))
    with pytest.raises(InputError, match="pip install glmm"):
        cpbatch.run(TRIALS, Settings(formula="(1 | listener)"))


def test_formula_columns_omit_roles_functions_and_levels():
    formula = 'response ~ scale(position, scale = F) * `test pen` + I(group == "x") + (1 | listener/word)'
    assert find_formula_columns(formula) == ["test pen", "group", "word"]


def test_run_fits_each_by_group_without_reversed_listeners():
    reversed_trials = TRIALS.filter(listener="s0").with_columns(listener=pl.lit("r"), position=70 - pl.col("position"))
    formula = "response ~ position + factor(block) + (1 | listener) + (1 | word)"
    result = cpbatch.run(pl.concat([TRIALS, reversed_trials]), Settings(by="condition", formula=formula))
    expected, _ = fit_formula(formula, TRIALS.filter(condition="clear"))
    assert result.regression.filter(condition="clear").drop("condition").equals(expected)
    summary = " ".join(result.summary().split())
    assert f"for condition clear: {formula}. It gives the log odds of “p”, for 16 listeners" in summary
    assert "has no lapses" in summary and formula in next(describe_regression_methods(result))


def test_run_without_formula_has_no_regression():
    result = cpbatch.run(TRIALS)
    assert result.regression.is_empty() and "regression" not in result.summary()


def test_stored_default_regression_keeps_its_description():
    result = cpbatch.load(Path(__file__).parents[1] / "data" / "format-1-identification")
    assert "with position counted from" in " ".join(result.summary().split())
    assert "centred on the middle of the continuum" in next(describe_regression_methods(result))
