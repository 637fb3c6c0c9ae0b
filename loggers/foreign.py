"""Writers for plain functions and for other libraries' loggers, recognized by their methods."""

from __future__ import annotations

from typing import Any

from steptally.loggers.base import Writer, prefixed
from steptally.loggers.ml_diagnostics import entries
from steptally.rows import LogEntry


def writer_for(logger: Any) -> Writer | None:
    """Return a writer, or None if this is no logger. The script's own writers stay open."""

    def flush(completed: bool) -> None:
        if hasattr(logger, "flush"):
            logger.flush()

    if hasattr(logger, "log_metrics"):
        return _lightning(logger)
    if hasattr(logger, "write_scalars"):  # CLU
        return Writer(lambda entry: logger.write_scalars(entry.axis, prefixed(entry)), flush)
    if hasattr(logger, "record_metrics"):  # the ML Diagnostics SDK's `metrics`
        return Writer(lambda entry: logger.record_metrics(entries(entry)))
    # The SummaryWriter of torch or tensorboardX, or that of Flax.
    if (add := getattr(logger, "add_scalar", getattr(logger, "scalar", None))) is not None:

        def add_each(entry: LogEntry) -> None:
            for name, value in prefixed(entry).items():
                add(name, value, entry.axis)

        return Writer(add_each, flush)
    if callable(logger):
        return Writer(lambda entry: logger(prefixed(entry), entry.axis))
    return None


def _lightning(logger: Any) -> Writer:
    def write(entry: LogEntry) -> None:
        logger.log_metrics(prefixed(entry), step=entry.axis)
        if hasattr(logger, "save"):  # as the Trainer does, so that a killed run keeps its rows
            logger.save()

    def close(completed: bool) -> None:
        if hasattr(logger, "finalize"):
            logger.finalize("success" if completed else "failed")

    return Writer(write, close)
