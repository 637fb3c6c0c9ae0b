"""Finds the leaves that a transformation can never move, from its traced program alone.

Each value in the program is either a known constant, the same in all its elements, or unknown.
Gradients are unknown, and the optimizer's state is followed from `init` until it settles. A leaf
is frozen if its update is then the constant zero. What cannot be proved counts as moving.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Literal

from steptally.adapters.jax import private
from steptally.adapters.jax.models import Trained
from steptally.adapters.jax.trees import key_name

Value = float | None

#: The first operand's constant passes through these unchanged.
_MOVES_DATA = {
    *("broadcast_in_dim", "reshape", "transpose", "squeeze", "rev", "slice", "dynamic_slice"),
    *("split", "copy", "stop_gradient", "device_put", "sharding_constraint", "reshard"),
    *("convert_element_type", "reduce_precision", "reduce_max", "reduce_min", "real", "conj"),
}
#: These give zero if all their operands are zero.
_KEEPS_ZERO = {
    *("add", "add_any", "sub", "abs", "sign", "sqrt", "cbrt", "square", "tanh", "atan", "sin"),
    *("log1p", "expm1", "round", "floor", "ceil", "reduce_sum", "cumsum", "concatenate", "pad"),
    *("imag", "complex", "stack", "unstack"),
}
#: A rate of zero in the state is a setting that the script may raise, not a freeze.
_RATES = {"learning_rate", "lr", "step_size"}


class Movement:
    """Traces a transformation once, on abstract shapes."""

    def __init__(self, trained: Trained) -> None:
        self._init, state = trained.traced_init
        self._update = _trace_update(trained, state)
        self._leaves = len(trained.weights)
        self._params = len(jax.tree.leaves(trained.params))
        paths = [path for path, _ in jax.tree_util.tree_flatten_with_path(state)[0]]
        self._settings = [
            len(path) > 1 and key_name(path[-2]) == "hyperparams" and key_name(path[-1]) in _RATES
            for path in paths
        ]

    def moving(self, params: Value = None) -> list[bool]:
        """Say whether each leaf may move. `params=0` leaves out what weight decay does."""
        at_start = _run(self._init, [params] * self._params)
        state = [None if free else v for v, free in zip(at_start, self._settings, strict=True)]
        given: list[Value] = [*[None] * self._leaves, *[params] * self._params]
        extra: list[Value] = [None] * (len(self._update.jaxpr.invars) - len(given) - len(state))
        _, results = _settle(lambda now: _run(self._update, [*given, *now, *extra]), state)
        return [update != 0 for update in results[len(state) :]]


def _trace_update(trained: Trained, state: Any) -> Any:
    """Trace an update, adding the arguments, such as the loss, that its errors ask for."""
    needed: list[str] = []

    def update(gradients: Any, params: Any, state: Any, scalar: Any) -> Any:
        def loss(params: Any, **_: Any) -> Any:
            return scalar * sum(jnp.sum(jnp.square(leaf)) for leaf in jax.tree.leaves(params))

        special = {"grad": gradients, "value_fn": loss, "obj_fn": loss}
        extra = {name: special.get(name, scalar) for name in needed}
        updates, state = trained.tx.update(gradients, state, params, **extra)
        return state, updates.fast if isinstance(updates, optax.LookaheadParams) else updates

    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    while True:
        try:
            traced = jax.make_jaxpr(update)(trained.gradients, trained.params, state, scalar)
        except (TypeError, ValueError) as error:
            missing = re.findall(r"'(\w+)'", str(error).partition("keyword-only")[2])
            if not (new := [name for name in missing or ["value"] if name not in needed]):
                raise
            needed += new
            continue
        if len(traced.out_avals) != len(jax.tree.leaves((state, trained.gradients))):
            raise ValueError("its update changes the structure of its state or of the gradients")
        return traced


def _join(values: Sequence[Value]) -> Value:
    return values[0] if all(value == values[0] for value in values) else None


def _settle(
    body: Callable[[list[Value]], list[Value]], carry: list[Value]
) -> tuple[list[Value], list[Value]]:
    """Find what holds of a loop's carry and its body's results after any number of turns."""
    while True:
        results = body(carry)
        joined = [_join(pair) for pair in zip(carry, results, strict=False)]
        if joined == carry:
            return carry, results
        carry = joined


def _constant(array: Any) -> Value:
    if isinstance(array, jax.core.Tracer) or np.iscomplexobj(array):
        return None
    if jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key):
        return None
    if np.size(array) == 1:
        value = float(np.asarray(array).item())
        return value if value == value else None  # NaN would never settle
    return None if np.any(array) else 0.0


def _run(program: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(program, "jaxpr", program)
    known: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
    known.update(zip(jaxpr.constvars, map(_constant, getattr(program, "consts", ())), strict=False))

    def read(variable: Any) -> Value:
        return _constant(variable.val) if isinstance(variable, Literal) else known.get(variable)

    for equation in jaxpr.eqns:
        operands = [read(variable) for variable in equation.invars]
        if (nested := private.nested_programs(equation)) is not None:
            known.update(zip(equation.outvars, _run_nested(nested, operands), strict=True))
        elif (value := _apply(equation.primitive.name, equation.params, operands)) is not None:
            known.update(dict.fromkeys(equation.outvars, value))
    return [read(variable) for variable in jaxpr.outvars]


def _run_nested(nested: private.Nested, operands: list[Value]) -> list[Value]:
    operands = operands[nested.skipped :]
    if nested.carried is None:
        results = [_run(program, operands) for program in nested.programs]
        return [_join(values) for values in zip(*results, strict=True)]
    before, after = operands[: nested.carried.start], operands[nested.carried.stop :]
    carry, last = _settle(
        lambda now: _run(nested.programs[0], [*before, *now, *after]), operands[nested.carried]
    )
    return [*carry, *last[len(carry) :]]


def _apply(name: str, params: dict[str, Any], operands: list[Value]) -> Value:
    if not operands:
        return None
    first = operands[0]
    if name in _MOVES_DATA:
        return _join(operands) if name == "device_put" else first
    if name == "neg":
        return None if first is None else -first
    if name == "select_n":
        return _join(operands[1:])
    if name in ("max", "min", "clamp"):  # clipping
        values = sorted(value for value in operands if value is not None)
        if len(values) < len(operands):
            return None
        return values[0] if name == "min" else values[1]  # the larger of two, the middle of three
    if name in ("mul", "dot_general"):
        zero = 0 in operands
    elif name == "integer_pow":
        zero = first == 0 and params["y"] > 0
    elif name == "pow":
        zero = first == 0 and (operands[1] or 0) > 0
    elif name == "div":
        zero = first == 0
    else:
        zero = name in _KEEPS_ZERO and _join(operands) == 0
    return 0.0 if zero else None
