import json
import threading
import time
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch import nn

from steptally.adapters import lightning
from steptally.adapters.torch import Tally
from steptally.analysis import report
from support import training
from support.devices import AsyncDevice
from support.loops import WEIGHTS, Plain, plain, run, sgd, train
from support.readers import Logged, csv_scalars, record_rows
from support.training import changed_weights, loader, snapshot

QUIET = {"out": False, "verbose": False}
#: Per sample: both layers forward and for their weights, and the head for its input.
FLOPS = 2 * (2 * (4 * 8 + 8) + 8)


class Slow:
    """Data, a model and an optimizer that take 1, 2, 4 and 8 seconds of `spend`'s time."""

    def __init__(self, spend, load=None):
        self.load = load or spend
        self.model, self.spend = Plain(), spend
        self.model.body.register_forward_hook(lambda *_: spend(2))
        self.model.body.weight.register_hook(lambda _: spend(4))

        class Optimizer(torch.optim.SGD):
            def step(self, closure=None):
                spend(8)
                return super().step(closure)

        self.optimizer = Optimizer(self.model.parameters(), lr=0.01)

    def __len__(self):
        return 8

    def __iter__(self):
        for batch in loader(16):
            self.load(1)
            yield batch


def times(summary):
    return {k.removeprefix("time/"): v for k, v in summary.items() if k.startswith("time/")}


def test_each_second_of_an_unedited_loop_is_in_its_phase(virtual_time):
    slow = Slow(virtual_time.sleep)
    with Tally(slow.model, slow.optimizer, epochs=2, accumulate=2, **QUIET) as tally:
        for batch in tally.batches(slow):
            train(tally, slow.model, slow.optimizer, [batch])
            virtual_time.sleep(16)
    summary = tally.summary()
    assert times(summary) == {"data": 2, "forward": 4, "backward": 8, "optimizer": 8, "other": 32}
    assert (summary["step_time"], summary["warmup_time"]) == (54, 54)
    assert summary["samples_per_second"] == approx(4 / 54)
    assert any("time/transfer is absent" in note for note in summary["notes"])


def test_a_phase_named_transfer_is_the_standard_one(virtual_time):
    slow = Slow(virtual_time.sleep)
    with Tally(slow.model, slow.optimizer, **QUIET) as tally:
        for batch in tally.batches(slow):
            with tally.phase("transfer"):
                virtual_time.sleep(16)
            with tally.phase("whole"):
                train(tally, slow.model, slow.optimizer, [batch])
    phases = {"data": 1, "transfer": 16, "forward": 2, "backward": 4, "optimizer": 8, "other": 0}
    assert times(tally.summary()) == {**phases, "whole": 14}
    assert not any("transfer" in note for note in tally.summary()["notes"])


@pytest.mark.parametrize("by_name", [True, False])
def test_a_closure_has_its_own_phases_inside_the_update(virtual_time, by_name):
    slow = Slow(virtual_time.sleep)
    with Tally(slow.model, slow.optimizer, **QUIET) as tally:
        for batch in tally.batches(slow):

            def work(batch=batch):
                slow.model(*batch).backward()

            slow.optimizer.step(closure=work) if by_name else slow.optimizer.step(work)
    summary = tally.summary()
    assert times(summary) == {"data": 1, "forward": 2, "backward": 4, "optimizer": 8, "other": 0}
    assert summary["flops_per_step"] == 2 * FLOPS


def test_gradients_that_come_from_no_backward_call_are_not_called_forward(virtual_time):
    slow = Slow(virtual_time.sleep)
    with Tally(slow.model, slow.optimizer, **QUIET) as tally:
        for batch in tally.batches(slow):
            torch.autograd.grad(slow.model(*batch), list(slow.model.parameters()))
            slow.optimizer.step()
    assert times(tally.summary()) == {"data": 1, "compute": 6, "optimizer": 8, "other": 0}


