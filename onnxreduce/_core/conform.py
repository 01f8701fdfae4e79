"""Holding a value to its declared type: an option, or what a JSON file of ours has stored.

No library does this at no cost: pydantic and typeguard add 0.1 s to every start, and msgspec takes
no path or function in a union and turns `[0, 1]` into floats, which changes stored fingerprints.
"""

import numbers
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from onnxreduce._core.errors import InputError

# JSON has no such numbers, so they are stored as text.
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_fields = cache(get_type_hints)
_WORDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Callable: "a function",
    Any: "an array",
}


def conform(name: str, value: Any, kind: Any) -> Any:
    """An option as plain data: NumPy's numbers as Python's, lists as tuples, paths as strings."""
    try:
        return restored(kind, value)
    except TypeError:
        message = f"The option {name} must be {_describe(kind)}, not {reprlib.repr(value)}."
        raise InputError(message) from None


def restored(kind: Any, value: Any) -> Any:
    """The value as this type, which may be a dataclass. Raises `TypeError` if it is none."""
    base, parts = get_origin(kind) or kind, get_args(kind)
    if base in (Union, UnionType):
        for part in parts:
            with suppress(TypeError):
                return restored(part, value)
    if base is Any:
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_list = isinstance(value, Sequence | Set) and not isinstance(value, str | bytes)
    if base in (Mapping, dict) and isinstance(value, Mapping):
        return {restored(str, key): restored(parts[1], each) for key, each in value.items()}
    if is_dataclass(base) and isinstance(value, dict):
        return kind(**{key: restored(_fields(kind).get(key), each) for key, each in value.items()})
    if base in (Sequence, tuple, list) and is_list:
        return (list if base is list else tuple)(restored(parts[0], each) for each in value)
    if base is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if base is float and value in _NOT_FINITE:
        return float(value)
    if base in (bool, str, NoneType, Callable) and isinstance(value, base):
        return value
    if is_number and (base is float or (base is int and isinstance(value, int))):
        return value
    if base is Literal and value in parts:
        return value
    raise TypeError(f"{reprlib.repr(value)} is of the wrong type")


def _describe(kind: Any) -> str:
    base, parts = get_origin(kind) or kind, get_args(kind)
    if base in (Union, UnionType):
        return " or ".join(_describe(part) for part in parts if part is not NoneType)
    if base is Mapping:
        return f"a mapping from each name to {_describe(parts[1])}"
    if base is Sequence:
        return f"a list (each item {_describe(parts[0])})"
    return _WORDS[base]
