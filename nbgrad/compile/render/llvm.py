"""Code generation for CPUs: a procedure as an LLVM module, in SSA form, where each value is assigned once.

    out[i] = a[i] + 1.0     →     %t.0 = getelementptr float, ptr %a, i64 %i.at
                                  %t.1 = load float, ptr %t.0, align 4
                                  %t.2 = fadd float %t.1, 1.0000
                                  …

`Instructions` spells expressions, and `Function` the control flow around them. Each phase is one function:

    void phase(i64 *arguments, i64 first_task, i64 last_task, i8 *scratch)

`arguments` holds the arrays' addresses and then the variables, each in 64 bits. `scratch` is the calling thread's own.
"""

from __future__ import annotations

import math
import struct
from collections.abc import MutableMapping
from functools import cache, lru_cache
from itertools import count

import numpy as np

from nbgrad.compile.binary import Source
from nbgrad.compile.interpret.elementwise import evaluate
from nbgrad.compile.ir.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, DType
from nbgrad.compile.ir.instructions import Instruction
from nbgrad.compile.ir.kernel import STATUS, Array, Memory, Mode, Write
from nbgrad.compile.ir.linear import linear_form
from nbgrad.compile.ir.log import current_log
from nbgrad.compile.ir.loops import (
    Allocate,
    Atomic,
    Barrier,
    Body,
    For,
    If,
    Let,
    Prefetch,
    Procedure,
    Section,
    Store,
    While,
    expressions_of,
    statements_in,
)
from nbgrad.compile.ir.node import TRUE, ZERO, Node, Scalar, lanes_of, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import ALIGNMENT, aligned, capacity
from nbgrad.compile.target import Target

# fmt: off
_FLOAT = {
    Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv", Op.REM: "frem",
    Op.LT: "fcmp olt", Op.LE: "fcmp ole", Op.EQ: "fcmp oeq", Op.NE: "fcmp une",
}
_UNSIGNED = {
    Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.TRUNC_DIV: "udiv", Op.REM: "urem",
    Op.AND: "and", Op.OR: "or", Op.XOR: "xor", Op.SHL: "shl", Op.SHR: "lshr",
    Op.LT: "icmp ult", Op.LE: "icmp ule", Op.EQ: "icmp eq", Op.NE: "icmp ne",
}
_SIGNED = _UNSIGNED | {Op.TRUNC_DIV: "sdiv", Op.REM: "srem", Op.SHR: "ashr", Op.LT: "icmp slt", Op.LE: "icmp sle"}
_INDEX = _SIGNED | {Op.ADD: "add nsw", Op.SUB: "sub nsw", Op.MUL: "mul nsw"}
_FLOAT_INTRINSICS = {
    Op.ABS: "fabs", Op.FLOOR: "floor", Op.CEIL: "ceil", Op.TRUNC: "trunc", Op.ROUND: "rint",
    Op.SQRT: "sqrt", Op.FMA: "fmuladd",
}
# fmt: on
#: What these are on a float32's bits.
_ON_THE_SIGN = {Op.NEG: ("xor", -(1 << 31)), Op.ABS: ("and", (1 << 31) - 1)}


#: An array up to this size goes on the stack, from where LLVM can lift it into registers, while the total allows.
_LARGEST_ON_STACK, _STACK_BYTES = 4 << 10, 64 << 10
_FEW_CONSTANTS = 4


