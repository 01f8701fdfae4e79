"""Names with wildcards, in which `*` stands for any text."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """A pattern that is itself one of the names matches only that one."""
    if pattern in names or "*" not in pattern:
        return [pattern] if pattern in names else []
    return sorted(filter(re.compile(re.escape(pattern).replace(r"\*", ".*")).fullmatch, names))


def spelled_out(by_pattern: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    """With names in place of patterns. A name of its own comes first, then the longest pattern."""
    patterns = sorted(by_pattern.items(), key=lambda each: (len(each[0]), each[0]))
    matched = {name: value for pattern, value in patterns for name in matching(pattern, names)}
    return matched | {name: value for name, value in by_pattern.items() if name in names}
