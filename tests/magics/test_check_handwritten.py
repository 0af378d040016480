"""`--check` on kernels that have no formula, and so go to the simulator."""

from nbgrad.compile.pipeline import RENDERERS

SCATTER = """
def scatter(out, x, where):
    for i in lang.parallel(x.shape[0]):
        out[where[i]] = x[i] + 8765.25
x, out = Tensor([1.0, 2.0, 3.0]).realize(), Tensor([0.0] * 3).realize()
"""


def test_a_right_kernel_agrees_and_a_race_that_data_chose_does_not(notebook):
    notebook(SCATTER)
    check = "%kernel --check -n 0 out.custom_kernel(x, Tensor({}), fxn=scatter)[0];".format
    assert "✓ Agrees with the simulator on all 3 elements, exactly" in notebook(check([2, 0, 1])).text
    racing = notebook(check([2, 0, 2])).text
    assert "✗ Kernel 0 is wrong." in racing and "Agrees" not in racing and "out[2]" in racing


def test_a_kernel_that_is_compiled_wrongly_is_caught(notebook, monkeypatch):
    def subtract_for_add(procedure, target, render=RENDERERS["llvm"]):
        source = render(procedure, target)
        return source._replace(text=source.text.replace("fadd", "fsub"))

    notebook(SCATTER.replace("8765.25", "8765.5"))  # no other test has this kernel, which stays cached
    monkeypatch.setitem(RENDERERS, "llvm", subtract_for_add)
    shown = notebook("%kernel --check -n 0 out.custom_kernel(x, Tensor([2, 0, 1]), fxn=scatter)[0];").text
    assert "by the simulator, out[0] is -8763.5, and should be 8767.5" in shown


def test_a_kernel_that_is_not_checked_is_not_said_to_agree(notebook):
    notebook("def count(out):\n    for i in lang.range(100_000):\n        out[0] += i % 2")
    shown = notebook("%kernel --check -n 0 Tensor([0]).custom_kernel(fxn=count)[0] + 1;").text
    assert "Kernel 0 was not checked: it would take the simulator too long" in shown and "on 1 of 2 elements" in shown
