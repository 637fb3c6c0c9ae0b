import json

import pytest

from steptally import EpochSampler
from support.ranks import run_script
from support.readers import csv_scalars, record_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    (printed,) = run_script("support.two_processes", folder).printed
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    return folder, printed, ranks


def test_every_rank_stops_on_the_same_step_with_global_totals(job):
    for rank in job[2]:
        for name, steps, samples in (("plain", 9, 36), ("samples", 8, 32)):
            run = rank[name]
            assert len(run["seen"]) == run["estimate"] == run["summary"]["steps"] == steps
            assert run["summary"]["samples"] == 2 * sum(map(len, run["seen"])) == samples
            assert run["summary"]["total_weights"] == 49


def test_rank_0_prints_and_logs_and_each_rank_writes_its_own_record(job):
    folder, printed, _ = job
    assert printed.count("steptally: parameters") == printed.count("steptally: 9 steps") == 1
    assert csv_scalars(folder)["tally/samples"] == {8: 36}
    (run,) = folder.glob("logs/*/*/steptally-runs/*")
    assert [len(record_rows(run, "step", f"rank{rank}-*")) for rank in range(2)] == [9, 9]


@pytest.mark.parametrize(
    "runs", [["unsharded"], ["sharded"], ["alone"], ["start", "rest"]], ids=str
)
def test_an_epoch_sampler_is_sharded_exactly_once(job, runs):
    for rank, results in enumerate(job[2]):
        sampler = EpochSampler(23, rank=rank, world_size=2)
        expected = list(sampler)
        sampler.set_epoch(1)
        expected += list(sampler)[:6]
        assert [i for run in runs for batch in results[run]["seen"] for i in batch] == expected
