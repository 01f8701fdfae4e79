"""Inputs whose values TensorRT wants in the profile, such as an axis or a size."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxreduce._graph.case import Case
from onnxreduce._run.sides import Sides


def ranges_of_the_samples(cases: Sequence[Case], sides: Sides) -> dict[str, Any]:
    """The settings with which one engine takes all samples, and any range that the user gave."""
    varying = {name: values for name in cases[0].feeds if (values := _varying(name, cases))}
    if not (varying and sides.is_tensorrt):
        return {}
    # Only the parser knows which inputs those are.
    parsed = sides.run(
        cases[0], sides.target.having(stop_after="parse", min_values=None, max_values=None)
    )
    settings: dict[str, dict[str, Any]] = {}
    for name in varying.keys() & parsed.details.get("pinned", ()):
        for setting, bound in (("min_values", np.min), ("max_values", np.max)):
            own = settings.setdefault(setting, dict(getattr(sides.target.settings, setting) or {}))
            own[name] = bound([*varying[name], own.get(name, varying[name][0])], axis=0).tolist()
    return {setting: dict(sorted(own.items())) for setting, own in settings.items()}


def _varying(name: str, cases: Sequence[Case]) -> list[list[int]]:
    """Each sample's values, if the input is a short list of integers in which they differ."""
    arrays = [case.feeds.get(name) for case in cases]
    values = [
        each.astype(int).reshape(-1).tolist()
        for each in arrays
        if isinstance(each, np.ndarray) and each.dtype.kind in "iub" and each.ndim <= 1
    ]
    is_comparable = len(values) == len(cases) and len(set(map(len, values))) == 1
    return values if is_comparable and any(each != values[0] for each in values) else []
