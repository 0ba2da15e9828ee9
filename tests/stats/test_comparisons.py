"""Tests of comparisons against SciPy and least squares, and end to end from input to summary."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import stats

import comparison_validation as validation
import cpbatch
from cpbatch import InputError, Settings
from cpbatch.formatting import format_p_clause
from cpbatch.stats.comparisons import Measure, compare_measures
from cpbatch.storage.migration import migrate_tables

SCORE_MEASURES = [Measure("score", pl.col("score"))]


def simulate_scores(name, seed=0):
    listener_levels = [rows for count, rows in validation.DESIGNS[name] for _ in range(count)]
    cells = [(listener, *levels) for listener, rows in enumerate(listener_levels) for levels in rows]
    table = pl.DataFrame(cells, ["listener", "a", "b"], orient="row")
    noise = np.random.default_rng(seed).normal(size=table.height)
    return table.with_columns(score=pl.Series(noise) + pl.col("a") * (0.5 + pl.col("b")))


def compare_by_term(table, factors, measures=SCORE_MEASURES, covariates=()):
    comparisons = compare_measures(table, measures, factors, 4999, np.random.default_rng(0), covariates)
    return {row["term"]: row for row in comparisons.iter_rows(named=True)}


def assert_matches_t_test(row, expected):
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(expected.confidence_interval())
    assert row["p_value"] == pytest.approx(expected.pvalue, abs=0.03)


def get_cell_scores(table, a, b):
    return table.filter(a=a, b=b)["score"].to_numpy()


def test_mixed_design_matches_t_tests_in_either_factor_order():
    table = simulate_scores("2 × 2 mixed, 10 and 20")
    sums, differences = (
        [get_cell_scores(table, a, 1) + sign * get_cell_scores(table, a, 0) for a in (1, 0)] for sign in (1, -1)
    )
    for factors in (["a", "b"], ["b", "a"]):
        comparisons = compare_by_term(table, factors)
        assert_matches_t_test(comparisons["a"], stats.ttest_ind(sums[0] / 2, sums[1] / 2, equal_var=False))
        assert_matches_t_test(comparisons[" × ".join(factors)], stats.ttest_ind(*differences, equal_var=False))
        assert_matches_t_test(
            comparisons["b"], stats.ttest_ind(differences[0] / 2, -differences[1] / 2, equal_var=False)
        )
        labels = [(comparisons[term]["comparison"], comparisons[term]["effect_size_name"]) for term in "ab"]
        assert labels == [("between", "Hedges' g"), ("within", "Cohen's dz")]


def test_within_listener_factors_match_paired_t_tests():
    table = simulate_scores("2 × 2 within, 12")
    comparisons, differences = (
        compare_by_term(table, ["a", "b"]),
        [get_cell_scores(table, 1, b) - get_cell_scores(table, 0, b) for b in (1, 0)],
    )
    assert_matches_t_test(comparisons["a"], stats.ttest_1samp(sum(differences) / 2, 0))
    assert_matches_t_test(comparisons["a × b"], stats.ttest_rel(*differences))


def test_unbalanced_design_matches_effect_coded_regression():
    table = simulate_scores("2 × 2 between, 6 to 14")
    a, b = table.select("a", "b").to_numpy().T - 0.5
    x = np.stack([np.ones(len(a)), a, b, a * b], axis=1)
    inverse = np.linalg.pinv(x)
    estimates = inverse @ table["score"].to_numpy()
    # HC2 standard errors equal Welch's in this design.
    errors = np.sqrt(inverse**2 @ ((table["score"].to_numpy() - x @ estimates) ** 2 / (1 - np.diag(x @ inverse))))
    for row, estimate, error in zip(
        compare_by_term(table, ["a", "b"]).values(), estimates[1:], errors[1:], strict=True
    ):
        assert row["difference"] == pytest.approx(estimate) == row["mean_b"] - row["mean_a"]
        assert 2.02 < (row["difference_high"] - estimate) / error < 2.2


def test_covariate_slope_matches_regression_of_listener_means():
    table = simulate_scores("within, 16").with_columns(age=pl.col("listener") ** 2)
    means = table.group_by("listener").agg(pl.col("age", "score").mean())
    regression = stats.linregress(means["age"], means["score"])
    row = compare_by_term(table, ["a"], covariates=["age"])["age"]
    assert (row["difference"], row["listeners_a"]) == pytest.approx((regression.slope, 16))
    row = compare_by_term(means, [], covariates=["age"])["age"]
    assert (row["difference"], row["effect_size"]) == pytest.approx((regression.slope, regression.rvalue))


def test_missing_values_are_counted_and_small_samples_skip_test():
    table = simulate_scores("within, 16")
    for missing_count, is_tested in ((2, True), (14, False)):
        masked_score = pl.when((pl.col("listener") >= missing_count) | (pl.col("a") == 0)).then("score")
        row = compare_by_term(table, ["a"], [Measure("score", masked_score)])["a"]
        assert (row["listeners_a"], row["listeners_left_out"]) == (16 - missing_count, missing_count)
        assert (row["p_value"] is not None) == is_tested


def test_large_effect_is_significant_after_holm_correction():
    level = np.arange(100) // 10
    score = np.random.default_rng(0).normal(10 * (level == 0))
    table = pl.DataFrame({"listener": range(100), "a": level, "score": score})
    comparisons = compare_measures(table, SCORE_MEASURES, ["a"], 199, np.random.default_rng(0))
    assert comparisons.filter(pl.col("p_holm") <= 0.05)["level_b"].to_list() == list("123456789")


def test_height_difference_is_not_reported_as_location_difference():
    (low_peak_pool, measures), (high_peak_pool, _) = (
        validation.fit_discrimination_pool(500, height, 3, 0) for height in (0.5, 0.86)
    )
    rejection_rates = validation.estimate_rejection_rates(
        [low_peak_pool, high_peak_pool], measures[1:3], validation.DESIGNS["between, 20 and 20"], 150
    )
    location, height = rejection_rates["rate"]
    assert location <= 0.11  # 7% plus twice the sampling error.
    assert height > 0.95


@pytest.fixture(scope="module")
def training_trials():
    """Trials of two groups in two sessions. The patients' peaks are lower in session 1 only."""
    rng, tables = np.random.default_rng(0), []
    for group, session, height in (("control", 1, 0.9), ("control", 2, 0.9), ("patient", 1, 0.5), ("patient", 2, 0.9)):
        trials = validation.simulate_peak_counts(9, height, 4, rng)
        age = pl.col("listener").str.tail(1) + ",50"
        tables.append(
            trials.with_columns(listener=group + pl.col("listener"), group=pl.lit(group), session=session, age=age)
        )
    return pl.concat(tables)


