import csv
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.optim import SGD

from steptally import ConfigError, TallyWarning
from steptally.adapters.torch import count_params
from support import ROOT
from support.training import changed_weights, snapshot


def parts(**sizes):
    return nn.ModuleDict({name: nn.Linear(n, 1, bias=False) for name, n in sizes.items()})


def test_groups_have_their_own_name_or_that_of_their_modules():
    model = parts(unet=10, text_encoder=20, head=3, vae=5)
    model.vae.requires_grad_(False)
    first = SGD([{"params": model.unet.parameters()}, {"params": [model.head.weight], "name": "h"}])
    count = count_params(model, first, SGD(model.text_encoder.parameters()))
    assert count.groups == {"unet": 10, "h": 3, "text_encoder": 20}
    assert (count.trainable, count.frozen, count.total) == (33, 5, 38)


def test_a_frozen_tensor_in_a_group_is_neither_counted_nor_named():
    model = parts(unet=10, vae=5, text_encoder=20)
    model.vae.requires_grad_(False)
    count = count_params(model, [SGD(model.parameters(), lr=0.0)])
    assert (count.groups, count.frozen) == ({"text_encoder-unet": 30}, 5)


def test_groups_inside_one_module_get_distinct_names():
    model = nn.ModuleDict({"net": parts(encoder=3, decoder=4)})
    split = SGD([{"params": part.parameters()} for part in model.net.values()])
    assert count_params(model, split).groups == {"net.encoder": 3, "net.decoder": 4}
    model = nn.ModuleDict({"net": nn.Linear(3, 2)})
    decay = SGD([{"params": [model.net.weight]}, {"params": [model.net.bias]}])
    assert count_params(model, decay).groups == {"net": 6, "net_2": 2}


def test_repeated_own_names_lose_no_group():
    model = parts(a=1, b=2, c=4)
    named = [{"params": model[part].parameters(), "name": "a"} for part in "bc"]
    count = count_params(model, SGD([{"params": model.a.parameters()}, *named]))
    assert sorted(count.groups.values()) == [1, 2, 4]
    assert count.groups["a"] == 2


def test_names_do_not_change_under_torch_compile():
    model = parts(unet=10)
    assert count_params(torch.compile(model), SGD(model.parameters())).groups == {"unet": 10}


def test_wrappers_stay_out_of_names_and_a_submodule_called_module_stays_in():
    model = nn.ModuleDict({"net": nn.DataParallel(torch.compile(parts(module=3, head=4)))})
    inner = model.net.module._orig_mod
    split = SGD([{"params": part.parameters()} for part in inner.values()])
    assert count_params(model, split).groups == {"net.module": 3, "net.head": 4}
    assert count_params(model.net, split).groups == {"module": 3, "head": 4}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_count_once_and_buffers_not_at_all(device):
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4), nn.Linear(4, 10, bias=False))
    model[2].weight = model[0].weight
    assert count_params(model, SGD(model.parameters())).total == 40 + 8


def test_a_tensor_in_two_optimizers_counts_once():
    model = parts(shared=10, a=1, b=2)
    optimizers = [SGD([model.shared.weight, model[own].weight]) for own in "ab"]
    count = count_params(model, *optimizers)
    assert (count.trainable, count.groups) == (13, {"a-shared": 11, "b-shared": 12})


def test_an_optimized_tensor_outside_the_model_is_trainable():
    model = parts(a=3)
    count = count_params(model, SGD([model.a.weight, nn.Parameter(torch.ones(2))]))
    assert (count.trainable, count.frozen) == (5, 0)


def test_lora_counts_the_tensors_that_really_change():
    base = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3))
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["0", "1"]))
    optimizer, before = SGD(model.parameters(), lr=0.1), snapshot(model)
    for _ in range(2):
        model(torch.ones(1, 6)).sum().backward()
        optimizer.step()
    count = count_params(model, optimizer)
    assert count.trainable == changed_weights(before, model) == 2 * (6 + 5 + 5 + 3)
    assert count.frozen == 35 + 18


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_4_bit_weights_count_at_their_logical_size(storage):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(100, 100, bias=False, quant_storage=storage).to("cpu")
    assert layer.weight.numel() <= 5_000
    assert count_params(layer).frozen == 10_000


def test_parameters_in_no_optimizer_are_frozen_and_named():
    model = parts(unet=10, text_encoder=20)
    with pytest.warns(TallyWarning, match="no optimizer.*text_encoder.weight"):
        count = count_params(model, SGD(model.unet.parameters()))
    assert (count.trainable, count.frozen) == (10, 20)


def test_an_optimizer_orphaned_by_to_empty_trains_nothing():
    with torch.device("meta"):
        model = parts(unet=10)
    optimizer = SGD(model.parameters())
    model.to_empty(device="cpu")
    with pytest.warns(TallyWarning, match="unet.weight"):
        count = count_params(model, optimizer)
    assert (count.trainable, count.total) == (0, 10)


def test_what_cannot_be_counted_is_an_error_with_the_fix():
    with pytest.raises(ConfigError, match="Run one batch"):
        count_params(nn.LazyLinear(2))
    with pytest.raises(ConfigError, match="where an optimizer belongs"):
        count_params(parts(a=1), parts(b=1))


@pytest.mark.parametrize("name", ["sd15_unet", "sd15_unet_lora_r4_trainable"])
def test_the_full_size_unet_has_its_published_count(name):
    from diffusers import UNet2DConditionModel

    path = ROOT.parent / "shared" / "data" / "models.csv"
    if not path.exists():
        pytest.skip("the reference counts in ../shared/data are not here")
    row = next(r for r in csv.DictReader(path.read_text().splitlines()) if r["model"] == name)
    config = json.loads(row["config"])
    lora = config.pop("_lora", None)
    with torch.device("meta"):
        unet = UNet2DConditionModel(**config)
        if lora:
            unet = get_peft_model(unet, LoraConfig(**lora))
    assert count_params(unet, SGD(unet.parameters())).trainable == int(row["parameters"])
