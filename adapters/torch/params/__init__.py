"""Parameters: their counts, learning rates and gradients, and whether they really train."""
