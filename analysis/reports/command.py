"""The options of `steptally report`."""

from __future__ import annotations

import argparse

from steptally.analysis.errors import AnalysisError
from steptally.analysis.reports.report import Report, report
from steptally.analysis.reports.watch import watch
from steptally.analysis.text import as_json

HELP = "where a run's time went, and what to change"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", help="a run's folder, or a log folder that holds one run"
    )
    parser.add_argument(
        "--json", action="store_true", help="print the keys of summary(), and the findings"
    )
    parser.add_argument(
        "--watch", action="store_true", help="follow a running job, and report when it ends"
    )


def execute(options: argparse.Namespace) -> str:
    if options.watch and options.json:
        raise AnalysisError("--watch and --json both write to standard output. Pass one of them.")
    result = Report(watch(options.run)) if options.watch else report(options.run)
    return as_json(result.to_dict()) if options.json else str(result)