def test_cli_reports_interaction_covariate_and_advantage(run_cli, tmp_path, training_trials):
    training_trials.write_csv(tmp_path / "in.csv", separator=";")
    options = "--compare group --compare session --covariate age --boundary 4 --max-peaks 1 --replicates 199"
    options += " --measure height"
    stdout = " ".join(run_cli("run", "in.csv", *options.split()).stdout.split())
    result = cpbatch.load(tmp_path / "in-results")
    interaction = result.comparisons.filter(measure="height", term="group × session").row(0, named=True)
    # Every cell has the same ages, so the adjusted interaction is that of the cells' means.
    cells = result.compared_values.filter(measure="height").group_by("group", "session")
    means = cells.agg(pl.col("measure_value").mean()).sort("group", "session")["measure_value"].to_numpy()
    assert 0 < interaction["difference_low"] < interaction["difference"] == pytest.approx(means @ [1, -1, -1, 1])
    assert f"for group control, a difference of {interaction['difference']:.2f} (95% CI" in stdout
    assert "Are pairs across 4 told apart better" in stdout
    assert sorted(result.compared_values["age"].unique()) == [n + 0.5 for n in range(9)]
    heights = result.compared_peaks.filter("selected").sort("group", "session")["height"]
    assert heights.to_list() == pytest.approx([0.9, 0.9, 0.5, 0.9], abs=0.12)
    assert result.advantage["listeners"].to_list() == [9] * 4
    html = (tmp_path / "in-results" / "report.html").read_text()
    assert all(reference in html for reference in ("Yuen, K. K.", "MacKinnon, J. G.", "Lancaster, H. O."))


def test_adaptation_comparison_reports_condition_means():
    trials = cpbatch.simulate_adaptation(12).trials.drop("word")
    result = cpbatch.run(trials, Settings(compare="condition"))
    row = result.comparisons.filter(measure="d_prime").row(0, named=True)
    members = result.listeners.filter(test_stop=row["test_stop"], condition=row["level_b"])
    assert row["mean_b"] == pytest.approx(members["d_prime"].mean())
    assert "Does condition matter" in result.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compare": ("group", "Group")}, "twice"),
        ({"compare": ("group", "session", "age")}, "at most two"),
        ({"covariate": "group"}, "numbers are needed"),
        ({"covariate": "session"}, "changes within a listener"),
        ({"covariate": "session", "by": "session"}, "no slope"),
        ({"covariate": "absent"}, "Give --covariate one"),
        ({"boundary": float("nan")}, "give a position"),
        ({"task": "2afc"}, "give one of ax"),
    ],
)
def test_invalid_comparison_settings_raise_input_error(training_trials, options, message):
    with pytest.raises(InputError) as error:
        cpbatch.run(training_trials, Settings(**options))
    assert message in error.value.command_message


