"""The objects that a running function can reach, each noted before the function can have changed it.

The walk starts at the function and its arguments. It takes an attribute, an item, a global or an enclosing variable
only when a line that may read it is about to run. Each step leaves a guard. An object *escapes* when it goes where its
uses cannot be followed, as into a call, and only then are all of a container's items guarded.
"""

from __future__ import annotations

import abc
import pickle
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard
from weakref import ref

import numpy as np

from nbgrad.tensor.symbolic import Bound
from nbgrad.tensor.tensor import Tensor, extensions
from nbgrad.transforms.containers import slots_of
from nbgrad.transforms.guards import objects
from nbgrad.transforms.guards.bytecode import identifiers_in
from nbgrad.transforms.guards.check import Guard

#: Past these, checking would cost about as much as running the function.
MOST_ITEMS, MOST_BYTES = 100_000, 16 << 20
#: A method that starts a generator again can leave it as it was found, and so needs another way to be noticed.
_SEEDING = frozenset({"seed", "setstate", "set_state"})
_ITEM = ""  # the name of the step from a container to what it holds


@dataclass(eq=False)
class Reached:
    """An object that was reached."""

    thing: Any
    variable: str  # what the guards call it
    name: str  # the last name on the way to it
    children: list[tuple[str, Reached]] = field(default_factory=list)
    #: For each attribute that has not been read, what reads it.
    unread: dict[str, Callable[[], Reached | None]] = field(default_factory=dict)
    #: The attributes and items that have been read. None stands for a plain value.
    read: dict[Hashable, Reached | None] = field(default_factory=dict)
    #: If a new attribute would matter, what the guards call its `__dict__`, and the keys that it had.
    table: str = ""
    keys: list[Any] = field(default_factory=list)
    has_escaped: bool = False


