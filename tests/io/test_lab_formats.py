"""Tests that each lab program's format yields the expected counts, and that errors name unsupported formats."""

import gzip
import io
import json
import zipfile

import openpyxl
import polars as pl
import pytest

import cpbatch
from sample_data import (
    EXPECTED_COUNTS,
    FAST_SETTINGS,
    PAIRS,
    TRIALS,
    assert_input_error,
    assert_reads_counts,
    select_counts,
)

TRIALS_BY_LISTENER = {
    listener_id: rows.select("stim1", "stim2", "response").rows() for (listener_id,), rows in PAIRS.group_by("listener")
}
TRIALS_BY_LISTENER = dict(sorted(TRIALS_BY_LISTENER.items()))


def join_notes(check_result):
    return " ".join(check_result.record.notes)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("subject stim1 stim2 response", "{listener} {a} {b} {answer}"),
        (
            "Subject response data\nRecorded in 2026\n subject  stim1 stim2  response",
            "{listener:>8} {a:5} {b:5}\t{answer} ",
        ),
        ("# subject stimulus response", "{listener} {a},{b} {answer}"),
        ("subject stim1 stim2 response", "{n} {listener} {a} {b} {answer}"),
        ("subject note stim1 stim2 response", '{listener} "a b" {a} {b} {answer}'),
        ("subject note stim1 stim2 rt response", "{listener}  {a} {b} 1 {answer}"),
    ],
)
def test_whitespace_separated_file_is_parsed(write_file, header, row):
    rows = [
        row.format(n=n, listener=listener_id, a=a, b=b, answer=response)
        for n, (listener_id, response, a, b) in enumerate(PAIRS.rows(), 1)
    ]
    assert_reads_counts(write_file("a.dat", "\n".join([header, *rows, ""])))


def test_short_whitespace_separated_row_raises_input_error(write_file):
    assert_input_error(
        write_file("a.txt", "subject stim1 stim2 different\nA 1 3 1\nA 2 4 0\nA 3 1\n"), "line 4: 3 cells"
    )
    assert_input_error(
        write_file("a.txt", "subject stim1 stim2 different\nA 10 12 1\nA  8 10 0\nA  9 11\n"), "line 4: 3 cells"
    )


@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_missing_header_raises_input_error(write_file, separator):
    assert_input_error(write_file("a.txt", PAIRS.write_csv(include_header=False, separator=separator)), "has no header")
    names = "A v1.wav v3.wav f\nA v2.wav v4.wav same\n".replace(" ", separator)
    assert_input_error(write_file("a.txt", names), "has no header")


def build_workbook(rows):
    excel_workbook, stream = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        excel_workbook.active.append(row)
    excel_workbook.save(stream)
    return stream.getvalue()


def transform_archive(data, transform):
    """Return the zip archive `data` with `transform` applied to each member's bytes."""
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(stream, "w") as output_archive:
        for member in archive.namelist():
            output_archive.writestr(member, transform(archive.read(member)))
    return stream.getvalue()


def test_strict_or_invalid_workbook_is_not_skipped_as_empty(tmp_path):
    def convert_to_strict(xml):
        for part in (b"spreadsheetml/2006/main", b"officeDocument/2006/relationships"):
            transitional = b"http://schemas.openxmlformats.org/" + part
            xml = xml.replace(transitional, b"http://purl.oclc.org/ooxml/" + part.replace(b"/2006", b""))
        return xml.replace(b"<workbook ", b'<workbook conformance="strict" ')

    first_workbook, second_workbook = (
        build_workbook([PAIRS.columns, *rows.rows()]) for rows in PAIRS.partition_by("listener")
    )
    (tmp_path / "a.xlsx").write_bytes(first_workbook)
    (tmp_path / "b.xlsx").write_bytes(transform_archive(second_workbook, convert_to_strict))
    assert_reads_counts(tmp_path)
    (tmp_path / "b.xlsx").write_bytes(transform_archive(second_workbook, lambda xml: xml.replace(b'r:id="rId1"', b"")))
    assert_input_error(tmp_path, "b.xlsx can't be read")
    (tmp_path / "b.xlsx").write_bytes(build_workbook(PAIRS.rows()))
    assert_input_error(tmp_path, "b.xlsx has no header")


