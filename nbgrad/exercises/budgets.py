"""Counts what an attempt's kernels cost, and says why it is over a budget. No count depends on a clock."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from nbgrad.compile.ir.custom import Custom
from nbgrad.compile.ir.loops import Procedure
from nbgrad.compile.ir.matrix import WARP
from nbgrad.compile.ir.regions import ENDLESS
from nbgrad.compile.ir.size import product
from nbgrad.devices.buffer import show_bytes
from nbgrad.devices.simulator.device import SimulatorDevice
from nbgrad.devices.simulator.traffic import Traffic
from nbgrad.report.diagnosis.cpu.bodies import bodies_of
from nbgrad.report.views import document as doc
from nbgrad.report.views.document import Text, Tone, code, strong
from nbgrad.runtime.observers import Launched

_MOST_ROWS = 24
_LABELS = {
    "kernels": "kernels",
    "reads": "global reads",
    "bytes": "bytes moved",
    "waste": "worst waste",
    "loads": "loads",
}
#: An element that is read more often than this, on average, is read again.
_ONCE = 1.5


class ArrayUse(NamedTuple):
    """All that one launch read from one array, or wrote to it."""

    kernel: str
    traffic: Traffic
    size: int  # the array's elements
    trips: int  # how often a loop repeats it

    @property
    def elements(self) -> int:
        return self.traffic.elements * self.trips

    @property
    def times(self) -> float:
        """How often each element is touched, on average."""
        return self.elements / max(self.size, 1)


@dataclass(repr=False)
class Costs:
    """What was used, and the `budgets` for it. A cost is None where it could not be counted."""

    budgets: dict[str, float]
    kernels: int = 0
    reads: int | None = 0
    bytes: int = 0
    waste: float | None = 1.0
    loads: int | None = 0
    bytes_once: int = 0  # if each kernel touched each element once, which is what a report calls its bytes
    accesses: list[ArrayUse] = field(default_factory=list)

    @property
    def overruns(self) -> list[str]:
        """The budgets that it did not keep to."""
        return [name for name, most in self.budgets.items() if (used := getattr(self, name)) is None or used > most]

    def observe(self, launched: Launched) -> None:
        executable = launched.plan.executable
        calls, device = executable.schedule.calls, executable.device
        starts = {node for call in calls if isinstance(call.kernel.formula, Custom) for node in call.starts.values()}
        for step, (call, entries) in enumerate(zip(calls, executable.schedule.entries, strict=True)):
            kernel = call.kernel
            if not call.inputs and not isinstance(kernel.formula, Custom) and starts.issuperset(call.outputs):
                continue  # it only fills a custom kernel's blank output
            self.kernels += 1
            if any(entry.region.length == ENDLESS for entry in entries) and self.budgets.keys() - {"kernels"}:
                raise ValueError("a while_loop's trips are not known, so of the budgets only kernels can be counted.")
            once, trips = executable.measure([kernel.bytes, executable.schedule.trips(step)], launched.scalars)
            self.bytes_once += once * trips
            is_counted = self.loads is not None and not kernel.binary.is_raw and not kernel.target.gpu
            self.loads = (self.loads or 0) + _loads(kernel.lowered) * trips if is_counted else None
            if not isinstance(device, SimulatorDevice) or kernel.binary.is_raw:
                self.bytes += once * trips
                self.reads = self.waste = None
                continue
            for traffic in device.traffic.get(kernel, ()):
                (size,) = executable.measure([product(traffic.array.shape)], launched.scalars)
                self._add(ArrayUse(f"{self.kernels - 1} {kernel.formula.name}", traffic, size, trips))

    def _add(self, use: ArrayUse) -> None:
        traffic = use.traffic
        self.accesses.append(use)
        self.waste = self.waste and max(self.waste, traffic.waste)
        if not traffic.is_shared:
            self.bytes += use.elements * traffic.array.dtype.itemsize
            if self.reads is not None and traffic.verb == "read":
                self.reads += use.elements

    def cost_blocks(self) -> list[doc.Block]:
        rows: list[list[Text]] = []
        advice: list[doc.Block] = []
        for name, most in self.budgets.items():
            label, used, is_over = _LABELS[name], getattr(self, name), name in self.overruns
            tone, spelled = Tone.RED if is_over else Tone.GREEN, "{:.3g}×" if name == "waste" else "{:,.0f}"
            budget = spelled.format(most)
            if used is None:
                rows.append([[label], ["?"], [budget], [doc.Span("raw source cannot be simulated", tone)]])
                continue
            outcome = "within it" if not is_over else f"{used / most:.3g}× the budget" if most else "over"
            share = doc.Bar(used / most if most else float(is_over), tone)
            rows.append([[label], [spelled.format(used)], [budget], [share, " ", doc.Span(outcome, tone)]])
            if is_over:
                advice.append(doc.Paragraph([self._advice(name)]))
        blocks: list[doc.Block] = [doc.Paragraph([]), doc.Table(["", "used", "budget", ""], "<>><", rows), *advice]
        if self.accesses and self.budgets.keys() != {"kernels"}:
            is_open = bool(set(self.overruns) - {"kernels"})
            blocks.append(doc.Details([strong("memory accesses")], [self._accesses_table()], is_open))
        return blocks

    def _advice(self, budget: str) -> str:
        match budget:
            case "kernels":
                return "Each realize(), item() or contiguous() ends a kernel. %%schedule says why each one ends."
            case "reads":
                return "Read a value once, into a variable or a shared tile, and use it many times from there."
            case "loads":
                return (
                    "A vector of neighbouring elements is one load, and lanes that lie apart are one each. Vectorise "
                    "along a row, and unroll a tile so that what is loaded serves several results."
                )
            case "bytes":
                return self._why_bytes()
        return self._why_waste()

    def _why_bytes(self) -> str:
        """Bytes come of touching an element again, of storing a result between kernels, or of the data's own size."""
        causes = []
        if again := [use for use in self.accesses if not use.traffic.is_shared and use.times > _ONCE]:
            worst = max(again, key=lambda use: use.elements)
            verb, done = ("reading", "read") if worst.traffic.verb == "read" else ("writing", "written")
            causes.append(
                f"With each element touched once, as %%kernel counts them, it would be {show_bytes(self.bytes_once)}. "
                f"The rest is {verb} again: each element of {worst.traffic.array.name} is {done} {worst.times:,.0f} "
                "times. Look for work that is repeated, or for another order of the operations."
            )
        if self.bytes_once > self.budgets["bytes"] and self.kernels > 1:
            causes.append("A result that one kernel stores and the next reads back is paid for twice.")
        return " ".join(causes) or "Its arrays alone are too large. Read less of them, or use a narrower dtype."

    def _why_waste(self) -> str:
        if not self.accesses:
            return "Waste is never less than 1."
        worst = max((use.traffic for use in self.accesses), key=lambda traffic: (traffic.waste, traffic.transactions))
        unit = "cycles" if worst.is_shared else "sectors"
        taken = f"{worst.transactions:,} {unit}, where {worst.needed:,} will do"
        cost = f"The {worst.verb}s of {worst.array.name} take {taken}."
        if worst.is_shared:
            return f"{cost} Neighbouring threads should touch different banks."
        if worst.has_idle_threads:
            busy = f"A warp has {WARP} threads, and these requests use {worst.busy_threads / worst.requests:.3g}"
            return f"{cost} {busy}: bind to threads the axis along which elements are neighbours."
        return f"{cost} Neighbouring threads should touch neighbouring elements."

    def _accesses_table(self) -> doc.Table:
        heaviest = sorted(self.accesses, key=lambda use: -use.elements)[:_MOST_ROWS]
        rows: list[list[Text]] = []
        for use in self.accesses:
            if use not in heaviest:
                continue
            traffic = use.traffic
            each = doc.Span(f"{use.times:.3g}×", Tone.ORANGE if use.times > _ONCE else None)
            kind = f"{'shared' if traffic.is_shared else 'global'} {traffic.verb}"
            waste = doc.Span(f"{traffic.waste:.3g}×", Tone.ORANGE if traffic.waste > 1.25 else None)
            names: list[Text] = [[code(use.kernel)], [code(traffic.array.name)]]
            rows.append([*names, [kind], [f"{use.elements:,}"], [] if traffic.is_shared else [each], [waste]])
        return doc.Table(["kernel", "array", "access", "elements", "each element", "waste"], "<<<>>>", rows)


def _loads(procedure: Procedure) -> int:
    """The loads that a CPU's lowered loops make. Lanes that are not neighbours are loaded one by one."""
    counts = (
        body.runs * (1 if place.offsets is None else place.lanes)
        for body in bodies_of(procedure)
        for place in body.places
        if not place.is_write
    )
    return round(sum(counts))
