"""How often `steptally compare --fail-over 5%` is right, on pairs of real runs.

    python benchmarks/compare_noise.py

Each run is a process of its own, so the noise between processes is in it. A slowed run spins after
each step for a share of what that step took, which makes the true change known. Sleep would let the
processor cool down, and slow the next step too. The runs of a round are in random order.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch

from steptally.adapters.torch import Tally
from steptally.analysis import Comparison, compare

LIMIT = 0.05
SLOWDOWNS = (0.0, 0.1, 0.25)


def train(out: Path, steps: int, slowdown: float) -> None:
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(384, 384) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    data = list(torch.randn(8, 128, 384))
    with Tally(model, optimizer, steps=steps, out=out, peak_tflops=1, verbose=False) as tally:
        began = time.perf_counter()
        for batch in tally.batches(data):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            until = began + (1 + slowdown) * (time.perf_counter() - began)
            while time.perf_counter() < until:
                pass
            began = time.perf_counter()


def run(out: Path, steps: int, slowdown: float) -> None:
    process = multiprocessing.get_context("spawn").Process(
        target=train, args=(out, steps, slowdown)
    )
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"the run in {out} ended with code {process.exitcode}")


def one_round(folder: Path, steps: int, seed: int) -> list[Comparison]:
    """One plain run, against one with each slowdown."""
    runs = [(folder / "a", 0.0), *((folder / f"b-{x}", x) for x in SLOWDOWNS)]
    for out, slowdown in random.Random(seed).sample(runs, len(runs)):
        run(out, steps, slowdown)
    return [compare(runs[0][0], out) for out, _ in runs[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        rounds = [one_round(folder / f"{n}", options.steps, n) for n in range(options.pairs)]
    print("| True change | Pairs | Failed the check | Interval held the truth | Median width |")
    print("|---|---|---|---|---|")
    for truth, results in zip(SLOWDOWNS, zip(*rounds, strict=True), strict=True):
        ends = [(result.time.low, result.time.high) for result in results]
        failed = sum(result.is_slower(LIMIT) for result in results)
        held = sum(low <= truth <= high for low, high in ends)
        width = statistics.median(high - low for low, high in ends)
        print(f"| {truth:.0%} | {len(results)} | {failed} | {held} | {width:.1%} |")
    apart = [abs(same.time.change or 0.0) for same, *_ in rounds]
    print(f"\nRuns of the same code differ by {statistics.median(apart):.0%} in the median.")


if __name__ == "__main__":
    main()