def format_eprime_frame(level, **values):
    lines = [f"Level: {level}", "*** LogFrame Start ***", *(f"{k}: {v}" for k, v in values.items())]
    return "".join("\t" * (level - 1) + line + "\r\n" for line in [*lines, "*** LogFrame End ***"])


def format_eprime_log(listener_id):
    levels = "".join(f"LevelName: {name}\r\n" for name in ("Session", "Block", "Trial"))
    log = f"*** Header Start ***\r\nVersionPersist: 1\r\n{levels}Subject: {listener_id}\r\n*** Header End ***\r\n"
    for block, trials in (
        ("Warmup", TRIALS_BY_LISTENER[listener_id][:5]),
        ("Main", [*TRIALS_BY_LISTENER[listener_id], (1, 3, "")]),
    ):
        for a, b, response in trials:
            key = {"same": 1, "different": 2, "": ""}[response]
            log += format_eprime_frame(3, Procedure="Pair", StimA=f"v{a}.wav", StimB=f"v{b}.wav", **{"Ask.RESP": key})
        log += format_eprime_frame(2, Procedure=block)
    return log + format_eprime_frame(1, Subject=listener_id, SessionTime="10:46:22")


def test_eprime_logs_are_parsed(write_file, tmp_path):
    options = {"different": "2", "where": "Procedure[Block]=Main"}
    for listener_id in TRIALS_BY_LISTENER:
        write_file(f"logs/ax-{listener_id}-1.txt", format_eprime_log(listener_id), "utf-16")
    check_result = assert_reads_counts(tmp_path / "logs", **options)
    assert check_result.record.rows == {"used": 96, "--where Procedure[Block]=Main": 10, "no answer": 2}
    concatenated_log = format_eprime_log("007") + format_eprime_log("012")
    assert "stopped early" not in join_notes(assert_reads_counts(write_file("both.txt", concatenated_log), **options))
    assert "stopped early" in join_notes(assert_reads_counts(write_file("both.txt", concatenated_log[:-30]), **options))
    assert_input_error(
        write_file("a.txt", format_eprime_log("007").replace("RESP: 1", "RESP: 9", 1)),
        r"line \d+, column 'Ask",
        different="2",
    )


def test_eprime_response_is_not_duplicated_in_child_frames(write_file):
    log = "*** Header Start ***\nSubject: 1\n*** Header End ***\n"
    for position, response in ((1, "same"), (2, "different")):
        log += 2 * format_eprime_frame(3, Beep=1) + format_eprime_frame(2, Position=position, **{"Ask.RESP": response})
    assert cpbatch.check(write_file("a.txt", log)).table.select("different", "same").rows() == [(0, 1), (1, 0)]


def format_pcibex_results(times):
    names = ["Results reception time", "MD5 hash of participant's IP address", "Label", "Parameter", "Value"]
    text = ""
    for time, trials in zip(times, TRIALS_BY_LISTENER.values(), strict=True):
        text += "#\n# Results on Sunday\n# USER AGENT: (KHTML, like Gecko)\n#\n"
        text += "# Columns below this comment are as follows:\n"
        text += "".join(f"# {n}. {name}.\n" for n, name in enumerate([*names, "Comments"], 1))
        for a, b, response in trials:
            text += f"{time},ab,wait,_Trial_,Start,NULL\n# 6. pair.\n# 7. Comments.\n"
            text += f"{time},ab,test,PressedKey,{response[0]},v{a}.wav%2Cv{b}.wav,Wait success\n# 6. Comments.\n"
    return text


