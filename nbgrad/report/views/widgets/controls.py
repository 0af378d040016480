"""The controls of `%%kernel`: compile the cell's work in another way, and see what that changes."""

from __future__ import annotations

from dataclasses import replace

from nbgrad.compile.target import TARGETS
from nbgrad.devices.cpu.host import usable_cores
from nbgrad.devices.registry import KINDS, open_device
from nbgrad.report.checking import check_rows
from nbgrad.report.kernels import KernelLaunch
from nbgrad.report.origins import SourceLine
from nbgrad.report.record import Record
from nbgrad.report.run import Run, Setup
from nbgrad.report.views import document as doc
from nbgrad.report.views.comparison import code_differences
from nbgrad.report.views.document import shortened
from nbgrad.report.views.figures import headline, show_ratio
from nbgrad.report.views.kernels import ViewOptions, by_importance, check_notices, kernel_levels, line_view, opt_chips
from nbgrad.report.views.widgets.panel import Panel, fill

_RECIPE, _NONE, _SEARCH, _GIVEN = "recipe", "no opts", "search", "as given"
_OWN = "the device's"
_BEAM, _MOST_CHOICES = 2, 200


class KernelControls(Panel):
    def __init__(self, record: Record, kernel: int | None) -> None:
        super().__init__()
        self.first = self.record = record
        setup, rows = record.runs[0].setup, record.rows()
        options = setup.options
        is_given = any(run.setup.options.opts for run in record.runs)
        opts = _GIVEN if is_given else _NONE if not options.optimise else _SEARCH if options.beam else _RECIPE
        threads = sorted({2**power for power in range(usable_cores().bit_length())} | {setup.threads})
        target = _OWN if setup.is_runnable else setup.target.name
        # Finding which kinds are here would load every driver. One that is missing says how to get it, when chosen.
        devices = list(dict.fromkeys([*KINDS, setup.device.name]))
        self.device = self.choice("device", devices, self.recompile, value=setup.device.name)
        self.target = self.choice("target", [_OWN, *TARGETS], self.recompile, value=target)
        self.opts = self.choice("opts", [_RECIPE, _NONE, _SEARCH] + [_GIVEN] * is_given, self.recompile, value=opts)
        self.threads = self.choice("threads", threads, self.recompile, value=setup.threads)
        self.threads.disabled = not setup.device.name.startswith("CPU")
        self.device.disabled = any(run.group for run in record.runs)

        ranked = by_importance(rows, timings=True)[:_MOST_CHOICES]
        chosen = (ranked[0] if kernel is None else record.row(kernel)).number
        numbers = sorted({chosen, *(row.number for row in ranked)})
        kernels = record.kernels
        self.kernel = self.choice("kernel", [(f"{n} {kernels[n].name}", n) for n in numbers], self.choose, value=chosen)
        self.line = self.choice("Python line", self._lines(), self.highlight, width="330px")
        self.result = self.pane()
        choices = [self.device, self.target, self.opts, self.threads, *[self.kernel] * (len(rows) > 1), self.line]
        self.frame.children = [self.row(*choices), self.status, self.result]

    @property
    def chosen(self) -> KernelLaunch:
        # No control changes the fusion, so a kernel keeps its number.
        return self.record.kernels[int(self.kernel.value)]

    def _lines(self) -> list[tuple[str, SourceLine | str]]:
        lines = self.chosen.lines[:_MOST_CHOICES]
        return [("choose one to highlight", ""), *((f"{x.number}: {shortened(x.text, 60)}", x) for x in lines)]

    def _setup(self, run: Run) -> Setup:
        device, opts, options = open_device(self.device.value), self.opts.value, run.setup.options
        target = TARGETS.get(self.target.value, device.target)
        if opts == _SEARCH and target != device.target:
            raise ValueError(f"a search has to run kernels, and code for {target.name} is only shown.")
        if opts != _GIVEN:
            beam = (options.beam or _BEAM) if opts == _SEARCH else 0
            options = replace(options, optimise=opts != _NONE, beam=beam, opts=())
        return Setup(device, target, options, self.threads.value)

    def recompile(self) -> None:
        before, old = self.record.timing(), self.chosen
        self.threads.disabled = not self.device.value.startswith("CPU")
        with self.busy("Searching" if self.opts.value == _SEARCH else "Compiling and timing"):
            record = self.first.under(self._setup)
            record.repeat()
            can_check = all(run.has_values for run in record.runs)
            verdicts = check_rows([record.row(self.kernel.value)]) if can_check else {}
        self.record, figures = record, list(headline(record).figures)
        if before and (after := record.timing()):
            ratio, tone = show_ratio(before.median, after.median)
            figures.insert(2, doc.Figure(ratio, "as before" if ratio.startswith("about") else "than before", tone))
        new = self.chosen
        opts = doc.Facts([("before", opt_chips(old)), ("now", opt_chips(new))])
        summary: doc.Document = [doc.Headline(figures), *check_notices(verdicts), opts]
        with self.unwatched():
            self.line.index = 0
        fill(self.result, lambda detail: [*summary, *code_differences(old, new, round(200 * detail))])

    def choose(self) -> None:
        with self.unwatched():
            self.line.options = self._lines()
            self.line.index = 0
        fill(self.result, lambda detail: kernel_levels(self.chosen, ViewOptions(), round(400 * detail), is_alone=True))

    def highlight(self) -> None:
        if not self.line.value:
            self.result.value = ""
        else:
            fill(self.result, lambda detail: line_view(self.chosen, self.line.value, round(200 * detail)))

    def close(self) -> None:
        super().close()
        self.record.release()
