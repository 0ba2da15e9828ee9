"""The population of talkers' VOTs, which is the listener's prior, and the posterior after given tokens."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Real

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Message, Option
from cpbatch.experiments.adaptation.input.columns import build_vot_checks, require_column
from cpbatch.fork_guard import add_fork_guard
from cpbatch.formatting import format_count, format_truncated_list
from cpbatch.io.columns import is_empty, parse_number, parse_text
from cpbatch.io.files import open_sources
from cpbatch.io.options import Reading
from cpbatch.io.source_table import Origin, RowCheck, SourceTable, add_origin_columns
from cpbatch.models.gaussian_beliefs import GaussianPrior, compute_beliefs
from cpbatch.numeric.arrays import Floats
from cpbatch.settings import Population, Settings, VotScale

# From the 24 talkers of Chodroff & Wilson's study of isolated speech.
ENGLISH_POPULATIONS = {
    "ms": Population(
        ("p", "t", "k"),
        (88.76, 98.46, 99.59),
        ((450.54, 474.39, 380.87), (474.39, 548.42, 415.69), (380.87, 415.69, 348.57)),
        (17.32, 16.56, 16.60),
    ),
    "log": Population(
        ("p", "t", "k"),
        (4.434, 4.547, 4.569),
        ((0.07198, 0.06460, 0.05063), (0.06460, 0.06313, 0.04773), (0.05063, 0.04773, 0.03877)),
        (0.215, 0.174, 0.174),
    ),
}
NO_LOGARITHM_MESSAGE = t"has no logarithm. Correct it, or use {Option('vot_scale', 'ms')}."
_TOKEN_COLUMNS = ["talker", "stop", "vot"]
_DEFAULT_ORDER = ("p", "k")
_ORDER_EXAMPLE = Option("order=('p', 'k')", flag="p,k")
_MAX_LISTED_TALKERS = 30  # The run metadata lists them all.
_MIN_EIGENVALUE = 1e-6  # Of the correlation matrix.


def resolve_population(settings: Settings) -> Population:
    """Return the validated `settings.population`, estimating it if it is a path. The default is English."""
    source = settings.population or ENGLISH_POPULATIONS[settings.vot_scale]
    if isinstance(source, Population):
        return _validate_population(source, settings.vot_scale, "The population")
    return _validate_population(_estimate_population(source, settings.vot_scale), settings.vot_scale, str(source))


def resolve_stop_order(settings: Settings, population: Population) -> tuple[str, ...]:
    """Return the stops in order of increasing VOT.

    The result is empty if `settings.order` is unset and `population` lacks p or k.
    """
    if not settings.order:
        canonical_stops = match_stop_names(_DEFAULT_ORDER, population)
        return tuple(canonical_stops.values()) if len(canonical_stops) == len(_DEFAULT_ORDER) else ()
    canonical_stops = match_stop_names(settings.order, population)
    for stop in settings.order:
        if stop not in canonical_stops:
            raise InputError(t"{Option('order')}: {format_unknown_stop(stop, population)}")
    order = tuple(canonical_stops[stop] for stop in settings.order)
    if len(set(order)) < max(len(order), 2):
        raise InputError(
            t"{Option('order', order, ','.join(order))}: give two or more different stops by rising VOT, "
            t"as in {_ORDER_EXAMPLE}."
        )
    return order


def match_stop_names(stops: Iterable[str], population: Population) -> dict[str, str]:
    """Map each of `stops` to its name in `population`, omitting unknown stops.

    Matching is case-insensitive, unless the population has names that differ only in case.
    """
    canonical_stops = {}
    for stop in stops:
        matches = [name for name in population.stops if name.casefold() == stop.casefold()]
        if stop in matches or len(matches) == 1:
            canonical_stops[stop] = stop if stop in matches else matches[0]
    return canonical_stops


def format_unknown_stop(stop: str, population: Population) -> Message:
    return (
        t"the stop {stop!r} is not in the population, which has {format_truncated_list(list(population.stops))}. "
        t"Correct the name, or give {Option('population')} a table of tokens that has it."
    )


def describe_excluded_talkers(settings: Settings) -> Iterator[str]:
    if excluded_talkers := resolve_population(settings).left_out:
        names = format_truncated_list(list(excluded_talkers), _MAX_LISTED_TALKERS)
        yield f"Left out of the population: {format_count(len(excluded_talkers), 'talker')} who lacked a stop: {names}."


def scale_vot(vot: pl.Expr, scale: VotScale) -> pl.Expr:
    """Convert `vot` from ms to `scale`."""
    return vot.log() if scale == "log" else vot


def _estimate_population(path: str | os.PathLike[str], scale: VotScale) -> Population:
    """Estimate the population from the token table at `path`, excluding talkers who lack any stop."""
    table = open_sources(path).tables[0]
    talker_column, stop_column, vot_column = (
        require_column(table, name, "A population needs talker, stop and vot.") for name in _TOKEN_COLUMNS
    )
    has_vot = ~is_empty(table, vot_column)
    # Short-lag VOTs can be under 1 ms, so the check for seconds uses each talker's maximum.
    checks = build_vot_checks(
        table, vot_column, has_vot, parse_number(table, vot_column).abs().max().over(talker_column)
    )
    checks += [
        RowCheck(has_vot & parse_text(table, column).is_null(), column, "is not a name. Fill it in.")
        for column in (talker_column, stop_column)
    ]
    if scale == "log":
        checks.append(RowCheck(parse_number(table, vot_column) <= 0, vot_column, NO_LOGARITHM_MESSAGE))
    table.validate_rows(checks)
    tokens = table.frame.filter(has_vot).select(
        talker=parse_text(table, talker_column),
        stop=parse_text(table, stop_column),
        vot=scale_vot(parse_number(table, vot_column), scale),
    )
    # Sort the tokens and sum in NumPy, so that the fingerprint is independent of row order and thread count.
    cells = table.collect_query(tokens).sort(_TOKEN_COLUMNS).group_by("talker", "stop", maintain_order=True).agg("vot")
    vots = {(talker, stop): np.array(values) for talker, stop, values in cells.iter_rows()}
    all_talkers = sorted(
        table.collect_query(table.frame.select(parse_text(table, talker_column))).to_series().drop_nulls().unique()
    )
    stops = sorted({key[1] for key in vots})
    complete_talkers = [talker for talker in all_talkers if all((talker, stop) in vots for stop in stops)]
    excluded_talkers = tuple(sorted(set(all_talkers) - set(complete_talkers)))
    if len(complete_talkers) <= max(len(stops), 1) < len(all_talkers) and stops:
        rarest_stop, talker_count = cells["stop"].value_counts().sort("count", "stop").row(0)
        raise InputError(
            f"{table.name}: only {len(complete_talkers)} of {len(all_talkers)} talkers have all {len(stops)} stops, "
            f"and it takes more talkers than stops. The rarest is {rarest_stop!r}, with "
            f"{format_count(talker_count, 'talker')}. Correct or remove it."
        )
    if len(complete_talkers) <= max(len(stops), 1) or not stops:
        raise InputError(
            f"{table.name} has {len(all_talkers)} talkers for {len(stops)} stops, so the covariance of their means is "
            "singular. Give more talkers than stops."
        )
    means = np.array([[vots[talker, stop].mean() for stop in stops] for talker in complete_talkers])
    within_sds = []
    for stop in stops:
        variances = [vots[talker, stop].var(ddof=1) for talker in complete_talkers if len(vots[talker, stop]) > 1]
        if not variances:
            raise InputError(
                f"{table.name} has one {stop!r} a talker, so the SD within a talker is unknown. Give tokens, not means."
            )
        within_sds.append(math.sqrt(np.mean(variances)))
    covariance = np.atleast_2d(np.cov(means, rowvar=False))
    # Round to 9 significant digits, because the last digits of a matrix product depend on the processor.
    round_values = np.vectorize(lambda value: float(f"{value:.9g}"))
    mean, covariance, within_sds = (
        round_values(array).tolist() for array in (means.mean(axis=0), covariance, within_sds)
    )
    return Population(tuple(stops), mean, covariance, tuple(within_sds), excluded_talkers)


def _validate_population(population: Population, scale: VotScale, source_name: str) -> Population:
    """Return `population`, or raise `InputError` if its shape, units or covariance are invalid."""
    stop_count = len(population.stops)
    vectors = population.mean, population.within, population.covariance, *population.covariance
    if (
        not stop_count
        or len(set(population.stops)) < stop_count
        or any(len(vector) != stop_count for vector in vectors)
    ):
        raise InputError(
            f"{source_name} needs a mean, an SD and a row of the covariance for each of its distinct stops."
        )
    mean, within_sds, covariance = map(np.array, vectors[:3])
    if not (np.isfinite([mean, within_sds, *covariance]).all() and (within_sds > 0).all()):
        raise InputError(f"{source_name} needs finite numbers, and an SD within a talker above 0 for every stop.")
    if (scale == "log") != (np.abs(mean).max() < math.log(1000) and within_sds.max() < 2):
        raise InputError(
            t"{source_name} is not in {'ln ms' if scale == 'log' else 'ms'}. Check it against {Option('vot_scale')}."
        )
    sd = np.sqrt(np.maximum(covariance.diagonal(), 0))
    if not (
        np.allclose(covariance, covariance.T)
        and (sd > _MIN_EIGENVALUE * within_sds).all()
        and np.linalg.eigvalsh(covariance / np.outer(sd, sd))[0] > _MIN_EIGENVALUE
    ):
        raise InputError(
            f"{source_name} has a covariance of talkers' means that is singular, or not symmetric and positive. "
            "Add talkers, or remove a stop whose means follow from the others'."
        )
    return population


@dataclass(frozen=True, eq=False)
class Belief:
    """A Gaussian posterior over the talker's mean VOT for each stop, in ms or ln ms, as returned by `belief_after`.

    Attributes
    ----------
    stops : tuple of str
        The stops, in the order of the arrays.
    mean : numpy.ndarray
        The posterior mean.
    covariance : numpy.ndarray
        The posterior covariance.
    percept_covariance : numpy.ndarray
        The covariance of `mean` over perceptual noise, for the same tokens.
    """

    stops: tuple[str, ...]
    mean: Floats
    covariance: Floats
    percept_covariance: Floats

    @property
    def table(self) -> pl.DataFrame:
        """One row per stop, with the columns `stop`, `mean` and `sd`."""
        return pl.DataFrame({"stop": self.stops, "mean": self.mean, "sd": np.sqrt(self.covariance.diagonal())})


@add_fork_guard
def belief_after(
    tokens: Iterable[tuple[str, float]],
    *,
    noise: float,
    population: Population | str | os.PathLike[str] | None = None,
    vot_scale: VotScale = "ms",
) -> Belief:
    """Return the covariance model's posterior after exposure to a talker's tokens.

    Parameters
    ----------
    tokens : iterable of (str, float)
        Each token's stop and its VOT in ms.
    noise : float
        The SD of a percept, in the units of `vot_scale`.
    population : Population or str or os.PathLike, optional
        The prior, or the path of a token table from which to estimate it. The default is English.
    vot_scale : {"ms", "log"}, default "ms"
        The scale of `noise`, `population` and the result.

    Returns
    -------
    Belief
        The posterior over the talker's mean VOT for each stop.

    Raises
    ------
    InputError
        If `noise` is negative, a token is invalid or has an unknown stop, or `population` is invalid.

    Examples
    --------
    Long VOTs for p and t also raise the expected VOT of k:

    >>> prior = cpbatch.belief_after([], noise=30)
    >>> posterior = cpbatch.belief_after([("p", 112), ("t", 127)], noise=30)
    >>> bool(posterior.mean[2] > prior.mean[2])
    True
    """
    talker_population = resolve_population(Settings(population=population, vot_scale=vot_scale))
    if not (isinstance(noise, Real) and 0 <= float(noise) < math.inf):
        raise InputError(f"noise is {noise!r}; give a number of 0 or more.")
    try:
        token_pairs = [(str(stop), float(vot)) for stop, vot in tokens]
    except TypeError, ValueError:
        raise InputError("Give the tokens as pairs of a stop and its VOT in ms, as in [('p', 110)].") from None
    frame = pl.DataFrame(token_pairs, {"stop": pl.String, "vot": pl.Float64}, orient="row")
    table = SourceTable((Origin("The tokens"),), add_origin_columns(frame.lazy()), Reading())
    logarithm_check = RowCheck((pl.col("vot") <= 0) & (vot_scale == "log"), "vot", NO_LOGARITHM_MESSAGE)
    table.validate_rows([*build_vot_checks(table, "vot", pl.lit(True)), logarithm_check])
    canonical_stops = match_stop_names(frame["stop"].unique(), talker_population)
    if unknown_stops := [stop for stop, _ in token_pairs if stop not in canonical_stops]:
        raise InputError(t"The tokens: {format_unknown_stop(unknown_stops[0], talker_population)}")
    stop_indices = np.array([talker_population.stops.index(canonical_stops[stop]) for stop, _ in token_pairs], np.int64)
    vots = np.array(frame.select(scale_vot(pl.col("vot"), vot_scale)).to_series(), np.float64)
    token_counts, vot_sums = (
        np.bincount(stop_indices, weights, len(talker_population.stops))[None] for weights in (np.ones_like(vots), vots)
    )
    belief = compute_beliefs(
        GaussianPrior.from_population(talker_population),
        token_counts,
        vot_sums / np.maximum(token_counts, 1),
        np.array([noise]),
    )
    return Belief(talker_population.stops, *(array[0] for array in belief))
