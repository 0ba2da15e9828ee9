"""The tests of each term of --compare and --covariate, and the formats of their numbers."""

import itertools
import math
from typing import NamedTuple

import polars as pl

from cpbatch.formatting import format_p_clause
from cpbatch.reporting.components import MAX_REPORT_GROUPS, Row
from cpbatch.reporting.selection import find_varying_keys
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import IS_TRIMMED, SMALLEST_CONTRAST_P
from cpbatch.stats.design_matrix import (
    TOO_FEW_LISTENERS,
)
from cpbatch.stats.groups import partition_groups

CONTRAST_KEYS = ("level_a", "level_b", "second_level_a", "second_level_b")
TRIMMED = "\0trimmed"
# Only ratios of this measure are reported. An effect on it is explained by the tests of its components.
CONSISTENCY = "consistency"


class MeasureLabel(NamedTuple):
    """The display name, unit and precision of a measure."""

    name: str  # In mid-sentence form, such as "peak height".
    unit: str = ""
    decimals: int = 2
    caption_note: str = ""  # Appended to the captions of figures with one point per listener.

    @property
    def capitalised_name(self) -> str:
        """`name` for the start of a sentence or label. d′ is never capitalised."""
        return self.name if self.name.startswith("d′") else self.name[0].upper() + self.name[1:]


class TermTests(NamedTuple):
    """The rows of one main effect or interaction in one group."""

    name: str
    factors: list[str]
    covariates: list[str]
    group_name: str
    effects: pl.DataFrame  # One row per measure.
    comparisons: pl.DataFrame
    is_adjusted: bool  # Whether `p_adjusted` can differ from `p_holm`.

    @property
    def is_interaction(self) -> bool:
        return len(self.factors) + len(self.covariates) == 2

    def format_p(self, test: Row, has_many_contrasts: bool = False) -> str:
        """Return the clause that gives `test["p_adjusted"]`, named as in the tables."""
        prefix = "adjusted " if self.is_adjusted else "Holm's " if has_many_contrasts else ""
        return prefix + format_p_clause(test["p_adjusted"])


def _derive_effects(comparisons: pl.DataFrame) -> pl.DataFrame:
    """Return the `effects` of a result from before 0.4.0, which had no joint tests and no secondary measures."""
    keys = [*comparisons.columns[: comparisons.columns.index("measure") + 1], "term"]
    terms = comparisons.group_by(*keys, (pl.col("comparison") == "covariate").alias("\0slope"), maintain_order=True)
    return terms.agg(
        pl.col("comparison").first(),
        pl.col("p_adjusted").min(),
        note=pl.when(pl.col("p_holm").is_null().all()).then(pl.lit(TOO_FEW_LISTENERS)),
    ).with_columns(p_value=None, estimate=None, test_method=None, primary_measure=True)


def split_terms(comparisons: pl.DataFrame, effects: pl.DataFrame, settings: Settings) -> tuple[list[TermTests], int]:
    """Return the terms of the first `MAX_REPORT_GROUPS` groups, and the number of groups."""
    if comparisons.is_empty() and effects.is_empty():
        return [], 0
    is_corrected, effects = not effects.is_empty(), effects if effects.height else _derive_effects(comparisons)
    comparisons = comparisons.with_columns(IS_TRIMMED.alias(TRIMMED))
    is_joint = pl.col("p_adjusted").is_not_null() & pl.col("estimate").is_null()
    family = [name for name in (*settings.by, "term") if name in effects.columns]
    effects = effects.with_columns(
        ((pl.col("p_adjusted").count() > 1) | is_joint.any()).over(family).alias("\0adjusted")
    )
    columns = [*((name, False) for name in settings.compare), *((name, True) for name in settings.covariate)]
    groups, terms = partition_groups(effects, find_varying_keys(effects, "measure")), []
    for group in groups[:MAX_REPORT_GROUPS]:
        for term in (term for size in (1, 2) for term in itertools.combinations(columns, size)):
            name = " × ".join(column for column, _ in term)
            factors, covariates = ([column for column, is_slope in term if is_slope == kind] for kind in (False, True))
            is_term = (pl.col("term") == name) & ((pl.col("comparison") == "covariate") == (covariates == [name]))
            if (rows := group.members.filter(is_term)).height:
                contrasts, is_adjusted = group.filter_rows(comparisons).filter(is_term), rows["\0adjusted"].any()
                terms.append(
                    TermTests(name, factors, covariates, group.title, rows, contrasts, is_corrected and is_adjusted)
                )
    group_order = {group.title: index for index, group in enumerate(groups)}
    return sorted(terms, key=lambda term: (group_order[term.group_name], len(term.covariates))), len(groups)


