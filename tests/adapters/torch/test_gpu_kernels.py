"""Kernels that need a GPU, called on tensors that have shapes and no data."""

import pytest
import torch

from steptally.adapters.torch.flops.counter import FlopCounter

pytestmark = pytest.mark.slow

aten = torch.ops.aten
#: Two sequences, four heads of width 16, 8 queries and 24 keys.
ATTENTION = 4 * 2 * 4 * 8 * 24 * 16


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=dtype.is_floating_point)


def counted(function, backward=True):
    with FlopCounter({}) as counter:
        result = function()
        if backward:
            (result[0] if isinstance(result, tuple) else result).sum().backward()
    assert counter.fault is None and not counter.opaque
    return counter.sum.flops().model


@pytest.mark.parametrize(
    "kernel",
    [
        aten._scaled_dot_product_flash_attention,
        lambda *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, True),
        lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True),
        lambda *qkv: aten._flash_attention_forward(
            *(x.transpose(1, 2) for x in qkv), None, None, 8, 24, 0.0, False, False
        ),
        lambda *qkv: aten._efficient_attention_forward(
            *(x.transpose(1, 2) for x in qkv), None, None, None, 8, 24, 0.0, 0, True
        ),
    ],
    ids=["flash", "efficient", "cudnn", "flash, heads last", "efficient, heads last"],
)
def test_fused_attention_and_its_backward_cost_three_forward_passes(kernel):
    q, k, v = meta(2, 4, 8, 16), meta(2, 4, 24, 16), meta(2, 4, 24, 16)
    assert counted(lambda: kernel(q, k, v)) == {"bf16": 3 * ATTENTION}


def test_packed_sequences_attend_only_within_themselves():
    borders, x = torch.tensor([0, 3, 10], dtype=torch.int32), meta(10, 4, 16)
    arguments = (x, x, x, borders, borders, 7, 7, 0.0, False, False)
    flops = counted(lambda: aten._flash_attention_forward(*arguments), backward=False)
    assert flops == {"bf16": 4 * 4 * (3**2 + 7**2) * 16}


def test_cudnns_recurrent_layer_applies_each_matrix_to_each_token():
    weights = [meta(64, 32), meta(64, 16), meta(64), meta(64)]
    state = meta(1, 2, 16)
    arguments = (meta(12, 2, 32), weights, 4, None, state, state, 2, 16, 0, 1)
    settings = (False, 0.0, False, False, [], None)
    flops = counted(lambda: aten._cudnn_rnn(*arguments, *settings), backward=False)
    assert flops == {"bf16": 2 * 24 * 64 * (32 + 16)}


def test_each_token_of_a_grouped_product_meets_one_expert():
    offsets = meta(4, dtype=torch.int32)
    flops = counted(lambda: aten._grouped_mm(meta(32, 16), meta(4, 16, 64), offsets), False)
    assert flops == {"bf16": 2 * 32 * 16 * 64}


def test_a_product_in_eight_bits_has_that_dtype():
    left, right = (meta(n, 32, dtype=torch.float8_e4m3fn).detach() for n in (16, 64))
    scale = meta(dtype=torch.float32).detach()
    flops = counted(
        lambda: aten._scaled_mm(left, right.T, scale, scale, out_dtype=torch.bfloat16), False
    )
    assert flops == {"fp8": 2 * 16 * 32 * 64}
