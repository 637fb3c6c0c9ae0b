"""Named timers, on the device's clock and without it."""

import copy
import gc
import pickle
import tracemalloc

import pytest

from steptally import TallyWarning
from steptally.callbacks.timers import Timers
from steptally.record import RecordWriter
from support.readers import record_rows
from support.scripted import Loop, in_thread


class Owner:
    """Holds its timers as a Tally does."""

    def __init__(self, recorder=None):
        self.recorder = recorder
        self.timer = Timers(self.current)

    def current(self):
        return self.recorder

    def __getstate__(self):
        return {**vars(self), "recorder": None}


@pytest.fixture
def loop(device):
    return Loop(device=device, epochs=1000, record=RecordWriter("run", "id"))


def time_it(timer, work, seconds):
    timer.start()
    work(seconds)
    timer.stop()


def test_intervals_add_up_in_device_time_and_only_reading_waits(device, loop):
    timers = Owner(loop.recorder).timer
    for seconds in (2, 3):
        device.launch(10)
        time_it(timers("encode"), device.launch, seconds)
    assert device.waits == 0
    assert timers("encode").elapsed(reset=False) == timers("encode").elapsed() == 5
    assert timers("encode").elapsed() == timers("unused").elapsed() == 0


def test_a_running_timer_can_be_read_and_runs_on_as_one_event(device, loop):
    timer = Owner(loop.recorder).timer("epoch")
    with loop.recorder.span("fit"):
        timer.start()
    device.launch(2)
    assert timer.elapsed(reset=False) == 2
    with loop.recorder.span("eval", pause=True):
        device.launch(3)
    assert timer.elapsed() == 5
    device.launch(4)
    timer.stop()
    assert timer.elapsed() == 4
    loop.recorder.close()
    (row,) = [row for row in record_rows("run", "span") if row.get("timer")]
    assert [row[key] for key in ("name", "parent", "start", "time")] == ["epoch", "fit", 0, 9]


def test_a_timer_leaves_the_steps_phases_as_they_are(device, loop):
    loop.batch()
    time_it(Owner(loop.recorder).timer("encode"), device.launch, 2)
    loop.recorder.lap("compute")
    loop.batch()
    loop.recorder.close()
    times = {k: v for k, v in loop.aggregator.summary().items() if k.startswith("time/")}
    assert times == {"time/data": 0, "time/compute": 3, "time/other": 0}


def test_the_fence_comes_before_each_mark(device):
    unseen = []

    def fence():
        device.launch(sum(unseen))
        unseen.clear()

    timer = Owner(Loop(device=device, fence=fence).recorder).timer("encode")
    unseen.append(10)
    time_it(timer, unseen.append, 3)
    assert timer.elapsed() == 3


@pytest.mark.parametrize("in_a_run", [False, True])
def test_misuse_is_ignored_with_one_warning(device, loop, in_a_run):
    timer = Owner(loop.recorder if in_a_run else None).timer("t")
    with pytest.warns(TallyWarning, match="'t' was stopped while it was not running") as caught:
        timer.stop()
        timer.start()
        device.host_work(1)
        time_it(timer, device.host_work, 2)
        timer.stop()
    assert len(caught) == 1 and timer.elapsed() == 3


def test_a_timer_runs_from_before_a_run_until_after_it(device):
    owner = Owner()
    owner.timer("job").start()
    device.host_work(1)
    owner.recorder = Loop(device=device).recorder
    device.launch(2)
    assert owner.timer("job").elapsed() == 3
    owner.recorder.close()
    device.host_work(4)
    owner.timer("job").stop()
    assert owner.timer("job").elapsed() == 4


def test_in_another_thread_a_timer_is_on_the_hosts_clock(device, loop):
    timer = Owner(loop.recorder).timer("upload")
    device.launch(50)
    in_thread(lambda: time_it(timer, device.host_work, 2))
    assert (timer.elapsed(), device.waits) == (2, 0)
    assert [(row["thread"], row["time"]) for row in record_rows("run", "span")] == [("loader", 2)]


def test_another_thread_leaves_unfinished_device_work_for_a_later_reading(device, loop):
    timer, read = Owner(loop.recorder).timer("encode"), []
    time_it(timer, device.launch, 5)
    in_thread(lambda: read.append(timer.elapsed()))
    assert (read, timer.elapsed()) == ([0], 5)


def test_after_the_clock_fails_a_timer_goes_on_on_the_hosts(device, loop):
    timer = Owner(loop.recorder).timer("t")
    timer.start()
    device.mark = lambda: 1 / 0
    device.host_work(2)
    with pytest.warns(TallyWarning, match="timing failed"):
        timer.stop()
    time_it(timer, device.host_work, 3)
    assert timer.elapsed() == 5


def test_a_logger_may_read_a_timer_and_steps_stay_in_order(device):
    owner, seen = Owner(), []

    def log(metrics, step):
        seen.append((step, owner.timer("job").elapsed()))

    loop = Loop(device=device, loggers=[log], log_every=1)
    owner.recorder = loop.recorder
    owner.timer("job").start()
    loop.run()
    assert [step for step, _ in seen] == list(range(12))
    assert sum(seconds for _, seconds in seen) == 12


@pytest.mark.parametrize("stepping", [False, True])
def test_memory_does_not_grow_when_a_timer_is_never_read(device, loop, stepping):
    timer, sizes = Owner(loop.recorder).timer("t"), []
    loop.batch()
    device.synchronize()
    tracemalloc.start()
    for _ in range(2):
        for _ in range(5010):
            time_it(timer, device.host_work, 1)
            if stepping:
                loop.batch(compute=0)
        loop.recorder.collect()
        loop.aggregator.flush()
        time_it(timer, device.host_work, 0)
        gc.collect()  # or Python's free lists count as growth
        sizes.append(tracemalloc.get_traced_memory()[0])
        assert len(timer._waiting) <= 1
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 8 * 5010
    assert timer.elapsed() == 2 * 5010


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_totals_and_follows_its_own_owner(device, loop, clone):
    owner = Owner(loop.recorder)
    time_it(owner.timer("done"), device.launch, 2)
    owner.timer("running").start()
    device.launch(3)
    twin = clone(owner)
    twin.recorder = Loop(device=device).recorder
    device.launch(4)
    assert (twin.timer("done").elapsed(), twin.timer("running").elapsed()) == (2, 7)
    assert owner.timer("done").elapsed() == 2

    loose = clone(Timers(lambda: loop.recorder))
    time_it(loose("t"), device.host_work, 1)
    assert loose("t").elapsed() == 1
