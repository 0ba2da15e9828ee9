"""Tests of design values and files, and of their round trip through `run`."""

import re
import shlex
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import cpbatch
from cpbatch_cli.main import app

SPECIAL_LABELS = ('=ɪ "a" !', r"5%_x#^\FI")


def convert_hz_to_erb(frequency):
    return 11.17 * np.log((frequency + 312) / (frequency + 14680)) + 43


def invoke_cli(*arguments, expected_exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == expected_exit_code, result.output
    return result.output


def get_trial_values(design, column):
    values_by_path = {f"sounds/{name}.wav": value for name, value in design.stimuli.iter_rows()}
    return design.trials[column].replace_strict(values_by_path).to_numpy()


def parse_experiment_stimuli(experiment):
    return re.findall(r'^ +"([^"]+)" ""$', experiment, re.MULTILINE)


def write_praat_results(path, stimuli, responses):
    """Write a ResultsMFC file to `path` in Praat's short text format."""
    rows = [
        f'"{stimulus}" "{response.replace(chr(34), chr(34) * 2)}" 0 1.5'
        for stimulus, response in zip(stimuli, responses, strict=True)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(['"ooTextFile"', '"ResultsMFC 2"', str(len(rows)), *rows, ""]), "utf-8")


def simulate_pair_responses(directory, stimuli, boundary, listener_count):
    """Write results for `listener_count` simulated listeners with one discrimination peak at `boundary` Hz."""
    frequencies, rng = dict(pl.read_csv(directory / "stimuli.csv").iter_rows()), np.random.default_rng(1)
    for listener in range(listener_count):
        trial_stimuli = rng.permutation(stimuli).tolist()
        midpoints = np.array(
            [np.mean([convert_hz_to_erb(frequencies[name]) for name in pair.split(",")]) for pair in trial_stimuli]
        )
        rate = 0.15 + 0.75 * np.exp(-0.5 * ((midpoints - convert_hz_to_erb(boundary)) / 0.45) ** 2)
        responses = np.where(rng.random(len(rate)) < rate, "different", "same")
        write_praat_results(directory / "answers" / f"p{listener}.ResultsMFC", trial_stimuli, responses)


def run_suggested_command(stdout, output):
    _, *arguments = shlex.split(stdout.partition("\n3. ")[2])
    invoke_cli(*arguments, "-o", output, "--no-report", "--jobs", 1)
    return cpbatch.load(output)


def test_default_design_matches_paper():
    design = cpbatch.design_discrimination()
    assert design.stimuli.height == design.trials.height == 260
    assert design.stimuli["value"][[0, -1]].to_list() == [280, 725]
    first_positions, second_positions = (
        convert_hz_to_erb(get_trial_values(design, column)) for column in ("stimulus1", "stimulus2")
    )
    assert np.abs(first_positions - second_positions) == pytest.approx(0.9, abs=1e-8)
    ascending_starts = np.sort(first_positions[first_positions < second_positions])
    descending_ends = np.sort(second_positions[first_positions > second_positions])
    assert len(ascending_starts) == 130
    assert ascending_starts.tolist() == descending_ends.tolist()
    assert np.diff(ascending_starts) == pytest.approx(0.039, abs=5e-5)
    assert design.trials.select("initial_silence", "medial_silence").unique().rows() == [(0.6, 0.5)]


def test_trial_order_is_balanced_and_reproducible():
    design, same_seed_design, other_seed_design = (
        cpbatch.design_identification(steps=4, repetitions=50, seed=seed) for seed in (1, 1, 2)
    )
    assert design.trials.equals(same_seed_design.trials)
    assert not design.trials.equals(other_seed_design.trials)
    trial_stimuli = get_trial_values(design, "stimulus")
    assert (np.sort(trial_stimuli.reshape(50, 4)) == design.stimuli["value"].to_numpy()).all()
    assert np.diff(trial_stimuli).all()


def test_coinciding_stimuli_are_deduplicated():
    design = cpbatch.design_discrimination(ends=(-20, 50), scale="linear", pairs=6, distance=20.000001, name="vot")
    assert design.stimuli["name"].to_list() == [f"vot_{vot}" for vot in range(-20, 51, 10)]
    assert design.praat_script is None


@pytest.mark.parametrize(
    "options",
    [
        {"ends": (-20, 50), "scale": "linear", "pairs": 9, "distance": 17},
        {"ends": (0, 0.06), "scale": "linear", "pairs": 130, "distance": 0.01},
        {"ends": (100, 200), "scale": "semitone", "pairs": 11, "distance": 2},
        {"ends": (900, 2300), "scale": "mel", "pairs": 4, "distance": 30},
        {"ends": (300, 800), "scale": "bark", "pairs": 25, "distance": 0.5, "vowel": True},
    ],
)
def test_trial_table_round_trips_through_check(options, tmp_path):
    design = cpbatch.design_discrimination(**options, catch_trials=3, repetitions=2)
    design.save(tmp_path)
    responses = np.random.default_rng(0).choice(["same", "different"], design.trials.height)
    trials = pl.read_csv(tmp_path / "trials.csv").with_columns(listener=pl.lit("a"), response=pl.Series(responses))
    scale = None if options["scale"] == "linear" else options["scale"]
    clean_table = cpbatch.check(trials, cpbatch.Reading(stimuli=tmp_path / "stimuli.csv", hz_to=scale)).table
    counts = (
        clean_table.group_by("distance").agg(pl.len(), (pl.col("same") + pl.col("different")).sum()).sort("distance")
    )
    assert counts.rows() == [(0, 3, 6), (options["distance"], options["pairs"], 4 * options["pairs"])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("discrimination --ends 0,60", "Say with --scale"),
        ("discrimination --ends 0,60 --scale linear", "Say with --distance"),
        ("discrimination --scale mel", "Say with --distance"),
        ("discrimination --ends 0,60 --scale erb", "--ends is 0.0"),
        ("discrimination --ends 725,280 --scale erb", "the lower first"),
        ("discrimination --ends 1,nan --scale linear", "--ends is nan"),
        ("discrimination --ends 280,3000 --vowel", "from 200 to 1,200"),
        ("discrimination --distance 50", "less than the 5.93 erb"),
        ("discrimination --distance 0", "more than 0"),
        ("discrimination --distance 1e-9", "under the limit"),
        ("discrimination --pairs 3", "--pairs is 3"),
        ("discrimination --repetitions 5000", "1,300,000 trials"),
        ("discrimination --medial-silence 500", "from 0 to 10"),
        ("discrimination --name =1+1", "a letter first"),
        ("discrimination --buttons yes", "two different texts"),
        ("identification --ends 0,60 --scale linear", "--labels b,p"),
        ("identification --labels b,b", "different labels"),
        ("identification --labels b,", "different labels"),
        ("identification --question \x07", "give one line"),
    ],
)
def test_invalid_design_options_exit_without_writing_files(arguments, message, tmp_path):
    assert message in " ".join(invoke_cli("design", *arguments.split(), "-o", tmp_path, expected_exit_code=2).split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("experiment", "options", "message"),
    [
        ("discrimination", {"ends": (0, 60)}, "Say with `scale`"),
        ("discrimination", {"ends": (725, 280), "scale": "erb"}, "as in `ends=(280, 725)`"),
        ("discrimination", {"distance": 50}, "`distance` is 50"),
        ("discrimination", {"name": "=1"}, "`name='=1'` would begin"),
        ("identification", {"ends": (0, 60), "scale": "linear"}, "as in `labels=('b', 'p')`"),
        ("identification", {"labels": ["a,b", "c"]}, "`labels` has a label with a comma"),
    ],
)
def test_design_errors_name_python_parameters(experiment, options, message):
    with pytest.raises(cpbatch.InputError, match=re.escape(message)):
        getattr(cpbatch, f"design_{experiment}")(**options)


