"""What "close enough" means: which outputs are compared, at which positions, to which limits."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxreduce._core.errors import InputError
from onnxreduce._core.failure import Failure, Part
from onnxreduce._core.options import Options, by_name
from onnxreduce._core.request import Tensors
from onnxreduce._core.trial import Observation
from onnxreduce._core.words import quoted
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import all_finite
from onnxreduce._graph.randomness import random_tensors
from onnxreduce._judge import rounding
from onnxreduce._judge.criterion import Criterion, compare
from onnxreduce._judge.parts import parts
from onnxreduce._judge.task import Task
from onnxreduce._judge.verdict import Evidence
from onnxreduce._run.sides import Sides

_ORDER = ("unwritten", "shape", "nonfinite", "values")


@dataclass(frozen=True)
class Metric:
    """Applies the user's choices, which name the original's tensors, to any model cut from it."""

    options: Options
    sides: Sides
    own_outputs: Set[str]
    """Those of the user's model."""
    task: Task | None = None
    former_names: Mapping[str, str] = field(default_factory=dict)
    """For an anonymised model: the user's name for each tensor."""

    def admit(self, case: Case) -> None:
        """Raise if a choice does not fit the user's model."""
        options, outputs = self.options, protos.names(case.model.graph.output)
        named = [("--outputs", name) for name in options.outputs]
        for setting in (options.atol, options.rtol, options.check_error_stat):
            named += [("A tolerance", name) for name in by_name(setting) if name]
        for flag, name in named:
            if name not in outputs:
                raise InputError(f"{flag} names {name!r}, but the outputs are {quoted(outputs)}.")
        if (mask := options.ignore_padding) is not None and mask not in case.feeds:
            raise InputError(
                f"--ignore-padding names {mask!r}, but the inputs are {quoted(list(case.feeds))}."
            )
        values = self.sides.record(case).outputs if mask is not None or self.task else {}
        if mask is not None:
            compared = (values.get(name) for name in options.outputs or outputs)
            if values and all(_unpadded(case.feeds[mask], each) is None for each in compared):
                raise InputError(
                    f"--ignore-padding needs an output of numbers whose shape starts with that of "
                    f"{mask!r}, {list(case.feeds[mask].shape)}, and there is none. Leave it out."
                )
        if self.task and values:
            criteria = self.criteria(case, values)
            if not self.task.covered(values, criteria):
                raise InputError(
                    f"--metric {options.metric} fits no output: it needs rows of several values "
                    "along the last axis. Leave it out, or give a function of your own."
                )
            self.task.scores(values, values, criteria)  # A faulty function raises before any build.

    def criteria(self, case: Case, expected: Tensors) -> dict[str, Criterion]:
        """By output, for those that are compared."""
        former = {name: self.former_names.get(name, name) for name in (*expected, *case.feeds)}
        chosen = set(self.options.outputs)
        # A cut that has none of the chosen outputs may still lie on the way to one.
        left_out = () if chosen.isdisjoint(map(former.get, expected)) else self.own_outputs - chosen
        random = random_tensors(self.sides.source(case)) if expected else set()
        mask = next((n for n in case.feeds if former[n] == self.options.ignore_padding), None)
        criteria = {}
        for name, value in expected.items():
            if name in random or former[name] in left_out:
                continue
            bits = self.sides.precision.lowest(case, name)
            criteria[name] = Criterion.of(self.options, former[name], bits)
            if mask and (unpadded := _unpadded(case.feeds[mask], value)) is not None:
                criteria[name] = replace(criteria[name], padding=mask, unpadded=unpadded)
        return criteria

    def compare(
        self,
        case: Case,
        expected: Tensors,
        actual: Tensors,
        *,
        probes: bool = True,
        probed: Case | None = None,
    ) -> Evidence:
        """At most one failure for each output: that of the whole, or else of its worst part.

        Rounding `probes` are of use only if the baseline itself gives the `expected` outputs. They
        are put into the case, or into another form of it that is `probed`.
        """
        criteria, suspected = self.criteria(case, expected), list[str]()

        def weighed(asked: Iterable[tuple[str, Criterion]]) -> list[Failure]:
            suspects = [
                rounding.Suspect(failure, expected[name], actual.get(name), criterion)
                for name, criterion in asked
                if (failure := compare(name, expected[name], actual.get(name), criterion))
                if failure.kind == "values" or not failure.part
            ]
            suspected.extend(e.failure.output or "" for e in suspects if not e.failure.part)
            rounding.probe(probed or case, suspects if probes else (), self.sides)
            return [failure for each in suspects if (failure := each.weighed())]

        failures = weighed(criteria.items())
        settled = {each.output for each in failures if each.kind == "shape" or not each.rounding}
        failures += weighed(
            (name, whole.within(part))
            for name, whole in criteria.items()
            if name not in settled
            for part in _parts(expected[name], actual[name], whole, name in suspected)
        )
        worst: dict[str | None, Failure] = {}
        for failure in sorted(failures, key=_precedence):
            worst.setdefault(failure.output, failure)
        seen = Observation(
            tuple(worst.values()),
            forgiven=tuple(name for name in suspected if name not in worst),
            void="" if worst else _why_nothing_was_compared(case, expected, criteria),
        )
        return Evidence(seen, expected, actual, criteria=criteria)


def _unpadded(mask: np.ndarray, output: Any) -> np.ndarray | None:
    """Where the mask is not 0, for an output whose shape starts with the mask's."""
    is_numeric = isinstance(output, np.ndarray) and output.dtype != object
    if not is_numeric or output.shape[: mask.ndim] != mask.shape:
        return None
    return np.asarray(mask != 0).reshape(mask.shape + (1,) * (output.ndim - mask.ndim))


def _parts(expected: Any, actual: Any, whole: Criterion, is_suspected: bool) -> Iterator[Part]:
    """The user's own tolerances decide what is wrong, but no large value may excuse it."""
    for want, got in zip(rounding.arrays_in(expected), rounding.arrays_in(actual), strict=False):
        if (is_suspected or whole.atol is None) and not np.array_equal(want, got):
            counts_all = is_suspected or whole.is_default
            yield from (part for part in parts(want, whole) if counts_all or part.is_apart)


def _why_nothing_was_compared(case: Case, expected: Tensors, criteria: dict[str, Criterion]) -> str:
    """Returns an empty string if some value was compared."""
    if not expected:
        return ""
    if not criteria:
        return "all outputs to compare are random"
    if not any(each.unpadded is None or each.unpadded.any() for each in criteria.values()):
        return "every position is padding"

    def is_blank(values: np.ndarray) -> bool:
        is_float = "float" in values.dtype.name
        return not values.size or bool(is_float and np.isnan(np.fmax.reduce(values, None)))

    # Empty or NaN inputs are meant to give the like.
    is_meant = any(not each.size or not all_finite(each) for each in case.feeds.values())
    arrays = (array for name in criteria for array in rounding.arrays_in(expected[name]))
    return "" if is_meant or not all(map(is_blank, arrays)) else "every output is empty or NaN"


def _precedence(failure: Failure) -> tuple[bool, bool, int, float]:
    severity = failure.difference.severity if failure.difference else 1
    return failure.rounding, failure.part is not None, _ORDER.index(failure.kind), -severity