class Snapshot:
    def __init__(self, roots: Sequence[Any]) -> None:
        self.guards: list[Guard] = []
        self.constants: dict[str, Any] = {}
        #: The functions that were reached, and the functions inside them.
        self.codes: set[int] = set()
        self.tensors: list[Tensor] = []
        self.bound: list[Bound] = []
        #: The name and the description of the first thing that no guard can cover.
        self.unguarded: tuple[str, str] | None = None
        self._roots = set(map(id, roots))
        self._nodes: dict[int, Reached] = {}
        self._globals: set[tuple[int, str]] = set()
        self._mentioned: set[Hashable] = set()
        self._waiting: dict[Hashable, list[Callable[[], object]]] = defaultdict(list)
        self._work: deque[Callable[[], object]] = deque()  # a queue, since a chain of objects may be of any length
        self._generators: list[tuple[Reached, bytes]] = []
        self._reflected: set[tuple[Reached, int]] = set()
        self._probed: set[str] = set()
        #: Modules and tensors, whose number of attributes changes by itself, with the ones that they had.
        self._unsized: list[tuple[Reached, frozenset[str]]] = []
        self._required: set[str] = set()
        self._items = self._bytes = 0
        for number, root in enumerate(roots):
            self._let_escape(self._reach(root, f"roots[{number}]", type(root).__name__))
        self._enter_extensions()
        self._finish()

    # What the watcher tells it.

    def mention(self, names: Iterable[Hashable]) -> None:
        """Attributes are about to be read. An enclosing variable goes by the id of its function's code and its name."""
        self._mention(names)
        self._finish()

    def stand_in(self, code: CodeType, original: CodeType) -> None:
        """Some code is about to run in place of a function's own, with the same defaults and enclosing variables."""
        self.codes.update(map(id, _codes_in(code)))
        self.mention([id(original), *((id(original), name) for name in original.co_freevars)])

    def mention_members(self, names: Iterable[Hashable]) -> None:
        """These attributes are about to be read of objects that are known, but may come from any class."""
        self.mention([("member", name) for name in names])

    def find(self, thing: object) -> Reached | None:
        return self._nodes.get(id(thing))

    def read_global(self, namespace: dict[str, Any], builtins: dict[str, Any], name: str) -> Any:
        """Guard a global, and give its value, or None if it has none."""
        home = namespace if name in namespace else builtins
        if (key := (id(namespace), name)) not in self._globals:
            self._globals.add(key)
            if name not in namespace:
                self._require(f"{name!r} not in {self._constant(namespace)}", name)
            if name in home:
                self._reach(home[name], f"{self._constant(home)}[{name!r}]", name)
                self._finish()
        return home.get(name)

    def read_module(self, name: str) -> None:
        if name in sys.modules:
            self.escape(self.find(self.read_global(sys.modules, {}, name)))
        elif self.unguarded is None:
            self.unguarded = name, "a module that is not yet imported"

    def attribute(self, node: Reached, name: str) -> tuple[bool, Reached | None]:
        """Guard one of an object's own attributes. Gives whether it has that, and the value unless it is plain."""
        child = self._read_attribute(node, name)
        self._finish()
        return name in node.read, child

    def item(self, node: Reached, key: Any, is_present: bool) -> Reached | None:
        """Guard one item of a list or a dict, and give it unless it is plain."""
        if (step := (_ITEM, key)) not in node.read:
            name, constant = key if type(key) is str else node.name, self._constant(key)
            node.read[step] = self._reach(node.thing[key], f"{node.variable}[{constant}]", name) if is_present else None
            if not is_present:
                self._require(f"{constant} not in {node.variable}", name)
            self._finish()
        return node.read[step]

    def escape(self, node: Reached | None) -> None:
        self._let_escape(node)
        self._finish()

    def require_plain(self, expression: str, value: Any, name: str) -> None:
        if expression not in self._required:
            self._required.add(expression)
            self._require(f"same({expression}, {self._constant(value)})", name)

    def require_absent(self, node: Reached, name: str) -> None:
        condition = f"{name!r} not in {node.variable}.__dict__"
        if name not in objects.attributes_of(node.thing) and condition not in self._required:
            self._required.add(condition)
            self._require(condition, name)

    def probe(self, names: set[str]) -> None:
        """It is about to ask whether objects have these attributes."""
        for name in names - self._probed:
            self._probed.add(name)
            for node, _ in self._unsized:
                self.require_absent(node, name)

    def reflect(self, start: Reached | None, names: set[str]) -> None:
        """Any attribute may be read, of this object and of what it leads to through these names."""
        waiting = [start] if start else []
        while waiting:
            if ((node := waiting.pop()), id(names)) in self._reflected:
                continue
            self._reflected.add((node, id(names)))
            self.escape(node)
            if objects.is_followed_module(_module_of(node.thing)) or issubclass(type(node.thing), Tensor):
                self.read_every_attribute(node)
            waiting += [child for name, child in node.children if name == _ITEM or name in names]

    def read_every_attribute(self, node: Reached) -> None:
        for name in [*node.unread, *node.read]:
            if isinstance(name, str) and not (_is_module(node) and name.startswith("__")):
                self.escape(self._read_attribute(node, name))

    # What it tells the watcher.

    def all_guards(self) -> list[Guard]:
        """With one more for the keys of each `__dict__`. Where every key is read, it is enough to count them."""
        guards = self.guards.copy()
        for node in self._nodes.values():
            if node.table and node.unread:
                guards.append(_requiring(f"[*{node.table}] == {self._constant(node.keys)}", node.name))
            elif node.table:
                count = f"len({node.table}) == {len(node.keys)}" if node.keys else f"not {node.table}"
                guards.append(_requiring(count, node.name))
        return guards

    def added(self) -> str | None:
        """An attribute that was mentioned, and that a module or a tensor has gained, as a lazy import gives one."""
        for node, before in self._unsized:
            for name in objects.attributes_of(node.thing).keys() - before:
                if name in self._mentioned and not (isinstance(node.thing, Tensor) and _is_ours(node.thing, name)):
                    return name
        return None

    def drawn_from(self) -> str | None:
        """The name of a generator of random numbers that has been used since it was reached."""
        for node, state in self._generators:
            if pickle.dumps(node.thing) != state or not self._mentioned.isdisjoint(_SEEDING):
                return node.name
        return None

    def close(self) -> None:
        for node in self._nodes.values():
            node.thing = None
            node.unread.clear()
        for table in (self._nodes, self._waiting, self._work, self.tensors):
            table.clear()

    # Writing guards.

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def _require(self, condition: str, name: str) -> None:
        self.guards.append(_requiring(condition, name))

    def _bind(self, expression: str, name: str) -> str:
        variable = f"v{len(self.guards)}"
        self.guards.append(Guard(f"{variable} = {expression}", name))
        return variable

    def _has_room(self, name: str, items: int = 0, nbytes: int = 0) -> bool:
        self._items, self._bytes = self._items + items, self._bytes + nbytes
        if self.unguarded is None and self._items > MOST_ITEMS:
            self.unguarded = name, f"more than {MOST_ITEMS:,} objects, which are too many to check on each call"
        elif self.unguarded is None and self._bytes > MOST_BYTES:
            self.unguarded = name, f"over {MOST_BYTES >> 20} MiB of arrays, which are too large to check on each call"
        return self.unguarded is None

    # The walk.

    def _finish(self) -> None:
        while self._work and self.unguarded is None:
            self._work.popleft()()

    def _mention(self, names: Iterable[Hashable]) -> None:
        for name in names:
            self._mentioned.add(name)
            self._work += self._waiting.pop(name, ())

    def _when_mentioned(self, name: Hashable, read: Callable[[], object]) -> None:
        (self._work if name in self._mentioned else self._waiting[name]).append(read)

    def _reach(self, thing: Any, expression: str, name: str) -> Reached | None:
        """Guard that `expression` gives this thing, or one that is no different, and see to what it holds."""
        if not self._has_room(name, items=1):
            return None
        if thing is None or thing is True or thing is False:
            self._require(f"{expression} is {thing}", name)
            return None
        if (known := self._nodes.get(id(thing))) is not None:
            self._require(f"{expression} is {known.variable}", name)
            return known
        if objects.is_plain(thing):
            then = self._constant(thing)
            self._require(f"{expression} is {then} or same({expression}, {then})", name)
            self._note_plain(thing)
            return None
        # Nothing more is asked of most tensors.
        is_cheap = expression.isidentifier() or type(thing) is Tensor
        variable = expression if is_cheap else self._bind(expression, name)
        node = self._nodes[id(thing)] = Reached(thing, variable, name)
        kind = type(thing)
        base = objects.native_base(kind)
        # A container, or a bound method, may give way to another with the same contents. So may an argument.
        is_replaceable = id(thing) in self._roots or base in objects.READERS or issubclass(base, objects.BUFFERS)
        if not is_replaceable and kind.__weakrefoffset__:
            self._require(f"{variable} is {self._constant(ref(thing))}()", name)
        elif not is_replaceable and (
            objects.is_frozen(base) or not (kind.__dictoffset__ or hasattr(kind, "__slots__"))
        ):
            self._require(f"{variable} is {self._constant(thing)}", name)
        elif kind is not Tensor and (
            kind is base or not objects.is_followed_module(kind.__module__)
        ):  # see `signature`
            self._require(f"type({variable}) is {self._constant(kind)}", name)
        self._work.append(partial(self._enter, node))
        return node

    def _note_plain(self, value: Any) -> None:
        if type(value) is tuple:
            for part in value:
                self._note_plain(part)
        elif issubclass(type(value), Bound):
            self.bound.append(value)
        elif type(value) is str:
            self._mention(identifiers_in(value))  # it may be given to getattr

    def _step(self, node: Reached, thing: Any, expression: str, name: str = _ITEM) -> Reached | None:
        child = self._reach(thing, expression, node.name if name == _ITEM or name.startswith("__") else name)
        if child is not None:
            node.children.append((name, child))
            if name == _ITEM:
                self._let_escape(child)
        return child

    def _enter(self, node: Reached) -> None:
        """See to an object's class and attributes. What else it holds waits until it escapes."""
        thing, variable, kind = node.thing, node.variable, type(node.thing)
        base, is_followed = objects.native_base(kind), objects.is_followed_module(_module_of(thing))
        if issubclass(kind, Tensor):
            self.tensors.append(thing)
        if issubclass(kind, type):
            self._enter_class(node, is_followed)
        elif not objects.is_random_generator(thing):
            if kind is not base and objects.is_followed_module(kind.__module__):
                self._step(node, kind, f"type({variable})")
            if kind is FunctionType:
                self._enter_function(node)
            if kind is not MethodType:
                self._enter_object(node, is_followed)

    def _let_escape(self, node: Reached | None) -> None:
        if node is not None and not node.has_escaped:
            node.has_escaped = True
            self._work.append(partial(self._enter_contents, node))

    def _enter_contents(self, node: Reached) -> None:
        thing, kind = node.thing, type(node.thing)
        base = objects.native_base(kind)
        if (hidden := objects.hidden_state(thing)) is not None:
            self.unguarded = node.name, hidden
        elif _is_module(node):
            # Until now only `module.name` counted. Or `model.load` would be taken for `np.load`, which reads a file.
            for name in [*node.unread, *node.read]:
                self._when_mentioned(name, partial(self._read_any_use, node, name))
        elif objects.is_random_generator(thing):
            self._generators.append((node, pickle.dumps(thing)))
        elif issubclass(base, objects.BUFFERS):
            self._enter_buffer(node)
        elif base in objects.READERS:
            if not (id(thing) in self._roots and issubclass(kind, list | tuple | dict)):  # its caller took it apart
                self._enter_container(node, objects.READERS[base])
        elif callable(thing) and kind is base and not isinstance(getattr(thing, "__self__", sys), ModuleType):
            self._step(node, thing.__self__, f"{node.variable}.__self__")  # a method that is written in C
        for name in objects.library_state(thing):
            read = f"{self._constant(objects.attributes_of)}({node.variable})[{name!r}]"
            self._step(node, objects.attributes_of(thing)[name], read)

    def _enter_container(self, node: Reached, reader: objects.Reader) -> None:
        thing, name = node.thing, node.name
        if isinstance(thing, Collection) and type(thing) in objects.READERS and len(thing) > MOST_ITEMS:
            self._has_room(name, items=len(thing))
            return
        items = tuple(reader(thing))
        read = node.variable if type(thing) in (list, tuple) else f"{self._constant(reader)}({node.variable})"
        if not items:
            self._require(f"not {node.variable}" if type(thing) in (list, tuple, dict) else f"not [*{read}]", name)
            return
        if objects.is_plain(items):
            if self._has_room(name, items=len(items)):
                self._require(f"same(tuple({read}), {self._constant(items)})", name)
                self._note_plain(items)
            return
        variables = [f"{node.variable}_{position}" for position in range(len(items))]
        self.guards.append(Guard(f"[{', '.join(variables)}] = {read}", name))
        for item, variable in zip(items, variables, strict=True):
            self._step(node, item, variable)

    def _enter_buffer(self, node: Reached) -> None:
        view = np.asarray(node.thing)
        if view.dtype.hasobject or (type(node.thing) is not np.ndarray and isinstance(node.thing, np.ma.MaskedArray)):
            self._enter_container(node, lambda array: [array.shape, *array.ravel().tolist()])
        elif self._has_room(node.name, nbytes=view.nbytes):
            contents = self._constant(objects.contents_of_buffer(view))
            self._require(f"contents_of_buffer({node.variable}) == {contents}", node.name)

    def _enter_function(self, node: Reached) -> None:
        function, variable = node.thing, node.variable
        code = function.__code__
        is_followed, codes = objects.is_followed_code(code, function.__globals__), _codes_in(code)
        if is_followed:
            self._require(f"{variable}.__code__ is {self._constant(code)}", node.name)
            self.codes.update(map(id, codes))
            for defaults in ("__defaults__", "__kwdefaults__"):
                read = partial(self._step, node, getattr(function, defaults), f"{variable}.{defaults}")
                self._when_mentioned(id(code), read)
        for position, name in enumerate(code.co_freevars):
            read = partial(self._read_cell, node, position, name)
            if is_followed:
                # It may only hand the variable on, to a lambda or a comprehension that it makes.
                for reader in [inner for inner in codes if name in inner.co_freevars]:
                    self._when_mentioned((id(reader), name), read)
            elif function.__code__.co_filename.startswith(objects.PACKAGE):
                self._let_escape(read())  # one of our wrappers, such as vmap's, holds the user's function

    def _read_cell(self, node: Reached, position: int, name: str) -> Reached | None:
        try:
            contents = node.thing.__closure__[position].cell_contents
        except ValueError:
            self.unguarded = name, "a variable that has no value yet"
            return None
        return self._step(node, contents, f"{node.variable}.__closure__[{position}].cell_contents", name)

    def _enter_class(self, node: Reached, is_followed: bool) -> None:
        kind, variable = node.thing, node.variable
        if objects.native_base(kind) is kind:
            for name in vars(kind).keys() & objects.IMPURE:  # such as datetime.now
                self._add_attribute(node, name, partial(self._step, node, getattr(kind, name), f"{variable}.{name}"))
            if kind is np.datetime64:  # which reads the clock if it is given one of these words
                for word in ("now", "today"):
                    self._when_mentioned(word, partial(setattr, self, "unguarded", (node.name, "the clock")))
            return
        if isinstance(kind, abc.ABCMeta):  # `register` changes what `isinstance` says
            self.require_plain(f"{self._constant(abc.get_cache_token)}()", abc.get_cache_token(), "ABCMeta's registry")
        subclasses = partial(self._enter_container, node, type.__subclasses__)
        self._when_mentioned(("member", "__subclasses__"), subclasses)
        if not is_followed:
            return
        if kind.__bases__ != (object,):
            self._step(node, kind.__bases__, f"{variable}.__bases__")
        if type(kind) is not type:
            self._step(node, type(kind), f"type({variable})")
        self._add_members(node, vars(kind), f"{variable}.__dict__")

    def _enter_extensions(self) -> None:
        node = self._nodes[id(extensions)] = Reached(Tensor, "", "Tensor")
        self._add_members(node, extensions, self._constant(extensions))

    def _add_members(self, node: Reached, members: Mapping[str, Any], read: str) -> None:
        self._add_attributes(node, members, read, is_sized=True)
        for name, member in members.items():
            # Python calls special methods without naming them.
            if name.startswith("__") and name in node.unread and _is_method(member):
                self._read_any_use(node, name)

    def _enter_object(self, node: Reached, is_followed: bool) -> None:
        thing, variable, kind = node.thing, node.variable, type(node.thing)
        if is_followed:
            for base, name in slots_of(kind):
                self._add_attribute(node, name, partial(self._read_slot, node, name, base))
        if not kind.__dictoffset__ and objects.native_base(kind) is not threading.local:
            return
        attributes = objects.attributes_of(thing)
        if isinstance(thing, ModuleType | Tensor) or (not is_followed and "__wrapped__" in attributes):
            self._unsized.append((node, frozenset(attributes)))
            for name in self._probed:
                self.require_absent(node, name)
        if isinstance(thing, Tensor) or not (is_followed or isinstance(thing, ModuleType)):
            # Its workings are its own business. But users set attributes on tensors, and on what wraps a function.
            is_open = isinstance(thing, Tensor) or "__wrapped__" in attributes
            attributes = {name: x for name, x in attributes.items() if is_open and not _is_ours(thing, name)}
        is_sized = is_followed and not isinstance(thing, ModuleType | Tensor)
        read = f"{variable}.__dict__"
        if isinstance(kind.__getattribute__, FunctionType):
            read = f"{self._constant(objects.attributes_of)}({variable})"
        if attributes or is_sized:
            self._add_attributes(node, attributes, read, is_sized)
        if not is_followed and "__wrapped__" in node.unread:
            self._read_any_use(node, "__wrapped__")

    def _add_attributes(self, node: Reached, attributes: Any, read: str, is_sized: bool) -> None:
        table = self._bind(read, node.name) if attributes else read
        if is_sized:  # a new attribute may hide one of the class, or be one that the function did without
            node.table, node.keys = table, list(attributes)
        for name, thing in list(attributes.items()):
            if type(name) is str:
                self._add_attribute(node, name, partial(self._step, node, thing, f"{table}[{name!r}]", name))

    def _add_attribute(self, node: Reached, name: str, read: Callable[[], Reached | None]) -> None:
        node.unread[name] = read
        if not _is_module(node):
            self._when_mentioned(name, partial(self._read_any_use, node, name))
        if issubclass(type(node.thing), type):
            self._when_mentioned(("member", name), partial(self._read_any_use, node, name))

    def _read_attribute(self, node: Reached, name: str) -> Reached | None:
        if (read := node.unread.pop(name, None)) is not None:
            node.read[name] = read()
        return node.read.get(name)

    def _read_any_use(self, node: Reached, name: Any) -> None:
        self._let_escape(self._read_attribute(node, name))

    def _read_slot(self, node: Reached, name: str, owner: type) -> Reached | None:
        read = f"{self._constant(_slot_of)}({node.variable}, {self._constant(ref(owner))}(), {name!r})"
        return self._step(node, _slot_of(node.thing, owner, name), read, name)


