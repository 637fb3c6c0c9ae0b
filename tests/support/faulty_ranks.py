"""Run on four ranks: each scenario leaves a record in a folder of its name."""

import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from steptally.adapters.torch import Tally
from support.ranks import collectives, report

SLOW_RANK, DELAY = 2, 0.2


class Net(torch.nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Linear(32, 32)
        self.spare = torch.nn.Linear(4, 4) if spare else None

    def forward(self, x):
        return self.body(x.to(self.body.weight.dtype)).float().square().mean()


def dawdle(seconds):
    time.sleep(seconds * (dist.get_rank() == SLOW_RANK))


def batches(delay, steps=10):
    for _ in range(steps):
        dawdle(delay)
        yield torch.randn(8, 32)


def train(model, optimizer, data, delay=0.0):
    """Returns the collectives that it made."""
    before = collectives()
    for batch in data:
        dawdle(delay)
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return collectives() - before


def measured(name, model, loading=0.0, computing=0.0, steps=10):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with Tally(model, optimizer, out=name, verbose=False, peak_tflops=1) as tally:
        return train(model, optimizer, tally.batches(batches(loading, steps)), computing)


def stalling(name):
    net = Net(spare=True).bfloat16()
    if name == "ddp":
        return DistributedDataParallel(net, find_unused_parameters=True)
    if name == "fsdp1":
        return FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
    return fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    measured("data", DistributedDataParallel(Net()), loading=DELAY)
    measured("forward", DistributedDataParallel(Net()), computing=DELAY)
    counts = {}
    for name in ("ddp", "fsdp1", "fsdp2"):
        bare = stalling(name)
        counts[name] = [
            train(bare, torch.optim.AdamW(bare.parameters(), 1e-5), batches(0)),
            measured(name, stalling(name)),
        ]
    report(counts)
    dist.destroy_process_group()
