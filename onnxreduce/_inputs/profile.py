"""The optimisation profile: the range of shapes that each dynamic input is built for."""

from collections.abc import Mapping, Sequence

from onnx import ModelProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options
from onnxreduce._core.request import ShapeRange, Tensors
from onnxreduce._core.settings import TRT
from onnxreduce._graph import protos
from onnxreduce._inputs.shapes import Dimensions


def _require_equal_symbols(
    model: ModelProto, shapes: Mapping[str, Sequence[int]], options: Options, where: str
) -> None:
    """TensorRT holds dimensions of one name to one size, and would be blamed for saying so."""
    if options.target != TRT or options.check is not None:
        return
    first: dict[str, tuple[str, int]] = {}
    for each in model.graph.input:
        for dim, size in zip(protos.dims(each.type) or (), shapes.get(each.name, ()), strict=False):
            if isinstance(dim, str) and first.setdefault(dim, (each.name, size))[1] != size:
                raise InputError(
                    f"The dimension {dim!r} must have one size, but {where} it is {first[dim][1]} "
                    f"for {first[dim][0]!r} and {size} for {each.name!r}. Make them equal, or "
                    "give the dimensions different names in the model."
                )


def check_profile(model: ModelProto, feeds: Tensors, options: Options) -> None:
    shapes = {name: value.shape for name, value in feeds.items()}
    _require_equal_symbols(model, shapes, options, "in the sample")
    profile = profile_for(model, feeds, options)
    for index, bound in enumerate(ShapeRange._fields):
        corner = shapes | {name: each[index] for name, each in profile.items()}
        where = f"under --{bound}-shapes (by default, the sample's shape)"
        _require_equal_symbols(model, corner, options, where)


def profile_for(model: ModelProto, feeds: Tensors, options: Options) -> dict[str, ShapeRange]:
    """Only inputs with a true range. A size that is not given is the sample's own."""
    dimensions = Dimensions(model)
    own = {name: list(value.shape) for name, value in feeds.items()}
    stated = {bound: dimensions.stated(options, f"{bound}_shapes") for bound in ShapeRange._fields}
    for name, shape in (item for each in stated.values() for item in each.items()):
        if len(shape) != len(own[name]):
            raise InputError(
                f"The profile gives {name!r} {shape}, but its value has the shape {own[name]}."
            )
    best = dimensions.completed(stated["opt"], own)
    low, high = (
        dimensions.completed(stated[bound], {n: list(map(pick, best[n], own[n])) for n in own})
        for bound, pick in (("min", min), ("max", max))
    )
    for name in own:
        for label, sizes in (("optimal shape", best[name]), ("shape", own[name])):
            if not all(a <= b <= c for a, b, c in zip(low[name], sizes, high[name], strict=True)):
                raise InputError(
                    f"The {label} of {name!r}, {sizes}, lies outside its profile, "
                    f"{low[name]} to {high[name]}. Widen --min-shapes and --max-shapes."
                )
    ranges = {name: ShapeRange(*(tuple(each[name]) for each in (low, best, high))) for name in own}
    return {name: each for name, each in ranges.items() if each.min != each.max}
