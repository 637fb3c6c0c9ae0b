"""Metrics out: what `loggers=` accepts, and how a report reaches each kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from steptally.errors import ConfigError
from steptally.loggers.console import progress_line
from steptally.names import PREFIX
from steptally.rows import Report

CONSOLE = "console"


def check_loggers(loggers: Any) -> tuple[Any, ...]:
    """The value of `loggers=`, one logger or several, as a checked tuple."""
    if loggers is None:
        return ()
    several = isinstance(loggers, Iterable) and not isinstance(loggers, str)
    checked = tuple(loggers) if several else (loggers,)
    for logger in checked:
        usable = logger == CONSOLE or hasattr(logger, "log_metrics") or callable(logger)
        if isinstance(logger, type) or not usable:
            raise ConfigError(
                f"loggers= got {logger!r}, which is not a logger. Pass {CONSOLE!r}, an instance "
                "of a Lightning logger, or a function of (metrics, step)."
            )
    return checked


def connect(
    loggers: Iterable[Any], say: Callable[[str], None]
) -> dict[str, Callable[[Report], None]]:
    """A function that delivers a report to each logger, under a name for warnings."""
    return {
        f"logger {number} ({_label(logger)})": _deliverer(logger, say)
        for number, logger in enumerate(loggers, 1)
    }


def prefixed(report: Report) -> dict[str, float]:
    return {PREFIX + name: value for name, value in report.metrics.items()}


def _label(logger: Any) -> str:
    return CONSOLE if logger == CONSOLE else getattr(logger, "__name__", type(logger).__name__)


def _deliverer(logger: Any, say: Callable[[str], None]) -> Callable[[Report], None]:
    if logger == CONSOLE:
        return lambda report: say(progress_line(report))
    if not hasattr(logger, "log_metrics"):
        return lambda report: logger(prefixed(report), report.axis)

    def deliver(report: Report) -> None:
        logger.log_metrics(prefixed(report), step=report.axis)
        if hasattr(logger, "save"):  # as the Trainer does, so that a killed run keeps its rows
            logger.save()

    return deliver
