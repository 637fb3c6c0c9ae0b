"""The finished facts of a run. Measurements read them, and the run record stores them.

Times are seconds, and `start` and `end` count from the start of the attempt. None stands for
unknown. docs/record.md describes each field.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from steptally.counts import ParamCount


class Start(NamedTuple):
    """The first row: the totals that an earlier attempt left, and what is known up front.

    Before the first step another may follow, which replaces it.
    """

    step: int = 0
    samples: int | None = 0
    tokens: int | None = 0
    replicas: int = 1  #: the data-parallel size
    validation_time: float | None = None  #: of one validation, as far as a trial run can tell
    #: True where no schedule of validations is known, so pauses are expected at their rate so far
    pauses_recur: bool | None = None
    wall_time: float | None = None  #: the Unix time from which `start` and `end` count
    parts: tuple[str, ...] | None = None  #: what is measured; None for everything


class Step(NamedTuple):
    """One update of the weights on one rank."""

    step: int  #: counted from 1 over the whole run
    axis: int  #: the step's place on the loggers' x-axis
    flags: tuple[str, ...] = ()  #: any flag keeps the step out of the averages of time
    start: float | None = None
    end: float | None = None
    time: float | None = None  #: from start to end, less the pauses and the rest
    phases: Mapping[str, float] | None = None
    user_phases: Mapping[str, float] | None = None
    batches: int = 1
    samples: int | None = None
    tokens: int | None = None
    loss: float | None = None
    learning_rates: Mapping[str, float] | None = None
    gradient_norm: float | None = None
    peak_memory: int | None = None
    epoch: float | None = None
    progress: float | None = None
    steps_left: int | None = None
    validations_left: int | None = None
    flops: Mapping[str, float] | None = None  #: the model's on one device, by dtype
    recomputed_flops: Mapping[str, float] | None = None
    module_flops: Mapping[str, float] | None = None
    wait: float | None = None  #: the part of backward after this rank's gradients were computed
    barrier: float | None = None  #: the part of other in the framework's own collectives
    rest: float | None = None  #: outside the loop, from start to end, less the pauses
    memory: int | None = None  #: bytes in use on the device; the process's on a CPU
    host_memory: int | None = None  #: the process's bytes, where the device is no CPU


class Span(NamedTuple):
    """One pause, one of the user's phases, or one interval of a timer."""

    name: str
    pause: bool
    parent: str | None
    start: float
    end: float
    time: float  #: from start to end, less the pauses inside it; a timer keeps those
    thread: str | None = None
    timer: bool | None = None
    resting: bool | None = None  #: True if the training thread began it outside the loop


class Compilation(NamedTuple):
    """A function of the step was compiled."""

    step: int
    function: str
    time: float  #: on the host
    cause: str | None = None  #: what had changed; None for the function's first compilation


class DevicePeak(NamedTuple):
    """The peak for one dtype. It comes before the first step that uses the dtype."""

    dtype: str
    tflops: float
    method: Literal["listed", "measured", "given"]
    device: str | None = None
    source: str | None = None  #: of a listed peak


class Stall(NamedTuple):
    """Trainable weights that did not train in a sample of steps.

    A later row of the same cause replaces it, and withdraws it if it has no weights.
    """

    cause: Literal["no_gradient", "rounding"]
    step: int  #: the last step that was sampled
    steps: int  #: how many were
    weights: int  #: the full size of the tensors
    tensors: int
    names: tuple[str, ...] = ()  #: of the tensors; only the first, if they are many
    dtype: str | None = None  #: in which the updates round away
    moved: float | None = None  #: the share of their sampled elements that changed


class Note(NamedTuple):
    text: str


class End(NamedTuple):
    """The last row. A killed run has none."""

    completed: bool  #: False after an exception
    end: float | None = None
    peak_memory: int | None = None


Row = Start | Step | Span | ParamCount | Compilation | DevicePeak | Stall | Note | End


class Report(NamedTuple):
    """What the loggers get at one logging step, under bare canonical names."""

    step: int
    axis: int
    metrics: Mapping[str, float]
