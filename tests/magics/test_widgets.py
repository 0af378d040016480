"""The controls, driven from Python. `test_browser` drives them from a page."""

import gc
import html
import re

import ipywidgets
import pytest

from nbgrad import GlobalCounters
from nbgrad.cells.invocation import Invocation
from nbgrad.devices.device import Unavailable
from nbgrad.report.report import record_of


@pytest.fixture
def panel(notebook, monkeypatch):
    """Runs a cell as if in a kernel, and gives its controls."""
    panels, attach = [], Invocation.attach
    monkeypatch.setattr(Invocation, "attach", lambda self, panel: (panels.append(panel), attach(self, panel)))
    monkeypatch.setattr(notebook.shell, "kernel", None, raising=False)

    def run(cell):
        assert notebook(cell).html
        return panels.pop()

    return run


def text(widget):
    return html.unescape(re.sub(r"<[^>]*>", "", widget.value))


def marked(widget):
    return [line[1:].strip() for line in text(widget).splitlines() if line.startswith(">")]


def open_widgets():
    return len(getattr(ipywidgets.widgets.widget, "_instances", None) or ipywidgets.Widget.widgets)


def test_a_control_recompiles_times_and_checks_without_running_the_cell(notebook, panel):
    notebook("runs = []\nw = Tensor([[1.0] * 32] * 24)")
    controls = panel("%%kernel\nruns.append(1)\nw += (a @ b).relu()")
    after, launched = notebook.names["w"].tolist(), GlobalCounters.kernel_count
    controls.opts.value = "no opts"
    shown = text(controls.result)
    assert (
        "Agrees with the interpreter" in shown and " before" in shown and re.search(r"\+ +for j in range\(32\)", shown)
    )
    controls.opts.value = "search"
    assert "Agrees with the interpreter" in text(controls.result) and not controls.status.value
    controls.target.value = "neon"
    assert "a search has to run kernels" in text(controls.status)
    controls.opts.value = "recipe"
    assert "for neon, shown and not run" in text(controls.result) and not controls.status.value
    assert (notebook.names["runs"], notebook.names["w"].tolist(), GlobalCounters.kernel_count) == ([1], after, launched)


def test_a_python_line_is_highlighted_in_the_loops_and_source(panel):
    controls = panel("%%kernel --noopt\nh = a @ b\nh.abs()")
    controls.line.index = 1
    assert marked(controls.result)[0] == "acc += a[i, k] * b[k, j]"
    assert any("fmuladd" in line for line in marked(controls.result)) and "fabs" not in str(marked(controls.result))
    controls.line.index = 2
    assert marked(controls.result)[0] == "out[i, j] = abs(acc)"
    assert "fabs" in str(marked(controls.result)) and "fmuladd" not in str(marked(controls.result))


def test_a_missing_device_says_how_to_get_it(panel, monkeypatch):
    def missing(name):
        raise Unavailable(f"{name} needs a driver.")

    controls = panel("%%kernel\na @ b")
    monkeypatch.setattr("nbgrad.report.views.widgets.controls.open_device", missing)
    controls.device.value = "CUDA"
    assert text(controls.status).strip() == "CUDA needs a driver."


def test_choosing_a_kernel_shows_it(panel):
    controls = panel("%%kernel\n(a @ b).contiguous().exp()")
    controls.kernel.value = 1
    assert "out[i, j] = exp(a[i, j])" in text(controls.result)


def test_every_step_can_be_shown(panel):
    stepper = panel("%%rewrites\n(a @ b).softmax()[Tensor([1, 0])]")
    for number in range(2, len(stepper.rewrites) + 1):
        stepper.next.click()
        assert stepper.place.value.startswith(f"step {number} of") and not stepper.status.value
        assert stepper.rewrites[number - 1].step.rule in text(stepper.step)
    assert stepper.next.disabled


def test_a_rule_can_be_found_and_switched_off(panel):
    stepper = panel("%%rewrites --noopt\na @ b")
    _, _, rule = stepper.filters
    rule.value = "build_loops"
    assert stepper.switch.disabled
    rule.value = "fuse_multiply_add"
    assert stepper.place.value == "step 1 of 1" and "def fuse_multiply_add" in text(stepper.step)
    stepper.switch.click()
    assert re.search(r"^- .*fmuladd", text(stepper.status), re.M) and re.search(
        r"^\+ .*fadd", text(stepper.status), re.M
    )


