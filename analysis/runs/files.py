"""Finds the files of one run."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from steptally.analysis.errors import AnalysisError
from steptally.record import RUNS_FOLDER

RECORD_NAME = re.compile(r"rank\d+-attempt\d+\.jsonl")
_RUNS_SHOWN = 3


def record_files(run: str | os.PathLike[str]) -> list[Path]:
    """List a run's files. `run` is one file, a run's folder, or a folder above one run.

    A run is defined by its folder and not by the ids in its headers, which may differ with `out=`.
    Folders that we named after the same id are one run, which resumed under another log folder.
    """
    path = Path(run).expanduser()
    if not path.exists():
        raise AnalysisError(
            f"{path} does not exist. Pass a run's folder: the out= of its Tally, or what the "
            "closing summary prints after 'record:'."
        )
    if not path.is_dir():
        return [path]
    runs: dict[Path | str, list[Path]] = {}
    for folder, _, names in os.walk(path):
        if files := [Path(folder, name) for name in sorted(names) if RECORD_NAME.fullmatch(name)]:
            if Path(folder) == path:
                return files
            ours = Path(folder).absolute().parent.name == RUNS_FOLDER
            runs.setdefault(Path(folder).name if ours else Path(folder), []).extend(files)
    if not runs:
        raise AnalysisError(
            f"{path} holds no run record: no file in or below it has a name like "
            "rank0-attempt1.jsonl. Pass a run's folder, or one file of a record."
        )
    if len(runs) > 1:
        shown = ", ".join(sorted(str(files[0].parent) for files in runs.values())[-_RUNS_SHOWN:])
        raise AnalysisError(f"{path} holds {len(runs)} runs. Pass one of them, such as {shown}")
    (files,) = runs.values()
    return sorted(files)


def common_folder(files: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))
