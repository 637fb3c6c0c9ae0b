"""One Callback base class for the two packages in which Lightning ships."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING


def _installed_callback_classes() -> tuple[type, ...]:
    classes, error = [], None
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            classes.append(importlib.import_module(package).Callback)
        except ImportError as missing:
            error = missing
    if not classes:
        raise ImportError(
            "steptally.adapters.lightning needs Lightning. Install it with: pip install lightning"
        ) from error
    return tuple(dict.fromkeys(classes))


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:
    # Each package's Trainer and LightningCLI accept only subclasses of its own Callback.
    Callback = type("Callback", _installed_callback_classes(), {"__module__": __name__})
