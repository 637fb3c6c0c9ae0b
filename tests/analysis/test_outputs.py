"""Where the page, the CSV files and the trace go, from the command and from Python."""

import errno
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from steptally.analysis import AnalysisError, report
from steptally.analysis.cli import main
from support.records import span, steps, write

COMMAND = [sys.executable, "-m", "steptally.analysis", "report", "run"]


@pytest.fixture(autouse=True)
def record(scratch_folder):
    return write([*steps([{"data": 0.25, "forward": 0.75}] * 3), span("学", 0, 1)])


def test_all_outputs_combine_with_json_and_are_told_on_standard_error(capsys):
    flags = ["--html", "r.html", "--csv", "out", "--trace", "t.json", "--json"]
    assert main(["report", "run", *flags]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["steps"] == 3
    assert err.splitlines() == [
        "steptally: wrote the page to r.html",
        "steptally: wrote 4 CSV files to out",
        "steptally: wrote the trace to t.json",
    ]
    assert Path("r.html").read_text().startswith("<!DOCTYPE html>")
    assert json.loads(Path("t.json").read_text())["traceEvents"]


@pytest.mark.parametrize("flag", ["--html", "--trace"])
def test_a_dash_puts_that_output_alone_on_standard_output(flag):
    assert main(["report", "run", flag, "file"]) == 0
    done = subprocess.run([*COMMAND, flag, "-", "--csv", "out"], capture_output=True, check=True)
    assert done.stdout == Path("file").read_bytes()
    assert not Path("-").exists()


def test_a_reader_that_closes_the_pipe_gets_no_traceback():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "--html", "-"], **pipes) as command:
        command.stdout.read(100)
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == (b"", 141)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--html", "-", "--json"], "--json and --html both"),
        (["--html", "-", "--trace", "-"], "--html and --trace both"),
        (["--html", "same", "--trace", "./same"], "--html and --trace both"),
        (["--csv", "-"], "needs a folder"),
        (["--html", ""], "needs a name"),
        (["--html", "missing/r.html"], "missing/r.html cannot be written: No such file"),
        (["--trace", "run"], "run cannot be written: Is a directory"),
        (["--csv", "run/rank0-attempt1.jsonl"], "is a file"),
        (["--csv", "run/rank0-attempt1.jsonl/out"], "cannot be written: Not a directory"),
        (["--html", "run/rank0-attempt1.jsonl"], "is a run record"),
        (["--trace", "run/rank1-attempt1.jsonl"], "would be taken for one"),
    ],
)
def test_a_bad_target_gets_one_line_and_nothing_is_written(flags, complaint, capsys, record):
    before = record.read_bytes()
    assert main(["report", "run", *flags]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert complaint in err
    assert sorted(Path().rglob("*")) == [Path("run"), record]
    assert record.read_bytes() == before


@pytest.mark.parametrize("place", [shutil.copy, os.symlink, os.link])
def test_a_record_under_another_name_is_not_overwritten(place, record):
    place(record, "other")
    with pytest.raises(AnalysisError, match="is a run record"):
        report("run").write_html("other")
    assert Path("other").read_text().startswith('{"kind":"header"')


@pytest.mark.parametrize("method", ["write_html", "write_trace"])
def test_any_stream_gets_what_a_path_gets_and_stays_open(method):
    write_to = getattr(report("run"), method)
    write_to(Path("file"))
    expected = Path("file").read_text()
    with (
        tempfile.NamedTemporaryFile("w+", encoding="ascii") as text_file,
        tempfile.NamedTemporaryFile("w+b") as binary_file,
        tempfile.TemporaryFile(buffering=0) as raw_file,
    ):
        for stream in (io.StringIO(), io.BytesIO(), text_file, binary_file, raw_file):
            write_to(stream)
            stream.seek(0)
            found = stream.read()
            assert (found if isinstance(found, str) else found.decode()) == expected
    with pytest.raises(TypeError, match="a path or an open file"):
        write_to(None)


@pytest.mark.parametrize(("flag", "target"), [("--html", "f"), ("--trace", "f"), ("--csv", "out")])
def test_a_write_that_fails_halfway_leaves_the_earlier_output(flag, target):
    resource = pytest.importorskip("resource")
    assert main(["report", "run", flag, target]) == 0

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = everything()
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (200, 200))"
    code = f"{limit}; from steptally.analysis.cli import main; exit(main())"
    command = [sys.executable, "-B", "-c", code, "report", "run", flag, target]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == f"steptally: {target} cannot be written: {os.strerror(errno.EFBIG)}.\n"
    assert everything() == before


def test_a_link_and_a_files_mode_outlive_the_write():
    Path("real").touch(0o600)
    os.symlink("real", "link")
    report("run").write_trace("link")
    assert Path("link").is_symlink()
    assert json.loads(Path("real").read_text())["traceEvents"]
    assert Path("real").stat().st_mode & 0o777 == 0o600


def test_a_named_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    writer = threading.Thread(target=report("run").write_trace, args=["pipe"], daemon=True)
    writer.start()
    assert json.loads(Path("pipe").read_text())["traceEvents"]
    writer.join()
    assert Path("pipe").is_fifo()
