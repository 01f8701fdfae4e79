"""Apply one kind of rewrite for as long as the failure survives."""

from collections.abc import Hashable, Iterator

from onnxreduce._search.search import Proposal, Search


def rewrite(search: Search, kind: str) -> None:
    refused: set[Hashable] = set()
    offered: list[Hashable] = []
    # Whatever the shapes and values, an error's message tells it from any other.
    is_told_apart = search.failure.kind == "error" and kind in ("shapes", "values")

    def proposals() -> Iterator[Proposal]:
        offered.clear()
        for label, build, controls in search.space.rewrites(search.best, kind):
            if label not in refused:
                offered.append(label)
                yield Proposal(build(), tuple if is_told_apart else controls)

    while (adopted := search.adopt_first(proposals())) is not None:
        refused.update(offered[:adopted])
