"""How many kernels common work takes, that fusion changes no value, and the reasons that it gives."""

import math

import numpy as np
import pytest
import torch

from nbgrad import Context, Tensor, capture, nn
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.target import TARGETS, Options
from tests.oracle import assert_close, sample


def tensors(*shapes):
    return [Tensor(sample(*shape, seed=number)) for number, shape in enumerate(shapes)]


def indices(*shape, high):
    return Tensor(sample(*shape, low=0, high=high, dtype=np.int32))


def by_hand(q, k, v, mask=lambda scores: scores):
    return mask(q @ k.transpose(-1, -2) / 4).softmax(-1) @ v


def distances(scores):
    rows, columns = scores.shape[-2:]
    return Tensor.arange(rows).unsqueeze(1) - Tensor.arange(columns)


HEADS = [(2, 4, 70, 16)] * 3
IMAGE, KERNEL = (2, 3, 9, 9), (4, 3, 3, 3)

CEILINGS = {
    "movement": (1, lambda a, b: ((a.T + 1).reshape(6, 4).flip(0).pad((1, 1)).exp()[1:] * b).relu(), (4, 6), (5, 6)),
    "matmul, bias, activation": (1, lambda a, b, c: (a @ b + c).gelu(), (9, 7), (7, 5), (5,)),
    "conv, bias, activation": (1, lambda x, w, b: x.conv2d(w, b, padding=1).relu(), IMAGE, KERNEL, (4,)),
    "reduction, transpose": (1, lambda a: a.sum(2).T.exp(), (4, 5, 6)),
    "reduction, slice": (1, lambda a: a.sum(1)[1:3] + 1, (4, 5)),
    "sum, relu, sum": (1, lambda a: a.sum(1).relu().sum(), (9, 7)),
    "two reductions": (1, lambda a, b: a.sum(1) + b.max(0), (9, 7), (5, 9)),
    "indexing": (1, lambda a: a[indices(5, high=9)][indices(3, high=5)], (9, 7)),
    "rand": (1, lambda: Tensor.manual_seed(3) or Tensor.rand(9, 7)),
    "arange": (1, lambda a: a * Tensor.arange(7), (9, 7)),
    "times one": (0, lambda a: a * 1, (9, 7)),
    "reshape": (0, lambda a: a.reshape(7, 9), (9, 7)),
    "softmax": (1, lambda a: a.softmax(), (9, 70)),
    "layer norm": (1, lambda a, w, b: a.layernorm() * w + b, (9, 70), (70,), (70,)),
    "softmax's gradient": (1, lambda a, g: a.softmax().gradient(a, gradient=g)[0], (9, 70), (9, 70)),
    "layer norm's gradient": (1, lambda a, g: a.layernorm().gradient(a, gradient=g)[0], (9, 70), (9, 70)),
    "argmax": (1, lambda a: a.argmax(1), (9, 70)),
    "cross-entropy": (2, lambda a: a.sparse_categorical_crossentropy(indices(9, high=7)), (9, 7)),
    "attention": (1, Tensor.scaled_dot_product_attention, *HEADS),
    "attention with a bias": (1, Tensor.scaled_dot_product_attention, *HEADS, (70, 70)),
    "masked attention": (1, lambda q, k, v, m: q.scaled_dot_product_attention(k, v, m > 0), *HEADS, (70, 70)),
    "causal attention": (1, lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True), *HEADS),
    "grouped attention": (
        1,
        lambda q, k, v: q.scaled_dot_product_attention(k, v, enable_gqa=True),
        HEADS[0],
        *[(2, 2, 70, 16)] * 2,
    ),
    "attention by hand": (1, by_hand, *HEADS),
    "by hand, with a bias": (1, lambda q, k, v, b: by_hand(q, k, v, lambda s: s + b), *HEADS, (4, 70, 70)),
    "by hand, with a window": (
        1,
        lambda *qkv: by_hand(*qkv, lambda s: (distances(s).abs() <= 9).where(s, -math.inf)),
        *HEADS,
    ),
    "by hand, with grouped heads": (
        1,
        lambda q, k, v: by_hand(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)),
        HEADS[0],
        *[(2, 2, 70, 16)] * 2,
    ),
    "two convs": (2, lambda x, w, v: x.conv2d(w, padding=1).relu().conv2d(v), IMAGE, KERNEL, (5, 4, 1, 1)),
}


