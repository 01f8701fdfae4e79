"""The recorder's value of every tensor: recorded once, in pieces, on disk, when first needed."""

import math
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from onnxreduce._core import files
from onnxreduce._core.request import Stored
from onnxreduce._core.topology import Topology
from onnxreduce._graph import ops, protos, weights
from onnxreduce._graph.carve import Carver
from onnxreduce._graph.case import Case
from onnxreduce._graph.scratch import Recorder, Scratch
from onnxreduce._graph.widen import narrowed, widen

_PIECE_BYTES = 192 << 20
_PIECE_NODES = 1000
_UNKNOWN_BYTES = 1 << 20


class Recording:
    """The value of each tensor. Where the recorder cannot run a node, ones stand in."""

    def __init__(self, case: Case, topology: Topology, scratch: Scratch, record: Recorder) -> None:
        self._case = case
        self._topology = topology
        self._scratch = scratch
        self._run = record
        self._carver = Carver(case)
        self._weights = {tensor.name: tensor for tensor in case.model.graph.initializer}
        self._values: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._recorded = 0
        self.has_stand_ins = False
        self._symbols: dict[int | str | None, int] = {}
        for name, value in case.feeds.items():
            self._symbols.update(
                zip(case.dims(name) or (), getattr(value, "shape", ()), strict=False)
            )

    def value(self, name: str) -> np.ndarray | None:
        """None for what is no plain tensor, or could be neither computed nor inferred."""
        if name in self._weights:
            return weights.array(self._weights[name], self._scratch.folder)
        value = narrowed(self._case, name, self.unrounded(name))
        return np.asarray(value) if isinstance(value, np.ndarray) else None

    def widest(self, name: str) -> Any:
        """`unrounded` where there is such a value, and a weight as it is."""
        value = self.unrounded(name)
        return self.value(name) if value is None else value

    def unrounded(self, name: str) -> Any:
        """The value of an FP16 or BF16 tensor as computed in FP32, before it could overflow."""
        with self._lock:
            while self._recorded <= self._topology.producer.get(name, -1):
                piece = self._next_piece()
                self._record(piece)
                self._recorded = piece.stop
        return self._values.get(name, self._case.feeds.get(name))

    def shape(self, name: str) -> tuple[int, ...] | None:
        if name in self._weights:
            return tuple(self._weights[name].dims)
        return getattr(self.unrounded(name), "shape", None)

    def _next_piece(self) -> range:
        start = end = self._recorded
        size, last = 0, min(start + _PIECE_NODES, len(self._topology.nodes))
        while end < last and size < _PIECE_BYTES:
            size += self._bytes([end])
            end += 1
        return range(start, end)

    def _record(self, piece: Sequence[int]) -> None:
        if self._try_recording(piece):
            return
        if len(piece) > 1:
            self._record(piece[: len(piece) // 2])
            self._record(piece[len(piece) // 2 :])
            return
        if self._try_recording(piece, insist=True):
            return
        node = self._topology.nodes[piece[0]]
        self.has_stand_ins = True
        for name in node.outputs:
            if name not in self._topology.uncuttable:
                self._values[name] = self._stand_in(name, node.inputs)

    def _try_recording(self, piece: Sequence[int], *, insist: bool = False) -> bool:
        topology = self._topology
        produced = (name for index in piece for name in topology.nodes[index].outputs)
        names = [name for name in produced if name not in topology.uncuttable]
        if not names:
            return True
        nodes = topology.upstream(piece, lambda name, _: name in topology.uncuttable)
        # Exposing an FP16 tensor would make the recorder round it, and overflow where it did not.
        is_widened = all(map(self._case.element_type, names))
        inputs = []
        for name in sorted(topology.cuts(nodes)):
            value = self._values.get(name)
            is_half = self._case.element_type(name) in ops.HALF_TYPES
            value = value if is_widened and is_half else narrowed(self._case, name, value)
            if not isinstance(value, np.ndarray):
                return False
            inputs.append((protos.declare(name, value), np.asarray(value)))
        outputs = [self._typed(n, piece[0]) if insist else ValueInfoProto(name=n) for n in names]
        case = self._carver.carve(nodes, outputs, inputs, {})
        case = widen(case) if is_widened else case
        files.require_space(self._scratch.folder, self._bytes(piece), "Recording tensor values")
        # On Windows an earlier run's file keeps its name for as long as its values are held.
        path = self._scratch.new_path(f"-{uuid.uuid4().hex[:8]}.values")
        run = self._run(case, path, insist=insist)
        if not run.problem:
            self._values |= _mapped(run.outputs, path)
        return not run.problem

    def _typed(self, name: str, index: int) -> ValueInfoProto:
        """TensorRT takes no output without a type."""
        like = self._stand_in(name, self._topology.nodes[index].inputs)
        element = self._case.element_type(name)
        if not element and like is not None:
            element = helper.np_dtype_to_tensor_dtype(like.dtype)
        return helper.make_tensor_value_info(name, element or TensorProto.FLOAT, None)

    def _stand_in(self, name: str, operands: Sequence[str]) -> np.ndarray | None:
        element, dims = self._case.element_type(name), self._case.dims(name)
        # A plugin with no declared output most often returns the like of its first input.
        first = next(iter(operands), "")
        like = narrowed(self._case, first, self._values.get(first, self._case.feeds.get(first)))
        if not isinstance(like, np.ndarray) and (not element or dims is None):
            return None
        dtype = helper.tensor_dtype_to_np_dtype(element) if element else like.dtype
        return np.ones(like.shape if dims is None else self._sizes(dims), dtype)

    def _sizes(self, dims: Sequence[int | str | None]) -> list[int]:
        return [dim if isinstance(dim, int) else self._symbols.get(dim or "", 1) for dim in dims]

    def _bytes(self, piece: Sequence[int]) -> int:
        """A guess at the memory for the nodes' weights and results."""
        total = 0
        for node in (self._topology.nodes[index] for index in piece):
            for name in (*node.outputs, *(each for each in node.inputs if each in self._weights)):
                dims = self._case.dims(name)
                symbols = [dim for dim in dims or () if not isinstance(dim, int)]
                known = dims is not None and all(dim and dim in self._symbols for dim in symbols)
                is_float = self._case.element_type(name) in (0, *ops.SIGNIFICANT_BITS)
                size = 4 * math.prod(self._sizes(dims or ()))
                total += size if known or not is_float else max(size, _UNKNOWN_BYTES)
        return total


def _mapped(outputs: dict[str, Any], path: Path) -> dict[str, Any]:
    stored = {name: each for name, each in outputs.items() if isinstance(each, Stored)}
    if not stored:
        path.unlink(missing_ok=True)
        return outputs
    data = files.map_and_remove(path)
    views = {name: np.ndarray(e.shape, e.dtype, data, e.offset) for name, e in stored.items()}
    return outputs | views
