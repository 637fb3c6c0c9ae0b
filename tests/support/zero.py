"""Run on two ranks: DeepSpeed on the CPU, by itself and under Lightning."""

import deepspeed
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from steptally.adapters.torch import Tally
from support.loop_ranks import QUIET, SAMPLES
from support.loops import Plain
from support.ranks import report
from support.sharding import Parts, counted, observe
from support.strategies import fit, tally, with_and_without
from support.training import Net, loader


def config(stage, **more):
    # Small sub-groups, so that stage 3 cuts each param group into several.
    zero = {"stage": stage, "sub_group_size": 10, "stage3_param_persistence_threshold": 0}
    zero |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    basics = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}
    return {**basics, "zero_optimization": zero, **more}


def by_itself(stage, dtype=torch.float32, **more):
    parts = Parts()
    own = parts.optimizer()
    engine, optimizer, *_ = deepspeed.initialize(
        model=parts, optimizer=own, config=config(stage, **more)
    )
    seen = observe(engine, optimizer, lambda x: engine(x.to(dtype)), engine.backward, engine.step)
    halves = [counted(engine, own), counted(parts, optimizer)]
    return {**seen, "half wrapped": halves, "unwrapped": counted(parts, own) if stage else None}


def in_a_loop(stage):
    """The engine accumulates, on across the end of an epoch of five batches."""
    model = Plain()
    optimizer = torch.optim.SGD(
        [
            {"params": model.body.parameters(), "lr": 0.1},
            {"params": model.head.parameters(), "lr": 0.01},
        ]
    )
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=config(stage, gradient_accumulation_steps=2)
    )
    with Tally(engine, optimizer, samples=SAMPLES, **QUIET) as ours:
        for batch in ours.batches(loader(10)):
            assert ours.should_step == engine.is_gradient_accumulation_boundary()
            engine.backward(engine(*batch))
            engine.step()
    return {"summary": ours.summary(), "updates": engine.global_steps}


class DeepSpeedOnCPU(DeepSpeedStrategy):
    """Without the places where Lightning takes a GPU for granted."""

    def __init__(self, stage):
        super().__init__(config=config(stage), process_group_backend="gloo")

    @property
    def root_device(self):
        return torch.device("cpu", 0)  # DeepSpeed is handed its index

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def accumulating(samples, **budget):
    """With the number of updates that the engine really made."""
    strategy = DeepSpeedOnCPU(2)
    limit = {} if budget else {"max_epochs": 2}
    options = {"strategy": strategy, "accumulate_grad_batches": 2, **limit}
    run = fit(Net(), loader(samples), tally(**budget), **options)
    return {**run, "updates": strategy.deepspeed_engine.global_steps}


if __name__ == "__main__":
    # Its shared-memory collectives take a minute to compile, and would go uncounted.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.distributed.init_process_group("gloo")
    deepspeed.init_distributed("gloo")
    bf16 = {"dtype": torch.bfloat16, "bf16": {"enabled": True}}
    engines = {f"stage {stage}": by_itself(stage) for stage in range(4)}
    engines["bf16"] = by_itself(0, **bf16)
    engines["bf16 stage 1"] = by_itself(1, **bf16, data_types={"grad_accum_dtype": "fp32"})
    fits = {
        stage: with_and_without(Net, lambda stage=stage: DeepSpeedOnCPU(stage), f"zero{stage}")
        for stage in (1, 2, 3)
    }
    accumulation = {
        "even": accumulating(24, epochs=1.5),
        "within": accumulating(20, steps=2),
        "beyond": accumulating(20, epochs=2),
        "measured": accumulating(20),
    }
    loops = {stage: in_a_loop(stage) for stage in (1, 2, 3)}
    report({"loops": loops, "engines": engines, "fits": fits, "accumulation": accumulation})
    torch.distributed.barrier()
