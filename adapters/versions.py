"""The releases of the libraries that a run uses, for the record's header."""

from __future__ import annotations

import sys


def versions(*libraries: str) -> dict[str, str]:
    """Of those that are loaded. Importing one to ask it could take seconds."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in libraries}
    return {name: str(version) for name, version in found.items() if version is not None}
