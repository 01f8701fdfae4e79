"""Try the user's own check on healthy models, before any verdict of it is believed."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.errors import SetupError
from onnxreduce._core.trial import Observation
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.source import Source, Uncarvable
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Job

_MOST_CUTS = 4
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


class CheckProbe:
    """Finds out whether a check can tell models apart, and which changes it can bear."""

    def __init__(self, judge: Judge, note: Callable[[str], None]) -> None:
        self._judge, self._note = judge, note
        self._bears_rewrites: bool | None = None if judge.check else True
        self._needs_this_model = False

    def require_sound(self, whole: Case) -> None:
        """Refuse a check that fails on anything, through a typo say: no node would stay."""
        if not self._judge.check:
            return
        signatures = set()
        for case in _trivial_models():
            if not (seen := self._observe(case)).failures:
                return
            signatures.add(seen.failures[0].signature)
        failures = self._judge.examine(Job(whole)).observation.failures
        if failures and failures[0].signature not in signatures:
            return
        # It may only need this model's names, for values that were saved from it.
        self._needs_this_model = True
        if failures and self._passing_cut(self._judge.sides.source(whole)) is None:
            raise SetupError(
                "Your check fails on a trivial one-node model too, and on single nodes of yours, "
                "so it cannot show which nodes matter. The check said: "
                f"{seen.failures[0].message}\nFix the check, or narrow it with --fail-regex or "
                "--fail-code."
            )

    def bears_rewrites(self, source: Source) -> bool:
        """Whether the search may change what a model computes. Asked at the first rewrite."""
        if self._bears_rewrites is None:
            self._bears_rewrites = not (self._needs_this_model or self._holds_saved_values(source))
        if not self._bears_rewrites:
            self._note(
                "Your check fails on any model that computes different values, as a check "
                "against saved outputs does. So nodes were only removed, and shapes and values "
                "were left unchanged."
            )
        return self._bears_rewrites

    def _holds_saved_values(self, source: Source) -> bool:
        """Whether it fails a healthy model for no more than computing something else."""
        cut = self._passing_cut(source)
        # Twice, since some checks fail now and then on anything.
        mirrored = cut and _mirrored(cut, source)
        return mirrored is not None and all(self._observe(mirrored).failures for _ in range(2))

    def _passing_cut(self, source: Source) -> Case | None:
        passing = (case for case in _single_nodes(source) if self._observe(case).passed)
        return next(passing, None)

    def _observe(self, case: Case) -> Observation:
        trial, journal = self._judge.trial(Job(case)), self._judge.scheduler.journal
        known = journal.get(trial.key, 0)
        seen = known or trial.run()
        # A check that fails on these is often fixed before the next run.
        if known is None and not seen.failures:
            journal.add(trial, seen)
        return seen


def _trivial_models() -> Iterator[Case]:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4]) for name in "xy")
    for op in ("Identity", "Relu", "Neg", "Abs"):
        node = helper.make_node(op, ["x"], ["y"], "trivial")
        graph, opsets = helper.make_graph([node], "g", [x], [y]), [helper.make_opsetid("", 13)]
        model = helper.make_model(graph, ir_version=8, opset_imports=opsets)
        yield Case(model, {"x": np.array([[0.25, 0.5, 0.75, 1]], np.float32)})


def _single_nodes(source: Source) -> Iterator[Case]:
    """A few nodes from all along the model, each by itself, that give floating-point values."""
    topology = source.topology
    results = {at: topology.nodes[at].outputs[0] for at in topology.main_nodes(source.whole.nodes)}
    order = [at for at, name in results.items() if source.case.element_type(name) in _FLOATS]
    for index in order[:: len(order) // _MOST_CUTS + 1]:
        nodes = frozenset(topology.with_support([index], source.whole.nodes))
        with suppress(Uncarvable):
            source.value(name := topology.nodes[index].outputs[0])
            yield source.carve(Candidate(source, nodes, (name,)))


def _mirrored(cut: Case, source: Source) -> Case:
    """The same names and shapes with other values: the output is taken from a large number."""
    editor, name = Editor(cut), cut.model.graph.output[0].name
    value = source.value(name)
    large = min(1 + 3 * float(np.abs(value[np.isfinite(value)]).max(initial=0)), 1e4)

    def mirror(scope: Scope, node: NodeProto) -> list[str] | None:
        if node.output[0] != name:
            return None
        own, *others = scope.again()
        return [scope.add("Sub", np.array(large, value.dtype), own), *others]

    editor.rewrite(mirror, nested=False)
    return editor.case()
