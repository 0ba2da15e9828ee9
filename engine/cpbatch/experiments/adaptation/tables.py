"""The adaptation result tables and their non-key columns, which docs/adaptation.md defines."""

from dataclasses import dataclass, field

import polars as pl

from cpbatch.stats.comparisons import COMPARISON_TABLES
from cpbatch.storage.tables import ResultTables, add_interval_columns

ROLES = ("trial", "phase", "stop", "vot", "vot1", "vot2", "response", "condition", "word")
FIT_COLUMNS = (
    "model", "trials", "log_likelihood", "parameters", "bic",
    *add_interval_columns("noise", "lapse", "bias", "preferred_vot"), "at_limit",
)  # fmt: skip
DETECTION_MEASURES = ("d_prime", "d_prime_2ifc", "criterion", "log_beta", "log_odds_first")
DETECTION_COUNTS = ("trials", "first_responses", "signal_trials", "hits", "noise_trials", "false_alarms")
T_TEST_COLUMNS = ("listeners", "mean", "se", "t", "df", "p_value")
GENERALISATION_COLUMNS = ("longer_after_long", "longer_after_short", "t", "df", "p_value", "generalised")
COHORT_ESTIMATES = tuple(name + end for name in ("noise", "lapse", "bias") for end in ("", "_low", "_high", "_sd"))
RANK_COUNTS = ("trials", "both", "one", "neither", "chose_keeper")
_REGRESSION_KEYS = {"blocks": pl.String, "predictor": pl.String}
REGRESSION_SCHEMA = pl.Schema(
    {
        **_REGRESSION_KEYS,
        "term": pl.String,
        **dict.fromkeys(("estimate", "se", "z", "p_value", "log_likelihood", "bic"), pl.Float64),
        "converged": pl.Boolean,
        "singular": pl.Boolean,
        "trials": pl.Int64,
        "listeners": pl.Int64,
        "warning": pl.String,
    }
)
RANDOM_EFFECTS_SCHEMA = pl.Schema(
    {**_REGRESSION_KEYS, "grouping": pl.String, "term": pl.String, "sd": pl.Float64, "correlation": pl.Float64}
)
LEFT_OUT_SCHEMA = pl.Schema({"analysis": pl.String, "reason": pl.String})

TABLE_COLUMNS = {
    "cohort": ("test_stop", "listeners", *COHORT_ESTIMATES, *GENERALISATION_COLUMNS),
    "listeners": (
        "condition",
        "test_stop",
        "status",
        *DETECTION_MEASURES,
        *DETECTION_COUNTS,
        "before_exposure",
        "excluded",
    ),
    "fits": ("test_stop", *FIT_COLUMNS),
    "models": ("test_stop", *FIT_COLUMNS),
    "beliefs": ("test_stop", "block", "stop", "mean", "sd"),
    "regression": ("test_stop", *REGRESSION_SCHEMA),
    "random_effects": ("test_stop", *RANDOM_EFFECTS_SCHEMA),
    "detection": ("test_stop", "condition", "measure", *T_TEST_COLUMNS),
    "rank_order": ("test_stop", "condition", *RANK_COUNTS, "listeners", "estimate", "se", "t", "df", "p_choice"),
    "left_out": ("test_stop", *LEFT_OUT_SCHEMA),
    "input": ROLES,
    **COMPARISON_TABLES,
}


@dataclass(frozen=True, eq=False, repr=False)
class AdaptationResultTables(ResultTables):
    fits: pl.DataFrame
    models: pl.DataFrame
    beliefs: pl.DataFrame
    regression: pl.DataFrame
    random_effects: pl.DataFrame
    detection: pl.DataFrame
    rank_order: pl.DataFrame
    left_out: pl.DataFrame
    input: pl.DataFrame
    cohort: pl.DataFrame = field(default_factory=pl.DataFrame)  # Empty after --fit-only, and before 0.3.0.
