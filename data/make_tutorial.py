"""Generator of data/tutorial and data/tutorial-labels: simulated discrimination and identification of VOT.

The files are in Praat's ResultsMFC short text format.
"""

import math
import random
import sys
from pathlib import Path

VOTS, PAIR_DISTANCE = range(0, 61, 5), 10  # In ms.
REPETITIONS = 5  # Per pair and order.
LISTENERS_PER_GROUP = 10
BOUNDARIES, BOUNDARY_SD = {"learner": 22, "native": 32}, 3
BASELINE, HEIGHT, WIDTH = 0.15, 0.85, 6
LISTENERS_WITHOUT_PEAK = {"sim03", "sim08"}  # Normal identification, but flat discrimination.
LABEL_REPETITIONS, LABEL_WIDTH, LAPSE = 10, 16, 0.01


def simulate_discrimination_trials(boundary: float, height: float, rng: random.Random) -> list[tuple[str, str]]:
    pairs = [(vot, vot + PAIR_DISTANCE) for vot in VOTS if vot + PAIR_DISTANCE in VOTS]
    trials = [*pairs, *(pair[::-1] for pair in pairs)] * REPETITIONS + [(vot, vot) for vot in VOTS]
    rng.shuffle(trials)

    def compute_probability(first_vot: int, second_vot: int) -> float:
        if first_vot == second_vot:
            return BASELINE / 3
        z = ((first_vot + second_vot) / 2 - boundary) / WIDTH
        return BASELINE + (height - BASELINE) * math.exp(-0.5 * z**2)

    return [(f"vot{a},vot{b}", "d" if rng.random() < compute_probability(a, b) else "s") for a, b in trials]


def simulate_identification_trials(boundary: float, rng: random.Random) -> list[tuple[str, str]]:
    trials = list(VOTS) * LABEL_REPETITIONS
    rng.shuffle(trials)

    def compute_probability(vot: int) -> float:
        return LAPSE + (1 - 2 * LAPSE) / (1 + 19 ** (2 * (boundary - vot) / LABEL_WIDTH))

    return [(f"vot{vot}", "p" if rng.random() < compute_probability(vot) else "b") for vot in trials]


def format_results_mfc(trials: list[tuple[str, str]]) -> str:
    """Return `trials` as a ResultsMFC short text file. Goodness and reaction time are not simulated, and are 0."""
    rows = "".join(f'"{stimuli}"\n"{response}"\n0\n0\n' for stimuli, response in trials)
    return f'File type = "ooTextFile"\nObject class = "ResultsMFC 2"\n\n{len(trials)}\n{rows}'


def main(output_directory: Path) -> None:
    label_directory = output_directory.with_name(f"{output_directory.name}-labels")
    rng, label_rng = random.Random(0), random.Random(1)
    for listener_number, group in enumerate((group for group in BOUNDARIES for _ in range(LISTENERS_PER_GROUP)), 1):
        listener_id = f"sim{listener_number:02}"
        height = BASELINE if listener_id in LISTENERS_WITHOUT_PEAK else HEIGHT
        boundary = rng.normalvariate(BOUNDARIES[group], BOUNDARY_SD)
        trials_by_directory = {
            output_directory: simulate_discrimination_trials(boundary, height, rng),
            label_directory: simulate_identification_trials(boundary, label_rng),
        }
        for directory, trials in trials_by_directory.items():
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{group}_{listener_id}.ResultsMFC").write_bytes(format_results_mfc(trials).encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
