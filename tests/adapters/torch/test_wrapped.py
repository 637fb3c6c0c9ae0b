"""One process under Fabric and under Accelerate. test_processes.py has several."""

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin
from torch.utils.data import DataLoader

from steptally import ConfigError, EpochSampler
from steptally.adapters.torch import Tally
from support.loops import WEIGHTS, plain, run, train_accelerated
from support.training import Stream, loader, same_weights

QUIET = {"out": False, "verbose": False}
SAME = ["steps", "samples", "epoch", "total_weights", "flops_per_step"]


def sampled():
    return loader(22, sampler=EpochSampler(22))


def with_fabric(data, precision=None, **options):
    fabric = lightning.Fabric(accelerator="cpu", precision=precision)
    bare, optimizer = plain()
    model, optimizer = fabric.setup(bare, optimizer)
    with Tally(model, optimizer, **options, **QUIET) as tally:
        for batch in tally.batches(fabric.setup_dataloaders(data)):
            with fabric.no_backward_sync(model, enabled=not tally.should_step):
                loss = model(*batch)
                fabric.backward(loss)
            tally.log(loss=loss)
            if tally.should_step:
                optimizer.step()
                optimizer.zero_grad()
    return tally.summary(), bare


def with_accelerate(accelerator, data, prepare_data=True, **options):
    """The loop is Accelerate's usual one. Returns also whether each batch updated."""
    model, optimizer = accelerator.prepare(*plain())
    data = accelerator.prepare(data) if prepare_data else data
    with Tally(model, optimizer, **options, **QUIET) as tally:
        updated = train_accelerated(tally, accelerator, model, optimizer, tally.batches(data))
    return tally.summary(), model, updated


def test_fabric_trains_and_counts_as_a_bare_loop_does():
    expected, _, bare = run(sampled(), epochs=2.2, accumulate=4)
    summary, model = with_fabric(sampled(), epochs=2.2, accumulate=4)
    assert same_weights(model, bare) and model.seen == bare.seen
    assert summary.keys() == expected.keys()
    assert [summary[name] for name in [*SAME, "loss"]] == [expected[n] for n in [*SAME, "loss"]]


def test_fabrics_loader_resumes_in_the_right_epoch():
    _, updates, bare = run(sampled(), samples=60, accumulate=4)
    summary, model = with_fabric(sampled(), samples=60, accumulate=4, start_step=4)
    assert model.seen == bare.seen[sum(updates[:4]) :]
    assert summary["samples"] == len(bare.samples)


def test_fabrics_mixed_precision_is_counted_in_its_dtype():
    summary, _ = with_fabric(loader(), "bf16-mixed", steps=3)
    assert any("bf16 peak" in note for note in summary["notes"])


def test_accelerates_accumulation_is_found_and_its_loop_needs_no_edit():
    expected, updates, bare = run(sampled(), epochs=2.2, accumulate=4)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    summary, model, updated = with_accelerate(accelerator, sampled(), epochs=2.2)
    assert model.seen == bare.seen and sum(updated) == len(updates)
    assert summary.keys() == expected.keys() - {"loss"}
    assert [summary[name] for name in SAME] == [expected[name] for name in SAME]
    assert summary["total_weights"] == WEIGHTS


@pytest.mark.parametrize("why", ["the loader is not prepared", "it is told to"])
def test_where_accelerate_accumulates_across_epochs_the_steps_do_too(why):
    plugin = GradientAccumulationPlugin(4, sync_with_dataloader=why != "it is told to")
    accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
    summary, _, updated = with_accelerate(accelerator, loader(10), why == "it is told to", epochs=3)
    assert (summary["steps"], updated) == (4, [False, False, False, True] * 4)


def test_accelerate_ends_the_last_step_of_a_stream_with_its_last_batch():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    _, _, updated = with_accelerate(accelerator, DataLoader(Stream(10), 2), steps=4)
    assert updated == [False, False, True, False, True] * 2


@pytest.mark.parametrize("data", [sampled, lambda: loader(22)], ids=["sampler", "in order"])
def test_accelerates_own_checkpoint_resumes_the_tally(data):
    def attempt(resume):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
        model, optimizer, prepared = accelerator.prepare(*plain(), data())
        with Tally(model, optimizer, epochs=2.5, **QUIET) as tally:
            accelerator.register_for_checkpointing(tally)
            if resume:
                accelerator.load_state("saved")
            for batch in tally.batches(prepared):
                with accelerator.accumulate(model):
                    accelerator.backward(model(*batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if tally.should_step and tally.step == 4:
                    accelerator.save_state("saved")
        return tally.summary(), model

    (whole, unbroken), (summary, resumed) = attempt(False), attempt(True)
    assert resumed.seen == unbroken.seen[11 + 4 :]
    assert (summary["steps"], summary["samples"]) == (8, whole["samples"])


def test_an_accumulation_that_contradicts_accelerates_is_an_error():
    model, optimizer = Accelerator(cpu=True, gradient_accumulation_steps=4).prepare(*plain())
    with pytest.raises(ConfigError, match="gradient_accumulation_steps is 4"):
        Tally(model, optimizer, accumulate=2)


def test_an_optimizer_with_no_hooks_still_gives_steps_and_counts():
    class Bare:
        def __init__(self, params):
            self.param_groups = [{"params": list(params), "lr": 0.5}]

    model = torch.nn.Linear(4, 1)
    with Tally(model, Bare(model.parameters()), steps=3, **QUIET) as tally:
        for _, x in tally.batches(loader()):
            model(x).sum().backward()
    assert [tally.summary()[n] for n in ("steps", "total_weights", "learning_rate")] == [3, 5, 0.5]
