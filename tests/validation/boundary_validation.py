"""Validation of the figures in docs/accuracy.md for curves outside the model family, and for coarse designs."""

import numpy as np
import polars as pl
from joblib import Parallel, delayed
from scipy.special import expit, logit

import cpbatch
import synthetic_cohorts
from cpbatch import Settings
from cpbatch.experiments.discrimination.fitting.arrays import build_arrays
from cpbatch.experiments.discrimination.inference.shape import count_boundaries
from cpbatch.numeric.parallel import ThreadPool
from validation_runner import bound_rates, run_sections


def evaluate_gaussian(x, location, width):
    return np.exp(-0.5 * ((x - location) / width) ** 2)


def predict_from_labelling(x, location, slope):
    """Return the rate of "different" if the response depends on the labels of two stimuli 0.25 apart."""
    a, b = expit(slope * (x - 0.125 - location)), expit(slope * (x + 0.125 - location))
    return 0.12 + 0.8 * (a * (1 - b) + b * (1 - a))


# Each entry is a curve on positions in [0, 1] and its true number of boundaries.
SHAPES = {
    "flat": (lambda x: 0.4 + 0 * x, 0),
    "slope": (lambda x: 0.3 + 0.3 * x, 0),
    "Weber": (lambda x: 0.25 + 0.5 * np.exp(-3 * x), 0),
    "anchors": (lambda x: 0.25 + 0.45 * (2 * x - 1) ** 2, 0),
    "shelf": (lambda x: 0.2 + 0.55 * expit(20 * (x - 0.4)), 0),
    "peak on Weber": (lambda x: 0.12 + 0.45 * np.exp(-4 * x) + 0.6 * evaluate_gaussian(x, 0.6, 0.08), 1),
    "peak between anchors": (lambda x: 0.15 + 0.35 * (2 * x - 1) ** 4 + 0.6 * evaluate_gaussian(x, 0.5, 0.08), 1),
    "flat top": (lambda x: 0.12 + 0.7 * (expit(60 * (x - 0.35)) - expit(60 * (x - 0.62))), 1),
}
# Not used to calibrate any constant.
HELD_OUT_SHAPES = {
    "flat at .08": (lambda x: 0.08 + 0 * x, 0),
    "steep rise": (lambda x: 0.1 + 0.8 * np.sqrt(x), 0),
    "one easy end": (lambda x: 0.3 + 0.5 * x**6, 0),
    "valley": (lambda x: 0.7 - 0.45 * evaluate_gaussian(x, 0.55, 0.12), 0),
    "two shelves": (lambda x: 0.8 - 0.3 * expit(30 * (x - 0.3)) - 0.3 * expit(30 * (x - 0.75)), 0),
    "lopsided peak": (
        lambda x: 0.15 + 0.65 * np.where(x < 0.3, evaluate_gaussian(x, 0.3, 0.05), evaluate_gaussian(x, 0.3, 0.25)),
        1,
    ),
    "peak, then a shelf": (
        lambda x: 0.13 + 0.62 * evaluate_gaussian(x, 0.403, 0.07) + 0.32 * expit(60 * (x - 0.77)),
        1,
    ),
}
PEAKED_SHAPES = {
    "clear peak": (lambda x: 0.16 + 0.64 * evaluate_gaussian(x, 0.37, 0.085), 1),
    "steep labeller": (lambda x: predict_from_labelling(x, 0.25, 20), 1),
    "shallow labeller": (lambda x: predict_from_labelling(x, 0.45, 8), 1),
    "peak on Weber": SHAPES["peak on Weber"],
    "weak peak": (lambda x: 0.29 + 0.3 * evaluate_gaussian(x, 0.37, 0.07), 1),
    "the paper's listener 3": (
        lambda x: 0.13 + 0.62 * evaluate_gaussian(x, 0.403, 0.07) + 0.47 * evaluate_gaussian(x, 0.868, 0.062),
        2,
    ),
}
DESIGNS = ((130, 2), (11, 20), (7, 20), (5, 40))
LARGE_DESIGNS = ((130, 200), (11, 200), (7, 200), (5, 200))


def simulate_boundary_counts(curve, design, listener_count, seed=0):
    """Return each simulated listener's boundary count with default settings. Only the shape test determines it."""
    (position_count, trial_count), rng = design, np.random.default_rng(seed)
    x = np.tile(np.linspace(0, 1, position_count), listener_count)
    different, seeds = rng.binomial(trial_count, curve(x)), rng.integers(2**61, size=listener_count)
    arrays = build_arrays(
        np.full(listener_count, position_count), x, different, trial_count - different, seeds, Settings()
    )
    return count_boundaries(arrays, Settings(), ThreadPool(2)).counts


