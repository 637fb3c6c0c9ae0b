"""The runs behind `benchmarks/overhead.py`. Each loads its framework in its own process."""
