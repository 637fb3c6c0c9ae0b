"""From the arguments that every `Tally` spells out, to checked options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from steptally.budget import Budget
from steptally.callbacks.options import Options
from steptally.loggers.choice import check_loggers


def read_options(arguments: Mapping[str, Any]) -> Options:
    """Check a constructor's options. `arguments` is its `locals()`, which must hold them all."""
    given = {
        field.name: arguments[field.name] for field in fields(Options) if field.name != "budget"
    }
    budget = Budget.of(arguments["epochs"], arguments["steps"], arguments["samples"])
    return Options(**{**given, "budget": budget, "loggers": check_loggers(given["loggers"])})
