"""After SIGKILL the record opens, and has every step that ended a few seconds before."""

import signal
import time
from pathlib import Path

import pytest

from steptally.analysis import load
from support.children import Child, stuck
from support.scripts import InJax, InTorch, in_adapters

pytestmark = pytest.mark.slow

FEW_SECONDS = 5


def steps_written():
    return sum(path.read_text().count('"kind":"step"') for path in Path().rglob("rank0-*.jsonl"))


@in_adapters()
@pytest.mark.parametrize(("place", "batches"), [("step", 9), ("validation", 10)])
def test_a_kill_in_a_long_wait_after_quick_steps(kind, place, batches, fork_server):
    # A loop's pause lies within a step, which has yet to end.
    steps = batches - (place == "validation" and kind in (InTorch, InJax))
    options = {"sync": "step"} if kind is InJax else {}  # or some steps may still be queued
    with Child(stuck, kind, place, batches, options) as child:
        assert child.receive() == "stuck"
        deadline = time.monotonic() + FEW_SECONDS
        while steps_written() < steps and time.monotonic() < deadline:
            time.sleep(0.05)
    assert child.process.exitcode == -signal.SIGKILL
    run = load(".")
    assert [row.step for row in run.steps[0]] == list(range(1, steps + 1))
    assert any("killed" in note for note in run.notes)
