"""A run record, read back as phases, events and steps."""

import dataclasses
import json
import math
import tracemalloc
from pathlib import Path

import pytest
from pytest import approx

from steptally import ParamCount
from steptally.analysis import AnalysisError, load
from steptally.analysis.runs.record_file import RecordFile
from steptally.callbacks.timers import Timers
from steptally.record import RecordWriter
from steptally.rows import Compilation, DevicePeak, End, Note, Start, Step
from support.records import span, steps, write
from support.scripted import Loop, in_thread

WORK = {"data": 1, "compute": 3}


def labels(run):
    return [
        line[: line.index("  ", len(line) - len(line.lstrip()))] for line in str(run).split("\n")
    ]


def test_an_ordinary_run_shows_where_the_time_went_with_the_means_of_its_summary():
    loop = Loop(record=RecordWriter("logs/version_0/steptally-runs/id", "id"))
    loop.batch(load=5)
    with loop.recorder.span("validation", pause=True):
        loop.device.launch(30)
    loop.device.synchronize()
    summary = loop.run(load=1.5)
    run = load("logs")
    assert str(run).split("\n") == [
        "tally/warmup      1 event   1 process        6.00 s total      6.00 s mean",
        "tally/step       11 events  1 process        17.5 s total      1.59 s mean",
        "  tally/data     11 events  1 process        6.50 s total     0.591 s mean",
        "  tally/compute  11 events  1 process        11.0 s total      1.00 s mean",
        "  tally/other    11 events  1 process    0.000000 s total  0.000000 s mean",
        "validation        1 event   1 process        30.0 s total      30.0 s mean  pause",
    ]
    assert sum(event.time for event in run.events("tally/data")) / 11 == summary["time/data"]
    assert (run.user_phases, run.pauses, run.notes) == (set(), {"validation"}, ())
    assert [step.step for step in run.steps[0]] == list(range(1, 13))


def test_the_users_names_come_back_exactly_even_where_ours_are_the_same():
    loop = Loop(record=RecordWriter("run", "id"))
    timer = Timers(lambda: loop.recorder)("job")
    timer.start()
    with loop.recorder.span("step"), loop.recorder.span("data"):
        in_thread(loop.recorder.span("decode", parent="data")(lambda: None))
    timer.stop()
    loop.run()
    run = load("run")
    assert (run.user_phases, run.timers) == ({"step", "data", "decode"}, {"job"})
    assert (run.nesting["step"], run.nesting["data"]) == (("data",), ("decode",))
    assert [event.thread for event in run.events("decode")] == ["loader"]
    assert len(labels(run)) == len(run.phases) and run.events("never") == ()


