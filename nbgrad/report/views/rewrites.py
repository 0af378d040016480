"""The views of `%%rewrites`: a digest of every pass, and one step at a time."""

from __future__ import annotations

import inspect
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from nbgrad.compile.ir.log import Step
from nbgrad.compile.ir.node import Node, walk
from nbgrad.compile.opts.apply import ACTIONS
from nbgrad.compile.rules.user import UserRule
from nbgrad.report.origins import Origins
from nbgrad.report.record import Record
from nbgrad.report.views.document import (
    Bar,
    Block,
    CodeLine,
    Columns,
    Details,
    Document,
    Facts,
    Figure,
    Heading,
    Headline,
    Listing,
    Paragraph,
    Text,
    Tone,
    chip,
    code,
    counted,
    quiet,
    shortened,
    strong,
)
from nbgrad.report.views.graphs import expression_graph
from nbgrad.report.views.listings import Dialect, Language, coloured, difference, listing

#: At full detail: the rules that a pass lists, and the lines of each one's example.
_RULES, _LINES = 24, 16


class Rewrite(NamedTuple):
    step: Step
    origins: Origins | None = None  # None if compiling failed, so that nothing was launched
    source: Language = "text"

    @property
    def rule(self) -> str:
        """Its rule or, for an opt, the action without its arguments."""
        return self.step.rule.partition("(")[0]


def rewrites_of(record: Record, kernel: int | None = None) -> list[Rewrite]:
    """Every step, or those of one kernel."""
    if kernel is None:
        return [
            Rewrite(step, run.origins, Dialect.of(run.setup.target).source)
            for run in record.runs
            for step in run.trace.steps
        ]
    chosen = record.row(kernel).kernel
    source = Dialect.of(chosen.run.setup.target).source
    return [Rewrite(step, chosen.run.origins, source) for step in chosen.trace().steps if step.kernel]


def digest_view(rewrites: Sequence[Rewrite], detail: float = 1.0) -> Document:
    """Each pass that changed something, with its rules, and an example of each."""
    passes: dict[str, list[Rewrite]] = {}
    for rewrite in rewrites:
        passes.setdefault(rewrite.step.stage, []).append(rewrite)
    figures = [
        Figure(counted(len(rewrites), "step"), "from graph to source"),
        Figure(counted(len({rewrite.rule for rewrite in rewrites}), "rule"), "took them"),
        Figure(counted(len(passes), "pass"), "changed something"),
    ]
    longest = max(map(len, passes.values()), default=1)
    return [Headline(figures), *(_pass(name, steps, longest, detail) for name, steps in _in_order(passes, rewrites))]


def _in_order(passes: dict[str, list[Rewrite]], rewrites: Sequence[Rewrite]) -> list[tuple[str, list[Rewrite]]]:
    """A pass that the first kernels had no use for still belongs after the pass that it follows."""
    order: list[str] = []
    previous = None
    for stage in (rewrite.step.stage for rewrite in rewrites):
        if stage not in order:
            order.insert(0 if previous is None or stage == "algebra" else order.index(previous) + 1, stage)
        previous = stage
    return [(name, passes[name]) for name in order]


def _pass(name: str, rewrites: Sequence[Rewrite], longest: int, detail: float) -> Details:
    counts = Counter(rewrite.rule for rewrite in rewrites)
    examples = {rewrite.rule: rewrite for rewrite in reversed(rewrites)}
    # The user's own come first, so that they are never among those left out.
    ranked = sorted(counts.most_common(), key=lambda pair: not isinstance(examples[pair[0]].step.function, UserRule))
    shown = ranked[: max(round(_RULES * detail), 2)]
    blocks: list[Block] = []
    for rule, count in shown:
        step = examples[rule].step
        blocks.append(Paragraph([chip(rule, Tone.BLUE), quiet(f" × {count:,}  "), shortened(step.equation, 240)]))
        blocks.append(_change(examples[rule], round(_LINES * detail)))
    if len(shown) < len(counts):
        blocks.append(Paragraph([quiet(f"and {counted(len(counts) - len(shown), 'rarer rule')}")]))
    title: Text = [
        Bar(max(len(rewrites) / longest, 0.03)),
        "  ",
        strong(name),
        quiet(f"  {counted(len(rewrites), 'step')}"),
    ]
    return Details(title, blocks, preview=shortened(", ".join(rule for rule, _ in shown), 84))


def _change(rewrite: Rewrite, lines: int) -> Block:
    step = rewrite.step
    if step.stage == "source":
        return listing(step.after, rewrite.source, lines)
    if step.stage == "fusion":
        return listing(step.after, "python", lines)
    if isinstance(step.old, Node):  # the two may print alike, as when an element becomes a load
        return Listing([CodeLine(coloured(step.before, "python"), "-"), CodeLine(coloured(step.after, "python"), "+")])
    return difference(step.before, step.after, "python", lines)


def step_view(rewrite: Rewrite) -> Document:
    """A step's rule and equation, where it comes from, what it changed, and the rule's own code."""
    step, origins, _ = rewrite
    facts: list[tuple[str, Text]] = [("pass", [step.stage, quiet(f" of {step.kernel}" if step.kernel else "")])]
    for line in origins.lines(step.origins)[:2] if origins else ():
        facts.append((origins.scope.place(line) if origins else "", coloured(shortened(line.text, 110), "python")))
    blocks: list[Block] = [
        Paragraph([chip(step.rule, Tone.BLUE), "  ", strong(shortened(step.equation, 400))]),
        Facts(facts),
        _change(rewrite, 120),
    ]
    if isinstance(step.old, Node) and isinstance(step.new, Node):
        shared = set(walk([step.old])).intersection(walk([step.new]))
        before, after = expression_graph(step.old, shared, Tone.RED), expression_graph(step.new, shared, Tone.GREEN)
        blocks.append(Columns([[Paragraph([quiet("before")]), before], [Paragraph([quiet("after")]), after]]))
    action = ACTIONS.get(rewrite.rule) if step.stage == "opts" else None
    if isinstance(step.function, UserRule):
        if step.function.source:
            source = listing(textwrap.dedent(step.function.source), "python", 60)
            blocks.append(Details([strong("its code"), quiet("  as you wrote it")], [source], True))
    elif function := action.run if action else _functions().get(rewrite.rule):
        source = listing(inspect.getsource(function), "python", 60)
        blocks.append(
            Details([strong("its code"), quiet("  in "), code(function.__module__, Tone.GREY)], [source], True)
        )
    return blocks


@cache
def _functions() -> dict[str, Callable[..., object]]:
    """The compiler's functions, by name. A step is named after the one that took it."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("nbgrad.compile.")]
    modules.sort(key=lambda module: (".rules." in module.__name__, ".lower." in module.__name__))
    return {
        name: member
        for module in modules
        for name, member in vars(module).items()
        if inspect.isfunction(member) and member.__module__ == module.__name__
    }


def failure_view(rewrites: Sequence[Rewrite], detail: float = 1.0) -> Document:
    """A compilation that raised, as far as it went."""
    notice = Paragraph([strong("Compiling stopped after these steps.", Tone.RED), " Its error is below."], Tone.RED)
    return [notice, *digest_view(rewrites, detail), Heading("The last step"), *step_view(rewrites[-1])]
