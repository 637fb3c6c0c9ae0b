from hypothesis import given
from hypothesis import strategies as st

from steptally.budget import Budget, EpochShape
from steptally.callbacks.budget.epoch_length import common_shape, looping_shape, numbers_of


def agreed(lengths, own):
    shapes = [EpochShape(n, 1, 2, 2 * n) for n in lengths]
    heard = [numbers_of(shape) for shape in shapes]
    return common_shape(shapes[own], heard), looping_shape(shapes[own], heard, Budget(steps=1), [])


def test_ranks_of_8_8_and_9_batches_have_an_epoch_of_9_in_a_trainer_and_in_a_loop():
    assert {shape.batches for own in range(3) for shape in agreed([8, 8, 9], own)} == {9}


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5))
def test_every_rank_plans_the_same_epoch_with_every_batch_of_the_longest_in_it(lengths):
    plans = {(s.batches, s.samples) for own in range(len(lengths)) for s in agreed(lengths, own)}
    assert plans == {(max(lengths), 2 * max(lengths))}
