"""Short names for a repro's tensors and nodes, since an exporter's fill a line by themselves."""

from collections import Counter
from dataclasses import replace

from onnxreduce._core import renaming
from onnxreduce._core.results import Diagnosis, Result
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case

_LONGEST_KEPT = 16


class Legend:
    """Gives each long name a letter for its role and a number. Short names stay as they are."""

    def __init__(self, repro: Case, original: Case | None, result: Result) -> None:
        self._short: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._taken = protos.all_names(repro.model)
        self._taken |= protos.all_names(original.model) if original else set()
        graph = repro.model.graph
        for each in graph.input:
            self._add("x", each.name)
        for each in graph.output:
            self._add("y", each.name)
        for body in protos.all_graphs(repro.model):
            for tensor in body.initializer:
                self._add("c", tensor.name)
        for number, node in enumerate(protos.all_nodes(repro.model)):
            # A node and its result get the same number.
            latest = max(number, self._counts["t"], self._counts["n"])
            self._counts["t"] = self._counts["n"] = latest
            for name in (*node.input, *node.output):
                self._add("t", name)
            self._add("n", node.name)
        if original and (diagnosis := result.diagnosis):
            self._add_those_elsewhere(original, diagnosis)

    def __getitem__(self, name: str) -> str:
        return self._short.get(name, name)

    @property
    def rows(self) -> list[tuple[str, str]]:
        """Each short name, and the user's."""
        return [(short, name) for name, short in self._short.items()]

    def shortened(self, result: Result) -> Result:
        """With the short names in its sentences."""
        diagnosis = result.diagnosis and renaming.in_diagnosis(result.diagnosis, self._short)
        return replace(result, diagnosis=diagnosis)

    def _add(self, letter: str, name: str) -> None:
        while len(name) > _LONGEST_KEPT and name not in self._short:
            self._counts[letter] += 1
            if (short := f"{letter}{self._counts[letter]}") not in self._taken:
                self._short[name] = short

    def _add_those_elsewhere(self, original: Case, diagnosis: Diagnosis) -> None:
        """A workaround also names nodes that are not in the repro."""
        sentences = [diagnosis.summary, *(each.evidence for each in diagnosis.experiments)]
        sentences += [each.description for each in diagnosis.workarounds]
        nodes = {node.name for node in protos.all_nodes(original.model)}
        for name in renaming.mentioned(" ".join(sentences), self._taken):
            self._add("n" if name in nodes else "t", name)
