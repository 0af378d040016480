"""Builds and launches raw source in this process, with no protection: two functions for each language."""

from __future__ import annotations

import ctypes
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nbgrad.compile.ir.custom import Custom
from nbgrad.compile.ir.dtype import UINT64
from nbgrad.compile.ir.size import aligned
from nbgrad.compile.memory import Place
from nbgrad.compile.pipeline import compile_kernel
from nbgrad.compile.render import nvrtc
from nbgrad.compile.render.machine import object_code
from nbgrad.compile.render.source import Source
from nbgrad.compile.target import Target
from nbgrad.devices.cpu.loader import Library
from nbgrad.devices.cpu.routine import CpuRoutine
from nbgrad.devices.device import Dispatch, Fault, Script
from nbgrad.devices.gpu.cuda import CudaError, Module
from nbgrad.devices.gpu.routine import Region
from nbgrad.devices.raw.diagnostics import compile_error
from nbgrad.devices.raw.launch import Code, Entry, KernelFailure, RawLaunch, Use
from nbgrad.devices.registry import open_device


class Memory(NamedTuple):
    """Where an array is: in a buffer of the launch's own device."""

    buffer: Any
    offset: int = 0


Memories = Sequence[Memory | None]  # for each argument; None for a value


@lru_cache(maxsize=64)
def build(code: Code, functions: tuple[str, ...]) -> Any:
    """Raises CompileError, or Unavailable if this machine does not have the device."""
    return _BUILDERS[code.language](open_device(code.device), code, functions)


def launch(raw: RawLaunch, tensors: Sequence[Memory], threads: int) -> float:
    """Run to the end, and give the seconds that it took. `tensors` are by slot."""
    device = open_device(raw.code.device)
    built = build(raw.code, tuple(entry.function for entry in raw.entries))
    memories = [
        tensors[one.slot] if one.slot >= 0 else None if one.use is Use.VALUE else Memory(device.allocate(one.nbytes))
        for one in raw.arguments
    ]
    words = [memory.buffer for one, memory in zip(raw.arguments, memories, strict=True) if one.use is Use.STATUS]  # type: ignore[union-attr]
    for word in words:
        word.write(np.zeros(1, np.int64))
    seconds = _LAUNCHERS[raw.code.language](device, built, raw, memories, threads)
    if seconds is None or any(word.read(np.dtype(np.int64), ()) for word in words):
        raise IndexError(f"{raw.name} set its status word, which says that an index in its inputs is out of range")
    return seconds


def _refuse_large_blocks(raw: RawLaunch, entry: Entry, most: int) -> None:
    if entry.threads and math.prod(entry.threads) > most:
        raise KernelFailure(
            f"{raw.code.device} can run {entry.function} with {most} threads in a block, and not "
            f"{math.prod(entry.threads)}. Use more blocks of fewer threads."
        )


# LLVM. The CPU's own runner shares out the tasks, so an edited kernel runs just as the generated one does.


def _build_llvm(device: Any, code: Code, functions: tuple[str, ...]) -> Library:
    for name in re.findall(r"^\s*declare\b[^@\n]*@(\w+)\(", code.text, re.MULTILINE):  # the linker does not say which
        if re.search(rf"^[^;\n]*\bcall\b.*@{name}\(", code.text, re.MULTILINE) and not hasattr(ctypes.pythonapi, name):
            raise compile_error(code, f"@{name} is declared, but neither this source nor the C library defines it")
    try:
        return Library(code.text, functions, device.target)
    except RuntimeError as problem:
        raise compile_error(code, str(problem)) from None


