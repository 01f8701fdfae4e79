"""The sizes of dynamic dimensions: those that the user states, and guesses for the rest."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from onnx import ModelProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options, Shapes
from onnxreduce._core.settings import flag_of
from onnxreduce._core.words import count, quoted
from onnxreduce._graph import protos
from onnxreduce._inputs.declared import allows, required_inputs

Axis = tuple[str, int]
"""An input's name, and one of its axes."""
Stated = dict[str, list[int | None]]
"""By input, with None for a size that is left open."""

_SHORT, _IMAGE_SIDE = 16, 224
_SEQUENCE = re.compile(r"seq|len|time|token|phoneme|frame|sample", re.I)
_CACHE = re.compile(r"past|present|cache|(?<![a-z])(kv?|v|key|value)(?![a-z])", re.I)
_CHANNELS = (1, 3, 4)
_MOST_SHAPES = 4


class Dimensions:
    """The shapes that a model declares for its inputs, and which of their sizes go together."""

    def __init__(self, model: ModelProto) -> None:
        self._declared = {each.name: protos.dims(each.type) for each in required_inputs(model)}
        self._dynamic = {
            (name, axis): dim
            for name, dims in self._declared.items()
            for axis, dim in enumerate(dims or ())
            if not isinstance(dim, int)
        }
        self._first: dict[str, Axis] = {}
        for place, dim in self._dynamic.items():
            if dim:
                self._first.setdefault(dim, place)
        self._caches = [place for place in self._dynamic if self._is_cached_length(model, place)]
        self._sums = dict(self._written_sums()) | dict(self._mask_lengths())

    def stated(self, options: Options, option: str) -> Stated:
        """An input's own shape comes before the size of a dimension."""
        shapes: Shapes = getattr(options, option)
        stated: Stated = {}
        for name, shape in shapes.items():
            self._require_fitting(flag_of(option), name, shape)
            if name in self._declared:
                stated[name] = list(shape)
        for (name, axis), dim in self._dynamic.items():
            if dim in shapes and dim not in self._declared and name not in shapes:
                stated.setdefault(name, [None] * self._rank(name))[axis] = shapes[dim or ""][0]
        return stated

    def guessed(self, options: Options, batch: int = 1) -> dict[str, list[int]]:
        """Every input's shape. `batch` is for a first axis that nothing states."""
        sizes = self._stated_sizes(options)
        for name, dims in self._declared.items():
            if dims is None and not any(name in each for each in self._all_stated(options)):
                raise InputError(f"The input {name!r} has no shape. Give one with --input-shapes.")
        symbols = {dim: sizes[at] for at, dim in self._dynamic.items() if dim and at in sizes}
        for place, dim in sorted(self._dynamic.items(), key=lambda each: each[0] in self._sums):
            if place not in sizes:
                terms = self._sums.get(place, ())
                usual = sum(e if isinstance(e, int) else sizes.get(e, _SHORT) for e in terms)
                usual = usual if terms else self._usual(place, batch)
                sizes[place] = symbols.setdefault(dim, usual) if dim else usual
        shapes = {name: dict(enumerate(dims or ())) for name, dims in self._declared.items()}
        for (name, axis), size in sizes.items():
            shapes[name][axis] = size
        return {name: [int(size or 0) for size in each.values()] for name, each in shapes.items()}

    def note_on_guesses(self, options: Options) -> str:
        """Empty if every size is declared or stated."""
        sizes, shapes = self._stated_sizes(options), self.guessed(options)
        known = {dim for place, dim in self._dynamic.items() if dim and place in sizes}
        settled = sizes.keys() | self._sums.keys()
        guesses = {at: e for at, e in self._dynamic.items() if at not in settled and e not in known}
        if not guesses:
            return ""
        alike: dict[str, list[str]] = {}
        for name in dict.fromkeys(name for name, _ in self._dynamic):
            alike.setdefault(str(shapes[name]), []).append(name)
        parts = [f"{shape} for {quoted(names, 2)}" for shape, names in alike.items()]
        rest = parts[_MOST_SHAPES:]
        parts[_MOST_SHAPES:] = [f"and {count(len(rest), 'more shape')}"] if rest else []
        symbols = list(dict.fromkeys(filter(None, guesses.values())))
        by_name = f", by input or by dimension ({quoted(symbols)})" if symbols else ""
        return f"Sizes were guessed, giving {'; '.join(parts)}. --input-shapes sets them{by_name}."

    def completed(self, stated: Stated, usual: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
        """With the `usual` size wherever none is stated. A sum of sizes moves with its terms."""
        shapes = {name: list(shape) for name, shape in usual.items()}
        sizes = dict(_sizes_in(stated))
        for (name, axis), size in sizes.items():
            shapes[name][axis] = size
        for (name, axis), terms in self._sums.items():
            if name in shapes and (name, axis) not in sizes:
                places = (e for e in terms if not isinstance(e, int) and e[0] in shapes)
                shapes[name][axis] += sum(shapes[n][i] - usual[n][i] for n, i in places)
        return shapes

    def resized(
        self, shapes: Shapes, resize: Callable[[int], int], is_chosen: Callable[[int], bool]
    ) -> Shapes:
        """With another size for each dynamic dimension whose axis is chosen."""
        stated: Stated = {name: [None] * len(shape) for name, shape in shapes.items()}
        for (name, axis), dim in self._dynamic.items():
            first_axis = self._first[dim][1] if dim else axis
            if name in shapes and (name, axis) not in self._sums and is_chosen(first_axis):
                stated[name][axis] = resize(shapes[name][axis])
        return self.completed(stated, shapes)

    def by_dimension(self, shapes: Shapes) -> dict[str, int]:
        """The size of each named dimension that is no sum of others."""
        places = self._first.items()
        return {dim: shapes[at[0]][at[1]] for dim, at in places if at not in self._sums}

    def _all_stated(self, options: Options) -> list[Stated]:
        """The later ones decide a sample's shape."""
        order = ("min_shapes", "max_shapes", "opt_shapes", "input_shapes")
        return [self.stated(options, option) for option in order]

    def _stated_sizes(self, options: Options) -> dict[Axis, int]:
        return {at: size for each in self._all_stated(options) for at, size in _sizes_in(each)}

    def _require_fitting(self, flag: str, name: str, shape: Sequence[int]) -> None:
        if name in self._declared:
            if min(shape, default=0) < 0 or not allows(self._declared[name], shape):
                raise InputError(
                    f"{flag} gives {name!r} {list(shape)}, but the model has "
                    f"{self._declared[name]}."
                )
        elif name not in self._first:
            dims = f", and their dimensions {quoted(list(self._first))}" if self._first else ""
            raise InputError(
                f"{flag} names {name!r}, but the inputs are {quoted(list(self._declared))}{dims}."
            )
        elif len(shape) != 1 or shape[0] < 0:
            raise InputError(f"{flag} gives the dimension {name!r} {list(shape)}. Give one size.")

    def _rank(self, name: str) -> int:
        return len(self._declared[name] or ())

    def _usual(self, place: Axis, batch: int) -> int:
        name, axis = place
        dims = self._declared[name] or []
        if _SEQUENCE.search(self._dynamic[place] or "") or place in self._caches:
            return _SHORT
        if axis == 0:
            return batch
        is_channels_last = dims[-1] in _CHANNELS and not isinstance(dims[1], int)
        is_image = len(dims) == 4 and not _CACHE.search(name)
        return _IMAGE_SIDE if is_image and axis > 1 - is_channels_last else _SHORT

    def _is_cached_length(self, model: ModelProto, place: Axis) -> bool:
        """Whether a KV cache grows along this axis, going by its name or by a Concat."""
        name, axis = place
        rank = self._rank(name)
        if rank < 4 or axis != rank - 2 or (name, rank - 1) in self._dynamic:
            return False
        joins = (n for n in model.graph.node if n.op_type == "Concat" and name in n.input)
        axes = (protos.attribute(node, "axis", 0) % rank for node in joins)
        return bool(_CACHE.search(name)) or axis in axes

    def _written_sums(self) -> Iterator[tuple[Axis, list[Axis | int]]]:
        """Exporters name a dimension `past + 1`, or `s31 + s70`."""
        for place, dim in self._dynamic.items():
            words = [each.strip() for each in (dim or "").split("+")]
            if len(words) > 1 and all(each.isdecimal() or each in self._first for each in words):
                yield place, [int(e) if e.isdecimal() else self._first[e] for e in words]

    def _mask_lengths(self) -> Iterator[tuple[Axis, list[Axis | int]]]:
        """A decoder's mask covers the cache and the new tokens, whatever its length is called."""
        own = [name for name in self._declared if "encoder" not in name]
        masks = [name for name in own if "mask" in name.lower() and self._rank(name) > 1]
        tokens = next((n for n in own if n not in masks and self._rank(n) in (2, 3)), None)
        past = next((place for place in self._caches if place[0] in own), None)
        if tokens is None or past is None:
            return
        length = (self._declared[tokens] or [])[1]
        shared = {dim for (name, _), dim in self._dynamic.items() if dim and name not in masks}
        for place in ((name, self._rank(name) - 1) for name in masks):
            if place in self._dynamic and self._dynamic[place] not in shared:
                yield place, [past, length if isinstance(length, int) else (tokens, 1)]


def _sizes_in(stated: Stated) -> Iterator[tuple[Axis, int]]:
    for name, shape in stated.items():
        yield from (((name, axis), size) for axis, size in enumerate(shape) if size is not None)
