"""Local SGD: four workers each train on five batches, and a coordinator averages their weights.

Five CPU processes talk through torch.distributed. Each has its own Tally, and all of them write to
one run folder, so the workers' phases appear under the coordinator's.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from steptally.adapters.torch import Tally
from steptally.analysis import Run, load

WORKERS, BATCH_SIZE, AVERAGE_EVERY, ROUNDS = 4, 10, 5, 3
FEATURES, CLASSES = 16, 3
COORDINATOR = 0


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))


def make_data(samples: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class is a cloud of points along an axis of its own."""
    labels = torch.randint(CLASSES, (samples,))
    return torch.randn(samples, FEATURES) + 3 * torch.eye(FEATURES)[labels], labels


def coordinate(out: Path, scratch: Path) -> None:
    torch.manual_seed(0)
    model, (held_out, answers) = make_model(), make_data(500)
    with Tally(model, out=out, verbose=False) as tally:
        with tally.phase("export"):
            torch.save(
                make_data(ROUNDS * WORKERS * AVERAGE_EVERY * BATCH_SIZE), scratch / "data.pt"
            )
        with tally.phase("count"):
            samples = len(torch.load(scratch / "data.pt", mmap=True)[1])
        with tally.phase("split"):
            splits = torch.randperm(samples).chunk(ROUNDS)

        for number, split in enumerate(splits, 1):
            with tally.phase("repartition"):
                for worker, share in enumerate(split.chunk(WORKERS), 1):
                    dist.send(share, worker)
            with tally.phase("broadcast"):
                weights = parameters_to_vector(model.parameters()).detach()
                dist.broadcast(weights, COORDINATOR)
            with tally.phase("fit"):
                dist.barrier()  # the workers start
                dist.barrier()  # and have all finished
            with tally.phase("aggregate"):
                dist.reduce(weights.zero_(), COORDINATOR)
            with tally.phase("process"), torch.no_grad():
                vector_to_parameters(weights / WORKERS, model.parameters())
                loss = nn.functional.cross_entropy(model(held_out), answers)
            print(f"round {number}: held-out loss {loss:.3f}", flush=True)


def work(out: Path, scratch: Path) -> None:
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    weights = parameters_to_vector(model.parameters()).detach()
    share = torch.zeros(AVERAGE_EVERY * BATCH_SIZE, dtype=torch.long)

    def data() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Goes through whichever share the coordinator has sent last."""
        features, labels = torch.load(scratch / "data.pt", mmap=True)
        while True:
            for indices in share.split(BATCH_SIZE):
                with tally.phase("data"):
                    batch = features[indices], labels[indices]
                yield batch

    # The coordinator is one of the job's processes, and trains on nothing.
    with Tally(model, optimizer, replicas=WORKERS, out=out) as tally:
        for batches in tally.rounds(data, rounds=ROUNDS, steps_per_round=AVERAGE_EVERY):
            dist.recv(share, COORDINATOR)
            dist.broadcast(weights, COORDINATOR)
            dist.barrier()
            with tally.phase("total", parent="fit"):
                with tally.phase("get model"):
                    vector_to_parameters(weights.clone(), model.parameters())
                for features, labels in batches:
                    with tally.phase("minibatch"):
                        loss = nn.functional.cross_entropy(model(features), labels)
                        loss.backward()
                        optimizer.step()
                        optimizer.zero_grad()
                    tally.log(loss=loss)
            dist.barrier()
            dist.reduce(parameters_to_vector(model.parameters()).detach(), COORDINATOR)


def process(rank: int, out: Path, scratch: Path) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = (scratch / "store").as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=1 + WORKERS)
    (coordinate if rank == COORDINATOR else work)(out, scratch)
    dist.destroy_process_group()


def main(arguments: Sequence[str] | None = None) -> Run:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path("runs", time.strftime("averaging-%Y%m%d-%H%M%S"))
    parser.add_argument("--out", type=Path, default=default, help="a new folder for the record")
    out = parser.parse_args(arguments).out
    with tempfile.TemporaryDirectory() as scratch:
        spawn(process, (out, Path(scratch)), nprocs=1 + WORKERS)
    run = load(out)
    print(run)
    return run


if __name__ == "__main__":
    main()
