"""Odd models are checked and reduced like any other; unusable ones get their precise reason."""

import importlib
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxreduce
from benchmarks.backend_nodes import node_cases, survey
from onnxreduce import InputError
from onnxreduce._core.options import Options
from onnxreduce._graph import protos
from onnxreduce._graph.load import load
from onnxreduce._inputs.samples import load_samples
from tests.helpers import operators, ort_faults, parsed, rtx_faults

QUICK = {"target": "onnxruntime", "keep_values": True, "diagnose": False}


def faulty(opset=17):
    """ONNX Runtime fuses the Transpose into the MatMul wrongly. `w` is large enough to spill."""
    network = parsed(
        """g (float[2,72,72] x) => (float[2,72] y) {
            a = Neg(x)  b = Add(a, w)  t = Transpose<perm=[0,2,1]>(b)  m = MatMul(t, v)  y = Abs(m)
        }""",
        opset,
    )
    random = np.random.default_rng(0)
    for name, shape in (("w", (72, 72)), ("v", (72,))):
        value = random.standard_normal(shape).astype(np.float32)
        network.model.graph.initializer.append(numpy_helper.from_array(value, name))
    return network


def list_weights_as_inputs(model):
    for each in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(each.name, 1, each.dims))


def from_2018(model):
    model.ir_version, model.opset_import[0].version = 3, 9
    del model.opset_import[1:]
    list_weights_as_inputs(model)


def repeat_names_and_unsort(model):
    for node in model.graph.node[1:]:
        node.name = "node"
    protos.assign(model.graph.node, reversed(model.graph.node))
    model.graph.name = ""


def forget_types(model):
    model.graph.output[0].ClearField("type")
    model.graph.input[0].type.tensor_type.ClearField("shape")


def write_as_other_tools_do(model):
    model.opset_import[0].domain = "ai.onnx"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    model.graph.output.append(model.graph.input[0])
    for each in model.graph.initializer:
        each.float_data[:] = numpy_helper.to_array(each).ravel()
        each.ClearField("raw_data")


def save_external(model, folder, location="model.onnx_data"):
    onnx.save(
        model,
        folder / "model.onnx",
        save_as_external_data=True,
        location=location,
        size_threshold=0,
    )
    return folder / "model.onnx"


def refusal(model, folder):
    """Both commands give the same reason, and leave nothing behind."""
    with pytest.raises(InputError) as checked:
        onnxreduce.check(model, target="onnxruntime")
    with pytest.raises(InputError) as reduced:
        onnxreduce.reduce(model, output_dir=folder / "out", **QUICK)
    assert str(reduced.value)[:80] == str(checked.value)[:80]
    assert not (folder / "out" / "repro.onnx").exists()
    return str(checked.value)


def assert_finds_the_fault(model, inputs, folder):
    assert onnxreduce.check(model, inputs, target="onnxruntime").failures[0].kind == "values"
    assert onnxreduce.reduce(model, inputs, output_dir=folder / "out", **QUICK).minimal
    assert operators(folder / "out") == ["Transpose", "MatMul"]


@ort_faults
@pytest.mark.parametrize(
    "oddity",
    [
        from_2018,
        list_weights_as_inputs,
        repeat_names_and_unsort,
        forget_types,
        write_as_other_tools_do,
    ],
)
def test_an_odd_model_reduces_to_the_same_nodes(tmp_path, oddity):
    network = faulty()
    oddity(network.model)
    assert_finds_the_fault(*network.save(tmp_path), tmp_path)