def _launch_llvm(device: Any, library: Library, raw: RawLaunch, memories: Memories, threads: int) -> float | None:
    """The runner passes the arrays, a status word of its own, and the values, in that order."""
    pairs = zip(raw.arguments, memories, strict=True)
    arrays = [memory for one, memory in pairs if memory and one.use is not Use.STATUS]
    values = [int.from_bytes(one.value, "little") for one in raw.arguments if one.use is Use.VALUE]
    source = Source(raw.code.text, tuple(entry.function for entry in raw.entries), raw.scratch_bytes)
    blank = compile_kernel(Custom.opaque(raw.name, (), (), "", raw), device.target, ())
    kernel = replace(blank, source=source, tasks=tuple(math.prod(entry.blocks) for entry in raw.entries))
    places = tuple(Place(number, memory.offset) for number, memory in enumerate(arrays))
    script = Script((Dispatch(kernel, places, tuple(range(len(values)))),), len(arrays), (UINT64,) * len(values), None)
    job = CpuRoutine(script, threads, lambda _: library).job([memory.buffer for memory in arrays], values)
    return None if isinstance(outcome := job.run_timed(), Fault) else outcome[0]


# OpenCL.


def _build_opencl(device: Any, code: Code, functions: tuple[str, ...]) -> dict[str, Any]:
    with device:
        try:
            program = device.cl.Program(device.context, code.text).build(device.options, cache_dir=False)
            return {name: device.cl.Kernel(program, name) for name in functions}
        except device.cl.Error as problem:
            raise compile_error(code, str(problem)) from None


def _launch_opencl(device: Any, kernels: dict[str, Any], raw: RawLaunch, memories: Memories, threads: int) -> float:
    cl, events = device.cl, []
    with device:
        arguments = [
            memory.buffer.memory.argument(Region(0, memory.offset, max(one.nbytes, 1) if memory.offset else None))
            if memory
            else one.value
            for one, memory in zip(raw.arguments, memories, strict=True)
        ]
        try:
            for entry in raw.entries:
                kernel, info = kernels[entry.function], cl.kernel_work_group_info
                _refuse_large_blocks(raw, entry, kernel.get_work_group_info(info.WORK_GROUP_SIZE, device.hardware))
                required = tuple(kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device.hardware))
                if any(required) and required != entry.threads:
                    raise KernelFailure(
                        f"the reqd_work_group_size of {entry.function} is {required}, but it was launched with "
                        f"{entry.threads} threads in a block. Make them the same."
                    )
                for number, argument in enumerate(arguments):
                    kernel.set_arg(number, argument)
                everywhere = tuple(map(math.prod, zip(entry.blocks, entry.threads or (1, 1, 1), strict=True)))
                events.append(cl.enqueue_nd_range_kernel(device.queue, kernel, everywhere, entry.threads))
            device.finish()
        except cl.Error as problem:
            raise KernelFailure(f"OpenCL could not run {raw.name}: {problem}") from None
    return float(sum(event.profile.end - event.profile.start for event in events) / 1e9)


# CUDA.


def compile_for_absent(code: Code, target: Target) -> nvrtc.Compiled | None:
    """Find the errors in source that cannot be run here. It needs only NVRTC, or LLVM."""
    try:
        if code.language == "cuda":
            return nvrtc.compile_cuda(code.text, target)
        object_code(code.text, target)
    except nvrtc.NoNvrtc:
        raise
    except RuntimeError as problem:  # NVRTC's log follows a line of our own
        raise compile_error(
            code, str(problem).partition("\n")[2] if code.language == "cuda" else str(problem)
        ) from None
    return None


def _build_cuda(device: Any, code: Code, functions: tuple[str, ...]) -> Module:
    compiled = compile_for_absent(code, device.target)
    assert compiled
    entries = re.findall(r"\.entry (\w+)", compiled.ptx)  # C++ mangles a name that is not extern "C"
    names = [next((x for x in entries if x.startswith(f"_Z{len(name)}{name}")), name) for name in functions]
    with device:
        try:
            return Module(device, compiled.cubin, names)
        except CudaError as problem:
            raise compile_error(code, str(problem)) from None


