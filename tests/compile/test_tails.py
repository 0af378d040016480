import pytest

from nbgrad.compile.ir.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, FP8E4M3, INT8, INT16, INT32, INT64
from nbgrad.compile.target import Options
from nbgrad.runtime.executable import Executable
from tests.compile.graphs import Case
from tests.compile.machines import MACHINES, LesserDevice
from tests.compile.running import Expected, run


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("size", "lanes"), [(5, 4), (9, 8), (17, 16), (18, 16), (33, 32)])
def test_a_narrowed_tail_writes_only_its_own_bytes(size, lanes, machine):
    """Left to itself, LLVM makes a truncation and a masked store of one lane into a store of the wide element."""
    case = Case()
    whole, long, real = (case.input(size, dtype=dtype) for dtype in (INT32, INT64, FLOAT32))
    narrowed = [whole.cast(INT8), whole.cast(INT16), long.cast(INT8), long.cast(INT32)]
    case.returning(*narrowed, *(real.cast(dtype) for dtype in (BFLOAT16, FLOAT16, FP8E4M3, BOOL)))
    kernels = len(Executable(case.graph, LesserDevice(MACHINES[machine]), Options(optimise=False), 1).schedule.calls)
    options = Options(opts=tuple((number, f"vectorize(i, {lanes})") for number in range(kernels)))
    Expected(case).check(run(Executable(case.graph, LesserDevice(MACHINES[machine]), options, 1), case))
