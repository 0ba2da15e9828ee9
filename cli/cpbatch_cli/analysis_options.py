"""The command-line options for the fields of `Settings` and `Reading`, grouped by help section."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from cpbatch.io.options import DecimalMark, ScaleName
from cpbatch.settings import DEFAULT_RESTARTS, Search, Sigmoid, Task, VotScale

_reading_option = partial(Option, rich_help_panel="Reading the input")
_general_option = partial(Option, rich_help_panel="The analysis")
_discrimination_option = partial(Option, rich_help_panel="Discrimination")
_identification_option = partial(Option, rich_help_panel="Identification")
_adaptation_option = partial(Option, rich_help_panel="Talker adaptation")
_RESTARTS_HELP = "Random starts. Default: {hybrid}, for climb {climb}, for adaptation 0.".format(**DEFAULT_RESTARTS)


def _parse_stops(text: str | None) -> tuple[str, ...] | None:
    return tuple(stop.strip() for stop in re.split("[,<]", text)) if text else None


READING_OPTIONS = {
    "experiment": Annotated[
        str | None,
        _reading_option(
            metavar="NAME", help="discrimination, identification or adaptation. Default: as the input shows."
        ),
    ],
    "column": Annotated[
        list[str] | None,
        _reading_option(metavar="ROLE=NAME", help="Which column is the listener, response, stimulus1, and so on."),
    ],
    "where": Annotated[
        list[str] | None,
        _reading_option(metavar="CONDITION", help="Keep only rows with COLUMN=VALUE; also !=, <, >, ~REGEX."),
    ],
    "different": Annotated[
        list[str] | None,
        _reading_option(metavar="VALUE|COLUMN", help="The answer that means different, or the column that says so."),
    ],
    "answer": Annotated[
        list[str] | None,
        _reading_option(
            metavar="VALUE=MEANING", help="What an answer means: a label, same, different, or the sound it chooses."
        ),
    ],
    "labels": Annotated[
        str | None,
        _reading_option(metavar="b,p", help="The labels, from low positions to high. Default: as the data show."),
    ],
    "pattern": Annotated[
        str | None, _reading_option(metavar="REGEX", help="Finds each stimulus's number in its name.")
    ],
    "name_pattern": Annotated[
        str | None, _reading_option(metavar="REGEX", help="Its named groups in a file's path become columns.")
    ],
    "stimuli": Annotated[
        Path | None, _reading_option(metavar="FILE", help="A table of the stimuli's names and values.")
    ],
    "hz_to": Annotated[ScaleName | None, _reading_option(help="Convert stimuli from Hz.")],
    "decimal": Annotated[
        DecimalMark | None, _reading_option(help="How to read 1,250 and 1.250, where the file does not show it.")
    ],
    "encoding": Annotated[
        str | None, _reading_option(metavar="NAME", help="The code page, if not UTF-8, UTF-16 or Windows-1252.")
    ],
}
ByOption = Annotated[
    list[str] | None,
    _general_option(metavar="COLUMN", help="Analyse each value of this column apart. May be repeated."),
]
SETTINGS_OPTIONS = {
    "by": ByOption,
    "compare": Annotated[
        list[str] | None,
        _general_option(
            metavar="COLUMN", help="Test whether these groups or conditions differ. Twice adds the interaction."
        ),
    ],
    "covariate": Annotated[
        list[str] | None,
        _general_option(metavar="COLUMN", help="Relate each measure to a number, such as age. May be repeated."),
    ],
    "measure": Annotated[
        list[str] | None,
        _general_option(metavar="NAME", help="A primary measure: the finding tests only these. May be repeated."),
    ],
    "exclude": Annotated[
        list[str] | None,
        _general_option(
            metavar="CONDITION",
            help='Leave listeners with "missing_rate>0.2", say, out of all group results. May be repeated.',
        ),
    ],
    "fit_only": Annotated[
        bool, _general_option("--fit-only", help="The maximum-likelihood fits alone: no tests or report.")
    ],
    "seed": Annotated[int, _general_option(help="The seed of all random numbers.")],
    "restarts": Annotated[int | None, _general_option(help=_RESTARTS_HELP)],
    "max_peaks": Annotated[int, _discrimination_option(help="Fit models with 0 to this many peaks.")],
    "search": Annotated[
        Search, _discrimination_option(help="climb is the paper's search; hybrid is surer and faster.")
    ],
    "replicates": Annotated[int, _discrimination_option(help="The most simulations for each p value.")],
    "alpha": Annotated[float, _discrimination_option(help="The level of the tests.")],
    "task": Annotated[
        Task | None,
        _discrimination_option(
            case_sensitive=False, help="It sets the chance rate and d'. Default: what the input shows."
        ),
    ],
    "chance": Annotated[float, _discrimination_option(help="The lowest baseline, if not that of the task.")],
    "boundary": Annotated[
        float | None,
        _discrimination_option(metavar="X", help="Test whether pairs across this known boundary are easier."),
    ],
    "min_width": Annotated[
        float | None,
        _general_option(
            help="The narrowest peak; default: span/50, or a quarter of the spacing if that is more. "
            "The narrowest labelling curve; default: an eighth of a step."
        ),
    ],
    "max_width": Annotated[float | None, _discrimination_option(help="The widest peak. Default: span/2.")],
    "smoothing": Annotated[
        float | None, _discrimination_option(help="The SD of the smoothed curves. Default: 10/129 of the span.")
    ],
    "sigmoid": Annotated[Sigmoid, _identification_option(help="The shape of the labelling curve.")],
    "item": Annotated[
        str | None, _identification_option(metavar="COLUMN", help="Treat these words or talkers as a source of error.")
    ],
    "formula": Annotated[
        str | None,
        _identification_option(metavar="TEXT", help="Also fit this mixed logistic regression, in lme4's syntax."),
    ],
    "vot_scale": Annotated[VotScale, _adaptation_option(help="Model VOT in ms, or its logarithm.")],
    "population": Annotated[
        Path | None,
        _adaptation_option(metavar="FILE", help="Estimate the population from a table of talker, stop and vot."),
    ],
    "order": Annotated[
        str | None,
        _adaptation_option(metavar="p,k", callback=_parse_stops, help="The stops by rising VOT, for the rank order."),
    ],
}
