"""Group means, group tests and the measures that --compare and --covariate analyse."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from cpbatch.experiments.relation import tables
from cpbatch.experiments.relation.categoricity import (
    RatioMoments,
    combine_boundary_p_values,
    combine_side_p_values,
    estimate_categoricity,
)
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings
from cpbatch.stats.advantage import compute_group_advantage
from cpbatch.stats.comparisons import OPTIMISER_TOLERANCE, Measure, build_comparison_tables, get_stratifying_columns
from cpbatch.stats.contrasts import MIN_GROUP_SIZE
from cpbatch.stats.groups import Group, partition_groups
from cpbatch.stats.spacing import canonicalise_distances
from cpbatch.stats.student_t import compute_one_sided_p, compute_t_critical_value

ROW_INDEX = "\0row"  # Row index in the `listeners` table.
_CONTRIBUTION, _ADVANTAGE = "\0contribution", "\0advantage"
MEASURES = [
    Measure(name, pl.col(column), tolerance=pl.lit(OPTIMISER_TOLERANCE))
    for name, column in {"categoricity": _CONTRIBUTION, "advantage": _ADVANTAGE, "excess": "excess"}.items()
]
type MeansRow = dict[str, object]


def get_series_keys(settings: Settings) -> list[str]:
    return ["listener", *settings.by, "distance"]


def get_group_keys(settings: Settings) -> list[str]:
    """Return the columns that define a group, including each column in `settings.compare`."""
    return list(dict.fromkeys([*settings.by, *settings.compare, "distance"]))


def select_predicted_series(listeners: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Return the rows of `listeners` that have a prediction, with `ROW_INDEX`, sorted by group.

    Distances that differ only by rounding are merged.
    """
    members = listeners.with_row_index(ROW_INDEX).filter(pl.col("predicted").is_not_null())
    return members.with_columns(canonicalise_distances(members, settings.by)).sort(
        get_group_keys(settings), maintain_order=True
    )


