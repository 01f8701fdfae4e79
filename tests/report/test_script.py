"""repro.py and the Polygraphy command, run from an unzipped bundle."""

import os
import subprocess
import sys

import pytest

import onnxreduce
from benchmarks.networks import fixture
from onnxreduce._core.failure import Failure
from onnxreduce._core.request import ShapeRange
from onnxreduce._judge.criterion import Criterion
from onnxreduce._report import script
from tests.helpers import ROOT, ort_faults, parsed, rtx_faults
from tests.report.reports import (
    RTX,
    hostile,
    negation,
    printed,
    publish,
    read,
    run_polygraphy,
    run_script,
    swap_in,
    tensorrt,
    unzip,
)

ORT = {"target": "onnxruntime"}
BUILD = {"build_only": True, "repeats": 1}


def bundled(folder, network, **options):
    onnxreduce.reduce(
        network.model, network.inputs, output_dir=folder / "out", diagnose=False, **options
    )
    return unzip(folder / "out", folder / "bundle")


def faulty_onnxruntime(folder, statement):
    """The real one, whose optimised sessions carry out `statement` on their `outputs`."""
    (folder / "sitecustomize.py").write_text(f"""
import os, time, onnxruntime as ort
real, runs = ort.InferenceSession.run, []
def run(self, *arguments):
    outputs = real(self, *arguments)
    if int(self.get_session_options().graph_optimization_level):
        runs.append(self)
        {statement}
    return outputs
ort.InferenceSession.run = run
""")
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    ("name", "options", "polygraphy_says"),
    [
        pytest.param("transpose_matvec", ORT, "exceeds tolerance", marks=ort_faults),
        pytest.param("transpose_resize_axes", ORT, "different shapes", marks=ort_faults),
        pytest.param("relu_clip_double", ORT, "Unexpected data type for Clip", marks=ort_faults),
        pytest.param("scatter_add", BUILD, "Unsupported reduction type", marks=rtx_faults),
        ("fp16_layernorm", {"target": "onnx-reference"}, None),
    ],
)
def test_real_fault_shows_until_the_model_is_healthy(tmp_path, name, options, polygraphy_says):
    folder = bundled(tmp_path, fixture(name), **options)
    assert "onnxreduce" not in read(folder, "repro.py")
    done = run_script(folder)
    assert done.returncode == 1 and "FAILS" in done.stdout
    if polygraphy_says:
        done = run_polygraphy(folder)
        assert done.returncode == 1 and polygraphy_says in done.stdout
    swap_in(folder, negation())
    assert run_script(folder).returncode == 0
    (folder / "repro.onnx").write_bytes(b"no model")
    assert run_script(folder).returncode == 2


@rtx_faults
@pytest.mark.parametrize("name", ["qdq_deconv1d", "loop_condition"])
def test_script_recognises_a_builders_error(tmp_path, name):
    network = fixture(name)
    (failure,) = onnxreduce.check(network.model, network.inputs, **BUILD).failures
    publish(tmp_path, network, target=RTX, failure=failure)
    assert run_script(tmp_path).returncode == 1


@pytest.mark.parametrize(
    ("target", "failure", "most_lines"),
    [
        (tensorrt("10.16.0"), None, 415),
        (tensorrt("10.16.0"), Failure("error", "build error: no", "no", "build"), 157),
    ],
    ids=["mismatch", "build error"],
)
@pytest.mark.parametrize("settings", [{}, {"fp16": True, "workspace": 64, "opt_level": 1}], ids=len)
def test_script_is_short_and_defines_all_that_it_uses(
    tmp_path, target, failure, most_lines, settings
):
    ruff = pytest.importorskip("ruff.__main__").find_ruff_bin()
    publish(tmp_path, target=target, failure=failure, settings=settings)
    assert len(read(tmp_path, "repro.py").splitlines()) <= most_lines + 10 * bool(settings)
    rules = ["--isolated", "--no-cache", "--select", "F", "--target-version", "py38"]
    subprocess.run([ruff, "check", *rules, tmp_path / "repro.py"], check=True)


