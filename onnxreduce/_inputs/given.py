"""A sample as the user gave it, and how much of that we take."""

from dataclasses import dataclass
from typing import Any

from onnxreduce._core.errors import InputError

MOST_BYTES = 16 << 30


@dataclass(frozen=True)
class Given:
    origin: str
    """Where it came from, for messages."""
    values: dict[str, Any] | list[Any]
    """By name, or unnamed. A value is anything that NumPy takes, or `bytes` with no header."""
    ordered: bool = False
    """The format itself says that unnamed values follow the order of the model's inputs."""
    are_outputs: bool = False


def require_size(what: str, size: int, limit: int = MOST_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB, and the limit is {limit >> 30} GiB. "
            "Use smaller inputs, or fewer."
        )


def by_unique_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"it gives {name!r} twice")
        values[name] = value
    return values
