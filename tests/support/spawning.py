"""Run as a script: fits whose workers Lightning spawns or forks, and what the parent then has."""

import copy
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
from lightning.pytorch import Callback
from torch import nn

from steptally.adapters.lightning import EpochBudget, ParamCounter, StepTimer, ThroughputMeter
from support.ranks import rendezvous
from support.strategies import SAMPLES, tally
from support.training import Net, loader, trainer

GROUPS = 1500


class Witness(Callback):
    """Writes down the summary as rank 0 has it."""

    def __init__(self, shell):
        self.shell = shell

    def teardown(self, trainer, pl_module, stage):
        if trainer.is_global_zero:
            Path("worker.txt").write_text(repr(self.shell.summary()))


class ManyGroups(Net):
    """More than a pipe holds."""

    def __init__(self):
        super().__init__()
        self.spare = nn.ParameterList(torch.zeros(1) for _ in range(GROUPS))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + torch.cat(list(self.spare)).sum()

    def configure_optimizers(self):
        groups = [{"params": [p], "name": f"{name:_<60}"} for name, p in self.named_parameters()]
        return torch.optim.SGD(groups)


def fit(strategy, *shells, model=None, **options):
    fitter = trainer(*shells, Witness(shells[0]), strategy=strategy, devices=2, **options)
    with rendezvous() as address, mock.patch.dict(os.environ, address):
        fitter.fit(model or Net(), loader(40))
    return {
        "summaries": [shell.summary() for shell in shells],
        "exact": [repr(shell.summary()) == Path("worker.txt").read_text() for shell in shells],
        "callback_metrics": {key: value.item() for key, value in fitter.callback_metrics.items()},
    }


def parts():
    quiet = {"out": False, "verbose": False}
    shells = [kind(**quiet) for kind in (ParamCounter, StepTimer, ThroughputMeter)]
    return [*shells, EpochBudget(samples=SAMPLES, **quiet)]


if __name__ == "__main__":
    results = {"spawn": fit("ddp_spawn", tally(samples=SAMPLES), *parts()[:3])}
    original = tally(samples=SAMPLES, out="forked")
    results["fork"] = fit("ddp_fork", copy.deepcopy(original))
    results["original"] = original.summary()
    for shell in parts():
        results[type(shell).__name__] = fit("ddp_fork", shell, max_steps=13)
    results["many groups"] = fit("ddp_fork", tally(steps=2), model=ManyGroups())
    results["left behind"] = [path.name for path in Path(tempfile.gettempdir()).glob("steptally-*")]
    Path("parent.json").write_text(json.dumps(results))