def test_trimmed_means_match_yuen_test():
    table = simulate_scores("between, 8 and 32")
    row = compare_by_term(table, ["a"], [Measure("score", pl.col("score"), trim=True)])["a"]
    assert_matches_t_test(
        row, stats.ttest_ind(get_cell_scores(table, 1, 0), get_cell_scores(table, 0, 0), equal_var=False, trim=0.2)
    )
    assert (row["mean_a"], row["effect_size_name"]) == (
        pytest.approx(stats.trim_mean(get_cell_scores(table, 0, 0), 0.2)),
        "robust d",
    )


def test_identification_comparison_detects_shift_and_keeps_one_label_listener():
    trials = cpbatch.simulate_identification(24).trials
    shift = pl.col("listener").rank("dense") % 2
    responses = pl.when(pl.col("listener") == pl.col("listener").first()).then(pl.lit("b")).otherwise("response")
    trials = trials.with_columns(pl.col("position") + 2 * shift, response=responses, group=shift)
    between_row, slope_row = (
        cpbatch.run(trials, Settings(**{option: "group"}, replicates=199)).comparisons.row(0, named=True)
        for option in ("compare", "covariate")
    )
    assert between_row["measure"] == "location" and between_row["difference_low"] < 2 < between_row["difference_high"]
    assert slope_row["difference"] == pytest.approx(between_row["difference"], abs=0.01)
    assert between_row["listeners_left_out"] == slope_row["listeners_left_out"] == 0


def test_summary_supports_legacy_comparison_schema(training_trials):
    result = cpbatch.run(training_trials.filter(session=1), Settings(compare="group", max_peaks=1, replicates=99))
    stored_table = result.comparisons.drop("p_adjusted", "test_method")
    comparisons = migrate_tables(result.record, {"comparisons": stored_table.lazy()})["comparisons"].collect()
    summary = " ".join(replace(result, comparisons=comparisons, effects=pl.DataFrame()).summary().split())
    assert "Does group matter? Peak location was" in summary and "adjusted p" not in summary
    assert f"; {format_p_clause(stored_table.filter(measure='location')['p_holm'][0])})" in summary


def test_trimmed_measure_detects_shift_with_six_listeners():
    table = simulate_scores("within, 16").filter(pl.col("listener") < 6)
    assert (
        compare_by_term(table, ["a"], [Measure("score", pl.col("score") + 20 * pl.col("a"), trim=True)])["a"]["p_value"]
        < 0.05
    )


def test_confounded_factors_have_null_p_values():
    comparisons = compare_by_term(simulate_scores("between, 20 and 20").with_columns(b="a"), ["a", "b"])
    assert {term: row["p_value"] for term, row in comparisons.items()} == {"a": None, "b": None, "a × b": None}


def test_crossover_design_matches_t_tests_between_orders():
    table = simulate_scores("2 × 2 within, 12")
    table = table.filter((pl.col("a") != pl.col("b")) == (pl.col("listener") < 5))
    comparisons, orders = (
        compare_by_term(table, ["a", "b"]),
        [(get_cell_scores(table, 0, b), get_cell_scores(table, 1, 1 - b)) for b in (0, 1)],
    )
    differences, sums = ([second + sign * first for first, second in orders] for sign in (-1, 1))
    assert_matches_t_test(comparisons["a"], stats.ttest_ind(differences[0] / 2, -differences[1] / 2, equal_var=False))
    assert_matches_t_test(comparisons["b"], stats.ttest_ind(differences[0] / 2, differences[1] / 2, equal_var=False))
    assert_matches_t_test(comparisons["a × b"], stats.ttest_ind(*sums, equal_var=False))


def test_covariate_missing_value_tokens_are_parsed_as_null():
    trials = cpbatch.simulate_identification(9, seed=1).trials
    ages = dict(zip(trials["listener"].unique(), ["n/a", "None", "nan", *"456789"], strict=True))
    trials = trials.with_columns(age=pl.col("listener").replace_strict(ages))
    tests = cpbatch.run(trials, Settings(covariate="age", replicates=19)).comparisons
    assert tests.filter(measure="proportion").select("listeners_a", "listeners_left_out").rows() == [(6, 3)]


@pytest.mark.parametrize(
    ("peak_counts", "term", "max_difference"), [((0, 0, 5, 4), "a", 1), ((5, 0, 0, 4), "a × b", 2)]
)
def test_proportion_interval_is_clipped_to_valid_range(peak_counts, term, max_difference):
    rows = [
        (5 * cell_index + n, *divmod(cell_index, 2), n < count)
        for cell_index, count in enumerate(peak_counts)
        for n in range(5)
    ]
    table = pl.DataFrame(rows, ["listener", "a", "b", "peak"], orient="row")
    tests = compare_measures(
        table, [Measure("peak", pl.col("peak"), "share")], ["a", "b"], 19, np.random.default_rng(0)
    )
    estimates = tests.filter(term=term).select("difference_low", "difference", "difference_high").row(0)
    assert estimates == pytest.approx(
        [max_difference * proportion for proportion in (0.9 - stats.t.isf(0.025, 4) / 10, 0.9, 1)]
    )
