"""`plan`: a run's cost, from shapes alone."""
