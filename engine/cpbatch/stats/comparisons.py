"""The statistical tests of --compare and --covariate, for the measures that any experiment declares.

Without covariates, contrasts have permutation tests. Joint tests, and all tests with covariates, use least squares.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from cpbatch.formatting import format_level
from cpbatch.numeric.arrays import Booleans, Floats
from cpbatch.settings import Settings
from cpbatch.stats.contrasts import (
    CONTRAST_SCHEMA,
    Contrast,
    ContrastSamples,
    build_contrast_samples,
    compute_cohens_h,
    compute_proportion_difference_ci,
)
from cpbatch.stats.design_matrix import TOO_FEW_LISTENERS, LinearDesign, Term
from cpbatch.stats.groups import Group, create_group_rng
from cpbatch.stats.least_squares import TRIMMED_LEAST_SQUARES, LeastSquaresFit
from cpbatch.stats.multiplicity import add_holm_column, adjust_p_values

COMPARISON_SCHEMA = {
    **dict.fromkeys(["measure", "comparison", "level_a", "level_b"], pl.String),
    **dict.fromkeys(["listeners_a", "listeners_b"], pl.Int64),
    **dict.fromkeys(["mean_a", "mean_b"], pl.Float64),
    **CONTRAST_SCHEMA,
    "p_holm": pl.Float64,
    **dict.fromkeys(["term", "second_level_a", "second_level_b", "effect_size_name", "measure_scale"], pl.String),
    "listeners_left_out": pl.Int64,
    "p_adjusted": pl.Float64,
    **dict.fromkeys(["test_method", "restricted_to"], pl.String),
}
EFFECT_SCHEMA = {
    **dict.fromkeys(
        ["measure", "term", "comparison", "level_a", "level_b", "second_level_a", "second_level_b"], pl.String
    ),
    **dict.fromkeys(["estimate", "se", "estimate_low", "estimate_high"], pl.Float64),
    **{"term_df": pl.Int64, "df": pl.Float64, "p_value": pl.Float64, "p_adjusted": pl.Float64, "listeners": pl.Int64},
    **dict.fromkeys(["measure_scale", "note", "test_method"], pl.String),
    "primary_measure": pl.Boolean,
    "restricted_to": pl.String,
}
COMPARED_VALUE_COLUMNS = ("measure", "measure_value")
# Each experiment merges these into its own table definitions.
COMPARISON_TABLES = {
    "comparisons": tuple(COMPARISON_SCHEMA),
    "effects": tuple(EFFECT_SCHEMA),
    "compared_values": COMPARED_VALUE_COLUMNS,
}

ROBUST_D = "robust d"  # The effect size name of a permutation test of trimmed means.
# Values of `test_method`, besides those of least_squares.py. It is null in the rows of an experiment's own model.
PERMUTATION, SMALLEST_CONTRAST_P = "permutation", "smallest p_holm"
IS_TRIMMED = pl.col("effect_size_name").eq_missing(ROBUST_D) | pl.col("test_method").eq_missing(TRIMMED_LEAST_SQUARES)
OPTIMISER_TOLERANCE = 1e-3  # The `Measure.tolerance` of a fitted value with a scale of 1.
_ROUNDING_TOLERANCE = 1e-9  # Relative to the largest value.
_LEVEL_COLUMNS = ("level_a", "level_b", "second_level_a", "second_level_b")

type ComparisonRow = dict[str, object]


class Measure(NamedTuple):
    name: str
    value: pl.Expr  # Evaluated on a listener table; null where undefined.
    scale: Literal["linear", "log", "share"] = "linear"  # "share" is a binary value per listener.
    trim: bool = False  # Whether to compare trimmed means, for robustness to outliers.
    # On the compared scale. A difference whose whole interval is within this of 0 is numerical noise, and counts as 0.
    tolerance: pl.Expr = pl.lit(0.0)

    def evaluate_values(self, table: pl.DataFrame) -> tuple[Floats, float]:
        """Return the values for `table` on the compared scale, with NaN where undefined, and their tolerance."""
        value = self.value.cast(pl.Float64).log() if self.scale == "log" else self.value.cast(pl.Float64)
        values = table.select(pl.when(value.is_finite()).then(value)).to_series().to_numpy()
        rounding_error = _ROUNDING_TOLERANCE * np.nanmax(np.abs(values), initial=0)
        return values, max(table.select(self.tolerance).item() or 0.0, rounding_error)


class _TermRows(NamedTuple):
    """One measure's rows for one term."""

    effect: ComparisonRow
    comparisons: list[ComparisonRow]