@pytest.mark.parametrize("name", CEILINGS)
def test_work_takes_no_more_kernels_than_its_ceiling(name):
    ceiling, function, *shapes = CEILINGS[name]
    with capture() as report:
        fused = function(*tensors(*shapes)).numpy()
    assert len(report.kernels) <= ceiling
    with Context(FUSE=0, NOOPT=1):
        assert_close(fused, function(*tensors(*shapes)), 1e-4, 1e-5)


def test_a_conv_that_feeds_a_conv_is_computed_once():
    x, w, v = tensors(IMAGE, KERNEL, (5, 4, 1, 1))
    with capture() as report:
        x.conv2d(w).conv2d(v).realize()
    assert [kernel.flops for kernel in report.kernels] == [2 * 2 * 4 * 49 * 27, 2 * 2 * 5 * 49 * 4]


def test_an_adam_step_on_one_layer_takes_at_most_eight_kernels():
    layer, (x,), labels = nn.Linear(7, 5), tensors((9, 7)), indices(9, high=5)
    optimiser = nn.optim.Adam(nn.state.get_parameters(layer))
    for _ in range(2):
        with capture() as report:
            optimiser.zero_grad()
            loss = layer(x).sparse_categorical_crossentropy(labels).backward()
            optimiser.step()
            loss.item()
    assert len(report.kernels) <= 8


def test_a_reason_names_the_users_tensors_and_the_cost():
    x, w, v = tensors((8, 784), (784, 32), (32, 512))
    with capture() as report:
        h = (x @ w).relu()
        (h @ v).realize()
    assert report.kernels[0].reason.startswith("h (line")
    assert "reads each element 512 times, and each costs a 784-term" in report.kernels[0].reason


@pytest.mark.parametrize("turn", [lambda h: h, lambda h: h.T])
def test_a_16_bit_activation_is_stored_in_16_bits_and_reaches_a_tensor_core(turn):
    x, w, v = (tensor.half().realize() for tensor in tensors((32, 32), (32, 32), (32, 32)))
    result = turn((x @ w).relu()) @ v
    schedule = result.schedule()
    assert [node.dtype.name for call in schedule.calls for node in call.outputs] == ["float16", "float16"]
    on_a_gpu = compile_graph(schedule.graph, TARGETS["sm_80"], Options())
    assert all("mma_m16n8k16" in call.kernel.source.text for call in on_a_gpu.calls)
    x, w, v = (torch.tensor(tensor.numpy()) for tensor in (x, w, v))
    assert_close(result, turn((x @ w).relu()) @ v, 2e-3, 2e-2)


def test_contiguous_and_fuse_override_the_policy():
    x, w, v = tensors((8, 20), (20, 30), (30, 10))
    with capture() as parted:
        ((x + 1).contiguous() * 2).realize()
    with capture() as joined:
        result = ((x @ w).relu() @ v).fuse().numpy()
    assert (len(parted.kernels), len(joined.kernels)) == (2, 1)
    assert_close(result, np.maximum(x.numpy() @ w.numpy(), 0) @ v.numpy(), 1e-4, 1e-4)


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    (x,) = tensors((5,))
    expected = torch.tensor(x.numpy())
    for _ in range(600):
        x, expected = (x + 1) * 0.5, (expected + 1) * 0.5
    with capture() as report:
        assert_close(x, expected)
    assert 4 <= len(report.kernels) <= 6
