"""Nothing of the original gets into an anonymised bundle unless the report lists it."""

import threading
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxreduce
from benchmarks.networks import fixture
from onnxreduce._cli import show
from tests.helpers import ort_faults, parsed, report, repro, rtx_faults


def secret(name):
    net = fixture(name)
    net.model = onnx.compose.add_prefix(net.model, "secret/")
    net.inputs = {f"secret/{name}": value for name, value in net.inputs.items()}
    net.model.graph.name = net.model.producer_name = net.model.doc_string = "secret"
    onnx.helper.set_model_props(net.model, {"secret": "secret"})
    return net


def assert_no_secret(folder):
    with zipfile.ZipFile(folder / "bundle.zip") as bundle:
        assert [n for n in bundle.namelist() if b"secret" in n.encode() + bundle.read(n)] == []


@ort_faults
def test_guesses_wildcards_and_a_loader_give_no_name_away(tmp_path):
    net = secret("transpose_matvec")
    net.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "secret_batch"
    net.save(tmp_path, "secret")
    loader = tmp_path / "secret_loader.py"
    code = f"def load_data(): yield dict(numpy.load({str(tmp_path / 'secret.npz')!r}))"
    loader.write_text(f"import numpy\n{code}")
    common = {"target": "onnxruntime", "anonymize": True, "output_dir": tmp_path / "out"}
    for options in (
        {"atol": {"secret/*": 0.01}, "outputs": ["secret*"]},
        {"input_shapes": {"secret_batch": 2}, "val_range": {"secret/*": [0, 1]}},
        {"data_loader_script": loader},
    ):
        assert onnxreduce.reduce(net.model, **common, **options).verified
        assert_no_secret(tmp_path / "out")


@ort_faults
def test_names_weights_and_inputs_are_replaced(tmp_path):
    net = secret("transpose_matvec")
    net.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "secret_batch"
    model, inputs = net.save(tmp_path, "secret")
    options = {"target": "onnxruntime", "atol": {"secret/y": 0.01}, "keep_values": True}
    result = onnxreduce.reduce(
        model, inputs, output_dir=tmp_path / "out", anonymize=True, **options
    )
    assert_no_secret(tmp_path / "out")
    written = repro(tmp_path / "out")
    originals = [*net.inputs.values(), *map(numpy_helper.to_array, net.model.graph.initializer)]
    values = [
        *written.inputs.values(),
        *map(numpy_helper.to_array, written.model.graph.initializer),
    ]
    assert not np.isin(np.concatenate(originals, None), np.concatenate(values, None)).any()
    assert not [line for line in result.anonymization["remains"] if line.startswith("The values")]
    assert "'tensor_" in result.diagnosis.summary
    assert onnxreduce.verify(tmp_path / "out" / "bundle.zip").fails


@rtx_faults
def test_names_are_gone_from_errors_and_logs(tmp_path):
    net = parsed("secret (float[4] secret) => (float[4] y) { [secret_node] y = local.Odd(secret) }")
    result = onnxreduce.reduce(net.model, output_dir=tmp_path, anonymize=True, build_only=True)
    assert "'node_0'" in result.failure.message
    assert_no_secret(tmp_path)


def test_a_constant_that_holds_a_plain_list_is_replaced(tmp_path):
    net = parsed(
        "g (float[3] x) => (float[3] y) "
        "{ w = Constant<value_floats=[1.234, 5.678, 9.012]>() y = Mul(x, w) }"
    )

    def check(model, inputs):
        return [node.op_type for node in model.graph.node] == ["Constant", "Mul"]

    options = {"check": check, "keep_values": True, "anonymize": True}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, **options)
    assert np.float32(5.678).tobytes() not in result.repro.read_bytes()
    assert not [line for line in result.anonymization["remains"] if line.startswith("The values")]


