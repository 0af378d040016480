"""Compiled programs for graphs of values: found by structure, and planned for what the user still holds."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from functools import lru_cache
from typing import NamedTuple

from nbgrad.compile.ir.dtype import Number
from nbgrad.compile.ir.node import Node, Scalar
from nbgrad.compile.ir.op import Op
from nbgrad.devices.program import Plan, Program
from nbgrad.devices.registry import open_device
from nbgrad.devices.settings import Settings
from nbgrad.devices.sharding.group import Group
from nbgrad.devices.transfer import Visit
from nbgrad.tensor.growth import warn_of_growing_sizes
from nbgrad.tensor.placement import input_splits
from nbgrad.tensor.structure import Description, Row, build, unbind
from nbgrad.tensor.value import tick

_MOST_PROGRAMS, _MOST_ROWS, _MOST_PLANS = 1024, 500_000, 16
_MOST_CONSTANT_SETS = 16


class Planned(NamedTuple):
    plan: Plan
    borrowed: list[int]  # the positions of the inputs that must survive the run
    donated: list[int]  # and of those that need not
    watched: list[int]  # see `lineage.Run`


class Compiled:
    """A program, with what is needed to launch it on any graph of the same structure."""

    def __init__(
        self,
        rows: tuple[Row, ...],
        description: Description,
        sizes: Collection[Node],
        varying: Collection[int],
        device: str,
        settings: Settings,
    ) -> None:
        graph, self.passed = build(rows, description.outputs, sizes, description.numbers, varying)
        self.home = open_device(device)
        if not isinstance(home := self.home, Group):
            self.program = Program(graph, open_device(settings.guest or device), settings.options, settings.threads)
        elif settings.guest and any(name.partition(":")[0] != settings.guest for name in device):
            raise RuntimeError(f"tensors on {device} are computed there, not on {settings.guest}: shard them over it")
        else:
            from nbgrad.devices.sharding.program import ShardedProgram, on_group

            sharded = on_group(graph, home, input_splits(description.values, rows))
            self.program = ShardedProgram(sharded, home, settings.options, home.threads_for_each(settings.threads))
        self.rows, self.outputs, self.numbers = rows, description.outputs, description.numbers
        self.dtypes = [variable.dtype for variable in graph.variables[len(sizes) :]]
        self.inputs = [position for position, row in enumerate(rows) if row[0] is Op.INPUT]
        self.readers = [0] * len(rows)
        for row in rows:
            for position in row[4:]:
                self.readers[position] += 1
        # A constant operand has no shape, so it cannot become a buffer.
        leaves = (Op.INPUT, Op.CONSTANT, Op.VARIABLE)
        self.stored = sorted({p for p in self.program.stored if rows[p][0] not in leaves} | {*self.outputs})
        self.used = 0
        self._plans: dict[tuple[bytes, tuple[int, ...]], Planned] = {}

    def scalars(self, numbers: list[Number]) -> list[Number] | None:
        """What a launch passes for these numbers, or None if one that is compiled in has changed."""
        expected = self.numbers
        if not self.passed:
            return [] if numbers == expected else None
        for which in self.passed:
            expected[which] = numbers[which]
        if numbers != expected:
            return None
        pairs = zip(self.passed, self.dtypes, strict=True)
        return [dtype.wrap(numbers[which]) if dtype.is_float else numbers[which] for which, dtype in pairs]

    def plan(self, keep: frozenset[int], donated: frozenset[int]) -> Plan:
        """`Program.plan`, for buffers on the values' own device."""
        plan = self.program.plan(keep, donated)
        is_home = self.program.device is self.home or self.program.group is not None
        return plan if is_home else Visit(self.program, plan.positions, self.home)

    def planned(self, held: bytes, saved: tuple[int, ...]) -> Planned:
        """The plan for when the values in the mask `held` outlive the run, and a history wants those in `saved`."""
        planned = self._plans.get((held, saved))
        if planned is None:
            # A value that outlives the run without being stored by it still needs its inputs.
            needed, stored = bytearray(held), set(self.stored)
            for position in range(len(needed) - 1, -1, -1):
                if needed[position] and position not in stored:
                    for operand in self.rows[position][4:]:
                        needed[operand] = True
            keep = frozenset([position for position in stored if needed[position]]).union(saved)
            slots = frozenset(slot for slot, position in enumerate(self.inputs) if not needed[position])
            inputs = set(self.inputs)
            if len(self._plans) >= _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            planned = self._plans[held, saved] = Planned(
                self.plan(keep.difference(self.outputs), slots),
                [position for position in self.inputs if needed[position]],
                [position for position in self.inputs if not needed[position]],
                [p for p, readers in enumerate(self.readers) if readers and (held[p] or p in inputs)],
            )
        return planned


_programs: dict[Hashable, Compiled] = {}


def find(description: Description, device: str, settings: Settings) -> tuple[Compiled, list[Number], list[Node]]:
    """The program for a description, the scalars for its launch, and the bound variables that the first ones are."""
    rows, numbers = description.rows, description.numbers
    where = device if type(device) is str else (device, input_splits(description.values, rows))
    constants = _constants_for_rules(description, settings) if settings.options.rules else None
    context = (description.outputs, where, settings.guest, settings.options, settings.threads, constants)
    compiled = _programs.get((rows, context))
    variables: dict[Node, Node] = {}
    if compiled is None:  # no key holds a bound variable, so a graph that has one always comes this way
        rows, variables = unbind(rows)
        compiled = _programs.get((rows, context))
    scalars = None if compiled is None else compiled.scalars(numbers)
    if compiled is None or scalars is None:
        varying = set[int]()
        if compiled is not None:
            varying = {
                *compiled.passed,
                *(which for which, old in enumerate(compiled.numbers) if old != numbers[which]),
            }
        warn_of_growing_sizes(description.values)
        compiled = Compiled(rows, description, variables.values(), varying, device, settings)
        _make_room(len(rows))
        _programs[rows, context] = compiled
        scalars = compiled.scalars(numbers) or []
    compiled.used = tick()
    if variables:
        scalars = [variable.argument(Scalar).value or 0 for variable in variables] + scalars
    return compiled, scalars, list(variables)


def _constants_for_rules(description: Description, settings: Settings) -> tuple[Number, ...] | None:
    """A user's rule for x·2 should fire even after x·3 has run, so under such rules a graph's first few sets of numbers
    are part of its key, and stay constants."""
    seen = _numbers_seen(hash(tuple([row[:2] for row in description.rows])), settings.options.rules)
    numbers = tuple(description.numbers)
    if len(seen) < _MOST_CONSTANT_SETS:
        seen.add(numbers)
    return numbers if numbers in seen else None


@lru_cache(maxsize=_MOST_PROGRAMS)
def _numbers_seen(outline: int, rules: Hashable) -> set[tuple[Number, ...]]:
    return set()


def forget_programs() -> None:
    """For when a device's name comes to mean another device."""
    _programs.clear()


def _make_room(rows: int) -> None:
    rows += sum(len(compiled.rows) for compiled in _programs.values())
    if len(_programs) >= _MOST_PROGRAMS or rows > _MOST_ROWS:
        for key, _ in sorted(_programs.items(), key=lambda item: item[1].used)[: len(_programs) // 4 + 1]:
            del _programs[key]
