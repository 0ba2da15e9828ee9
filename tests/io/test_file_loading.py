"""Tests that raw input files give the expected counts, or an error that states the cause."""

import csv
import io
import json
import shlex
import subprocess
import sys
import unicodedata
import zipfile
lazy import resource

import numpy as np
import openpyxl
import polars as pl
import pytest

import cpbatch
from conftest import CLI_COMMAND, EXAMPLE_PATH, PROJECT_ROOT
from cpbatch import Reading
from sample_data import (
    EXPECTED_COUNTS,
    FAST_SETTINGS,
    SAMPLES_DIRECTORY,
    TRIALS,
    assert_input_error,
    assert_reads_counts,
    select_counts,
)

DOCUMENTED_COMMANDS = [
    line
    for line in (PROJECT_ROOT / "docs" / "lab-files.md").read_text("utf-8").splitlines()
    if line.startswith("cpbatch ")
]


@pytest.mark.parametrize("command_line", DOCUMENTED_COMMANDS, ids=lambda line: line.split()[2])
def test_documented_command_gives_expected_counts(command_line, run_cli, tmp_path):
    _, subcommand, path, *options = shlex.split(command_line)
    output = run_cli(subcommand, PROJECT_ROOT / path, *options, "-o", "clean.parquet").stdout
    assert "2 listeners: '007', '012'" in output
    assert select_counts(pl.read_parquet(tmp_path / "clean.parquet")).equals(EXPECTED_COUNTS)


