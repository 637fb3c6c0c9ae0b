"""Fits `Net` under a strategy, and says what a rank saw. As a script, on four ranks: each one."""

import time
import warnings

import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from steptally import ConfigError, TallyWarning
from steptally.adapters.lightning import Tally
from support.ranks import collectives, report
from support.training import Net, loader, trainer

WEIGHTS = (4 * 8 + 8) + (8 * 1 + 1)
SAMPLES = 50


def net_flops(batch, split=1):
    """Two for each multiply-add. The body's input needs no gradient, and the head's does."""
    return 2 * batch * (2 * 4 * 8 + 3 * 8 * 1) // split


def tally(**options):
    return Tally(**{"out": False, "verbose": False, "peak_tflops": 1, **options})


def fit(model, data, *callbacks, ckpt_path=None, save=None, **options):
    """The summary is the first callback's, if that is a Tally."""
    fitter = trainer(*callbacks, devices=torch.distributed.get_world_size(), **options)
    before, seen = collectives(), {"error": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TallyWarning)
        try:
            fitter.fit(model, data, ckpt_path=ckpt_path)
        except ConfigError as error:
            seen["error"] = str(error)
    seen["collectives"] = collectives() - before
    seen["warnings"] = [str(w.message) for w in caught if w.category is TallyWarning]
    if callbacks and isinstance(callbacks[0], Tally):
        seen["summary"] = callbacks[0].summary()
    if save:
        fitter.save_checkpoint(save)
    return {**seen, "batches": model.seen, "losses": model.losses}


def with_and_without(make_model, make_strategy, name):
    """A run to the budget of samples; the same steps with no Tally; and the run in two halves."""

    def run(*callbacks, **options):
        return fit(make_model(), loader(40), *callbacks, strategy=make_strategy(), **options)

    measured = run(tally(samples=SAMPLES, gradient_norm=True))
    bare = run(max_steps=len(measured["batches"]))
    if name.startswith("fsdp1"):  # on a CPU, torch crashes as it gathers FSDP1's checkpoint
        return {"measured": measured, "bare": bare}
    run(tally(samples=SAMPLES // 2), save=f"{name}.ckpt")
    resumed = run(tally(samples=SAMPLES), ckpt_path=f"{name}.ckpt")
    return {"measured": measured, "bare": bare, "resumed": resumed}


def assert_same_as_one_process(runs, replicas, split=1):
    """In a test: the count, the budget and the totals, for batches of 2 on each of `replicas`."""
    measured, summary = runs["measured"], runs["measured"]["summary"]
    assert (measured["error"], measured["warnings"]) == (None, [])
    weights = [summary[name] for name in ("total_weights", "weights/body-head", "frozen_weights")]
    assert weights == [WEIGHTS, WEIGHTS, 0]
    global_step = 2 * replicas
    assert summary["steps"] == len(measured["batches"])
    assert summary["samples"] == summary["steps"] * global_step
    assert SAMPLES <= summary["samples"] < SAMPLES + global_step
    assert abs(summary["samples_per_second"] * summary["step_time"] - global_step) < 1e-6
    assert summary["flops_per_step"] == net_flops(2, split)
    assert summary["flops/body"] + summary["flops/head"] == summary["flops_per_step"]
    assert summary["learning_rate"] == 0.01


def assert_resumes(runs):
    unbroken, resumed = runs["measured"], runs["resumed"]
    assert 0 < len(resumed["batches"]) < len(unbroken["batches"])
    for name in ("steps", "samples", "total_weights"):
        assert resumed["summary"][name] == unbroken["summary"][name]


def assert_harmless(runs):
    measured, bare = runs["measured"], runs["bare"]
    assert measured["collectives"] == bare["collectives"] > len(bare["batches"])
    assert measured["losses"] == bare["losses"]


def assert_no_gradient_norm(runs):
    summary = runs["measured"]["summary"]
    assert "gradient_norm" not in summary
    assert any(note.startswith("gradient_norm is absent") for note in summary["notes"])


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses its own class without a GPU, and gives FSDP a device's index."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class Lagging(Net):
    """Rank 2 is slow in one place."""

    def __init__(self, phase):
        super().__init__()
        self.phase = phase
        self.body.weight.register_hook(lambda _: self.lag("backward"))

    def lag(self, phase):
        time.sleep(0.1 * (self.global_rank == 2 and phase == self.phase))

    def on_train_batch_end(self, *_):
        self.lag("other")


class Parallel(Net):
    def configure_model(self):
        data, tensor = self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"]
        if tensor.size() > 1:
            parallelize_module(self, tensor, {"body": ColwiseParallel(), "head": RowwiseParallel()})
        if data.size() > 1:
            fully_shard(self.body, mesh=data)
            fully_shard(self.head, mesh=data)


STRATEGIES = {
    "ddp": (Net, lambda: "ddp"),
    "fsdp1": (Net, FSDPOnCPU),
    "fsdp1-flat": (Net, lambda: FSDPOnCPU(use_orig_params=False)),
    "fsdp2": (Parallel, lambda: ModelParallelStrategy(4, 1)),
    "tensor": (Parallel, lambda: ModelParallelStrategy(1, 4)),
    "fsdp2-tensor": (Parallel, lambda: ModelParallelStrategy(2, 2)),
}


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    results = {name: with_and_without(*makers, name) for name, makers in STRATEGIES.items()}
    results["two epochs"] = fit(Net(), loader(1000, 10), tally(epochs=2), strategy="ddp")
    for phase in ("backward", "other"):
        fit(Lagging(phase), loader(200), tally(steps=20, out=phase), strategy="ddp")
    report(results)
    torch.distributed.barrier()
