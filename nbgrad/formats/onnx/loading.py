"""Turns a model's graph into one that can run, and finds at once all that nbgrad does not support in it.

An operator that is not among `operators` can still run if the specification defines it as a function of others.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, TensorProto, TypeProto
from onnx.defs import OpSchema

from nbgrad.formats.onnx.declarations import declaration
from nbgrad.formats.onnx.element_types import DTYPES, ELEMENT_TYPES, describe_type
from nbgrad.formats.onnx.files import ModelFile, all_nodes
from nbgrad.formats.onnx.graph import Datum, OnnxGraph, OnnxNode
from nbgrad.formats.onnx.known import constant
from nbgrad.formats.onnx.listing import NodeListing, title
from nbgrad.formats.onnx.operators import NEWEST_OPSET, Operator, find_operator
from nbgrad.tensor import Tensor

_STANDARD = ("", "ai.onnx")
_ATTRIBUTE_KINDS = {getattr(AttributeProto, kind) for kind in ("FLOAT", "INT", "FLOATS", "INTS")}
_NAMING_A_TYPE = ("to", "dtype", "output_dtype", "output_datatype")


def opsets_in(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain in _STANDARD else entry.domain: entry.version for entry in imports}


def find_schema(domain: str, name: str, opset: int) -> OpSchema | None:
    is_plausible = isinstance(name, str) and isinstance(domain, str) and 0 < opset < 2**31  # damaged text is bytes
    return onnx.defs.get_schema(name, opset, domain) if is_plausible and onnx.defs.has(name, opset, domain) else None


def is_defined_by_others(schema: OpSchema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


class Loader:
    """Loads one model's graphs. With no `listing`, their nodes count as the one that runs them."""

    def __init__(self, file: ModelFile, opsets: Mapping[str, int], listing: NodeListing | None = None) -> None:
        self.file, self.opsets, self.listing = file, opsets, listing
        self.unknown: set[str] = set()  # operators
        self.unsupported: set[str] = set()  # anything else
        self._numbers = itertools.count(1)
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        if opsets.get("", 0) > newest:
            raise NotImplementedError(
                f"{file.name} has opset {opsets['']}. nbgrad reads up to {NEWEST_OPSET}, "
                f"and the installed onnx package up to {onnx.defs.onnx_opset_version()}"
            )

    def load(self, proto: GraphProto, leaving: Iterable[str] = ()) -> OnnxGraph:
        """The graph, without the initializers that the caller is `leaving` out to give them itself."""
        graph = self._graph(proto, frozenset(leaving))
        operators = [f"the operator{'s' * (len(self.unknown) > 1)} {', '.join(sorted(self.unknown))}"]
        if problems := operators * bool(self.unknown) + sorted(self.unsupported):
            raise NotImplementedError(f"{self.file.name} uses what nbgrad does not support: {'; '.join(problems)}")
        if graph.captured:
            raise ValueError(
                f"{self.file.name} reads {', '.join(map(repr, graph.captured))} before anything defines it"
            )
        return graph

    def _graph(self, proto: GraphProto, leaving: frozenset[str] = frozenset()) -> OnnxGraph:
        if proto.sparse_initializer:
            self.unsupported.add("sparse initializers")
        made = [*{x.name for x in (*proto.input, *proto.initializer)}, *(x for node in proto.node for x in node.output)]
        if twice := [name for name, count in Counter(made).items() if name and count > 1]:
            raise ValueError(f"{self.file.name} defines {twice[0]!r} more than once")
        constants = {x.name: None if x.name in leaving else self._constant(x) for x in proto.initializer}
        for info in proto.input:
            declaration(info, self.unsupported)
        outputs = [(info.name, declaration(info, self.unsupported)) for info in proto.output]
        inputs = tuple(info.name for info in proto.input)
        return OnnxGraph(inputs, constants, list(map(self._node, proto.node)), outputs)

    def _constant(self, tensor: TensorProto) -> Any:
        if tensor.data_type not in DTYPES:
            return self.unsupported.add(describe_type(tensor.data_type))
        array = self.file.array(tensor)
        return array if array.size == 1 else constant(array)

    def _node(self, proto: NodeProto) -> OnnxNode:
        number, domain = next(self._numbers), "" if proto.domain in _STANDARD else proto.domain
        name, opset = f"{domain}.{proto.op_type}" if domain else str(proto.op_type), self.opsets.get(domain, 0)
        label = f"node {number} of {self.file.name}, {title(proto)}" if self.listing else f"its {title(proto)}"
        schema, operator = find_schema(domain, proto.op_type, opset), find_operator(name, opset)
        if schema is not None:
            _check(proto, schema, label)
        attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
        run: Any = None
        if operator is not None and (schema is not None or domain):
            run, attributes = operator, self._completed(attributes, operator, name, schema, len(proto.output))
            refused = [at for at, given in enumerate(proto.input) if given and not operator.takes_input(at)]
            self.unsupported |= {f"input {at + 1} of {name}" for at in refused}
        elif is_defined_by_others(schema):
            run, attributes = partial(self._run_definition, _detached(proto), schema, opset), {}
        else:
            self.unknown.add(f"{name} (in opset {opset})" if find_operator(name, NEWEST_OPSET) else name)
        origin = self.listing.origin(number, proto) if self.listing and run else None
        return OnnxNode(label, tuple(proto.input), tuple(proto.output), attributes, run, origin)

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self._constant(attribute.t)
            case AttributeProto.GRAPH:
                return self._graph(attribute.g)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.INT if attribute.name in _NAMING_A_TYPE and attribute.i and attribute.i not in DTYPES:
                self.unsupported.add(describe_type(attribute.i))
        return onnx.helper.get_attribute_value(attribute) if attribute.type in _ATTRIBUTE_KINDS else None

    def _completed(
        self, given: dict[str, Any], operator: Operator, name: str, schema: OpSchema | None, outputs: int
    ) -> dict[str, Any]:
        """An operator's keyword arguments: the node's attributes, and the specification's defaults for the rest."""
        self.unsupported |= {f"the attribute {key} of {name}" for key in given.keys() - operator.parameters}
        declared = schema.attributes.items() if schema else ()
        defaults = {key: self._attribute(own.default_value) for key, own in declared if own.default_value.type}
        return {key: x for key, x in {**defaults, **given, "outputs": outputs}.items() if key in operator.parameters}

    def _run_definition(
        self, node: NodeProto, schema: OpSchema, opset: int, inputs: Sequence[Datum], _: object
    ) -> list[Datum]:
        function = _definition(node, schema, opset, inputs)
        values = {name: own.default_value for name, own in schema.attributes.items() if own.default_value.type}
        _fill_references(function, values | {attribute.name: attribute for attribute in node.attribute})
        # An output that the node leaves out may be missing from its definition too.
        wanted = {at: own for at, (own, name) in enumerate(zip(function.output, node.output, strict=False)) if name}
        ends = [map(onnx.helper.make_empty_tensor_value_info, names) for names in (function.input, wanted.values())]
        body = GraphProto(node=function.node, input=ends[0], output=ends[1])
        graph = Loader(self.file, {**self.opsets, **opsets_in(function.opset_import)}).load(body)
        results = dict(zip(wanted, graph.run(dict(itertools.zip_longest(function.input, inputs))), strict=True))
        return [results.get(at) for at in range(len(node.output))]