def render_llvm(procedure: Procedure, target: Target) -> Source:
    declarations: set[str] = set()
    many = len(procedure.phases) > 1
    names = tuple(f"{procedure.name}.{phase.title if many else 'kernel'}" for phase in procedure.phases)
    functions = [Function(procedure, phase, declarations, target) for phase in procedure.phases]
    lines = [f'target triple = "{target.triple}"']
    spelled: dict[int, Node] = {}
    for name, function in zip(names, functions, strict=True):
        spelled |= {len(lines) + 2 + number: node for number, node in function.spelled.items()}
        heading = f"define void @{name}(ptr %.arguments, i64 %.first, i64 %.last, ptr %.scratch) #0 {{"
        lines += ["", heading, *function.lines, "}"]
    attributes = f'attributes #0 = {{ nounwind "min-legal-vector-width"="{8 * target.vector_bytes}" }}'
    lines += ["", *sorted(declarations), attributes]
    text = "\n".join(lines) + "\n"
    if log := current_log():
        log.spelled[text] = spelled
    return Source(text, names, max(function.scratch_bytes for function in functions))


@cache
def element_type(dtype: DType, in_memory: bool = False) -> str:
    """Narrow floats are held as their bits, and a bool takes a byte in memory."""
    if dtype is FLOAT32 or dtype is FLOAT64:
        return "float" if dtype is FLOAT32 else "double"
    return "i1" if dtype is BOOL and not in_memory else f"i{dtype.bits}"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _suffix(element: str, lanes: int) -> str:
    """A type as the names of intrinsics spell it."""
    return ("" if lanes == 1 else f"v{lanes}") + {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)


@lru_cache(maxsize=1024)
def _literal(node: Node) -> str:
    dtype, value = node.dtype, node.value
    if dtype is BOOL:
        return "true" if value else "false"
    if dtype.is_narrow_float:
        return str(np.array(value, dtype.numpy).view(f"i{dtype.itemsize}"))
    if not dtype.is_float:
        return str(value - (value >> (dtype.bits - 1) > 0) * (1 << dtype.bits))
    # LLVM takes a decimal only where it is exact.
    is_exact = abs(value) < 1e9 and (value * 16).is_integer()
    return f"{value:.4f}" if is_exact else "0x" + struct.pack(">d", value).hex().upper()


def _works_on_floats(node: Node) -> bool:
    """Or on their bits. The constants of addresses, and of shifts, are better left for LLVM to fold."""
    if node.inputs[-1].dtype.is_float:
        return True
    if node.op in (Op.SHL, Op.SHR):
        return False
    integers = walk([node], stop=lambda operand: operand.op in (Op.READ, Op.BITCAST) or operand.dtype.is_float)
    return any(operand.op is Op.BITCAST for operand in integers)


def _constant_lanes(offsets: Node) -> list[int] | None:
    """The values of a multiple of iota."""
    form = linear_form(offsets)
    if [term.op for term in form.terms] != [Op.IOTA]:
        return None
    return [form.offset + lane * next(iter(form.terms.values())) for lane in range(lanes_of(offsets))]


def _chosen_lanes(mask: Node) -> list[int] | None:
    """The lanes that a mask chooses, if it is constant."""
    leaves = [node for node in walk([mask]) if node.op is Op.READ or not (node.inputs or node.is_constant)]
    if not leaves or any(leaf.op is not Op.IOTA for leaf in leaves):
        return None
    iotas = {leaf: np.arange(lanes_of(leaf), dtype=leaf.dtype.numpy) for leaf in leaves}
    return [int(lane) for lane in np.flatnonzero(evaluate(mask, iotas, {}))]


