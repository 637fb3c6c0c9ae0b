"""The FLOPs at a new shape, from those at counted shapes.

Products are linear in each dimension of a batch, and attention is quadratic. So a polynomial of
degree two in each dimension is fitted by least squares, and used only where leaving out each
counted shape in turn shows that it holds.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence

from steptally.flops import Flops, blend

Outline = tuple[tuple[int, ...], ...]

_TOLERANCE = 0.01
_MOST_DIMENSIONS = 3
#: Fewer could lie on a curve by chance.
_LEAST_SHAPES = 6
_ROUNDING = 1e-7


def predict(counted: Mapping[Outline, Flops], outline: Outline) -> Flops | None:
    """Predict the FLOPs at a new shape, or return None if the error may exceed the tolerance."""
    ranks = [*map(len, outline)]
    alike = {other: flops for other, flops in counted.items() if [*map(len, other)] == ranks}
    rows = [[size for shape in each for size in shape] for each in (*alike, outline)]
    # Several arrays have the batch size, and it is one variable.
    dimensions = [sizes for sizes in dict.fromkeys(zip(*rows, strict=True)) if len(set(sizes)) > 1]
    if len(alike) < _LEAST_SHAPES or len(dimensions) > _MOST_DIMENSIONS:
        return None
    if (basis := _basis(dimensions, len(rows))) is None:
        return None
    totals = [flops.total for flops in alike.values()]
    coefficients = [_dot(column, totals) for column in basis]
    *places, new = zip(*basis, strict=True)
    weights = [_dot(place, new) for place in places]
    error = 0.0
    for weight, place, total in zip(weights, places, totals, strict=True):
        if abs(weight) > _ROUNDING:
            if (slack := 1 - _dot(place, place)) < _ROUNDING:
                return None  # it rests on a count that no other confirms
            error += abs(weight * (total - _dot(place, coefficients))) / slack
    if error > _TOLERANCE * _dot(weights, totals):
        return None
    return blend(zip(weights, alike.values(), strict=True))


def _basis(dimensions: list[tuple[int, ...]], length: int) -> list[list[float]] | None:
    """The monomials, made orthonormal over all rows but the last, which is the new shape's.

    None if the new shape varies in a way that the counted ones do not.
    """
    scaled = [[2 * (x - min(xs)) / (max(xs) - min(xs)) - 1 for x in xs] for xs in dimensions]
    basis: list[list[float]] = []
    for powers in sorted(itertools.product(range(3), repeat=len(scaled)), key=sum):
        column = [
            float(math.prod(xs[row] ** power for xs, power in zip(scaled, powers, strict=True)))
            for row in range(length)
        ]
        for other in basis:
            overlap = _dot(column[:-1], other)
            column = [x - overlap * y for x, y in zip(column, other, strict=True)]
        if (norm := math.hypot(*column[:-1])) > _ROUNDING:
            basis.append([x / norm for x in column])
        elif abs(column[-1]) > 100 * _ROUNDING:
            return None
    return basis


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    """Return the dot product, over the length of the shorter vector."""
    return math.fsum(map(operator.mul, left, right))
