import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from nbgrad import Tensor, Variable, jit
from tests.oracle import assert_close, compare, compare_errors, sample

SHAPES = (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3)


def both(**options):
    def theirs(*inputs):
        with sdpa_kernel(SDPBackend.MATH):  # the only one with second derivatives
            return F.scaled_dot_product_attention(*inputs, **options)

    return lambda *inputs: Tensor.scaled_dot_product_attention(*inputs, **options), theirs


@pytest.mark.parametrize("options, order", [({}, 2), ({"is_causal": True}, 1), ({"scale": 0.3}, 0)])
def test_attention(options, order):
    compare(*both(**options), *SHAPES, order=order, atol=1e-5)


def test_masks_and_a_fully_masked_row():
    allowed = sample(3, 5) > -1
    allowed[1], allowed[2, :3] = False, False
    compare(*both(), *SHAPES, allowed, atol=1e-5)
    compare(*both(), *SHAPES, np.where(allowed, sample(2, 1, 3, 5), -np.inf).astype(np.float32), atol=1e-5)


def test_grouped_heads():
    compare(*both(enable_gqa=True), (2, 6, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3), (6, 3, 5), atol=1e-5)
    compare(*both(enable_gqa=True, is_causal=True), (6, 3, 4), (2, 5, 4), (3, 5, 3), order=0)


def test_broadcast_and_empty_shapes():
    compare(*both(), (2, 3, 4), (5, 4), (1, 5, 2), order=0)
    compare(*both(), (3, 4), (0, 4), (0, 2), order=0)
    compare(*both(), (0, 4), (3, 4), (3, 2), order=0)


def test_large_scores_and_nan():
    query = sample(3, 4) * 1000
    query[0, 0] = np.nan
    compare(*both(), query, (5, 4), (5, 2), order=0)


def test_half_precision_is_computed_in_32_bits():
    compare(*both(), *[sample(*shape, dtype=np.float16) * 200 for shape in SHAPES], order=0, rtol=1e-3)


@pytest.mark.parametrize("length", [1, 4])
def test_a_variable_length(length):
    ours, theirs = both(is_causal=True)
    n = Variable("n", 1, 6).bind(length)
    compare(
        lambda *xs: ours(*[x[:, :n] for x in xs]),
        lambda *xs: theirs(*[x[:, :length] for x in xs]),
        *[(2, 6, 4)] * 3,
        atol=1e-5,
    )


def test_dropout_follows_training():
    x, value = Tensor.zeros(16, 1), Tensor.eye(16)
    assert_close(x.scaled_dot_product_attention(x, value, dropout_p=0.5), np.full((16, 16), 1 / 16))
    with Tensor.train():
        assert set(x.scaled_dot_product_attention(x, value, dropout_p=0.5).numpy().flat) == {0, 1 / 8}


@pytest.mark.parametrize(
    "inputs, options",
    [
        ([(4,), (4,), (4,)], {}),
        ([(3, 4), (5, 3), (5, 2)], {}),
        ([(3, 4), (5, 4), (4, 2)], {}),
        ([(4, 3, 4), (2, 5, 4), (2, 5, 4)], {}),
        ([(4, 3, 4), (3, 5, 4), (3, 5, 4)], {"enable_gqa": True}),
        ([*SHAPES, (3, 4)], {}),
        ([*SHAPES, (2, 2, 2, 3, 5)], {}),
        ([*SHAPES, (3, 5)], {"is_causal": True}),
        ([*SHAPES, np.ones((3, 5), np.int32)], {}),
    ],
)
def test_errors(inputs, options):
    compare_errors(*both(**options), *inputs)


def test_one_trace_serves_every_length_of_a_cache():
    ours, theirs = both(enable_gqa=True)
    query, key, value = sample(4, 1, 8), sample(2, 9, 8), sample(2, 9, 8, seed=1)
    keys, values = Tensor(key), Tensor(value)

    @jit
    def attend(query, n):
        return ours(query, keys[:, :n], values[:, :n])

    for n in range(2, 10):
        expected = theirs(*map(torch.tensor, (query, key[:, :n], value[:, :n])))
        assert_close(attend(Tensor(query), Variable("n", 1, 9).bind(n)), expected, atol=1e-5)
    assert attend.trace_count == 1
