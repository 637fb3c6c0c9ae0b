"""Callbacks for `lightning.pytorch` and `pytorch_lightning` alike."""

from steptally.adapters.extras import needs

with needs("lightning", "lightning", "torch"):
    from steptally.adapters.lightning.callbacks import (
        EpochBudget,
        ParamCounter,
        StepTimer,
        Tally,
        ThroughputMeter,
    )

__all__ = ["EpochBudget", "ParamCounter", "StepTimer", "Tally", "ThroughputMeter"]
