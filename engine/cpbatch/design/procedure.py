"""An experiment's trial procedure, and the Praat experiment file and synthesis script that implement it."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from cpbatch.design import paper
from cpbatch.design.options import validate_text_line
from cpbatch.errors import InputError, Option
from cpbatch.numeric.arrays import Integers
from cpbatch.settings import MAX_TRIALS, validate_integer, validate_number
from cpbatch.storage.simulation import create_rng

SOUND_DIRECTORY, SOUND_SUFFIX = "sounds", ".wav"
_MAX_SILENCE_SECONDS = 10.0  # Low enough to reject values given in milliseconds.


@dataclass(frozen=True, kw_only=True)
class Procedure:
    """The trials, buttons and timing of an experiment."""

    block: list[tuple[str, ...]]  # The stimulus names of each trial in one repetition.
    repetitions: int
    buttons: dict[str, str]  # Button text by saved response, from left to right.
    question: str
    initial_silence: float
    medial_silence: float
    break_every: int

    def __post_init__(self) -> None:
        validate_integer("repetitions", self.repetitions, 1, MAX_TRIALS)
        validate_integer("break_every", self.break_every, 0, MAX_TRIALS)
        validate_number("initial_silence", self.initial_silence, 0, _MAX_SILENCE_SECONDS)
        validate_number("medial_silence", self.medial_silence, 0, _MAX_SILENCE_SECONDS)
        validate_text_line("question", self.question)
        if (trial_count := len(self.block) * self.repetitions) > MAX_TRIALS:
            raise InputError(
                t"That makes {trial_count:,} trials, past the limit of {MAX_TRIALS:,}. "
                t"Give fewer {Option('repetitions')}."
            )

    def generate_trial_order(self, seed: int) -> Integers:
        """Return indices into `block`, shuffled per repetition, with no index repeated across a repetition boundary."""
        rng, block_size = create_rng(seed), len(self.block)
        orders = [rng.permutation(block_size)]
        while len(orders) < self.repetitions:
            order = rng.permutation(block_size)
            if order[0] != orders[-1][-1]:
                orders.append(order)
        return np.concatenate(orders)


# In displayed text, Praat parses these as markup: special symbol, italics, bold, superscript and subscript.
_MARKUP_ESCAPES = str.maketrans({"\\": "\\bs", "%": "\\% ", "#": "\\# ", "^": "\\^ ", "_": "\\_ "})

# Praat parses the values by position, and treats the words between them as comments.
_EXPERIMENT_TEMPLATE = """\
"ooTextFile"
"ExperimentMFC 7"
blankWhilePlaying? <no>
stimuliAreSounds? <yes>
stimulusFileNameHead = "{directory}/"
stimulusFileNameTail = "{suffix}"
stimulusCarrierBefore = ""
stimulusCarrierAfter = ""
stimulusInitialSilenceDuration = {initial_silence:g} seconds
stimulusMedialSilenceDuration = {medial_silence:g} seconds
stimulusFinalSilenceDuration = 0 seconds
numberOfDifferentStimuli = {stimulus_count}
{stimuli}
numberOfReplicationsPerStimulus = {repetitions}
breakAfterEvery = {break_every}
randomize = <PermuteBalancedNoDoublets>
startText = "Click to begin."
runText = {question}
pauseText = "Take a break, and click when you are ready."
endText = "That was the last one. Thank you."
maximumNumberOfReplays = 0
replayButton = 0 0 0 0 "" ""
okButton = 0 0 0 0 "" ""
oopsButton = 0 0 0 0 "" ""
responsesAreSounds? <no> "" "" "" "" 0 0 0
numberOfDifferentResponses = {response_count}
{responses}
numberOfGoodnessCategories = 0
"""

_SCRIPT_TEMPLATE = """\
# Open this script in Praat and choose Run. It saves the vowels in the folder "{directory}" beside it.

# These are from Boersma & Chladkova (2010), in Hz.
f2 = {f2}
f3 = {f3}

# The paper does not give these, so they are cpbatch's choices. They are in seconds, Hz and dB.
duration = 0.3
fade = 0.01
first_pitch = 150
last_pitch = 100
bandwidth1 = 60
bandwidth2 = 100
bandwidth3 = 150
f4 = 4300
higher_formant_spacing = 1000
higher_bandwidth_share = 0.1
intensity = 70

createFolder: "{directory}"
existing = Create Strings as file list: "existing", "{directory}/*{suffix}"
count = Get number of strings
removeObject: existing
if count > 0
    exitScript: "The folder ""{directory}"" already holds sounds. Move or remove them, and run this script again."
endif

procedure vowel: .name$, .f1
    .grid = Create KlattGrid from vowel: "vowel", duration, first_pitch, .f1, bandwidth1, f2, bandwidth2,
    ... f3, bandwidth3, f4, higher_bandwidth_share, higher_formant_spacing
    # On a level pitch, vowels whose F1 met a harmonic would stand out from their neighbours.
    Remove pitch points between: 0, duration
    Add pitch point: 0, first_pitch
    Add pitch point: duration, last_pitch
    .sound = To Sound
    Formula: "self * sin (pi / 2 * min (1, x / fade, (duration - x) / fade)) ^ 2"
    Scale intensity: intensity
    Save as WAV file: "{directory}/" + .name$ + "{suffix}"
    removeObject: .grid, .sound
endproc

{vowels}

writeInfoLine: "{count} vowels are in the folder ""{directory}""."
"""


def render_praat_experiment(procedure: Procedure) -> str:
    """Render `procedure` as a Praat ExperimentMFC file, with the buttons in one row."""
    button_width = 0.8 / len(procedure.buttons)
    # Reduce the font size so that the longest text fits its button in a window of about 900 pixels.
    font_size = min(max(round(1000 * button_width / max(map(len, procedure.buttons.values()))), 10), 30)
    response_lines = []
    for button_index, (response, text) in enumerate(procedure.buttons.items()):
        left, right = 0.1 + (button_index + 0.05) * button_width, 0.1 + (button_index + 0.95) * button_width
        response_lines.append(
            f'    {left:.3f} {right:.3f} 0.4 0.6 {_quote_display_text(text)} {font_size} "" '
            f"{_quote_praat_string(response)}"
        )
    return _EXPERIMENT_TEMPLATE.format(
        directory=SOUND_DIRECTORY,
        suffix=SOUND_SUFFIX,
        initial_silence=procedure.initial_silence,
        medial_silence=procedure.medial_silence,
        stimulus_count=len(procedure.block),
        stimuli="\n".join(f'    {_quote_praat_string(",".join(sounds))} ""' for sounds in procedure.block),
        repetitions=procedure.repetitions,
        break_every=procedure.break_every,
        question=_quote_display_text(procedure.question),
        response_count=len(response_lines),
        responses="\n".join(response_lines),
    )


def render_synthesis_script(stimuli: pl.DataFrame) -> str:
    """Render a Praat script that synthesises the paper's vowel with each `value` of `stimuli` as F1."""
    return _SCRIPT_TEMPLATE.format(
        directory=SOUND_DIRECTORY,
        suffix=SOUND_SUFFIX,
        f2=paper.F2,
        f3=paper.F3,
        vowels="\n".join(f"@vowel: {_quote_praat_string(name)}, {f1}" for name, f1 in stimuli.iter_rows()),
        count=stimuli.height,
    )


def _quote_praat_string(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _quote_display_text(text: str) -> str:
    return _quote_praat_string(text.translate(_MARKUP_ESCAPES))
