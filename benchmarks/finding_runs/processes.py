"""Gives each run fresh processes, forked from one that has done the slow imports."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import sys
import time
from pathlib import Path

from finding_runs.plan import Plan

_FRAMEWORKS = ("torch", "lightning", "transformers", "jax")
_TIMEOUT = 300.0


def run(framework: str, plan: Plan, folder: Path) -> Path:
    """Trains in `folder`, and returns the record's. Ranks talk over a file and loopback."""
    folder.mkdir(parents=True)
    # One thread for each process, or ranks and loader workers would fight over the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    # The fork server does not inherit `sys.path`, and passes over what it cannot import.
    if (home := str(Path(__file__).parents[1])) not in (known := os.environ.get("PYTHONPATH", "")):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [home, known]))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"finding_runs.in_{name}" for name in _FRAMEWORKS])
    ranks = [
        context.Process(target=_train, args=(framework, plan, rank, folder))
        for rank in range(plan.ranks)
    ]
    deadline = time.monotonic() + _TIMEOUT
    try:
        for process in ranks:
            process.start()
        while None in (codes := [process.exitcode for process in ranks]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.05)
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
    if codes != [0] * plan.ranks:
        logs = "\n".join(path.read_text()[-2000:] for path in sorted(folder.glob("*.log")))
        raise RuntimeError(f"a {framework} run ended with the codes {codes}:\n{logs}")
    return folder / "record"


def _train(framework: str, plan: Plan, rank: int, folder: Path) -> None:
    os.chdir(folder)
    with open(f"rank{rank}.log", "w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a script
    if plan.ranks > 1:
        _join(rank, plan.ranks, folder)
    module = importlib.import_module(f"finding_runs.in_{framework}")
    module.train(plan.on_rank(rank), rank, "record")


def _join(rank: int, size: int, folder: Path) -> None:
    import torch.distributed

    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
    torch.distributed.barrier()
