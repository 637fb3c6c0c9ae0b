import itertools
import pickle
import random
import tracemalloc
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

from steptally import ConfigError, EpochSampler


def order(n, epoch=0, **options):
    sampler = EpochSampler(n, **options)
    sampler.set_epoch(epoch)
    return list(sampler)


@given(st.integers(1, 400), st.integers(0, 99), st.integers(0, 9))
def test_an_epoch_visits_each_sample_once(n, seed, epoch):
    assert sorted(order(n, epoch, seed=seed)) == list(range(n))


@given(st.integers(1, 100), st.integers(2, 9))
def test_ranks_take_turns_through_one_order_padded_to_equal_length(n, world_size):
    shares = [order(n, rank=rank, world_size=world_size) for rank in range(world_size)]
    turns = [index for turn in zip(*shares, strict=True) for index in turn]
    assert turns[:n] == order(n)
    assert n <= len(turns) < n + world_size
    assert len(EpochSampler(n, world_size=world_size)) == len(shares[0])


def test_each_seed_and_epoch_has_its_own_order():
    orders = {tuple(order(50, epoch, seed=seed)) for seed in range(5) for epoch in range(5)}
    assert len(orders) == 25


def test_the_order_is_fixed_for_good():
    """Checkpoints of earlier releases resume by this order."""
    assert order(10, epoch=1, seed=2) == [5, 0, 9, 7, 6, 8, 4, 1, 2, 3]


def test_all_orders_are_about_equally_likely():
    counts = Counter(tuple(order(4, epoch)) for epoch in range(2400))
    chi_squared = sum((counts[p] - 100) ** 2 / 100 for p in itertools.permutations(range(4)))
    assert chi_squared < 49.7  # the 99.9th percentile at 23 degrees of freedom


def test_a_fraction_is_spread_over_a_billion_samples_in_constant_memory():
    tracemalloc.start()
    head = Counter(index // 10**8 for index in itertools.islice(EpochSampler(10**9), 2000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50_000
    assert sum((head[tenth] - 200) ** 2 / 200 for tenth in range(10)) < 27.9  # 99.9%, at 9


@pytest.mark.parametrize(("workers", "batch_size"), [(0, 5), (2, 5), (2, None)])
def test_a_loader_resumes_mid_epoch_and_then_makes_whole_passes(workers, batch_size):
    sampler = EpochSampler(40)
    loader = DataLoader(range(40), batch_size, sampler=sampler, num_workers=workers)
    sampler.set_epoch(3, start=15)
    sampler.set_epoch(3)
    for expected in (order(40, 3)[15:], order(40, 3)):
        assert torch.hstack([torch.as_tensor(batch) for batch in loader]).tolist() == expected


def test_a_new_epoch_drops_the_skip():
    sampler = EpochSampler(10)
    sampler.set_epoch(1, start=4)
    sampler.set_epoch(2)
    assert list(sampler) == order(10, 2)


def test_a_sharded_sampler_is_known_to_torch_as_one_also_after_pickling():
    sampler = EpochSampler(11, rank=1, world_size=2)
    sampler.set_epoch(4)
    copy = pickle.loads(pickle.dumps(sampler))
    assert isinstance(copy, DistributedSampler)
    assert list(copy) == list(sampler)


def test_global_random_state_is_left_alone():
    before = random.getstate(), torch.get_rng_state().tolist()
    order(100)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("options", [{"n": 0}, {"n": 5, "rank": 2, "world_size": 2}, {"n": 2.5}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ConfigError, match="Pass"):
        EpochSampler(**options)
