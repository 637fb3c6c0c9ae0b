"""Runs a module on several CPU processes that talk over loopback, and collects what each saw.

In a test: `job = launch("support.my_scenarios", 2, folder)`, then `job.results[rank]`. The module
runs as a script, joins with `init_process_group("gloo")` or through its framework, and hands back
JSON with `report(...)`.
"""

import contextlib
import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple

from support import ROOT
from support.fork_server import Fork

LOOPBACK = "127.0.0.1"


class Job(NamedTuple):
    """Each list has an entry for each rank."""

    folder: Path
    results: list  #: None for a rank that reported nothing
    codes: list
    printed: list
    errors: list


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def rendezvous():
    """Hosts the job's store, as torchrun's agent does, and yields the variables that lead to it.

    A store that rank 0 opened for itself would listen on every interface.
    """
    from torch.distributed import TCPStore

    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    yield {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def launch(module, size, folder, *args, env=None, timeout=300, check=True):
    """Runs `python -m module *args` in `folder`, once for each rank, with torchrun's variables.

    With `check`, a rank that fails ends the others and fails the test, as does a TallyWarning that
    the module did not catch. Without it, the ranks must end by themselves.
    """
    sizes = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "GROUP_RANK": "0"}
    ranks = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
    envs = [{**sizes, **own, **(env or {})} for own in ranks]
    return _run([module, *args], Path(folder), envs, timeout, check)


def run_script(module, folder, env=None, timeout=300):
    """For a module that starts the other ranks itself. Its `Job` has one entry in each list."""
    return _run([module], Path(folder), [env or {}], timeout, check=True)


def _run(command, folder, envs, timeout, check):
    size, processes = len(envs), []
    with rendezvous() as address, contextlib.ExitStack() as cleanup:
        shared = {**os.environ, **address, "PYTHONPATH": str(ROOT / "tests")}
        for rank, own in enumerate(envs):
            process = Fork(
                ["-m", *command],
                env={**shared, "OMP_NUM_THREADS": "1", **own},
                cwd=folder,
                stdout=folder / f"rank{rank}.out",
                stderr=folder / f"rank{rank}.err",
            )
            cleanup.callback(process.kill)
            processes.append(process)
        codes = _wait(processes, timeout, check)
    printed, errors, reports = (
        [_text(folder / f"rank{rank}.{kind}") for rank in range(size)]
        for kind in ("out", "err", "json")
    )
    told = "\n".join(f"--- rank {rank}\n{text[-2500:]}" for rank, text in enumerate(errors))
    if check:
        assert codes == [0] * size, f"exit codes {codes} (None: still running)\n{told}"
        warned = [line for text in errors for line in text.splitlines() if "TallyWarning" in line]
        assert not warned, warned
    assert None not in codes, f"the job hung: exit codes {codes}\n{told}"
    return Job(folder, [json.loads(text or "null") for text in reports], codes, printed, errors)


def _wait(processes, timeout, until_failure):
    deadline = time.monotonic() + timeout
    while True:
        codes = [process.poll() for process in processes]
        if None not in codes or (until_failure and any(codes)) or time.monotonic() > deadline:
            return codes
        time.sleep(0.05)


def _text(path):
    return path.read_text() if path.exists() else ""


def report(results):
    """In a rank: hand these back to the test."""
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))


def collectives():
    """In a rank: how many it has made so far in all its groups, also from inside C++."""
    from torch.distributed.distributed_c10d import _world

    return sum(group._get_sequence_number_for_group() for group in _world.pg_map)
