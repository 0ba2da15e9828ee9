"""Assembly of the HTML report and its notebook excerpt from an experiment's contents."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

lazy import jinja2

from cpbatch.errors import format_cli_flag
from cpbatch.formatting import format_count, is_simulated_cohort
from cpbatch.reporting import colours
from cpbatch.reporting.components import MAX_REPORT_GROUPS, Chart, GroupSection, Summary
from cpbatch.reporting.listener_table import ListenerTable
from cpbatch.reporting.methods import list_references
from cpbatch.storage.tables import ResultTables
lazy from cpbatch.reporting.svg_renderer import render_svg_figure


class ReportContents(NamedTuple):
    """The experiment-specific parts of the HTML report, apart from the summary."""

    lead_charts: Sequence[Chart]  # Directly below the findings: overlaid groups and comparisons.
    sections: Sequence[GroupSection]
    build_listener_table: Callable[[], ListenerTable]
    methods: str  # The reference list is derived from its citations.
    build_extra_charts: Callable[[], Sequence[Chart]] = tuple  # Saved as files only, and omitted from the page.


def render_html(template_name: str, result: ResultTables, summary: Summary, contents: ReportContents) -> str:
    """Render the Jinja template `template_name` with `result`, `summary` and `contents`."""
    metadata, is_simulated = result.record, is_simulated_cohort(result.listeners)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cpbatch.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    render_figure = partial(render_svg_figure, note="Simulated data" if is_simulated else "")
    environment.globals.update(render_svg_figure=render_figure, format_count=format_count, colours=colours)
    options = {format_cli_flag(name): value for name, value in asdict(metadata.reading).items() if value}
    template = environment.get_template(template_name)
    return template.render(
        metadata=metadata,
        inputs=[Path(name).name for name in metadata.inputs],  # Reports are shared, so omit local directories.
        reading_options={
            name: ", ".join(value) if isinstance(value, tuple) else value for name, value in options.items()
        },
        is_simulated=is_simulated,
        summary=summary,
        contents=contents,
        references=list_references(contents.methods),
        sections=contents.sections[:MAX_REPORT_GROUPS],
    )