def test_a_pause_and_the_time_between_passes_are_outside_steps_and_their_flops(virtual_time):
    slow = Slow(virtual_time.sleep)

    def evaluate():
        for batch in loader(4):
            slow.model(*batch).backward()

    with Tally(slow.model, slow.optimizer, **QUIET) as tally:
        for _ in range(2):
            evaluate()
            for batch in tally.batches(slow):
                with tally.pause("eval"):
                    evaluate()
                    tally.log(loss=1e9)
                train(tally, slow.model, slow.optimizer, [batch])
    summary = tally.summary()
    assert (summary["step_time"], summary["warmup_time"], summary["time/backward"]) == (15, 15, 4)
    assert summary["flops_per_step"] == 2 * FLOPS
    assert summary["loss"] < 1e3


@pytest.mark.parametrize("sync", ["deferred", "step"])
def test_a_device_that_runs_behind_is_timed_and_not_waited_for(monkeypatch, sync):
    device = AsyncDevice()
    monkeypatch.setattr("steptally.adapters.torch.backend.clock_for", lambda _: device)
    slow = Slow(device.launch, load=device.host_work)
    with Tally(slow.model, slow.optimizer, sync=sync, **QUIET) as tally:
        train(tally, slow.model, slow.optimizer, tally.batches(slow))
        assert device.waits == {"deferred": 0, "step": 8}[sync]
    data = {"deferred": 0, "step": 1}[sync]  # hidden behind the queue, unless that is drained
    phases = {"data": data, "forward": 2, "backward": 4, "optimizer": 8, "other": 0}
    assert times(tally.summary()) == phases


def test_the_metrics_are_those_of_lightning():
    theirs = lightning.Tally(epochs=1.2, gradient_norm=True, **QUIET)
    training.trainer(theirs).fit(training.Net(), loader())
    ours, *_ = run(loader(), epochs=1.2, gradient_norm=True)
    assert theirs.summary().keys() - ours.keys() == {"time/transfer"}
    assert ours.keys() <= theirs.summary().keys()
    exact = ["steps", "samples", "epoch", "weights/body-head", "flops_per_step", "flops/head"]
    assert [ours[name] for name in exact] == [theirs.summary()[name] for name in exact]


def test_the_loggers_get_each_steps_mean_loss_as_it_was_logged_and_its_rate():
    (model, optimizer), logged, losses = plain(), Logged(), []
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"loggers": [logged, "csv"], "log_every": 1, "out": "run", "verbose": False}
    with Tally(model, optimizer, steps=3, accumulate=2, **options) as tally:
        for batch in tally.batches(loader()):
            loss = model(*batch)
            losses.append(loss.item())
            tally.log(loss=loss)
            loss /= 2
            loss.backward()
            if tally.should_step:
                optimizer.step()
                schedule.step()
    means = {step: approx(sum(losses[2 * step : 2 * step + 2]) / 2) for step in range(3)}
    assert logged.series("loss") == means
    assert logged.series("learning_rate") == {0: 0.01, 1: 0.005, 2: 0.0025}
    assert csv_scalars("run")["tally/total_weights"][2] == WEIGHTS


@pytest.mark.parametrize("scaled", [False, True])
def test_the_gradient_norm_is_unscaled_and_from_before_clipping(scaled):
    (model, optimizer), logged, norms = plain(), Logged(), []
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    options = {"gradient_norm": True, "loggers": logged, "log_every": 1, **QUIET}
    with Tally(model, optimizer, steps=3, accumulate=2, **options) as tally:
        for batch in tally.batches(loader()):
            scaler.scale(model(*batch)).backward()
            if tally.should_step:
                scaler.unscale_(optimizer)
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e-3).item())
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert list(logged.series("gradient_norm").values()) == approx(norms)


