"""Tests of the conversion from stimulus names or frequencies to continuum positions."""

import numpy as np
import polars as pl
import pytest

import cpbatch
from conftest import assert_same_tables
from cpbatch import Reading
from cpbatch.stats.scales import SCALES
from sample_data import EXPECTED_COUNTS, FAST_SETTINGS, assert_input_error, assert_reads_counts, build_named_trials


def test_positions_are_parsed_from_stimulus_names():
    for templates in (
        ["{a},{b}"],
        ["exp2/pair-{a}-{b}.mp3"],
        ["s{a}_s{b}"],
        ["snd\\v{a:02}.wav", "snd/V{b:02}.WAV"],
        ["f1_{a}.mp3", "f1_{b}.mp3"],
    ):
        assert_reads_counts(build_named_trials(*templates))
    assert_reads_counts(
        build_named_trials("vot{a}.wav", "vot{b}.wav", shift=-5), EXPECTED_COUNTS.with_columns(pl.col("position") - 5)
    )
    for templates in (["t{n}_v{a}", "t{n}_v{b}"], ["t{n}_v{a}_v{b}"], ["ba_v{a}", "da_v{b}"]):
        assert_input_error(build_named_trials(*templates), "--pattern")
        assert_reads_counts(build_named_trials(*templates), pattern=r"v(\d+)")
    assert_input_error(build_named_trials("talker{n}_pair{a}"), "--pattern")
    assert_input_error(build_named_trials("v{a}.wav"), "identification")


def test_hz_and_numbered_stimuli_give_identical_results(write_file, tmp_path):
    erb = 6.93 + 0.039 * np.arange(130) + np.array([[0], [0.9]])
    hz = np.round(14368 / (1 - np.exp((erb - 43) / 11.17)) - 14680)
    assert (hz[0, 0], hz[1, -1]) == pytest.approx((280, 725), abs=1)
    different = np.round(20 * (0.1 + 0.8 * np.exp(-0.5 * ((erb.mean(axis=0) - 10) / 0.4) ** 2)))
    pairs = pl.DataFrame(
        {"listener": "A", "stimulus1": hz[0], "stimulus2": hz[1], "different": different, "same": 20 - different}
    )
    assert_input_error(pairs, "varies gradually .* --hz-to erb")
    assert_input_error(pairs.gather_every(25), "varies gradually")
    sparse_frequencies = np.geomspace(280, 725, 9).round()
    assert_input_error(
        pl.DataFrame(
            {
                "listener": "A",
                "stim1": [*sparse_frequencies[:-1], *sparse_frequencies[:-2]],
                "stim2": [*sparse_frequencies[1:], *sparse_frequencies[2:]],
                "different": 1,
            }
        ),
        "--hz-to",
    )
    result = cpbatch.run(pairs, FAST_SETTINGS, reading=Reading(hz_to="erb"))
    assert result.listeners["distance"].to_list() == pytest.approx([0.9], abs=0.005)
    assert result.peaks.select("location", "location_hz").row(0) == pytest.approx((10, 478.3), rel=0.003)
    assert "location in Hz" in result.summary()
    cpbatch.check(pairs, Reading(hz_to="erb")).save(tmp_path / "clean.parquet")
    assert_same_tables(cpbatch.run(tmp_path / "clean.parquet", FAST_SETTINGS), result)

    rank = erb.ravel().argsort().argsort().reshape(erb.shape) + 1
    numbered_pairs = pairs.with_columns(
        stimulus1=pl.Series([f"snd/v{stimulus_number}.wav" for stimulus_number in rank[0]]),
        stimulus2=pl.Series([f"snd/v{stimulus_number}.wav" for stimulus_number in rank[1]]),
    )
    assert_input_error(numbered_pairs, "varies gradually .* --stimuli")
    for names in ([f"v{stimulus_number}" for stimulus_number in rank.ravel()], rank.ravel()):
        stimuli_path = write_file("stimuli.csv", pl.DataFrame({"token": names, "F1": hz.ravel()}))
        assert_same_tables(
            cpbatch.run(numbered_pairs, FAST_SETTINGS, reading=Reading(stimuli=stimuli_path, hz_to="erb")), result
        )
    assert_input_error(numbered_pairs, "no row for 'snd/v", stimuli=write_file("short.csv", "name,value\nv1,280\n"))


@pytest.mark.parametrize(("scale", "expected"), [("erb", 15.29), ("bark", 8.52), ("mel", 569.85), ("semitone", 39.86)])
def test_frequency_scale_matches_reference_and_round_trips(scale, expected):
    scaled_value = SCALES[scale].from_hz(pl.lit(1000.0))
    assert pl.select(a=scaled_value, b=SCALES[scale].to_hz(scaled_value)).row(0) == pytest.approx(
        (expected, 1000), abs=0.01
    )
