"""Checks on the numbers that users pass."""

from decimal import Decimal
from fractions import Fraction
from numbers import Real

from steptally.errors import ConfigError


def _exact(value: object) -> Fraction | None:
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        return None
    try:
        # Through its text, so that 0.07 is seven hundredths and not the nearest binary float.
        return Fraction(str(value))
    except ValueError:  # NaN or infinity
        return None


def positive_number(name: str, value: object, example: str = "0.2, 1.2 or 3") -> Fraction:
    """Check that `value` is above zero, and return the exact decimal that the user wrote."""
    number = _exact(value)
    if number is None or number <= 0:
        raise ConfigError(
            f"{name}={value!r} is not a finite number above zero. Pass one such as {example}."
        )
    return number


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Check that `value` is a count, and return it as an int. A float such as 1e6 passes."""
    number = _exact(value)
    if number is None or number.denominator != 1 or number < least:
        raise ConfigError(
            f"{name}={value!r} is not a valid count. Pass a whole number of {least} or more."
        )
    return int(number)
