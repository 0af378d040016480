"""The language of hand-written kernels, tiles and formulas. docs/kernels.md is its manual.

A kernel is a Python function that is *traced*: it runs once, on stand-ins for its tensors, and each thing that it does
to them is recorded as a statement.

- `tracing` makes that run, `recorder` collects the statements, and `cleanup` simplifies them.
- `buffers`, `scalars` and `tiles` are the stand-ins. They get their arithmetic from `elementwise`.
- `control` has the loops and branches. `races` and `source_text` find mistakes in them.
- `calling` puts the finished kernel, and its gradient, into a graph of tensors.
- `formulas` is separate: it turns index notation into ordinary tensor operations.

>>> from nbgrad import Tensor, lang
>>> def row_sums(out, x):
...     for i in lang.parallel(x.shape[0]):
...         total = lang.accumulator(0.0)
...         for j in lang.range(x.shape[1]):
...             total += x[i, j]
...         out[i] = total
>>> Tensor.empty(2).custom_kernel(Tensor([[1.0, 2.0], [3.0, 4.0]]), fxn=row_sums)[0].tolist()
[3.0, 7.0]
"""

from nbgrad.compile.ir.custom import KernelMistake
from nbgrad.lang.buffers import accumulator, local, registers, shared
from nbgrad.lang.control import barrier, blocks, otherwise, parallel, range, threads, unrolled, vector, when
from nbgrad.lang.elementwise import FUNCTIONS, Function, function_named
from nbgrad.lang.formulas import argmax, argmin, max, mean, min, prod, ranges, sum, tensor
from nbgrad.lang.tiles import mma

__all__ = [
    "KernelMistake",
    "accumulator",
    "argmax",
    "argmin",
    "barrier",
    "blocks",
    "local",
    "max",
    "mean",
    "min",
    "mma",
    "otherwise",
    "parallel",
    "prod",
    "range",
    "ranges",
    "registers",
    "shared",
    "sum",
    "tensor",
    "threads",
    "unrolled",
    "vector",
    "when",
]

# Each elementwise method is a function too, but for the casts that have the names of Python's types.
_FUNCTIONS = {name: function_named(name) for name in FUNCTIONS if name not in ("float", "int", "bool")}
__all__ += _FUNCTIONS


def __getattr__(name: str) -> Function:
    if name not in _FUNCTIONS:
        hint = ". A listing's loop over cores is written lang.parallel." * (name == "cores")
        raise AttributeError(f"nbgrad.lang has no {name}{hint}")
    return _FUNCTIONS[name]


def __dir__() -> list[str]:
    return __all__
