"""Apply one kind of rewrite for as long as the failure survives."""

from collections.abc import Hashable, Iterator

from onnxreduce._search.search import Proposal, Search


def rewrite(search: Search, kind: str) -> None:
    refused: set[Hashable] = set()
    offered: list[Hashable] = []

    def proposals() -> Iterator[Proposal]:
        offered.clear()
        for label, build, controls in search.space.rewrites(search.best, kind):
            if label not in refused:
                offered.append(label)
                yield Proposal(build(), controls)

    while (adopted := search.adopt_first(proposals())) is not None:
        refused.update(offered[:adopted])
