"""The stepper of `%%rewrites`: every step from graph to source, one at a time, and what a rule is worth."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import ipywidgets

from nbgrad.compile.rules.switches import optional_rules
from nbgrad.compile.rules.user import UserRule
from nbgrad.compile.target import Options
from nbgrad.report.checking import largest_difference, results_of
from nbgrad.report.record import Record, time_in_turns
from nbgrad.report.timing import show_seconds
from nbgrad.report.views import document as doc
from nbgrad.report.views.comparison import code_differences
from nbgrad.report.views.document import Tone, code, counted, quiet
from nbgrad.report.views.figures import show_ratio
from nbgrad.report.views.rewrites import Rewrite, step_view
from nbgrad.report.views.widgets.panel import Panel, Widget, fill

_PLAY_MILLISECONDS = 900


class Stepper(Panel):
    def __init__(self, rewrites: Sequence[Rewrite], record: Record | None) -> None:
        """There is no `record` if compiling failed."""
        super().__init__()
        self.rewrites, self.shown, self.record = rewrites, rewrites, record
        self.filters: dict[Widget, Callable[[Rewrite], str | None]] = {
            self.choice("kernel", [], self.narrow, "230px"): lambda rewrite: rewrite.step.kernel,
            self.choice("pass", [], self.narrow, "230px"): lambda rewrite: rewrite.step.stage,
            self.choice("rule", [], self.narrow, "280px"): lambda rewrite: rewrite.rule,
        }
        layout = {"flex": "1 1 200px", "max_width": "420px"}
        self.slider = self.watch(self.make(ipywidgets.IntSlider, 1, min=1, readout=False, layout=layout), self.show)
        self.play = self.make(ipywidgets.Play, 1, min=1, interval=_PLAY_MILLISECONDS, show_repeat=False)
        self.play.layout.width = "84px"
        self.make(ipywidgets.jslink, (self.play, "value"), (self.slider, "value"))
        self.previous = self.button("Previous", lambda: self.move(-1), icon="chevron-left")
        self.next = self.button("Next", lambda: self.move(1), icon="chevron-right")
        self.place = self.make(ipywidgets.Label, layout={"min_width": "110px"})
        self.switch = self.button("Try without this rule", self.try_without)
        self.step = self.pane()
        moving = self.row(self.previous, self.next, self.play, self.slider, self.place, self.switch)
        self.frame.children = [self.row(*self.filters), moving, self.status, self.step]
        self.guarded(self.narrow)

    def narrow(self) -> None:
        """Each filter offers what the filters before it have left, with counts."""
        shown = self.rewrites
        with self.unwatched():
            for choice, key in self.filters.items():
                counts, wanted = Counter(filter(None, map(key, shown))), choice.value
                choice.options = [("all", ""), *((f"{name} ({count:,})", name) for name, count in counts.items())]
                choice.value = wanted if wanted in counts else ""
                shown = [rewrite for rewrite in shown if key(rewrite) == choice.value or not choice.value]
            self.shown = shown
            self.slider.value = self.play.value = 1
            self.slider.max = self.play.max = len(shown)
        self.show()

    @property
    def current(self) -> Rewrite:
        return self.shown[int(self.slider.value) - 1]

    def move(self, steps: int) -> None:
        self.slider.value += steps

    def show(self) -> None:
        number = self.slider.value
        is_optional = isinstance(self.current.step.function, UserRule) or self.current.rule in optional_rules()
        self.place.value = f"step {number:,} of {len(self.shown):,}"
        self.previous.disabled, self.next.disabled = number == 1, number == len(self.shown)
        self.switch.disabled = not is_optional or self.record is None
        self.switch.tooltip = "Compile and time it all again" if is_optional else "No code can be made without it"
        fill(self.step, lambda _: step_view(self.current))

    def try_without(self) -> None:
        assert self.record is not None
        with self.busy("Compiling and timing"):
            worth = worth_view(self.record, self.current.rule)
        self.say(worth)


def _without(options: Options, rule: str) -> Options:
    others = tuple(user_rule for user_rule in options.rules if user_rule.__name__ != rule)
    if others != options.rules:  # any opts were given for the kernels that the rule made
        return replace(options, rules=others, opts=())
    return replace(options, without=options.without | {rule})


def worth_view(record: Record, rule: str) -> doc.Document:
    """What switching a rule off does to the speed, the results and the code."""
    kept = record.under(lambda run: run.setup)
    without = record.under(lambda run: run.setup._replace(options=_without(run.setup.options, rule)))
    time_in_turns([kept, without])
    old, new = kept.kernels, without.kernels
    lines = [sum(row.kernel.source.count("\n") for row in version.rows()) for version in (kept, without)]
    figures = [doc.Figure(f"{lines[0]:,} → {lines[1]:,}", "lines of source")]
    if len(old) != len(new):
        figures.append(doc.Figure(f"{len(old):,} → {len(new):,}", "kernels"))
    if (before := kept.timing()) and (after := without.timing()):
        ratio, tone = show_ratio(before.median, after.median)
        figures.insert(0, doc.Figure(ratio, f"{show_seconds(before.median)} → {show_seconds(after.median)}", tone))
    if (error := largest_difference(results_of(kept, True), results_of(without, True))) is not None:
        figures.append(doc.Figure(f"{error:.2g}", "largest change in a result"))
    changed = [pair for pair in zip(old, new, strict=False) if pair[0].source != pair[1].source]
    title = doc.Paragraph(["Without ", code(rule), quiet(f": {counted(len(changed), 'kernel')} changed")], Tone.ORANGE)
    return [title, doc.Headline(figures), *(code_differences(*changed[0], 80) if changed else [])]
