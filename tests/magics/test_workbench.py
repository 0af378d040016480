"""The saved output of each magic besides `%%kernel`."""

import base64
import ctypes
import json
import re
import subprocess
import sys
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from IPython.core.error import UsageError

from nbgrad import Tensor, capture, compare
from nbgrad.compile.ir.op import Op
from nbgrad.compile.rules.algebra import fma_formation

MAGICS = ["kernel", "schedule", "rewrites", "timings", "tune", "compare"]
NEEDS_GRAPHVIZ = pytest.mark.needs("glib-2.0", "Xext", "Xrender")
STEP = """
w.grad = None
h = (a @ b).relu()
loss = (h @ w).square().sum()
loss.backward()
w.assign(w.detach() - w.grad / w.grad.contiguous().abs().max()).realize(loss);"""


def pictures(html):
    """The text in each of an output's pictures, which must be well-formed."""
    sources = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', html)
    return [" ".join("".join(ElementTree.fromstring(base64.b64decode(x)).itertext()).split()) for x in sources]


@pytest.fixture
def training(notebook):
    notebook("w = Tensor.randn(32, 8, requires_grad=True)")
    return notebook


@NEEDS_GRAPHVIZ
def test_schedule_groups_operations_and_tells_the_passes_apart(training):
    outcome = training(f"%%schedule{STEP}")
    graph, memory = pictures(outcome.html)
    assert "matmul mul sum" in graph and "→ h 24×32" in graph and "peak" in memory
    assert all(re.search(rf"\d+ {phase}", outcome.text) for phase in ("forward", "backward", "update"))
    assert "h (line 3) is stored: " in outcome.text


def test_forward_values_that_a_gradient_reads_stay_forward(training):
    text = training("%%schedule\n(((a @ b).layernorm() @ w).gelu() @ w.T).layernorm().max().backward()").text
    passes = re.findall(r"^ *\d+  \S+ +(forward|backward|update) ", text, re.M)
    assert passes[:3] == ["forward"] * 3 and passes[-1] == "backward" and "update" not in passes


