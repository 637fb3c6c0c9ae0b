from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steptally import ConfigError, step_budget


@pytest.mark.parametrize(
    ("epochs", "options", "steps"),
    [
        (1.2, {"batches_per_epoch": 50}, 60),
        (0.07, {"batches_per_epoch": 100}, 7),
        (1.1, {"batches_per_epoch": 50}, 55),
        (np.float32(1.1), {"batches_per_epoch": np.int64(50)}, 55),
        (Decimal("0.07"), {"batches_per_epoch": 100}, 7),
        (Fraction(1, 3), {"batches_per_epoch": 9}, 3),
        (1e-9, {"batches_per_epoch": 10}, 1),
        (1, {"dataset_size": 260, "batch_size": 16, "accumulate": 2}, 9),
        (1.5, {"batches_per_epoch": 8, "accumulate": 2}, 6),
        (0.5, {"batches_per_epoch": 8, "accumulate": 2}, 2),
        (2, {"dataset_size": 1000, "batch_size": 10, "world_size": 4}, 50),
        (0.5, {"dataset_size": 1000, "batch_size": 8, "world_size": 2}, 32),
        (0.5, {"dataset_size": 1000, "batch_size": 8, "world_size": 2, "drop_last": True}, 31),
        (3, {"batches_per_epoch": 5, "accumulate": 2}, 9),
        (3, {"batches_per_epoch": 5, "accumulate": 2, "carry": True}, 8),
    ],
)
def test_known_budgets(epochs, options, steps):
    assert step_budget(epochs, **options) == steps


@given(st.integers(1, 900), st.integers(1, 300), st.integers(1, 9))
def test_budget_is_the_first_step_that_covers_the_epochs(hundredths, batches, accumulate):
    per_epoch = len(range(0, batches, accumulate))
    steps = step_budget(hundredths / 100, batches_per_epoch=batches, accumulate=accumulate)
    assert 100 * (steps - 1) < hundredths * per_epoch <= 100 * steps


@given(st.integers(20, 200), st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_an_epoch_is_as_long_as_a_real_distributed_loader(n, batch_size, world_size, drop_last):
    from torch.utils.data import DataLoader, DistributedSampler

    sampler = DistributedSampler(range(n), world_size, rank=0)
    real = DataLoader(range(n), batch_size, sampler=sampler, drop_last=drop_last)
    sizes = {"dataset_size": n, "batch_size": batch_size, "world_size": world_size}
    assert step_budget(1, **sizes, drop_last=drop_last) == len(real)


@pytest.mark.parametrize("epochs", [0, -1, float("nan"), float("inf"), True, "1.2", None])
def test_bad_epochs_are_named(epochs):
    with pytest.raises(ConfigError, match=f"epochs={epochs!r} .* Pass"):
        step_budget(epochs, batches_per_epoch=10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs the length"),
        ({"dataset_size": 10}, "with batch_size="),
        ({"dataset_size": 10, "batch_size": 2, "batches_per_epoch": 5}, "only one"),
        ({"batches_per_epoch": 2.5}, "batches_per_epoch=2.5"),
        ({"batches_per_epoch": 5, "accumulate": 0}, "accumulate=0"),
        ({"dataset_size": 3, "batch_size": 8, "drop_last": True}, "an epoch is empty"),
    ],
)
def test_bad_lengths_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        step_budget(1, **options)