def simulate_count_table(p, trial_count, rng):
    """Return a table of binomial counts for probabilities `p` of shape (listeners, positions)."""
    return synthetic_cohorts.build_count_table(
        [(np.linspace(0, 1, p.shape[1]), d, trial_count - d) for d in rng.binomial(trial_count, p)]
    )


def estimate_second_peak_detection(listener_count, seed=0):
    """Return the rates at which the second peak of the paper's listener 3 is selected, and selected or undecided."""
    p = np.tile(PEAKED_SHAPES["the paper's listener 3"][0](np.linspace(0, 1, 130)), (listener_count, 1))
    result = cpbatch.run(simulate_count_table(p, 2, np.random.default_rng(seed)))
    second_peaks = result.peaks.filter(pl.col("location") > 0.72)
    row_filters = pl.col("selected"), pl.col("selected") | pl.col("undecided")
    return [second_peaks.filter(row_filter)["listener"].n_unique() / listener_count for row_filter in row_filters]


def compute_peak_coverage(peaks, location, height):
    """Return the proportions of intervals in `peaks` that contain the true `location` and `height`."""
    truth = {"location": location, "height": height}
    return peaks.select(
        pl.lit(value).is_between(f"{name}_low", f"{name}_high").mean().alias(name) for name, value in truth.items()
    ).row(0)


def estimate_coarse_coverage(position_count, trial_count, listener_count, trend=0.0, seed=0):
    """Return location and height coverage for random central peaks, among listeners with one detected boundary."""
    rng, x = np.random.default_rng(seed), np.linspace(0, 1, position_count)
    location, width, rise = (
        rng.uniform(*bounds, (listener_count, 1)) for bounds in ((0.3, 0.7), (0.07, 0.15), (0.3, 0.65))
    )
    p = 0.18 + trend * np.exp(-4 * x) + rise * evaluate_gaussian(x, location, width)
    result = cpbatch.run(simulate_count_table(p, trial_count, rng), Settings(replicates=199))
    height = 0.18 + trend * np.exp(-4 * location) + rise
    truth = result.listeners.select(
        "listener", boundary_count="peaks", true_location=location.ravel(), true_height=height.ravel()
    )
    peaks = result.peaks.filter("selected").join(truth.filter(boundary_count=1), on="listener")
    return compute_peak_coverage(peaks, peaks["true_location"], peaks["true_height"])


def add_minimal_peak(baseline, x, location):
    """Return `baseline` plus the smallest peak of width 0.08 that exceeds the minimum on each side by 0.3."""
    for rise in np.arange(0.3, 1, 0.005):
        p = baseline + rise * evaluate_gaussian(x, location, 0.08)
        window_indices = np.flatnonzero(np.abs(x - location) < 0.11)
        peak_index = window_indices[p[window_indices].argmax()]
        if p[peak_index] >= max(p[:peak_index].min(), p[peak_index + 1 :].min()) + 0.3 - 1e-9:
            return np.minimum(p, 0.97)
    raise ValueError(f"no peak at location {location} reaches a prominence of 0.3")


def simulate_cohort_fit(shape, design, listener_count, peak_location, item_sd, shift_sd, seed):
    """Simulate and fit one cohort. Return the pooled boundary count and the proportions with 0 and 1 boundaries.

    Listeners vary in level, in trend strength and, with SD `shift_sd`, in horizontal shift.
    """
    rng, x = np.random.default_rng(seed), np.linspace(0, 1, design[0])
    p = baseline = SHAPES[shape][0](x)
    if peak_location:
        p = add_minimal_peak(baseline, x, x[np.abs(x - peak_location).argmin()])
    level, strength = rng.standard_normal((2, listener_count, 1))
    trend = logit(baseline) - logit(baseline).mean()
    p = expit(logit(p) + item_sd * rng.standard_normal(len(x)) + 0.5 * level + 0.25 * strength * trend)
    if shift_sd:
        p = np.array([np.interp(x + shift_sd * rng.standard_normal(), x, curve) for curve in p])
    result = cpbatch.run(simulate_count_table(p, design[1], rng), Settings(replicates=199, restarts=8), jobs=1)
    return result.pooled_fits.filter("selected")["peaks"].item(), *result.classes["share"][:2]


