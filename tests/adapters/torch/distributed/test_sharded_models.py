"""Real processes. These also fail when a name in distributed/private.py moves."""

import importlib
import subprocess
import sys

import pytest

from steptally.adapters.torch.distributed import private, rank_store
from steptally.callbacks.guard import Guard
from support.ranks import launch
from support.sharding import COUNT, assert_whole

pytestmark = pytest.mark.slow

#: The data-parallel size, whether the ranks step together, and whether gradients are shards.
LAYOUTS = {
    "plain": [4, False, False],
    "ddp": [4, True, False],
    "ddp in pairs": [2, True, False],
    "replicate": [4, True, False],
    "container": [4, True, False],
    "fabric": [4, True, False],
    "accelerate": [4, True, False],
    "fsdp1": [4, True, True],
    "fsdp1 nested": [4, True, True],
    "fsdp1 flat": [4, True, True],
    "fsdp1 hybrid": [4, True, True],
    "fsdp1 checkpointed": [4, True, True],
    "fsdp2": [4, True, True],
    "fsdp2 nested": [4, True, True],
    "fsdp2 to pairs": [4, True, True],
    "fsdp2 of a list": [4, True, True],
    "hsdp": [4, True, True],
    "tensor": [1, True, True],
    "tensor in pairs": [2, True, True],
    "tensor and fsdp1": [2, True, True],
    "tensor and fsdp2": [2, True, True],
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch("support.sharded_models", 4, tmp_path_factory.mktemp("sharded")).results


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_rank_counts_the_whole_model_at_any_moment_without_a_collective(ranks, name):
    for rank in ranks:
        assert_whole(rank["models"][name], LAYOUTS[name])
        assert rank["a barrier"] == 1  # so a collective would have shown


def test_a_sharded_linear_layer_has_66_weights_on_every_rank(ranks):
    assert [rank["small layers"] for rank in ranks] == [[32 * 2 + 2] * 3] * 4


def test_trainable_is_what_a_sharded_step_really_changes(ranks):
    expected = COUNT["trainable"] - (4 * 8 + 8)
    assert [rank["changed"] for rank in ranks] == [[expected, expected]] * 4


def test_summoned_parameters_count_once(ranks):
    assert [rank["fsdp1 edges"]["summoned"] for rank in ranks] == [COUNT] * 4


def test_a_module_without_its_fsdp1_wrapper_is_an_error_and_not_a_local_count(ranks):
    assert all("Pass the wrapper" in rank["fsdp1 edges"]["inner"] for rank in ranks)


def test_ddp_over_tensor_parallel_layers_is_an_error_and_not_a_local_count(ranks):
    for count, *layout in (rank["localized"] for rank in ranks):
        assert "DDP replaces tensor-parallel parameters" in count
        assert layout == [2, True]


def test_sharded_4_bit_weights_count_at_their_logical_size(ranks):
    if ranks[0]["packed"] is None:
        pytest.skip("bitsandbytes is not installed")
    assert [rank["packed"] for rank in ranks] == [[64 * 100] * 3] * 4


def test_ranks_settle_ids_and_numbers_through_the_store(ranks):
    first, second, heard = ranks[0]["peers"]["answers"]
    assert first != second
    assert heard == [[rank, None] for rank in range(4)]
    assert [r["peers"] for r in ranks] == [{**ranks[0]["peers"], "collectives": 0}] * 4


def test_without_a_process_group_there_is_one_process():
    alone = rank_store(Guard())
    assert (alone.rank, alone.size, alone.agree("numbers", (3,))) == (0, 1, [(3,)])


def test_torchs_classes_are_where_we_look_for_them():
    for module, name in private.CLASSES.values():
        if module.startswith("torch."):
            assert isinstance(getattr(importlib.import_module(module), name), type)


def test_counting_imports_none_of_the_engines():
    code = f"""
import sys, torch
from steptally.adapters.torch import count_params
count_params(torch.nn.Linear(1, 1).requires_grad_(False))
print([module for module, _ in {list(private.CLASSES.values())} if module in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
