import random

import pytest

from nbgrad.compile.opts.apply import MOST_OPTS, Opt, parse_opts, show_opts
from nbgrad.compile.opts.axes import IllegalOpt
from tests.compile.kernels import KINDS, case_of, formula_of, random_opts

OPTS = (Opt("split", ("i", 4, "mask")), Opt("place", ("b_tile", "peak.k0")))


@pytest.mark.parametrize("name", KINDS)
def test_what_is_printed_parses_back(name):
    opts = tuple(opt for opt, _ in random_opts(formula_of(case_of(name, (5, 7, 3))), random.Random(0), 8))
    assert opts and parse_opts(show_opts(opts)) == opts


@pytest.mark.parametrize(
    "text",
    [
        "split(i, 4, mask) place(b_tile, peak.k0)",
        "SPLIT(I,4,Mask)Place(B_tile,peak.K0)",
        "\ufeff  split ( i , 04 , mask );\r\n\tplace(b_tile,\r\n peak.k0),\r\n\r\n",
        "split(i,\u00a04,\u00a0mask)\u00a0place(b_tile, peak.k0)",
    ],
)
def test_case_spaces_and_line_ends_make_no_difference(text):
    assert parse_opts(text) == OPTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("split i 4", "cannot read 'split i 4' as an opt"),
        ("split(i, 4", "cannot read 'split(i, 4' as an opt"),
        ("split(i, 4) and", "cannot read 'and' as an opt"),
        *((f"split(i, {amount})", f"cannot read '{amount}' in split(…)") for amount in ("0", "-4", "2.5", "", "i j")),
        (f"split(i, {'9' * 5000})", "must be a name or a positive whole number"),
        ("unroll(i) " * (MOST_OPTS + 1), f"at most {MOST_OPTS} opts"),
        ("a" * 10**6, "as an opt"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_text_gets_a_short_message(text, message):
    with pytest.raises(IllegalOpt) as refusal:
        parse_opts(text)
    assert message in str(refusal.value) and len(str(refusal.value)) < 150
