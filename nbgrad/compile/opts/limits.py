"""Says whether a kernel, as its opts leave it, suits a target: its dtypes, its kinds of loop, and its limits."""

from __future__ import annotations

from collections.abc import Iterator

from nbgrad.compile.ir.grid import allocated, grid_of
from nbgrad.compile.ir.instructions import Instruction, show_matrices
from nbgrad.compile.ir.kernel import Array, Kernel, Memory, Mode, matrix_product
from nbgrad.compile.ir.loops import Procedure
from nbgrad.compile.ir.matrix import WARP
from nbgrad.compile.ir.node import points
from nbgrad.compile.ir.op import Op
from nbgrad.compile.opts.axes import IllegalOpt
from nbgrad.compile.opts.shuffles import check_shuffle
from nbgrad.compile.target import Gpu, Target


def check_dtypes(kernel: Kernel, target: Target) -> None:
    for array in (*kernel.inputs, *kernel.outputs):
        if array.dtype in target.lacks:
            raise TypeError(
                f"{target.name} has no {array.dtype.name}. Cast to a dtype that it has, or use another device."
            )


def check_atomics(target: Target, purpose: str) -> None:
    """There is no plainer code to take the place of an atomic operation."""
    if target.gpu and not target.gpu.has_atomics:
        raise RuntimeError(
            f"this kernel {purpose} with atomic operations, and this GPU has not passed its check of those. Use "
            "another device, or update the driver. `python -m nbgrad check DEVICE` tries them again."
        )


def arguments_to_spare(procedure: Procedure, gpu: Gpu) -> int:
    """How many more a kernel could take. It is negative if the driver would refuse it."""
    return gpu.arguments - len(procedure.arrays) - len(procedure.variables) * gpu.counts_scalars


def check_arguments(procedure: Procedure, gpu: Gpu) -> None:
    if (spare := arguments_to_spare(procedure, gpu)) < 0:
        names = ", ".join(array.name for array in procedure.arrays if array.memory is Memory.SCRATCH)
        raise IllegalOpt(
            f"cannot pass {names} from stage to stage: that makes {gpu.arguments - spare} arguments, and a kernel has "
            f"at most {gpu.arguments}. Place a stage inside its reader, or stage fewer arrays."
        )


def check_bindings(kernel: Kernel, target: Target) -> None:
    missing, cure = ((Mode.CORES,), "blocks or threads") if target.gpu else ((Mode.BLOCKS, Mode.THREADS), "cores")
    if kernel.streamed and target.dialect != "llvm":
        raise IllegalOpt(
            f"cannot stream {min(array.name for array in kernel.streamed)}: only LLVM's code for a CPU can."
        )
    for stage in kernel.stages:
        for axis, mode, _ in stage.loops:
            if mode in missing:
                raise IllegalOpt(
                    f"cannot bind {axis.name} to {mode.value}: this target has no {mode.value}. "
                    f"An axis can be bound to {cure}."
                )
        if stage.buffers > 1 and not target.gpu:
            raise IllegalOpt(f"cannot pipeline {stage.name}: only a GPU copies ahead. On a CPU, prefetch does that.")
        if stage.tile:
            _check_matrix(matrix_product(stage)[0], target)
        if stage.terms and stage.terms[0].op is Op.DOT:
            _check_dot(stage.terms[0].argument(Instruction), target)
        check_shuffle(stage, target)
        count = points(stage.threads) * (WARP if stage.tile or kernel.has_warps(stage) else 1)
        if target.gpu and count > target.gpu.threads:
            raise IllegalOpt(
                f"cannot bind {', '.join(axis.name for axis in stage.threads)} to threads: that makes {count}, "
                f"and a block has at most {target.gpu.threads}. Split first, and bind the outer part to blocks."
            )


def _check_dot(dot: Instruction, target: Target) -> None:
    if dot not in target.dots:
        listed = ", ".join(f"{own} on {own.columns} lanes" for own in target.dots) or "no dot products"
        raise IllegalOpt(f"cannot tensorize with {dot} on {dot.columns} lanes: this target has {listed}.")


def _check_matrix(matrix: Instruction, target: Target) -> None:
    known = target.gpu.matrices if target.gpu else ()
    if matrix not in known:
        listed = show_matrices(known) or "no matrix instructions"
        raise IllegalOpt(f"cannot tensorize {matrix.a.name} with a depth of {matrix.depth}: this target has {listed}.")


def overfull(procedure: Procedure, gpu: Gpu, shares_stack: bool = False) -> Iterator[tuple[str, list[Array], int, int]]:
    """Each memory that a phase needs too much of: whose it is, its arrays, the bytes needed, and those that it has."""
    for phase in procedure.phases:
        arrays, grid = allocated(phase.body), grid_of(phase)
        shared = [array for array in arrays if array.memory is Memory.SHARED]
        private = [array for array in arrays if array not in shared]
        if grid.shared_bytes > gpu.most_shared_bytes:
            yield "a block's shared memory", shared, grid.shared_bytes, gpu.most_shared_bytes
        most = gpu.private_bytes // grid.threads if shares_stack else gpu.private_bytes
        if (needed := sum(array.nbytes for array in private)) > most:
            yield "a thread's own memory", private, needed, most


def check_memory(procedure: Procedure, gpu: Gpu) -> None:
    for memory, held, needed, most in overfull(procedure, gpu):
        names = ", ".join(sorted(array.name for array in held))
        raise IllegalOpt(
            f"cannot hold {names}: that takes {needed} bytes, and {memory} has {most}. "
            "Use smaller tiles, or place stages further in."
        )
