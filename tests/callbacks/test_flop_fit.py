"""A prediction is right, or there is none."""

import random

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from steptally.callbacks.flops.curve_fit import predict
from steptally.flops import Flops


def fitted(cost, shapes, new):
    counted = {(shape, shape[:1]): Flops({"bf16": cost(*shape)}) for shape in shapes}
    flops = predict(counted, (new, new[:1]))
    return None if flops is None else flops.total


@given(st.integers(0, 1000), st.integers(1, 10**9), st.integers(0, 10**6))
def test_a_transformers_cost_is_exact_at_any_other_length(seed, linear, square):
    def cost(batch, length):
        return batch * (linear * length + square * length**2) + 77

    new, *counted = random.Random(seed).sample(range(1, 4096), 9)
    assert fitted(cost, [(8, n) for n in counted], (8, new)) == approx(cost(8, new))


@given(st.integers(0, 1000))
def test_a_cost_in_two_dimensions_is_exact_once_enough_shapes_are_counted(seed):
    def cost(batch, height, width):
        return batch * (9e6 * height * width + 300 * (height * width) ** 2)

    draw = random.Random(seed)
    new, *shapes = {(4, draw.randrange(32, 128), draw.randrange(32, 128)) for _ in range(20)}
    assert fitted(cost, shapes, new) == approx(cost(*new))


def test_a_dimension_that_has_not_varied_is_not_guessed_at():
    shapes = [(8, n) for n in range(10, 100, 10)]
    assert fitted(lambda b, n: b * n, shapes, (3, 55)) is None
    assert fitted(lambda b, n: b * n, [*shapes, (3, 50)], (3, 55)) is None
    assert fitted(lambda b, n: b * n, [*shapes, (3, 50)], (8, 55)) == approx(440)


@given(st.integers(0, 1000))
def test_a_cost_that_jumps_is_not_predicted(seed):
    new, *lengths = random.Random(seed).sample(range(1, 2000), 21)
    assert fitted(lambda _, n: 1 + n % 16, [(8, n) for n in lengths], (8, new)) is None