def estimate_cohort_accuracy(
    shape, design, listener_count, cohort_count, peak_location=None, item_sd=0.0, seed=0, shift_sd=0.0
):
    """Return the rates of a correct pooled count, and of that with at least 80% of listeners in the true class."""
    outcomes = Parallel(2, backend="threading")(
        delayed(simulate_cohort_fit)(shape, design, listener_count, peak_location, item_sd, shift_sd, [seed, n])
        for n in range(cohort_count)
    )
    pooled_counts, *proportions = np.transpose(outcomes)
    true_count = int(bool(peak_location))
    is_count_correct = pooled_counts == true_count
    return np.mean(is_count_correct), np.mean(is_count_correct & (proportions[true_count] >= 0.8))


def estimate_pooled_coverage(position_count, cohort_count, seed=0):
    """Return pooled location and height coverage for groups of 16 listeners with 20 trials per pair.

    Item effects have SD 0.2 logit, and peak locations have SD 0.03 between listeners.
    """
    rng, x, group_curves = np.random.default_rng(seed), np.linspace(0, 1, position_count), []
    location, width = rng.uniform(0.3, 0.7, cohort_count), rng.uniform(0.07, 0.15, cohort_count)
    for peak_location, sd in zip(location, width, strict=True):
        p = 0.2 + 0.55 * evaluate_gaussian(x, peak_location + 0.03 * rng.standard_normal((16, 1)), sd)
        group_curves.append(expit(logit(p) + 0.2 * rng.standard_normal(position_count)))
    table = simulate_count_table(np.vstack(group_curves), 20, rng).with_columns(
        group=pl.int_range(pl.len()) // (16 * position_count)
    )
    peaks = cpbatch.run(table, Settings(by=("group",), replicates=199, max_peaks=1)).pooled_peaks.filter("selected")
    group = peaks["group"].to_numpy()
    # Averaging Gaussians with different locations gives a wider, lower Gaussian.
    return compute_peak_coverage(peaks, location[group], 0.2 + 0.55 * (width / np.hypot(width, 0.03))[group])


def format_design(design):
    return f"{design[0]} × {design[1]}"


def validate_extra_boundaries(report):
    documented_rates = {
        "flat": (5.5, 5.7, 5.8, 5.1, 4.7, 6.2, 5.9, 4.2),
        "slope": (4.9, 4.7, 4.5, 1.8, 2.0, 2.4, 1.1, 0.3),
        "Weber": (3.2, 3.9, 2.6, 1.5, 2.5, 2.2, 1.8, 0.4),
        "anchors": (2.5, 1.4, 0.8, 0.1, 1.7, 0.7, 0.0, 0.0),
        "shelf": (6.7, 7.5, 6.0, 5.1, 7.2, 7.9, 7.3, 4.9),
        "peak on Weber": (1.8, 1.6, 0.1, 0.0, 1.4, 0.4, 0.0, 0.0),
        "peak between anchors": (1.5, 0.8, 0.1, 0.0, 0.8, 0.0, 0.0, 0.0),
        "flat top": (3.3, 2.4, 0.9, 0.0, 4.5, 4.3, 0.5, 0.0),
        "flat at .08": (5.6, 5.9, 4.5, 4.0, 4.8, 5.2, 5.0, 4.8),
        "steep rise": (3.2, 3.2, 2.4, 0.5, 0.6, 1.1, 0.1, 0.0),
        "one easy end": (3.6, 4.2, 2.8, 2.1, 3.5, 4.0, 2.5, 1.8),
        "valley": (6.2, 7.2, 6.8, 3.4, 6.2, 5.9, 5.3, 2.8),
        "two shelves": (5.3, 5.9, 5.6, 1.3, 5.7, 6.7, 5.7, 0.1),
        "lopsided peak": (1.8, 1.1, 0.4, 0.0, 2.6, 0.2, 0.0, 0.0),
        "peak, then a shelf": (4.9, 4.7, 5.5, 0.0, 7.0, 5.7, 4.8, 0.0),
    }
    listener_count, designs = report.scale_count(2000), DESIGNS + LARGE_DESIGNS
    report.start_table(f"A boundary too many, of {listener_count} listeners", map(format_design, designs))
    for seed, (name, (curve, true_count)) in enumerate((SHAPES | HELD_OUT_SHAPES).items(), 1000):
        counts = np.array([simulate_boundary_counts(curve, design, listener_count, seed) for design in designs])
        report.add_row(name, np.mean(counts > true_count, axis=1), bound_rates(documented_rates[name], listener_count))


