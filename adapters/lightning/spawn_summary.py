"""Carries the summary from rank 0 of a spawned or forked fit to the callbacks in its parent.

No hook runs in the parent, before the fit or after it. But the parent unpickles what the worker
sends back, and a pickle can name a function to call.
"""

from __future__ import annotations

import copy
import json
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from steptally import names
from steptally.adapters.lightning import private
from steptally.callbacks.guard import Guard
from steptally.errors import warn

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

SENDING = "sending the summary to the parent process"
#: The parent reads the worker's results only after the worker has ended, and a worker cannot end
#: while they overflow the pipe. So what we add to them must stay small, however many groups a
#: model has: the summary goes by file, and `callback_metrics` keeps no more of ours than this.
_MOST_METRICS = 64


class Recipient(Protocol):
    def receive(self, summary: dict[str, Any]) -> None: ...


_recipients: weakref.WeakValueDictionary[str, Recipient] = weakref.WeakValueDictionary()


def register(recipient: Recipient, address: str | None) -> str:
    """Return the address at which a callback receives its summary.

    A copy in a worker keeps its original's address. One beside the original gets its own.
    """
    if address is None or address in _recipients:
        address = os.urandom(8).hex()
    _recipients[address] = recipient
    return address


def send_at_end(
    trainer: Trainer, addresses: list[str], summary: Callable[[], dict[str, Any]], guard: Guard
) -> None:
    """In a spawned or forked worker, send the summary to the parent once the fit has ended."""

    def pack() -> dict[str, Any]:
        _trim(private.callback_metrics(trainer))
        with tempfile.NamedTemporaryFile("w", prefix="steptally-", delete=False) as file:
            json.dump(summary(), file)
        return {"steptally": _Parcel(addresses, file.name)}

    private.add_to_results(trainer, lambda: guard.call(SENDING, pack) or {})


def _trim(metrics: dict[str, Any]) -> None:
    ours = [key for key in metrics if key.startswith(names.PREFIX)]
    # Those of single groups and modules have longer paths, and go first.
    for key in sorted(ours, key=lambda key: key.count("/"))[_MOST_METRICS:]:
        del metrics[key]
    for key in metrics.keys() & ours:  # each is a view, and would be saved with all its neighbours
        metrics[key] = metrics[key].clone()


class _Parcel:
    def __init__(self, addresses: list[str], path: str) -> None:
        self._contents = (addresses, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._contents


def _deliver(addresses: list[str], path: str) -> None:
    try:
        summary = json.loads(Path(path).read_text())
        os.unlink(path)
    except (OSError, ValueError) as error:
        summary = {"notes": [f"the summary did not arrive from the worker: {error}"]}
        warn(summary["notes"][0])
    for address in addresses:
        if (recipient := _recipients.get(address)) is not None:
            recipient.receive(copy.deepcopy(summary))
