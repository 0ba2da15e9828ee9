"""A simulator of listeners who perform both tasks, independent of cpbatch's prediction code."""

import itertools

import numpy as np
import polars as pl
from scipy.special import expit, logit

import cpbatch
from cpbatch import Reading, Settings

CHANCE_RATES = {"ax": 0, "abx": 1 / 2, "4iax": 1 / 2, "oddity": 1 / 3}
# The rate without label information (0 is chance), as a function of pair position scaled from 0 to 1.
BASELINES = {
    "flat": lambda x: 0.25 + 0 * x,
    "sloping": lambda x: 0.1 + 0.5 * x,
    "Weber": lambda x: 0.25 + 0.5 * np.exp(-3 * x),
    "anchored": lambda x: 0.25 + 0.45 * (2 * x - 1) ** 2,
    "levelling off": lambda x: 0.7 - 0.6 * np.exp(-4 * x),
}


def compute_reference_rate(p, q, task):
    """Return a categorical listener's rate in `task` by enumerating every labelling of a trial's sounds.

    `p` and `q` hold the two sounds' label probabilities. The listener guesses if the labels are inconclusive.
    """

    def compute_expected_score(sounds, score):
        outcomes = itertools.product(range(p.shape[-1]), repeat=len(sounds))
        return sum(
            score(*labels) * np.prod([sound[..., label] for sound, label in zip(sounds, labels, strict=True)], axis=0)
            for labels in outcomes
        )

    def score_abx(a, b, x):
        return 0.5 + ((x == a) - (x == b)) / 2

    def score_4iax(a, b, c, d):
        return 0.5 + ((a != b) - (c != d)) / 2

    def score_oddity(target, first_standard, second_standard):
        if len({target, first_standard, second_standard}) != 2:
            return 1 / 3
        return float(first_standard == second_standard)

    if task == "ax":
        return compute_expected_score((p, q), lambda a, b: float(a != b))
    orders = [(p, q), (q, p)]
    if task == "abx":
        return sum(compute_expected_score((a, b, a), score_abx) for a, b in orders) / 2
    if task == "4iax":
        return sum(compute_expected_score((a, b, a, a), score_4iax) for a, b in orders) / 2
    return sum(compute_expected_score((a, b, b), score_oddity) for a, b in orders) / 2


class TwoTaskCohort:
    """Simulated listeners who vary in boundary location, width and lapse rates.

    The widths of every second listener are multiplied by `width_ratio`.
    """

    def __init__(
        self, listener_count, stimulus_count, trial_count, label_count=2, *, group_size=None, seed=0, width_ratio=1
    ):
        self.rng = rng = np.random.default_rng(seed)
        self.listener_table = pl.DataFrame({"listener": [f"L{n:05}" for n in range(listener_count)]}).with_columns(
            group=pl.int_range(pl.len()) // (group_size or listener_count), half=pl.int_range(pl.len()) % 2
        )
        category_width, shape = (stimulus_count - 1) / label_count, (listener_count, 1, label_count - 1)
        self.locations = 1 + category_width * (np.arange(1, label_count) + rng.uniform(-0.22, 0.22, shape))
        widths = category_width * np.exp(rng.uniform(np.log(0.16), np.log(0.7), (listener_count, 1, 1)))
        widths[1::2] *= width_ratio
        lapse_left, lapse_right = rng.uniform(0, 0.04, (2, listener_count, 1, 1))
        x = np.arange(1.0, stimulus_count + 1)
        upper_probability = lapse_left + (1 - lapse_left - lapse_right) * expit(
            (x[:, None] - self.locations) * 2 * np.log(19) / widths
        )
        self.label_probabilities = -np.diff(upper_probability, prepend=1, append=0)
        counts = rng.multinomial(trial_count, self.label_probabilities)
        self.label_counts = self._build_table(
            position=x.repeat(label_count),
            response=np.tile(list("abc"[:label_count]), stimulus_count),
            n=counts.reshape(listener_count, -1),
        )
        self.identification_result = cpbatch.run(
            self.label_counts, reading=Reading(experiment="identification"), jobs=1
        )

    def _build_table(self, **columns):
        cells = dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True))
        listener_count, row_count = next(iter(cells.values())).shape
        return self.listener_table[np.arange(listener_count).repeat(row_count)].with_columns(
            pl.Series(name, values.ravel()) for name, values in cells.items()
        )

    def simulate_pairs(self, task, baseline, categoricity, trial_count, *, distance=2, item_sd=0, shared_items=False):
        """Return simulated discrimination counts. Two values of `categoricity` alternate between listeners."""
        (listener_count, stimulus_count, _), chance = self.label_probabilities.shape, CHANCE_RATES[task]
        p, q = self.label_probabilities[:, :-distance], self.label_probabilities[:, distance:]
        discriminability = (compute_reference_rate(p, q, task) - chance) / (1 - chance)
        item_effects = self.rng.normal(0, item_sd, discriminability.shape)
        if shared_items:
            item_effects = item_effects[self.listener_table["group"]]
        listener_effects = self.rng.normal(0, 0.3, (listener_count, 1))
        acoustic_rate = expit(
            logit(BASELINES[baseline](np.linspace(0, 1, stimulus_count - distance))) + listener_effects + item_effects
        )
        label_rate = np.resize(categoricity, listener_count)[:, None] * discriminability
        hits = self.rng.binomial(trial_count, chance + (1 - chance) * (1 - (1 - acoustic_rate) * (1 - label_rate)))
        position = np.arange(1, stimulus_count - distance + 1) + distance / 2
        return self._build_table(position=position, distance=distance, different=hits, same=trial_count - hits)

    def run_relation(self, task, baseline, categoricity, trial_count, *, by=(), compare=(), **options):
        """Simulate discrimination and return the relation result. Categoricity needs no peaks, so none are fitted."""
        counts = self.simulate_pairs(task, baseline, categoricity, trial_count, **options)
        discrimination_result = cpbatch.run(counts, Settings(task=task, by=by, fit_only=True, max_peaks=0), jobs=1)
        return cpbatch.relate(self.identification_result, discrimination_result, compare=compare, jobs=1)
