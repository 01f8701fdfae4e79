"""Fake objects that allow only what a class of the real bindings does, with its types."""

import functools
import numbers
import re

import tensorrt_bindings as real

_PARAMETER = re.compile(r"\w+: (.+?)( = .+?)?(?:, (?=\w+: )|$)")


def _fits(value, kind):
    name = re.split("[.:]", kind)[-1]
    if inner := re.search(r"(?:List|Sequence)\[(.+)\]", kind):
        return isinstance(value, list | tuple) and all(_fits(each, inner[1]) for each in value)
    if name in ("Dims", "Permutation", "tuple", "list"):
        return _fits(value, "List[int]")
    if name in ("buffer", "Buffer"):
        return isinstance(value, bytes) or _fits(value, "IHostMemory")
    if plain := {"int": numbers.Integral, "SupportsInt": numbers.Integral}.get(name):
        return isinstance(value, plain)
    if plain := {"str": str, "bool": bool}.get(name):
        return isinstance(value, plain)
    if value is None or not hasattr(real, name):
        return name == "IGpuAllocator"  # None brings back the default one.
    return issubclass(getattr(value, "_real", type(value)), getattr(real, name))


def _require(function, arguments):
    """pybind11 puts each overload's signature into the docstring."""
    for listed in re.findall(r"^(?:\d+\. )?\w*\((.*)\) -> ", function.__doc__, re.M):
        parameters = _PARAMETER.findall(listed)[1:]
        needed = sum(not default for _, default in parameters)
        pairs = zip(arguments, parameters, strict=False)
        if needed <= len(arguments) <= len(parameters) and all(_fits(a, k) for a, (k, _) in pairs):
            return
    raise AssertionError(f"{arguments} does not fit {function.__doc__}")


class Strict:
    """A subclass has the name of a real class. Its own state has names with an underscore."""

    def __init_subclass__(cls):
        cls._real = getattr(real, cls.__name__)

    def __init__(self, **state):
        vars(self).update(state)

    def __getattribute__(self, name):
        if name.startswith("_"):
            return super().__getattribute__(name)
        model, own = getattr(self._real, name), super().__getattribute__(name)
        return own if isinstance(model, property) else functools.partial(_call, model, own)

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            _require(getattr(self._real, name).fset, [value])
        vars(self)[name] = value


def _call(model, own, *arguments):
    _require(model, arguments)
    return own(*arguments)
