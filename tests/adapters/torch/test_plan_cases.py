"""Inputs that other tools got wrong, put to `plan`."""

import pytest
import torch
from torch import nn

from steptally import ConfigError
from steptally.adapters.torch import plan


def planned(**options):
    model = nn.Linear(32, 2)
    return plan(model, torch.optim.SGD(model.parameters()), **options).summary()


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"epochs": 1.2, "batches_per_epoch": 50}, 60),
        ({"epochs": 1, "dataset_size": 260, "batch_size": 16, "accumulate": 2}, 9),
        ({"epochs": 1.5, "batches_per_epoch": 8, "accumulate": 2}, 6),
        ({"epochs": 0.5, "batches_per_epoch": 8, "accumulate": 2}, 2),
        ({"epochs": 2, "dataset_size": 1000, "batch_size": 10, "world_size": 4}, 50),
    ],
)
def test_the_step_budget(options, steps):
    assert planned(**options)["steps"] == steps


def test_two_optimizers_share_one_budget():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in model]
    assert plan(model, *optimizers, steps=1000).summary()["steps"] == 1000


def test_4_bit_weights_count_at_their_logical_size_and_take_their_packed_bytes():
    bnb = pytest.importorskip("bitsandbytes")
    summary = plan(bnb.nn.Linear4bit(100, 100, bias=False).to("cpu")).summary()
    assert summary["frozen_weights"] == 10_000
    assert 5_000 <= summary["memory/weights"] < 10_000


def test_attention_counts_and_an_h100_nvl_has_its_dense_peak():
    summary = planned(
        loss=lambda x: nn.functional.scaled_dot_product_attention(x, x, x).sum(),
        batch=torch.empty(1, 12, 64, 64, dtype=torch.bfloat16),
        device="NVIDIA H100 NVL",
    )
    assert summary["flops_per_step"] == 12_582_912
    assert 12_582_912 / summary["least_step_time"] == pytest.approx(835.5e12)


def test_a_device_in_no_table_borrows_no_peak():
    with pytest.raises(ConfigError, match="not in the table of peaks"):
        planned(device="NVIDIA A10G")
