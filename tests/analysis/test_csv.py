"""`write_csv`, read back with the standard library."""

import csv
import os
import re
import shutil
import tracemalloc
import unicodedata
from pathlib import Path

import pytest

from steptally.analysis import AnalysisError, report
from steptally.rows import Step
from support.records import span, steps, write

PHASES = {"data": 0.25, "forward": 0.75}


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def export(names, run="run"):
    write([*steps([PHASES] * 2), *(span(name, 0.1, 0.2) for name in names)], folder=run)
    return report(run).write_csv("out")


def test_each_phase_has_a_file_with_a_row_for_each_event():
    for rank in (0, 2):
        spans = [
            span("encode", 1.25, 1.5, "outer"),
            span("encode", 0.5, 0.75, thread="loader"),
            span("validation", 2.0, 2.5, pause=True),
            span("encode", 0.5, 3.0, timer=True),
            span("data", 3.5, 4.0, resting=True),
        ]
        write([*steps([PHASES, PHASES, {**PHASES, "pause": 0.5}]), *spans], rank, 3, 1000 + rank)
    written = report("run").write_csv("new/out")
    assert sorted(written) == sorted(Path("new/out").iterdir())
    assert {path.name for path in written} == {
        *("step.csv", "data.csv", "forward.csv", "phase-data.csv"),
        *("phase-encode.csv", "pause-validation.csv", "timer-encode.csv"),
    }
    assert read("new/out/step.csv")[5] == {
        **{"name": "step", "kind": "step", "parent": "", "rank": "2", "attempt": "1"},
        **{"host": "host1", "process": "102", "thread": "MainThread", "step": "3"},
        **{"start": "1004.0", "end": "1005.5", "seconds": "1.0", "flags": ""},
    }

    def first(name, *columns):
        rows = read(f"new/out/{name}.csv")
        return [tuple(row[column] for column in columns) for row in rows if row["rank"] == "0"]

    assert first("data", "step", "seconds", "flags") == [
        ("1", "0.25", "warmup"),
        ("2", "0.25", ""),
        ("3", "0.25", ""),
    ]
    assert first("phase-encode", "step", "start", "thread", "parent", "flags") == [
        ("1", "1000.5", "loader", "", "warmup"),
        ("2", "1001.25", "MainThread", "outer", ""),
    ]
    assert first("pause-validation", "step", "seconds") == [("3", "0.5")]
    assert first("timer-encode", "step", "seconds") == [("", "2.5")]
    assert first("phase-data", "step", "kind") == [("", "phase")]


def test_a_step_that_a_later_attempt_took_again_appears_once():
    write(steps([PHASES] * 4), end=False)
    write(steps([PHASES] * 2, first=3), began=2000)
    report("run").write_csv("out")
    rows = [(row["step"], row["attempt"], row["start"]) for row in read("out/step.csv")]
    assert rows == [
        ("1", "1", "1000.0"),
        ("2", "1", "1001.0"),
        ("3", "2", "2000.0"),
        ("4", "2", "2001.0"),
    ]


def test_what_is_unknown_is_empty():
    write([*steps([PHASES]), Step(2, 1)])
    report("run").write_csv("out")
    for name in ("step", "data"):
        row = read(f"out/{name}.csv")[1]
        assert (row["step"], row["start"], row["end"], row["seconds"]) == ("2", "", "", "")


def test_a_run_with_no_step_has_only_a_header_for_them():
    write([span("load", 0, 1)])
    for _ in range(2):
        report("run").write_csv("out")
    assert read("out/step.csv") == []
    assert [row["step"] for row in read("out/phase-load.csv")] == [""]


def test_names_never_become_paths_and_never_share_a_file():
    names = ["../x", "/", "..", "CON", "con", "a\\b", "x" * 5000, "x" * 5001, "Load", "load", ""]
    names += ["é", unicodedata.normalize("NFD", "é"), "a b", "a_b", 'a,"b"\r\nc', "step", "a."]
    written = export(names)
    assert sorted(os.listdir()) == ["out", "run"]
    assert all(re.fullmatch(r"[a-z0-9_.-]{1,80}", path.name) for path in written)
    found = [row["name"] for path in Path("out").glob("phase-*.csv") for row in read(path)]
    assert sorted(found) == sorted(names)
    assert len(written) == len(names) + 3


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "'x"])
def test_text_that_a_spreadsheet_would_run_gets_an_apostrophe(name):
    write([span(name, 0, 1, parent=name, thread=name)])
    report("run").write_csv("out")
    ((row,),) = map(read, Path("out").glob("phase-*"))
    assert (row["name"], row["parent"], row["thread"]) == (f"'{name}",) * 3


def test_a_second_export_takes_the_place_of_the_first_and_leaves_the_users_files():
    export(["old", "=Old\n", "x" * 200_000, "nul\0"], run="first")
    shutil.copy("out/phase-old.csv", "out/phase-old-copy.csv")
    Path("out/phase-mine.csv").write_text("a,b\n")
    Path("out/notes.txt").write_text("mine")
    os.mkdir("out/folder.csv")
    export(["new"], run="second")
    assert set(os.listdir("out")) == {
        *("step.csv", "data.csv", "forward.csv", "phase-new.csv"),
        *("phase-old-copy.csv", "phase-mine.csv", "notes.txt", "folder.csv"),
    }


def test_a_file_of_the_users_in_the_way_stops_the_export_and_nothing_changes():
    export(["old"], run="first")
    Path("out/phase-new.csv").write_text("my,own\n")
    before = contents()
    with pytest.raises(AnalysisError, match="phase-new.csv is in the way"):
        export(["new"], run="second")
    assert contents() == before


def test_a_file_is_not_a_folder():
    Path("out").write_text("mine")
    with pytest.raises(AnalysisError, match="out is a file"):
        export([])
    assert Path("out").read_text() == "mine"


@pytest.mark.slow
def test_rows_are_streamed():
    write(steps([PHASES] * 100_000))
    found = report("run")
    tracemalloc.start()
    try:
        written = found.write_csv("out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < sum(path.stat().st_size for path in written) / 2
    assert [row["step"] for row in read("out/data.csv")] == [str(n + 1) for n in range(100_000)]
