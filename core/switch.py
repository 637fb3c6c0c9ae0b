"""The STEPTALLY environment variable."""

import os


def _value() -> str:
    return os.environ.get("STEPTALLY", "").strip().lower()


def switched_on() -> bool:
    """Return whether to measure a script that does not mention steptally."""
    return _value() in ("1", "true", "yes", "on")


def switched_off() -> bool:
    """Return whether measuring is off. A budget still holds then."""
    return _value() in ("0", "false", "no", "off")
