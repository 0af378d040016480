"""Python's own state changes once in a kernel's loop, however often that runs."""

import pytest

from nbgrad import lang
from tests.lang.kernels import run
from tests.oracle import assert_close, sample

X = sample(8)


def running_sum(out, x):
    totals = [[0.0]]
    for i in lang.range(8):
        totals[0][0] += x[i]
        out[i] = totals[0][0]


def signs(out, x):
    for i in lang.range(8):
        found = {"sign": 1}
        with lang.when(x[i] < 0):
            found["sign"] = -1
        out[i] = found["sign"]


def counted(out, x):
    for n, i in enumerate(lang.range(8)):
        out[i] = x[n]


def paired(out, x):
    for weight, i in zip([1, 2, 3], lang.range(3), strict=False):
        out[i] = x[i] * weight


def counted_beforehand(out, x):
    pairs = enumerate(lang.range(8))
    for n, i in pairs:
        out[i] = x[n]


def grid():
    for i in lang.range(2):
        for j in lang.range(4):
            yield 4 * i + j


def counted_through_a_generator(out, x):
    for n, i in enumerate(grid()):
        out[i] = x[n]


def tallied_through_a_generator(out, x):
    count = 0
    for i in grid():
        out[i] = x[count]
        count += 1  # noqa: SIM113


def branch_on_one_line(out, x):
    for i in lang.range(8):
        y = x[i]
        with lang.when(y < 0): y = 0  # noqa: E701  # fmt: skip
        out[i] = y


def loop_on_one_line(out, x):
    count = 0
    for _ in lang.range(8): count = count + 1  # noqa: E701  # fmt: skip
    out[0] = count


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (running_sum, r"totals\[…\] gets a new"),
        (signs, r"found\[…\] gets"),
        (counted, "enumerate"),
        (paired, "zip"),
        (counted_beforehand, "enumerate"),
        (counted_through_a_generator, "enumerate"),
        (tallied_through_a_generator, "count gets a new"),
        (branch_on_one_line, "y gets a new"),
        (loop_on_one_line, "count gets a new"),
    ],
)
def test_what_would_silently_happen_once_is_refused(kernel, message):
    with pytest.raises(lang.KernelMistake, match=message):
        run(kernel, 8, X)


def test_a_list_may_hold_accumulators_or_be_filled_anew():
    def kernel(out, x):
        totals, spare = [lang.accumulator(0.0)], [None]
        for i in lang.range(8):
            spare[0] = x[i] * 2
            totals[0] += spare[0]
            out[i] = totals[0]

    assert_close(run(kernel, 8, X), (2 * X).cumsum())


def test_pythons_round_is_the_tensors():
    def kernel(out, x):
        for i in lang.range(8):
            out[i] = round(x[i] * 3)

    assert_close(run(kernel, 8, X), (X * 3).round())


def test_a_generator_may_hold_the_loops():
    def kernel(out, x):
        for i in grid():
            out[i] = x[i] * 2

    assert_close(run(kernel, 8, X), 2 * X)
