"""Which outputs of a case are compared, at which positions, and to which limits."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options
from onnxreduce._core.request import Tensors
from onnxreduce._core.words import quoted
from onnxreduce._graph.case import Case
from onnxreduce._graph.randomness import random_tensors
from onnxreduce._oracle.compare import Criterion
from onnxreduce._oracle.sides import Sides


class Selection:
    """Applies the user's choices, which name the original's tensors, to any model cut from it."""

    def __init__(self, options: Options, sides: Sides) -> None:
        self._options = options
        self._sides = sides
        self._own_outputs: set[str] = set()
        self._former_names: dict[str, str] = {}

    def admit(self, case: Case) -> list[str]:
        """Hold the choices against the user's model, and return any notes."""
        options, outputs = self._options, [each.name for each in case.model.graph.output]
        self._own_outputs = set(outputs)
        named = [("--outputs", name) for name in options.outputs]
        for setting in (options.atol, options.rtol, options.check_error_stat):
            named += (
                [("A tolerance", name) for name in setting] if isinstance(setting, dict) else []
            )
        for flag, name in named:
            if (name or flag == "--outputs") and name not in outputs:
                raise InputError(f"{flag} names {name!r}, but the outputs are {quoted(outputs)}.")
        if (mask := options.ignore_padding) is not None and mask not in case.feeds:
            raise InputError(
                f"--ignore-padding names {mask!r}, but the inputs are {quoted(list(case.feeds))}."
            )
        if mask is not None:
            values = self._sides.record(case).outputs
            shapes = (values.get(name) for name in options.outputs or outputs)
            if values and all(_unpadded(case.feeds[mask], each) is None for each in shapes):
                raise InputError(
                    f"--ignore-padding needs an output of numbers whose shape starts with that of "
                    f"{mask!r}, {list(case.feeds[mask].shape)}, and there is none. Leave it out."
                )
        random = set() if options.build_only else random_tensors(self._sides.source(case))
        skipped = sorted(random.intersection(options.outputs or outputs))
        return [f"Not compared, as random operators feed them: {quoted(skipped)}."] * bool(skipped)

    def follow_renaming(self, new_names: dict[str, str]) -> None:
        self._former_names = {new: old for old, new in new_names.items()}

    def criteria(self, case: Case, expected: Tensors) -> dict[str, Criterion]:
        """By output, for those that are compared."""
        former = {name: self._former_names.get(name, name) for name in (*expected, *case.feeds)}
        chosen = set(self._options.outputs)
        # A cut that has none of the chosen outputs may still lie on the way to one.
        left_out = (
            set() if chosen.isdisjoint(map(former.get, expected)) else self._own_outputs - chosen
        )
        random = random_tensors(self._sides.source(case)) if expected else set()
        mask = next((n for n in case.feeds if former[n] == self._options.ignore_padding), None)
        found = {}
        for name, value in expected.items():
            if name in random or former[name] in left_out:
                continue
            found[name] = Criterion.of(
                self._options, former[name], self._sides.precision.lowest(case)
            )
            if mask and (unpadded := _unpadded(case.feeds[mask], value)) is not None:
                found[name] = replace(found[name], padding=mask, unpadded=unpadded)
        return found


def _unpadded(mask: np.ndarray, output: Any) -> np.ndarray | None:
    """Where the mask is not 0, for an output whose shape starts with the mask's."""
    if (
        not isinstance(output, np.ndarray)
        or output.dtype == object
        or output.shape[: mask.ndim] != mask.shape
    ):
        return None
    return np.asarray(mask != 0).reshape(mask.shape + (1,) * (output.ndim - mask.ndim))
