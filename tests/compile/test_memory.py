import random
from itertools import combinations

import pytest

from nbgrad.compile.ir.op import Op
from nbgrad.compile.memory import nbytes_of
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.target import TARGETS, Options
from tests.compile import graphs as g
from tests.compile.random_graphs import random_case
from tests.compile.running import seeds

UNFUSED = Options(fuse=False, optimise=False)


@pytest.mark.parametrize("seed", seeds(30))
def test_values_that_are_live_together_never_overlap(seed):
    case, chance = random_case(seed, steps=25, most=200), random.Random(seed)
    schedule = compile_graph(case.graph, TARGETS["avx2"], Options(fuse=bool(seed % 2), optimise=False))
    calls, count = schedule.calls, len(case.inputs)
    for _ in range(5):
        kept = [node for at, node in schedule.homes.items() if at in case.graph.outputs or chance.random() < 0.1]
        donated = frozenset(slot for slot in range(count) if chance.random() < 0.6)
        plan = schedule.plan_memory(kept, donated, count)
        assert plan.overwritten <= donated

        lives = {node: [-1, -1 if node.arg in donated else len(calls)] for node in plan.places if node.op is Op.INPUT}
        spans = {node: (*place, nbytes_of(node)) for node, place in plan.places.items()}
        for number, (call, places) in enumerate(zip(calls, plan.workspaces, strict=True)):
            spans |= {(number, x): (*place, x.nbytes) for x, place in zip(call.kernel.workspace, places, strict=True)}
            for value in (*call.inputs, *call.outputs, *((number, array) for array in call.kernel.workspace)):
                life = lives.setdefault(value, [number, number])
                life[1] = max(life[1], number)
        for node in kept:
            lives[node][1] = len(calls)

        for buffer, offset, nbytes in spans.values():
            assert buffer < count or offset + nbytes <= plan.allocations[buffer - count]
        for old, new in combinations(sorted(lives, key=lambda value: lives[value][0]), 2):
            (buffer, offset, nbytes), (other, start, length) = spans[old], spans[new]
            if (
                buffer == other
                and offset < start + length
                and start < offset + nbytes
                and lives[new][0] <= lives[old][1]
            ):
                call = calls[lives[new][0]]  # it may write an output exactly over an input that it is the last to read
                assert lives[old][1] == lives[new][0] and offset == start
                assert (call.inputs.index(old), call.outputs.index(new)) in call.kernel.shares


def test_a_long_chain_takes_turns_in_two_places():
    case = g.Case()
    x = case.input(64, 64)
    for _ in range(20):
        x = g.permute(x, 1, 0) + 1
    schedule = compile_graph(case.returning(x).graph, TARGETS["avx2"], UNFUSED)
    assert len(schedule.calls) == 20
    assert schedule.plan_memory([x], frozenset()).allocations == (nbytes_of(x), 2 * nbytes_of(x))
