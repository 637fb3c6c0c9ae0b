"""Run as a script: several fits on two CPU processes. Each rank writes down what it saw."""

import json
import os
from pathlib import Path

import torch
from lightning.pytorch.loggers import CSVLogger

from steptally import EpochSampler
from steptally.adapters.lightning import Tally
from support.training import Net, loader, trainer


class Estimating(Net):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def fit(data, tally=None, ckpt_path=None, save=None, **options):
    model = Estimating()
    fitter = trainer(*[tally] if tally else [], strategy="ddp", devices=2, **options)
    fitter.fit(model, data, ckpt_path=ckpt_path)
    if save:
        fitter.save_checkpoint(save)
    return {"seen": model.seen, "estimate": model.estimate, "summary": tally and tally.summary()}


def sampled(**shard):
    return loader(23, sampler=EpochSampler(23, **shard))


def quiet(**budget):
    return Tally(**budget, out=False, verbose=False)


if __name__ == "__main__":
    rank = int(os.environ.get("LOCAL_RANK", 0))
    results = {
        "plain": fit(loader(23), Tally(epochs=1.5), logger=CSVLogger("logs")),
        "samples": fit(loader(23), quiet(samples=30)),
        "unsharded": fit(sampled(), quiet(epochs=1.5)),
        "sharded": fit(sampled(rank=rank, world_size=2), quiet(epochs=1.5)),
        "alone": fit(sampled(rank=rank, world_size=2), max_steps=9),
        "start": fit(sampled(), quiet(epochs=0.5), save="start.ckpt"),
        "rest": fit(sampled(), quiet(epochs=1.5), ckpt_path="start.ckpt"),
    }
    Path(f"rank{rank}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
