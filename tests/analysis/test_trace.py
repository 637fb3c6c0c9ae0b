"""`write_trace`, held to the rules of Chrome's trace event format."""

import io
import itertools
import json
import tempfile
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steptally.analysis import report
from steptally.rows import Step
from support.records import span, steps, write

PHASES = {"data": 0.25, "forward": 0.75}


def events(run="run"):
    text = io.StringIO()
    report(run).write_trace(text)
    return json.loads(text.getvalue(), parse_constant=pytest.fail)["traceEvents"]


def tracks(every):
    """The slices under the names of their process and their track."""
    names = {(e["name"], e["pid"], e["tid"]): e["args"] for e in every if e["ph"] == "M"}
    found = defaultdict(list)
    for event in (event for event in every if event["ph"] == "X"):
        process = names["process_name", event["pid"], 0]["name"]
        found[process, names["thread_name", event["pid"], event["tid"]]["name"]].append(event)
    return found


def times(slices):
    return [(event["name"], event["ts"], event["dur"]) for event in slices]


def test_each_process_and_thread_has_its_tracks_in_microseconds_from_the_start():
    spans = [
        span("inner", 1.25, 1.5, "outer"),
        span("outer", 1.25, 1.75),
        span("fetch", 0.5, 1.5, thread="loader"),
        span("epoch", 0.5, 1.6, timer=True),
    ]
    write([*steps([PHASES] * 2), *spans], 0, 3, began=1000.5, process=7)
    write(steps([PHASES]), 2, 3, began=1000, process=7)
    first, second = "rank 0 (host0, pid 7, attempt 1)", "rank 2 (host1, pid 7, attempt 1)"
    assert {key: times(slices) for key, slices in tracks(events()).items()} == {
        (first, "MainThread: steps"): [("warmup", 500_000, 10**6), ("step", 1_500_000, 10**6)],
        (first, "MainThread: phases"): [
            ("outer", 1_750_000, 500_000),
            ("inner", 1_750_000, 250_000),
        ],
        (first, "MainThread: timers"): [("epoch", 1_000_000, 1_100_000)],
        (first, "loader: phases"): [("fetch", 1_000_000, 10**6)],
        (second, "MainThread: steps"): [("warmup", 0, 10**6)],
    }


def test_standard_phases_are_arguments_and_counters_since_they_have_no_place_in_time():
    write(steps([PHASES, {**PHASES, "pause": 2}], loss=0.5, samples=8))
    every = events()
    _, step = (event for event in every if event["ph"] == "X")
    assert step["dur"] == 3 * 10**6
    assert step["args"] == {"step": 2, "seconds": 1, "loss": 0.5, "samples": 8, **PHASES}
    assert [(e["ts"], e["args"]) for e in every if e["ph"] == "C"] == [(10**6, PHASES)]


@pytest.mark.parametrize(("loss", "shown"), [("nan", None), ("inf", "inf"), ("-inf", "-inf")])
def test_a_loss_that_is_not_finite_leaves_valid_json(loss, shown):
    write(steps([PHASES], loss=float(loss)))
    assert [e["args"].get("loss") for e in events() if e["ph"] == "X"] == [shown]


def test_a_step_with_no_times_has_no_slice():
    write([Step(1, 0)])
    assert {event["ph"] for event in events()} == {"M"}


def test_a_phase_from_before_the_start_has_no_negative_time():
    write([span("early", -2, 1, thread="loader"), *steps([PHASES])])
    slices = [event for event in events() if event["ph"] == "X"]
    assert sorted(times(slices)) == [("early", 0, 3 * 10**6), ("warmup", 2 * 10**6, 10**6)]


def test_names_stay_text():
    name = '"},{\\ é%s'
    write([span(name, 0, 1, parent=name, thread=name)])
    (((_, track), (event,)),) = tracks(events()).items()
    assert (track, event["name"], event["args"]["parent"]) == (f"{name}: phases", name, name)


def test_a_last_backslash_is_spelled_so_that_perfetto_finds_the_end_of_the_name():
    write([span("a\\", 0, 1)])
    text = io.StringIO()
    report("run").write_trace(text)
    assert '"name":"a\\u005c"' in text.getvalue()


def assert_all_there_and_nested(intervals):
    with tempfile.TemporaryDirectory() as run:
        write([span("x", start / 10, end / 10) for start, end in intervals], folder=run)
        found = tracks(events(run))
    spans = [[(e["ts"], e["ts"] + e["dur"]) for e in slices] for slices in found.values()]
    assert sorted(itertools.chain(*spans)) == sorted((a * 10**5, b * 10**5) for a, b in intervals)
    for track in spans:
        for (start, end), (later_start, later_end) in itertools.combinations(track, 2):
            assert start <= later_start
            assert later_start >= end or later_end <= end
    return len(found)


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 30), min_size=2, max_size=2).map(sorted), max_size=40))
def test_slices_on_one_track_nest_however_the_phases_overlap(intervals):
    assert_all_there_and_nested(intervals)


def test_overlapping_phases_take_no_more_tracks_than_run_at_once():
    assert assert_all_there_and_nested([(n, n + 20) for n in range(300)]) == 20
