"""The numbers of a training run: parameters, step times and budgets.

This package loads no framework. The one-line callbacks are in `steptally.adapters`.
"""

from steptally.budget import step_budget
from steptally.counts import ParamCount
from steptally.errors import ConfigError, TallyWarning
from steptally.sampler import EpochSampler

__version__ = "0.1.0"

__all__ = ["ConfigError", "EpochSampler", "ParamCount", "TallyWarning", "step_budget"]