@NEEDS_GRAPHVIZ
def test_drawing_a_graph_leaves_the_systems_xcb_usable():
    program = """
import ctypes
from nbgrad.report.views.drawing import Card, Label, Tone, draw
assert draw([Card(Label("a"), Tone.BLUE)], [], "one card").svg
xcb = ctypes.CDLL("libxcb.so.1")
xcb.xcb_connect.restype = ctypes.c_void_p
xcb.xcb_disconnect(ctypes.c_void_p(xcb.xcb_connect(b"no display", None)))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_without_graphviz_a_notice_stands_for_the_graph(notebook, monkeypatch):
    monkeypatch.setattr("nbgrad.report.views.drawing._graphviz", lambda: ctypes.CDLL("libabsent.so"))
    text = notebook("%schedule a @ b").text
    assert "libabsent.so" in text and "libxrender1" in text and "it was asked for" in text


def test_schedule_gives_the_true_peak(notebook):
    outcome = notebook("%%schedule --noopt\nx = Tensor([1.0] * 1600)\n(x * 2).contiguous().sum()")
    assert "12.8 kB at the peak" in outcome.text
    assert "6.4 kB of inputs, 4 B of results and 6.4 kB that temporaries" in outcome.text


def test_rewrites_digests_the_passes_that_changed_something(notebook):
    outcome = notebook("%%rewrites --noopt -o report\n(a @ b).relu()")
    steps = notebook.names["report"].rewrites
    assert outcome.text.startswith(f"{len(steps)} steps from graph to source")
    assert re.findall(r"(\w[\w ]*?)  \d+ steps?$", outcome.text, re.M) == list(dict.fromkeys(x.stage for x in steps))
    assert "unrolling" not in outcome.text and "a·b + c → fma(a, b, c)" in outcome.html


def test_rewrites_can_be_of_one_kernel(notebook):
    cell = "\n(a @ b).contiguous().exp()"
    assert "expand_exp" not in notebook(f"%%rewrites --kernel 0{cell}").html
    assert "expand_exp" in notebook(f"%%rewrites --kernel 1{cell}").html


def test_a_rule_that_raises_ends_the_trace(notebook, monkeypatch):
    def broken(node):
        raise ArithmeticError("this rule is broken")

    monkeypatch.setitem(fma_formation.by_op, Op.ADD, [broken])
    outcome = notebook("%%rewrites --noopt\nTensor([1.0] * 419) * Tensor([2.0] * 419) + 3")
    assert str(outcome.error) == "this rule is broken"
    text = outcome.bundles[0]["text/plain"]
    assert text.startswith("Compiling stopped") and "The last step\nbuild_loops" in text


def test_timings_has_its_charts_lines_and_trace(training, tmp_path):
    outcome = training(f"%%timings --save '{tmp_path}/my trace.json' -o report{STEP}")
    kernels = training.names["report"].kernels
    assert any("operations for each byte" in picture for picture in pictures(outcome.html))
    assert re.search(r"line 3 +h = \(a @ b\).relu\(\) +1 ", outcome.text)
    events = json.loads((tmp_path / "my trace.json").read_text())["traceEvents"]
    runs = [event for event in events if event.get("cat") == "run"]
    assert [event["name"] for event in runs] == [kernel.name for kernel in kernels]
    assert all(one["ts"] + one["dur"] <= later["ts"] + 1e-3 for one, later in pairwise(runs))


def test_a_trace_that_cannot_be_saved_is_one_message(notebook, tmp_path):
    outcome = notebook(f"%timings --save {tmp_path}/missing/trace.json a + 1")
    assert isinstance(outcome.error, UsageError) and "No such file or directory" in str(outcome.error)
    assert outcome.bundles


def test_tune_without_widgets_shows_the_axes_and_a_line_that_runs(notebook):
    text = notebook("%%tune --opt vectorize(j, 8)\na @ b").text
    assert "i 24 j0 4" in text and "warm" in text
    flags = re.search(r'--opt ".*"', text)[0]
    assert notebook.kernels(f"%%kernel {flags}\na @ b")[0].opts == "vectorize(j, 8)"


def test_compare_runs_the_python_once_under_several_settings(notebook):
    notebook("runs = []")
    text = notebook("%%compare cpu, CPU:noopt CPU:NoFuse CPU:neon -o both\nruns.append(1)\n(a @ b).relu()").text
    both = notebook.names["both"]
    assert notebook.names["runs"] == [1] and list(both.reports) == ["CPU", "CPU:noopt", "CPU:nofuse", "CPU:neon"]
    assert [len(report.kernels) for report in both.reports.values()] == [1, 1, 2, 1]
    assert both.errors["CPU:noopt"] < 1e-4 and both.errors["CPU:neon"] is both.seconds["CPU:neon"] is None
    assert re.search(r"^ +\+ +for j in range\(32\):", text, re.M) and "not run" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [("CPU GPU9", "there is no device 'gpu9'"), ("CPU:fast", "cannot read 'fast'"), ("CPU cpu", "different settings")],
)
def test_compare_refuses_a_bad_setting(notebook, line, message):
    error = notebook(f"%%compare {line}\nran = a + 1").error
    assert isinstance(error, UsageError) and message in str(error) and "ran" not in notebook.names


def test_compare_takes_different_programs():
    x, reports = Tensor(np.array([1, 2, 4], np.float32)), []
    for function in (lambda: x * x, lambda: x + x, lambda: x.sum(), lambda: (x - 2).sqrt()):
        with capture() as report:
            function().realize()
        reports.append(report)
    comparison = compare(*reports)
    assert list(comparison.errors.values()) == [0, 8, None, np.inf]
    assert "- out[i] = a[i] * a[i]" in str(comparison) and comparison.to_html().startswith("<!doctype html>")
    with pytest.raises(ValueError, match="two reports"):
        compare(reports[0])


def test_devices_lists_and_chooses(notebook):
    assert "CPU default" in notebook("%devices cpu").text
    assert str(notebook("%devices abacus").error).startswith("there is no device 'abacus'.")


@pytest.mark.parametrize("magic", MAGICS)
def test_output_keeps_to_what_an_untrusted_notebook_keeps_and_text_stays_text(notebook, magic):
    notebook("данные = {'</pre><script>\"$x$\\\\': Tensor(a.numpy())}")
    html = notebook(f"%%{magic}\n(next(iter(данные.values())) @ b).relu()  # </pre><script>").html
    tags = set(re.findall(r"<(\w+)", html))
    assert tags <= {"div", "span", "b", "code", "pre", "table", "tr", "th", "td", "details", "summary", "img"}
    assert " id=" not in html and "var(--" not in html and "http" not in html
    drawn = pictures(html)
    assert magic != "schedule" or all("данные['</pre><script>" in picture for picture in drawn)


@pytest.mark.parametrize("magic", [magic for magic in MAGICS if magic != "timings"])
def test_no_timings_gives_the_same_bytes_on_every_run(notebook, magic):
    first, second = (notebook(f"%%{magic} --no-timings\n(a @ b).relu() @ b.T").bundles for _ in range(2))
    assert first and first == second


def test_a_long_program_stays_within_a_cells_size_and_has_a_whole_page(notebook):
    notebook("%%kernel -n 1 -o report\ny = a\n" + "y = (y.sin() + y.mean()).contiguous()\n" * 110)
    for magic in MAGICS:
        outcome = notebook(f"%{magic} -n 1 y")
        assert outcome.html and len(json.dumps(outcome.bundles)) < 210_000
    page = notebook.names["report"].to_html()
    assert re.findall("<h2>(.*)</h2>", page) == ["Kernels", "Schedule", "Timings", "Rewrites"]
    assert not re.search(r"<script|<link|https?:", page)
