"""A small real model, and the hand-written loops that train it."""

import torch
from torch import nn

#: (4 * 8 + 8) + (8 * 1 + 1)
WEIGHTS = 49


class Plain(nn.Module):
    """The network of `support.training.Net`, with no Lightning. It notes the samples it sees."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)
        self.seen = []

    def forward(self, index, x):
        self.seen.append(index.tolist())
        return (
            self.head(nn.functional.dropout(nn.functional.silu(self.body(x)), 0.1)).square().mean()
        )

    @property
    def samples(self):
        return [index for batch in self.seen for index in batch]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)


def plain():
    model = Plain()
    return model, sgd(model)


def train(tally, model, optimizer, batches):
    """Returns the number of batches behind each update."""
    updates = [0]
    for batch in batches:
        loss = model(*batch)
        loss.backward()
        updates[-1] += 1
        if tally.should_step:
            optimizer.step()
            optimizer.zero_grad()
            updates.append(0)
        tally.log(loss=loss)
    return updates[:-1]


def run(data, **options):
    """Returns the summary, the batches behind each update, and the model."""
    from steptally.adapters.torch import Tally

    model, optimizer = plain()
    with Tally(model, optimizer, **{"out": False, "verbose": False, **options}) as tally:
        updates = train(tally, model, optimizer, tally.batches(data))
    return tally.summary(), updates, model


def train_accelerated(tally, accelerator, model, optimizer, batches):
    """Accelerate's usual loop. Returns whether each batch updated."""
    updated = []
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(*batch))
            optimizer.step()
            optimizer.zero_grad()
        assert tally.should_step == accelerator.sync_gradients
        updated.append(accelerator.sync_gradients)
    return updated
