"""Counts the operators of a real step as they go by, and changes none of them.

torch's own FlopCounterMode splits operators to count them, which changes how they round.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from steptally.adapters.torch import private
from steptally.adapters.torch.flops.call_stack import Callers, read_callers
from steptally.adapters.torch.flops.formulas import COMPOSITES, FORMULAS, Formula
from steptally.adapters.torch.flops.hardware import DtypeOf, working_dtype
from steptally.flops import FlopSum

_NO_MATRIX_WORK = re.compile(
    r"(aten|prims?|profiler|inductor|inductor_prims|fsdp|_?c10d\w*|_dtensor|streams)::"
    r"|bitsandbytes::(\w*quant|optimizer)"
)
#: torch's own operators that multiply matrices and have no formula here.
_RARE_PRODUCTS = re.compile(
    r"aten::(\w*_(add)?mm|hspmm|\w*matmul|\w*_linear|\w*convolution\w*|\w*conv_\w+|\w*attention\w*"
    r"|quantized_(gru|lstm))$"
)
#: A kernel outside the dispatcher shows only by the tensors that are made for its results.
_ALLOCATIONS = frozenset(
    f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "new_empty", "lift_fresh")
)
#: Under any dispatch mode, torch differentiates these by another formula, which rounds otherwise.
_SENSITIVE = frozenset(
    f"aten::{name}" for name in ("prod", "cumprod", "masked_fill", "masked_fill_")
)


class FlopCounter(private.DispatchMode):
    """A context that may be entered several times. A fault is kept in `fault`, never raised."""

    supports_higher_order_operators = True

    def __init__(
        self,
        owners: Mapping[int, str],
        shapes_only: bool = False,
        dtype_of: DtypeOf = working_dtype,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.owners = owners
        self.sum = FlopSum()
        self.fault: Exception | None = None
        self.owner: str | None = None  #: for callers that do not show on the stack
        #: The autograd nodes of compiled graphs, whose work is counted from the graph.
        self.compiled_nodes: list[range] = []
        self.met_unknown_graph = False
        self._shapes_only = shapes_only
        self._dtype_of = dtype_of
        self._node_owners: dict[int | None, str | None] = {}
        self._allocating: set[str] = set()
        self._multiplying: set[str | None] = set()
        self._sensitive: Any = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch compile under this mode, or a compiled function would stay eager for good."""
        return True

    @property
    def opaque(self) -> set[str]:
        return self.sum.opaque | (self._allocating - self._multiplying)

    @private.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.fault is not None or (private.is_tracing() and not self._shapes_only):
            return func(*args, **kwargs)
        if not all(map(private.is_plain, types)):
            return NotImplemented  # a DTensor, say: it comes back with this device's operators
        name = private.operator_name(func)
        if name in COMPOSITES and private.can_split(func, args):
            with self:
                return private.split(func, args, kwargs)
        result = func(*args, **kwargs)
        try:
            self._see(name, func, args, kwargs, result)
        except Exception as error:
            self.fault = error
        return result

    def _see(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        # A result gets its autograd node only after it has passed here.
        earlier, self._sensitive = self._sensitive, result if name in _SENSITIVE else None
        if earlier is not None and earlier.grad_fn is not None and not self._shapes_only:
            earlier.grad_fn.register_prehook(_step_aside)
        if (formula := FORMULAS.get(name)) is not None:
            if (callers := self._callers()) is not None:
                arguments = {**private.by_name(func, args, kwargs), "result": result}
                self._apply(name, formula, arguments, callers)
        elif name in _ALLOCATIONS:
            if result.dim() > 1 and (callers := self._callers()) and callers.function:
                self._allocating.add(callers.function)
        elif _RARE_PRODUCTS.match(name) or not _NO_MATRIX_WORK.match(name):
            matrices = [t for t in private.tensors_in((args, kwargs)) if t.dim() > 1]
            if matrices and (callers := self._callers()) is not None:
                self._multiplying.add(callers.function)
                if (amount := private.registered_flops(func, args, kwargs, result)) is None:
                    self.sum.opaque.add(name)
                else:
                    self._add(amount, self._dtype_of(matrices[0], "matmul"), callers)

    def _callers(self) -> Callers | None:
        """Find an operator's callers, or None if it is not the model's or is counted elsewhere."""
        callers = read_callers(self.owners)
        if callers.is_updating or "sharding" in callers.kinds:
            return None
        node = private.running_node()
        if node is not None and any(node in nodes for nodes in self.compiled_nodes):
            # Only a checkpoint around the graph, which it knows nothing of, adds work here.
            outside = "checkpoint" in callers.kinds and "graph checkpoint" not in callers.kinds
            return callers if outside else None
        self.met_unknown_graph |= "inductor" in callers.kinds
        return callers

    def _apply(self, name: str, formula: Formula, arguments: Any, callers: Callers) -> None:
        self._multiplying.add(callers.function)
        try:
            amount = formula.flops(arguments)
            dtype = self._dtype_of(arguments[formula.operand], formula.family)
        except (LookupError, RuntimeError):  # sparse or ragged operands, or another schema
            if self._shapes_only:  # or a size that only the data gives, which a real call will show
                raise
            self.sum.opaque.add(name)
        else:
            self._add(amount, dtype, callers)

    def _add(self, amount: float, dtype: str, callers: Callers) -> None:
        node, again = private.running_node(), callers.is_recomputing
        forward = node is None or again
        owner = callers.owner or self.owner if forward else self._node_owners.get(node)
        # Autograd has just made this operator's node, if it has one.
        self._node_owners.setdefault(private.next_node() - 1, owner)
        self.sum.add(amount, dtype, owner, again)


def _step_aside(_: Any) -> None:
    private.drop_mode_for_this_node(FlopCounter)
