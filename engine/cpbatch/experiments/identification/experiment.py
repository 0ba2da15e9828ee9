"""The `Experiment` for identification."""

from cpbatch.experiments.base import Experiment
from cpbatch.experiments.identification.analysis import analyse_chunk, finish_cohort, get_chunk_size
from cpbatch.experiments.identification.cohort.formula import find_formula_columns, validate_formula
from cpbatch.experiments.identification.input.clean_table import build_clean_table, describe_clean_table
from cpbatch.experiments.identification.input.column_mapping import map_columns
from cpbatch.experiments.identification.input.detection import detect_identification
from cpbatch.experiments.identification.input.formula_columns import rename_formula_columns
from cpbatch.experiments.identification.input.item_detection import detect_item_column
from cpbatch.experiments.identification.input.label_order import resolve_label_orders
from cpbatch.experiments.identification.result import IdentificationResult
from cpbatch.experiments.identification.tables import COLUMNS
lazy from cpbatch.experiments.identification.benchmark import IdentificationBenchmarkCase
lazy from cpbatch.experiments.identification.power import PLANNER
lazy from cpbatch.experiments.identification.simulation import simulate_identification

EXPERIMENT = Experiment(
    name="identification",
    options=(
        "compare",
        "covariate",
        "replicates",
        "min_width",
        "sigmoid",
        "label_orders",
        "measure",
        "exclude",
        "item",
        "formula",
        "trial_columns",
    ),
    columns=COLUMNS,
    optional_columns=(),
    match_table=detect_identification,
    map_columns=map_columns,
    clean_trials=build_clean_table,
    describe_input=describe_clean_table,
    get_chunk_size=get_chunk_size,
    analyse_chunk=analyse_chunk,
    finish_cohort=finish_cohort,
    result_class=IdentificationResult,
    simulate_cohort=lambda listener_count, seed: simulate_identification(listener_count, seed=seed),
    get_power_planner=lambda: PLANNER,
    run_benchmark=lambda context: IdentificationBenchmarkCase(context).run(),
    list_measures=lambda settings: ("location", "consistency", "width", "lapse", "proportion"),
    prepare_settings=validate_formula,
    resolve_settings=resolve_label_orders,
    find_formula_columns=find_formula_columns,
    rename_formula_columns=rename_formula_columns,
    detect_item_column=detect_item_column,
)
