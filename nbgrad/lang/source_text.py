"""Reads the source of the kernel that is being traced, for what running it once cannot show.

That is the names that it gives its loops and arrays, and mistakes such as a Python variable that is reassigned in a
loop.
"""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ITEMS = "[…]"


class SourceLine(NamedTuple):
    number: int
    text: str

    def __str__(self) -> str:
        return f"line {self.number}"

    @property
    def quoted(self) -> str:
        return f"\n{self.number:5}  {self.text}" if self.text else ""


def user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame


def current_line() -> SourceLine:
    frame = user_frame()
    return SourceLine(frame.f_lineno, linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip())


class _Function(NamedTuple):
    text: str
    suites: dict[int, ast.For | ast.With]  # by each line of their heading
    names: dict[int, str]  # what each line assigns to. It may be a suite's heading too
    uses: list[tuple[ast.AST, str, bool]]  # in the order that they run: where, which name, and whether it is read
    assigned: frozenset[str] = frozenset()


@lru_cache(maxsize=256)
def _function(code: CodeType, filename: str) -> _Function:
    """Empty where Python has not kept the text, as for a function that `exec` made."""
    lines = linecache.getlines(filename)[code.co_firstlineno - 1 :]
    text = "".join(inspect.getblock(lines)) if lines and code.co_name.isidentifier() else ""
    opening = "if True:\n" if text[:1].isspace() else "\n"
    try:
        tree = ast.increment_lineno(ast.parse(opening + text), code.co_firstlineno - 2)
    except SyntaxError:  # the file has changed since
        return _Function("", {}, {}, [])
    suites: dict[int, ast.For | ast.With] = {}
    names: dict[int, str] = {}
    for node in ast.walk(tree):
        match node:
            case ast.For(iter=last) | ast.With(items=[*_, ast.withitem(context_expr=last)]):
                suites |= dict.fromkeys(range(node.lineno, (last.end_lineno or 0) + 1), node)
            case ast.Assign(targets=[ast.Name(id=name)]):
                names |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), name)
    uses = list(_uses(tree))
    assigned = frozenset(name for _, name, reads in uses if not reads)
    return _Function(textwrap.dedent(text).strip(), suites, names, uses, assigned)


def _uses(node: ast.AST) -> Iterator[tuple[ast.AST, str, bool]]:
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    match node:
        case ast.Name():
            yield node, node.id, isinstance(node.ctx, ast.Load)
        case ast.arg():
            yield node, node.arg, False
        case ast.AugAssign(target=ast.Name() as target):
            yield target, target.id, True
        case ast.AugAssign(target=ast.Subscript() as target) if items := _items_of(target):
            yield target, items, True
        case ast.Subscript() if items := _items_of(node):
            yield node, items, isinstance(node.ctx, ast.Load)
            children = _indices_of(node)
        case ast.Assign():
            children = node.value, *node.targets
        case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
            children = *node.generators, node.elt
    for child in children:
        yield from _uses(child)


def _items_of(node: ast.expr) -> str | None:
    """`rows[…]` for `rows[i][j]`. A list's items count as one more variable."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.id + _ITEMS if isinstance(node, ast.Name) else None


def _indices_of(node: ast.expr) -> list[ast.expr]:
    return [*_indices_of(node.value), node.slice] if isinstance(node, ast.Subscript) else [node]


def _leaves(value: object, depth: int = 4) -> list[object]:
    if not depth or not isinstance(value, list | dict):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _leaves(item, depth - 1)]


def _is_same(old: object, new: object) -> bool:
    return new is old or (isinstance(old, int | float) and repr(old) == repr(new))


def text_of(code: CodeType) -> str:
    return _function(code, code.co_filename).text


def name_given() -> str | None:
    """The `x` of the running `x = …`."""
    frame = user_frame()
    return _function(frame.f_code, frame.f_code.co_filename).names.get(frame.f_lineno)


def is_calling(frame: FrameType) -> bool:
    """Whether a frame is in the middle of a call, and not of a `for`, say. This needs no source text."""
    return "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


def loop_suites() -> list[Suite]:
    """The running `for`'s and, if that is in a generator, that of each loop which it yields to."""
    suites = [Suite(user_frame())]
    while (frame := suites[-1].frame).f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:
        suites.append(Suite(frame.f_back))
    return suites


class Suite:
    """The body of the running `for` or `with`, which Python runs once however often the kernel will."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self.function = _function(frame.f_code, frame.f_code.co_filename)
        self.statement = self.function.suites.get(frame.f_lineno)
        self.body = self.statement.body if self.statement else []
        self.before = self._variables() if self.body else {}

    @property
    def name(self) -> str | None:
        """The `i` of `for i in …`."""
        match self.statement:
            case ast.For(target=ast.Name(id=name)):
                return name
        return None

    @property
    def is_counted(self) -> bool:
        """Whether the loop is written with `enumerate` or `zip`, which would count, or pair, only once."""
        match self.statement:
            case ast.For(iter=ast.Call(func=ast.Name(id="enumerate" | "zip"))):
                return True
        return False

    def _variables(self) -> dict[str, list[object]]:
        """Each local's value, and the items of each list or dict that the function assigns items of."""
        names, assigned = self.frame.f_locals, self.function.assigned
        held = [name for name, value in names.items() if isinstance(value, list | dict) and name + _ITEMS in assigned]
        return {name: [value] for name, value in names.items()} | {name + _ITEMS: _leaves(names[name]) for name in held}

    def jump(self) -> str | None:
        """The `break`, `continue` or `return` by which the body always leaves, if it does."""
        jumps = (node for node in self.body if isinstance(node, ast.Break | ast.Continue | ast.Return))
        return next((type(jump).__name__.lower() for jump in jumps), None)

    def rebound(self, repeats: bool) -> str | None:
        """The name of a Python variable that the body reassigns, and that is then read as if the kernel had done so.

        Such a read comes after the body or, if the body `repeats`, at the start of its next iteration.
        """
        if not self.body:
            return None
        now = self._variables()
        start, stop = (self.body[0].lineno, self.body[0].col_offset), (self.body[-1].end_lineno or 0) + 1
        for name, old in self.before.items():
            if all(map(_is_same, old, now.get(name, old))):
                continue
            uses = [((node.lineno, node.col_offset), reads) for node, own, reads in self.function.uses if own == name]  # type: ignore[attr-defined]
            within = [reads for place, reads in uses if start <= place < (stop, 0)]
            after = [reads for place, reads in uses if place >= (stop, 0)]
            if not all(within) and ((repeats and within[0]) or after[:1] == [True]):
                return name
        return None
