"""Apply one kind of rewrite for as long as the failure survives."""

from collections.abc import Hashable, Iterator

from onnxreduce._core.candidate import Candidate
from onnxreduce._search.search import Search


def rewrite(search: Search, kind: str) -> None:
    refused: set[Hashable] = set()

    def candidates(labels: list[Hashable]) -> Iterator[Candidate | None]:
        for label, build in search.space.rewrites(search.best, kind):
            if label not in refused:
                labels.append(label)
                yield build()

    while True:
        labels: list[Hashable] = []
        found = search.adopt_first(candidates(labels))
        if found is None:
            return
        refused.update(labels[:found])
        step = search.steps.pop()
        control = search.space.control(search.best, kind, labels[found])
        is_spared = control is not None and search.spares(control, control.outputs)
        if is_spared or (search.veto and search.veto(step.candidate)):
            refused.add(labels[found])
        else:
            search.steps.append(step)