def add_row_index(table: pl.DataFrame, listeners: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Return `table` with the `ROW_INDEX` of each row's series in `listeners`."""
    keys = get_series_keys(settings)
    return table.join(
        listeners.select(keys).with_row_index(ROW_INDEX), on=keys, nulls_equal=True, maintain_order="left"
    )


def analyse_cohort(
    parts: Mapping[str, pl.LazyFrame], settings: Settings, thread_pool: ThreadPool
) -> dict[str, pl.LazyFrame]:
    """Return the tables in `parts`, together with the group means and comparison tables."""
    listeners = parts["listeners"].collect()
    fits, boundaries = (add_row_index(parts[name].collect(), listeners, settings) for name in ("fits", "boundaries"))
    # A listener with several boundaries is compared by the mean advantage.
    advantages = boundaries.group_by(ROW_INDEX).agg(pl.col("advantage").mean().alias(_ADVANTAGE))
    members = select_predicted_series(listeners, settings).join(
        advantages, on=ROW_INDEX, how="left", maintain_order="left"
    )
    keys = get_group_keys(settings)
    means = [members.select(keys).clear().hstack(pl.DataFrame(schema=tables.MEANS))]
    contributions, pools = np.full(listeners.height, np.nan), []
    pool_keys = [*get_stratifying_columns(settings), *([] if "distance" in settings.compare else ["distance"])]
    for pool in partition_groups(members, pool_keys):
        # Compared groups share one baseline shape, since different shapes could cause a spurious difference.
        baseline_shape = _select_baseline_shape(_filter_by_members(fits, pool.members.filter(status=tables.OK)))
        for group in partition_groups(pool.members, keys):
            valid_members = group.members.filter(status=tables.OK)
            row, contributions[valid_members.sort(ROW_INDEX)[ROW_INDEX]] = _estimate_group_categoricity(
                _filter_by_members(fits, valid_members),
                _filter_by_members(boundaries, valid_members),
                baseline_shape,
                settings.alpha,
            )
            row["listeners_significant"] = (valid_members["p_value"] <= settings.alpha).sum()
            group_boundaries = _filter_by_members(boundaries, group.members)
            rows = [row, *_summarise_other_measures(group.members, group_boundaries, settings.alpha)]
            means.append(group.prepend_keys(pl.DataFrame(rows, tables.MEANS)))
        values = pl.Series(_CONTRIBUTION, contributions[pool.members[ROW_INDEX]], nan_to_null=True)
        pools.append(Group(pool.keys, pool.members.with_columns(values)))
    cohort_tables = {"means": pl.concat(means), **build_comparison_tables(pools, MEASURES, settings)}
    return {**parts, **{name: table.lazy() for name, table in cohort_tables.items()}}


def _filter_by_members(table: pl.DataFrame, members: pl.DataFrame) -> pl.DataFrame:
    return table.join(members, on=ROW_INDEX, how="semi", maintain_order="left")


def _compute_listener_weights(fits: pl.DataFrame) -> Floats:
    """Return one weight per row of `fits`: its `information`, capped at the median and scaled to mean 1.

    This downweights listeners whose predicted discriminability is nearly collinear with the baseline terms.
    """
    information = fits["information"].to_numpy()
    weights: Floats = np.minimum(information, np.median(information))
    return weights / weights.mean() if weights.any() else weights


def _select_baseline_shape(fits: pl.DataFrame) -> str:
    """Return the quadratic shape if the mean curvature in `fits` is significant, or else the linear shape."""
    quadratic_fits = fits.filter(baseline_shape=tables.QUADRATIC)
    is_quadratic = (
        quadratic_fits.height >= MIN_GROUP_SIZE
        and _compute_two_sided_p(_compute_listener_weights(quadratic_fits) * quadratic_fits["bend"].to_numpy()) <= 0.05
    )
    return tables.QUADRATIC if is_quadratic else tables.LINEAR


def _estimate_group_categoricity(
    fits: pl.DataFrame, boundaries: pl.DataFrame, baseline_shape: str, alpha: float
) -> tuple[MeansRow, Floats]:
    """Return a row of `means`, and the listeners' contributions, whose mean is the group's categoricity.

    The estimate is the ratio of mean gain to mean maximum gain. A mean of per-listener ratios would be biased by
    noise, especially with fewer trials or shallower labelling curves.
    """
    selected_fits = fits.filter(baseline_shape=baseline_shape)
    row: MeansRow = {"measure": "categoricity", "listeners": selected_fits.height, "baseline_shape": baseline_shape}
    if selected_fits.height < MIN_GROUP_SIZE:
        return row, np.full(selected_fits.height, np.nan)
    p_value = _compute_rise_p_value(boundaries)
    ratios = {name: _compute_mean_ratio(fits.filter(baseline_shape=name)) for name in (tables.LINEAR, tables.QUADRATIC)}
    is_quadratic, has_peak = np.array([baseline_shape == tables.QUADRATIC]), np.array([p_value <= alpha])
    critical_value = compute_t_critical_value(selected_fits.height - 1)
    estimate = estimate_categoricity(
        ratios[tables.LINEAR], ratios[tables.QUADRATIC], is_quadratic, has_peak, critical_value
    )
    mean, low, high = (float(values[0]) for values in estimate)
    residuals = (
        _compute_listener_weights(selected_fits) * (selected_fits["gain"] - mean * selected_fits["room"]).to_numpy()
    )
    max_gain = ratios[baseline_shape].max_gain[0]
    contributions = mean + residuals / max_gain if max_gain > 0 else np.full(selected_fits.height, np.nan)
    return row | {"mean": mean, "mean_low": low, "mean_high": high, "p_value": p_value}, contributions


def _compute_mean_ratio(fits: pl.DataFrame) -> RatioMoments:
    """Return the weighted mean gain and maximum gain of `fits`, with their sampling covariance."""
    weighted_values = fits.select("gain", "room", "label_variance").to_numpy().T * _compute_listener_weights(fits)
    gain, max_gain, label_variance = weighted_values.mean(axis=1)
    covariance = np.cov(weighted_values[:2]) / fits.height
    # Labelling errors also bias every listener's gain, by up to about their relative variance. The bias does not shrink
    # with more listeners, so it is added to the interval's variance.
    bias = min(label_variance / max_gain, max_gain) / 2 if max_gain > 0 else 0.0
    moments = gain, max_gain, covariance[0, 0], covariance[1, 1] + bias**2, covariance[0, 1]
    return RatioMoments(*(np.array([value]) for value in moments))


def _compute_rise_p_value(boundaries: pl.DataFrame) -> float:
    """Return the group's p value for a peak in `boundaries`, using a t test across listeners for each side."""
    p_values = [
        combine_side_p_values(
            np.reshape([compute_one_sided_p(rises[name].to_numpy()) for name in tables.RISE_COLUMNS], (2, 2))
        )
        for rises in boundaries.drop_nulls("p_value").partition_by("boundary")
        if rises.height >= MIN_GROUP_SIZE
    ]
    return float(combine_boundary_p_values(np.array(p_values))) if p_values else 1.0


def _compute_two_sided_p(values: Floats) -> float:
    return min(2 * compute_one_sided_p(values), 2 * compute_one_sided_p(-values), 1.0)


def _summarise_other_measures(members: pl.DataFrame, boundaries: pl.DataFrame, alpha: float) -> Iterator[MeansRow]:
    """Yield the rows of `means` for every measure except categoricity."""
    yield from _compute_mean_rows(members, ("obtained", "predicted"), with_test=False)
    yield from _compute_mean_rows(members, ("excess",), with_test=True)
    for (boundary,), rows in boundaries.sort("boundary", maintain_order=True).group_by("boundary", maintain_order=True):
        advantage = compute_group_advantage(rows, alpha).rename(lambda name: name.replace("advantage", "mean"))
        mean_rows = [
            advantage.row(0, named=True) | {"measure": "advantage"},
            *_compute_mean_rows(rows, ("location", "peak_location"), with_test=False),
            *_compute_mean_rows(rows, ("offset",), with_test=True),
        ]
        yield from (row | {"boundary": boundary} for row in mean_rows)


def _compute_mean_rows(table: pl.DataFrame, measures: Sequence[str], with_test: bool) -> Iterator[MeansRow]:
    """Yield the mean and 95% t interval of each of `measures`, and if `with_test` the two-sided p value against 0."""
    for measure in measures:
        values = table[measure].drop_nulls().to_numpy()
        row: MeansRow = {"measure": measure, "listeners": len(values), "mean": values.mean() if len(values) else None}
        if len(values) >= MIN_GROUP_SIZE:
            ci_half_width = compute_t_critical_value(len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values))
            row |= {"mean_low": values.mean() - ci_half_width, "mean_high": values.mean() + ci_half_width}
            if with_test:
                row["p_value"] = _compute_two_sided_p(values)
        yield row
