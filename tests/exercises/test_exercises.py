import sys

import numpy as np
import pytest

from nbgrad import Op, Tensor, grade, rule

X = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)


def graded(attempt, reference=lambda x: x, x=X, **budgets):
    return grade(attempt, reference, x, show=False, **budgets)


@pytest.mark.parametrize(
    ("wrong", "clue"),
    [
        (X.T, "transpose"),
        (X[::-1], "reversed along axis 0"),
        (np.roll(X, -1, 1), "next element's value along axis 1"),
        (X * 6, "Each is 6 times"),
        (X - 2, "Each is 2 too small"),
        (X * (np.arange(6) < 5), "the column is 5, the last. They are 0"),
        (X * (np.arange(6) < 4)[:, None], "the row is 4 or more"),
        (X * (np.arange(6) % 2), "the column is one of 0, 2, 4."),
        (np.tril(X), "only above the diagonal"),
        (np.where(X > 1, np.nan, X), "They are NaN"),
        (X.reshape(4, 9).T.reshape(6, 6), "in other places"),
        (X.astype(np.float16), "They are close"),
        (X[:5], "has the shape (5, 6), and should have (6, 6)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_says_where_and_how_a_result_is_wrong(wrong, clue):
    verdict = graded(lambda x: Tensor(wrong.astype(np.float32)))
    assert not verdict and clue in str(verdict)


def test_the_map_and_the_table_show_the_wrong_element():
    wrong = np.zeros((2, 3, 4), np.int64)
    wrong[1, 2, 0] = 2**60 + 1
    text = str(grade(lambda: Tensor(wrong), wrong & ~1, show=False))
    assert "   1  · · · ·\n   2  × · · ·\nout[1]: × wrong" in text
    assert f"out[1, 2, 0]  {2**60 + 1}  {2**60}" in text


def test_rounding_passes_and_another_dtype_does_not():
    assert graded(lambda x: (x @ x) / 3 * 3, lambda x: x.numpy().astype(np.float64) @ x.numpy())
    assert graded(lambda x: x.log(), lambda x: x.log(), device="cpu")  # NaN where NaN should be
    assert "has the dtype float16, and should have float32" in str(graded(lambda x: x.half()))
    assert graded(lambda x: x + 1e-3, tolerance=1e-2) and not graded(lambda x: x + 1e-3)


def test_costs_are_what_the_threads_really_do():
    fused = graded(lambda x: x * 2 + 1, lambda x: x * 2 + 1, kernels=1, reads=36, bytes=288)
    assert fused and (fused.kernels, fused.reads, fused.bytes) == (1, 36, 288)
    apart = graded(lambda x: (x * 2).contiguous() + 1, lambda x: x * 2 + 1, kernels=1, reads=72, bytes=288)
    assert apart.is_right and not apart and apart.overruns == ["kernels", "bytes"]
    assert (apart.kernels, apart.reads, apart.bytes) == (2, 72, 576) and "2× the budget" in str(apart)
    naive = graded(lambda x: x @ x.T.contiguous().realize(), X @ X.T, opts="bind(i, blocks) bind(j, threads)", reads=72)
    assert naive.is_right and naive.reads == 36 + 2 * 6**3


def test_waste_tells_a_coalesced_kernel_from_a_strided_one():
    x = np.ones((32, 32), np.float32)
    rows, columns = (f"bind({a}, blocks) bind({b}, threads)" for a, b in ("ij", "ji"))
    assert graded(lambda x: x + x.sum(0).realize(), x * 33, x, opts=rows, waste=1.25)
    assert graded(lambda x: x + x.sum(0).realize(), x * 33, x, opts=columns, waste=1.25).waste == 8


def test_neither_side_sees_what_the_other_wrote():
    def doubled(x):
        x *= 2
        return x

    x = Tensor(X)
    assert graded(doubled, doubled, x) and np.array_equal(x.numpy(), X)


def test_a_wrong_rule_does_not_reach_the_reference():
    rule(Op.NEG, session=True)(lambda node: node.inputs[0])
    assert not graded(lambda x: -x, lambda x: -x)


def test_an_error_or_a_stub_is_a_verdict():
    def stray(x):
        return x[Tensor([9])]

    assert "IndexError: index 9 is out of range" in str(graded(stray))
    assert "on line" in str(graded(lambda x: x.reshape(5)))
    assert "k is summed over" in str(graded(lambda x: x @ x, opts="vectorize(k, 2)"))
    assert "returned 2 tensors, and the reference 1" in str(graded(lambda x: [x, x]))
    for stub in (lambda x: None, lambda x: ...):
        assert not graded(stub) and "is not done yet" in str(graded(stub))


def test_misuse_raises():
    with pytest.raises(TypeError, match="takes a function"):
        graded(Tensor(X))
    with pytest.raises(ValueError, match="only the simulator can count reads"):
        graded(lambda x: x, reads=1, device="CPU")
    with pytest.raises(ValueError, match="the budget kernels"):
        graded(lambda x: x, kernels="1")


def test_a_notebook_shows_it_once_and_keeps_text_as_text(notebook):
    outcome = notebook("def mine(a):\n    raise ValueError('<b>no</b>')\nverdict = grade(mine, a, a)\nverdict")
    assert len(outcome.bundles) == 1 and "&lt;b&gt;no" in outcome.html and "ValueError: <b>no</b>" in outcome.text


def test_an_attempt_that_exits_fails_and_the_marking_goes_on():
    verdict = graded(lambda x: sys.exit(0))
    assert not verdict and "SystemExit" in str(verdict)
