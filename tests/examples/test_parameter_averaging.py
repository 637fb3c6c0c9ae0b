import os
import re
import subprocess
import sys

import pytest

from steptally.analysis import load
from support import ROOT

pytestmark = pytest.mark.slow

#: The events of each phase, and the processes behind them.
COORDINATOR = dict.fromkeys(["export", "count", "split"], (1, 1)) | dict.fromkeys(
    ["repartition", "broadcast", "fit", "aggregate", "process"], (3, 1)
)
WORKERS = {"total": (12, 4), "get model": (12, 4), "data": (60, 4), "minibatch": (60, 4)}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("averaging")
    command = [sys.executable, ROOT / "examples/parameter_averaging.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return load(folder), done.stdout


def test_each_phase_has_its_exact_events_and_processes(job):
    run, _ = job
    found = {
        name: (len(run.events(name)), len({(e.host, e.process) for e in run.events(name)}))
        for name in run.user_phases
    }
    assert found == COORDINATOR | WORKERS
    assert {event.rank for name in COORDINATOR for event in run.events(name)} == {0}
    assert {event.rank for name in WORKERS for event in run.events(name)} == {1, 2, 3, 4}
    processes = {event.process for name in found for event in run.events(name)}
    assert len(processes - {os.getpid()}) == 5


def test_the_workers_phases_lie_under_the_coordinators(job):
    run, printed = job
    assert set(COORDINATOR) <= set(run.nesting[None])
    assert run.nesting["fit"] == ("total",)
    assert run.nesting["total"][:2] == ("get model", "data") and "minibatch" in run.nesting["total"]
    totals = run.events("total")
    for number, fit in enumerate(run.events("fit")):
        middles = [(e.start + e.end) / 2 for e in totals[4 * number : 4 * number + 4]]
        assert all(fit.start < middle < fit.end for middle in middles)
    assert re.search(r"^fit .*\n  total .*\n    get model ", printed, re.MULTILINE)


def test_each_worker_takes_fifteen_steps_and_the_average_learns(job):
    run, printed = job
    assert {rank: len(run.steps[rank]) for rank in run.ranks} == {0: 0, 1: 15, 2: 15, 3: 15, 4: 15}
    losses = [float(loss) for loss in re.findall(r"held-out loss (\S+)", printed)]
    assert len(losses) == 3 and losses[2] < 0.6 * losses[0]
