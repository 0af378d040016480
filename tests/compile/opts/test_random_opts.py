import random
import re

import pytest

from nbgrad.compile.ir.kernel import check_kernel
from nbgrad.compile.opts.apply import Opt, apply_opt, show_opts
from nbgrad.compile.opts.axes import IllegalOpt
from tests.compile.kernels import KINDS, case_of, formula_of, random_opt, random_opts
from tests.compile.random_graphs import random_case
from tests.compile.running import Expected, compiled, run, seeds


def check_opts(case, text):
    last = len(compiled(case, optimise=False).schedule.calls) - 1
    program, expected = compiled(case, opts=((last, text),)), Expected(case)
    check_kernel(program.schedule.calls[last].kernel.optimised)
    for donate in (False, True):
        expected.check(run(program, case, donate), text)


@pytest.mark.parametrize("seed", seeds(4 * len(KINDS)))
def test_random_legal_opts_keep_the_result(seed):
    chance = random.Random(seed)
    case = case_of(list(KINDS)[seed % len(KINDS)], [chance.choice([3, 5, 7, 13, 17, 37]) for _ in range(3)], seed)
    check_opts(case, show_opts(opt for opt, _ in random_opts(formula_of(case), chance, chance.randint(1, 8))))


@pytest.mark.parametrize("seed", seeds(50))
def test_random_legal_opts_keep_the_result_of_random_programs(seed):
    case, chance = random_case(seed + 10**6), random.Random(seed)
    if compiled(case, optimise=False).schedule.calls:
        check_opts(case, show_opts(opt for opt, _ in random_opts(formula_of(case), chance, chance.randint(1, 8))))


@pytest.mark.parametrize("seed", seeds(len(KINDS)))
def test_an_illegal_opt_is_refused_in_a_sentence(seed):
    chance = random.Random(seed)
    kernel = formula_of(case_of(list(KINDS)[seed % len(KINDS)], (5, 7, 3)))
    refusals = 0
    for _ in range(150):
        action, arguments = random_opt(kernel, chance)
        if chance.random() < 0.4:
            odd = chance.choice([0, -3, 10**17, 4096, "nothing", "inline", "cores", "pad", "out", "a", "status", "k"])
            at = chance.randrange(len(arguments) + 1)
            arguments = (*arguments[:at], *[odd] * chance.randint(0, 1), *arguments[at + 1 :])
        try:
            check_kernel(kernel := apply_opt(kernel, Opt(action, arguments)))
        except IllegalOpt as refusal:
            refusals += 1
            assert re.fullmatch(rf"cannot .*{action}.*: .{{10,}}\.", str(refusal))
            assert not re.search(r"Axis\(|None|Role\.|0x", str(refusal))
    assert refusals
