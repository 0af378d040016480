"""Every form that a kernel takes on its way from formula to source, so that a wrong value can be traced to one pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from nbgrad.compile.interpret.elementwise import NumpyArray
from nbgrad.compile.interpret.kernel import run_kernel
from nbgrad.compile.interpret.loops import run_procedure
from nbgrad.compile.ir.dtype import Number
from nbgrad.compile.ir.kernel import Kernel, check_kernel
from nbgrad.compile.ir.loops import Procedure, check_procedure
from nbgrad.compile.opts.apply import apply_opt
from nbgrad.compile.pipeline import lower
from nbgrad.compile.schedule import CompiledKernel


def levels_of(compiled: CompiledKernel) -> Iterator[tuple[str, Kernel | Procedure]]:
    """The formula, then the program after each opt and each pass that changes it, by name."""
    kernel = compiled.formula
    yield "formulas", kernel
    for opt in compiled.opts:
        kernel = apply_opt(kernel, opt)
        yield str(opt), kernel
    before = None
    for name, procedure in lower(kernel, compiled.target, compiled.formula.variables):
        if procedure != before:
            yield name, procedure
        before = procedure


def run_level(
    program: Kernel | Procedure,
    inputs: Sequence[NumpyArray],
    variables: Mapping[str, Number],
    base: NumpyArray | None = None,
) -> list[NumpyArray]:
    """Check a program at either level, and give its outputs. Raises InvalidProgram if it is not valid."""
    if isinstance(program, Kernel):
        check_kernel(program)
        return run_kernel(program, inputs, variables, base)
    check_procedure(program)
    return run_procedure(program, inputs, variables, base)
