"""DeepSpeed on two real CPU processes. These fail when a name of its that we read moves."""

import importlib.util

import pytest

from support import strategies
from support.ranks import launch
from support.sharding import COUNT, assert_whole

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        importlib.util.find_spec("deepspeed") is None,
        reason="DeepSpeed is not installed; CONTRIBUTING.md has the command",
    ),
]
ENGINES = ["stage 0", "bf16", "stage 1", "stage 2", "stage 3", "bf16 stage 1"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    env = {"DS_ACCELERATOR": "cpu", "TRITON_CACHE_DIR": str(folder)}
    return launch("support.zero", 2, folder, env=env).results


@pytest.mark.parametrize("name", ENGINES)
def test_every_rank_counts_the_whole_model_at_any_moment_without_a_collective(ranks, name):
    for rank in ranks:
        assert_whole(rank["engines"][name], [2, True, True])


@pytest.mark.parametrize("name", ENGINES)
def test_either_the_engine_or_its_optimizer_is_enough(ranks, name):
    assert [rank["engines"][name]["half wrapped"] for rank in ranks] == [[COUNT, COUNT]] * 2


@pytest.mark.parametrize("name", ENGINES[2:])
def test_with_neither_the_count_is_an_error_and_not_that_of_a_shard(ranks, name):
    assert all("deepspeed.initialize" in rank["engines"][name]["unwrapped"] for rank in ranks)


@pytest.mark.parametrize("stage", "123")
def test_a_trainer_has_the_count_and_the_budget_of_one_process(ranks, stage):
    for rank in ranks:
        strategies.assert_same_as_one_process(rank["fits"][stage], replicas=2)
        strategies.assert_no_gradient_norm(rank["fits"][stage])
        strategies.assert_resumes(rank["fits"][stage])


@pytest.mark.parametrize("stage", "123")
def test_a_tally_adds_no_collective_and_changes_no_loss(ranks, stage):
    for rank in ranks:
        strategies.assert_harmless(rank["fits"][stage])


@pytest.mark.parametrize(("name", "steps"), [("even", 5), ("within", 2)])
def test_steps_are_the_engines_updates_under_accumulation(ranks, name, steps):
    for run in (rank["accumulation"][name] for rank in ranks):
        assert run["summary"]["steps"] == run["updates"] == steps
        assert run["warnings"] == []


def test_accumulation_across_epochs_is_an_error_under_a_budget_and_a_warning_without(ranks):
    for runs in (rank["accumulation"] for rank in ranks):
        assert "multiple of accumulate_grad_batches=2" in runs["beyond"]["error"]
        assert runs["beyond"]["batches"] == []
        (warning,) = runs["measured"]["warnings"]
        assert "drift apart" in warning
        assert (runs["measured"]["summary"]["steps"], runs["measured"]["updates"]) == (4, 5)


@pytest.mark.parametrize("stage", "123")
def test_a_hand_written_loop_has_the_count_and_follows_the_engines_accumulation(ranks, stage):
    for run in (rank["loops"][stage] for rank in ranks):
        summary = run["summary"]
        assert summary["total_weights"] == strategies.WEIGHTS
        assert (summary["learning_rate/body"], summary["learning_rate/head"]) == (0.1, 0.01)
        assert (summary["steps"], run["updates"], summary["samples"]) == (7, 7, 56)
