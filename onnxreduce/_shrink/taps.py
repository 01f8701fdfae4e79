"""Looking at a site inside the user's model, and running the rest on what was seen there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx.helper import make_tensor_value_info, np_dtype_to_tensor_dtype

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.failure import Failure
from onnxreduce._core.request import Tensors
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import injected, with_outputs
from onnxreduce._graph.hazards import all_finite
from onnxreduce._graph.source import Source
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.metric import Metric


class NoEvidence(Exception):
    """A run that a test needs did not finish."""


@dataclass(frozen=True)
class Local:
    """The outputs of a site's nodes on the target and on the baseline, from the same inputs."""

    actual: Tensors
    expected: Tensors
    failure: Failure | None
    has_sound_inputs: bool = True
    """False if the target had already made NaN or Inf of them, which hides any fault here."""


@dataclass(frozen=True)
class Taps:
    """The runs that attribution makes of one model. A site is a cut of it, as a `Candidate`."""

    judge: Judge
    source: Source

    @property
    def metric(self) -> Metric:
        return self.judge.metric

    def site(self, indices: frozenset[int]) -> Candidate:
        """These nodes, whose outputs are all that the rest of the model reads of them."""
        source, topology, nodes = self.source, self.source.topology, set(indices)

        def readers(name: str) -> list[int]:
            return [each for each in topology.consumers.get(name, ()) if each not in nodes]

        def results() -> list[str]:
            return [name for index in sorted(nodes) for name in topology.nodes[index].outputs]

        while tied := [each for n in results() if n in topology.uncuttable for each in readers(n)]:
            nodes.update(tied)

        def is_read(name: str) -> bool:
            return any(topology.nodes[index].reads_values for index in readers(name))

        read = [name for name in results() if name in source.whole.outputs or is_read(name)]
        outputs = [name for name in read if name not in source.fixed] or read
        nodes = topology.with_support(nodes, source.whole.nodes)
        return Candidate(source, frozenset(nodes), tuple(outputs))

    def without_inner_outputs(self, site: Candidate) -> Candidate:
        """A fusion may bear a second reader of a tensor, and yet not bear its being an output."""
        inner = self._values_read(site)
        outer = tuple(name for name in site.outputs if name not in inner)
        return replace(site, outputs=outer or site.outputs)

    def run(self, sites: Sequence[Candidate]) -> Tensors:
        """The target's outputs for the whole model, and the tensors around the sites."""
        names = [name for site in sites for name in (*self._inputs(site), *site.outputs)]
        inner = (name for name in dict.fromkeys(names) if name not in self.source.whole.outputs)
        # The new outputs have no shape, which would tell the runtime something.
        elements = {name: np_dtype_to_tensor_dtype(self.source.value(name).dtype) for name in inner}
        declared = (make_tensor_value_info(name, each, None) for name, each in elements.items())
        return self._target(with_outputs(self.source.case, declared))

    def in_place(self, site: Candidate, seen: Tensors) -> Local:
        """From the outputs of `run`."""
        if not site.outputs:
            return Local({}, {}, None)
        case, inputs = self.source.carve(site), self._as_recorded(seen, self._inputs(site))
        is_sound = all(all_finite(inputs[n]) or not all_finite(case.feeds[n]) for n in inputs)
        local = self._judged(site, Case(case.model, case.feeds | inputs), seen)
        return replace(local, has_sound_inputs=is_sound)

    def alone(self, site: Candidate) -> Local:
        """The site built by itself, on the reference's values."""
        case = self.source.carve(site)
        return self._judged(site, case, self._target(case))

    def rest(self, values: Tensors) -> Tensors:
        """The baseline's outputs for the whole model, with these values for some of its tensors."""
        return self._baseline(injected(self.source.case, values, {}))

    def rest_on_target(self, values: Tensors) -> Tensors:
        """The same on the target, with no profile: the values fit only the sample's shapes."""
        return self._target(replace(injected(self.source.case, values, {}), profile={}))

    def rest_with_errors_of(self, sites: Sequence[Local]) -> Tensors:
        """Each site adds its error, since putting in its values would undo an earlier site's."""
        values: Tensors = {}
        errors: Tensors = {}
        for local in sites:
            for name, actual in local.actual.items():
                expected = local.expected[name]
                adds_up = "float" in actual.dtype.name and actual.shape == expected.shape
                if adds_up and all_finite(actual) and all_finite(expected):
                    errors[name] = np.asarray(actual - expected)
                else:
                    values[name] = actual
        return self._baseline(injected(self.source.case, values, errors))

    def _values_read(self, site: Candidate) -> set[str]:
        nodes = (site.topology.nodes[index] for index in site.nodes)
        return {name for node in nodes if node.reads_values for name in node.inputs}

    def _inputs(self, site: Candidate) -> list[str]:
        """An output stops a fusion, so none is made of a tensor of which only the shape is read."""
        return sorted(site.topology.cuts(site.nodes) & self._values_read(site) - self.source.fixed)

    def _judged(self, site: Candidate, case: Case, outputs: Tensors) -> Local:
        actual, expected = self._as_recorded(outputs, site.outputs), self._baseline(case)
        seen = self.metric.compare(case, expected, actual)
        if not seen.criteria:
            raise NoEvidence(seen.observation.void)
        beyond_rounding = (each for each in seen.observation.failures if not each.rounding)
        return Local(actual, expected, next(beyond_rounding, None))

    def _as_recorded(self, outputs: Tensors, names: Sequence[str]) -> Tensors:
        """These outputs in the model's own types, which an engine may have narrowed."""
        values = [outputs.get(name) for name in names]
        if not all(isinstance(e, np.ndarray) and not np.ma.is_masked(e) for e in values):
            raise NoEvidence("the target gave no value for a tensor")
        return {n: outputs[n].astype(self.source.value(n).dtype, copy=False) for n in names}

    def _target(self, case: Case) -> Tensors:
        return self.metric.sides.run(case, self.metric.sides.target).outputs

    def _baseline(self, case: Case) -> Tensors:
        run = self.metric.sides.run_baseline(case)
        if run.problem:
            raise NoEvidence(run.message)
        return run.outputs
