"""The STEPTALLY environment variable."""

import os


def _value() -> str:
    return os.environ.get("STEPTALLY", "").strip().lower()


def switched_on() -> bool:
    """Whether to measure a script that does not mention steptally."""
    return _value() in ("1", "true", "yes", "on")


def switched_off() -> bool:
    """Whether to measure nothing. A budget still holds."""
    return _value() in ("0", "false", "no", "off")
