"""A kernel's source as a function on tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbgrad.compile.ir.custom import Custom
from nbgrad.compile.ir.dtype import BOOL, DType
from nbgrad.compile.ir.kernel import Array, Memory
from nbgrad.compile.target import TARGETS, Target
from nbgrad.devices.device import Unavailable
from nbgrad.devices.raw import child
from nbgrad.devices.raw.launch import (
    DEFAULT_SECONDS,
    LANGUAGES,
    Argument,
    Code,
    Entry,
    KernelFailure,
    RawLaunch,
    Triple,
    Use,
    language_named,
    time_limit,
)
from nbgrad.devices.registry import canonical_name
from nbgrad.extend.signatures import Parameter, Signature, no_kernel, signatures_in
from nbgrad.lang.calling import GradientFunction, call
from nbgrad.runtime import settings
from nbgrad.tensor.primitives import with_fixed_shape
from nbgrad.tensor.tensor import Tensor

GridSize = int | Sequence[int]
_MOST_THREADS = 256


def can_run(device: object, language: str) -> bool:
    """Whether a device runs source in this language."""
    return str(device).partition(":")[0] == LANGUAGES[language]


def code_of(text: str, language: str, device: str | None) -> Code:
    """The source, and the device to run it: the one that is asked for, the default one, or the first of its kind."""
    if device is not None and not can_run(device := canonical_name(device), language):
        raise ValueError(f"{language} runs on {LANGUAGES[language]}, and not on {device}. Its tensors may be anywhere.")
    default = settings.current().device
    device = device or (default if can_run(default, language) else LANGUAGES[language])
    return Code(language, device, "\n".join(text.replace("\ufeff", "").replace("\xa0", " ").splitlines()) + "\n")


def compile_source(code: Code, functions: Sequence[str], is_isolated: bool, target: Target | None = None) -> str:
    """Compile some source, and raise CompileError if that fails.

    Gives "" if it can run here, and otherwise the reason why not: NVRTC compiles CUDA without a GPU.
    """
    try:
        child.build(code, tuple(functions), is_isolated)
    except Unavailable as problem:
        if code.language != "cuda":
            raise
        target = target or TARGETS["sm_80"]
        usage = child.compile_for_absent(code, target).usage
        registers = " and ".join(str(function.registers) for function in usage)
        return f"NVRTC compiled it for {target.name}, with {registers} registers a thread, but it cannot run: {problem}"
    return ""


def triple(sizes: GridSize, what: str) -> Triple:
    try:
        given = [operator.index(size) for size in (sizes if isinstance(sizes, Sequence) else [sizes])]
    except TypeError:
        given = []
    if not 1 <= len(given) <= 3 or not all(0 < size < 2**31 for size in given):
        raise ValueError(f"{what} is one, two or three whole numbers, each from 1 to 2³¹ - 1, and not {sizes!r}.")
    x, y, z, *_ = *given, 1, 1
    return x, y, z


@dataclass(frozen=True, repr=False)
class RawKernel:
    """Call it with a tensor or a number for each parameter. It gives the outputs as they are after the kernel."""

    code: Code
    signature: Signature
    outputs: tuple[str, ...]
    seconds: float | None
    blocks: GridSize | None = None
    threads: GridSize | None = None
    why_not_run: str = ""  # empty if it can run here

    @property
    def __name__(self) -> str:
        return self.signature.name

    def __repr__(self) -> str:
        return f"<{self.code.language} kernel {self._call} → {', '.join(self.outputs)}>"

    @property
    def _call(self) -> str:
        return f"{self.__name__}({', '.join(parameter.name for parameter in self.signature.parameters)})"

    def __call__(
        self,
        *given: Any,
        blocks: GridSize | None = None,
        threads: GridSize | None = None,
        grad_fxn: GradientFunction | None = None,
    ) -> Tensor | list[Tensor]:
        parameters = self.signature.parameters
        if len(given) != len(parameters):
            raise TypeError(
                f"{self._call} takes {len(parameters)} arguments, and was given {len(given)}. An output is a tensor "
                "too, such as Tensor.empty(n)."
            )
        pairs = list(zip(parameters, given, strict=True))
        tensors = {parameter.name: self._tensor(parameter, value) for parameter, value in pairs if parameter.is_array}
        order = [name for name in tensors if name not in self.outputs] + list(self.outputs)
        arguments = [
            self._array(parameter, tensors[parameter.name], order.index(parameter.name))
            if parameter.is_array
            else Argument(parameter.name, Use.VALUE, value=self._value(parameter, value), binding=parameter.binding)
            for parameter, value in pairs
        ]
        code, first = self.code, tensors[self.outputs[0]]
        entry = self._entry(
            first.numel(), self.blocks if blocks is None else blocks, self.threads if threads is None else threads
        )
        if code.language == "llvm":
            code, entry = _with_adapter(code, self.signature), entry._replace(function=f"{self.__name__}.adapter")
            arguments.sort(key=lambda argument: argument.use is Use.VALUE)
        elif code.language == "wgsl":
            arguments = _with_structs_joined(arguments)
        launch = RawLaunch(self.__name__, code, (entry,), tuple(arguments), self.seconds)
        count = len(order) - len(self.outputs)
        results = record_launch(
            launch, [tensors[x] for x in order[:count]], [tensors[x] for x in order[count:]], grad_fxn
        )
        return results[0] if len(results) == 1 else results

    def _tensor(self, parameter: Parameter, given: Any) -> Tensor:
        wanted, refusal = parameter.dtype, f"{self.__name__} declares `{parameter.declared}`"
        if not isinstance(given, Tensor):
            raise TypeError(f"{refusal}, so that argument must be a tensor, and not a {type(given).__name__}.")
        if not self._holds(wanted, given.dtype):
            assert wanted
            raise TypeError(
                f"{refusal}, but the tensor is {given.dtype.name}, whose bits would be read as {wanted.name}. "
                f'Change the declaration, or give it .cast("{wanted.name}").'
            )
        return with_fixed_shape(given)

    def _holds(self, declared: DType | None, dtype: DType) -> bool:
        """A type that a language lacks is passed as its bits, and LLVM's integers have no sign."""
        if declared is None or declared is dtype:
            return True
        is_bits = dtype is BOOL or dtype.is_narrow_float or (dtype.is_integer and self.code.language == "llvm")
        return is_bits and declared.is_integer and declared.itemsize == dtype.itemsize

    def _array(self, parameter: Parameter, tensor: Tensor, slot: int) -> Argument:
        use, size = Use.OUTPUT if parameter.name in self.outputs else Use.INPUT, tensor.dtype.itemsize
        return Argument(parameter.name, use, tensor.numel(), size, slot, b"", parameter.binding, parameter.is_read_only)

    def _value(self, parameter: Parameter, given: Any) -> bytes:
        dtype, refusal = parameter.dtype, f"{self.__name__} declares `{parameter.declared}`"
        if dtype is None:
            raise TypeError(f"{refusal}, and only a plain number can be passed by value. Pass its parts one by one.")
        if isinstance(given, Tensor):
            raise TypeError(f"{refusal}, which takes a Python number. A tensor needs a pointer, or .item().")
        number = int(given) if hasattr(given, "__index__") else given
        if not isinstance(number, int | float | np.floating if dtype.is_float else int):
            raise TypeError(f"{refusal}, which cannot hold {given!r}.")
        if not dtype.is_float and dtype.wrap(number) != number:
            raise OverflowError(f"{refusal}, which cannot hold {number}.")
        return bytes(dtype.numpy.type(dtype.wrap(number)).tobytes())

    def _entry(self, elements: int, blocks: GridSize | None, threads: GridSize | None) -> Entry:
        """What is not given makes a thread for each element of the first output."""
        name, language = self.__name__, self.code.language
        if language == "llvm":
            if blocks is not None or threads is not None:
                raise ValueError(f"{name} is called once, on one core, so it takes no blocks or threads.")
            return Entry(name, (1, 1, 1), None)
        block = self.signature.threads if threads is None else triple(threads, "threads")
        if language == "wgsl" and block != (self.signature.threads or block):
            raise ValueError(f"the @workgroup_size of {name} fixes its threads, as {self.signature.threads}.")
        if blocks is not None:
            return Entry(name, triple(blocks, "blocks"), block or (1, 1, 1))
        if block is None and language == "opencl":
            return Entry(name, (elements, 1, 1), None)
        if block is None and language == "cuda":
            block = max(size for size in range(1, _MOST_THREADS + 1) if elements % size == 0), 1, 1
        if block is None or block[1:] != (1, 1):
            raise ValueError(f"say how many blocks {name} has, as in blocks=(4, 4): its threads are not one plain row.")
        return Entry(name, (-(-elements // block[0]), 1, 1), block)


def _with_structs_joined(arguments: Sequence[Argument]) -> list[Argument]:
    """One value for each binding, in which a struct's members are aligned to their own sizes."""
    joined: dict[int, Argument] = {}
    for argument in arguments:
        if (earlier := joined.get(argument.binding)) is not None and argument.value:
            padding = bytes(-len(earlier.value) % len(argument.value))
            argument = earlier._replace(value=earlier.value + padding + argument.value)
        joined[argument.binding] = argument
    return list(joined.values())


def _with_adapter(code: Code, signature: Signature) -> Code:
    """Add a function that unpacks the CPU runner's arguments (arrays, a status word, values) and calls the kernel."""
    arrays = [parameter for parameter in signature.parameters if parameter.is_array]
    slots = [*arrays, None, *(parameter for parameter in signature.parameters if not parameter.is_array)]
    lines = [f"define void @{signature.name}.adapter(ptr %arguments, i64 %first, i64 %last, ptr %scratch) {{"]
    passed = []
    for number, parameter in enumerate(signature.parameters):
        kind = "ptr" if parameter.is_array else parameter.declared.split()[0]
        lines.append(f"  %at{number} = getelementptr i64, ptr %arguments, i64 {slots.index(parameter)}")
        lines.append(f"  %given{number} = load {kind}, ptr %at{number}")
        passed.append(f"{kind} %given{number}")
    lines += [f"  call void @{signature.name}({', '.join(passed)})", "  ret void", "}"]
    return code._replace(text="\n".join([code.text, *lines, ""]))


def record_launch(
    launch: RawLaunch, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grad_fxn: GradientFunction | None = None
) -> list[Tensor]:
    """Record a launch in the graph, lazily like any other operation, and give its outputs."""
    if not all(math.prod(entry.blocks) for entry in launch.entries) or not any(map(Tensor.numel, outputs)):
        return [output.clone() for output in outputs]
    arrays = [
        Array(argument.name, tensor.dtype, tensor.shape, Memory.OUTPUT if argument.use is Use.OUTPUT else Memory.INPUT)
        for argument, tensor in zip(launch.tensors, (*inputs, *outputs), strict=True)
    ]
    count = len(inputs)
    kernel = Custom.opaque(launch.name, arrays[:count], arrays[count:], launch.code.text, launch, range(len(outputs)))
    return call(kernel, outputs, inputs, grad_fxn)


def define(
    code: Code,
    outputs: Sequence[str] | None,
    seconds: float | None,
    blocks: GridSize | None = None,
    threads: GridSize | None = None,
    target: Target | None = None,
) -> list[RawKernel]:
    """A function for each kernel in the source. It is compiled now, so that its errors come now."""
    why_not_run = compile_source(code, (), seconds is not None, target)
    if not (signatures := signatures_in(code.text, code.language)):
        raise no_kernel(code.language)
    arrays = {parameter.name for signature in signatures for parameter in signature.parameters if parameter.is_array}
    if unknown := [name for name in outputs or () if name not in arrays]:
        raise ValueError(f"{unknown[0]} cannot be an output. The arrays are: {', '.join(sorted(arrays))}.")
    return [
        RawKernel(code, signature, _outputs(signature, outputs), seconds, blocks, threads, why_not_run)
        for signature in signatures
    ]


def _outputs(signature: Signature, named: Sequence[str] | None) -> tuple[str, ...]:
    if [parameter.name for parameter in signature.parameters[:3]] == [".arguments", ".first", ".last"]:
        raise KernelFailure(
            f"{signature.name} takes its arguments as generated code does, so its source does not say what they are. "
            "Open the kernel with `%kernel --edit`, whose cell says what it is to be run against."
        )
    arrays = [parameter for parameter in signature.parameters if parameter.is_array]
    writable = [parameter.name for parameter in arrays if not parameter.is_read_only]
    if named:
        found = [name for name in writable if name in named]
    else:  # a source that marks no array as read-only has its first as the output
        found = writable[:1] if len(writable) == len(arrays) else writable
    if not found:
        raise KernelFailure(f"{signature.name} has no output. It needs an array that it may write to, as a parameter.")
    return tuple(found)


def raw_kernel(
    source: str,
    lang: str,
    *,
    name: str | None = None,
    outputs: Sequence[str] | None = None,
    device: str | None = None,
    timeout: float = DEFAULT_SECONDS,
    in_process: bool = False,
) -> RawKernel:
    """A kernel in `opencl`, `cuda`, `wgsl` or `llvm` as a function on tensors, as `%%kernel --lang` makes one.

    `name` picks one of several kernels. It runs in a child process for at most `timeout` seconds, unless `in_process`.

    >>> from nbgrad import Tensor
    >>> put = raw_kernel("define void @put(ptr %out, i32 %x) { store i32 %x, ptr %out  ret void }", "llvm")
    >>> put(Tensor([1, 2]), 7).tolist()
    [7, 2]
    """
    code, seconds = code_of(source, language_named(lang), device), None if in_process else time_limit(timeout)
    kernels = define(code, [outputs] if isinstance(outputs, str) else outputs, seconds)
    if len(chosen := [kernel for kernel in kernels if name in (None, kernel.__name__)]) != 1:
        listed = ", ".join(kernel.__name__ for kernel in kernels)
        raise ValueError(f"choose a kernel with name=. The source has: {listed}.")
    return chosen[0]
