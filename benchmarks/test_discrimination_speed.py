"""The discrimination example against SciPy and the stronger reference optimisers."""

from pathlib import Path

PLOT_PATH = Path(__file__).parents[1] / "docs" / "images" / "quality.png"


def test_example_reaches_optimum_at_least_as_often_as_scipy(example_benchmark, record_result):
    record_result("The example", example_benchmark.summary())
    example_benchmark.save_plot(PLOT_PATH, overwrite=True)
    success_rates = example_benchmark.optima.pivot("contender", index="peaks", values="reached")
    assert (success_rates["cpbatch, fits alone"] >= success_rates["SciPy"]).all()
