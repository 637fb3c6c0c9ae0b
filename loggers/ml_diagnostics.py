"""Metrics in Google Cloud ML Diagnostics, under the names and units that fill its cards."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steptally import names
from steptally.errors import warn
from steptally.loggers.base import Writer, require
from steptally.rows import LogEntry

_SDK = "google_cloud_mldiagnostics"

#: Our name: the card's name, and the factor from our unit to the card's.
_CARDS = {
    names.LOSS: ("loss", 1),
    names.LEARNING_RATE: ("learning_rate", 1),
    names.GRADIENT_NORM: ("gradient_norm", 1),
    names.TOTAL_WEIGHTS: ("total_weights", 1),
    names.STEP_TIME: ("step_time", 1),
    names.SAMPLES_PER_SECOND: ("throughput", 1),
    names.TFLOPS: ("tflops", 1),
    names.MFU: ("mfu", 100),
}


@dataclass(frozen=True)
class MLDiagnostics:
    """Logs to the SDK's active run. What has no card becomes a custom metric, under `tally/`."""

    def __post_init__(self) -> None:
        require(_SDK, "google-cloud-mldiagnostics")

    def open_writer(self, folder: Path) -> Writer:
        sdk = importlib.import_module(_SDK)  # only now, since the import starts a thread
        runs = sys.modules.get(f"{_SDK}.core.global_manager")
        if runs is not None and runs.get_current_run() is None:
            warn(
                "ML Diagnostics has no active run, and publishes nothing until it has one. "
                "Call machinelearning_run(...) before training."
            )
        return Writer(lambda entry: sdk.metrics.record_metrics(entries(entry)))


def entries(entry: LogEntry) -> list[dict[str, Any]]:
    """Convert a log entry to the argument of the SDK's `record_metrics`."""
    found = []
    for name, value in entry.metrics.items():
        card, factor = _CARDS.get(name, (names.PREFIX + name, 1))
        found.append({"metric_name": card, "value": value * factor, "step": entry.axis})
    return found