def test_pcibex_submissions_with_same_ip_hash_are_not_merged(write_file):
    options = {"column": "response=Value", "different": "d", "where": "Parameter=PressedKey"}
    expected = EXPECTED_COUNTS.with_columns(pl.col("listener").replace({"007": "1700-ab", "012": "1800-ab"}))
    text = format_pcibex_results([1700, 1800])
    assert_reads_counts(write_file("results.csv", text), expected, **options)
    hash_options = options | {"column": ["response=Value", "listener=MD5 hash of participant's IP address"]}
    assert '"listener=result id"' in join_notes(
        cpbatch.check(write_file("results.csv", text), cpbatch.Reading(**hash_options))
    )
    result_id_options = options | {"column": ["response=Value", "listener=result id"]}
    assert_reads_counts(write_file("results.csv", text), expected, **result_id_options)
    text_without_comments = text.replace(",NULL", ",").replace(",Wait success", ",")
    assert_reads_counts(write_file("results.csv", text_without_comments), expected, **options)
    assert_input_error(write_file("results.csv", text_without_comments[:-20]), "truncated", **options)
    padded_text = "".join(line + "," * (8 - line.count(",")) + "\n" for line in text.splitlines())
    assert_reads_counts(write_file("results.csv", padded_text), expected, **options)
    assert_input_error(
        write_file("results.csv", text[:-35]), r"line \d+: 6 cells, where the comments above name 7", **options
    )


def test_ibex_repeating_line_groups_are_parsed(write_file):
    text = "# The lines below this comment are in groups of 2.\n"
    for line_number, extra_columns in enumerate((["Sentence"], ["position", "Answer"]), 1):
        columns = enumerate(["Time", "Hash", "subject", *extra_columns], 1)
        text += f"#\n# Line {line_number}:\n" + "".join(f"#     Col. {n}: {name}.\n" for n, name in columns)
    text += "".join(
        f"1,{listener_id},{listener_id},Listen\n1,{listener_id},{listener_id},{x},{response}\n"
        for listener_id, x, response in TRIALS.rows()
    )
    assert_reads_counts(write_file("results", text))


@pytest.mark.parametrize("terminators", [("", ""), ("", "{}]\n"), ("{}]\n", "")])
def test_unclosed_osweb_list_is_parsed_with_note(write_file, terminators):
    trial_lists = [rows.to_dicts() for rows in PAIRS.partition_by("listener")]
    text = "".join(
        "[" + "".join(json.dumps(trial) + ",\n" for trial in trials) + terminator
        for trials, terminator in zip(trial_lists, terminators, strict=True)
    )
    check_result = assert_reads_counts(write_file("data.txt", text))
    assert "has no end" in join_notes(check_result)
    assert check_result.table["result id"].unique().sort().to_list() == [1, 2]
    assert_input_error(write_file("data.txt", text[:-20]), "truncated")


def test_osweb_results_with_context_get_distinct_ids(write_file):
    lines = [json.dumps({"data": rows.to_dicts(), "context": {}}) for rows in PAIRS.partition_by("listener")]
    assert assert_reads_counts(write_file("data.txt", "\n".join(lines))).table["result id"].n_unique() == 2


def format_praat_results(trials):
    return f"{len(trials)}\n" + "".join(f'"{stimulus}" "{response}" 0 0.5\n' for stimulus, response in trials)


def test_praat_collection_with_comments_is_parsed(write_file, tmp_path):
    def format_collection(names):
        text = '"ooTextFile" ! 2 people, "by hand"\n"Collection" size = 2\n'
        for name, trials in zip(names, TRIALS_BY_LISTENER.values(), strict=True):
            text += f'item [1]:\nclass = "ResultsMFC 2"\nname = "{name}" ! 48 trials\n'
            text += format_praat_results([(f"v!{a},v!{b}", response) for a, b, response in trials])
        return text

    write_file("all.Collection", format_collection(TRIALS_BY_LISTENER))
    assert_reads_counts(tmp_path)
    assert_input_error(write_file("all.Collection", format_collection(["ax", "ax"])), "2 results named 'ax'")
    assert_input_error(write_file("all.Collection", format_collection(TRIALS_BY_LISTENER)[:-30]), "truncated")


