"""The tiny model in a hand-written loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from overhead_runs.pace import Pace, checked
from steptally.adapters.torch import Tally


def tiny_net() -> torch.nn.Module:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))


class _Ready(TensorDataset):
    """It has its batch at hand, since collating would be half of the step."""

    def __getitems__(self, indices: list[int]) -> tuple[torch.Tensor, ...]:
        return self.tensors

    def __len__(self) -> int:
        return 8000


def tiny_loader() -> DataLoader[Any]:
    """An epoch is 1,000 batches of 8."""
    return DataLoader(_Ready(torch.randn(8, 32), torch.randn(8, 2)), batch_size=8, collate_fn=list)


def _train(
    pace: Pace,
    net: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Any],
    log: Callable[..., None] | None = None,
) -> None:
    for inputs, targets in batches:
        pace.step()
        loss = torch.nn.functional.mse_loss(net(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if log is not None:
            log(loss=loss)


def bare(pace: Pace) -> None:
    net, epochs = tiny_net(), itertools.repeat(tiny_loader())
    batches = itertools.islice(itertools.chain.from_iterable(epochs), pace.steps)
    _train(pace, net, torch.optim.SGD(net.parameters(), lr=0.01), batches)


def tallied(pace: Pace) -> dict[str, Any]:
    net = tiny_net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with Tally(net, optimizer, steps=pace.steps) as tally:
        _train(pace, net, optimizer, tally.batches(tiny_loader()), tally.log)
    return checked(tally.summary(), pace.steps)
