"""`Tally`, a callback for the Hugging Face `Trainer`."""

from steptally.adapters.extras import needs

with needs("transformers", "transformers", "torch"):
    from steptally.adapters.transformers.callback import Tally

__all__ = ["Tally"]