def _launch_cuda(device: Any, module: Module, raw: RawLaunch, memories: Memories, threads: int) -> float:
    values = [
        memory.buffer.memory + memory.offset if memory else int.from_bytes(one.value, "little")
        for one, memory in zip(raw.arguments, memories, strict=True)
    ]
    slots = (ctypes.c_uint64 * len(values))(*values)
    pointers = (ctypes.c_void_p * len(values))(*(ctypes.addressof(slots) + 8 * at for at in range(len(values))))
    with device:
        events = [device.call("cuEventCreate", 0) for _ in range(2)]
        try:
            device.call("cuEventRecord", events[0], device.stream)
            for entry, function in zip(raw.entries, module.functions, strict=True):
                _refuse_large_blocks(raw, entry, device.target.gpu.threads)
                geometry = (*entry.blocks, *(entry.threads or (1, 1, 1)), 0)
                device.call("cuLaunchKernel", function, *geometry, device.stream, ctypes.addressof(pointers), 0)
            device.call("cuEventRecord", events[1], device.stream)
            device.finish()
            return float(device.call("cuEventElapsedTime", *events) / 1e3)
        except CudaError as problem:
            cause = " An index is probably outside its array." if problem.kind == "ILLEGAL_ADDRESS" else ""
            failure = problem if raw.seconds is None else problem.kind  # only this process's GPU needs a restart
            raise KernelFailure(f"CUDA could not run {raw.name}: {failure}.{cause}") from None
        finally:
            for event in events:
                device.driver.cuEventDestroy(event)


# WGSL.


def _build_wgsl(device: Any, code: Code, functions: tuple[str, ...]) -> Any:
    with device:
        try:
            return device.gpu.create_shader_module(code=code.text)
        except device.wgpu.GPUError as problem:
            raise compile_error(code, str(problem)) from None


@lru_cache(maxsize=64)
def _pipelines(device: Any, module: Any, functions: tuple[str, ...], kinds: tuple[tuple[int, str], ...]) -> Any:
    stage = device.wgpu.ShaderStage.COMPUTE
    entries = [{"binding": at, "visibility": stage, "buffer": {"type": kind}} for at, kind in kinds]
    layout = device.gpu.create_bind_group_layout(entries=entries)
    whole = device.gpu.create_pipeline_layout(bind_group_layouts=[layout])
    stages = ({"module": module, "entry_point": name} for name in functions)
    return layout, [device.gpu.create_compute_pipeline(layout=whole, compute=one) for one in stages]


def _launch_wgsl(device: Any, module: Any, raw: RawLaunch, memories: Memories, threads: int) -> float:
    gpu, kinds, bound = device.gpu, [], []
    with device:
        try:
            for one, memory in zip(raw.arguments, memories, strict=True):
                if memory:
                    size = aligned(max(one.nbytes, 1), 4)
                    resource = {"buffer": memory.buffer.memory, "offset": memory.offset, "size": size}
                else:
                    data = one.value.ljust(aligned(max(len(one.value), 1), 16), b"\0")
                    resource = {"buffer": gpu.create_buffer_with_data(data=data, usage=device.wgpu.BufferUsage.UNIFORM)}
                kinds.append(
                    (one.binding, ("read-only-storage" if one.is_read_only else "storage") if memory else "uniform")
                )
                bound.append({"binding": one.binding, "resource": resource})
            layout, pipelines = _pipelines(device, module, tuple(one.function for one in raw.entries), tuple(kinds))
            group, encoder = gpu.create_bind_group(layout=layout, entries=bound), gpu.create_command_encoder()
            for entry, pipeline in zip(raw.entries, pipelines, strict=True):
                computing = encoder.begin_compute_pass()
                computing.set_pipeline(pipeline)
                computing.set_bind_group(0, group)
                computing.dispatch_workgroups(*entry.blocks)
                computing.end()
            commands = encoder.finish()
            device.finish()
            start = time.perf_counter()
            gpu.queue.submit([commands])
            device.finish()
            return time.perf_counter() - start
        except device.wgpu.GPUError as problem:
            raise KernelFailure(f"WebGPU could not run {raw.name}: {problem}") from None


_BUILDERS: dict[str, Callable[[Any, Code, tuple[str, ...]], Any]] = {
    "llvm": _build_llvm,
    "opencl": _build_opencl,
    "cuda": _build_cuda,
    "wgsl": _build_wgsl,
}
_LAUNCHERS: dict[str, Callable[[Any, Any, RawLaunch, Memories, int], float | None]] = {
    "llvm": _launch_llvm,
    "opencl": _launch_opencl,
    "cuda": _launch_cuda,
    "wgsl": _launch_wgsl,
}
