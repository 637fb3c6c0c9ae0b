"""Runs a command so that nothing it started outlives it. Linux only.

A process group is not enough: nsys and torchrun put their children in sessions of their own. So
this process adopts its descendants as their parents end, and only ever signals its own children,
whose ids cannot pass to a stranger before it has collected them.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO

import psutil

#: Seconds between SIGTERM and SIGKILL.
GRACE = 10.0
_POLL = 0.1
_PR_SET_CHILD_SUBREAPER = 36


def is_running(pid: int) -> bool:
    """Return False for a process that has ended, even if its parent has not collected it."""
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _children() -> set[int]:
    return {child.pid for child in psutil.Process().children()}


def _collect(process: subprocess.Popen[bytes], unrelated: set[int]) -> set[int]:
    """Collects the children that have ended, and returns the others."""
    running = {process.pid} if process.poll() is None else set()
    adopted = _children() - unrelated - running
    return running | {pid for pid in adopted if os.waitpid(pid, os.WNOHANG)[0] == 0}


def _end_all(process: subprocess.Popen[bytes], unrelated: set[int], grace: float) -> None:
    deadline, asked = time.monotonic() + grace, set[int]()
    # A child that ends during one pass leaves its orphans to the next.
    while (running := _collect(process, unrelated)) or _children() - unrelated:
        late = time.monotonic() > deadline
        # The command comes first and alone: nsys needs its background agent to shut down.
        due = running if late else (running & {process.pid} or running) - asked
        for pid in due:
            try:
                os.kill(pid, signal.SIGKILL if late else signal.SIGTERM)
            except PermissionError:  # Started through sudo
                unrelated = unrelated | {pid}
                if pid == process.pid:
                    return
        asked |= due
        time.sleep(_POLL)


@contextlib.contextmanager
def _noted_signals() -> Iterator[list[int]]:
    """Record stop signals in a list, so that a second one cannot interrupt the clean-up."""
    noted: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: noted.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN  # As under nohup
    }
    try:
        yield noted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def supervise(
    command: Sequence[str],
    *,
    until: Callable[[], bool] = lambda: False,
    grace: float = GRACE,
    environment: Mapping[str, str] | None = None,
    stdout: IO[bytes] | int | None = None,
) -> int | None:
    """Run a command, and return its exit code, or None if `until` ended it.

    A signal ends it too, and then raises KeyboardInterrupt.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    unrelated = _children()
    with _noted_signals() as noted:
        # In a session of its own, Ctrl-C reaches it only by way of this process, and so only once.
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            start_new_session=True,
        )
        try:
            while process.poll() is None and not noted and not until():
                # Listing children is slow on a large machine, so wait until one has ended.
                if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    _collect(process, unrelated)
                time.sleep(_POLL)
            code = process.returncode
        finally:
            _end_all(process, unrelated, grace)
    if noted:
        raise KeyboardInterrupt
    return code
