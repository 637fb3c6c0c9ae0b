"""The recorder and the step counter under a hand-written loop, on a simulated device."""

import threading

from steptally import ParamCount
from steptally.budget import Budget, EpochShape
from steptally.callbacks.aggregator import Aggregator
from steptally.callbacks.budget.step_counter import StepCounter
from steptally.callbacks.guard import Guard
from steptally.callbacks.options import Part
from steptally.callbacks.recorder import Recorder
from steptally.loggers.foreign import writer_for
from steptally.position import BatchSize
from steptally.rows import Start
from support.devices import AsyncDevice, LateScalar


class ScriptedBackend:
    def __init__(self, device, gauges, fence):
        self.clock, self.gauges, self.learning_rates = device, gauges, {"dense": 0.1}
        self.fence = fence

    def count_params(self, started):
        return ParamCount(9, 2, {"dense": 9})

    def fetch(self, scalar):
        return LateScalar(self.clock, scalar)


class Loop:
    """Ten batches an epoch, of 8 samples and 80 tokens each."""

    size = BatchSize(8, 80)

    def __init__(
        self,
        epochs=1.2,
        accumulate=1,
        device=None,
        record=None,
        loggers=(),
        outside_loop=False,
        gauges=(),
        fence=lambda: None,
        **options,
    ):
        self.device = device or AsyncDevice()
        self.accumulate = accumulate
        self.step_counter = StepCounter(Budget.of(epochs, None, None))
        self.step_counter.plan([EpochShape(10, accumulate)])
        writers = {f"logger {n}": writer_for(x).write for n, x in enumerate(loggers, 1)}
        self.aggregator = Aggregator(Part.ALL, Guard(), record, writers)
        self.backend = ScriptedBackend(self.device, gauges, fence)
        self.recorder = Recorder(self.aggregator, self.backend, **options)
        self.recorder.start(Start(pauses_recur=True), outside_loop=outside_loop)

    def batch(self, load=0.0, compute=1.0, loss=1.0):
        size, batch = self.size, self.step_counter.position.batch + 1
        self.device.host_work(load)
        self.recorder.lap("data")
        self.device.launch(compute)
        self.recorder.lap("compute")
        self.recorder.add_loss(loss)
        self.recorder.end_batch(size)
        ends_step = batch % self.accumulate == 0 or batch == 10
        if progress := self.step_counter.count(size, ends_step, ends_epoch=batch == 10):
            self.recorder.end_step(progress)

    def run(self, **work):
        while not self.step_counter.finished:
            self.batch(**work)
        self.waits_before_close = self.device.waits
        self.recorder.close()
        return self.aggregator.summary()


def in_thread(function, name="loader"):
    thread = threading.Thread(target=function, name=name)
    thread.start()
    thread.join()
