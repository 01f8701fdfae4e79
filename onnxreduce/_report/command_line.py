"""What the command lines for Polygraphy and for trtexec are both made of."""

import math
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from onnxreduce._core import routes
from onnxreduce._core.request import Shape
from onnxreduce._core.setting_row import Row, Spelling
from onnxreduce._core.settings import DEFAULTS, ROWS
from onnxreduce._core.side import Side
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._judge.criterion import Criterion
from onnxreduce._report.finding import Finding
from onnxreduce._report.target_setup import TargetSetup
from onnxreduce._runners.comparison import least_error

ANY_ERROR = 1e30
# The operands whose values, and not only shapes, TensorRT wants in a profile.
_SHAPE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2, 4),
    "Tile": (1,),
    "TopK": (1,),
}


@dataclass(frozen=True)
class ReproCommand:
    """How one tool shows the failure."""

    tool: str
    text: str
    """For a POSIX shell. Empty if the tool cannot show this repro; `remark` then says why."""
    remark: str
    reads: tuple[str, ...] = ()


class Inexpressible(Exception):
    """The tool's command line has no way to say it."""


def spelled(side: Side, tool: Callable[[Row], Spelling | None]) -> Iterator[tuple[str, list[str]]]:
    """The tool's flags for the side's settings, each with its values."""
    for name, default in DEFAULTS.items():
        spelling, value = tool(ROWS[name]), getattr(side.settings, name)
        if spelling and (value != default if spelling.when is None else value == spelling.when):
            items = tuple(value.items()) if isinstance(value, Mapping) else value
            items = items if isinstance(items, tuple) else [] if type(items) is bool else [items]
            texts = list(filter(None, map(spelling.text, items)))
            if spelling.with_commas and any("," in each for each in texts):
                raise Inexpressible("it cannot take a comma in a layer's name")
            yield spelling.flag, [",".join(texts)] if spelling.with_commas else texts


def with_every_switch(side: Side, traits: Mapping[str, Any]) -> Side:
    """One tool wants all that are on, and the other what differs from its default."""
    given = (name for name in ("tactic_sources", "preview") if getattr(side.settings, name))
    return side.having(**{name: tuple(traits[name]) for name in given})


def is_dynamic_plugin(setup: TargetSetup, path: object) -> bool:
    return PurePath(str(path)).name in setup.traits.get("dynamic_plugins", ())


def variables_for(setup: TargetSetup, side: Side) -> dict[str, str]:
    """Those of the build, and the build route for a tool that has no flag for it."""
    variables = setup.variables
    if route := side.settings.build_route:
        variables[routes.VARIABLE] = f"{variables.get(routes.VARIABLE, '')} {route}".strip()
    return variables


def tolerances(finding: Finding, limits: Criterion) -> tuple[float, float]:
    """Absolute and relative. The other tools have no limit relative to a tensor's scale."""
    if limits.atol is not None:
        return limits.atol, limits.rtol or 0
    failure = finding.failure
    seen = failure.difference if failure.kind == "values" else None
    want = finding.evidence.expected[failure.output or ""]
    peak = float(np.abs(want[np.isfinite(want)]).max(initial=0))
    peak = limits.part.below if limits.part else peak
    is_exact = want.dtype.kind in "iub"
    atol = 0 if is_exact else max(limits.rel_max * peak or 1e-6, least_error(want))
    atol = min(atol, seen.max_abs / 2 if seen else atol)
    # The values beside a part are larger, and so is their rounding.
    return float(f"{atol:.2g}"), float(f"{limits.rel_l2:.2g}") if limits.part else 0


def shape_inputs_of(case: Case, side: Side) -> set[str]:
    """Those whose values, and not only shapes, TensorRT wants in a profile."""
    tensors = {*(side.settings.min_values or ()), *(side.settings.max_values or ())}
    for node in reversed(case.model.graph.node):
        if node.op_type not in ops.SHAPE_READERS and not tensors.isdisjoint(node.output):
            tensors.update(node.input)
        operands = _SHAPE_OPERANDS.get(node.op_type, ())
        tensors.update(name for index, name in enumerate(node.input) if index in operands)
    return {
        n for n, e in case.feeds.items() if n in tensors and e.dtype.kind in "iu" and e.ndim < 2
    }


def ranges_of(case: Case, side: Side) -> dict[str, tuple[Shape, ...]]:
    """Min, opt, max and actual shape of each dynamic input; for a shape input, its values."""
    lows, highs = side.settings.min_values or {}, side.settings.max_values or {}
    shape_inputs = shape_inputs_of(case, side)
    ranges: dict[str, tuple[Shape, ...]] = {}
    for name, value in case.feeds.items():
        dims = protos.dims(case.types[name])
        if name in shape_inputs:
            own = tuple(value.reshape(-1).tolist())
            ranges[name] = tuple(lows.get(name, own)), own, tuple(highs.get(name, own)), own
        elif dims is None or not all(isinstance(each, int) for each in dims):
            ranges[name] = (*case.profile.get(name, (value.shape,) * 3), value.shape)
    return ranges


def number(value: float) -> str:
    return repr(value if math.isfinite(value) else ANY_ERROR).removesuffix(".0")


def command_line(variables: dict[str, str], words: list[str]) -> str:
    # Quotes tame a line break for the shell, but not for a terminal or a reader.
    if not all(word.isprintable() for word in words):
        raise Inexpressible("a name holds control characters")
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*assignments, shlex.join(words)])
