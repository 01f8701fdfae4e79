"""Short names in the reports, and the user's source code, which stays out of the bundle."""

import zipfile

import onnx
import pytest

from benchmarks.networks import fixture
from onnxreduce._core.results import Diagnosis, Workaround
from onnxreduce._graph.exporters import places_in_source
from tests.helpers import cli, ort_faults, parsed, slow
from tests.report.reports import RTX, publish, read

PREFIX = "/stages/stages.1/blocks.1/attn/"
TORCH = "/env/lib/python3.11/site-packages/torch/nn/modules/linear.py"
# As PyTorch 2.13 writes them, with dynamo and without.
DYNAMO = {
    "pkg.torch.onnx.name_scopes": "['', 'blocks.0', 'blocks.0.fc', 'linear']",
    "pkg.torch.onnx.stack_trace": 'File "/secret/net.py", line 11, in forward\n    return block(x)'
    '\n  File "/secret/net.py", line 6, in forward\n    return self.fc(x) < secret\n'
    f'  File "{TORCH}", line 134, in forward\n    return F.linear(input, self.weight)',
}
TORCHSCRIPT = f"{TORCH}(134): forward\n/secret/net.py(7): forward\n/secret/net.py(11): forward\n"


def test_long_names_get_short_ones_and_a_legend(tmp_path):
    net = parsed("g (float[2] x, float[2] v) => (float[2] y) { [a] t = Neg(x) [b] y = Add(t, v) }")
    net.model = onnx.compose.add_prefix(net.model, PREFIX, rename_inputs=False)
    # One of the user's own short names is the first that we would give.
    net.model.graph.input[1].name = net.model.graph.node[1].input[1] = "y1"
    net.inputs["y1"] = net.inputs.pop("v")
    found = Diagnosis(
        verdict="runtime-bug",
        summary=f"It needs '{PREFIX}t'.",
        workarounds=(Workaround(description=f"Change '{PREFIX}a'.", verified=True),),
    )
    publish(tmp_path, net, target=RTX, diagnosis=found)
    text, _, legend = read(tmp_path).partition("<details><summary>Names in the original model")
    assert "t1: float[2] = Neg(x)  # n1\ny2: float[2] = Add(t1, y1)  # n2" in text
    assert "on the output 'y2'" in text and "It needs 't1'." in text and PREFIX not in text
    assert f"t1  {PREFIX}t\nn1  {PREFIX}a" in legend and "Change 'n1'." in legend
    assert f"It needs '{PREFIX}t'." in read(tmp_path, "report.json")


def annotated():
    net = fixture("transpose_matvec")
    first, second = net.model.graph.node
    onnx.helper.set_metadata_props(first, DYNAMO)
    second.doc_string = TORCHSCRIPT
    return net


def test_the_innermost_line_outside_pytorch_is_taken():
    assert list(places_in_source(annotated().model).values()) == [
        "blocks.0.fc, /secret/net.py:6: return self.fc(x) < secret",
        "/secret/net.py:7",
    ]


@ort_faults
@pytest.mark.parametrize("command", ["reduce", slow("fix")])
def test_source_lines_are_shown_here_and_never_bundled(tmp_path, command):
    model, inputs = annotated().save(tmp_path)
    flags = ["--inputs", inputs, "--target", "onnxruntime", "-o", tmp_path / "out"]
    done = cli(command, model, *flags, expect=0)
    folder = tmp_path / "out" / ("faults/1" if command == "fix" else "")
    assert command == "fix" or "from blocks.0.fc, /secret/net.py:6: return" in done.stdout
    assert "/secret/net.py:6: return self.fc(x) &lt; secret" in read(folder, "report.html")
    assert "secret" not in read(tmp_path / "out") + read(tmp_path / "out", "report.json")
    with zipfile.ZipFile(folder / "bundle.zip") as bundle:
        shared = b"".join(map(bundle.read, bundle.namelist()))
    assert b"secret" not in shared and b"blocks.0.fc" not in shared
