"""The `Experiment` for talker adaptation."""

from cpbatch.experiments.adaptation.analysis import analyse_chunk, compute_chunk_size, finish_cohort, prepare_settings
from cpbatch.experiments.adaptation.inference.contrasts import COMPARISON_MEASURES
from cpbatch.experiments.adaptation.input.columns import (
    build_clean_table,
    map_columns,
    match_table,
    select_exempt_exposure,
)
from cpbatch.experiments.adaptation.input.trials import describe_input
from cpbatch.experiments.adaptation.result import AdaptationResult
from cpbatch.experiments.adaptation.tables import TABLE_COLUMNS
from cpbatch.experiments.base import Experiment
lazy from cpbatch.experiments.adaptation.benchmark.runner import AdaptationBenchmarkCase
lazy from cpbatch.experiments.adaptation.power import PLANNER
lazy from cpbatch.experiments.adaptation.simulation import simulate_adaptation

EXPERIMENT = Experiment(
    name="adaptation",
    options=("compare", "covariate", "measure", "exclude", "restarts", "vot_scale", "population", "order"),
    columns=TABLE_COLUMNS,
    optional_columns=("condition", "word"),
    match_table=match_table,
    map_columns=map_columns,
    clean_trials=build_clean_table,
    describe_input=describe_input,
    get_chunk_size=compute_chunk_size,
    analyse_chunk=analyse_chunk,
    finish_cohort=finish_cohort,
    list_measures=lambda settings: [measure.name for measure in COMPARISON_MEASURES],
    result_class=AdaptationResult,
    simulate_cohort=lambda listener_count, seed: simulate_adaptation(listener_count, seed=seed),
    get_power_planner=lambda: PLANNER,
    run_benchmark=lambda context: AdaptationBenchmarkCase(context).run(),
    comparable_columns=("condition",),
    prepare_settings=prepare_settings,
    select_exempt_rows=select_exempt_exposure,
)
