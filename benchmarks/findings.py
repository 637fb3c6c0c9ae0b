"""Counts the findings' hits, misses and false alarms, over real runs with and without faults.

    python benchmarks/findings.py [--seed 0] [--only TEXT] [--keep FOLDER]

Each run has fresh processes, and is judged from its record. The seed sets the weights, the data,
the sizes and how bad each fault is. It exits with 1 after a miss or a false alarm. Run it on a
quiet machine: another job that starts halfway through a run really does slow that run down.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from finding_runs.cases import CASES, FAULTS
from finding_runs.plan import SLOW_RANK
from finding_runs.processes import run
from steptally.analysis import Finding, report


def label(finding: Finding) -> str:
    """Its kind and variety. A straggler counts only if it is the right rank."""
    if finding.kind == "straggler" and finding.figures["ranks"] != [SLOW_RANK]:
        return "straggler: another rank"
    variety = finding.figures.get("of") or finding.figures.get("cause")
    return f"{finding.kind}: {variety}" if variety else finding.kind


def print_table(hits: Counter[str], misses: Counter[str], alarms: Counter[str]) -> None:
    print(
        "\n| Finding | Runs with the fault | Hits | Misses | False alarms |\n|---|---|---|---|---|"
    )
    for name in dict.fromkeys([*FAULTS, *alarms]):
        found, missed = hits[name], misses[name]
        print(f"| {name} | {found + missed} | {found} | {missed} | {alarms[name]} |")
    found, missed = hits.total(), misses.total()
    print(f"| all | {found + missed} | {found} | {missed} | {alarms.total()} |")


def measure(seed: int, only: str, root: Path) -> bool:
    hits: Counter[str] = Counter()
    misses: Counter[str] = Counter()
    alarms: Counter[str] = Counter()
    runs = [(case, framework) for case in CASES for framework in case.frameworks]
    began, total, healthy = time.monotonic(), 0, 0
    for number, (case, framework) in enumerate(runs):
        if only not in (title := f"{framework}: {case.name}"):
            continue
        record = run(framework, case.plan.drawn(1000 * seed + number), root / f"{number:03}")
        findings = report(record).findings
        extra = [finding for finding in findings if label(finding) != case.fault]
        is_missed = case.fault is not None and len(extra) == len(findings)
        if case.fault is not None:
            (misses if is_missed else hits)[case.fault] += 1
        alarms.update(map(label, extra))
        total, healthy = total + 1, healthy + (case.fault is None)
        outcome = "MISS" if is_missed else "hit" if case.fault else "healthy"
        print(f"{number:3} {outcome:7} {title}", flush=True)
        for finding in extra:
            print(f"    FALSE ALARM: {finding.title}. {finding.evidence}")
    print_table(hits, misses, alarms)
    print(f"\n{total} runs, {healthy} of them healthy, in {time.monotonic() - began:.0f} s.")
    return not (misses or alarms)


def main() -> int:
    parser = argparse.ArgumentParser(description="Hits and false alarms of the findings.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="run only the cases whose title has this text")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if measure(args.seed, args.only, (args.keep or Path(scratch)).resolve()) else 1


if __name__ == "__main__":
    sys.exit(main())
