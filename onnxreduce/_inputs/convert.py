"""A user's value in the type that the model wants. Floats may round; nothing else may change."""

import reprlib
from typing import Any

import ml_dtypes
import numpy as np


class Lossy(Exception):
    """The message says what came, and follows "but"."""


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple):
        _require_one_kind(value)
    try:
        array = np.asarray(_from_torch(value) if hasattr(value, "detach") else value)
    except Exception as error:  # A framework's tensor raises what it likes.
        raise Lossy(f"its value is no array: {str(error).rstrip('.')}") from error
    if array.dtype == object:
        odd = [each for each in array.flat if not isinstance(each, str | bytes)]
        if odd:
            # What forced NumPy's hand is more telling than the ordinary numbers beside it.
            odd.sort(key=lambda each: isinstance(each, int | float) and abs(each) < 2**64)
            raise Lossy(f"it holds the Python object {reprlib.repr(odd[0])}")
    return array


def _from_torch(tensor: Any) -> Any:
    """It may be on a GPU, be part of a graph, or have a type that NumPy lacks."""
    tensor = tensor.detach().cpu()
    is_foreign = str(tensor.dtype).startswith(("torch.bfloat", "torch.float8"))
    return (tensor.float() if is_foreign else tensor).numpy()


def converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Always a copy, in C order and this machine's byte order."""
    if array.dtype == dtype and dtype.kind != "O":
        return array.copy(order="C")
    is_text = array.dtype.kind in "OSU"
    if is_text != (dtype.kind == "O") and array.size:
        raise Lossy(f"it holds {'text' if is_text else array.dtype.name}")
    if dtype.kind == "O":
        return _strings(array)
    is_foreign = dtype.type.__module__ == "ml_dtypes"
    is_same_width = array.itemsize == dtype.itemsize
    if array.dtype.type is np.void and not array.dtype.names and is_foreign and is_same_width:
        # That is how NumPy saves BF16 and its kin.
        return array.copy(order="C").view(dtype)
    if array.dtype.kind == "u" and is_foreign and is_same_width and _is_float(dtype):
        raise Lossy(f"it is {array.dtype.name}, which may be values or bits. Save it as float32")
    if array.dtype.type.__module__ == "ml_dtypes":
        array = array.astype(np.float32)
    if array.size and array.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        raise Lossy(f"it is {array.dtype.name}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        back = result.astype(array.dtype) if is_foreign or dtype.kind != "c" else result
        if _is_float(dtype) and _is_float(array.dtype):
            lost = (np.isfinite(array) != np.isfinite(back)) | (np.isnan(array) != np.isnan(back))
            if is_foreign:
                # Some of these have no infinity, and saturate.
                lost |= np.isfinite(array) & (np.abs(array) > limits(dtype)[1])
        else:
            # A wrapped integer can come back intact, with the wrong sign on the way.
            lost = (back != array) | ((result.real < 0) != (array < 0))
    if lost.any():
        index = tuple(map(int, np.argwhere(lost)[0]))
        raise Lossy(
            f"its value {array[index]} at {list(index)} ({array.dtype.name}) "
            f"would become {result[index]}"
        )
    return result


def limits(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind == "b":
        return 0, 1
    describe: Any = ml_dtypes.finfo if _is_float(dtype) else ml_dtypes.iinfo
    number = float if _is_float(dtype) else int
    return number(describe(dtype).min), number(describe(dtype).max)


def _is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name or dtype.kind == "c"


def _strings(array: np.ndarray) -> np.ndarray:
    try:
        words = [each.decode() if isinstance(each, bytes) else str(each) for each in array.flat]
    except UnicodeError:
        raise Lossy("its text is not UTF-8") from None
    return np.array(words, object).reshape(array.shape)


def _require_one_kind(nested: Any) -> None:
    """NumPy would quietly turn 1 beside "a" into text, and 2**53 + 1 beside 0.5 into a float."""
    level, kinds, has_wide_integer = [nested], set(), False
    while level:
        leaves = [each for each in level if not isinstance(each, list | tuple)]
        kinds |= set(map(type, leaves))
        has_wide_integer |= any(type(each) is int and abs(each) > 2**53 for each in leaves)
        level = [item for each in level if isinstance(each, list | tuple) for item in each]
    if str in kinds and not kinds.isdisjoint((int, float, bool)):
        raise Lossy("it mixes text and numbers")
    if has_wide_integer and float in kinds:
        raise Lossy("it mixes fractions with integers too large for a float")
