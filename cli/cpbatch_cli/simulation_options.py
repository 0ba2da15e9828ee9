"""The options for simulated listeners that `simulate` and `power` share. The engine defines their defaults."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from typer import Option

from cpbatch.errors import InputError
from cpbatch.settings import Task, VotScale
from cpbatch_cli.options import parse_number_list

_effect_option = partial(Option, rich_help_panel="The typical listener")
_variability_option = partial(Option, rich_help_panel="How listeners and items differ")
_group_option = partial(Option, rich_help_panel="Two groups or conditions")
_OptionalFloat = float | None

_LAPSE_OPTION = Annotated[
    _OptionalFloat,
    _effect_option(
        help="Identification: the mean lapse rate at each end (default: 0.02). "
        "Adaptation: the share of trials that are guessed (default: 0.5)."
    ),
]
_LISTENER_SD_OPTION = Annotated[
    _OptionalFloat,
    _variability_option(
        help="The SD between listeners of the logits of baseline and height (default: 0.2), or for adaptation of "
        "ln noise and the logits of lapse and bias (default: 0)."
    ),
]
_CURVE_OPTIONS = {
    "location_sd": Annotated[
        _OptionalFloat,
        _variability_option(
            help="Between listeners, in percent of the continuum. Default: 2.3, or for identification 7."
        ),
    ],
    "width_sd": Annotated[
        _OptionalFloat,
        _variability_option(help="The SD between listeners of ln width. Default: 0.1, or for identification 0.3."),
    ],
    "item_sd": Annotated[
        _OptionalFloat, _variability_option(help="The SD of what each position adds for everyone, in logits.")
    ],
}
_GROUP_OPTIONS = {
    "versus": Annotated[
        list[str] | None,
        _group_option(metavar="OPTION=VALUE", help="How a second group differs, as in baseline=0.4. May be repeated."),
    ],
    "within": Annotated[
        _OptionalFloat,
        _group_option(
            metavar="CORRELATION", help="The groups are the same listeners, whose traits correlate this much."
        ),
    ],
}
DISCRIMINATION_OPTIONS = {
    "baseline": Annotated[
        _OptionalFloat, _effect_option(help="Discrimination: the rate of different away from the peaks.")
    ],
    "peak": Annotated[
        list[str] | None,
        _effect_option(
            metavar="LOCATION,WIDTH,HEIGHT",
            help="Discrimination: location and width in percent of the continuum. May be repeated.",
        ),
    ],
    "labeller": Annotated[
        str | None,
        _effect_option(
            metavar="LOCATION,WIDTH,CATEGORICITY",
            help="Discrimination: listeners tell pairs apart by their labels, which follow this curve.",
        ),
    ],
    "distance": Annotated[
        _OptionalFloat, _effect_option(help="For labellers: a pair's distance, in percent. Default: 17.9.")
    ],
    "trend": Annotated[
        _OptionalFloat, _effect_option(help="Discrimination: the rise from the first pair to the last, in logits.")
    ],
    "chance": Annotated[
        _OptionalFloat, _effect_option(help="Discrimination: the lowest rate, for forced-choice tasks.")
    ],
    "listener_sd": _LISTENER_SD_OPTION,
    **_CURVE_OPTIONS,
    **_GROUP_OPTIONS,
}
IDENTIFICATION_OPTIONS = {
    "labels": Annotated[str | None, _effect_option(help="Identification: from low positions to high. Default: b,p.")],
    "location": Annotated[
        _OptionalFloat, _effect_option(help="Identification: of the first boundary, in percent. Default: 50.")
    ],
    "width": Annotated[
        _OptionalFloat,
        _effect_option(help="Identification: in percent of the continuum. Default: 35, or in simulate both 25."),
    ],
    "lapse": _LAPSE_OPTION,
    "overdispersion": Annotated[
        _OptionalFloat, _effect_option(help="Identification: how far single positions stray from the curve.")
    ],
    "guessers": Annotated[
        _OptionalFloat, _variability_option(help="Identification: the share of listeners who only guess.")
    ],
    **_CURVE_OPTIONS,
    **_GROUP_OPTIONS,
}
ADAPTATION_OPTIONS = {
    "model": Annotated[
        str | None,
        _effect_option(
            help="Adaptation: covariance (default), guessing, preference, independent, linear, offset, zscore, rank."
        ),
    ],
    "noise": Annotated[
        _OptionalFloat, _effect_option(help="Adaptation: the SD of a percept. Default: 30 ms, or 0.35 ln ms.")
    ],
    "lapse": _LAPSE_OPTION,
    "bias": Annotated[
        _OptionalFloat, _effect_option(help="Adaptation: the share of guesses that are 1. Default: 0.65.")
    ],
    "preferred_vot": Annotated[
        _OptionalFloat, _effect_option(help="Adaptation: the preference model's target. Default: 100 ms.")
    ],
    "vot_scale": Annotated[
        VotScale | None, _effect_option(help="Adaptation: model VOT in ms (default), or its logarithm.")
    ],
    "listener_sd": _LISTENER_SD_OPTION,
    "word_sd": Annotated[
        _OptionalFloat, _variability_option(help="Adaptation: the SD between words of the logit of answering 1.")
    ],
    **_GROUP_OPTIONS,
}
BOTH_TASKS_OPTIONS = {
    "task": Annotated[Task | None, Option(help="The discrimination task. Default: ax.")],
    "distance": Annotated[int | None, Option(help="Steps between a pair's two sounds. Default: 2.")],
    "labels": IDENTIFICATION_OPTIONS["labels"],
    "width": IDENTIFICATION_OPTIONS["width"],
    "categoricity": Annotated[_OptionalFloat, _effect_option(help="From 0, purely acoustic, to 1. Default: 0.7.")],
    "baseline": Annotated[
        _OptionalFloat, _effect_option(help="How far from chance to 1 they get without labels. Default: 0.2.")
    ],
}
ALL_SIMULATION_OPTIONS = DISCRIMINATION_OPTIONS | IDENTIFICATION_OPTIONS | ADAPTATION_OPTIONS


def parse_listener_options(**arguments: Any) -> dict[str, Any]:
    """Convert the command-line `arguments` into keyword arguments for the API."""
    if "versus" in arguments:
        arguments["versus"] = _parse_curve_options(_parse_versus(arguments["versus"]))
    return _parse_curve_options(arguments)


def _parse_curve_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `arguments` with "peak" and "labeller" parsed into numbers; "peak" becomes "peaks"."""
    options = dict(arguments)
    if "peak" in options:
        options["peaks"] = [parse_number_list("peak", peak, float) for peak in options.pop("peak") if peak != "none"]
    if "labeller" in options:
        options["labeller"] = (
            None if options["labeller"] == "none" else parse_number_list("labeller", options["labeller"], float)
        )
    return options


def _parse_versus(assignments: list[str]) -> dict[str, Any]:
    """Parse the OPTION=VALUE `assignments` of --versus into the second group's option values."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.partition("="))
        name = name.removeprefix("--").replace("-", "_")
        if name == "peak":
            overrides.setdefault(name, []).append(value)
        elif name in ("labeller", "labels", "model", "vot_scale"):
            overrides[name] = value
        else:
            try:
                overrides[name] = float(value)
            except ValueError:
                raise InputError(f"--versus {assignment}: give an option and its value, as in baseline=0.4.") from None
    return overrides
