"""How far apart two results may be, where there is no formula from which to bound their rounding."""

from __future__ import annotations

import numpy as np

from nbgrad.compile.interpret.elementwise import NumpyArray
from nbgrad.compile.ir.dtype import DType

#: By the size of a float: what a sum in another order may change it by, as a share of its size.
_TOLERANCES = {1: 0.26, 2: 2e-2, 4: 1e-4, 8: 1e-10}


def usual_tolerance(dtype: DType) -> float:
    return _TOLERANCES[dtype.itemsize] if dtype.is_float else 0.0


def allowance(expected: NumpyArray, tolerance: float) -> NumpyArray:
    """A sum that nearly cancels keeps the error of its terms, so each element is also allowed a typical one's."""
    size = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
    typical = np.median(size[size > 0]) if size.any() else 1.0
    return np.asarray(tolerance * (size + typical))
