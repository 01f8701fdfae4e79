"""The shape of a repro, by which another model is searched for the same fault."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pattern:
    """A repro's nodes, in order, and the signature of its failure."""

    signature: str
    names: tuple[str, ...]
    kinds: tuple[tuple[object, ...], ...]
    """Each as `Node.kind` has it: the operator, and then its attributes."""
    edges: tuple[tuple[int, int], ...]
