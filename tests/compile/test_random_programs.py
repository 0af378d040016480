from dataclasses import replace

import numpy as np
import pytest

from nbgrad.compile.ir.dtype import INT8, INT32, INT64
from nbgrad.compile.ir.op import Op
from nbgrad.runtime.launch import run as run_launch
from tests.compile import graphs as g
from tests.compile.random_graphs import random_case
from tests.compile.running import Expected, compiled, filled, run, seeds


@pytest.mark.parametrize("seed", seeds(80))
def test_the_cpu_agrees_with_the_graph_interpreter(seed):
    case = random_case(seed)
    expected = Expected(case)
    for options in ({}, {"fuse": False} if seed % 2 else {"optimise": False}):
        program = compiled(case, **options)
        for donate in (False, True):
            expected.check(run(program, case, donate), f"{options}, donate={donate}")


@pytest.mark.parametrize("seed", seeds(30))
def test_every_value_that_a_schedule_stores_can_be_kept(seed):
    case = random_case(seed, steps=25, most=300)
    program = compiled(case, fuse=bool(seed % 2))
    plan = program.plan(frozenset(program.binary.homes), frozenset(range(program.graph.inputs)))
    launch = plan.prepare(filled(program, case), case.scalars)
    run_launch(launch, len, tuple)
    case.graph = replace(case.graph, outputs=plan.positions)
    kept = zip(launch.results, case.graph.results, strict=True)
    Expected(case).check([buffer.read(node.dtype.numpy, case.measure(node.shape)) for buffer, node in kept])


def with_a_stray_index(seed):
    """The first of some random programs that checks an index, with one of its indices made too large."""
    for case in map(random_case, range(1000 * seed, 1000 * seed + 1000)):
        for node in case.graph.nodes:
            if node.op is Op.CHECK and (count := np.prod(case.measure(node.shape), dtype=int)):
                (size,) = case.measure([node.arg.stop])
                if size <= node.dtype.highest:
                    case.inputs[node.inputs[0].arg][case.random.integers(count)] = size
                    return case
    raise AssertionError("no program checks an index")


@pytest.mark.parametrize("seed", seeds(20))
def test_a_stray_index_raises_and_leaves_even_donated_inputs_as_they_were(seed):
    case = with_a_stray_index(seed)
    program = compiled(case)
    inputs = filled(program, case)
    with pytest.raises(IndexError, match="out of range"):
        run_launch(program.plan(donated=frozenset(range(len(inputs)))).prepare(inputs, case.scalars), list, lambda: ())
    assert all(buffer.is_intact for buffer in program.device.buffers)
    for buffer, values in zip(inputs, case.inputs, strict=False):
        assert buffer.read(values.dtype, values.shape).tobytes() == values.tobytes()


@pytest.mark.parametrize("opts", ["", "vectorize(i, 8)"])
@pytest.mark.parametrize(("start", "step"), [(2**31 - 20, 1), (2**32 - 20, 3), (5, 2**27 + 1), (2**34, -(2**28) - 7)])
def test_indices_beyond_32_bits_stay_exact(start, step, opts):
    case, side = g.Case(), 2**17 + 1
    table = g.reshape(g.expand(case.input(7, dtype=INT8), side * side, 7), 7 * side * side)
    turned = g.reshape(g.permute(g.reshape(g.iota(side * side, INT64), side, side), 1, 0), side * side)
    padded = g.pad(g.iota(2**31, INT32), (2**31, 2**34), fill=-1)
    parts = table.cast(INT64), turned, padded.cast(INT64)
    total = sum(g.sliced(x, [start], [step], [41]) for x in parts)
    at = start + step * np.arange(41)
    wanted = case.inputs[0][at % 7] + at % side * side + at // side + np.where(at >> 31 == 1, at - 2**31, -1)
    assert run(compiled(case.returning(total), opts=((0, opts),)), case)[0].tolist() == wanted.tolist()
