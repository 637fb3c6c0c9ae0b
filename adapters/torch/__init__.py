"""What is specific to torch: how it counts parameters, marks its devices and hands out scalars."""

from steptally.adapters.torch.counting import count_params

__all__ = ["count_params"]