def test_what_the_failure_needs_is_listed(tmp_path, capsys):
    net = parsed("g (float[4] x) => (float[4] y) <float[4] w = {1.25, 7, 3, 9}> { y = Mul(x, w) }")

    def check(model, inputs):
        return any(
            numpy_helper.to_array(each).flat[0] == 1.25
            for each in model.graph.initializer
            if each.name == "w"
        )

    options = {"check": check, "keep_values": True, "anonymize": True}
    show.reduce_result(onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, **options))
    assert "still holds the real values of 1 tensor and your" in capsys.readouterr().err
    remains = report(tmp_path)["anonymization"]["remains"]
    assert "The values of 'w', float32: [1.25, 7.0, 3.0, 9.0]." in remains
    assert any("names" in line for line in remains)
    assert repro(tmp_path).inputs["x"] != pytest.approx(net.inputs["x"])


CHAIN = parsed("g (float[4] x) => (float[4] y) { s = Sin(x) e = Exp(s) y = Neg(e) }")


def operators_in(model):
    return {node.op_type for node in model.graph.node}


def assert_nothing_to_post(folder):
    assert not {"bundle.zip", "report.html", "repro.py"} & {each.name for each in folder.iterdir()}
    assert "Nothing to post" in (folder / "report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("phase", ["chunks", "synthetic"])
def test_a_stop_leaves_no_bundle_not_even_an_older_one(tmp_path, phase):
    stop = threading.Event()

    def progress(now):
        if now.phase == phase:
            stop.set()

    options = {"check": lambda model, _: "Exp" in operators_in(model), "output_dir": tmp_path}
    onnxreduce.reduce(CHAIN.model, CHAIN.inputs, **options)
    options |= {"anonymize": True, "progress": progress, "stop": stop}
    assert "anonymize" in onnxreduce.reduce(CHAIN.model, CHAIN.inputs, **options).unfinished
    assert_nothing_to_post(tmp_path)


def test_a_model_that_stays_whole_is_not_bundled(tmp_path):
    net = parsed("g (float16[64] x) => (float16[64] y) { e = Exp(x) y = Log(e) }")
    options = {"target": "onnx-reference", "atol": 1e-9, "anonymize": True, "diagnose": False}
    assert onnxreduce.reduce(net.model, output_dir=tmp_path, **options).status == "no-local-culprit"
    assert_nothing_to_post(tmp_path)


def test_made_up_values_may_not_set_off_another_fault(tmp_path):
    def check(model, inputs):
        values = next(iter(inputs.values()))
        is_made_up = np.allclose(values, values.round(3), 0, 1e-7)
        return operators_in(model) >= ({"Sin"} if is_made_up else {"Sin", "Exp"})

    options = {"check": check, "keep_values": True, "anonymize": True}
    result = onnxreduce.reduce(CHAIN.model, CHAIN.inputs, output_dir=tmp_path, **options)
    assert "real values" in result.anonymization["warning"]


def test_a_table_in_an_attribute_is_warned_of(tmp_path):
    net = parsed(
        "g (int64[2] x) => (string[2] y) "
        '{ y = ai.onnx.ml.LabelEncoder<keys_int64s=[1], values_strings=["secret"]>(x) }'
    )
    net.model.opset_import.add(domain="ai.onnx.ml", version=2)
    options = {"check": lambda model, _: "LabelEncoder" in operators_in(model), "anonymize": True}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, **options)
    assert "attributes of 1 node" in result.anonymization["warning"]


@pytest.mark.parametrize("status", ["no-local-culprit", "partial"])
def test_a_whole_model_is_not_bundled_unasked_either(tmp_path, status):
    steps = " ".join(f"t{n + 1} = Neg(t{n})" for n in range(40 * (status == "partial")))
    last = "t40" if steps else "t0"
    net = parsed(f"g (float16[64] t0) => (float16[64] y) {{ {steps} e = Exp({last}) y = Log(e) }}")
    stop, options = threading.Event(), {"target": "onnx-reference", "atol": 1e-9, "diagnose": False}
    if steps:
        options |= {"stop": stop, "progress": lambda now: now.failure and stop.set()}
    assert onnxreduce.reduce(net.model, output_dir=tmp_path, **options).status == status
    assert "Nothing to post" in (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "bundle" not in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not (tmp_path / "bundle.zip").exists() and onnxreduce.verify(tmp_path).fails