@pytest.mark.parametrize(
    "labels", [("i", "e"), SPECIAL_LABELS, ("i", "I"), ("ma", "na"), ("2", "1"), ("-x", "?"), ("same", "miss")]
)
def test_identification_design_recovers_simulated_boundary(labels, tmp_path):
    stdout = invoke_cli("design", "identification", "-o", tmp_path, f"--labels={','.join(labels)}")
    frequencies, rng = dict(pl.read_csv(tmp_path / "stimuli.csv").iter_rows()), np.random.default_rng(1)
    stimuli = parse_experiment_stimuli((tmp_path / "experiment.ExperimentMFC").read_text("utf-8"))
    for listener in range(3):
        trial_stimuli = rng.permutation(stimuli * 10).tolist()
        positions = convert_hz_to_erb(np.array([frequencies[name] for name in trial_stimuli]))
        is_upper = positions + rng.logistic(0, 0.25, len(positions)) > convert_hz_to_erb(450)
        write_praat_results(
            tmp_path / "answers" / f"p{listener}.ResultsMFC", trial_stimuli, [labels[int(n)] for n in is_upper]
        )
    result = run_suggested_command(stdout, tmp_path / "results")
    assert result.record.rows == {"used": 390}
    assert result.record.settings.label_orders == (("", labels),)
    assert result.fits["location_hz"].to_numpy() == pytest.approx([450] * 3, abs=20)


