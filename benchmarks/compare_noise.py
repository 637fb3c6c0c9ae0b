"""How often `steptally compare --fail-over 5%` is right, on pairs of real runs.

    python benchmarks/compare_noise.py

Each run is a process of its own, so the noise between processes is in it. A slowed run sleeps after
each step for a share of what that step took, which makes the true change known.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import torch

from steptally.adapters.torch import Tally
from steptally.analysis import compare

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
            if slowdown:
                time.sleep(slowdown * (time.perf_counter() - began))
            began = time.perf_counter()


def run(out: Path, steps: int, slowdown: float) -> Path:
    process = multiprocessing.get_context("spawn").Process(
        target=train, args=(out, steps, slowdown)
    )
    process.start()
    process.join()
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rounds = []
        for pair in range(options.pairs):
            a = run(Path(folder, f"{pair}"), options.steps, 0.0)
            others = (run(Path(folder, f"{pair}-{x}"), options.steps, x) for x in SLOWDOWNS)
            rounds.append([compare(a, b) for b in others])
    print("| True change | Pairs | Failed the check | Interval held the truth | Median width |")
    print("|---|---|---|---|---|")
    for truth, results in zip(SLOWDOWNS, zip(*rounds, strict=True), strict=True):
        ends = [(result.time.low, result.time.high) for result in results]
        failed = sum(result.is_slower(LIMIT) for result in results)
        held = sum(low <= truth <= high for low, high in ends)
        width = statistics.median(high - low for low, high in ends)
        print(f"| {truth:.0%} | {len(results)} | {failed} | {held} | {width:.1%} |")


if __name__ == "__main__":
    main()
