"""Other names for the model's tensors and nodes, in sentences that we wrote."""

import re
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar, cast

from onnxreduce._core.results import Diagnosis

T = TypeVar("T")


def mentioned(text: str, names: Mapping[str, str] | set[str]) -> list[str]:
    """In the order of the text. Our sentences always quote a name, as `repr` does."""
    return sorted((each for each in names if repr(each) in text), key=lambda e: text.find(repr(e)))


def in_text(text: str, names: Mapping[str, str]) -> str:
    new = {repr(old): repr(names[old]) for old in mentioned(text, names)}
    # All at once, since a new name may equal another old one.
    pattern = "|".join(map(re.escape, sorted(new, key=len, reverse=True)))
    return re.sub(pattern, lambda match: new[match[0]], text) if new else text


def in_diagnosis(diagnosis: Diagnosis, names: Mapping[str, str]) -> Diagnosis:
    def renamed(field: str, text: str) -> str:
        return names.get(text, text) if field in ("data", "fusions") else in_text(text, names)

    return with_texts(diagnosis, renamed)


def with_texts(value: T, change: Callable[[str, str], str], field: str = "") -> T:
    """A result in which `change` has had every string, with the name of the field it is in."""
    own: Any = value
    if is_dataclass(own) and not isinstance(own, type):
        own = replace(own, **{name: with_texts(e, change, name) for name, e in vars(own).items()})
    elif isinstance(own, dict):
        own = {key: with_texts(each, change, field) for key, each in own.items()}
    elif isinstance(own, list | tuple):
        own = type(own)(with_texts(each, change, field) for each in own)
    return cast(T, change(field, own) if isinstance(own, str) else own)
