import enum
import tracemalloc
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils, nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st

from steptally import ConfigError, ParamCount, TallyWarning
from steptally.adapters.jax import Tally, count_params
from support.flax_training import (
    BODY,
    DEVICES,
    HEAD,
    NnxNet,
    batches,
    changed_weights,
    make_params,
    make_state,
    pmap_step,
    several_devices,
    sharded,
    split,
)

pytestmark = pytest.mark.slow

ONLY_HEAD = {"body": False, "head": True}
ONLY_BODY = {"body": True, "head": False}
LABELS = {"body": "frozen", "head": "top"}
ADAM, SGD, ZERO = optax.adam(0.1), optax.sgd(0.1), optax.set_to_zero()
FREEZE = optax.freeze(ONLY_BODY)


def noise(tree, seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(random.normal(size=x.shape), x.dtype), tree)


def really_changed(tx, params, updates=8, **extra):
    """The reference: run the optimizer, and look."""

    @jax.jit
    def update(params, state, grads):
        change, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, change), state

    now, state = params, tx.init(params)
    for seed in range(updates):
        now, state = update(now, state, noise(params, seed + 1))
    return changed_weights(params, now)


def by_size(params):
    return jax.tree.map(lambda x: "large" if x.size > 8 else "small", params)


TRANSFORMATIONS = {
    "adamw": optax.adamw(0.1),
    "stateless sgd": SGD,
    "nothing": ZERO,
    "a rate of zero": optax.sgd(0.0),
    "multi_transform": optax.multi_transform({"top": ADAM, "frozen": ZERO}, LABELS),
    "partition over sgd": optax.partition({"top": SGD, "frozen": ZERO}, LABELS),
    "labels by size": optax.partition({"large": SGD, "small": ZERO}, by_size),
    "selective_transform": optax.selective_transform(optax.adamw(0.1), freeze_mask=ONLY_BODY),
    "freeze last": optax.chain(optax.adamw(0.1), FREEZE),
    "masked with a freeze": optax.chain(optax.masked(ADAM, ONLY_HEAD), FREEZE),
    "named_chain": optax.named_chain(("freeze", FREEZE), ("adam", ADAM)),
    "clip by norm": optax.chain(FREEZE, optax.clip_by_global_norm(1.0), ADAM),
    "clip by value": optax.chain(FREEZE, optax.clip(1.0), optax.zero_nans(), SGD),
    "adaptive clip": optax.chain(FREEZE, optax.adaptive_grad_clip(1.0), SGD),
    "noise after a freeze": optax.chain(FREEZE, optax.add_noise(1.0, 0.5, key=0), SGD),
    "decay masked too": optax.chain(FREEZE, optax.adamw(0.1, weight_decay=0.1, mask=ONLY_HEAD)),
    "MultiSteps": optax.MultiSteps(optax.chain(FREEZE, ADAM), 4),
    "MultiSteps as a tuple": optax.MultiSteps(ADAM, 4).gradient_transformation(),
    "apply_every": optax.chain(FREEZE, optax.apply_every(2), SGD),
    "apply_if_finite": optax.apply_if_finite(optax.chain(FREEZE, ADAM), 3),
    "inject_hyperparams": optax.chain(
        FREEZE, optax.inject_hyperparams(optax.adamw)(0.1, weight_decay=0.0)
    ),
    "warm-up from zero": optax.adam(optax.warmup_cosine_decay_schedule(0.0, 0.1, 5, 50)),
    "injected warm-up": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0, 1, 3, 4)),
    "thawed later": optax.chain(optax.conditionally_transform(FREEZE, lambda step: step < 4), SGD),
    "flatten": optax.chain(FREEZE, optax.flatten(ADAM), FREEZE),
    "muon": optax.contrib.muon(0.1),
    "muon after a freeze": optax.chain(FREEZE, optax.contrib.muon(0.1)),
    **{
        f"{name} after a freeze": optax.chain(FREEZE, getattr(optax, name)(0.1))
        for name in (
            *("adabelief", "adadelta", "adafactor", "adagrad", "adam", "adamax", "amsgrad"),
            *("lamb", "lars", "nadam", "novograd", "radam", "rmsprop", "sign_sgd", "sm3", "yogi"),
        )
    },
    "lion after a freeze": optax.chain(FREEZE, optax.lion(0.1, weight_decay=0.0)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_trainable_is_what_really_changes(name):
    tx, params = TRANSFORMATIONS[name], noise(make_params(), 0)
    count = count_params(params, tx=tx)
    assert count.trainable == sum(count.groups.values()) == really_changed(tx, params)
    assert count.total == BODY + HEAD


masks = st.fixed_dictionaries(dict.fromkeys("abc", st.booleans()))
transformations = st.recursive(
    st.sampled_from([ADAM, SGD, ZERO, optax.clip(0.5), optax.adamw(0.1, weight_decay=0.5)]),
    lambda inner: st.one_of(
        st.builds(optax.chain, inner, inner),
        st.builds(optax.masked, inner, masks),
        st.builds(lambda a, b, m: optax.partition({True: a, False: b}, m), inner, inner, masks),
        st.builds(lambda tx: optax.apply_if_finite(tx, 1), inner),
    ),
    max_leaves=4,
)


@settings(max_examples=40)
@given(transformations)
def test_trainable_is_what_really_changes_in_any_composition(tx):
    params = noise({"a": np.ones(1, "f"), "b": np.ones(2, "f"), "c": np.ones(4, "f")}, 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(does not freeze|weight decay)", TallyWarning)
        assert count_params(params, tx).trainable == really_changed(tx, params, 2)


def test_masked_does_not_freeze_and_gets_a_warning():
    params = {"inside": jnp.ones(9), "outside": jnp.ones(2)}
    tx = optax.masked(SGD, {"inside": True, "outside": False})
    with pytest.warns(TallyWarning, match="does not freeze.*: outside"):
        assert count_params(params, tx=tx).trainable == really_changed(tx, params) == 11


def test_weight_decay_after_a_freeze_moves_the_weights_and_gets_a_warning():
    tx, params = optax.chain(FREEZE, optax.adamw(0.1, weight_decay=0.1)), noise(make_params(), 0)
    with pytest.warns(TallyWarning, match="weight decay.*: body.bias, body.kernel"):
        assert count_params(params, tx=tx).trainable == really_changed(tx, params) == BODY + HEAD


def test_a_long_wait_for_the_first_update_is_no_freeze():
    late = optax.join_schedules([optax.constant_schedule(0.0), lambda _: 0.1], [10**6])
    injected = optax.inject_hyperparams(optax.adam)(learning_rate=0.0)
    for tx in (optax.MultiSteps(ADAM, 10**6), optax.adam(late), injected):
        assert count_params(make_params(), tx=tx).frozen == 0


def test_transformations_that_need_the_loss_are_counted():
    params = noise(make_params(), 0)
    for tx in (optax.chain(ADAM, optax.contrib.reduce_on_plateau()), optax.polyak_sgd()):
        tx = optax.chain(tx, FREEZE)
        assert count_params(params, tx=tx).trainable == really_changed(tx, params, value=1.0)
    assert count_params(params, tx=optax.lbfgs()).trainable == BODY + HEAD


def test_lookaheads_slow_copy_is_not_counted():
    params = optax.LookaheadParams.init_synced(make_params())
    assert count_params(params, tx=optax.lookahead(ADAM, 2, 0.5)).total == BODY + HEAD


class Part(enum.Enum):
    TOP = 1
    REST = 2

    def __lt__(self, other):
        return self.value < other.value


def test_groups_carry_the_users_labels_and_not_those_of_optax():
    def groups(tx):
        return count_params(make_state(tx)).groups

    two = optax.partition({"top": SGD, "frozen": optax.sgd(0.01), "unused": SGD}, LABELS)
    assert groups(two) == {"frozen": BODY, "top": HEAD}
    wrapped = optax.MultiSteps(optax.apply_if_finite(optax.chain(optax.clip(1), two), 1), 2)
    assert groups(wrapped) == {"frozen": BODY, "top": HEAD}
    nested = optax.partition({"all": two}, lambda params: "all")
    assert groups(nested) == {"all/frozen": BODY, "all/top": HEAD}
    by_enum = optax.partition(dict.fromkeys(Part, SGD), {"body": Part.REST, "head": Part.TOP})
    assert groups(by_enum) == {"REST": BODY, "TOP": HEAD}
    assert groups(TRANSFORMATIONS["multi_transform"]) == {"top": HEAD}
    assert groups(TRANSFORMATIONS["selective_transform"]) == {"head": HEAD}
    assert groups(TRANSFORMATIONS["muon"]) == {"body-head": BODY + HEAD}


def test_states_by_name_and_frozen_trees():
    states = {"unet": make_state(), "text_encoder": make_state(TRANSFORMATIONS["multi_transform"])}
    count = count_params(states, frozen={"vae": make_params(), "teacher": make_state()})
    whole = BODY + HEAD
    groups = {"unet": whole, "text_encoder/top": HEAD}
    assert count == ParamCount(whole + HEAD, BODY + 2 * whole, groups)


def test_batch_statistics_and_random_keys_are_not_parameters():
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(use_running_average=True)(nn.Dense(3, name="cache")(x))

    class State(TrainState):
        batch_stats: dict
        key: jax.Array

    variables = Normed().init(jax.random.key(0), jnp.ones((1, 2)))
    state = State.create(apply_fn=None, tx=ADAM, key=jax.random.key(0), **variables)
    extras = {**variables, "cache": {"k": jnp.ones(5)}, "dropout": jax.random.PRNGKey(0)}
    assert count_params(state).total == count_params(variables, tx=ADAM).total == 9 + 6
    assert count_params(state, frozen=extras).frozen == 9 + 6
    assert count_params(state, frozen={"a": extras, "b": variables["params"]}).frozen == 2 * 15


def test_the_state_for_fp8_is_not_counted():
    layer = nn.Dense(3, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    variables = layer.init(jax.random.key(0), jnp.ones((1, 2)))
    assert len(variables) == 2
    assert count_params(TrainState.create(apply_fn=None, params=variables, tx=ADAM)).total == 9


def test_partitioned_boxes_are_seen_through():
    init = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
    variables = nn.Sequential([nn.Dense(3, kernel_init=init)]).init(jax.random.key(0), jnp.ones(2))
    assert count_params(variables, tx=ADAM).groups == {"layers_0": 9}


class Adapted(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layer = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
        self.again = self.layer
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
        self.head.kernel = self.layer.kernel


@pytest.mark.parametrize(
    "wrt", [nnx.Param, nnx.LoRAParam, nnx.All(nnx.Param, nnx.PathContains("norm"))], ids=str
)
def test_nnx_trains_what_its_filter_selects_and_shared_variables_count_once(wrt):
    model = Adapted()
    optimizer = nnx.Optimizer(model, ADAM, wrt=wrt)
    count = count_params(model, optimizer)
    before = jax.tree.map(np.array, nnx.state(model, nnx.Param))
    optimizer.update(model, noise(nnx.state(model, wrt), 0))
    assert count.trainable == changed_weights(before, nnx.state(model, nnx.Param)) > 0
    assert count.total == (16 + 4) + 2 * 8 + 8


def test_nnx_with_several_optimizers_models_and_a_frozen_one():
    model, other = NnxNet(), NnxNet()
    other.head = model.head
    parts = [nnx.Optimizer(model, ADAM, wrt=nnx.PathContains(name)) for name in ("body", "head")]
    count = count_params(model, *parts, frozen=other)
    assert count == ParamCount(BODY + HEAD, BODY, {"body": BODY, "head": HEAD})
    named = {
        "a": (model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)),
        "b": nnx.ModelAndOptimizer(other, ADAM),
    }
    assert count_params(named) == ParamCount(2 * BODY + HEAD, 0, dict.fromkeys("ab", BODY + HEAD))


def test_nnx_with_labels_and_in_a_train_state_and_abstract():
    tx = optax.partition(
        {"top": ADAM, "frozen": ZERO},
        lambda params: jax.tree.map_with_path(lambda path, _: LABELS[path[0].key], params),
    )
    model, expected = NnxNet(), ParamCount(HEAD, BODY, {"top": HEAD})
    assert count_params(model, nnx.Optimizer(model, tx, wrt=nnx.Param)) == expected
    graph, params = nnx.split(model)
    assert count_params(nnx.TrainState.create(graph, params=params, tx=tx)) == expected
    shapes = nnx.eval_shape(lambda: (net := NnxNet(), nnx.Optimizer(net, tx, wrt=nnx.Param)))
    assert count_params(*shapes) == expected


@several_devices
def test_sharded_arrays_count_at_their_global_size():
    assert count_params(sharded(make_state())).trainable == BODY + HEAD
    # One row on each device: the very layout of a replicated tree.
    for rows in (noise(np.ones((DEVICES, 8), "f"), 0), np.ones((DEVICES, 8), "f")):
        tree = sharded({"w": rows})
        count = count_params(tree, tx=SGD, frozen=tree)
        assert count.trainable == count.frozen == DEVICES * 8


def test_a_state_replicated_for_pmap_counts_once():
    state = jax_utils.replicate(make_state(TRANSFORMATIONS["labels by size"]))
    frozen = {"replicated": jax_utils.replicate(make_params()), "plain": make_params()}
    expected = ParamCount(32, 17 + 2 * (BODY + HEAD), {"large": 32})
    assert count_params(state, frozen=frozen) == expected
    stepped, _ = jax.pmap(pmap_step, "devices")(state, split(batches(1, DEVICES)[0]))
    assert count_params(stepped, frozen=frozen) == expected
    assert count_params(stepped.params, tx=SGD).total == BODY + HEAD
    stacked = jax.tree.map(lambda x: jnp.stack([x] * 3), make_state())
    assert count_params(stacked).total == BODY + HEAD


def test_each_member_of_an_ensemble_counts():
    def member(key):
        params = {"w": jax.random.normal(key, (5, 2))}
        return TrainState.create(apply_fn=None, params=params, tx=ADAM)

    assert count_params(jax.vmap(member)(jax.random.split(jax.random.key(0), 3))).trainable == 30


def test_twelve_billion_parameters_count_with_no_memory_of_their_size():
    def block():
        shapes = {"qkv": (5120, 15360), "out": (5120, 5120), "up": (5120, 20480)}
        shapes |= {"down": (20480, 5120), "norm": (5120,)}
        return {name: jax.ShapeDtypeStruct(s, jnp.bfloat16) for name, s in shapes.items()}

    params = {f"block{i}": block() for i in range(39)}
    freeze = optax.freeze({name: name == "block0" for name in params})
    tx = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-4), freeze), 8)
    state = jax.eval_shape(lambda p: TrainState.create(apply_fn=None, params=p, tx=tx), params)
    on_device = sum(array.nbytes for array in jax.live_arrays())
    tracemalloc.start()
    count = count_params(state)
    _, on_host = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    each = 12 * 5120**2 + 5120
    assert (count.trainable, count.frozen) == (38 * each, each) and count.total > 12 * 10**9
    assert on_host < 200e6 and sum(array.nbytes for array in jax.live_arrays()) < on_device + 1e6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [make_params()], "'body' came with no optimizer.*tx="),
        (lambda: [{"unet": make_state(), "vae": make_params()}], "'vae' came with.*frozen="),
        (lambda: [NnxNet()], "only its nnx.Optimizer"),
        (lambda: [NnxNet(), ADAM], "only its nnx.Optimizer"),
        (lambda: [make_params(), optax.adam], "came with a function"),
        (lambda: ["weights.msgpack", ADAM], "hold a str"),
        (lambda: [{}], "no optimizer"),
    ],
)
@pytest.mark.parametrize("reader", [count_params, Tally])
def test_a_model_in_no_known_form_is_refused_with_the_fix(reader, arguments, message):
    with pytest.raises(ConfigError, match=message):
        reader(*arguments())


def test_an_optimizer_that_does_not_fit_its_parameters_is_an_error():
    with pytest.raises(ConfigError, match="cannot be traced"):
        count_params({"other": jnp.ones(2)}, tx=FREEZE)
