"""Runs Python scripts in forks of one interpreter that has already imported the frameworks.

Importing them takes far longer than most scripts of the tests. A fork has its own session, folder,
environment and output, imports steptally for itself, and exits as any script does. It sees no GPU,
since CUDA does not survive a fork.

A test needs `subprocess` instead if it is about what a script imports, or if it sets a variable
that a framework reads as it is imported.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from support import ROOT

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
#: None of them may start a thread, which a fork would lack.
PRELOADED = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "lightning",
    "transformers.trainer",
    "peft",
    "sklearn.datasets",
    "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
]


class Fork:
    """A running `python *arguments`, which are a script's path or `-m` and a module.

    It writes its output and its errors to the two files.
    """

    def __init__(self, arguments, *, cwd, env, stdout, stderr):
        self.returncode = None
        self.pid = _ask(
            arguments=[str(argument) for argument in arguments],
            cwd=os.path.abspath(cwd),
            env={**env, **NO_GPU},
            outputs=[os.path.abspath(path) for path in (stdout, stderr)],
        )

    def poll(self):
        """The exit code, or None while it runs."""
        if self.returncode is None:
            self.returncode = _ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, f"the script still runs after {timeout} s"
            time.sleep(0.05)

    def kill(self):
        """End it if it still runs, together with the workers that it has started."""
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):  # it has yet to start its session
                os.killpg(self.pid, signal.SIGKILL)
            self.wait(60)


def run_python(*arguments, cwd=".", env=None, timeout=600):
    """Like `subprocess.run`, with the output captured as text. `env` adds to the environment."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        env = os.environ | (env or {})
        fork = Fork(arguments, cwd=cwd, env=env, stdout=stdout, stderr=stderr)
        try:
            fork.wait(timeout)
        finally:
            fork.kill()
        texts = stdout.read_text(), stderr.read_text()
    return subprocess.CompletedProcess(arguments, fork.returncode, *texts)


@functools.cache
def _server():
    """It starts on first use, and ends when this process does."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            cwd=ROOT / "tests",
            env=os.environ | NO_GPU,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(process.wait)
    atexit.register(process.kill)
    return ours


def _ask(**request):
    _server().send(request)
    return _server().recv()


def _serve(tests):
    """Answers requests until there are no more. In a fork, it returns the request for that fork."""
    while True:
        try:
            request = tests.recv()
        except EOFError:
            sys.exit()
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif (answer := os.fork()) == 0:
            return request
        tests.send(answer)


def _run_script(arguments, cwd, env, outputs):
    import numpy as np
    import torch

    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in enumerate(outputs, start=1):
        with open(path, "w") as file:
            os.dup2(file.fileno(), descriptor)
    # A new interpreter would have found these for itself.
    if rank_zero := sys.modules.get("lightning.fabric.utilities.rank_zero"):
        rank_zero.rank_zero_only.rank = int(env.get("RANK", 0))
    tempfile.tempdir = None
    torch.default_generator.seed()
    np.random.seed()
    sys.path[1:1] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], cwd
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in PRELOADED:
        with contextlib.suppress(ImportError):  # an environment may have only some of them
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with Connection(int(sys.argv[1])) as tests:
        request = _serve(tests)
    _run_script(**request)
