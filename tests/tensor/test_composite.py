"""Composites: one value for each, the right gradients, and attention that is found where it was written by hand."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from nbgrad import Context, Op, Tensor, Variable, capture, jit, nn, vmap
from nbgrad.compile.ir.node import in_order
from nbgrad.tensor.tensor import value_in
from tests.oracle import assert_close, sample

CALLS = {
    "matmul": lambda x: x @ x,
    "attention": lambda x: x.scaled_dot_product_attention(x, x, is_causal=True),
    "softmax": lambda x: x.softmax(1),
    "layer_norm": lambda x: x.layernorm(),
    "rms_norm": nn.RMSNorm(5, elementwise_affine=False),
    "conv": lambda x: x.conv2d(x),
    "conv_transpose": lambda x: x.conv_transpose2d(x.transpose(0, 1)),
    "sort": lambda x: x.sort().values,
    "swish": lambda x: x.silu(),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_is_one_named_value_and_agrees_with_its_primitives(name):
    data, function = sample(2, 5, 5), CALLS[name]
    x, batch = Tensor(data), Tensor(data[None])
    y, inlined = function(x), vmap(function)(batch)
    values = in_order([value_in(y)], lambda value: value.inputs)
    assert [value.arg.name for value in values if value.op is Op.COMPOSITE] == [name]
    weights = Tensor(sample(*y.shape) + 1)
    ours, theirs = (y * weights).sum().gradient(x)[0], (inlined * weights).sum().gradient(batch)[0]
    assert_close(ours, theirs[0].numpy())
    assert_close(y, inlined[0].numpy())


def test_an_operand_that_is_made_from_another_gets_only_its_own_gradient():
    def loss(x, attention):
        doubled = x * 2
        return attention(x, doubled, doubled + x).square().sum()

    ours, theirs = Tensor(sample(3, 4), requires_grad=True), torch.tensor(sample(3, 4), requires_grad=True)
    theirs.data = torch.tensor(ours.numpy())
    loss(ours, Tensor.scaled_dot_product_attention).backward()
    loss(theirs, F.scaled_dot_product_attention).backward()
    assert_close(ours.grad, theirs.grad.numpy())


def test_a_number_that_keeps_changing_compiles_nothing():
    data = sample(3, 47)
    compiled = []
    for eps in (0.1, 0.2, 0.3, 0.4):
        with capture() as report:
            assert_close(Tensor(data).layernorm(eps=eps), F.layer_norm(torch.tensor(data), (47,), eps=eps).numpy())
        compiled.append(report.kernels[0].source)
    assert compiled[1] == compiled[2] == compiled[3]


def test_jit_keeps_the_comparisons_of_an_expansion_that_was_made_before():
    image, weight, n = Tensor(sample(1, 1, 9)), Tensor(sample(1, 1, 3)), Variable("n", 1, 9)
    image[..., : n.bind(8)].conv2d(weight).realize()
    convolve = jit(lambda length: image[..., :length].conv2d(weight).sum())
    for length in (8, 3, 9):
        expected = F.conv1d(torch.tensor(image.numpy())[..., :length], torch.tensor(weight.numpy())).sum()
        assert_close(convolve(n.bind(length)), expected.numpy())
    with pytest.raises(RuntimeError, match="does not fit"):
        convolve(n.bind(2))


def by_hand(q, k, v, mask):
    return (q @ k.transpose(-1, -2) * 0.25 + mask).softmax(-1) @ v


@pytest.mark.parametrize("device", ["CPU", "PYTHON"])
def test_attention_by_hand_is_attention_and_keeps_softmaxs_nans(device):
    mask = np.zeros((32, 70), "float32")
    mask[3], mask[4, :65] = -np.inf, -np.inf
    arrays = sample(2, 32, 16), sample(2, 70, 16), sample(2, 70, 16) + 1, mask
    expected = by_hand(*map(torch.tensor, arrays)).numpy()
    with Context(DEV=device), capture() as report:
        assert_close(by_hand(*map(Tensor, arrays)), expected)
    (kernel,) = report.kernels
    assert np.isnan(expected[:, 3]).all() and ("rescale" in kernel.opts) == (device == "PYTHON")


@pytest.mark.parametrize(
    "function",
    [
        lambda s, v: s.softmax(0) @ v,
        lambda s, v: v @ s.softmax(1),
        lambda s, v: s.softmax(1) @ v[0],
        lambda s, v: s[0].softmax(0) @ v,
        lambda s, v: s[:, :1].softmax(1) @ v[:1],
        lambda s, v: s.softmax(1) @ v[None].expand(3, 6, 6),
        lambda s, v: (p := s.softmax(1)) @ v + p,
        lambda s, v: (p := s.softmax(1)) @ p,
        lambda s, v: (s.softmax(1) @ v).softmax(1) @ s,
    ],
)
def test_what_is_nearly_attention_is_right(function):
    arrays = sample(6, 6), sample(6, 6).T + 1
    assert_close(function(*map(Tensor, arrays)), function(*map(torch.tensor, arrays)).numpy())