class _FactorIndex(NamedTuple):
    """The index of each table row in an array of shape (listeners, first-factor levels, second-factor levels)."""

    level_names: list[list[str]]  # Per factor. An absent factor has one level.
    indices: tuple[np.ndarray, ...]
    shape: tuple[int, ...]

    def scatter_values(self, values: Floats) -> Floats:
        cells = np.full(self.shape, np.nan)
        cells[self.indices] = values
        return cells


def build_comparison_tables(
    groups: Iterable[Group], measures: Sequence[Measure], settings: Settings
) -> dict[str, pl.DataFrame]:
    """Build the tables in `COMPARISON_TABLES`.

    `groups` partitions the listeners by `get_stratifying_columns` and the experiment's keys.
    """
    groups = list(groups) if settings.compare or settings.covariate else []
    if not groups:
        return {}
    comparisons, effects = [], []
    for group in groups:
        rng = create_group_rng(group, settings.seed, "compare")
        tests = _test_terms(group.members, measures, settings.compare, settings.covariate, settings.replicates, rng)
        comparisons.append(group.prepend_keys(_build_comparisons(tests)))
        effects.append(group.prepend_keys(pl.DataFrame([test.effect for test in tests], EFFECT_SCHEMA).fill_nan(None)))
    tables = {
        "comparisons": pl.concat(comparisons),
        "effects": pl.concat(effects),
        "compared_values": build_compared_values(groups, measures, settings),
    }
    primary_measures = settings.measure or [measure.name for measure in measures]
    return adjust_p_values(tables, primary_measures, get_stratifying_columns(settings))


def build_compared_values(groups: Iterable[Group], measures: Sequence[Measure], settings: Settings) -> pl.DataFrame:
    """Return the table `compared_values`: each listener's value of each of `measures`."""
    key_columns = ["listener", *dict.fromkeys([*settings.compare, *settings.covariate])]
    tables = [
        group.prepend_keys(
            group.members.select(*key_columns, measure=pl.lit(name), measure_value=value.cast(pl.Float64))
        )
        for group in groups
        for name, value, *_ in measures
    ]
    return pl.concat(tables) if tables else pl.DataFrame()


def get_stratifying_columns(settings: Settings) -> list[str]:
    """Return the --by columns that are not compared; comparisons are made within their groups."""
    return [column for column in settings.by if column not in settings.compare]


def compare_measures(
    table: pl.DataFrame,
    measures: Iterable[Measure],
    factors: Sequence[str],
    replicate_count: int,
    rng: np.random.Generator,
    covariates: Sequence[str] = (),
) -> pl.DataFrame:
    """Return the table `comparisons` for `table`, without the correction over measures.

    `table` has one row per `listener` and combination of levels of at most two `factors`.
    """
    comparisons = _build_comparisons(_test_terms(table, measures, factors, covariates, replicate_count, rng))
    return add_holm_column(comparisons, "p_holm", pl.col("p_value"), ["measure", "term"])


def _build_comparisons(tests: Iterable[_TermRows]) -> pl.DataFrame:
    return pl.DataFrame([row for test in tests for row in test.comparisons], COMPARISON_SCHEMA).fill_nan(None)


def _test_terms(
    table: pl.DataFrame,
    measures: Iterable[Measure],
    factors: Sequence[str],
    covariates: Sequence[str],
    replicate_count: int,
    rng: np.random.Generator,
) -> list[_TermRows]:
    """Return the rows of each of `measures` for each term of the design."""
    listener_count = table["listener"].n_unique()
    has_covariates = (pl.col(name).cast(pl.Float64).is_finite() for name in covariates)
    table = table.filter(True, *(pl.col(name).is_not_null() for name in factors), *has_covariates)
    if table.is_empty():
        return []
    design, tests = _MeasureDesign(table, factors, covariates), []
    for measure in measures:
        if covariates:
            measure_tests = design.run_least_squares_tests(measure, listener_count)
        else:
            measure_tests = design.run_permutation_tests(measure, replicate_count, rng)
        for effect, comparisons in measure_tests:
            labels: ComparisonRow = {"measure": measure.name, "measure_scale": measure.scale}
            tests.append(_TermRows(effect | labels, [row | labels for row in comparisons]))
    return tests


