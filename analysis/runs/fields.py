"""Turns lines of JSON into rows, checked against each row's annotations.

msgspec reads a whole chunk of lines as steptally writes them, several times as fast as `json` reads
them unchecked. Any other line goes through `json` first, which is more lenient.
"""

from __future__ import annotations

import functools
import inspect
import json
import operator
from collections.abc import Callable, Mapping
from types import UnionType
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec

from steptally.record import KINDS
from steptally.rows import Row, Span, Step

T = TypeVar("T")

DEEPEST = 32  #: of objects and lists within a line

#: So that an array can hold each number, and no sum of them overflows. NaN is out of bounds too.
_BOUNDED: dict[Any, Any] = {
    int: Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)],
    float: Annotated[float, msgspec.Meta(ge=-1e100, le=1e100)],
    Any: Any,
}
_NON_FINITE = ("nan", "inf", "-inf")
_SPELLED = float | Literal["nan", "inf", "-inf"]
_UNBOUNDED: dict[str, Any] = {
    "loss": _SPELLED,
    "gradient_norm": _SPELLED,
    "learning_rates": dict[str, float],
}


class NotJson(ValueError):
    pass


class Mismatch(ValueError):
    """A line is JSON, but not the row that it says it is."""


def _checked(hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:  # a later release may have more choices
        return str
    if origin in (Mapping, dict):
        return dict[str, _checked(arguments[1])]  # type: ignore[misc]
    return _BOUNDED.get(hint, hint)


class Shape(Generic[T]):
    """A struct with the fields of one type of row."""

    def __init__(self, row_type: Callable[..., T], kind: str) -> None:
        self._row_type = row_type
        parameters = inspect.signature(row_type).parameters
        fields: list[tuple[Any, ...]] = []
        for name, hint in get_type_hints(row_type).items():
            default = parameters[name].default
            if get_origin(hint) in (Union, UnionType):  # the writer leaves out None
                checked = _UNBOUNDED.get(name) or _checked(get_args(hint)[0])
                fields.append((name, checked | None, None))
            elif isinstance(default, int | tuple):
                fields.append((name, _checked(hint), default))
            else:
                fields.append((name, _checked(hint)))
        self._size = len(fields)
        if "thread" not in parameters:
            fields.append(("thread", str | None, None))
        self.struct = msgspec.defstruct(
            kind,
            fields,
            tag=kind,
            tag_field="kind",
            kw_only=True,
            gc=False,
            forbid_unknown_fields=True,  # so that none is skipped with its depth unchecked
        )
        self._names = frozenset(self.struct.__struct_fields__)

    def convert(self, line: Mapping[str, Any]) -> Any:
        """A field that this release does not know is passed over."""
        known = {name: value for name, value in line.items() if name in self._names}
        if isinstance(rates := known.get("learning_rates"), dict):
            known["learning_rates"] = {
                group: float(rate) if rate in _NON_FINITE else rate for group, rate in rates.items()
            }
        try:
            return msgspec.convert(known, self.struct)
        except msgspec.ValidationError as error:
            raise Mismatch(str(error)[0].lower() + str(error)[1:]) from None
        except (UnicodeError, OverflowError):
            raise Mismatch("it holds a value that its field cannot have") from None

    def row(self, struct: Any) -> T:
        return self._row_type(*msgspec.structs.astuple(struct)[: self._size])


_BY_KIND: dict[str, Shape[Row]] = {kind: Shape(row, kind) for row, kind in KINDS.items()}
_BY_STRUCT = {shape.struct: shape for shape in _BY_KIND.values()}
_DECODER = msgspec.json.Decoder(functools.reduce(operator.or_, _BY_STRUCT))
_FAILURES = (ValueError, msgspec.MsgspecError, RecursionError)

#: Each has the fields of its row, and stands in for one where a million are read.
SpanStruct: Any = _BY_KIND[KINDS[Span]].struct
StepStruct: Any = _BY_KIND[KINDS[Step]].struct


def _unspelled(structs: list[Any]) -> list[Any]:
    for step in structs:
        if type(step) is StepStruct and (type(step.loss) is str or type(step.gradient_norm) is str):
            step.loss, step.gradient_norm = (
                None if value is None else float(value) for value in (step.loss, step.gradient_norm)
            )
    return structs


def read_plain(lines: bytes, count: int) -> list[Any] | None:
    """The structs of this many lines, or None if any of them needs a closer look."""
    try:
        structs = _DECODER.decode_lines(lines)
    except _FAILURES:
        return None
    return _unspelled(structs) if len(structs) == count else None


def parse(text: bytes) -> dict[str, Any]:
    """One line's object, which has a kind."""
    too_deep = Mismatch(f"it nests deeper than the limit of {DEEPEST} levels")
    try:
        line = json.loads(text.decode())
    except ValueError:
        raise NotJson("it is not JSON in UTF-8") from None
    except RecursionError:
        raise too_deep from None
    if type(line) is not dict or type(line.get("kind")) is not str:
        raise Mismatch("it has no kind")
    level: list[Any] = [line]
    for _ in range(DEEPEST):
        inner = (x for outer in level for x in (outer.values() if type(outer) is dict else outer))
        if not (level := [x for x in inner if type(x) in (dict, list)]):
            return line
    raise too_deep


def read_parsed(line: Mapping[str, Any]) -> list[Any]:
    """The line's struct; none if this release does not know its kind."""
    shape = _BY_KIND.get(line["kind"])
    return [] if shape is None else _unspelled([shape.convert(line)])


def as_row(struct: Any) -> Row:
    return _BY_STRUCT[type(struct)].row(struct)