def validate_detection(report):
    documented_rates = {
        "clear peak": (100, 99.9, 99.2),
        "steep labeller": (96.8, 99.2, 96.9),
        "shallow labeller": (92.4, 91.2, 82.0),
        "peak on Weber": (97.0, 96.7, 61.1),
        "weak peak": (53.2, 50.9, 40.9),
        "the paper's listener 3": (41.2, 71.8, 66.0),
    }
    listener_count, designs = report.scale_count(2000), DESIGNS[:3]
    report.start_table(f"All boundaries counted, of {listener_count} listeners", map(format_design, designs))
    for seed, (name, (curve, true_count)) in enumerate(PEAKED_SHAPES.items(), 1100):
        counts = np.array([simulate_boundary_counts(curve, design, listener_count, seed) for design in designs])
        report.add_row(name, np.mean(counts >= true_count, axis=1), bound_rates(documented_rates[name], listener_count))
    listener_count = report.scale_count(1000)
    report.start_table(f"Listener 3's second peak, of {listener_count} listeners", ["counted", "counted or undecided"])
    rates = estimate_second_peak_detection(listener_count, seed=1200)
    report.add_row("the paper's design", rates, bound_rates((None, 96.7), listener_count))


def validate_intervals(report):
    # Location and height: for listeners, for listeners on a trend, and for pooled curves.
    documented_coverage = {
        (5, 40): (98.5, 98.3, 90.4, 98.2, 99.5, 100),
        (6, 20): (97.6, 98.3, 98.0, 99.0, 99.5, 100),
        (7, 20): (97.8, 97.0, 95.6, 98.1, 100, 99.5),
        (9, 20): (97.0, 96.4, 93.7, 95.4, 99.5, 99.5),
        (7, 200): (95.8, 97.0, 95.7, 96.4, None, None),
    }
    listener_count, cohort_count = report.scale_count(600), report.scale_count(200)
    report.start_table(
        f"Interval coverage, for {listener_count} listeners and {cohort_count} pooled curves",
        [prefix + name for prefix in ("", "trend: ", "pooled: ") for name in ("location", "height")],
    )
    for seed, (design, percentages) in enumerate(documented_coverage.items(), 1300):
        coverage = [estimate_coarse_coverage(*design, listener_count, trend, seed) for trend in (0, 0.35)]
        coverage.append(estimate_pooled_coverage(design[0], cohort_count, seed))
        # The sample is the listeners with one detected boundary, which may be only half of them.
        bounds = bound_rates(percentages[:4], listener_count // 2) + bound_rates(percentages[4:], cohort_count)
        report.add_row(format_design(design), coverage, bounds)


def validate_cohorts(report):
    designs = (((6, 20), 24), ((9, 20), 24), ((130, 2), 62))
    # The shape, the seed, the simulation options and the documented percentage for each design.
    scenarios = (
        ("Weber", 1400, {}, (100, 100, 99)),
        ("Weber", 1400, {"peak_location": 0.6}, (99, 99, 100)),
        ("anchors", 1401, {}, (100, 100, 100)),
        ("anchors", 1401, {"peak_location": 0.5}, (100, 99, 100)),
        ("shelf", 1402, {}, (100, 100, 100)),
        ("shelf", 1402, {"peak_location": 0.17}, (100, 93, 99)),
        ("flat", 1403, {"item_sd": 0.3}, (94, 92, 95)),
        ("flat", 1403, {"item_sd": 0.3, "peak_location": 0.45}, (85, 86, 99)),
        ("shelf", 0, {"shift_sd": 0.1}, (100, 99, 100)),
    )
    cohort_count = report.scale_count(100)
    for design_index, (design, listener_count) in enumerate(designs):
        report.start_table(
            f"Correct results, of {cohort_count} cohorts of {listener_count} on {format_design(design)}",
            ["pooled count", "and class proportions"],
        )
        for shape, seed, options, percentages in scenarios:
            report.add_row(
                ", ".join([shape, *(f"{name} {value}" for name, value in options.items())]),
                estimate_cohort_accuracy(shape, design, listener_count, cohort_count, seed=seed, **options),
                bound_rates((None, percentages[design_index]), cohort_count),
            )


if __name__ == "__main__":
    run_sections(
        {
            "extra-boundaries": validate_extra_boundaries,
            "detection": validate_detection,
            "intervals": validate_intervals,
            "cohorts": validate_cohorts,
        }
    )
