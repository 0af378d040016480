"""Charts, drawn by matplotlib in greys and tones that suit a light page and a dark one.

matplotlib takes half a second to import, and `%%kernel` draws no chart, so each function imports what it needs.
"""

from __future__ import annotations

import io
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.devices.buffer import show_bytes
from nbgrad.report.lifetimes import BufferKind, Lifetime
from nbgrad.report.views import document as doc
from nbgrad.report.views.document import Tone, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.ticker import FuncFormatter

WIDE, HALF = 840, 410  # pixels
_INK = Tone.GREY.solid
_STYLE: dict[str, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"), False),
    **dict.fromkeys(("axes.linewidth", "xtick.major.width", "ytick.major.width"), 0.5),
    "font.size": 8.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "nbgrad",  # or ids would differ from run to run
}
_KINDS = {
    BufferKind.INPUT: Tone.GREY,
    BufferKind.PREPARED: Tone.TEAL,
    BufferKind.RESULT: Tone.GREEN,
    BufferKind.TEMPORARY: Tone.BLUE,
    BufferKind.SCRATCH: Tone.PURPLE,
}
_lock = threading.Lock()  # styles are global, and a search draws from its own thread


class Interval(NamedTuple):
    """A bar on a timeline."""

    start: float
    seconds: float
    tone: Tone
    label: str = ""


class _Chart:
    axes: Axes
    picture: doc.Picture


@contextmanager
def _chart(description: str, width: int, height: int, left: int = 60) -> Iterator[_Chart]:
    """Axes to draw on, and afterwards their picture. Margins are fixed, since fitting them takes as long as drawing."""
    import matplotlib.style
    from matplotlib.figure import Figure

    with _lock, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # it is the browser's fonts that draw the text
        figure, chart, svg = Figure(figsize=(width / 96, height / 96)), _Chart(), io.StringIO()
        chart.axes = figure.add_axes((left / width, 42 / height, 1 - (left + 18) / width, 1 - 64 / height))
        yield chart
        no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    text = svg.getvalue()
    text = re.sub(r"'DejaVu Sans'[^;\"]*", "Helvetica,Arial,sans-serif", text[text.index("<svg") :])
    text = re.sub(r"<text.*?</text>|(\d\.\d\d)\d+|\s*\n\s*", lambda x: x[1] or x[0].strip() or " ", text)
    chart.picture = doc.Picture(text, description, width)


def _boxes(axes: Axes, boxes: Iterable[tuple[float, float, float, float]], tone: Tone, **style: Any) -> None:
    """Rectangles, each as its corner, width and height, in one path so that a thousand of them stay small."""
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path

    corners = [[(x, y), (x + w, y), (x + w, y + h), (x, y + h), (x, y)] for x, y, w, h in boxes]
    if corners:
        path = Path.make_compound_path(*(Path(box, closed=True) for box in corners))
        axes.add_artist(PathPatch(path, facecolor=(tone.solid, 0.2), edgecolor=tone.solid, linewidth=0.6, **style))


def _legend(axes: Axes, entries: Mapping[str, Tone]) -> None:
    marks = [axes.plot([], [], "s", color=tone.solid, markersize=6)[0] for tone in entries.values()]
    spacing: dict[str, Any] = {"handletextpad": 0, "columnspacing": 1, "borderaxespad": 0, "borderpad": 0.2}
    axes.legend(marks, entries, loc="lower right", bbox_to_anchor=(1, 1.01), ncols=len(entries), **spacing)


def _ticks(show: Callable[[float], str]) -> FuncFormatter:
    from matplotlib.ticker import FuncFormatter

    return FuncFormatter(lambda value, _: show(value) if value else "0")


def _time_axis(axes: Axes, longest: float) -> None:
    from matplotlib.ticker import MaxNLocator

    unit, size = ("s", 1) if longest >= 1 else ("ms", 1e-3) if longest >= 1e-3 else ("µs", 1e-6)
    axes.set_xlim(0, longest or 1e-9)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.xaxis.set_major_formatter(_ticks(lambda seconds: f"{seconds / size:g} {unit}"))


