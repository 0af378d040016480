"""Spells a procedure as an LLVM module, with one function for each phase:

    void phase(i64 *arguments, i64 first_task, i64 last_task, i8 *scratch)

`arguments` holds the arrays' addresses and then the variables, each in 64 bits. `scratch` is the calling thread's own.
"""

from __future__ import annotations

import math
from collections.abc import MutableMapping

from nbgrad.compile.binary import Source
from nbgrad.compile.ir.dtype import BOOL
from nbgrad.compile.ir.kernel import Array, Memory, Mode, Write
from nbgrad.compile.ir.log import current_trace
from nbgrad.compile.ir.loops import (
    Allocate,
    Barrier,
    Body,
    For,
    If,
    Let,
    Procedure,
    Section,
    Store,
    expressions_of,
    statements_in,
)
from nbgrad.compile.ir.node import TRUE, Node, Scalar
from nbgrad.compile.ir.size import ALIGNMENT, aligned, capacity
from nbgrad.compile.render.llvm_values import Instructions, element_type, vector_of
from nbgrad.compile.target import Target

#: An array up to this size goes on the stack, from where LLVM can lift it into registers, while the total allows.
_LARGEST_ON_STACK, _STACK_BYTES = 4 << 10, 64 << 10
#: LLVM's own fence does not promise to order x86's streaming stores.
_FENCE, _X86_FENCE = "fence seq_cst", "call void @llvm.x86.sse.sfence()"


def render_llvm(procedure: Procedure, target: Target) -> Source:
    declarations: set[str] = set()
    many = len(procedure.phases) > 1
    names = tuple(
        f"{procedure.name}.{phase.title}" if many else f"{procedure.name}.kernel" for phase in procedure.phases
    )
    fence = _X86_FENCE if target.triple.startswith("x86_64") else _FENCE
    register_bytes = target.registers * target.vector_bytes
    functions = [Function(procedure, phase, declarations, fence, register_bytes) for phase in procedure.phases]
    lines = [f'target triple = "{target.triple}"']
    spelled: dict[int, Node] = {}
    for name, function in zip(names, functions, strict=True):
        spelled |= {len(lines) + 2 + number: node for number, node in function.spelled.items()}
        lines += [
            "",
            f"define void @{name}(ptr %.arguments, i64 %.first, i64 %.last, ptr %.scratch) #0 {{",
            *function.lines,
            "}",
        ]
    lines += [
        "",
        *sorted(declarations),
        f'attributes #0 = {{ nounwind "min-legal-vector-width"="{8 * target.vector_bytes}" }}',
    ]
    text = "\n".join(lines) + "\n"
    if trace := current_trace():
        trace.spelled[text] = spelled
    return Source(text, names, max(function.scratch_bytes for function in functions))