def test_an_update_that_the_scaler_skips_is_still_a_step():
    model, optimizer = plain()
    scaler, before = torch.amp.GradScaler("cpu"), snapshot(model)
    with Tally(model, optimizer, steps=5, **QUIET) as tally:
        for batch in tally.batches(loader()):
            scaler.scale(model(*batch) * float("inf")).backward()
            scaler.step(optimizer)
            scaler.update()
    assert changed_weights(before, model) == 0
    assert (tally.summary()["steps"], tally.summary()["learning_rate"]) == (5, 0.01)


def test_several_models_and_optimizers_count_by_name_with_the_frozen_one():
    unet, text, vae = Plain(), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
    optimizers, models = [sgd(unet), sgd(text)], {"unet": unet, "text": text, "vae": vae}
    before = snapshot(nn.ModuleDict(models))
    with Tally(models, *optimizers, steps=3, **QUIET) as tally:
        for index, x in tally.batches(loader()):
            unet(index, text(vae(x))).backward()
            for optimizer in optimizers:
                optimizer.step()
    summary = tally.summary()
    assert summary["total_weights"] == changed_weights(before, nn.ModuleDict(models))
    counts = [summary[name] for name in ("steps", "weights/unet", "weights/text", "frozen_weights")]
    assert counts == [3, WEIGHTS, 20, 20]
    assert (summary["flops/vae"], summary["flops/text"]) == (2 * 2 * 16, 2 * 2 * 2 * 16)


def test_a_profile_names_the_steps_and_their_phases():
    run(loader(), steps=5, profile=(1, 3), out="run")
    (trace,) = Path("run/profile").glob("*.json")
    names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert [names.count(x) for x in ("step", "data", "forward", "backward", "optimizer")] == [2] * 5


def test_phases_before_the_loop_and_in_other_threads_are_recorded():
    model, optimizer = plain()
    with Tally(model, optimizer, start_step=2, steps=4, out="run", verbose=False) as tally:
        upload = tally.phase("upload")(lambda: time.sleep(0))
        for where in ("early", "late"):
            thread = threading.Thread(target=upload, name=where)
            thread.start()
            thread.join()
            with tally.phase("fit"):
                train(tally, model, optimizer, tally.batches(loader()) if where == "early" else [])
    spans = [(row["name"], row["thread"]) for row in record_rows("run", "span")]
    main = threading.current_thread().name
    assert spans == [("upload", "early"), ("fit", main), ("upload", "late"), ("fit", main)]
    assert (tally.summary()["steps"], tally.summary()["samples"]) == (4, 8)


def test_a_timer_can_be_read_while_it_runs(virtual_time):
    slow = Slow(virtual_time.sleep)
    with Tally(slow.model, slow.optimizer, steps=3, **QUIET) as tally:
        tally.timer("interval").start()
        readings = []
        for batch in tally.batches(slow):
            train(tally, slow.model, slow.optimizer, [batch])
            readings.append(tally.timer("interval").elapsed(reset=tally.step == 2))
        tally.timer("interval").stop()
    assert readings == [15, 30, 15]


def test_batches_of_1_2_and_1_are_4_samples():
    data = [(torch.arange(n), torch.ones(n, 4)) for n in (1, 2, 1)]
    assert run(data, out="run")[0]["samples"] == 4
    assert report("run").summary()["samples"] == 4


def test_4_accumulated_batches_of_8_in_a_second_are_32_samples_a_second(virtual_time):
    model, optimizer = plain()
    model.register_forward_hook(lambda *_: virtual_time.sleep(0.25))
    with Tally(model, optimizer, steps=3, accumulate=4, out="run", verbose=False) as tally:
        train(tally, model, optimizer, tally.batches(loader(96, 8)))
    assert tally.summary()["samples_per_second"] == 32
    assert report("run").summary()["samples_per_second"] == 32


@pytest.mark.parametrize(("accumulate", "every"), [(2, 50), (3, 2), (4, 1)])
def test_any_accumulation_goes_with_any_log_interval(accumulate, every):
    logged = Logged()
    run(loader(), steps=2 * every, accumulate=accumulate, log_every=every, loggers=logged)
    assert list(logged.series("samples")) == [every - 1, 2 * every - 1]
