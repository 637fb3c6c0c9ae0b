"""A small torch model and its data, in which each part of a step takes a known virtual time.

The times are multiples of 1/64 s, so their sums are exact in any order.
"""

import torch
from torch import nn

TICK = 1 / 64
LENGTH, VOCABULARY = 6, 16


class Texts(torch.utils.data.Dataset):
    def __init__(self, time, size):
        self.time, self.size = time, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.time.sleep(TICK * (1 + index % 3))
        return {"input_ids": (index * torch.arange(1, LENGTH + 1)) % VOCABULARY}


class TimedModel(nn.Module):
    """A frozen embedding under two trained layers. Its weights need no random numbers."""

    def __init__(self, time):
        super().__init__()
        self.time = time
        self.embedding = nn.Embedding(VOCABULARY, 4).requires_grad_(False)
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)
        for weight in self.parameters():
            weight.data = torch.arange(1.0, weight.numel() + 1).sin().view_as(weight)

    def forward(self, input_ids):
        self.time.sleep(8 * TICK)
        hidden = self.body(self.embedding(input_ids)).tanh()
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.time.sleep(16 * TICK))
        return {"loss": (self.head(hidden) - 1).square().mean()}

    def optimizer(self):
        """It has one group with a name and one without, at different rates."""
        groups = [
            {"params": self.body.parameters()},
            {"params": self.head.parameters(), "lr": 2**-8, "name": "top"},
        ]
        optimizer = TimedSGD(groups, lr=2**-7)
        optimizer.time = self.time
        return optimizer


class TimedSGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        self.time.sleep(4 * TICK)
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * weight.grad
        return loss


def own_work(tally, time, step):
    """A script's own work in some steps: nested phases, a timer, and a pause inside a phase."""
    if step % 12 == 3:
        tally.timer("chores").start()
        with tally.phase("prepare"):
            time.sleep(TICK)
            with tally.phase("data"):
                time.sleep(2 * TICK)
            if step % 24 == 3:
                with tally.pause("sample"):
                    time.sleep(1)
        tally.timer("chores").stop()