class Function(Instructions):
    """After the loop that sums into half or more of the vector registers, constants are pinned to where they are used.

    LLVM would hoist them above that loop, and then spill a part of the tile in it, which halves its speed.
    """

    def __init__(
        self,
        procedure: Procedure,
        phase: Section,
        declarations: set[str],
        fence: str = _FENCE,
        register_bytes: float = math.inf,
    ) -> None:
        super().__init__(declarations)
        self.register_bytes = register_bytes
        self.scratch_bytes = self.stack_bytes = 0
        self.label(".entry")
        self.parameters(procedure)
        for array in dict.fromkeys(one.array for one in statements_in(phase.body) if isinstance(one, Allocate)):
            self.allocate(array)
        self.streamed, self.has_streamed = procedure.streamed, False
        self.body(phase.body)
        if self.has_streamed:  # other cores may see streaming stores late, unless a fence follows them
            self.lines.append(f"  {fence}")
            declarations.update(["declare void @llvm.x86.sse.sfence()"] if fence == _X86_FENCE else [])
        self.lines.append("  ret void")

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.block = name

    def parameters(self, procedure: Procedure) -> None:
        arrays, variables = procedure.arrays, procedure.variables
        for number, array in enumerate(arrays):
            self.lines.append(f"  %{array.name} = load ptr, ptr {self.argument(number)}")
        for number, variable in enumerate(variables, len(arrays)):
            name = self.known[variable] = (
                f"%variable.{variable.argument(Scalar).name}".encode("ascii", "backslashreplace")
                .decode()
                .replace("\\", "$")
            )
            self.lines.append(f"  {name} = load {element_type(variable.dtype)}, ptr {self.argument(number)}")

    def argument(self, number: int) -> str:
        return "%.arguments" if number == 0 else self.emit(f"getelementptr i64, ptr %.arguments, i64 {number}")

    def allocate(self, array: Array) -> None:
        if array.nbytes <= _LARGEST_ON_STACK and self.stack_bytes + array.nbytes <= _STACK_BYTES:
            self.stack_bytes += aligned(array.nbytes)
            kind = f"[{capacity(array.shape)} x {element_type(array.dtype, True)}]"
            self.lines.append(f"  %{array.name} = alloca {kind}, align {ALIGNMENT}")
        else:
            self.lines.append(f"  %{array.name} = getelementptr i8, ptr %.scratch, i64 {self.scratch_bytes}")
            self.scratch_bytes += aligned(array.nbytes)

    def body(self, body: Body) -> None:
        outside, was_pinning, has_tile = len(self.known), self.pins_constants, False
        for statement in body:
            names = self.evaluate(*expressions_of(statement))
            match statement:
                case Allocate(array=array):
                    has_tile |= array.memory is Memory.ACCUMULATOR and 0.5 <= array.nbytes / self.register_bytes <= 1
                case Let():
                    self.known[statement.value] = names[statement.value]
                case Store():
                    for write in statement.writes:
                        self.write(write, names)
                        self.spelled[len(self.lines) - 1] = write.value
                case For():
                    is_tasks = statement.mode is Mode.CORES
                    self.loop(
                        statement,
                        *(("%.first", "%.last") if is_tasks else (names[statement.start], names[statement.stop])),
                    )
                    self.pins_constants |= has_tile
                case If():
                    self.branch(statement, names[statement.condition])
                case Barrier():
                    self.barrier()
        while len(self.known) > outside:  # a dict gives up its newest entries first
            self.known.popitem()
        self.pins_constants = was_pinning

    def write(self, write: Write, names: MutableMapping[Node, str]) -> None:
        """A streaming store must be aligned to its own size, and any other is left as an ordinary one."""
        array, (address, *offsets), value, mask, lanes = write
        size = lanes * array.dtype.itemsize
        if array not in self.streamed or offsets or mask is not TRUE or array.dtype is BOOL or size not in (16, 32, 64):
            return super().write(write, names)
        self.has_streamed, name = True, f"stream.{next(self.numbers)}"
        self.declarations.add("!0 = !{i32 1}")
        kind, held = vector_of(element_type(array.dtype, True), lanes), self.widened(value, names, lanes)[1]
        start = self.pointer(array, f"i64 {names[address]}")
        excess = self.emit(f"and i64 {self.emit(f'ptrtoint ptr {start} to i64')}, {size - 1}")
        self.lines.append(f"  br i1 {self.emit(f'icmp eq i64 {excess}, 0')}, label %{name}.past, label %{name}.plain")
        for title, manner in (("past", f"{size}, !nontemporal !0"), ("plain", array.dtype.itemsize)):
            self.label(f"{name}.{title}")
            self.lines += [f"  store {kind} {held}, ptr {start}, align {manner}", f"  br label %{name}.done"]
        self.label(f"{name}.done")

    def barrier(self) -> None:
        """A CPU has none within a phase."""
        raise NotImplementedError

    def loop(self, loop: For, start: str, stop: str) -> None:
        name = f"{loop.axis.name}.{next(self.numbers)}"
        if start.isdigit() and stop.isdigit() and int(start) < int(stop):  # LLVM would test even this, each time
            self.lines.append(f"  br label %{name}.loop")
        else:
            is_entered = self.emit(f"icmp slt i64 {start}, {stop}")
            self.lines.append(f"  br i1 {is_entered}, label %{name}.loop, label %{name}.done")
        before = self.block
        self.label(f"{name}.loop")
        self.lines.append(f"  %{name}.at = phi i64 [{start}, %{before}], [%{name}.next, %{name}.step]")
        self.known[loop.axis.node] = f"%{name}.at"
        self.body(loop.body)
        del self.known[loop.axis.node]
        self.lines.append(f"  br label %{name}.step")
        self.label(f"{name}.step")
        self.lines.append(f"  %{name}.next = add nsw i64 %{name}.at, 1")
        self.lines.append(
            f"  br i1 {self.emit(f'icmp slt i64 %{name}.next, {stop}')}, label %{name}.loop, label %{name}.done"
        )
        self.label(f"{name}.done")

    def branch(self, test: If, condition: str) -> None:
        name = f"if.{next(self.numbers)}"
        self.lines.append(f"  br i1 {condition}, label %{name}.then, label %{name}.else")
        for title, body in (("then", test.body), ("else", test.otherwise)):
            self.label(f"{name}.{title}")
            self.body(body)
            self.lines.append(f"  br label %{name}.done")
        self.label(f"{name}.done")
