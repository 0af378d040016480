"""`tensorize`: give a tile of a contraction to a warp's matrix instruction."""

from __future__ import annotations

from dataclasses import replace

from nbgrad.compile.ir.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from nbgrad.compile.ir.kernel import Array, Kernel, Loop, Memory, Mode, Stage
from nbgrad.compile.ir.node import Node, constant
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import NO_RULES, Rewriter
from nbgrad.compile.opts.axes import IllegalOpt, find_serial_loop, split

Narrowed = dict[Array, Array]


def tensorize(kernel: Kernel, row: str, column: str, term: str, depth: int | None = None) -> Kernel:
    """for i in range(16): for j in range(8): for k in range(16): c[i, j] += a[i, k]·b[k, j]  →  one mma.sync

    A tensor core multiplies small matrices in one instruction. The axes are split to fit it, and become the innermost.
    Scratch that only widens 16-bit floats is kept in 16 bits, as the instruction wants. Operands in float32 are rounded
    to tf32, which has 10 bits of fraction. TVM: `tensorize`.
    """
    stage, *others = (find_serial_loop(kernel, name)[0] for name in (row, column, term))
    if len({row, column, term}) < 3 or any(other is not stage for other in others):
        raise IllegalOpt("it takes three axes of one stage: a row, a column and a term.")
    if (dtype := operand_dtype(kernel, stage)) is None:
        raise IllegalOpt(f"{stage.name} is not a sum of products of float16, bfloat16 or float32.")
    if dtype is not FLOAT32:
        kernel = _with_narrow_operands(kernel, stage, dtype)
    axes = []
    for name, amount in ((row, 16), (column, 8), (term, depth or 32 // dtype.itemsize)):
        if find_serial_loop(kernel, name)[1].extent != amount:
            kernel, name = split(kernel, name, amount), f"{name}1"
        axes.append(find_serial_loop(kernel, name)[1])
    stage = kernel.stage_named(stage.name)
    loops = (*(loop for loop in stage.loops if loop.axis not in axes), *(Loop(axis, Mode.MATRIX) for axis in axes))
    return kernel.with_stage(stage, replace(stage, loops=loops))


def operand_dtype(kernel: Kernel, stage: Stage) -> DType | None:
    """The narrowest dtype that holds both of a contraction's operands, if an instruction could take it."""
    if not stage.factors or stage.factors[0].dtype is not FLOAT32:
        return None
    for dtype in (FLOAT16, BFLOAT16):
        if all(_narrow(kernel, operand, dtype, {}) is not None for operand in stage.factors):
            return dtype
    return FLOAT32


def _narrow(kernel: Kernel, value: Node, dtype: DType, arrays: Narrowed) -> Node | None:
    """A float32 as the `dtype` that it was widened from, if it was. `arrays` gains the scratch that this narrows."""
    if value.op is Op.CAST and value.inputs[0].dtype is dtype:
        return value.inputs[0]
    if value.is_constant and dtype.wrap(value.value) == value.value:
        return constant(value.value, dtype)
    if value.op is Op.WHERE:
        chosen, otherwise = (_narrow(kernel, branch, dtype, arrays) for branch in value.inputs[1:])
        return None if chosen is None or otherwise is None else value.inputs[0].where(chosen, otherwise)
    if value.op is Op.LOAD and (array := value.argument(Array)).memory is Memory.SCRATCH:
        written = [write.value for stage in kernel.stages for write in stage.writes if write.array == array]
        if all(_narrow(kernel, source, dtype, arrays) is not None for source in written):
            return arrays.setdefault(array, array._replace(dtype=dtype)).load(*value.inputs)
    return None


def _with_narrow_operands(kernel: Kernel, contraction: Stage, dtype: DType) -> Kernel:
    arrays: Narrowed = {}

    def narrow(value: Node) -> Node:
        narrowed = _narrow(kernel, value, dtype, arrays)
        assert narrowed is not None
        return narrowed

    replacements = {operand: narrow(operand).cast(FLOAT32) for operand in contraction.factors}
    stages = []
    for stage in kernel.stages:
        writes = (
            write._replace(array=arrays[write.array], value=narrow(write.value)) if write.array in arrays else write
            for write in stage.writes
        )
        loads = {load: narrow(load).cast(FLOAT32) for load in stage.loads if load.arg in arrays}
        stages.append(replace(stage, writes=tuple(writes)).map(Rewriter(NO_RULES, replacements | loads)))
    return replace(kernel, stages=tuple(stages))
