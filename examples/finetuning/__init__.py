"""What the diffusion fine-tunes share. `job.py` has the order of events, `family.py` the module."""
