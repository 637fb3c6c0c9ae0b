"""The options of `steptally compare`."""

from __future__ import annotations

import argparse
import re

from steptally.analysis.comparisons.comparison import compare
from steptally.analysis.comparisons.table import verdict
from steptally.analysis.errors import AnalysisError, CheckFailed
from steptally.analysis.text import as_json

HELP = "what changed from one run to another, and whether that is more than noise"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the run before")
    parser.add_argument("b", metavar="B", help="the run after")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--fail-over",
        metavar="N%",
        help="exit with status 3 if B is slower by more than this, beyond the noise",
    )


def _share(text: str) -> float:
    if (match := re.fullmatch(r"\s*\+?(\d+\.?\d*|\.\d+)\s*%\s*", text)) is None:
        raise AnalysisError(f"--fail-over {text} is not a percentage. Pass one such as 5%.")
    return float(match[1]) / 100


def execute(options: argparse.Namespace) -> str:
    limit = None if options.fail_over is None else _share(options.fail_over)
    comparison = compare(options.a, options.b)
    text = as_json(comparison.to_dict()) if options.json else str(comparison)
    if limit is None:
        return text
    if comparison.is_slower(limit):
        headline = verdict(comparison.time, comparison.unit)
        raise CheckFailed(f"{headline} That is over {options.fail_over}.", text)
    if options.json:
        return text
    if (comparison.time.change or 0.0) > limit:
        return (
            f"{text}\n\nPasses, since the noise leaves room for less than {options.fail_over}. "
            "Run both on a quieter machine to narrow the interval."
        )
    return f"{text}\n\nPasses: B is not shown to be over {options.fail_over} slower."
