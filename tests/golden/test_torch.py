import pytest
import torch
from torch.utils.data import DataLoader

from steptally.adapters.torch import Tally
from support.readers import Logged
from support.timed_model import TICK, Texts, TimedModel, own_work


def train(time, resume=False):
    model, logged = TimedModel(time), Logged()
    optimizer = model.optimizer()
    options = {"out": "run", "loggers": logged, "peak_tflops": 1e-6, "gradient_norm": True}
    with Tally(model, optimizer, epochs=2.3, accumulate=2, log_every=70, **options) as tally:
        if resume:
            saved = torch.load("saved.pt")
            model.load_state_dict(saved["model"])
            tally.load_state_dict(saved["tally"])
        with tally.phase("set-up"):
            time.sleep(2)
        for batch in tally.batches(DataLoader(Texts(time, 121), batch_size=2)):
            own_work(tally, time, tally.step)
            with tally.phase("transfer"):
                time.sleep(TICK)
            loss = model(**batch)["loss"]
            (loss / 2).backward()
            tally.log(loss=loss)
            if tally.should_step:
                optimizer.step()
                optimizer.zero_grad()
                if tally.step % 30 == 0:
                    with tally.pause("validation"), torch.no_grad():
                        model(**batch)
                if tally.step == 66:
                    with tally.pause("checkpoint"):
                        time.sleep(3)
                        state = {"model": model.state_dict(), "tally": tally.state_dict()}
                        torch.save(state, "saved.pt")
            time.sleep(TICK)
        time.sleep(5)
    return tally.summary(), logged.calls


def test_a_loop_and_its_resume(virtual_time, assert_golden):
    assert_golden("torch", train(virtual_time), train(virtual_time, resume=True))


def test_rounds_that_end_in_an_exception(virtual_time, assert_golden):
    model, logged = TimedModel(virtual_time), Logged()
    optimizer, loader = model.optimizer(), DataLoader(Texts(virtual_time, 10), batch_size=2)
    options = {"out": "run", "loggers": logged, "peak_tflops": 1e-6, "flops_per_step": 4096}
    tally = Tally(model, optimizer, log_every=4, sync="step", **options)
    with pytest.raises(FloatingPointError), tally:
        for batches in tally.rounds(loader, rounds=4, steps_per_round=3):
            for batch in batches:
                loss = model(**batch)["loss"]
                if tally.step == 11:
                    raise FloatingPointError
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                tally.log(loss=loss * (float("nan") if tally.step == 10 else 1))
            with tally.phase("average"):
                virtual_time.sleep(1)
            virtual_time.sleep(0.5)
    assert_golden("torch_rounds", (tally.summary(), logged.calls))
