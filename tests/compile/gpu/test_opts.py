import random
import re

import pytest

from nbgrad.compile.ir.combiner import MAXIMUM
from nbgrad.compile.ir.dtype import BFLOAT16, FLOAT16, FLOAT32, INT32
from nbgrad.compile.ir.graph import AttentionMaximum
from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.opts.apply import show_opts
from nbgrad.compile.opts.axes import IllegalOpt
from nbgrad.compile.opts.legal import legal_opts
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.target import TARGETS, Options
from nbgrad.runtime.search import attempts
from tests.compile import graphs as g
from tests.compile.gpu.simulated import GPUS, Simulator, check, random_gpu_opts, simulated
from tests.compile.kernels import case_of, formula_of
from tests.compile.running import Expected, compiled, run, seeds


def product(rows, columns, terms, dtype=FLOAT16, make=g.Case):
    case = make(0)
    a, b = (case.input(*shape, dtype=dtype).cast(FLOAT32) for shape in ((rows, terms), (terms, columns)))
    return case.returning(g.matmul(a, b).apply(Op.MAX, 0))


def attention(queries, keys, features, seed=0):
    """As scaled_dot_product_attention records it. The number of keys is a variable if it is odd."""
    case = g.Case(seed)
    keys = case.size(case.random.integers(1, keys + 1), 1, keys) if keys % 2 else keys
    scores = g.matmul(case.input(queries, features), g.permute(case.input(keys, features), 1, 0)) * (0.25 / features)
    maximum = g.reshape(Node(Op.REDUCE, FLOAT32, (scores,), AttentionMaximum(MAXIMUM, (1,)), (queries,)), queries, 1)
    weights = (scores - g.expand(maximum.apply(Op.EQ, -float("inf")).where(0, maximum), queries, keys)).apply(Op.EXP)
    scale = g.expand(1 / g.reshape(g.reduce(weights, 1), queries, 1), queries, features)
    return case.returning(g.fused(g.matmul(weights, case.input(keys, features)) * scale))


@pytest.mark.parametrize(
    ("gpu", "dtype", "instruction"),
    [("sm_75", FLOAT16, "m16n8k8"), ("sm_80", FLOAT16, "m16n8k16"), ("sm_90", BFLOAT16, "m16n8k16")],
)
@pytest.mark.parametrize("sizes", [(16, 16, 16), (131, 67, 53), (128, 128, 64)])
def test_each_gpu_gets_its_own_matrix_instruction(gpu, dtype, instruction, sizes):
    assert f"mma_{instruction}(" in check(product(*sizes, dtype), GPUS[gpu]).source.text


def two_products():
    case = g.Case(0)
    first, second = (g.matmul(case.input(7, 3), case.input(3, 5)) for _ in range(2))
    return case.returning(first + second)


def test_a_gpu_without_the_instruction_multiplies_in_registers():
    assert "mma" not in check(product(32, 32, 32, BFLOAT16), GPUS["sm_75"]).source.text


@pytest.mark.parametrize("seed", seeds(12))
def test_random_opts_around_tensorize_keep_the_result(seed):
    chance = random.Random(seed)
    case = product(*(chance.choice([5, 8, 16, 19, 37]) for _ in range(3)))
    opts = random_gpu_opts(
        formula_of(case, GPUS["sm_80"]),
        GPUS["sm_80"],
        chance,
        6,
        chance.choice(["tensorize(i, j, k)", "tensorize(j, i, k, 8)"]),
    )
    assert "mma" in check(case, GPUS["sm_80"], opts).source.text


@pytest.mark.parametrize("seed", seeds(8))
def test_rescale_keeps_the_result_on_a_cpu_and_on_gpus(seed):
    chance = random.Random(seed)
    case = attention(chance.choice([8, 13, 37]), chance.choice([8, 37, 70, 131]), chance.choice([8, 12]), seed)
    Expected(case).check(run(compiled(case, opts=((0, f"rescale(k, {chance.choice([1, 5, 16, 200])})"),)), case))
    assert "rescale" in show_opts(check(case, GPUS[chance.choice(["sm_80", "wgsl", "opencl"])]).opts)


def test_a_block_with_a_matrix_instruction_is_made_of_whole_warps():
    opts = "stage(a) tensorize(i, j, k) place(a_tile, i0) bind(a_tile.j, threads)"
    assert check(product(19, 16, 37), GPUS["sm_80"], opts).grids[-1].threads == 64


@pytest.mark.parametrize(
    ("shape", "opts"),
    [
        ((16, 5, 37), "stage(b) tensorize(i, j, k) place(b_tile, k0) bind(j0, threads)"),
        ((5, 37, 37), "stage(b) split(i, 5) place(b_tile, i0) bind(i0, threads) bind(j, threads)"),
    ],
)
def test_every_thread_computes_what_is_placed_in_a_thread_axis_of_one(shape, opts):
    check(product(*shape), GPUS["sm_80"], opts)


