"""The FLOPs of each call of a wrapped step, from the programs that JAX has traced for it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from steptally.adapters.jax import private, trees
from steptally.adapters.jax.flops.counter import FlopCounter
from steptally.adapters.jax.flops.hardware import JaxHardware
from steptally.adapters.jax.flops.owners import Owners
from steptally.adapters.jax.models import Model
from steptally.adapters.jax.wrapped_step import StepFunctionInfo
from steptally.callbacks.flops.step_flops import FlopMeter
from steptally.callbacks.flops.table import FlopTable, Key
from steptally.callbacks.options import Options
from steptally.callbacks.recorder import Recorder
from steptally.flops import Flops, FlopSum

#: A call's arguments, by position or name.
Named = dict[int | str, Any]


class _Heard:
    """The programs of one call. It keeps no array."""

    def __init__(self, owners: Owners, arguments: Named) -> None:
        self._owners = owners
        owners.look_at(arguments)
        self.programs: list[tuple[Any, list[str | None]]] = []
        self.shardings: set[Any] = set()
        self.fault: Exception | None = None

    def __call__(self, program: Any, arguments: list[Any]) -> None:
        try:
            arrays = [*program.consts, *arguments]
            self.shardings.update(x.sharding for x in arrays if isinstance(x, jax.Array))
            self.programs.append((program, self._owners.of(arrays)))
        except Exception as error:  # this runs inside the script's own call
            self.fault = error


class _Function:
    """What is known of one wrapped function's work.

    A jitted one has one trace for each signature, which is counted for good. Any other, such as a
    `pmap` or a function that calls several programs, has some of its real calls counted.
    """

    def __init__(self, function: Any, states: set[int | str], table: FlopTable) -> None:
        self.is_jit = callable(getattr(type(function), "trace", None))
        self.traced: dict[Key, Flops] = {}
        self.table = table
        self.runs_no_program = False
        self._identity = object()
        self.static = private.static_arguments(function) if self.is_jit else set()
        self._states = states  # their shapes are slow to read, and do not change

    def key(self, arguments: Named) -> Key:
        setting: list[Hashable] = [self._identity]
        shapes = []
        for name, value in arguments.items():
            if name not in self._states:
                leaves, structure = jax.tree.flatten(value)
                setting.append(structure)
                for leaf in leaves:
                    if hasattr(leaf, "shape"):
                        shapes.append(trees.shape_of(leaf))
                    elif isinstance(leaf, Hashable if name in self.static else bool | str):
                        setting.append(leaf)
        return tuple(setting), tuple(shapes)


class CallFlops:
    """For each call: `before_call`, the call itself, then `after_call`."""

    def __init__(
        self, options: Options, recorder: Recorder, model: Model, drain: Callable[[], None]
    ) -> None:
        self._recorder = recorder
        self._model = model
        self._owners = Owners(model)
        self._devices = jax.local_devices()[:1]
        self._meter = FlopMeter(options, recorder, lambda: JaxHardware(self._devices, model, drain))
        self._functions: weakref.WeakKeyDictionary[StepFunctionInfo, _Function] = (
            weakref.WeakKeyDictionary()
        )
        # Shared, so that counting stays bounded where a script wraps a new function in each step.
        self._tables = {one: FlopTable(self._meter.note, checks=not one) for one in (True, False)}
        self._key: Key | None = None
        self._heard: _Heard | None = None

    def before_call(
        self, function: Any, info: StepFunctionInfo, arguments: Named
    ) -> contextlib.ExitStack | None:
        """What to leave once the call is over, if anything."""
        self._key = self._heard = hear = None
        was_off_fast_path = info.off_fast_path  # which `no_tracing` would take for a new trace
        info.off_fast_path = False
        if self._meter.needs_counts:
            hear = self._prepare(function, info, arguments)
        if hear is None and not was_off_fast_path:
            return None
        with contextlib.ExitStack() as hearing:
            if was_off_fast_path:
                hearing.enter_context(jax.no_tracing(False))
            if hear is not None:
                hearing.enter_context(hear)
            return hearing.pop_all()

    def _prepare(
        self, function: Any, info: StepFunctionInfo, arguments: Named
    ) -> contextlib.AbstractContextManager[None] | None:
        if (known := self._functions.get(info)) is None:
            states = {name for name, value in arguments.items() if self._model.owns(value)}
            table = self._tables[info.is_one_program]
            known = self._functions[info] = _Function(function, states, table)
        self._key = key = known.key(arguments)
        if key in known.traced if known.is_jit else not self._may_count(known, key):
            return None
        self._heard = _Heard(self._owners, arguments)
        if known.is_jit:
            return private.hear_traces(self._heard)
        for other in self._functions:
            other.off_fast_path = True
        return private.hear_runs(self._heard)

    def _may_count(self, known: _Function, key: Key) -> bool:
        if known.runs_no_program or not known.table.wants(key):
            return False
        # Under `no_tracing`, JAX raises for a call that leaves its fast path.
        return not (jax.no_tracing.value or self._recorder.is_profiling)

    def after_call(
        self, function: Any, info: StepFunctionInfo, arguments: Named, outputs: Any
    ) -> None:
        (key, self._key), (heard, self._heard) = (self._key, None), (self._heard, None)
        if key is None:
            return
        known, history = self._functions[info], info.history
        flops: Flops | None = None
        if known.is_jit:
            if heard is not None or history.just_compiled:
                if heard is None or not heard.programs:
                    heard = self._look_up(function, arguments)
                known.traced[key] = self._count(heard, outputs)
            flops = known.traced[key]
        elif heard is not None and (heard.programs or heard.fault):
            known.table.counted(key, None, flops := self._count(heard, outputs))
        elif heard is not None:
            known.runs_no_program = True
            self._meter.note(
                f"FLOPs and mfu are absent: {info.name} runs no program that JAX traces. Wrap "
                "the jitted function, or pass flops_per_step=."
            )
        elif history.just_compiled and history.calls > 2:  # the second only settles the placement
            known.table.forget(key)
            known.static = set(arguments)  # no shape changed, so a number may have caused it
        else:
            flops = known.table.estimate(key)
        self._meter.add(flops)

    def _look_up(self, function: Any, arguments: Named) -> _Heard:
        """The trace is in JAX's cache, and finding it needs no more than the arguments' shapes."""
        args = [value for name, value in arguments.items() if isinstance(name, int)]
        kwargs = {name: value for name, value in arguments.items() if isinstance(name, str)}
        with private.hear_traces(heard := _Heard(self._owners, arguments)):
            function.trace(*args, **kwargs)
        return heard

    def _count(self, heard: _Heard, outputs: Any) -> Flops:
        if heard.fault is not None:
            raise heard.fault
        placed = {x.sharding for x in jax.tree.leaves(outputs) if isinstance(x, jax.Array)}
        devices = max(
            (each.device_set for each in placed | heard.shardings), key=len, default=self._devices
        )
        local = [device for device in devices if device.process_index == jax.process_index()]
        self._devices = sorted(local, key=lambda device: device.id) or self._devices
        total = FlopSum()
        for program, modules in heard.programs:
            counter = FlopCounter(program, modules, self._devices[0])
            total.include(counter.sum)
            if counter.has_unequal_branches:
                self._meter.note(
                    "the branches of a cond differ in their FLOPs, and the largest is counted. "
                    "FLOPs and mfu are too high for steps that take another."
                )
        self._meter.counted(total.opaque)
        return total.flops().scaled(1 / len(devices))

    def end_step(self) -> Flops | None:
        for table in self._tables.values():
            table.end_step()
        return self._meter.end_step()
