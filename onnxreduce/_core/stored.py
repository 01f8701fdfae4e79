"""Tells stored data that is damaged as it is read, and not when a field comes to be used."""

from dataclasses import fields, is_dataclass
from typing import TypeVar

_T = TypeVar("_T")
_NUMBER = (int, float)
# By annotation. JSON does not keep 1 and 1.0 apart.
_PLAIN: dict[str, type | tuple[type, ...]] = {"str": str, "int": _NUMBER, "float": _NUMBER}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def checked(value: _T) -> _T:
    """Raises TypeError if a dataclass in it has something else for a text or a number."""
    if isinstance(value, list | tuple):
        for each in value:
            checked(each)
    elif is_dataclass(value):
        for field in fields(value):
            found = checked(getattr(value, field.name))
            name, _, rest = str(getattr(field.type, "__name__", field.type)).partition(" | ")
            is_unset = found is None and rest == "None"
            is_spelt = name == "float" and found in _NOT_FINITE
            if name in _PLAIN and not (is_unset or is_spelt or isinstance(found, _PLAIN[name])):
                raise TypeError(f"{field.name} is {found!r}")
    return value