def test_every_sample_has_documented_command():
    assert {command_line.split()[2].split("/")[2] for command_line in DOCUMENTED_COMMANDS} == {
        path.name for path in SAMPLES_DIRECTORY.iterdir()
    } - {"expected.csv"}


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize(
    ("encoding", "line_ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_separators_encodings_and_line_endings_are_detected(write_file, separator, encoding, line_ending):
    names = {"007": "Zoë", "012": "Åsa; Ö"} if encoding == "cp1252" else {"007": "Иван", "012": "李"}
    text = io.StringIO()
    rows = [
        [f"{names[listener_id]} ", f"{x / 4:.2f}".replace(".", ","), response.upper(), ""]
        for listener_id, x, response in TRIALS.rows()
    ]
    header = [" Participant ID", "POSITION", "Answer", ""]
    csv.writer(text, delimiter=separator, lineterminator=line_ending).writerows(
        [["Vowels, response data; 2026"], [], header, *rows[:50], [], header, *rows[50:], [""] * 4]
    )
    expected = EXPECTED_COUNTS.with_columns(pl.col("listener").replace(names), pl.col("position") / 4)
    check_result = assert_reads_counts(write_file("in.txt", text.getvalue(), encoding), expected)
    assert check_result.record.rows == {"used": 96, "above the header": 2, "repeated header": 1, "empty": 2}


def test_code_pages_are_decoded_and_accents_normalised(write_file):
    text = "listener,position,response\nŘehoř,1,same\n"
    assert (
        cpbatch.check(write_file("a.csv", text, "cp1250"), Reading(encoding="cp1250")).table["listener"][0] == "Řehoř"
    )
    mixed_form_text = text + unicodedata.normalize("NFD", "Řehoř,2,same\n")
    assert cpbatch.check(write_file("b.csv", mixed_form_text)).record.listeners == 1
    assert cpbatch.check(write_file("c.csv", text.replace("Řehoř", "Иван"))).table["listener"][0] == "Иван"
    assert_input_error(write_file("d.csv", text, "utf-16-le"), "--encoding")


@pytest.mark.parametrize(
    ("separator", "cells", "decimal", "expected"),
    [
        (";", ["7,380", "7,419"], None, [7.38, 7.419]),
        (";", ["950,5", "1.050,5", "1 100"], None, [950.5, 1050.5, 1100]),
        ("\t", ["−0.5", "1,234.5", "2e3"], None, [-0.5, 1234.5, 2000]),
        ("\t", ["1.250", "950"], None, [1.25, 950]),
        ("\t", ["950", "1,050"], None, None),
        (";", ["950", "1.050"], None, None),
        (";", ["0,5", "1.050"], None, None),
        ("\t", ["950", "1,050"], "point", [950, 1050]),
        ("\t", ["1,050", "2,100"], "comma", [1.05, 2.1]),
        ("\t", ["950", "1.050"], "comma", [950, 1050]),
        ("\t", ["7.38", "7.419"], "comma", [7.38, 7.419]),
        ("\t", ["7,38", "7,419"], "point", [7.38, 7.419]),
    ],
)
def test_decimal_mark_is_detected_or_reported_as_ambiguous(write_file, separator, cells, decimal, expected):
    path = write_file(
        "in.csv",
        "".join(
            f"{position}{separator}{response}\n"
            for position, response in [("position", "different"), *((cell, 1) for cell in cells)]
        ),
    )
    if expected is None:
        assert_input_error(path, "line 3, column 'position': .* --decimal")
    else:
        assert cpbatch.check(path, Reading(decimal=decimal)).table["position"].to_list() == expected


def test_row_error_reports_source_file_and_line(write_file, tmp_path):
    write_file("a.csv", 'listener,position,response,note\nA,1,same,"two\nlines"\n')
    write_file("b.csv", 'title\nlistener,position,response,note\nB,1,same,"x\ny"\n\nB,?,same,\n')
    assert_input_error(tmp_path, r"b.csv, line 6, column 'position': '\?'")
    write_file("b.csv", 'listener,position,response,note\nB,1,same,"open\n')
    write_file("c.csv", 'listener,position,response,note\nC,1,same,close"\n')
    assert_input_error(tmp_path, "b.csv, line 2: .*quotation mark")


def test_workbook_sheets_are_read_and_errors_located(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the response box"])
    for (listener,), rows in TRIALS.group_by("listener"):
        sheet = workbook.create_sheet(listener)
        for row in [["Session 1"], [], [None, "Position", "Response"], *((None, *row[1:]) for row in rows.rows())]:
            sheet.append(row)
    workbook.save(tmp_path / "in.xlsx")
    assert "a sheet without known columns" in assert_reads_counts(tmp_path / "in.xlsx").summary()
    sheet["B9"] = "x"
    workbook.save(tmp_path / "in.xlsx")
    assert_input_error(tmp_path / "in.xlsx", f"sheet '{listener}', row 9, column 'Position': 'x'")
    (tmp_path / "truncated.xlsx").write_bytes((tmp_path / "in.xlsx").read_bytes()[:3000])
    assert_input_error(tmp_path / "truncated.xlsx", "truncated or damaged")


def test_numeric_workbook_cells_are_unaffected_by_decimal_comma(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [
        ("position", "different"),
        ("0,5", 1),
        (1.125, 1),
        ("1,375", 1),
        ("2.000", 1),
        (1000, 1),
        (1500, 1),
        (2500, 1),
    ]:
        workbook.active.append(row)
    workbook.save(tmp_path / "in.xlsx")
    assert_input_error(tmp_path / "in.xlsx", "--decimal")
    check_result = cpbatch.check(tmp_path / "in.xlsx", Reading(decimal="comma"))
    assert check_result.table["position"].to_list() == [0.5, 1.125, 1.375, 1000, 1500, 2000, 2500]


def test_json_structures_give_expected_counts(write_file):
    groups = [rows.to_dicts() for rows in TRIALS.partition_by("listener")]
    nested_records = [
        {"subject": listener_id, "trials": rows.drop("listener").to_dicts()}
        for (listener_id,), rows in TRIALS.group_by("listener")
    ]
    for text in (
        TRIALS.write_ndjson(),
        "\n".join(map(json.dumps, groups)),
        json.dumps(nested_records),
        json.dumps(TRIALS.to_dict(as_series=False)),
    ):
        assert_reads_counts(write_file("in.txt", text))
    assert_input_error(
        write_file("truncated.json", TRIALS.write_json()[:-30]), "truncated.json, line 1: .*may be truncated"
    )


def test_praat_tables_are_read_and_truncated_files_rejected(write_file):
    rows = [(listener_id, f"{x - 1:g},{x + 1:g}", response) for listener_id, x, response in TRIALS.rows()]
    cells = "".join('3\n"{}"\n"{}"\n"{}"\n'.format(*row) for row in rows)
    assert_reads_counts(
        write_file(
            "all.Table",
            f'File type = "ooTextFile"\nObject class = "Table"\n\n3\n"subject"\n"stimulus"\n"response"\n96\n{cells}',
        )
    )
    lines = ["subject\tstimulus\tresponse", *map("\t".join, rows), "007\t1,3\t?"]
    assert assert_reads_counts(write_file("all.Table", "\n".join(lines))).record.rows["no answer"] == 1
    assert_input_error(
        write_file("007.ResultsMFC", (SAMPLES_DIRECTORY / "praat-long" / "007.ResultsMFC").read_text()[:-200]),
        "truncated",
    )
    assert_input_error(
        write_file("a.txt", 'File type = "ooTextFile"\nObject class = "ExperimentMFC 7"\n'), "Extract results"
    )


def test_directories_globs_and_partitions_are_expanded(write_file, tmp_path):
    TRIALS.write_parquet(tmp_path / "parts", partition_by="listener")
    for part in (tmp_path / "parts").rglob("*.parquet"):
        pl.read_parquet(part, hive_partitioning=False).drop("listener").write_parquet(part)
    assert_reads_counts(tmp_path / "parts")
    for name, rows in (("raw/a/1.csv", TRIALS[:30]), ("raw/b/2.csv", TRIALS[30:]), ("raw/b/2 (1).csv", TRIALS[30:])):
        write_file(name, rows)
    for name in ("raw/empty.csv", "raw/run.log", "raw/.hidden.csv"):
        write_file(name, "")
    assert_reads_counts(str(tmp_path / "raw" / "**" / "*.csv")).save(tmp_path / "raw" / "clean.parquet")
    cpbatch.run(tmp_path / "raw", FAST_SETTINGS, output=tmp_path / "raw" / "results")
    metadata = assert_reads_counts([tmp_path / "raw", tmp_path / "raw/b/../a/1.csv"]).record
    assert {reason: len(names) for reason, names in metadata.skipped.items()} == {
        "not a data file": 1, "empty": 1, "saved by check": 1, "named twice": 1, "a copy of another file": 1,
        "written by an earlier run": len(list((tmp_path / "raw" / "results").iterdir())),
    }  # fmt: skip
    assert any("several files are joined" in note and "'007'" in note for note in metadata.notes)


def test_r_and_pandas_exports_give_expected_counts(write_file):
    for separator in " \t":
        rows = (
            separator.join([f'"{row_number}"', f'"{listener_id}"', str(x), f'"{response}"'])
            for row_number, (listener_id, x, response) in enumerate(TRIALS.rows(), 1)
        )
        assert_reads_counts(
            write_file("r.txt", "\n".join([separator.join(f'"{name}"' for name in TRIALS.columns), *rows, ""]))
        )
    trials_with_age = TRIALS.with_columns(
        age=pl.col("listener").replace({"007": "23", "012": "NA"}), trials=1, trials_input=2
    )
    assert assert_reads_counts(write_file("r.csv", trials_with_age)).table["age"].unique(
        maintain_order=True
    ).to_list() == [23, None]
    frame = TRIALS.to_pandas().assign(note=[1, "a"] * 48)
    assert_reads_counts(frame.set_index("listener"))
    assert_reads_counts(write_file("pandas.json", frame.to_json()))


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA limits memory only on Linux")
def test_oversized_inputs_are_rejected_within_memory_limit(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**33)
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(2**28 + 1))
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = "position"
    workbook.save(tmp_path / "wide.xlsx")
    pl.DataFrame({"listener": "A", "position": np.arange(1e6), "different": 1}).write_parquet(tmp_path / "long.parquet")
    for name in ("huge.csv", "bomb.xlsx", "wide.xlsx", "long.parquet"):
        process = subprocess.run(
            [*CLI_COMMAND, "run", name, "--jobs", "2"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
        )
        assert (process.returncode, "past the limit" in process.stderr) == (2, True), process.stderr


def test_parquet_input_does_not_import_other_readers():
    code = f"import sys, cpbatch.io.pipeline as p; p.open_sources({str(EXAMPLE_PATH)!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    readers = {f"cpbatch.io.formats.{name}" for name in ("decoding", "delimited", "praat", "json_records", "workbook")}
    assert not readers & set(modules)
