"""Weights that do not train get a row, and those that only look like it get none."""

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from steptally import TallyWarning
from steptally.adapters import lightning as lightning_adapter
from steptally.adapters import transformers as transformers_adapter
from steptally.adapters.torch import Tally
from support.readers import record_rows
from support.training import same_weights, snapshot, trainer

WIDTH = 32
QUIET = {"out": "run", "verbose": False}


class Net(nn.Module):
    """`route` takes the model, the hidden values and the batch's number, and may use `extra`."""

    def __init__(self, route=lambda net, h, n: h + net.extra(h), extra=None):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh())
        self.extra = extra() if extra else nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 1)
        self.route, self.batches = route, 0

    def forward(self, x):
        self.batches += 1
        hidden = self.route(self, self.body(x.to(self.head.weight.dtype)), self.batches)
        return (self.head(hidden).float() - x[:, :1]).square().mean()


def unused(net, hidden, number):
    return hidden


def lora():
    pair = nn.Sequential(nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False))
    nn.init.zeros_(pair[1].weight)
    return pair


def data(count):
    return list(torch.randn(count, 8, WIDTH, generator=torch.Generator().manual_seed(1)))


def train(model, steps=10, lr=1e-2, optimizer=None, schedule=None, accumulate=1, to_none=True):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr)
    scheduler = schedule and torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    with Tally(model, optimizer, accumulate=accumulate, **QUIET) as tally:
        for batch in tally.batches(data(steps * accumulate)):
            model(batch).backward()
            if tally.should_step:
                optimizer.step()
                optimizer.zero_grad(set_to_none=to_none)
                if scheduler:
                    scheduler.step()
    return record_rows("run", "stall")


def unchanged(before, model):
    return {n: p.numel() for n, p in model.named_parameters() if torch.equal(p, before[n])}


@pytest.mark.parametrize(
    "route",
    [unused, lambda net, h, n: h + net.extra(h).detach(), lambda net, h, n: h + 0 * net.extra(h)],
    ids=["unused", "detached", "times zero"],
)
@pytest.mark.parametrize("steps", [10, 200])
def test_a_layer_with_no_gradient_is_named_once(route, steps):
    model = Net(route)
    before = snapshot(model)
    (row,) = train(model, steps, optimizer=torch.optim.Adam(model.parameters()))
    still = unchanged(before, model)
    assert (row["cause"], row["names"], row["tensors"]) == ("no_gradient", list(still), 2)
    assert row["weights"] == sum(still.values()) and row["step"] == row["steps"] == min(steps, 64)


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_updates_that_round_away_are_found(dtype, name):
    model = Net().to(dtype)
    optimizer, before = torch.optim.AdamW(model.parameters(), 1e-5, eps=1e-4), []
    optimizer.register_step_pre_hook(lambda *_: before.append(snapshot(model)))
    (row,) = train(model, optimizer=optimizer)
    matrices = [name for name, param in model.named_parameters() if param.dim() > 1]
    moved = torch.cat([(before[3][n] != before[7][n]).flatten() for n in matrices])
    assert (row["cause"], row["dtype"], row["names"]) == ("rounding", name, matrices)
    assert row["weights"] == len(moved)
    assert row["moved"] == pytest.approx(moved.float().mean().item(), abs=0.06)


def test_rounding_is_found_after_a_warm_up_to_a_low_rate():
    rows = train(Net().bfloat16(), 40, 1e-5, schedule=lambda step: min(step / 20, 1))
    assert [row["cause"] for row in rows] == ["rounding"]


class Master(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-5})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            master = self.state[param].setdefault("master", param.float())
            param.copy_(master.sub_(1e-5 * param.grad.sign()))


def embedded(sparse=False):
    def route(net, hidden, number):
        return hidden + net.extra(torch.tensor([number]))

    return Net(route, lambda: nn.Embedding(5000, WIDTH, sparse=sparse))


def experts():
    def route(net, hidden, number):
        return net.extra[int(torch.randint(8, ()))](hidden)

    return Net(route, lambda: nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8)))


def with_optimizer(model, make):
    return train(model, optimizer=make(model.parameters()))


