"""Run on four ranks: one model under each of torch's ways to spread it."""

import importlib.util
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from steptally.adapters.torch.distributed import data_parallel_size, is_sharded, rank_store
from steptally.callbacks.guard import Guard
from support.ranks import collectives, report
from support.sharding import Parts, batch, counted, observe

FSDP1 = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))


def whole(wrap):
    parts = Parts()
    return observe(wrap(parts), parts.optimizer())


def nested(wrap, parts):
    for name, part in list(parts.named_children()):
        setattr(parts, name, wrap(part))
    return wrap(parts)


def split(parts, mesh):
    parallelize_module(parts.unet, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return parts


def checkpointed(parts):
    parts.unet = checkpoint_wrapper(parts.unet)
    return parts


def as_one_unit(parts, mesh):
    fully_shard(list(parts.unet), mesh=mesh)
    return fully_shard(parts, mesh=mesh)


def in_a_container():
    parts = Parts()
    wrapped = {name: DistributedDataParallel(getattr(parts, name)) for name in ("unet", "module")}
    model = nn.ModuleDict({"vae": parts.vae, **wrapped})

    def forward(x):
        return model["module"](model.unet(model.vae(x))).sum()

    return observe(model, parts.optimizer(), forward)


def under_fabric():
    from lightning.fabric import Fabric

    fabric, parts = Fabric(accelerator="cpu", devices=4, strategy="ddp"), Parts()
    fabric.launch()
    return observe(*fabric.setup(parts, parts.optimizer()), backward=fabric.backward)


def under_accelerate():
    from accelerate import Accelerator

    accelerator, parts = Accelerator(cpu=True), Parts()
    return observe(*accelerator.prepare(parts, parts.optimizer()), backward=accelerator.backward)


def models():
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    data, tensor = grid["data"], grid["tensor"]
    original = partial(FSDP1, use_orig_params=True)
    hybrid = partial(original, device_mesh=grid, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    wraps = {
        "plain": lambda parts: parts,
        "ddp": DistributedDataParallel,
        "ddp in pairs": partial(DistributedDataParallel, process_group=data.get_group()),
        "replicate": replicate,
        "fsdp1": original,
        "fsdp1 nested": partial(nested, original),
        "fsdp1 flat": partial(nested, FSDP1),
        "fsdp1 hybrid": partial(nested, hybrid),
        "fsdp1 checkpointed": lambda parts: nested(FSDP1, checkpointed(parts)),
        "fsdp2": partial(fully_shard, mesh=line),
        "fsdp2 nested": partial(nested, partial(fully_shard, mesh=line)),
        "fsdp2 to pairs": partial(nested, partial(fully_shard, mesh=line, reshard_after_forward=2)),
        "fsdp2 of a list": partial(as_one_unit, mesh=line),
        "hsdp": partial(nested, partial(fully_shard, mesh=grid)),
        "tensor": partial(split, mesh=line),
        "tensor in pairs": partial(split, mesh=tensor),
        "tensor and fsdp1": lambda parts: original(split(parts, tensor), device_mesh=data),
        "tensor and fsdp2": lambda parts: fully_shard(split(parts, tensor), mesh=data),
    }
    seen = {name: whole(wrap) for name, wrap in wraps.items()}
    seen["container"] = in_a_container()
    seen["fabric"] = under_fabric()
    seen["accelerate"] = under_accelerate()
    return seen


def small_layers():
    """Of 66 weights, so with padding, and with nothing on some ranks."""
    wraps = [FSDP1, partial(FSDP1, use_orig_params=True)]
    wraps.append(partial(fully_shard, mesh=init_device_mesh("cpu", (4,))))
    layers = [wrap(nn.Linear(32, 2)) for wrap in wraps]
    return [counted(layer, torch.optim.SGD(layer.parameters()))["trainable"] for layer in layers]


def fsdp1_edges():
    parts = Parts()
    model = nested(FSDP1, parts)
    optimizer = parts.optimizer()
    with FullyShardedDataParallel.summon_full_params(model):
        summoned = counted(model, optimizer)
    inner = Parts()
    FSDP1(inner, use_orig_params=True)
    return {"summoned": summoned, "inner": counted(inner, inner.optimizer())}


def replicated_over_tensor_parallel():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = replicate(split(Parts(), grid["tensor"]), device_mesh=grid["data"])
    model(batch())
    return [counted(model, model.optimizer()), data_parallel_size(model), is_sharded(model)]


def packed():
    """A layer in four bits, which FSDP can shard once they are stored as floats."""
    if importlib.util.find_spec("bitsandbytes") is None:
        return None
    from bitsandbytes.nn import Linear4bit

    mesh = init_device_mesh("cpu", (4,))
    wraps = [FSDP1, partial(FSDP1, use_orig_params=True), partial(fully_shard, mesh=mesh)]
    layer = partial(Linear4bit, 64, 100, bias=False, quant_storage=torch.float32)
    return [counted(wrap(layer().to("cpu")))["frozen"] for wrap in wraps]


def changed_under_fsdp2():
    """The weights that a step really moves, and the count, with one layer frozen after sharding."""
    parts = fully_shard(Parts(), mesh=init_device_mesh("cpu", (4,)))
    optimizer = parts.optimizer()
    parts.unet[0].requires_grad_(False)
    before = [param.full_tensor().clone() for param in parts.parameters()]
    parts(batch()).backward()
    optimizer.step()
    pairs = zip(before, parts.parameters(), strict=True)
    moved = sum(old.numel() for old, new in pairs if not torch.equal(old, new.full_tensor()))
    return [moved, counted(parts, optimizer)["trainable"]]


def settled():
    before, others = collectives(), rank_store(Guard())
    answers = [others.run_id(), others.run_id(), others.agree("numbers", (others.rank, None))]
    return {"answers": answers, "collectives": collectives() - before}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {
        "peers": settled(),
        "small layers": small_layers(),
        "fsdp1 edges": fsdp1_edges(),
        "changed": changed_under_fsdp2(),
        "localized": replicated_over_tensor_parallel(),
        "packed": packed(),
        "models": models(),
    }
    before = collectives()
    dist.barrier()
    report({**results, "a barrier": collectives() - before})
    dist.destroy_process_group()
