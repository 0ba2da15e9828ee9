"""Unoptimised NumPy reference implementations of the adaptation models, written from docs/adaptation.md."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, xlogy

from cpbatch.experiments.adaptation.population import ENGLISH_POPULATIONS

PARAMETER_LIMITS = {"lapse": (0, 1), "bias": (0, 1), "preferred_vot": (1, 300)}
NOISE_LIMITS = {"ms": (1, 200), "log": (0.01, 2)}


def compute_posterior(population, stops, vots, noise, independent=False):
    """Return m, Σ and V from all tokens in one batch update, as in Bayesian linear regression."""
    prior = np.array(population.covariance)
    prior = np.diag(np.diag(prior)) if independent else prior
    design = np.eye(len(prior))[stops]
    weighted_design = design.T / (np.array(population.within)[stops] ** 2 + noise**2)
    covariance = np.linalg.inv(np.linalg.inv(prior) + weighted_design @ design)
    gain = covariance @ weighted_design
    mean = covariance @ np.linalg.solve(prior, population.mean) + gain @ vots
    return mean, covariance, noise**2 * gain @ gain.T


def compute_target(model, population, stops, vots, c, noise, preferred_vot):
    """Return m_c, v and V_cc for test stop `c` under `model`, after the exposure tokens `stops` and `vots`."""
    mean, covariance = np.array(population.mean), np.array(population.covariance)
    v = population.within[c] ** 2 + noise**2
    if model in ("covariance", "independent"):
        m, sigma, percept_variance = compute_posterior(population, stops, vots, noise, model == "independent")
        return m[c], v + sigma[c, c], percept_variance[c, c]
    if model == "preference":
        return preferred_vot, v, 0.0
    exposure_stops, sd = np.unique(stops), np.sqrt(np.diag(covariance))
    weights = np.ones(len(stops)) / max(len(stops), 1)
    if model == "zscore":
        weights *= sd[c] / sd[stops]
    if model == "linear" and c in exposure_stops:
        weights = (stops == c) / np.sum(stops == c)
    elif model == "linear" and len(exposure_stops):
        slopes = np.linalg.solve(covariance[np.ix_(exposure_stops, exposure_stops)], covariance[exposure_stops, c])
        weights = sum(
            slope * (stops == j) / np.sum(stops == j) for j, slope in zip(exposure_stops, slopes, strict=True)
        )
    return mean[c] + weights @ (vots - mean[stops]), v, noise**2 * weights @ weights


def integrate_choice_probability(vot1, vot2, m, v, percept_variance, noise, node_counts=(161, 41)):
    """Compute q by the trapezoid rule over D and S, with `node_counts` nodes for each."""
    (a, weights_a), (b, weights_b) = ((z := np.linspace(-6, 6, n), np.exp(-z * z / 2)) for n in node_counts)
    d = np.reshape(vot2 - vot1, (-1, 1, 1)) + np.sqrt(2) * noise * a[:, None]
    s = np.reshape(vot1 + vot2 - 2 * m, (-1, 1, 1)) + np.sqrt(2 * noise**2 + 4 * percept_variance) * b
    return expit(d * s / (2 * v)) @ weights_b @ weights_a / (weights_a.sum() * weights_b.sum())


def is_order_preserved(vot, c, stops, vots, order=(0, 2)):
    """Return whether each `vot` of stop `c` preserves `order` relative to the mean exposure VOTs."""
    is_preserved = np.ones(len(vot), bool)
    for other_stop in set(order).intersection(stops) if c in order else ():
        if other_stop != c:
            mean_vot = vots[stops == other_stop].mean()
            is_preserved &= vot > mean_vot if order.index(other_stop) < order.index(c) else vot < mean_vot
    return is_preserved


class ReferenceResponses:
    """Listeners' responses to one test stop, with the reference likelihood."""

    def __init__(self, trials, test_stop, scale="ms", population=None):
        self.population, self.scale = population or ENGLISH_POPULATIONS[scale], scale
        self.to_scale, self.c = np.log if scale == "log" else np.asarray, self.population.stops.index(test_stop)
        self.blocks = []
        for _, rows in trials.sort("trial").group_by("listener"):
            exposure_tokens, tests_by_token_count = [], {}
            for row in rows.iter_rows(named=True):
                if row["phase"] == "exposure":
                    exposure_tokens.append((self.population.stops.index(row["stop"]), row["vot"]))
                elif row["stop"] == test_stop and row["response"] is not None:
                    tests_by_token_count.setdefault(len(exposure_tokens), []).append(
                        (row["vot1"], row["vot2"], row["response"])
                    )
            for token_count, rows in tests_by_token_count.items():
                (stops, vots), (vot1, vot2, response) = (
                    np.reshape(exposure_tokens[:token_count], (-1, 2)).T,
                    np.transpose(rows),
                )
                self.blocks.append((stops.astype(int), *map(self.to_scale, (vots, vot1, vot2)), response == 1))
        self.chose_first = np.concatenate([block[-1] for block in self.blocks])

    def compute_q(self, model, noise=None, preferred_vot=None, node_counts=(161, 41)):
        probabilities = []
        for stops, vots, vot1, vot2, _ in self.blocks:
            if model == "guessing":
                probabilities.append(np.zeros(len(vot1)))
            elif model == "rank":
                is_first_in_order, is_second_in_order = (
                    is_order_preserved(vot, self.c, stops, vots) for vot in (vot1, vot2)
                )
                probabilities.append(np.where(is_first_in_order == is_second_in_order, 0.5, is_first_in_order))
            else:
                belief = compute_target(
                    model, self.population, stops, vots, self.c, noise, self.to_scale(preferred_vot or 1)
                )
                probabilities.append(integrate_choice_probability(vot1, vot2, *belief, noise, node_counts))
        return np.concatenate(probabilities)

    def sum_log_probabilities(self, q, lapse, bias):
        p = np.clip(lapse * bias + (1 - lapse) * q, 1e-12, 1 - 1e-12)
        return np.sum(xlogy(self.chose_first, p) + xlogy(~self.chose_first, 1 - p), axis=-1)

    def compute_log_likelihood(self, fit, node_counts=(161, 41)):
        """Return the log-likelihood at the parameters in `fit`, a row of `models` or `fits`."""
        q = self.compute_q(fit["model"], fit["noise"], fit["preferred_vot"], node_counts)
        return self.sum_log_probabilities(q, 1 if fit["lapse"] is None else fit["lapse"], fit["bias"])

    def maximise_with_scipy(self, fit, start_count, rng, **fixed_parameters):
        """Return the maximum log-likelihood that L-BFGS-B finds from `fit` and from `start_count` random starts."""
        limits = {**PARAMETER_LIMITS, "noise": NOISE_LIMITS[self.scale]}
        free_parameters = [name for name in limits if fit[name] is not None and name not in fixed_parameters]
        low, high = np.transpose([limits[name] for name in free_parameters])
        log_mask = low > 0
        low[log_mask], high[log_mask] = np.log(low[log_mask]), np.log(high[log_mask])

        def build_fit_row(point):
            return {
                **fit,
                **fixed_parameters,
                **dict(zip(free_parameters, np.where(log_mask, np.exp(point), point), strict=True)),
            }

        def compute_loss(point):
            return -self.compute_log_likelihood(build_fit_row(point), (41, 15))

        fitted_point = np.array(
            [
                np.log(fit[name]) if is_log_scaled else fit[name]
                for name, is_log_scaled in zip(free_parameters, log_mask, strict=True)
            ]
        )
        start_points = [fitted_point, *rng.uniform(low, high, (start_count, len(free_parameters)))]
        optima = (minimize(compute_loss, point, method="L-BFGS-B", bounds=np.c_[low, high]).x for point in start_points)
        return max(self.compute_log_likelihood(build_fit_row(optimum)) for optimum in optima)
