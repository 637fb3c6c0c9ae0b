"""The charts' data as JSON that is safe inside a script element. plots.js reads it back."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def payload(data: Mapping[str, Any]) -> str:
    """Encode the data. Use no user's name as a key, since some keys are special in JavaScript."""
    text = json.dumps(data, default=_packed, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c")


def _packed(array: NDArray[Any]) -> dict[str, str]:
    """Encode an array as base64, which has a known size and can hold NaN."""
    form = "f4" if array.dtype == np.float32 else "f8"
    if array.dtype.kind in "biu" and array.min(initial=0) >= 0:
        largest = int(array.max(initial=0))
        form = next((f"u{size}" for size in (1, 2, 4) if largest < 256**size), "f8")
    return {"form": form, "bytes": base64.b64encode(array.astype(f"<{form}").tobytes()).decode()}
