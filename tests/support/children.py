"""Runs a script in a process of its own, for what would harm the test's: limits and SIGKILL.

The children are forks of one server, so that the frameworks are imported only once.
"""

import contextlib
import ctypes
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from multiprocessing import forkserver
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from steptally import TallyWarning
from support import ROOT
from support.readers import Logged
from support.scripts import STEPS, trained

PATIENCE = 60
_FORKS = multiprocessing.get_context("forkserver")


@contextlib.contextmanager
def server():
    _FORKS.set_forkserver_preload([__name__, "flax.linen", "flax.nnx", "optax"])
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT / "tests")):
        forkserver.ensure_running()
    yield
    forkserver._forkserver._stop()


class Child:
    """Calls `scenario(parent, *args)`, where `parent` is a connection, and sends its result."""

    def __init__(self, scenario, *args):
        self._connection, theirs = _FORKS.Pipe()
        self.process = _FORKS.Process(target=_main, args=(scenario, theirs, *args))
        self.process.start()
        theirs.close()

    def send(self, message):
        self._connection.send(message)

    def receive(self):
        assert self._connection.poll(PATIENCE), "the child hangs"
        message = self._connection.recv()
        if isinstance(message, ChildProcessError):
            raise message
        return message

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """SIGKILL, also for its own forks, which the server would wait for."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def in_child(scenario, *args):
    with Child(scenario, *args) as child:
        return child.receive()


def _main(scenario, parent, *args):
    os.setpgid(0, 0)
    with open(os.devnull, "w") as nowhere:  # they may be files, and so under a limit on size
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    try:
        with mock.patch("steptally.callbacks.flops.measured_peak.cached_peak", return_value=100.0):
            parent.send(scenario(parent, *args))
    except BaseException:
        parent.send(ChildProcessError(traceback.format_exc()))


class Outcome(NamedTuple):
    batches: int
    weights: list
    summary: dict
    logged: list  #: the totals of samples that a healthy logger got
    warnings: list
    threads: list  #: that began with the run, and outlived it


def _train(kind, at=None, loggers=(), **options):
    logged, before = Logged(), threading.enumerate()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        script = kind(at, loggers=[*loggers, logged], log_every=5, **options)
        script.train()
    return Outcome(
        script.batches,
        script.weights(),
        script.tally.summary(),
        list(logged.series("samples").values()),
        [str(warning.message) for warning in caught if warning.category is TallyWarning],
        [repr(thread) for thread in threading.enumerate() if thread not in before],
    )


def on_a_full_disk(parent, kind, batches, options):
    """No file can be written; or, after so many batches, one grows by a part of a line at most."""

    def fill():
        size = max((path.stat().st_size for path in Path("run").glob("*")), default=0)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 20 if batches else 0,) * 2)

    def at(place, script):
        if place == "step" and script.batches == batches:
            fill()

    tempfile.gettempdir()  # which tries a write, the first time
    if not batches:
        fill()
    return _train(kind, at, **options)


def in_a_read_only_folder(parent, kind):
    Path("out").mkdir()
    for folder in ("out", "."):
        Path(folder).chmod(0o555)
    if os.geteuid() == 0:  # root obeys permissions once it has given up its capabilities
        version_3, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, none) == 0
    return _train(kind)


def stuck(parent, kind, place, batches, options):
    """Says when it has got to this place, and stays there."""

    def at(reached, script):
        if (reached, script.batches) == (place, batches):
            parent.send("stuck")
            time.sleep(PATIENCE)
        elif reached == place == "step":
            time.sleep(0.1)  # the steps of the last 0.1 s before a hang may be lost

    _train(kind, at, **options)


def in_step_with_others(parent, kind, options):
    """Waits for the parent's word before each batch."""

    def at(place, script):
        if place == "step":
            parent.send(script.batches)
            parent.recv()

    return _train(kind, at, **options)


def with_forked_workers(parent, kind):
    """The workers use the tally that they have inherited. Also gives the weights with no tally."""
    trainer = os.getpid()

    def at(place, script):
        if place == "data":
            assert os.getpid() != trainer
            with script.tally.phase("decode"), script.tally.pause("wait"):
                script.tally.timer("read").start()
                script.tally.timer("read").stop()

    return _train(kind, at, loggers=["csv"], workers=2), trained(
        kind, bare=True, workers=2
    ).weights()


def with_a_fork_that_exits(parent, kind):
    """Unlike a worker's, its exit unwinds the script."""
    trainer = os.getpid()

    def at(place, script):
        if place == "step" and script.batches == STEPS // 2:
            if (fork := os.fork()) == 0:
                sys.exit()
            os.waitpid(fork, 0)

    try:
        return _train(kind, at, loggers=["csv"])
    finally:
        if os.getpid() != trainer:
            os._exit(0)
