"""The view of `%%compare` and `nbgrad.compare`: several reports' times, results and code, against the first's."""

from __future__ import annotations

from collections.abc import Mapping

from nbgrad.report.checking import largest_difference, results_of
from nbgrad.report.kernels import KernelLaunch
from nbgrad.report.record import Record
from nbgrad.report.views.document import (
    Bar,
    Block,
    Columns,
    Details,
    Document,
    Facts,
    Paragraph,
    Span,
    Table,
    Text,
    Tone,
    quiet,
    strong,
)
from nbgrad.report.views.figures import Speed, show_ratio, timing_text
from nbgrad.report.views.html import as_page
from nbgrad.report.views.kernels import LEVELS, level_of, opt_chips
from nbgrad.report.views.listings import difference, listing
from nbgrad.report.views.pages import bundle
from nbgrad.report.views.text import as_text


class Comparison:
    """Reports side by side. Print it, leave it as a cell's value, or save `to_html()`.

    For each name, `seconds` has its run time, and `errors` the largest difference between its results and the first
    one's. Either is None where there is nothing to measure.
    """

    def __init__(
        self,
        records: Mapping[str, Record],
        reports: Mapping[str, object],
        share_inputs: bool = False,
        timings: bool = True,
    ) -> None:
        """`share_inputs` says that all are one captured graph, so that an overwritten input is the same to them all."""
        self.reports, self._timings = dict(reports), timings
        self._records = records
        self.seconds = {name: (timing := record.timing()) and timing.median for name, record in records.items()}
        first, *others = records.values()
        expected = results_of(first, share_inputs)
        errors = [largest_difference(expected, results_of(record, share_inputs)) for record in others]
        self.errors = dict(zip(records, [None if expected is None else 0.0, *errors], strict=True))

    def view(self, detail: float = 1.0, show: tuple[str, ...] | None = None) -> Document:
        first, *others = self._records
        titles = ["", "kernels", *(["time", "", f"against {first}", "speed"] * self._timings), "largest difference"]
        table = Table(titles, "<>" + "><<>" * self._timings + ">", [self._row(name) for name in self._records])
        lines = round(240 * detail / max(len(others), 1))
        return [table, *(self._differences(first, name, lines, show, name == others[0]) for name in others)]

    def _row(self, name: str) -> list[Text]:
        record, first = self._records[name], next(iter(self._records))
        absence = "not timed" if all(run.has_values for run in record.runs) else "not run"
        measured: list[Text] = [[quiet(absence)], [], [], []] if self._timings else []
        if self._timings and (timing := record.timing()):
            rows, baseline = record.rows(), self.seconds[first]
            speed = Speed.of(
                sum(x.flops for x in rows), sum(x.bytes for x in rows), timing.median, record.runs[0].setup
            )
            known = [seconds for seconds in self.seconds.values() if seconds]
            bar = Bar(max(timing.median / max(known), 0.02), Tone.GREEN if timing.median == min(known) else Tone.BLUE)
            ratio = [Span(*show_ratio(baseline, timing.median))] if baseline and name != first else []
            measured = [timing_text(timing), [bar], ratio, [speed.rate.value, quiet(f" {speed.rate.label}")]]
        error = self.errors[name]
        apart = [] if name == first else [quiet("cannot compare") if error is None else f"{error:.2g}"]
        return [[strong(name)], [f"{len(record.kernels):,}"], *measured, apart]

    def _differences(self, first: str, name: str, lines: int, show: tuple[str, ...] | None, is_open: bool) -> Details:
        old, new = (_heaviest(self._records[one]) for one in (first, name))
        title: Text = [strong(name), quiet(f" against {first}")]
        if old is None or new is None:
            return Details(title, [Paragraph([quiet("One of them ran no kernel.")])])
        formulas = [[row.kernel.formula for row in self._records[one].rows()] for one in (first, name)]
        if len(formulas[0]) != len(formulas[1]):  # then no kernel of one need have its like in the other
            before, after = ("\n\n".join(each) for each in formulas)
            return Details(
                [*title, quiet(", in their formulas")], [difference(before, after, "python", lines)], is_open
            )
        blocks: list[Block] = [
            Facts([(first, opt_chips(old.call.kernel.opts)), (name, opt_chips(new.call.kernel.opts))])
        ]
        blocks += code_differences(old, new, lines, show)
        return Details(
            [*title, quiet(f", in the kernel with the most work ({new.name})")], blocks, is_open or bool(show)
        )

    def __str__(self) -> str:
        return as_text(self.view())

    def __repr__(self) -> str:
        return f"<comparison of {', '.join(self.reports)}>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return bundle(self.view)

    def to_html(self) -> str:
        """One page, which needs no other file and no network."""
        return as_page("nbgrad comparison", {"Comparison": self.view(4)})


def _heaviest(record: Record) -> KernelLaunch | None:
    rows = record.rows()
    return max(rows, key=lambda row: (row.flops, row.bytes)).kernel if rows else None


def code_differences(
    old: KernelLaunch, new: KernelLaunch, lines: int, show: tuple[str, ...] | None = None
) -> list[Block]:
    """How one kernel differs from another, at each level where it does. The first such level is unfolded."""
    blocks: list[Block] = []
    for level in [one for one in show or () if one in LEVELS] or LEVELS[:3]:
        before, after = level_of(old, level), level_of(new, level)
        if before.text == after.text:
            continue
        counts = quiet(f"  {len(before.text.splitlines()):,} → {len(after.text.splitlines()):,} lines")
        changes: Block = difference(before.text, after.text, after.language, lines)
        if before.language != after.language:  # no line would be in both
            changes = Columns([[listing(one.text, one.language, lines // 2)] for one in (before, after)])
        blocks.append(Details([strong(after.title), counts], [changes], bool(show) or not blocks))
    return blocks or [Paragraph([quiet("The code is the same.")])]
