"""The inputs that a model asks for."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from onnxreduce._core.errors import InputError
from onnxreduce._graph import protos


def required_inputs(model: ModelProto) -> list[ValueInfoProto]:
    weights = protos.constant_names(model.graph)
    inputs = [each for each in model.graph.input if each.name not in weights]
    for each in inputs:
        if each.type.tensor_type.elem_type not in helper.get_all_tensor_dtypes():
            raise InputError(
                f"The input {each.name!r} is not a tensor of a known type. Sequences, maps and "
                "optionals cannot be inputs: export the model with tensor inputs."
            )
    return inputs


def dtype_of(declared: ValueInfoProto) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type))


def allows(dims: Sequence[int | str | None] | None, shape: Sequence[int]) -> bool:
    fits = (not isinstance(d, int) or d == size for d, size in zip(dims or (), shape, strict=True))
    return dims is None or (len(dims) == len(shape) and all(fits))
