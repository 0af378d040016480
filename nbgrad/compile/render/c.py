"""Plain C99, for any compiler and any CPU. The phases are functions, to be called in order."""

from __future__ import annotations

from nbgrad.compile.ir.dtype import BOOL, FLOAT32, FLOAT64, INT64, INTEGERS, UINT32, UINT64, DType
from nbgrad.compile.ir.kernel import Array, Memory
from nbgrad.compile.ir.size import capacity
from nbgrad.compile.render.c_like import CLike
from nbgrad.compile.render.c_values import Text, passed_as, stored_as

_LARGEST_ON_STACK = 64 << 10


class C(CLike):
    types = {BOOL: "bool", FLOAT32: "float", FLOAT64: "double"} | {dtype: f"{dtype.name}_t" for dtype in INTEGERS}
    suffixes = {FLOAT32: "f", UINT32: "u", INT64: "ll", UINT64: "ull"}  # noqa: RUF012

    def prelude(self) -> str:
        return (
            "// Compile with -std=c99 or -ffp-contract=off: only the fma calls below may be fused.\n"
            "#include <math.h>\n#include <stdbool.h>\n#include <stdint.h>"
        )

    def parameters(self, space: str = "") -> str:
        """No pointer is `restrict`, since an output may be written over an input."""
        parameters = []
        for array in self.procedure.arrays:
            qualifiers = space + "const " * (array.memory is Memory.INPUT)
            parameters.append(f"{qualifiers}{self.types[stored_as(array.dtype)]} *{self.names[array]}")
        for variable in self.procedure.variables:
            parameters.append(f"const {self.types[passed_as(variable)]} {self.names[variable]}")
        return self.parameter_list(parameters)

    def heading(self, name: str, threads: int) -> str:
        return f"void {name}({self.parameters()})"

    def declarator(self, array: Array) -> str:
        return f"{self.types[stored_as(array.dtype)]} {self.names[array]}[{max(capacity(array.shape), 1)}]"

    def allocate(self, array: Array) -> None:
        self.line(f"{'static ' * (array.nbytes > _LARGEST_ON_STACK)}{self.declarator(array)};")

    def bitcast(self, value: Text, old: DType, new: DType) -> Text:
        before, after = self.types[old], self.types[new]
        result = f"((union {{ {before} from; {after} to; }}){{x}}).to"
        return self.inline(f"{old.name}_as_{new.name}", after, f"{before} x", result, value)