def format_restriction(test: Row, template: str = ", {}") -> str:
    """Return `template` with the levels to which the row `test` is restricted, or an empty string."""
    return template.format(f"at {levels} only") if (levels := test.get("restricted_to")) else ""


def is_joint_test(effect: Row) -> bool:
    return effect["p_value"] is not None and effect["estimate"] is None and effect["test_method"] != SMALLEST_CONTRAST_P


class NumberFormat(NamedTuple):
    """The format of the numbers in one row of `comparisons`, for sentences and tables alike."""

    label: MeasureLabel
    scale: str
    is_slope: bool
    has_changes: bool  # Whether `mean_a` and `mean_b` are changes or slopes, as in an interaction.
    decimals: int  # Of a difference or slope.

    @classmethod
    def create(cls, term: TermTests, test: Row, label: MeasureLabel) -> NumberFormat:
        """Slopes have arbitrary scale, so they are rounded to two significant digits of the interval's width."""
        scale = test["measure_scale"]
        factor, decimals = (1, label.decimals) if scale == "linear" else (100, 0)
        if term.covariates and (width := factor * ((test["difference_high"] or 0) - (test["difference_low"] or 0))):
            decimals = max(1 - math.floor(math.log10(width)), 0)
        return cls(label, scale, bool(term.covariates), term.is_interaction, decimals)

    def _format_number(self, value: float) -> str:
        if self.scale != "log":
            return f"{value * (100 if self.scale == 'share' else 1):z,.{self.decimals}f}"
        # Cap the exponent, since a covariate with very small units can cause overflow.
        value = min(value, 700)
        return f"{100 * math.expm1(value):z,.{self.decimals}f}" if self.is_slope else f"{math.exp(value):,.2f}"

    def format_change(self, value: float | None) -> str:
        """Format a difference, ratio or slope with its unit."""
        if value is None:
            return ""
        number = self._format_number(value)
        if self.scale == "log":
            return f"{number}%" if self.is_slope else number
        return f"{number} {'percentage points' if self.scale == 'share' else self.label.unit}".strip()

    def format_side(self, mean: float | None) -> str:
        """Format `mean_a` or `mean_b`."""
        if mean is None:
            return ""
        if self.has_changes:
            return ("a factor of " if self.scale == "log" and not self.is_slope else "") + self.format_change(mean)
        if self.scale == "share":
            return f"{mean:z.0%}"
        value = math.exp(min(mean, 700)) if self.scale == "log" else mean
        return f"{value:z,.{self.label.decimals}f} {self.label.unit}".strip()

    def format_interval(self, test: Row, prefix: str = "") -> str:
        if test["difference_low"] is None:
            return ""
        return prefix + " to ".join(self._format_number(test[end]) for end in ("difference_low", "difference_high"))


def format_sample_size(test: Row) -> str:
    if test["listeners_b"] is None or (test["comparison"] == "within" and test["listeners_a"] == test["listeners_b"]):
        return f"{test['listeners_a']:,}"
    return f"{test['listeners_b']:,} and {test['listeners_a']:,}"


def format_effect_size(test: Row) -> str:
    return "" if test["effect_size"] is None else f"{test['effect_size_name']} = {test['effect_size']:z.2f}"
