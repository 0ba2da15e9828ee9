"""The `design` commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import cpbatch
from cpbatch.design import paper
from cpbatch.design.options import DEFAULT_REPETITIONS, DEFAULT_STEPS, LABEL_QUESTION, PAIR_QUESTION, DesignScale
from cpbatch_cli import options
from cpbatch_cli.console import handle_cli_errors

design_app = typer.Typer(
    no_args_is_help=True, help="Write the files that run an experiment, in Praat or another program."
)

OutputDirectoryOption = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder for the files.")]
EndsOption = Annotated[
    str | None,
    Option(metavar="LOW,HIGH", help="The lowest and the highest sound. Default: a vowel's F1, from 280 to 725 Hz."),
]
ScaleOption = Annotated[
    DesignScale | None,
    Option(help="The scale on which steps are even. All but linear take the ends in Hz. Default for the vowel: erb."),
]
VowelOption = Annotated[bool, Option("--vowel", help="The ends are the vowel's F1, so write the script that makes it.")]
NameOption = Annotated[
    str | None, Option(help="How the sounds' names begin. Default: f1 for the vowel, or else sound.")
]
QuestionOption = Annotated[str, Option(help="The text above the buttons.")]
InitialSilenceOption = Annotated[float, Option(help="Seconds from an answer to the next sound.")]
BreakEveryOption = Annotated[int, Option(help="Praat offers a break after this many trials; 0 is never.")]
SeedOption = Annotated[int, Option(help="The seed of the order in trials.csv.")]


@design_app.command("discrimination")
def design_discrimination(
    output: OutputDirectoryOption,
    ends: EndsOption = None,
    scale: ScaleOption = None,
    pairs: Annotated[int, Option(help="Stimulus pairs along the continuum.")] = paper.PAIR_COUNT,
    distance: Annotated[
        float | None, Option(help="Between a pair's two sounds, on the scale. Default for the vowel: 0.9 erb.")
    ] = None,
    catch_trials: Annotated[int, Option(help="Identical pairs in each repetition.")] = 0,
    repetitions: Annotated[int, Option(help="How often each pair is heard in each order.")] = 1,
    vowel: VowelOption = False,
    name: NameOption = None,
    buttons: Annotated[str, Option(help="The texts on the two buttons, that for same first.")] = "same,different",
    question: QuestionOption = PAIR_QUESTION,
    initial_silence: InitialSilenceOption = paper.INITIAL_SILENCE,
    medial_silence: Annotated[float, Option(help="Seconds between a pair's two sounds.")] = paper.MEDIAL_SILENCE,
    break_every: BreakEveryOption = 0,
    seed: SeedOption = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """A same/different experiment, by default Boersma & Chládková's."""
    with handle_cli_errors():
        design = cpbatch.design_discrimination(
            ends=_parse_ends(ends),
            scale=scale,
            pairs=pairs,
            distance=distance,
            catch_trials=catch_trials,
            repetitions=repetitions,
            vowel=vowel,
            name=name,
            buttons=buttons,
            question=question,
            initial_silence=initial_silence,
            medial_silence=medial_silence,
            break_every=break_every,
            seed=seed,
        )
        _save_design(design, output, overwrite)


@design_app.command("identification")
def design_identification(
    output: OutputDirectoryOption,
    ends: EndsOption = None,
    scale: ScaleOption = None,
    steps: Annotated[int, Option(help="Sounds along the continuum, the ends included.")] = DEFAULT_STEPS,
    labels: Annotated[
        str | None, Option(help="The answers from the low end to the high, as in b,p. Default for the vowel: i,e.")
    ] = None,
    repetitions: Annotated[int, Option(help="How often each sound is heard.")] = DEFAULT_REPETITIONS,
    vowel: VowelOption = False,
    name: NameOption = None,
    question: QuestionOption = LABEL_QUESTION,
    initial_silence: InitialSilenceOption = paper.INITIAL_SILENCE,
    break_every: BreakEveryOption = 0,
    seed: SeedOption = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """A labelling experiment, by default on Boersma & Chládková's vowel continuum."""
    with handle_cli_errors():
        design = cpbatch.design_identification(
            ends=_parse_ends(ends),
            scale=scale,
            steps=steps,
            labels=labels,
            repetitions=repetitions,
            vowel=vowel,
            name=name,
            question=question,
            initial_silence=initial_silence,
            break_every=break_every,
            seed=seed,
        )
        _save_design(design, output, overwrite)


def _parse_ends(ends: str | None) -> tuple[float, ...] | None:
    return None if ends is None else options.parse_number_list("ends", ends, float)


def _save_design(design: cpbatch.Design, directory: Path, overwrite: bool) -> None:
    design.save(directory, overwrite=overwrite)
    typer.echo(design.summary(directory))
