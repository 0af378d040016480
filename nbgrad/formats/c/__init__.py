"""A function as one C file, which needs only libc.

`tracing` finds what the function computes, and from what. `program` writes that as kernels and a function that calls
them in order, `data` spells the weights, and `maths` stands in for libm.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbgrad.formats.atomic import replacing

__all__ = ["export"]


def export(function: Callable[..., Any], path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> str:
    """Write a function, with the tensors that it uses, as a C file. Return the declarations of what that defines.

    The arguments are examples, as in a first call under `jit`. Nothing is run, and no tensor is changed.

    >>> import tempfile
    >>> from nbgrad import Tensor, jit
    >>> weight = Tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export(jit(lambda x: (x @ weight).relu()), f"{folder}/layer.c", Tensor.empty(2))
    'int layer_run(const float *in_x, float *out);'
    """
    from nbgrad.formats.c.program import CProgram
    from nbgrad.formats.c.tracing import trace_function

    if not callable(function) or not isinstance(path, str | os.PathLike):
        given = f"{type(function).__name__} and {type(path).__name__}"
        raise TypeError(f"export takes a function, a path and then example arguments, not {given}")
    target = Path(path).expanduser()
    program = CProgram(trace_function(function, args, kwargs), target.stem)
    with replacing(target) as temporary, temporary.open("w", encoding="ascii", newline="\n") as file:
        file.writelines(program.text())
    return program.declarations
