"""Apply one kind of rewrite for as long as the failure survives."""

from collections.abc import Hashable, Iterator

from onnxreduce._search.search import Proposal, Search

_OF_DATA = ("shapes", "ends", "fractions", "values")


def rewrite(
    search: Search, kind: str, ruled_out: set[Hashable] | None = None, likely_first: bool = True
) -> None:
    """`ruled_out` has the labels not to try, and gains those that were built and refused."""
    ruled_out = set() if ruled_out is None else ruled_out
    refused = set(ruled_out)
    offered: list[tuple[Hashable, bool]] = []
    # Whatever the shapes and values, an error's message tells it from any other.
    is_told_apart = search.failure.kind == "error" and kind in _OF_DATA

    def proposals() -> Iterator[Proposal]:
        offered.clear()
        for label, build, controls in search.space.rewrites(search.best, kind):
            if label not in refused:
                offered.append((label, (candidate := build()) is not None))
                yield Proposal(candidate, tuple if is_told_apart else controls)

    while True:
        adopted = search.adopt_first(proposals(), likely_first=likely_first)
        refused.update(label for label, _ in offered[:adopted])
        ruled_out.update(label for label, is_built in offered[:adopted] if is_built)
        if adopted is None:
            return
