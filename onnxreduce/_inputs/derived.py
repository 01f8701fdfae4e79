"""Further inputs, made from a sample: other sizes, other values, larger ones and masked rows."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxreduce._core.options import Shapes
from onnxreduce._core.request import Tensors
from onnxreduce._core.thresholds import HEADROOM
from onnxreduce._graph.case import Case
from onnxreduce._graph.randomness import Draws
from onnxreduce._inputs.given import require_size
from onnxreduce._inputs.shapes import Dimensions

Kind = Literal["size", "other values", "shuffled", "mirrored", "larger", "masked", "drawn"]

_MOST_BYTES = 1 << 30
_MOST_SWITCHES = 8
# A list of integers this short may be a shape, an axis or a switch.
_SHORT_LIST = 64
# A mask that is added to scores holds 0, and a value below this.
_MASKING = -1e3


@dataclass(frozen=True, eq=False, kw_only=True)
class Derived(Case):
    """A model on inputs that the user never gave."""

    base: Case
    """The sample that they were made from."""
    kind: Kind


@dataclass(frozen=True, eq=False, kw_only=True)
class Drawn(Derived):
    """A sample with its random nodes cut out, so that what they feed can be compared."""

    draws: Draws


class Proposal(NamedTuple):
    """One further input. Each of its `attempts` is tamer than the one before."""

    kind: Kind
    description: str
    attempts: list[Callable[[], Tensors]]


class Derivation:
    """Proposes inputs for one sample. They are seeded, and leave the `frozen` inputs alone."""

    def __init__(self, sample: Case, frozen: Collection[str], seed: int) -> None:
        self._sample, self._seed = sample, seed
        self._free = {
            name: value
            for name, value in sample.feeds.items()
            if name not in frozen and isinstance(value, np.ndarray)
        }
        self.shapes = {name: value.shape for name, value in self._free.items()}

    def corners(self) -> list[Shapes]:
        """The profile's min, opt and max."""
        ranges = {n: each for n, each in self._sample.profile.items() if n in self._free}
        return [self.shapes | {n: each[at] for n, each in ranges.items()} for at in range(3)]

    def other_sizes(self) -> Iterator[list[Shapes]]:
        """Each with its fallbacks: one inside the profile, or with none a larger and a smaller."""
        if self._sample.profile:
            low, best, high = self.corners()
            yield [{n: tuple(map(_between, low[n], best[n], high[n])) for n in self.shapes}]
            return
        dimensions = Dimensions(self._sample.model)
        for resize in (lambda size: max(2, 2 * size), lambda size: size // 2 or 3):
            some_axes = (lambda axis: True, lambda axis: axis > 0, lambda axis: axis == 0)
            yield [dimensions.resized(self.shapes, resize, each) for each in some_axes]

    def at(self, shapes: Shapes) -> list[Callable[[], Tensors]]:
        """The sample's values repeated or cut off, and first of all varied too."""

        def resized(is_varied: bool) -> Tensors:
            sizes = (np.prod(shapes[n], dtype=float) * e.itemsize for n, e in self._free.items())
            require_size("The inputs", int(sum(sizes)), _MOST_BYTES)
            feeds = {name: _repeated(value, shapes[name]) for name, value in self._free.items()}
            return self._each(_varied, feeds) if is_varied else self._sample.feeds | feeds

        return [partial(resized, True), partial(resized, False)]

    def other_values(self) -> Iterator[Proposal]:
        def by(*rules: Callable[..., Any]) -> list[Callable[[], Tensors]]:
            return [partial(self._each, rule, self._free) for rule in rules]

        yield Proposal("other values", "other values", by(_varied, _scaled_a_little))
        yield Proposal("shuffled", "the same values in another order", by(_shuffled))
        yield Proposal("mirrored", "the values with their signs flipped", by(_mirrored))
        larger = by(partial(_times, HEADROOM), partial(_times, 2))
        yield Proposal("larger", f"values up to {HEADROOM} times as large", larger)
        # Some masks are 0 where a position is masked, and some are not.
        yield Proposal("masked", "a row of 0 in each mask", by(partial(_with_a_row, False)))
        yield Proposal("masked", "a row with no 0 in each mask", by(partial(_with_a_row, True)))
        switches = [name for name, value in self._free.items() if _is_a_switch(value)]
        for name in switches[:_MOST_SWITCHES]:
            yield Proposal(
                "other values", f"{name!r} switched over", [partial(self._switched, name)]
            )

    def _switched(self, name: str) -> Tensors:
        value = self._free[name]
        return self._sample.feeds | {name: np.asarray(value == 0, value.dtype)}

    def _each(self, rule: Callable[..., Any], feeds: Tensors) -> Tensors:
        random = np.random.default_rng(self._seed)
        changed = {
            name: np.asarray(rule(value, random)).astype(value.dtype, order="C")
            for name, value in feeds.items()
            if _holds_data(value)
        }
        return self._sample.feeds | feeds | changed


def is_binary(value: np.ndarray) -> bool:
    return bool(((value == 0) | (value == 1)).all())


def is_whole(value: np.ndarray) -> bool:
    return not _is_float(value) or bool((np.floor(value) == value).all())


def _is_float(value: np.ndarray) -> bool:
    return "float" in value.dtype.name


def _holds_data(value: np.ndarray) -> bool:
    if not value.size or value.dtype.kind in "OSUc":
        return False
    return _is_float(value) or value.ndim > 1 or value.size > _SHORT_LIST


def _is_a_switch(value: np.ndarray) -> bool:
    """One integer that is 0 or 1 is more often a size or an axis."""
    return value.size == 1 and (value.dtype == bool or (_is_float(value) and is_binary(value)))


def _mask_level(value: np.ndarray) -> float | None:
    """If the input may be a mask, the value that it holds beside 0."""
    if is_binary(value):
        return 1
    low = value.min()
    return float(low) if low < _MASKING and ((value == 0) | (value == low)).all() else None


def _between(low: int, best: int, high: int) -> int:
    return (low + best) // 2 if best - low > high - best else (best + high) // 2


def _repeated(value: np.ndarray, shape: Any) -> np.ndarray:
    if not value.size:
        return np.zeros(shape, value.dtype)
    for axis, size in enumerate(shape):
        if size != value.shape[axis]:
            value = np.take(value, np.arange(size), axis, mode="wrap")
    return value


def _varied(value: np.ndarray, random: np.random.Generator) -> Any:
    """An input of only zeros or only ones hides most faults, so it gets both."""
    if not (value.ndim and is_binary(value) and value.min() == value.max()):
        return _scaled_a_little(value, random)
    mixed = random.integers(0, 2, value.shape).astype(value.dtype)
    mixed[..., 0] = value[..., 0]  # If it is a mask, no row is masked throughout.
    return mixed


def _scaled_a_little(value: np.ndarray, random: np.random.Generator) -> Any:
    """Towards zero, so that an id stays within its table. Whole numbers stay whole."""
    if _mask_level(value) is not None:
        return value
    scaled = value.astype(np.float64) * random.uniform(0.5, 1, value.shape)
    return np.round(scaled) if is_whole(value) else scaled


def _shuffled(value: np.ndarray, random: np.random.Generator) -> Any:
    if _mask_level(value) is not None:
        return value
    return random.permutation(value.reshape(-1)).reshape(value.shape)


def _mirrored(value: np.ndarray, _: object) -> Any:
    """A small sample may happen to have its large values all on one side."""
    return -value if _is_float(value) and (value > 0).any() and (value < 0).any() else value


def _times(factor: int, value: np.ndarray, _: object) -> Any:
    if not _is_float(value) or _mask_level(value) is not None:
        return value
    with np.errstate(over="ignore"):
        larger = value * value.dtype.type(factor)
    return np.where(np.isfinite(larger), larger, value)


def _with_a_row(is_set: bool, value: np.ndarray, _: object) -> Any:
    if not value.ndim or (level := _mask_level(value)) is None:
        return value
    masked = value.copy()
    masked[0 if value.ndim > 1 else ...] = level if is_set else 0
    return masked
