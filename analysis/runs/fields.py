"""Turns a line's JSON into the row that was written, checked against that row's annotations."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, Generic, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")

_NON_FINITE = ("nan", "inf", "-inf")
#: For each annotation, the types that JSON may hold as they are, and what to call them.
_PLAIN: dict[Any, tuple[frozenset[type], str]] = {
    bool: (frozenset({bool}), "true or false"),
    int: (frozenset({int}), "a whole number"),
    float: (frozenset({int, float}), "a number"),
    str: (frozenset({str}), "text"),
    Any: (frozenset({bool, int, float, str, list, dict, NoneType}), "JSON"),
}


class Mismatch(ValueError):
    """A line is JSON, but not the row that it says it is."""


class _Field:
    """One annotation, in a form that is quick to check: a record may have a million steps."""

    __slots__ = ("container", "items", "name", "optional", "plain", "wanted")

    def __init__(self, name: str, hint: Any) -> None:
        self.name = name
        self.optional = get_origin(hint) in (Union, UnionType)
        if self.optional:
            hint = get_args(hint)[0]
        origin = get_origin(hint)
        self.container = {Mapping: dict, dict: dict, tuple: list}.get(origin)
        if self.container is not None:
            hint = get_args(hint)[self.container is dict]
        self.items, self.wanted = _PLAIN[str if origin is Literal else hint]
        self.plain = frozenset() if self.container else self.items

    def read(self, value: Any) -> Any:
        if value is None and self.optional:
            return None
        if self.container is None:
            return self._item(value)
        if type(value) is not self.container:
            raise self._mismatch(value, "an object" if self.container is dict else "a list")
        if self.container is list:
            return tuple(map(self._item, value))
        if self.items.issuperset(map(type, value.values())):
            return value
        return {key: self._item(item) for key, item in value.items()}

    def _item(self, value: Any) -> Any:
        if type(value) in self.items:
            return value
        if float in self.items and value in _NON_FINITE:
            return float(value)
        raise self._mismatch(value, self.wanted)

    def _mismatch(self, value: Any, wanted: str) -> Mismatch:
        return Mismatch(f"{self.name} holds {reprlib.repr(value)} in place of {wanted}")


class Shape(Generic[T]):
    """Makes rows of one type. A field that this release does not know is passed over."""

    def __init__(self, row_type: Callable[..., T]) -> None:
        self._type = row_type
        self._fields = {name: _Field(name, x) for name, x in get_type_hints(row_type).items()}
        parameters = inspect.signature(row_type).parameters
        self._defaults = {name: parameter.default for name, parameter in parameters.items()}
        for name, field in self._fields.items():
            if field.optional:  # the writer leaves out None, whatever the row's default
                self._defaults[name] = None
        plain = (int, tuple, NoneType)  # and not the stand-in for no default, or for a factory
        self._required = [name for name, x in self._defaults.items() if not isinstance(x, plain)]

    def __call__(self, line: dict[str, Any]) -> T:
        known, values = self._fields.get, self._defaults.copy()
        for name, value in line.items():
            if (field := known(name)) is not None:
                values[name] = value if type(value) in field.plain else field.read(value)
        for name in self._required:
            if name not in line:
                raise Mismatch(f"{name} is missing")
        return self._type(*values.values())  # by keyword, this would take as long as the checks