@pytest.mark.parametrize("within_listeners", [True, False])
@pytest.mark.parametrize("buttons", [("left", "right"), ("1", "2"), ("a", "b")])
def test_counterbalanced_praat_buttons_are_mapped_to_labels(write_file, tmp_path, buttons, within_listeners):
    for listener_index, (listener_id, trials) in enumerate(TRIALS_BY_LISTENER.items()):
        results = []
        for n, (a, b, response) in enumerate(trials):
            labels = ["same", "different"][:: 1 if (n if within_listeners else listener_index) % 2 else -1]
            results.append((f"v{a},v{b}|{'|'.join(labels)}", buttons[labels.index(response)]))
        write_file(
            f"{listener_id}.ResultsMFC", 'File type = "ooTextFile"\n"ResultsMFC 2"\n' + format_praat_results(results)
        )
    if "a" in buttons:
        assert_input_error(tmp_path, "which button", different="b", pattern=r"v(\d+)")
    else:
        assert_reads_counts(tmp_path)
        assert_reads_counts(tmp_path, different=buttons[1], pattern=r"v(\d+)")


def test_fixed_praat_buttons_and_pipe_separated_stimuli_are_parsed():
    button_side = pl.col("response").replace({"same": "left", "different": "right"})
    assert_reads_counts(
        PAIRS.select("listener", button_side, stimulus=pl.format("v{},v{}|=|≠", "stim1", "stim2")), different="right"
    )
    button_number = pl.col("response").replace({"same": "1", "different": "2"})
    triads = PAIRS.select("listener", button_number, stimulus=pl.format("v{}|v{}|v{}", "stim1", "stim2", "stim1"))
    assert_reads_counts(triads, pattern=r"v(\d+)")


@pytest.mark.parametrize("cell", ['["v{}.wav","v{}.wav"]', "['v{}.wav', 'v{}.wav']", "[{},{}]", "({}, {})"])
def test_stimulus_list_in_one_cell_is_parsed(write_file, cell):
    assert_reads_counts(
        write_file("a.csv", PAIRS.select("listener", "response", stimulus=pl.format(cell, "stim1", "stim2")))
    )


def test_gorilla_task_builder_2_export_is_parsed(write_file):
    rows = PAIRS.rename({"stim1": "Spreadsheet: soundA", "stim2": "Spreadsheet: soundB", "response": "Response"})
    rows = rows.with_columns(pl.lit("different").alias("Spreadsheet: answer"))
    assert_reads_counts(write_file("a.csv", rows.write_csv() + "END OF FILE"))


