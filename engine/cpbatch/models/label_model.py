"""Discrimination predicted from labelling probabilities.

With pₖ and qₖ the probabilities of label k for a pair's two stimuli, H is the discriminability from labels alone, from
0 (chance) to 1 (perfect):

    ax                    H = 1 − Σ pₖqₖ
    abx, 4iax, oddity     H = Σ (pₖ − qₖ)² / 2

A listener who also uses acoustic differences has P = baseline + categoricity · (1 − baseline) · H.
"""

from cpbatch.numeric.arrays import Floats


def predict_label_discriminability(p: Floats, q: Floats, task: str) -> Floats:
    """Return H for `task`. `p` and `q` hold the two stimuli's label probabilities along the last axis."""
    discriminability: Floats = 1 - (p * q).sum(axis=-1) if task == "ax" else ((p - q) ** 2).sum(axis=-1) / 2
    return discriminability


def predict_discrimination_rate(
    baseline: Floats | float, categoricity: Floats | float, discriminability: Floats
) -> Floats:
    """Return the response rate P = `baseline` + `categoricity` · (1 − `baseline`) · `discriminability`."""
    return baseline + categoricity * (1 - baseline) * discriminability
