from concurrent.futures import ThreadPoolExecutor

import pytest

from steptally import TallyWarning
from steptally.callbacks.guard import Guard
from steptally.callbacks.rank_store import RankStore


class KeyValueStore(dict):
    claim = dict.setdefault
    read = dict.get


class BrokenBoard:
    def claim(self, key, value):
        raise ConnectionError("the store is gone")

    def read(self, key):
        return self.claim(key, "")


def job(size, board=None):
    board = KeyValueStore() if board is None else board
    return [RankStore(board, rank, size, Guard()) for rank in range(size)]


def together(ranks, ask):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(ask, ranks))


def test_the_nth_run_id_of_each_rank_is_the_same_and_new():
    ahead, behind = job(2)
    ids = [ahead.run_id() for _ in range(3)]
    assert [behind.run_id() for _ in range(3)] == ids
    assert len(set(ids)) == 3


def test_a_rank_that_sat_out_a_run_pairs_up_in_the_next():
    busy, idle = job(2)
    busy.retire(first := busy.run_id())
    assert idle.run_id() == busy.run_id() != first


def test_a_new_group_on_the_old_store_gets_a_new_run_id():
    board = KeyValueStore()
    old, new = ({rank.run_id() for rank in job(2, board)} for _ in range(2))
    assert len(old) == len(new) == 1
    assert old != new


def test_ranks_pair_up_afresh_after_a_restart(monkeypatch):
    board = KeyValueStore()
    before = job(2, board)[0].run_id()  # the other rank died before it asked
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    (after,) = {rank.run_id() for rank in job(2, board)}
    assert after != before


def test_an_empty_first_value_stands():
    assert [rank.first("folder", "x" * rank.rank) for rank in job(2)] == ["", ""]


def test_every_rank_hears_all_in_order_of_rank_at_each_call():
    ranks = job(3)
    for call in range(2):
        heard = together(ranks[::-1], lambda r, call=call: r.agree("sizes", (r.rank, None, call)))
        assert heard == [[(rank, None, call) for rank in range(3)]] * 3


@pytest.mark.parametrize("early", [0, 1])
def test_a_late_rank_gets_the_decision_that_was_made_without_it(monkeypatch, early):
    monkeypatch.setattr("steptally.callbacks.rank_store.PATIENCE_SECONDS", 0.01)
    ranks = job(2)
    for rank in (early, 1 - early):
        with pytest.warns(TallyWarning, match="only 1 of 2 processes") as caught:
            assert ranks[rank].agree("sizes", (rank,)) == [(early,)]
        assert len(caught) == 1


def test_a_rank_that_sat_out_a_run_does_not_take_its_decision_for_the_next(monkeypatch):
    ranks = job(2)
    with monkeypatch.context() as patch, pytest.warns(TallyWarning, match="only 1 of 2"):
        patch.setattr("steptally.callbacks.rank_store.PATIENCE_SECONDS", 0.01)
        ranks[0].agree("sizes", (9,))
    ranks[0].conclude()
    assert together(ranks, lambda rank: rank.agree("sizes", (rank.rank,))) == [[(0,), (1,)]] * 2


@pytest.mark.parametrize(("board", "size"), [(None, 2), (BrokenBoard(), 1)])
def test_a_rank_with_nobody_to_ask_answers_for_itself(board, size):
    alone = RankStore(board, 0, size, Guard())
    assert alone.agree("sizes", (7,)) == [(7,)]
    assert alone.run_id() != alone.run_id()


def test_a_broken_store_gives_one_warning_and_each_rank_its_own_answer():
    rank = RankStore(BrokenBoard(), 1, 2, Guard())
    with pytest.warns(TallyWarning, match="the store is gone") as caught:
        assert (rank.agree("sizes", (7,)), rank.first("folder", "mine")) == ([(7,)], "mine")
    assert len(caught) == 1
