"""What `steptally nsight` finds. Times are seconds, and ratios run from 0 to 1."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Kernel:
    """One kernel, over all its launches. What was not measured is None."""

    #: The name as the source of the times spells it.
    name: str
    time: float
    #: Its share of the time of all kernels.
    share: float
    #: SM throughput, against the peak.
    sm: float | None
    #: DRAM throughput, against the peak.
    dram: float | None
    #: Which of the two peaks it is closer to.
    bound: Literal["compute", "memory"] | None
    #: How many launches `time` is the sum of.
    launches: int | None
    #: How many launches ncu measured.
    profiled_launches: int | None


@dataclass(frozen=True)
class Unmatched:
    """A kernel that ncu profiled, and that is left out since its time is not known."""

    name: str
    reason: str


@dataclass(frozen=True)
class Utilization:
    """A model's use of the GPU while kernels run. Not the FLOP-based `mfu` of `Tally.summary()`."""

    mfu: float | None
    mbu: float | None
    #: The share of kernel time that the figures rest on; the smaller, where the next two differ.
    coverage: float
    mfu_coverage: float
    mbu_coverage: float
    method: str
    #: The longest first.
    kernels: tuple[Kernel, ...]
    unmatched: tuple[Unmatched, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. A value that is None here has no key there."""
        return asdict(self, dict_factory=_known)


def _known(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {k: list(v) if isinstance(v, tuple) else v for k, v in fields if v is not None}
