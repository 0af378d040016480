"""The disk cache: a second process runs no pass, and nothing gets an entry that was made for something else."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nbgrad
from nbgrad import Context, Device, Op, Tensor
from nbgrad.devices import disk_cache
from nbgrad.runtime import cache
from nbgrad.tensor.compiled import forget_graphs

PROGRAM = """
import sys
import numpy as np
from nbgrad import Tensor, jit

x = Tensor(np.arange(12, dtype="float32").reshape(3, 4))
step = jit(lambda x: (x @ x.T).softmax(1).sum() + x[Tensor([2, 0])].sum())
print((x.exp2() * 3).sum().item(), [step(x).item() for _ in range(3)], "nbgrad.compile.pipeline" in sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """Computes something as a new process would, checks it, and gives the number of kernels that were built."""
    device, built = Device["CPU"], []
    build = device.build
    monkeypatch.setattr(device, "build", lambda kernel: built.append(kernel) or build(kernel))

    def count(function=lambda x: x * 2 + 1, expected=None):
        forget_graphs()
        cache._kernels.clear()
        built.clear()
        values = np.arange(40, dtype="float32")
        result = function(Tensor(values, device="CPU")).numpy()
        np.testing.assert_array_equal(result, (expected or function)(values))
        return len(built)

    yield count
    forget_graphs()


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def in_a_process(where):
    return subprocess.run([sys.executable, "-c", PROGRAM], cwd=where, check=True, capture_output=True, text=True).stdout


def test_a_second_process_imports_no_pass_until_the_compiler_changes(tmp_path):
    shutil.copytree(Path(nbgrad.__file__).parent, tmp_path / "nbgrad")
    results = "12285.0 [47.0, 47.0, 47.0]"
    assert (in_a_process(tmp_path), in_a_process(tmp_path)) == (f"{results} True\n", f"{results} False\n")
    with open(tmp_path / "nbgrad/compile/lower/hoisting.py", "a") as source:
        source.write("# edited\n")
    assert in_a_process(tmp_path) == f"{results} True\n"


def test_a_kernel_is_built_once_even_in_another_graph(builds):
    assert (builds(), builds()) == (1, 0)
    assert builds(lambda x: (x * 2 + 1).contiguous().sum(), lambda x: (x * 2 + 1).sum()) == 1


def test_other_numbers_get_no_old_entry(builds):
    assert [builds(lambda x, k=k: x * k + 1) for k in (2, 3, 2.5, 3)] == [1, 1, 1, 0]


@pytest.mark.parametrize("setting", [{"OPTS": "split(i, 4)"}, {"NOOPT": 1}], ids=str)
def test_other_opts_get_no_old_entry(builds, setting):
    builds()
    with Context(**setting):
        assert (builds(), builds()) == (1, 0)


def test_a_rule_gets_no_old_entry_and_leaves_none(builds):
    @nbgrad.rule(Op.MUL)
    def triple(node):
        return node.inputs[0] + node.inputs[0] + node.inputs[0]

    builds()
    with triple:
        assert builds(expected=lambda x: x * 3 + 1) == 1
    assert builds() == 0


def test_another_cpu_or_toolchain_gets_no_old_entry(builds, monkeypatch):
    device = Device["CPU"]
    builds()
    monkeypatch.setattr(type(device), "toolchain", "LLVM 99")
    assert builds() == 1
    monkeypatch.setattr(type(device), "target", replace(device.target, cpu="generic", features=""))
    assert builds() == 1


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: b"", lambda data: data[:-1] + b"!"])
def test_a_damaged_entry_is_built_again(builds, folder, damage):
    builds()
    for entry in entries(folder):
        entry.write_bytes(damage(entry.read_bytes()))
    assert (builds(), builds()) == (1, 0)


def test_any_one_entry_may_be_missing(builds, folder):
    builds()
    counts = []
    for entry in entries(folder):
        entry.unlink()
        counts.append(builds())
    assert sorted(counts) == [0, 1]  # the schedule's, and its kernel's


def test_a_folder_that_cannot_be_written_is_done_without(builds, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NBGRAD_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert (builds(), builds()) == (1, 1)


def test_a_full_disk_is_done_without(builds, monkeypatch):
    def refuse(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    assert (builds(), builds()) == (1, 1)


def test_the_oldest_entries_make_way(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 256 * 1000)
    keys = [f"aa{number}" for number in range(20)]
    for age, key in enumerate(keys):
        disk_cache.store(key, bytes(200))
        os.utime(next(folder.rglob(key)), (age, age))
    assert sum(entry.stat().st_size for entry in entries(folder)) <= 1000
    assert (disk_cache.load(keys[0]), disk_cache.load(keys[-1])) == (None, bytes(200))
