import time
from concurrent.futures import ThreadPoolExecutor

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from pytest import approx
from torch.utils.data import DataLoader

from steptally import TallyWarning
from steptally.adapters.lightning import StepTimer, Tally
from steptally.adapters.torch.timing.clocks import CudaClock, WaitingClock
from support.devices import AsyncDevice
from support.readers import Logged, record_rows
from support.training import Manual, Net, Stream, Validating, loader, trainer

PHASES = ("data", "transfer", "forward", "backward", "optimizer", "other")
PLACES = {
    "collate": "data",
    "before_transfer": "transfer",
    "after_transfer": "transfer",
    "forward": "forward",
    "backward": "backward",
    "update": "optimizer",
    "batch_start": "other",
    "batch_end": "other",
    "callback_ahead": "other",
    "validation": None,
    "validation_data": None,
    "checkpoint": None,
    "export": None,
}


def run_with_delays(delay, tally, *, base=Validating, stream=False, **options):
    """Two epochs of three batches. `delay(place)` is called once a batch in each of PLACES."""

    class Slow(torch.optim.SGD):
        def step(self, closure=None):
            loss = super().step(closure)
            delay("update")
            return loss

    class Model(base):
        def loss(self, batch):
            delay("forward")
            loss = super().loss(batch)
            loss.register_hook(lambda grad: delay("backward"))
            return loss

        def on_before_batch_transfer(self, batch, dataloader_idx):
            delay("before_transfer")
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            delay("after_transfer")
            return batch

        def on_train_batch_start(self, *_):
            delay("batch_start")

        def on_train_batch_end(self, *_):
            delay("batch_end")

        def validation_step(self, *_):
            delay("validation")

        def configure_optimizers(self):
            if self.automatic_optimization:
                return Slow(self.parameters())
            return [Slow(self.body.parameters()), torch.optim.SGD(self.head.parameters())]

    class Ahead(lightning.Callback):
        def on_train_batch_start(self, *_):
            delay("callback_ahead")

    class SlowDisk(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            delay("checkpoint")
            super().save_checkpoint(*args, **kwargs)

        def remove_checkpoint(self, path):
            delay("checkpoint")
            super().remove_checkpoint(path)

    class Exporting(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            delay("export")

    class SlowStart(list):
        def __iter__(self):
            delay("validation_data")
            return super().__iter__()

    def collate(samples):
        delay("collate")
        return torch.utils.data.default_collate(samples)

    data = DataLoader(Stream(6), 2, collate_fn=collate) if stream else loader(6, collate_fn=collate)
    callbacks = Ahead(), tally, Exporting(every_n_train_steps=2)
    fitter = trainer(*callbacks, max_epochs=2, val_check_interval=2, plugins=SlowDisk(), **options)
    fitter.fit(Model(), data, DataLoader(SlowStart(loader(2)), None, sampler=SlowStart([0])))
    return tally.summary()


class BareOptimizers(Manual):
    def optimizers(self):
        return super().optimizers(use_pl_optimizer=False)


@pytest.mark.parametrize("base", [Validating, Manual, BareOptimizers])
@pytest.mark.parametrize("place", PLACES)
def test_a_delay_shows_up_in_its_phase_and_in_no_other(virtual_time, base, place):
    summary = run_with_delays(lambda at: virtual_time.sleep(at == place), StepTimer(), base=base)
    expected = {phase: float(phase == PLACES[place]) for phase in PHASES}
    assert {phase: summary[f"time/{phase}"] for phase in PHASES} == expected
    assert summary["step_time"] == sum(expected.values())


@pytest.mark.parametrize("sync", ["deferred", "step"])
def test_times_are_real_seconds(sync):
    slept = []

    def delay(place):
        if place == "backward":
            start = time.perf_counter()
            time.sleep(0.05)
            slept.append(time.perf_counter() - start)

    start = time.perf_counter()
    summary = run_with_delays(delay, StepTimer(sync=sync))
    wall = time.perf_counter() - start
    assert sum(slept[1:]) <= 5 * summary["time/backward"] <= 5 * summary["step_time"] < wall
    assert sum(summary[f"time/{phase}"] for phase in PHASES) == approx(summary["step_time"])


def test_a_step_holds_all_of_its_accumulated_batches(virtual_time):
    summary = run_with_delays(lambda at: virtual_time.sleep(1), Tally(), accumulate_grad_batches=3)
    expected = {"data": 3, "transfer": 6, "forward": 3, "backward": 3, "optimizer": 1, "other": 9}
    assert {phase: summary[f"time/{phase}"] for phase in PHASES} == expected
    assert summary["samples_per_second"] == 6 / 25


def test_fetching_ahead_from_a_stream_is_data_time(virtual_time):
    run_with_delays(
        lambda at: virtual_time.sleep(at == "collate"), Tally(out="record"), stream=True
    )
    phases = [row["phases"] for row in record_rows("record", "step")]
    # The very first batch is drawn before training starts.
    assert sum(p["data"] for p in phases) == sum(sum(p.values()) for p in phases) == 5


def test_goodput_and_the_record_account_for_validation_and_checkpoints(virtual_time):
    costs = {"forward": 1, "validation": 10, "checkpoint": 100}
    summary = run_with_delays(lambda at: virtual_time.sleep(costs.get(at, 0)), Tally(out="record"))
    spans = [(row["name"], row["time"]) for row in record_rows("record", "span")]
    assert sorted(spans) == [("checkpoint", 100)] * 5 + [("validation", 10)] * 2
    assert summary["goodput"] == approx(4 / 526)  # two of six steps are warm-up and counting


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_eta_is_the_time_that_really_remains(virtual_time, sanity_steps):
    logged, ended = Logged(), []

    class Model(Validating):
        def training_step(self, batch, batch_idx):
            virtual_time.sleep(1)
            ended.append(virtual_time.now)
            return self.loss(batch)

        def validation_step(self, *_):
            virtual_time.sleep(10)

    tally = Tally(epochs=2.4, loggers=logged, log_every=1)
    trainer(tally, num_sanity_val_steps=sanity_steps).fit(Model(), loader(10), loader(6))
    first = 1 if sanity_steps else 5  # without a trial, the first validation must have been timed
    assert logged.series("eta") == {i: virtual_time.now - ended[i] for i in range(first, 12)}


def test_the_users_own_phases_and_pauses(virtual_time):
    tally = Tally(steps=3)

    class Model(Net):
        @tally.phase("encode")
        def training_step(self, batch, batch_idx):
            virtual_time.sleep(2)
            with tally.pause("plot"):
                virtual_time.sleep(50)
            return self.loss(batch)

    with tally.pause("before any fit"):
        trainer(tally).fit(Model(), loader())
    summary = tally.summary()
    assert summary["time/encode"] == summary["time/forward"] == summary["step_time"] == 2


def launch_in_each_phase(device):
    costs = {"after_transfer": 1, "forward": 2, "backward": 4, "update": 8, "validation": 99}
    return lambda place: device.launch(costs.get(place, 0))


@pytest.mark.parametrize(("sync", "waits"), [("deferred", 1), ("step", 7)])
def test_the_cuda_clock_on_simulated_events(monkeypatch, sync, waits):
    device, made, recorded = AsyncDevice(), [], []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing
            made.append(self)

        def record(self, stream):
            recorded.append(self)
            self.at = device.mark()

        def query(self):
            return self.at <= device.host

        def elapsed_time(self, end):
            assert end.query()
            return 1000 * (end.at - self.at)

        def synchronize(self):
            device.wait(self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr("steptally.adapters.torch.backend.clock_for", CudaClock)
    logged = Logged()
    tally = Tally(sync=sync, loggers=logged, log_every=2)
    summary = run_with_delays(launch_in_each_phase(device), tally, num_sanity_val_steps=0)
    assert [summary[f"time/{phase}"] for phase in PHASES] == [0, 1, 2, 4, 8, 0]
    assert logged.series("step_time") == {1: 15, 3: 15, 5: 15}
    assert device.waits == waits
    if sync == "step":  # each step's events have been read, so the next step uses them again
        assert len(made) < len(recorded) / 3


def test_another_accelerator_is_waited_for(monkeypatch):
    device = AsyncDevice()
    monkeypatch.setattr(
        "steptally.adapters.torch.timing.clocks.time",
        type("T", (), {"perf_counter": lambda: device.host}),
    )
    monkeypatch.setattr(
        "steptally.adapters.torch.backend.clock_for", lambda _: WaitingClock(device.synchronize)
    )
    summary = run_with_delays(launch_in_each_phase(device), Tally())
    assert summary["step_time"] == 15
    assert "time/forward" not in summary


def test_a_device_with_no_way_to_wait_has_no_times(monkeypatch):
    monkeypatch.setattr(
        "steptally.adapters.lightning.hooks.training_device", lambda _: torch.device("meta")
    )
    tally = Tally(steps=3)
    with pytest.warns(TallyWarning, match="no way to wait"):
        trainer(tally).fit(Net(), loader())
    assert "step_time" not in tally.summary()
    assert tally.summary()["samples"] == 6


def test_a_timer_and_another_threads_phase_work_inside_a_fit(virtual_time):
    tally, readings = Tally(steps=3, out="run"), []
    upload = tally.phase("upload", parent="fit")(lambda: None)

    class Timed(Net):
        def training_step(self, batch, batch_idx):
            virtual_time.sleep(2)
            readings.append(tally.timer("job").elapsed(reset=False))
            with ThreadPoolExecutor(1, "uploader") as pool:
                pool.submit(upload).result()
            return self.loss(batch)

    tally.timer("job").start()
    trainer(tally).fit(Timed(), loader())
    assert readings == [2, 4, 6]
    spans = [(row["name"], row["parent"], row["thread"]) for row in record_rows("run", "span")]
    assert spans == [("upload", "fit", "uploader_0")] * 3
