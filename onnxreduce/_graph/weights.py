"""Large tensors live in one file beside the candidates, which only point into it."""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from onnxreduce._core import files
from onnxreduce._core.errors import InputError
from onnxreduce._core.files import WEIGHTS, WEIGHTS_IN_SCRATCH
from onnxreduce._graph import protos, provenance

_INLINE_BYTES = 16 << 10
_CHUNK_BYTES = 16 << 20
_ALIGNMENT = 64
_APPENDING = threading.Lock()
# Says where the bytes with this digest were appended.
_OFFSET_NOTE = "{}.offset"
# Protobuf stops at 2 GiB, and writing a message takes twice its size in memory.
_SINGLE_FILE_BYTES = 1 << 30
# TensorRT's parser treats these differently once they are external, and strings cannot be.
_NEVER_MOVED = {TensorProto.STRING, TensorProto.DOUBLE, TensorProto.INT16, TensorProto.UINT16}
_NEVER_MOVED |= {
    TensorProto.UINT32,
    TensorProto.UINT64,
    TensorProto.COMPLEX64,
    TensorProto.COMPLEX128,
}


def spill(model: ModelProto, home: Path | None, folder: Path) -> str:
    """Move the model's large tensors into `folder`, once, and return a digest of them.

    `home` is where its own external data lies.
    """
    # Older ONNX Runtimes cannot read sparse tensors or operators' attributes from a file.
    plain = [tensor for graph in protos.all_graphs(model) for tensor in graph.initializer]
    constants = (node for node in protos.all_nodes(model) if node.op_type == "Constant")
    plain += [each.t for node in constants for each in node.attribute if each.HasField("t")]
    tensors = [each for each in protos.all_tensors(model) if _is_external(each)]
    tensors += [each for each in plain if _is_large(each) and not _is_external(each)]
    spans = {index: _locate(each, home) for index, each in enumerate(tensors) if _is_external(each)}
    size = sum(length for _, _, length in spans.values())
    size += sum(_size_hint(each) for each in tensors if not _is_external(each))
    files.require_space(folder, size, "A working copy of the weights")
    for note in folder.glob(_OFFSET_NOTE.format("*")):
        note.unlink()
    digest = hashlib.sha256()
    with files.atomic(folder / WEIGHTS) as path, path.open("wb") as file:
        for index, tensor in enumerate(tensors):
            if index in spans and spans[index][2] < _INLINE_BYTES:
                _set_inline(tensor, b"".join(_chunks(*spans[index])))
                continue
            start = file.tell()
            for chunk in _chunks(*spans[index]) if index in spans else [_raw_bytes(tensor)]:
                digest.update(chunk)
                file.write(chunk)
            _point_at(tensor, WEIGHTS, start, file)
    return digest.hexdigest()


def is_worth_storing(value: np.ndarray) -> bool:
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return _is_large(TensorProto(data_type=element, dims=value.shape))


def append(value: np.ndarray, folder: Path) -> TensorProto:
    """Add a weight to the file in `folder`, and return a tensor with no name that points at it.

    The same bytes are written only once, so a change that is made again gives the same model.
    """
    tensor = numpy_helper.from_array(value)
    data = tensor.raw_data
    note = folder / _OFFSET_NOTE.format(hashlib.sha256(data).hexdigest()[:32])
    with _APPENDING:
        if not note.exists():
            files.require_space(folder, len(data), "A changed copy of the weights")
            with (folder / WEIGHTS).open("ab") as file:
                start = file.tell()
                file.writelines([data, _padding(len(data))])
            note.write_text(str(start))
        _refer(tensor, WEIGHTS, int(note.read_text()), len(data))
    return tensor


def external_bytes(model: ModelProto) -> int:
    return sum(_span(each)[1] for each in protos.all_tensors(model) if _is_external(each))


def locations(model: ModelProto) -> set[str]:
    """The files that its external data names, as written."""
    entries = (entry for tensor in protos.all_tensors(model) for entry in tensor.external_data)
    return {str(each.value) for each in entries if each.key == "location"}


def array(tensor: TensorProto, folder: Path) -> np.ndarray:
    if _is_external(tensor):
        _take_in([tensor := protos.copy(tensor)], folder)
    return numpy_helper.to_array(tensor)


def inlined(model: ModelProto, folder: Path) -> ModelProto:
    """A copy that holds its own weights."""
    model = provenance.unmarked(model)
    _take_in(protos.all_tensors(model), folder)
    return model


def _take_in(tensors: Iterable[TensorProto], folder: Path) -> None:
    for tensor in filter(_is_external, tensors):
        _set_inline(tensor, b"".join(_chunks(folder / WEIGHTS, *_span(tensor))))


def save(
    model: ModelProto, folder: Path, path: Path, finish: Callable[[ModelProto], None] | None = None
) -> None:
    """Write a model that needs no workspace: one file, or past 1 GiB a `.data` file beside it.

    `finish` may edit the copy that is written.
    """
    size = external_bytes(model)
    data_path = path.with_name(f"{path.name}.data")
    files.require_space(path.parent, size, f"Writing {path.name}")
    if size <= _SINGLE_FILE_BYTES:
        if size <= _CHUNK_BYTES:
            _write(inlined(model, folder), path, finish)
        else:
            _write_weight_by_weight(provenance.unmarked(model), folder, path, finish)
        data_path.unlink(missing_ok=True)
        return
    model = provenance.unmarked(model)
    with files.atomic(data_path) as temporary, temporary.open("wb") as file:
        for tensor in filter(_is_external, protos.all_tensors(model)):
            start = file.tell()
            file.writelines(_chunks(folder / WEIGHTS, *_span(tensor)))
            _point_at(tensor, data_path.name, start, file)
    _write(model, path, finish)


