"""Tests of the files that `check -o` and `export` write."""

import openpyxl
import polars as pl
import pytest

import cpbatch
from cpbatch import InputError
from sample_data import FAST_SETTINGS, TRIALS


def test_check_save_does_not_overwrite_input_or_user_file(tmp_path):
    for name in ("in.parquet", "mine.parquet"):
        TRIALS.write_parquet(tmp_path / name)
    check_result = cpbatch.check(tmp_path / "in.parquet")
    for name, overwrite, message in (("in.parquet", True, "is an input"), ("mine.parquet", False, "exists")):
        with pytest.raises(InputError, match=message):
            check_result.save(tmp_path / name, overwrite=overwrite)


def test_export_preserves_strings_and_escapes_formulas(run_cli, tmp_path):
    listener_ids = ["=1+1", "007", "{=A1}", "http://example.org", "Zoë"]
    result = cpbatch.run(
        pl.concat(TRIALS[:48].with_columns(listener=pl.lit(name)) for name in listener_ids),
        FAST_SETTINGS,
        output=tmp_path / "r",
    )
    run_cli("export", "r")
    workbook = openpyxl.load_workbook(tmp_path / "r" / "export" / "results.xlsx")
    assert {(cell.value, cell.data_type, cell.hyperlink) for cell in workbook["listeners"]["A"][1:]} == {
        (n, "s", None) for n in listener_ids
    }
    assert [cell.value for cell in workbook["fits"]["C"][1:]] == pytest.approx(result.fits["log_likelihood"].to_list())
    csv_text = (tmp_path / "r" / "export" / "fits.csv").read_text("utf-8-sig")
    assert '"007",' in csv_text
    assert csv_text.count("TRUE") == result.fits["selected"].sum() > 0
    assert '"\'=1+1",' in csv_text
    assert pl.read_csv(csv_text.encode())["log_likelihood"].equals(result.fits["log_likelihood"])
    assert "exists" in run_cli("export", "r", exit_code=2).stderr
    assert run_cli("export", "r", "-o", "mine.xlsx").stdout == "mine.xlsx\n"
    (tmp_path / "r" / "export" / "comparisons.csv").write_text("older")
    assert "not from this run: comparisons.csv." in run_cli("export", "r", "--overwrite").stderr
