"""The result of a power study: its table, summary, figure and files."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
lazy from matplotlib.figure import Figure

from cpbatch.execution.persistence import Finalizer
from cpbatch.fork_guard import add_fork_guard
from cpbatch.formatting import format_aligned_table, format_count, wrap_paragraph
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.power.table import SIMULATION_COLUMN, TARGET_POWER, PowerTableSpec, build_power_table, get_key_columns
from cpbatch.storage.ownership import open_tracked_output, validate_output_paths
from cpbatch.storage.result_directory import ResultDirectory
from cpbatch.storage.run_metadata import RunMetadata
lazy from cpbatch.power.plot import plot_power

POWER_TABLES = ("power", "simulations")
_OUTPUT_FILES = ("power.csv", "power.png")


@dataclass(frozen=True, eq=False)
class Power:
    """The result of a power study, as returned by the `power_*` functions and `load_power`.

    Attributes
    ----------
    experiment : str
        "discrimination", "identification" or "adaptation".
    assumption : str
        A description of the simulated effect.
    table : polars.DataFrame
        One row per design, group size and compared measure. Each metric NAME has the 95% interval of its sampling
        error in NAME_low and NAME_high. docs/power.md describes the columns.
    simulations : polars.DataFrame
        The outcomes of each simulation.
    table_spec : PowerTableSpec
        The metrics that the summary and the figure show.
    """

    experiment: str
    assumption: str
    table: pl.DataFrame
    simulations: pl.DataFrame
    table_spec: PowerTableSpec

    def summary(self) -> str:
        """Return the text that `cpbatch power` prints.

        Returns
        -------
        str
            The table, and the smallest design that reaches 80% power.
        """
        keys, metrics = get_key_columns(self.table), self.table_spec.figures
        table = self.table
        if "measure" in keys:
            keys = ["measure", *keys[:-1]]
            table = pl.concat(table.partition_by("measure"))
        rows = [[name.replace("_", " ") for name in (*keys, *metrics)]]
        for row in table.iter_rows(named=True):
            key_cells = [row[name] if name == "measure" else f"{row[name]:,}" for name in keys]
            rows.append([*key_cells, *(self._format_cell(row, name) for name in metrics)])
        error_note = (
            "After ± stands the sampling error, as the longer side of a 95% interval; --simulations narrows it."
        )
        return "\n\n".join(
            [
                wrap_paragraph(f"Simulated power for {self.assumption}."),
                format_aligned_table(rows),
                "\n".join(map(wrap_paragraph, self._iter_recommendations())),
                wrap_paragraph(f"{self.table_spec.meaning} {error_note}"),
            ]
        )

    def _format_cell(self, row: Mapping[str, Any], metric: str) -> str:
        value, low, high = (row[metric + suffix] for suffix in ("", "_low", "_high"))
        if value is None:
            return ""
        if low is None:
            return f"{_format_metric(value)} ±?"
        error = max(value - low, high - value)
        if metric in self.table_spec.shares:
            return f"{value:.0%} ±{max(100 * error, 1):.0f}"
        return f"{_format_metric(value)} ±{float(f'{error:.1g}'):g}"

    def _iter_recommendations(self) -> Iterator[str]:
        if "measure" not in self.table.columns:
            yield self._describe_smallest_design(self.table).capitalize()
            return
        for rows in self.table.partition_by("measure"):
            yield f"For {rows['measure'][0]}, {self._describe_smallest_design(rows)}"

    def _describe_smallest_design(self, table: pl.DataFrame) -> str:
        powered_designs = table.filter(pl.col("detected") >= TARGET_POWER)
        if powered_designs.is_empty():
            return f"none of these designs reaches {TARGET_POWER:.0%}."
        row = powered_designs.sort(pl.col("trials") * pl.col("listeners"), maintain_order=True).row(0, named=True)
        text = f"the smallest design here that reaches {TARGET_POWER:.0%} has {row['trials']:,} trials a listener"
        if self.table_spec.by_size:
            text += f", with {format_count(row['listeners'], 'listener')}"
        if row["detected_low"] < TARGET_POWER:
            text += ", though within the sampling error it may fall short"
        return f"{text}."

    def figure(self) -> Figure:
        """Plot the detection rate and precision against trials per listener or group size.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that `save` writes as power.png.
        """
        return plot_power(self.table, self.table_spec)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write power.csv and power.png.

        Parameters
        ----------
        folder : str or os.PathLike
            The output directory, which is created if necessary.
        overwrite : bool, default False
            Replace files that cpbatch wrote earlier.

        Raises
        ------
        InputError
            If a file exists and `overwrite` is false, or if cpbatch did not write it or it was modified.
        """
        table_path, figure_path = _validate_output_paths(Path(folder), overwrite)
        with open_tracked_output(table_path, overwrite) as stream:
            self.table.write_csv(stream)
        with open_tracked_output(figure_path, overwrite) as stream:
            self.figure().savefig(stream, format="png", dpi=200)


def _format_metric(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.5 else f"{value:#.2g}".rstrip(".")


@add_fork_guard
def load_power(folder: str | os.PathLike[str]) -> Power:
    """Load a stored power study.

    Parameters
    ----------
    folder : str or os.PathLike
        The output directory of `cpbatch power` or of a `power_*` function.

    Returns
    -------
    Power
        The study's tables.

    Raises
    ------
    InputError
        If `folder` contains no finished power study.
    """
    return create_power_result(*ResultDirectory(Path(folder)).read_results(expect_power=True))


def create_power_result(metadata: RunMetadata, tables: Mapping[str, pl.DataFrame]) -> Power:
    assert metadata.power
    assumption = metadata.power["assumption"]
    return Power(metadata.experiment, assumption, tables["power"], tables["simulations"], _get_table_spec(metadata))


def _get_table_spec(metadata: RunMetadata) -> PowerTableSpec:
    assert metadata.power
    return PowerTableSpec(**metadata.power["terms"])


def _validate_output_paths(directory: Path, overwrite: bool) -> list[Path]:
    paths = [directory / name for name in _OUTPUT_FILES]
    validate_output_paths(paths, overwrite)
    return paths


def _build_power_tables(
    parts: Mapping[str, pl.LazyFrame], metadata: RunMetadata, thread_pool: ThreadPool
) -> dict[str, pl.LazyFrame]:
    outcomes = parts["simulations"].collect()
    design_columns = [name for name in get_key_columns(outcomes) if name != "measure"]
    outcomes = outcomes.sort(*design_columns, SIMULATION_COLUMN, maintain_order=True)
    return {"power": build_power_table(outcomes, _get_table_spec(metadata)).lazy(), "simulations": outcomes.lazy()}


@contextmanager
def _write_outputs_on_exit(directory: ResultDirectory, metadata: RunMetadata, overwrite: bool) -> Iterator[None]:
    """Validate the output paths on entry, and write power.csv and power.png on exit.

    They are always rewritten, because an interrupted study may have left the previous study's files.
    """
    _validate_output_paths(directory.path, overwrite or directory.is_finished(metadata))
    yield
    load_power(directory.path).save(directory.path, overwrite=True)


POWER_FINALIZER = Finalizer(_build_power_tables, _write_outputs_on_exit)
