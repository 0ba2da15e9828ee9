"""The `Experiment` for discrimination."""

from cpbatch.experiments.base import Experiment
from cpbatch.experiments.discrimination.analysis import analyse_chunk, estimate_chunk_size, finish_cohort
from cpbatch.experiments.discrimination.cohort.measures import list_measures
from cpbatch.experiments.discrimination.input.clean_table import count_responses, describe_input
from cpbatch.experiments.discrimination.input.column_mapping import map_columns
from cpbatch.experiments.discrimination.input.detection import detect_discrimination, resolve_task
from cpbatch.experiments.discrimination.result import DiscriminationResult
from cpbatch.experiments.discrimination.tables import COLUMNS
lazy from cpbatch.experiments.discrimination.benchmark.runner import DiscriminationBenchmarkCase
lazy from cpbatch.experiments.discrimination.power import PLANNER
lazy from cpbatch.experiments.discrimination.simulation import simulate_discrimination

EXPERIMENT = Experiment(
    name="discrimination",
    options=(
        "compare", "covariate", "max_peaks", "search", "restarts", "replicates", "alpha", "task", "chance", "boundary",
        "min_width", "max_width", "smoothing", "measure", "exclude",
    ),
    columns=COLUMNS,
    optional_columns=("distance",),
    match_table=detect_discrimination,
    map_columns=map_columns,
    clean_trials=count_responses,
    describe_input=describe_input,
    get_chunk_size=estimate_chunk_size,
    analyse_chunk=analyse_chunk,
    finish_cohort=finish_cohort,
    list_measures=list_measures,
    result_class=DiscriminationResult,
    simulate_cohort=lambda listener_count, seed: simulate_discrimination(listener_count, seed=seed),
    get_power_planner=lambda: PLANNER,
    run_benchmark=lambda context: DiscriminationBenchmarkCase(context).run(),
    resolve_run_settings=resolve_task,
)  # fmt: skip