@ort_faults
@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_the_cache_of_hugging_face(tmp_path):
    network = faulty()
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc" / "onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    save_external(network.model, blobs)
    for number, name in enumerate(("model.onnx", "model.onnx_data")):
        (blobs / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../../../blobs/{number}")
    assert_finds_the_fault(snapshot / "model.onnx", network.inputs, tmp_path)


@pytest.mark.parametrize(
    ("ir_version", "opset", "words"),
    [
        (99, 17, "IR version"),
        (10, 99, "99"),
    ],
)
def test_a_version_that_the_reference_lacks_is_no_failure(tmp_path, ir_version, opset, words):
    model = parsed("g (float[2] x) => (float[2] y) { y = Add(x, x) }", opset).model
    model.ir_version = ir_version
    message = refusal(model, tmp_path)
    assert "The reference, ONNX Runtime, cannot run" in message and words in message


def large_tensors_everywhere():
    """Large weights are moved to a file, wherever they stand."""
    values = np.arange(5000, dtype=np.float32)
    model = parsed(
        """g (float[5000] x, bool c, int64[1] key) => (float[5000] y, int64[1] label) {
            k = Constant<value = float[1] {0}>()
            b = If(c) <
                then_branch = t () => (float[5000] p) <float[1] inner = {0}> { p = Add(x, inner) },
                else_branch = e () => (float[5000] q) { q = Neg(x) }>
            f = local.Shift(b)
            y = Sum(f, k)
            label = ai.onnx.ml.LabelEncoder(key)
        }
        <domain: "local", opset_import: ["" : 17]>
        Shift (a) => (z) { z = Add(a, s)  s = Constant<value = float[1] {0}>() }"""
    ).model
    for tensor in protos.all_tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    model.opset_import.add(domain="ai.onnx.ml", version=4)
    keys = numpy_helper.from_array(values.astype(np.int64))
    default = numpy_helper.from_array(np.array([-1]))
    for name, value in (("keys", keys), ("values", keys), ("default", default)):
        model.graph.node[-1].attribute.append(helper.make_attribute(f"{name}_tensor", value))
    return model


def with_a_sparse_weight():
    model = parsed("g (float[9000] x) => (float[9000] y) { y = Add(x, w) }").model
    values = numpy_helper.from_array(np.ones(5000, np.float32), "w")
    indices = numpy_helper.from_array(np.arange(5000))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [9000]))
    return model


def test_moving_the_weights_breaks_nothing():
    assert not onnxreduce.check(large_tensors_everywhere(), target="onnx-reference").fails
    assert not onnxreduce.check(with_a_sparse_weight(), target="onnxruntime").fails


@rtx_faults
def test_tensorrt_builds_what_we_hand_it():
    model = faulty().model
    from_2018(model)
    model.opset_import[0].version = 11
    repeat_names_and_unsort(model)
    assert not onnxreduce.check(model, build_only=True, repeats=1).fails


@rtx_faults
@pytest.mark.parametrize(("dtype", "fails"), [(np.float64, False), (np.int16, True)])
def test_tensorrt_sees_a_large_weight_as_it_is_in_the_file(dtype, fails):
    """Its parser refuses float64 only as external data, and int16 only when it is not."""
    model = parsed("g (float[2] x) => (float[2] y) { y = Neg(x) }").model
    model.graph.initializer.append(numpy_helper.from_array(np.ones(5000, dtype), "w"))
    assert onnxreduce.check(model, build_only=True, repeats=1).fails == fails


@rtx_faults
def test_an_engine_is_no_model(tmp_path):
    model, _ = faulty().save(tmp_path)
    script = (
        "import sys, tensorrt_rtx as trt\n"
        "logger = trt.Logger(); builder = trt.Builder(logger)\n"
        "network = builder.create_network(0); parser = trt.OnnxParser(network, logger)\n"
        "parser.parse_from_file(sys.argv[1])\n"
        "plan = builder.build_serialized_network(network, builder.create_builder_config())\n"
        "open(sys.argv[1], 'wb').write(plan)"
    )
    subprocess.run([sys.executable, "-c", script, model], check=True)
    assert "a TensorRT engine" in refusal(model, tmp_path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04", "checkpoint"),
        (b'\x08\x00\x00\x00\x00\x00\x00\x00{"w":{}}', "checkpoint"),
        (b"<\n   ir_version: 10", "ONNX as text"),
        pytest.param(faulty().model.SerializeToString()[:9000], "truncated", id="truncated"),
    ],
)
def test_a_file_of_another_kind(tmp_path, content, words):
    (tmp_path / "model.onnx").write_bytes(content)
    assert words in refusal(tmp_path / "model.onnx", tmp_path)


def test_a_path_that_is_no_file(tmp_path):
    assert "cannot be read" in refusal(tmp_path / "gone.onnx", tmp_path)
    assert "is a folder" in refusal(tmp_path, tmp_path)


