"""What is wrong with a run. The same rules judge it live and from its record."""
