"""Tests of the table `effects`, its correction over measures, and the sentences that report it."""

import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import stats

import comparison_validation as validation
import cpbatch
from cpbatch import InputError, Settings
from cpbatch.reporting.comparison_methods import describe_comparison_methods
from cpbatch.reporting.comparison_tables import build_comparison_details
from cpbatch.reporting.comparison_terms import MeasureLabel
from cpbatch.reporting.comparisons import build_comparison_findings
from cpbatch.stats.comparisons import Measure, build_comparison_tables
from cpbatch.stats.groups import partition_groups
from cpbatch.stats.multiplicity import adjust_p_values

X, Y = (Measure(name, pl.col(name)) for name in "xy")


def simulate_listeners(listener_count=40, **level_counts):
    """Return listeners with crossed factors of `level_counts`, and normal `x`, `y`, `age` and `score`."""
    rng, index = np.random.default_rng(0), np.arange(listener_count)
    levels = np.unravel_index(index % np.prod([1, *level_counts.values()]), [1, *level_counts.values()])[1:]
    values = {name: rng.normal(size=listener_count) for name in ("x", "y", "age", "score")}
    return pl.DataFrame({"listener": index, **dict(zip(level_counts, levels, strict=True)), **values})


def build_tables(table, measures, settings, keys=()):
    return build_comparison_tables(partition_groups(table, keys), measures, settings)


def describe_tables(tables, settings):
    """Return the findings as one string per term, and the tables of details."""
    labels = {name: MeasureLabel(name) for name in tables["effects"]["measure"]}
    arguments = tables["comparisons"], labels, settings, tables["effects"]
    return [block.text for block in build_comparison_findings(*arguments)], build_comparison_details(*arguments)


def test_covariate_and_factor_are_adjusted_for_each_other():
    table = simulate_listeners(a=2).with_columns(age=pl.col("age") + 3 * pl.col("a"), x=pl.col("x") + 4 * pl.col("a"))
    effects = build_tables(table, [X], Settings(compare="a", covariate="age"))["effects"]
    a, age, x = table["a"].to_numpy() - 0.5, (table["age"] - table["age"].mean()).to_numpy(), table["x"].to_numpy()
    matrix = np.column_stack([np.ones(40), a, age, a * age])
    estimates = np.linalg.lstsq(matrix, x)[0]
    deleted = np.array([np.linalg.lstsq(np.delete(matrix, row, 0), np.delete(x, row))[0] for row in range(40)])
    assert effects["term"].to_list() == ["a", "age", "a × age"]
    assert effects["estimate"].to_numpy() == pytest.approx(estimates[1:])
    inverse = np.linalg.pinv(matrix)
    bias = (inverse**2 / (1 - np.diag(matrix @ inverse))).sum(axis=1) / (inverse**2).sum(axis=1)
    assert effects["se"].to_numpy() == pytest.approx(np.sqrt(((deleted - estimates) ** 2).sum(axis=0) / bias)[1:], 1e-5)
    assert effects["p_value"][0] < 0.001 < 0.05 < effects["p_value"][1]


def test_degrees_of_freedom_match_bell_and_mccaffrey():
    table = simulate_listeners().with_columns((2 * pl.col("age")).exp().clip(upper_bound=9), pl.col("x").sign())
    matrix = np.column_stack([np.ones(40), table["age"]])
    residual_maker = np.eye(40) - matrix @ np.linalg.pinv(matrix)
    weights = np.linalg.pinv(matrix)[1] / residual_maker.diagonal()
    eigenvalues = np.linalg.eigvalsh(weights[:, None] * residual_maker * weights)
    effects = build_tables(table, [X], Settings(covariate="age"))["effects"]
    assert effects["df"][0] == pytest.approx(eigenvalues.sum() ** 2 / (eigenvalues**2).sum(), 1e-5)


def test_trimmed_slope_resists_outliers():
    x = pl.when(pl.col("age") > 1.3).then(-50).otherwise(2 * pl.col("age") + 0.1 * pl.col("x"))
    table, measures = simulate_listeners(100).with_columns(x=x, y=x), [X._replace(trim=True), Y]
    trimmed_slope, slope = build_tables(table, measures, Settings(covariate="age"))["effects"]["estimate"]
    assert slope < 0 and trimmed_slope == pytest.approx(2, abs=0.1)


def test_joint_test_is_near_anova_and_limits_contrasts():
    table = simulate_listeners(600, a=6, b=4).with_columns(x=pl.col("x") + 0.3 * (pl.col("a") == 2))
    tables = build_tables(table, [X], Settings(compare=("a", "b"), replicates=19))
    assert tables["effects"]["term_df"].to_list() == [5, 3, 15]
    assert dict(tables["comparisons"]["term"].value_counts().iter_rows()) == {"a": 5, "b": 6}
    expected = stats.f_oneway(*(rows["x"] for rows in table.partition_by("b"))).pvalue
    assert tables["effects"]["p_value"][1] == pytest.approx(expected, abs=0.05)


