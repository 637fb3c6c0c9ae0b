"""Findings: problems in a run, with advice. The same rules run live and on a record."""
