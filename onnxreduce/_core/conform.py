"""Holding a value from Python or a manifest to an option's declared type.

No library does this at no cost: pydantic and typeguard add 0.1 s to every start, and msgspec takes
no path or function in a union and turns `[0, 1]` into floats, which changes stored fingerprints.
"""

import numbers
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence, Set
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from onnxreduce._core.errors import InputError

_WORDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Callable: "a function",
}


def conform(name: str, value: Any, kind: Any) -> Any:
    """The value as plain data: NumPy's numbers as Python's, lists as tuples, paths as strings."""
    try:
        return _converted(value, kind)
    except TypeError:
        raise InputError(
            f"The option {name} must be {_describe(kind)}, not {reprlib.repr(value)}."
        ) from None


def _converted(value: Any, kind: Any) -> Any:
    base, parts = get_origin(kind) or kind, get_args(kind)
    if base in (Union, UnionType):
        for part in parts:
            try:
                return _converted(value, part)
            except TypeError:
                continue
        raise TypeError
    if hasattr(value, "tolist"):
        value = value.tolist()
    if base is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if base is Mapping and isinstance(value, Mapping):
        return {_converted(key, str): _converted(each, parts[1]) for key, each in value.items()}
    if (
        base is Sequence
        and isinstance(value, Sequence | Set)
        and not isinstance(value, str | bytes)
    ):
        return tuple(_converted(each, parts[0]) for each in value)
    if base in (int, float) and isinstance(value, numbers.Real) and not isinstance(value, bool):
        if base is float or isinstance(value, int):
            return value
    elif base in (bool, str, NoneType, Callable) and isinstance(value, base):
        return value
    raise TypeError


def _describe(kind: Any) -> str:
    base, parts = get_origin(kind) or kind, get_args(kind)
    if base in (Union, UnionType):
        return " or ".join(_describe(part) for part in parts if part is not NoneType)
    if base is Mapping:
        return f"a mapping from each name to {_describe(parts[1])}"
    if base is Sequence:
        return f"a list (each item {_describe(parts[0])})"
    return _WORDS[base]
