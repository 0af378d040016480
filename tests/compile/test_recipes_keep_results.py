import random
from dataclasses import replace

import pytest

from nbgrad.compile.ir.kernel import check_kernel
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.target import CPU_TARGETS, Options
from nbgrad.runtime.executable import Executable
from tests.compile.graphs import Shapes
from tests.compile.kernels import KINDS, case_of
from tests.compile.machines import MACHINES, LesserDevice
from tests.compile.running import Expected, run, seeds


@pytest.mark.parametrize("seed", seeds(3 * len(KINDS)))
def test_recipes_keep_the_result_on_any_machine(seed):
    """Tiny caches bring blocking and packing down to sizes that the interpreter is quick at."""
    chance = random.Random(seed)
    sizes = [chance.choice(choices) for choices in ([2, 6, 16, 29, 64, 97], [3, 16, 37, 64, 131], [3, 5, 16, 53])]
    case = case_of(list(KINDS)[seed % len(KINDS)], chance.sample(sizes, 3), seed)
    cache = chance.choice([1 << 10, 4 << 10, 32 << 10])
    like_neon = replace(MACHINES["host"], vector_bytes=16, registers=32)
    target = chance.choice([*MACHINES.values(), like_neon])
    target = replace(target, cores=chance.choice([1, 2, 64]), level1_bytes=cache, level2_bytes=4 * cache)
    program, expected = Executable(case.graph, LesserDevice(target), Options(), 2), Expected(case)
    for donate in (False, True):
        expected.check(run(program, case, donate))


@pytest.mark.parametrize("seed", seeds(2 * len(KINDS)))
def test_recipes_give_valid_kernels_at_any_size(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([1, 2, 17, 64, 777, 1024, 4099, 50257, 10**6]) for _ in range(3)]
    case = case_of(list(KINDS)[seed % len(KINDS)], sizes, seed, Shapes)
    target = replace(chance.choice(list(CPU_TARGETS.values())), cores=chance.choice([1, 2, 64]))
    for call in compile_graph(case.graph, target, Options()).calls:
        check_kernel(call.kernel.optimised)
        assert call.kernel.source.scratch_bytes < 1 << 30
