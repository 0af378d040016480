"""Tensors: what the user writes, and how it becomes a graph for the compiler.

A `tensor` is a mutable handle on an immutable, lazy `value`. `primitives` records values, and a `history` beside them
where gradients are wanted; a `composite` records many of them as one. `views` turns a write into a new value. `realize`
computes values: `structure` describes their graph, `compiled` finds its executable, and `moves` cuts a graph that spans
devices. `autograd` differentiates, and `symbolic` makes a size a kernel's argument.

Tensor's methods are in `ops`, one module a family, each written like this:

    # mypy: disable-error-code="misc"
    @family
    class Activations:
        def softsign(self: Tensor) -> Tensor:
            return self / (1 + self.abs())

The type checker sees each family as a base class of Tensor, and the directive lets `self` be annotated as that
subclass. At run time `@family` copies the methods onto Tensor instead, so a family imports Tensor like any other
module, with no cycle. It also lets `axis=` and `dim=`, and `keepdim=` and `keepdims=`, stand for each other.

Movement returns views. A method whose result must not share its operand's storage, but might be mere movement, ends in
`clone()`, which costs nothing.
"""

from nbgrad.tensor import ops as ops
from nbgrad.tensor.dtypes import dtypes
from nbgrad.tensor.symbolic import Variable
from nbgrad.tensor.tensor import Tensor

__all__ = ["Tensor", "Variable", "dtypes"]
