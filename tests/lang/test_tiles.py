"""Tiles give NumPy's and PyTorch's results, by either lowering, and use tensor cores where there are any."""

import numpy as np
import pytest
import torch

from nbgrad import Context, Tensor, capture, dtypes, lang
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.render.dialects import assembly_of
from nbgrad.compile.render.nvrtc import compile_cuda
from nbgrad.compile.target import TARGETS, Options
from nbgrad.tensor.realize import executable_for
from nbgrad.tensor.tensor import value_in
from tests.lang.kernels import block_sums, flash_attention, run, shared_matmul, tile_matmul
from tests.oracle import assert_close, sample


def test_matmul(device):
    a, b = sample(70, 40), sample(40, 45)
    assert_close(run(tile_matmul, (70, 45), a, b), a @ b, atol=1e-5)


def attention_by_torch(*arrays):
    return torch.nn.functional.scaled_dot_product_attention(*(torch.tensor(x).float() for x in arrays), is_causal=True)


def test_flash_attention(device):
    q, k, v = sample(3, 2, 50, 16)
    assert_close(run(flash_attention, q.shape, q, k, v), attention_by_torch(q, k, v), atol=1e-5)


def test_flash_attention_in_float16(quick_device):
    q, k, v = sample(3, 1, 40, 32, dtype=np.float16)
    with capture() as report:
        assert_close(run(flash_attention, q.shape, q, k, v), attention_by_torch(q, k, v), atol=2e-3)
    assert ("mma_m16n8k16" in report.kernels[0].source) == (quick_device == "PYTHON")


@pytest.mark.parametrize(("dtype", "instruction"), [(dtypes.bfloat16, "m16n8k16"), (dtypes.float32, "m16n8k8")])
def test_tensor_cores_in_the_simulator(dtype, instruction):
    a, b = sample(70, 40, low=-8, high=8, dtype=np.int32), sample(40, 45, low=-8, high=8, dtype=np.int32)
    with Context(DEV="PYTHON", TF32=1), capture() as report:
        c = Tensor.empty(70, 45).custom_kernel(Tensor(a).cast(dtype), Tensor(b).cast(dtype), fxn=tile_matmul)[0]
        assert_close(c.numpy(), a @ b)
    assert f"mma_{instruction}" in report.kernels[-1].source


def compiled_for(name, function, shape, *shapes, dtype=dtypes.float32):
    tensors = [Tensor.empty(one, dtype=dtype) for one in (shape, *shapes)]
    graph = executable_for([value_in(Tensor.custom_kernel(*tensors, fxn=function)[0])]).graph
    return compile_graph(graph, TARGETS[name], Options()).calls[-1].kernel


@pytest.mark.parametrize(
    ("name", "function", "shapes", "dtype", "instruction"),
    [
        ("sm_80", tile_matmul, [(512, 512)] * 3, dtypes.float16, "m16n8k16"),
        ("sm_75", tile_matmul, [(500, 500)] * 3, dtypes.float16, "m16n8k8"),
        ("sm_80", tile_matmul, [(512, 512)] * 3, dtypes.float32, None),
        ("sm_90", flash_attention, [(4, 256, 64)] * 4, dtypes.bfloat16, "m16n8k16"),
        ("sm_80", shared_matmul, [(50, 50)] * 3, dtypes.float32, None),
        ("sm_80", block_sums, [(2,), (100,)], dtypes.int32, None),
    ],
)
def test_compiles_for_cuda_without_spills(name, function, shapes, dtype, instruction):
    kernel = compiled_for(name, function, *shapes, dtype=dtype)
    assert f"mma.sync.aligned.{instruction}" in kernel.source.text if instruction else "mma" not in kernel.source.text
    usage = compile_cuda(kernel.source.text, kernel.target).usage
    assert usage and all(one.spilled_bytes == 0 for one in usage)


@pytest.mark.parametrize(("name", "instruction"), [("neon", "fmla"), ("avx2", "vfmadd"), ("gfx1100", "s_barrier")])
def test_compiles_for_other_machines(name, instruction):
    kernel = compiled_for(name, tile_matmul, *[(70, 70)] * 3)
    assert instruction in assembly_of(kernel.source.text, kernel.target)


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (1, 9), (17, 1), (80, 10)])
def test_maps_reductions_and_transposes_at_any_size(quick_device, shape):
    def kernel(out, sums, flipped, x, bias):
        t = x[:] + bias[:]
        t -= t.max()
        t = t.map(lambda value, least: lang.where(value < -1, least, value), t.min(axis=0))
        out[:] = t * t.rows + t.columns
        sums[:] = (t > -1).sum() + (t / 4 + 1).prod()
        flipped[:] = t.T @ t

    x, bias = sample(*shape), sample(shape[1], seed=1)
    outputs = Tensor.empty(shape), Tensor.empty(shape[0]), Tensor.empty(shape[1], shape[1])
    out, sums, flipped, *_ = Tensor.custom_kernel(*outputs, Tensor(x), Tensor(bias), fxn=kernel)
    t = x + bias - (x + bias).max(1, keepdims=True)
    t = np.where(t < -1, t.min(0), t)
    assert_close(out.numpy(), t * np.arange(shape[0])[:, None] + np.arange(shape[1]), atol=1e-4)
    assert_close(sums.numpy(), (t > -1).sum(1) + (t / 4 + 1).prod(1))
    assert_close(flipped.numpy(), t.T @ t, rtol=1e-4)


def test_both_sides_of_an_assignment_may_be_one_array(quick_device):
    def kernel(out, x):
        common = lang.shared((12, 12), x.dtype)
        common[:] = x
        common[1:, :] = common[:-1, :]
        common += common.T
        t = common.copy()
        t += t.T
        lang.mma(t, t, x)
        out[::2, :] = t

    x = sample(12, 12, dtype=np.int32)
    t = np.concatenate([x[:1], x[:-1]])
    t = 2 * (t + t.T)
    expected = np.zeros((24, 12), np.int32)
    expected[::2] = t + t @ x
    assert_close(Tensor.zeros(24, 12, dtype=dtypes.int32).custom_kernel(Tensor(x), fxn=kernel)[0].numpy(), expected)


def test_tiles_and_threads_in_one_block(quick_device):
    def kernel(out, x):
        for i in lang.blocks(0, 32, 16):
            common = lang.shared((16, 8))
            common[:] = x[i : i + 16, :].exp()
            for t in lang.threads(16):
                out[i + t] = common[15 - t, t % 8]

    x = sample(32, 8)
    rows = np.arange(32) // 16 * 16 + 15 - np.arange(32) % 16
    assert_close(run(kernel, 32, x), np.exp(x)[rows, np.arange(32) % 8])
