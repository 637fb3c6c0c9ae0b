import json
import math

import pytest

from support.ranks import run_script
from support.readers import record_rows
from support.spawning import GROUPS
from support.strategies import SAMPLES, WEIGHTS, net_flops

pytestmark = pytest.mark.slow

STEPS = math.ceil(SAMPLES / 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spawn")
    run_script("support.spawning", folder, env={"TMPDIR": str(folder)})
    return folder


@pytest.fixture(scope="module")
def parent(folder):
    return json.loads((folder / "parent.json").read_text())


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_the_parent_has_exactly_the_summary_of_rank_0(parent, method):
    assert all(parent[method]["exact"])
    for summary in parent[method]["summaries"]:
        counts = [summary[name] for name in ("steps", "samples", "total_weights")]
        assert counts == [STEPS, 4 * STEPS, WEIGHTS]
        assert all(type(count) is int for count in counts)
        assert summary["flops_per_step"] == net_flops(2)
        assert summary["notes"]


@pytest.mark.parametrize(
    ("callback", "metric"),
    [
        ("ParamCounter", "total_weights"),
        ("StepTimer", "step_time"),
        ("ThroughputMeter", "samples_per_second"),
        ("EpochBudget", "progress"),
    ],
)
def test_each_callback_alone_gets_its_summary_back(parent, callback, metric):
    (summary,) = parent[callback]["summaries"]
    assert parent[callback]["exact"] == [True]
    assert summary["steps"] == STEPS
    assert summary[metric] > 0


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_callback_metrics_has_the_metrics_and_nothing_else(parent, method):
    shown, summary = parent[method]["callback_metrics"], parent[method]["summaries"][0]
    assert shown["tally/total_weights"] == WEIGHTS
    assert set(shown) <= {f"tally/{name}" for name in summary}


def test_a_copy_of_a_callback_gets_the_summary_and_its_original_does_not(parent):
    assert parent["original"]["steps"] == 0


def test_more_metrics_than_a_pipe_holds_arrive_and_hang_nothing(parent):
    run = parent["many groups"]
    assert run["exact"] == [True]
    assert sum(name.startswith("weights/") for name in run["summaries"][0]) == GROUPS + 4
    assert run["callback_metrics"]["tally/total_weights"] == WEIGHTS + GROUPS


def test_each_worker_writes_its_record_and_no_other_file_is_left(parent, folder):
    steps = [len(record_rows(folder / "forked", "step", f"rank{rank}-*")) for rank in range(2)]
    assert steps == [STEPS, STEPS]
    assert parent["left behind"] == []