def test_script_cannot_tell_without_its_runtime_or_a_gpu(tmp_path):
    publish(tmp_path / "out", target=RTX)
    done = run_script(tmp_path / "out", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and "CANNOT TELL" in done.stdout
    (tmp_path / "numpy.py").write_text("raise ImportError('absent')")
    assert run_script(tmp_path / "out", PYTHONPATH=str(tmp_path)).returncode == 2


@pytest.mark.parametrize(
    ("kind", "statement"), [("crash", "os.abort()"), ("hang", "time.sleep(99)")]
)
def test_crash_and_hang_happen_in_a_child(tmp_path, monkeypatch, kind, statement):
    failure = Failure(kind, f"{kind} in run", kind, "run")
    publish(tmp_path / "out", failure=failure)
    assert run_script(tmp_path / "out").returncode == 0
    if kind == "hang":
        monkeypatch.setattr(script, "_STARTUP_SECONDS", 0)
        publish(tmp_path / "out", failure=failure, options={"timeout": 1})
    done = run_script(tmp_path / "out", **faulty_onnxruntime(tmp_path, statement))
    assert done.returncode == 1 and "FAILS" in done.stdout


def test_failure_that_comes_and_goes_gets_several_builds(tmp_path):
    publish(tmp_path / "out", hostile("\"'''\n\\"), failed_builds=3, builds=8)
    seldom = faulty_onnxruntime(tmp_path, "outputs[0] += len(runs) == 6")
    assert run_script(tmp_path / "out", **seldom).returncode == 1


@pytest.mark.parametrize(
    ("criterion", "forgiven", "wrong"),
    [
        (Criterion(0.005, 0.02), "*= 1.002", "*= float('nan')"),
        (Criterion(0.005, 0.02, atol=0.1, rtol=0), "+= 0.09", "+= 0.11"),
        (Criterion(0.005, 0.02, atol=0.1, rtol=0, stat="median"), "[0, 0] += 9", "+= 0.11"),
        (Criterion(0.005, 0.02, min_cosine=0.99), "*= 7", "+= 1"),
    ],
    ids=["default", "elemwise", "median", "cosine"],
)
def test_script_holds_outputs_to_the_criterion(tmp_path, criterion, forgiven, wrong):
    publish(tmp_path / "out", criterion=criterion)
    for change, code in ((forgiven, 0), (wrong, 1)):
        faulty = faulty_onnxruntime(tmp_path, f"outputs[0]{change}")
        done = run_script(tmp_path / "out", PYTHONDONTWRITEBYTECODE="1", **faulty)
        assert done.returncode == code and "CANNOT" not in done.stdout


def test_script_and_command_forgive_what_check_does_in_a_tiny_fp16_output(tmp_path):
    text = "g (float16[4] x) => (float16[4] y) { y = Neg(x) }"
    publish(tmp_path / "out", parsed(text, x=[1e-5] * 4))
    assert "--atol 1.2e-06 " in printed(tmp_path / "out", "polygraphy")
    for error, code in ((9e-7, 0), (3e-6, 1)):
        faulty = faulty_onnxruntime(tmp_path, f"outputs[0] += {error}")
        done = run_script(tmp_path / "out", PYTHONDONTWRITEBYTECODE="1", **faulty)
        assert done.returncode == code


@pytest.mark.parametrize(
    ("target", "element"),
    [(tensorrt("8.6.1"), "float"), (tensorrt("10.16.0"), "bfloat16"), (RTX, "float")],
)
def test_tensorrt_script_moves_the_data_through_a_stand_in(tmp_path, target, element):
    network = parsed(f"g ({element}[N,3] x) => ({element}[N,3] y) {{ y = Neg(x) }}")
    profile = {"x": ShapeRange((1, 3), (4, 3), (8, 3))}
    publish(tmp_path, network, target=target, profile=profile)
    for sign, code in (("1", 1), ("-1", 0)):
        stand_in = os.fspath(ROOT / "tests" / "report" / "stand_in")
        done = run_script(tmp_path, PYTHONPATH=stand_in, ELEMENT=element, SIGN=sign)
        assert done.returncode == code and "profile x (1, 3) (4, 3) (8, 3)" in done.stdout


@pytest.mark.parametrize(
    "text",
    [
        "g (bfloat16[4] x) => (bfloat16[4] y) { y = Identity(x) }",
        "g (int64[4] x) => (int64[4] y) { y = Identity(x) }",
        "g (float[4] x) => (seq(float[4]) y) { y = SequenceConstruct(x) }",
    ],
    ids=["bfloat16", "integers", "sequence"],
)
def test_script_passes_a_sound_runtime_with_other_types(tmp_path, text):
    network = parsed(text, x=[1, 2, 3, 4])
    x = network.inputs["x"]
    expected, actual = ([x], [-x]) if "seq" in text else (x, -x)
    publish(tmp_path, network, expected={"y": expected}, actual={"y": actual})
    assert run_script(tmp_path).returncode == 0


def test_script_hands_the_evaluator_strings_as_the_search_did(tmp_path):
    folder = bundled(tmp_path, fixture("fp16_layernorm"), target="onnx-reference")
    text = "g (string[1] a, string[1] b) => (bool[1] y) { y = Equal(a, b) }"
    swap_in(folder, parsed(text, opset=19, a=["a"], b=["bcd"]))
    assert run_script(folder).returncode == 0


@pytest.mark.parametrize(
    ("rules", "code", "printing", "exit_code"),
    [
        ({"fail_regex": ["B.D"]}, 0, "BAD", 1),
        ({"fail_regex": ["B.D"]}, 0, "good", 0),
        ({"fail_regex": ["B.D"]}, 1, "good", 2),
        ({"fail_code": [7]}, 7, "", 1),
        ({"fail_code": [7], "ignore_fail_code": [5]}, 5, "", 0),
    ],
)
def test_script_judges_a_check_by_the_recorded_rules(tmp_path, rules, code, printing, exit_code):
    failure = Failure("check", "the check fails", "")
    publish(tmp_path, failure=failure, options={"check": "c {model}", **rules})
    command = [sys.executable, "-c", f"print({printing!r}); exit({code})", "{model}"]
    assert run_script(tmp_path, *command).returncode == exit_code


def test_script_runs_the_check_that_it_is_given(tmp_path):
    check = tmp_path / "private folder" / "check.py"
    check.parent.mkdir()
    check.write_text(
        "import sys\n"
        "def fails(model, inputs): return any(n.op_type == 'Sqrt' for n in model.graph.node)\n"
        "if __name__ == '__main__': sys.exit(3 * (b'Sqrt' in open(sys.argv[1], 'rb').read()))\n"
    )
    network = parsed("g (float[2] x) => (float[2] y) { a = Abs(x) y = Sqrt(a) }")
    command = [sys.executable, "-S", str(check), "{model}"]

    def function(model, inputs):
        return any(node.op_type == "Sqrt" for node in model.graph.node)

    for name, used, given in (("a", command, command), ("b", function, [f"{check}:fails"])):
        folder = bundled(tmp_path / name, network, check=used, repeats=1)
        assert not any(b"private" in path.read_bytes() for path in folder.iterdir())
        assert run_script(folder).returncode == 2
        assert run_script(folder, *given).returncode == 1
        assert (
            run_script(folder, *(each.replace("check.py", "typo.py") for each in given)).returncode
            == 2
        )
        swap_in(folder, negation())
        assert run_script(folder, *given).returncode == 0
