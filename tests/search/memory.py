"""A search with no ONNX and no runtime: a model is a list of nodes, and a check is a function."""

import random
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

from onnxreduce._core.budget import Budget
from onnxreduce._core.candidate import Candidate, Rewrite
from onnxreduce._core.failure import Failure
from onnxreduce._core.topology import BodyReaders, Node, Topology
from onnxreduce._core.trial import Observation, Size, Trial
from onnxreduce._run.cursor import JournalCursor
from onnxreduce._run.journal import Journal
from onnxreduce._run.scheduler import Scheduler
from onnxreduce._search.search import Search


@dataclass(frozen=True)
class Model:
    """Each node's one output has the node's name. `values` stands for the size of the data."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    values: int = 64

    @cached_property
    def topology(self):
        return Topology(self.nodes)

    @property
    def whole(self):
        return Candidate(self, frozenset(range(len(self.nodes))), self.outputs)

    @property
    def names(self):
        return {node.name for node in self.nodes}

    def has(self, *names):
        return self.names.issuperset(names)

    def feeds(self, first, second):
        return self.has(first) and any(n.name == second and first in n.inputs for n in self.nodes)

    def fuses(self, first, second):
        """`second` alone reads `first`, which is no output either."""
        readers = self.topology.consumers.get(first, ())
        return self.feeds(first, second) and len(readers) == 1 and first not in self.outputs


def graph(text):
    """From "a:x b:a c:a,b", which says what each node reads. What none reads is an output."""
    parts = (each.split(":") for each in text.split())
    nodes = [Node(n, (i,), tuple(reads.split(",")), (n,)) for i, (n, reads) in enumerate(parts)]
    read = {name for node in nodes for name in node.inputs}
    return Model(tuple(nodes), tuple(node.name for node in nodes if node.name not in read))


def network(size, seed=0):
    """The chain n1 to n`size`, in which some nodes also read one a little further back."""
    dice = random.Random(seed)
    skips = (f",n{max(0, i - dice.randint(2, 6))}" * (dice.random() < 0.3) for i in range(size))
    return graph(" ".join(f"n{i + 1}:n{i}{skip}" for i, skip in enumerate(skips)))


def model_of(candidate):
    nodes = tuple(candidate.source.nodes[index] for index in sorted(candidate.nodes))
    return Model(nodes, candidate.outputs, candidate.source.values)


def failing(signature="the check fails"):
    return Observation((Failure("check", signature, signature),))


class MemorySpace:
    """`check` returns an observation, or whether the model fails."""

    def __init__(self, check):
        self._check = check

    def trial(self, candidate):
        model = model_of(candidate)
        size = Size(nodes=len(model.nodes), outputs=len(model.outputs), values=model.values)
        return Trial(repr(model), size, partial(self._observe, model))

    def rebase(self, candidate):
        return model_of(candidate).whole

    def rewrites(self, candidate, kind):
        model = model_of(candidate)
        if kind == "shapes":
            for values in (each for each in (1, 4, 16) if each < model.values):
                yield Rewrite(values, lambda v=values: replace(model, values=v).whole)
        for node in reversed(model.nodes) if kind == "bypass" else ():
            if node.name not in model.outputs:
                yield Rewrite(
                    node.name, partial(_bypass, model, node), partial(_space, model, node)
                )

    def readers_in_bodies(self, candidate):
        return BodyReaders()

    def _observe(self, model):
        seen = self._check(model)
        return seen if isinstance(seen, Observation) else failing() if seen else Observation()


def _bypass(model, skipped):
    def rewired(node):
        names = (skipped.inputs[0] if name == skipped.name else name for name in node.inputs)
        return replace(node, inputs=tuple(dict.fromkeys(names)))

    nodes = tuple(rewired(node) for node in model.nodes if node != skipped)
    return replace(model, nodes=nodes).whole


def _space(model, skipped):
    spacer = replace(skipped, name="spacer", origin=(), inputs=skipped.inputs[:1])
    return [replace(model, nodes=tuple(spacer if n == skipped else n for n in model.nodes)).whole]


@contextmanager
def searching(model, check, *, repeats=1, jobs=1, journal=None, stop=None):
    space = MemorySpace(check)
    with Scheduler(journal or Journal(), Budget(stop=stop), jobs) as scheduler:
        cursor, trial = JournalCursor(scheduler), space.trial(model.whole)
        first = next(seen for _ in range(20) if (seen := cursor.observe_again(trial)).failures)
        yield Search(cursor, space, model.whole, first, repeats)


def kept(search):
    return model_of(search.best).names