class Instructions:
    """One function's instructions. `known` holds the names of the values that are in scope."""

    def __init__(self, declarations: set[str]) -> None:
        self.lines: list[str] = []
        self.spelled: dict[int, Node] = {}  # for each line that ends a value, or stores one
        self.declarations = declarations
        self.known: dict[Node, str] = {}
        self.numbers = count()
        self.pins_constants = False
        #: A mask that is known to choose so few lanes becomes a store for each. LLVM would do that for one lane, but
        #: with AVX-512 it forgets a truncation before it and writes too many bytes.
        self.most_stored_apart = 1
        self.last_pinned: dict[tuple[str, int], str] = {}  # in this block

    def emit(self, instruction: str) -> str:
        name = f"%t.{next(self.numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        self.declarations.add(f"declare {result} @llvm.{function}({', '.join(kind for kind, _ in arguments)})")
        instruction = f"call {result} @llvm.{function}({', '.join(' '.join(argument) for argument in arguments)})"
        if result != "void":
            return self.emit(instruction)
        self.lines.append(f"  {instruction}")
        return ""

    def evaluate(self, *roots: Node) -> MutableMapping[Node, str]:
        """Emit whatever these nodes still need, and give the names of them and their operands."""
        names: dict[Node, str] = {}
        known, lines = self.known, self.lines
        for node in walk(roots, stop=known.__contains__):
            if (name := known.get(node)) is None:
                before, name = len(lines), self.spell(node, names)
                if len(lines) > before:
                    self.spelled[len(lines) - 1] = node
            names[node] = name
        return names

    def widened(self, node: Node, names: MutableMapping[Node, str], lanes: int, pins: bool = False) -> tuple[str, str]:
        """A value's type and name as a vector of `lanes`, to which a scalar is broadcast."""
        element = element_type(node.dtype)
        kind = vector_of(element, lanes)
        if node.is_constant and lanes > 1:
            if pins and element in ("float", "i32"):
                return kind, self.pinned(element, _literal(node), lanes)
            return kind, f"splat ({element} {_literal(node)})"
        return kind, names[node] if lanes_of(node) == lanes else self.broadcast(element, names[node], lanes)

    def broadcast(self, element: str, scalar: str, lanes: int) -> str:
        kind = vector_of(element, lanes)
        first = self.emit(f"insertelement {kind} poison, {element} {scalar}, i64 0")
        return self.emit(f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer")

    def pinned(self, element: str, literal: str, lanes: int) -> str:
        """A constant vector that is loaded just here, since LLVM does not move a volatile load out of a loop.

        Two uses in a row share one load. Only then is `where(x < c, c, x)` seen to be a maximum.
        """
        name = f"@.{element}.{literal}"
        if (name, lanes) not in self.last_pinned:
            self.declarations.add(f"{name} = private constant {element} {literal}")
            scalar = self.emit(f"load volatile {element}, ptr {name}")
            self.last_pinned = {(name, lanes): self.broadcast(element, scalar, lanes)}
        return self.last_pinned[name, lanes]

    def spell(self, node: Node, names: MutableMapping[Node, str]) -> str:
        op, lanes = node.op, lanes_of(node)
        if op is Op.CONSTANT:
            return _literal(node)
        if op is Op.IOTA:
            return f"<{', '.join(f'{element_type(node.dtype)} {lane}' for lane in range(lanes))}>"
        if op is Op.READ:
            return self.read(node, names)
        if op is Op.LANE:
            vector = self.widened(node.inputs[0], names, lanes_of(node.inputs[0]))
            return self.emit(f"extractelement {' '.join(vector)}, i64 {node.arg}")
        if op is Op.PACK:
            element, value = element_type(node.dtype), "poison"
            for lane, scalar in enumerate(node.inputs):
                value = self.emit(f"insertelement <{lanes} x {element}> {value}, {element} {names[scalar]}, i64 {lane}")
            return value
        if op is Op.MMA:
            return self.dot_product(node, names)
        pins = self.pins_constants and lanes > 1 and _works_on_floats(node)
        operands = [self.widened(operand, names, lanes, pins) for operand in node.inputs]
        typed = ", ".join(" ".join(operand) for operand in operands)
        (kind, first), dtype = operands[0], node.inputs[0].dtype
        suffix = _suffix(element_type(dtype), lanes)
        if op is Op.WHERE:
            return self.emit(f"select {typed}")
        if op is Op.SHUFFLE:
            chosen = ", ".join(f"i32 {at}" for at in node.argument(tuple))
            return self.emit(f"shufflevector {typed}, <{lanes} x i32> <{chosen}>")
        if op is Op.CAST:
            return self.cast(first, dtype, node.dtype, lanes)
        if op is Op.BITCAST:
            return self.emit(f"bitcast {typed} to {vector_of(element_type(node.dtype), lanes)}")
        if dtype.is_float:
            assert not dtype.is_narrow_float, f"{op.name} of {dtype} was not expanded"
            if pins and op in _ON_THE_SIGN and dtype is FLOAT32:  # each needs a mask
                (instruction, mask), integers = _ON_THE_SIGN[op], vector_of("i32", lanes)
                bits = self.emit(f"bitcast {typed} to {integers}")
                bits = self.emit(f"{instruction} {integers} {bits}, {self.pinned('i32', str(mask), lanes)}")
                return self.emit(f"bitcast {integers} {bits} to {kind}")
            if op in _FLOAT_INTRINSICS:
                return self.call(kind, f"{_FLOAT_INTRINSICS[op]}.{suffix}", *operands)
            return self.emit(f"fneg {typed}" if op is Op.NEG else f"{_FLOAT[op]} {kind} {first}, {operands[1][1]}")
        signed = dtype.kind == "signed"
        if op is Op.NEG:
            return self.emit(f"sub {kind} zeroinitializer, {first}")
        if op is Op.NOT:
            return self.emit(f"xor {typed}, {'-1' if lanes == 1 else f'splat ({element_type(dtype)} -1)'}")
        if op is Op.ABS:
            return self.call(kind, f"abs.{suffix}", operands[0], ("i1", "false")) if signed else first
        if op in (Op.MIN, Op.MAX):
            return self.call(kind, f"{'s' if signed else 'u'}{op.name.lower()}.{suffix}", *operands)
        spellings = _INDEX if dtype is INDEX else _SIGNED if signed else _UNSIGNED
        if dtype is INDEX and op in (Op.TRUNC_DIV, Op.REM) and all(operand.bounds.low >= 0 for operand in node.inputs):
            spellings = _UNSIGNED
        return self.emit(f"{spellings[op]} {kind} {first}, {operands[1][1]}")

    def dot_product(self, node: Node, names: MutableMapping[Node, str]) -> str:
        """An operand that holds the terms of just one lane is broadcast, as one 32-bit word."""
        dot, operands = node.argument(Instruction), []
        words = vector_of("i32", dot.columns)
        wanted = vector_of("bfloat" if dot.a is BFLOAT16 else element_type(dot.a), dot.columns * dot.depth)
        if dot.name == "vpdpbusd":  # before version 22, LLVM takes its bytes only as words
            wanted = words
        for operand in node.inputs[:2]:
            kind, value = self.widened(operand, names, lanes_of(operand))
            if lanes_of(operand) == dot.depth:
                kind, value = words, self.broadcast("i32", self.emit(f"bitcast {kind} {value} to i32"), dot.columns)
            operands.append((wanted, value if kind == wanted else self.emit(f"bitcast {kind} {value} to {wanted}")))
        kind, total = self.widened(node.inputs[2], names, dot.columns)
        if dot.name == "vpmaddwd":  # it has no accumulator
            return self.emit(f"add {kind} {total}, {self.call(kind, dot.spelling, *operands)}")
        return self.call(kind, dot.spelling, (kind, total), *operands)

    def cast(self, value: str, old: DType, new: DType, lanes: int) -> str:
        source, result, half = (vector_of(element, lanes) for element in (element_type(old), element_type(new), "half"))
        if old is FLOAT16:
            return self.emit(f"fpext {half} {self.emit(f'bitcast {source} {value} to {half}')} to {result}")
        if new is FLOAT16:
            return self.emit(f"bitcast {half} {self.emit(f'fptrunc {source} {value} to {half}')} to {result}")
        if new is BOOL:
            return self.emit(f"{'fcmp une' if old.is_float else 'icmp ne'} {source} {value}, zeroinitializer")
        if source == result:
            return value
        if old.is_float and new.is_float:
            instruction = "fpext" if new.bits > old.bits else "fptrunc"
        elif old.is_float:
            instruction = "fptosi" if new.kind == "signed" else "fptoui"
        elif new.is_float:
            instruction = "sitofp" if old.kind == "signed" else "uitofp"
        else:
            instruction = "trunc" if new.bits < old.bits else "sext" if old.kind == "signed" else "zext"
        return self.emit(f"{instruction} {source} {value} to {result}")

    def pointer(self, array: Array, address: str, start: str | None = None) -> str:
        return self.emit(f"getelementptr {element_type(array.dtype, True)}, ptr {start or f'%{array.name}'}, {address}")

    def read(self, node: Node, names: MutableMapping[Node, str]) -> str:
        array, (address, mask, *offsets), lanes = node.argument(Array), node.inputs, lanes_of(node)
        element, size = element_type(array.dtype, True), array.dtype.itemsize
        kind, suffix = vector_of(element, lanes), _suffix(element, lanes)
        if lanes == 1 and mask is not TRUE:  # what is left of a vector of one lane
            start = self.pointer(array, f"i64 {self.emit(f'select i1 {names[mask]}, i64 {names[address]}, i64 0')}")
        else:
            start = self.pointer(array, f"i64 {names[address]}")
        rest = (("i32", str(size)), self.widened(mask, names, lanes), (kind, "zeroinitializer"))
        if (element, lanes) == ("i8", 4) and mask is TRUE and not offsets:  # on Arm, LLVM would widen each byte at once
            value = self.emit(f"bitcast i32 {self.emit(f'load i32, ptr {start}, align 1')} to {kind}")
        elif lanes == 1 or (mask is TRUE and not offsets):
            value = self.emit(f"load {kind}, ptr {start}, align {size}")
        elif not offsets:
            value = self.call(kind, f"masked.load.{suffix}.p0", ("ptr", start), *rest)
        elif mask is TRUE and (known := _constant_lanes(offsets[0])):
            value = "poison"
            for lane, offset in enumerate(known):
                scalar = self.emit(f"load {element}, ptr {self.pointer(array, f'i64 {offset}', start)}, align {size}")
                value = self.emit(f"insertelement {kind} {value}, {element} {scalar}, i64 {lane}")
        elif mask is TRUE and address is ZERO and array.shape in ((lanes,), (2 * lanes,)) and lanes.bit_count() == 1:
            value = self.look_up(array, *self.widened(offsets[0], names, lanes), lanes)
        else:
            pointers = self.pointer(array, " ".join(self.widened(offsets[0], names, lanes)), start)
            value = self.call(kind, f"masked.gather.{suffix}.v{lanes}p0", (vector_of("ptr", lanes), pointers), *rest)
        return self.emit(f"icmp ne {kind} {value}, zeroinitializer") if array.dtype is BOOL else value

    def look_up(self, table: Array, wide: str, places: str, lanes: int) -> str:
        """Entries of a table that fills one vector, or two. LLVM makes a permutation of each, if the machine has it."""
        element, index = element_type(table.dtype, True), "i8" if table.dtype.itemsize == 1 else "i32"
        kind, narrow = vector_of(element, lanes), vector_of(index, lanes)
        places = places if wide == narrow else self.emit(f"trunc {wide} {places} to {narrow}")
        places = self.emit(f"freeze {narrow} {places}")  # or LLVM would take each lane from the wider vector
        within, found = self.emit(f"and {narrow} {places}, splat ({index} {lanes - 1})"), []
        for first in range(0, capacity(table.shape), lanes):
            start = self.pointer(table, f"i64 {first}")
            entries, value = self.emit(f"load {kind}, ptr {start}, align {table.dtype.itemsize}"), "poison"
            for lane in range(lanes):
                place = self.emit(f"extractelement {narrow} {within}, i64 {lane}")
                scalar = self.emit(f"extractelement {kind} {entries}, {index} {place}")
                value = self.emit(f"insertelement {kind} {value}, {element} {scalar}, i64 {lane}")
            found.append(value)
        if len(found) == 1:
            return found[0]
        is_low = self.emit(f"icmp slt {narrow} {places}, splat ({index} {lanes})")
        return self.emit(f"select {vector_of('i1', lanes)} {is_low}, {kind} {found[0]}, {kind} {found[1]}")

    def write(self, write: Write, names: MutableMapping[Node, str]) -> None:
        array, (address, *offsets), _, mask, lanes = write
        element, size = element_type(array.dtype, True), array.dtype.itemsize
        kind, suffix = vector_of(element, lanes), _suffix(element, lanes)
        held, value = self.widened(write.value, names, lanes)
        value = self.emit(f"zext {held} {value} to {kind}") if array.dtype is BOOL else value
        start = self.pointer(array, f"i64 {names[address]}")
        rest = (("i32", str(size)), self.widened(mask, names, lanes))

        def store_lane(lane: int, offset: int) -> None:
            scalar = self.emit(f"extractelement {kind} {value}, i64 {lane}")
            pointer = self.pointer(array, f"i64 {offset}", start)
            self.lines.append(f"  store {element} {scalar}, ptr {pointer}, align {size}")

        if mask is TRUE and not offsets:
            self.lines.append(f"  store {kind} {value}, ptr {start}, align {size}")
        elif not offsets and lanes > 1 and (chosen := _chosen_lanes(mask)) and len(chosen) <= self.most_stored_apart:
            for lane in chosen:
                store_lane(lane, lane)
        elif not offsets:
            self.call("void", f"masked.store.{suffix}.p0", (kind, value), ("ptr", start), *rest)
        elif mask is TRUE and (known := _constant_lanes(offsets[0])):
            for lane, offset in enumerate(known):
                store_lane(lane, offset)
        else:
            pointers = self.pointer(array, " ".join(self.widened(offsets[0], names, lanes)), start)
            scatter = f"masked.scatter.{suffix}.v{lanes}p0"
            self.call("void", scatter, (kind, value), (vector_of("ptr", lanes), pointers), *rest)


class Function(Instructions):
    """One phase: its arrays, loops and branches.

    After a loop that sums into half or more of the vector registers, constants are *pinned*: loaded just where they are
    used. LLVM would otherwise hoist them above that loop, and spill a part of its tile, which halves its speed. If
    there are only a few, it would keep them in registers throughout, so those of later stages are pinned too.
    """

    def __init__(self, procedure: Procedure, phase: Section, declarations: set[str], cpu: Target | None = None) -> None:
        super().__init__(declarations)
        self.register_bytes = cpu.registers * cpu.vector_bytes if cpu else math.inf
        self.scratch_bytes = self.stack_bytes = 0
        if cpu and "+avx512f" not in cpu.features:  # AVX2's masked store takes some 20 cycles on AMD's cores
            self.most_stored_apart = 4
        self.label(".entry")
        self.parameters(procedure)
        allocations = (statement for statement in statements_in(phase.body) if isinstance(statement, Allocate))
        for array in dict.fromkeys(allocation.array for allocation in allocations):
            self.allocate(array)
        self.streamed, self.has_streamed = procedure.streamed, False
        self.prefetched = dict(procedure.prefetched)
        operands = (x for line in statements_in(phase.body) if isinstance(line, Let) for x in line.value.inputs)
        self.has_few_constants = len({x for x in operands if x.is_constant and x.dtype.is_float}) <= _FEW_CONSTANTS
        self.body(phase.body)
        if self.has_streamed:  # other cores may see streaming stores late, unless a fence follows them
            if cpu and cpu.triple.startswith("x86_64"):  # LLVM's own fence does not promise to order them there
                self.call("void", "x86.sse.sfence")
            else:
                self.lines.append("  fence seq_cst")
        self.lines.append("  ret void")

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.block, self.last_pinned = name, {}

    def parameters(self, procedure: Procedure) -> None:
        arrays, variables = procedure.arrays, procedure.variables
        for number, array in enumerate(arrays):
            self.lines.append(f"  %{array.name} = load ptr, ptr {self.argument(number)}")
        for number, variable in enumerate(variables, len(arrays)):
            escaped = variable.argument(Scalar).name.encode("ascii", "backslashreplace").decode().replace("\\", "$")
            name = self.known[variable] = f"%variable.{escaped}"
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
            if isinstance(statement, While):
                self.repeat(statement)
                continue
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
                    if statement.mode is Mode.CORES:
                        self.loop(statement, "%.first", "%.last")
                    else:
                        self.loop(statement, names[statement.start], names[statement.stop])
                    self.pins_constants |= has_tile
                case If():
                    self.branch(statement, names[statement.condition])
                case Prefetch():  # into the second-level cache, as data. An output's line is taken from other cores too
                    to_write = str(int(statement.array.memory is not Memory.INPUT))
                    start = self.pointer(statement.array, f"i64 {names[statement.offset]}")
                    self.call("void", "prefetch.p0", ("ptr", start), ("i32", to_write), ("i32", "2"), ("i32", "1"))
                case Barrier():
                    self.barrier()
                case Atomic():
                    old = self.atomic(statement, names)
                    if statement.result:
                        variable = statement.result.array.load()  # any node that is no constant
                        self.write(statement.result._replace(value=variable), {**names, variable: old})
        while len(self.known) > outside:  # a dict gives up its newest entries first
            self.known.popitem()
        self.pins_constants = was_pinning or (self.pins_constants and self.has_few_constants)

    def read(self, node: Node, names: MutableMapping[Node, str]) -> str:
        """Of the vectors in one cache line, the first prefetches. That never faults, so it may pass the array's end."""
        array, (address, _, *offsets) = node.argument(Array), node.inputs
        is_ahead = array in self.prefetched and node.shape and not offsets
        if is_ahead and linear_form(address).offset % (ALIGNMENT // array.dtype.itemsize) < lanes_of(node):
            start = self.pointer(array, f"i64 {names[address]}")
            ahead = self.emit(f"getelementptr i8, ptr {start}, i64 {self.prefetched[array]}")
            for_reading, into_every_cache, as_data = ("i32", "0"), ("i32", "3"), ("i32", "1")
            self.call("void", "prefetch.p0", ("ptr", ahead), for_reading, into_every_cache, as_data)
        return super().read(node, names)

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
        outside = self.freeze_invariants(loop)
        is_once = loop.stop is loop.start + 1  # as a task's loops are. LLVM would take its time over them
        if is_once or (start.isdigit() and stop.isdigit() and int(start) < int(stop)):  # it would test even this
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
        self.known.update(outside)
        self.lines.append(f"  br label %{name}.step")
        self.label(f"{name}.step")
        self.lines.append(f"  %{name}.next = add nsw i64 %{name}.at, 1")
        goes_on = "false" if is_once else self.emit(f"icmp slt i64 %{name}.next, {stop}")
        self.lines.append(f"  br i1 {goes_on}, label %{name}.loop, label %{name}.done")
        self.label(f"{name}.done")

    def freeze_invariants(self, loop: For) -> dict[Node, str]:
        """Hide how the indices that an innermost loop takes from outside were computed. It gives their former names.

        LLVM's strength reduction would try every way to regroup their terms, which is a third of its time on a matmul.
        """
        statements = statements_in(loop.body)
        if any(isinstance(statement, For) for statement in statements):
            return {}
        used = walk([node for statement in statements for node in expressions_of(statement)], self.known.__contains__)
        names = {x: self.known[x] for x in used if x.dtype is INDEX and x.axes and not x.shape and x in self.known}
        self.known.update({node: self.emit(f"freeze i64 {name}") for node, name in names.items()})
        return names

    def repeat(self, loop: While) -> None:
        name = f"while.{next(self.numbers)}"
        self.lines.append(f"  br label %{name}.test")
        self.label(f"{name}.test")
        self.poll(name)
        condition = self.evaluate(loop.condition)[loop.condition]
        self.lines.append(f"  br i1 {condition}, label %{name}.loop, label %{name}.done")
        self.label(f"{name}.loop")
        self.body(loop.body)
        self.lines.append(f"  br label %{name}.test")
        self.label(f"{name}.done")

    def poll(self, name: str) -> None:
        """Return if the status word is set: by a stray index on any core, or by Ctrl-C."""
        status = self.emit(f"load atomic i64, ptr %{STATUS.name} monotonic, align 8")
        self.lines.append(f"  br i1 {self.emit(f'icmp eq i64 {status}, 0')}, label %{name}.on, label %{name}.stop")
        self.label(f"{name}.stop")
        self.lines.append("  ret void")
        self.label(f"{name}.on")

    def typed_pointer(self, array: Array, address: str) -> str:
        return f"ptr {self.pointer(array, f'i64 {address}')}"

    def atomic(self, atomic: Atomic, names: MutableMapping[Node, str]) -> str:
        """The element's former value. LLVM's minimum and maximum of floats drop a NaN, so they compare and swap."""
        operation, dtype, value = atomic.operation, atomic.write.array.dtype, names[atomic.write.value]
        pointer = self.typed_pointer(atomic.write.array, names[atomic.write.position[0]])
        kind, bits = element_type(dtype), f"i{dtype.bits}"

        def swap(expected: str, new: str) -> tuple[str, str]:
            expected, new = (self.emit(f"bitcast {kind} {x} to {bits}") for x in (expected, new))
            pair = self.emit(f"cmpxchg {pointer}, {bits} {expected}, {bits} {new} monotonic monotonic")
            old, is_stored = (self.emit(f"extractvalue {{ {bits}, i1 }} {pair}, {at}") for at in (0, 1))
            return self.emit(f"bitcast {bits} {old} to {kind}"), is_stored

        if atomic.expected is not None:
            return swap(names[atomic.expected], value)[0]
        if not (dtype.is_float and operation in ("min", "max")):
            prefix = "u" if dtype.kind == "unsigned" and operation in ("min", "max") else "f" * dtype.is_float
            instruction = "xchg" if operation == "exchange" else prefix + operation
            return self.emit(f"atomicrmw {instruction} {pointer}, {kind} {value} monotonic")
        name, before = f"retry.{next(self.numbers)}", self.block
        guess, first = f"%{name}.guess", self.emit(f"load atomic {kind}, {pointer} monotonic, align {dtype.itemsize}")
        self.lines.append(f"  br label %{name}")
        self.label(name)
        self.lines.append(f"  {guess} = phi {kind} [{first}, %{before}], [%{name}.found, %{name}]")
        wins = self.emit(f"fcmp {'olt' if operation == 'min' else 'ogt'} {kind} {guess}, {value}")
        stays = self.emit(f"or i1 {wins}, {self.emit(f'fcmp uno {kind} {guess}, {guess}')}")
        found, is_stored = swap(guess, self.emit(f"select i1 {stays}, {kind} {guess}, {kind} {value}"))
        self.lines.append(f"  %{name}.found = bitcast {kind} {found} to {kind}")
        self.lines.append(f"  br i1 {is_stored}, label %{name}.done, label %{name}")
        self.label(f"{name}.done")
        return guess

    def branch(self, test: If, condition: str) -> None:
        name = f"if.{next(self.numbers)}"
        self.lines.append(f"  br i1 {condition}, label %{name}.then, label %{name}.else")
        for title, body in (("then", test.body), ("else", test.otherwise)):
            self.label(f"{name}.{title}")
            self.body(body)
            self.lines.append(f"  br label %{name}.done")
        self.label(f"{name}.done")