def test_overwrite_rejects_user_modified_files(tmp_path):
    invoke_cli("design", "discrimination", "-o", tmp_path)
    assert "--overwrite" in invoke_cli("design", "identification", "-o", tmp_path, expected_exit_code=2)
    invoke_cli("design", "identification", "-o", tmp_path, "--overwrite")
    with (tmp_path / "synthesise.praat").open("a") as script:
        script.write("# Mine.\n")
    assert "has been changed" in invoke_cli(
        "design", "discrimination", "-o", tmp_path, "--overwrite", expected_exit_code=2
    )
    assert pl.read_csv(tmp_path / "stimuli.csv").height == 13


@pytest.fixture
def praat_runner(tmp_path):
    """A function that runs a script in the installed Praat and returns its output lines."""
    if shutil.which("praat") is None:
        pytest.skip("Install praat to run the tests in Praat.")

    def run_script(script):
        (tmp_path / "test.praat").write_text(script, "utf-8")
        command = ["praat", "--run", "--no-pref-files", "--utf8", tmp_path / "test.praat"]
        process = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
        if process.returncode:
            raise RuntimeError(process.stderr)
        return process.stdout.splitlines()

    return run_script


def parse_experiment_with_praat(run_praat, directory):
    """Re-save the experiment file with Praat, which names every field, and return the values by field name."""
    run_praat(
        'Text writing preferences: "UTF-8"\nRead from file: "experiment.ExperimentMFC"\nSave as text file: "read.txt"'
    )
    fields = {}
    for name, value in re.findall(r"^ *(\w+) = (.*?) *$", (directory / "read.txt").read_text("utf-8"), re.MULTILINE):
        fields.setdefault(name, []).append(value[1:-1].replace('""', '"') if value[0] == '"' else value)
    return fields


MEASUREMENT_SCRIPT = """
table = Read Table from comma-separated file: "stimuli.csv"
for row to object [table].nrow
    sound = Read from file: "sounds/" + object$ [table, row, "name"] + ".wav"
    peak = Get absolute extremum: 0, 0, "none"
    intensity = Get intensity (dB)
    formant = To Formant (burg): 0.01, 5, 5800, 0.025, 50
    for number to 3
        f [number] = Get mean: number, 0.04, 0.26, "hertz"
    endfor
    appendInfoLine: f [1], " ", f [2], " ", f [3], " ", intensity, " ", peak
    removeObject: sound, formant
endfor
"""


def test_praat_script_synthesises_specified_formants(praat_runner, tmp_path):
    design = cpbatch.design_discrimination()
    design.save(tmp_path)
    praat_runner('runScript: "synthesise.praat"')
    f1, f2, f3, intensity, peak = np.loadtxt(praat_runner(MEASUREMENT_SCRIPT)).T
    assert f1 == pytest.approx(design.stimuli["value"].to_numpy(), abs=10)
    assert f2 == pytest.approx(2700, rel=0.01)
    assert f3 == pytest.approx(3300, rel=0.01)
    assert intensity == pytest.approx(70, abs=0.01)
    assert peak.max() < 0.9
    with pytest.raises(RuntimeError, match="already holds sounds"):
        praat_runner('runScript: "synthesise.praat"')


def test_praat_results_recover_simulated_boundary(praat_runner, tmp_path):
    stdout = invoke_cli("design", "discrimination", "-o", tmp_path)
    fields = parse_experiment_with_praat(praat_runner, tmp_path)
    assert (fields["stimulusInitialSilenceDuration"], fields["stimulusMedialSilenceDuration"]) == (["0.6"], ["0.5"])
    assert fields["numberOfReplicationsPerStimulus"] == ["1"]
    *stimuli, same, different = filter(None, fields["name"])  # The carrier phrases have empty names.
    assert (len(set(stimuli)), same, different) == (260, "same", "different")
    simulate_pair_responses(tmp_path, stimuli, boundary=450, listener_count=8)
    files = [f'"answers/p{listener}.ResultsMFC"' for listener in range(8)]
    praat_runner("\n".join(f"Read from file: {file}\nSave as text file: {file}" for file in files))
    result = run_suggested_command(stdout, tmp_path / "results")
    assert result.listeners.select("distance", "positions", "trials", "peaks").unique().rows() == [(0.9, 130, 260, 1)]
    assert result.peaks.filter("selected")["location_hz"].to_numpy() == pytest.approx(450, abs=15)
    assert result.pooled_peaks.filter("selected")["location_hz"].item() == pytest.approx(450, abs=6)


def test_special_characters_are_escaped_for_praat(praat_runner, tmp_path):
    cpbatch.design_identification(labels=SPECIAL_LABELS, question='"Which?" 100%').save(tmp_path)
    fields = parse_experiment_with_praat(praat_runner, tmp_path)
    assert tuple(fields["name"][-2:]) == SPECIAL_LABELS
    assert fields["label"] == [SPECIAL_LABELS[0], r"5\% \_ x\# \^ \bsFI"]
    assert fields["runText"] == [r'"Which?" 100\% ']
