"""Compares a result with the right one, and says where it is wrong, and what the pattern of that suggests."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nbgrad.compile.interpret.elementwise import NumpyArray
from nbgrad.compile.interpret.errors import distance
from nbgrad.compile.interpret.tolerance import allowance, usual_tolerance
from nbgrad.compile.ir.dtype import DType
from nbgrad.report.views import document as doc
from nbgrad.report.views.document import Text, Tone, code, quiet, strong

_MAP_ROWS, _MAP_COLUMNS, _LISTED = 16, 32, 4


@dataclass(frozen=True, eq=False)
class OutputCheck:
    """One output beside its expected values. `wrong` is a mask of the elements that differ."""

    name: str
    found: NumpyArray
    expected: NumpyArray
    tolerance: float
    problem: str  # with its shape or dtype, if there is one
    wrong: NumpyArray

    @property
    def is_right(self) -> bool:
        return not self.problem and not self.wrong.any()

    def blocks(self) -> list[doc.Block]:
        """Where the output is wrong, and the likely cause. There are no blocks if it is right."""
        if self.problem:
            return [doc.Paragraph([code(self.name), f" {self.problem}"])]
        if self.is_right:
            return []
        count = int(self.wrong.sum())
        share = "is wrong" if self.wrong.size == 1 else f"is wrong in {count:,} of its {self.wrong.size:,} elements"
        with np.errstate(all="ignore"):
            clues = " ".join([*_places(self.wrong), next(self._causes(), "")]).strip()
        rows: list[list[Text]] = []
        for flat in np.flatnonzero(self.wrong)[:_LISTED]:
            at = np.unravel_index(flat, self.wrong.shape)
            found, expected = _digits(self.found[at].item(), self.expected[at].item())
            place = f"{self.name}[{', '.join(map(str, at))}]" if at else self.name
            rows.append([[code(place)], [code(found, Tone.RED)], [code(expected, Tone.GREEN)]])
        table = doc.Table(["element", "is", "should be"], "<>>", rows)
        return [doc.Paragraph([code(self.name), " ", strong(f"{share}."), f" {clues}"]), *self._map(), table]

    def _causes(self) -> Iterator[str]:
        """What would give just these values, the likeliest first."""
        found, expected, wrong = self.found.astype(np.float64), self.expected.astype(np.float64), self.wrong
        bad, right = found[wrong], expected[wrong]

        def same(a: NumpyArray, b: NumpyArray) -> bool:
            return not _differs(a, b, self.tolerance).any()

        if np.isnan(bad).all():
            yield "They are NaN, which comes of 0 / 0 or inf - inf, or of memory that was never written."
        if np.isinf(bad).all():
            yield "They are infinite, which comes of an overflow, as in exp of a large number, or of dividing by 0."
        if not bad.any():
            yield "They are 0, as if nothing was written there. Check where each loop ends, and each condition."
        if len(bad) < 3:
            return
        if found.ndim > 1 and found.shape[-1] == found.shape[-2] and same(found.swapaxes(-1, -2), expected):
            yield "The result is the transpose of the right one: two indices have changed places."
        for axis, size in enumerate(found.shape):
            if size > 2 and same(np.flip(found, axis), expected):
                yield f"The result is the right one reversed along axis {axis}."
            if size <= 3:
                continue
            early, late = np.arange(size - 1), np.arange(1, size)
            for ours, theirs, side in ((early, late, "next"), (late, early, "previous")):
                if same(found.take(ours, axis), expected.take(theirs, axis)) and wrong.take(ours, axis).any():
                    yield f"Each holds the {side} element's value along axis {axis}: an index is off by one."
        if np.ptp(right) > 0:
            ratio, offset = np.median(bad[right != 0] / right[right != 0]), np.median(bad - right)
            if np.isfinite(ratio) and same(bad, right * ratio):
                yield f"Each is {ratio:.4g} times what it should be."
            if np.isfinite(offset) and same(bad - offset, right):
                yield f"Each is {abs(offset):.4g} too {'large' if offset > 0 else 'small'}. Check what is added first."
        if same(np.sort(found, None), np.sort(expected, None)):
            yield "The values are all there, but in other places: check the index arithmetic."
        if np.ptp(bad) == 0:
            yield f"They are all {bad[0]:.6g}."
        if self.tolerance and not _differs(found, expected, 30 * self.tolerance).any():
            yield "They are close: look for a rough constant, or a step in a narrower dtype."
        for sign, word in ((-1, "negative"), (1, "positive")):
            if len(bad) >= 6 and (np.sign(bad) == sign).all() and not right.any():
                yield f"They are {word} where they should be 0."

    def _map(self) -> list[doc.Block]:
        """The first matrix that has a wrong element, with a mark for each element, or for each block of them."""
        if self.wrong.size == 1:
            return []
        lead = np.unravel_index(int(self.wrong.argmax()), self.wrong.shape)[:-2]
        plane = np.atleast_2d(self.wrong[lead])
        down, across = -(-plane.shape[0] // _MAP_ROWS), -(-plane.shape[1] // _MAP_COLUMNS)
        lines = []
        for top in range(0, plane.shape[0], down):
            cells = [plane[top : top + down, left : left + across] for left in range(0, plane.shape[1], across)]
            marks = [doc.Span(" ×" if cell.all() else " +", Tone.RED) if cell.any() else quiet(" ·") for cell in cells]
            lines.append(doc.CodeLine([quiet(f"{top:>4} " if self.wrong.ndim > 1 else ""), *marks]))
        key = "× wrong, · right"
        if down * across > 1:
            size = f"{down}×{across}" if self.wrong.ndim > 1 else across
            key = f"each mark is {size} elements: × wrong, + partly wrong, · right"
        where = f"{self.name}[{', '.join(map(str, lead))}]: " if lead else ""
        return [doc.Listing([*lines, doc.CodeLine([quiet(where + key)])])]


def compare(
    name: str,
    found: NumpyArray,
    expected: NumpyArray,
    dtype: DType,
    expected_dtype: DType | None,
    tolerance: float | None,
) -> OutputCheck:
    """`dtype` is that of what was found. The expected one, if it is given, must be the same."""
    if tolerance is None:
        tolerance = usual_tolerance(dtype)
    problem = ""
    if found.shape != expected.shape:
        problem = f"has the shape {found.shape}, and should have {expected.shape}."
    elif expected_dtype and dtype is not expected_dtype:
        problem = f"has the dtype {dtype.name}, and should have {expected_dtype.name}."
    wrong = np.zeros(0, bool) if problem else _differs(found, expected, tolerance)
    return OutputCheck(name, found, expected, tolerance, problem, wrong)


def _differs(found: NumpyArray, expected: NumpyArray, tolerance: float) -> NumpyArray:
    if not tolerance:
        return np.asarray((found != expected) & ((found == found) | (expected == expected)))
    return np.asarray(distance(found.astype(np.float64), expected) > allowance(expected, tolerance))


def _digits(found: float, expected: float) -> tuple[str, str]:
    """Both numbers, with as many digits as it takes to tell them apart."""
    if not isinstance(found, float):
        return str(found), str(expected)
    digits = next((n for n in range(4, 17) if f"{found:.{n}g}" != f"{expected:.{n}g}"), 17)
    return f"{found:.{digits}g}", f"{expected:.{digits}g}"


def _places(wrong: NumpyArray) -> Iterator[str]:
    """A sentence on where the wrong elements lie, if they form a pattern."""
    if wrong.sum() < 2 and wrong.ndim != 1:
        return
    if wrong.ndim == 2 and wrong.sum() > 2:
        rows, columns = np.indices(wrong.shape)
        for region, place in ((rows == columns, "on"), (rows < columns, "above"), (rows > columns, "below")):
            if not wrong[~region].any() and wrong[region].mean() > 0.8:
                yield f"It is wrong only {place} the diagonal."
                return
    names = {1: ["index"], 2: ["row", "column"]}.get(wrong.ndim) or [f"index on axis {n}" for n in range(wrong.ndim)]
    found = []
    for axis, (name, size) in enumerate(zip(names, wrong.shape, strict=True)):
        at = np.flatnonzero(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
        steps = set(np.diff(at).tolist())
        if len(at) == size:
            continue
        if len(at) == 1:
            found.append(f"the {name} is {at[0]}" + (", the last" if at[0] == size - 1 else ""))
        elif steps == {1}:
            found.append(f"the {name} is {f'{at[0]} or more' if at[-1] == size - 1 else f'from {at[0]} to {at[-1]}'}")
        elif len(steps) == 1 and len(at) > 2:
            found.append(f"the {name} is one of {at[0]}, {at[1]}, {at[2]}{', …' * (len(at) > 3)}")
    if found:
        yield f"It is wrong only where {' and '.join(found)}."
