"""Real faults are fixed, or put into the table."""

import threading

import numpy as np
import onnx
import pytest

import onnxreduce
from benchmarks.networks import fixture, spliced
from onnxreduce._fix import cures
from tests.fix.helpers import (
    ORT,
    assert_right_when_optimized,
    fix,
    remedies,
    shipped,
)
from tests.helpers import BUILD_ONLY, cli, ort_faults, parsed, report, rtx_faults, slow

WRONG_PRODUCT = "t{0} = Transpose(a)  {0} = MatMul(t{0}, v)"


@ort_faults
@pytest.mark.parametrize(
    "name",
    [
        "relu_clip_double",
        "skip_layernorm_axis",
        "transpose_resize_axes",
        *map(slow, ("double_qdq", "layernorm_pow4", "qgemm_bias_scale", "transpose_matvec")),
    ],
)
@pytest.mark.slow
def test_a_fault_inside_a_large_network(name, tmp_path):
    net = spliced("densenet121" if name == "transpose_matvec" else "transformer", name, size=32)
    result = fix(net, tmp_path, **ORT)
    assert_right_when_optimized(shipped(result, net), net)
    (change,) = result.changes
    assert all(each.startswith("fault/") for each in change.nodes)
    assert result.minimal and not (change.is_last_resort or result.settings)
    assert result.error_after < 1e-4 and result.fixed_ms > 0


@ort_faults
def test_cures_are_tried_under_the_users_names_when_repros_are_anonymous(tmp_path, monkeypatch):
    labs, rewrites = [], cures.rewrites
    monkeypatch.setattr(cures, "rewrites", lambda lab: labs.append(lab) or rewrites(lab))
    result = fix(fixture("transpose_matvec"), tmp_path, anonymize=True, **ORT)
    assert result.status == "fixed" and result.faults[0].failure.output != "y"
    assert [(lab.failure.output, list(lab.evidence.actual)) for lab in labs] == [("y", ["y"])]


@ort_faults
def test_two_faults_and_every_site_of_each(tmp_path):
    net = parsed(
        f"""g (float[3,3] a, float[3] v, double[4] d) => (float[3] p, float[3] q, double[4] y)
            <double low = {{-1}}, double high = {{1}}> {{
            {WRONG_PRODUCT.format("p")}  b = Exp(a)  tq = Transpose(b)  q = MatMul(tq, v)
            r = Relu(d)  y = Clip(r, low, high)
        }}"""
    )
    result = fix(net, tmp_path, **ORT)
    assert_right_when_optimized(shipped(result, net), net)
    assert sorted(len(each.nodes) for each in result.changes) == [1, 2]
    assert [each.directory.name for each in result.faults] == ["1", "2"]
    assert all(each.verified for each in result.faults)


@ort_faults
def test_a_place_that_only_looks_alike_is_left_alone(tmp_path):
    net = parsed(
        """g (float[3,3] a, float[3] v, float[3,3] m) => (float[3] y, float[3,3] z) {
            [wrong] t = Transpose(a)  [product] y = MatMul(t, v)
            [sound] u = Transpose(m)  z = MatMul(u, a)
        }"""
    )
    (change,) = fix(net, tmp_path, **ORT).changes
    assert change.nodes in (("wrong",), ("product",))  # Whichever remedy was timed as faster.


@ort_faults
@pytest.mark.parametrize(
    "second",
    [
        "t = Transpose(past)  q = MatMul(t, v)",
        f"""q = If(c) <then_branch = b () => (float[3] r) {{ {WRONG_PRODUCT.format("r")} }},
                       else_branch = e () => (float[3] s) {{ s = Abs(v) }}>""",
    ],
    ids=["zeros", "a branch that is not taken"],
)
def test_a_place_that_no_sample_depends_on_keeps_its_change(second, tmp_path):
    net = parsed(
        f"""g (float[3,3] a, float[3,3] past, float[3] v, bool c) => (float[3] y) {{
            {WRONG_PRODUCT.format("p")}  {second}  y = Add(p, q)
        }}""",
        past=np.zeros((3, 3)),
        c=False,
    )
    result = fix(net, tmp_path, **ORT)
    later = {**net.inputs, "past": net.inputs["a"], "c": np.array(True)}
    assert_right_when_optimized(shipped(result, net), net, later)
    assert "no sample would show" in result.changes[-1].why