def _codes_in(code: CodeType) -> list[CodeType]:
    """A function's code, and that of each function inside it."""
    return [code, *(deeper for inner in code.co_consts if isinstance(inner, CodeType) for deeper in _codes_in(inner))]


def _is_module(node: Reached | None) -> TypeGuard[Reached]:
    return node is not None and issubclass(type(node.thing), ModuleType)


def _is_ours(thing: object, name: str) -> bool:
    """Whether an attribute of a tensor, or of a wrapper such as `jit`, is part of its workings."""
    return name in Tensor.__annotations__ if isinstance(thing, Tensor) else name != "__wrapped__" and name[0] == "_"


def _requiring(condition: str, name: str) -> Guard:
    return Guard(f"assert {condition}", name)


def _module_of(thing: Any) -> object:
    if issubclass(type(thing), ModuleType):
        return vars(thing).get("__name__")
    if type(thing) is FunctionType:
        return "builtins" if objects.is_followed_code(thing.__code__, thing.__globals__) else "nbgrad"
    return (thing if issubclass(type(thing), type) else type(thing)).__module__


def _slot_of(thing: Any, owner: type, name: str) -> Any:
    try:
        return vars(owner)[name].__get__(thing)
    except AttributeError:
        return NotImplemented  # it is not yet set


def _is_method(member: object) -> bool:
    return hasattr(type(member), "__get__") and not type(member).__name__.endswith("_descriptor")
