"""The training runs behind benchmarks/findings.py."""