@ort_faults
def test_a_change_inside_a_function_is_in_the_file(tmp_path):
    net = parsed(
        f"""g (float[3,3] a, float[3,3] past, float[3] v) => (float[3] y) {{
            {WRONG_PRODUCT.format("p")}  q = local.Pool(past, v)  y = Add(p, q)
        }}
        <domain: "local", opset_import: ["" : 17]>
        Pool (a, v) => (r) {{ {WRONG_PRODUCT.format("r")} }}""",
        past=np.zeros((3, 3)),
    )
    result = fix(net, tmp_path, **ORT)
    model = shipped(result, net)
    assert_right_when_optimized(model, net, {**net.inputs, "past": net.inputs["a"]})
    listed = {name for each in result.changes for name in each.nodes}
    assert len(listed) == 2 and listed <= {node.name for node in model.graph.node}


def test_a_remedy_that_does_not_apply_says_why(tmp_path):
    net = parsed("""g (float[3,2] x) => (float[N,2] y) { n = Neg(x)  y = Unique<axis = 0>(n) }""")

    def refuses(model, _):
        return any(node.op_type == "Unique" for node in model.graph.node)

    (blocker,) = fix(net, tmp_path, check=refuses, repeats=1).blockers
    (reason,) = blocker.declined
    assert reason == "compacted: it has an axis"
    assert reason in (tmp_path / "out" / "report.md").read_text()


@ort_faults
def test_dynamic_shapes_metadata_and_unused_inputs_stay(tmp_path):
    net = parsed(
        f"""g (float[n,m] a, float[n] v, float[1] unused) => (float[m] y) {{
            {WRONG_PRODUCT.format("y")}
        }}"""
    )
    model, last = net.model, net.model.graph.node[-1]
    model.producer_name, model.model_version, model.doc_string = "ours", 7, "Release 3."
    model.graph.doc_string, last.doc_string = "The graph.", "A product."
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    last.metadata_props.add(key="namespace", value="head.fc")
    fixed = shipped(fix(net, tmp_path, **ORT), net)
    larger = {**net.inputs, "a": np.arange(25, dtype="f4").reshape(5, 5), "v": np.ones(5, "f4")}
    assert_right_when_optimized(fixed, net, larger)
    (product,) = (each for each in fixed.graph.node if each.op_type == "MatMul")
    assert (fixed.graph.doc_string, product.doc_string) == ("The graph.", "A product.")
    assert product.metadata_props == last.metadata_props
    for each in (fixed, model):
        each.ClearField("graph")
    assert fixed == model


@ort_faults
@pytest.mark.parametrize(
    "text",
    [
        f"""{{ y = If(c) <
            then_branch = b () => (float[3] p) {{ {WRONG_PRODUCT.format("p")} }},
            else_branch = e () => (float[3] q) {{ q = Neg(v) }}> }}""",
        f"""{{ y = local.Product(a, v) }}
        <domain: "local", opset_import: ["" : 17]>
        Product (a, v) => (p) {{ {WRONG_PRODUCT.format("p")} }}""",
    ],
    ids=["a body", "a function"],
)
def test_a_fault_below_the_main_graph(text, tmp_path):
    net = parsed(f"g (float[3,3] a, float[3] v, bool c) => (float[3] y) {text}", c=True)
    assert_right_when_optimized(shipped(fix(net, tmp_path, **ORT), net), net)


@ort_faults
def test_stale_declarations_are_dropped(tmp_path):
    assert remedies(fix(fixture("stale_value_info"), tmp_path, **ORT)) == ["drop-value-info"]


@ort_faults
def test_a_stopped_run_goes_on_and_a_finished_one_repeats_no_check(tmp_path):
    net, stop = fixture("layernorm_pow4"), threading.Event()

    def progress(now):
        if now.phase == "remedies" and now.checks > 3:
            stop.set()

    first = fix(net, tmp_path, stop=stop, progress=progress, **ORT)
    assert (first.status, first.is_cut_short, first.complete) == ("not-fixed", True, False)
    assert not (tmp_path / "out" / "fixed.onnx").exists()
    second, journal = fix(net, tmp_path, **ORT), tmp_path / "out" / "journal.jsonl"
    model, lines = shipped(second, net), journal.read_text()
    assert shipped(fix(net, tmp_path, **ORT), net) == model and journal.read_text() == lines

    stop.clear()
    with pytest.raises(onnxreduce.Stopped, match="That run's results stay in"):
        fix(net, tmp_path, stop=stop, progress=progress, **ORT)
    with pytest.raises(onnxreduce.InputError):
        fix(net, tmp_path, freeze=["typo"], **ORT)
    assert onnx.load(second.file) == model and report(tmp_path / "out")["status"] == "fixed"


@ort_faults
def test_with_a_check_of_the_users_the_function_is_kept(tmp_path):
    net = fixture("layernorm_pow4")

    def has_mean_and_sub(model, inputs):
        means = {n.output[0] for n in model.graph.node if n.op_type == "ReduceMean"}
        return any(n.op_type == "Sub" and n.input[1] in means for n in model.graph.node)

    result = fix(net, tmp_path, check=has_mean_and_sub, repeats=1)
    assert not has_mean_and_sub(shipped(result, net), None) and result.fixed_ms is None
    assert "passes your check" in (tmp_path / "out" / "report.md").read_text()


