import pytest

from nbgrad.compile.ir.log import logging_rewrites, unlogged
from nbgrad.compile.ir.op import ELEMENTWISE, Op
from nbgrad.compile.ir.printing.loops import procedure_lines
from nbgrad.compile.pipeline import compile_graph, lower
from nbgrad.compile.target import TARGETS, Options
from tests.compile import graphs as g
from tests.compile.kernels import case_of

TARGET = TARGETS["avx2"]


def traced(case, **options):
    with logging_rewrites() as trace:
        return trace, compile_graph(case.graph, TARGET, Options(**options))


def test_steps_lead_from_graph_to_source_also_when_the_kernel_is_cached():
    case = g.Case()
    case.returning(g.reduce((case.input(5, 20) * 1).apply(Op.EXP), 0))
    opts = ((0, "vectorize(i, 8)"),)
    plain = compile_graph(case.graph, TARGET, Options(opts=opts))
    trace, schedule = traced(case, opts=opts)
    names = [step.rule for step in trace.steps]
    landmarks = [
        "drop_times_one",
        "fuse",
        "element_of_reduce",
        "vectorize(i, 8)",
        "build_loops",
        "expand_exp",
        "render",
    ]
    assert [name for name in dict.fromkeys(names) if name in landmarks] == landmarks
    assert all(step.stage and step.equation and step.old != step.new for step in trace.steps)
    assert trace.steps[-1].after == schedule.calls[0].kernel.source.text == plain.calls[0].kernel.source.text
    assert [step.rule for step in traced(case, opts=opts)[0].steps] == names


def test_nothing_is_recorded_inside_untraced():
    with logging_rewrites() as trace, unlogged():
        compile_graph(case_of("softmax", (3, 5, 7)).graph, TARGET, Options())
    assert trace.steps == []


@pytest.mark.parametrize("name", ["matmul", "softmax", "layer_norm", "convolution", "argmax", "scatter_add", "scan"])
def test_every_operation_can_be_found_after_every_pass(name):
    case = case_of(name, (13, 37, 7))
    ops = ELEMENTWISE | {Op.REDUCE, Op.SCAN, Op.SCATTER}
    wanted = {position for position, node in enumerate(case.graph.nodes) if node.op in ops}
    with logging_rewrites() as trace:
        (call,) = compile_graph(case.graph, TARGET, Options()).calls
        for level, procedure in lower(call.kernel.optimised, TARGET, ()):
            found = trace.origins_of(node for _, nodes in procedure_lines(procedure) for node in nodes)
            assert wanted <= found, level


def test_kernels_that_are_alike_keep_their_own_origins():
    case = g.Case()
    first = case.input(8).apply(Op.EXP)
    stored = g.contiguous(first)
    second = stored.apply(Op.EXP)
    trace, _ = traced(case.returning(second))
    origins = [step.origins for step in trace.steps if step.rule == "expand_exp"]
    assert origins[0] >= {case.graph.nodes.index(first)} and origins[-1] >= {case.graph.nodes.index(second)}
    assert origins[0].isdisjoint(origins[-1])