def test_external_data_that_is_missing_or_short(tmp_path):
    path = save_external(faulty().model, tmp_path)
    data = tmp_path / "model.onnx_data"
    unloaded = onnx.load(path, load_external_data=False)
    assert "Pass the model's path" in refusal(unloaded, tmp_path)
    data.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert "too short" in refusal(path, tmp_path)
    for tensor in unloaded.graph.initializer:
        protos.keep(tensor.external_data, lambda each: each.key == "location")
    path.write_bytes(unloaded.SerializeToString())
    assert "43 bytes for the weight 'w'" in refusal(path, tmp_path)
    data.unlink()
    assert "model.onnx_data is missing" in refusal(path, tmp_path)


@pytest.mark.parametrize("location", ["../w.bin", "a/../../w.bin", "..\\w.bin", "{outside}/w.bin"])
def test_external_data_outside_the_folder(tmp_path, location):
    (tmp_path / "inner").mkdir()
    model = onnx.load(save_external(faulty().model, tmp_path, "w.bin"), load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(outside=tmp_path)
    (tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal(tmp_path / "inner" / "m.onnx", tmp_path)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = Add(x, gone)", "nothing produces the tensor 'gone'"),
        ("y = Neg(x)  y = Abs(x)", "'y' twice"),
        ("y = Add(x, z)  z = Neg(y)", "depends on itself"),
        ('y = local.F(x) } <domain: "local"> F (a) => (b) { b = local.F(a)', "calls itself"),
    ],
)
def test_an_invalid_graph(tmp_path, body, words):
    model = parsed(f"g (float[2] x) => (float[2] y) {{ {body} }}").model
    assert words in refusal(model, tmp_path)


def nested(depth):
    model = parsed("g (float[2] x, bool c) => (float[2] y0) { y0 = Neg(x) }").model
    graph = model.graph
    for level in range(1, depth + 1):
        (node,) = graph.node
        node.op_type, node.input[0] = "If", "c"
        for branch, name in (("else_branch", f"e{level}"), ("then_branch", f"y{level}")):
            graph = node.attribute.add(name=branch, type=onnx.AttributeProto.GRAPH).g
            graph.name = name
            graph.node.append(helper.make_node("Neg", ["x"], [name]))
            graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]))
    return model


def test_the_limit_of_nesting(tmp_path):
    # By a predicate, as ONNX Runtime 1.23 takes exponential time to load such a model.
    assert not onnxreduce.check(nested(30), check=lambda model, inputs: False).fails
    assert "more than 30 deep" in refusal(nested(31), tmp_path)
    (tmp_path / "deep.onnx").write_bytes(nested(40).SerializeToString())
    assert "more than 30 deep" in refusal(tmp_path / "deep.onnx", tmp_path)


def test_functions_that_expand_without_end(tmp_path):
    functions = "".join(
        f'<domain: "local"> F{n} (a) => (c) {{ b = local.F{n + 1}(a)  c = local.F{n + 1}(b) }}'
        for n in range(40)
    )
    model = parsed(f"g (float[2] x) => (float[2] y) {{ y = local.F0(x) }} {functions}").model
    assert "more than 2,000,000 nodes" in refusal(model, tmp_path)


def test_no_damage_to_a_model_gives_a_traceback(tmp_path):
    model = nested(1)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    model.graph.initializer.append(numpy_helper.from_array(np.ones(2, np.float32), "w"))
    data, path = model.SerializeToString(), tmp_path / "model.onnx"
    refused = 0
    for at in range(len(data)):
        flipped = (data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for bit in (8, 128))
        for damaged in (data[:at], *flipped):
            path.write_bytes(damaged)
            try:
                load_samples(load(path, tmp_path)[0], None, Options())
            except InputError:
                refused += 1
    assert refused > len(data)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"target": "onnxruntime"}, 40),
        ({"target": "onnx-reference"}, 20),
        pytest.param({"build_only": True, "repeats": 1}, 4, marks=rtx_faults),
    ],
)
@pytest.mark.slow
def test_a_sample_of_the_backend_node_tests(options, count):
    tests = node_cases(operators=15)
    counts, faults = survey(tests[:: len(tests) // count], Options(**options))
    assert not faults
    assert counts["passes"] and counts["cuts"] and counts["rewrites"]


def test_no_cut_rests_on_a_stand_in_of_the_wrong_shape():
    """ONNX Runtime lacks the operator of these tests, and ONNX cannot infer its output's shape."""
    importlib.import_module("onnx.backend.test.case.node.hammingwindow")
    tests = [each for each in node_cases(operators=1) if "hammingwindow" in each.name]
    assert tests and not survey(tests, Options(target="onnxruntime"))[1]
