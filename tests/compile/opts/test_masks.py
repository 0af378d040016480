import random

import pytest

from nbgrad.compile.opts.apply import Opt, apply_opt, show_opts
from nbgrad.compile.opts.axes import IllegalOpt
from tests.compile.kernels import case_of, formula_of, masked_attention, random_opts
from tests.compile.running import Expected, compiled, run, seeds

HALF_PLANES = ["causal", "future", "window", "steep", "slanted"]


@pytest.mark.parametrize("seed", seeds(20))
def test_skipping_keeps_the_result_whatever_opts_follow(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([37, 41, 64]), chance.choice([37, 53, 64]), chance.choice([3, 8])]
    case = masked_attention(chance, sizes, HALF_PLANES[seed % len(HALF_PLANES)])
    skip = Opt("skip", ("i", chance.choice([1, 4, 7, 16]), "k", chance.choice([1, 5, 8, 16])))
    others = random_opts(apply_opt(formula_of(case), skip), chance, chance.randint(0, 6))
    text = show_opts([skip, *(opt for opt, _ in others)])
    Expected(case).check(run(compiled(case, opts=((0, text),)), case), text)


@pytest.mark.parametrize("seed", seeds(8))
def test_the_recipe_for_masked_attention_keeps_the_result(seed):
    chance, masks = random.Random(seed), [*HALF_PLANES, "outside", "prefix"]
    sizes = [chance.choice([5, 64, 131, 200]), chance.choice([64, 131, 257]), chance.choice([4, 17])]
    case = masked_attention(chance, sizes, masks[seed % len(masks)])
    Expected(case).check(run(compiled(case), case))


@pytest.mark.parametrize("mask", ["outside", "prefix", None])
def test_nothing_is_skipped_unless_a_whole_side_of_a_line_is_masked(mask):
    case = masked_attention(random.Random(0), (37, 37, 3), mask) if mask else case_of("attention", (38, 37, 3))
    with pytest.raises(IllegalOpt, match="no comparison of i with k makes the scores -inf"):
        apply_opt(formula_of(case), Opt("skip", ("i", 4, "k", 4)))
