"""The names that each line of a function mentions, read from its bytecode."""

from __future__ import annotations

import dis
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from types import CodeType

#: What reaches attributes whose names the code does not spell.
_REFLECTION = frozenset(
    {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "__getattribute__", "attrgetter"}
    | {"methodcaller", "format", "__reduce_ex__", "__getstate__"}
)
_LOOKUPS = frozenset({"getattr", "hasattr"})
#: The instructions after `getattr` in `getattr(a.b, "name")` or `getattr(a.b, "name", default)`, which do spell it.
_SPELLED = re.compile(r"LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_(CONST|SMALL_INT|FAST\w*|GLOBAL|DEREF) )?(PRE)?CALL ")


@dataclass
class Line:
    """What one line of source mentions."""

    attributes: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    #: Each global that it loads, with the attributes that follow at once, as in `np.random.rand`.
    paths: set[tuple[str, ...]] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # local and enclosing
    #: The modules that it imports, with a leading dot for each level of a relative import.
    imports: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)  # the names of any kind that it assigns to
    probed: set[str] = field(default_factory=set)  # the attributes that it asks after, and that may be absent
    #: If it uses reflection, all the names in that call, which may go on for several lines.
    reflected: set[str] = field(default_factory=set)

    @property
    def names(self) -> set[str]:
        return self.attributes | self.globals | self.variables


def identifiers_in(constant: object) -> list[str]:
    """The attributes that a constant may name, as in `getattr(x, "scale")` or `attrgetter("head.weight")`."""
    if type(constant) is tuple:
        return [name for part in constant for name in identifiers_in(part)]
    if type(constant) is str and len(constant) < 100:
        return [name for name in constant.split(".") if name.isidentifier()]
    return []


def _loads_attribute(instruction: dis.Instruction) -> bool:
    """Of the value that the instruction before it gives, and of no other."""
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and not instruction.is_jump_target


@lru_cache(maxsize=4096)
def _lines_of(code: CodeType, filename: str) -> dict[int, Line]:
    lines: dict[int, Line] = defaultdict(Line)
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    last_lines: dict[int, int] = {}  # where the calls that begin on each line end
    reflecting = set()
    for position, instruction in enumerate(instructions):
        first, last, _, _ = instruction.positions or (None,) * 4
        number, name = first or code.co_firstlineno, instruction.argval
        line, opname = lines[number], instruction.opname
        if opname.startswith("CALL"):
            last_lines[number] = max(last or number, last_lines.get(number, number))
        elif instruction.opcode in dis.hasconst:
            line.attributes.update(identifiers_in(name))
        elif instruction.opcode in dis.haslocal or instruction.opcode in dis.hasfree:
            line.variables.update(name if isinstance(name, tuple) else [name])  # one instruction may load two
        elif opname == "IMPORT_NAME":
            line.imports.add("." * instructions[position - 2].argval + name)
        elif instruction.opcode in dis.hasname:
            (line.globals if opname.endswith(("_GLOBAL", "_NAME")) else line.attributes).add(name)
            if opname.endswith(("_GLOBAL", "_NAME")):
                chain = takewhile(_loads_attribute, (instructions[at] for at in range(position + 1, len(instructions))))
                line.paths.add((name, *[link.argval for link in chain]))
            if name in _REFLECTION:
                following = instructions[position + 1 : position + 12]
                if name.endswith("attr") and _SPELLED.match("".join(f"{x.opname} " for x in following)):
                    constant = next(x.argval for x in following if x.opname == "LOAD_CONST")
                    line.probed.update(identifiers_in(constant) if name in _LOOKUPS else ())
                else:
                    reflecting.add(number)
        if opname.startswith(("STORE_", "DELETE_")) and isinstance(name, str):
            line.stored.add(name)
    for number in reflecting:
        for later in range(number, last_lines.get(number, number) + 1):
            lines[number].reflected |= lines[later].names
    return dict(lines)


def lines_of(code: CodeType) -> dict[int, Line]:
    """The lines of a function, by number. Those of a function that is defined inside it are that function's."""
    return _lines_of(code, code.co_filename)  # code objects from two files may be equal
