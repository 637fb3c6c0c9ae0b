"""Forks of a run, and other runs in its log folder, leave its files alone."""

from pathlib import Path

import pytest

from steptally.analysis import load
from support.children import (
    Child,
    in_child,
    in_step_with_others,
    with_a_fork_that_exits,
    with_forked_workers,
)
from support.readers import csv_scalars, record_rows
from support.scripts import STEPS, in_adapters

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fork_server")]


def assert_one_whole_run(folder, file="rank0-*.jsonl"):
    rows = record_rows(folder, file=file)
    assert [row["step"] for row in rows if row["kind"] == "step"] == list(range(1, STEPS + 1))
    assert [row["completed"] for row in rows if row["kind"] == "end"] == [True]


@in_adapters()
def test_forked_workers_that_use_the_tally_write_nothing_and_change_nothing(kind):
    outcome, bare_weights = in_child(with_forked_workers, kind)
    assert (outcome.batches, outcome.weights, outcome.warnings) == (STEPS, bare_weights, [])
    assert_one_whole_run(".")
    assert not {"decode", "wait", "read"} & load(".").phases
    assert list(csv_scalars(".")["tally/samples"].values()) == outcome.logged == [10, 20, 30]


@in_adapters()
def test_a_fork_that_exits_does_not_end_its_parents_record(kind, bare_weights):
    outcome = in_child(with_a_fork_that_exits, kind)
    assert (outcome.batches, outcome.weights, outcome.warnings) == (STEPS, bare_weights, [])
    assert_one_whole_run(".")
    assert list(csv_scalars(".")["tally/samples"].values()) == outcome.logged == [10, 20, 30]


def side_by_side(kind, **options):
    """Two processes take their steps in turn. Returns their ids."""
    with (
        Child(in_step_with_others, kind, options) as first,
        Child(in_step_with_others, kind, options) as second,
    ):
        for batches in range(STEPS):
            assert [first.receive(), second.receive()] == [batches] * 2
            first.send("go")
            second.send("go")
        assert [first.receive().warnings, second.receive().warnings] == [[], []]
    return {first.process.pid, second.process.pid}


@in_adapters()
def test_two_runs_at_once_in_one_log_folder_have_a_folder_each(kind):
    processes = side_by_side(kind, loggers=["csv"])
    folders = list(Path().glob("**/steptally-runs/*"))
    assert {record_rows(folder, "header")[0]["process"] for folder in folders} == processes
    for folder in folders:
        assert_one_whole_run(folder)
        assert list(csv_scalars(folder)["tally/samples"].values()) == [10, 20, 30]


@in_adapters("torch")
def test_two_runs_at_once_with_one_out_have_a_file_each_and_the_reader_says_so(kind):
    side_by_side(kind, out="run")
    for attempt in (1, 2):
        assert_one_whole_run("run", f"rank0-attempt{attempt}.jsonl")
    assert any("as the same rank at once" in note for note in load("run").notes)
