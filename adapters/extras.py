"""The error for an adapter whose framework is not installed."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator


@contextlib.contextmanager
def needs(extra: str, *libraries: str) -> Iterator[None]:
    """Name the extra to install if an import fails. A broken library keeps its own error."""
    try:
        yield
    except ModuleNotFoundError as error:
        absent = [name for name in libraries if importlib.util.find_spec(name) is None]
        if not absent:
            raise
        raise ModuleNotFoundError(
            f"steptally.adapters.{extra} needs {' and '.join(absent)}. "
            f'In a clone of steptally, run: pip install ".[{extra}]"',
            name=absent[0],
        ) from error
