"""`Tally` for plain PyTorch, Fabric and Accelerate loops; `count_params` and `plan`."""

from steptally.adapters.extras import needs

with needs("torch", "torch"):
    from steptally.adapters.torch.params.count import count_params
    from steptally.adapters.torch.planning.plan import plan
    from steptally.adapters.torch.tally import Tally

__all__ = ["Tally", "count_params", "plan"]
