"""Records of simulated ranks that meet as real ones do."""

import random

from support.records import steps, write

TORCH = {"pause": 0, "data": 1, "forward": 3, "backward": 6, "optimizer": 1, "other": 0.5}
JAX = {"data": 1, "compute": 10, "other": 0.5}
#: The phases, and where ranks meet: before or after a phase, with the wait booked under a name.
ENGINES = {
    "ddp": (TORCH, {}, {"backward": "wait"}),
    "ddp with buffers": (TORCH, {"forward": "forward"}, {"backward": "wait"}),
    "lightning": (TORCH, {"data": "barrier", "forward": "forward"}, {"backward": "wait"}),
    "fsdp": (TORCH, {"forward": "forward"}, {"backward": "backward"}),
    "synced logging": (TORCH, {}, {"backward": "wait", "other": "other"}),
    "jax": (JAX, {}, {"compute": "compute"}),
    "local sgd": (TORCH, {}, {}),
}


def train(engine, delay=lambda rank, step, phase: 0, ranks=4, count=40, noise=0.1, seed=0, **where):
    work, before, after = ENGINES[engine]
    jitter = random.Random(seed)
    clocks, taken = [0.0] * ranks, [[] for _ in range(ranks)]

    def spend(rank, name, seconds):
        clocks[rank] += seconds
        taken[rank][-1][name] = taken[rank][-1].get(name, 0) + seconds

    def meet(name):
        for rank in range(ranks) if name else ():
            spend(rank, name, max(clocks) - clocks[rank])

    for step in range(count):
        for own in taken:
            own.append({})
        for phase, usual in work.items():
            meet(before.get(phase))
            for rank in range(ranks):
                spend(
                    rank, phase, usual * jitter.lognormvariate(0, noise) + delay(rank, step, phase)
                )
            meet(after.get(phase))
    return [write(steps(own), rank, ranks, **where) for rank, own in enumerate(taken)]


def slow(who, where, seconds=4, every=1):
    return lambda rank, step, phase: seconds * ((rank, phase, step % every) == (who, where, 0))
