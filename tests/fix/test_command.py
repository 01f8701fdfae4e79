"""`fix` on the command line and in a batch, and its reports."""

import json
from xml.etree import ElementTree

import pytest

import onnxreduce
from benchmarks.networks import fixture
from tests.fix.helpers import ORT, fix
from tests.helpers import cli, ort_faults, parsed, report

SOUND = "g (float[2] x, float[2] k) => (float[2] y) { y = Mul(x, k) }"


@ort_faults
def test_it_writes_a_model_that_check_passes_and_leaves_the_original(tmp_path):
    model, inputs = fixture("transpose_matvec").save(tmp_path)
    before, flags = model.read_bytes(), ("--inputs", inputs, "--target", "onnxruntime")
    found = json.loads(cli("fix", model, *flags, "--json", cwd=tmp_path, expect=0).stdout)
    out = tmp_path / "model-fixed"
    assert (found["format"], found["status"]) == ("onnxreduce-fix", "fixed")
    assert found["error_after"] < 1e-6 < 0.1 < found["error_before"]
    assert report(out)["file"] == "fixed.onnx" and model.read_bytes() == before
    assert str(tmp_path) not in "".join(each.read_text() for each in out.glob("report.*"))
    assert not onnxreduce.check(out / "fixed.onnx", inputs, **ORT).fails
    assert onnxreduce.verify(out / "faults" / "1").fails


def test_a_sound_model_has_nothing_to_fix(tmp_path):
    result = fix(parsed(SOUND), tmp_path, **ORT)
    assert (result.status, result.passes, result.file) == ("passes", True, None)


@pytest.mark.parametrize(
    ("text", "options", "advice"),
    [
        (SOUND, {"freeze": ["z"]}, "but the inputs are"),
        (SOUND, {"convert": "int8"}, "fp16"),
        (SOUND, {"convert": "fp16", "check": "true"}, "cannot be used with"),
        (SOUND.replace("float", "float16"), {"convert": "fp16"}, "takes a model in FP32"),
    ],
)
def test_bad_options_are_named(text, options, advice, tmp_path):
    with pytest.raises(onnxreduce.InputError, match=advice):
        fix(parsed(text), tmp_path, **ORT, **options)


def test_a_random_value_is_never_frozen(tmp_path):
    with pytest.raises(onnxreduce.InputError, match="Give it with --inputs"):
        onnxreduce.fix(parsed(SOUND).model, output_dir=tmp_path, freeze=["k"], **ORT)


@ort_faults
def test_a_nodes_name_stays_text(tmp_path):
    net = fixture("transpose_matvec")
    for node in net.model.graph.node:
        node.name = f"<img src=x>[a](b)|{{}}\n# {node.op_type}"
    assert fix(net, tmp_path, **ORT).status == "fixed"
    page, text = ((tmp_path / "out" / f"report.{each}").read_text() for each in ("html", "md"))
    assert "&lt;img" in page and "<img" not in page
    assert "img" in text and not any(each in text for each in (" '<img", "[a](b)", "\n# Tr"))


@ort_faults
@pytest.mark.slow
def test_a_batch_fixes_what_fails_and_again_what_has_lost_its_model(tmp_path):
    (models := tmp_path / "models").mkdir()
    (net := fixture("transpose_matvec")).save(models, "wrong")
    parsed(SOUND).save(models, "sound")
    out = tmp_path / "out"
    words = ("batch", models, "--fix", "--target", "onnxruntime", "-o", out)
    assert "1 fixed" in cli(*words, expect=0).stdout
    jobs = json.loads((out / "summary.json").read_text())["jobs"]
    assert {job["name"]: job["state"] for job in jobs} == {"sound": "passes", "wrong": "fixed"}
    assert not list(ElementTree.parse(out / "junit.xml").iter("failure"))
    (fixed := out / "jobs" / "wrong" / "fixed.onnx").unlink()
    assert "1 fixed" in cli(*words, expect=0).stdout
    assert not onnxreduce.check(fixed, net.inputs, target="onnxruntime").fails
