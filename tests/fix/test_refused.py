"""`fix` on models that TensorRT-RTX refuses, with its real parser and builder and no GPU."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxreduce
from benchmarks.networks import fixture
from benchmarks.refused import NAMES, PROFILES, exact_outputs, worst_error
from onnxreduce._core.request import Run
from onnxreduce._fix.remedies.lowerings import LOWERINGS
from onnxreduce._fix.report import NEVER_COMPARED, summary
from onnxreduce._run.sides import Sides
from tests.fix.helpers import fix, remedies, shipped
from tests.helpers import BUILD_ONLY, ROOT, parsed, rtx_faults, slow

pytestmark = rtx_faults


def fixed(net, folder, **options):
    result = fix(net, folder, **BUILD_ONLY, **options)
    model = shipped(result, net)
    assert worst_error(model, net) < 1e-5
    return result, model


def left(net, folder, **options):
    result = fix(net, folder, **BUILD_ONLY, **options)
    assert result.status == "not-fixed"
    return result, {each.operator: each for each in result.blockers}


def profile(name, *shapes):
    corners = ("min_shapes", "opt_shapes", "max_shapes")
    return {corner: {name: shape} for corner, shape in zip(corners, shapes, strict=True)}


@pytest.fixture
def no_lowerings(monkeypatch):
    monkeypatch.setattr("onnxreduce._fix.refusals.LOWERINGS", ())
    monkeypatch.setattr("onnxreduce._fix.remedies.LOWERINGS", ())


@pytest.mark.parametrize("name", [*NAMES[::2], *map(slow, NAMES[1::2])])
def test_a_refused_model_builds_and_keeps_its_values(name, tmp_path):
    result, model = fixed(fixture(name), tmp_path, **PROFILES.get(name, {}))
    assert not result.faults and result.minimal
    assert {each.domain for each in model.opset_import} == {""}
    assert all(each.cost and "refuses nodes of this kind" in each.why for each in result.changes)
    assert "Cuda" not in "".join(each.why for each in result.changes)


def test_the_report_says_how_to_build_the_model_as_it_was_tested(tmp_path):
    shapes = profile("x", [1, 6, 16], [2, 6, 16], [8, 6, 16])
    result, _ = fixed(fixture("dynamic_quant"), tmp_path, workspace=64, **shapes)
    assert result.build_command.startswith(
        "tensorrt_rtx --onnx=fixed.onnx --saveEngine=fixed.engine --memPoolSize=workspace:64 "
        "--minShapes=x:1x6x16 --optShapes=x:2x6x16 --maxShapes=x:8x6x16 "
    )
    for kind in ("md", "html", "json"):
        assert result.build_command in (result.directory / f"report.{kind}").read_text()


def test_the_report_says_if_the_inputs_were_random(tmp_path):
    net = fixture("maxpool_indices")
    for inputs in (None, net.inputs):
        result = onnxreduce.fix(net.model, inputs, output_dir=tmp_path, **BUILD_ONLY)
        assert ("were random" in (tmp_path / "report.md").read_text()) == (inputs is None)
        assert result.passes


def test_reduce_points_to_fix_for_an_operator_of_onnx_runtimes(tmp_path):
    net = parsed("g (float[4] x) => (float[4] y) { y = com.microsoft.QuickGelu(x) }", x=[1] * 4)
    net.model.opset_import.add(domain="com.microsoft", version=1)
    summary = onnxreduce.diagnose(net.model, net.inputs, **BUILD_ONLY).summary
    assert "onnxreduce fix rewrites" in summary and "needs a plugin" not in summary


def test_what_the_target_takes_is_not_lowered(tmp_path):
    net = parsed(
        """g (float[1,2,4,4] x) => (float[1,2,2,2] y, int64[1,2,2,2] i, float[1,2,2,2] z) {
            y, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
            z = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        }"""
    )
    result, model = fixed(net, tmp_path)
    assert [each.nodes for each in result.changes] == [("MaxPool_0",)]
    assert [each.name for each in model.graph.node if each.op_type == "MaxPool"] == ["MaxPool_1"]


def test_giving_up_quantisation_is_said_with_its_reason_and_its_cost(tmp_path):
    result, model = fixed(fixture("matmul_nbits"), tmp_path, **PROFILES["matmul_nbits"])
    (change,) = result.changes
    assert change.remedy == "float-weights" and "only with a GPU" in change.why
    assert (change.cost.weight_bytes_before, change.cost.weight_bytes_after) == (2560, 16384)
    # At the profile's largest batch, which is twice the sample's.
    assert change.cost.tensor_bytes_after == 4 * 4 * 3 * 64
    text = (tmp_path / "out" / "report.md").read_text()
    assert "weights 2.6 kB before and 16.4 kB after" in text
    assert model.opset_import[0].version == 17


def test_the_reference_does_not_saturate_on_any_cpu():
    net = fixture("dynamic_quant")
    (right,) = ReferenceEvaluator(net.model).run(None, net.inputs)
    np.testing.assert_allclose(exact_outputs(net.model, net.inputs)["y"], right, 1e-6, 1e-6)


def test_the_reference_does_not_round_activations_for_4_bit_weights(tmp_path):
    net = fixture("matmul_nbits")
    for each in (each for each in net.model.graph.node if each.op_type == "MatMulNBits"):
        each.attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    model = shipped(fix(net, tmp_path, **BUILD_ONLY), net)
    assert worst_error(model, fixture("matmul_nbits")) < 1e-5


def test_a_model_that_makes_much_of_a_last_bit_is_checked_change_by_change(tmp_path):
    net = parsed(
        """g (float[400] x) => (float[400] y) <float huge = {1e7}> {
            g = com.microsoft.FastGelu(x)  m = Mul(g, huge)  y = Sin(m) }"""
    )
    net.model.opset_import.add(domain="com.microsoft", version=1)
    result = fix(net, tmp_path, **BUILD_ONLY)
    assert worst_error(shipped(result, net), net) > 0.1
    assert any("tiny rounding differences" in each for each in result.notes)


def test_an_operator_that_is_too_new_is_written_by_its_definition(tmp_path):
    net = parsed("g (float[9] x) => (float[9] y) { y = Swish(x) }", 24)
    assert remedies(fixed(net, tmp_path)[0]) == ["definition"]


def test_int8_that_is_left_between_lowered_nodes_goes_too(tmp_path):
    net = parsed(
        """g (float[1,1,4,4] x) => (float[1,1,3,3] y) <float s = {0.03}, int8 z = {9}> {
            q = QuantizeLinear(x, s, z)  p = MaxPool<kernel_shape=[2,2]>(q)
            y = DequantizeLinear(p, s, z) }"""
    )
    assert remedies(fixed(net, tmp_path)[0]) == ["float-arithmetic", "wider-type"]


def test_an_old_opset_is_raised_first(tmp_path):
    net = parsed("g (float[9] x) => (int64[1] y) { y = ArgMax(x) }", 9)
    assert remedies(fixed(net, tmp_path)[0]) == ["opset-11", "two-dimensions"]


@pytest.mark.parametrize(
    "text",
    [
        """g (float[9] x, bool c) => (int64[1] y) { y = If(c) <
            then_branch = a () => (int64[1] u) { u = ArgMax(x) },
            else_branch = b () => (int64[1] v) { v = ArgMin(x) }> }""",
        """g (float[9] x) => (int64[1] y) { y = local.Best(x) }
           <domain: "local", opset_import: ["" : 17]> Best (u) => (v) { v = ArgMax(u) }""",
    ],
)
def test_a_refusal_in_a_branch_or_a_function(text, tmp_path):
    assert "two-dimensions" in remedies(fixed(parsed(text), tmp_path)[0])


def test_an_error_that_names_no_node(tmp_path):
    net = fixture("loop_growing")
    for each in (*net.model.graph.input, *net.model.graph.node[1].attribute[0].g.input[2:3]):
        each.type.tensor_type.shape.dim[0].dim_param = "N"
    net.model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "M"
    assert remedies(fixed(net, tmp_path)[0]) == ["scan-outputs"]


@pytest.mark.parametrize("name", ["sequence_ops", "loop_growing"])
def test_a_parser_that_names_one_node_by_its_output(name, tmp_path, monkeypatch):
    """As TensorRT 8's does."""
    run = Sides.run

    def as_in_8(sides, case, side, **more):
        result = run(sides, case, side, **more)
        for node_name, message in result.details.pop("refused", ())[:1]:
            node = next(each for each in case.model.graph.node if each.name == node_name)
            words = f"with the output '{node.output[0]}'"
            result = replace(result, message=message.replace(f"'{node_name}'", words, 1))
        return result

    monkeypatch.setattr(Sides, "run", as_in_8)
    assert not fixed(fixture(name), tmp_path, **PROFILES.get(name, {}))[0].faults


