import math
import random

import numpy as np
import pytest

from nbgrad.compile.interpret.errors import distance
from nbgrad.compile.interpret.sampling import Sampler
from nbgrad.compile.ir.op import Op
from nbgrad.compile.opts.apply import show_opts
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.target import CPU_TARGETS, Options
from nbgrad.report.bisection import levels_of, run_level
from tests.compile.kernels import KINDS, case_of, formula_of, random_opts
from tests.compile.random_graphs import random_case
from tests.compile.running import Expected, seeds


def check_every_level(case, schedule):
    """Each kernel, after each step, gives what its part of the graph does; and together they give the outputs."""
    values = {node: case.inputs[node.arg] for node in case.graph.nodes if node.op is Op.INPUT}
    for call in schedule.calls:
        inputs = {node: values[node] for node in call.inputs}
        sampler = Sampler(inputs, case.values)
        expected = [sampler(node, np.arange(math.prod(case.measure(node.shape)))) for node in call.outputs]
        for name, program in levels_of(call.kernel):
            try:
                results = run_level(program, list(inputs.values()), case.values, inputs.get(call.base))
                for result, wanted in zip(results, expected, strict=True):
                    assert (distance(result.reshape(-1), wanted.value) <= wanted.slack).all()
            except Exception as error:
                raise AssertionError(f"after {name}: {error!r} in {show_opts(call.kernel.opts)}\n{program}") from error
        values.update((node, result.reshape(-1)) for node, result in zip(call.outputs, results, strict=True))
    Expected(case).check([values[schedule.homes[position]] for position in case.graph.outputs])


@pytest.mark.parametrize("seed", seeds(40))
def test_random_programs_agree_with_numpy_at_every_level(seed):
    case = random_case(seed, most=60)
    check_every_level(case, compile_graph(case.graph, list(CPU_TARGETS.values())[seed % len(CPU_TARGETS)], Options()))


@pytest.mark.parametrize("seed", seeds(len(KINDS)))
def test_random_opts_agree_with_numpy_at_every_level(seed):
    chance, target = random.Random(-seed), CPU_TARGETS["avx2"]
    case = case_of(list(KINDS)[seed % len(KINDS)], [chance.choice([3, 3, 5, 7]) for _ in range(3)], seed)
    text = show_opts(opt for opt, _ in random_opts(formula_of(case), chance, chance.randint(1, 6)))
    last = len(compile_graph(case.graph, target, Options(optimise=False)).calls) - 1
    check_every_level(case, compile_graph(case.graph, target, Options(opts=((last, text),))))
