"""A graph as text, one node a line."""

import math
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from onnxreduce._core.words import count
from onnxreduce._graph import protos
from onnxreduce._graph.case import TYPE_ATTRIBUTES, Case
from onnxreduce._report.legend import Legend
from onnxreduce._report.wording import line

_MOST_VALUES = 8
_LONGEST_LINE = 300


def listing(case: Case, legend: Legend, most: int) -> str:
    """In about `most` characters. Of a long graph the end is kept, where the failure comes out."""
    lines = [line(each, _LONGEST_LINE) for each in _model(case, legend)]
    head, tail = _fitting(lines, most // 3), _fitting(reversed(lines), 2 * most // 3)
    if head + tail < len(lines):
        lines[head:-tail] = [f"… {count(len(lines) - head - tail, 'line')} more in repro.onnx …"]
    return "\n".join(lines)


def type_text(kind: TypeProto | None) -> str:
    """Empty where the type is unknown."""
    if kind is None or not kind.tensor_type.elem_type:
        return "" if kind is None or kind.HasField("tensor_type") else _other_type(kind)
    dims = protos.dims(kind)
    sizes = "..." if dims is None else ",".join("?" if d is None else str(d) for d in dims)
    return f"{_element(kind.tensor_type.elem_type)}[{sizes}]"


def constant_text(tensor: TensorProto) -> str:
    """The type, and the values if they are few."""
    kind = type_text(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
    if math.prod(tensor.dims) > _MOST_VALUES or tensor.data_location == TensorProto.EXTERNAL:
        return kind
    try:
        values = numpy_helper.to_array(tensor).reshape(-1)
    except (ValueError, TypeError, KeyError):
        return kind  # A malformed tensor may be the very thing that a parser trips over.
    return f"{kind} {{{', '.join(map(str, values))}}}"


def node_text(node: NodeProto, legend: Legend) -> str:
    arguments = [legend[name] or "_" for name in node.input]
    arguments += [f"{each.name}={_attribute(each)}" for each in node.attribute]
    domain = f"{node.domain}." if node.domain not in ("", "ai.onnx") else ""
    return f"{domain}{node.op_type}({', '.join(arguments)})"


def _fitting(lines: Iterable[str], room: int) -> int:
    number = 0
    for each in lines:
        room -= len(each) + 1
        if room < 0:
            break
        number += 1
    return number


def _model(case: Case, legend: Legend) -> Iterator[str]:
    def names(some: Iterable[str]) -> str:
        return ", ".join(legend[each] for each in some)

    model = case.model
    used = {node.domain for node in protos.all_nodes(model)} | {"", "ai.onnx"}
    imports = (each for each in model.opset_import if each.domain in used)
    opsets = (f"{each.domain or 'ai.onnx'} {each.version}" for each in imports)
    yield f"opset  {', '.join(opsets)}"
    yield from _graph(model.graph, case.types, legend)
    for name, (low, best, high) in case.profile.items():
        yield f"profile {legend[name]}: min {list(low)}, opt {list(best)}, max {list(high)}"
    for function in model.functions:
        yield f"function {function.domain}.{function.name}({names(function.input)})"
        yield from (f"    {each}" for each in _nodes(function.node, {}, legend))
        yield f"    output {names(function.output)}"


def _graph(graph: GraphProto, types: dict[str, TypeProto], legend: Legend) -> Iterator[str]:
    for value in graph.input:
        yield f"input  {_typed(legend[value.name], value.type)}"
    for tensor in graph.initializer:
        yield f"const  {legend[tensor.name]}: {constant_text(tensor)}"
    yield from _nodes(graph.node, types, legend)
    for value in graph.output:
        yield f"output {_typed(legend[value.name], types.get(value.name, value.type))}"


def _nodes(
    nodes: Iterable[NodeProto], types: dict[str, TypeProto], legend: Legend
) -> Iterator[str]:
    for node in nodes:
        outputs = ", ".join(_typed(legend[name] or "_", types.get(name)) for name in node.output)
        yield f"{outputs} = {node_text(node, legend)}  # {legend[node.name]}"
        for attribute in (each for each in node.attribute if each.HasField("g")):
            yield f"    {attribute.name}:"
            yield from (f"        {each}" for each in _graph(attribute.g, {}, legend))


def _typed(name: str, kind: TypeProto | None) -> str:
    return f"{name}: {text}" if (text := type_text(kind)) else name


def _other_type(kind: TypeProto) -> str:
    return (kind.WhichOneof("value") or "").removesuffix("_type")


def _element(number: int) -> str:
    known = number in TensorProto.DataType.values()
    return TensorProto.DataType.Name(number).lower() if known else str(number)


def _attribute(attribute: AttributeProto) -> str:
    if attribute.ref_attr_name:
        return f"@{attribute.ref_attr_name}"
    if attribute.type == AttributeProto.TENSOR:
        return constant_text(attribute.t)
    if attribute.type == AttributeProto.INT:
        return _element(attribute.i) if attribute.name in TYPE_ATTRIBUTES else str(attribute.i)
    if attribute.type == AttributeProto.FLOAT:
        return f"{attribute.f:.7g}"
    if attribute.type == AttributeProto.STRING:
        return repr(attribute.s[:_LONGEST_LINE].decode(errors="replace"))
    values = [
        *map(str, attribute.ints[:_LONGEST_LINE]),
        *(f"{each:.7g}" for each in attribute.floats[:_LONGEST_LINE]),
        *(repr(each.decode(errors="replace")) for each in attribute.strings[:_LONGEST_LINE]),
    ]
    return f"[{', '.join(values)}]" if values or attribute.type == AttributeProto.INTS else "…"