class _MeasureDesign:
    """The design of a listener `table` that has no null in `factors` or `covariates`."""

    def __init__(self, table: pl.DataFrame, factors: Sequence[str], covariates: Sequence[str]) -> None:
        self._table, self._factors, self._covariates = table, factors, covariates
        self._design = LinearDesign(table, factors, covariates)
        self._terms = self._design.build_terms()

    def _fit_measure(self, measure: Measure) -> tuple[LeastSquaresFit | None, list[Term]]:
        """Return the fit to the rows that have `measure`, or None if there are none, and the terms of their design."""
        values, tolerance = measure.evaluate_values(self._table)
        has_value, design, terms = ~np.isnan(values), self._design, self._terms
        if not has_value.any():
            return None, terms
        if not has_value.all():
            design = LinearDesign(self._table.filter(has_value), self._factors, self._covariates)
            terms = design.build_terms()
        return LeastSquaresFit(design, values[has_value], measure.name, measure.scale, measure.trim, tolerance), terms

    def run_least_squares_tests(self, measure: Measure, listener_count: int) -> Iterator[_TermRows]:
        """Yield the rows of each term, adjusted for the others. `listener_count` includes those who are left out."""
        fit, terms = self._fit_measure(measure)
        for term in terms:
            if fit is None:
                yield _TermRows(_label_term(term) | {"listeners": 0, "note": TOO_FEW_LISTENERS}, [])
                continue
            rows = fit.build_comparison_rows(term, [*self._factors, *self._covariates])
            left_out = {"listeners_left_out": listener_count - fit.listener_count}
            yield _TermRows(fit.build_effect_row(term), [row | left_out for row in rows])

    def run_permutation_tests(
        self, measure: Measure, replicate_count: int, rng: np.random.Generator
    ) -> Iterator[_TermRows]:
        """Yield the rows of each term, with a permutation test for each contrast. There must be no covariates."""
        factor_index = _index_factor_levels(self._table, self._factors)
        values, tolerance = measure.evaluate_values(self._table)
        cells = factor_index.scatter_values(values)
        presence_mask = ~np.isnan(factor_index.scatter_values(np.zeros(len(values))))
        needs_joint_test = max(factor_index.shape[1:]) > 2
        fit, fitted_terms = self._fit_measure(measure) if needs_joint_test else (None, self._terms)
        for term_index, (term, fitted_term) in enumerate(zip(self._terms, fitted_terms, strict=True)):
            if not term.contrasts and min(factor_index.shape[1:]) < 2:
                continue  # A factor has only one level here.
            rows = []
            for contrast in term.contrasts:
                samples, other_levels = _select_samples(
                    cells, presence_mask, factor_index, term_index, contrast.levels, measure.trim
                )
                row = _label_term(term) | contrast.levels | {"test_method": PERMUTATION}
                # Unlike the design's contrast, these samples include the levels whose cells are small.
                row["restricted_to"] = (
                    f"{self._factors[1 - term_index]} {', '.join(other_levels)}" if other_levels else None
                )
                if term.comparison != "interaction":
                    row["comparison"] = "within" if samples.is_paired else "between"
                test = _test_contrast(samples, row, measure, tolerance, len(self._factors), replicate_count, rng)
                rows.append(row | test)
            if len(rows) == 1:
                yield _TermRows(_convert_to_effect(rows[0], term), rows)
            else:
                yield _TermRows(_test_jointly(fit, fitted_term, rows), rows)


def _label_term(term: Term) -> ComparisonRow:
    return {"term": term.name, "comparison": term.comparison}


def _convert_to_effect(row: ComparisonRow, term: Term) -> ComparisonRow:
    """Return the row of `effects` for a `term` whose only contrast has the comparison `row`."""
    estimates = {f"estimate{suffix}": row.get(f"difference{suffix}") for suffix in ("", "_low", "_high")}
    return row | estimates | {"term_df": 1, "note": None if "p_value" in row else term.skip_reason or TOO_FEW_LISTENERS}


def _test_jointly(fit: LeastSquaresFit | None, term: Term, comparisons: Sequence[ComparisonRow]) -> ComparisonRow:
    """Return the row of `effects` for a `term` of many levels, whose contrasts have the rows `comparisons`."""
    effect = fit.build_effect_row(term) if fit else _label_term(term) | {"listeners": 0, "note": TOO_FEW_LISTENERS}
    # If only two levels have values, the fit has an estimate, but the contrast is reported from `comparisons`.
    effect |= dict.fromkeys(["estimate", "se", "estimate_low", "estimate_high", *_LEVEL_COLUMNS])
    p_values = [p for row in comparisons if isinstance(p := row.get("p_value"), float)]
    if effect["note"] and p_values:
        # In an incomplete design, some pairs of levels can be compared although no joint test of all exists.
        effect |= {"note": None, "p_value": min(min(p_values) * len(p_values), 1), "test_method": SMALLEST_CONTRAST_P}
    return effect