def test_spss_null_marker_is_parsed_as_missing(write_file):
    text = TRIALS.with_columns(age=pl.col("listener").replace({"007": "23", "012": "#NULL!"})).write_csv()
    check_result = assert_reads_counts(
        write_file("a.csv", text + "007,2,#NULL!,23\n", "utf-8-sig"), encoding="utf-8-sig"
    )
    assert check_result.table["age"].unique(maintain_order=True).to_list() == [23, None]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.RData", gzip.compress(b"RDX3\nX\n", mtime=0), "an R data file.*write.csv"),
        ("a.sav", b"$FL2@(#) IBM SPSS\0", "an SPSS data file.*CSV"),
        ("a.csv", b"$FL2@(#) IBM SPSS\0", "an SPSS data file"),
        ("a.mat", b"MATLAB 5.0 MAT-file\0", "a MATLAB data file.*writetable"),
        ("a.mat", b"\0\0\0\0\1\0\0\0", "a MATLAB data file"),
        ("a.xls", b"\xd0\xcf\x11\xe0\0", "an Excel workbook.*save it as .xlsx"),
        ("a.edat3", b"\xd0\xcf\x11\xe0\0", "an E-Prime data file.*.txt log"),
        ("a.csv.gz", gzip.compress(b"a,b", mtime=0), "archive.*Unpack"),
        ("a.ResultsMFC", b"ooBinaryFile\x0cResultsMFC 2", "binary Praat"),
        ("a.csv", b"<!DOCTYPE html>\n<p>Sign in", "a web page"),
        ("a.csv", TRIALS.write_csv().encode() + bytes(300), "line 98: there are zero bytes"),
        ("a.csv", TRIALS.write_csv().encode("utf-16") + bytes(300), "line 98: there are zero bytes"),
        ("a.csv", bytes(300), "line 1: there are zero bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_is_named_in_error(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    assert_input_error(tmp_path / name, message)
    assert_input_error(tmp_path, message)


def test_format_is_detected_from_content_despite_suffix(write_file, tmp_path):
    for name, member, message in (("a.jrzip", "study_result_1/data.txt", "Unpack"), ("a.xlsx", "content.xml", "Open")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, "")
        assert_input_error(tmp_path / name, message)
    assert_reads_counts(write_file("a.xls", TRIALS))


def test_metadata_and_temporary_files_are_ignored(write_file, tmp_path):
    write_file("study_result_1/_ax.csv", TRIALS)
    for name in ("_temporary/0/part-0.csv", "~$lock.csv"):
        write_file(name, TRIALS[:7])
    assert_reads_counts(str(tmp_path / "**" / "*.csv"))
    write_file("metadata.json", '{"apiVersion": "1"}')
    assert_reads_counts(tmp_path)
    write_file("_delta_log/0.json", "{}")
    assert_input_error(tmp_path, "Delta table")


def test_results_in_input_directory_do_not_exclude_input_files(write_file, tmp_path):
    input_directory = tmp_path / "raw"
    write_file("raw/a/run.json", TRIALS[:20].write_json())
    write_file("raw/b/input.csv", TRIALS[20:40])
    write_file("raw/b/export/part.csv", TRIALS[40:60])
    (input_directory / "b" / "results.xlsx").write_bytes(build_workbook([TRIALS.columns, *TRIALS[60:].rows()]))
    cpbatch.run(input_directory, FAST_SETTINGS, output=input_directory / "b")
    assert_reads_counts(input_directory)
    cpbatch.run(input_directory, FAST_SETTINGS, output=input_directory / "c")
    cpbatch.export(input_directory / "c")
    cpbatch.export(input_directory / "c", input_directory / "c")
    for inputs in (
        input_directory,
        str(input_directory / "*"),
        str(input_directory / "*" / "*"),
        [input_directory / "a", input_directory / "b"],
    ):
        assert_reads_counts(inputs)
    assert_reads_counts(str(input_directory / "[b]" / "input.parquet"))
    assert_input_error(input_directory / "c", "holds results")


def test_wide_file_retains_referenced_and_listener_columns(write_file):
    items = {f"q{n}": [n + row for row in range(TRIALS.height)] for n in range(600)}
    last_column = TRIALS.select(handedness=pl.col("listener").replace({"007": "left", "012": "right"}))
    wide_table = pl.concat([pl.DataFrame(items), TRIALS, last_column], how="horizontal").with_columns(
        q598=1, q599=pl.lit("x")
    )
    check_result = cpbatch.check(write_file("a.csv", wide_table), cpbatch.Reading(where="q598=1"), by=("q599",))
    assert select_counts(check_result.table).equals(EXPECTED_COUNTS)
    assert check_result.table["handedness"].unique(maintain_order=True).to_list() == ["left", "right"]
    assert "not carried into the results" in join_notes(check_result)
    # An unrecognised listener column must raise an error instead of being dropped, which would merge listeners.
    assert_input_error(write_file("a.csv", wide_table.drop("handedness").rename({"listener": "q600"})), "listener=q600")


def test_wide_format_retains_all_response_columns(write_file):
    responses = {f"v{n}_v{n + 2}": ["same", "different"][:: 1 if n % 3 else -1] for n in range(600)}
    items = {f"item{n}": [n, n + 1] for n in range(600)}
    check_result = cpbatch.check(write_file("a.csv", pl.DataFrame({"listener": ["A", "B"]} | items | responses)))
    assert check_result.record.rows == {"used": 1200}
    assert check_result.table.width < 120