def test_a_grid_is_split_to_fit():
    kernel = check(case_of("pointwise", (53, 7, 1)), GPUS["tiny"], "bind(i, blocks) bind(j, threads)")
    assert kernel.grids[0][:2] == ((3, 5, 4), 7)


@pytest.mark.parametrize(
    ("target", "case", "opts", "message"),
    [
        ("avx2", product(9, 9, 9), "bind(i, threads)", "this target has no threads. An axis can be bound to cores."),
        ("sm_80", product(9, 9, 9), "bind(i, cores)", "this target has no cores."),
        ("sm_80", product(9, 9, 9), "bind(k, threads)", "write factor(k, 32) bind(k1, threads) in its place."),
        (
            "sm_80",
            product(64, 64, 9),
            "bind(i, threads) bind(j, threads)",
            "that makes 4096, and a block has at most 1024.",
        ),
        ("sm_75", product(16, 8, 16), "tensorize(i, j, k)", "this target has m16n8k8 for float16."),
        ("avx2", product(16, 8, 16), "tensorize(i, j, k)", "this target has no matrix instructions."),
        ("sm_80", product(16, 8, 16), "tensorize(i, k, j)", "j1 must be the only one summed over."),
        ("sm_80", product(16, 8, 16), "tensorize(i, j, k) reorder(k, i)", "summed over"),
        ("sm_80", product(16, 8, 16), "tensorize(i, j, k) stage(out)", "has three axes, and out would have 2."),
        ("sm_80", product(16, 8, 16), "rescale(k, 4)", "out is not the sum over k that attention ends with"),
        ("sm_80", case_of("softmax", (4, 9, 1)), "tensorize(i, j, peak.k)", "it takes three axes of one stage"),
        (
            "wgsl",
            case_of("softmax", (4, 5000, 1)),
            "bind(i, blocks) place(total, i) place(mapped, i) bind(total.k, threads)",
            "is summed over",
        ),
        (
            "wgsl",
            case_of("softmax", (4, 5000, 1)),
            "bind(i, blocks) place(total, i) place(mapped, i) split(j, 64) bind(j1, threads)",
            "that takes 20016 bytes, and a block's shared memory has 16384.",
        ),
        (
            "sm_80",
            case_of("softmax", (4, 9, 1)),
            "bind(i, threads) place(total, i) place(mapped, i) bind(mapped.j, threads)",
            "mapped would be shared among threads, and also computed by each in i.",
        ),
        ("sm_80", product(5, 37, 19), "tensorize(i, j, k) reorder(j1, i1)", "has 16 rows and then 8 columns."),
        (
            "wgsl",
            two_products(),
            "stage(a, dot.i, dot.k) stage(b, dot.k, dot.j) stage(c, i, k)",
            "that makes 10 arguments, and a kernel has at most 8.",
        ),
    ],
)
def test_a_refusal_says_why(target, case, opts, message):
    with pytest.raises(IllegalOpt, match=re.escape(message)):
        compile_graph(case.graph, GPUS.get(target, TARGETS[target]), Options(opts=((0, opts),)))


def test_what_a_guard_tests_is_staged_even_where_the_guard_fails():
    kernel = check(case_of("scatter", (3, 13, 8)), GPUS["sm_80"], "stage(c, i)")
    assert kernel.optimised.stages[-1].guards[0].condition.arg.name == "c_tile"


def test_the_menu_suits_the_gpu():
    def menu(case, name):
        return show_opts(legal_opts(formula_of(case, GPUS[name]), GPUS[name]))

    halves = menu(product(2048, 64, 64), "sm_75")
    assert "tensorize(i, j, k, 8)" in halves and "tensorize(i, j, k, 16)" not in halves
    assert "bind(i, blocks)" in halves and "bind(j, threads)" in halves
    assert "bind(i, threads)" not in halves and "cores" not in halves
    assert "tensorize" not in menu(product(64, 64, 64, FLOAT32), "sm_80") + menu(product(64, 64, 64, INT32), "sm_80")
    assert "rescale(k, 16)" in menu(attention(32, 32, 8), "sm_80")


def test_search_tries_other_plans_that_agree():
    kernel = simulated(product(32, 32, 16, FLOAT32)).schedule.calls[0].kernel
    tried = [opts for (opts, _), _ in zip(attempts(kernel, Simulator(), 1, 1, ()), range(4), strict=False)]
    assert tried[0] == kernel.opts and len(set(tried)) == 4


def test_a_convolutions_indices_need_only_32_bits():
    (call,) = compile_graph(case_of("convolution", (56, 56, 5), make=g.Shapes).graph, TARGETS["sm_80"], Options()).calls
    assert "long long" not in call.kernel.source.text.partition("*status")[2]
