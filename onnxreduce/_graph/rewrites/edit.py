"""What a rewrite yields."""

from collections.abc import Callable, Hashable, Iterator

from onnxreduce._graph.case import Case

Edit = Callable[[], Case | None]
Edits = Iterator[tuple[Hashable, Edit]]
