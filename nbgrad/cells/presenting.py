"""What each magic does with its report. A docstring here is the start of that magic's help.

Views that load matplotlib or Graphviz are imported by the magics that use them, so that `%load_ext` stays quick.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from IPython.core.error import UsageError

from nbgrad.cells.showing import Showing
from nbgrad.compile.ir.log import logging_rewrites
from nbgrad.devices.registry import usable_names
from nbgrad.report.events import perfetto_trace
from nbgrad.report.record import REPEATS, Record, time_in_turns
from nbgrad.report.report import Report
from nbgrad.report.views.comparison import Comparison
from nbgrad.report.views.devices import devices_view
from nbgrad.report.views.kernels import by_importance, kernels_view
from nbgrad.report.views.widgets.controls import KernelControls
from nbgrad.report.views.widgets.pickers import Picker
from nbgrad.runtime import settings


def kernel(showing: Showing, record: Record) -> None:
    """Show the kernels that a cell becomes: their formulas, opts, loops, source, assembly and speed."""
    showing.time(record)
    showing.show(partial(kernels_view, record, showing.view_options(record)))
    if showing.has_widgets:
        showing.attach(KernelControls(record, showing.flags.kernel))


def schedule(showing: Showing, record: Record) -> None:
    """Show a cell's operations grouped into kernels, the reason for each boundary, and the lifetime of each buffer."""
    from nbgrad.report.views.schedule import schedule_view

    showing.show(showing.checked(record, partial(schedule_view, record)))


def rewrites(showing: Showing, record: Record) -> None:
    """Step through every pass and rule that takes a cell from its graph to source."""
    from nbgrad.report.views.rewrites import digest_view, rewrites_of
    from nbgrad.report.views.widgets.stepper import Stepper

    steps = rewrites_of(record, showing.flags.kernel)
    showing.show(showing.checked(record, partial(digest_view, steps)))
    if showing.has_widgets:
        showing.attach(Stepper(steps, record))


@contextmanager
def showing_failure(showing: Showing) -> Iterator[None]:
    """If compiling fails inside the block, show its steps as far as they went."""
    from nbgrad.report.views.rewrites import Rewrite, failure_view
    from nbgrad.report.views.widgets.stepper import Stepper

    with logging_rewrites() as log:
        try:
            yield
        except Exception:
            if steps := [Rewrite(step) for step in log.steps]:
                showing.show(partial(failure_view, steps))
                if showing.has_widgets:
                    showing.attach(Stepper(steps, None))
            raise


def timings(showing: Showing, record: Record) -> None:
    """Show where a cell's time goes: a timeline, a roofline, memory, and the time of each line and kernel."""
    from nbgrad.report.views.timings import ORDERS, Timings

    showing.time(record)
    drawn = Timings(record)
    notices = showing.checked(record, lambda _: [])(1)
    update = showing.show_changeable(lambda detail: [*notices, *drawn.view(detail)])
    if showing.has_widgets and len(drawn.rows) > 1:
        showing.attach(Picker("sort by", ORDERS, "time", lambda by: update(lambda x: [*notices, *drawn.view(x, by)])))
    if (path := showing.flags.save) is not None:
        try:
            Path(path).expanduser().write_text(perfetto_trace(record))
        except OSError as problem:
            raise UsageError(f"cannot save the trace to {path!r}: {problem.strerror}.") from None


def tune(showing: Showing, record: Record) -> None:
    """Edit one kernel's opts, or search for them, and have it timed at each change. It takes the slowest kernel."""
    from nbgrad.report.views.tuning import saved_view
    from nbgrad.report.views.widgets.tuner import Tuner

    showing.time(record)
    rows, number = record.rows(), showing.flags.kernel
    row = by_importance(rows, showing.timings)[0] if number is None else record.row(number)
    if not showing.has_widgets:
        showing.show(showing.checked(record, lambda _: saved_view(row, len(rows) == 1, showing.timings, whole=True)))
        return
    update = showing.show_changeable(showing.checked(record, lambda _: saved_view(row, len(rows) == 1)))
    showing.attach(Tuner(record, row, lambda document: update(lambda _: document)))


def compare(showing: Showing, record: Record) -> None:
    """Run a cell's work under several settings, and set their times, results and code against the first one's.

    Each setting is a device, and then any of `:noopt`, `:nofuse`, `:beam=N`, `:threads=N` or a target such as `:neon`:
    `%%compare CPU CPU:noopt CPU:nofuse`.
    """
    flags = showing.flags
    records = {setting.name: showing.kept(record.under(setting.setup)) for setting in flags.settings}
    if showing.timings:
        time_in_turns(list(records.values()), REPEATS if flags.repeat is None else max(flags.repeat, 1))
    reports = {name: Report(variant) for name, variant in records.items()}
    comparison = Comparison(records, reports, share_inputs=True, timings=showing.timings)
    view = partial(comparison.view, show=flags.show)
    for name, variant in reversed(records.items()):
        view = showing.checked(variant, view, f"{name}: ") if variant.runs[0].has_values else view  # type: ignore[assignment]
    showing.show(view)
    showing.keep(comparison)


def devices(showing: Showing) -> None:
    update = showing.show_changeable(lambda _: devices_view())

    def pick(name: str) -> None:
        settings.change(DEV=name)
        update(lambda _: devices_view())

    if showing.has_widgets:
        showing.attach(Picker("default device", usable_names(), settings.current().device, pick))
