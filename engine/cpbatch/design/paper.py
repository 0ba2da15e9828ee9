"""Parameters of the default design: the experiment of Boersma & Chládková (2010, section 2)."""

from typing import Final

F1_ENDPOINTS = (280.0, 725.0)  # In Hz, from [i] to [ɛ].
F2, F3 = 2700, 3300
SCALE: Final = "erb"
PAIR_COUNT = 130
DISTANCE = 0.9  # In erb.
INITIAL_SILENCE, MEDIAL_SILENCE = 0.6, 0.5  # In seconds: before a trial, and between its two stimuli.