HEALTHY = {
    "plain": lambda: train(Net()),
    "too short to tell": lambda: train(Net(unused), 3),
    "LoRA": lambda: train(Net(extra=lora), schedule=lambda step: step / 100),
    "LoRA at a rate of zero": lambda: train(Net(extra=lora), 20, 0.0),
    "bf16 at a rate of zero": lambda: train(Net().bfloat16(), 20, 0.0),
    "bf16 at a high rate": lambda: train(Net().bfloat16(), lr=1e-3),
    "bf16 in a warm-up": lambda: train(Net().bfloat16(), 40, 1e-3, schedule=lambda s: s / 4000),
    "accumulation": lambda: train(Net().bfloat16(), accumulate=4),
    "a low rate in fp32": lambda: train(Net(), lr=1e-6),
    "master weights": lambda: with_optimizer(Net().bfloat16(), Master),
    "an embedding": lambda: train(embedded().bfloat16()),
    "sparse": lambda: with_optimizer(embedded(True).bfloat16(), lambda p: torch.optim.SGD(p, 0.3)),
    "experts": lambda: train(experts()),
    "experts with zeroed gradients": lambda: train(experts(), 100, to_none=False),
    "a late layer": lambda: train(Net(lambda net, h, n: net.extra(h) if n > 30 else h), 40),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_has_no_row(case):
    assert HEALTHY[case]() == []


def test_steps_that_a_scaler_skips_and_a_closure_are_no_stall():
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    first, second = (
        torch.optim.AdamW(model.body.parameters()),
        torch.optim.SGD(model.extra.parameters()),
    )
    model.head.requires_grad_(False)
    with Tally(model, first, second, **QUIET) as tally:
        for batch in tally.batches(data(30)):
            with torch.autocast("cpu", torch.float16):
                scaler.scale(model(batch)).backward()
            scaler.step(first)
            scaler.update()
            model.zero_grad()
            second.step(lambda batch=batch: model(batch).backward())
            model.zero_grad()
    assert scaler.get_scale() < 2.0**22 and record_rows("run", "stall") == []


@pytest.mark.parametrize("detached", [False, True])
def test_a_generator_that_takes_turns_is_stalled_only_if_detached(detached):
    nets = {"maker": nn.Linear(WIDTH, WIDTH), "critic": nn.Linear(WIDTH, 1)}
    optimizers = [torch.optim.Adam(net.parameters()) for net in nets.values()]
    with Tally(nets, optimizers, **QUIET) as tally:
        for batch in tally.batches(data(20)):
            fake, turn = nets["maker"](batch), tally.step % 2
            nets["critic"](fake.detach() if turn or detached else fake).square().mean().backward()
            optimizers[turn].step()
            for optimizer in optimizers:
                optimizer.zero_grad()
    names = [row["names"] for row in record_rows("run", "stall")]
    assert names == [["maker.weight", "maker.bias"]] * detached


def test_a_stall_is_withdrawn_when_the_weights_train_after_all():
    model = Net(lambda net, h, n: net.extra(h) if n == 101 else h).bfloat16()
    rows = train(model, 140, schedule=lambda step: 1e-3 if step < 70 else 1)
    assert [(row["cause"], row["step"], row["weights"] > 0) for row in rows] == [
        ("no_gradient", 64, True),
        ("rounding", 64, True),
        ("no_gradient", 101, False),
        ("rounding", 128, False),
    ]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__.partition(".")[0])
        return func(*args, **(kwargs or {}))


def test_sampling_changes_nothing_and_ends_early_in_a_healthy_run(monkeypatch):
    model, sampling = Net(extra=lora).bfloat16(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with Tally(model, optimizer, **QUIET) as tally:
        for batch in tally.batches(data(40)):
            model(batch).backward()
            with Operators() as seen:
                optimizer.step()
            optimizer.zero_grad()
            sampling += [tally.step] * ("any" in seen.names or "take" in seen.names)
    random_state = torch.get_rng_state()
    monkeypatch.setenv("STEPTALLY", "0")
    train(bare := Net(extra=lora).bfloat16(), 40)
    assert sampling == [1, 2, 4, 8]
    assert same_weights(model, bare) and torch.equal(random_state, torch.get_rng_state())


def test_a_fault_in_sampling_is_one_warning(monkeypatch):
    monkeypatch.setattr("steptally.adapters.torch.params.stalled_weights._stack", None)
    with pytest.warns(TallyWarning, match="sampling the weights failed") as caught:
        assert train(Net(unused)) == []
    assert len(caught) == 1 and len(record_rows("run", "step")) == 10


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_the_trainers_find_both_causes(framework):
    net = Net(unused).bfloat16()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x):
            return {"loss": self.net(x)}

        training_step = forward

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-5)

    if framework == "lightning":
        trainer(lightning_adapter.Tally(**QUIET), max_epochs=1).fit(Module(), iter(data(10)))
    else:
        args = transformers.TrainingArguments(
            "out", use_cpu=True, max_steps=10, save_strategy="no", learning_rate=1e-5
        )
        samples, tally = [{"x": x} for x in data(1)[0]], transformers_adapter.Tally(**QUIET)
        transformers.Trainer(Module(), args, train_dataset=samples, callbacks=[tally]).train()
    assert {row["cause"]: row["names"] for row in record_rows("run", "stall")} == {
        "no_gradient": ["net.extra.weight", "net.extra.bias"],
        "rounding": ["net.body.0.weight", "net.head.weight"],
    }