def _index_factor_levels(table: pl.DataFrame, factors: Sequence[str]) -> _FactorIndex:
    level_names = [[format_level(level) for level in table[factor].unique().sort()] for factor in factors]
    indices = [table[column].rank("dense").to_numpy().astype(np.int64) - 1 for column in ("listener", *factors)]
    while len(level_names) < 2:
        level_names.append([""])
        indices.append(np.zeros(table.height, np.int64))
    return _FactorIndex(level_names, tuple(indices), (table["listener"].n_unique(), *map(len, level_names)))


def _select_samples(
    cells: Floats,
    presence_mask: Booleans,
    factor_index: _FactorIndex,
    term_index: int,
    levels: Mapping[str, str],
    trim: bool,
) -> tuple[ContrastSamples, list[str]]:
    """Return the samples of the contrast of `levels`, and the other factor's levels if it is restricted to some.

    `term_index` is that of a factor, or 2 for their interaction.
    """
    if term_index == 2:
        indices = [
            factor_index.level_names[index // 2].index(levels[name]) for index, name in enumerate(_LEVEL_COLUMNS)
        ]
        cell_indices = np.ix_(range(len(cells)), indices[:2], indices[2:])
        weights = np.array([-1.0, 1.0])
        return build_contrast_samples(cells[cell_indices], presence_mask[cell_indices], weights, trim), []
    pair = [factor_index.level_names[term_index].index(levels[name]) for name in _LEVEL_COLUMNS[:2]]
    values = np.moveaxis(cells, 1 + term_index, 1)[:, pair]
    has_level = np.moveaxis(presence_mask, 1 + term_index, 1)[:, pair]
    # A main effect averages over the levels of the other factor at which both compared levels occur.
    is_shared = has_level.any(axis=0).all(axis=0)
    # If there is no such level, the factors are confounded, and the empty cells yield a row without a test.
    is_shared |= ~is_shared.any()
    weights = np.full(is_shared.sum(), 1 / is_shared.sum())
    samples = build_contrast_samples(values[..., is_shared], has_level[..., is_shared], weights, trim)
    other_levels = factor_index.level_names[1 - term_index]
    return samples, [] if is_shared.all() else [other_levels[index] for index in np.flatnonzero(is_shared)]


def _test_contrast(
    samples: ContrastSamples,
    labels: ComparisonRow,
    measure: Measure,
    tolerance: float,
    factor_count: int,
    replicate_count: int,
    rng: np.random.Generator,
) -> ComparisonRow:
    """Return the counts and means of `samples`, with the test result if `samples.is_testable`."""
    (listeners_a, listeners_b), (mean_a, mean_b) = samples.listener_counts, samples.means
    row: ComparisonRow = {"listeners_a": listeners_a, "listeners_b": listeners_b, "mean_a": mean_a, "mean_b": mean_b}
    row["listeners_left_out"] = samples.excluded_count
    row["listeners"] = listeners_a if samples.is_paired else listeners_a + listeners_b
    if mean_a is None or mean_b is None or not samples.is_testable:
        return row
    contrast, effect_size_name = (
        samples.compute_contrast(replicate_count, rng),
        "Cohen's dz" if samples.is_within else "Hedges' g",
    )
    if max(-contrast.low, contrast.high) <= tolerance:
        contrast = Contrast(0.0, 0.0, 0.0, None, 1.0)
    if samples.is_trimmed:
        effect_size_name = ROBUST_D
    if measure.scale == "share" and labels["comparison"] != "interaction":
        contrast, effect_size_name = contrast._replace(effect_size=compute_cohens_h(mean_a, mean_b)), "Cohen's h"
    if measure.scale == "share" and factor_count == 1:
        low, high = compute_proportion_difference_ci(samples.strata[0].a, samples.strata[0].b, samples.is_paired)
        contrast = contrast._replace(low=low, high=high, se=None, df=None)
    elif measure.scale == "share" and contrast.low < contrast.high:
        # A difference of proportions is at most 1 in magnitude, and an interaction at most 2.
        max_difference = 2.0 if labels["comparison"] == "interaction" else 1.0
        contrast = contrast._replace(low=max(contrast.low, -max_difference), high=min(contrast.high, max_difference))
    row |= {"effect_size_name": effect_size_name, **dict(zip(CONTRAST_SCHEMA, contrast, strict=False))}
    row |= {"se": contrast.se, "df": contrast.df}
    if contrast.low == contrast.high:
        # Zero variance gives no confidence interval.
        row |= {"difference_low": None, "difference_high": None}
    return row
