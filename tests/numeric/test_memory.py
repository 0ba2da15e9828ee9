"""Tests of kernel cache keys, and of scratch memory at the documented size limits, since pointers are unchecked."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cpbatch
import discrimination_reference
import synthetic_cohorts
from cpbatch import Settings
from cpbatch.experiments.discrimination.fitting import scan
from cpbatch.experiments.discrimination.model import MAX_GAUSSIANS
from cpbatch.numeric import bounds, jit, memory
from cpbatch.settings import MAX_PEAKS, MAX_POSITIONS

PACKAGE_DIRECTORY = Path(cpbatch.__file__).parent
GUARD_VALUE = np.float32(-12345.678)


@pytest.fixture
def has_overrun(monkeypatch):
    """A predicate for whether a kernel wrote to the equal-sized guard region appended to each scratch buffer."""
    guards = []

    def allocate_with_guard(size):
        buffer = np.full(2 * size, GUARD_VALUE)
        guards.append(buffer[size:])
        return buffer[:size]

    def is_guard_modified():
        assert guards
        return any((guard != GUARD_VALUE).any() for guard in guards)

    monkeypatch.setattr(memory, "allocate_buffer", allocate_with_guard)
    return is_guard_modified


def simulate_eight_peaks(position_count, trial_count):
    x = np.linspace(1, 130, position_count)
    return synthetic_cohorts.simulate_homogeneous_cohort(
        discrimination_reference.compute_curve(
            x, 0.1, [(0.9, location, 3) for location in np.linspace(12, 119, MAX_PEAKS)]
        ),
        1,
        trial_count,
    )


@pytest.mark.parametrize(("position_count", "trial_count"), [(4, 9), (40, 100), (300, 10), (MAX_POSITIONS, 1)])
@pytest.mark.parametrize("width_settings", [{}, {"min_width": 1e-9, "max_width": 1e9}])
def test_discrimination_kernels_do_not_overrun_scratch(has_overrun, position_count, trial_count, width_settings):
    max_peaks = MAX_PEAKS if position_count < MAX_POSITIONS else 1
    cpbatch.run(
        simulate_eight_peaks(position_count, trial_count),
        Settings(max_peaks=max_peaks, restarts=1, replicates=19, **width_settings),
        jobs=1,
    )
    assert not has_overrun()


@pytest.mark.parametrize("vot_scale", ["ms", "log"])
def test_adaptation_kernels_do_not_overrun_scratch(has_overrun, vot_scale):
    cohort = cpbatch.simulate_adaptation(2, blocks=30, vot_scale=vot_scale)
    cpbatch.run(cohort.trials, Settings(vot_scale=vot_scale, restarts=9), jobs=1)
    assert not has_overrun()


def test_guard_detects_undersized_scratch(has_overrun, monkeypatch):
    monkeypatch.setattr(scan, "_MAX_VALUES_PER_POSITION", 0)
    cpbatch.run(simulate_eight_peaks(300, 2), Settings(fit_only=True, max_peaks=1), jobs=1)
    assert has_overrun()


def test_largest_model_is_within_max_parameters():
    assert 1 + 3 * MAX_GAUSSIANS <= bounds.MAX_PARAMETERS


def test_cache_key_includes_kernel_sources_and_excludes_reporting():
    modules = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if "\n@jit_kernel\n" in path.read_text("utf-8")]
    sources = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix()
        for module in modules
        for path in jit.collect_module_sources(module)
    }
    assert {"numeric/simd.py", "settings.py", "experiments/discrimination/calibration.py"} <= sources
    assert not [name for name in sources if "reporting/" in name]


def test_search_kernel_cache_keys_exclude_io_modules():
    for experiment in ("adaptation", "discrimination"):
        sources = jit.collect_module_sources(PACKAGE_DIRECTORY / "experiments" / experiment / "fitting" / "search.py")
        assert PACKAGE_DIRECTORY / "numeric" / "newton.py" in sources
        assert not [path for path in sources if PACKAGE_DIRECTORY / "io" in path.parents]


@pytest.mark.parametrize(
    "source",
    [
        "from cpbatch.numeric.arrays import Floats\n",
        "lazy from cpbatch.numeric.arrays import Floats\n\nLIMIT = 1\n",
        "lazy from cpbatch.numeric import arrays as array_types\n",
        "lazy import cpbatch.numeric.arrays\n",
        "from cpbatch.numeric import (\n\n    arrays,\n)\n",
        "def get_limit():\n    return 1\n\n\nfrom cpbatch.numeric.arrays import Floats\n",
        'from cpbatch.numeric import arrays\n\nEXAMPLE = """\nfrom cpbatch.settings import Settings\n\n"""\n',
    ],
)
def test_cache_key_follows_every_import_form(tmp_path, source):
    module = tmp_path / "kernel.py"
    module.write_text(source)
    assert jit.collect_module_sources(module).keys() == {module, PACKAGE_DIRECTORY / "numeric" / "arrays.py"}


def test_only_numba_internals_uses_private_numba_interfaces():
    pattern = re.compile(r"numba\.core|\._cache\b|\b_nrt\b|no_rewrites|no_cfunc_wrapper")
    modules = [path.name for path in PACKAGE_DIRECTORY.rglob("*.py") if pattern.search(path.read_text("utf-8"))]
    assert modules == ["numba_internals.py"]


def test_loading_cached_kernel_initialises_numba_runtime(tmp_path):
    """A Generator argument needs Numba's runtime, which only the kernel loader initialises here."""
    script = tmp_path / "sampling.py"
    script.write_text(
        "import numpy\nfrom cpbatch.numeric.jit import jit_kernel\n"
        "@jit_kernel\ndef draw_uniform(rng):\n    return rng.random()\nprint(draw_uniform(numpy.random.default_rng(0)))"
    )
    environment = os.environ | {"CPBATCH_CACHE": str(tmp_path)}
    for _ in ("compiled", "loaded"):
        stdout = subprocess.check_output([sys.executable, script], env=environment, text=True)
        assert float(stdout) == np.random.default_rng(0).random()
