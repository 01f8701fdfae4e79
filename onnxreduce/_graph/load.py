"""From a user's file to a model that can be cut, or to the reason why not."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import networkx as nx
from google.protobuf.message import DecodeError
from onnx import FunctionProto, GraphProto, ModelProto

from onnxreduce._core.errors import InputError
from onnxreduce._graph import exporters, protos, provenance, validate, weights

LFS_POINTER = b"version https://git-lfs"
_PROTOBUF_LIMIT = 2**31
_ENGINE = "a TensorRT engine. Name the ONNX model that it was built from."
# By their first bytes. An ONNX file starts with its IR version, and none of these does.
_OTHER_FORMATS = (
    (rb"\Z", "empty. Copy or export the model again."),
    (LFS_POINTER, "a Git LFS pointer, not the model itself. Run git lfs pull."),
    (rb"[a-z]trt", _ENGINE),
    (
        rb"PK\x03\x04|\x80[\x02-\x05]|\x1f\x8b|GGUF|\x89HDF|\x93NUMPY|.{4}TFL3|.{4}\0{4}\{",
        "an archive or a checkpoint, not an ONNX model. Unpack it, or export it to ONNX.",
    ),
    (rb".{4}ORTM", "in ONNX Runtime's own format. Name the ONNX model that it was converted from."),
    (rb"(?i)\s{0,99}<(!doctype|html)", "a web page, not the model. Download the raw file."),
    (
        rb"<\s*ir_version|ir_version:|\{\s*.ir_?[vV]ersion",
        "ONNX as text. Convert it with onnx.save(onnx.load(FILE), 'model.onnx').",
    ),
)


class Loaded(NamedTuple):
    model: ModelProto
    weights_digest: str
    exported_from: dict[str, str]
    """By node, its place in the user's source code. The model itself no longer tells."""


def load(model: str | os.PathLike[str] | ModelProto, folder: Path) -> Loaded:
    """The normalised model, with its weights moved into `folder`."""
    if isinstance(model, ModelProto):
        home, label = None, "The model"
        validate.check_structure(model, label)
        proto = protos.copy(model)
    elif isinstance(model, str | os.PathLike):
        proto, home, label = parse(Path(model)), Path(model).parent, str(model)
        validate.check_structure(proto, label)
    else:
        raise InputError(f"The model must be a path or a ModelProto, not a {type(model).__name__}.")
    try:
        digest = weights.spill(proto, home, folder)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{label} has a damaged weight ({error}). Export it again.") from error
    validate.check_weights(proto, label)
    # Protobuf frees memory only with the whole message.
    proto = protos.copy(proto)
    _normalise(proto)
    places = exporters.places_in_source(proto)
    _remove_metadata(proto)
    provenance.mark_all(proto)
    return Loaded(proto, digest, places)


def parse(path: Path) -> ModelProto:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name an .onnx file, or use onnxreduce batch.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Name an .onnx file.")
    try:
        if path.stat().st_size >= _PROTOBUF_LIMIT:
            raise InputError(
                f"{path} is over 2 GiB, which no ONNX file can be. Export it with external data, "
                "and name the small .onnx file."
            )
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"The model {path} cannot be read: {error.strerror}.") from error
    for start, reason in _OTHER_FORMATS:
        if re.match(start, data, re.S):
            raise InputError(f"{path} is {reason}")
    try:
        return ModelProto.FromString(data)
    except DecodeError as error:
        if path.suffix.lower() in (".engine", ".plan", ".trt"):
            raise InputError(f"{path} seems to be {_ENGINE}") from error
        raise InputError(
            f"{path} is not a readable ONNX model: it is truncated, damaged, of another format, or "
            f"nests If, Loop and Scan more than {validate.MOST_NESTING} deep. "
            "Copy or export it again."
        ) from error


def _normalise(model: ModelProto) -> None:
    if model.ir_version < 4:
        # Before version 4 every weight had to be listed as an input, yet was a constant.
        model.ir_version = 4
        for graph in protos.all_graphs(model):
            constants = protos.constant_names(graph)
            protos.assign(graph.input, (i for i in graph.input if i.name not in constants))
    model.graph.name = model.graph.name or "graph"
    _sort(model.graph, set())
    for function in model.functions:
        _sort_nodes(function, set(function.input), list(function.output), set())
    _name_nodes(model)


def _remove_metadata(model: ModelProto) -> None:
    model.ClearField("training_info")
    # Exporters put stack traces and local paths in these, and a repro is made to be shared.
    for message in (model, *model.functions, *protos.all_graphs(model), *protos.all_nodes(model)):
        message.ClearField("doc_string")
        message.ClearField("metadata_props")


def _sort(graph: GraphProto, outer: set[str]) -> None:
    for declared in (graph.input, graph.initializer):
        for name, count in Counter(each.name for each in declared).most_common(1):
            if count > 1 and name:
                raise _defined_twice(name)
    given = protos.constant_names(graph).union(each.name for each in graph.input)
    _sort_nodes(graph, given, [output.name for output in graph.output], outer)


def _defined_twice(name: str) -> InputError:
    return InputError(f"The model is not valid: it defines the tensor {name!r} twice.")


def _sort_nodes(
    graph: GraphProto | FunctionProto, given: set[str], outputs: list[str], outer: set[str]
) -> None:
    producer: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in producer or name in given:
                raise _defined_twice(name)
            producer[name] = index
    visible = outer.union(given, producer)
    for node in graph.node:
        for body in protos.bodies(node):
            _sort(body, visible)
    readers = [(at, name) for at, node in enumerate(graph.node) for name in protos.reads(node)]
    for name in [name for _, name in readers] + outputs:
        if name not in visible:
            raise InputError(f"The model is not valid: nothing produces the tensor {name!r}.")
    edges = [(producer[name], index) for index, name in readers if name in producer]
    if all(before < after for before, after in edges):
        return
    dag = nx.DiGraph(edges)
    dag.add_nodes_from(range(len(graph.node)))
    try:
        order = list(nx.lexicographical_topological_sort(dag))
    except nx.NetworkXUnfeasible:
        name = graph.node[nx.find_cycle(dag)[0][0]].output[0]
        raise InputError(f"The model is not valid: {name!r} depends on itself.") from None
    protos.assign(graph.node, (graph.node[index] for index in order))


def _name_nodes(model: ModelProto) -> None:
    """Errors and engine layers refer to nodes by name, and ONNX Runtime refuses repeated ones."""
    taken = {node.name for node in protos.all_nodes(model)}
    scopes: list[GraphProto | FunctionProto] = [*protos.all_graphs(model), *model.functions]
    for scope in scopes:
        seen = {""}
        for index, node in enumerate(scope.node):
            if node.name in seen:
                node.name = protos.unused_name(f"{node.name or node.op_type}_{index}", taken)
            seen.add(node.name)
