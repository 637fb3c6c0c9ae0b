"""Values as people read them, in plain text that suits a terminal, a notebook and a log file."""

from collections.abc import Mapping, Sequence

from steptally import names

_RANKS_SHOWN = 8


def seconds(value: float) -> str:
    return f"{figure(value)} s"


def duration(value: float) -> str:
    """Seconds, or minutes or hours once they are many."""
    if value < 120:
        return seconds(value)
    return f"{figure(value / 60)} min" if value < 7200 else f"{figure(value / 3600)} h"


def flop(value: float) -> str:
    prefixes = ("", "k", "M", "G", "T", "P")
    power = max(n for n in range(len(prefixes)) if n == 0 or value >= 1000**n)
    return f"{figure(value / 1000**power)} {prefixes[power]}FLOP"


def size(value: float) -> str:
    """Of bytes."""
    return f"{figure(value / 2**30)} GiB" if value >= 2**30 else f"{figure(value / 2**20)} MiB"


def quantity(value: float, unit: str) -> str:
    """A value with its unit, which is one of those that a gauge may have."""
    if unit == "bytes":
        return size(value)
    if unit == "ratio":
        return f"{value:.1%}"
    number = f"{value:,}" if isinstance(value, int) else figure(value)
    return number if unit in ("count", "") else f"{number} {printable(unit)}"


def several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rank_list(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _RANKS_SHOWN:,} more" if len(ranks) > _RANKS_SHOWN else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_SHOWN]))}{more}"


def figure(value: float) -> str:
    """About three significant digits, with no exponent."""
    rounded = abs(float(f"{value:.3g}"))
    decimals = next((n for n in range(6) if rounded >= 10.0 ** (2 - n)), 6)
    return f"{value:,.{decimals}f}"


def printable(name: str) -> str:
    """A user's name for something, with line breaks and terminal codes made visible."""
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


def progress_text(step: int, metrics: Mapping[str, float]) -> str:
    """One whole line, with no terminal codes, so that it suits a log file."""
    parts = [f"step {step:,}"]
    if names.PROGRESS in metrics:
        parts[0] += f" ({metrics[names.PROGRESS]:.0%})"
    if names.LOSS in metrics:
        parts.append(f"loss {metrics[names.LOSS]:.4g}")
    if names.STEP_TIME in metrics:
        parts.append(f"step time {seconds(metrics[names.STEP_TIME])}")
    if names.SAMPLES_PER_SECOND in metrics:
        parts.append(f"{figure(metrics[names.SAMPLES_PER_SECOND])} samples/s")
    if names.MFU in metrics:
        parts.append(f"MFU {metrics[names.MFU]:.1%}")
    if metrics.get(names.ETA):
        parts.append(f"eta {metrics[names.ETA]:,.0f} s")
    return " | ".join(parts)
