"""The optimisation profile: the range of shapes that each dynamic input is built for."""

from collections.abc import Mapping, Sequence

from onnx import ModelProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options
from onnxreduce._core.request import ShapeRange, Tensors
from onnxreduce._graph import protos
from onnxreduce._inputs.fit import allows, required_inputs


def check_shape_options(model: ModelProto, options: Options) -> None:
    declared = {each.name: protos.dims(each.type) for each in required_inputs(model)}
    for flag, shapes in (
        ("--input-shapes", options.input_shapes),
        ("--min-shapes", options.min_shapes),
        ("--opt-shapes", options.opt_shapes),
        ("--max-shapes", options.max_shapes),
    ):
        for name, shape in shapes.items():
            if name not in declared:
                raise InputError(f"{flag} names {name!r}, but the inputs are {list(declared)}.")
            if min(shape, default=0) < 0 or not allows(declared[name], shape):
                raise InputError(
                    f"{flag} gives {name!r} {list(shape)}, but the model has {declared[name]}."
                )


def _require_equal_symbols(
    model: ModelProto, shapes: Mapping[str, Sequence[int]], options: Options, where: str
) -> None:
    """TensorRT holds dimensions of one name to one size, and would be blamed for saying so."""
    if options.target != "tensorrt" or options.check is not None:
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
    profile = profile_for(feeds, options)
    for index, bound in enumerate(ShapeRange._fields):
        corner = shapes | {name: each[index] for name, each in profile.items()}
        where = f"under --{bound}-shapes (by default, the sample's shape)"
        _require_equal_symbols(model, corner, options, where)


def profile_for(feeds: Tensors, options: Options) -> dict[str, ShapeRange]:
    """Only inputs with a true range. A bound that is not given is the sample's own shape."""
    profile = {}
    for name, value in feeds.items():
        for stated in (options.min_shapes, options.opt_shapes, options.max_shapes):
            if len(stated.get(name, value.shape)) != value.ndim:
                raise InputError(
                    f"The profile gives {name!r} {list(stated[name])}, "
                    f"but its value has the shape {list(value.shape)}."
                )
        best = tuple(options.opt_shapes.get(name, value.shape))
        low = tuple(options.min_shapes.get(name, map(min, best, value.shape)))
        high = tuple(options.max_shapes.get(name, map(max, best, value.shape)))
        for label, shape in (("optimal shape", best), ("shape", value.shape)):
            if not all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True)):
                raise InputError(
                    f"The {label} of {name!r}, {list(shape)}, lies outside its profile, "
                    f"{list(low)} to {list(high)}. Widen --min-shapes and --max-shapes."
                )
        if low != high:
            profile[name] = ShapeRange(low, best, high)
    return profile