def _byte_axis(axes: Axes, most: float) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.set_ylim(0, max(most, 1) * 1.04)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.yaxis.set_major_formatter(_ticks(show_bytes))


def _limit_line(axes: Axes, height: float, label: str, left: float) -> None:
    axes.axhline(height, color=Tone.RED.solid, linewidth=0.8, linestyle="--")
    axes.annotate(label, (left, height), (4, 4), textcoords="offset points", c=Tone.RED.solid)


def _write_inside(axes: Axes, x: float, y: float, label: str, pixels: float) -> None:
    if (room := int(pixels / 6.5)) >= min(len(label), 5):
        axes.text(x, y, shortened(label, max(room, 1)), ha="center", va="center")


def lifetime_chart(lifetimes: Sequence[Lifetime], peak: int, numbers: Sequence[int], most: int) -> doc.Picture:
    """The `most` largest buffers, each at its address and across the kernels that it lasts for."""
    shown = sorted(lifetimes, key=lambda buffer: -buffer.nbytes * (buffer.last - buffer.first + 1))[:most]
    with _chart("Each buffer's place and lifetime", WIDE, 280) as chart:
        axes, steps = chart.axes, len(numbers)
        for kind, tone in _KINDS.items():
            mine = [buffer for buffer in shown if buffer.kind is kind]
            _boxes(axes, ((x.first - 0.46, x.offset, x.last - x.first + 0.92, x.nbytes) for x in mine), tone)
        for buffer in shown:
            if buffer.nbytes > peak / 18:
                middle = (buffer.first + buffer.last) / 2
                pixels = (buffer.last - buffer.first + 0.8) / steps * (WIDE - 80)
                _write_inside(axes, middle, buffer.offset + buffer.nbytes / 2, buffer.label, pixels)
        _limit_line(axes, peak, f"peak: {show_bytes(peak)}", left=-0.5)
        axes.set(xlim=(-0.5, steps - 0.5), xlabel="kernel")
        ticks = range(0, steps, -(-steps // 24))
        axes.set_xticks(ticks, [str(numbers[step]) for step in ticks])
        _byte_axis(axes, peak)
        _legend(axes, {kind.value: tone for kind, tone in _KINDS.items() if any(x.kind is kind for x in shown)})
    return chart.picture


def timeline(lanes: Mapping[str, Sequence[Interval]], legend: Mapping[str, Tone], most: int) -> doc.Picture:
    """A Gantt chart: a lane for each worker, with its `most` longest intervals."""
    end = max((interval.start + interval.seconds for lane in lanes.values() for interval in lane), default=0) or 1e-9
    height_of_lane, left = 30 if len(lanes) <= 12 else 14, max(60, 12 + 7 * max(map(len, lanes), default=0))
    with _chart("What ran when", WIDE, 66 + height_of_lane * len(lanes), left) as chart:
        axes = chart.axes
        for height, lane in enumerate(lanes.values()):
            shown = sorted(lane, key=lambda interval: -interval.seconds)[:most]
            for tone in dict.fromkeys(interval.tone for interval in shown):
                _boxes(axes, ((x.start, height - 0.38, x.seconds, 0.76) for x in shown if x.tone is tone), tone)
            for start, seconds, _, label in shown[:20]:
                _write_inside(axes, start + seconds / 2, height, label, seconds / end * (WIDE - 90))
        axes.set_yticks(range(len(lanes)), list(lanes))
        axes.set_ylim(len(lanes) - 0.45, -0.5)
        axes.tick_params(left=False)
        axes.spines["left"].set_visible(False)
        _time_axis(axes, end)
        _legend(axes, legend)
    return chart.picture


class Point(NamedTuple):
    """A kernel on a roofline."""

    label: str
    intensity: float  # operations for each byte
    flops: float  # in a second
    weight: float  # its share of the time
    tone: Tone


def roofline(points: Sequence[Point], most_flops: float, most_bytes: float) -> doc.Picture:
    from matplotlib.ticker import NullLocator

    ridge = most_flops / most_bytes
    low = min([ridge / 20, *(point.intensity / 2 for point in points)])
    high = max([ridge * 8, *(point.intensity * 3 for point in points)])
    with _chart("Each kernel's speed against the device's limits", HALF, 260) as chart:
        axes = chart.axes
        roof = [low * most_bytes / 1e9, most_flops / 1e9, most_flops / 1e9]
        axes.loglog([low, ridge, high], roof, color=Tone.RED.solid, linewidth=1)
        limits = f"limits: {most_flops / 1e9:,.0f} GFLOPS, {most_bytes / 1e9:,.0f} GB/s"
        axes.set_title(limits, loc="right", color=Tone.RED.solid, fontsize=8.5, pad=4)  # clear of every point
        for point in points:
            spot, size = (point.intensity, point.flops / 1e9), 4 + 11 * point.weight**0.5
            axes.plot(*spot, "o", markersize=size, color=point.tone.solid, alpha=0.65, markeredgewidth=0)
        axes.set(xlim=(low, high), xlabel="operations for each byte", ylabel="GFLOPS")
        axes.set_ylim(top=max([most_flops, *(point.flops for point in points)]) / 1e9 * 2)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(_ticks("{:g}".format))
            axis.set_minor_locator(NullLocator())
        _label_points(axes, points)
    return chart.picture


def _label_points(axes: Axes, points: Sequence[Point]) -> None:
    """Label the heaviest points, each on a side where it covers no point and no other label."""
    from matplotlib.transforms import Bbox

    spots = [(point.intensity, point.flops / 1e9) for point in points]
    centres = [axes.transData.transform(spot) * 72 / axes.figure.dpi for spot in spots]  # in typographic points
    radii = [2 + 5.5 * point.weight**0.5 for point in points]
    taken = [Bbox.from_bounds(x - r, y - r, 2 * r, 2 * r) for (x, y), r in zip(centres, radii, strict=True)]
    for at in sorted(range(len(points)), key=lambda at: -points[at].weight)[:6]:
        (x, y), gap, width, height = centres[at], radii[at] + 2, 5.5 * len(points[at].label), 8
        for dx, dy in ((gap, -height / 2), (-gap - width, -height / 2), (-width / 2, -gap - height), (-width / 2, gap)):
            if not (box := Bbox.from_bounds(x + dx, y + dy, width, height)).count_overlaps(taken):
                axes.annotate(points[at].label, spots[at], (dx, dy + 1), textcoords="offset points")
                taken.append(box)
                break


def memory_chart(seconds: Sequence[float], nbytes: Sequence[int]) -> doc.Picture:
    """The bytes in use while each of a row of kernels runs."""
    edges = list(accumulate(seconds, initial=0.0))
    with _chart("Memory in use, over one run", HALF, 260) as chart:
        axes, colour = chart.axes, Tone.BLUE.solid
        axes.stairs(nbytes, edges, fill=True, facecolor=(colour, 0.25), edgecolor=colour, linewidth=0.8)
        _time_axis(axes, edges[-1])
        _byte_axis(axes, max(nbytes) * 1.05)
    return chart.picture


def attempts_chart(rates: Sequence[float], limit: float, unit: str, current: int) -> doc.Picture:
    """The speed of each attempt, the best so far, and the limit."""
    from matplotlib.ticker import MaxNLocator

    with _chart("The speed of each attempt, against the limit", HALF, 210, left=52) as chart:
        axes, numbers = chart.axes, range(1, len(rates) + 1)
        _limit_line(axes, limit, "measured limit", left=0.5)
        axes.step(numbers, list(accumulate(rates, max)), where="post", color=Tone.GREEN.solid, linewidth=1)
        axes.plot(numbers, rates, "o", color=Tone.BLUE.solid, markersize=4, alpha=0.7, markeredgewidth=0, clip_on=False)
        axes.plot(current + 1, rates[current], "o", color=Tone.ORANGE.solid, markersize=7, clip_on=False)
        axes.set(xlim=(0.5, max(len(rates), 8) + 0.5), xlabel="attempt")
        axes.set(ylim=(0, max(limit, *rates) * 1.08), ylabel=unit)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    return chart.picture
