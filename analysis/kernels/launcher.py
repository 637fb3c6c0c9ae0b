"""Runs the user's command under a profiler, and ends it after the profiled steps.

The profiler thus sees a program that exits by itself, and writes its results as it always does.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from steptally.analysis.kernels.processes import is_running, supervise
from steptally.capture import done_file


def launch_command(command: Sequence[str], folder: Path) -> list[str]:
    module = "steptally.analysis.kernels.launcher"
    return [sys.executable, "-m", module, str(os.getpid()), str(folder), *command]


def exit_file(folder: Path) -> Path:
    """Return the file for the command's own exit code, or for why it did not start."""
    return folder / "exit-code"


def _launch(owner: int, folder: Path, command: list[str]) -> None:
    try:
        # If `steptally nsight` itself is killed, it cannot end the run, so watch it too.
        code = supervise(command, until=lambda: done_file(folder).exists() or not is_running(owner))
    except OSError as error:
        exit_file(folder).write_text(f"{error.strerror}")
    else:
        if code is not None:
            exit_file(folder).write_text(str(code))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        _launch(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
