"""Store what this release writes and offers: python -m tests.released.archive"""

import shutil
import sys
import tempfile
from pathlib import Path

import onnxreduce
from tests.helpers import ROOT, cli
from tests.released.interface import interface

MANIFEST = """format = "onnxreduce-manifest"
version = 1

[defaults]
target = "onnx-reference"
max-time = "20m"

[matrix.plain]
keep-values = true
diagnose = false

[[models]]
path = "fp16_layernorm.onnx"
name = "norm"
inputs = "fp16_layernorm.npz"
atol = { "*" = 0.01 }
"""
MODEL = ["fp16_layernorm.onnx", "--inputs", "fp16_layernorm.npz", "--target", "onnx-reference"]


def fill(folder):
    for path in (ROOT / "fixtures" / "tensorrt").glob("fp16_layernorm.*"):
        shutil.copy(path, folder)
    (folder / "interface.txt").write_text("\n".join(interface()) + "\n")
    (folder / "nightly.toml").write_text(MANIFEST)
    cli("reduce", *MODEL, "-o", "run", cwd=folder, expect=0)
    cli("fix", *MODEL, "-o", "fix", cwd=folder, expect=0)
    cli("batch", "nightly.toml", "-o", "night", cwd=folder, expect=1)
    fault = ROOT / "fixtures" / "onnxruntime" / "transpose_matvec.onnx"
    cli("reduce", fault, "--target", "onnxruntime", "-o", "bisected", cwd=folder, expect=0)
    cli("bisect", "bisected", "--python", sys.executable, cwd=folder, expect=0)
    for summary in (folder / "night").glob("summary.*"):
        summary.write_text(
            summary.read_text("utf-8").replace(str(folder), "/data/release"), "utf-8"
        )
    for lock in folder.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fill(Path(scratch).resolve())
        print(shutil.make_archive(Path(__file__).with_name(onnxreduce.__version__), "zip", scratch))
