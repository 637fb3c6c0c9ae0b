"""The clock's thread, with arrays that are ready when the test says so."""

import threading

import pytest

from steptally.adapters.jax.timing import clocks


class Work:
    def __init__(self):
        self.done, self.is_awaited = threading.Event(), threading.Event()
        self.is_ready = self.done.is_set

    def block_until_ready(self):
        self.is_awaited.set()
        self.done.wait(30)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(clocks, "_QUICK_SECONDS", 60)
    clock = clocks.QueueClock()
    yield clock
    clock.close()


def quick_call(clock):
    clock.follow(work := Work(), "step")
    work.done.set()
    clock.mark()


def test_quick_calls_do_not_each_wake_the_thread(clock, monkeypatch):
    monkeypatch.setattr(clocks, "_LOOK_SECONDS", 60)
    woken, wait_for = [], clock._await
    monkeypatch.setattr(clock, "_await", lambda arrival: (woken.append(1), wait_for(arrival)))
    for _ in range(100):
        quick_call(clock)
    clock.close()
    assert len(woken) == 2


def test_a_long_call_after_quick_ones_is_waited_for_though_the_loop_makes_no_mark(clock):
    for _ in range(100):
        quick_call(clock)
    clock.follow(long := Work(), "step")
    assert long.is_awaited.wait(30)
    long.done.set()
