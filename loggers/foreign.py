"""Other libraries' loggers, known by their methods, and plain functions."""

from __future__ import annotations

from typing import Any

from steptally.loggers.base import Writer, prefixed
from steptally.loggers.ml_diagnostics import entries
from steptally.rows import LogEntry


def writer_for(logger: Any) -> Writer | None:
    """None if this is no logger. The script's own writers are flushed, and stay open."""

    def flush(completed: bool) -> None:
        if hasattr(logger, "flush"):
            logger.flush()

    if hasattr(logger, "log_metrics"):
        return _lightning(logger)
    if hasattr(logger, "write_scalars"):  # CLU
        return Writer(lambda report: logger.write_scalars(report.axis, prefixed(report)), flush)
    if hasattr(logger, "record_metrics"):  # the ML Diagnostics SDK's `metrics`
        return Writer(lambda report: logger.record_metrics(entries(report)))
    # The SummaryWriter of torch or tensorboardX, or that of Flax.
    if (add := getattr(logger, "add_scalar", getattr(logger, "scalar", None))) is not None:

        def add_each(report: LogEntry) -> None:
            for name, value in prefixed(report).items():
                add(name, value, report.axis)

        return Writer(add_each, flush)
    if callable(logger):
        return Writer(lambda report: logger(prefixed(report), report.axis))
    return None


def _lightning(logger: Any) -> Writer:
    def write(report: LogEntry) -> None:
        logger.log_metrics(prefixed(report), step=report.axis)
        if hasattr(logger, "save"):  # as the Trainer does, so that a killed run keeps its rows
            logger.save()

    def close(completed: bool) -> None:
        if hasattr(logger, "finalize"):
            logger.finalize("success" if completed else "failed")

    return Writer(write, close)
