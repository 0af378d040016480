"""The interpreters and checkers must object to broken programs, or their agreement would mean little."""

from dataclasses import replace

import numpy as np
import pytest

from nbgrad.compile.ir.dtype import FLOAT32, INT32
from nbgrad.compile.ir.graph import InvalidProgram
from nbgrad.compile.ir.kernel import STATUS, Array, Kernel, Loop, Memory, Mode, Stage, Write
from nbgrad.compile.ir.loops import Allocate, For, If, Let, Procedure, Section, Store
from nbgrad.compile.ir.node import TRUE, ZERO, Axis, Node, constant
from nbgrad.compile.ir.op import Op
from nbgrad.report.bisection import run_level

a, out = Array("a", FLOAT32, (4,), Memory.INPUT), Array("out", FLOAT32, (4,), Memory.OUTPUT)
scratch, axis = Array("scratch", FLOAT32, (4,), Memory.SCRATCH), Axis("i", 4)
i, values = axis.node, np.arange(1, 5, dtype=np.float32)


def kernel(position, value):
    return Kernel("test", (a,), (out,), (Stage("out", (Loop(axis),), (Write(out, (position,), value),)),))


def procedure(*body, before=(), mode=Mode.SERIAL):
    loop = For(axis, ZERO, constant(4), mode, body)
    return Procedure("test", (a, out, STATUS), (), (Section("out", (*before, loop)),))


def store(position, value):
    return Store((Write(out, (position,), value),))


def loops(position, value):
    return procedure(store(position, value))


def run(program):
    return run_level(program, [values], {})[0].tolist()


@pytest.mark.parametrize("level", [kernel, loops])
def test_a_stray_read_that_is_not_used_is_harmless(level):
    assert run(level(i, (i < 3).where(a.load(i + 1), 0))) == [2, 3, 4, 0]
    assert run(level(i, ((i < 3) & (a.load(i + 1) > 2)).cast(FLOAT32))) == [0, 1, 1, 0]


@pytest.mark.parametrize("level", [kernel, loops])
@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (i, a.load(i + 1) * 0, "a stray or uninitialised read reaches out"),
        (i, a.load(i - 1), "a stray or uninitialised read reaches out"),
        (i + 1, a.load(i), "a write falls outside out"),
        (i // 2, a.load(i), "never written|write the same element"),
        (i, a.load(i).cast(INT32), "wrong index or dtype|cannot be written"),
        (i, a.load(Axis("j", 4).node), "depends on j|out of scope"),
    ],
)
def test_a_broken_program_raises(level, position, value, message):
    with pytest.raises(InvalidProgram, match=message):
        run(level(position, value))


def test_scratch_starts_uninitialised_in_every_iteration():
    fill = If(i < 1, (Store((Write(scratch, (ZERO,), a.load(i)),)),))
    assert run(procedure(fill, store(i, scratch.load(ZERO)), before=[Allocate(scratch)])) == [1, 1, 1, 1]
    with pytest.raises(InvalidProgram, match="uninitialised read reaches out"):
        run(procedure(Allocate(scratch), fill, store(i, scratch.load(ZERO))))
    with pytest.raises(InvalidProgram, match="uninitialised read decides"):
        run(procedure(Allocate(scratch), replace(fill, condition=scratch.load(i) > 0)))


def test_a_stray_address_raises_even_if_it_is_not_used():
    masked, unmasked = ((i < 3).where(Node(Op.READ, FLOAT32, (i + 1, mask), a), 0) for mask in (i < 3, TRUE))
    assert run(loops(i, masked)) == [2, 3, 4, 0]
    with pytest.raises(InvalidProgram, match="reads outside its array"):
        run(loops(i, unmasked))


def test_tasks_may_not_depend_on_their_order_or_follow_another_statement():
    running = store(i, (i > 0).where(out.load(i - 1) + a.load(i), a.load(i)))
    assert run(procedure(running)) == [1, 3, 6, 10]
    with pytest.raises(InvalidProgram, match="uninitialised read reaches out"):
        run(procedure(running, mode=Mode.CORES))
    with pytest.raises(InvalidProgram, match="would not become tasks"):
        run(procedure(store(i, a.load(i)), before=[Let(a.load(ZERO))], mode=Mode.CORES))