SORT = """g (float[1,N] x) => (float[1,K] y, int64[1,K] i) <int64[1] most = {5000}> {
    size = Shape<start=1>(x)  k = %s  y, i = TopK(x, k) }"""


def test_a_bound_comes_from_the_profile_or_from_a_constant(tmp_path):
    x, shapes = np.random.default_rng(0).permutation(4000)[None], [(1, 9), (1, 4000), (1, 8000)]
    for number, (k, rounds) in enumerate([("Identity(size)", 3), ("Min(size, most)", 2)]):
        net = parsed(SORT % k, x=x)
        _, model = fixed(net, tmp_path / str(number), **profile("x", *shapes))
        assert [each.op_type for each in model.graph.node].count("TopK") == rounds
        for shape in shapes:
            assert worst_error(model, parsed(SORT % k, x=np.resize(x, shape))) == 0


def test_without_a_bound_nothing_is_lowered(tmp_path):
    _, rows = left(parsed(SORT % "Identity(size)", x=np.arange(4000)[None]), tmp_path)
    assert any("needs a bound" in each for each in rows["TopK"].declined)


def test_a_loop_is_unrolled_as_far_as_the_profile_goes(tmp_path):
    text = """g (float[N,3] x) => (float[M,3] y)
    <int64 zero = {0}, bool yes = {1}, float[1,3] first = {1,2,3}> {
        shape = Shape(x)  steps = Gather(shape, zero)
        y = Loop(steps, yes, first) <body = b (int64 i, bool go, float[?,3] seen)
        => (bool on, float[?,3] more) {
            on = Identity(go)  row = Gather(x, i)  mean = ReduceMean<axes=[0]>(seen)
            next = Add(mean, row)  more = Concat<axis=0>(seen, next)
        }> }"""
    result, model = fixed(parsed(text), tmp_path, **profile("x", (1, 3), (2, 3), (5, 3)))
    assert remedies(result) == ["unrolled"]
    for steps in range(1, 6):
        assert worst_error(model, parsed(text, x=np.arange(3 * steps).reshape(-1, 3))) < 1e-6