def _check(node: NodeProto, schema: OpSchema, label: str) -> None:
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ValueError(f"{label} cannot have {len(node.input)} inputs")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option == OpSchema.FormalParameterOption.Single:
            raise ValueError(f"{label} lacks its input {formal.name}")
    given, declared = {attribute.name: attribute.type for attribute in node.attribute}, schema.attributes
    for name, formal in declared.items():
        if given.get(name, None if formal.required else int(formal.type)) != int(formal.type):
            raise ValueError(f"{label} needs the attribute {name}, of type {formal.type.name}")
    if strays := given.keys() - declared.keys():
        raise ValueError(f"{label} has the attribute {min(map(str, strays))}, which is not in its opset")


def _detached(node: NodeProto) -> NodeProto:
    """A copy, since any part of a model keeps all of it in memory."""
    return NodeProto.FromString(node.SerializeToString())


def _definition(node: NodeProto, schema: OpSchema, opset: int, inputs: Sequence[Datum]) -> FunctionProto:
    """The function that the specification gives for a node, which may depend on its inputs' types."""
    if schema.has_function:
        version = _newest(schema.function_opset_versions, opset)
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    version = _newest(schema.context_dependent_function_opset_versions, opset)
    types = [_type_of(datum).SerializeToString() for datum in inputs]
    serialized = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    function = FunctionProto.FromString(serialized)
    if not function.node:
        raise ValueError("the specification does not define it for these attributes and inputs")
    return function


def _newest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(datum: Datum) -> TypeProto:
    if isinstance(datum, Tensor):
        return onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[datum.dtype], list(map(int, datum.shape)))
    return TypeProto() if datum is None else onnx.helper.make_sequence_type_proto(_type_of(next(iter(datum), None)))


def _fill_references(function: FunctionProto, values: Mapping[str, AttributeProto]) -> None:
    """Give the attributes that refer to the caller's their values, and drop those for which it has none."""
    for node in all_nodes(function.node):
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in values:
                name = attribute.name
                attribute.CopyFrom(values[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
