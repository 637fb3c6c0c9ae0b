"""One model and one budget under each strategy, on four real processes."""

import pytest

from steptally.analysis import load
from support import strategies
from support.ranks import launch
from support.training import Net, loader, trainer

pytestmark = pytest.mark.slow

#: The data-parallel and tensor-parallel sizes.
SIZES = {
    "ddp": (4, 1),
    "fsdp1": (4, 1),
    "fsdp1-flat": (4, 1),
    "fsdp2": (4, 1),
    "tensor": (1, 4),
    "fsdp2-tensor": (2, 2),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return launch("support.strategies", 4, tmp_path_factory.mktemp("strategies"), timeout=600)


@pytest.fixture
def ranks(job):
    return job.results


def test_one_process_sets_the_figures_that_every_strategy_must_match():
    tally = strategies.tally(samples=strategies.SAMPLES)
    trainer(tally).fit(Net(), loader(40))
    found = [tally.summary()[name] for name in ("total_weights", "samples", "flops_per_step")]
    assert found == [strategies.WEIGHTS, strategies.SAMPLES, strategies.net_flops(2)]


@pytest.mark.parametrize("name", SIZES)
def test_the_count_is_the_same_and_the_budget_within_one_global_step(ranks, name):
    for rank in ranks:
        strategies.assert_same_as_one_process(rank[name], *SIZES[name])


@pytest.mark.parametrize("name", SIZES)
def test_samples_is_the_number_that_the_ranks_really_saw_between_them(ranks, name):
    runs = [rank[name]["measured"] for rank in ranks]
    steps = zip(*(run["batches"] for run in runs), strict=True)
    distinct = sum(len({index for batch in step for index in batch}) for step in steps)
    assert [run["summary"]["samples"] for run in runs] == [distinct] * 4


@pytest.mark.parametrize("name", SIZES)
def test_a_tally_adds_no_collective_and_changes_no_loss(ranks, name):
    for rank in ranks:
        strategies.assert_harmless(rank[name])


@pytest.mark.parametrize("name", [name for name in SIZES if name != "ddp"])
def test_gradient_norm_is_absent_with_a_note_where_gradients_are_shards(ranks, name):
    for rank in ranks:
        strategies.assert_no_gradient_norm(rank[name])


@pytest.mark.parametrize("name", [name for name in SIZES if not name.startswith("fsdp1")])
def test_a_resumed_run_ends_where_an_unbroken_one_does(ranks, name):
    for rank in ranks:
        strategies.assert_resumes(rank[name])


def test_gradient_norm_under_ddp_is_the_same_on_every_rank(ranks):
    (norm,) = {rank["ddp"]["measured"]["summary"]["gradient_norm"] for rank in ranks}
    assert norm > 0


def test_two_epochs_of_1000_samples_in_batches_of_10_on_4_processes_are_50_steps(ranks):
    for run in (rank["two epochs"] for rank in ranks):
        assert len(run["batches"]) == run["summary"]["steps"] == 50
        assert run["summary"]["samples"] == 2000


@pytest.mark.parametrize("phase", ["backward", "other"])
def test_the_record_tells_which_rank_the_others_waited_for(job, phase):
    slow = load(job.folder / phase).waited_for()
    assert (slow.rank, slow.phase) == (2, phase)
