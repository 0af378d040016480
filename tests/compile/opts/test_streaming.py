from dataclasses import replace

import numpy as np
import pytest

from nbgrad import Tensor, capture
from nbgrad.compile.opts.apply import show_opts
from nbgrad.compile.opts.axes import IllegalOpt
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.render.machine import assembly
from nbgrad.compile.target import TARGETS, Options
from nbgrad.runtime.settings import Context


def kernel_for(result, target, opts=()):
    machine = replace(TARGETS[target], level3_bytes=1 << 20)
    return compile_graph(result.schedule().graph, machine, Options(opts=opts)).calls[0].kernel


def zeros(*shape):
    return Tensor(np.zeros(shape, np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "float64", "bool"])
@pytest.mark.parametrize("width", [64, 67])
def test_streamed_values_are_the_same_at_any_alignment(dtype, width):
    values = np.random.default_rng(0).integers(0, 3, (23, width)).astype(dtype)
    with Context(OPTS="vectorize(j, 16) bind(i, cores) stream(out)"), capture() as report:
        flipped = Tensor(values).flip(0).numpy()
    np.testing.assert_array_equal(flipped, values[::-1])
    assert "out is written past the caches" in report.kernels[0].loops


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_recipes_stream_what_would_not_stay_in_the_cache(target):
    kernel = kernel_for(zeros(300, 512).softmax(), target)
    assert "vmovnt" in (code := assembly(kernel.source.text, kernel.target)) and "sfence" in code
    for kept in (zeros(100, 512).softmax(), zeros(3000, 512).sum(1), zeros(1000, 131).softmax()):
        assert "stream" not in show_opts(kernel_for(kept, target).opts)


def test_parts_of_a_cache_line_are_not_streamed():
    assert "stream" in show_opts(kernel_for(zeros(512, 512).T.contiguous(), "avx512").opts)
    assert "stream" not in show_opts(kernel_for(zeros(512, 512).T.contiguous(), "avx2").opts)


@pytest.mark.parametrize(
    ("opts", "why"), [("stream(a)", "a is not an output. The outputs are: out"), ("stream(out)", "reads out again")]
)
def test_refusals(opts, why):
    with pytest.raises(IllegalOpt, match=why):
        kernel_for(zeros(8, 8).cumsum(0), "avx2", ((0, opts),))


def test_only_a_cpu_streams():
    with pytest.raises(IllegalOpt, match="cannot stream out: only LLVM's code for a CPU"):
        kernel_for(zeros(8) + 1, "opencl", ((0, "stream(out)"),))
