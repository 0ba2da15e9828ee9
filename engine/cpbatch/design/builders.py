"""Builders of discrimination and identification designs, and the `Design` that they return."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from cpbatch.design import paper
from cpbatch.design.continuum import Continuum, create_continuum
from cpbatch.design.options import (
    DEFAULT_REPETITIONS,
    DEFAULT_STEPS,
    LABEL_QUESTION,
    PAIR_QUESTION,
    SAME_DIFFERENT,
    DesignScale,
    parse_button_texts,
    validate_text_line,
)
from cpbatch.design.procedure import (
    SOUND_DIRECTORY,
    SOUND_SUFFIX,
    Procedure,
    render_praat_experiment,
    render_synthesis_script,
)
from cpbatch.errors import InputError, Option, quote_argument
from cpbatch.fork_guard import add_fork_guard
from cpbatch.formatting import format_count, join_with_and, wrap_paragraph
from cpbatch.io.options import Reading
from cpbatch.settings import MAX_POSITIONS, validate_integer, validate_number
from cpbatch.storage.ownership import open_tracked_output, validate_output_paths

STIMULI_FILE, TRIALS_FILE = "stimuli.csv", "trials.csv"
EXPERIMENT_FILE, SCRIPT_FILE = "experiment.ExperimentMFC", "synthesise.praat"


@dataclass(frozen=True, eq=False)
class Design:
    """The files that run an experiment, as returned by `design_discrimination` and `design_identification`.

    Attributes
    ----------
    description : str
        A description of the stimuli and repetitions.
    stimuli : polars.DataFrame
        The `name` and `value` of each stimulus, sorted by value.
    trials : polars.DataFrame
        The trials in random order, for programs other than Praat.
    praat_experiment : str
        The text of the Praat ExperimentMFC file.
    praat_script : str or None
        The Praat script that synthesises the stimuli. None except for the vowel continuum.
    run_options : tuple of str
        The arguments that `cpbatch run` needs for the responses, in addition to --stimuli.
    """

    description: str
    stimuli: pl.DataFrame
    trials: pl.DataFrame
    praat_experiment: str
    praat_script: str | None
    run_options: tuple[str, ...]

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> list[Path]:
        """Write stimuli.csv, trials.csv, experiment.ExperimentMFC and, for the vowel, synthesise.praat.

        Parameters
        ----------
        folder : str or os.PathLike
            The output directory, which is created if necessary.
        overwrite : bool, default False
            Replace files that cpbatch wrote earlier.

        Returns
        -------
        list of pathlib.Path
            The paths of the files.

        Raises
        ------
        InputError
            If a file exists and `overwrite` is false, or if cpbatch did not write it or it was modified.
        """
        contents = {
            STIMULI_FILE: self.stimuli.write_csv(),
            TRIALS_FILE: self.trials.write_csv(),
            EXPERIMENT_FILE: self.praat_experiment,
        }
        if self.praat_script is not None:
            contents[SCRIPT_FILE] = self.praat_script
        files = {Path(folder, name): text for name, text in contents.items()}
        validate_output_paths(files, overwrite)
        for path, text in files.items():
            with open_tracked_output(path, overwrite) as stream:
                stream.write(text.encode())
        return list(files)

    def summary(self, folder: str | os.PathLike[str] = ".") -> str:
        """Return the text that `cpbatch design` prints.

        Parameters
        ----------
        folder : str or os.PathLike, default "."
            The directory that was passed to `save`.

        Returns
        -------
        str
            A description of the design, and the steps to run and analyse the experiment.
        """
        if self.praat_script is None:
            example_file = self.stimuli["name"][0] + SOUND_SUFFIX
            sound_instruction = (
                f"Put a sound for each row of {STIMULI_FILE} in {Path(folder, SOUND_DIRECTORY)}, "
                f"such as {example_file}."
            )
        else:
            sound_instruction = f"Make the sounds: open {Path(folder, SCRIPT_FILE)} in Praat, and choose Run."
        response_directory = Path(folder, "answers")
        command = [
            "cpbatch run",
            quote_argument(str(response_directory)),
            "--stimuli",
            quote_argument(str(Path(folder, STIMULI_FILE))),
        ]
        steps = [
            f"1. {sound_instruction}",
            f"2. For each listener, read {Path(folder, EXPERIMENT_FILE)} into Praat, and choose Run.",
            f"   Then choose Extract results, and save them as a text file in {response_directory}, "
            "named after the listener.",
            f"   For another program, {TRIALS_FILE} has the trials in a random order.",
            f"3. {' '.join([*command, *self.run_options])}",
        ]
        size_text = (
            f"There are {format_count(self.stimuli.height, 'sound')} and {format_count(self.trials.height, 'trial')}."
        )
        return "\n".join([wrap_paragraph(f"{self.description} {size_text}"), "", *steps])


def _build_design(
    description: str,
    continuum: Continuum,
    sounds: pl.DataFrame,
    procedure: Procedure,
    seed: int,
    run_options: tuple[str, ...] = (),
) -> Design:
    stimuli = sounds.unique().sort("value")
    if continuum.scale != "linear":
        run_options = ("--hz-to", continuum.scale, *run_options)
    script = render_synthesis_script(stimuli) if continuum.is_vowel else None
    return Design(
        description,
        stimuli,
        _build_trial_table(procedure, seed),
        render_praat_experiment(procedure),
        script,
        run_options,
    )


def _build_trial_table(procedure: Procedure, seed: int) -> pl.DataFrame:
    """Return the randomised trial table.

    Its stimulus columns have the names that `run` reads, because experiment programs copy them to their output.
    """
    is_pair = len(procedure.block[0]) == 2
    columns = ["stimulus1", "stimulus2"] if is_pair else ["stimulus"]
    ordered_trials = pl.DataFrame(procedure.block, columns, orient="row")[procedure.generate_trial_order(seed)]
    silences = {"initial_silence": float(procedure.initial_silence)}
    if is_pair:
        silences["medial_silence"] = float(procedure.medial_silence)
    path_columns = (pl.format(f"{SOUND_DIRECTORY}/{{}}{SOUND_SUFFIX}", column).alias(column) for column in columns)
    return ordered_trials.select(pl.int_range(1, pl.len() + 1).alias("trial"), *path_columns, **silences)


_MIN_POSITIONS = 4  # The parameter count of a one-peak curve or a one-boundary labelling curve.
_VOWEL_LABELS = ("i", "e")


@add_fork_guard
def design_discrimination(
    *,
    ends: Iterable[float] | None = None,
    scale: DesignScale | None = None,
    pairs: int = paper.PAIR_COUNT,
    distance: float | None = None,
    catch_trials: int = 0,
    repetitions: int = 1,
    vowel: bool = False,
    name: str | None = None,
    buttons: str | Iterable[str] = SAME_DIFFERENT,
    question: str = PAIR_QUESTION,
    initial_silence: float = paper.INITIAL_SILENCE,
    medial_silence: float = paper.MEDIAL_SILENCE,
    break_every: int = 0,
    seed: int = 0,
) -> Design:
    """Design a same/different experiment with every pair in both orders, by default Boersma & Chládková's.

    Parameters
    ----------
    ends : iterable of float, optional
        The lowest and the highest stimulus value. The default is the vowel's F1, from 280 to 725 Hz.
    scale : {"erb", "bark", "mel", "semitone", "linear"}, optional
        The scale on which steps are equal. All but "linear" take `ends` in Hz. Required except for the vowel, whose
        default is "erb".
    pairs : int, default 130
        The number of stimulus pairs along the continuum.
    distance : float, optional
        The distance within a pair, on `scale`. Required except for the vowel in erb, whose default is 0.9.
    catch_trials : int, default 0
        The number of identical pairs per repetition.
    repetitions : int, default 1
        The number of presentations of each pair in each order.
    vowel : bool, default False
        Treat `ends` as the vowel's F1, and include the Praat script that synthesises it.
    name : str, optional
        The prefix of the stimulus names; by default "f1" for the vowel, and otherwise "sound".
    buttons : str or iterable of str, default ("same", "different")
        The two button texts, that for "same" first. A string is split at commas.
    question : str, optional
        The text above the buttons.
    initial_silence : float, default 0.6
        The time from a response to the next stimulus, in seconds.
    medial_silence : float, default 0.5
        The time between the two stimuli of a pair, in seconds.
    break_every : int, default 0
        The number of trials after which Praat offers a break; 0 disables breaks.
    seed : int, default 0
        The seed of the order in `Design.trials`.

    Returns
    -------
    Design
        The stimuli, the trials and the Praat files.

    Raises
    ------
    InputError
        If an option is invalid, or a required one is missing.

    Examples
    --------
    >>> design = cpbatch.design_discrimination(ends=(300, 600), vowel=True, pairs=40, distance=0.8)
    >>> design.trials.height
    80
    >>> [path.name for path in design.save("narrow")]
    ['stimuli.csv', 'trials.csv', 'experiment.ExperimentMFC', 'synthesise.praat']
    """
    continuum = create_continuum(ends, scale, name, vowel)
    low, high = continuum.endpoint_positions
    pairs = validate_integer("pairs", pairs, _MIN_POSITIONS, MAX_POSITIONS)
    catch_trials = validate_integer("catch_trials", catch_trials, 0, MAX_POSITIONS)
    if distance is None and not (continuum.is_vowel and continuum.scale == paper.SCALE):
        raise InputError(
            t"Say with {Option('distance')} how far apart a pair's two sounds are. "
            t"The whole continuum spans {continuum.format_distance(high - low)}."
        )
    distance = validate_number("distance", paper.DISTANCE if distance is None else distance, 0, np.inf)
    if not 0 < distance < high - low:
        raise InputError(
            t"{Option('distance')} is {distance:g}; give more than 0, and less than the "
            t"{continuum.format_distance(high - low)} that the whole continuum spans."
        )
    lower_positions, step = np.linspace(low, high - distance, pairs, retstep=True)
    sounds = continuum.build_stimulus_table(
        np.concatenate([lower_positions, lower_positions + distance]), min(float(step), distance)
    )
    ascending_pairs = list(zip(sounds["name"][:pairs], sounds["name"][pairs:], strict=True))
    descending_pairs = [(upper_name, lower_name) for lower_name, upper_name in ascending_pairs]
    # Divide the stimuli into `catch_trials` equal ranges, and use the middle of each for an identical pair.
    names = sounds.unique().sort("value")["name"]
    identical_pairs = [(names[int((n + 0.5) * len(names) / catch_trials)],) * 2 for n in range(catch_trials)]
    procedure = Procedure(
        block=[*ascending_pairs, *descending_pairs, *identical_pairs],
        repetitions=repetitions,
        buttons=dict(zip(SAME_DIFFERENT, parse_button_texts(buttons), strict=True)),
        question=question,
        initial_silence=initial_silence,
        medial_silence=medial_silence,
        break_every=break_every,
    )
    description = (
        f"{format_count(pairs, 'pair')} {continuum.format_range()}, with {continuum.format_distance(distance)} within "
        f"a pair and {continuum.format_distance(float(step))} between pairs, each {_format_repetitions(repetitions)} "
        "in either order."
    )
    if catch_trials:
        description += f" Each repetition also has {format_count(catch_trials, 'identical pair')}."
    return _build_design(description, continuum, sounds, procedure, seed)


@add_fork_guard
def design_identification(
    *,
    ends: Iterable[float] | None = None,
    scale: DesignScale | None = None,
    steps: int = DEFAULT_STEPS,
    labels: str | Iterable[str] | None = None,
    repetitions: int = DEFAULT_REPETITIONS,
    vowel: bool = False,
    name: str | None = None,
    question: str = LABEL_QUESTION,
    initial_silence: float = paper.INITIAL_SILENCE,
    break_every: int = 0,
    seed: int = 0,
) -> Design:
    """Design an identification experiment, by default on Boersma & Chládková's vowel continuum.

    Parameters
    ----------
    ends : iterable of float, optional
        The lowest and the highest stimulus value. The default is the vowel's F1, from 280 to 725 Hz.
    scale : {"erb", "bark", "mel", "semitone", "linear"}, optional
        The scale on which steps are equal. All but "linear" take `ends` in Hz. Required except for the vowel, whose
        default is "erb".
    steps : int, default 13
        The number of stimuli, including both `ends`.
    labels : str or iterable of str, optional
        The labels, from the low end to the high end. A string is split at commas. Required except for the vowel, whose
        default is ("i", "e").
    repetitions : int, default 10
        The number of presentations of each stimulus.
    vowel : bool, default False
        Treat `ends` as the vowel's F1, and include the Praat script that synthesises it.
    name : str, optional
        The prefix of the stimulus names; by default "f1" for the vowel, and otherwise "sound".
    question : str, optional
        The text above the buttons.
    initial_silence : float, default 0.6
        The time from a response to the next stimulus, in seconds.
    break_every : int, default 0
        The number of trials after which Praat offers a break; 0 disables breaks.
    seed : int, default 0
        The seed of the order in `Design.trials`.

    Returns
    -------
    Design
        The stimuli, the trials and the Praat files.

    Raises
    ------
    InputError
        If an option is invalid, or a required one is missing.

    Examples
    --------
    >>> design = cpbatch.design_identification(ends=(0, 60), scale="linear", steps=4, labels="b,p", name="vot")
    >>> design.stimuli["name"].to_list()
    ['vot_0', 'vot_20', 'vot_40', 'vot_60']
    """
    continuum = create_continuum(ends, scale, name, vowel)
    steps = validate_integer("steps", steps, _MIN_POSITIONS, MAX_POSITIONS)
    if not labels and not continuum.is_vowel:
        raise InputError(t"Name the answers from the low end to the high, as in {Option('labels', ('b', 'p'), 'b,p')}.")
    labels = [validate_text_line("labels", label) for label in Reading(labels=labels or _VOWEL_LABELS).labels]
    if any("," in label for label in labels):
        raise InputError(t"{Option('labels')} has a label with a comma, which `cpbatch run` would read as a separator.")
    low, high = continuum.endpoint_positions
    positions, step = np.linspace(low, high, steps, retstep=True)
    sounds = continuum.build_stimulus_table(positions, float(step))
    procedure = Procedure(
        block=[(sound,) for sound in sounds["name"]],
        repetitions=repetitions,
        buttons={label: label for label in labels},
        question=question,
        initial_silence=initial_silence,
        medial_silence=0.0,
        break_every=break_every,
    )
    description = (
        f"{format_count(steps, 'step')} {continuum.format_range()}, {continuum.format_distance(float(step))} apart, "
        f"each {_format_repetitions(repetitions)}, with the labels {join_with_and(labels)}."
    )
    return _build_design(
        description, continuum, sounds, procedure, seed, ("--labels", quote_argument(",".join(labels)))
    )


def _format_repetitions(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