def test_random_outputs_are_compared_too(tmp_path, monkeypatch):
    net = parsed(
        """g (float[9] x) => (float[1] y) {
            i = ArgMax(x)  f = Cast<to=1>(i)  noise = RandomNormalLike(f)  y = Add(f, noise) }"""
    )
    assert fix(net, tmp_path / "right", **BUILD_ONLY).status == "fixed"
    monkeypatch.setattr(
        "onnxreduce._fix.remedies.writer.Value.unsqueeze",
        lambda x, *axes: (-x).reshape(1, -1),
    )
    _, rows = left(net, tmp_path / "wrong")
    assert any("original's results" in each for each in rows["ArgMax"].declined)


def test_the_table_has_every_error_of_the_parser(tmp_path, no_lowerings):
    result, rows = left(fixture("sequence_ops"), tmp_path)
    counts = {operator: each.count for operator, each in rows.items()}
    assert counts == {"SplitToSequence": 1, "SequenceAt": 2, "ConcatFromSequence": 1}
    assert result.complete


@pytest.mark.parametrize(
    ("name", "operator", "needs_a_plugin"),
    [
        ("matmul_nbits", "MatMulNBits", False),
        ("group_query_attention", "GroupQueryAttention", False),
        ("ort_fused_bert", "BiasGelu", True),
    ],
)
def test_only_a_missing_operator_needs_a_plugin(
    name, operator, needs_a_plugin, tmp_path, no_lowerings
):
    result, rows = left(fixture(name), tmp_path)
    assert ("--plugins" in rows[operator].hint) == needs_a_plugin
    (fault,) = (each for each in result.faults if each.directory == rows[operator].repro)
    assert fault.diagnosis.verdict == "unsupported"
    assert ("plugin" in fault.diagnosis.summary) == needs_a_plugin


def test_a_type_that_tensorrt_lacks_in_the_interface_is_named(tmp_path):
    net = parsed(
        "g (uint32[4] x, float[4] z) => (float[4] y) { f = Cast<to=1>(x) y = Add(f, z) }", x=[1] * 4
    )
    result, rows = left(net, tmp_path)
    assert rows["input or output"].nodes == ("x",) and "UINT32" in rows["input or output"].hint
    assert not (result.complete or result.faults)


def test_a_shape_that_the_parser_gets_wrong_is_a_bug(tmp_path):
    net = parsed("g (float[4] x, float[2,4,1] z) => (float[2,1] y) { y = MatMul(x, z) }")
    result, _ = fixed(net, tmp_path)
    assert remedies(result) == ["matrices"]
    assert [each.diagnosis.verdict for each in result.faults] == ["runtime-bug"]


def test_no_message_speaks_of_the_missing_gpu():
    net = fixture("argmax_rank1")
    message = onnxreduce.check(net.model, net.inputs, **BUILD_ONLY).failures[0].message
    assert "at least 2 dimensions" in message and "cuda" not in message.lower()


def test_the_manual_lists_each_lowering_with_its_operators():
    text = (ROOT / "docs" / "lowerings.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` \| (.*?) \|", text, re.M)
    listed = {name: set(operators.split(", ")) for name, operators in rows}
    assert list(listed) == [each.remedy.name for each in LOWERINGS]
    for each in LOWERINGS:
        names = {re.sub(r"com\.microsoft\.(\w+)", r"*\1*", name) for name in each.operators}
        assert listed[each.remedy.name] == names


def test_it_says_whether_the_reference_could_compare_the_two_models(tmp_path, monkeypatch):
    net = fixture("argmax_rank1")
    compared = fix(net, tmp_path / "compared", **BUILD_ONLY)
    monkeypatch.setattr(Sides, "run_baseline", lambda *_: Run(problem="error", message="No."))
    blind = fix(net, tmp_path / "blind", **BUILD_ONLY)
    claims = [
        "gives the original model's outputs" in " ".join(summary(e)) for e in (compared, blind)
    ]
    assert claims == [True, False] and NEVER_COMPARED in blind.notes
