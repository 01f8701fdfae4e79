"""Looking at a site inside the user's model, and running the rest on what was seen there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx.helper import make_tensor_value_info, np_dtype_to_tensor_dtype

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.observation import Failure
from onnxreduce._core.request import Run, Tensors
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import with_outputs
from onnxreduce._graph.hazards import all_finite
from onnxreduce._graph.inject import injected
from onnxreduce._graph.source import Source
from onnxreduce._oracle.differential import DifferentialOracle
from onnxreduce._oracle.sides import Sides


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

    sides: Sides
    oracle: DifferentialOracle
    source: Source

    def site(self, indices: frozenset[int]) -> Candidate:
        """These nodes, whose outputs are all that the rest of the model reads of them."""
        source, topology, nodes = self.source, self.source.topology, set(indices)

        def readers(name: str) -> list[int]:
            return [each for each in topology.consumers.get(name, ()) if each not in nodes]

        def results() -> list[str]:
            return [name for index in sorted(nodes) for name in topology.nodes[index].outputs]

        while tied := [each for n in results() if n in topology.uncuttable for each in readers(n)]:
            nodes.update(tied)
        read = [
            name
            for name in results()
            if name in source.whole.outputs
            or any(topology.nodes[i].reads_values for i in readers(name))
        ]
        outputs = [name for name in read if name not in source.fixed] or read
        return Candidate(
            source, frozenset(topology.with_support(nodes, source.whole.nodes)), tuple(outputs)
        )

    def without_inner_outputs(self, site: Candidate) -> Candidate:
        """A fusion may bear a second reader of a tensor, and yet not bear its being an output."""
        inner = self._values_read(site)
        return replace(
            site, outputs=tuple(n for n in site.outputs if n not in inner) or site.outputs
        )

    def run(self, sites: Sequence[Candidate]) -> Tensors:
        """The target's outputs for the whole model, and the tensors around the sites."""
        names = [name for site in sites for name in (*self._inputs(site), *site.outputs)]
        inner = (name for name in dict.fromkeys(names) if name not in self.source.whole.outputs)
        # The new outputs have no shape, which would tell the runtime something.
        declared = (
            make_tensor_value_info(
                name, np_dtype_to_tensor_dtype(self.source.value(name).dtype), None
            )
            for name in inner
        )
        return self.sides.run(with_outputs(self.source.case, declared), self.sides.target).outputs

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
        return self._judged(site, case, self.sides.run(case, self.sides.target).outputs)

    def rest(self, values: Tensors) -> Tensors:
        """The baseline's outputs for the whole model, with these values for some of its tensors."""
        return self._baseline(injected(self.source.case, values, {}))

    def rest_on_target(self, values: Tensors) -> Tensors:
        """The same on the target, with no profile: the values fit only the sample's shapes."""
        case = replace(injected(self.source.case, values, {}), profile={})
        return self.sides.run(case, self.sides.target).outputs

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

    def failures(self, case: Case, expected: Tensors, actual: Tensors) -> list[Failure]:
        """Those that rounding does not explain."""
        seen = self.oracle.judge(case, Run(expected), Run(actual)).observation
        return [each for each in seen.failures if not each.rounding]

    def _values_read(self, site: Candidate) -> set[str]:
        nodes = (site.topology.nodes[index] for index in site.nodes)
        return {name for node in nodes if node.reads_values for name in node.inputs}

    def _inputs(self, site: Candidate) -> list[str]:
        """An output stops a fusion, so none is made of a tensor of which only the shape is read."""
        return sorted(site.topology.cuts(site.nodes) & self._values_read(site) - self.source.fixed)

    def _judged(self, site: Candidate, case: Case, outputs: Tensors) -> Local:
        actual, expected = self._as_recorded(outputs, site.outputs), self._baseline(case)
        seen = self.oracle.judge(case, Run(expected), Run(actual))
        if not seen.criteria:
            raise NoEvidence(seen.observation.void)
        return Local(
            actual, expected, next((e for e in seen.observation.failures if not e.rounding), None)
        )

    def _as_recorded(self, outputs: Tensors, names: Sequence[str]) -> Tensors:
        """These outputs in the model's own types, which an engine may have narrowed."""
        if not all(isinstance(outputs.get(name), np.ndarray) for name in names):
            raise NoEvidence("the target gave no value for a tensor")
        return {
            name: outputs[name].astype(self.source.value(name).dtype, copy=False) for name in names
        }

    def _baseline(self, case: Case) -> Tensors:
        run = self.sides.run_or_widen(case, self.sides.baseline)
        if run.problem:
            raise NoEvidence(run.message)
        return run.outputs
