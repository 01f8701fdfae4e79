"""Matching a sample to the model's inputs: by name, type and shape, and never by a guess."""

import difflib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.io_formats import LINEAR, TYPES, IOFormat
from onnxreduce._core.options import Options
from onnxreduce._core.request import Tensors
from onnxreduce._core.words import quoted
from onnxreduce._graph import protos
from onnxreduce._inputs.convert import Lossy, as_array, converted
from onnxreduce._inputs.declared import allows, dtype_of, required_inputs
from onnxreduce._inputs.given import Given
from onnxreduce._inputs.shapes import Dimensions


def without_automatic_names(
    values: dict[str, Any] | list[Any], names: Iterable[str]
) -> dict[str, Any] | list[Any]:
    """numpy.savez calls unnamed arrays arr_0, arr_1 and so on. `names` are the model's."""
    automatic = [f"arr_{index}" for index in range(len(values))]
    if isinstance(values, list) or not values or set(values) != set(automatic) - set(names):
        return values
    return [values[name] for name in automatic]


def raw_type(declared: ValueInfoProto, formats: Any) -> np.dtype:
    """As for trtexec, a raw file holds a tensor in its I/O format."""
    own = IOFormat.of((formats or {}).get(declared.name, LINEAR))
    if not own.is_linear:
        raise Lossy("it is raw bytes, which are read only in the layout chw. Save it as .npy")
    return np.dtype(TYPES[own.type].numpy) if own.type else dtype_of(declared)


class Fitter:
    """Turns a sample as the user gave it into the model's feeds, or says why it cannot."""

    def __init__(self, model: ModelProto, options: Options) -> None:
        self.inputs = {each.name: each for each in required_inputs(model)}
        self._weights = protos.constant_names(model.graph)
        self._formats = options.input_formats
        self._may_lack_some = options.fill_inputs
        dimensions = Dimensions(model)
        self._stated = dimensions.stated(options, "input_shapes")
        self._tuned_for = dimensions.stated(options, "opt_shapes")

    def fit(self, given: Given) -> Tensors:
        values = self._by_name(given)
        self._require_names(values, given.origin)
        feeds = {}
        for name, declared in self.inputs.items():
            if name not in values:
                continue
            try:
                feeds[name] = self._tensor(declared, values[name])
            except Lossy as reason:
                raise InputError(
                    f"The input {name!r} must be {_describe(declared)}, "
                    f"but in {given.origin} {reason}."
                ) from None
        return feeds

    def _by_name(self, given: Given) -> dict[str, Any]:
        if given.are_outputs:
            raise InputError(
                f"{given.origin} holds Polygraphy's outputs, which --expected takes. For --inputs, "
                "give the file from --save-inputs."
            )
        values = without_automatic_names(given.values, self.inputs)
        if isinstance(values, dict):
            return values
        how = "Name them, as in numpy.savez(file, NAME=value) or --inputs NAME:FILE."
        if len(values) != len(self.inputs):
            raise InputError(
                f"The model takes {len(self.inputs)} inputs, {quoted(list(self.inputs))}, but "
                f"{given.origin} holds {len(values)} unnamed. {how}"
            )
        named = dict(zip(self.inputs, values, strict=True))
        for one, other in () if given.ordered else itertools.combinations(named, 2):
            if self._takes(one, named[other]) and self._takes(other, named[one]):
                raise InputError(
                    f"The arrays in {given.origin} have no names, and those for {one!r} and "
                    f"{other!r} would fit either way round. {how}"
                )
        return named

    def _takes(self, name: str, value: Any) -> bool:
        try:
            self._tensor(self.inputs[name], value)
        except Lossy:
            return False
        return True

    def _require_names(self, values: dict[str, Any], origin: str) -> None:
        missing = [name for name in self.inputs if name not in values]
        extra = [name for name in values if name not in self.inputs]
        if not extra and (self._may_lack_some or not missing):
            return
        wrong = {"lacks": missing, "has": extra}
        faults = [f"{verb} {quoted(names)}" for verb, names in wrong.items() if names]
        hint = "Give exactly those." if extra else "Give all, or add --fill-inputs for random ones."
        for name in extra:
            if name in self._weights:
                hint = f"{name!r} is a weight, which TensorRT treats as a constant: leave it out."
            elif close := difflib.get_close_matches(str(name), missing, n=1):
                hint = f"Should {name!r} be {close[0]!r}?"
        raise InputError(
            f"The model takes the inputs {quoted(list(self.inputs))}, but {origin} "
            f"{' and '.join(faults)}. {hint}"
        )

    def _tensor(self, declared: ValueInfoProto, value: Any) -> np.ndarray:
        array = self._raw(declared, value) if isinstance(value, bytes) else as_array(value)
        if not allows(protos.dims(declared.type), array.shape):
            raise Lossy(f"it has the shape {list(array.shape)}")
        stated = self._stated.get(declared.name)
        if not allows(stated, array.shape):
            raise Lossy(
                f"it is {list(array.shape)}, while --input-shapes says {list(stated or ())}"
            )
        return converted(array, dtype_of(declared))

    def _raw(self, declared: ValueInfoProto, data: bytes) -> np.ndarray:
        dims: Sequence[int | str | None] | None = protos.dims(declared.type)
        for stated in (self._tuned_for, self._stated):
            if sizes := stated.get(declared.name):
                dims = [a if b is None else b for a, b in zip(dims or sizes, sizes, strict=True)]
        dtype = raw_type(declared, self._formats)
        shape = [dim for dim in dims or () if isinstance(dim, int)]
        if dtype.kind == "O":
            raise Lossy("it is raw bytes. Save strings as .npz or JSON")
        if dims is None or len(shape) != len(dims):
            raise Lossy("it is raw bytes, which have no shape. Give that with --input-shapes")
        if len(data) != (size := math.prod(shape) * dtype.itemsize):
            kind = "" if dtype == dtype_of(declared) else f" in its I/O format, {dtype.name},"
            raise Lossy(f"it has {len(data):,} bytes, where {shape}{kind} takes {size:,}")
        stored = np.uint8 if dtype.kind == "b" else dtype
        return np.frombuffer(data, stored).reshape(shape)


def _describe(declared: ValueInfoProto) -> str:
    dtype, dims = dtype_of(declared), protos.dims(declared.type)
    sizes = ", ".join(str("?" if dim is None else dim) for dim in dims or ())
    shape = "of any shape" if dims is None else f"[{sizes}]"
    return f"{'string' if dtype.kind == 'O' else dtype.name} {shape}"
