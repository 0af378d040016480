import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

FIRST_CELL = """
import shutil, sys
import numpy as np
import nbgrad
from IPython.core.interactiveshell import InteractiveShell

assert nbgrad.__file__.startswith(sys.argv[1]), nbgrad.__file__
assert not any(map(shutil.which, ["cc", "gcc", "clang", "ld"]))
shell = InteractiveShell.instance()
shell.run_cell("%load_ext nbgrad\\nfrom nbgrad import Tensor\\na, b = Tensor.randn(96, 80), Tensor.randn(80, 72)")
result = shell.run_cell("%%kernel -o report\\n(a @ b).relu()").result
a, b = shell.user_ns["a"].numpy(), shell.user_ns["b"].numpy()
np.testing.assert_allclose(result.numpy(), np.maximum(a @ b, 0), atol=1e-4)
assert shell.user_ns["report"].to_html().startswith("<!doctype html>")
"""


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_installed_wheel_runs_the_first_cell_with_no_compiler(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    bare = {"PATH": str(tmp_path), "PYTHONPATH": str(site), "NBGRAD_CACHE_DIR": str(tmp_path / "cache")}
    bare["IPYTHONDIR"] = str(tmp_path / "ipython")
    printed = python("-c", FIRST_CELL, site, cwd=tmp_path, env=os.environ | bare)
    assert "1 kernel on CPU" in printed
    assert "out[i, j] = max(sum(k, a[i, k] * b[k, j]), 0.0)" in printed

    course = tmp_path / "my course"
    assert "Copied 27 notebooks" in python("-m", "nbgrad", "tutorials", course, cwd=tmp_path, env=os.environ | bare)
    for notebook in course.rglob("*.ipynb"):
        for link in re.findall(
            r"\]\(((?:\.\./)?(?:reference|docs|nbgrad)/[^)#]+)", notebook.read_text(encoding="utf-8")
        ):
            assert (notebook.parent / link).resolve().relative_to(course) and (notebook.parent / link).is_file()
    for page in (course / "reference" / "docs").glob("*.md"):
        for link in re.findall(r"\]\((\.\./[^)#]*)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists()
    (first := course / "01_first_kernel.ipynb").write_text("my answers")
    assert f"Kept your {first}" in python("-m", "nbgrad", "tutorials", course, cwd=tmp_path, env=os.environ | bare)
    assert first.read_text() == "my answers"


def test_the_tensor_library_loads_nothing_of_the_notebook():
    program = """
import sys, nbgrad
with nbgrad.capture() as report:
    assert (nbgrad.Tensor([1, 2]) + 1).tolist() == [2, 3]
assert report.kernels[0].source
print(*sys.modules)
"""
    loaded = {name.partition(".")[0] for name in python("-c", program).split()}
    assert "llvmlite" in loaded
    assert loaded.isdisjoint({"IPython", "ipywidgets", "matplotlib", "pygments", "jinja2", "pygraphviz"})


def test_matplotlib_waits_for_a_chart():
    program = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in ("%load_ext nbgrad", "from nbgrad import Tensor", "%kernel Tensor([1, 2]) + 1"):
    shell.run_cell(cell).raise_error()
print("matplotlib" in sys.modules)
"""
    assert python("-c", program).split()[-1] == "False"


def test_the_import_leaves_the_passes_for_later_and_every_public_name_is_there():
    program = """
import sys, nbgrad
print(*sys.modules)
assert set(nbgrad.__all__) <= set(dir(nbgrad)) and not hasattr(nbgrad, "nothing")
from nbgrad import *
assert nn.Linear and lang.range and callable(export)
"""
    later = {"nbgrad.compile.pipeline", "nbgrad.nn", "nbgrad.lang", "nbgrad.report", "llvmlite", "psutil"}
    later |= {"nbgrad.compile.schedule", "nbgrad.compile.rules.tensors"}
    assert later.isdisjoint(python("-c", program).split())


def test_the_module_lists_the_devices():
    printed = python("-m", "nbgrad")
    assert all(word in printed for word in ("CPU default", "GFLOPS", "avx2", "avx512", "neon"))
