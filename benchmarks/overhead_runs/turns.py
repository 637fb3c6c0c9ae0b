"""Runs variants of a loop in turns, so that a slow spell of the machine hits them all alike.

Each variant has a process of its own, since some patch torch for the whole process. Only one runs
at a time: it takes a few steps, and then waits for its next turn inside its training loop.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from overhead_runs.pace import Pace
from steptally import TallyWarning

#: Loaded once for all variants, which also gives them the same hashes and layout of memory.
_PRELOADED = ["torch", "lightning.pytorch", "jax", "flax.linen", "optax"]
_EXIT_SECONDS = 10


class Schedule(NamedTuple):
    steps_per_turn: int
    turns_per_round: int
    rounds: int
    warm_turns: int  #: before the first round; they are not timed

    @property
    def turns(self) -> int:
        return self.warm_turns + self.rounds * self.turns_per_round


class Baton(Pace):
    """Times each turn, with the wait for the device at its end.

    The CPU time is that of all the process's threads, and runs on between its turns.
    """

    def __init__(self, pipe: Connection, schedule: Schedule) -> None:
        super().__init__(schedule.turns * schedule.steps_per_turn)
        self._pipe = pipe
        self._left = self._steps_per_turn = schedule.steps_per_turn
        self._began, self._cpu_began = time.perf_counter(), time.process_time()

    def step(self) -> None:
        self._left -= 1
        if not self._left:
            self.drain()
            seconds = (time.perf_counter() - self._began, time.process_time() - self._cpu_began)
            self.tidy()
            self._cpu_began = time.process_time()
            self._pipe.send(seconds)
            self._pipe.recv()
            self._left, self._began = self._steps_per_turn, time.perf_counter()


Variant = Callable[[Baton], Any]


class Timed(NamedTuple):
    rounds: list[float]  #: the seconds of a step, as each round's mean
    cpu_rounds: list[float]  #: the same in the process's CPU time
    result: Any  #: what the variant returned


def interleave(variants: Mapping[str, Variant], schedule: Schedule) -> dict[str, Timed]:
    names, order = list(variants), random.Random(0)
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        pipes = {n: stack.enter_context(_process(_play, variants[n], schedule)) for n in names}
        for _ in range(schedule.turns):
            for name in order.sample(names, len(names)):
                turns[name].append(_ask(name, pipes[name]))
        results = {name: _ask(name, pipes[name]) for name in names}
    size = schedule.turns_per_round
    starts = range(schedule.warm_turns, schedule.turns, size)
    steps = size * schedule.steps_per_turn

    def rounds(name: str, clock: int) -> list[float]:
        return [sum(turn[clock] for turn in turns[name][n : n + size]) / steps for n in starts]

    return {name: Timed(rounds(name, 0), rounds(name, 1), results[name]) for name in names}


def alone(job: Callable[[], Any]) -> Any:
    """The job's result, from a new process."""
    return together({"the job": job})["the job"]


def together(jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """The same for jobs that are not timed, and so can run at once."""
    with contextlib.ExitStack() as stack:
        pipes = {name: stack.enter_context(_process(_call, job)) for name, job in jobs.items()}
        for pipe in pipes.values():
            pipe.send(None)
        return {name: _answer(name, pipe) for name, pipe in pipes.items()}


def _ask(name: str, pipe: Connection) -> Any:
    pipe.send(None)
    return _answer(name, pipe)


def _answer(name: str, pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        raise RuntimeError(f"the run of {name!r} failed; its error is above") from None


@contextlib.contextmanager
def _process(work: Callable[..., Any], *args: Any) -> Iterator[Connection]:
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(_PRELOADED)
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=_serve, args=(theirs, folder, work, *args))
        process.start()
        theirs.close()
        try:
            yield ours
            process.join(_EXIT_SECONDS)
        finally:
            process.kill()
            process.join()


def _serve(pipe: Connection, folder: str, work: Callable[..., Any], *args: Any) -> None:
    os.chdir(folder)
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", TallyWarning)
    pipe.recv()
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        pipe.send(work(pipe, *args))


def _play(pipe: Connection, variant: Variant, schedule: Schedule) -> Any:
    return variant(Baton(pipe, schedule))


def _call(pipe: Connection, job: Callable[[], Any]) -> Any:
    return job()
