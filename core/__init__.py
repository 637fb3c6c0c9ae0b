"""The numbers of a training run: parameters, step times and budgets.

This package loads no framework. The one-line callbacks are in `steptally.adapters`.
"""

import importlib
from typing import TYPE_CHECKING

from steptally.errors import ConfigError, TallyWarning

__version__ = "0.2.0"

__all__ = ["ConfigError", "EpochSampler", "ParamCount", "TallyWarning", "step_budget"]

#: Loaded on first use: with `dataclasses` and `decimal` they would be most of the import's time.
_MODULES = {"EpochSampler": "sampler", "ParamCount": "counts", "step_budget": "budget"}

if TYPE_CHECKING:
    from steptally.budget import step_budget
    from steptally.counts import ParamCount
    from steptally.sampler import EpochSampler
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'steptally' has no attribute {name!r}")
        return getattr(importlib.import_module(f"steptally.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
