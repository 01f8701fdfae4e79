"""Every lowering gives what ONNX Runtime does, with seeded attributes, shapes and opsets."""

from contextlib import nullcontext

import numpy as np
import onnx
import pytest

from onnxreduce._core.request import Run
from onnxreduce._fix.remedies.lowerings import LOWERINGS
from onnxreduce._fix.remedies.remedy import Draft
from onnxreduce._graph import ops, protos, weights
from onnxreduce._graph.exact_kernels import with_exact_kernels
from onnxreduce._graph.observed import Observed
from onnxreduce._graph.ops import operator_of
from onnxreduce._graph.scratch import Scratch
from onnxreduce._graph.source import Source
from onnxreduce._runners.onnxruntime import run_onnxruntime
from tests.fix.lowerings import (  # noqa: F401
    quantised_examples,
    structure_examples,
    transformer_examples,
    type_examples,
    vision_examples,
)
from tests.fix.lowerings.examples import EXAMPLES
from tests.fix.remedies.rewriting import case_of
from tests.helpers import parsed

BY_NAME = {each.remedy.name: each for each in LOWERINGS}
ONLY_MADE_NEEDLESS = {"own-qdq": {"QuantizeLinear"}, "int8-products": ops.QDQ}
USES = [(each, name) for each in EXAMPLES for name in each.lowerings]


def outputs(model, feeds, folder):
    settings = {"level": "ORT_DISABLE_ALL", "threads": 1}
    serialized = weights.inlined(model, folder).SerializeToString()
    return run_onnxruntime(serialized, feeds, settings, nullcontext)


def typed(net, folder):
    """The case with its outputs declared, and their values."""
    expected = outputs(with_exact_kernels(case_of(net)).model, net.inputs, folder)
    declared = (protos.declare(name, e, [None] * e.ndim) for name, e in expected.items())
    protos.assign(net.model.graph.output, declared)
    return case_of(net), expected


def lowered(name, case, folder):
    """The draft once the lowering has nothing left to do, and the operators that it changed."""

    def record(piece, store=None, insist=True):
        return Run(outputs(piece.model, piece.feeds, folder))

    draft, changed = Draft(case, folder, Observed(Source(case, Scratch(folder), record))), set()
    for _ in range(3 if name in ("own-qdq", "no-sequences") else 1):
        operators = {node.name: operator_of(node) for node in protos.all_nodes(draft.case.model)}
        draft, done = BY_NAME[name].remedy.apply(draft, operators)
        changed |= set(map(operators.get, done))
    return draft, changed


def check(example, name, seed, folder):
    case, expected = typed(example.network(seed), folder)
    draft, changed = lowered(name, case, folder)
    assert changed, draft.declined
    model = weights.inlined(draft.case.model, folder)
    onnx.checker.check_model(model, full_check=True)
    for output, actual in outputs(model, case.feeds, folder).items():
        right = expected[output]
        if example.tolerance and right.dtype.kind == "f":
            limit = example.tolerance * np.abs(right).max(initial=0)
            np.testing.assert_allclose(actual, right, 0, limit, strict=True)
        else:
            np.testing.assert_array_equal(actual, right, strict=True)
    return changed


@pytest.mark.parametrize("name", sorted({name for _, name in USES}))
def test_a_lowering_gives_onnx_runtimes_results_for_each_of_its_operators(name, tmp_path):
    changed = set()
    for example in (each for each in EXAMPLES if name in each.lowerings):
        for seed in range(example.seeds):
            print(example.name, seed)
            changed |= check(example, name, seed, tmp_path)
    assert changed == set(BY_NAME[name].operators) - ONLY_MADE_NEEDLESS.get(name, set())


def test_every_lowering_has_examples():
    """The three that are left out are in `remedies/test_properties.py`, on extreme values too."""
    others = {"definition", "halved-windows", "all-axes"}
    assert {name for _, name in USES} == BY_NAME.keys() - others


def test_an_attribute_that_a_lowering_does_not_know_is_declined(tmp_path):
    text = (
        "g (float[4] x) => (uint8[4] y) <float s = {2}> { y = QuantizeLinear<precision=10>(x, s) }"
    )
    draft, changed = lowered("float-arithmetic", case_of(parsed(text, 23)), tmp_path)
    assert not changed and "'precision'" in "".join(draft.declined.values())