def test_processes_line_up_and_nest_under_each_other():
    write([span("broadcast", 1, 2), span("fit", 2, 9)], world_size=3)
    for rank, began in ((1, 1003), (2, 1001)):
        rows = [span("minibatch", n, n + 1, "total") for n in (2, 3)] + [span("total", 1, 5, "fit")]
        write(rows, rank, world_size=3, began=began)
    run = load("run")
    assert run.ranks == (0, 1, 2) and run.steps == {0: (), 1: (), 2: ()}
    assert run.nesting == {None: ("broadcast", "fit"), "fit": ("total",), "total": ("minibatch",)}
    first, second = run.events("total")
    assert dataclasses.astuple(first) == (
        *("total", "fit", "phase", 1002, 1006, 4),
        *("host1", 102, "MainThread", 2, 1),
    )
    assert (second.rank, second.start) == (1, 1004)
    assert labels(run) == ["broadcast", "fit", "  total", "    minibatch"]
    assert "4 events  2 processes  4.00 s total  1.00 s mean" in str(run).split("\n")[-1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.time = 0


def test_a_name_has_one_line_though_it_is_under_two_parents_itself_or_a_circle():
    pairs = [("a", None), ("b", None), ("x", "a"), ("x", "b"), ("x", "x"), ("p", "q"), ("q", "p")]
    pairs += [("leaf", "orphan"), ("orphan", "gone")]
    write([span(name, n, n + 1, parent) for n, (name, parent) in enumerate(pairs)])
    run = load("run")
    assert labels(run) == ["a", "  x", "b", "orphan", "  leaf", "p", "  q"]
    assert run.nesting["a"] == run.nesting["b"] == run.nesting["x"] == ("x",)
    assert "also under b, x" in str(run) and "mean  under gone" in str(run)
    assert len(run.notes) == 1 and "'gone' is a parent with no event" in run.notes[0]


def test_names_and_notes_stay_printable():
    name = "étape\n\x1b[2J"
    write([span(name, 0, 1, parent=name), Note("two\nlines")])
    run = load("run")
    assert run.phases == {name} and run.notes == ("two\\nlines",)
    assert str(run).isprintable() and str(run).startswith("étape\\n\\x1b[2J ")


def test_repeated_steps_and_their_phases_go_to_the_later_attempt():
    def attempt(first, count):
        rows = steps([WORK] * count, first, user_phases={"encode": 1})
        return rows + [span("encode", row.start + 1, row.start + 2) for row in rows]

    write([*attempt(1, 5), span("checkpoint", 12, 13, pause=True)], end=False)
    write(attempt(4, 3), began=2000, process=7)
    run = load("run")
    assert [step.step for step in run.steps[0]] == [1, 2, 3, 4, 5, 6]
    assert [event.attempt for event in run.events("encode")] == [1, 1, 1, 2, 2, 2]
    assert len(run.events("checkpoint")) == 1
    assert run.notes == (
        "attempt 2 replaces 2 of the steps of attempt 1.",
        "attempt 1 has no end: it was killed, or is still running.",
    )


def test_the_tenth_attempt_is_later_than_the_ninth():
    for attempt in range(1, 11):
        write(steps([WORK], loss=attempt), began=100 * attempt)
    assert [step.loss for step in load("run").steps[0]] == [10]


def test_processes_that_share_a_rank_at_once_do_not_replace_each_other():
    for process in (1, 2, 3):
        write(steps([WORK] * 3), began=1000 + process, process=process)
    run = load("run")
    assert len(run.events("tally/step")) == 6
    assert len(run.notes) == 1 and "same rank at once" in run.notes[0]


def test_a_missing_rank_is_noted_and_one_file_can_be_read_alone():
    write([Note("everywhere")], rank=0, world_size=3)
    file = write([Note("everywhere"), End(False)], rank=2, world_size=3, end=False)
    missing, everywhere, failed = load("run").notes
    assert "no file was read for rank 1," in missing
    assert (everywhere, failed) == ("everywhere", "rank 2: attempt 1 ended with an exception.")
    assert load(file).ranks == (2,) and "ranks 0, 1," in load(file).notes[0]


def test_a_file_cut_at_any_byte_opens_with_the_whole_rows_before_the_cut():
    write([], rank=0, world_size=2)
    file = write(steps([WORK] * 2), rank=1, world_size=2)
    whole = file.read_bytes()
    for size in range(len(whole) - 1):
        file.write_bytes(whole[:size])
        run = load("run")
        lines = whole[: size + 1].count(b"\n")
        assert len(run.steps.get(1, ())) == max(lines - 2, 0) and run.notes
        torn = lines and b"\n" not in whole[size - 1 : size + 1]
        assert any(f"middle of line {lines + 1}" in note for note in run.notes) == bool(torn)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (b'{"kind":"step","st', "not JSON"),
        (b"\x00" * 40, "not JSON"),
        (b'{"kind":"note","text":"\xff"}', "UTF-8"),
        (b"[1]", "no kind"),
        (b'{"kind":"span","name":"a","pause":false}', "missing required field `start`"),
        (b'{"kind":"weights","trainable":1,"frozen":0}', "missing required field `groups`"),
        (b'{"kind":"step","step":"2","axis":1}', "expected `int`, got `str` - at `..step`"),
        (b'{"kind":"step","step":2,"axis":1,"phases":{"data":null}}', "got `null` - at `..phases"),
        (b'{"kind":"step","step":2,"axis":1,"flags":"warmup"}', "expected `array`"),
        (b'{"kind":"step","step":2,"axis":1,"time":"nan"}', "got `str` - at `..time`"),
        (b'{"kind":"step","step":2,"axis":1,"time":NaN}', "at `..time`"),
        (b'{"kind":"step","step":2,"axis":1,"samples":1%s}' % (b"0" * 400), "at `..samples`"),
        (b'{"kind":"step","step":2,"axis":1,"loss":"high"}', "at `..loss`"),
        (b'{"kind":"note","text":"a"}{"kind":"note","text":"b"}', "not JSON"),
        (b'{"kind":"header"}', "files have been joined"),
    ],
)
def test_a_corrupt_line_is_refused_with_its_file_and_number(line, why):
    file = write(steps([WORK] * 3))
    lines = file.read_bytes().split(b"\n")
    file.write_bytes(b"\n".join([*lines[:3], line, *lines[4:]]))
    with pytest.raises(AnalysisError, match=f"rank0-attempt1.jsonl, line 4, .*{why}"):
        load("run")


def test_each_wrong_path_gets_its_own_message():
    Path("empty").mkdir()
    Path("metrics.csv").write_text("step,loss")
    Path("blank.jsonl").touch()
    for folder in ("logs/a", "logs/b"):
        newer = write([], folder=folder)
    newer.write_text('{"kind":"header","format":2}\n')
    for path, message in {
        "nowhere": "nowhere does not exist",
        "empty": "empty holds no run record",
        "logs": "logs holds 2 runs. Pass one of them, such as logs.a, logs.b",
        "metrics.csv": "metrics.csv, line 1, does not begin a run record",
        "blank.jsonl": "holds no rows",
        "logs/b": "is in format 2, .* Upgrade",
    }.items():
        with pytest.raises(AnalysisError, match=message):
            load(path)


def test_every_row_is_read_back_as_it_was_written():
    rows = [
        Start(step=5, samples=None, tokens=None),
        ParamCount(9, 2, {"dense": 9}, ("head.bias",)),
        DevicePeak("bfloat16", 989.4, "listed", "H100"),
        Compilation(1, "step", 2.5),
        Step(1, 0, ("warmup",), loss=math.inf, learning_rates={"a": -math.inf}, wait=0.5),
        span("a", 0, 1, thread="loader", timer=True),
        Note("text"),
    ]
    assert list(RecordFile(write(rows)).rows()) == [Start(wall_time=1000), *rows, End(True)]


def test_an_editors_changes_and_a_later_releases_additions_are_passed_over():
    file = write(steps([WORK] * 3))
    before = load(file)
    rows = [{**json.loads(line), "new": 1} for line in file.read_text().splitlines()]
    lines = [*map(json.dumps, rows), "", '{"kind": "new"}']
    file.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    after = load(file)
    assert (after.steps, str(after), after.notes) == (before.steps, str(before), ())


def test_the_row_reader_keeps_no_row():
    file = write(steps([WORK] * 100_000))
    tracemalloc.start()
    total = sum(row.time for row in RecordFile(file).rows() if isinstance(row, Step))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == approx(400_000) and peak < file.stat().st_size / 5
