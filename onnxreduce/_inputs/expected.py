"""--expected: outputs that the user has saved, matched to the model's tensors."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options
from onnxreduce._core.request import Tensors
from onnxreduce._core.words import count
from onnxreduce._graph import protos
from onnxreduce._inputs.convert import Lossy, as_array, converted
from onnxreduce._inputs.declared import dtype_of
from onnxreduce._inputs.fit import raw_type, without_automatic_names
from onnxreduce._inputs.given import Given
from onnxreduce._inputs.paths import read_paths
from onnxreduce._inputs.samples import Samples, input_paths, words_in


def expected_paths(options: Options) -> list[Path]:
    with _errors_of_expected():
        return input_paths(options.expected)


def load_expected(
    model: ModelProto, samples: Samples, options: Options
) -> tuple[list[Tensors], list[str]]:
    """For each sample, its outputs and any inner tensors; and any notes."""
    if samples.generated:
        raise InputError(
            "--expected needs the inputs that those outputs came from. Give them with --inputs; "
            "Polygraphy writes them with --save-inputs."
        )
    outputs = {each.name: each for each in model.graph.output}
    with _errors_of_expected():
        read = itertools.chain(
            (Given("expected", dict(each)) for each in options.expected_in_memory),
            read_paths(words_in(options.expected), list(outputs), "output"),
        )
        saved = list(itertools.islice(read, options.iterations))
    if len(saved) != len(samples.feeds):
        raise InputError(
            f"--expected holds {count(len(saved), 'sample')}, and the inputs hold "
            f"{len(samples.feeds)}. Give the outputs of each."
        )
    known = protos.defined_names(model.graph)
    by_sample = [_by_name(each, outputs, options) for each in saved]
    wanted = options.outputs or list(outputs)
    if any(each.keys().isdisjoint(wanted) for each in by_sample):
        raise InputError(f"--expected has none of the --outputs, {list(wanted)}. Save those.")
    notes = []
    if missing := [name for name in wanted if any(name not in each for each in by_sample)]:
        notes.append(f"Not compared with --expected, which lacks {missing}.")
    if unknown := {name for each in by_sample for name in each} - known:
        names = count(len(unknown), "name")
        notes.append(f"Not compared: {names} in --expected that the model lacks.")
    return [{n: v for n, v in each.items() if n in known} for each in by_sample], notes


@contextlib.contextmanager
def _errors_of_expected() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"--expected takes the same files as --inputs. {error}") from error


def _by_name(given: Given, outputs: dict[str, ValueInfoProto], options: Options) -> Tensors:
    values = without_automatic_names(given.values, outputs)
    if isinstance(values, list):
        if len(values) != len(outputs):
            raise InputError(
                f"The model has the outputs {list(outputs)}, but {given.origin} holds "
                f"{len(values)} unnamed. Name them, as in numpy.savez(file, NAME=value)."
            )
        values = dict(zip(outputs, values, strict=True))
    if values.keys().isdisjoint(outputs):
        raise InputError(
            f"The model has the outputs {list(outputs)}, and {given.origin} has none of them, but "
            f"{list(values)[:8]}. Save them under the model's names."
        )
    arrays = {}
    for name, value in values.items():
        try:
            arrays[name] = _array(value, outputs.get(name), options)
        except Lossy as reason:
            raise InputError(
                f"{name!r} should be a tensor, but in {given.origin} {reason}."
            ) from None
    return arrays


def _array(value: Any, declared: ValueInfoProto | None, options: Options) -> np.ndarray:
    """It keeps its own type: FP32 from PyTorch is the better measure of an FP16 output."""
    is_typed = declared is not None and bool(declared.type.tensor_type.elem_type)
    if isinstance(value, bytes):
        dims = protos.dims(declared.type) if declared and is_typed else None
        shape = [dim if isinstance(dim, int) else -1 for dim in dims or ()]
        if declared is None or dims is None or shape.count(-1) > 1:
            raise Lossy("it is raw bytes, for which the model declares no shape. Save it as .npy")
        dtype = raw_type(declared, options.output_formats)
        size = abs(math.prod(shape)) * dtype.itemsize
        if not size or len(value) % size or (-1 not in shape and len(value) != size):
            raise Lossy(f"it has {len(value):,} bytes, which do not fit {dims}")
        return np.frombuffer(value, dtype).reshape(shape)
    array = as_array(value)
    is_text = array.dtype.kind in "OSU"
    if array.dtype.kind not in "biufOSUV":
        raise Lossy(f"it is {array.dtype.name}")
    is_void = array.dtype.type is np.void
    if declared and is_typed and (is_void or is_text != (dtype_of(declared).kind == "O")):
        return converted(array, dtype_of(declared))
    if is_void:
        raise Lossy("it is of a type that NumPy does not know. Save it as float32")
    return array
