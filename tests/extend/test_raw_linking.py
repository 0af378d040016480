import pytest

from nbgrad import Tensor, raw_kernel
from nbgrad.devices.raw.diagnostics import CompileError

SOURCE = """declare void @never_called()
declare float @cbrtf(float)
define void @root(ptr %out) {
  %x = load float, ptr %out
  %y = call float @cbrtf(float %x)
  store float %y, ptr %out
  ret void
}"""


def test_a_function_that_nothing_defines_is_named_when_the_cell_runs():
    assert raw_kernel(SOURCE, "llvm", in_process=True)(Tensor([8.0])).tolist() == [2.0]
    with pytest.raises(CompileError, match="line 2: @cube_root is declared, but"):
        raw_kernel(SOURCE.replace("cbrtf", "cube_root"), "llvm", in_process=True)