def test_what_no_change_gets_past_is_not_called_fixed(tmp_path):
    net = parsed("g (float[2] x) => (float[2] y) { a = Sin(x)  b = Neg(a)  y = Sin(b) }")
    result = fix(
        net, tmp_path, check=lambda m, _: any(n.op_type == "Sin" for n in m.graph.node), repeats=1
    )
    (row,) = result.blockers
    assert (result.status, result.file, result.complete) == ("not-fixed", None, True)
    assert (row.operator, row.count) == ("Sin", 2)


@rtx_faults
@pytest.mark.parametrize(
    ("name", "remedy"), [("computed_axes", "fold-constants"), ("scatter_add", "one-hot")]
)
def test_a_refused_operator(name, remedy, tmp_path):
    net = fixture(name)
    result = fix(net, tmp_path, **BUILD_ONLY)
    assert_right_when_optimized(shipped(result, net), net)
    assert remedies(result) == [remedy]
    assert "was not run on it" in (tmp_path / "out" / "report.md").read_text()


def with_determinants(count):
    """TensorRT has no Det, and `fix` no lowering for it."""
    sites = (f"d{i} = Det(x{i})  x{i + 1} = Tanh(x{i})" for i in range(count))
    outputs = ", ".join(f"float d{i}" for i in range(count))
    return f"""g (float[2,2] x0, float[2,2] z, int64[1] axes) => ({outputs}, float[a,b] y) {{
        {"  ".join(sites)}  s = Add(z, x{count})  y = ReduceSum(s, axes)
    }}"""


@rtx_faults
def test_the_table_has_every_blocker_with_all_its_sites(tmp_path):
    model, inputs = parsed(with_determinants(12), axes=[1]).save(tmp_path)
    words = (
        "fix",
        model,
        "--inputs",
        inputs,
        "--build-only",
        "--repeats",
        1,
        "-o",
        tmp_path / "out",
    )
    assert "The list is complete" in cli(*words, expect=1).stdout
    found = report(tmp_path / "out")
    rows = {each["operator"]: each for each in found["blockers"]}
    assert {name: each["count"] for name, each in rows.items()} == {"Det": 12, "ReduceSum": 1}
    assert "'axes'" in rows["ReduceSum"]["hint"] and "--freeze" in rows["ReduceSum"]["hint"]
    assert found["file"] is None and len(found["faults"]) == 2


@rtx_faults
def test_all_finds_the_sites_of_a_blocker_at_once(tmp_path):
    net = parsed(with_determinants(12), axes=[1])
    options = {"all_faults": True, "diagnose": False, **BUILD_ONLY}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, **options)
    assert len(result.further) == 1 and not result.unfinished
    assert sum(map(len, result.notes)) < 1000


@rtx_faults
def test_an_input_is_frozen_only_when_asked(tmp_path):
    net = parsed(
        "g (float[2,3] x, int64[1] axes) => (float[a,b] y) { y = ReduceSum(x, axes) }", axes=[1]
    )
    assert fix(net, tmp_path, **BUILD_ONLY).status == "not-fixed"
    result = fix(net, tmp_path, freeze=["axes"], **BUILD_ONLY)
    assert_right_when_optimized(shipped(result, net), net)
    assert remedies(result) == ["freeze"]


@ort_faults
@pytest.mark.parametrize(
    "ending",
    [
        "n = RandomNormalLike<scale=1e-6>(a) y = Add(a, n)",
        slow("r = Constant<value_float=0.5>() y = Dropout(a, r, training)"),
    ],
)
def test_a_fault_is_seen_and_fixed_in_an_output_that_a_random_node_feeds(tmp_path, ending):
    net = parsed(
        f"""g (float[2,8,8] x, bool training) => (float[2,8] y, float[2,8,8] z)
        <float[8] v = {{1, 2, 3, 4, 5, 6, 7, 8}}> {{
            t = Transpose<perm=[0,2,1]>(x) a = MatMul(t, v) {ending} z = Relu(x) }}""",
        training=True,
    )
    result = fix(net, tmp_path, **ORT, diagnose=False)
    assert [node.op_type for node in result.faults[0].nodes] == ["Transpose", "MatMul"]
    kinds = {node.op_type for node in shipped(result, net).graph.node}
    assert kinds & {"RandomNormalLike", "Dropout"}
    assert not onnxreduce.check(result.file, net.inputs, **ORT).fails
