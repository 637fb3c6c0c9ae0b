"""A logger can be slow, hang or raise, and training does not notice."""

import itertools
import threading
import time

import pytest

from steptally import TallyWarning
from steptally.loggers.base import Writer
from steptally.loggers.delivery import Delivery
from steptally.rows import LogEntry
from support.interrupts import interrupted_at
from support.readers import Logged


class Gated(Logged):
    """Takes its first report, and then hangs until the gate opens."""

    def __init__(self):
        super().__init__()
        self.gate, self.busy = threading.Event(), threading.Event()

    def __call__(self, metrics, step):
        self.busy.set()
        assert self.gate.wait(60)
        super().__call__(metrics, step)


def our_warnings(caught):
    return [str(w.message) for w in caught if w.category is TallyWarning]


def test_training_runs_ahead_of_a_slow_logger_which_still_gets_everything(train):
    slow = Gated()
    train(slow, 20, 1, lambda index: index == 19 and slow.gate.set())
    assert list(slow.series("samples")) == list(range(20))
    assert [t.name for t in threading.enumerate() if t.name.startswith("steptally")] == []


def test_a_full_queue_drops_the_oldest_reports_and_counts_them(train, monkeypatch):
    monkeypatch.setattr("steptally.loggers.delivery.CAPACITY", 5)
    slow = Gated()

    def each_step(index):
        assert index != 1 or slow.busy.wait(60)

    def open_at_the_end(metrics, step):
        if step == 19:
            slow.gate.set()

    with pytest.warns(TallyWarning) as caught:
        summary = train([slow, open_at_the_end], 20, 1, each_step)
    assert list(slow.series("samples")) == [0, 15, 16, 17, 18, 19]
    assert "logger 1 (Gated) dropped 14 of 20 reports." in summary["notes"]
    assert len([text for text in our_warnings(caught) if "logger 1" in text]) == 1


def test_a_hanging_logger_is_left_behind_at_the_deadline(train, monkeypatch):
    monkeypatch.setattr("steptally.adapters.outputs.FLUSH_SECONDS", 0.5)
    hanging, healthy = Gated(), Logged()
    with pytest.warns(TallyWarning, match="did not finish in time") as caught:
        summary = train([hanging, healthy])
    hanging.gate.set()
    assert len(our_warnings(caught)) == 1
    assert "logger 1 (Gated) dropped 3 of 3 reports." in summary["notes"]
    assert healthy.series("samples") == {1: 4, 3: 8, 5: 12}


def test_a_logger_that_fails_for_a_while_gets_the_later_reports(train):
    logged = Logged()

    def flaky(metrics, step):
        if step in (1, 2):
            raise ConnectionError(f"down at {step}")
        logged(metrics, step)

    with pytest.warns(TallyWarning, match="ConnectionError: down at 1") as caught:
        summary = train(flaky, log_every=1)
    assert len(our_warnings(caught)) == 1
    assert list(logged.series("samples")) == [0, 3, 4, 5]
    assert "logger 1 (flaky) dropped 2 of 6 reports." in summary["notes"]


def test_the_queue_is_flushed_after_an_exception(train):
    slow = Gated()

    def each_step(index):
        if index == 5:
            threading.Timer(0.2, slow.gate.set).start()
            raise KeyError("the script's own")

    with pytest.raises(KeyError, match="the script's own"):
        train(slow, 10, 1, each_step)
    assert list(slow.series("samples")) == [0, 1, 2, 3, 4]


def test_ctrl_c_at_any_line_of_sending_a_report_leaves_the_logger_working():
    for line in itertools.count():
        reports, last = [], LogEntry(2, 1, {"loss": 0.25})
        delivery = Delivery("logger", Writer(reports.append))
        time.sleep(0.02)  # its thread begins to wait
        interrupted = interrupted_at(line, delivery.send, LogEntry(1, 0, {"loss": 0.5}))
        time.sleep(0.02)
        delivery.send(last)
        delivery.end(completed=False)
        delivery.wait(10)
        assert (delivery.trouble, reports[-1:]) == (None, [last])
        if not interrupted:
            break
    assert line > 2
