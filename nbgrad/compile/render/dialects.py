"""The renderer for each dialect that a target may have."""

from __future__ import annotations

from collections.abc import Callable

from nbgrad.compile.binary import Source
from nbgrad.compile.ir.loops import Procedure
from nbgrad.compile.render.amd import render_amd
from nbgrad.compile.render.c import C
from nbgrad.compile.render.cuda import Cuda
from nbgrad.compile.render.llvm import render_llvm
from nbgrad.compile.render.machine import assembly
from nbgrad.compile.render.nvrtc import ptx_listing
from nbgrad.compile.render.opencl import OpenCl
from nbgrad.compile.render.wgsl import Wgsl
from nbgrad.compile.target import Target


def render_python(procedure: Procedure, target: Target) -> Source:
    """The simulator runs the loops themselves, so its source is just their listing."""
    return Source(f"{procedure}\n", tuple(phase.title for phase in procedure.phases), 0)


RENDERERS: dict[str, Callable[[Procedure, Target], Source]] = {
    "llvm": render_llvm,
    "amd": render_amd,
    "c": C.render,
    "opencl": OpenCl.render,
    "cuda": Cuda.render,
    "wgsl": Wgsl.render,
    "python": render_python,
}


def assembly_of(source: str, target: Target) -> str:
    """The level below the source. It is empty where only a driver, or the user's own compiler, could give it."""
    if target.dialect == "cuda":
        return ptx_listing(source, target)
    return assembly(source, target) if target.dialect in ("llvm", "amd") else ""