def test_p_is_adjusted_over_primary_measures_and_other_keys():
    table = simulate_listeners(80, a=2, distance=2)
    for measure, test_count in (((), 4), ("y", 2)):
        effects = build_tables(table, [X, Y], Settings(compare="a", measure=measure), ["distance"])["effects"]
        primary = effects.filter("primary_measure")
        assert primary.height == effects["p_adjusted"].count() == test_count
        assert primary["p_adjusted"].min() == pytest.approx(min(test_count * primary["p_value"].min(), 1))


@pytest.mark.parametrize("covariate", [(), "age"])
@pytest.mark.parametrize("level_count", [2, 3])
def test_difference_within_tolerance_is_zero(covariate, level_count):
    table = simulate_listeners(a=level_count).with_columns(x=5 + 1e-6 * (pl.col("x") + 9 * pl.col("a") + pl.col("age")))
    tables = build_tables(table, [X._replace(tolerance=pl.lit(1e-3))], Settings(compare="a", covariate=covariate))
    assert set(tables["effects"]["p_value"]) == {1} and set(tables["comparisons"]["difference"]) == {0}


@pytest.mark.parametrize(
    "options", [{"compare": ("a", "b")}, {"compare": "a"}, {"compare": "b", "covariate": ("age", "score")}]
)
@pytest.mark.parametrize("scale", ["linear", "log"])
def test_sentences_give_the_numbers_of_their_tables(options, scale):
    x = pl.col("x") / 3 + pl.col("a") * (1 + pl.col("b")) + pl.col("age") * (pl.col("b") + pl.col("score"))
    table, settings = simulate_listeners(120, a=3, b=2).with_columns(x=(x / 5).exp()), Settings(**options)
    tables = build_tables(table, [X._replace(scale=scale), Y], settings)
    findings, details = describe_tables(tables, settings)
    rows = [" | ".join(row) for block in details for row in block.rows]
    assert len(findings) == tables["effects"]["term"].n_unique()
    for finding in findings:
        assert finding.count("adjusted p") >= 2
        for interval, p in re.findall(r"\((?:95% CI ([^;]+))?[^)]*adjusted p (?:= )?([^)]+)\)", finding):
            assert any(interval in row and row.endswith(f"| {p}") for row in rows)


@pytest.mark.parametrize(
    ("width_change", "lapse_change", "expected"),
    [
        (-3, 0, "That comes from the boundary's width .* no evidence that it comes from the lapse rate"),
        (0, -3, "That comes from the lapse rate .* no evidence that it comes from the boundary's width"),
        (-3, -3, "That comes from both"),
        (0, 0, "The data can't say"),
        (-3, 3, "That comes from the boundary's width .* in the opposite direction"),
    ],
)
def test_consistency_is_explained_by_width_and_lapse(width_change, lapse_change, expected):
    changes = {"consistency": 3, "width": width_change, "lapse": lapse_change}
    measures = [Measure(name, (pl.col("x") + change * pl.col("a")).exp(), "log") for name, change in changes.items()]
    settings = Settings(compare="a", measure="consistency")
    (finding,), _ = describe_tables(build_tables(simulate_listeners(a=2), measures, settings), settings)
    assert "times as high for a 1 as for a 0" in finding and re.search(expected, finding)


def test_untestable_slope_is_reported_with_its_cause():
    table, settings = simulate_listeners().with_columns(age=pl.col("listener") == 0), Settings(covariate="age")
    (finding,), _ = describe_tables(build_tables(table, [X], settings), settings)
    assert finding.endswith("That can't be tested for x: only one listener's value differs.")


def test_methods_omit_permutations_for_rows_of_a_model():
    settings = Settings(compare="a")
    tables = build_tables(simulate_listeners(a=2), [X, Y], settings)
    tables = adjust_p_values({name: rows.with_columns(test_method=None) for name, rows in tables.items()}, "xy", [])
    methods = " ".join(describe_comparison_methods(tables["comparisons"], settings, tables["effects"]))
    assert "Holm" in methods and "permutation" not in methods


def test_declared_peak_location_is_tested_although_uncommon():
    trials = validation.simulate_peak_counts(8, 0.9, 4, np.random.default_rng(0))
    settings = Settings(compare="group", measure="location 2 of 2", max_peaks=2, replicates=19)
    result = cpbatch.run(trials.with_columns(group=pl.col("listener").rank("dense") % 2), settings)
    assert result.effects.filter("primary_measure")["measure"].to_list() == ["location 2 of 2"]
    assert "eak location 2 of 2" in result.summary()


@pytest.mark.parametrize(
    ("simulate", "valid_name"),
    [
        (cpbatch.simulate_discrimination, "location 1 of 2"),
        (cpbatch.simulate_identification, "consistency"),
        (cpbatch.simulate_adaptation, "d_prime"),
    ],
)
def test_invalid_measure_is_refused(simulate, valid_name):
    trials, settings = simulate(2).trials, Settings(measure="advantage")
    with pytest.raises(InputError, match="Add `compare` or `covariate`"):
        cpbatch.run(trials, settings)
    with pytest.raises(InputError, match=f"give one of .*{valid_name}"):
        cpbatch.run(trials, replace(settings, compare="group"))


def test_relate_refuses_invalid_measure():
    with pytest.raises(InputError, match="give one of 'categoricity', 'advantage', 'excess'"):
        cpbatch.relate("labels", "pairs", compare="group", measure="width")
