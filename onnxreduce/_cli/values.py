"""Flags' text, turned into values."""

import os
import re
from collections.abc import Callable
from typing import Any

from onnxreduce._core.builder_names import HARDWARE_LEVELS, TILING_LEVELS
from onnxreduce._core.errors import InputError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MEBIBYTES = {"b": 2**-20, "k": 2**-10, "": 1, "m": 1, "g": 2**10}
_NUMBER = r"\d+(?:\.\d+)?"
_SHAPE = r"\[ *(?:\d+ *, *)*(?:\d+ *)?\]|\d+(?:x\d+)*|scalar"
_LIST_ITEM = re.compile(r"""(?:'[^']*'|"[^"]*"|\[[^\]]*\]|[^,])+""")


def duration(flag: str, text: str) -> float:
    if not re.fullmatch(rf"(?:{_NUMBER}[smhd])*(?:{_NUMBER}[smhd]?)", text.lower()):
        raise InputError(f"{flag} takes a time such as 90s, 20m or 1h30m, not {text!r}.")
    parts = re.findall(rf"({_NUMBER})([smhd]?)", text.lower())
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def mebibytes(flag: str, text: str) -> int:
    if others := [each for each in re.findall(r"(\w+):", text) if each.lower() != "workspace"]:
        raise InputError(
            f"The memory pool {others[0]} cannot be set, only workspace. Leave it out."
        )
    match = re.fullmatch(rf"(?:workspace:)?({_NUMBER})\s*([bkmg]?)(?:i?b)?", text.lower())
    if match is None:
        raise InputError(f"{flag} takes a size such as 512M or 2G, not {text!r}.")
    if 0 < (size := float(match[1]) * _MEBIBYTES[match[2]]) < 1:
        raise InputError(f"{flag} takes 0, or at least 1 MiB, not {text!r}.")
    return round(size)


def words(flag: str, items: list[str]) -> list[str]:
    """A comma outside brackets and quotes starts the next one, as in trtexec."""
    return [word for item in items for word in _LIST_ITEM.findall(item) or [item]]


def types_by_layer(flag: str, items: list[str]) -> dict[str, str]:
    if "" in (types := words_by_name(flag, words(flag, items))):
        raise InputError(f"{flag} takes LAYER:TYPE, such as conv1:fp32, not {types['']!r}.")
    return types


def integers_by_name(flag: str, items: list[str]) -> dict[str, list[int]]:
    by_name = words_by_name(flag, words(flag, items))
    for name, word in by_name.items():
        if not (name and re.fullmatch(r"\[?-?\d+(?:(?:x|, *)-?\d+)*\]?", word)):
            raise InputError(f"{flag} takes NAME:2 or NAME:[1,64], not {items}.")
    return {name: list(map(int, re.findall(r"-?\d+", word))) for name, word in by_name.items()}


def hardware_level(flag: str, text: str) -> str:
    """In trtexec's spelling or in Polygraphy's."""
    names = {e.lower(): own for own, theirs in HARDWARE_LEVELS.items() for e in (own, theirs)}
    return names.get(text.lower(), text)


def tiling_level(flag: str, text: str) -> int:
    if text.upper() in TILING_LEVELS:
        return TILING_LEVELS.index(text.upper())
    if not text.isdecimal():
        raise InputError(
            f"{flag} takes 0 to 3, or one of {', '.join(TILING_LEVELS)}, not {text!r}."
        )
    return int(text)


FOR_SETTINGS: dict[str, Callable[[str, Any], Any]] = {
    "workspace": mebibytes,
    "tactic_sources": words,
    "preview": words,
    "input_formats": words,
    "output_formats": words,
    "hardware_compatibility": hardware_level,
    "tiling_level": tiling_level,
    "min_values": integers_by_name,
    "max_values": integers_by_name,
    "layer_precisions": types_by_layer,
    "layer_output_types": types_by_layer,
}


def integers(flag: str, text: str) -> list[int]:
    if not re.fullmatch(r"\d+(,\d+)*", text):
        raise InputError(f"{flag} takes numbers such as 0 or 0,1, not {text!r}.")
    return [int(each) for each in text.split(",")]


def words_by_name(flag: str, items: list[str]) -> dict[str, str]:
    """NAME:word, split at the last colon. A word with no name goes under ""."""
    by_name: dict[str, str] = {}
    for name, _, word in (item.rpartition(":") for item in items):
        # trtexec wants quotes around a name with a colon.
        name = re.sub(r"""^(['"])(.*)\1$""", r"\2", name)
        if by_name.setdefault(name, word) != word:
            whom = f" for {name!r}" if name else ""
            raise InputError(f"{flag} has two values{whom}, {by_name[name]} and {word}. Give one.")
    return by_name


def numbers_by_name(flag: str, items: list[str]) -> dict[str, float]:
    try:
        return {name: float(word) for name, word in words_by_name(flag, items).items()}
    except ValueError:
        raise InputError(f"{flag} takes a number or NAME:number, not {items}.") from None


def ranges_by_name(flag: str, items: list[str]) -> dict[str, list[float]]:
    try:
        ranges = words_by_name(flag, items).items()
        return {name: list(map(_number, word.strip("[]()").split(","))) for name, word in ranges}
    except ValueError:
        raise InputError(f"{flag} takes [0,1] or NAME:[0,1], not {items}.") from None


def shapes(flag: str, items: list[str]) -> dict[str, list[int]]:
    pairs = [re.sub(r"=(\d+)$", r":\1", each) for each in words(flag, items)]
    pairs = [re.sub(r":$", ":scalar", each) for each in pairs]
    for pair in pairs:
        if not re.fullmatch(rf".+:(?:{_SHAPE})", pair):
            raise InputError(
                f"{flag} takes NAME:[1,3,224,224], NAME:1x3x224x224 or DIMENSION=2, not {pair!r}."
            )
    by_name = words_by_name(flag, pairs).items()
    return {name: [int(size) for size in re.findall(r"\d+", shape)] for name, shape in by_name}


def one_or_several(flag: str, items: list[str]) -> Any:
    return items[0] if len(items) == 1 else items


def command(flag: str, words: list[str]) -> str | list[str]:
    """One word is a whole command line, unless it names a program with a space in its path."""
    is_line = len(words) == 1 and not (" " in words[0] and os.path.isfile(words[0]))
    return words[0] if is_line else words


def _number(text: str) -> float:
    try:
        return int(text)
    except ValueError:
        return float(text)
