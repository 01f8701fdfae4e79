"""Edits that deleting nodes cannot make.

A rewrite yields `(label, edit)` pairs for a source, boldest first. An edit returns a new case, or
None if it does not apply. It need not be valid, as the recorder tries it first, and one of a larger
`Size` is dropped. A label names the same edit after other edits were adopted.
"""

from collections.abc import Callable, Iterable

from onnxreduce._graph.case import Case, Edit, Edits
from onnxreduce._graph.rewrites import bodies, bypass, freeze, inline, shapes, synthetic, values
from onnxreduce._graph.source import Source

REWRITES: dict[str, Callable[[Source], Edits]] = {
    "inline": inline.edits,
    "inline untaken": inline.untaken_edits,
    "bodies": bodies.edits,
    "bypass": bypass.edits,
    "freeze": freeze.edits,
    "shapes": shapes.edits,
    "ends": shapes.ends,
    "fractions": shapes.fractions,
    "values": values.edits,
    "synthetic": synthetic.edits,
}

# From a source and the parts of an edit's label: a model that has to fail too, for it to count.
CONTROLS: dict[str, Callable[..., Case | None]] = {
    "bodies": bodies.with_spacer,
    "bypass": bypass.with_spacer,
}
# The same for other data, which can set off another fault in the very same nodes. That shows as a
# gap: some data between the old and the new does not fail. Those that are not valid are skipped.
STEPS_BETWEEN: dict[str, Callable[..., Iterable[Edit]]] = {
    **dict.fromkeys(("shapes", "ends", "fractions"), shapes.between),
    "values": values.between,
}