def save_linked(model: ModelProto, path: Path) -> None:
    """Write a model for the run folder that points at the weights in its scratch folder."""
    model, location = provenance.unmarked(model), WEIGHTS_IN_SCRATCH
    for tensor in filter(_is_external, protos.all_tensors(model)):
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    _write(model, path)


def _write(
    model: ModelProto, path: Path, finish: Callable[[ModelProto], None] | None = None
) -> None:
    if finish:
        finish(model)
    with files.atomic(path) as temporary:
        temporary.write_bytes(model.SerializeToString(deterministic=True))


def _write_weight_by_weight(
    model: ModelProto, folder: Path, path: Path, finish: Callable[[ModelProto], None] | None
) -> None:
    """The same model as `_write` gives, without three copies of all its weights in memory.

    In protobuf, messages that follow one another are one message, with all their list entries.
    """
    if finish:
        finish(model)
    weights = [protos.copy(each) for each in model.graph.initializer]
    del model.graph.initializer[:]
    _take_in(protos.all_tensors(model), folder)
    graph = model.graph.SerializeToString(deterministic=True)
    model.ClearField("graph")
    with files.atomic(path) as temporary, temporary.open("wb") as file:
        file.write(model.SerializeToString(deterministic=True) + _graph_header(0))
        start = file.tell()
        file.write(graph)
        for weight in weights:
            _take_in((part := GraphProto(initializer=[weight])).initializer, folder)
            file.write(part.SerializeToString())
        header = _graph_header(file.tell() - start)
        file.seek(start - len(header))
        file.write(header)


def _graph_header(length: int) -> bytes:
    """The field's tag and its length, in five groups of seven bits whatever its size."""
    groups = [length >> shift & 0x7F for shift in range(0, 35, 7)]
    tag = ModelProto.GRAPH_FIELD_NUMBER << 3 | 2
    return bytes([tag, *(each | 0x80 for each in groups[:-1]), groups[-1]])


def _is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def _is_large(tensor: TensorProto) -> bool:
    return tensor.data_type not in _NEVER_MOVED and _size_hint(tensor) >= _INLINE_BYTES


def _size_hint(tensor: TensorProto) -> int:
    # `ByteSize` would serialise the tensor.
    return 4 * math.prod(tensor.dims)


def _raw_bytes(tensor: TensorProto) -> bytes:
    if tensor.HasField("raw_data"):
        return bytes(tensor.raw_data)
    return bytes(numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data)


def _span(tensor: TensorProto) -> tuple[int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return int(entries.get("offset") or 0), int(entries.get("length") or -1)


def _locate(tensor: TensorProto, home: Path | None) -> tuple[Path, int, int]:
    location = next((each.value for each in tensor.external_data if each.key == "location"), "")
    about = f"The weight {tensor.name!r} is stored in {location!r}"
    if home is None:
        raise InputError(f"{about}. Pass the model's path, or load its external data first.")
    # Judged as written, not as resolved: Hugging Face's cache links every file to a blob.
    written = PureWindowsPath(os.path.normpath(location))
    if not location or written.anchor or ".." in written.parts:
        raise InputError(
            f"{about}, outside the model's folder, which ONNX forbids. Save the model again with "
            "its data beside it."
        )
    path = home.joinpath(*written.parts)
    if not path.is_file():
        raise InputError(f"{about}, but {path} is missing. Put that file beside the model.")
    try:
        offset, length = _span(tensor)
    except ValueError:
        raise InputError(f"{about} at an offset that is no number. Export it again.") from None
    available = path.stat().st_size - offset
    if offset < 0 or available < max(length, 0):
        raise InputError(
            f"{about}, which is too short: it may be truncated, or a Git LFS pointer. "
            "Copy or download it again."
        )
    return path, offset, available if length < 0 else length


def _chunks(path: Path, offset: int, length: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        for done in range(0, length, _CHUNK_BYTES):
            yield file.read(min(_CHUNK_BYTES, length - done))


def _clear(tensor: TensorProto) -> None:
    for field in ("raw", "float", "double", "int32", "int64", "uint64", "external"):
        tensor.ClearField(f"{field}_data")
    tensor.ClearField("data_location")


def _set_inline(tensor: TensorProto, data: bytes) -> None:
    _clear(tensor)
    tensor.raw_data = data


def _point_at(tensor: TensorProto, location: str, start: int, file: IO[bytes]) -> None:
    """Refer to what was written since `start`, and pad the file for the next tensor."""
    _refer(tensor, location, start, file.tell() - start)
    file.write(_padding(file.tell()))


def _refer(tensor: TensorProto, location: str, start: int, length: int) -> None:
    _clear(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", start), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _padding(length: int) -> bytes:
    return bytes(-length % _ALIGNMENT)