def test_opts_are_added_refused_removed_and_undone(panel):
    tuner = panel("%%tune --noopt\na @ b")
    tuner.typed.value = "split(i, 4) unroll(i1)"
    tuner.menu.value = next(value for _, value in tuner.menu.options if value.startswith("vectorize(j"))
    assert len(tuner.opts) == 3 and "unrolled(4)" in text(tuner.code) and "vector(" in text(tuner.code)
    tuner.typed.value = "vectorize(k, 8)"
    assert "cannot vectorize k by 8: k is summed over." in text(tuner.status) and len(tuner.opts) == 3
    tuner.applied.children[0].click()
    assert "a later opt needs split(i, 4)" in text(tuner.status)
    tuner.applied.children[1].click()
    assert "unroll(i1)" not in map(str, tuner.opts) and not tuner.status.value
    for expected in (3, 2, 0):
        tuner.undo.click()
        assert len(tuner.opts) == expected
    assert tuner.undo.disabled and len(tuner.attempts) == 4


def test_a_search_can_be_stopped_and_keeps_its_best(panel):
    tuner = panel("%%tune --noopt\na @ b")
    tuner.search.click()
    while len(tuner.attempts) < 4 and tuner.searcher.is_alive():
        tuner.searcher.join(0.01)
    tuner.stop.click()
    tuner.searcher.join()
    assert len(tuner.attempts) >= 4 and tuner.stop.disabled and not tuner.search.disabled
    assert tuner.opts == tuner.attempts[tuner.history[-1]].opts and "Error" not in text(tuner.status)


def test_a_search_waits_while_a_cell_runs(notebook, panel):
    tuner = notebook.names["tuner"] = panel("%%tune --noopt\na @ b")
    during = notebook("tuner.search.click()\ntuner.searcher.join(1)\ntuner.searcher.is_alive(), len(tuner.attempts)")
    assert during.value == (True, 1)
    while len(tuner.attempts) < 2 and tuner.searcher.is_alive():
        tuner.searcher.join(0.01)
    tuner.stop.click()
    tuner.searcher.join()
    assert len(tuner.attempts) >= 2


def test_pinned_opts_reach_ordinary_code_and_no_earlier_report(notebook, panel):
    def opts_of_ordinary_code():
        return notebook("with capture() as new:\n    (a @ b - 7).realize()\nnew.kernels[0].opts").value

    notebook("a.realize(b)")
    recipe = opts_of_ordinary_code()
    old = record_of(notebook.names["new"]).runs[0]
    tuner = panel("%%tune --opt unroll(j)\na @ b - 7")
    tuner.pin.click()
    try:
        assert opts_of_ordinary_code() == "unroll(j)" != recipe
        again = old.scratch_plan.prepare(old.inputs, old.scalars).plan.executable.schedule
        assert again.calls[0].kernel.source == old.schedule.calls[0].kernel.source
    finally:
        tuner.pin.click()
    assert opts_of_ordinary_code() == recipe


def test_an_error_in_a_callback_appears_in_the_widget(panel, monkeypatch):
    controls = panel("%%kernel\na @ b")
    monkeypatch.setattr("nbgrad.report.views.widgets.controls.check_rows", lambda rows: 1 / 0)
    controls.opts.value = "no opts"
    assert "ZeroDivisionError: division by zero" in text(controls.status)


@pytest.mark.parametrize(("magic", "times"), [("kernel", 200), ("rewrites", 4), ("tune", 4), ("timings", 4)])
def test_running_a_cell_again_leaves_widgets_and_memory_flat(panel, magic, times):
    counts = []
    for run in range(times):
        panel(f"%%{magic} -n 1 --noopt --show formula\n(Tensor([1.0] * 999) + 1).contiguous().sum();")
        if run in (times // 2 - 1, times - 1):
            gc.collect()
            reports = sum(type(thing).__name__ in ("Report", "Run") for thing in gc.get_objects())
            counts.append((open_widgets(), GlobalCounters.mem_used, reports))
    assert counts[0] == counts[1]
