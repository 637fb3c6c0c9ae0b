"""The Stable Diffusion example with its default flags, with and without its tally."""

from __future__ import annotations

import importlib
import logging
import sys
from pathlib import Path
from typing import Any

import lightning

from overhead_runs.pace import Pace, checked
from steptally.adapters.lightning import Tally

_EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def _fine_tune(pace: Pace, callbacks: list[Any]) -> None:
    sys.path.insert(0, str(_EXAMPLES))
    script, job = map(importlib.import_module, ("finetune_sd", "finetuning.job"))
    logging.disable(logging.WARNING)

    class Paced(lightning.Callback):
        def on_train_start(self, trainer: Any, module: Any) -> None:
            trainer.fit_loop.epoch_loop.max_steps = pace.steps

        def on_train_batch_start(self, *_: Any) -> None:
            pace.step()

    # The script's own flags and model, with these callbacks in place of its own.
    def with_ours(family: Any, args: Any, **_: Any) -> None:
        args.save_every = pace.steps + 1
        job.fine_tune(family, args, [Paced(), *callbacks])

    vars(script)["fine_tune"] = with_ours
    script.main([])


def bare(pace: Pace) -> None:
    _fine_tune(pace, [])


def tallied(pace: Pace) -> dict[str, Any]:
    _fine_tune(pace, [tally := Tally()])
    return checked(tally.summary(), pace.steps)
