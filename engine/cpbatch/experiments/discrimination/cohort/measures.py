"""The measures that --compare and --covariate test.

Peak measures come from every listener's fit, significant or not: selecting on significance would bias a group with
lower peaks upwards. The location of a listener without a peak is then arbitrary, so locations are compared by trimmed
means.
"""

import polars as pl

from cpbatch.experiments.discrimination.cohort.groups import split_groups
from cpbatch.experiments.discrimination.fitting.series import get_series_keys
from cpbatch.experiments.discrimination.inference.result_tables import BELOW_CHANCE
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import OPTIMISER_TOLERANCE, Measure, build_comparison_tables, get_stratifying_columns

_HAS_HEIGHT = pl.col("height") > pl.col("baseline")  # A peak of height 0 has no location or width.
_TOLERANCE = pl.lit(OPTIMISER_TOLERANCE)
_LOCATION_TOLERANCE = OPTIMISER_TOLERANCE * pl.col("width").median()
_MEASURES = [
    Measure("evidence of a peak", pl.col("peaks") > 0, "share"),
    Measure("location", pl.col("location"), trim=True, tolerance=_LOCATION_TOLERANCE),
    Measure("height", pl.col("height"), tolerance=_TOLERANCE),
    Measure("width", pl.col("width"), "log", tolerance=_TOLERANCE),
    Measure("baseline", pl.col("baseline"), tolerance=_TOLERANCE),
]
_ADVANTAGE = Measure("advantage", pl.col("advantage"))


def list_measures(settings: Settings) -> list[str]:
    """Return the names that --measure accepts with `settings`."""
    return [*(measure.name for measure in _select_measures(settings)), *_list_peak_locations(settings)]


def _select_measures(settings: Settings) -> list[Measure]:
    return [*_MEASURES, *([] if settings.boundary is None else [_ADVANTAGE])]


def _list_peak_locations(settings: Settings) -> dict[str, tuple[int, int]]:
    """Return the peak count and peak number of each location in a model with several peaks, by measure name."""
    return {
        f"location {peak_number} of {peak_count}": (peak_count, peak_number)
        for peak_count in range(2, settings.max_peaks + 1)
        for peak_number in range(1, peak_count + 1)
    }


def compare_listeners(listeners: pl.DataFrame, peaks: pl.LazyFrame, settings: Settings) -> dict[str, pl.DataFrame]:
    """Return the comparison tables by name, or an empty dict without --compare and --covariate."""
    if not (settings.compare or settings.covariate):
        return {}
    table, measures = build_measures(listeners, peaks, settings)
    return build_comparison_tables(split_groups(table, get_stratifying_columns(settings)), measures, settings)


def build_measures(
    listeners: pl.DataFrame, peaks: pl.LazyFrame, settings: Settings
) -> tuple[pl.DataFrame, list[Measure]]:
    """Return `listeners` joined with the columns that the measures need, and the measures."""
    keys = get_series_keys(listeners, settings)

    def join_peak_columns(
        table: pl.DataFrame, peak_count: int, peak_number: int, columns: dict[str, pl.Expr]
    ) -> pl.DataFrame:
        peak_columns = peaks.filter(peaks=peak_count, peak=peak_number).select(*keys, **columns).collect()
        return table.join(peak_columns, on=keys, how="left", nulls_equal=True, maintain_order="left")

    location, width = (pl.when(_HAS_HEIGHT).then(name) for name in ("location", "width"))
    table = join_peak_columns(
        listeners,
        1,
        1,
        {"location": location, "height": pl.col("height"), "width": width, "baseline": pl.col("baseline")},
    )
    measures, common_peak_count = _select_measures(settings), _get_common_peak_count(listeners["peaks"])
    for name, (peak_count, peak_number) in _list_peak_locations(settings).items():
        if peak_count == common_peak_count or name in settings.measure:
            table = join_peak_columns(table, peak_count, peak_number, {f"\0{name}": location})
            measures.append(Measure(name, pl.col(f"\0{name}"), trim=True, tolerance=_LOCATION_TOLERANCE))
    is_valid = pl.col("status") != BELOW_CHANCE
    return table, [measure._replace(value=pl.when(is_valid).then(measure.value)) for measure in measures]


def _get_common_peak_count(peak_counts: pl.Series) -> int:
    """Return the 75th percentile of `peak_counts`, rounded down to an observed value, over all groups combined."""
    return int(peak_counts.quantile(0.75, "lower") or 0)
