"""Simulated cohorts of labellers in two groups or conditions, independent of the population model's code."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import expit, ndtr

# Each has mean 0 and SD 1.
DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "skewed": lambda rng, shape: rng.exponential(size=shape) - 1,
    "bimodal": lambda rng, shape: 0.95 * rng.choice([-1, 1], shape) + 0.31 * rng.standard_normal(shape),
    "heavy-tailed": lambda rng, shape: rng.standard_t(4, shape) / np.sqrt(2),
}


@dataclass(frozen=True)
class LabellingStudy:
    """A design and its truth, in steps. Each pair has the values of groups a and b."""

    listeners: tuple = (20, 20)
    location: tuple = (5, 5)
    width: tuple = (3, 3)
    lapses: tuple = ((0.02, 0.02), (0.02, 0.02))  # Left and right.
    trials: tuple = (10, 10)  # For each position and word.
    positions: tuple = (range(1, 10), range(1, 10))
    location_sd: float = 0.5
    log_width_sd: float = 0.3
    distribution: str = "normal"
    guessers: float = 0.0
    is_within: bool = False  # Whether both conditions have the same listeners, correlated at 0.8.
    words: int = 1  # In each group.
    word_sd: float = 0.0
    are_words_shared: bool = False
    age_difference: float = 0.0  # Between the groups, in SDs. Age has no effect.
    is_age_skewed: bool = False
    sigmoid: str = "logistic"

    def simulate_counts(self, cohort_count, seed):
        """Return rows of cohort, listener, group, age, word, position, response and n."""
        rng, draw, tables = np.random.default_rng(seed), DISTRIBUTIONS[self.distribution], []
        shared_scores = draw(rng, (2, cohort_count, self.listeners[0], 1, 1))
        shared_words = rng.standard_normal((cohort_count, 1, self.words, 1))
        for index, group in enumerate("ab"):
            x, count, (left, right) = np.array(self.positions[index], float), self.listeners[index], self.lapses[index]
            scores = draw(rng, (2, cohort_count, count, 1, 1))
            if self.is_within:
                scores = np.sqrt(0.8) * shared_scores + np.sqrt(0.2) * scores
            word_scores = shared_words if self.are_words_shared else rng.standard_normal(shared_words.shape)
            location = self.location[index] + self.location_sd * scores[0] + self.word_sd * word_scores
            z = (x - location) / (self.width[index] * np.exp(self.log_width_sd * scores[1]))
            curve = expit(2 * np.log(19) * z) if self.sigmoid == "logistic" else ndtr(3.2897 * z)
            is_guesser = rng.random((cohort_count, count, 1, 1)) < self.guessers
            upper = rng.binomial(self.trials[index], np.where(is_guesser, 0.5, left + (1 - left - right) * curve))
            cohort, listener, word, position = np.indices(upper.shape).reshape(4, -1)
            age = rng.standard_normal((cohort_count, count)) + index * self.age_difference
            columns = {
                "cohort": cohort,
                "listener": 10**6 * cohort + listener + (0 if self.is_within else index * self.listeners[0]),
                "group": group,
                "age": (np.exp(age) if self.is_age_skewed else age)[cohort, listener],
                "word": word + (0 if self.are_words_shared else index * self.words),
                "position": x[position],
                "b": self.trials[index] - upper.ravel(),
                "p": upper.ravel(),
            }
            tables.append(pl.DataFrame(columns))
        table = pl.concat(tables).with_columns(listener=pl.format("L{}", "listener"), word=pl.format("w{}", "word"))
        keys = ["cohort", "listener", "group", "age", "word", "position"]
        counts = table.unpivot(["b", "p"], index=keys, variable_name="response", value_name="n").filter(pl.col("n") > 0)
        return counts.drop([] if self.age_difference else ["age"]).drop(["word"] * (self.words == 1))
